"""This module finds where the user's source sets or reads an optimizer's option or an attribute, or calls a `step`.

`ignored-option`, `wrong-schedule` and `unused-loss` use it to point at a line, and to stay silent where the program's
own code may explain what they saw. It matches names in the syntax tree, and knows nothing of the objects behind them.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from gradwatch.blame import source
from gradwatch.model.subjects import Line

_LOOPS = (ast.For, ast.While, ast.ListComp, ast.GeneratorExp, ast.DictComp, ast.SetComp)


def _nodes(files: Iterable[str]) -> Iterator[tuple[str, ast.AST]]:
    return ((file, node) for file in files for node in source.tree(file).parents)


def _is_load(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) or isinstance(getattr(node, "ctx", None), ast.Load)


def _key(node: ast.AST) -> object:
    """Return the key of `x[key]`, `x.key`, `x.get(key)`, `x.pop(key)` or `getattr(x, key)`, and `None` for other
    nodes."""
    if isinstance(node, ast.Attribute):
        return node.attr
    if isinstance(node, ast.Call) and source.last_name(node) in ("get", "pop", "getattr") and node.args:
        position = 1 if source.last_name(node) == "getattr" and len(node.args) > 1 else 0
        return getattr(node.args[position], "value", None)
    return node.slice.value if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) else None


def step_calls(files: Iterable[str]) -> set[Line]:
    """Return the lines that call a method named `step`."""
    calls = ((file, node.func) for file, node in _nodes(files) if isinstance(node, ast.Call))
    return {Line(file, call.lineno) for file, call in calls if isinstance(call, ast.Attribute) and call.attr == "step"}


def reads_attribute(files: Iterable[str], name: str) -> bool:
    """Do these files read an attribute of this name from any object? A string of that name counts, for `getattr`."""
    nodes = (node for _, node in _nodes(files))
    return any(getattr(node, "value", None) == name or (_key(node) == name and _is_load(node)) for node in nodes)


def reads_option(files: Iterable[str], name: str, setting: Line | None, is_attribute: bool) -> bool:
    """Does the program itself read the optimizer's option `name`, which the line `setting` has set?

    A read by key counts on any object. A read as an attribute counts only with `is_attribute`, and on the object that
    `setting` assigns to. A read that cannot see the new value does not count: one inside that statement, or above it in
    the same function and outside any loop.
    """
    statement = source.statement(setting) if setting else None
    targets = source.targets(statement)
    owners = {source.last_name(target.value) for target in targets if isinstance(target, ast.Attribute)}
    for file, node in _nodes(files):
        if _key(node) != name or not _is_load(node):
            continue
        if isinstance(node, ast.Attribute) and not (is_attribute and source.last_name(node.value) in owners):
            continue  # the attribute of another object, such as `args.lr`
        if setting is None or statement is None:
            return True
        tree = source.tree(file)
        ancestors = list(tree.ancestors(node))
        is_earlier = file == setting.file and getattr(node, "lineno", 0) < setting.line
        is_in_loop = any(isinstance(ancestor, _LOOPS) for ancestor in ancestors)
        runs_only_before = is_earlier and tree.scope(node) is tree.scope(statement) and not is_in_loop
        if statement not in ancestors and not runs_only_before:
            return True
    return False


def option_setting(files: Iterable[str], name: str, holder: str, is_assigned: bool = False) -> Line | None:
    """Return the line that most likely set the option `name` on an optimizer, or `None` if no line sets it.

    `holder` says where the option was found: "group", "attribute" or "defaults". A dict with a "params" key also sets
    a group's option, unless `is_assigned`. An assignment to a variable that is not named like an optimizer or a group
    is chosen only if there is no other line.
    """
    likely: list[Line] = []
    possible: list[Line] = []
    for file, node in _nodes(files):
        if isinstance(node, ast.Attribute | ast.Subscript) and _key(node) == name and not _is_load(node):
            owner = source.last_name(node.value).lower()
            if _holder_of(node, owner) == holder and owner != "self":
                candidates = likely if "opt" in owner or "group" in owner else possible
                candidates.append(Line(file, node.lineno))
        elif holder == "group" and not is_assigned and isinstance(node, ast.Dict | ast.Call):
            keys = node.keys if isinstance(node, ast.Dict) else node.keywords
            lines = {getattr(key, "arg", None) or getattr(key, "value", None): key.lineno for key in keys if key}
            if name in lines and "params" in lines:
                likely.append(Line(file, lines[name]))
    return min(likely or possible, default=None)


def _holder_of(target: ast.Attribute | ast.Subscript, owner: str) -> str:
    """Return which `holder` an assignment to `owner.name` or `owner["name"]` writes to."""
    if isinstance(target, ast.Attribute):
        return "attribute"
    return "defaults" if owner == "defaults" else "group"

"""This module finds where the user's source sets or reads an optimizer's option or an attribute, or calls a `step`.

Rules use it to point at a line, and to stay silent where the program's own code may explain what they saw.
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
    """Give the key of `x[key]`, `x.key` or `x.get(key)`, or `None` where it is not a constant."""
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
    """Does the program read this option itself? A read in the line `setting`, or just once above it, does not count."""
    own = source.statement(setting) if setting else None
    owners = {source.last_name(target.value) for target in source.targets(own) if isinstance(target, ast.Attribute)}
    for file, node in _nodes(files):
        if _key(node) != name or not _is_load(node):
            continue
        if isinstance(node, ast.Attribute) and not (is_attribute and source.last_name(node.value) in owners):
            continue
        above = list(source.tree(file).ancestors(node))
        is_earlier = bool(setting and file == setting.file and getattr(node, "lineno", 0) < setting.line)
        is_same_scope = own and source.tree(file).scope(node) is source.tree(file).scope(own)
        if own not in above and not (
            is_earlier and is_same_scope and not any(isinstance(parent, _LOOPS) for parent in above)
        ):
            return True
    return False


def option_setting(files: Iterable[str], name: str, holder: str, is_assigned: bool = False) -> Line | None:
    """Return the line that most likely set the option `name` on an optimizer.

    `holder` says where the option was found: "group", "attribute" or "defaults". With `is_assigned`, the literals that
    make the parameter groups do not count.
    """
    found: list[tuple[int, Line]] = []
    for file, node in _nodes(files):
        if isinstance(node, ast.Attribute | ast.Subscript) and _key(node) == name and not _is_load(node):
            owner = source.last_name(node.value).lower()
            kind = "attribute" if isinstance(node, ast.Attribute) else "defaults" if owner == "defaults" else "group"
            if kind == holder and owner != "self":
                found.append((1 if "opt" in owner or "group" in owner else 2, Line(file, node.lineno)))
        elif holder == "group" and not is_assigned and isinstance(node, ast.Dict | ast.Call):
            keys = node.keys if isinstance(node, ast.Dict) else node.keywords
            lines = {getattr(key, "arg", None) or getattr(key, "value", None): key.lineno for key in keys if key}
            if name in lines and "params" in lines:
                found.append((1, Line(file, lines[name])))
    return min(found)[1] if found else None

"""What the source says about uses that the run has not shown: of a value, a scheduler or an optimizer's option."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable, Iterator, Sequence

from gradwatch.blame import source
from gradwatch.model.subjects import Line, Site

_MOST_NODES = 200
Keys = tuple[object, ...]
"""The indices, keys or fields that lead from a container to the value."""


def _nodes(files: Iterable[str]) -> Iterator[tuple[str, ast.AST]]:
    return ((file, node) for file in files for node in source.tree(file).parents)


def _is_load(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Load)


def _key(node: ast.AST) -> object:
    """Of `x[key]`, `x.key` or `x.get(key)`; `None` where it is not a constant."""
    if isinstance(node, ast.Attribute):
        return node.attr
    if isinstance(node, ast.Call) and source.last_name(node) in ("get", "pop", "getattr") and node.args:
        return getattr(node.args[source.last_name(node) == "getattr" and len(node.args) > 1], "value", None)
    return node.slice.value if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) else None


def steps_a_scheduler(files: Iterable[str], made_at: Line) -> bool:
    """Is there a call of `step` on something that may be the scheduler which this line makes?

    Where the files step nothing at all, a framework does the stepping.
    """
    names = set(map(source.last_name, source.targets(source.statement(made_at))))
    calls = (node.func for _, node in _nodes(files) if isinstance(node, ast.Call))
    stepped = {
        source.last_name(call.value) for call in calls if isinstance(call, ast.Attribute) and call.attr == "step"
    }
    return not stepped or any(name in names or "sch" in name.lower() for name in stepped)


def reads_option(files: Iterable[str], name: str, is_attribute: bool) -> bool:
    for _, node in _nodes(files):
        if isinstance(node, ast.Attribute):
            if is_attribute and node.attr == name and _is_load(node) and "opt" in source.last_name(node.value).lower():
                return True
        elif _key(node) == name and (isinstance(node, ast.Call) or _is_load(node)):
            holder = getattr(node, "value", None) or getattr(getattr(node, "func", None), "value", node)
            if not any(word in source.last_name(holder).lower() for word in ("config", "cfg", "args", "hparams")):
                return True
    return False


def option_setting(files: Iterable[str], name: str, holder: str, is_assigned: bool = False) -> Line | None:
    """The line that most likely gave an optimizer's `group`, `attribute` or `defaults` this name.

    With `is_assigned`, the literals that make the groups do not count.
    """
    found: list[tuple[bool, Line]] = []
    for file, node in _nodes(files):
        if isinstance(node, ast.Attribute | ast.Subscript) and _key(node) == name and not _is_load(node):
            owner = source.last_name(node.value).lower()
            kind = "attribute" if isinstance(node, ast.Attribute) else "defaults" if owner == "defaults" else "group"
            if kind == holder and owner not in ("self", "args", "config", "cfg"):
                found.append((kind != "attribute" or "opt" in owner, Line(file, node.lineno)))
        elif holder == "group" and not is_assigned and isinstance(node, ast.Dict | ast.Call):
            keys = node.keys if isinstance(node, ast.Dict) else node.keywords
            lines = {getattr(key, "arg", None) or getattr(key, "value", None): key.lineno for key in keys if key}
            if name in lines and "params" in lines:
                found.append((True, Line(file, lines[name])))
    return min(found, key=lambda entry: (not entry[0], entry[1]))[1] if found else None


def may_use_result(files: Collection[str], site: Site) -> bool:
    """False only where every way that the result of this line's last operation takes ends with nothing reading it."""
    statement = source.statement(site.place)
    if not isinstance(statement, ast.Assign | ast.AugAssign | ast.Return | ast.Expr) or statement.value is None:
        return True
    flow, value = _Flow([site.file, *files]), statement.value
    if isinstance(value, ast.Tuple | ast.Dict):  # which of the parts it is, is not known
        parts = value.elts if isinstance(value, ast.Tuple) else value.values
        computed = [part for part in parts if isinstance(part, ast.Call | ast.BinOp | ast.UnaryOp)]
        return all(flow.is_used(site.file, part, (), site.callers) for part in computed)
    if isinstance(statement, ast.Expr) and source.last_name(value) in ("append", "extend", "update"):
        return True
    return flow.is_used(site.file, value, (), site.callers)


def is_kept_for_one_turn(place: Line) -> bool:
    """Is it a plain assignment in a loop that never reads the variable?"""
    statement = source.statement(place)
    loop = source.tree(place.file).parents.get(statement) if statement else None
    if not isinstance(statement, ast.Assign) or not isinstance(loop, ast.For) or len(statement.targets) > 1:
        return False
    return isinstance(name := statement.targets[0], ast.Name) and not _loads([loop], name.id)


def _loads(roots: Iterable[ast.AST], name: str) -> list[ast.Name]:
    """`name += …` reads it too."""
    nodes = [node for root in roots for node in ast.walk(root)]
    updated = [node.target for node in nodes if isinstance(node, ast.AugAssign)]
    return [one for one in nodes if isinstance(one, ast.Name) and one.id == name and (_is_load(one) or one in updated)]


def _lifetime(tree: source.Tree, target: ast.Name) -> list[ast.AST]:
    """The code that can see the value: up to the next sibling that assigns to the name, or else the whole function."""
    statement = next(above for above in tree.ancestors(target) if isinstance(above, ast.stmt))
    block = getattr(tree.parents[statement], "body", [])
    later = block[block.index(statement) + 1 :] if statement in block else []
    for index, one in enumerate(later):
        if any(isinstance(node, ast.Break | ast.Continue) for node in ast.walk(one)):
            break
        if isinstance(one, ast.Assign) and any(getattr(name, "id", None) == target.id for name in source.targets(one)):
            return later[: index + 1]
    return [tree.scope(target)]


class _Flow:
    def __init__(self, files: Iterable[str]) -> None:
        self._files = dict.fromkeys(files)
        self._seen: set[tuple[ast.AST, Keys]] = set()

    def is_used(self, file: str, node: ast.AST, keys: Keys, callers: Sequence[Line]) -> bool:
        """The expression holds the value under `keys`."""
        if (node, keys) in self._seen or len(self._seen) > _MOST_NODES:
            return len(self._seen) > _MOST_NODES
        self._seen.add((node, keys))
        parents = source.tree(file).parents
        parent = parents[node]
        if keys and isinstance(parent, ast.Subscript | ast.Attribute) and parent.value is node:
            if _key(parent) is None or (isinstance(parents[parent], ast.Call) and parents[parent].func is parent):  # type: ignore[attr-defined]
                return True
            if type(_key(parent)) is not type(keys[0]):
                return True
            return _key(parent) == keys[0] and _is_load(parent) and self.is_used(file, parent, keys[1:], callers)
        if isinstance(parent, ast.Tuple) and not any(isinstance(part, ast.Starred) for part in parent.elts):
            return self.is_used(file, parent, (parent.elts.index(node), *keys), callers)  # type: ignore[arg-type]
        if isinstance(parent, ast.Dict) and node in parent.values:
            key = parent.keys[parent.values.index(node)]
            return not isinstance(key, ast.Constant) or self.is_used(file, parent, (key.value, *keys), callers)
        if isinstance(parent, ast.Return):
            return self._is_returned_to_use(source.tree(file).scope(parent), keys, callers)
        if isinstance(parent, ast.Assign | ast.AugAssign):
            targets = parent.targets if isinstance(parent, ast.Assign) else [parent.target]
            return any(self._is_stored_for_use(file, target, keys, callers) for target in targets)
        return not isinstance(parent, ast.Expr)

    def _is_returned_to_use(self, scope: source.Scope, keys: Keys, callers: Sequence[Line]) -> bool:
        statement = source.statement(callers[0]) if callers else None
        value = getattr(statement, "value", None)
        if not isinstance(value, ast.Call):
            return True
        # A module is called by any name, so only a call that has no other inside it is known to be the one.
        name = getattr(scope, "name", "")
        is_only_call = sum(isinstance(node, ast.Call) for node in ast.walk(value)) == 1
        is_this_call = source.last_name(value) == name or (name == "forward" and is_only_call)
        return not is_this_call or self.is_used(callers[0].file, value, keys, callers[1:])

    def _is_stored_for_use(self, file: str, target: ast.expr, keys: Keys, callers: Sequence[Line]) -> bool:
        if isinstance(target, ast.Tuple):
            index, is_plain = keys[0] if keys else None, not any(isinstance(one, ast.Starred) for one in target.elts)
            if not isinstance(index, int) or not is_plain or index >= len(target.elts):
                return True
            return self._is_stored_for_use(file, target.elts[index], keys[1:], callers)
        if isinstance(target, ast.Subscript):
            return _key(target) is None or self._is_stored_for_use(file, target.value, (_key(target), *keys), callers)
        if isinstance(target, ast.Attribute):
            loads = [(at, node) for at, node in _nodes(self._files) if _key(node) == target.attr and node is not target]
            reads = ((at, node) for at, node in loads if isinstance(node, ast.Call) or _is_load(node))
            return any(self.is_used(at, node, keys, callers if at == file else ()) for at, node in reads)
        if not isinstance(target, ast.Name):
            return True
        names = (one for one in _loads(_lifetime(source.tree(file), target), target.id) if one is not target)
        return any(not _is_load(one) or self.is_used(file, one, keys, callers) for one in names)

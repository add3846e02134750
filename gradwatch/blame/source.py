"""The program's source text and syntax trees, read once per watch."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import time
import warnings
from collections.abc import Iterable, Iterator

from gradwatch.model.subjects import Line

Scope = ast.Module | ast.FunctionDef | ast.AsyncFunctionDef
_GRAD_OFF = ("no_grad", "inference_mode", "set_grad_enabled")
_watch_began = time.time()


class Tree:
    """A parsed file, with the way up from each node."""

    def __init__(self, module: ast.Module) -> None:
        self.module = module
        self.parents = {child: node for node in ast.walk(module) for child in ast.iter_child_nodes(node)}
        self.statements = [node for node in ast.walk(module) if isinstance(node, ast.stmt)]

    def statement(self, line: int) -> ast.stmt | None:
        """The innermost statement that covers the line."""
        covering = [node for node in self.statements if node.lineno <= line <= (node.end_lineno or 0)]
        return covering[-1] if covering else None

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def scope(self, node: ast.AST) -> Scope:
        return next((above for above in self.ancestors(node) if isinstance(above, Scope)), self.module)


@functools.lru_cache(maxsize=256)
def lines(file: str) -> list[str]:
    """Empty where the file cannot be read."""
    linecache.checkcache(file)
    return linecache.getlines(file)


@functools.lru_cache(maxsize=32)
def tree(file: str) -> Tree:
    """Empty where the file is not Python as it stands."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python has already warned about this file's escapes
        try:
            return Tree(ast.parse("".join(lines(file))))
        except SyntaxError:
            return Tree(ast.parse(""))


def is_newer(file: str) -> bool:
    """Was the file saved during the watch? Its text is read late, so it may then not be the text that ran."""
    return _watch_began < os.path.getmtime(file) <= time.time()


def forget() -> None:
    global _watch_began
    _watch_began = time.time()
    lines.cache_clear()
    tree.cache_clear()


def text(file: str, line: int) -> str:
    known = lines(file)
    return known[line - 1].strip() if 0 < line <= len(known) else ""


def statement(place: Line) -> ast.stmt | None:
    return tree(place.file).statement(place.line)


def last_name(node: ast.AST) -> str:
    """`weight` for `self.weight[0]`, and `detach` for `x.detach()`."""
    while isinstance(node, ast.Subscript | ast.Starred | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def mentions(node: ast.AST) -> set[str]:
    return {last_name(part) for part in ast.walk(node) if isinstance(part, ast.Name | ast.Attribute)}


def targets(node: ast.AST | None) -> list[ast.expr]:
    """What a statement assigns to, with tuples taken apart."""
    if isinstance(node, ast.Assign):
        whole = node.targets
    elif isinstance(node, ast.AugAssign | ast.AnnAssign):
        whole = [node.target]
    else:
        return []
    return [part for target in whole for part in (target.elts if isinstance(target, ast.Tuple) else [target])]


def rebinds(node: ast.AST | None, name: str) -> bool:
    """Is this `name = … name …`?"""
    return isinstance(node, ast.Assign) and name in map(last_name, targets(node)) and name in mentions(node.value)


def rebindings(files: Iterable[str], name: str) -> list[Line]:
    found = (Line(file, node.lineno) for file in files for node in tree(file).statements if rebinds(node, name))
    return sorted(found)


def attribute_assignments(files: Iterable[str], attribute: str) -> Iterator[tuple[Line, ast.Attribute, ast.Assign]]:
    for file in files:
        for node in tree(file).statements:
            for target in targets(node):
                if isinstance(node, ast.Assign) and isinstance(target, ast.Attribute) and target.attr == attribute:
                    yield Line(file, node.lineno), target, node


def tracking_turned_off(place: Line) -> Line | None:
    """The `with torch.no_grad()` or decorator that encloses the line."""
    parsed = tree(place.file)
    node = parsed.statement(place.line)
    for above in parsed.ancestors(node) if node else ():
        guards = [item.context_expr for item in above.items] if isinstance(above, ast.With) else []
        for guard in guards or getattr(above, "decorator_list", []):
            if last_name(guard) in _GRAD_OFF and not ast.unparse(guard).endswith("enabled(True)"):
                return Line(place.file, guard.lineno)
        if isinstance(above, Scope):
            break
    return None

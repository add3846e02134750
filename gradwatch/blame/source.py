"""This module reads and parses the user's source files, once in each watch, and answers simple questions about them.

A file may be edited while the program runs. Unless it was read before that, its text is then withheld, so that no
finding quotes the wrong line. The rules and the observer use this module to find the line to blame, reports to quote
lines, and `fixes/` to find the statements to edit.
"""

import ast
import functools
import linecache
import os
import sys
import time
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType
from typing import Any

from gradwatch.model.subjects import Line

Scope = ast.Module | ast.FunctionDef | ast.AsyncFunctionDef
_GRAD_OFF = ("no_grad", "inference_mode", "set_grad_enabled")
_imported_at = _watch_began = time.time()


class Tree:
    """A file's syntax tree is kept here with the parent of each node, so that it can be searched upwards."""

    def __init__(self, module: ast.Module) -> None:
        self.module = module
        self.parents = {child: node for node in ast.walk(module) for child in ast.iter_child_nodes(node)}
        self.statements = [node for node in ast.walk(module) if isinstance(node, ast.stmt)]

    def statement(self, line: int) -> ast.stmt | None:
        """Return the innermost statement that covers the line."""
        covering = [node for node in self.statements if node.lineno <= line <= (node.end_lineno or 0)]
        return covering[-1] if covering else None

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yield the nodes around this one, innermost first."""
        while node in self.parents:
            node = self.parents[node]
            yield node

    def scope(self, node: ast.AST) -> Scope:
        """Return the function around a node, or else the module."""
        return next((above for above in self.ancestors(node) if isinstance(above, Scope)), self.module)


@functools.lru_cache(maxsize=256)
def lines(file: str) -> list[str]:
    """Return a file's lines as they ran, or an empty list if it cannot be read or may have been edited since.

    A file that was saved after gradwatch was imported is compared with the running code, if any of that is on the
    stack. Otherwise it is trusted unless it was saved during the watch.
    """
    linecache.checkcache(file)
    on_disk = linecache.getlines(file)
    if not _is_saved_since(file, _imported_at):
        return on_disk
    # pytest compiles a test file with its asserts rewritten, so that code never matches the text.
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if "@pytest_ar" not in frame.f_globals)
    if running := [frame.f_code for frame in frames if frame.f_code.co_filename == file]:
        return on_disk if _contains_code(compiled("".join(on_disk)), running[-1]) else []
    return [] if is_newer(file) else on_disk


def compiled(text: str | bytes, flags: int = 0) -> Any:
    """Return the result of `compile`, or `None` where the text is not Python."""
    with warnings.catch_warnings(), suppress(SyntaxError, ValueError):
        warnings.simplefilter("ignore")  # Python has already warned about this file's escapes
        return compile(text, "<source>", "exec", flags, dont_inherit=True)
    return None


def _contains_code(outer: object, code: CodeType) -> bool:
    """Is the running `code` found, with the same line numbers, in the freshly compiled `outer`?"""
    if not isinstance(outer, CodeType):
        return False
    is_same = outer == code and list(outer.co_lines()) == list(code.co_lines())  # `==` skips lines on Python 3.10
    return is_same or any(_contains_code(inner, code) for inner in outer.co_consts)


@functools.lru_cache(maxsize=32)
def tree(file: str) -> Tree:
    """Return the file's syntax tree, which is empty where the file is not Python as it stands."""
    return Tree(compiled("".join(lines(file)), ast.PyCF_ONLY_AST) or ast.parse(""))


def is_newer(file: str) -> bool:
    """Was the file saved during the watch?"""
    return _is_saved_since(file, _watch_began)


def _is_saved_since(file: str, moment: float) -> bool:
    return os.path.isfile(file) and moment < os.path.getmtime(file) <= time.time()


def reset_cache() -> None:
    """Drop the cached files as a new watch begins, and read the main script at once, before anyone can edit it."""
    global _watch_began
    _watch_began = time.time()
    lines.cache_clear()
    tree.cache_clear()
    lines(getattr(sys.modules.get("__main__"), "__file__", None) or "")


def text(file: str, line: int) -> str:
    """Return one line without its indentation, or "" if it is not known."""
    file_lines = lines(file)
    return file_lines[line - 1].strip() if 0 < line <= len(file_lines) else ""


def statement(line: Line) -> ast.stmt | None:
    return tree(line.file).statement(line.line)


def last_name(node: ast.AST) -> str:
    """Return the last name in an expression, or "" if it has none: `weight` for `self.weight[0]`, and `detach` for
    `x.detach()`."""
    while isinstance(node, ast.Subscript | ast.Starred | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def mentions(node: ast.AST) -> set[str]:
    """Return all variable and attribute names in a node."""
    return {last_name(part) for part in ast.walk(node) if isinstance(part, ast.Name | ast.Attribute)}


def targets(node: ast.AST | None) -> list[ast.expr]:
    """Return what a statement assigns to, with tuples taken apart."""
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
    """Return the lines of the form `name = ... name ...` in these files."""
    found = (Line(file, node.lineno) for file in files for node in tree(file).statements if rebinds(node, name))
    return sorted(found)


def attribute_assignments(files: Iterable[str], attribute: str) -> Iterator[tuple[Line, ast.Attribute, ast.Assign]]:
    """Yield each `something.attribute = ...` in these files, with its line and its target."""
    for file in files:
        for node in tree(file).statements:
            for target in targets(node):
                if isinstance(node, ast.Assign) and isinstance(target, ast.Attribute) and target.attr == attribute:
                    yield Line(file, node.lineno), target, node


def tracking_turned_off(line: Line) -> Line | None:
    """Return the line of the `with` or decorator that turns grad mode off around this line, as `no_grad` does.

    Only the line's own function is searched. Return `None` if there is no such line.
    """
    parsed = tree(line.file)
    node = parsed.statement(line.line)
    if node is None:
        return None
    for above in parsed.ancestors(node):
        if isinstance(above, ast.With):
            guards = [item.context_expr for item in above.items]
        else:
            guards = getattr(above, "decorator_list", [])
        for guard in guards:
            if last_name(guard) in _GRAD_OFF and not ast.unparse(guard).endswith("enabled(True)"):
                return Line(line.file, guard.lineno)
        if isinstance(above, Scope):
            break
    return None

"""This module answers the questions that the fixes ask of a syntax tree, such as which calls a statement makes.

A `Script` is one parsed source file of the user's. `nodes` is always one node or several, and everything inside them is
searched. The *siblings* of a statement are the others in the same block. `require` and `expect` *give up* on the patch,
by raising `NoSafePatch`.
"""

import ast
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import NamedTuple, TypeVar

from gradwatch.blame.source import Scope, last_name
from gradwatch.fixes.script import Script, expect, last_line, require

_N = TypeVar("_N", bound=ast.AST)
Nodes = ast.AST | Iterable[ast.AST]
BACKWARD = ("backward", "manual_backward")  # the second is Lightning's
LOOPS = (ast.For, ast.While)
OPERATORS: dict[type[ast.operator], str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}


class Method(NamedTuple):
    """This is a call of the form `receiver.name(…)`."""

    call: ast.Call
    attribute: ast.Attribute

    @property
    def receiver(self) -> ast.expr:
        return self.attribute.value


def find(nodes: Nodes, kind: type[_N]) -> list[_N]:
    """Return the nodes of this kind, in the order of the source."""
    roots = [nodes] if isinstance(nodes, ast.AST) else nodes
    matches = [part for root in roots for part in ast.walk(root) if isinstance(part, kind)]
    return sorted(matches, key=lambda part: (getattr(part, "lineno", 0), getattr(part, "col_offset", 0)))


def calls(nodes: Nodes, *names: str) -> list[ast.Call]:
    """Return the calls of functions or methods with any of these names."""
    return [call for call in find(nodes, ast.Call) if callee(call) in names]


def callee(node: ast.AST) -> str:
    """Return the name that is called, such as `zeros` for `torch.zeros(3)`, or an empty string for anything else."""
    return last_name(node) if isinstance(node, ast.Call) and isinstance(node.func, ast.Name | ast.Attribute) else ""


def methods(nodes: Nodes, *names: str) -> list[Method]:
    """Return the calls of the form `receiver.name(...)` with any of these names."""
    return [Method(call, call.func) for call in calls(nodes, *names) if isinstance(call.func, ast.Attribute)]


def bare_method(statement: ast.stmt, *names: str) -> Method:
    """Return the method call that is the whole of this statement, or else give up on the patch."""
    call = expect(expect(statement, ast.Expr).value, ast.Call)
    require(callee(call) in names)
    return Method(call, expect(call.func, ast.Attribute))


def attributes(nodes: Nodes, name: str) -> list[ast.Attribute]:
    """Return each `something.name`."""
    return [node for node in find(nodes, ast.Attribute) if node.attr == name]


def same(node: ast.AST, other: ast.AST) -> bool:
    """Are the two nodes the same code, wherever they stand?"""
    return ast.unparse(node) == ast.unparse(other)


def uses(nodes: Nodes, wanted: ast.expr) -> list[ast.expr]:
    """Return the places where the code reads the expression `wanted`."""
    alike = (node for node in find(nodes, type(wanted)) if same(node, wanted))
    return [node for node in alike if not isinstance(getattr(node, "ctx", None), ast.Store)]


def stores(nodes: Nodes) -> list[ast.expr]:
    """Return the names, attributes and elements that the code assigns to."""
    written = (node for node in find(nodes, ast.expr) if isinstance(getattr(node, "ctx", None), ast.Store))
    return [node for node in written if isinstance(node, ast.Name | ast.Attribute | ast.Subscript)]


def assignments(nodes: Nodes, name: str) -> list[ast.Assign]:
    """Return each `name = …` and `something.name = …`."""
    plain = (node for node in find(nodes, ast.Assign) if isinstance(node.targets[0], ast.Name | ast.Attribute))
    return [node for node in plain if last_name(node.targets[0]) == name]


def is_constant(node: ast.AST, value: object) -> bool:
    return isinstance(node, ast.Constant) and node.value is value


def is_compound(statement: ast.stmt) -> bool:
    """Does the statement have a body, as an `if`, a `for` or a `with` does?"""
    return hasattr(statement, "body")


def without_data(node: ast.expr) -> ast.expr:
    """Return `x` for `x.data`, and any other node as it is."""
    return node.value if isinstance(node, ast.Attribute) and node.attr == "data" else node


def contains(outer: ast.stmt, inner: ast.stmt | ast.expr) -> bool:
    """Does the inner node start on one of the outer statement's lines?"""
    return outer.lineno <= inner.lineno <= last_line(outer)


def enclosing(script: Script, node: ast.AST) -> Iterator[ast.stmt]:
    """Yield the statements around the node, innermost first, up to but without its function or class."""
    for above in script.tree.ancestors(node):
        if isinstance(above, Scope | ast.ClassDef):
            return
        if isinstance(above, ast.stmt):
            yield above


def statement_of(script: Script, node: ast.expr) -> ast.stmt:
    """Return the innermost statement around an expression."""
    return expect(next(enclosing(script, node), None), ast.stmt)


def block(script: Script, node: ast.stmt) -> list[ast.stmt]:
    """Return the statement and its siblings."""
    fields = (value for _, value in ast.iter_fields(script.tree.parents[node]))
    return next(value for value in fields if isinstance(value, list) and node in value)


def earlier(script: Script, node: ast.stmt) -> list[ast.stmt]:
    """Return the siblings above a statement."""
    siblings = block(script, node)
    return siblings[: siblings.index(node)]


def later(script: Script, node: ast.stmt) -> list[ast.stmt]:
    """Return the siblings below a statement."""
    siblings = block(script, node)
    return siblings[siblings.index(node) + 1 :]


def until_backward(script: Script, node: ast.stmt) -> list[ast.stmt]:
    """Return the later siblings, as far as the next backward pass."""
    return list(takewhile(lambda statement: not calls(statement, *BACKWARD), later(script, node)))


def between(script: Script, first: ast.stmt, last: ast.stmt) -> list[ast.stmt]:
    """Return the siblings below `first` that start above `last`."""
    return [node for node in later(script, first) if node.lineno < last.lineno]


def rest_of_scope(script: Script, node: ast.stmt) -> list[ast.stmt]:
    """Return all statements that follow this one in its function, in its own block and in those around it."""
    return [other for level in (node, *enclosing(script, node)) for other in later(script, level)]


def outside_with(script: Script, node: ast.stmt) -> ast.stmt:
    """Return the outermost of the `with` statements directly around this one, or else the statement itself.

    Either runs exactly as often as the statement.
    """
    while isinstance(parent := script.tree.parents[node], ast.With):
        node = parent
    return node


def sibling_containing(script: Script, node: ast.stmt, anchor: ast.stmt) -> ast.stmt | None:
    """Return the sibling of `anchor` that is or contains `node`; `None` if there is none in the same function."""
    return next((level for level in (node, *enclosing(script, node)) if level in block(script, anchor)), None)


def loop_around(script: Script, node: ast.AST) -> ast.For | ast.While | None:
    """Return the innermost loop around a node in the same function, if there is one."""
    return next((above for above in enclosing(script, node) if isinstance(above, LOOPS)), None)


def function_name(script: Script, node: ast.AST) -> str:
    """Return the name of the function around a node, or "" at the top level."""
    return getattr(script.tree.scope(node), "name", "")


def is_periodic(node: ast.AST) -> bool:
    """Is this an `if` with a `%` and no `else`, like the one around the step under gradient accumulation?"""
    return isinstance(node, ast.If) and bool(find(node.test, ast.Mod)) and not node.orelse


def hides_backward(script: Script, nodes: Nodes) -> bool:
    """Does the code call a function of this file that runs a backward pass?"""
    functions = find(script.tree.module, ast.FunctionDef)
    helpers = [function.name for function in functions if function.name != "backward" and calls(function, *BACKWARD)]
    return bool(calls(nodes, *helpers))

"""This module works out how a patch must spell an optimizer, a tensor or an import at the place where it lands.

A name that is copied to another line may mean something else there, or nothing yet. These functions then raise
`NoSafePatch`, and no patch is offered.
"""

import ast

from gradwatch.blame.source import Scope, last_name, mentions
from gradwatch.fixes.script import Script, expect, only, require
from gradwatch.fixes.syntax import assignments, callee, contains, enclosing, find, methods, same

_INLINE_SCOPES = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def text_at(script: Script, node: ast.expr, to: ast.stmt) -> str:
    """Return an expression's text for use just before the statement `to`. Give up unless it means the same there."""
    require(node in script.tree.parents and "\n" not in script.text(node))
    for name in find(node, ast.Name):
        require(not loop_source(script, name, inline_only=True))
        scope = _defining_scope(script, name.id, name)
        if scope is not _defining_scope(script, name.id, to):
            require(name.id == "self" and _class(script, name) and _class(script, name) is _class(script, to))
        elif scope is script.tree.scope(to):
            _require_same_binding(script, name, to)
        else:
            require(not loop_source(script, name))
    return script.text(node)


def is_defined(script: Script, name: str, at: ast.stmt) -> bool:
    """Has this variable been assigned by the time that the statement `at` runs?"""
    scope = _defining_scope(script, name, at)
    lines = _bindings(script, name, scope)
    return any(line < at.lineno for line in lines) if scope is script.tree.scope(at) else bool(lines)


def loop_source(script: Script, name: ast.expr, *, inline_only: bool = False) -> ast.For | ast.comprehension | None:
    """Return the loop or comprehension whose variable this is, if any.

    With `inline_only`, only a comprehension counts.
    """
    if isinstance(name, ast.Name):
        for above in script.tree.ancestors(name):
            loops: list[ast.For | ast.comprehension] = [above] if isinstance(above, ast.For) and not inline_only else []
            for loop in above.generators if isinstance(above, _INLINE_SCOPES) else loops:
                if last_name(name) in mentions(loop.target):
                    return loop
            if isinstance(above, Scope):
                break
    return None


def imported(script: Script, dotted: str, at: ast.stmt) -> str:
    """Spell something of torch's, such as `torch.nn.ModuleList`, as the file does."""
    spellings = []
    for node in script.tree.statements:
        scope = script.tree.scope(node)
        if not isinstance(node, ast.Import | ast.ImportFrom) or node.lineno > at.lineno:
            continue
        for alias in node.names:
            local = alias.asname or alias.name.partition(".")[0]
            if isinstance(node, ast.ImportFrom):
                meant = f"{'.' * node.level}{node.module}.{alias.name}"
            else:
                meant = alias.name if alias.asname else local
            if f"{dotted}.".startswith(f"{meant}.") and _defining_scope(script, local, at) is scope:
                spellings.append(local + dotted.removeprefix(meant))
    require(spellings)
    return min(spellings, key=len)


def stepped_optimizer(script: Script, statement: ast.stmt) -> ast.expr:
    """Give the optimizer of `optimizer.step()` or `scaler.step(optimizer)`."""
    require(not hasattr(statement, "body"))
    step = only(methods(statement, "step"))
    return step.call.args[0] if step.call.args and is_scaler(script, step.receiver) else step.receiver


def is_scaler(script: Script, node: ast.expr) -> bool:
    """Does the file use this expression as a `GradScaler`?"""
    return any(same(scale.receiver, node) for scale in methods(script.tree.module, "scale", "unscale_"))


def optimizer_construction(script: Script, name: str) -> ast.Call:
    """Give the one call that makes the optimizer of this name."""
    value = expect(only(assignments(script.tree.module, name)).value, ast.Call)
    require(is_optimizer_call(value))
    return value


def is_optimizer_call(node: ast.expr) -> bool:
    """Does this call make an optimizer, going by its name?"""
    if not isinstance(node, ast.Call) or "lr_scheduler" in mentions(node.func):
        return False
    return "optim" in mentions(node.func) or callee(node) in ("SGD", "Adam", "AdamW", "RMSprop", "Adagrad")


def given_parameters(call: ast.Call) -> ast.expr:
    """Give the first argument of an optimizer or a clip."""
    return only(
        call.args[:1] or (keyword.value for keyword in call.keywords if keyword.arg in ("params", "parameters"))
    )


def _require_same_binding(script: Script, name: ast.Name, to: ast.stmt) -> None:
    """Give up unless the variable is assigned before `to`, and not again between there and where it is written."""
    loop = loop_source(script, name)
    require(loop is None or loop in list(enclosing(script, to)))
    lines = _bindings(script, name.id, script.tree.scope(to))
    require(any(line < to.lineno for line in lines))
    if script.tree.scope(name) is script.tree.scope(to) and not contains(to, name):
        require(not any(min(to.lineno, name.lineno) <= line < max(to.lineno, name.lineno) for line in lines))


def _bindings(script: Script, name: str, scope: Scope) -> list[int]:
    """Give the lines that give the name a new object. `x -= …` keeps a tensor's identity, so it is not one."""
    lines = []
    for node in ast.walk(scope):
        if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store):
            is_new = not isinstance(script.tree.parents[node], ast.AugAssign | ast.comprehension)
        elif isinstance(node, ast.arg):
            is_new = node.arg == name
        else:
            continue
        if is_new and script.tree.scope(node) is scope:
            lines.append(node.lineno)
    return lines


def _defining_scope(script: Script, name: str, at: ast.AST) -> Scope:
    """Give the scope whose variable the name is, seen from `at`."""
    for scope in script.tree.ancestors(at):
        if isinstance(scope, ast.FunctionDef | ast.AsyncFunctionDef):
            shared = [node for node in ast.walk(scope) if isinstance(node, ast.Global | ast.Nonlocal)]
            aliases = (alias.asname or alias.name.partition(".")[0] for alias in find(scope, ast.alias))
            if (_bindings(script, name, scope) or name in aliases) and not any(name in node.names for node in shared):
                return scope
    return script.tree.module


def _class(script: Script, node: ast.AST) -> ast.ClassDef | None:
    return next((above for above in script.tree.ancestors(node) if isinstance(above, ast.ClassDef)), None)

"""This module works out how a patch must spell an optimizer, a tensor or an import on the line where it is inserted.

The modules of `fixes/` call it with a `Script`, which is one parsed source file. A name that is copied to another line
may mean something else there, or nothing yet. `require`, `only` and `expect` then *give up*: they raise `NoSafePatch`,
and no patch is offered. The module also recognises optimizers and scalers in the source.
"""

import ast

from gradwatch.blame.source import Scope, mentions
from gradwatch.fixes.script import Script, expect, only, require
from gradwatch.fixes.syntax import assignments, callee, contains, enclosing, find, is_compound, methods, same

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def text_at(script: Script, node: ast.expr, to: ast.stmt) -> str:
    """Return an expression's text for use just before the statement `to`. Give up unless it means the same there.

    The expression must be in this file, on one line. A variable of an outer scope is taken to keep its value, unless it
    is the variable of a loop around the expression.
    """
    require(node in script.tree.parents and "\n" not in script.text(node))
    for name in find(node, ast.Name):
        require(not defining_loop(script, name, comprehension_only=True))
        scope = _defining_scope(script, name.id, name)
        if scope is not _defining_scope(script, name.id, to):
            # Only `self` means the same in two functions, if they are methods of one class.
            owner = _class_around(script, name)
            require(name.id == "self" and owner and owner is _class_around(script, to))
        elif scope is script.tree.scope(to):
            _require_same_binding(script, name, to)
        else:
            require(not defining_loop(script, name))
    return script.text(node)


def is_assigned_before(script: Script, name: str, at: ast.stmt) -> bool:
    """Is this variable assigned above the statement `at`? For a variable of an outer scope, any line counts."""
    scope = _defining_scope(script, name, at)
    lines = _bindings(script, name, scope)
    return any(line < at.lineno for line in lines) if scope is script.tree.scope(at) else bool(lines)


def defining_loop(
    script: Script, name: ast.expr, *, comprehension_only: bool = False
) -> ast.For | ast.comprehension | None:
    """Return the loop or comprehension whose variable this is, if any.

    With `comprehension_only`, only a comprehension counts.
    """
    if not isinstance(name, ast.Name):
        return None
    for above in script.tree.ancestors(name):
        if isinstance(above, _COMPREHENSIONS):
            for generator in above.generators:
                if name.id in mentions(generator.target):
                    return generator
        elif isinstance(above, ast.For) and not comprehension_only and name.id in mentions(above.target):
            return above
        if isinstance(above, Scope):
            break
    return None


def imported(script: Script, dotted: str, at: ast.stmt) -> str:
    """Return the shortest spelling of a name such as `torch.nn.ModuleList` that the imports above `at` allow.

    Give up if there is none, since a patch never adds an import.
    """
    spellings = []
    for node in script.tree.statements:
        scope = script.tree.scope(node)
        if not isinstance(node, ast.Import | ast.ImportFrom) or node.lineno > at.lineno:
            continue
        for alias in node.names:
            local = alias.asname or alias.name.partition(".")[0]
            if isinstance(node, ast.ImportFrom):
                full_name = f"{'.' * node.level}{node.module}.{alias.name}"
            else:
                full_name = alias.name if alias.asname else local
            if f"{dotted}.".startswith(f"{full_name}.") and _defining_scope(script, local, at) is scope:
                spellings.append(local + dotted.removeprefix(full_name))
    require(spellings)
    return min(spellings, key=len)


def stepped_optimizer(script: Script, statement: ast.stmt) -> ast.expr:
    """Return the optimizer of `optimizer.step()` or `scaler.step(optimizer)`."""
    require(not is_compound(statement))
    step = only(methods(statement, "step"))
    return step.call.args[0] if step.call.args and is_scaler(script, step.receiver) else step.receiver


def is_scaler(script: Script, node: ast.expr) -> bool:
    """Does the file use this expression as a `GradScaler`?"""
    return any(same(scale.receiver, node) for scale in methods(script.tree.module, "scale", "unscale_"))


def optimizer_construction(script: Script, name: str) -> ast.Call:
    """Return the one call that makes the optimizer of this name."""
    value = expect(only(assignments(script.tree.module, name)).value, ast.Call)
    require(is_optimizer_call(value))
    return value


def is_optimizer_call(node: ast.expr) -> bool:
    """Does this call make an optimizer, going by its name?"""
    if not isinstance(node, ast.Call) or "lr_scheduler" in mentions(node.func):
        return False
    return "optim" in mentions(node.func) or callee(node) in ("SGD", "Adam", "AdamW", "RMSprop", "Adagrad")


def parameters_argument(call: ast.Call) -> ast.expr:
    """Return the argument that gives an optimizer, or a function like `clip_grad_norm_`, its parameters."""
    return only(
        call.args[:1] or (keyword.value for keyword in call.keywords if keyword.arg in ("params", "parameters"))
    )


def _require_same_binding(script: Script, name: ast.Name, to: ast.stmt) -> None:
    """Give up unless the variable is assigned above `to`, and not again between `to` and the line of `name`."""
    loop = defining_loop(script, name)
    require(loop is None or loop in list(enclosing(script, to)))
    lines = _bindings(script, name.id, script.tree.scope(to))
    require(any(line < to.lineno for line in lines))
    if script.tree.scope(name) is script.tree.scope(to) and not contains(to, name):
        require(not any(min(to.lineno, name.lineno) <= line < max(to.lineno, name.lineno) for line in lines))


def _bindings(script: Script, name: str, scope: Scope) -> list[int]:
    """Return the lines that give the name a new object. `x -= …` keeps a tensor's identity, so it is not one."""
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
    """Return the scope whose variable the name is, seen from `at`."""
    for scope in script.tree.ancestors(at):
        if isinstance(scope, ast.FunctionDef | ast.AsyncFunctionDef):
            shared = [node for node in ast.walk(scope) if isinstance(node, ast.Global | ast.Nonlocal)]
            aliases = (alias.asname or alias.name.partition(".")[0] for alias in find(scope, ast.alias))
            if (_bindings(script, name, scope) or name in aliases) and not any(name in node.names for node in shared):
                return scope
    return script.tree.module


def _class_around(script: Script, node: ast.AST) -> ast.ClassDef | None:
    return next((above for above in script.tree.ancestors(node) if isinstance(above, ast.ClassDef)), None)

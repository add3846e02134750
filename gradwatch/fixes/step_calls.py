"""This module makes the patches that put `zero_grad()`, `backward()` and `step()` in order, once each.

It also removes repeats from an optimizer's parameters, and turns an assignment to `.grad` into `+=`. A *clear* is a
`zero_grad()` statement, and an *update* is the statement with the optimizer's step.

Each registered function handles one type of fix that a rule can attach to a finding (see `model/fixes.py`), and returns
the text changes that `gradwatch fix` and `show --diff` offer. `sources.at` returns the file and the statement at a line
that the fix names, and `sources.within` the statement at a line that must be in the same file. Those two, `require`,
`expect` and `only` raise `NoSafePatch` if the code has another form than expected, and the finding then gets no patch.
"""

import ast

from gradwatch.blame.source import last_name
from gradwatch.fixes import names, syntax
from gradwatch.fixes.clears import end_of_update, first_backward, runs_once_for
from gradwatch.fixes.script import Change, Script, expect, only, require
from gradwatch.fixes.sources import Sources, last_part, repair
from gradwatch.model import fixes


@repair.register
def move_clear(fix: fixes.MoveClear, sources: Sources) -> list[Change]:
    """Repair a `zero_grad()` that discards a gradient between `backward()` and `step()`.

    - If the step follows every pass, the clear moves above the pass.
    - If the step is under an `if i % n ...`, as in gradient accumulation, the clear moves below the step.
    - If the step follows the loop of passes, the clear moves above that loop where the loss is divided, as it is for
      accumulation. Otherwise the step moves into the loop.

    In the first two cases the clear is only removed if another one already does its job.
    """
    script, clear = sources.at(fix.at)
    backward = sources.within(script, fix.backward)
    update = sources.within(script, fix.update)
    optimizer = names.stepped_optimizer(script, update)
    cleared = syntax.bare_method(clear, "zero_grad").receiver
    steps = syntax.methods(script.tree.scope(update), "step")
    if not syntax.same(cleared, optimizer):  # a module's clear can be moved only if it serves no other update
        require(len(syntax.calls(script.tree.scope(update), *syntax.BACKWARD)) == 1)
        require(not any(syntax.uses(step.call, cleared) for step in steps))
    other_clears = set()  # those of this optimizer, or of something that is never stepped, such as the model
    for method in syntax.methods(script.tree.scope(clear), "zero_grad"):
        statement = syntax.statement_of(script, method.call)
        is_stepped = any(syntax.uses(step.call, method.receiver) for step in steps)
        if statement is not clear and (syntax.same(method.receiver, optimizer) or not is_stepped):
            other_clears.add(statement)
    backward_or_with = syntax.outside_with(script, backward)

    if runs_once_for(script, backward, update):
        require(clear in syntax.between(script, backward_or_with, update))
        if other_clears & set(syntax.block(script, clear)):
            return [script.remove(clear)]
        return [script.take_out(clear), script.before(first_backward(script, backward), *script.lines_of(clear))]

    guard = script.tree.parents[update]
    if isinstance(guard, ast.If) and guard in syntax.later(script, backward_or_with):
        require(syntax.is_periodic(guard))
        require(clear in syntax.block(script, backward_or_with) or clear in syntax.earlier(script, update))
        if other_clears & set(syntax.later(script, update)):
            return [script.remove(clear)]
        return [script.take_out(clear), script.after(end_of_update(script, update), *script.lines_of(clear))]

    loop = expect(script.tree.parents[backward_or_with], ast.For)
    require(clear in syntax.earlier(script, backward_or_with) and update in syntax.later(script, loop)[:1])
    if _is_averaged(script, backward):
        return [script.take_out(clear), script.before(loop, *script.lines_of(clear))]
    require(not syntax.methods(syntax.later(script, update), "update") and not syntax.find(loop, ast.Continue))
    return [script.take_out(update), script.after(loop.body[-1], *script.lines_of(update))]


@repair.register
def list_once(fix: fixes.ListOnce, sources: Sources) -> list[Change]:
    """Remove the repeats from the parameters that an optimizer is given."""
    script, construction = sources.at(fix.at)
    parameters = names.parameters_argument(only(filter(names.is_optimizer_call, syntax.find(construction, ast.Call))))
    listed = parameters
    if isinstance(parameters, ast.Name):
        listed = only(syntax.assignments(script.tree.scope(construction), parameters.id)).value
    has_groups = syntax.find(listed, ast.Dict) or syntax.calls(listed, "dict")
    require(syntax.methods(listed, "parameters") and not has_groups)
    return [script.replace(parameters, f"list(dict.fromkeys({script.text(parameters)}))")]


@repair.register
def remove_second_step(fix: fixes.RemoveSecondStep, sources: Sources) -> list[Change]:
    """Remove one of two `step()` calls on the same optimizer: the last that has no positional argument.

    So of `optimizer.step()` and `scaler.step(optimizer)`, the scaler's stays.
    """
    script, second = sources.at(fix.at)
    first = sources.within(script, fix.first)
    require(second in syntax.later(script, first))
    require(syntax.same(names.stepped_optimizer(script, first), names.stepped_optimizer(script, second)))
    plain = [step for step in (first, second) if not syntax.bare_method(step, "step").call.args]
    require(plain)
    # If the block clears an optimizer that it never steps, the second step was meant for that one.
    steps = [step.call for step in syntax.methods(syntax.block(script, second), "step")]
    for clear in syntax.methods(syntax.block(script, second), "zero_grad"):
        require(syntax.uses(steps, clear.receiver))
    return [script.remove(plain[-1])]


@repair.register
def add_step(fix: fixes.AddStep, sources: Sources) -> list[Change]:
    """Add the missing `step()` after the backward pass and any clipping, or the parentheses that `.step` lacks."""
    script, backward = sources.at(fix.at)
    name = last_part(fix.optimizer)
    uncalled = [node for node in syntax.attributes(script.tree.module, "step") if last_name(node.value) == name]
    if uncalled:
        return [script.append(expect(script.tree.parents[only(uncalled)], ast.Expr), "()")]
    require(not syntax.calls(script.tree.module, "scale"))  # with a `GradScaler`, a plain `step()` would be wrong
    statements = syntax.block(script, syntax.outside_with(script, backward))
    clear = only(method for method in syntax.methods(statements, "zero_grad") if last_name(method.receiver) == name)
    clear_statement = syntax.statement_of(script, clear.call)
    require(clear_statement in statements)
    return [script.after(_end_of_gradient(script, clear_statement), f"{script.text(clear.receiver)}.step()")]


def _end_of_gradient(script: Script, clear: ast.stmt) -> ast.stmt:
    """Return the statement after which the gradient that starts at this `zero_grad()` is ready for a step.

    That is the last backward pass, clip or use of `.grad` from the first pass below the clear to the next `zero_grad()`
    or `step()`. If the block's only pass is above the clear, the search is made there.
    """
    pass_count = len(syntax.calls(syntax.block(script, clear), *syntax.BACKWARD))
    candidates = syntax.later(script, clear)
    if not syntax.calls(candidates, *syntax.BACKWARD):
        require(pass_count == 1)
        candidates = syntax.earlier(script, clear)
    if pass_count > 1:  # a pass directly above the clear may be this optimizer's own
        require(not syntax.calls(syntax.earlier(script, clear)[-1:], *syntax.BACKWARD))
    last = None
    for statement in candidates:
        if last and syntax.methods(statement, "zero_grad", "step"):
            break
        is_clip = syntax.attributes(statement, "grad") or syntax.calls(statement, "clip_grad_norm_", "clip_grad_value_")
        if syntax.calls(statement, *syntax.BACKWARD) or (last and is_clip):
            last = statement
    return expect(last, ast.stmt)


@repair.register
def add_to_grad(fix: fixes.AddToGrad, sources: Sources) -> list[Change]:
    """Turn an assignment to `.grad` into `+=`, unless it assigns a constant, zeros or a value made from a `.grad`."""
    script, statement = sources.at(fix.at)
    assignment = expect(statement, ast.Assign)
    target = expect(only(assignment.targets), ast.Attribute)
    require(target.attr == "grad" and not isinstance(assignment.value, ast.Constant))
    require(
        not syntax.attributes(assignment.value, "grad") and not syntax.calls(assignment.value, "zeros", "zeros_like")
    )
    start, end = script.end(target), script.start(assignment.value)
    return [Change(script, start, end, script.text_between(start, end).replace("=", "+=", 1))]


def _is_averaged(script: Script, backward: ast.stmt) -> bool:
    """Is the loss divided, as it is when several passes are meant to add up?"""
    loss = only(syntax.methods(backward, "backward")).receiver
    assignments = [
        node
        for node in syntax.earlier(script, backward)
        if any(syntax.same(target, loss) for target in syntax.stores(node))
    ]
    values = [loss, *assignments, *(node.value for node in assignments if isinstance(node, ast.Assign))]
    return any(isinstance(node, ast.BinOp | ast.AugAssign) and isinstance(node.op, ast.Div) for node in values)

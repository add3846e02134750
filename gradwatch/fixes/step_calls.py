"""This module makes the patches that put `zero_grad()`, `backward()` and `step()` in order, once each.

It also removes repeats from an optimizer's parameters, and turns an assignment to `.grad` into `+=`. Each registered
function handles one type of fix from `model/fixes.py`. Where the code is not as `require`, `expect` or `only` demands,
they raise `NoSafePatch`, and no patch is offered.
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
    """Move or remove a `zero_grad()` that comes between `backward()` and `step()`, or move the step into its loop."""
    script, clear = sources.at(fix.at)
    backward, update = sources.within(script, fix.backward), sources.within(script, fix.update)
    optimizer, cleared = names.stepped_optimizer(script, update), syntax.bare_method(clear, "zero_grad").receiver
    steps = syntax.methods(script.tree.scope(update), "step")
    if not syntax.same(cleared, optimizer):  # a module's clear can be moved only if it serves no other update
        require(len(syntax.calls(script.tree.scope(update), *syntax.BACKWARD)) == 1)
        require(not any(syntax.uses(step.call, cleared) for step in steps))
    others = [
        statement
        for method in syntax.methods(script.tree.scope(clear), "zero_grad")
        if (statement := syntax.statement_of(script, method.call)) is not clear
        if syntax.same(method.receiver, optimizer) or not any(syntax.uses(step.call, method.receiver) for step in steps)
    ]
    backward_or_with = syntax.outside_with(script, backward)

    if runs_once_for(script, backward, update):
        require(clear in syntax.between(script, backward_or_with, update))
        if set(others) & set(syntax.block(script, clear)):
            return [script.remove(clear)]
        return [script.take_out(clear), script.before(first_backward(script, backward), *script.lines_of(clear))]

    guard = script.tree.parents[update]
    if isinstance(guard, ast.If) and guard in syntax.later(script, backward_or_with):
        require(
            syntax.is_periodic(guard)
            and (clear in syntax.block(script, backward_or_with) or clear in syntax.earlier(script, update))
        )
        if set(others) & set(syntax.later(script, update)):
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
    script, made = sources.at(fix.at)
    given = names.given_parameters(only(filter(names.is_optimizer_call, syntax.find(made, ast.Call))))
    listed = only(syntax.assignments(script.tree.scope(made), given.id)).value if isinstance(given, ast.Name) else given
    require(
        syntax.methods(listed, "parameters") and not syntax.find(listed, ast.Dict) and not syntax.calls(listed, "dict")
    )
    return [script.replace(given, f"list(dict.fromkeys({script.text(given)}))")]


@repair.register
def remove_second_step(fix: fixes.RemoveSecondStep, sources: Sources) -> list[Change]:
    """Remove one of two `step()` calls on the same optimizer."""
    script, second = sources.at(fix.at)
    first = sources.within(script, fix.first)
    require(
        second in syntax.later(script, first)
        and syntax.same(names.stepped_optimizer(script, first), names.stepped_optimizer(script, second))
    )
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
    written = [node for node in syntax.attributes(script.tree.module, "step") if last_name(node.value) == name]
    if written:
        return [script.append(expect(script.tree.parents[only(written)], ast.Expr), "()")]
    require(not syntax.calls(script.tree.module, "scale"))
    statements = syntax.block(script, syntax.outside_with(script, backward))
    clear = only(method for method in syntax.methods(statements, "zero_grad") if last_name(method.receiver) == name)
    cleared, step = syntax.statement_of(script, clear.call), f"{script.text(clear.receiver)}.step()"
    require(cleared in statements)
    # The fix names the latest pass that reached the tensors. The step belongs after the first pass that
    # follows this optimizer's `zero_grad()`.
    last, following = None, syntax.later(script, cleared)
    if not syntax.calls(following, *syntax.BACKWARD):
        require(len(syntax.calls(statements, *syntax.BACKWARD)) == 1)
        following = syntax.earlier(script, cleared)
    for statement in following:
        if last and syntax.methods(statement, "zero_grad", "step"):
            break
        is_clip = syntax.attributes(statement, "grad") or syntax.calls(statement, "clip_grad_norm_", "clip_grad_value_")
        if syntax.calls(statement, *syntax.BACKWARD) or (last and is_clip):
            last = statement
    if len(syntax.calls(statements, *syntax.BACKWARD)) > 1:
        require(last and not syntax.calls(syntax.earlier(script, cleared)[-1:], *syntax.BACKWARD))
    return [script.after(expect(last, ast.stmt), step)]


@repair.register
def add_to_grad(fix: fixes.AddToGrad, sources: Sources) -> list[Change]:
    """Turn an assignment to `.grad` into `+=`."""
    script, statement = sources.at(fix.at)
    assignment = expect(statement, ast.Assign)
    target = expect(only(assignment.targets), ast.Attribute)
    require(target.attr == "grad" and not isinstance(assignment.value, ast.Constant))
    require(
        not syntax.attributes(assignment.value, "grad") and not syntax.calls(assignment.value, "zeros", "zeros_like")
    )
    start, end = script.span(target)[1], script.span(assignment.value)[0]
    return [Change(script, start, end, script.between(start, end).replace("=", "+=", 1))]


def _is_averaged(script: Script, backward: ast.stmt) -> bool:
    """Is the loss divided, as it is when several passes are meant to add up?"""
    loss = only(syntax.methods(backward, "backward")).receiver
    made = [
        node
        for node in syntax.earlier(script, backward)
        if any(syntax.same(target, loss) for target in syntax.stores(node))
    ]
    values = [loss, *made, *(node.value for node in made if isinstance(node, ast.Assign))]
    return any(isinstance(node, ast.BinOp | ast.AugAssign) and isinstance(node.op, ast.Div) for node in values)

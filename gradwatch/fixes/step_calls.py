"""This module edits the source so that `zero_grad()`, `backward()` and `step()` come in order, once each.

Where the code is not as `need`, `expect` or `only` requires, they raise `NoSafePatch`, and no edit is offered.
"""

import ast

from gradwatch.blame.source import last_name
from gradwatch.fixes import names
from gradwatch.fixes import syntax as s
from gradwatch.fixes.clears import end_of_update, first_backward, runs_once_for
from gradwatch.fixes.script import Change, Script, expect, need, only
from gradwatch.fixes.sources import Sources, ending, repair
from gradwatch.model import fixes


@repair.register
def move_clear(fix: fixes.MoveClear, sources: Sources) -> list[Change]:
    """Move or remove a `zero_grad()` that comes between `backward()` and `step()`, or move the step into its loop."""
    script, clear = sources.at(fix.at)
    backward, update = sources.within(script, fix.backward), sources.within(script, fix.update)
    optimizer, cleared = names.stepped(script, update), s.bare_method(clear, "zero_grad").receiver
    steps = s.methods(script.tree.scope(update), "step")
    if not s.same(cleared, optimizer):  # a module's clear can be moved only if it serves no other update
        need(len(s.calls(script.tree.scope(update), *s.BACKWARD)) == 1)
        need(not any(s.uses(step.call, cleared) for step in steps))
    others = [
        statement
        for method in s.methods(script.tree.scope(clear), "zero_grad")
        if (statement := s.statement_of(script, method.call)) is not clear
        if s.same(method.receiver, optimizer) or not any(s.uses(step.call, method.receiver) for step in steps)
    ]
    backward_or_with = s.outside_with(script, backward)

    if runs_once_for(script, backward, update):
        need(clear in s.between(script, backward_or_with, update))
        if set(others) & set(s.block(script, clear)):
            return [script.remove(clear)]
        return [script.take(clear), script.before(first_backward(script, backward), *script.lines_of(clear))]

    guard = script.tree.parents[update]
    if isinstance(guard, ast.If) and guard in s.later(script, backward_or_with):
        need(
            s.is_periodic(guard) and (clear in s.block(script, backward_or_with) or clear in s.earlier(script, update))
        )
        if set(others) & set(s.later(script, update)):
            return [script.remove(clear)]
        return [script.take(clear), script.after(end_of_update(script, update), *script.lines_of(clear))]

    loop = expect(script.tree.parents[backward_or_with], ast.For)
    need(clear in s.earlier(script, backward_or_with) and update in s.later(script, loop)[:1])
    if _is_averaged(script, backward):
        return [script.take(clear), script.before(loop, *script.lines_of(clear))]
    need(not s.methods(s.later(script, update), "update") and not s.find(loop, ast.Continue))
    return [script.take(update), script.after(loop.body[-1], *script.lines_of(update))]


@repair.register
def list_once(fix: fixes.ListOnce, sources: Sources) -> list[Change]:
    """Remove the repeats from the parameters that an optimizer is given."""
    script, made = sources.at(fix.at)
    given = names.given_parameters(only(filter(names.is_optimizer_call, s.find(made, ast.Call))))
    listed = only(s.assignments(script.tree.scope(made), given.id)).value if isinstance(given, ast.Name) else given
    need(s.methods(listed, "parameters") and not s.find(listed, ast.Dict) and not s.calls(listed, "dict"))
    return [script.replace(given, f"list(dict.fromkeys({script.text(given)}))")]


@repair.register
def remove_second_step(fix: fixes.RemoveSecondStep, sources: Sources) -> list[Change]:
    """Remove one of two `step()` calls on the same optimizer."""
    script, second = sources.at(fix.at)
    first = sources.within(script, fix.first)
    need(second in s.later(script, first) and s.same(names.stepped(script, first), names.stepped(script, second)))
    plain = [step for step in (first, second) if not s.bare_method(step, "step").call.args]
    need(plain)
    # If the block clears an optimizer that it never steps, the second step was meant for that one.
    steps = [step.call for step in s.methods(s.block(script, second), "step")]
    for clear in s.methods(s.block(script, second), "zero_grad"):
        need(s.uses(steps, clear.receiver))
    return [script.remove(plain[-1])]


@repair.register
def add_step(fix: fixes.AddStep, sources: Sources) -> list[Change]:
    """Add the missing `step()` after the backward pass and any clipping, or the parentheses that `.step` lacks."""
    script, backward = sources.at(fix.at)
    name = ending(fix.optimizer)
    written = [node for node in s.attributes(script.tree.module, "step") if last_name(node.value) == name]
    if written:
        return [script.append(expect(script.tree.parents[only(written)], ast.Expr), "()")]
    need(not s.calls(script.tree.module, "scale"))
    statements = s.block(script, s.outside_with(script, backward))
    clear = only(m for m in s.methods(statements, "zero_grad") if last_name(m.receiver) == name)
    cleared, step = s.statement_of(script, clear.call), f"{script.text(clear.receiver)}.step()"
    need(cleared in statements)
    # The fix names the latest pass that reached the tensors. The step belongs after the first pass that
    # follows this optimizer's `zero_grad()`.
    last, following = None, s.later(script, cleared)
    if not s.calls(following, *s.BACKWARD):
        need(len(s.calls(statements, *s.BACKWARD)) == 1)
        following = s.earlier(script, cleared)
    for statement in following:
        if last and s.methods(statement, "zero_grad", "step"):
            break
        is_clip = s.attributes(statement, "grad") or s.calls(statement, "clip_grad_norm_", "clip_grad_value_")
        if s.calls(statement, *s.BACKWARD) or (last and is_clip):
            last = statement
    if len(s.calls(statements, *s.BACKWARD)) > 1:
        need(last and not s.calls(s.earlier(script, cleared)[-1:], *s.BACKWARD))
    return [script.after(expect(last, ast.stmt), step)]


@repair.register
def add_to_grad(fix: fixes.AddToGrad, sources: Sources) -> list[Change]:
    """Turn an assignment to `.grad` into `+=`."""
    script, statement = sources.at(fix.at)
    assignment = expect(statement, ast.Assign)
    target = expect(only(assignment.targets), ast.Attribute)
    need(target.attr == "grad" and not isinstance(assignment.value, ast.Constant))
    need(not s.attributes(assignment.value, "grad") and not s.calls(assignment.value, "zeros", "zeros_like"))
    start, end = script.span(target)[1], script.span(assignment.value)[0]
    return [Change(script, start, end, script.between(start, end).replace("=", "+=", 1))]


def _is_averaged(script: Script, backward: ast.stmt) -> bool:
    """Is the loss divided, as it is when several passes are meant to add up?"""
    loss = only(s.methods(backward, "backward")).receiver
    made = [node for node in s.earlier(script, backward) if any(s.same(t, loss) for t in s.stores(node))]
    values = [loss, *made, *(node.value for node in made if isinstance(node, ast.Assign))]
    return any(isinstance(node, ast.BinOp | ast.AugAssign) and isinstance(node.op, ast.Div) for node in values)

"""This module makes the patches that let gradient clipping and `GradScaler` act on the right gradient, at its true
scale.

Each registered function handles one type of fix from `model/fixes.py`. Where the code is not as `require`, `expect` or
`only` demands, they raise `NoSafePatch`, and no patch is offered.
"""

import ast

from gradwatch.blame.source import last_name
from gradwatch.fixes import names, syntax
from gradwatch.fixes.script import Change, only, require
from gradwatch.fixes.sources import Sources, is_in, repair
from gradwatch.model import fixes

_ITERATORS = ("parameters", "filter", "map", "chain", "iter")


@repair.register
def clip_in_place(fix: fixes.ClipInPlace, sources: Sources) -> list[Change]:
    """Turn a `p.grad.clamp(...)` whose result is dropped into `clamp_`."""
    script, clip = sources.at(fix.at)
    method = syntax.bare_method(clip, "clamp", "clip", "clamp_min", "clamp_max")
    require(syntax.attributes(method.receiver, "grad"))
    return [script.rename(method.attribute, f"{method.attribute.attr}_")]


@repair.register
def move_clip(fix: fixes.MoveClip, sources: Sources) -> list[Change]:
    """Move a clip to just before the step, with an `unscale_` if a scaler steps.

    In a closure it goes after `backward()`.
    """
    script, clip = sources.at(fix.at)
    update = sources.within(script, fix.update)
    optimizer, step = names.stepped_optimizer(script, update), only(syntax.methods(update, "step"))
    while isinstance(above := script.tree.parents[clip], ast.For | ast.If) and above.body + above.orelse == [clip]:
        clip = above
    if script.tree.scope(clip) is not script.tree.scope(update):
        backward = sources.within(script, fix.backward)
        require(step.receiver is optimizer and not isinstance(script.tree.parents[update], ast.If))
        require(
            isinstance(clip, ast.Expr)
            and backward in syntax.later(script, clip)
            and not syntax.loop_around(script, clip)
        )
        require(len(syntax.methods(script.tree.scope(clip), "backward")) == 1)
        return [script.take_out(clip), script.after(backward, *script.lines_of(clip))]
    require(syntax.loop_around(script, clip) is syntax.loop_around(script, update))
    first, last = sorted((clip.lineno, update.lineno))
    between = [
        node for node in script.tree.statements if first < node.lineno < last and not syntax.contains(clip, node)
    ]
    require(not any(syntax.uses(clip, target) for target in syntax.stores(between)))
    if isinstance(clip, ast.Assign) and clip.lineno < update.lineno:  # its result must not be missed where it was
        require(
            clip in syntax.block(script, update)
            and not any(syntax.uses(between, target) for target in syntax.stores(clip))
        )
    lines = script.lines_of(clip)
    if step.receiver is optimizer:
        require(not step.call.args and not step.call.keywords)
    elif not _unscale_calls(syntax.earlier(script, update), optimizer):
        require(not _unscale_calls(script.tree.scope(update), optimizer))
        lines.insert(0, f"{script.text(step.receiver)}.unscale_({script.text(optimizer)})")
    return [script.take_out(clip), script.before(update, *lines)]


@repair.register
def add_unscale(fix: fixes.AddUnscale, sources: Sources) -> list[Change]:
    """Put `scaler.unscale_(optimizer)` before a clip, or move it there if it comes too late."""
    script, clip = sources.at(fix.at)
    if is_in(script, fix.backward):
        backward = syntax.outside_with(script, sources.within(script, fix.backward))
        if script.tree.scope(clip) is not script.tree.scope(backward):  # a helper clips, some time after this
            require(syntax.later(script, backward))
            clip = syntax.later(script, backward)[0]
    # `unscale_` may run only once for each step, so it has to go in the step's own block.
    for level in (clip, *syntax.enclosing(script, clip)):
        bare = [statement for statement in syntax.until_backward(script, level) if isinstance(statement, ast.Expr)]
        steps = [
            step for step in syntax.methods(bare, "step") if step.call.args and names.is_scaler(script, step.receiver)
        ]
        if steps:
            break
    require(steps and not syntax.calls(level, *syntax.BACKWARD))
    changes, lines = [], []
    for step in steps:
        if _unscale_calls(syntax.earlier(script, level), step.call.args[0]):
            continue
        if found := _unscale_calls(script.tree.scope(level), step.call.args[0]):
            late = syntax.statement_of(script, only(found))
            require(late in syntax.later(script, level))
            changes.append(script.take_out(late))
            lines += script.lines_of(late)
        else:
            scaler, optimizer = (names.text_at(script, node, level) for node in (step.receiver, step.call.args[0]))
            lines.append(f"{scaler}.unscale_({optimizer})")
    require(lines)
    return [script.before(level, *lines), *changes]


@repair.register
def step_through_scaler(fix: fixes.StepThroughScaler, sources: Sources) -> list[Change]:
    """Turn `optimizer.step()` into `scaler.step(optimizer)`, and add `scaler.update()` if there is none."""
    script, update = sources.at(fix.at)
    step = syntax.bare_method(update, "step")
    require(not step.call.args and not step.call.keywords)
    scaler = only(syntax.methods(sources.within(script, fix.backward), "scale")).receiver
    name, scope = names.text_at(script, scaler, update), script.tree.scope(update)
    require(not any(syntax.uses(other.call.args, step.receiver) for other in syntax.methods(scope, "step")))
    changes = [script.replace(step.call, f"{name}.step({script.text(step.receiver)})")]
    updates = [method for method in syntax.methods(scope, "update") if syntax.same(method.receiver, scaler)]
    require(all(method.call.lineno > update.lineno for method in updates))
    return changes if updates else [*changes, script.after(update, f"{name}.update()")]


def _unscale_calls(nodes: syntax.Nodes, optimizer: ast.expr) -> list[ast.Call]:
    """Return the calls of `unscale_` for this optimizer."""
    return [call for call in syntax.calls(nodes, "unscale_") if syntax.uses(call, optimizer)]


@repair.register
def keep_parameters(fix: fixes.KeepParameters, sources: Sources) -> list[Change]:
    """Make a list of the iterator of parameters that a clip is given, so that it is not empty the second time."""
    script, clip = sources.at(fix.at)
    given = names.given_parameters(only(syntax.calls(clip, "clip_grad_norm_", "clip_grad_value_")))
    require(isinstance(given, ast.Name | ast.Attribute))
    value = only(syntax.assignments(script.tree.module, last_name(given))).value
    if isinstance(value, ast.GeneratorExp):
        return [script.replace(value, f"[{script.text(value)[1:-1]}]")]
    require(syntax.callee(value) in _ITERATORS)
    return [script.replace(value, f"list({script.text(value)})")]

"""Make a clip act on the gradient that is applied, at its true scale."""

import ast

from gradwatch.blame.source import last_name
from gradwatch.fixes import names
from gradwatch.fixes import syntax as s
from gradwatch.fixes.script import Change, need, only
from gradwatch.fixes.sources import Sources, is_in, repair
from gradwatch.model import fixes

_ITERATORS = ("parameters", "filter", "map", "chain", "iter")


@repair.register
def clip_in_place(fix: fixes.ClipInPlace, sources: Sources) -> list[Change]:
    script, clip = sources.at(fix.at)
    method = s.bare_method(clip, "clamp", "clip", "clamp_min", "clamp_max")
    need(s.attributes(method.receiver, "grad"))
    return [script.rename(method.attribute, f"{method.attribute.attr}_")]


@repair.register
def move_clip(fix: fixes.MoveClip, sources: Sources) -> list[Change]:
    script, clip = sources.at(fix.at)
    update = sources.within(script, fix.update)
    optimizer, step = names.stepped(script, update), only(s.methods(update, "step"))
    while isinstance(above := script.tree.parents[clip], ast.For | ast.If) and above.body + above.orelse == [clip]:
        clip = above
    if script.tree.scope(clip) is not script.tree.scope(update):
        backward = sources.within(script, fix.backward)
        need(step.receiver is optimizer and not isinstance(script.tree.parents[update], ast.If))
        need(isinstance(clip, ast.Expr) and backward in s.later(script, clip) and not s.loop_around(script, clip))
        need(len(s.methods(script.tree.scope(clip), "backward")) == 1)
        return [script.take(clip), script.after(backward, *script.lines_of(clip))]
    need(s.loop_around(script, clip) is s.loop_around(script, update))
    first, last = sorted((clip.lineno, update.lineno))
    passed = [node for node in script.tree.statements if first < node.lineno < last and not s.holds(clip, node)]
    need(not any(s.uses(clip, target) for target in s.stores(passed)))
    if isinstance(clip, ast.Assign) and clip.lineno < update.lineno:  # its result must not be missed where it was
        need(clip in s.block(script, update) and not any(s.uses(passed, target) for target in s.stores(clip)))
    lines = script.lines_of(clip)
    if step.receiver is optimizer:
        need(not step.call.args and not step.call.keywords)
    elif not _unscalings(s.earlier(script, update), optimizer):
        need(not _unscalings(script.tree.scope(update), optimizer))
        lines.insert(0, f"{script.text(step.receiver)}.unscale_({script.text(optimizer)})")
    return [script.take(clip), script.before(update, *lines)]


@repair.register
def add_unscale(fix: fixes.AddUnscale, sources: Sources) -> list[Change]:
    script, clip = sources.at(fix.at)
    if is_in(script, fix.backward):
        backward = s.outside_with(script, sources.within(script, fix.backward))
        if script.tree.scope(clip) is not script.tree.scope(backward):  # a helper clips, some time after this
            need(s.later(script, backward))
            clip = s.later(script, backward)[0]
    # `unscale_` may run only once for each step, so it has to go in the step's own block.
    for level in (clip, *s.enclosing(script, clip)):
        bare = [statement for statement in s.until_backward(script, level) if isinstance(statement, ast.Expr)]
        steps = [step for step in s.methods(bare, "step") if step.call.args and names.is_scaler(script, step.receiver)]
        if steps:
            break
    need(steps and not s.calls(level, *s.BACKWARD))
    changes, lines = [], []
    for step in steps:
        if _unscalings(s.earlier(script, level), step.call.args[0]):
            continue
        if found := _unscalings(script.tree.scope(level), step.call.args[0]):
            late = s.statement_of(script, only(found))
            need(late in s.later(script, level))
            changes.append(script.take(late))
            lines += script.lines_of(late)
        else:
            scaler, optimizer = (names.text_at(script, node, level) for node in (step.receiver, step.call.args[0]))
            lines.append(f"{scaler}.unscale_({optimizer})")
    need(lines)
    return [script.before(level, *lines), *changes]


@repair.register
def step_through_scaler(fix: fixes.StepThroughScaler, sources: Sources) -> list[Change]:
    script, update = sources.at(fix.at)
    step = s.bare_method(update, "step")
    need(not step.call.args and not step.call.keywords)
    scaler = only(s.methods(sources.within(script, fix.backward), "scale")).receiver
    name, scope = names.text_at(script, scaler, update), script.tree.scope(update)
    need(not any(s.uses(other.call.args, step.receiver) for other in s.methods(scope, "step")))
    changes = [script.replace(step.call, f"{name}.step({script.text(step.receiver)})")]
    updates = [method for method in s.methods(scope, "update") if s.same(method.receiver, scaler)]
    need(all(method.call.lineno > update.lineno for method in updates))
    return changes if updates else [*changes, script.after(update, f"{name}.update()")]


def _unscalings(nodes: s.Nodes, optimizer: ast.expr) -> list[ast.Call]:
    return [call for call in s.calls(nodes, "unscale_") if s.uses(call, optimizer)]


@repair.register
def keep_parameters(fix: fixes.KeepParameters, sources: Sources) -> list[Change]:
    script, clip = sources.at(fix.at)
    given = names.given_parameters(only(s.calls(clip, "clip_grad_norm_", "clip_grad_value_")))
    need(isinstance(given, ast.Name | ast.Attribute))
    value = only(s.assignments(script.tree.module, last_name(given))).value
    if isinstance(value, ast.GeneratorExp):
        return [script.replace(value, f"[{script.text(value)[1:-1]}]")]
    need(s.callee(value) in _ITERATORS)
    return [script.replace(value, f"list({script.text(value)})")]

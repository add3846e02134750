"""This module makes the patches that let gradient clipping and `GradScaler` act on the right, unscaled gradient.

A *clip* is a statement such as `clip_grad_norm_(...)`, and an *update* is the statement with the optimizer's step.

Each registered function handles one type of fix that a rule can attach to a finding (see `model/fixes.py`), and returns
the text changes that `gradwatch fix` and `show --diff` offer. `sources.at` returns the file and the statement at a line
that the fix names, and `sources.within` the statement at a line that must be in the same file. Those two, `require`,
`expect` and `only` raise `NoSafePatch` if the code has another form than expected, and the finding then gets no patch.
"""

import ast

from gradwatch.blame.source import last_name
from gradwatch.fixes import names, syntax
from gradwatch.fixes.script import Change, NoSafePatch, Script, only, require
from gradwatch.fixes.sources import Sources, is_site_in, repair
from gradwatch.model import fixes

_ITERATORS = ("parameters", "filter", "map", "chain", "iter")
"""These functions return an iterator, which is empty after its first use."""


@repair.register
def clip_in_place(fix: fixes.ClipInPlace, sources: Sources) -> list[Change]:
    """Turn a `p.grad.clamp(...)` whose result is dropped into `clamp_`."""
    script, clip = sources.at(fix.at)
    method = syntax.bare_method(clip, "clamp", "clip", "clamp_min", "clamp_max")
    require(syntax.attributes(method.receiver, "grad"))
    return [script.rename(method.attribute, f"{method.attribute.attr}_")]


@repair.register
def move_clip(fix: fixes.MoveClip, sources: Sources) -> list[Change]:
    """Move a clip to just before the step, with an `unscale_` if a scaler steps and there is none yet.

    A `for` or `if` that holds only the clip moves with it. In the step's closure, the clip goes after `backward()`.
    """
    script, clip = sources.at(fix.at)
    update = sources.within(script, fix.update)
    optimizer = names.stepped_optimizer(script, update)
    step = only(syntax.methods(update, "step"))
    is_direct_step = step.receiver is optimizer  # and not `scaler.step(optimizer)`
    clip = _with_its_wrappers(script, clip)
    if script.tree.scope(clip) is not script.tree.scope(update):
        require(is_direct_step and not isinstance(script.tree.parents[update], ast.If))
        return _move_in_closure(script, clip, sources.within(script, fix.backward))
    _require_movable(script, clip, update)
    lines = script.lines_of(clip)
    if is_direct_step:
        require(not step.call.args and not step.call.keywords)
    elif not _unscale_calls(syntax.earlier(script, update), optimizer):
        require(not _unscale_calls(script.tree.scope(update), optimizer))
        lines.insert(0, f"{script.text(step.receiver)}.unscale_({script.text(optimizer)})")
    return [script.take_out(clip), script.before(update, *lines)]


def _with_its_wrappers(script: Script, clip: ast.stmt) -> ast.stmt:
    """Return the outermost `for` or `if` that holds nothing but the clip, or else the clip itself."""
    parent = script.tree.parents[clip]
    if isinstance(parent, ast.For | ast.If) and parent.body + parent.orelse == [clip]:
        return _with_its_wrappers(script, parent)
    return clip


def _move_in_closure(script: Script, clip: ast.stmt, backward: ast.stmt) -> list[Change]:
    """Move a clip below the only backward pass of its function."""
    require(isinstance(clip, ast.Expr) and not syntax.loop_around(script, clip))
    require(backward in syntax.later(script, clip))
    require(len(syntax.methods(script.tree.scope(clip), "backward")) == 1)
    return [script.take_out(clip), script.after(backward, *script.lines_of(clip))]


def _require_movable(script: Script, clip: ast.stmt, update: ast.stmt) -> None:
    """Give up unless the clip is in the update's loop, and independent of the statements that it would move past."""
    require(syntax.loop_around(script, clip) is syntax.loop_around(script, update))
    first, last = sorted((clip.lineno, update.lineno))
    between = [
        node for node in script.tree.statements if first < node.lineno < last and not syntax.contains(clip, node)
    ]
    require(not any(syntax.uses(clip, target) for target in syntax.stores(between)))
    if isinstance(clip, ast.Assign) and clip.lineno < update.lineno:  # `norm = clip_grad_norm_(...)` moves down
        require(clip in syntax.block(script, update))
        require(not any(syntax.uses(between, target) for target in syntax.stores(clip)))


@repair.register
def add_unscale(fix: fixes.AddUnscale, sources: Sources) -> list[Change]:
    """Put `scaler.unscale_(optimizer)` before a clip, or move it there if it comes too late."""
    script, clip = sources.at(fix.at)
    if is_site_in(script, fix.backward):
        backward = syntax.outside_with(script, sources.within(script, fix.backward))
        if script.tree.scope(clip) is not script.tree.scope(backward):
            # The clip is in another function, so unscale directly after the backward pass.
            require(syntax.later(script, backward))
            clip = syntax.later(script, backward)[0]
    anchor, steps = _scaler_steps_after(script, clip)
    require(not syntax.calls(anchor, *syntax.BACKWARD))
    removals = []
    lines = []
    for step in steps:
        optimizer = step.call.args[0]
        if _unscale_calls(syntax.earlier(script, anchor), optimizer):
            continue
        if late_calls := _unscale_calls(script.tree.scope(anchor), optimizer):
            late = syntax.statement_of(script, only(late_calls))
            require(late in syntax.later(script, anchor))
            removals.append(script.take_out(late))
            lines += script.lines_of(late)
        else:
            scaler = names.text_at(script, step.receiver, anchor)
            lines.append(f"{scaler}.unscale_({names.text_at(script, optimizer, anchor)})")
    require(lines)
    return [script.before(anchor, *lines), *removals]


def _scaler_steps_after(script: Script, clip: ast.stmt) -> tuple[ast.stmt, list[syntax.Method]]:
    """Return the statement above which `unscale_` goes, and the `scaler.step(optimizer)` calls that follow it.

    That statement is or contains the clip. It is in the steps' own block, as `unscale_` may run only once for each
    step.
    """
    for anchor in (clip, *syntax.enclosing(script, clip)):
        bare = [statement for statement in syntax.until_backward(script, anchor) if isinstance(statement, ast.Expr)]
        steps = [
            step for step in syntax.methods(bare, "step") if step.call.args and names.is_scaler(script, step.receiver)
        ]
        if steps:
            return anchor, steps
    raise NoSafePatch


@repair.register
def step_through_scaler(fix: fixes.StepThroughScaler, sources: Sources) -> list[Change]:
    """Turn `optimizer.step()` into `scaler.step(optimizer)`, and add `scaler.update()` if there is none."""
    script, update = sources.at(fix.at)
    step = syntax.bare_method(update, "step")
    require(not step.call.args and not step.call.keywords)
    scaler = only(syntax.methods(sources.within(script, fix.backward), "scale")).receiver
    name = names.text_at(script, scaler, update)
    scope = script.tree.scope(update)
    # If the scaler steps this optimizer elsewhere, the patch would step it twice.
    require(not any(syntax.uses(other.call.args, step.receiver) for other in syntax.methods(scope, "step")))
    changes = [script.replace(step.call, f"{name}.step({script.text(step.receiver)})")]
    scaler_updates = [method for method in syntax.methods(scope, "update") if syntax.same(method.receiver, scaler)]
    require(all(method.call.lineno > update.lineno for method in scaler_updates))
    return changes if scaler_updates else [*changes, script.after(update, f"{name}.update()")]


def _unscale_calls(nodes: syntax.Nodes, optimizer: ast.expr) -> list[ast.Call]:
    """Return the calls of `unscale_` for this optimizer."""
    return [call for call in syntax.calls(nodes, "unscale_") if syntax.uses(call, optimizer)]


@repair.register
def keep_parameters(fix: fixes.KeepParameters, sources: Sources) -> list[Change]:
    """Make a list of the iterator of parameters that a clip is given, so that it is not empty the second time."""
    script, clip = sources.at(fix.at)
    parameters = names.parameters_argument(only(syntax.calls(clip, "clip_grad_norm_", "clip_grad_value_")))
    require(isinstance(parameters, ast.Name | ast.Attribute))
    value = only(syntax.assignments(script.tree.module, last_name(parameters))).value
    if isinstance(value, ast.GeneratorExp):
        return [script.replace(value, f"[{script.text(value)[1:-1]}]")]
    require(syntax.callee(value) in _ITERATORS)
    return [script.replace(value, f"list({script.text(value)})")]

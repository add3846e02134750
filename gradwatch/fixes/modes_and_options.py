"""This module makes the patches for what surrounds an update: options, train mode, the scheduler and accumulation.

One patch also makes `backward()` cover a term that is added to the loss too late. Each registered function handles one
type of fix from `model/fixes.py`. Where the code is not as `require`, `expect` or `only` demands, they raise
`NoSafePatch`, and no patch is offered.
"""

import ast

from gradwatch.blame.source import last_name
from gradwatch.fixes import syntax
from gradwatch.fixes.script import Change, expect, only, require
from gradwatch.fixes.sources import Sources, repair
from gradwatch.model import fixes


@repair.register
def clip_once(fix: fixes.ClipOnce, sources: Sources) -> list[Change]:
    """Make a clip run once for each update, and not after every micro-batch."""
    script, clip = sources.at(fix.at)
    update = sources.within(script, fix.update)
    call = syntax.bare_method(clip, "clip_grad_norm_", "clip_grad_value_")
    if update in syntax.later(script, clip):  # Accelerate skips `step()` until the last accumulation step
        blocks = [above for above in syntax.enclosing(script, clip) if isinstance(above, ast.With)]
        accelerator = only(
            syntax.methods([item.context_expr for block in blocks for item in block.items], "accumulate")
        )
        header = f"if {script.text(accelerator.receiver)}.sync_gradients:"
        return [script.replace_lines(clip, clip, script.nested(header, script.lines_of(clip)))]
    require(not syntax.bare_method(update, "step").call.args and script.tree.scope(clip) is script.tree.scope(update))
    passed = [node for node in script.tree.statements if clip.lineno < node.lineno < update.lineno]
    require(clip.lineno < update.lineno and not any(syntax.uses(call.call, target) for target in syntax.stores(passed)))
    require(len(syntax.block(script, clip)) > 1)
    return [script.take_out(clip), script.before(update, *script.lines_of(clip))]


@repair.register
def rename_option(fix: fixes.RenameOption, sources: Sources) -> list[Change]:
    """Correct a misspelt key in the parameter groups, provided that nothing else in the file uses that string."""
    script, statement = sources.at(fix.at)
    scope = script.tree.scope(statement)
    groups = [
        table for table in syntax.find(scope, ast.Dict) if "params" in [getattr(key, "value", 0) for key in table.keys]
    ]
    keys = [key for group in groups for key in group.keys if key] + [
        subscript.slice for subscript in syntax.find(scope, ast.Subscript) if isinstance(subscript.ctx, ast.Store)
    ]
    named = [key for key in keys if isinstance(key, ast.Constant) and key.value == fix.name]
    require(named and not any(getattr(key, "value", None) == fix.option for key in keys))
    require(len(named) == sum(constant.value == fix.name for constant in syntax.find(script.tree.module, ast.Constant)))
    return [script.replace(key, script.text(key).replace(fix.name, fix.option)) for key in named]


@repair.register
def set_in_groups(fix: fixes.SetInGroups, sources: Sources) -> list[Change]:
    """Turn `optimizer.lr = x`, which does nothing, into a loop that sets the option in each parameter group."""
    script, statement = sources.at(fix.at)
    assignment = expect(statement, ast.Assign)
    target = expect(only(assignment.targets), ast.Attribute)
    require(not any(name.id == "group" for name in syntax.find(script.tree.scope(statement), ast.Name)))
    header = f"for group in {script.text(target.value)}.param_groups:"
    if syntax.uses(script.tree.module, target) or syntax.find(assignment.value, ast.Call):  # the attribute has to stay
        return [script.after(statement, *script.nested(header, [f'group["{fix.option}"] = {script.text(target)}']))]
    lines = script.lines_with(statement, f'group["{fix.option}"] = {script.text(assignment.value)}')
    return [script.replace_lines(statement, statement, script.nested(header, lines))]


@repair.register
def restore_train_mode(fix: fixes.RestoreTrainMode, sources: Sources) -> list[Change]:
    """Add `model.train()` after the `no_grad` block that a `model.eval()` was meant for."""
    script, statement = sources.at(fix.at)
    module, rest = syntax.bare_method(statement, "eval").receiver, syntax.later(script, statement)
    blocks = [
        other
        for other in rest
        if isinstance(other, ast.With) and syntax.calls(other.items[0], "no_grad", "inference_mode")
    ]
    last = only(blocks)
    after = syntax.until_backward(script, last)
    require(
        not syntax.find([*syntax.between(script, statement, last), last], ast.Return)
        and not syntax.calls(last, *syntax.BACKWARD)
    )
    require(not any(syntax.same(call.func, module) for call in syntax.find(after, ast.Call)))
    return [script.after(last, f"{script.text(module)}.train()")]


@repair.register
def backward_after_sum(fix: fixes.BackwardAfterSum, sources: Sources) -> list[Change]:
    """Make `backward()` cover a term that is added to the loss: call it on the total, or move it below the sum."""
    script, backward = sources.at(fix.at)
    added, loss = sources.within(script, fix.added), syntax.bare_method(backward, "backward").receiver
    total = expect(only(syntax.stores(added)), ast.Name)
    require(isinstance(loss, ast.Name) and (syntax.uses(added, loss) or syntax.same(total, loss)))
    if added in syntax.earlier(script, backward):
        return [script.replace(loss, total.id)]
    require(added in syntax.later(script, backward) and syntax.same(total, loss))
    passed = syntax.between(script, backward, added)
    require(
        not syntax.attributes(passed, "grad")
        and not any("step" in last_name(call) or "grad" in last_name(call) for call in syntax.find(passed, ast.Call))
    )
    return [script.take_out(backward), script.after(added, *script.lines_of(backward))]


@repair.register
def step_each_epoch(fix: fixes.StepEachEpoch, sources: Sources) -> list[Change]:
    """Move `scheduler.step()` out of the loop over the batches, to just after it."""
    script, scheduler_step = sources.at(fix.at)
    require(not syntax.bare_method(scheduler_step, "step").call.args)
    loop = expect(script.tree.parents[scheduler_step], ast.For)
    require(syntax.calls(loop, *syntax.BACKWARD) and not loop.orelse)
    require(syntax.loop_around(script, loop) or "epoch" in syntax.function_name(script, loop))
    taken, moved = script.take_out(scheduler_step), script.after(loop, *script.lines_of(scheduler_step))
    if scheduler_step is loop.body[-1]:
        return [Change(script, taken.start, moved.start, moved.text.lstrip("\r\n"))]
    return [taken, moved]


@repair.register
def step_on_zero_remainder(fix: fixes.StepOnZeroRemainder, sources: Sources) -> list[Change]:
    """Turn the `if i % n:` around an accumulating step into `if i % n == 0:`."""
    script, update = sources.at(fix.at)
    guard = expect(script.tree.parents[update], ast.If)
    require(update in guard.body and not guard.orelse and isinstance(expect(guard.test, ast.BinOp).op, ast.Mod))
    return [script.append(guard.test, " == 0")]

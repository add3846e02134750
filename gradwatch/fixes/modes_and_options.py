"""This module makes the patches for an optimizer's options, train mode, the scheduler and gradient accumulation.

One patch also makes `backward()` cover a term that is added to the loss too late.

Each registered function handles one type of fix that a rule can attach to a finding (see `model/fixes.py`), and returns
the text changes that `gradwatch fix` and `show --diff` offer. `sources.at` returns the file and the statement at a line
that the fix names, and `sources.within` the statement at a line that must be in the same file. Those two, `require`,
`expect` and `only` raise `NoSafePatch` if the code has another form than expected, and the finding then gets no patch.
"""

import ast

from gradwatch.blame.source import last_name
from gradwatch.fixes import syntax
from gradwatch.fixes.script import Change, expect, only, require
from gradwatch.fixes.sources import Sources, repair
from gradwatch.model import fixes


@repair.register
def clip_once(fix: fixes.ClipOnce, sources: Sources) -> list[Change]:
    """Make gradient clipping run once for each optimizer step, and not after every micro-batch.

    Under Accelerate's `accumulate`, it goes under `if accelerator.sync_gradients`. Otherwise it moves down to the step.
    """
    script, clip = sources.at(fix.at)
    update = sources.within(script, fix.update)
    clipping = syntax.bare_method(clip, "clip_grad_norm_", "clip_grad_value_")
    if update in syntax.later(script, clip):  # Accelerate skips `step()` until the last accumulation step
        blocks = [above for above in syntax.enclosing(script, clip) if isinstance(above, ast.With)]
        accelerator = only(
            syntax.methods([item.context_expr for block in blocks for item in block.items], "accumulate")
        )
        header = f"if {script.text(accelerator.receiver)}.sync_gradients:"
        return [script.replace_lines(clip, clip, script.nested(header, script.lines_of(clip)))]
    require(not syntax.bare_method(update, "step").call.args and script.tree.scope(clip) is script.tree.scope(update))
    moved_past = [node for node in script.tree.statements if clip.lineno < node.lineno < update.lineno]
    require(
        clip.lineno < update.lineno
        and not any(syntax.uses(clipping.call, target) for target in syntax.stores(moved_past))
    )
    require(len(syntax.block(script, clip)) > 1)  # or its block would be left empty
    return [script.take_out(clip), script.before(update, *script.lines_of(clip))]


@repair.register
def rename_option(fix: fixes.RenameOption, sources: Sources) -> list[Change]:
    """Correct a misspelt key in the parameter groups, provided that nothing else in the file uses that string."""
    script, statement = sources.at(fix.at)
    scope = script.tree.scope(statement)
    keys: list[ast.expr] = []  # those of `{"params": ...}` literals, and of assignments such as `group["lr"] = x`
    for literal in syntax.find(scope, ast.Dict):
        if any(getattr(key, "value", None) == "params" for key in literal.keys):
            keys += filter(None, literal.keys)  # a `**other` has `None` for its key
    keys += [node.slice for node in syntax.find(scope, ast.Subscript) if isinstance(node.ctx, ast.Store)]
    misspelt = [key for key in keys if isinstance(key, ast.Constant) and key.value == fix.name]
    require(misspelt and not any(getattr(key, "value", None) == fix.option for key in keys))
    uses_in_file = sum(constant.value == fix.name for constant in syntax.find(script.tree.module, ast.Constant))
    require(len(misspelt) == uses_in_file)
    return [script.replace(key, script.text(key).replace(fix.name, fix.option)) for key in misspelt]


@repair.register
def set_in_groups(fix: fixes.SetInGroups, sources: Sources) -> list[Change]:
    """Turn `optimizer.lr = x`, which does nothing, into a loop that sets the option in each parameter group."""
    script, statement = sources.at(fix.at)
    assignment = expect(statement, ast.Assign)
    target = expect(only(assignment.targets), ast.Attribute)
    require(not any(name.id == "group" for name in syntax.find(script.tree.scope(statement), ast.Name)))
    header = f"for group in {script.text(target.value)}.param_groups:"
    # The assignment stays if the attribute is read elsewhere, or if its value has a call, which must run only once.
    if syntax.uses(script.tree.module, target) or syntax.find(assignment.value, ast.Call):
        return [script.after(statement, *script.nested(header, [f'group["{fix.option}"] = {script.text(target)}']))]
    lines = script.lines_with(statement, f'group["{fix.option}"] = {script.text(assignment.value)}')
    return [script.replace_lines(statement, statement, script.nested(header, lines))]


@repair.register
def restore_train_mode(fix: fixes.RestoreTrainMode, sources: Sources) -> list[Change]:
    """Add `model.train()` after the `no_grad` block that a `model.eval()` was meant for."""
    script, statement = sources.at(fix.at)
    module = syntax.bare_method(statement, "eval").receiver
    evaluation = only(
        other
        for other in syntax.later(script, statement)
        if isinstance(other, ast.With) and syntax.calls(other.items[0], "no_grad", "inference_mode")
    )
    require(not syntax.find([*syntax.between(script, statement, evaluation), evaluation], ast.Return))
    require(not syntax.calls(evaluation, *syntax.BACKWARD))
    # If the module is called again before the next backward pass, that call may be meant for eval mode too.
    later_calls = syntax.find(syntax.until_backward(script, evaluation), ast.Call)
    require(not any(syntax.same(call.func, module) for call in later_calls))
    return [script.after(evaluation, f"{script.text(module)}.train()")]


@repair.register
def backward_after_sum(fix: fixes.BackwardAfterSum, sources: Sources) -> list[Change]:
    """Make `backward()` cover a term that is added to the loss: call it on the total, or move it below the sum."""
    script, backward = sources.at(fix.at)
    added = sources.within(script, fix.added)
    loss = syntax.bare_method(backward, "backward").receiver
    total = expect(only(syntax.stores(added)), ast.Name)
    require(isinstance(loss, ast.Name) and (syntax.uses(added, loss) or syntax.same(total, loss)))
    if added in syntax.earlier(script, backward):
        return [script.replace(loss, total.id)]
    require(added in syntax.later(script, backward) and syntax.same(total, loss))
    moved_past = syntax.between(script, backward, added)  # none of these statements may need the gradients
    require(not syntax.attributes(moved_past, "grad"))
    for call in syntax.find(moved_past, ast.Call):
        require("step" not in last_name(call) and "grad" not in last_name(call))
    return [script.take_out(backward), script.after(added, *script.lines_of(backward))]


@repair.register
def step_each_epoch(fix: fixes.StepEachEpoch, sources: Sources) -> list[Change]:
    """Move `scheduler.step()` out of the loop over the batches, to just after it."""
    script, scheduler_step = sources.at(fix.at)
    require(not syntax.bare_method(scheduler_step, "step").call.args)
    loop = expect(script.tree.parents[scheduler_step], ast.For)
    require(syntax.calls(loop, *syntax.BACKWARD) and not loop.orelse)
    require(syntax.loop_around(script, loop) or "epoch" in syntax.function_name(script, loop))
    removal = script.take_out(scheduler_step)
    insertion = script.after(loop, *script.lines_of(scheduler_step))
    if scheduler_step is loop.body[-1]:  # the two changes would overlap, so they are joined
        return [Change(script, removal.start, insertion.start, insertion.text.lstrip("\r\n"))]
    return [removal, insertion]


@repair.register
def step_on_zero_remainder(fix: fixes.StepOnZeroRemainder, sources: Sources) -> list[Change]:
    """Turn the `if i % n:` around an accumulating step into `if i % n == 0:`."""
    script, update = sources.at(fix.at)
    guard = expect(script.tree.parents[update], ast.If)
    require(update in guard.body and not guard.orelse and isinstance(expect(guard.test, ast.BinOp).op, ast.Mod))
    return [script.append(guard.test, " == 0")]

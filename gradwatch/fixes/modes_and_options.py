"""Put right what surrounds the update: options, modes, schedules and the passes that it adds up."""

import ast

from gradwatch.blame.source import last_name
from gradwatch.fixes import syntax as s
from gradwatch.fixes.script import Change, expect, need, only
from gradwatch.fixes.sources import Sources, repair
from gradwatch.model import fixes


@repair.register
def clip_once(fix: fixes.ClipOnce, sources: Sources) -> list[Change]:
    script, clip = sources.at(fix.at)
    update = sources.within(script, fix.update)
    call = s.bare_method(clip, "clip_grad_norm_", "clip_grad_value_")
    if update in s.later(script, clip):  # Accelerate's optimizer steps only when the window closes
        blocks = [above for above in s.enclosing(script, clip) if isinstance(above, ast.With)]
        accelerator = only(s.methods([item.context_expr for block in blocks for item in block.items], "accumulate"))
        header = f"if {script.text(accelerator.receiver)}.sync_gradients:"
        return [script.put(clip, clip, script.nested(header, script.lines_of(clip)))]
    need(not s.bare_method(update, "step").call.args and script.tree.scope(clip) is script.tree.scope(update))
    passed = [node for node in script.tree.statements if clip.lineno < node.lineno < update.lineno]
    need(clip.lineno < update.lineno and not any(s.uses(call.call, target) for target in s.stores(passed)))
    need(len(s.block(script, clip)) > 1)
    return [script.take(clip), script.before(update, *script.lines_of(clip))]


@repair.register
def rename_option(fix: fixes.RenameOption, sources: Sources) -> list[Change]:
    script, statement = sources.at(fix.at)
    scope = script.tree.scope(statement)
    groups = [
        table for table in s.find(scope, ast.Dict) if "params" in [getattr(key, "value", 0) for key in table.keys]
    ]
    keys = [key for group in groups for key in group.keys if key] + [
        subscript.slice for subscript in s.find(scope, ast.Subscript) if isinstance(subscript.ctx, ast.Store)
    ]
    named = [key for key in keys if isinstance(key, ast.Constant) and key.value == fix.name]
    need(named and not any(getattr(key, "value", None) == fix.option for key in keys))
    need(len(named) == sum(constant.value == fix.name for constant in s.find(script.tree.module, ast.Constant)))
    return [script.replace(key, script.text(key).replace(fix.name, fix.option)) for key in named]


@repair.register
def set_in_groups(fix: fixes.SetInGroups, sources: Sources) -> list[Change]:
    script, statement = sources.at(fix.at)
    assignment = expect(statement, ast.Assign)
    target = expect(only(assignment.targets), ast.Attribute)
    need(not any(name.id == "group" for name in s.find(script.tree.scope(statement), ast.Name)))
    header = f"for group in {script.text(target.value)}.param_groups:"
    if s.uses(script.tree.module, target) or s.find(assignment.value, ast.Call):  # the attribute has to stay
        return [script.after(statement, *script.nested(header, [f'group["{fix.option}"] = {script.text(target)}']))]
    lines = script.lines_with(statement, f'group["{fix.option}"] = {script.text(assignment.value)}')
    return [script.put(statement, statement, script.nested(header, lines))]


@repair.register
def restore_train_mode(fix: fixes.RestoreTrainMode, sources: Sources) -> list[Change]:
    script, statement = sources.at(fix.at)
    module, rest = s.bare_method(statement, "eval").receiver, s.later(script, statement)
    blocks = [
        other for other in rest if isinstance(other, ast.With) and s.calls(other.items[0], "no_grad", "inference_mode")
    ]
    last = only(blocks)
    after = s.until_backward(script, last)
    need(not s.find([*s.between(script, statement, last), last], ast.Return) and not s.calls(last, *s.BACKWARD))
    need(not any(s.same(call.func, module) for call in s.find(after, ast.Call)))
    return [script.after(last, f"{script.text(module)}.train()")]


@repair.register
def backward_after_sum(fix: fixes.BackwardAfterSum, sources: Sources) -> list[Change]:
    script, backward = sources.at(fix.at)
    added, loss = sources.within(script, fix.added), s.bare_method(backward, "backward").receiver
    total = expect(only(s.stores(added)), ast.Name)
    need(isinstance(loss, ast.Name) and (s.uses(added, loss) or s.same(total, loss)))
    if added in s.earlier(script, backward):
        return [script.replace(loss, total.id)]
    need(added in s.later(script, backward) and s.same(total, loss))
    passed = s.between(script, backward, added)
    need(
        not s.attributes(passed, "grad")
        and not any("step" in last_name(call) or "grad" in last_name(call) for call in s.find(passed, ast.Call))
    )
    return [script.take(backward), script.after(added, *script.lines_of(backward))]


@repair.register
def step_each_epoch(fix: fixes.StepEachEpoch, sources: Sources) -> list[Change]:
    script, tick = sources.at(fix.at)
    need(not s.bare_method(tick, "step").call.args)
    loop = expect(script.tree.parents[tick], ast.For)
    need(s.calls(loop, *s.BACKWARD) and not loop.orelse)
    need(s.loop_around(script, loop) or "epoch" in s.function_name(script, loop))
    taken, moved = script.take(tick), script.after(loop, *script.lines_of(tick))
    if tick is loop.body[-1]:
        return [Change(script, taken.start, moved.start, moved.text.lstrip("\r\n"))]
    return [taken, moved]


@repair.register
def close_window_on_zero(fix: fixes.CloseWindowOnZero, sources: Sources) -> list[Change]:
    script, update = sources.at(fix.at)
    guard = expect(script.tree.parents[update], ast.If)
    need(update in guard.body and not guard.orelse and isinstance(expect(guard.test, ast.BinOp).op, ast.Mod))
    return [script.append(guard.test, " == 0")]

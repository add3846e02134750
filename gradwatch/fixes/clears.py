"""These repairs add, move or widen a clear."""

import ast
from contextlib import suppress

from gradwatch.blame.source import last_name, mentions
from gradwatch.fixes import names
from gradwatch.fixes import syntax as s
from gradwatch.fixes.script import Change, NoSafePatch, Script, expect, need, only
from gradwatch.fixes.sources import Sources, ending, is_in, repair
from gradwatch.model import fixes


@repair.register
def add_clear(fix: fixes.AddClear, sources: Sources) -> list[Change]:
    script, update = sources.at(fix.update)
    optimizer, previous = names.stepped(script, update), fix.previous_update
    need(not previous.line or (previous.place, previous.library) == (fix.update.place, fix.update.library))
    for uncalled in s.find(script.tree.scope(update), ast.Expr):
        if ast.unparse(uncalled) == f"{ast.unparse(optimizer)}.zero_grad":
            return [script.append(uncalled, "()")]
    if is_in(script, fix.partial_clear) and isinstance(clear := sources.within(script, fix.partial_clear), ast.Expr):
        return _widen(script, clear, optimizer)

    step = only(s.methods(update, "step"))
    if step.receiver is optimizer and (step.call.args or step.call.keywords):
        backward = sources.within(script, fix.at)
        need(s.function_name(script, backward) in mentions(step.call) and not s.loop_around(script, backward))
        anchor = first_backward(script, backward)
        return [script.before(anchor, f"{names.text_at(script, optimizer, anchor)}.zero_grad()")]

    loop = s.loop_around(script, update)
    for clear_call in s.methods(loop or script.tree.scope(update), "zero_grad"):
        statement = s.statement_of(script, clear_call.call)
        guard = script.tree.parents[statement]
        if isinstance(guard, ast.If) and s.same(clear_call.receiver, optimizer) and not s.holds(guard, update):
            # Only every n-th pass clears, so it is the step that is outside the accumulation.
            need(s.is_periodic(guard) and guard in s.later(script, update)[:1] and step.receiver is optimizer)
            return [script.take(update), script.before(guard.body[0], *script.lines_of(update))]

    lines = {site.line for site in fix.other_updates if is_in(script, site) and not site.library}
    optimizers = [optimizer, *_never_cleared(script, update, optimizer, lines)]
    if is_in(script, fix.at) and runs_once_for(script, backward := sources.within(script, fix.at), update):
        anchor = first_backward(script, backward)
        added = script.before(anchor, *(f"{names.text_at(script, o, anchor)}.zero_grad()" for o in optimizers))
        return [added, *_superseded(script, anchor, optimizer)]
    need(isinstance(update, ast.Expr))
    return [script.after(end_of_update(script, update), *(f"{script.text(o)}.zero_grad()" for o in optimizers))]


@repair.register
def clear_between_reads(fix: fixes.ClearBetweenReads, sources: Sources) -> list[Change]:
    script, backward = sources.at(fix.at)
    read = sources.within(script, fix.read)
    first_read = sources.within(script, fix.first_read) if fix.first_read and fix.first_read.line else read
    need(s.beside(script, read, s.outside_with(script, backward)))
    anchor = first_backward(script, backward) if first_read is read else backward
    return [script.before(anchor, *_resets(sources, script, read, anchor))]


@repair.register
def clear_after_leak(fix: fixes.ClearAfterLeak, sources: Sources) -> list[Change]:
    script, update = sources.at(fix.update)
    backward = sources.within(script, fix.at)
    need(runs_once_for(script, backward, update))
    return [script.before(backward, f"{names.text_at(script, names.stepped(script, update), backward)}.zero_grad()")]


@repair.register
def limit_backward(fix: fixes.LimitBackward, sources: Sources) -> list[Change]:
    script, backward = sources.at(fix.at)
    call = s.bare_method(backward, "backward").call
    need(not call.args and {keyword.arg for keyword in call.keywords} <= {"retain_graph"})
    given = expect(names.given_parameters(names.construction(script, ending(fix.optimizer))), ast.Call)
    need(s.callee(given) == "parameters")
    parameters = names.text_at(script, given, backward)
    return [script.add_argument(call, f"inputs=[p for p in {parameters} if p.requires_grad]")]


@repair.register
def clear_to_none(fix: fixes.ClearToNone, sources: Sources) -> list[Change]:
    script, clear = sources.at(fix.at)
    if not s.methods(clear, "zero_"):
        call = s.bare_method(clear, "zero_grad").call
        flag = only([*call.args, *(keyword.value for keyword in call.keywords)])
        need(s.is_constant(flag, False))
        return [script.replace(flag, "True")]
    gradient = expect(s.without_data(s.bare_method(clear, "zero_").receiver), ast.Attribute)
    need(gradient.attr == "grad")
    # Whatever else computes with this `.grad` would trip over `None`.
    need(all(isinstance(script.tree.parents[use], ast.Compare) or use is gradient for use in _gradients(script, clear)))
    return [script.replace(clear, f"{script.text(gradient)} = None")]


def runs_once_for(script: Script, backward: ast.stmt, update: ast.stmt) -> bool:
    """Does the update follow every run of this backward pass, so that nothing is meant to add up?"""
    first, last = s.outside_with(script, backward), s.outside_with(script, update)
    return last in s.later(script, first) and not s.find(s.between(script, first, last), ast.Continue)


def first_backward(script: Script, backward: ast.stmt) -> ast.stmt:
    """The first of the backward passes that add up to one gradient with this one."""
    need(s.calls(backward, *s.BACKWARD))
    for statement in reversed(s.earlier(script, s.outside_with(script, backward))):
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            continue
        if s.methods(statement, "step", "zero_grad") or s.attributes(statement, "grad"):
            break
        need(not s.hides_backward(script, statement))
        if s.calls(statement, *s.BACKWARD):
            backward = statement
    return backward


def end_of_update(script: Script, update: ast.stmt) -> ast.stmt:
    """Give the last statement that still needs the gradient which `update` applies."""
    for statement in s.until_backward(script, update):
        if isinstance(statement, ast.Return):
            break
        is_step = isinstance(statement, ast.Expr) and s.methods(statement, "step", "update")
        if is_step or s.attributes(statement, "grad"):
            update = statement
    return update


def is_cleared(nodes: s.Nodes, tensor: ast.expr) -> bool:
    zeroed = [s.without_data(method.receiver) for method in s.methods(nodes, "zero_", "fill_")]
    cleared = {ast.unparse(s.without_data(node)) for node in (*zeroed, *s.stores(nodes))}
    return f"{ast.unparse(tensor)}.grad" in cleared


def _gradients(script: Script, near: ast.stmt) -> list[ast.Attribute]:
    return s.attributes(script.tree.scope(near), "grad")


def _widen(script: Script, clear: ast.Expr, optimizer: ast.expr) -> list[Change]:
    narrow = s.bare_method(clear, "zero_grad").receiver
    need(not s.same(narrow, optimizer))
    name = names.text_at(script, optimizer, clear)
    steps = s.methods(script.tree.module, "step")
    if all(s.uses(step.call, optimizer) for step in steps) and not _gradients(script, clear):
        return [script.replace(narrow, name)]
    return [script.after(clear, f"{name}.zero_grad()")]  # the old clear may serve something else as well


def _never_cleared(script: Script, update: ast.stmt, optimizer: ast.expr, lines: set[int]) -> list[ast.expr]:
    """Give further optimizers that apply the same backward pass, and lack a clear too. `lines` were seen to do so."""
    if s.methods(s.loop_around(script, update) or script.tree.scope(update), "zero_grad"):
        return []
    found = []
    for statement in s.until_backward(script, update):
        if isinstance(statement, ast.Expr) and s.methods(statement, "step"):
            other = names.stepped(script, statement)
            made = s.assignments(script.tree.module, last_name(other))
            is_known = any(names.is_optimizer_call(node.value) for node in made) or statement.lineno in lines
            if not s.same(other, optimizer) and is_known:
                found.append(other)
    return found


def _superseded(script: Script, anchor: ast.stmt, optimizer: ast.expr) -> list[Change]:
    """Remove a clear that stood just outside the loop which now has its own."""
    loop = s.loop_around(script, anchor)
    if loop and anchor in loop.body:
        for statement in reversed(s.earlier(script, loop)):
            if ast.unparse(statement) == f"{ast.unparse(optimizer)}.zero_grad()":
                return [script.remove(statement)]
            if not isinstance(statement, ast.Assign) or s.find(statement, ast.Call):
                break
    return []


@repair.register
def clear_by_hand(fix: fixes.ClearByHand, sources: Sources) -> list[Change]:
    script, update = sources.at(fix.update)
    backward = sources.within(script, fix.at) if is_in(script, fix.at) else None
    whole = s.beside(script, update, s.outside_with(script, backward)) if backward else None
    if backward and whole and not isinstance(whole, ast.If) and runs_once_for(script, backward, whole):
        anchor = first_backward(script, backward)
        with suppress(NoSafePatch):  # where the tensors have no name up there, they are cleared after the update
            return [script.before(anchor, *_resets(sources, script, update, anchor))]
    last = end_of_update(script, update)
    holders = _holders(sources, script, update, s.block(script, update))
    need(not s.attributes(s.rest_of_scope(script, last), "grad") and not isinstance(last, ast.Return))
    need(not any(names.loop_source(script, holder, inline_only=True) for holder in holders))
    return [script.after(last, *(f"{script.text(holder)}.grad = None" for holder in holders))]


def _resets(sources: Sources, script: Script, use: ast.stmt, anchor: ast.stmt) -> list[str]:
    """Give statements that clear, just before `anchor`, the gradients that `use` and its neighbours read."""
    lines = []
    for holder in _holders(sources, script, use, s.later(script, s.outside_with(script, anchor))):
        loop = names.loop_source(script, holder)
        if loop is None or loop in list(s.enclosing(script, anchor)):
            lines.append(f"{names.text_at(script, holder, anchor)}.grad = None")
        else:
            module = only(s.methods(loop.iter, "parameters", "named_parameters")).receiver
            lines.append(f"{names.text_at(script, module, anchor)}.zero_grad()")
    return list(dict.fromkeys(lines))


def _holders(sources: Sources, script: Script, use: ast.stmt, region: list[ast.stmt]) -> list[ast.expr]:
    """Give the finding's tensors, as the code spells them before `.grad`."""
    named = [node for node in s.attributes(region, "grad") if last_name(node.value) in sources.tensor_endings]
    holders = list({ast.unparse(node.value): node.value for node in (*s.attributes(use, "grad"), *named)}.values())
    is_all = any(names.loop_source(script, holder) for holder in holders) or len(holders) >= len(sources.tensors)
    need(holders and is_all and not s.find(holders, ast.Call))
    return holders

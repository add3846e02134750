"""This module makes the patches that keep an old gradient from adding to a new one, mostly by adding a clear.

A *clear* is a `zero_grad()` or a `.grad = None`, and an *update* is an `optimizer.step()` or a hand-written change of
the weights. An *anchor* is the statement above which new lines go. One patch instead limits a `backward()` with
`inputs=`, and another moves a step under the `if` that holds its clear.

Each registered function handles one type of fix that a rule can attach to a finding (see `model/fixes.py`), and returns
the text changes that `gradwatch fix` and `show --diff` offer. `sources.at` returns the file and the statement at a line
that the fix names, and `sources.within` the statement at a line that must be in the same file. Those two, `require`,
`expect` and `only` raise `NoSafePatch` if the code has another form than expected, and the finding then gets no patch.
"""

import ast
from contextlib import suppress

from gradwatch.blame.source import last_name, mentions
from gradwatch.fixes import names, syntax
from gradwatch.fixes.script import Change, NoSafePatch, Script, expect, only, require
from gradwatch.fixes.sources import Sources, is_site_in, last_part, repair
from gradwatch.model import fixes


@repair.register
def add_clear(fix: fixes.AddClear, sources: Sources) -> list[Change]:
    """Repair an optimizer's step that applies a stale gradient. The first of these cases that matches decides how:

    - `optimizer.zero_grad` lacks its parentheses, so they are added.
    - A clear misses some of the optimizer's parameters, so it is widened.
    - `step` is given a closure, so the clear goes into that.
    - The clear is under an `if`. If that is an `if i % n ...` directly below the step, the step moves into it.
    - Otherwise a new `optimizer.zero_grad()` is inserted.
    """
    script, update = sources.at(fix.update)
    optimizer = names.stepped_optimizer(script, update)
    previous = fix.previous_update
    if previous.line:  # if another line applied the gradient first, the two may be meant to share it
        require(previous.file_line == fix.update.file_line and previous.library == fix.update.library)
    for uncalled in syntax.find(script.tree.scope(update), ast.Expr):
        if ast.unparse(uncalled) == f"{ast.unparse(optimizer)}.zero_grad":
            return [script.append(uncalled, "()")]
    if is_site_in(script, fix.partial_clear):
        clear = sources.within(script, fix.partial_clear)
        if isinstance(clear, ast.Expr):
            return _clear_whole_optimizer(script, clear, optimizer)
    step = only(syntax.methods(update, "step"))
    is_direct_step = step.receiver is optimizer  # and not `scaler.step(optimizer)`
    if is_direct_step and (step.call.args or step.call.keywords):
        return _clear_in_closure(script, sources.within(script, fix.at), step)
    if guard := _guard_with_clear_only(script, update, optimizer):
        # Only every nth pass clears, so the loop is meant to accumulate, and the step belongs under the same `if`.
        require(is_direct_step and syntax.is_periodic(guard))
        require(guard in syntax.later(script, update)[:1])
        return [script.take_out(update), script.before(guard.body[0], *script.lines_of(update))]
    return _insert_clears(fix, sources, optimizer)


def _clear_in_closure(script: Script, backward: ast.stmt, step: syntax.Method) -> list[Change]:
    """Put `zero_grad()` before the backward pass in the closure that `step` is given."""
    require(syntax.function_name(script, backward) in mentions(step.call) and not syntax.loop_around(script, backward))
    anchor = first_backward(script, backward)
    return [script.before(anchor, f"{names.text_at(script, step.receiver, anchor)}.zero_grad()")]


def _guard_with_clear_only(script: Script, update: ast.stmt, optimizer: ast.expr) -> ast.If | None:
    """Return an `if` in the update's loop or function that holds the optimizer's `zero_grad()` but not the update."""
    for clear in syntax.methods(syntax.loop_around(script, update) or script.tree.scope(update), "zero_grad"):
        guard = script.tree.parents[syntax.statement_of(script, clear.call)]
        if isinstance(guard, ast.If) and syntax.same(clear.receiver, optimizer) and not syntax.contains(guard, update):
            return guard
    return None


def _insert_clears(fix: fixes.AddClear, sources: Sources, optimizer: ast.expr) -> list[Change]:
    """Add `zero_grad()` before the backward pass if every pass is applied at once, and otherwise after the step.

    Other optimizers that apply the same pass, and have no clear either, get one too.
    """
    script, update = sources.at(fix.update)
    other_lines = {site.line for site in fix.other_updates if is_site_in(script, site) and not site.library}
    optimizers = [optimizer, *_never_cleared(script, update, optimizer, other_lines)]
    if is_site_in(script, fix.at) and runs_once_for(script, backward := sources.within(script, fix.at), update):
        anchor = first_backward(script, backward)
        clears = [f"{names.text_at(script, cleared, anchor)}.zero_grad()" for cleared in optimizers]
        return [script.before(anchor, *clears), *_remove_outer_clear(script, anchor, optimizer)]
    require(isinstance(update, ast.Expr))
    clears = [f"{script.text(cleared)}.zero_grad()" for cleared in optimizers]
    return [script.after(end_of_update(script, update), *clears)]


@repair.register
def clear_between_reads(fix: fixes.ClearBetweenReads, sources: Sources) -> list[Change]:
    """Clear the gradients that the program reads from `.grad`, before the backward pass that fills them again.

    If the same line reads them each time, the clear goes above all the passes that add up with this one.
    """
    script, backward = sources.at(fix.at)
    read = sources.within(script, fix.read)
    first_read = read
    if fix.first_read and fix.first_read.line:
        first_read = sources.within(script, fix.first_read)
    require(syntax.sibling_containing(script, read, syntax.outside_with(script, backward)))
    anchor = first_backward(script, backward) if first_read is read else backward
    return [script.before(anchor, *_clearing_lines(sources, script, read, anchor))]


@repair.register
def clear_after_leak(fix: fixes.ClearAfterLeak, sources: Sources) -> list[Change]:
    """Add a `zero_grad()` just before a backward pass, to drop what an earlier pass left in these parameters."""
    script, update = sources.at(fix.update)
    backward = sources.within(script, fix.at)
    require(runs_once_for(script, backward, update))
    optimizer = names.text_at(script, names.stepped_optimizer(script, update), backward)
    return [script.before(backward, f"{optimizer}.zero_grad()")]


@repair.register
def limit_backward(fix: fixes.LimitBackward, sources: Sources) -> list[Change]:
    """Pass `inputs=` to a `backward()`, so that it fills only the gradients of one optimizer's parameters."""
    script, backward = sources.at(fix.at)
    call = syntax.bare_method(backward, "backward").call
    require(not call.args and {keyword.arg for keyword in call.keywords} <= {"retain_graph"})
    construction = names.optimizer_construction(script, last_part(fix.optimizer))
    parameters_call = expect(names.parameters_argument(construction), ast.Call)
    require(syntax.callee(parameters_call) == "parameters")
    parameters = names.text_at(script, parameters_call, backward)
    return [script.add_argument(call, f"inputs=[p for p in {parameters} if p.requires_grad]")]


@repair.register
def clear_to_none(fix: fixes.ClearToNone, sources: Sources) -> list[Change]:
    """Turn `zero_grad(set_to_none=False)` or `.grad.zero_()` into a clear that leaves `None`."""
    script, clear = sources.at(fix.at)
    if not syntax.methods(clear, "zero_"):
        call = syntax.bare_method(clear, "zero_grad").call
        flag = only([*call.args, *(keyword.value for keyword in call.keywords)])
        require(syntax.is_constant(flag, False))
        return [script.replace(flag, "True")]
    gradient = expect(syntax.without_data(syntax.bare_method(clear, "zero_").receiver), ast.Attribute)
    require(gradient.attr == "grad")
    # Other code that computes with `.grad` would fail on `None`. A comparison, such as `is not None`, is taken as safe.
    for access in _grad_accesses(script, clear):
        require(access is gradient or isinstance(script.tree.parents[access], ast.Compare))
    return [script.replace(clear, f"{script.text(gradient)} = None")]


def runs_once_for(script: Script, backward: ast.stmt, update: ast.stmt) -> bool:
    """Does the update follow every run of this backward pass, so that nothing is meant to add up?"""
    first, last = syntax.outside_with(script, backward), syntax.outside_with(script, update)
    return last in syntax.later(script, first) and not syntax.find(syntax.between(script, first, last), ast.Continue)


def first_backward(script: Script, backward: ast.stmt) -> ast.stmt:
    """Return the first of the backward passes in this block that add up to one gradient with this one.

    The search goes upwards, and ends at a `step()`, a `zero_grad()` or a use of `.grad`. Give up if it meets a call of
    a function that runs a backward pass.
    """
    require(syntax.calls(backward, *syntax.BACKWARD))
    for statement in reversed(syntax.earlier(script, syntax.outside_with(script, backward))):
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            continue
        if syntax.methods(statement, "step", "zero_grad") or syntax.attributes(statement, "grad"):
            break
        require(not syntax.hides_backward(script, statement))
        if syntax.calls(statement, *syntax.BACKWARD):
            backward = statement
    return backward


def end_of_update(script: Script, update: ast.stmt) -> ast.stmt:
    """Return the last statement that still needs the gradient which `update` applies, which may be `update` itself.

    That is a `step()`, a scaler's `update()` or a use of `.grad` in the same block, before the next backward pass.
    """
    for statement in syntax.until_backward(script, update):
        if isinstance(statement, ast.Return):
            break
        is_step = isinstance(statement, ast.Expr) and syntax.methods(statement, "step", "update")
        if is_step or syntax.attributes(statement, "grad"):
            update = statement
    return update


def is_cleared(nodes: syntax.Nodes, tensor: ast.expr) -> bool:
    """Does this code zero the tensor's `.grad`, or assign to it?"""
    zeroed = [syntax.without_data(method.receiver) for method in syntax.methods(nodes, "zero_", "fill_")]
    cleared = {ast.unparse(syntax.without_data(node)) for node in (*zeroed, *syntax.stores(nodes))}
    return f"{ast.unparse(tensor)}.grad" in cleared


def _grad_accesses(script: Script, near: ast.stmt) -> list[ast.Attribute]:
    """Return every `.grad` in the function around a statement."""
    return syntax.attributes(script.tree.scope(near), "grad")


def _clear_whole_optimizer(script: Script, clear: ast.Expr, optimizer: ast.expr) -> list[Change]:
    """Make a `zero_grad()` that misses some parameters cover all of the optimizer's."""
    cleared = syntax.bare_method(clear, "zero_grad").receiver
    require(not syntax.same(cleared, optimizer))
    name = names.text_at(script, optimizer, clear)
    steps = syntax.methods(script.tree.module, "step")
    if all(syntax.uses(step.call, optimizer) for step in steps) and not _grad_accesses(script, clear):
        return [script.replace(cleared, name)]
    return [script.after(clear, f"{name}.zero_grad()")]  # the old clear may serve something else as well


def _never_cleared(script: Script, update: ast.stmt, optimizer: ast.expr, stale_lines: set[int]) -> list[ast.expr]:
    """Return the other optimizers that step below `update`, before the next backward pass.

    The result is empty if the loop, or without one the function, has any `zero_grad()`. Something counts as an
    optimizer if the file constructs it as one, or if its step is on one of `stale_lines`, which were seen to apply a
    stale gradient.
    """
    if syntax.methods(syntax.loop_around(script, update) or script.tree.scope(update), "zero_grad"):
        return []
    others = []
    for statement in syntax.until_backward(script, update):
        if isinstance(statement, ast.Expr) and syntax.methods(statement, "step"):
            other = names.stepped_optimizer(script, statement)
            assignments = syntax.assignments(script.tree.module, last_name(other))
            is_optimizer = (
                any(names.is_optimizer_call(node.value) for node in assignments) or statement.lineno in stale_lines
            )
            if not syntax.same(other, optimizer) and is_optimizer:
                others.append(other)
    return others


def _remove_outer_clear(script: Script, anchor: ast.stmt, optimizer: ast.expr) -> list[Change]:
    """Remove the optimizer's `zero_grad()` from just above the loop that is getting its own, if there is one."""
    loop = syntax.loop_around(script, anchor)
    if loop and anchor in loop.body:
        for statement in reversed(syntax.earlier(script, loop)):
            if ast.unparse(statement) == f"{ast.unparse(optimizer)}.zero_grad()":
                return [script.remove(statement)]
            if not isinstance(statement, ast.Assign) or syntax.find(statement, ast.Call):
                break
    return []


@repair.register
def clear_by_hand(fix: fixes.ClearByHand, sources: Sources) -> list[Change]:
    """Clear the gradients of an update that is written by hand: before the backward pass, or else after the update."""
    script, update = sources.at(fix.update)
    if is_site_in(script, fix.at):
        backward = sources.within(script, fix.at)
        # The update is often nested, as in `with torch.no_grad(): for p in ...`.
        outer = syntax.sibling_containing(script, update, syntax.outside_with(script, backward))
        if outer and not isinstance(outer, ast.If) and runs_once_for(script, backward, outer):
            anchor = first_backward(script, backward)
            with suppress(NoSafePatch):  # if the tensors cannot be named at the anchor, clear them after the update
                return [script.before(anchor, *_clearing_lines(sources, script, update, anchor))]
    last = end_of_update(script, update)
    tensors = _tensor_expressions(sources, script, update, syntax.block(script, update))
    require(not syntax.attributes(syntax.rest_of_scope(script, last), "grad") and not isinstance(last, ast.Return))
    require(not any(names.defining_loop(script, tensor, comprehension_only=True) for tensor in tensors))
    return [script.after(last, *(f"{script.text(tensor)}.grad = None" for tensor in tensors))]


def _clearing_lines(sources: Sources, script: Script, use: ast.stmt, anchor: ast.stmt) -> list[str]:
    """Return statements that clear, just before `anchor`, the gradients that `use` and its neighbours read.

    A variable of a later `for p in model.parameters()` does not exist there, so it gets `model.zero_grad()`.
    """
    lines = []
    for tensor in _tensor_expressions(sources, script, use, syntax.later(script, syntax.outside_with(script, anchor))):
        loop = names.defining_loop(script, tensor)
        if loop is None or loop in list(syntax.enclosing(script, anchor)):
            lines.append(f"{names.text_at(script, tensor, anchor)}.grad = None")
        else:
            module = only(syntax.methods(loop.iter, "parameters", "named_parameters")).receiver
            lines.append(f"{names.text_at(script, module, anchor)}.zero_grad()")
    return list(dict.fromkeys(lines))


def _tensor_expressions(sources: Sources, script: Script, use: ast.stmt, region: list[ast.stmt]) -> list[ast.expr]:
    """Return each `x` whose `x.grad` is in `use`, or is in `region` and has the name of one of the finding's tensors.

    Give up if they may not cover all the finding's tensors, or if one contains a call, which is not safe to repeat.
    """
    named = [node for node in syntax.attributes(region, "grad") if last_name(node.value) in sources.short_tensor_names]
    by_text = {ast.unparse(node.value): node.value for node in (*syntax.attributes(use, "grad"), *named)}
    tensors = list(by_text.values())
    require(tensors and not syntax.find(tensors, ast.Call))
    has_loop_variable = any(names.defining_loop(script, tensor) for tensor in tensors)  # which stands for many tensors
    require(has_loop_variable or len(tensors) >= len(sources.tensors))
    return tensors

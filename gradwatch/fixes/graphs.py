"""This module makes the patches for graphs that are kept too long, freed too early, or changed in place.

Each registered function handles one type of fix from `model/fixes.py`. Where the code is not as `require`, `expect` or
`only` demands, they raise `NoSafePatch`, and no patch is offered.
"""

import ast

from gradwatch.blame.source import last_name
from gradwatch.fixes import names, syntax
from gradwatch.fixes.leaves import without_tracking
from gradwatch.fixes.script import Change, NoSafePatch, Script, expect, only, require
from gradwatch.fixes.sources import Sources, last_part, repair
from gradwatch.model import fixes


@repair.register
def detach_kept(fix: fixes.DetachKept, sources: Sources) -> list[Change]:
    """Add `.detach()` to a loss that is summed or appended across steps, and so keeps its graph alive."""
    script, statement = sources.at(fix.at)
    scope = script.tree.scope(statement)
    if isinstance(scope, ast.FunctionDef) and not syntax.methods(scope, "backward") and scope.name != "forward":
        # A meter may be given plain numbers as well, so the loss is detached where it is handed over.
        given = [value for call in syntax.calls(script.tree.module, scope.name) for value in call.args]
        return [
            script.append(
                only(value for value in given if isinstance(value, ast.Name) and _is_loss(script, value)), ".detach()"
            )
        ]
    if isinstance(statement, ast.AugAssign | ast.Assign):
        value = statement.value
        require(isinstance(statement, ast.AugAssign) or isinstance(value, ast.BinOp) or _is_loss(script, value))
        require(not syntax.find(value, ast.List))
    else:
        value = only(syntax.bare_method(statement, "append").call.args)
        require(
            isinstance(value, ast.BinOp) or _is_loss(script, value) or syntax.callee(value) in ("mean", "sum", "cpu")
        )
    return [script.replace(value, f"{script.operand(value)}.detach()")]


@repair.register
def detach_state(fix: fixes.DetachState, sources: Sources) -> list[Change]:
    """Detach a recurrent state that is carried into the next step: in the module that keeps it, or else in the loop."""
    script, backward = sources.at(fix.backward)
    try:
        return _detach_in_module(fix, sources, script, backward)
    except NoSafePatch:
        return _detach_in_loop(fix, sources, script, backward)


@repair.register
def share_graph(fix: fixes.ShareGraph, sources: Sources) -> list[Change]:
    """Let two backward passes use one graph: add `retain_graph=True` to the first, or sum a loop of them into one."""
    script, second = sources.at(fix.second)
    first = sources.within(script, fix.at)
    backward = syntax.bare_method(first, "backward")
    require(not backward.call.args and not backward.call.keywords)
    if first is second:
        loop = expect(script.tree.parents[first], ast.For)
        require(loop.body == [first] and not loop.orelse and syntax.same(loop.target, backward.receiver))
        return [script.replace(loop, f"sum({script.text(loop.iter)}).backward()")]
    require(
        second in syntax.later(script, first)
        and not syntax.methods(syntax.between(script, first, second), "step", "zero_grad")
    )
    require(len(syntax.calls(syntax.block(script, first), *syntax.BACKWARD)) == 2)
    return [script.add_argument(backward.call, "retain_graph=True")]


@repair.register
def make_out_of_place(fix: fixes.MakeOutOfPlace, sources: Sources) -> list[Change]:
    """Turn `x += y` into `x = x + y`, or `inplace=True` into `False`, so that a saved tensor stays as it was."""
    is_located = fix.at and fix.at.line
    script, statement = sources.at(fix.at if is_located else fix.saved)
    if not isinstance(statement, ast.AugAssign):
        flag = only(keyword.value for keyword in syntax.find(statement, ast.keyword) if keyword.arg == "inplace")
        require(is_located and syntax.is_constant(flag, True))
        return [script.replace(flag, "False")]
    target = expect(statement.target, ast.Name)
    require(type(statement.op) in syntax.OPERATORS and syntax.uses(syntax.rest_of_scope(script, statement), target))
    require(is_located or syntax.uses(statement.value, target))
    right = script.operand(statement.value)
    return [script.replace(statement, f"{target.id} = {target.id} {syntax.OPERATORS[type(statement.op)]} {right}")]


def _is_loss(script: Script, node: ast.expr) -> bool:
    """Is `backward()` or `item()` called on this name? That shows it to be one tensor, and not a tuple of them."""
    return any(
        syntax.uses(method.receiver, node) for method in syntax.methods(script.tree.scope(node), "backward", "item")
    )


def _detached(fix: fixes.DetachState, sources: Sources, script: Script, state: ast.expr, call: ast.expr) -> str:
    """Return the code that detaches a state. An LSTM's state is a pair, unless `call` puts the pair together itself."""
    text, modules = script.text(state), (script.tree.module, sources.at(fix.at)[0].tree.module)
    is_pair = any(name.endswith("]") and last_part(name) == last_name(state) for name in sources.tensors)
    if syntax.uses(syntax.find(call, ast.Tuple), state):
        is_pair = False
    elif not is_pair and syntax.calls(modules, "LSTM", "LSTMCell"):
        require(not syntax.methods(modules, "GRU", "GRUCell", "RNN", "RNNCell"))
        is_pair = True
    return f"tuple(part.detach() for part in {text})" if is_pair else f"{text}.detach()"


def _detach_in_loop(fix: fixes.DetachState, sources: Sources, script: Script, backward: ast.stmt) -> list[Change]:
    """Repair `output, state = model(x, state)`, where the loop never starts `state` afresh."""
    whole, loop = syntax.outside_with(script, backward), syntax.loop_around(script, backward)
    if loop is None or whole not in loop.body:
        raise NoSafePatch
    elsewhere, made = sources.at(fix.at)
    require(made in ast.walk(loop) or syntax.function_name(elsewhere, made) == "forward")
    states, fresh = {}, set()
    for node in syntax.find(syntax.earlier(script, whole), ast.Assign):
        for target in syntax.stores(node.targets):
            name = ast.unparse(target)
            if name not in fresh and isinstance(node.value, ast.Call) and syntax.uses(node.value.args, target):
                states[name] = target, node.value
            elif name not in states:
                fresh.add(name)
    carried = [(state, call) for state, call in states.values() if not names.loop_source(script, state)]
    require(not syntax.calls(syntax.later(script, whole), *syntax.BACKWARD))
    lines = [f"{script.text(state)} = {_detached(fix, sources, script, state, call)}" for state, call in carried]
    steps = [
        node for node in syntax.later(script, whole) if isinstance(node, ast.Expr) and syntax.methods(node, "step")
    ]
    return [script.after(steps[-1] if steps else whole, *lines)] if lines else []


def _detach_in_module(fix: fixes.DetachState, sources: Sources, script: Script, backward: ast.stmt) -> list[Change]:
    """Detach a state that a module keeps from one call to the next."""
    # If several calls feed one backward pass, a cut after each would keep the gradient from reaching back.
    whole = syntax.outside_with(script, backward)
    require(not any(syntax.find(syntax.earlier(script, whole), kind) for kind in (*syntax.LOOPS, ast.comprehension)))
    script, made = sources.at(fix.at)
    require(not syntax.loop_around(script, made))
    call = expect(made, ast.Assign).value
    kept = (node for node in (made, *syntax.later(script, made)) if isinstance(node, ast.Assign))
    store, state = only(
        (node, target)
        for node in kept
        for target in syntax.stores(node)
        if isinstance(target, ast.Attribute) and syntax.uses(call, target)
    )
    require(not syntax.uses(syntax.rest_of_scope(script, store), state))
    if store is made:
        return [script.after(made, f"{script.text(state)} = {_detached(fix, sources, script, state, call)}")]
    return [script.replace(store.value, _detached(fix, sources, script, expect(store.value, ast.Name), call))]


def _is_update(node: ast.stmt) -> bool:
    """Is this `w -= … .grad …` or `w.sub_(… .grad …)`?"""
    is_call = (
        isinstance(node, ast.Expr) and syntax.callee(node.value).endswith("_") and syntax.callee(node.value) != "zero_"
    )
    return (isinstance(node, ast.AugAssign) or is_call) and bool(syntax.attributes(node, "grad"))


@repair.register
def add_no_grad(fix: fixes.AddNoGrad, sources: Sources) -> list[Change]:
    """Put an in-place update of a leaf under `torch.no_grad()`, along with the like updates just below it."""
    script, first = sources.at(fix.at)
    is_projection = isinstance(first, ast.Expr) and syntax.callee(first.value) in ("clamp_", "clip_", "copy_", "fill_")
    require((_is_update(first) or is_projection) and syntax.function_name(script, first) != "forward")
    last = first
    for node in syntax.later(script, first):  # the crash at the first tensor hides the others
        if not _is_update(node):
            break
        last = node
    return [script.replace_lines(first, last, without_tracking(script, first, script.lines_of(first, last)))]


@repair.register
def compute_after_step(fix: fixes.ComputeAfterStep, sources: Sources) -> list[Change]:
    """Move the computation of a loss below the `step()` that changes the weights which its backward pass needs."""
    script, step = sources.at(fix.step)
    loss, backward = expect(sources.within(script, fix.at), ast.Assign), sources.within(script, fix.backward)
    require(loss in syntax.earlier(script, step) and backward in syntax.later(script, step))
    name, passed = only(loss.targets), syntax.between(script, loss, step)
    require(syntax.same(syntax.bare_method(backward, "backward").receiver, name) and not syntax.uses(passed, name))
    require(not any(syntax.uses(loss.value, target) for target in syntax.stores(passed)))
    # Whatever it shares with the earlier loss has lost its graph by then.
    for read in syntax.find(loss.value, ast.Name):
        if syntax.assignments(syntax.earlier(script, loss), read.id) and syntax.loop_around(script, loss):
            shared = syntax.uses([node for node in syntax.earlier(script, step) if node is not loss], read)
            require(all(getattr(script.tree.parents[use], "attr", "") == "detach" for use in shared))
    return [script.take_out(loss), script.after(step, *script.lines_of(loss))]

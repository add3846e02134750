"""Let go of a graph when its step is over, and leave alone what its backward pass needs."""

import ast

from gradwatch.blame.source import last_name
from gradwatch.fixes import names
from gradwatch.fixes import syntax as s
from gradwatch.fixes.leaves import without_tracking
from gradwatch.fixes.script import Change, NoSafePatch, Script, expect, need, only
from gradwatch.fixes.sources import Sources, ending, repair
from gradwatch.model import fixes


@repair.register
def detach_kept(fix: fixes.DetachKept, sources: Sources) -> list[Change]:
    script, statement = sources.at(fix.at)
    scope = script.tree.scope(statement)
    if isinstance(scope, ast.FunctionDef) and not s.methods(scope, "backward") and scope.name != "forward":
        # A meter may be given plain numbers as well, so the loss is detached where it is handed over.
        given = [value for call in s.calls(script.tree.module, scope.name) for value in call.args]
        return [script.append(only(v for v in given if isinstance(v, ast.Name) and _is_loss(script, v)), ".detach()")]
    if isinstance(statement, ast.AugAssign | ast.Assign):
        value = statement.value
        need(isinstance(statement, ast.AugAssign) or isinstance(value, ast.BinOp) or _is_loss(script, value))
        need(not s.find(value, ast.List))
    else:
        value = only(s.bare_method(statement, "append").call.args)
        need(isinstance(value, ast.BinOp) or _is_loss(script, value) or s.callee(value) in ("mean", "sum", "cpu"))
    return [script.replace(value, f"{script.operand(value)}.detach()")]


@repair.register
def detach_state(fix: fixes.DetachState, sources: Sources) -> list[Change]:
    script, backward = sources.at(fix.backward)
    try:
        return _detach_in_module(fix, sources, script, backward)
    except NoSafePatch:
        return _detach_in_loop(fix, sources, script, backward)


@repair.register
def share_graph(fix: fixes.ShareGraph, sources: Sources) -> list[Change]:
    script, second = sources.at(fix.second)
    first = sources.within(script, fix.at)
    backward = s.bare_method(first, "backward")
    need(not backward.call.args and not backward.call.keywords)
    if first is second:
        loop = expect(script.tree.parents[first], ast.For)
        need(loop.body == [first] and not loop.orelse and s.same(loop.target, backward.receiver))
        return [script.replace(loop, f"sum({script.text(loop.iter)}).backward()")]
    need(second in s.later(script, first) and not s.methods(s.between(script, first, second), "step", "zero_grad"))
    need(len(s.calls(s.block(script, first), *s.BACKWARD)) == 2)
    return [script.add_argument(backward.call, "retain_graph=True")]


@repair.register
def make_out_of_place(fix: fixes.MakeOutOfPlace, sources: Sources) -> list[Change]:
    is_located = fix.at and fix.at.line
    script, statement = sources.at(fix.at if is_located else fix.saved)
    if not isinstance(statement, ast.AugAssign):
        flag = only(k.value for k in s.find(statement, ast.keyword) if k.arg == "inplace")
        need(is_located and s.is_constant(flag, True))
        return [script.replace(flag, "False")]
    target = expect(statement.target, ast.Name)
    need(type(statement.op) in s.OPERATORS and s.uses(s.rest_of_scope(script, statement), target))
    need(is_located or s.uses(statement.value, target))
    right = script.operand(statement.value)
    return [script.replace(statement, f"{target.id} = {target.id} {s.OPERATORS[type(statement.op)]} {right}")]


def _is_loss(script: Script, node: ast.expr) -> bool:
    """Look for the one sign in the source that a name is a tensor, and not a tuple of them."""
    return any(s.uses(method.receiver, node) for method in s.methods(script.tree.scope(node), "backward", "item"))


def _detached(fix: fixes.DetachState, sources: Sources, script: Script, state: ast.expr, call: ast.expr) -> str:
    """Spell the state without its graph. An LSTM's is a pair, unless `call` puts the pair together itself."""
    text, modules = script.text(state), (script.tree.module, sources.at(fix.at)[0].tree.module)
    is_pair = any(name.endswith("]") and ending(name) == last_name(state) for name in sources.tensors)
    if s.uses(s.find(call, ast.Tuple), state):
        is_pair = False
    elif not is_pair and s.calls(modules, "LSTM", "LSTMCell"):
        need(not s.methods(modules, "GRU", "GRUCell", "RNN", "RNNCell"))
        is_pair = True
    return f"tuple(part.detach() for part in {text})" if is_pair else f"{text}.detach()"


def _detach_in_loop(fix: fixes.DetachState, sources: Sources, script: Script, backward: ast.stmt) -> list[Change]:
    """Repair `output, state = model(x, state)`, where the loop never starts `state` afresh."""
    whole, loop = s.outside_with(script, backward), s.loop_around(script, backward)
    if loop is None or whole not in loop.body:
        raise NoSafePatch
    elsewhere, made = sources.at(fix.at)
    need(made in ast.walk(loop) or s.function_name(elsewhere, made) == "forward")
    states, fresh = {}, set()
    for node in s.find(s.earlier(script, whole), ast.Assign):
        for target in s.stores(node.targets):
            name = ast.unparse(target)
            if name not in fresh and isinstance(node.value, ast.Call) and s.uses(node.value.args, target):
                states[name] = target, node.value
            elif name not in states:
                fresh.add(name)
    carried = [(state, call) for state, call in states.values() if not names.loop_source(script, state)]
    need(not s.calls(s.later(script, whole), *s.BACKWARD))
    lines = [f"{script.text(state)} = {_detached(fix, sources, script, state, call)}" for state, call in carried]
    steps = [node for node in s.later(script, whole) if isinstance(node, ast.Expr) and s.methods(node, "step")]
    return [script.after(steps[-1] if steps else whole, *lines)] if lines else []


def _detach_in_module(fix: fixes.DetachState, sources: Sources, script: Script, backward: ast.stmt) -> list[Change]:
    """Detach a state that a module keeps from one call to the next."""
    # If several calls feed one backward pass, a cut after each would keep the gradient from reaching back.
    whole = s.outside_with(script, backward)
    need(not any(s.find(s.earlier(script, whole), kind) for kind in (*s.LOOPS, ast.comprehension)))
    script, made = sources.at(fix.at)
    need(not s.loop_around(script, made))
    call = expect(made, ast.Assign).value
    kept = (node for node in (made, *s.later(script, made)) if isinstance(node, ast.Assign))
    store, state = only((n, t) for n in kept for t in s.stores(n) if isinstance(t, ast.Attribute) and s.uses(call, t))
    need(not s.uses(s.rest_of_scope(script, store), state))
    if store is made:
        return [script.after(made, f"{script.text(state)} = {_detached(fix, sources, script, state, call)}")]
    return [script.replace(store.value, _detached(fix, sources, script, expect(store.value, ast.Name), call))]


def _is_update(node: ast.stmt) -> bool:
    """Is this `w -= … .grad …` or `w.sub_(… .grad …)`?"""
    is_call = isinstance(node, ast.Expr) and s.callee(node.value).endswith("_") and s.callee(node.value) != "zero_"
    return (isinstance(node, ast.AugAssign) or is_call) and bool(s.attributes(node, "grad"))


@repair.register
def add_no_grad(fix: fixes.AddNoGrad, sources: Sources) -> list[Change]:
    script, first = sources.at(fix.at)
    is_projection = isinstance(first, ast.Expr) and s.callee(first.value) in ("clamp_", "clip_", "copy_", "fill_")
    need((_is_update(first) or is_projection) and s.function_name(script, first) != "forward")
    last = first
    for node in s.later(script, first):  # the crash at the first tensor hides the others
        if not _is_update(node):
            break
        last = node
    return [script.put(first, last, without_tracking(script, first, script.lines_of(first, last)))]


@repair.register
def compute_after_step(fix: fixes.ComputeAfterStep, sources: Sources) -> list[Change]:
    script, step = sources.at(fix.step)
    loss, backward = expect(sources.within(script, fix.at), ast.Assign), sources.within(script, fix.backward)
    need(loss in s.earlier(script, step) and backward in s.later(script, step))
    name, passed = only(loss.targets), s.between(script, loss, step)
    need(s.same(s.bare_method(backward, "backward").receiver, name) and not s.uses(passed, name))
    need(not any(s.uses(loss.value, target) for target in s.stores(passed)))
    # Whatever it shares with the earlier loss has lost its graph by then.
    for read in s.find(loss.value, ast.Name):
        if s.assignments(s.earlier(script, loss), read.id) and s.loop_around(script, loss):
            shared = s.uses([node for node in s.earlier(script, step) if node is not loss], read)
            need(all(getattr(script.tree.parents[use], "attr", "") == "detach" for use in shared))
    return [script.take(loss), script.after(step, *script.lines_of(loss))]

"""This module makes the patches for autograd graphs that are kept too long, freed too early, or changed in place.

Each registered function handles one type of fix that a rule can attach to a finding (see `model/fixes.py`), and returns
the text changes that `gradwatch fix` and `show --diff` offer. `sources.at` returns the file and the statement at a line
that the fix names, and `sources.within` the statement at a line that must be in the same file. Those two, `require`,
`expect` and `only` raise `NoSafePatch` if the code has another form than expected, and the finding then gets no patch.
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
        # A helper such as `meter.update` may be given plain numbers as well, so its caller detaches the loss.
        arguments = [value for call in syntax.calls(script.tree.module, scope.name) for value in call.args]
        loss = only(value for value in arguments if isinstance(value, ast.Name) and _is_loss(script, value))
        return [script.append(loss, ".detach()")]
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
    require(second in syntax.later(script, first))
    require(not syntax.methods(syntax.between(script, first, second), "step", "zero_grad"))
    require(len(syntax.calls(syntax.block(script, first), *syntax.BACKWARD)) == 2)
    return [script.add_argument(backward.call, "retain_graph=True")]


@repair.register
def make_out_of_place(fix: fixes.MakeOutOfPlace, sources: Sources) -> list[Change]:
    """Turn `x += y` into `x = x + y`, or `inplace=True` into `False`, so that a saved tensor stays as it was.

    If the line of the in-place operation is not known, the line that saved the tensor is patched, but only if it both
    reads and changes the variable, as `x += f(x)` does.
    """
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
    """Return the code that detaches a recurrent state, which `call` takes as an input.

    The state is taken for a tuple if the finding names an element of it, or if the code has an LSTM. It is a single
    tensor if `call` puts it into a tuple itself, as in `lstm(x, (h, c))`.
    """
    text = script.text(state)
    state_script, _ = sources.at(fix.at)
    trees = (script.tree.module, state_script.tree.module)
    is_pair = any(name.endswith("]") and last_part(name) == last_name(state) for name in sources.tensors)
    if syntax.uses(syntax.find(call, ast.Tuple), state):
        is_pair = False
    elif not is_pair and syntax.calls(trees, "LSTM", "LSTMCell"):
        require(not syntax.methods(trees, "GRU", "GRUCell", "RNN", "RNNCell"))
        is_pair = True
    return f"tuple(part.detach() for part in {text})" if is_pair else f"{text}.detach()"


def _detach_in_loop(fix: fixes.DetachState, sources: Sources, script: Script, backward: ast.stmt) -> list[Change]:
    """Repair `output, state = model(x, state)` by detaching `state` after the step, or else after `backward()`."""
    backward = syntax.outside_with(script, backward)
    loop = syntax.loop_around(script, backward)
    if loop is None or backward not in loop.body:
        raise NoSafePatch
    state_script, state_statement = sources.at(fix.at)
    require(state_statement in ast.walk(loop) or syntax.function_name(state_script, state_statement) == "forward")
    following = syntax.later(script, backward)
    require(not syntax.calls(following, *syntax.BACKWARD))
    lines = [
        f"{script.text(state)} = {_detached(fix, sources, script, state, call)}"
        for state, call in _carried_states(script, backward)
    ]
    if not lines:
        return []
    steps = [node for node in following if isinstance(node, ast.Expr) and syntax.methods(node, "step")]
    return [script.after(steps[-1] if steps else backward, *lines)]


def _carried_states(script: Script, backward: ast.stmt) -> list[tuple[ast.expr, ast.Call]]:
    """Return each variable that carries a value from one iteration to the next, with the call that computes it.

    Such a variable is no loop variable, and its first assignment above `backward` is like `state = f(..., state)`.
    """
    states = {}
    reset_names = set()
    for node in syntax.find(syntax.earlier(script, backward), ast.Assign):
        for target in syntax.stores(node.targets):
            name = ast.unparse(target)
            if name not in reset_names and isinstance(node.value, ast.Call) and syntax.uses(node.value.args, target):
                states[name] = target, node.value
            elif name not in states:
                reset_names.add(name)
    return [(state, call) for state, call in states.values() if not names.defining_loop(script, state)]


def _detach_in_module(fix: fixes.DetachState, sources: Sources, script: Script, backward: ast.stmt) -> list[Change]:
    """Detach a state that a module keeps in an attribute, as in `out, self.h = self.rnn(x, self.h)`."""
    # If a loop calls the module several times for one backward pass, detaching after each call would cut the graph
    # between those calls too.
    backward_or_with = syntax.outside_with(script, backward)
    require(
        not any(
            syntax.find(syntax.earlier(script, backward_or_with), kind) for kind in (*syntax.LOOPS, ast.comprehension)
        )
    )
    script, computation = sources.at(fix.at)
    require(not syntax.loop_around(script, computation))
    call = expect(computation, ast.Assign).value
    assignments = (node for node in (computation, *syntax.later(script, computation)) if isinstance(node, ast.Assign))
    store, state = only(
        (node, target)
        for node in assignments
        for target in syntax.stores(node)
        if isinstance(target, ast.Attribute) and syntax.uses(call, target)
    )
    require(not syntax.uses(syntax.rest_of_scope(script, store), state))
    if store is computation:
        return [script.after(computation, f"{script.text(state)} = {_detached(fix, sources, script, state, call)}")]
    return [script.replace(store.value, _detached(fix, sources, script, expect(store.value, ast.Name), call))]


def _is_update(node: ast.stmt) -> bool:
    """Is this a hand-written update, such as `w -= lr * w.grad` or `w.sub_(lr * w.grad)`?"""
    if not syntax.attributes(node, "grad"):
        return False
    if isinstance(node, ast.Expr):
        method = syntax.callee(node.value)
        return method.endswith("_") and method != "zero_"
    return isinstance(node, ast.AugAssign)


@repair.register
def add_no_grad(fix: fixes.AddNoGrad, sources: Sources) -> list[Change]:
    """Put an in-place update of a leaf under `torch.no_grad()`, along with the updates directly below it."""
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
    loss = expect(sources.within(script, fix.at), ast.Assign)
    backward = sources.within(script, fix.backward)
    require(loss in syntax.earlier(script, step) and backward in syntax.later(script, step))
    name = only(loss.targets)
    moved_past = syntax.between(script, loss, step)
    require(syntax.same(syntax.bare_method(backward, "backward").receiver, name) and not syntax.uses(moved_past, name))
    require(not any(syntax.uses(loss.value, target) for target in syntax.stores(moved_past)))
    # The pass before `step` frees the graph of each value that it uses. So a value that this loop computes for the
    # moved loss may be used elsewhere above `step` only through `.detach()`.
    for read in syntax.find(loss.value, ast.Name):
        if syntax.assignments(syntax.earlier(script, loss), read.id) and syntax.loop_around(script, loss):
            shared = syntax.uses([node for node in syntax.earlier(script, step) if node is not loss], read)
            require(all(getattr(script.tree.parents[use], "attr", "") == "detach" for use in shared))
    return [script.take_out(loss), script.after(step, *script.lines_of(loss))]

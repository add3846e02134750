"""Keep a name on its leaf: update it in place, make it last, and set the flag that autograd reads."""

import ast

from gradwatch.blame import source
from gradwatch.fixes import names
from gradwatch.fixes import syntax as s
from gradwatch.fixes.clears import is_cleared
from gradwatch.fixes.script import Change, Script, expect, need, only
from gradwatch.fixes.sources import Sources, repair
from gradwatch.model import fixes
from gradwatch.model.subjects import Line

_IN_PLACE = ("clamp", "clip", "clamp_min", "clamp_max", "add", "sub", "mul", "div", "abs", "relu", "lerp")
_SHAPE_KEEPING = (*_IN_PLACE, "normalize", "softmax", "where", "minimum", "maximum", "detach", "clone", "Parameter")
_CONVERSIONS = ("to", "cuda", "cpu", "float", "double", "half", "bfloat16", "type", "view", "reshape", "unsqueeze")
_DERIVATIONS = (*_CONVERSIONS, *_IN_PLACE, "squeeze", "flatten", "t", "transpose", "permute", "repeat", "clone")


@repair.register
def update_in_place(fix: fixes.UpdateInPlace, sources: Sources) -> list[Change]:
    script, first = sources.at(fix.at)
    reported = [first, *(sources.within(script, site) for site in fix.others if site.line)]
    target, value = expect(first, ast.Assign).targets[0], expect(first, ast.Assign).value
    if isinstance(value, ast.ListComp | ast.DictComp):
        member = value.elt if isinstance(value, ast.ListComp) else value.value
        need(not fix.is_in_optimizer and s.attributes(member, "grad"))
        need(not s.methods(script.tree.scope(first), "zero_"))
        return [script.replace(member, f"{script.operand(member)}.detach().requires_grad_()")]
    if isinstance(target, ast.Tuple) or not _keeps_shape(value, target):
        need(not fix.is_in_optimizer and set(reported) == {first})
        return _make_leaf_again(sources, script, expect(first, ast.Assign))

    # A crash at the first tensor hides the same mistake on the lines beside it.
    updates = [expect(node, ast.Assign) for node in s.block(script, first) if node in reported or _is_descent(node)]
    need(set(reported) <= set(updates))
    scope, lines = script.tree.scope(first), []
    for update, following in zip(updates, [*updates[1:], None]):
        target = only(update.targets)
        need(_keeps_shape(update.value, target))
        need(len(s.assignments(s.block(script, first), source.last_name(target))) <= 1)
        lines += _in_place(script, update)
        if following:
            start, end = script.after(update).start, script.span(following)[0]
            need(not s.between(script, update, following))
            lines += [line.strip() for line in script.between(start, end).splitlines()[1:-1]]
    lines = _untracked(script, first, lines)
    # The new tensor came without a gradient. The old one keeps its own, so it now needs a clear.
    is_repeated = s.loop_around(script, first) or not isinstance(scope, ast.Module)
    if is_repeated and not fix.is_in_optimizer and not s.methods(script.tree.module, "zero_grad"):
        uncleared = [u.targets[0] for u in updates if not is_cleared(scope, u.targets[0])]
        need(not uncleared or not (s.methods(script.tree.module, "zero_") and names.loop_source(script, uncleared[0])))
        need(not any(s.uses(s.attributes(s.later(script, updates[-1]), "grad"), tensor) for tensor in uncleared))
        lines += [f"{script.text(tensor)}.grad = None" for tensor in uncleared]
    return [script.put(updates[0], updates[-1], lines)]


@repair.register
def make_leaf_last(fix: fixes.MakeLeafLast, sources: Sources) -> list[Change]:
    script, statement = sources.at(fix.at)
    made = expect(statement, ast.Assign)
    need(s.function_name(script, made) != "forward")
    values = [value for value in _values(made) if _inner_leaf(value)]
    if not values:
        return _derived_later(script, made)
    # A leaf without a name can never be trained, so the lines beside this one are as wrong as it is.
    siblings = (node for node in s.block(script, made) if isinstance(node, ast.Assign))
    return [_made_last(script, value) for node in siblings for value in _values(node) if _inner_leaf(value)]


@repair.register
def rename_flag(fix: fixes.RenameFlag, sources: Sources) -> list[Change]:
    script, flag = sources.at(fix.at)
    return [script.rename(expect(only(expect(flag, ast.Assign).targets), ast.Attribute), "requires_grad")]


@repair.register
def call_requires_grad(fix: fixes.CallRequiresGrad, sources: Sources) -> list[Change]:
    script, statement = sources.at(fix.at)
    flag = expect(statement, ast.Assign)
    target = expect(only(flag.targets), ast.Attribute)
    return [script.replace(flag, f"{script.text(target.value)}.requires_grad_({script.text(flag.value)})")]


def rewrapped(script: Script, statement: ast.stmt) -> list[Change]:
    """In place of `self.w = nn.Parameter(… self.w …)`, change the tensor that the optimizer holds. Otherwise
    nothing."""
    if not isinstance(statement, ast.Assign) or not _keeps_shape(statement.value, statement.targets[0]):
        return []
    return [script.put(statement, statement, _untracked(script, statement, _in_place(script, statement)))]


def _untracked(script: Script, at: ast.stmt, lines: list[str]) -> list[str]:
    """Put the lines under `no_grad`, unless they already are."""
    return lines if source.tracking_turned_off(Line(script.path, at.lineno)) else without_tracking(script, at, lines)


def without_tracking(script: Script, at: ast.stmt, lines: list[str]) -> list[str]:
    return script.nested(f"with {names.imported(script, 'torch.no_grad', at)}():", lines)


def _is_descent(node: ast.stmt) -> bool:
    """Is this `w = w - … w.grad …`?"""
    if not isinstance(node, ast.Assign) or not isinstance(node.value, ast.BinOp):
        return False
    return s.same(node.value.left, node.targets[0]) and bool(s.uses(s.attributes(node.value, "grad"), node.targets[0]))


def _keeps_shape(value: ast.expr, target: ast.expr) -> bool:
    """Is the value an element-by-element change of the target?"""
    if s.same(s.without_data(value), target):
        return True
    if isinstance(value, ast.BinOp) and type(value.op) in s.OPERATORS:
        return _keeps_shape(value.left, target) or _keeps_shape(value.right, target)
    if isinstance(value, ast.Call) and s.callee(value) in _SHAPE_KEEPING:
        receivers = [value.func.value] if isinstance(value.func, ast.Attribute) else []
        return any(_keeps_shape(part, target) for part in (*receivers, *value.args))
    return False


def _in_place(script: Script, update: ast.Assign) -> list[str]:
    target, value = update.targets[0], update.value
    if isinstance(value, ast.Call) and s.callee(value) == "Parameter":
        value = only(value.args)
    name = script.text(target)
    if isinstance(value, ast.BinOp) and s.same(s.without_data(value.left), target):
        right = script.text(value.right)
        text = f"{name} {s.OPERATORS[type(value.op)]}= " + (f"({right})" if "\n" in right else right)
    elif s.callee(value) in _IN_PLACE and s.same(_receiver(value), target):
        function = expect(value, ast.Call).func
        text = f"{script.text(function)}_{script.between(script.span(function)[1], script.span(value)[1])}"
    else:
        text = f"{name}.copy_({script.text(value)})"
    return script.lines_with(update, text)


def _receiver(node: ast.expr) -> ast.expr:
    """What a method is called on, or else the node itself."""
    return node.func.value if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) else node


def _make_leaf_again(sources: Sources, script: Script, statement: ast.Assign) -> list[Change]:
    """The new value comes from elsewhere, so it becomes the next step's leaf."""
    tensors = [node for node in s.stores(statement) if source.last_name(node) in sources.tensor_endings]
    need(len(tensors) == len(sources.tensors) and s.loop_around(script, statement))
    for tensor in tensors:
        need(isinstance(tensor, ast.Name) and not names.loop_source(script, tensor))
        need(not is_cleared(script.tree.scope(statement), tensor))
    return [script.after(statement, *(f"{n} = {n}.detach().requires_grad_()" for n in map(script.text, tensors)))]


def _values(node: ast.Assign) -> list[ast.expr]:
    return node.value.elts if isinstance(node.value, ast.Tuple | ast.List) else [node.value]


def _is_leaf(node: ast.expr) -> bool:
    if not isinstance(node, ast.Call):
        return False
    flags = [keyword.value for keyword in node.keywords if keyword.arg == "requires_grad"]
    if s.callee(node) in ("Parameter", "requires_grad_"):
        flags += node.args[s.callee(node) == "Parameter" :]
        return all(s.is_constant(flag, True) for flag in flags)
    return any(s.is_constant(flag, True) for flag in flags)


def _operands(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.BinOp):
        return [node.left, node.right]
    if isinstance(node, ast.UnaryOp):
        return [node.operand]
    return [_receiver(node)] if s.callee(node) in _DERIVATIONS and _receiver(node) is not node else []


def _inner_leaf(node: ast.expr) -> ast.Call | None:
    """Give the call that makes a leaf, if the node only goes on to scale, move or reshape it."""
    for part in _operands(node):
        if isinstance(part, ast.Call) and _is_leaf(part):
            is_named = s.callee(part) == "requires_grad_" and not isinstance(_receiver(part), ast.Call | ast.BinOp)
            return None if is_named else part
        if found := _inner_leaf(part):
            return found
    return None


def _made_last(script: Script, value: ast.expr) -> Change:
    leaf = expect(_inner_leaf(value), ast.Call)
    need(sum(map(_is_leaf, s.find(value, ast.Call))) == 1 or s.callee(leaf) == "Parameter")
    (start, end), (leaf_start, leaf_end) = script.span(value), script.span(leaf)

    def around(plain: str) -> str:
        return script.between(start, leaf_start) + plain + script.between(leaf_end, end)

    if s.callee(leaf) == "Parameter":
        data = only(leaf.args[:1] or (keyword.value for keyword in leaf.keywords if keyword.arg == "data"))
        return script.replace(value, f"{script.text(leaf.func)}({around(script.operand(data))})")
    if s.callee(leaf) == "requires_grad_":
        text = around(script.operand(_receiver(leaf)))
    else:
        text = around(script.without_keyword(leaf, "requires_grad"))
    return script.replace(value, f"{text if isinstance(value, ast.Call) else f'({text})'}.requires_grad_()")


def _derived_later(script: Script, made: ast.Assign) -> list[Change]:
    """Repair `w = w.to(device)` on a line of its own after the leaf's."""
    target = expect(only(made.targets), ast.Name)
    need(_operands(made.value) and s.uses(made.value, target))
    origin = only(s.assignments(s.earlier(script, made), target.id))
    need(origin in s.block(script, made) and _is_leaf(origin.value))
    need(not s.uses(s.between(script, origin, made), target))
    return [script.replace(made.value, f"{script.operand(made.value)}.detach().requires_grad_()")]

"""This module makes the patches that keep a trained tensor a leaf, since only a leaf gets a `.grad`.

They update it in place, move `requires_grad` to the last operation that makes it, or mend how that flag is set.

Each registered function handles one type of fix that a rule can attach to a finding (see `model/fixes.py`), and returns
the text changes that `gradwatch fix` and `show --diff` offer. `sources.at` returns the file and the statement at a line
that the fix names, and `sources.within` the statement at a line that must be in the same file. Those two, `require`,
`expect` and `only` raise `NoSafePatch` if the code has another form than expected, and the finding then gets no patch.
"""

import ast

from gradwatch.blame import source
from gradwatch.fixes import names, syntax
from gradwatch.fixes.clears import is_cleared
from gradwatch.fixes.script import Change, Script, expect, only, require
from gradwatch.fixes.sources import Sources, repair
from gradwatch.model import fixes
from gradwatch.model.subjects import Line

_IN_PLACE = ("clamp", "clip", "clamp_min", "clamp_max", "add", "sub", "mul", "div", "abs", "relu", "lerp")
"""Each of these methods has an in-place form, whose name ends in `_`."""
_SHAPE_KEEPING = (*_IN_PLACE, "normalize", "softmax", "where", "minimum", "maximum", "detach", "clone", "Parameter")
_CONVERSIONS = ("to", "cuda", "cpu", "float", "double", "half", "bfloat16", "type", "view", "reshape", "unsqueeze")
_DERIVATIONS = (*_CONVERSIONS, *_IN_PLACE, "squeeze", "flatten", "t", "transpose", "permute", "repeat", "clone")
"""The result of one of these methods on a leaf is in general not a leaf."""


@repair.register
def update_in_place(fix: fixes.UpdateInPlace, sources: Sources) -> list[Change]:
    """Turn `w = w - lr * w.grad` into an in-place update under `no_grad`, and add `w.grad = None` if it needs one.

    A comprehension, a tuple assignment, or a value that is not an elementwise change of the old one gets
    `.detach().requires_grad_()` instead, which makes a new leaf. That is ruled out if an optimizer holds the old one.
    """
    script, statement = sources.at(fix.at)
    reported = [statement, *(sources.within(script, site) for site in fix.others if site.line)]
    first = expect(statement, ast.Assign)
    target = first.targets[0]
    value = first.value
    if isinstance(value, ast.ListComp | ast.DictComp):
        member = value.elt if isinstance(value, ast.ListComp) else value.value
        require(not fix.is_in_optimizer and syntax.attributes(member, "grad"))
        require(not syntax.methods(script.tree.scope(first), "zero_"))
        return [script.replace(member, f"{script.operand(member)}.detach().requires_grad_()")]
    if isinstance(target, ast.Tuple) or not _keeps_shape(value, target):
        require(not fix.is_in_optimizer and set(reported) == {first})
        return _make_leaf_again(sources, script, first)

    # A crash at the first tensor hides the same mistake on the lines beside it.
    siblings = syntax.block(script, first)
    updates = [expect(node, ast.Assign) for node in siblings if node in reported or _is_descent(node)]
    require(set(reported) <= set(updates))
    lines = _under_no_grad(script, first, _all_in_place(script, updates))
    if not fix.is_in_optimizer:
        lines += _clears_after(script, updates)
    return [script.replace_lines(updates[0], updates[-1], lines)]


def _all_in_place(script: Script, updates: list[ast.Assign]) -> list[str]:
    """Return adjacent assignments in their in-place form, with the comments and blank lines between them."""
    lines = []
    for update, following in zip(updates, [*updates[1:], None]):
        target = only(update.targets)
        require(_keeps_shape(update.value, target))
        require(len(syntax.assignments(syntax.block(script, update), source.last_name(target))) <= 1)
        lines += _in_place(script, update)
        if following:
            require(not syntax.between(script, update, following))
            gap = script.text_between(script.after(update).start, script.start(following))
            # The gap begins with the line ending of `update`, and ends with the indentation of `following`.
            lines += [line.strip() for line in gap.splitlines()[1:-1]]
    return lines


def _clears_after(script: Script, updates: list[ast.Assign]) -> list[str]:
    """Return the `.grad = None` lines that these updates need once they are in place.

    Before the patch, each update made a new tensor without a gradient. A tensor that is changed in place keeps its
    gradient, which the next backward pass would add to.
    """
    scope = script.tree.scope(updates[0])
    is_repeated = syntax.loop_around(script, updates[0]) or not isinstance(scope, ast.Module)
    if not is_repeated or syntax.methods(script.tree.module, "zero_grad"):
        return []
    uncleared = [update.targets[0] for update in updates if not is_cleared(scope, update.targets[0])]
    if uncleared and names.defining_loop(script, uncleared[0]):  # another loop may clear them under another name
        require(not syntax.methods(script.tree.module, "zero_"))
    later_grads = syntax.attributes(syntax.later(script, updates[-1]), "grad")
    require(not any(syntax.uses(later_grads, tensor) for tensor in uncleared))
    return [f"{script.text(tensor)}.grad = None" for tensor in uncleared]


@repair.register
def make_leaf_last(fix: fixes.MakeLeafLast, sources: Sources) -> list[Change]:
    """Turn `torch.randn(3, requires_grad=True) * 0.1` into `(torch.randn(3) * 0.1).requires_grad_()`, and the like."""
    script, statement = sources.at(fix.at)
    assignment = expect(statement, ast.Assign)
    require(syntax.function_name(script, assignment) != "forward")
    values = [value for value in _assigned_values(assignment) if _inner_leaf(value)]
    if not values:
        return _derived_later(script, assignment)
    # A leaf without a name can never be trained, so the lines beside this one are as wrong as it is.
    siblings = (node for node in syntax.block(script, assignment) if isinstance(node, ast.Assign))
    return [
        _make_result_the_leaf(script, value)
        for node in siblings
        for value in _assigned_values(node)
        if _inner_leaf(value)
    ]


@repair.register
def rename_flag(fix: fixes.RenameFlag, sources: Sources) -> list[Change]:
    """Rename the misspelt attribute in an assignment such as `p.require_grad = False` to `requires_grad`."""
    script, flag = sources.at(fix.at)
    return [script.rename(expect(only(expect(flag, ast.Assign).targets), ast.Attribute), "requires_grad")]


@repair.register
def call_requires_grad(fix: fixes.CallRequiresGrad, sources: Sources) -> list[Change]:
    """Turn `module.requires_grad = x`, which does nothing, into `module.requires_grad_(x)`."""
    script, statement = sources.at(fix.at)
    flag = expect(statement, ast.Assign)
    target = expect(only(flag.targets), ast.Attribute)
    return [script.replace(flag, f"{script.text(target.value)}.requires_grad_({script.text(flag.value)})")]


def replace_rewrapping(script: Script, statement: ast.stmt) -> list[Change]:
    """Turn `self.w = nn.Parameter(... self.w ...)` into an in-place change. For any other statement, return nothing."""
    if not isinstance(statement, ast.Assign) or not _keeps_shape(statement.value, statement.targets[0]):
        return []
    return [script.replace_lines(statement, statement, _under_no_grad(script, statement, _in_place(script, statement)))]


def _under_no_grad(script: Script, at: ast.stmt, lines: list[str]) -> list[str]:
    """Put the lines under `no_grad`, unless they already are."""
    return lines if source.tracking_turned_off(Line(script.path, at.lineno)) else without_tracking(script, at, lines)


def without_tracking(script: Script, at: ast.stmt, lines: list[str]) -> list[str]:
    """Return the lines under `with torch.no_grad():`, spelt as this file imports it."""
    return script.nested(f"with {names.imported(script, 'torch.no_grad', at)}():", lines)


def _is_descent(node: ast.stmt) -> bool:
    """Is this `w = w - … w.grad …`?"""
    if not isinstance(node, ast.Assign) or not isinstance(node.value, ast.BinOp):
        return False
    target = node.targets[0]
    reads_own_grad = bool(syntax.uses(syntax.attributes(node.value, "grad"), target))
    return syntax.same(node.value.left, target) and reads_own_grad


def _keeps_shape(value: ast.expr, target: ast.expr) -> bool:
    """Is the value an element-by-element change of the target?"""
    if syntax.same(syntax.without_data(value), target):
        return True
    if isinstance(value, ast.BinOp) and type(value.op) in syntax.OPERATORS:
        return _keeps_shape(value.left, target) or _keeps_shape(value.right, target)
    if isinstance(value, ast.Call) and syntax.callee(value) in _SHAPE_KEEPING:
        receivers = [value.func.value] if isinstance(value.func, ast.Attribute) else []
        return any(_keeps_shape(part, target) for part in (*receivers, *value.args))
    return False


def _in_place(script: Script, update: ast.Assign) -> list[str]:
    """Return an assignment's lines in their in-place form, such as `w -= x`, `w.clamp_(0)` or `w.copy_(x)`."""
    target = update.targets[0]
    value = update.value
    if isinstance(value, ast.Call) and syntax.callee(value) == "Parameter":
        value = only(value.args)
    name = script.text(target)
    if isinstance(value, ast.BinOp) and syntax.same(syntax.without_data(value.left), target):
        right = script.text(value.right)
        if "\n" in right:
            right = f"({right})"
        text = f"{name} {syntax.OPERATORS[type(value.op)]}= {right}"
    elif syntax.callee(value) in _IN_PLACE and syntax.same(_receiver(value), target):
        function = expect(value, ast.Call).func
        arguments = script.text_between(script.end(function), script.end(value))
        text = f"{script.text(function)}_{arguments}"
    else:
        text = f"{name}.copy_({script.text(value)})"
    return script.lines_with(update, text)


def _receiver(node: ast.expr) -> ast.expr:
    """Return what a method is called on, or else the node itself."""
    return node.func.value if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) else node


def _make_leaf_again(sources: Sources, script: Script, statement: ast.Assign) -> list[Change]:
    """Add `w = w.detach().requires_grad_()` after an assignment, so that the new value is the next step's leaf."""
    tensors = [node for node in syntax.stores(statement) if source.last_name(node) in sources.short_tensor_names]
    require(len(tensors) == len(sources.tensors) and syntax.loop_around(script, statement))
    for tensor in tensors:
        require(isinstance(tensor, ast.Name) and not names.defining_loop(script, tensor))
        require(not is_cleared(script.tree.scope(statement), tensor))
    return [
        script.after(statement, *(f"{name} = {name}.detach().requires_grad_()" for name in map(script.text, tensors)))
    ]


def _assigned_values(node: ast.Assign) -> list[ast.expr]:
    return node.value.elts if isinstance(node.value, ast.Tuple | ast.List) else [node.value]


def _makes_leaf(node: ast.expr) -> bool:
    """Is this a call that makes a leaf: `Parameter(...)`, `requires_grad_()`, or one with `requires_grad=True`?"""
    if not isinstance(node, ast.Call):
        return False
    flags = [keyword.value for keyword in node.keywords if keyword.arg == "requires_grad"]
    if syntax.callee(node) in ("Parameter", "requires_grad_"):
        flags += node.args[1:] if syntax.callee(node) == "Parameter" else node.args
        return all(syntax.is_constant(flag, True) for flag in flags)
    return any(syntax.is_constant(flag, True) for flag in flags)


def _operands(node: ast.expr) -> list[ast.expr]:
    """Return what an arithmetic operation, or a method such as `to` or `view`, is applied to."""
    if isinstance(node, ast.BinOp):
        return [node.left, node.right]
    if isinstance(node, ast.UnaryOp):
        return [node.operand]
    return [_receiver(node)] if syntax.callee(node) in _DERIVATIONS and _receiver(node) is not node else []


def _inner_leaf(node: ast.expr) -> ast.Call | None:
    """Return the call that makes a leaf, if the node only goes on to scale, move or reshape it, or else `None`.

    `w.requires_grad_()` on an existing variable does not count, since that leaf can still be reached as `w`.
    """
    for part in _operands(node):
        if isinstance(part, ast.Call) and _makes_leaf(part):
            is_named = syntax.callee(part) == "requires_grad_" and not isinstance(_receiver(part), ast.Call | ast.BinOp)
            return None if is_named else part
        if leaf := _inner_leaf(part):
            return leaf
    return None


def _make_result_the_leaf(script: Script, value: ast.expr) -> Change:
    """Rewrite an expression so that its result is the leaf, in place of the leaf that is made inside it."""
    leaf = expect(_inner_leaf(value), ast.Call)
    require(sum(map(_makes_leaf, syntax.find(value, ast.Call))) == 1 or syntax.callee(leaf) == "Parameter")
    start, end = script.span(value)
    leaf_start, leaf_end = script.span(leaf)

    def with_leaf_replaced(plain: str) -> str:
        return script.text_between(start, leaf_start) + plain + script.text_between(leaf_end, end)

    if syntax.callee(leaf) == "Parameter":
        data = only(leaf.args[:1] or (keyword.value for keyword in leaf.keywords if keyword.arg == "data"))
        return script.replace(value, f"{script.text(leaf.func)}({with_leaf_replaced(script.operand(data))})")
    if syntax.callee(leaf) == "requires_grad_":
        text = with_leaf_replaced(script.operand(_receiver(leaf)))
    else:
        text = with_leaf_replaced(script.without_keyword(leaf, "requires_grad"))
    if not isinstance(value, ast.Call):
        text = f"({text})"
    return script.replace(value, f"{text}.requires_grad_()")


def _derived_later(script: Script, assignment: ast.Assign) -> list[Change]:
    """Add `.detach().requires_grad_()` to a `w = w.to(device)` that follows the line which makes the leaf `w`."""
    target = expect(only(assignment.targets), ast.Name)
    require(_operands(assignment.value) and syntax.uses(assignment.value, target))
    origin = only(syntax.assignments(syntax.earlier(script, assignment), target.id))
    require(origin in syntax.block(script, assignment) and _makes_leaf(origin.value))
    require(not syntax.uses(syntax.between(script, origin, assignment), target))
    return [script.replace(assignment.value, f"{script.operand(assignment.value)}.detach().requires_grad_()")]

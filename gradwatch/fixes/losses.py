"""This module makes the patches that give a loss function the shapes and the kind of value that it expects.

Each registered function handles one type of fix that a rule can attach to a finding (see `model/fixes.py`), and returns
the text changes that `gradwatch fix` and `show --diff` offer. `sources.at` returns the file and the statement at a line
that the fix names, and `sources.within` the statement at a line that must be in the same file. Those two, `require`,
`expect` and `only` raise `NoSafePatch` if the code has another form than expected, and the finding then gets no patch.
"""

import ast
import re

from gradwatch.fixes import syntax
from gradwatch.fixes.script import Change, Script, expect, only, require
from gradwatch.fixes.sources import Sources, repair
from gradwatch.model import fixes

_LOSS = re.compile(r"loss|crit|mse|entropy|kl_div", re.IGNORECASE)
_AXIS = r"-?\d"
_NAMESPACES = ("F", "torch", "functional", "nn.functional", "torch.nn.functional")
"""A call on one of these is taken for PyTorch's function, and a call on anything else for a method of a tensor or a
layer."""


def _loss_call(statement: ast.stmt) -> ast.Call:
    """Return the statement's one call of a loss function, which must have two positional arguments."""
    require(not syntax.is_compound(statement))
    call = only(node for node in syntax.find(statement, ast.Call) if _LOSS.search(syntax.callee(node)))
    require(len(call.args) == 2 and not syntax.find(call.args, ast.Starred))
    return call


def _require_pytorch_loss(script: Script, call: ast.Call) -> None:
    """Give up unless the loss looks like PyTorch's, since the program's own may take its arguments in any order.

    A call such as `F.mse_loss` does. Any other does if the file has no function of that name, and calls some `...Loss`.
    """
    name = syntax.callee(call)
    if isinstance(call.func, ast.Attribute) and ast.unparse(call.func.value) in _NAMESPACES:
        return
    require(all(function.name != name for function in syntax.find(script.tree.module, ast.FunctionDef)))
    require(any(syntax.callee(node).endswith("Loss") for node in syntax.find(script.tree.module, ast.Call)))


@repair.register
def match_shapes(fix: fixes.MatchShapes, sources: Sources) -> list[Change]:
    """Add a method such as `.squeeze(1)` to one argument of a loss, so that the two no longer broadcast."""
    script, statement = sources.at(fix.at)
    call = _loss_call(statement)
    _require_pytorch_loss(script, call)
    argument = call.args[fix.argument]
    return [script.replace(argument, script.operand(argument) + fix.method)]


def _activation(script: Script, statement: ast.stmt, loss: ast.stmt, name: str) -> syntax.Method:
    """Return the statement's call of the activation `name`.

    Give up unless its result is used only as the loss's first argument, since other code may want the probabilities.
    """
    method = only(syntax.methods(statement, name))
    if ast.unparse(method.receiver) not in _NAMESPACES:
        # A tensor's method takes at most an axis. Anything else is a layer, as in `self.softmax(scores)`.
        require(all(re.fullmatch(_AXIS, script.text(argument)) for argument in method.call.args))
        require(all(keyword.arg in ("dim", "dtype") for keyword in method.call.keywords))
    loss_call = _loss_call(loss)
    _require_pytorch_loss(script, loss_call)
    if statement is loss:
        require(loss_call.args[0] is method.call)
        return method
    assignment = expect(statement, ast.Assign)
    target = expect(only(assignment.targets), ast.Name)
    require(assignment.value is method.call and loss in syntax.later(script, statement))
    uses = [use for use in syntax.uses(script.tree.scope(statement), target) if not syntax.contains(statement, use)]
    require(only(uses) is loss_call.args[0])
    return method


@repair.register
def remove_activation(fix: fixes.RemoveActivation, sources: Sources) -> list[Change]:
    """Remove a `softmax` or `sigmoid` before a loss that takes logits."""
    script, statement = sources.at(fix.at)
    method = _activation(script, statement, sources.within(script, fix.loss), fix.function)
    is_function = ast.unparse(method.receiver) in _NAMESPACES
    require(method.call.args or not is_function)
    operand = method.call.args[0] if is_function else method.receiver
    if (
        isinstance(statement, ast.Assign)
        and statement.value is method.call
        and syntax.same(statement.targets[0], operand)
    ):
        return [script.remove(statement)]  # it would become `x = x`
    return [script.replace(method.call, script.operand(operand))]


@repair.register
def take_log_softmax(fix: fixes.TakeLogSoftmax, sources: Sources) -> list[Change]:
    """Turn the `softmax` before a loss that takes log-probabilities into `log_softmax`."""
    script, statement = sources.at(fix.at)
    method = _activation(script, statement, sources.within(script, fix.loss), "softmax")
    return [script.rename(method.attribute, "log_softmax")]


@repair.register
def use_cross_entropy(fix: fixes.UseCrossEntropy, sources: Sources) -> list[Change]:
    """Turn an `nll_loss` that is given logits into `cross_entropy`."""
    script, statement = sources.at(fix.at)
    method = only(syntax.methods(statement, "nll_loss"))
    require(ast.unparse(method.receiver) in _NAMESPACES and not syntax.is_compound(statement))
    return [script.rename(method.attribute, "cross_entropy")]


@repair.register
def set_softmax_axis(fix: fixes.SetSoftmaxAxis, sources: Sources) -> list[Change]:
    """Change the literal `dim` of a `softmax` or `log_softmax`."""
    script, statement = sources.at(fix.at)
    method = only(syntax.methods(statement, "softmax", "log_softmax"))
    is_function = ast.unparse(method.receiver) in _NAMESPACES  # then the tensor comes before `dim`
    positional = method.call.args[1:2] if is_function else method.call.args[:1]
    axis = only([*positional, *(keyword.value for keyword in method.call.keywords if keyword.arg == "dim")])
    require(re.fullmatch(_AXIS, script.text(axis)))
    return [script.replace(axis, str(fix.axis))]

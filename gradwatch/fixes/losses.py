"""Give a loss the shapes and the kind of value that it takes."""

import ast
import re

from gradwatch.fixes import syntax as s
from gradwatch.fixes.script import Change, Script, expect, need, only
from gradwatch.fixes.sources import Sources, repair
from gradwatch.model import fixes

_LOSS = re.compile(r"loss|crit|mse|entropy|kl_div", re.IGNORECASE)
_NAMESPACES = ("F", "torch", "functional", "nn.functional", "torch.nn.functional")


def _loss_call(statement: ast.stmt) -> ast.Call:
    need(not hasattr(statement, "body"))
    call = only(node for node in s.find(statement, ast.Call) if _LOSS.search(s.callee(node)))
    need(len(call.args) == 2 and not s.find(call.args, ast.Starred))
    return call


def _need_pytorch_loss(script: Script, call: ast.Call) -> None:
    """A function of the program's own may take its arguments in any order."""
    name = s.callee(call)
    if isinstance(call.func, ast.Attribute) and ast.unparse(call.func.value) in _NAMESPACES:
        return
    need(all(function.name != name for function in s.find(script.tree.module, ast.FunctionDef)))
    need(any(s.callee(node).endswith("Loss") for node in s.find(script.tree.module, ast.Call)))


@repair.register
def match_shapes(fix: fixes.MatchShapes, sources: Sources) -> list[Change]:
    script, statement = sources.at(fix.at)
    _need_pytorch_loss(script, call := _loss_call(statement))
    argument = call.args[fix.argument]
    return [script.replace(argument, script.operand(argument) + fix.method)]


def _activation(script: Script, statement: ast.stmt, loss: ast.stmt, name: str) -> s.Method:
    """Give the call, provided that its result goes to the loss and nowhere else: other code may want probabilities."""
    method, taker = only(s.methods(statement, name)), _loss_call(loss)
    _need_pytorch_loss(script, taker)
    if statement is loss:
        need(taker.args[0] is method.call)
        return method
    assignment = expect(statement, ast.Assign)
    target = expect(only(assignment.targets), ast.Name)
    need(assignment.value is method.call and loss in s.later(script, statement))
    uses = [use for use in s.uses(script.tree.scope(statement), target) if not s.holds(statement, use)]
    need(only(uses) is taker.args[0])
    return method


@repair.register
def remove_activation(fix: fixes.RemoveActivation, sources: Sources) -> list[Change]:
    script, statement = sources.at(fix.at)
    method = _activation(script, statement, sources.within(script, fix.loss), fix.function)
    is_function = ast.unparse(method.receiver) in _NAMESPACES
    need(method.call.args or not is_function)
    operand = method.call.args[0] if is_function else method.receiver
    if isinstance(statement, ast.Assign) and statement.value is method.call and s.same(statement.targets[0], operand):
        return [script.remove(statement)]
    return [script.replace(method.call, script.operand(operand))]


@repair.register
def take_log_softmax(fix: fixes.TakeLogSoftmax, sources: Sources) -> list[Change]:
    script, statement = sources.at(fix.at)
    method = _activation(script, statement, sources.within(script, fix.loss), "softmax")
    return [script.rename(method.attribute, "log_softmax")]


@repair.register
def use_cross_entropy(fix: fixes.UseCrossEntropy, sources: Sources) -> list[Change]:
    script, statement = sources.at(fix.at)
    method = only(s.methods(statement, "nll_loss"))
    need(ast.unparse(method.receiver) in _NAMESPACES and not hasattr(statement, "body"))
    return [script.rename(method.attribute, "cross_entropy")]


@repair.register
def set_softmax_axis(fix: fixes.SetSoftmaxAxis, sources: Sources) -> list[Change]:
    script, statement = sources.at(fix.at)
    method = only(s.methods(statement, "softmax", "log_softmax"))
    positional = method.call.args[ast.unparse(method.receiver) in _NAMESPACES :][:1]
    axis = only([*positional, *(keyword.value for keyword in method.call.keywords if keyword.arg == "dim")])
    need(re.fullmatch(r"-?\d", script.text(axis)))
    return [script.replace(axis, str(fix.axis))]

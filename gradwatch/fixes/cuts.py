"""These repairs rejoin a graph that was cut on the way to the loss."""

import ast

from gradwatch.blame.source import last_name, mentions
from gradwatch.fixes import syntax as s
from gradwatch.fixes.script import Change, Script, expect, need, only
from gradwatch.fixes.sources import Sources, repair
from gradwatch.model import fixes

_FURTHER_CUTS = {"numpy", "np", "math", "tolist", "tensor", "as_tensor", "Tensor", "FloatTensor", "Variable", "argmax"}
_DISCRETE = {"Categorical", "OneHotCategorical", "Bernoulli", "Binomial", "Multinomial", "Poisson", "Geometric"}


@repair.register
def remove_cut(fix: fixes.RemoveCut, sources: Sources) -> list[Change]:
    (script, statement), operation = sources.at(fix.at), fix.operation
    need(not hasattr(statement, "body"))
    if operation == "grad":
        call = only(s.calls(statement, "grad"))
        flags = {keyword.arg: keyword for keyword in call.keywords}
        if flag := flags.get("create_graph") or flags.get("retain_graph"):
            need(isinstance(flag.value, ast.Constant))
            return [script.replace(flag, "create_graph=True")]
        return [script.add_argument(call, "create_graph=True")]

    _check_single_use(script, statement)
    if operation == "sample":
        need(not mentions(script.tree.module) & _DISCRETE and not s.methods(script.tree.module, "log_prob"))
        return [script.rename(only(s.methods(statement, "sample")).attribute, "rsample")]
    cuts: list[tuple[ast.expr, ast.Attribute]] = [(node, node) for node in s.attributes(statement, "data")]
    cuts += s.methods(statement, "detach", "item")
    whole, attribute = only(cut for cut in cuts if cut[1].attr == operation)
    need(len(cuts) == 1 or operation == "item")
    need(not any(cut[1] in ast.walk(attribute.value) for cut in cuts))
    for node in (statement, *_users(script, statement)):
        need(not mentions(node) & _FURTHER_CUTS and not s.calls(node, "float", "int", "requires_grad_"))
    # State that outlives the step is detached on purpose.
    need(all(isinstance(target, ast.Name) for target in s.stores(statement)))
    if isinstance(statement, ast.Assign) and statement.value is whole and s.same(statement.targets[0], attribute.value):
        return [script.remove(statement)]
    end = script.span(whole)[1]
    start = script.span(attribute.value)[1]
    return [Change(script, start + script.between(start, end).rindex("."), end, "")]


def _users(script: Script, statement: ast.stmt) -> list[ast.stmt]:
    """Give the later statements of the function that read what this one assigns or appends to, other than to log it."""

    def is_tracked(use: ast.expr) -> bool:
        return getattr(script.tree.parents[use], "attr", "") not in ("item", "detach")

    results = [*s.stores(statement), *(method.receiver for method in s.methods(statement, "append"))]
    following = s.find(s.rest_of_scope(script, statement), ast.stmt)
    simple = (node for node in following if not hasattr(node, "body") and not s.calls(node, "print"))
    return [node for node in simple if any(is_tracked(use) for result in results for use in s.uses(node, result))]


def _check_single_use(script: Script, statement: ast.stmt) -> None:
    """With the cut gone, a second backward pass through the same value would meet a freed graph."""
    if len(s.calls(script.tree.module, *s.BACKWARD)) == 1:
        return
    backward = next((node for node in (statement, *s.later(script, statement)) if s.calls(node, *s.BACKWARD)), None)
    need(backward and all(node.lineno <= backward.lineno for node in _users(script, statement)))


@repair.register
def remove_no_grad(fix: fixes.RemoveNoGrad, sources: Sources) -> list[Change]:
    script, statement = sources.at(fix.at)
    guard = expect(statement, ast.With)
    need(last_name(only(guard.items).context_expr) == "no_grad" and guard.body[0].lineno == guard.lineno + 1)
    need(all(isinstance(node, ast.Assign) for node in guard.body) and not s.attributes(guard, "grad"))
    need(all(isinstance(target, ast.Name) for target in s.stores(guard)) and "#" not in script.lines_of(guard)[0])
    return [script.put(guard, guard, script.lines_of(guard.body[0], guard.body[-1]))]

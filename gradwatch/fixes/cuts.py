"""This module makes the patches that remove a *cut*: an operation such as `detach()` that breaks the graph to the loss.

Each registered function handles one type of fix from `model/fixes.py`. Where the code is not as `require`, `expect` or
`only` demands, they raise `NoSafePatch`, and no patch is offered.
"""

import ast

from gradwatch.blame.source import last_name, mentions
from gradwatch.fixes import syntax
from gradwatch.fixes.script import Change, Script, expect, only, require
from gradwatch.fixes.sources import Sources, repair
from gradwatch.model import fixes

_FURTHER_CUTS = {"numpy", "np", "math", "tolist", "tensor", "as_tensor", "Tensor", "FloatTensor", "Variable", "argmax"}
"""If any of these names touches the value as well, removing one cut would not bring the gradient back."""
_DISCRETE = {"Categorical", "OneHotCategorical", "Bernoulli", "Binomial", "Multinomial", "Poisson", "Geometric"}
"""These distributions have no `rsample`."""


@repair.register
def remove_cut(fix: fixes.RemoveCut, sources: Sources) -> list[Change]:
    """Remove a `.detach()`, `.item()` or `.data`, turn `sample` into `rsample`, or give `autograd.grad` a graph."""
    (script, statement), operation = sources.at(fix.at), fix.operation
    require(not hasattr(statement, "body"))
    if operation == "grad":
        call = only(syntax.calls(statement, "grad"))
        flags = {keyword.arg: keyword for keyword in call.keywords}
        if flag := flags.get("create_graph") or flags.get("retain_graph"):
            require(isinstance(flag.value, ast.Constant))
            return [script.replace(flag, "create_graph=True")]
        return [script.add_argument(call, "create_graph=True")]

    _check_single_use(script, statement)
    if operation == "sample":
        require(not mentions(script.tree.module) & _DISCRETE and not syntax.methods(script.tree.module, "log_prob"))
        return [script.rename(only(syntax.methods(statement, "sample")).attribute, "rsample")]
    cuts: list[tuple[ast.expr, ast.Attribute]] = [(node, node) for node in syntax.attributes(statement, "data")]
    cuts += syntax.methods(statement, "detach", "item")
    whole, attribute = only(cut for cut in cuts if cut[1].attr == operation)
    require(len(cuts) == 1 or operation == "item")
    require(not any(cut[1] in ast.walk(attribute.value) for cut in cuts))
    for node in (statement, *_users(script, statement)):
        require(not mentions(node) & _FURTHER_CUTS and not syntax.calls(node, "float", "int", "requires_grad_"))
    # State that outlives the step is detached on purpose.
    require(all(isinstance(target, ast.Name) for target in syntax.stores(statement)))
    if (
        isinstance(statement, ast.Assign)
        and statement.value is whole
        and syntax.same(statement.targets[0], attribute.value)
    ):
        return [script.remove(statement)]
    end = script.span(whole)[1]
    start = script.span(attribute.value)[1]
    return [Change(script, start + script.between(start, end).rindex("."), end, "")]


def _users(script: Script, statement: ast.stmt) -> list[ast.stmt]:
    """Give the later statements of the function that read what this one assigns or appends to, other than to log it."""

    def is_tracked(use: ast.expr) -> bool:
        return getattr(script.tree.parents[use], "attr", "") not in ("item", "detach")

    results = [*syntax.stores(statement), *(method.receiver for method in syntax.methods(statement, "append"))]
    following = syntax.find(syntax.rest_of_scope(script, statement), ast.stmt)
    simple = (node for node in following if not hasattr(node, "body") and not syntax.calls(node, "print"))
    return [node for node in simple if any(is_tracked(use) for result in results for use in syntax.uses(node, result))]


def _check_single_use(script: Script, statement: ast.stmt) -> None:
    """Give up if the value may reach a second backward pass, which would meet a freed graph once the cut is gone."""
    if len(syntax.calls(script.tree.module, *syntax.BACKWARD)) == 1:
        return
    backward = next(
        (node for node in (statement, *syntax.later(script, statement)) if syntax.calls(node, *syntax.BACKWARD)), None
    )
    require(backward and all(node.lineno <= backward.lineno for node in _users(script, statement)))


@repair.register
def remove_no_grad(fix: fixes.RemoveNoGrad, sources: Sources) -> list[Change]:
    """Remove a `with torch.no_grad():` whose body only assigns to plain names, and keep that body."""
    script, statement = sources.at(fix.at)
    guard = expect(statement, ast.With)
    require(last_name(only(guard.items).context_expr) == "no_grad" and guard.body[0].lineno == guard.lineno + 1)
    require(all(isinstance(node, ast.Assign) for node in guard.body) and not syntax.attributes(guard, "grad"))
    require(
        all(isinstance(target, ast.Name) for target in syntax.stores(guard)) and "#" not in script.lines_of(guard)[0]
    )
    return [script.replace_lines(guard, guard, script.lines_of(guard.body[0], guard.body[-1]))]

"""This module makes the patches that remove a *cut*: an operation such as `detach()` that breaks the graph to the loss.

Each registered function handles one type of fix that a rule can attach to a finding (see `model/fixes.py`), and returns
the text changes that `gradwatch fix` and `show --diff` offer. `sources.at` returns the file and the statement at a line
that the fix names, and `sources.within` the statement at a line that must be in the same file. Those two, `require`,
`expect` and `only` raise `NoSafePatch` if the code has another form than expected, and the finding then gets no patch.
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
    script, statement = sources.at(fix.at)
    require(not syntax.is_compound(statement))
    if fix.operation == "grad":
        return [_add_create_graph(script, statement)]
    _check_single_use(script, statement)
    if fix.operation == "sample":
        # Code that calls `log_prob` may be a policy gradient, which needs its samples detached.
        require(not mentions(script.tree.module) & _DISCRETE and not syntax.methods(script.tree.module, "log_prob"))
        return [script.rename(only(syntax.methods(statement, "sample")).attribute, "rsample")]
    return [_delete_cut(script, statement, fix.operation)]


def _add_create_graph(script: Script, statement: ast.stmt) -> Change:
    """Pass `create_graph=True` to `autograd.grad`, in place of a literal `create_graph` or `retain_graph`."""
    call = only(syntax.calls(statement, "grad"))
    flags = {keyword.arg: keyword for keyword in call.keywords}
    if flag := flags.get("create_graph") or flags.get("retain_graph"):
        require(isinstance(flag.value, ast.Constant))
        return script.replace(flag, "create_graph=True")
    return script.add_argument(call, "create_graph=True")


def _delete_cut(script: Script, statement: ast.stmt, operation: str) -> Change:
    """Delete the statement's `.detach()`, `.item()` or `.data`. A mere `x = x.detach()` is removed as a whole."""
    # This maps the `x.name` of each cut to its whole expression, which for a method includes the parentheses.
    cuts: dict[ast.Attribute, ast.expr] = {node: node for node in syntax.attributes(statement, "data")}
    cuts |= {method.attribute: method.call for method in syntax.methods(statement, "detach", "item")}
    cut = only(attribute for attribute in cuts if attribute.attr == operation)
    tensor = cut.value
    require(len(cuts) == 1 or operation == "item")
    require(cuts.keys().isdisjoint(ast.walk(tensor)))
    for node in (statement, *_users(script, statement)):
        require(not mentions(node) & _FURTHER_CUTS and not syntax.calls(node, "float", "int", "requires_grad_"))
    # A value that is stored in an attribute or an element outlives the step, and is detached on purpose.
    require(all(isinstance(target, ast.Name) for target in syntax.stores(statement)))
    if isinstance(statement, ast.Assign) and statement.value is cuts[cut] and syntax.same(statement.targets[0], tensor):
        return script.remove(statement)
    tensor_end = script.end(tensor)
    cut_end = script.end(cuts[cut])
    dot = tensor_end + script.text_between(tensor_end, cut_end).rindex(".")
    return Change(script, dot, cut_end, "")


def _users(script: Script, statement: ast.stmt) -> list[ast.stmt]:
    """Return the later statements of the function that read what this one assigns or appends to.

    Logging does not count: a `print`, or a read through `.item()` or `.detach()`.
    """

    def is_tracked(use: ast.expr) -> bool:
        return getattr(script.tree.parents[use], "attr", "") not in ("item", "detach")

    results = [*syntax.stores(statement), *(method.receiver for method in syntax.methods(statement, "append"))]
    following = syntax.find(syntax.rest_of_scope(script, statement), ast.stmt)
    simple = (node for node in following if not syntax.is_compound(node) and not syntax.calls(node, "print"))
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
    block = expect(statement, ast.With)
    require(last_name(only(block.items).context_expr) == "no_grad" and block.body[0].lineno == block.lineno + 1)
    require(all(isinstance(node, ast.Assign) for node in block.body) and not syntax.attributes(block, "grad"))
    require(all(isinstance(target, ast.Name) for target in syntax.stores(block)))
    require("#" not in script.lines_of(block)[0])  # a comment on the `with` line would be lost
    return [script.replace_lines(block, block, script.lines_of(block.body[0], block.body[-1]))]

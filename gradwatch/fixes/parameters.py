"""This module makes the patches that give the optimizer the tensors which the model really uses.

Each registered function handles one type of fix from `model/fixes.py`. Where the code is not as `require`, `expect` or
`only` demands, they raise `NoSafePatch`, and no patch is offered.
"""

import ast
import re
from itertools import takewhile

from gradwatch.blame.source import last_name, mentions
from gradwatch.fixes import leaves, names, syntax
from gradwatch.fixes.script import Change, Script, expect, only, require
from gradwatch.fixes.sources import Sources, last_part, repair
from gradwatch.model import fixes


@repair.register
def rebuild_optimizer(fix: fixes.RebuildOptimizer, sources: Sources) -> list[Change]:
    """Make the optimizer hold the tensors that the model has now, mostly by constructing it after they are replaced."""
    cause_script, cause = sources.at(fix.made_at)
    if in_place := leaves.replace_rewrapping(cause_script, cause):
        return in_place
    script, statement = sources.at(fix.at)
    made = expect(statement, ast.Assign)
    call = expect(made.value, ast.Call)
    require(len(made.targets) == 1 and names.is_optimizer_call(call))
    listings = syntax.methods(names.given_parameters(call), "parameters", "named_parameters")
    models = [method.receiver for method in listings]
    if cause in syntax.earlier(script, made) and not fix.is_replacement:
        return _other_model(sources, script, made, cause, only(models))
    last = _last_replacement(script, made, models, cause, syntax.function_name(cause_script, cause))
    return _construct_after(script, made, last)


def _last_replacement(
    script: Script, made: ast.Assign, models: list[ast.expr], cause: ast.stmt, function: str
) -> ast.stmt:
    """Return the last statement below the optimizer's construction, `made`, that replaces tensors of its models.

    `cause` was seen to replace one. It may lie in `function`, and then a call of that function counts.
    """

    def replaces(node: ast.stmt) -> bool:
        is_cause = node is cause or (isinstance(node, ast.If) and cause in ast.walk(node))
        is_call = isinstance(node, ast.Expr | ast.Assign) and function and syntax.calls(node, function)
        return bool(is_cause or is_call) and any(last_name(model) in mentions(node) for model in models)

    def assigns_a_layer(node: ast.stmt) -> bool:
        if not isinstance(node, ast.Assign) or not syntax.find(node.value, ast.Call):
            return False
        attributes = [target for target in node.targets if isinstance(target, ast.Attribute)]
        return any(syntax.uses(attributes, model) for model in models)

    replacements = list(filter(replaces, syntax.later(script, made)))
    require(replacements)
    # Further layers are often replaced right below.
    return [replacements[-1], *takewhile(assigns_a_layer, syntax.later(script, replacements[-1]))][-1]


def _construct_after(script: Script, made: ast.Assign, last: ast.stmt) -> list[Change]:
    """Move the optimizer's construction below `last`, with its schedulers. If it is used before that, repeat it."""
    optimizer, call = made.targets[0], expect(made.value, ast.Call)
    passed = [*syntax.between(script, made, last), last]
    require(not syntax.uses(last, optimizer))
    require(not any(syntax.uses(call.keywords, target) for target in syntax.stores(passed)))
    users = [node for node in passed if syntax.uses(node, optimizer)]
    schedulers = [node for node in users if isinstance(node, ast.Assign) and _is_scheduler(node.value)]
    if users != schedulers:  # it has already trained the old tensors, so the new ones need their own
        require(not schedulers and not syntax.methods(users, "load_state_dict", "add_param_group"))
        return [script.after(last, *script.lines_of(made))]
    require(not any(syntax.uses(passed, target) for target in syntax.stores(schedulers)))
    moved = [made, *schedulers]
    lines = [line for node in moved for line in script.lines_of(node)]
    return [*map(script.take_out, moved), script.after(last, *lines)]


@repair.register
def make_parameter(fix: fixes.MakeParameter, sources: Sources) -> list[Change]:
    """Wrap a tensor that a module's `__init__` makes with `requires_grad=True` in `nn.Parameter`."""
    script, made = sources.at(fix.at)
    target, value = _declared_trainable(sources, made)
    require(sources.at(fix.optimizer) and syntax.function_name(script, made) == "__init__")
    require(len(syntax.assignments(script.tree.module, last_name(target))) == 1)
    plain = script.without_keyword(expect(value, ast.Call), "requires_grad")
    return [script.replace(value, f"{names.imported(script, 'torch.nn.Parameter', made)}({plain})")]


@repair.register
def add_to_optimizer(fix: fixes.AddToOptimizer, sources: Sources) -> list[Change]:
    """Add one trainable tensor to the parameters that the optimizer is given."""
    (script, made), (other, optimizer) = sources.at(fix.at), sources.at(fix.optimizer)
    _declared_trainable(sources, made)
    tensor = only(sources.tensors)
    require(re.fullmatch(r"[\w.]+", tensor) and names.is_defined(other, tensor.partition(".")[0], optimizer))
    require(other.tree.scope(optimizer) is not script.tree.scope(made) or made.lineno < optimizer.lineno)
    given = names.given_parameters(only(filter(names.is_optimizer_call, syntax.find(optimizer, ast.Call))))
    require(tensor.partition(".")[0] not in mentions(given) and not syntax.find(given, ast.Dict))
    if isinstance(given, ast.List) and given.elts and not syntax.calls(given, "dict"):
        return [other.append(given.elts[-1], f", {tensor}")]
    require(syntax.callee(given) == "parameters")
    return [other.replace(given, f"[*{other.text(given)}, {tensor}]")]


def _declared_trainable(sources: Sources, made: ast.stmt) -> tuple[ast.expr, ast.expr]:
    """Return the target and value of a statement that makes one trainable tensor, or else give up.

    A whole network that is left out of the optimizer may be a teacher, so it is never added.
    """
    value = expect(made, ast.Assign).value
    is_flagged = any(
        keyword.arg == "requires_grad" and syntax.is_constant(keyword.value, True)
        for keyword in syntax.find(value, ast.keyword)
    )
    require(syntax.callee(value) in ("Parameter", "requires_grad_") or is_flagged)
    return only(node for node in syntax.stores(made) if last_name(node) == last_part(only(sources.tensors))), value


def _is_scheduler(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and bool(re.search(r"[sS]chedule|LR$", ast.unparse(node.func)))


def _other_model(sources: Sources, script: Script, made: ast.Assign, cause: ast.stmt, old: ast.expr) -> list[Change]:
    """Give the optimizer the model that has just been built, where it still names the one before."""
    new = expect(only(expect(cause, ast.Assign).targets), ast.Name)
    require(all(name.startswith(f"{new.id}.") for name in sources.tensors) and not syntax.same(old, new))
    require(isinstance(old, ast.Name))
    return [script.replace(old, new.id)]


@repair.register
def register_container(fix: fixes.RegisterContainer, sources: Sources) -> list[Change]:
    """Wrap a plain list or dict of layers or parameters in `nn.ModuleList`, `nn.ParameterDict` or the like."""
    (script, made), (other, optimizer) = sources.at(fix.at), sources.at(fix.optimizer)
    container, kind = fix.container, fix.kind
    require(syntax.methods(other.tree.scope(optimizer), "parameters", "named_parameters"))
    require(all(re.match(rf"{re.escape(container)}\[[^]]*\](\.|$)", name) for name in sources.tensors))
    owner = next((node for node in script.tree.ancestors(made) if isinstance(node, ast.ClassDef)), script.tree.module)
    assignment = only(syntax.assignments(owner, last_part(container)))
    target, value = expect(assignment.targets[0], ast.Attribute), assignment.value
    filled = value
    if isinstance(value, ast.Name):
        filled = only(syntax.assignments(script.tree.scope(assignment), value.id)).value
        require(not syntax.uses(syntax.rest_of_scope(script, assignment), value))
    members = [
        call.args[-1]
        for call in syntax.calls(owner, "append", "insert")
        if syntax.uses(call.func, target) or syntax.uses(call.func, value)
    ]
    if isinstance(filled, ast.List | ast.Tuple | ast.ListComp):
        members += [filled.elt] if isinstance(filled, ast.ListComp) else filled.elts
        require(kind.endswith("List"))
    else:
        require(kind.endswith("Dict") and isinstance(filled, ast.Dict | ast.DictComp))
        members += filled.values if isinstance(filled, ast.Dict) else [expect(filled, ast.DictComp).value]
    # These containers refuse anything but modules, such as `F.relu` or a lambda.
    require(all(isinstance(member, ast.Call | ast.Name) and syntax.callee(member) != "partial" for member in members))
    text = script.text(value)
    text = f"[{text}]" if isinstance(value, ast.Tuple) and not text.startswith("(") else text
    return [script.replace(value, f"{names.imported(script, f'torch.nn.{kind}', assignment)}({text})")]

"""Give the optimizer the tensors that the model uses."""

import ast
import re

from gradwatch.blame.source import last_name, mentions
from gradwatch.fixes import leaves, names
from gradwatch.fixes import syntax as s
from gradwatch.fixes.script import Change, Script, expect, need, only
from gradwatch.fixes.sources import Sources, ending, repair
from gradwatch.model import fixes


@repair.register
def rebuild_optimizer(fix: fixes.RebuildOptimizer, sources: Sources) -> list[Change]:
    elsewhere, cause = sources.at(fix.made)
    if in_place := leaves.rewrapped(elsewhere, cause):
        return in_place
    script, statement = sources.at(fix.at)
    made = expect(statement, ast.Assign)
    optimizer, call = only(made.targets), expect(made.value, ast.Call)
    need(names.is_optimizer_call(call))
    models = [method.receiver for method in s.methods(names.given_parameters(call), "parameters", "named_parameters")]
    if cause in s.earlier(script, made) and not fix.is_replacement:
        return _other_model(sources, script, made, cause, only(models))

    def is_change(node: ast.stmt) -> bool:
        is_cause = node is cause or (isinstance(node, ast.If) and cause in ast.walk(node))
        is_call = isinstance(node, ast.Expr | ast.Assign) and s.calls(node, s.function_name(elsewhere, cause) or "?")
        return bool(is_cause or is_call) and any(last_name(model) in mentions(node) for model in models)

    changes = list(filter(is_change, s.later(script, made)))
    need(changes)
    last = changes[-1]
    for node in s.later(script, last):  # further layers are often replaced right below
        if not isinstance(node, ast.Assign) or not s.find(node.value, ast.Call):
            break
        if not any(isinstance(t, ast.Attribute) and s.uses(t, model) for t in node.targets for model in models):
            break
        last = node
    passed = [*s.between(script, made, last), last]
    need(not s.uses(last, optimizer))
    need(not any(s.uses(call.keywords, target) for target in s.stores(passed)))
    users = [node for node in passed if s.uses(node, optimizer)]
    schedulers = [node for node in users if isinstance(node, ast.Assign) and _is_scheduler(node.value)]
    if users != schedulers:  # it has already trained the old tensors, so the new ones need their own
        need(not schedulers and not s.methods(users, "load_state_dict", "add_param_group"))
        return [script.after(last, *script.lines_of(made))]
    need(not any(s.uses(passed, target) for target in s.stores(schedulers)))
    moved = [made, *schedulers]
    return [*map(script.take, moved), script.after(last, *(line for node in moved for line in script.lines_of(node)))]


@repair.register
def make_parameter(fix: fixes.MakeParameter, sources: Sources) -> list[Change]:
    script, made = sources.at(fix.at)
    target, value = _declared_trainable(sources, made)
    need(sources.at(fix.optimizer) and s.function_name(script, made) == "__init__")
    need(len(s.assignments(script.tree.module, last_name(target))) == 1)
    plain = script.without_keyword(expect(value, ast.Call), "requires_grad")
    return [script.replace(value, f"{names.imported(script, 'torch.nn.Parameter', made)}({plain})")]


@repair.register
def add_to_optimizer(fix: fixes.AddToOptimizer, sources: Sources) -> list[Change]:
    (script, made), (other, optimizer) = sources.at(fix.at), sources.at(fix.optimizer)
    _declared_trainable(sources, made)
    tensor = only(sources.tensors)
    need(re.fullmatch(r"[\w.]+", tensor) and names.is_defined(other, tensor.partition(".")[0], optimizer))
    need(other.tree.scope(optimizer) is not script.tree.scope(made) or made.lineno < optimizer.lineno)
    given = names.given_parameters(only(filter(names.is_optimizer_call, s.find(optimizer, ast.Call))))
    need(tensor.partition(".")[0] not in mentions(given) and not s.find(given, ast.Dict))
    if isinstance(given, ast.List) and given.elts and not s.calls(given, "dict"):
        return [other.append(given.elts[-1], f", {tensor}")]
    need(s.callee(given) == "parameters")
    return [other.replace(given, f"[*{other.text(given)}, {tensor}]")]


def _declared_trainable(sources: Sources, made: ast.stmt) -> tuple[ast.expr, ast.expr]:
    """Give the target and the value. A whole network that is left out may be a teacher, so it is never added."""
    value = expect(made, ast.Assign).value
    is_flagged = any(k.arg == "requires_grad" and s.is_constant(k.value, True) for k in s.find(value, ast.keyword))
    need(s.callee(value) in ("Parameter", "requires_grad_") or is_flagged)
    return only(node for node in s.stores(made) if last_name(node) == ending(only(sources.tensors))), value


def _is_scheduler(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and bool(re.search(r"[sS]chedule|LR$", ast.unparse(node.func)))


def _other_model(sources: Sources, script: Script, made: ast.Assign, cause: ast.stmt, old: ast.expr) -> list[Change]:
    """A new model is built, and the optimizer that follows still names the one before."""
    new = expect(only(expect(cause, ast.Assign).targets), ast.Name)
    need(all(name.startswith(f"{new.id}.") for name in sources.tensors) and not s.same(old, new))
    need(isinstance(old, ast.Name))
    return [script.replace(old, new.id)]


@repair.register
def register_container(fix: fixes.RegisterContainer, sources: Sources) -> list[Change]:
    (script, made), (other, optimizer) = sources.at(fix.at), sources.at(fix.optimizer)
    container, kind = fix.container, fix.kind
    need(s.methods(other.tree.scope(optimizer), "parameters", "named_parameters"))
    need(all(re.match(rf"{re.escape(container)}\[[^]]*\](\.|$)", name) for name in sources.tensors))
    owner = next((node for node in script.tree.ancestors(made) if isinstance(node, ast.ClassDef)), script.tree.module)
    assignment = only(s.assignments(owner, ending(container)))
    target, value = expect(assignment.targets[0], ast.Attribute), assignment.value
    filled = value
    if isinstance(value, ast.Name):
        filled = only(s.assignments(script.tree.scope(assignment), value.id)).value
        need(not s.uses(s.rest_of_scope(script, assignment), value))
    members = [
        call.args[-1]
        for call in s.calls(owner, "append", "insert")
        if s.uses(call.func, target) or s.uses(call.func, value)
    ]
    if isinstance(filled, ast.List | ast.Tuple | ast.ListComp):
        members += [filled.elt] if isinstance(filled, ast.ListComp) else filled.elts
        need(kind.endswith("List"))
    else:
        need(kind.endswith("Dict") and isinstance(filled, ast.Dict | ast.DictComp))
        members += filled.values if isinstance(filled, ast.Dict) else [expect(filled, ast.DictComp).value]
    # These containers refuse anything but modules, such as `F.relu` or a lambda.
    need(all(isinstance(member, ast.Call | ast.Name) and s.callee(member) != "partial" for member in members))
    text = script.text(value)
    text = f"[{text}]" if isinstance(value, ast.Tuple) and not text.startswith("(") else text
    return [script.replace(value, f"{names.imported(script, f'torch.nn.{kind}', assignment)}({text})")]

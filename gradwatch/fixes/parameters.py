"""This module makes the patches that give the optimizer the tensors which the model really uses.

Each registered function handles one type of fix that a rule can attach to a finding (see `model/fixes.py`), and returns
the text changes that `gradwatch fix` and `show --diff` offer. `sources.at` returns the file and the statement at a line
that the fix names, and `sources.within` the statement at a line that must be in the same file. Those two, `require`,
`expect` and `only` raise `NoSafePatch` if the code has another form than expected, and the finding then gets no patch.
`sources.tensors` holds the names of the tensors that the finding is about.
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
    """Make the optimizer hold the tensors that the model has now. `fix.at` is the optimizer's construction.

    The statement `cause` made those tensors, either for a new model or, with `fix.is_replacement`, for an existing one.

    - If it only wraps a changed tensor in a new `Parameter`, it becomes an in-place change.
    - If it built a new model above the optimizer's construction, the optimizer is given that model.
    - Otherwise the optimizer is constructed after the tensors have been replaced.
    """
    cause_script, cause = sources.at(fix.made_at)
    if in_place := leaves.replace_rewrapping(cause_script, cause):
        return in_place
    script, statement = sources.at(fix.at)
    construction = expect(statement, ast.Assign)
    call = expect(construction.value, ast.Call)
    require(len(construction.targets) == 1 and names.is_optimizer_call(call))
    listings = syntax.methods(names.parameters_argument(call), "parameters", "named_parameters")
    models = [method.receiver for method in listings]
    if cause in syntax.earlier(script, construction) and not fix.is_replacement:
        return _other_model(sources, script, construction, cause, only(models))
    last = _last_replacement(script, construction, models, cause, syntax.function_name(cause_script, cause))
    return _construct_after(script, construction, last)


def _last_replacement(
    script: Script, construction: ast.Assign, models: list[ast.expr], cause: ast.stmt, function: str
) -> ast.stmt:
    """Return the last statement below the optimizer's construction that replaces tensors of its models.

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

    replacements = list(filter(replaces, syntax.later(script, construction)))
    require(replacements)
    # Further layers are often replaced right below.
    replacements += takewhile(assigns_a_layer, syntax.later(script, replacements[-1]))
    return replacements[-1]


def _construct_after(script: Script, construction: ast.Assign, last: ast.stmt) -> list[Change]:
    """Move the optimizer's construction below `last`, with its schedulers. If it is used before that, repeat it."""
    optimizer = construction.targets[0]
    call = expect(construction.value, ast.Call)
    moved_past = [*syntax.between(script, construction, last), last]
    require(not syntax.uses(last, optimizer))
    require(not any(syntax.uses(_options(call), target) for target in syntax.stores(moved_past)))
    users = [node for node in moved_past if syntax.uses(node, optimizer)]
    schedulers = [node for node in users if isinstance(node, ast.Assign) and _is_scheduler(node.value)]
    if users != schedulers:  # it has already trained the old tensors, so the new ones need their own
        require(not schedulers and not syntax.methods(users, "load_state_dict", "add_param_group"))
        return [script.after(last, *script.lines_of(construction))]
    require(not any(syntax.uses(moved_past, target) for target in syntax.stores(schedulers)))
    for scheduler in schedulers:
        later = [node for node in moved_past if node.lineno > scheduler.lineno]
        require(not any(syntax.uses(scheduler, target) for target in syntax.stores(later)))
    moved = [construction, *schedulers]
    lines = [line for node in moved for line in script.lines_of(node)]
    return [*map(script.take_out, moved), script.after(last, *lines)]


def _options(call: ast.Call) -> list[ast.AST]:
    """Return what an optimizer is constructed with besides its tensors, also inside parameter groups."""
    options: list[ast.AST] = [*call.args[1:]]
    options += [keyword for keyword in syntax.find(call, ast.keyword) if keyword.arg != "params"]
    for group in syntax.find(call, ast.Dict):
        options += [value for key, value in zip(group.keys, group.values) if not key or ast.unparse(key) != "'params'"]
    return options


@repair.register
def make_parameter(fix: fixes.MakeParameter, sources: Sources) -> list[Change]:
    """Wrap a tensor that a module's `__init__` makes with `requires_grad=True` in `nn.Parameter`."""
    script, statement = sources.at(fix.at)
    target, value = _declared_trainable(sources, statement)
    sources.at(fix.optimizer)  # this gives up unless the optimizer is constructed in the user's own code
    require(syntax.function_name(script, statement) == "__init__")
    require(len(syntax.assignments(script.tree.module, last_name(target))) == 1)
    plain = script.without_keyword(expect(value, ast.Call), "requires_grad")
    return [script.replace(value, f"{names.imported(script, 'torch.nn.Parameter', statement)}({plain})")]


@repair.register
def add_to_optimizer(fix: fixes.AddToOptimizer, sources: Sources) -> list[Change]:
    """Add one trainable tensor to the parameters that the optimizer is given."""
    tensor_script, declaration = sources.at(fix.at)
    script, construction = sources.at(fix.optimizer)
    _declared_trainable(sources, declaration)  # this gives up unless the statement makes one trainable tensor
    tensor = only(sources.tensors)
    variable = tensor.partition(".")[0]
    require(re.fullmatch(r"[\w.]+", tensor) and names.is_assigned_before(script, variable, construction))
    if script.tree.scope(construction) is tensor_script.tree.scope(declaration):
        require(declaration.lineno < construction.lineno)
    parameters = names.parameters_argument(only(filter(names.is_optimizer_call, syntax.find(construction, ast.Call))))
    require(variable not in mentions(parameters) and not syntax.find(parameters, ast.Dict))
    if isinstance(parameters, ast.List) and parameters.elts and not syntax.calls(parameters, "dict"):
        return [script.append(parameters.elts[-1], f", {tensor}")]
    require(syntax.callee(parameters) == "parameters")
    return [script.replace(parameters, f"[*{script.text(parameters)}, {tensor}]")]


def _declared_trainable(sources: Sources, statement: ast.stmt) -> tuple[ast.expr, ast.expr]:
    """Return the target and value of a statement that makes one trainable tensor, or else give up.

    A whole network that is left out of the optimizer may be a teacher, so it is never added.
    """
    value = expect(statement, ast.Assign).value
    is_flagged = any(
        keyword.arg == "requires_grad" and syntax.is_constant(keyword.value, True)
        for keyword in syntax.find(value, ast.keyword)
    )
    require(syntax.callee(value) in ("Parameter", "requires_grad_") or is_flagged)
    name = last_part(only(sources.tensors))
    target = only(node for node in syntax.stores(statement) if last_name(node) == name)
    return target, value


def _is_scheduler(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and bool(re.search(r"[sS]chedule|LR$", ast.unparse(node.func)))


def _other_model(
    sources: Sources, script: Script, construction: ast.Assign, cause: ast.stmt, old: ast.expr
) -> list[Change]:
    """Give the optimizer the model that has just been built, in place of the older model `old`."""
    new = expect(only(expect(cause, ast.Assign).targets), ast.Name)
    require(all(name.startswith(f"{new.id}.") for name in sources.tensors) and not syntax.same(old, new))
    require(isinstance(old, ast.Name))
    return [script.replace(old, new.id)]


@repair.register
def register_container(fix: fixes.RegisterContainer, sources: Sources) -> list[Change]:
    """Wrap a plain list or dict of layers or parameters in `nn.ModuleList`, `nn.ParameterDict` or the like."""
    script, statement = sources.at(fix.at)
    optimizer_script, construction = sources.at(fix.optimizer)
    # Registering the members helps only if the optimizer gets its tensors from `parameters()`.
    require(syntax.methods(optimizer_script.tree.scope(construction), "parameters", "named_parameters"))
    # Each tensor must belong to a direct member, as in `layers[0].weight`, and not to a nested container.
    require(all(re.match(rf"{re.escape(fix.container)}\[[^]]*\](\.|$)", name) for name in sources.tensors))
    classes = (node for node in script.tree.ancestors(statement) if isinstance(node, ast.ClassDef))
    owner = next(classes, script.tree.module)
    assignment = only(syntax.assignments(owner, last_part(fix.container)))
    # PyTorch's containers refuse a plain function, such as `F.relu` or a lambda. A bare name is taken for a member
    # that they accept.
    for member in _members(script, owner, assignment, fix.kind):
        require(isinstance(member, ast.Call | ast.Name) and syntax.callee(member) != "partial")
    text = script.text(assignment.value)
    if isinstance(assignment.value, ast.Tuple) and not text.startswith("("):
        text = f"[{text}]"
    container_class = names.imported(script, f"torch.nn.{fix.kind}", assignment)
    return [script.replace(assignment.value, f"{container_class}({text})")]


def _members(script: Script, owner: ast.AST, assignment: ast.Assign, kind: str) -> list[ast.expr]:
    """Return the first members of the container that is assigned to an attribute here, and those that the code in
    `owner` adds to it.

    Give up unless it starts as a literal or a comprehension that suits `kind`, such as a list for `ModuleList`, and
    whatever is added in bulk has that form too.
    """
    target = expect(assignment.targets[0], ast.Attribute)
    value = assignment.value
    literal = value
    if isinstance(value, ast.Name):  # `layers = [...]`, and later `self.layers = layers`
        literal = only(syntax.assignments(script.tree.scope(assignment), value.id)).value
        require(not syntax.uses(syntax.rest_of_scope(script, assignment), value))

    def is_container(node: ast.expr) -> bool:
        return syntax.same(node, target) or (isinstance(value, ast.Name) and syntax.same(node, value))

    def calls_on_it(*method_names: str) -> list[ast.Call]:
        return [method.call for method in syntax.methods(owner, *method_names) if is_container(method.receiver)]

    members = [argument for call in calls_on_it("append", "insert", "setdefault") for argument in call.args[-1:]]
    for node in syntax.find(owner, ast.Assign):
        if any(isinstance(stored, ast.Subscript) and is_container(stored.value) for stored in node.targets):
            members.append(node.value)
    literals = [literal, *(only(call.args) for call in calls_on_it("extend", "update"))]
    literals += [node.value for node in syntax.find(owner, ast.AugAssign) if is_container(node.target)]
    return members + [member for added in literals for member in _literal_members(added, kind)]


def _literal_members(literal: ast.expr, kind: str) -> list[ast.expr]:
    """Return the members of a literal or a comprehension, or give up if it is neither, or does not suit `kind`."""
    if isinstance(literal, ast.List | ast.Tuple | ast.ListComp):
        require(kind.endswith("List"))
        return [literal.elt] if isinstance(literal, ast.ListComp) else literal.elts
    require(kind.endswith("Dict"))
    return literal.values if isinstance(literal, ast.Dict) else [expect(literal, ast.DictComp).value]

"""This module guesses from the source which line caused a fault, where the run left no trace of that line.

Each public function is one such guess, and returns `None` if it finds no line. It matches names in the syntax trees of
the user's `files`, so it may be wrong.

- `likely_cut` finds a *cut*: an operation, such as `detach`, that keeps the gradient from flowing back. It serves
  `missing-grad` and `gradwatch.why`.
- `number_source` finds where a term of the loss became a plain number, for `constant-term`.
- `flag_assignment` finds the line that set a flag which freezes nothing, for `false-freeze`.
- `keeping_line` finds the line that stores tensors together with their graphs, for `retained-graph`.
"""

from __future__ import annotations

import ast
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence

from gradwatch.blame import source
from gradwatch.model.subjects import Line, Origin, Site

ESCAPES = frozenset({"item", "tolist", "numpy", "float", "int"})
"""These calls turn a tensor into a plain number or an array."""
REWRAPS = frozenset({"Parameter", "Variable", "tensor", "Tensor", "FloatTensor", "from_numpy"})
"""These calls make a new leaf from a tensor's values."""
_CUTTING_METHODS = frozenset({"detach", "item", "tolist", "numpy", "argmax", "argmin", "sample", "long", "int", "eq"})
_NUMBER_WRAPPERS = REWRAPS | {"sum", "mean", "abs", "sqrt", "array", "as_tensor", "to", "cuda", "norm", "append"}
_NUMERIC = ("np.", "numpy.", "math.", "scipy.")
_MOST_STATEMENTS = 300

_Located = tuple[str, ast.stmt]
"""This is a statement with the name of its file."""


def _definitions(file: str, statement: ast.stmt, name: str) -> list[ast.stmt]:
    """Return the statements above this one, in its scope, that assign or append to `name`, nearest first."""
    parsed = source.tree(file)
    scope = parsed.scope(statement)
    definitions = []
    for node in sorted(parsed.statements, key=lambda node: -node.lineno):
        if node.lineno >= statement.lineno or parsed.scope(node) is not scope:
            continue
        if name in map(source.last_name, source.targets(node)):
            definitions.append(node)
            if isinstance(node, ast.Assign) and parsed.parents[node] in parsed.ancestors(statement):
                break  # this assignment is in an enclosing block, so it hides all earlier ones
        elif isinstance(node, ast.Expr) and ast.unparse(node).startswith((f"{name}.append(", f"{name}.extend(")):
            definitions.append(node)
    return definitions


def _returns(files: Iterable[str], names: Collection[str]) -> Iterator[_Located]:
    """Yield the `return` statements of the functions with these names."""
    for file in files:
        parsed = source.tree(file)
        for node in parsed.statements:
            if isinstance(node, ast.Return) and getattr(parsed.scope(node), "name", None) in names:
                yield file, node


def _statements_behind(site: Site, files: Collection[str]) -> Iterator[_Located]:
    """Yield the statements that the values on the site's line come from, nearest first.

    It follows assignments and the `return`s of called functions, and then does the same for each line that called the
    site.
    """
    starts = [(line.file, source.statement(line)) for line in (site.file_line, *site.callers)]
    queue = deque((file, node) for file, node in starts[:1] if node)
    callers = [(file, node) for file, node in starts[1:] if node]
    seen: set[ast.stmt] = set()
    while (queue or callers) and len(seen) < _MOST_STATEMENTS:
        file, node = queue.popleft() if queue else callers.pop(0)
        if node in seen or hasattr(node, "body"):  # a compound statement has no value to follow
            continue
        seen.add(node)
        yield file, node
        value = getattr(node, "value", None) or node
        for name in sorted(source.mentions(value)):
            queue += ((file, definition) for definition in _definitions(file, node, name))
        if calls := {source.last_name(call) for call in ast.walk(value) if isinstance(call, ast.Call)}:
            queue += _returns(files, calls | {"forward"})  # any call may be that of a module


def _is_factory(node: ast.expr) -> bool:
    """Does the expression make a fresh tensor, as `zeros` or `randn` does?"""
    calls = (source.last_name(part) for part in ast.walk(node) if isinstance(part, ast.Call))
    return any(name.startswith(("zeros", "ones", "rand", "full", "empty", "eye")) for name in calls)


def _cut_in(node: ast.stmt, kinds: Collection[str] | None) -> str | None:
    """Return the name of an operation in this statement that could cut the graph, or `None`.

    If `kinds` is given, only those of the calls in `REWRAPS` count.
    """
    for part in ast.walk(node):
        name = source.last_name(part)
        if isinstance(part, ast.Call) and name in REWRAPS:
            is_of_data = part.args and source.mentions(part.args[0]) and not _is_factory(part.args[0])
            if is_of_data and (kinds is None or name in kinds):
                return f"{name}(…)"
        elif kinds is None:
            is_method_call = isinstance(part, ast.Call) and isinstance(part.func, ast.Attribute)
            if is_method_call and name in _CUTTING_METHODS:
                return name
            if isinstance(part, ast.Attribute) and name == "data":
                return name
            if isinstance(part, ast.Compare) and not isinstance(part.ops[0], ast.Is | ast.IsNot | ast.In):
                return "a comparison"
    return None


def likely_cut(
    backward: Site, files: Collection[str], since_node: Sequence[Line] = (), kinds: Collection[str] | None = None
) -> Origin | None:
    """Return the operation that probably cut the graph, among those that the loss at `backward` is computed from.

    `since_node` are the lines that ran after the latest graph node was made. The first suspect among them is preferred,
    and otherwise the one nearest the loss. `kinds` limits the search to those of the calls in `REWRAPS`.
    """
    suspects = []
    for file, node in _statements_behind(backward, files):
        if kinds is None and (guard := source.tracking_turned_off(Line(file, node.lineno))):
            suspects.append(Origin("no_grad", Site(*guard), is_inferred=True))
        elif operation := _cut_in(node, kinds):
            suspects.append(Origin(operation, Site(file, node.lineno), is_inferred=True))
    ran = [source.statement(line) for line in since_node if line.file in files]
    later = [suspect for suspect in suspects if source.statement(suspect.site.file_line) in ran]
    later.sort(key=lambda suspect: ran.index(source.statement(suspect.site.file_line)))
    return next(iter(later or suspects), None)


def _terms(node: ast.expr) -> Iterator[ast.expr]:
    """Yield the operands of a chain of `+` and `-`."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
        yield from _terms(node.left)
        yield from _terms(node.right)
    else:
        yield node


def number_source(added: Line, escapes: Collection[Line], live_names: Collection[str]) -> Line | None:
    """Return the line among `escapes` whose number became a whole term of the sum on the line `added`.

    `escapes` are lines that were seen to turn a tensor into a number. `live_names` are variables that still have a
    graph.
    """
    files = {added.file, *(escape.file for escape in escapes)}
    seen: set[ast.AST] = set()

    def trace(file: str, statement: ast.stmt, node: ast.AST) -> Line | None:
        """Follow an expression back through assignments and returns, until it reaches one of `escapes`."""
        if node in seen or len(seen) > _MOST_STATEMENTS:
            return None
        seen.add(node)
        name = source.last_name(node)
        if isinstance(node, ast.Call) and name in ESCAPES and Line(file, node.lineno) in escapes:
            return Line(file, node.lineno)
        following: list[tuple[str, ast.stmt, ast.AST]] = []
        if isinstance(node, ast.Name | ast.Attribute):
            for definition in _definitions(file, statement, name):
                following.append((file, definition, definition.value))  # type: ignore[attr-defined]
        elif isinstance(node, ast.Call):
            following += ((its_file, returning, returning) for its_file, returning in _returns(files, {name}))
        # Look inside a call only if it is known to hand a number on.
        if not isinstance(node, ast.Call) or name in _NUMBER_WRAPPERS or ast.unparse(node).startswith(_NUMERIC):
            following += ((file, statement, child) for child in ast.iter_child_nodes(node))
        return next(filter(None, (trace(*step) for step in following)), None)

    def is_live(node: ast.AST) -> bool:
        """Does the expression use a variable that has a graph, other than through `item()` or the like?"""
        if isinstance(node, ast.Call) and source.last_name(node) in ESCAPES:
            return False
        return getattr(node, "id", None) in live_names or any(map(is_live, ast.iter_child_nodes(node)))

    statement = source.statement(added)
    if statement is None or not isinstance(value := getattr(statement, "value", None), ast.expr):
        return None
    sums: list[ast.expr] = [
        part for part in ast.walk(value) if isinstance(part, ast.BinOp) and isinstance(part.op, ast.Add | ast.Sub)
    ]
    terms = [term for part in sums or [value] for term in _terms(part) if not is_live(term)]
    return next(filter(None, (trace(added.file, statement, term) for term in terms)), None)


def flag_assignment(files: Iterable[str], holder: str, attribute: str, value: bool, on_module: bool) -> Line | None:
    """Return the line that most likely set `holder.attribute` to `value`, for a freeze that had no effect.

    With `on_module` the flag was set on a module, so lines that set it on parameters are passed over. The result is
    also `None` if the flag has another name than `requires_grad…`, and the program reads it itself.
    """
    files = list(files)
    if not attribute.startswith("requires_grad") and _is_attribute_read(files, attribute):
        return None
    holder_names = holder.replace("[", ".").split(".")
    candidates: list[tuple[tuple[bool, bool], Line]] = []
    for line, target, node in source.attribute_assignments(files, attribute):
        if isinstance(node.value, ast.Constant) and node.value.value != value:
            continue
        owner = source.last_name(target.value)
        loops = [above for above in source.tree(line.file).ancestors(node) if isinstance(above, ast.For)]
        iterables = " ".join(ast.unparse(loop.iter) for loop in loops if owner in source.mentions(loop.target))
        is_tensor = "param" in iterables or owner in ("weight", "bias")
        if on_module and is_tensor:
            continue  # a real freeze
        if owner == "self" and not isinstance(node.value, ast.Constant):
            continue  # a module that only records its own option
        # A variable that is part of the holder's name is the best match, and a loop's variable the next best.
        candidates.append(((owner in holder_names, bool(iterables)), line))
    if not candidates:
        return None
    _, best = max(candidates, key=lambda candidate: candidate[0])
    return best


def _is_attribute_read(files: Iterable[str], attribute: str) -> bool:
    nodes = (node for file in files for node in source.tree(file).parents)
    return any(
        isinstance(node, ast.Attribute) and node.attr == attribute and isinstance(node.ctx, ast.Load) for node in nodes
    )


def keeping_line(files: Iterable[str], container: str) -> Line | None:
    """Return the first line that puts something into the container of this name, or adds to such a variable."""
    for file in files:
        for node in source.tree(file).statements:
            if _adds_to(node, container):
                return Line(file, node.lineno)
    return None


def _adds_to(node: ast.stmt, name: str) -> bool:
    """Is this `name.append(…)` or the like, `name = … name …`, `name += …` or `name[…] = …`?"""
    call = node.value if isinstance(node, ast.Expr) else None
    if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
        return call.func.attr in ("append", "extend", "add") and source.last_name(call.func.value) == name
    if source.rebinds(node, name):
        return True
    targets = [target for target in source.targets(node) if source.last_name(target) == name]
    return any(isinstance(node, ast.AugAssign) or isinstance(target, ast.Subscript) for target in targets)

"""This module holds the rule `wrong-activation`: a loss is given another kind of value than it takes.

The observer sends a copy of the autograd graph of a few sampled backward passes. `_losses` finds the losses in it,
`kinds.py` works out whether each is given logits, probabilities or log-probabilities, and `_MISMATCHES` lists the pairs
that are wrong. A separate test finds a softmax over another axis than that of the classes.

An `Op` is one node of the graph, and its `order` is higher if it ran later. Its `inputs` have `None` for a tensor
without a gradient, and its `operands` leave those out. `Values` describes what a loss is given: its `sources` are the
activations or layers that made it, and it `is_direct` if it has only been reshaped or indexed since. A *draft* is a
finding in the making, and a *cohort* is the ledger's record of parameters that share one history.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gradwatch.ledger.view import LedgerView
from gradwatch.model import fixes
from gradwatch.model.graph import COPIES, LAYOUT, RESHAPES, GraphRead, Op, PassGraph, source_of
from gradwatch.model.losses import NLL, ClassTerm, class_terms, is_averaged, weight_of
from gradwatch.model.subjects import Leaf
from gradwatch.rules.engine.rule import Draft, Outbox, Rule, TraceLine, on
from gradwatch.rules.objective.graph_findings import GraphFindings
from gradwatch.rules.objective.kinds import Kind, Kinds, Values, width

_LOWEST_FLOOR = 0.1
"""Probabilities that were scaled up until a cross-entropy can fall below this do no harm."""
_ADVICE = "give the loss the logits, and apply the {} only where probabilities are wanted"


class _Loss(NamedTuple):
    """This is a loss in the graph, with the operation whose result it is given."""

    op: Op
    scores: Op | None
    function: str
    """This is the name of PyTorch's function for it, as `_MISMATCHES` has it."""


class _Fault(NamedTuple):
    """This describes a mismatch. `op` is the operation to blame, usually the activation."""

    op: Op
    loss: Op
    message: str
    advice: str
    evidence: str
    fix: fixes.Fix | None = None
    is_note: bool = False
    weight: Leaf | None = None
    """It is a fault only if this is trained: an attack or a probe may well push a raw score."""


class WrongActivation(Rule):
    """This rule reports each mismatch in each sampled graph, under the line of the activation."""

    name = "wrong-activation"
    group = "Objective"
    severity = "warning"
    summary = """
        A loss gets another kind of value than it takes.
    """
    why = """
        `cross_entropy` and `binary_cross_entropy_with_logits` take logits, and squash them themselves. Given
        probabilities, they squash twice, and the loss can hardly fall. `nll_loss` and `kl_div` take log-probabilities,
        and accept anything else without a word. A softmax over the wrong axis makes the samples compete, and not the
        classes.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
        - model = …
        - x, y = …
        + model = nn.Linear(4, 3)
        + x, y = torch.randn(16, 4), torch.randint(3, (16,))
        -     loss = …
        +     scores = model(x)
        +     loss = nn.functional.cross_entropy(scores, y)
    """
    wrong_example_diff = """
        -     scores = …
        +     scores = model(x).softmax(dim=1)
    """
    limits = """
        Values are logits, probabilities or log-probabilities by the operation that made them, and keep their kind
        through reshapes, sums and constant factors. Any other operation makes the kind unknown, and the rule silent. A
        sigmoid before a cross-entropy is a note.
    """
    evidence = """
        What the loss cannot do with such values, such as the floor below which it cannot fall.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._findings = GraphFindings(self)
        self._weights: dict[Draft, Leaf] = {}
        """These drafts hold only once this weight has been trained."""

    def is_standing(self, draft: Draft) -> bool:
        weight = self._weights.get(draft)
        return weight is None or any(
            cohort.counts.updates for cohort in self.ledger.cohorts() if weight in cohort.leaves
        )

    @on(GraphRead)
    def read(self, event: GraphRead) -> None:
        """Judge one pass's graph. Where a library applies the activation, blame the user's line of the loss."""
        if not event.is_whole:  # only the part near the loss was read
            return
        graph = event.graph
        faults = list(_mismatches(graph))
        faulty = {fault.loss for fault in faults}
        faults += filter(None, (_wrong_axis(graph, term) for term in class_terms(graph) if term.op not in faulty))
        if not faults:
            self._findings.mark_ok(graph)
        for fault in faults:
            lines = [] if fault.op is fault.loss else [TraceLine("made", "the values are made here", fault.op.site)]
            lines.append(TraceLine("loss", "the loss takes them", fault.loss.site))
            is_library = fault.op.site.library is not None and fault.loss.site.library is None
            blamed = fault.loss if is_library else fault.op
            draft = self._findings.draft(graph, blamed, fault.message, fault.advice, lines)
            draft.evidence = fault.evidence
            draft.fix = fault.fix
            draft.severity = "note" if fault.is_note else None
            is_new = self._findings.add(graph, draft) is draft
            if is_new and fault.weight and draft in self.drafts.values():
                self._weights[draft] = fault.weight


def _losses(graph: PassGraph) -> Iterator[_Loss]:
    """Yield the losses that take one kind of value, whether PyTorch's function was called or it is written by hand."""
    for op in graph.named("LogSoftmax", "Logsumexp"):
        # `x - logsumexp(x)` is a log-softmax by hand.
        is_subtracted = any(user.name == "Sub" and op.inputs[0] in user.inputs for user in graph.users(op))
        if op.name == "LogSoftmax" or is_subtracted:
            yield _Loss(op, op.inputs[0], "cross_entropy")
    by_hand = (source_of(op.inputs[0]) for op in graph.named("BinaryCrossEntropy") if op.inputs[0])
    for op in (*graph.named("BinaryCrossEntropyWithLogits"), *(op for op in by_hand if op.name == "Sigmoid")):
        yield _Loss(op, op.inputs[0], "binary_cross_entropy_with_logits")
    for op in graph.named(*NLL):
        # One minus the probability of the label is a loss in its own right.
        is_shifted = any(user.name == "Add" and None in user.inputs for user in graph.users(op))
        if not is_shifted and is_averaged(graph, op) and _is_term(graph, op):
            yield _Loss(op, op.inputs[0], "nll_loss")
    for op in graph.named("Sub"):
        if _is_divergence(op) and _is_term(graph, op):
            yield _Loss(op, op.operands[-1].inputs[-1], "kl_div")


def _mismatches(graph: PassGraph) -> Iterator[_Fault]:
    kinds = Kinds()
    for loss in _losses(graph):
        values = kinds.of(loss.scores)
        describe = _MISMATCHES.get((loss.function, values.kind)) if values else None
        if values and describe and (fault := describe(graph, loss, values)):
            yield fault


def _softmax_of_probabilities(graph: PassGraph, loss: _Loss, values: Values) -> _Fault | None:
    """Describe a cross-entropy on probabilities, unless they are scaled up so far that it does no harm."""
    classes = width(loss.op)
    # The loss is lowest where the right class has the upper bound for its logit, and all the others have 0.
    floor = math.log(1 + (classes - 1) * math.exp(-values.upper_bound))
    if floor < _LOWEST_FLOOR:
        return None
    if activation := next((op for op in values.sources if "Softmax" in op.name and width(op) == classes), None):
        message = "a softmax goes into a loss that applies another"
        evidence = f"with {classes:,} classes, a cross-entropy cannot fall below {floor:.2f}"
        if values.is_direct:
            fix = fixes.RemoveActivation(activation.site, "softmax", loss.op.site)
            return _Fault(activation, loss.op, message, _ADVICE.format("softmax"), evidence, fix)
        return _Fault(activation, loss.op, message, "give the `log` of these probabilities to `nll_loss`", evidence)
    if loss.op.name == "LogSoftmax" and (
        activation := next((op for op in values.sources if op.name == "Sigmoid"), None)
    ):
        message = "a sigmoid goes into a softmax"
        evidence = f"no logit can exceed another by more than {values.upper_bound:g}"
        return _Fault(activation, loss.op, message, _ADVICE.format("sigmoid"), evidence, is_note=True)
    return None


def _sigmoid_of_activation(graph: PassGraph, loss: _Loss, values: Values) -> _Fault:
    """Describe a loss that applies a sigmoid to what an activation has already squashed."""
    activation = next((op for op in values.sources if op.name == "Sigmoid"), values.sources[0])
    function = activation.name.lower().replace("log", "log-")
    message = f"a {function} goes into a loss that applies a sigmoid to it"
    if values.kind is Kind.LOG_PROBABILITIES:
        return _Fault(activation, loss.op, message, _ADVICE.format(function), "no prediction can exceed 0.50")
    evidence = f"every prediction lies between 0.50 and {1 / (1 + math.exp(-values.upper_bound)):.2f}"
    if not values.is_direct:
        return _Fault(activation, loss.op, message, "give these probabilities to `binary_cross_entropy`", evidence)
    fix = fixes.RemoveActivation(activation.site, function, loss.op.site)
    return _Fault(activation, loss.op, message, _ADVICE.format(function), evidence, fix)


def _probabilities_for_logs(graph: PassGraph, loss: _Loss, values: Values) -> _Fault:
    """Describe `nll_loss` or `kl_div` on probabilities."""
    activation = values.sources[0]
    message = f"`{loss.function}` takes log-probabilities, and gets probabilities"
    advice = "give it the result of `log_softmax`" if values.is_direct else "give it their `log`"
    evidence = "the loss is linear in each probability, so the worst predictions get almost no gradient"
    fix = (
        fixes.TakeLogSoftmax(activation.site, loss.op.site)
        if values.is_direct and activation.name == "Softmax"
        else None
    )
    return _Fault(activation, loss.op, message, advice, evidence, fix)


def _logits_for_logs(graph: PassGraph, loss: _Loss, values: Values) -> _Fault | None:
    """Describe `nll_loss` or `kl_div` on the raw output of a layer."""
    is_nll = loss.function == "nll_loss"
    weight = weight_of(values.sources[0])
    if is_nll and (graph.named("Logsumexp") or any(len(graph.users(op)) > 1 for op in values.path)):
        return None  # the program may normalise them itself
    message = f"`{loss.function}` takes log-probabilities, and gets the raw result of a layer"
    advice = "apply `log_softmax` first" + (", or use `cross_entropy`" if is_nll else "")
    evidence = "the loss has no lower bound: it falls as long as the scores grow"
    swap = fixes.UseCrossEntropy(loss.op.site) if is_nll else None
    return _Fault(loss.op, loss.op, message, advice, evidence, swap, weight=weight.leaf if weight else None)


_MISMATCHES: dict[tuple[str, Kind], Callable[[PassGraph, _Loss, Values], _Fault | None]] = {
    ("cross_entropy", Kind.PROBABILITIES): _softmax_of_probabilities,
    ("binary_cross_entropy_with_logits", Kind.PROBABILITIES): _sigmoid_of_activation,
    ("binary_cross_entropy_with_logits", Kind.LOG_PROBABILITIES): _sigmoid_of_activation,
    ("nll_loss", Kind.PROBABILITIES): _probabilities_for_logs,
    ("nll_loss", Kind.LOGITS): _logits_for_logs,
    ("kl_div", Kind.PROBABILITIES): _probabilities_for_logs,
    ("kl_div", Kind.LOGITS): _logits_for_logs,
}
"""This lists each loss with each kind that it does not take. Log-probabilities serve a softmax as well as logits do."""


def _is_term(graph: PassGraph, op: Op) -> bool:
    """Return whether the result enters the loss as it is, or with a constant weight, and not as a part of
    some formula.
    """
    while users := graph.users(op):
        op = users[0]
        is_sum = op.name == "Add" and (None not in op.inputs or op.size == 1)
        is_scaled = op.name in ("Mul", "Div") and op.inputs[1:] in ((), (None,))
        if len(users) > 1 or not (is_sum or is_scaled or op.name in LAYOUT | {"Mean", "Sum", "Stack"}):
            return False
    return True


def _is_divergence(difference: Op) -> bool:
    """Return whether a subtraction is `kl_div`, which has no node of its own. It computes `xlogy(target, target) -
    target * input`, of which the first part has a node only if the target has a gradient."""
    entropy, product = difference.inputs[0], difference.inputs[-1]
    if product is None or product.name != "Mul" or difference.order - product.order > 2:
        return False
    if entropy is None:
        return bool(product.attributes.get("weighs_distribution"))
    return entropy.name == "Xlogy" and product.inputs[0] in entropy.inputs


def _wrong_axis(graph: PassGraph, term: ClassTerm) -> _Fault | None:
    """Describe a softmax before this loss that runs over another axis than the one on which the loss has
    its classes.
    """
    op = term.scores
    axis = term.axis
    while op.name in LAYOUT | {"Log"} and op.operands:
        if (moved := _axis_before(op, axis)) is None:
            return None
        op, axis = op.operands[0], moved
    if op.name not in ("LogSoftmax", "Softmax"):
        return None
    actual = op.attributes["dim"] % len(op.shape)
    if actual == axis:
        return None
    siblings = graph.users(op.operands[0])
    labels = term.op.labels.values if term.op.labels else ()
    # A square matrix with distinct labels, or a softmax over each axis, matches two sets with each other, as CLIP does.
    is_matching = op.shape[actual] == op.shape[axis] and len(set(labels)) == len(labels)
    if is_matching or sum(user.name in ("LogSoftmax", "Softmax") for user in siblings) > 1 or term.classes < 2:
        return None
    message = f"a softmax runs over axis {actual} of {op.shape}, but the classes are on axis {axis}"
    evidence = f"{op.shape[actual]:,} samples or positions compete for each class"
    return _Fault(op, term.op, message, f"give it `dim={axis}`", evidence, fixes.SetSoftmaxAxis(op.site, axis))


def _axis_before(op: Op, axis: int) -> int | None:
    """Return which axis of a reshape's or transpose's input becomes this axis of its result, or `None` if none does."""
    shape, rank = op.input_shapes[0], len(op.shape)
    if op.name in RESHAPES:
        wanted = op.shape[axis], math.prod(op.shape[axis + 1 :])
        return next(
            (index for index, size in enumerate(shape) if (size, math.prod(shape[index + 1 :])) == wanted), None
        )
    if op.name in COPIES | {"Log"}:
        return axis
    if op.name == "Permute":
        return int(op.attributes["dims"][axis] % rank)
    first, second = (op.attributes.get("dim0", 0) % rank, op.attributes.get("dim1", 1) % rank)
    return int({first: second, second: first}.get(axis, axis))

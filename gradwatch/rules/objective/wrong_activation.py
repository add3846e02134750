"""`wrong-activation`"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from gradwatch.ledger.view import LedgerView
from gradwatch.model import fixes
from gradwatch.model.graph import COPIES, LAYOUT, RESHAPES, GraphRead, Op, PassGraph, source_of
from gradwatch.model.losses import NLL, ClassTerm, class_terms, is_averaged, output_layer, weight_of
from gradwatch.model.subjects import Leaf
from gradwatch.rules.engine.rule import Draft, Outbox, Rule, TraceLine, on
from gradwatch.rules.objective.sightings import Sightings

_UNCHANGED = LAYOUT | {"Slice", "Select", "Index", "IndexSelect", "MaskedSelect"}


class _Fault(NamedTuple):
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
    wrong = """
        import torch
        from torch import nn

        model = nn.Linear(4, 3)
        x, y = torch.randn(16, 4), torch.randint(3, (16,))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(5):
            optimizer.zero_grad()
            scores = model(x).softmax(dim=1)
            loss = nn.functional.cross_entropy(scores, y)
            loss.backward()
            optimizer.step()
    """
    right = wrong.replace(".softmax(dim=1)", "")
    limits = """
        It warns of these, where nothing but reshapes, transposes, casts, indexing and joining lies in between: a
        softmax that goes into a cross-entropy, a `log_softmax` or `Categorical(logits=…)` over the same axis; a sigmoid
        or a softmax that goes into a loss on logits; probabilities, or the raw result of a trained layer, that go into
        `kl_div`, or into an `nll_loss` that is averaged as it is; and a log-softmax over another axis than the one in
        which the loss picks the class. A sigmoid before a cross-entropy is a note.

        It keeps silent once the values are scaled, mixed, weighted or passed through a logarithm; where `nll_loss` only
        picks an element for a formula of the program's own, or its raw scores are also used elsewhere, or the loss has
        a `logsumexp`; and where a matrix is normalised along both axes, or is square with labels that are all
        different.
    """
    evidence = """
        What the loss cannot do with such values, such as the floor below which it cannot fall.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._sightings = Sightings(self)
        self._weights: dict[Draft, Leaf] = {}

    def is_standing(self, draft: Draft) -> bool:
        weight = self._weights.get(draft)
        return weight is None or any(one.updates for one in self.ledger.cohorts() if weight in one.leaves)

    @on(GraphRead)
    def read(self, event: GraphRead) -> None:
        graph = event.graph
        faults = [*_squashed_twice(graph), *_divergences(graph)]
        faults += [fault for term in class_terms(graph) if (fault := _not_logs(graph, term) or _axis(graph, term))]
        if not faults:
            self._sightings.all_well(graph)
        for fault in faults:
            lines = [TraceLine("made", "the values are made here", fault.op.site)] * (fault.op is not fault.loss)
            lines.append(TraceLine("loss", "the loss takes them", fault.loss.site))
            is_library = fault.op.site.library is not None and fault.loss.site.library is None
            blamed = fault.loss if is_library else fault.op
            draft = self._sightings.draft(graph, blamed, fault.message, fault.advice, lines)
            draft.evidence, draft.fix, draft.severity = fault.evidence, fault.fix, "note" if fault.is_note else None
            if self._sightings.add(graph, draft) is draft and fault.weight and draft in self.incidents.values():
                self._weights[draft] = fault.weight


def _source(op: Op) -> Op:
    """Of values that are joined, that of the first, if all are of one kind."""
    op = source_of(op, _UNCHANGED)
    if op.name in ("Cat", "Stack") and None not in op.inputs:
        parts = [source_of(part, _UNCHANGED) for part in op.operands]
        return parts[0] if len({part.name for part in parts}) == 1 else op
    return op


def _width(op: Op) -> int:
    """Of the axis along which it normalises."""
    axes, shape = op.attributes["dim"], op.input_shapes[0]
    return math.prod(shape[axis] for axis in (axes if isinstance(axes, tuple) else (axes,))) if shape else 1


def _squashed_twice(graph: PassGraph) -> Iterator[_Fault]:
    advice = "give the loss the logits, and apply the {} only where probabilities are wanted"
    for op in graph.named("LogSoftmax", "Logsumexp"):
        made, users = _source(op.operands[0]), graph.users(op)
        if op.name == "Logsumexp" and not any(one.name == "Sub" and op.inputs[0] in one.inputs for one in users):
            continue
        if made.name == "Softmax" and (classes := _width(op)) == _width(made) > 1:
            floor = math.log(1 + (classes - 1) / math.e)
            evidence = f"with {classes:,} classes, a cross-entropy cannot fall below {floor:.2f}"
            message = "a softmax goes into a loss that applies another"
            fix = fixes.RemoveActivation(made.site, "softmax", op.site)
            yield _Fault(made, op, message, advice.format("softmax"), evidence, fix)
        elif made.name == "Sigmoid" and op.name == "LogSoftmax":
            evidence = "no logit can exceed another by more than 1"
            yield _Fault(made, op, "a sigmoid goes into a softmax", advice.format("sigmoid"), evidence, is_note=True)
    by_hand = [source_of(op.operands[0]) for op in graph.named("BinaryCrossEntropy") if op.inputs[0]]
    for op in (*graph.named("BinaryCrossEntropyWithLogits"), *(one for one in by_hand if one.name == "Sigmoid")):
        if op.inputs[0] and (made := _source(op.inputs[0])).name in ("Sigmoid", "Softmax"):
            function, evidence = made.name.lower(), "every prediction lies between 0.50 and 0.73"
            message = f"a {function} goes into a loss that applies a sigmoid to it"
            fix = fixes.RemoveActivation(made.site, function, op.site)
            yield _Fault(made, op, message, advice.format(function), evidence, fix)


def _wants_logs(graph: PassGraph, scores: Op, loss: Op, name: str) -> _Fault | None:
    made = _source(scores)
    if made.name in ("Softmax", "Sigmoid"):
        message = f"`{name}` takes log-probabilities, and gets probabilities"
        evidence = "the loss is linear in each probability, so the worst predictions get almost no gradient"
        fix = fixes.TakeLogSoftmax(made.site, loss.site) if made.name == "Softmax" else None
        return _Fault(made, loss, message, "give it the result of `log_softmax`", evidence, fix)
    if made.name in ("Div", "Mul", "Relu") and len(made.operands) == 1:  # a temperature
        made = _source(made.operands[0])
    if not (layer := output_layer(made)) or not (weight := weight_of(layer)):
        return None
    is_used_elsewhere = graph.named("Logsumexp") or any(len(graph.users(op)) > 1 for op in _between(scores, layer))
    if name == "nll_loss" and is_used_elsewhere:
        return None
    message = f"`{name}` takes log-probabilities, and gets the raw result of a layer"
    advice = "apply `log_softmax` first" + ", or use `cross_entropy`" * (name == "nll_loss")
    evidence = "the loss has no lower bound: it falls as long as the scores grow"
    swap = fixes.UseCrossEntropy(loss.site) if name == "nll_loss" else None
    return _Fault(loss, loss, message, advice, evidence, swap, weight=weight.leaf)


def _between(top: Op, bottom: Op) -> Iterator[Op]:
    while top is not bottom and top.operands:
        yield top
        top = top.operands[0]
    yield bottom


def _is_term(graph: PassGraph, op: Op) -> bool:
    """Does it enter the loss as it is, at most with a positive weight, and not as a part of some formula?"""
    while users := graph.users(op):
        op = users[0]
        is_sum = op.name == "Add" and (None not in op.inputs or op.size == 1)
        is_scaled = op.name in ("Mul", "Div") and op.inputs[1:] in ((), (None,))
        if len(users) > 1 or not (is_sum or is_scaled or op.name in LAYOUT | {"Mean", "Sum", "Stack"}):
            return False
    return True


def _not_logs(graph: PassGraph, term: ClassTerm) -> _Fault | None:
    if term.op.name not in NLL or not is_averaged(graph, term.op) or not _is_term(graph, term.op):
        return None
    # One minus the probability of the label is a loss in its own right.
    is_shifted = any(user.name == "Add" and None in user.inputs for user in graph.users(term.op))
    return None if is_shifted else _wants_logs(graph, term.scores, term.op, "nll_loss")


def _divergences(graph: PassGraph) -> Iterator[_Fault]:
    """`kl_div` has no node of its own: it computes `xlogy(target, target) - target * input`."""
    for op in graph.named("Sub"):
        entropy, product = op.inputs[0], op.inputs[-1]
        if product is None or product.name != "Mul" or not (scores := product.inputs[-1]):
            continue
        is_live = entropy is not None and entropy.name == "Xlogy" and product.inputs[0] in entropy.inputs
        is_divergence = is_live or (entropy is None and product.attributes.get("weighs_distribution"))
        is_divergence = is_divergence and op.order - product.order <= 2 and _is_term(graph, op)
        if is_divergence and (fault := _wants_logs(graph, scores, op, "kl_div")):
            yield fault


def _axis(graph: PassGraph, term: ClassTerm) -> _Fault | None:
    op, axis = term.scores, term.axis
    while op.name in LAYOUT | {"Log"} and op.operands:
        if (moved := _axis_before(op, axis)) is None:
            return None
        op, axis = op.operands[0], moved
    if op.name not in ("LogSoftmax", "Softmax") or (actual := op.attributes["dim"] % len(op.shape)) == axis:
        return None
    siblings = graph.users(op.operands[0])
    labels = term.op.labels.values if term.op.labels else ()
    is_matching = op.shape[actual] == op.shape[axis] and len(set(labels)) == len(labels)
    if is_matching or sum(one.name in ("LogSoftmax", "Softmax") for one in siblings) > 1 or term.classes < 2:
        return None
    message = f"a softmax runs over axis {actual} of {op.shape}, but the classes are on axis {axis}"
    evidence = f"{op.shape[actual]:,} samples or positions compete for each class"
    return _Fault(op, term.op, message, f"give it `dim={axis}`", evidence, fixes.SetSoftmaxAxis(op.site, axis))


def _axis_before(op: Op, axis: int) -> int | None:
    """Where an axis of the result lies in the operand."""
    shape, rank = op.input_shapes[0], len(op.shape)
    if op.name in RESHAPES:
        wanted = op.shape[axis], math.prod(op.shape[axis + 1 :])
        return next((at for at, size in enumerate(shape) if (size, math.prod(shape[at + 1 :])) == wanted), None)
    if op.name in COPIES | {"Log"}:
        return axis
    if op.name == "Permute":
        return int(op.attributes["dims"][axis] % rank)
    first, second = (op.attributes.get("dim0", 0) % rank, op.attributes.get("dim1", 1) % rank)
    return int({first: second, second: first}.get(axis, axis))

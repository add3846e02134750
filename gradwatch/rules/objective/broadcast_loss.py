"""This module holds the rule `broadcast-loss`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from gradwatch.ledger.view import LedgerView
from gradwatch.model import fixes
from gradwatch.model.graph import COPIES, TRANSPOSES, GraphRead, Op, PassGraph, Size, below, source_of, squeezed
from gradwatch.model.losses import REGRESSIONS
from gradwatch.model.subjects import Line
from gradwatch.rules.engine.rule import Draft, Outbox, Rule, TraceLine, on
from gradwatch.rules.objective.sightings import Sightings

_DISTANCES = frozenset({"Pow", "Abs", *REGRESSIONS})
_SUMS = frozenset({"Add", "Sub", "Rsub"})
_BINARY = _SUMS | {"Mul", "Div"}
_ELEMENTWISE = _DISTANCES | _BINARY | COPIES
_ELEMENTWISE |= {"Neg", "Minimum", "Maximum", "Clamp", "ClampMin", "Where", "Relu", "Softplus", "LogSigmoid", "Expand"}
_FEWEST_SAMPLES = 4


class _Meeting(NamedTuple):
    """This is an operation in which a value for each sample is repeated along a second axis of the samples."""

    op: Op
    position: int
    above: frozenset[str]
    """This holds the operations between it and the mean."""

    @property
    def operand(self) -> Op:
        return self.op.inputs[self.position] or self.op

    @property
    def shape(self) -> Size:
        return self.op.input_shapes[self.position]

    @property
    def is_column(self) -> bool:
        return len(self.shape) == len(self.op.shape) and self.shape[0] > 1


class BroadcastLoss(Rule):
    name = "broadcast-loss"
    group = "Objective"
    severity = "warning"
    summary = """
        A column met a row on the way to the loss, so every sample is set against every other.
    """
    why = """
        A tensor of shape (B, 1) and one of shape (B,) broadcast to (B, B). The mean of that is still one number, and
        it still falls, but each prediction is pulled towards the average target and not towards its own.
    """
    setup = """
        - x, y = …
        + x, y = torch.randn(16, 4), torch.randn(16)
        -     loss = …
        +     loss = (model(x).squeeze(1) - y).square().mean()
    """
    mistake = """
        -     loss = …
        +     loss = (model(x) - y).square().mean()
    """
    limits = """
        A loss written by hand is silent if the program adds the axis itself, or masks, indexes or reduces the pairs in
        its own way. A ranking loss is a note. A plain mean over all pairs cannot be told from the slip, and gets the
        warning.
    """
    evidence = """
        The shapes, and the number of pairs.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._sightings = Sightings(self)
        self._oblong: set[Line] = set()
        """These lines have also broadcast to a matrix that is not square, so their findings are withdrawn."""

    def is_standing(self, draft: Draft) -> bool:
        return draft.site.place not in self._oblong

    @on(GraphRead)
    def read(self, event: GraphRead) -> None:
        if not event.is_whole:
            return
        graph = event.graph
        if self.incidents:  # a batch as large as the number of outputs only looks like the mistake
            self._oblong.update(op.site.place for op in graph.named(*_BINARY) if op.site.line and _is_oblong(op))
        meetings = [found for top, above in _squares(graph) for found in _meetings(top, above)]
        columns, rows = (
            {source_of(found.operand) for found in meetings if found.is_column is wanted} for wanted in (True, False)
        )
        judged = [(found, _is_mistake(graph, found, bool(columns & rows))) for found in meetings]
        judged = [(found, verdict) for found, verdict in judged if verdict is not None]
        if not judged:
            self._sightings.mark_ok(graph)
            return
        meeting, is_mistake = min(judged, key=lambda pair: (not pair[1], pair[0].op.order))
        count, shape = meeting.op.shape[0], meeting.shape
        message = f"a prediction of shape {shape} is broadcast to {meeting.op.shape}"
        lines = [TraceLine("broadcast", "every sample is set against every other", meeting.op.site)]
        advice = "give both sides the same shape, with `squeeze(1)` on the column or `unsqueeze(1)` on the row"
        draft = self._sightings.draft(graph, meeting.op, message, advice, lines)
        draft.evidence = f"the loss takes {count * count:,} pairs of {count:,} samples"
        draft.severity, draft.fix = None if is_mistake else "note", _fix(graph, meeting)
        self._sightings.add(graph, draft)


def _is_square(shape: Size) -> bool:
    return len(shape) > 1 and shape[0] == shape[1] > 1


def _is_oblong(op: Op) -> bool:
    """Does it broadcast an operand to a matrix that is not square?"""
    is_matrix = len(op.shape) > 1 and min(op.shape[:2]) > 1 and not _is_square(op.shape)
    return is_matrix and any(_is_repeated(shape, op.shape) for shape in op.input_shapes)


def _is_repeated(shape: Size, result: Size) -> bool:
    """Is it broadcast along one of the first two axes, and no other?"""
    padded = (1,) * (len(result) - len(shape)) + shape
    return padded[2:] == result[2:] and padded[:2] in ((result[0], 1), (1, result[1]))


def _squares(graph: PassGraph) -> Iterator[tuple[Op, frozenset[str]]]:
    """Give the square results of which the loss takes the mean or the sum, each with the name of the operation that
    reduces it."""

    def is_above(op: Op) -> bool:
        is_linear = op.name in ("Mean", "Sum", "Neg", "Add", "Sub", "Mul", "Div", "Stack") and not _is_square(op.shape)
        return is_linear or (op.size == 1 and all(math.prod(shape) == 1 for shape in op.input_shapes))

    for op in below(graph.roots, is_above):
        if op.name in ("Mean", "Sum", *REGRESSIONS) and not _is_square(op.shape):
            for operand, shape in zip(op.inputs, op.input_shapes):
                if operand and _is_square(shape):
                    yield operand, frozenset({op.name})


def _meetings(top: Op, above: frozenset[str]) -> list[_Meeting]:
    """Give the operations in which a column meets a row, or none where anything else with a gradient has a value of its
    own for each pair."""
    found, waiting, seen = [], [(top, above)], {top}
    for op, path in waiting:
        if op.name not in _ELEMENTWISE:
            return []
        # A constant factor that could not be read may be a mask.
        is_masked = op.name == "Mul" and None in op.inputs and _is_square(op.attributes.get("constant", op.shape))
        for index, (operand, shape) in enumerate(zip(op.inputs, op.input_shapes)):
            if operand and shape == op.shape:
                if is_masked or (op.name == "Where" and None in op.inputs):
                    return []
                if operand not in seen:
                    waiting.append((operand, path | {op.name}))
                seen.add(operand)
            elif operand and _is_repeated(shape, op.shape):
                if _is_parameter(operand):
                    return []
                found.append(_Meeting(op, index, path))
    return found


def _is_parameter(op: Op) -> bool:
    """Is it made from leaves element by element, with no data?"""
    ops = [other for other, _ in zip(below([op]), range(12))]
    has_layers = any(other.name in ("Linear", "Mv", "Embedding", "Index", "Convolution", "") for other in ops)
    return len(ops) < 12 and not has_layers and any(other.leaf and other.size == op.size for other in ops)


def _loss_function(graph: PassGraph, op: Op) -> Op | None:
    """PyTorch's regression losses expand their operands just before they compare them."""
    user = next(iter(graph.users(op)), None) if op.name == "Expand" else None
    if user is None or user.order - op.order > 2:
        return None
    return user if user.name in REGRESSIONS or (user.name == "Sub" and _is_l1(graph, user)) else None


def _is_l1(graph: PassGraph, difference: Op) -> bool:
    return any(other.name == "Abs" and other.order == difference.order + 1 for other in graph.users(difference))


def _is_mistake(graph: PassGraph, meeting: _Meeting, compares_with_itself: bool) -> bool | None:
    """Tell whether the broadcast is a mistake: `False` where it may well be meant, and `None` where it surely is meant.

    `compares_with_itself` says that one tensor gives both the column and the row, as in pairwise distances.
    """
    op = meeting.op
    added = [source_of(operand, COPIES).name for operand in op.operands]
    is_explicit = not TRANSPOSES.isdisjoint(added) or "Unsqueeze" in added
    # Nobody makes a row of shape (1, B), or puts an axis of 1 into the middle of a shape, by mistake.
    views = (view for view in op.operands if view.name == "View" and len(view.shape) > len(view.input_shapes[0]))
    is_explicit |= any(view.shape[0] == 1 or (len(view.shape) > 2 and view.shape[1] == 1) for view in views)
    if compares_with_itself:
        return None
    if op.name == "Expand":
        loss = _loss_function(graph, op)
        has_square_constant = loss is not None and _is_square(loss.attributes.get("constant", ()))
        return None if loss is None or (is_explicit and has_square_constant) else True
    if is_explicit or op.shape[0] < _FEWEST_SAMPLES or op.name not in _BINARY:
        return None
    has_distance = not _DISTANCES.isdisjoint(meeting.above)
    if op.name in _SUMS:
        is_hinge = not {"Relu", "Clamp", "ClampMin", "Softplus"}.isdisjoint(meeting.above) and len(op.operands) > 1
        is_additive = op.name == "Add" and len(op.operands) > 1  # effects of rows and of columns, for a whole table
        return has_distance and not (is_hinge or is_additive)
    has_square_constant = _is_square(op.attributes.get("constant", ()))
    return None if op.name == "Div" or has_distance or (has_square_constant and len(squeezed(op.shape)) > 2) else True


def _fix(graph: PassGraph, meeting: _Meeting) -> fixes.Fix | None:
    loss = _loss_function(graph, meeting.op)
    if loss is None or len(meeting.op.shape) != 2 or _is_square(loss.attributes.get("constant", meeting.op.shape)):
        return None
    method = ".squeeze(1)" if meeting.is_column else ".unsqueeze(1)" if len(meeting.shape) == 1 else None
    return fixes.MatchShapes(loss.site, loss.inputs.index(meeting.op), method) if method else None

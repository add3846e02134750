"""This module holds the rule `broadcast-loss`: shapes (B, 1) and (B,) broadcast to (B, B) on the way to the loss.

The observer sends a copy of the autograd graph of a few sampled backward passes. From the loss the rule goes down to a
mean or sum over a square tensor, and on through element-wise operations to the *broadcast* that made the square.
`_grade` then distinguishes a mistake from pairwise code that is meant. A *draft* is a finding in the making.

An `Op` is one node of the graph, and its `order` is higher if it ran later. Its `inputs` have `None` for a tensor
without a gradient, whose shape is the attribute `constant`, and its `operands` leave those out. `below` yields what an
`Op` was computed from, and `source_of` skips back over reshapes and copies.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from gradwatch.ledger.view import LedgerView
from gradwatch.model import fixes
from gradwatch.model.graph import COPIES, TRANSPOSES, GraphRead, Op, PassGraph, Size, below, source_of, squeezed
from gradwatch.model.losses import REGRESSIONS
from gradwatch.model.subjects import Line
from gradwatch.model.values import Severity
from gradwatch.rules.engine.rule import Draft, Outbox, Rule, TraceLine, on
from gradwatch.rules.objective.graph_findings import GraphFindings

_DISTANCES = frozenset({"Pow", "Abs", *REGRESSIONS})
_SUMS = frozenset({"Add", "Sub", "Rsub"})
_BINARY = _SUMS | {"Mul", "Div"}
_ELEMENTWISE = _DISTANCES | _BINARY | COPIES
_ELEMENTWISE |= {"Neg", "Minimum", "Maximum", "Clamp", "ClampMin", "Where", "Relu", "Softplus", "LogSigmoid", "Expand"}
_FEWEST_SAMPLES = 4
"""In a smaller square, the two sizes may well be equal by chance."""
_MOST_OPS_OF_A_PARAMETER = 12


class _Broadcast(NamedTuple):
    """This is an operation that repeats its input number `position`, a column or a row, to make a square."""

    op: Op
    position: int
    above: frozenset[str]
    """These are the names of the operations between it and the mean."""

    @property
    def operand(self) -> Op:
        return self.op.inputs[self.position] or self.op

    @property
    def shape(self) -> Size:
        """Return the shape of the input that is repeated."""
        return self.op.input_shapes[self.position]

    @property
    def is_column(self) -> bool:
        return len(self.shape) == len(self.op.shape) and self.shape[0] > 1


class BroadcastLoss(Rule):
    """This rule reports the first suspicious broadcast in each sampled graph."""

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
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
        - x, y = …
        + x, y = torch.randn(16, 4), torch.randn(16)
        -     loss = …
        +     loss = (model(x).squeeze(1) - y).square().mean()
    """
    wrong_example_diff = """
        -     loss = …
        +     loss = (model(x) - y).square().mean()
    """
    limits = """
        A loss written by hand is silent if the program adds the axis itself, or masks, indexes or reduces the pairs in
        its own way. A ranking loss is a note. A plain mean over all pairs cannot be told from the mistake, and gets the
        warning.
    """
    evidence = """
        The shapes, and the number of pairs.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._findings = GraphFindings(self)
        self._not_square: set[Line] = set()
        """These lines have also broadcast to a matrix that is not square, so their findings are withdrawn."""

    def is_standing(self, draft: Draft) -> bool:
        """Withdraw a finding whose line was square only because one batch had as many rows as the model has outputs."""
        return draft.site.file_line not in self._not_square

    @on(GraphRead)
    def read(self, event: GraphRead) -> None:
        """Judge one pass's graph. Of several broadcasts, report a warning before a note, and then the earliest."""
        if not event.is_whole:  # only the part near the loss was read
            return
        graph = event.graph
        if self.drafts:
            located = (op for op in graph.named(*_BINARY) if op.site.line)
            self._not_square.update(op.site.file_line for op in located if _broadcasts_to_non_square(op))
        broadcasts = [
            broadcast for square, above in _reduced_squares(graph) for broadcast in _broadcasts_below(square, above)
        ]
        columns = {source_of(broadcast.operand) for broadcast in broadcasts if broadcast.is_column}
        rows = {source_of(broadcast.operand) for broadcast in broadcasts if not broadcast.is_column}
        if not columns.isdisjoint(rows):
            broadcasts = []  # one tensor gives both the column and the row, as in pairwise distances, so it is meant
        graded = [(broadcast, _grade(graph, broadcast)) for broadcast in broadcasts]
        warnings = [broadcast for broadcast, grade in graded if grade == "warning"]
        notes = [broadcast for broadcast, grade in graded if grade == "note"]
        if not (warnings or notes):
            self._findings.mark_ok(graph)
            return
        broadcast = min(warnings or notes, key=lambda candidate: candidate.op.order)
        count = broadcast.op.shape[0]
        message = f"a prediction of shape {broadcast.shape} is broadcast to {broadcast.op.shape}"
        lines = [TraceLine("broadcast", "every sample is set against every other", broadcast.op.site)]
        advice = "give both sides the same shape, with `squeeze(1)` on the column or `unsqueeze(1)` on the row"
        draft = self._findings.draft(graph, broadcast.op, message, advice, lines)
        draft.evidence = f"the loss takes {count * count:,} pairs of {count:,} samples"
        draft.severity = None if warnings else "note"
        draft.fix = _fix(graph, broadcast)
        self._findings.add(graph, draft)


def _is_square(shape: Size) -> bool:
    return len(shape) > 1 and shape[0] == shape[1] > 1


def _broadcasts_to_non_square(op: Op) -> bool:
    """Return whether the operation repeats a row or a column to make a matrix that is not square."""
    is_matrix = len(op.shape) > 1 and min(op.shape[:2]) > 1 and not _is_square(op.shape)
    return is_matrix and any(_is_repeated(shape, op.shape) for shape in op.input_shapes)


def _is_repeated(shape: Size, result: Size) -> bool:
    """Return whether broadcasting `shape` to `result` repeats it along one of the first two axes, and no other."""
    padded = (1,) * (len(result) - len(shape)) + shape
    return padded[2:] == result[2:] and padded[:2] in ((result[0], 1), (1, result[1]))


def _reduced_squares(graph: PassGraph) -> Iterator[tuple[Op, frozenset[str]]]:
    """Yield each square tensor whose mean or sum is a term of the loss, with the name of the reducing operation."""

    def is_above(op: Op) -> bool:
        is_linear = op.name in ("Mean", "Sum", "Neg", "Add", "Sub", "Mul", "Div", "Stack") and not _is_square(op.shape)
        return is_linear or (op.size == 1 and all(math.prod(shape) == 1 for shape in op.input_shapes))

    for op in below(graph.roots, is_above):
        if op.name in ("Mean", "Sum", *REGRESSIONS) and not _is_square(op.shape):
            for operand, shape in zip(op.inputs, op.input_shapes):
                if operand and _is_square(shape):
                    yield operand, frozenset({op.name})


def _broadcasts_below(square: Op, above: frozenset[str]) -> list[_Broadcast]:
    """Return the broadcasts that make this square, or none if it also has real pairwise values, such as a product or a
    mask.
    """
    broadcasts = []
    waiting = [(square, above)]
    seen = {square}
    for op, path in waiting:  # the list grows as it is walked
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
                broadcasts.append(_Broadcast(op, index, path))
    return broadcasts


def _is_parameter(op: Op) -> bool:
    """Return whether a tensor is a weight, such as a bias, after at most a few operations that take no data."""
    ops = list(itertools.islice(below([op]), _MOST_OPS_OF_A_PARAMETER))
    has_layers = any(other.name in ("Linear", "Mv", "Embedding", "Index", "Convolution", "") for other in ops)
    has_leaf_of_same_size = any(other.leaf and other.size == op.size for other in ops)
    return len(ops) < _MOST_OPS_OF_A_PARAMETER and not has_layers and has_leaf_of_same_size


def _loss_function(graph: PassGraph, op: Op) -> Op | None:
    """Return the PyTorch loss, such as `mse_loss`, that this `Expand` belongs to, or `None` if there is none.

    Such a loss expands its two inputs just before it uses them, so it comes at most two nodes later.
    """
    user = next(iter(graph.users(op)), None) if op.name == "Expand" else None
    if user is None or user.order - op.order > 2:
        return None
    return user if user.name in REGRESSIONS or (user.name == "Sub" and _is_l1(graph, user)) else None


def _is_l1(graph: PassGraph, difference: Op) -> bool:
    """Return whether `abs` follows this subtraction at once, as in `l1_loss`, which has no node of its own."""
    return any(other.name == "Abs" and other.order == difference.order + 1 for other in graph.users(difference))


def _grade(graph: PassGraph, broadcast: _Broadcast) -> Severity | None:
    """Return `warning` for a broadcast that is a mistake, `note` if it may well be meant, and `None` if it surely
    is."""
    op = broadcast.op
    if op.name == "Expand":
        if (loss := _loss_function(graph, op)) is None:
            return None
        has_pairwise_target = _is_square(loss.attributes.get("constant", ()))
        return None if _has_explicit_axis(op) and has_pairwise_target else "warning"
    if _has_explicit_axis(op) or op.shape[0] < _FEWEST_SAMPLES or op.name not in _BINARY:
        return None
    has_distance = not _DISTANCES.isdisjoint(broadcast.above)
    if op.name in _SUMS:
        is_hinge = not {"Relu", "Clamp", "ClampMin", "Softplus"}.isdisjoint(broadcast.above) and len(op.operands) > 1
        is_table = op.name == "Add" and len(op.operands) > 1  # an effect for each row plus one for each column
        return "warning" if has_distance and not (is_hinge or is_table) else "note"
    has_pairwise_factor = _is_square(op.attributes.get("constant", ())) and len(squeezed(op.shape)) > 2
    return None if op.name == "Div" or has_distance or has_pairwise_factor else "warning"


def _has_explicit_axis(op: Op) -> bool:
    """Return whether the program itself gave an operand the axis along which it is broadcast."""
    makers = {source_of(operand, COPIES).name for operand in op.operands}
    if "Unsqueeze" in makers or not TRANSPOSES.isdisjoint(makers):
        return True
    # Nobody makes a row of shape (1, B), or puts an axis of 1 into the middle of a shape, by mistake.
    views = (view for view in op.operands if view.name == "View" and len(view.shape) > len(view.input_shapes[0]))
    return any(view.shape[0] == 1 or (len(view.shape) > 2 and view.shape[1] == 1) for view in views)


def _fix(graph: PassGraph, broadcast: _Broadcast) -> fixes.Fix | None:
    """Return a patch that squeezes or unsqueezes an argument, where the broadcast is inside one of PyTorch's losses."""
    loss = _loss_function(graph, broadcast.op)
    if loss is None or len(broadcast.op.shape) != 2 or _is_square(loss.attributes.get("constant", broadcast.op.shape)):
        return None
    if not broadcast.is_column and len(broadcast.shape) != 1:
        return None
    method = ".squeeze(1)" if broadcast.is_column else ".unsqueeze(1)"
    return fixes.MatchShapes(loss.site, loss.inputs.index(broadcast.op), method)

"""Reads a graph for what its loss is made of: the terms that pick a class, and the tokens that those predict."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradwatch.model.graph import COPIES, LAYOUT, RESHAPES, Labels, Op, PassGraph, Size, source_of, squeezed

NLL = ("NllLoss", "NllLoss2D")
REGRESSIONS = ("MseLoss", "SmoothL1Loss", "HuberLoss")
_MOST_TERMS = 16
_MOST_COMPARED = 1024
_FEWEST_CHANGES = 6
_AGREEMENT = 0.98


class ClassTerm(NamedTuple):
    """An operation that picks the score of each label's class: PyTorch's `nll_loss`, or a `gather` or an index."""

    op: Op
    scores: Op
    axis: int
    """That of the classes, in the scores."""

    @property
    def classes(self) -> int:
        return self.op.input_shapes[0][self.axis]

    @property
    def rows(self) -> Size:
        """The shape of the labels."""
        shape = self.op.input_shapes[0]
        return shape[: self.axis] + shape[self.axis + 1 :]


def class_terms(graph: PassGraph) -> list[ClassTerm]:
    terms = [ClassTerm(op, op.operands[0], min(1, len(op.input_shapes[0]) - 1)) for op in graph.named(*NLL)]
    for op in graph.named("Gather", "Index"):
        if op.labels and op.inputs[0] and _is_normalised(graph, source_of(op.inputs[0])):
            term = ClassTerm(op, op.inputs[0], op.attributes.get("dim", -1) % len(op.input_shapes[0]))
            terms += [term] * (math.prod(term.rows) == op.size)
    return terms[:_MOST_TERMS]


def _is_normalised(graph: PassGraph, scores: Op) -> bool:
    if scores.name == "Log":
        scores = source_of(scores.operands[0], LAYOUT | {"Add", "Clamp", "ClampMin"})
    nearby = [*scores.operands, *graph.users(scores)]
    return scores.name in ("LogSoftmax", "Softmax") or any(op.name == "Logsumexp" for op in nearby)


def is_averaged(graph: PassGraph, op: Op) -> bool:
    """Are the elements of this loss added up as they are, with no mask or weight?"""
    while op.size > 1 and op.name not in ("Mean", "Sum"):
        users = graph.users(op)
        if len(users) != 1 or users[0].name not in LAYOUT | {"Neg", "Mean", "Sum"}:
            return False
        op = users[0]
    return True


def output_layer(scores: Op) -> Op | None:
    """The linear layer or convolution whose result this is, if nothing else was done to it."""
    op = source_of(scores)
    if op.name == "Add" and len(op.operands) == 2 and op.operands[1].leaf:  # a bias
        op = source_of(op.operands[0])
    return op if op.name in ("Linear", "Convolution") and weight_of(op) else None


def weight_of(layer: Op) -> Op | None:
    weight = layer.inputs[1]
    return found if weight and (found := source_of(weight)).leaf else None


class Tokens(NamedTuple):
    labels: Labels
    embedding: Op | None
    """`None` where the embedding is frozen."""


def token_inputs(graph: PassGraph) -> list[Tokens]:
    embedded = [Tokens(op.labels, op) for op in graph.named("Embedding") if op.labels]
    shapes = {one.labels.shape for one in embedded}
    found = [*embedded, *(Tokens(one, None) for one in graph.given if one.shape not in shapes)]
    return [one for one in found if 1 <= len(one.labels.shape) <= 2]


class Alignment(NamedTuple):
    """The label at each position of a sequence is the token that comes `shift` positions later in the input."""

    term: ClassTerm
    tokens: Tokens
    shift: int
    sequences: int
    length: int
    """Of each sequence's labels."""
    is_time_first: bool
    has_one_reading: bool = True
    """False for windows that slide by one token, which follow each other along both axes."""

    @property
    def input_length(self) -> int:
        return math.prod(self.tokens.labels.shape) // self.sequences

    def label_at(self, sequence: int, position: int) -> int:
        """An index into the flattened labels."""
        return position * self.sequences + sequence if self.is_time_first else sequence * self.length + position

    def token_at(self, sequence: int, position: int) -> int:
        return position * self.sequences + sequence if self.is_time_first else sequence * self.input_length + position


def alignments(graph: PassGraph, term: ClassTerm, trained: Sequence[bool] | None = None) -> Iterator[Alignment]:
    """For each input that the labels follow, the smallest shift. `trained` tells which labels carry gradient."""
    if (labels := term.op.labels) is None:
        return
    count = math.prod(labels.shape)
    for tokens in token_inputs(graph):
        first, second = (1, *tokens.labels.shape)[-2:]
        layouts = [
            Alignment(term, tokens, 0, sequences, count // sequences, is_time_first)
            for sequences, is_time_first in ((first, False), (second, True))
            if sequences and count % sequences == 0 and 1 < count // sequences <= first * second // sequences
        ]
        starts = [(first_position(one) or (0, None))[0] for one in layouts]
        candidates = (one._replace(shift=start + more) for more in range(4) for one, start in zip(layouts, starts))
        if found := next((one for one in candidates if _agrees(one, labels, trained)), None):
            others = (one._replace(shift=found.shift) for one in layouts if one.is_time_first != found.is_time_first)
            yield found._replace(has_one_reading=not any(_agrees(one, labels, trained) for one in others))


def _agrees(one: Alignment, labels: Labels, trained: Sequence[bool] | None) -> bool:
    """A run of one token agrees at every shift, so the tokens have to change often enough too."""
    wanted, given = labels.values, one.tokens.labels.values
    same = other = 0
    changes: list[int] = []
    for sequence in range(one.sequences):
        previous = None
        for position in range(min(one.length, one.input_length - one.shift)):
            label, token = one.label_at(sequence, position), one.token_at(sequence, position + one.shift)
            if label >= len(wanted) or token >= len(given) or same >= _MOST_COMPARED:
                break
            if wanted[label] == labels.ignored or (trained and not trained[label]):
                continue
            if wanted[label] == given[token]:
                same += 1
                changes += [given[token]] * (previous is not None and previous != given[token])
            elif (other := other + 1) > (1 - _AGREEMENT) * _MOST_COMPARED:
                return False
            previous = given[token]
    # Labels that were never shifted are the input itself. Ones that nearly are belong to a corrector or a denoiser.
    return len(changes) >= _FEWEST_CHANGES and same >= (_AGREEMENT if one.shift else 1) * (same + other)


def first_position(one: Alignment) -> tuple[int, Op] | None:
    """The position of the input at which the first prediction is made, and the scores of all the positions."""
    op = one.term.scores
    if one.length == one.input_length:
        return 0, op
    while op.name in LAYOUT | {"LogSoftmax", "Log", "Softmax", "Slice", "Linear"} and op.operands:
        if (operand := op.inputs[0]) is None:
            break
        if op.name == "Slice" and op.shape != op.input_shapes[0]:
            axis, start = op.attributes["dim"], op.attributes.get("start") or 0
            if (op.input_shapes[0][axis], op.shape[axis]) != (one.input_length, one.length):
                break
            return start % one.input_length, operand
        op = operand
    return None


def unflattened(term: ClassTerm) -> Size:
    """The shape of the labels, or that of the scores' rows before they were flattened."""
    op = term.scores
    while len(squeezed(term.rows)) == 1 and op.name in RESHAPES | COPIES | {"LogSoftmax"} and op.operands:
        shape = op.input_shapes[0]
        if len(shape) > 2 and shape[-1] == term.classes:
            return shape[:-1]
        op = op.operands[0]
    return term.rows


def is_pooled(shape: Size, sequences: int) -> bool:
    """Does it hold one vector for each sequence, and so no positions?"""
    return bool(shape) and math.prod(shape) == sequences * shape[-1]

"""This module finds in a plain graph the terms of the loss that classify, and how their labels line up with the input
tokens.

For a language model the label at each position is the input token some positions later, and that offset is the *shift*.
The rule `wrong-labels` and the experiments of `gradwatch check` build on the `Alignment` that says so.
`wrong-activation` uses the terms too, and several rules use the names of the loss functions.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from gradwatch.model.graph import COPIES, LAYOUT, RESHAPES, Labels, Op, PassGraph, Size, source_of, squeezed

NLL = ("NllLoss", "NllLoss2D")
BINARY = ("BinaryCrossEntropy", "BinaryCrossEntropyWithLogits")
REGRESSIONS = ("MseLoss", "SmoothL1Loss", "HuberLoss")
_MOST_TERMS = 16
_MOST_COMPARED = 1024
_FEWEST_CHANGES = 6
"""Labels follow the tokens only if they match them at this many places where the token changes."""
_AGREEMENT = 0.98
"""This share of shifted labels must equal their tokens. Without a shift, all must."""


class ClassTerm(NamedTuple):
    """This is an operation that picks the score of each label's class: PyTorch's `nll_loss`, or a `gather` or
    an index."""

    op: Op
    scores: Op
    axis: int
    """This is the axis of the classes in the scores."""
    operand: int = 0
    """This is the place of the scores among the operation's inputs."""

    @property
    def classes(self) -> int:
        return self.op.input_shapes[self.operand][self.axis]

    @property
    def rows(self) -> Size:
        """Give the shape of the labels."""
        shape = self.op.input_shapes[self.operand]
        return shape[: self.axis] + shape[self.axis + 1 :]


def class_terms(graph: PassGraph) -> list[ClassTerm]:
    """Find the operations that pick each label's log-probability, whether by `nll_loss` or by hand."""
    terms = [ClassTerm(op, op.operands[0], min(1, len(op.input_shapes[0]) - 1)) for op in graph.named(*NLL)]
    for op in graph.named("Gather", "Index"):
        if op.labels and op.inputs[0] and _is_normalised(graph, op.inputs[0]):
            term = ClassTerm(op, op.inputs[0], op.attributes.get("dim", -1) % len(op.input_shapes[0]))
            if math.prod(term.rows) == op.size:
                terms.append(term)
    return terms[:_MOST_TERMS]


def _is_normalised(graph: PassGraph, picked: Op) -> bool:
    """Tell whether these scores have been through a softmax, or have their `logsumexp` taken beside them."""
    scores = source_of(picked)
    if scores.name == "Log":
        scores = source_of(scores.operands[0], LAYOUT | {"Add", "Clamp", "ClampMin"})
    if scores.name in ("LogSoftmax", "Softmax") or any(op.name == "Logsumexp" for op in scores.operands):
        return True
    return any(source_of(op.operands[0]) is scores for op in graph.named("Logsumexp"))


def is_averaged(graph: PassGraph, op: Op) -> bool:
    """Are the elements of this loss added up as they are, with no mask or weight?"""
    while op.size > 1 and op.name not in ("Mean", "Sum"):
        users = graph.users(op)
        if len(users) != 1 or users[0].name not in LAYOUT | {"Neg", "Mean", "Sum"}:
            return False
        op = users[0]
    return True


def output_layer(scores: Op) -> Op | None:
    """Give the linear layer or convolution whose result this is, if nothing else was done to it."""
    op = source_of(scores)
    if op.name == "Add" and len(op.operands) == 2 and op.operands[1].leaf:  # a bias
        op = source_of(op.operands[0])
    return op if op.name in ("Linear", "Convolution") and weight_of(op) else None


def weight_of(layer: Op) -> Op | None:
    weight = layer.inputs[1]
    return found if weight and (found := source_of(weight)).leaf else None


class Tokens(NamedTuple):
    """These are token ids that the model was given."""

    labels: Labels
    embedding: Op | None
    """This is `None` where the embedding is frozen."""


def token_inputs(graph: PassGraph) -> list[Tokens]:
    """Give the sequences of token ids that entered the model, through an embedding or as its argument."""
    embedded = [Tokens(op.labels, op) for op in graph.named("Embedding") if op.labels]
    shapes = {tokens.labels.shape for tokens in embedded}
    found = [*embedded, *(Tokens(given, None) for given in graph.model_tokens if given.shape not in shapes)]
    return [tokens for tokens in found if 1 <= len(tokens.labels.shape) <= 2]


class Alignment(NamedTuple):
    """The label at each position of a sequence is the token that comes `shift` positions later in the input."""

    term: ClassTerm
    tokens: Tokens
    shift: int
    sequences: int
    length: int
    """This is the length of each sequence's labels."""
    is_time_first: bool
    has_one_reading: bool = True
    """This is false for windows that slide by one token, which follow each other along both axes."""

    @property
    def input_length(self) -> int:
        return math.prod(self.tokens.labels.shape) // self.sequences

    def label_at(self, sequence: int, position: int) -> int:
        """Give an index into the flattened labels."""
        return position * self.sequences + sequence if self.is_time_first else sequence * self.length + position

    def token_at(self, sequence: int, position: int) -> int:
        return position * self.sequences + sequence if self.is_time_first else sequence * self.input_length + position


class Compared(NamedTuple):
    """This is a label that is trained on, and the token that an alignment sets it against."""

    label: int
    token: int
    is_change: bool
    """This tells whether the token differs from the one that was compared before it."""


def compared(match: Alignment, trained: Sequence[bool] | None) -> Iterator[Compared]:
    """Give the first pairs of a label and the token that the alignment sets it against.

    `trained` tells which labels carry gradient, and the others are left out, as are negative labels.
    """
    labels, given = match.term.op.labels, match.tokens.labels.values
    wanted, ignored = (labels.values, labels.ignored) if labels else ((), None)

    def every() -> Iterator[Compared]:
        for sequence in range(match.sequences):
            previous = None
            for position in range(min(match.length, match.input_length - match.shift)):
                label, token = match.label_at(sequence, position), match.token_at(sequence, position + match.shift)
                if label >= len(wanted) or token >= len(given):
                    break
                if ignored != wanted[label] >= 0 and (not trained or trained[label]):
                    yield Compared(wanted[label], given[token], previous not in (None, given[token]))
                    previous = given[token]

    return islice(every(), _MOST_COMPARED)


def agrees(match: Alignment, trained: Sequence[bool] | None) -> bool:
    """Tell whether the labels are the input tokens at this shift. A run of one token agrees at every shift, so the
    tokens have to change often enough too."""
    same = other = changes = 0
    for label, token, is_change in compared(match, trained):
        if label == token:
            same, changes = same + 1, changes + is_change
        elif (other := other + 1) > (1 - _AGREEMENT) * _MOST_COMPARED:
            return False
    # Labels that were never shifted are the input itself. Ones that nearly are belong to a corrector or a denoiser.
    return changes >= _FEWEST_CHANGES and same >= (_AGREEMENT if match.shift else 1) * (same + other)


def alignments(
    graph: PassGraph,
    term: ClassTerm,
    trained: Sequence[bool] | None = None,
    test: Callable[[Alignment, Sequence[bool] | None], bool] = agrees,
) -> Iterator[Alignment]:
    """For each input that the term's labels follow, give the alignment with the smallest shift that passes `test`.

    Four shifts are tried, from the position of the first prediction on.
    """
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
        starts = [(layout, (first_position(layout) or (0, None))[0]) for layout in layouts]
        candidates = (layout._replace(shift=start + more) for more in range(4) for layout, start in starts)
        if found := next((candidate for candidate in candidates if test(candidate, trained)), None):
            others = (layout for layout in layouts if layout.is_time_first != found.is_time_first)
            is_ambiguous = any(test(layout._replace(shift=found.shift), trained) for layout in others)
            yield found._replace(has_one_reading=not is_ambiguous)


def first_position(match: Alignment) -> tuple[int, Op] | None:
    """Give the position of the input at which the first prediction is made, and the scores of all the positions."""
    op = match.term.scores
    if match.length == match.input_length:
        return 0, op
    while op.name in LAYOUT | {"LogSoftmax", "Log", "Softmax", "Slice", "Linear"} and op.operands:
        if (operand := op.inputs[0]) is None:
            break
        if op.name == "Slice" and op.shape != op.input_shapes[0]:
            axis, start = op.attributes["dim"], op.attributes.get("start") or 0
            if (op.input_shapes[0][axis], op.shape[axis]) != (match.input_length, match.length):
                break
            return start % match.input_length, operand
        op = operand
    return None


def unflattened(term: ClassTerm) -> Size:
    """Give the shape of the labels, or that of the scores' rows before they were flattened."""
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

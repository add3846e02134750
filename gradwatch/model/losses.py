"""This module finds the classification losses in an autograd graph, and how their labels line up with the input tokens.

For a language model the label at each position is the input token some positions later, and that offset is the *shift*.
The rule `wrong-labels` and the experiments of `gradwatch check` build on the `Alignment` that says so, to find labels
that are shifted twice or not at all. `wrong-activation` uses the `ClassTerm`s too. The graph is the plain data of
`graph.py`, in which `LAYOUT` names the operations that only reshape, transpose or copy.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gradwatch.model.graph import COPIES, LAYOUT, RESHAPES, Labels, Op, PassGraph, Size, source_of, squeezed

NLL = ("NllLoss", "NllLoss2D")
BINARY = ("BinaryCrossEntropy", "BinaryCrossEntropyWithLogits")
REGRESSIONS = ("MseLoss", "SmoothL1Loss", "HuberLoss")
_MOST_TERMS = 16
_MOST_COMPARED = 1024
_SHIFTS_TRIED = 4
_FEWEST_CHANGES = 6
"""Labels follow the tokens only if they match them at this many positions where the token changes."""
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
    """This is the index of the scores among the operation's inputs."""

    @property
    def classes(self) -> int:
        return self.op.input_shapes[self.operand][self.axis]

    @property
    def rows(self) -> Size:
        """Return the shape of the labels."""
        shape = self.op.input_shapes[self.operand]
        return shape[: self.axis] + shape[self.axis + 1 :]


def class_terms(graph: PassGraph) -> list[ClassTerm]:
    """Return the first few operations that pick each label's log-probability, whether by `nll_loss` or by hand."""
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
    """Return the linear layer or convolution that made these scores, with or without a bias.

    Return `None` if more than their layout was changed since, or if the layer's weight is not a leaf.
    """
    op = source_of(scores)
    if op.name == "Add" and len(op.operands) == 2 and op.operands[1].leaf:  # a bias
        op = source_of(op.operands[0])
    return op if op.name in ("Linear", "Convolution") and weight_of(op) else None


def weight_of(layer: Op) -> Op | None:
    """Return the leaf that is the layer's weight, or `None` if the weight is frozen or computed."""
    weight = layer.inputs[1]
    if weight is None:
        return None
    source = source_of(weight)
    return source if source.leaf else None


class Tokens(NamedTuple):
    """These are token ids that the model was given."""

    labels: Labels
    embedding: Op | None
    """This is `None` where the embedding is frozen."""


def token_inputs(graph: PassGraph) -> list[Tokens]:
    """Return the sequences of token ids that entered the model, through an embedding or as its argument."""
    embedded = [Tokens(op.labels, op) for op in graph.named("Embedding") if op.labels]
    shapes = {tokens.labels.shape for tokens in embedded}
    unembedded = [Tokens(ids, None) for ids in graph.model_tokens if ids.shape not in shapes]
    return [tokens for tokens in embedded + unembedded if 1 <= len(tokens.labels.shape) <= 2]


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
    """This is false where the labels fit both batch first and time first, as for windows that slide by one token."""

    @property
    def input_length(self) -> int:
        return math.prod(self.tokens.labels.shape) // self.sequences

    def label_at(self, sequence: int, position: int) -> int:
        """Return an index into the flattened labels, as `token_at` does into the flattened tokens."""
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
    """Yield the first `_MOST_COMPARED` pairs of a label and the token that it should equal under this alignment.

    Ignored and negative labels are left out. So are those without gradient, if `trained` has a flag for each label.
    """
    labels = match.term.op.labels
    if labels is None:
        return
    tokens = match.tokens.labels.values
    count = 0
    for sequence in range(match.sequences):
        previous = None
        for position in range(min(match.length, match.input_length - match.shift)):
            label_index = match.label_at(sequence, position)
            token_index = match.token_at(sequence, position + match.shift)
            if label_index >= len(labels.values) or token_index >= len(tokens):
                break  # only the start of a large tensor was copied
            label, token = labels.values[label_index], tokens[token_index]
            if label < 0 or label == labels.ignored or (trained and not trained[label_index]):
                continue
            yield Compared(label, token, is_change=previous is not None and previous != token)
            previous = token
            count += 1
            if count == _MOST_COMPARED:
                return


def agrees(match: Alignment, trained: Sequence[bool] | None) -> bool:
    """Tell whether the labels are the input tokens at this shift. A run of one token agrees at every shift, so the
    tokens have to change often enough too."""
    matches = mismatches = changes = 0
    for label, token, is_change in compared(match, trained):
        if label == token:
            matches += 1
            changes += is_change
        else:
            mismatches += 1
            if mismatches > (1 - _AGREEMENT) * _MOST_COMPARED:
                return False
    # Labels that were never shifted are the input itself. Ones that nearly are belong to a corrector or a denoiser.
    needed_share = _AGREEMENT if match.shift else 1
    return changes >= _FEWEST_CHANGES and matches >= needed_share * (matches + mismatches)


def alignments(
    graph: PassGraph,
    term: ClassTerm,
    trained: Sequence[bool] | None = None,
    test: Callable[[Alignment, Sequence[bool] | None], bool] = agrees,
) -> Iterator[Alignment]:
    """For each token input that the term's labels follow, yield the first alignment that passes `test`.

    Smaller shifts are tried first. `trained` is passed on to `test`; see `compared`.
    """
    if term.op.labels is None:
        return
    label_count = math.prod(term.op.labels.shape)
    for tokens in token_inputs(graph):
        layouts = _layouts(term, tokens, label_count)
        match = next((candidate for candidate in _shifted(layouts) if test(candidate, trained)), None)
        if match:
            others = (layout for layout in layouts if layout.is_time_first != match.is_time_first)
            is_ambiguous = any(test(layout._replace(shift=match.shift), trained) for layout in others)
            yield match._replace(has_one_reading=not is_ambiguous)


def _layouts(term: ClassTerm, tokens: Tokens, label_count: int) -> list[Alignment]:
    """Return unshifted alignments for the layouts, batch first and time first, that the number of labels allows."""
    rows, columns = (1, *tokens.labels.shape)[-2:]
    layouts = []
    for sequences, input_length, is_time_first in ((rows, columns, False), (columns, rows, True)):
        if sequences and label_count % sequences == 0:
            length = label_count // sequences
            if 1 < length <= input_length:
                layouts.append(Alignment(term, tokens, 0, sequences, length, is_time_first))
    return layouts


def _shifted(layouts: Sequence[Alignment]) -> Iterator[Alignment]:
    """Yield the layouts with growing shifts, starting from the position of each one's first prediction."""
    starts = []
    for layout in layouts:
        start, _ = first_position(layout) or (0, None)
        starts.append(start)
    for extra in range(_SHIFTS_TRIED):
        for layout, start in zip(layouts, starts):
            yield layout._replace(shift=start + extra)


def first_position(match: Alignment) -> tuple[int, Op] | None:
    """Return the input position at which the first prediction is made, and the scores before any were sliced off.

    That is 0 for `logits[:, :-1]`, and 1 for `logits[:, 1:]`. Return `None` if there are fewer labels than tokens and
    no slice of the scores accounts for it.
    """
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
    """Return the labels' shape. For flat labels, return the shape that the scores had before flattening, less the class
    axis."""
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

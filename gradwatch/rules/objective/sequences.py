"""This module answers questions about a sequence model, for the tests of the rule `wrong-labels`.

Labels that equal the input tokens are a mistake only if the model is causal, can copy each token to its own position,
and is no masked language model. `label_checks.py` asks that here, and also whether padding is trained on.

The answers come from a copy of one backward pass's autograd graph, whose nodes are `Op`s. `below` yields what some
`Op`s were computed from, and goes on only through those that pass its test. An `Alignment` says that a loss's labels
equal the input tokens at some shift, and `sequences` is its batch size.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from gradwatch.model import losses
from gradwatch.model.graph import LAYOUT, Op, PassGraph, below, source_of
from gradwatch.model.losses import Alignment

_MOVES_POSITIONS = frozenset({"Cat", "ConstantPadNd", "Roll", "Convolution", "Select", "Index", "IndexSelect", "Flip"})
"""After these operations, a position may hold what another position held before."""
_MOVES_POSITIONS |= {"Gather", "CopySlices", "Bmm", "Baddbmm", "Sum", "Mean", "Expand", "Repeat", "Slice"}
_MOVES_POSITIONS |= {"Where", "MaskedFill", "MaskedScatter", "IndexPut"}  # these may hide a token from its position
_NARROWING = 4
"""A layer that is this many times narrower than the embedding is taken for an autoencoder's bottleneck."""


class Padding(NamedTuple):
    """This names the token that pads the sequences."""

    token: int
    share: float
    """This is its share of the labels that are trained on."""


def is_causal(graph: PassGraph) -> bool:
    """Return whether the model has causal attention, or recurrent layers that run in one direction only."""
    recurrent = [op for op in graph.ops if op.is_recurrent]
    # A bidirectional layer may show only as the `Cat` that joins its two directions.
    is_one_way = not any(op.name == "Cat" or op.attributes.get("bidirectional") for op in recurrent)
    return (bool(recurrent) and is_one_way) or any(op.attributes.get("is_causal") for op in graph.ops)


def is_direct(match: Alignment, scores: Op) -> bool:
    """Return whether each token reaches the prediction at its own position unhindered, so that the model can copy
    it."""
    embedding = match.tokens.embedding
    last_layer = next(filter(_is_linear, below([scores])), None)

    def keeps_positions(op: Op) -> bool:
        if op.is_recurrent and op.name not in ("Stack", "Select"):
            return True
        is_whole = op.name in ("Slice", "Expand") and op.input_shapes == (op.shape,)
        is_moved = op.name in _MOVES_POSITIONS and not is_whole
        is_attention = op.name == "Attention" or op.name.endswith(".apply")
        return not (is_moved or is_attention or losses.is_pooled(op.shape, match.sequences))

    def is_bottleneck(op: Op) -> bool:
        """Return whether this is an autoencoder's bottleneck: narrow, discrete, or with noise added."""
        if last_layer is None or embedding is None or op.is_recurrent or op.order >= last_layer.order:
            return False
        if op.name == "Add":
            return None in op.inputs and any(map(_is_linear, below([op])))
        return op.name == "Softmax" or (_is_linear(op) and _NARROWING * op.shape[-1] <= embedding.shape[-1])

    def carries_token(op: Op) -> bool:
        stacks_other_than_time = op.name == "Stack" and len(op.inputs) != match.input_length
        return keeps_positions(op) and not is_bottleneck(op) and not stacks_other_than_time

    return any(op is embedding for op in below([scores], carries_token))


def _is_linear(op: Op) -> bool:
    return op.name == "Linear"


def _rows(match: Alignment) -> Iterator[list[int]]:
    """Yield the labels of each sequence that was read whole."""
    values = match.term.op.labels.values if match.term.op.labels else ()
    for sequence in range(match.sequences):
        if match.label_at(sequence, match.length - 1) < len(values):
            yield [values[match.label_at(sequence, position)] for position in range(match.length)]


def is_scattered(match: Alignment) -> bool:
    """Return whether single positions are trained here and there, as in a masked language model, and not
    whole answers.
    """
    ignored = match.term.op.labels.ignored if match.term.op.labels else None
    runs = []  # the lengths of the runs of trained labels
    for row in _rows(match):
        runs += [len(list(run)) for is_trained, run in groupby(label != ignored for label in row) if is_trained]
    return len(runs) > match.sequences and 2 * runs.count(1) >= len(runs)


def padding(graph: PassGraph, match: Alignment) -> Padding | None:
    """Find a token that only fills the sequences up to one length, at either end, and that the loss trains on."""
    loss = match.term.op
    labels = loss.labels
    if labels is None or loss.attributes.get("is_weighted") or not losses.is_averaged(graph, loss):
        return None
    if source_of(match.term.scores, LAYOUT | {"LogSoftmax"}).name in ("Where", "MaskedFill", "IndexPut"):
        return None  # the scores at the padding may be constants
    trained = ([label for label in row if label != labels.ignored] for row in _rows(match))
    if not (rows := [row for row in trained if row]):
        return None
    candidates = filter(None, (_padding_at_end(rows), _padding_at_end([row[::-1] for row in rows])))
    return max(candidates, key=lambda padding: padding.share, default=None)


def _padding_at_end(rows: list[list[int]]) -> Padding | None:
    """Return the commonest last token, if it ends the rows in runs of different lengths and is not inside their text.

    The first of each run is not counted, since it may be an end token.
    """
    [(token, _)] = Counter(row[-1] for row in rows).most_common(1)
    runs = [next((index for index, label in enumerate(reversed(row)) if label != token), len(row)) for row in rows]
    is_only_padding = all(token not in row[1 : len(row) - run][:-1] for row, run in zip(rows, runs))
    share = sum(max(run - 1, 0) for run in runs) / sum(map(len, rows))
    return Padding(token, share) if is_only_padding and share and len(set(runs)) > 1 else None

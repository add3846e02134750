"""This module tells how a model of sequences could use its labels: whether a token reaches them, and whether they are
padding."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from gradwatch.model import losses
from gradwatch.model.graph import LAYOUT, Op, PassGraph, below, source_of
from gradwatch.model.losses import Alignment

_MOVES_POSITIONS = frozenset({"Cat", "ConstantPadNd", "Roll", "Convolution", "Select", "Index", "IndexSelect", "Flip"})
_MOVES_POSITIONS |= {"Gather", "CopySlices", "Bmm", "Baddbmm", "Sum", "Mean", "Expand", "Repeat", "Slice"}
_MOVES_POSITIONS |= {"Where", "MaskedFill", "MaskedScatter", "IndexPut"}  # these may hide a token from its position
_NARROWING = 4
"""A layer that is this many times narrower than the embedding is an autoencoder's code."""


class Padding(NamedTuple):
    token: int
    share: float
    """This is its share of the labels that are trained on."""


def is_causal(graph: PassGraph) -> bool:
    """A bidirectional layer joins its two directions."""
    recurrent = [op for op in graph.ops if op.is_recurrent]
    is_one_way = not any(op.name == "Cat" or op.attributes.get("bidirectional") for op in recurrent)
    return (bool(recurrent) and is_one_way) or any(op.attributes.get("is_causal") for op in graph.ops)


def is_direct(match: Alignment, scores: Op) -> bool:
    """Does each token reach the prediction at its own position, by a way that keeps the positions as they are?"""
    embedding, last_layer = match.tokens.embedding, next(filter(_is_layer, below([scores])), None)

    def keeps_positions(op: Op) -> bool:
        if op.is_recurrent and op.name not in ("Stack", "Select"):
            return True
        is_whole = op.name in ("Slice", "Expand") and op.input_shapes == (op.shape,)
        is_moved = op.name in _MOVES_POSITIONS and not is_whole
        is_attention = op.name == "Attention" or op.name.endswith(".apply")
        return not (is_moved or is_attention or losses.is_pooled(op.shape, match.sequences))

    def is_code(op: Op) -> bool:
        """Is it an autoencoder's: narrow, discrete, or with noise added?"""
        if last_layer is None or embedding is None or op.is_recurrent or op.order >= last_layer.order:
            return False
        if op.name == "Add":
            return None in op.inputs and any(map(_is_layer, below([op])))
        return op.name == "Softmax" or (_is_layer(op) and _NARROWING * op.shape[-1] <= embedding.shape[-1])

    def passes(op: Op) -> bool:
        return (
            keeps_positions(op)
            and not is_code(op)
            and not (op.name == "Stack" and len(op.inputs) != match.input_length)
        )

    return any(op is embedding for op in below([scores], passes))


def _is_layer(op: Op) -> bool:
    return op.name == "Linear"


def _rows(match: Alignment) -> Iterator[list[int]]:
    """Give the labels of each sequence that was read whole."""
    values = match.term.op.labels.values if match.term.op.labels else ()
    for sequence in range(match.sequences):
        if match.label_at(sequence, match.length - 1) < len(values):
            yield [values[match.label_at(sequence, position)] for position in range(match.length)]


def is_scattered(match: Alignment) -> bool:
    """Are single positions trained here and there, as masked ones are, and not whole answers?"""
    ignored = match.term.op.labels.ignored if match.term.op.labels else None
    runs = [len(list(run)) for row in _rows(match) for skips, run in groupby(x == ignored for x in row) if not skips]
    return len(runs) > match.sequences and 2 * runs.count(1) >= len(runs)


def padding(graph: PassGraph, match: Alignment) -> Padding | None:
    """Find the token that only fills sequences of different lengths up, at either end, and is trained on."""
    loss, labels = match.term.op, match.term.op.labels
    if labels is None or loss.attributes.get("is_weighted") or not losses.is_averaged(graph, loss):
        return None
    if source_of(match.term.scores, LAYOUT | {"LogSoftmax"}).name in ("Where", "MaskedFill", "IndexPut"):
        return None  # the scores at the padding may be constants
    trained = ([label for label in row if label != labels.ignored] for row in _rows(match))
    rows = list(filter(None, trained))
    if not rows:
        return None
    found = []
    for texts in (rows, [row[::-1] for row in rows]):
        token = Counter(row[-1] for row in texts).most_common(1)[0][0]
        runs = [next((at for at, label in enumerate(reversed(row)) if label != token), len(row)) for row in texts]
        is_only_padding = all(token not in row[1 : len(row) - run][:-1] for row, run in zip(texts, runs))
        share = sum(max(run - 1, 0) for run in runs) / sum(map(len, texts))
        if is_only_padding and share and len(set(runs)) > 1:
            found.append(Padding(token, share))
    return max(found, key=lambda padding: padding.share, default=None)

"""This module measures whether a language model's prediction at a position depends on the token that is its label.

It is one of the experiments of `gradwatch check`: `dependence.py` calls `measure`, and the rule `leaked-label` judges
the result. It sends a gradient back from the predictions at one position (see `extra_passes.py`), and reads how much of
it lands on the embedding of that later token. That is read at the *first layers*, which take the data.

An `Op` is a node of the autograd graph. An `Alignment` says that the labels equal one input's tokens at some `shift`.
Its `label_at` and `token_at` return indices into the flattened labels and tokens.
"""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from gradwatch.experiments.events import FutureTested
from gradwatch.experiments.observe.crossings import Crossings
from gradwatch.experiments.observe.extra_passes import ExtraPasses, Grads
from gradwatch.experiments.observe.first_layers import FirstLayer
from gradwatch.experiments.observe.next_tokens import trained_rows
from gradwatch.experiments.observe.predictions import Prediction
from gradwatch.experiments.observe.safety import CannotRun
from gradwatch.model import losses
from gradwatch.model.graph import LAYOUT, Op, PassGraph, source_of, squeezed
from gradwatch.model.losses import Alignment

_FRACTIONS = (0.5, 0.3, 0.7, 0.4)
"""Each trial looks at a position this far along the sequence."""
_NOISE = 1e-4
"""A token leaks if it gets more than this share of the gradient on its sequence."""
_MOST_SLOTS = 16
"""A sequence may be compressed into this many vectors, as well as into one."""


def measure(
    graph: PassGraph,
    passes: ExtraPasses,
    first_layers: Sequence[FirstLayer],
    alignments: Sequence[Alignment],
    trained: Mapping[Op, Grads],
    trial: int,
    device: torch.device,
) -> FutureTested:
    """Test one position, and if it leaks, find the operations that let it. Raise `CannotRun` if none can be tested.

    The first of the `alignments` has a shift of at least 1. `trained` has the gradients of the real loss, which show
    the labels that count.
    """
    first = alignments[0]
    alignments = [
        match
        for match in alignments
        if match.sequences == first.sequences and match.is_time_first == first.is_time_first
    ]
    position, sequences = _choose_position(
        alignments, trained_rows(first.term, trained), _FRACTIONS[trial % len(_FRACTIONS)]
    )
    chosen = torch.zeros(math.prod(first.term.rows), device="cpu")
    chosen[[first.label_at(sequence, position) for sequence in sequences]] = 1
    start_grads = passes.start_at(
        first.term.op, first.term.operand, Prediction.of(first.term).gradient_for(chosen, device)
    )

    def shares(grads_by_op: Mapping[Op, Grads]) -> list[float]:
        """Return the label's shares for the input that leaks least.

        A model that copies may see its source, but not its target.
        """
        by_input = [
            _shares(match, _token_magnitudes(graph, passes, first_layers, match, grads_by_op), position, sequences)
            for match in alignments
        ]
        return min(filter(None, by_input), key=statistics.median, default=[])

    if not (measured := shares(passes.run(start_grads))):
        raise CannotRun("no gradient reaches the embedded tokens")
    leaking = sum(share > _NOISE for share in measured)
    result = FutureTested(graph, position, len(measured), leaking, statistics.median(measured))
    if not leaking:
        return result
    crossings = Crossings(graph, first.input_length, range(position + first.shift), is_time=True)
    passes.run(start_grads, crossings)
    is_pooled = not any(share > _NOISE for share in shares(passes.run(start_grads, _WithoutPooled(graph, first))))
    return result._replace(is_pooled=is_pooled, crossings=tuple(crossings.found))


def _choose_position(
    alignments: Sequence[Alignment], is_trained: Sequence[bool] | None, fraction: float
) -> tuple[int, list[int]]:
    """Return the usable position nearest to this fraction of the length, and the sequences that can be tested there.

    Those are trained there on their next token, which differs from the token before it. A repeated token would be
    in plain sight at an earlier position.
    """
    first = alignments[0]
    labels = first.term.op.labels
    label_values = labels.values if labels else ()
    ignored = labels.ignored if labels else None
    tokens = first.tokens.labels.values
    length = min(min(match.length, match.input_length - match.shift) for match in alignments)
    for position in sorted(range(length), key=lambda index: abs(index - fraction * length)):
        sequences = []
        for sequence in range(first.sequences):
            label_index = first.label_at(sequence, position)
            token_index = first.token_at(sequence, position + first.shift)
            if label_index >= len(label_values) or token_index >= len(tokens):
                continue  # only the first values of a large tensor were read
            if is_trained is not None and not is_trained[label_index]:
                continue
            label = label_values[label_index]
            previous_token = tokens[first.token_at(sequence, position + first.shift - 1)]
            if label == tokens[token_index] and label not in (ignored, previous_token):
                sequences.append(sequence)
        if sequences:
            return position, sequences
    raise CannotRun("no position is trained on its next token")


def _token_magnitudes(
    graph: PassGraph,
    passes: ExtraPasses,
    first_layers: Sequence[FirstLayer],
    match: Alignment,
    grads_by_op: Mapping[Op, Grads],
) -> list[float]:
    """Return the gradient on each token. For a frozen embedding, the first trained layers stand in."""
    shape = match.tokens.labels.shape
    if match.tokens.embedding is None and len(set(graph.model_tokens)) > 1:
        raise CannotRun("the embeddings of several inputs are frozen")
    total = np.zeros(math.prod(shape))
    for layer in first_layers:
        is_own = layer.op is match.tokens.embedding or (
            match.tokens.embedding is None and layer.rows in (shape, shape[::-1])
        )
        if is_own and (magnitudes := layer.magnitudes(grads_by_op, passes.nodes)) is not None:
            total += (magnitudes if layer.rows == shape else magnitudes.T).ravel()
    return list(map(float, total))


def _shares(match: Alignment, magnitudes: list[float], position: int, sequences: list[int]) -> list[float]:
    """Return, for each sequence, the share of its gradient that lands on the token which is the label."""
    totals = {
        row: sum(magnitudes[match.token_at(row, index)] for index in range(match.input_length)) for row in sequences
    }
    return [magnitudes[match.token_at(row, position + match.shift)] / total for row, total in totals.items() if total]


def _is_sampled_latent(total: Op) -> bool:
    """Is this sum a sampled latent: `mean + noise * scale`, with a scale that has been made positive?"""
    products = (op for op in total.operands if op.name == "Mul" and None in op.inputs and op.operands)
    scales = (source_of(op.operands[0], LAYOUT | {"Add", "Clamp", "ClampMin"}) for op in products)
    return len(total.operands) == 2 and any(op.name in ("Exp", "Softplus", "Sqrt") for op in scales)


class _WithoutPooled:
    """This visitor stops the gradient at whatever may sum up a sequence.

    That is a vector for a whole sequence or batch, the last states of a recurrent layer, a slice of a few *slots* (at
    most a quarter of the positions), or a sampled latent. If the leak is then gone, the model may be an autoencoder,
    which is meant to see its whole input. A mistaken mean over the sequence looks the same, so the rule still gives a
    note.
    """

    def __init__(self, graph: PassGraph, match: Alignment) -> None:
        counts: Counter[object] = Counter()
        for op in graph.ops:
            counts[op.name, op.shape] += len(op.shapes) if op.name == "Unbind" else 1
        # A loop over time has such vectors too, but one for each position, or nearly so.
        rare = (op for op in graph.ops if counts[op.name, op.shape] < max(match.input_length - 2, 2))
        vectors = (op for op in rare if losses.is_pooled(op.shape, match.sequences) or len(squeezed(op.shape)) == 1)
        self._pooled = {op for op in vectors if not op.is_recurrent}
        # A recurrent layer stacks its outputs by position, and its last states by layer, which makes a shorter stack.
        last_states = (op for op in graph.named("Stack") if op.is_recurrent and len(op.inputs) < match.input_length)
        width = match.tokens.embedding.shape[-1] if match.tokens.embedding else 0
        slot_shapes = {
            (match.sequences, count, width) for count in range(2, min(match.input_length // 4, _MOST_SLOTS) + 1)
        }
        self._pooled.update(
            op for op in graph.named("Slice") if op.shape in slot_shapes and counts[op.name, op.shape] == 1
        )
        self._pooled.update(last_states, filter(_is_sampled_latent, graph.named("Add")))

    def arrive(self, op: Op, grads: Grads) -> Grads:
        return [None] * len(grads) if op in self._pooled else grads

    def leave(self, op: Op, grad: Tensor) -> Tensor | None:
        return grad

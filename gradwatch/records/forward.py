"""This module compares the forward passes of one step in two runs, A and B, to find the first module call that differs.

It serves `gradwatch compare`, whose `judge.py` uses it when gradients or losses differ, or when some tensors have no
match in the other run. `module_calls.py` pairs the runs' modules, and `value_pairs.py` gives a `ValuePair` for each of
their inputs and outputs, whose `size` is the relative difference. This module puts those in order and picks from them.

For privacy, a record keeps only hashes (*digests*) of a very small batch, which show whether it differs but not by how
much. The target of a loss function is recorded as the input of a call of the kind `LABELS`.
"""

from __future__ import annotations

import math

from gradwatch.records import format as fmt
from gradwatch.records.module_calls import paired_modules
from gradwatch.records.runs import Update
from gradwatch.records.tolerance import FORWARD_SHARE, GRADIENT
from gradwatch.records.value_pairs import ValuePair, compare_values

_EXACT = 1e-6
"""This is the tolerance for integer inputs and labels, which have no rounding but that of their sketches."""


def _with_digests_resolved(pairs: list[ValuePair]) -> list[ValuePair]:
    """Give a size to the float values of which only the digests differ, since mere rounding changes a digest too.

    Part of the batch takes the size of the next value in the same grad mode that was measured, or 1 if none follows.
    Any other such value is dropped.
    """
    resolved: list[ValuePair] = []
    next_size: dict[bool, float] = {}
    for pair in reversed(pairs):
        grad_enabled = pair.calls[0].raw.grad_enabled
        if not pair.is_by_digest:
            next_size[grad_enabled] = pair.size
        elif pair.size and pair.kind != "integer":
            if not pair.is_data:
                continue
            pair = pair._replace(size=next_size.get(grad_enabled, 1.0))
        resolved.append(pair)
    return resolved[::-1]


def _unordered(pair: ValuePair) -> ValuePair:
    """Return the pair with the size that ignores the order of the samples, where that is known."""
    return pair if pair.unordered is None else pair._replace(size=pair.unordered, factor=None)


def _order_of_computation(pair: ValuePair) -> tuple[int, bool, int]:
    """Return a sort key. Among the values of one call, scalars come last, since a loss follows from the others."""
    is_scalar = not pair.shapes[0]
    return pair.calls[0].times[pair.side], is_scalar, pair.position


def _is_batch_reordered(pairs: list[ValuePair]) -> bool:
    """Do the two batches hold the same samples in another order?"""
    batch = [pair for pair in pairs if pair.is_data and pair.calls[0].raw.grad_enabled]
    tolerance = FORWARD_SHARE * GRADIENT["float32"]
    return any(pair.size > tolerance for pair in batch) and all(_unordered(pair).size <= tolerance for pair in batch)


class ForwardComparison:
    """`value_pairs` has all inputs and outputs that the runs have in common in one step, in the order of run A.

    `renamed` gives B's name for each of A's modules that holds a matched tensor.
    """

    def __init__(self, a: Update, b: Update, renamed: dict[str, str]) -> None:
        self.is_split_alike = len(a.rank_steps) == len(b.rank_steps) and len(a.passes) == len(b.passes)
        """This is true if both runs have equally many ranks and backward passes in the step."""
        pairs: list[ValuePair] = []
        labels: list[ValuePair] = []
        for ours, theirs in paired_modules(a, b, renamed):
            if ours[0].info.kind == fmt.LABELS:
                labels += compare_values(ours, theirs, "inputs", self.is_split_alike)
                continue
            # Calls without autograd, such as a rollout's, are skipped if the runs split the batch alike and yet made
            # unequal numbers of them.
            has_equal_calls_per_pass = len(ours) * len(b.passes) == len(theirs) * len(a.passes)
            if ours[0].raw.grad_enabled or has_equal_calls_per_pass or not self.is_split_alike:
                pairs += compare_values(ours, theirs, "inputs", self.is_split_alike)
                pairs += compare_values(ours, theirs, "outputs", self.is_split_alike)
        pairs.sort(key=_order_of_computation)
        if _is_batch_reordered(pairs):
            pairs, labels = list(map(_unordered, pairs)), list(map(_unordered, labels))
        self.value_pairs = _with_digests_resolved(pairs)
        self._labels = labels

    def other_labels(self, tolerance: float) -> ValuePair | None:
        """Return the first labels that differ, skipping those of another shape, which a mask may have selected."""
        for pair in self._labels:
            is_unsure = pair.is_by_digest and pair.kind != "integer" and bool(self.largest)  # rounding changes it
            allowed = _EXACT if pair.kind == "integer" else tolerance
            if allowed < pair.size < math.inf and not is_unsure:
                return pair
        return None

    @property
    def last_output(self) -> ValuePair | None:
        """Return the last output of an outermost call with autograd on that has the same shape in both runs."""
        outputs = (
            pair for pair in reversed(self.value_pairs) if pair.side == "outputs" and pair.calls[0].raw.grad_enabled
        )
        return next((pair for pair in outputs if not pair.calls[0].parent and len(set(pair.shapes)) == 1), None)

    @property
    def largest(self) -> float | None:
        """Return the largest difference in the calls made with autograd on, or `None` if none could be compared."""
        return max((pair.size for pair in self.value_pairs if pair.calls[0].raw.grad_enabled), default=None)

    def first(self, tolerance: float, is_loss_same: bool) -> tuple[ValuePair, int] | None:
        """Return the first value that differs by more than `tolerance`, and how many calls agreed before it.

        An integer part of the batch gets no tolerance. With `is_loss_same`, a difference that has vanished by the last
        value is passed over.
        """
        agreeing_calls: set[int] = set()
        last = next((pair for pair in reversed(self.value_pairs) if pair.calls[0].raw.grad_enabled), None)
        for pair in self.value_pairs:
            allowed = _EXACT if pair.kind == "integer" and pair.is_data else tolerance
            if pair.size > allowed:
                # A refactor may move a factor or a transpose across a module's border, to no effect.
                has_vanished = last is not None and last.size < min(tolerance, pair.size / 1000)
                if not (is_loss_same and has_vanished):
                    return pair, len(agreeing_calls - {id(pair.calls[0])})
            elif pair.side == "outputs":
                agreeing_calls.add(id(pair.calls[0]))
        return None

    def order(self) -> dict[str, int]:
        """Return, by name, when each module of run A first returned. A higher number is nearer to the loss."""
        ends = (pair.calls[0] for pair in reversed(self.value_pairs) if pair.calls[0].raw.grad_enabled)
        return {call.info.name: call.times["outputs"] for call in ends}

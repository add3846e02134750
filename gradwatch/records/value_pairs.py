"""This module measures how far one module's inputs or outputs differ between two runs, A and B, in one step.

`forward.py` calls `compare_values` for each module, on behalf of `gradwatch compare`. A record holds a *sketch* of each
such tensor (*value*), which is a short random projection. If both runs split the batch alike and the shapes agree, the
values are compared call by call. Otherwise they are *pooled*: summed over all samples, micro-batches and ranks, so that
the order and the split drop out.

For privacy, a value's `form` may conceal a small batch. It is `own` if the sketch is the value's own, `summed` if only
the sum over the step's calls is meaningful, and `hidden` if there are only two short hashes (*digests*), of which the
second ignores the order of the samples.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gradwatch.records import format as fmt
from gradwatch.records.matching import pair_up
from gradwatch.records.module_calls import LoadedCall, LoadedValue, Side, last_axis, values_of
from gradwatch.records.runs import Floats, norms
from gradwatch.records.tolerance import distances, factor

_ELEMENTS = slice(fmt.CALL_BUCKETS)
_ROW_SUM = slice(fmt.CALL_BUCKETS, -1)
_NORM = -1
"""A value's `sketch` has these three parts: a sketch of its elements, one of the sum of its samples, and its norm."""


class ValuePair(NamedTuple):
    """This is the result of comparing one input or output of a module. Each tuple has A's item and then B's."""

    calls: tuple[LoadedCall, LoadedCall]
    side: Side
    position: int
    """This is its index among the inputs or the outputs of A's call."""
    kind: str
    """This is `integer`, `graph` for a float tensor that autograd computed, or `float` for any other."""
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    size: float
    """This is their relative difference. It is infinite where the shapes differ, or only one has a NaN."""
    factor: float | None = None
    """Where B's value is a constant multiple of A's, this is that constant."""
    is_pooled: bool = False
    unordered: float | None = None
    """This is the size with the order of the rows ignored."""
    is_by_digest: bool = False
    """If this is true, only digests could be compared, so `size` is 0 for equal ones and 1 for unequal ones.
    """

    @property
    def keyword(self) -> str:
        """Return the keyword by which run A passed this input, or "" for a positional input or an output."""
        raw = self.calls[0].raw
        index = self.position - len(raw.inputs) + len(raw.keywords)
        return raw.keywords[index] if self.side == "inputs" and 0 <= index < len(raw.keywords) else ""

    @property
    def is_data(self) -> bool:
        """Is this part of the batch: an input of an outermost call, which autograd did not compute?"""
        return self.side == "inputs" and self.calls[0].parent is None and self.kind != "graph"


def compare_values(a: list[LoadedCall], b: list[LoadedCall], side: Side, is_split_alike: bool) -> Iterator[ValuePair]:
    """Compare the inputs, or the outputs, of all calls of one module in one step.

    `is_split_alike` says that both runs have equally many ranks and backward passes. What cannot be compared yields
    nothing.
    """
    ours, theirs = [values_of(call, side) for call in a], [values_of(call, side) for call in b]
    if len(set(map(len, ours))) > 1 or len(set(map(len, theirs))) > 1:  # as when a cell's first call has no state
        if len(a) == len(b) and is_split_alike:
            for our_call, their_call, our_values, their_values in zip(a, b, ours, theirs):
                # A `summed` sketch can be compared only with another `summed` one.
                if [value.form for value in our_values] == [value.form for value in their_values]:
                    yield from compare_values([our_call], [their_call], side, is_split_alike=True)
        return
    for position, other_position in _paired_positions(ours[0], theirs[0]).items():
        first = [values[position] for values in ours]
        second = [values[other_position] for values in theirs]
        pair = ValuePair((a[0], b[0]), side, position, first[0].kind, (first[0].shape, second[0].shape), size=0.0)
        our_elements, their_elements = (sum(math.prod(value.shape) for value in values) for values in (first, second))
        if [value.shape for value in first] == [value.shape for value in second] and is_split_alike:
            yield from _call_by_call(pair, list(zip(a, b)), first, second)
        elif our_elements == their_elements:
            yield from _of_sums(pair._replace(is_pooled=True), first, second)
        elif len(a) == len(b) and is_split_alike and a[0].raw.grad_enabled:
            shapes = next((x.shape, y.shape) for x, y in zip(first, second) if x.shape != y.shape)
            yield pair._replace(shapes=shapes, size=math.inf)
        elif _is_first_input_of_model(pair) and _are_other_samples(first, second):
            whole = [(sum(value.shape[0] for value in values), *values[0].shape[1:]) for values in (first, second)]
            yield pair._replace(shapes=(whole[0], whole[1]), size=math.inf)


def _relative(a: Floats, b: Floats, *known_norms: float) -> float:
    """Return the distance between two sketches, over the largest of their norms and of `known_norms`."""
    distance = float(distances(a, b))
    if not 0 < distance < math.inf:
        return distance
    return distance / max(float(norms(a)), float(norms(b)), *known_norms)


def _pooled(a: list[LoadedValue], b: list[LoadedValue]) -> tuple[float, float | None]:
    """Return the relative difference whatever the order and split of the samples, and its constant factor if any."""
    norm, other = (math.hypot(*(value.sketch[_NORM] for value in values)) for values in (a, b))
    size = _relative(np.array([norm]), np.array([other]))
    if last_axis(a[0].shape) != last_axis(b[0].shape):
        return size, None
    first, second = (np.sum([value.sketch[_ROW_SUM] for value in values], 0) for values in (a, b))
    return max(size, _relative(first, second, norm, other)), factor(first, second)


def _digests(values: list[LoadedValue]) -> list[int] | None:
    """Give the sums of the ordered and of the unordered digests, if each value has them."""
    digests = [value.digests for value in values if value.digests]
    return [sum(part) % fmt.DIGESTS for part in zip(*digests)] if len(digests) == len(values) else None


def _has_hidden(*runs: list[LoadedValue]) -> bool:
    """Was any of these values so small that the record has only its digests?"""
    return any(value.form == "hidden" for values in runs for value in values)


def _of_sums(pair: ValuePair, a: list[LoadedValue], b: list[LoadedValue]) -> Iterator[ValuePair]:
    """Yield `pair` with its size measured on the sums of these values. Yield nothing if they cannot be compared."""
    if not _has_hidden(a, b):
        unordered, multiple = _pooled(a, b)
        if pair.is_pooled:
            yield pair._replace(size=unordered, factor=multiple)
        else:
            x, y = (np.sum([value.sketch[_ELEMENTS] for value in values], 0) for values in (a, b))
            size = _relative(x, y, *(math.hypot(*(value.sketch[_NORM] for value in values)) for values in (a, b)))
            yield pair._replace(size=size, factor=factor(x, y), unordered=unordered)
    elif (ours := _digests(a)) and (theirs := _digests(b)) and last_axis(a[0].shape) == last_axis(b[0].shape):
        size, unordered = (float(first != other) for first, other in zip(ours, theirs))
        yield pair._replace(size=unordered if pair.is_pooled else size, unordered=unordered, is_by_digest=True)


def _are_other_samples(a: list[LoadedValue], b: list[LoadedValue]) -> bool:
    """Do two batches of different sizes hold other samples?

    Other padding, or copies of the same samples, do not count.
    """
    if len({value.shape[1:] for value in (*a, *b)}) > 1 or not all(value.shape for value in (*a, *b)):
        return False
    our_samples, their_samples = (sum(value.shape[0] for value in values) for values in (a, b))
    if _has_hidden(a, b):
        ours, theirs = _digests(a), _digests(b)
        if not ours or not theirs:
            return False
        # The unordered digest is a sum over the samples, so repeating the samples multiplies it.
        (_, our_digest), (_, their_digest) = ours, theirs
        return (our_digest * their_samples - their_digest * our_samples) % fmt.DIGESTS != 0
    our_sum, their_sum = (np.sum([value.sketch[_ROW_SUM] for value in values], 0) for values in (a, b))
    return _relative(our_sum / our_samples, their_sum / their_samples) > 1e-3


def _is_first_input_of_model(pair: ValuePair) -> bool:
    call = pair.calls[0]
    return pair.side == "inputs" and pair.position == 0 and call.parent is None and call.raw.grad_enabled


def _paired_positions(ours: list[LoadedValue], theirs: list[LoadedValue]) -> dict[int, int]:
    """Pair two calls' values by their type and last axis. Equally many that do not match so are paired in order."""
    our_keys, their_keys = (
        [(value.kind == "integer", last_axis(value.shape)) for value in values] for values in (ours, theirs)
    )
    if len(our_keys) == len(their_keys) and sorted(our_keys) != sorted(their_keys):
        return {position: position for position in range(len(our_keys))}
    return pair_up([(our_keys, their_keys)])


def _call_by_call(
    template: ValuePair, calls: list[tuple[LoadedCall, LoadedCall]], ours: list[LoadedValue], theirs: list[LoadedValue]
) -> Iterator[ValuePair]:
    """Compare one input or output in each pair of calls. Those that the record conceals are compared as one sum."""
    unordered, _ = _pooled(ours, theirs)
    concealed = []
    for both_calls, a, b in zip(calls, ours, theirs):
        pair = template._replace(calls=both_calls, shapes=(a.shape, b.shape))
        if a.form == b.form == "own":
            x, y = a.sketch[_ELEMENTS], b.sketch[_ELEMENTS]
            size = _relative(x, y, a.sketch[_NORM], b.sketch[_NORM])
            yield pair._replace(size=size, factor=factor(x, y), unordered=unordered)
        else:
            concealed.append((pair, a, b))
    if concealed:
        yield from _of_sums(concealed[0][0], [a for _, a, _ in concealed], [b for _, _, b in concealed])

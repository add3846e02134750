"""This module compares the forward passes of one step in two runs, to find the first module call that differs.

`judge.py` asks once the gradients or the losses differ, and where some tensors have no match in the other run. A record
holds a *sketch* of each module's inputs and outputs (see `format.py`). If both runs split the batch alike, they are
compared call by call. Otherwise they are *pooled*: summed over all samples, micro-batches and ranks, so that the order
and the split drop out.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from gradwatch.records import format as fmt
from gradwatch.records.matching import pair_up, within_model
from gradwatch.records.runs import Floats, Update, norms, sketches
from gradwatch.records.tolerance import FORWARD_SHARE, GRADIENT, distances, factor

_ELEMENTS, _ROW_SUM = slice(fmt.CALL_BUCKETS), slice(fmt.CALL_BUCKETS, -1)
"""A value's row has a sketch of its elements, then a sketch of the sum of its samples, and last its norm."""
_Side = Literal["inputs", "outputs"]
_MODULE_KEYS: tuple[Callable[[fmt.ModuleInfo], Hashable], ...] = (
    lambda info: (info.name, info.kind),
    lambda info: (within_model(info.name), info.kind),
    lambda info: within_model(info.name) or info.name,
    lambda info: info.kind,
)


@dataclass
class LoadedCall:
    """A recorded module call is kept here with its indices looked up. `rows` has the sketches of its whole step."""

    info: fmt.ModuleInfo
    line: fmt.Line
    raw: fmt.Call
    rows: Floats
    parent: LoadedCall | None = None
    times: dict[_Side, int] = field(default_factory=dict)
    """These numbers put its entry (`inputs`) and its exit (`outputs`) in order among all calls of the step."""


class LoadedValue(NamedTuple):
    """One input or output of a call is kept here with its sketch. `format.Value` explains the other fields."""

    shape: tuple[int, ...]
    kind: str
    sketch: Floats
    form: str
    digests: tuple[int, int] | None


class ValuePair(NamedTuple):
    """One input or output of a module is held against the same one in the other run."""

    calls: tuple[LoadedCall, LoadedCall]
    side: _Side
    position: int
    kind: str
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    size: float
    """This is their relative difference. It is infinite where the shapes differ, or only one has a NaN."""
    factor: float | None = None
    """Where B's value is a constant multiple of A's, this is that constant."""
    is_pooled: bool = False
    unordered: float | None = None
    """This is the size with the order of the rows ignored."""
    is_by_digest: bool = False
    """The values were too small to be recorded as sketches, so only whether they are equal is known, and no true size.
    """

    @property
    def keyword(self) -> str:
        """Give the name under which run A gave this input, or "" if it has none."""
        raw = self.calls[0].raw
        index = self.position - len(raw.inputs) + len(raw.keywords)
        return raw.keywords[index] if self.side == "inputs" and 0 <= index < len(raw.keywords) else ""

    @property
    def is_data(self) -> bool:
        """Is this part of the batch: an input of an outermost call, which autograd did not compute?"""
        return self.side == "inputs" and self.calls[0].parent is None and self.kind != "graph"


def _calls(update: Update) -> dict[tuple[str, bool], list[LoadedCall]]:
    """Group the calls by the module's name and whether autograd was on, with the ranks one after another."""
    found: dict[tuple[str, bool], list[LoadedCall]] = {}
    for file, step in update.rank_steps:
        stored = file.calls(step)
        rows = sketches(stored.sketches, fmt.VALUE_WIDTH)
        calls = [LoadedCall(file.modules[raw.module], file.lines[raw.line], raw, rows) for raw in stored.calls]
        start = latest = 0
        for call in calls:
            call.parent = calls[call.raw.parent] if call.raw.parent >= 0 else None
            if call.raw.began == 1:  # the clock starts again after each backward pass
                start = latest
            call.times = {"inputs": start + call.raw.began, "outputs": start + call.raw.ended}
            latest = max(latest, call.times["outputs"])
            found.setdefault((call.info.name, call.raw.grad_enabled), []).append(call)
    for calls in found.values():  # a wrapper, such as DDP, is no part of the model
        for call in calls:
            if call.parent and call.parent.info.kind in ("DistributedDataParallel", "DataParallel"):
                call.parent = call.parent.parent
    return found


def _values(call: LoadedCall, side: _Side) -> list[LoadedValue]:
    return [
        LoadedValue(value.shape, value.kind, call.rows[value.row], value.form, value.digests)
        for value in getattr(call.raw, side)
    ]


def _paired_modules(
    a: Update, b: Update, renamed: dict[str, str]
) -> Iterator[tuple[list[LoadedCall], list[LoadedCall]]]:
    """Yield the calls of each module of run A, with those of its counterpart in run B.

    `renamed` gives B's name for each of A's modules that holds a matched tensor, and that settles it. The others are
    paired by name and class, then by less and less of those.
    """
    ours, theirs = _calls(a), _calls(b)
    # The keys that start with 0 or 1 are of modules without a matched tensor, and pair with nothing.
    our_keys = [(renamed[name], enabled) if name in renamed else (0, name, enabled) for name, enabled in ours]
    known = set(our_keys)
    keys: list[tuple[Sequence[Hashable], Sequence[Hashable]]] = [
        (our_keys, [key if key in known else (1, *key) for key in theirs])
    ]
    left, right = list(ours.values()), list(theirs.values())
    for key_of in _MODULE_KEYS:
        keys.append(
            ([_module_key(calls[0], key_of) for calls in left], [_module_key(calls[0], key_of) for calls in right])
        )
    for index, other_index in pair_up(keys).items():
        yield left[index], right[other_index]


def _module_key(call: LoadedCall, key_of: Callable[[fmt.ModuleInfo], Hashable]) -> Hashable:
    """Add to a key what paired modules must always share: the grad mode, and the last axis of the first output."""
    return key_of(call.info), call.raw.grad_enabled, tuple(_last_axis(value.shape) for value in call.raw.outputs[:1])


def _last_axis(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the size of the last axis in a tuple, which is empty if there is no axis beside the batch's."""
    return shape[1:][-1:]


def _relative(a: Floats, b: Floats, *known_norms: float) -> float:
    """Return the distance between two sketches, over the largest of their norms and of `known_norms`."""
    distance = float(distances(a, b))
    if not 0 < distance < math.inf:
        return distance
    return distance / max(float(norms(a)), float(norms(b)), *known_norms)


def _pooled(a: list[LoadedValue], b: list[LoadedValue]) -> tuple[float, float | None]:
    """Return the relative difference whatever the order and split of the samples, and its constant factor if any."""
    norm, other = (math.hypot(*(value.sketch[-1] for value in run)) for run in (a, b))
    size = _relative(np.array([norm]), np.array([other]))
    if _last_axis(a[0].shape) != _last_axis(b[0].shape):
        return size, None
    first, second = (np.sum([value.sketch[_ROW_SUM] for value in run], 0) for run in (a, b))
    return max(size, _relative(first, second, norm, other)), factor(first, second)


def _digests(values: list[LoadedValue]) -> list[int] | None:
    """Give the sums of the ordered and of the unordered digests, if each value has them."""
    known = [value.digests for value in values if value.digests]
    return [sum(part) % fmt.DIGESTS for part in zip(*known)] if len(known) == len(values) else None


def _has_hidden(*runs: list[LoadedValue]) -> bool:
    """Was any of these values so small that the record has only its digests?"""
    return any(value.form == "hidden" for run in runs for value in run)


def _of_sums(pair: ValuePair, a: list[LoadedValue], b: list[LoadedValue]) -> Iterator[ValuePair]:
    """Yield `pair` with its size measured on the sums of these values. Yield nothing if they cannot be compared."""
    if not _has_hidden(a, b):
        unordered, times = _pooled(a, b)
        if pair.is_pooled:
            yield pair._replace(size=unordered, factor=times)
        else:
            x, y = (np.sum([value.sketch[_ELEMENTS] for value in run], 0) for run in (a, b))
            size = _relative(x, y, *(math.hypot(*(value.sketch[-1] for value in run)) for run in (a, b)))
            yield pair._replace(size=size, factor=factor(x, y), unordered=unordered)
    elif (ours := _digests(a)) and (theirs := _digests(b)) and _last_axis(a[0].shape) == _last_axis(b[0].shape):
        size, unordered = (float(first != other) for first, other in zip(ours, theirs))
        yield pair._replace(size=unordered if pair.is_pooled else size, unordered=unordered, is_by_digest=True)


def _with_digests_resolved(pairs: list[ValuePair]) -> list[ValuePair]:
    """Give a size to the float values of which only the digests differ, since mere rounding changes a digest too.

    A batch counts as differing by as much as the next value that has a sketch. Any other such value is dropped.
    """
    settled: list[ValuePair] = []
    following: dict[bool, float] = {}
    for pair in reversed(pairs):
        grad_enabled = pair.calls[0].raw.grad_enabled
        if not pair.is_by_digest:
            following[grad_enabled] = pair.size
        elif pair.size and pair.kind != "integer":
            if not pair.is_data:
                continue
            pair = pair._replace(size=following.get(grad_enabled, 1.0))
        settled.append(pair)
    return settled[::-1]


def _are_other_samples(a: list[LoadedValue], b: list[LoadedValue]) -> bool:
    """Do two batches of different sizes hold other samples?

    Other padding, or copies of the same samples, do not count.
    """
    if len({value.shape[1:] for value in (*a, *b)}) > 1 or not all(value.shape for value in (*a, *b)):
        return False
    if _has_hidden(a, b):
        ours, theirs, rows = _digests(a), _digests(b), [sum(value.shape[0] for value in run) for run in (a, b)]
        return bool(ours and theirs and (ours[1] * rows[1] - theirs[1] * rows[0]) % fmt.DIGESTS)
    means = (np.sum([call.sketch[_ROW_SUM] for call in run], 0) / sum(call.shape[0] for call in run) for run in (a, b))
    return _relative(next(means), next(means)) > 1e-3


def _value_pairs(a: list[LoadedCall], b: list[LoadedCall], side: _Side, is_split_alike: bool) -> Iterator[ValuePair]:
    """Compare the inputs, or the outputs, of all calls of one module in one step."""
    ours, theirs = [_values(call, side) for call in a], [_values(call, side) for call in b]
    if len(set(map(len, ours))) > 1 or len(set(map(len, theirs))) > 1:  # as when a cell's first call has no state
        if len(a) == len(b) and is_split_alike:
            for our_call, their_call, our_values, their_values in zip(a, b, ours, theirs):
                # One call's share of a sum can be held only against a like share.
                if [value.form for value in our_values] == [value.form for value in their_values]:
                    yield from _value_pairs([our_call], [their_call], side, True)
        return
    for position, other_position in _paired_positions(ours[0], theirs[0]).items():
        first, second = [values[position] for values in ours], [values[other_position] for values in theirs]
        pair = ValuePair((a[0], b[0]), side, position, first[0].kind, (first[0].shape, second[0].shape), 0.0)
        counts = [sum(math.prod(value.shape) for value in run) for run in (first, second)]
        if [value.shape for value in first] == [value.shape for value in second] and is_split_alike:
            yield from _call_by_call(pair, list(zip(a, b)), first, second)
        elif counts[0] == counts[1]:
            yield from _of_sums(pair._replace(is_pooled=True), first, second)
        elif len(a) == len(b) and is_split_alike and a[0].raw.grad_enabled:
            shapes = next((x.shape, y.shape) for x, y in zip(first, second) if x.shape != y.shape)
            yield pair._replace(shapes=shapes, size=math.inf)
        elif _is_first_input_of_model(pair) and _are_other_samples(first, second):
            whole = [(sum(value.shape[0] for value in run), *run[0].shape[1:]) for run in (first, second)]
            yield pair._replace(shapes=(whole[0], whole[1]), size=math.inf)


def _is_first_input_of_model(pair: ValuePair) -> bool:
    call = pair.calls[0]
    return pair.side == "inputs" and pair.position == 0 and call.parent is None and call.raw.grad_enabled


def _paired_positions(ours: list[LoadedValue], theirs: list[LoadedValue]) -> dict[int, int]:
    """Pair two calls' values by their type and last axis. Equally many that do not match so are paired in order."""
    our_keys, their_keys = (
        [(value.kind == "integer", _last_axis(value.shape)) for value in run] for run in (ours, theirs)
    )
    if len(our_keys) == len(their_keys) and sorted(our_keys) != sorted(their_keys):
        return {position: position for position in range(len(our_keys))}
    return pair_up([(our_keys, their_keys)])


def _call_by_call(
    template: ValuePair, calls: list[tuple[LoadedCall, LoadedCall]], ours: list[LoadedValue], theirs: list[LoadedValue]
) -> Iterator[ValuePair]:
    """Compare one input or output in each pair of calls. Those that the record conceals are compared as one sum."""
    unordered = _pooled(ours, theirs)[0]
    concealed = []
    for both_calls, a, b in zip(calls, ours, theirs):
        pair = template._replace(calls=both_calls, shapes=(a.shape, b.shape))
        if a.form == b.form == "own":
            x, y = a.sketch[_ELEMENTS], b.sketch[_ELEMENTS]
            size = _relative(x, y, a.sketch[-1], b.sketch[-1])
            yield pair._replace(size=size, factor=factor(x, y), unordered=unordered)
        else:
            concealed.append((pair, a, b))
    if concealed:
        yield from _of_sums(concealed[0][0], [a for _, a, _ in concealed], [b for _, _, b in concealed])


def _unordered(pair: ValuePair) -> ValuePair:
    """Return the pair with the size that ignores the order of the samples, where that is known."""
    return pair if pair.unordered is None else pair._replace(size=pair.unordered, factor=None)


class ForwardComparison:
    """All inputs and outputs that the two runs have in common in one step are compared, in the order of run A."""

    def __init__(self, a: Update, b: Update, renamed: dict[str, str]) -> None:
        self.is_split_alike = len(a.rank_steps) == len(b.rank_steps) and len(a.passes) == len(b.passes)
        """This is true if both runs have equally many ranks and backward passes in the step."""
        pairs: list[ValuePair] = []
        labels: list[ValuePair] = []
        for ours, theirs in _paired_modules(a, b, renamed):
            if ours[0].info.kind == fmt.LABELS:
                labels += _value_pairs(ours, theirs, "inputs", self.is_split_alike)
            elif (  # calls without autograd, such as a rollout's, count only if both runs made equally many
                ours[0].raw.grad_enabled
                or len(ours) * len(b.passes) == len(theirs) * len(a.passes)
                or not self.is_split_alike
            ):
                pairs += _value_pairs(ours, theirs, "inputs", self.is_split_alike)
                pairs += _value_pairs(ours, theirs, "outputs", self.is_split_alike)
        pairs.sort(key=lambda pair: (pair.calls[0].times[pair.side], not pair.shapes[0], pair.position))
        data = [pair for pair in pairs if pair.is_data and pair.calls[0].raw.grad_enabled]
        tolerance = FORWARD_SHARE * GRADIENT["float32"]
        self.is_reordered = any(pair.size > tolerance for pair in data) and all(
            (pair.size if pair.unordered is None else pair.unordered) <= tolerance for pair in data
        )
        """This is true if the batches hold the same samples in another order. All sizes then ignore the order."""
        if self.is_reordered:
            pairs, labels = list(map(_unordered, pairs)), list(map(_unordered, labels))
        self.value_pairs = _with_digests_resolved(pairs)
        self._labels = labels

    def other_labels(self, tolerance: float) -> ValuePair | None:
        """Give the first labels that differ. Those of another shape may be the same ones, picked out by a mask."""
        for pair in self._labels:
            is_unsure = pair.is_by_digest and pair.kind != "integer" and bool(self.largest)  # rounding changes it
            if (1e-6 if pair.kind == "integer" else tolerance) < pair.size < math.inf and not is_unsure:
                return pair
        return None

    @property
    def last_output(self) -> ValuePair | None:
        """Give the last output of an outermost call that has the same shape in both runs."""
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

        With `is_loss_same`, a difference that has vanished by the last value is passed over.
        """
        same: set[int] = set()
        last = next((pair for pair in reversed(self.value_pairs) if pair.calls[0].raw.grad_enabled), None)
        for pair in self.value_pairs:
            if pair.size > (1e-6 if pair.kind == "integer" and pair.is_data else tolerance):
                # A refactor may move a factor or a transpose across a module's border, to no effect.
                if not (is_loss_same and last and last.size < min(tolerance, pair.size / 1000)):
                    return pair, len(same - {id(pair.calls[0])})
            elif pair.side == "outputs":
                same.add(id(pair.calls[0]))
        return None

    def order(self) -> dict[str, int]:
        """Return, by name, when each module of run A first returned. A higher number is nearer to the loss."""
        ends = (pair.calls[0] for pair in reversed(self.value_pairs) if pair.calls[0].raw.grad_enabled)
        return {call.info.name: call.times["outputs"] for call in ends}

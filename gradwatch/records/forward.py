"""Where the gradients differ, this module finds the first module input or output that does."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from gradwatch.records import format as fmt
from gradwatch.records.matching import pair_up, within_model
from gradwatch.records.runs import Floats, Update, norms, sketches
from gradwatch.records.tolerance import FORWARD_SHARE, GRADIENT, distances, factor

_EXACT, _POOLED = slice(fmt.CALL_BUCKETS), slice(fmt.CALL_BUCKETS, -1)
_Side = Literal["inputs", "outputs"]


@dataclass
class LoadedCall:
    info: fmt.ModuleInfo
    line: fmt.Line
    raw: fmt.Call
    rows: Floats
    parent: LoadedCall | None = None
    times: dict[_Side, int] = field(default_factory=dict)


class Value(NamedTuple):
    shape: tuple[int, ...]
    kind: str
    sketch: Floats
    form: str
    digests: tuple[int, int] | None


class Event(NamedTuple):
    """This is one input or output that both runs have."""

    calls: tuple[LoadedCall, LoadedCall]
    side: _Side
    position: int
    kind: str
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    size: float
    """The size is infinite where the shapes differ, or only one has a NaN."""
    factor: float | None = None
    is_pooled: bool = False
    unordered: float | None = None
    """This is the size with the order of the rows ignored."""
    is_by_digest: bool = False
    """Then only equal or unequal is known, and the sizes are stand-ins."""

    @property
    def keyword(self) -> str:
        """Give the name under which run A gave this input, or "" if it has none."""
        raw = self.calls[0].raw
        index = self.position - len(raw.inputs) + len(raw.keywords)
        return raw.keywords[index] if self.side == "inputs" and 0 <= index < len(raw.keywords) else ""

    @property
    def is_data(self) -> bool:
        return self.side == "inputs" and self.calls[0].parent is None and self.kind != "graph"


def _calls(update: Update) -> dict[tuple[str, bool], list[LoadedCall]]:
    """Group the calls by the module's name and whether autograd was on, with the ranks one after another."""
    found: dict[tuple[str, bool], list[LoadedCall]] = {}
    for file, step in update.parts:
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
            found.setdefault((call.info.name, call.raw.tracks), []).append(call)
    for calls in found.values():  # a wrapper, such as DDP, is no part of the model
        for call in calls:
            if call.parent and call.parent.info.kind in ("DistributedDataParallel", "DataParallel"):
                call.parent = call.parent.parent
    return found


def _values(call: LoadedCall, side: _Side) -> list[Value]:
    return [
        Value(value.shape, value.kind, call.rows[value.row], value.form, value.digests)
        for value in getattr(call.raw, side)
    ]


def _paired_modules(
    a: Update, b: Update, renamed: dict[str, str]
) -> Iterator[tuple[list[LoadedCall], list[LoadedCall]]]:
    """`renamed` gives B's name for each of A's modules that holds a matched tensor."""
    ours, theirs = _calls(a), _calls(b)

    def form(calls: list[LoadedCall]) -> object:
        return calls[0].raw.tracks, [value.shape[1:][-1:] for value in calls[0].raw.outputs[:1]]

    known = {(renamed[name], tracks) for name, tracks in ours if name in renamed}
    holders = [(renamed[name], tracks) if name in renamed else (0, name, tracks) for name, tracks in ours]
    keys = [
        (holders, [key if key in known else (1, *key) for key in theirs]),
        *(
            tuple([(key(name, calls), repr(form(calls))) for (name, _), calls in run.items()] for run in (ours, theirs))
            for key in (
                lambda name, calls: (name, calls[0].info.kind),
                lambda name, calls: (within_model(name), calls[0].info.kind),
                lambda name, calls: within_model(name) or name,
                lambda name, calls: calls[0].info.kind,
            )
        ),
    ]
    left, right = list(ours.values()), list(theirs.values())
    for first, other in pair_up(keys).items():  # type: ignore[arg-type]
        yield left[first], right[other]


def _relative(a: Floats, b: Floats, *norms_: float) -> float:
    distance = float(distances(a, b))
    return distance and (distance / max(float(norms(a)), float(norms(b)), *norms_) if distance < math.inf else distance)


def _pooled(a: list[Value], b: list[Value]) -> tuple[float, float | None]:
    """The difference whatever the order of the rows, and however they are split."""
    norm, other = (math.hypot(*(value.sketch[-1] for value in run)) for run in (a, b))
    size = _relative(np.array([norm]), np.array([other]))
    if a[0].shape[1:][-1:] != b[0].shape[1:][-1:]:
        return size, None
    first, second = (np.sum([value.sketch[_POOLED] for value in run], 0) for run in (a, b))
    return max(size, _relative(first, second, norm, other)), factor(first, second)


def _digests(values: list[Value]) -> list[int] | None:
    """Give the sums of the ordered and of the unordered digests, if each value has them."""
    known = [value.digests for value in values if value.digests]
    return [sum(part) % fmt.DIGESTS for part in zip(*known)] if len(known) == len(values) else None


def _has_hidden(*runs: list[Value]) -> bool:
    return any(value.form == "hidden" for run in runs for value in run)


def _of_sums(event: Event, a: list[Value], b: list[Value]) -> Iterator[Event]:
    """Fill in the sizes from all of a step's values at one place. Nothing is known if one run lacks the digests."""
    if not _has_hidden(a, b):
        unordered, times = _pooled(a, b)
        if event.is_pooled:
            yield event._replace(size=unordered, factor=times)
        else:
            x, y = (np.sum([value.sketch[_EXACT] for value in run], 0) for run in (a, b))
            size = _relative(x, y, *(math.hypot(*(value.sketch[-1] for value in run)) for run in (a, b)))
            yield event._replace(size=size, factor=factor(x, y), unordered=unordered)
    elif (ours := _digests(a)) and (theirs := _digests(b)) and a[0].shape[1:][-1:] == b[0].shape[1:][-1:]:
        size, unordered = (float(first != other) for first, other in zip(ours, theirs))
        yield event._replace(size=unordered if event.is_pooled else size, unordered=unordered, is_by_digest=True)


def _settled(events: list[Event]) -> list[Event]:
    """Rounding changes the digest of floats too. So a batch counts as differing by as much as the next sketch does,
    and of any other such value nothing is said."""
    settled: list[Event] = []
    following: dict[bool, float] = {}
    for event in reversed(events):
        tracks = event.calls[0].raw.tracks
        if not event.is_by_digest:
            following[tracks] = event.size
        elif event.size and event.kind != "integer":
            if not event.is_data:
                continue
            event = event._replace(size=following.get(tracks, 1.0))
        settled.append(event)
    return settled[::-1]


def _are_other_samples(a: list[Value], b: list[Value]) -> bool:
    """Of batches that differ in size: are they neither padded otherwise, nor copies of one another?"""
    if len({value.shape[1:] for value in (*a, *b)}) > 1 or not all(value.shape for value in (*a, *b)):
        return False
    if _has_hidden(a, b):
        ours, theirs, rows = _digests(a), _digests(b), [sum(value.shape[0] for value in run) for run in (a, b)]
        return bool(ours and theirs and (ours[1] * rows[1] - theirs[1] * rows[0]) % fmt.DIGESTS)
    means = (np.sum([call.sketch[_POOLED] for call in run], 0) / sum(call.shape[0] for call in run) for run in (a, b))
    return _relative(next(means), next(means)) > 1e-3


def _events(a: list[LoadedCall], b: list[LoadedCall], side: _Side, is_split_alike: bool) -> Iterator[Event]:
    ours, theirs = [_values(call, side) for call in a], [_values(call, side) for call in b]
    if len(set(map(len, ours))) > 1 or len(set(map(len, theirs))) > 1:  # as when a cell's first call has no state
        if len(a) == len(b) and is_split_alike:
            for our_side, other in zip(a, b):
                # One call's share of a sum can be held only against a like share.
                if [value.form for value in _values(our_side, side)] == [value.form for value in _values(other, side)]:
                    yield from _events([our_side], [other], side, True)
        return
    forms = [[(value.kind == "integer", value.shape[1:][-1:]) for value in run[0]] for run in (ours, theirs)]
    is_same_count = len(forms[0]) == len(forms[1]) and sorted(forms[0]) != sorted(forms[1])
    for i, j in zip(*[range(len(forms[0]))] * 2) if is_same_count else pair_up([(forms[0], forms[1])]).items():
        first, second = [values[i] for values in ours], [values[j] for values in theirs]
        counts = [sum(math.prod(value.shape) for value in run) for run in (first, second)]
        about = side, i, first[0].kind
        if [value.shape for value in first] == [value.shape for value in second] and is_split_alike:
            unordered = _pooled(first, second)[0]
            summed = []
            for calls, our_side, other in zip(zip(a, b), first, second):
                event = Event(calls, *about, (our_side.shape, other.shape), 0.0)
                if our_side.form == other.form == "own":
                    x, y = our_side.sketch[_EXACT], other.sketch[_EXACT]
                    size = _relative(x, y, our_side.sketch[-1], other.sketch[-1])
                    yield event._replace(size=size, factor=factor(x, y), unordered=unordered)
                else:
                    summed.append((event, our_side, other))
            if summed:
                yield from _of_sums(summed[0][0], [entry[1] for entry in summed], [entry[2] for entry in summed])
        elif counts[0] == counts[1]:
            event = Event((a[0], b[0]), *about, (first[0].shape, second[0].shape), 0.0, is_pooled=True)
            yield from _of_sums(event, first, second)
        elif len(a) == len(b) and is_split_alike and a[0].raw.tracks:
            shapes = next(
                (our_side.shape, other.shape) for our_side, other in zip(first, second) if our_side.shape != other.shape
            )
            yield Event((a[0], b[0]), *about, shapes, math.inf)
        elif (side, i, a[0].parent) == ("inputs", 0, None) and a[0].raw.tracks and _are_other_samples(first, second):
            whole = [(sum(value.shape[0] for value in run), *run[0].shape[1:]) for run in (first, second)]
            yield Event((a[0], b[0]), *about, (whole[0], whole[1]), math.inf)


def _unordered(event: Event) -> Event:
    return event if event.unordered is None else event._replace(size=event.unordered, factor=None)


class Forward:
    """This holds the inputs and outputs that the two runs have in common in one step, in the order of run A."""

    def __init__(self, a: Update, b: Update, renamed: dict[str, str]) -> None:
        self.is_split_alike = len(a.parts) == len(b.parts) and len(a.passes) == len(b.passes)
        events: list[Event] = []
        labels: list[Event] = []
        for ours, theirs in _paired_modules(a, b, renamed):
            if ours[0].info.kind == fmt.LABELS:
                labels += _events(ours, theirs, "inputs", self.is_split_alike)
            elif (
                ours[0].raw.tracks
                or len(ours) * len(b.passes) == len(theirs) * len(a.passes)
                or not self.is_split_alike
            ):
                events += _events(ours, theirs, "inputs", self.is_split_alike)
                events += _events(ours, theirs, "outputs", self.is_split_alike)
        events.sort(key=lambda event: (event.calls[0].times[event.side], not event.shapes[0], event.position))
        data = [event for event in events if event.is_data and event.calls[0].raw.tracks]
        tolerance = FORWARD_SHARE * GRADIENT["float32"]
        self.is_reordered = any(event.size > tolerance for event in data) and all(
            (event.size if event.unordered is None else event.unordered) <= tolerance for event in data
        )
        if self.is_reordered:
            events, labels = list(map(_unordered, events)), list(map(_unordered, labels))
        self.events = _settled(events)
        self._labels = labels

    def other_labels(self, tolerance: float) -> Event | None:
        """Give the first labels that differ. Those of another shape may be the same ones, picked out by a mask."""
        for event in self._labels:
            is_unsure = event.is_by_digest and event.kind != "integer" and bool(self.largest)  # rounding changes it
            if (1e-6 if event.kind == "integer" else tolerance) < event.size < math.inf and not is_unsure:
                return event
        return None

    @property
    def last_output(self) -> Event | None:
        """Give the last output of an outermost call that has the same shape in both runs."""
        outputs = (event for event in reversed(self.events) if event.side == "outputs" and event.calls[0].raw.tracks)
        return next((event for event in outputs if not event.calls[0].parent and len(set(event.shapes)) == 1), None)

    @property
    def largest(self) -> float | None:
        """Give the largest difference in the tracked calls, or `None` if none could be compared."""
        return max((event.size for event in self.events if event.calls[0].raw.tracks), default=None)

    def first(self, tolerance: float, is_loss_same: bool) -> tuple[Event, int] | None:
        """Give the first value that differs, and how many calls have ended the same way before it."""
        same: set[int] = set()
        last = next((event for event in reversed(self.events) if event.calls[0].raw.tracks), None)
        for event in self.events:
            if event.size > (1e-6 if event.kind == "integer" and event.is_data else tolerance):
                # A refactor may move a factor or a transpose across a module's border, to no effect.
                if not (is_loss_same and last and last.size < min(tolerance, event.size / 1000)):
                    return event, len(same - {id(event.calls[0])})
            elif event.side == "outputs":
                same.add(id(event.calls[0]))
        return None

    def order(self) -> dict[str, int]:
        """When each module of run A was first left."""
        ends = (event.calls[0] for event in reversed(self.events) if event.calls[0].raw.tracks)
        return {call.info.name: call.times["outputs"] for call in ends}

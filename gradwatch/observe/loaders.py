"""This module remembers the latest batches from each `DataLoader`, and works out which of them a backward pass was made
on. The report's account of a loss spike or a NaN, `--capture` and the data checks of `gradwatch check` need that.

A loop may fetch several batches before its passes, as `Trainer` does under accumulation, and it may read ahead, as
Accelerate does. The batches that are fetched with no pass between them form a *burst*. A first burst that is longer
than the second suggests reading ahead, but a loop that peeks at one batch and drops it looks the same. So the probe in
`probes/read_ahead.py` then tests that guess against the data that a pass has really used.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.data import Subset, default_collate

from gradwatch.model.bounded import BoundedDict
from gradwatch.model.events import PassNumber
from gradwatch.model.subjects import Site
from gradwatch.model.weak import WeakTable
from gradwatch.observe import containers, private, reading, values
from gradwatch.observe.naming.sites import site_of

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_MOST_BATCHES = 128
_MOST_TENSORS = 16
_MOST_STREAMS = 8
_MOST_AHEAD = 2
"""A first burst that is longer by more than this is not taken for reading ahead."""
_BURSTS_COUNTED = 3
"""The guess compares the first two bursts, and the second is complete once the third has begun."""
_MOST_SITES = 256
_LARGEST_COPY = 1 << 18
"""A tensor of up to this many bytes is copied."""
_MOST_COPIED = 1 << 24
"""The copies of all the batches take at most this many bytes."""


@dataclass(eq=False, slots=True)
class ReadAhead:
    """This is the number of batches that a loop fetches before it needs them. Streams from one line share it."""

    count: int = 0
    is_confirmed: bool = False
    """This is true once the data of a backward pass has confirmed the count."""


@dataclass(eq=False)
class Stream:
    """A stream is one iteration over a loader, such as an epoch."""

    subsets: list[Sequence[int]]
    """This holds the indices of each `Subset` between the loader and the data set, outermost first."""
    dataset_name: str
    site: Site
    """This is the line that fetched its first batch."""
    keeps_order: bool
    """This is true if its `collate_fn` is PyTorch's, which leaves the samples in the sampler's order."""
    read_ahead: ReadAhead
    bursts: list[int] = field(default_factory=list)
    """This holds the lengths of the first three bursts."""
    fetched_after: PassNumber = -1
    """This many backward passes had begun at its latest fetch."""
    count: int = 0
    """This is the number of its fetches so far."""


@dataclass(eq=False, slots=True)
class Batch:
    """This is what is kept of one batch that a loader has yielded."""

    stream: Stream
    number: int
    """This is its index in its stream, from 0."""
    fetched_after: PassNumber
    """This many backward passes had begun by then."""
    indices: Any
    """This is what the sampler gave for it, or `None` for an iterable data set."""
    tensors: list[tuple[tuple[object, ...], Tensor]] = field(default_factory=list)
    """These are copies of its small tensors, and for a short while the large ones themselves, each with its keys."""
    versions: list[int] = field(default_factory=list)
    """This has the `_version` of each of those tensors at the time of the fetch."""
    is_whole: bool = True
    """This is true while `tensors` has every tensor that was found in the batch."""
    copied_bytes: int = 0
    is_end: bool = False
    """This is true if it is no batch, but stands for the fetch that raised `StopIteration`."""

    def is_unchanged(self) -> bool:
        """Return whether the tensors that it still holds are as the loader gave them."""
        return private.versions([tensor for _, tensor in self.tensors]) == self.versions

    def sample_numbers(self) -> list[int] | None:
        """Return the indices of its samples in the data set below any `Subset`, or `None` where they are no numbers."""
        numbers = integers(self.indices)
        for indices in self.stream.subsets:
            numbers = numbers and integers([indices[number] for number in numbers])
        return numbers


def integers(indices: Any) -> list[int] | None:
    """Return a sampler's index, or its list of them, as Python integers, or `None` if they are not all integers."""
    if isinstance(indices, Tensor):
        indices = reading.array(indices)
    items = indices.tolist() if hasattr(indices, "tolist") else indices
    items = items if isinstance(items, list | tuple | range) else [items]
    items = [reading.array(item).tolist() if isinstance(item, Tensor) else item for item in items]
    return [int(item) for item in items] if all(hasattr(item, "__index__") for item in items) else None


class Loaders:
    """The wrappers in `hooks/loaders.py` pass each batch to this class, which keeps the latest ones."""

    def __init__(self, observer: Observer) -> None:
        self.batches: deque[Batch] = deque()
        self.listeners: list[Callable[[Batch, object, Any], None]] = []
        """Each is called after every fetch with the `Batch`, the data that the loader yielded, and its iterator."""
        self.on_read_ahead: Callable[[Stream], None] = lambda stream: None
        """This is called once for each line whose loop seems to read ahead."""
        self._observer = observer
        self._streams = WeakTable[Any, Stream]()
        self._read_ahead = BoundedDict[Site, ReadAhead](_MOST_SITES)
        self._with_large: deque[Batch] = deque()
        self._copied_bytes = 0
        reading.never_free_in_child(self)

    def fetched(self, iterator: Any, indices: Any, data: object, frame: FrameType, is_end: bool) -> None:
        """Take note of the batch `data`, or with `is_end` of the fetch that raised `StopIteration`."""
        stream = self._streams.get(iterator)
        passes = self._observer.pass_count
        # With `persistent_workers`, one iterator serves every epoch.
        if stream is None or (private.batches_yielded(iterator) == 1 and not is_end):
            stream = self._streams[iterator] = self._open(iterator, site_of(frame))
        if len(stream.bursts) < _BURSTS_COUNTED:
            self._count_burst(stream, passes)
        batch = Batch(stream, stream.count, passes, indices, is_end=is_end)
        stream.count += 1
        stream.fetched_after = passes
        self._keep_tensors(batch, data)
        self.batches.append(batch)
        while len(self.batches) > _MOST_BATCHES or (self._copied_bytes > _MOST_COPIED and len(self.batches) > 2):
            self._copied_bytes -= self.batches.popleft().copied_bytes
        for listener in self.listeners:
            listener(batch, data, iterator)

    def _open(self, iterator: Any, site: Site) -> Stream:
        dataset, collate = private.loader_parts(iterator)
        subsets = []
        while type(dataset) is Subset:
            subsets.append(dataset.indices)
            dataset = dataset.dataset
        keeps_order = collate in (default_collate, torch.utils.data.default_convert)
        return Stream(subsets, type(dataset).__name__, site, keeps_order, self._read_ahead.get(site) or ReadAhead())

    def _count_burst(self, stream: Stream, passes: PassNumber) -> None:
        """Add a fetch to the stream's first bursts, and guess from those how far its loop reads ahead."""
        if passes != stream.fetched_after:
            stream.bursts.append(0)
        stream.bursts[-1] += 1
        if len(stream.bursts) >= 2 and stream.site not in self._read_ahead:
            extra = stream.bursts[0] - stream.bursts[1]
            stream.read_ahead.count = extra if 0 <= extra <= _MOST_AHEAD else 0
            if len(stream.bursts) == _BURSTS_COUNTED:
                self._read_ahead[stream.site] = stream.read_ahead
                if stream.read_ahead.count:
                    self.on_read_ahead(stream)

    def _keep_tensors(self, batch: Batch, data: object) -> None:
        """Put the tensors of `data` into `batch.tensors`.

        A small one is copied, so that the workers' shared memory can be freed. A large one on the CPU is referenced
        until its pass has been judged. A large one on another device is left out.
        """
        if private.is_intercepted():
            batch.is_whole = False
            return
        has_large = False
        for path, tensor in containers.tensors_in(data, _MOST_TENSORS):
            is_usable = len(batch.tensors) < _MOST_TENSORS and values.is_ordinary(tensor) and not tensor.is_meta
            if is_usable and tensor.nbytes <= _LARGEST_COPY:
                batch.tensors.append((path, (tensor.detach() if tensor.requires_grad else tensor).clone()))
                batch.copied_bytes += tensor.nbytes
            elif is_usable and reading.is_on_host(tensor):
                batch.tensors.append((path, tensor.detach()))
                has_large = True
            else:
                batch.is_whole = False
        batch.versions = private.versions([tensor for _, tensor in batch.tensors])
        self._copied_bytes += batch.copied_bytes
        if has_large:
            self._with_large.append(batch)
        most_with_large = 1 + batch.stream.read_ahead.count
        if self._observer.queue.waiting:  # a loss from a GPU arrives during the next fetch, or a little later
            most_with_large += 2
        while len(self._with_large) > most_with_large:
            _drop_large_tensors(self._with_large.popleft())

    def used_by(self, passes: Sequence[PassNumber], ahead: Mapping[Stream, int] | None = None) -> list[Batch]:
        """Return the batches that these backward passes were made on, as far as they are remembered.

        `ahead` overrides the read-ahead count of some streams.
        """
        return list(dict.fromkeys(batch for number in passes for batch in self._used_by_pass(number, ahead or {})))

    def possibly_used_by(self, passes: Sequence[PassNumber]) -> list[Batch]:
        """Return what `used_by` does, and also the batches that were used instead if an unconfirmed read-ahead count is
        too high."""
        batches = self.used_by(passes)
        for stream in {batch.stream for batch in batches if not batch.stream.read_ahead.is_confirmed}:
            for count in range(stream.read_ahead.count):
                batches += self.used_by(passes, {stream: count})
        return list(dict.fromkeys(batches))

    def _used_by_pass(self, number: PassNumber, ahead: Mapping[Stream, int]) -> list[Batch]:
        """Return the batches of the pass `number`, from the last burst before it, shifted back by each stream's
        read-ahead.

        If the loop makes one pass for each batch of a burst, the pass gets the batch at its own position. Otherwise it
        gets them all.
        """
        earlier = [batch for batch in self.batches if batch.fetched_after < number]
        if not earlier:
            return []
        latest_at = earlier[-1].fetched_after
        previous_at = max((batch.fetched_after for batch in earlier if batch.fetched_after < latest_at), default=None)
        latest = [batch for batch in earlier if batch.fetched_after == latest_at]
        previous = [batch for batch in earlier if batch.fetched_after == previous_at]
        passes_per_burst = 0 if previous_at is None else latest_at - previous_at
        turn = number - latest_at - 1  # 0 for the first pass after the latest burst
        batches: list[Batch] = []
        for stream in _feeding_streams(latest, previous):
            count = ahead.get(stream, stream.read_ahead.count)
            wanted_numbers = {batch.number - count for batch in latest if batch.stream is stream}
            used = [
                batch
                for batch in earlier
                if batch.stream is stream and batch.number in wanted_numbers and not batch.is_end
            ]
            # A burst that is longer than the one before it begins with batches that the loop has skipped.
            usual_length = sum(batch.stream is stream and batch.number >= count for batch in previous)
            if usual_length:
                used = used[-usual_length:]
            has_one_for_each_pass = (usual_length or len(used)) == passes_per_burst and turn < len(used)
            batches = (used[turn : turn + 1] if has_one_for_each_pass else used) + batches
        return batches


def _feeding_streams(latest: list[Batch], previous: list[Batch]) -> list[Stream]:
    """From the last two bursts, return the streams that feed the next pass, the most recently fetched first."""
    last = latest[-1]
    # The loader that was asked last feeds the pass, and so does any that is asked every time, as in a `zip`.
    sites = {last.stream.site} | {batch.stream.site for batch in previous}
    streams = dict.fromkeys(batch.stream for batch in reversed(latest) if batch.stream.site in sites)
    # But a loader that has just run out, with no pass since its batches, was an evaluation's.
    has_evaluation_ended = last.is_end and not last.stream.read_ahead.count and last.number and len(latest) > 1
    return list(islice(streams, 1 if has_evaluation_ended else 0, _MOST_STREAMS))


def _drop_large_tensors(batch: Batch) -> None:
    kept = [at for at, (_, tensor) in enumerate(batch.tensors) if tensor.nbytes <= _LARGEST_COPY]
    batch.tensors = [batch.tensors[at] for at in kept]
    batch.versions = [batch.versions[at] for at in kept]
    batch.is_whole = False

"""This module remembers the latest batches from each `DataLoader`, and works out which of them a backward pass was made
on.

A loop may fetch several batches before its passes, as `Trainer` does under accumulation, and may read one batch ahead,
as Accelerate does. The batches that are fetched with no pass between them form a burst. A loop that reads ahead shows
itself by a first burst that is longer than the second.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.data import Subset, default_collate

from gradwatch.model.subjects import Site
from gradwatch.observe import containers, private, reading, values
from gradwatch.observe.naming.sites import site_of
from gradwatch.observe.weak import WeakTable

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_MOST_BATCHES, _MOST_TENSORS, _MOST_STREAMS, _MOST_AHEAD = 128, 16, 8, 2
_LARGEST_COPY, _MOST_COPIED = 1 << 18, 1 << 24
"""A tensor of up to so many bytes is copied, and the copies of all the batches take at most so many."""


@dataclass(eq=False)
class Stream:
    """This is one pass over a loader."""

    subsets: list[Sequence[int]]
    """This holds the indices of each `Subset` between the loader and the data set, outermost first."""
    dataset_name: str
    site: Site
    keeps_order: bool
    ahead: int = 0
    """This tells how many batches the loop fetches before it needs them."""
    bursts: list[int] = field(default_factory=list)
    """This holds the lengths of the first three bursts."""
    fetched_after: int = -1
    count: int = 0


@dataclass(eq=False, slots=True)
class Batch:
    stream: Stream
    number: int
    """This is its place in its stream, from 0."""
    fetched_after: int
    """How many backward passes had begun by then."""
    indices: Any
    """This is what the sampler gave for it; `None` for an iterable data set."""
    tensors: list[tuple[tuple[object, ...], Tensor]] = field(default_factory=list)
    """These are copies of its small tensors, and for a short while the large ones themselves."""
    versions: list[int] = field(default_factory=list)
    is_whole: bool = True
    size: int = 0
    is_end: bool = False
    """This tells whether it stands for the fetch that found the loader empty."""

    def is_unchanged(self) -> bool:
        """Tell whether the tensors that it still holds are as the loader gave them."""
        return private.versions([tensor for _, tensor in self.tensors]) == self.versions

    def sample_numbers(self) -> list[int] | None:
        """Give the indices of its samples in the data set below any `Subset`, or `None` where they are no numbers."""
        numbers = integers(self.indices)
        for indices in self.stream.subsets:
            numbers = numbers and integers([indices[number] for number in numbers])
        return numbers


def integers(given: Any) -> list[int] | None:
    """Give a sampler's index, or its list of them, as Python integers."""
    if isinstance(given, Tensor):
        given = reading.array(given)
    items = given.tolist() if hasattr(given, "tolist") else given
    items = items if isinstance(items, list | tuple | range) else [items]
    items = [reading.array(item).tolist() if isinstance(item, Tensor) else item for item in items]
    return [int(item) for item in items] if all(hasattr(item, "__index__") for item in items) else None


class Loaders:
    def __init__(self, observer: Observer) -> None:
        self.batches: deque[Batch] = deque()
        self.listeners: list[Callable[[Batch, object, Any], None]] = []
        """Each hears of every fetch, with what the loader gave and its iterator."""
        self._observer = observer
        self._streams = WeakTable[Stream]()
        self._ahead: dict[Site, int] = {}
        self._with_large: deque[Batch] = deque()
        self._copied = 0
        reading.never_free_in_child(self)

    def fetched(self, iterator: Any, indices: Any, data: object, frame: FrameType, is_end: bool) -> None:
        stream, passes = self._streams.get(iterator), self._observer.pass_count
        if stream is None or (private.batches_yielded(iterator) == 1 and not is_end):  # workers may persist
            stream = self._streams.put(iterator, self._open(iterator, site_of(frame)))
        if len(stream.bursts) < 3:
            self._count_burst(stream, passes)
        batch = Batch(stream, stream.count, passes, indices, is_end=is_end)
        stream.count, stream.fetched_after = stream.count + 1, passes
        self._keep_tensors(batch, data)
        self.batches.append(batch)
        while len(self.batches) > _MOST_BATCHES or (self._copied > _MOST_COPIED and len(self.batches) > 2):
            self._copied -= self.batches.popleft().size
        for listener in self.listeners:
            listener(batch, data, iterator)

    def _open(self, iterator: Any, site: Site) -> Stream:
        dataset, collate = private.loader_parts(iterator)
        subsets = []
        while type(dataset) is Subset:
            subsets.append(dataset.indices)
            dataset = dataset.dataset
        keeps_order = collate in (default_collate, torch.utils.data.default_convert)
        return Stream(subsets, type(dataset).__name__, site, keeps_order, self._ahead.get(site, 0))

    def _count_burst(self, stream: Stream, passes: int) -> None:
        if passes != stream.fetched_after:
            stream.bursts.append(0)
        stream.bursts[-1] += 1
        if len(stream.bursts) >= 2 and stream.site not in self._ahead:
            ahead = stream.bursts[0] - stream.bursts[1]
            stream.ahead = ahead if 0 <= ahead <= _MOST_AHEAD else 0
            if len(stream.bursts) == 3 and len(self._ahead) < 256:
                self._ahead[stream.site] = stream.ahead

    def _keep_tensors(self, batch: Batch, data: object) -> None:
        """Copy what is small, which frees the workers' shared memory. A large tensor on the host is only borrowed."""
        if private.is_intercepted():
            batch.is_whole = False
            return
        has_large = False
        for path, tensor in containers.tensors_in(data, _MOST_TENSORS):
            is_small = values.is_ordinary(tensor) and tensor.nbytes <= _LARGEST_COPY
            if len(batch.tensors) < _MOST_TENSORS and is_small and not tensor.is_meta:
                batch.tensors.append((path, (tensor.detach() if tensor.requires_grad else tensor).clone()))
                batch.size += tensor.nbytes
            elif len(batch.tensors) < _MOST_TENSORS and values.is_ordinary(tensor) and tensor.is_cpu:
                batch.tensors.append((path, tensor.detach()))
                has_large = True
            else:
                batch.is_whole = False
        batch.versions = private.versions([tensor for _, tensor in batch.tensors])
        self._copied += batch.size
        if has_large:
            self._with_large.append(batch)
        # On a device the verdict on a pass comes while the next batch is being fetched, or a little later.
        while len(self._with_large) > 1 + batch.stream.ahead + 2 * bool(self._observer.queue.waiting):
            self._return_large(self._with_large.popleft())

    def _return_large(self, batch: Batch) -> None:
        kept = [at for at, (_, tensor) in enumerate(batch.tensors) if tensor.nbytes <= _LARGEST_COPY]
        batch.tensors, batch.versions = [batch.tensors[at] for at in kept], [batch.versions[at] for at in kept]
        batch.is_whole = False

    def behind(self, passes: Sequence[int]) -> list[Batch]:
        """Give the batches that these backward passes were made on, as far as they are remembered."""
        return list(dict.fromkeys(batch for number in passes for batch in self._behind(number)))

    def _behind(self, number: int) -> list[Batch]:
        earlier = [batch for batch in self.batches if batch.fetched_after < number]
        moments = sorted({batch.fetched_after for batch in earlier})[-2:]
        if not moments:
            return []
        latest, before = ([batch for batch in earlier if batch.fetched_after == at] for at in (moments[-1], moments[0]))
        before = before if len(moments) == 2 else []
        # The loader that was asked last feeds this pass, and so does any that is asked every time, as in a `zip`.
        sites = {latest[-1].stream.site} | {batch.stream.site for batch in before}
        streams = dict.fromkeys(batch.stream for batch in reversed(latest) if batch.stream.site in sites)
        if latest[-1].is_end and not latest[-1].stream.ahead and latest[-1].number and len(latest) > 1:
            streams = dict.fromkeys(list(streams)[1:])  # an evaluation has just ended
        found: list[Batch] = []
        for stream in islice(streams, _MOST_STREAMS):
            burst = [batch.number - stream.ahead for batch in latest if batch.stream is stream]
            usual = sum(batch.stream is stream and batch.number >= stream.ahead for batch in before)
            used = [batch for batch in earlier if batch.stream is stream and batch.number in burst and not batch.is_end]
            used, turn = used[-usual:], number - moments[-1] - 1
            is_one_each = (usual or len(used)) == moments[-1] - moments[0] and turn < len(used)
            found = (used[turn : turn + 1] if is_one_each else used) + found
        return found

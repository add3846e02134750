"""This module collects events that are found one leaf at a time, and sends them in groups.

A *leaf* is a tensor to which backward gives a `.grad`. A loop such as `for p in params: p -= lr * p.grad` does the same
to every leaf, and one event for all of them costs far less than one for each. So `changes.py`, `accesses.py` and
`steps.py` add events here with an empty `leaves` field. `flush` then sends each event once for all the leaves that have
the same list of events. They go to the *ledger*, which counts passes, clears and updates for the rules.

Some events depend on tensors' values, which may arrive late from a device. Those values are requested through
`zero_tests` and `digests`, and the events wait for them in the observer's queue, so that the program does not.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from msgspec.structs import replace

from gradwatch.model import events as ev
from gradwatch.observe import reading
from gradwatch.observe.reading import Pending
from gradwatch.observe.tracking.batched_reads import BatchedReads, read_digests
from gradwatch.observe.tracking.leaves import TrackedLeaf, leaves_of
from gradwatch.observe.watch import OUT_OF_MEMORY

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

Events = Sequence[ev.Event] | Callable[[], Sequence[ev.Event]]
"""These are events with an empty `leaves`, or a function that returns them once the values that it needs are here."""
_MOST_PER_LEAF = 64
"""Everything is flushed once a leaf has more events than this."""


class LeafEvents:
    """This class holds the events that have been collected since the last `flush`."""

    def __init__(self, observer: Observer) -> None:
        self.collected: dict[TrackedLeaf, list[Any]] = {}
        """For each leaf, this holds its events, and the functions that stand for some, in order."""
        self.cleared_at: ev.PassNumber = 0
        """This is the number of the latest backward pass after which some gradient is known to have been cleared."""
        self._observer = observer
        self._reads: list[Pending[Any]] = []
        """`zero_tests` and `digests` append each read that they start, and the next `flush` takes them."""
        self.zero_tests = BatchedReads(reading.are_zero, self._reads)
        """This tests gradients for being all zeros."""
        self.digests = BatchedReads(read_digests, self._reads)
        """This hashes some elements of weights, so that a change can be seen."""

    def add(self, tracked: TrackedLeaf, events: Events) -> None:
        """Collect events for one leaf. An event that repeats the one before it is dropped."""
        for event in [events] if callable(events) else events:
            collected = self.collected.setdefault(tracked, [])
            if not collected or collected[-1] != event:
                collected.append(event)
            if type(event) is ev.GradCleared:
                self.cleared_at = self._observer.pass_count
            if len(collected) > _MOST_PER_LEAF:
                self.flush()

    def flush(self) -> None:
        """Start the requested reads, and put the collected events in the observer's queue."""
        self.zero_tests.send()
        self.send_digests()
        collected, self.collected = self.collected, {}
        reads = tuple(self._reads)
        self._reads.clear()
        if collected or reads:
            self._observer.queue.later(reads, self._emit, collected, reads)

    def send_digests(self) -> None:
        """Start reading the requested digests. Without the memory for that they stay `None`, which shows no change."""
        try:
            self.digests.send()
        except (MemoryError, torch.OutOfMemoryError):
            self._observer.watch.unchecked(OUT_OF_MEMORY)

    def discard(self) -> None:
        """Drop the collected events, and the reads that have not been started."""
        self.collected = {}
        self.zero_tests = BatchedReads(reading.are_zero, self._reads)
        self.digests = BatchedReads(read_digests, self._reads)

    def _emit(self, collected: dict[TrackedLeaf, list[Any]], reads: Sequence[Pending[Any]]) -> None:
        for pending in reads:
            pending.value()  # this frees the samples behind a digest, even if no event asks for it
        by_history: dict[tuple[Any, ...], list[TrackedLeaf]] = {}
        for tracked, items in collected.items():
            events: list[Any] = []
            for item in items:
                events += item() if callable(item) else [item]
            by_history.setdefault(tuple(events), []).append(tracked)
        # Weights may have been changed because of what happened to other leaves' gradients, so they come last.
        for history in sorted(by_history, key=lambda history: ev.WeightsMoved in map(type, history)):
            leaves = leaves_of(by_history[history])
            for event in history:
                self._observer.emit(replace(event, leaves=leaves))

"""Finds clears that only a gradient's values show, on a device, without waiting for it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection
from typing import NamedTuple

from gradwatch.model import events as ev
from gradwatch.observe import devices, values
from gradwatch.observe.private import get_grad
from gradwatch.observe.tracking.leaves import Group, Tracked, leaves_of

_MOST_UNREAD = 16


class _Test(NamedTuple):
    tracked: list[Tracked]
    peaks: devices.Reading
    number: ev.PassNumber


class ZeroTests:
    def __init__(self, emit: Callable[[ev.Event], None]) -> None:
        self.waiting: deque[_Test] = deque()
        self.in_doubt: set[Tracked] = set()
        """Leaves whose gradient is stale, unless a test that is on its way finds that it had been cleared."""
        self._emit = emit

    def start(self, group: Group, number: ev.PassNumber) -> None:
        """Test what the leaves' gradients hold just before this pass."""
        for chosen, peaks in values.peaks([grad for grad in map(get_grad, group.tensors) if grad is not None]):
            self.waiting.append(_Test([group.tracked[index] for index in chosen], devices.Reading(peaks), number))

    def poll(self, applied: Collection[Tracked] = (), wait: bool = False) -> None:
        """It waits where an update is about to apply one of the gradients in doubt."""
        wait = wait or not self.in_doubt.isdisjoint(applied)
        while self.waiting and (wait or len(self.waiting) > _MOST_UNREAD or self.waiting[0].peaks.is_ready()):
            test = self.waiting.popleft()
            if zero := [one for one, peak in zip(test.tracked, test.peaks.value()) if peak == 0]:
                self._emit(ev.ClearArrived(leaves_of(zero), test.number))
        if not self.waiting:
            self.in_doubt.clear()

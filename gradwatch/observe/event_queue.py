"""This module keeps events in the order in which they happened, while some of them wait for numbers from a device.

Reading a loss or a norm from a GPU at once would stall the program. So the event that needs such a number is queued,
and so is everything after it. On the CPU all numbers are ready at once, and the queue stays empty.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from gradwatch.model.events import Event
from gradwatch.observe import private
from gradwatch.observe.reading import Pending

_LONGEST = 4096
"""The host waits rather than run further ahead of its device than this many entries."""


class EventQueue:
    """This class passes each event to `deliver`, which hands it to the ledger and the rules, as soon as all earlier
    ones have gone."""

    def __init__(self, deliver: Callable[[Event], None], always_waits: bool) -> None:
        self.always_waits = always_waits
        """If true, each entry waits for its numbers at once. That is so in a strict or a thorough watch, and under
        `--pdb`, `--capture` and `--record`."""
        self.waiting: deque[tuple[Sequence[Pending[Any]], Callable[..., object], tuple[Any, ...]]] = deque()
        """Each entry has the values that it needs, the function to call once they are here, and its arguments."""
        self._deliver = deliver
        self.is_delivering = False
        """This is true while entries from `waiting` are being run. The program may have moved on since they were
        queued."""

    def emit(self, event: Event) -> None:
        """Send an event, after all that are still waiting."""
        if self.waiting and not self.is_delivering:
            self.waiting.append(((), self._deliver, (event,)))
        else:
            self._deliver(event)

    def later(self, needs: Sequence[Pending[Any]], action: Callable[..., object], *args: Any) -> None:
        """Call `action(*args)` once all of `needs` have arrived and all earlier entries have run, which may be at once.

        The events that it emits take this entry's position in the order.
        """
        if not self.is_delivering:
            is_ready = not self.waiting
            for pending in needs:
                is_ready = is_ready and pending.has_arrived
            if not is_ready:
                self.waiting.append((needs, action, args))
                if self.always_waits:
                    self.drain()
                return
        action(*args)

    def poll(self) -> None:
        """Run the entries whose numbers have arrived. It waits only while more than `_LONGEST` are queued, and does
        nothing under a dispatch mode or a transform."""
        if not private.is_intercepted():  # a dispatch mode would see our work on the host
            self._run(lambda needs: len(self.waiting) > _LONGEST or all(map(Pending.poll, needs)))

    def drain(self) -> None:
        """Deliver everything. That waits for the device at most once, since its work is done in order."""
        if self.is_delivering or not self.waiting:
            return
        last_needs = next((needs for needs, _, _ in reversed(self.waiting) if needs), ())
        for pending in reversed(last_needs):
            pending.value()
        self._run(lambda needs: True)

    def drain_within(self, seconds: float) -> bool:
        """Deliver what arrives in this time, without blocking on a device that may be stuck. Return whether the queue
        is empty."""
        deadline = time.monotonic() + seconds
        while True:
            self._run(lambda needs: all(map(Pending.poll, needs)))
            if not self.waiting or time.monotonic() > deadline:
                return not self.waiting
            time.sleep(0.01)

    def _run(self, is_due: Callable[[Sequence[Pending[Any]]], bool]) -> None:
        if self.is_delivering:
            return
        try:
            self.is_delivering = True
            while self.waiting:
                needs, action, args = self.waiting[0]
                if not is_due(needs):
                    break
                self.waiting.popleft()
                action(*args)
        finally:
            self.is_delivering = False

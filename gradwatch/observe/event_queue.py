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
    """The ledger sees whole events, in order, whichever device their numbers come from."""

    def __init__(self, deliver: Callable[[Event], None], always_waits: bool) -> None:
        self.always_waits = always_waits
        """This tells whether each entry waits for its numbers at once, as in a strict or a thorough watch, and under
        `--pdb`, `--capture` and `--record`."""
        self.waiting: deque[tuple[Sequence[Pending[Any]], Callable[..., object], tuple[Any, ...]]] = deque()
        """Each entry has the values that it needs, the function to call once they are here, and its arguments."""
        self._deliver = deliver
        self.is_delivering = False
        """This tells whether the entry that is running has waited, so that the program may have moved on."""

    def emit(self, event: Event) -> None:
        """Send an event, after all that are still waiting."""
        if self.waiting and not self.is_delivering:
            self.waiting.append(((), self._deliver, (event,)))
        else:
            self._deliver(event)

    def later(self, needs: Sequence[Pending[Any]], action: Callable[..., object], *args: Any) -> None:
        """Call `action` once its numbers have arrived and its turn has come. What it emits takes this place."""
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
        """Deliver what has arrived by now."""
        if not private.is_intercepted():  # a dispatch mode would see our work on the host
            self._run(lambda needs: len(self.waiting) > _LONGEST or all(map(Pending.poll, needs)))

    def drain(self) -> None:
        """Deliver everything. That waits for the device at most once, since its work is done in order."""
        if self.is_delivering or not self.waiting:
            return
        for pending in next((needs for needs, _, _ in reversed(self.waiting) if needs), ())[::-1]:
            pending.value()
        self._run(lambda needs: True)

    def drain_within(self, seconds: float) -> bool:
        """Deliver what arrives in this time, without blocking on a device that may be stuck. Tell if that was all."""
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
            while self.waiting and is_due(self.waiting[0][0]):
                _, action, args = self.waiting.popleft()
                action(*args)
        finally:
            self.is_delivering = False

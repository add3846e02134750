"""This module keeps the timeline of one cohort, which is a set of tensors with one history, in bounded memory.

The ledger adds a *mark* for each backward pass, clear, first read and update, for a step that skips the cohort, and for
a variable that is reassigned. A long run keeps only its first marks, its latest, and those around the start of each
finding. `run/compose.py` turns them into the timeline of the report.
"""

from __future__ import annotations

from collections import deque
from typing import Final, Literal

from gradwatch.model.subjects import Site

FIRST = 48
LATEST = 32
"""The first `FIRST` marks and the last `LATEST` are always kept."""
MOST = 160
"""`History.pin` does nothing once this many marks are kept permanently."""
ORDERS_PER_PASS = 1000
"""A mark's order is its pass's number times this, plus its position among the events that follow that pass."""

Kind = Literal["backward", "clear", "update", "read", "skip", "rebind"]
Fault = Literal["", "stale", "lost"]
"""A gradient is `stale` if it is applied on top of one that was applied before, and `lost` if it is cleared unused."""
Entry = tuple[int, int, int, Kind, Site, int, Fault]
"""A mark holds its serial number in its history, its order in the run, its step, kind and site, the passes since the
last clear, and its fault. It is a plain tuple because several are made on every step.
"""
_SERIAL: Final = 0


class History:
    """This is one timeline. A gap in the serial numbers of its marks shows where some were left out."""

    __slots__ = ("_count", "_kept", "_latest", "_onset", "_room")

    def __init__(self) -> None:
        self._kept: list[Entry] = []
        """These marks are kept permanently. New ones go here while there are fewer than `_room`, and then to
        `_latest`."""
        self._latest: deque[Entry] = deque(maxlen=LATEST)
        self._onset: Entry | None = None
        """This is the mark that `hold_onset` has set aside."""
        self._room = FIRST
        self._count = 0

    def copy(self) -> History:
        other = History()
        other._kept = self._kept.copy()
        other._latest = self._latest.copy()
        other._onset = self._onset
        other._room = self._room
        other._count = self._count
        return other

    def add(self, order: int, step: int, kind: Kind, site: Site, depth: int, fault: Fault = "") -> None:
        self._count += 1
        marks = self._kept if len(self._kept) < self._room else self._latest
        marks.append((self._count, order, step, kind, site, depth, fault))

    def skip(self) -> None:
        """Leave a gap in the serial numbers, since the program has run unobserved for a while."""
        self._count += 1

    def hold_onset(self) -> None:
        """Set the last mark aside until the next call, so that it survives newer marks.

        The ledger calls this at the first step that skips the cohort, which may turn out much later to have begun a
        fault.
        """
        self._onset = self._latest[-1] if self._latest else None

    def pin(self) -> None:
        """Keep the latest marks, and the next few, permanently. This is called when a rule first sees a fault."""
        if len(self._kept) < MOST:
            self._kept = list(self.entries())
            self._onset = None
            self._latest.clear()
            self._room = max(self._room, len(self._kept) + LATEST)

    def flag(self, order: int, fault: Fault) -> None:
        """Set the fault on the mark of the backward pass with this order, if that mark is still kept."""
        for marks in (self._latest, self._kept):
            for index in range(len(marks) - 1, -1, -1):
                serial, own_order, step, kind, site, depth, _ = marks[index]
                if own_order <= order:
                    if own_order == order and kind == "backward":
                        marks[index] = serial, order, step, kind, site, depth, fault
                    return

    def entries(self) -> tuple[Entry, ...]:
        """Give the marks that are kept, oldest first."""
        if self._onset and self._onset[_SERIAL] < self._latest[0][_SERIAL]:  # it has dropped out of `_latest`
            return (*self._kept, self._onset, *self._latest)
        return (*self._kept, *self._latest)

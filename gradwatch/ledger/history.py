"""This module keeps the timeline of one cohort (a set of leaves with one history) in bounded memory.

The ledger adds a *mark* for each backward pass, clear, first read and update, for a step that skips the cohort, and for
a variable that is rebound. A long run keeps only its first marks, its latest, and those around the start of each
finding. `run/compose.py` turns them into the timeline of the report.
"""

from __future__ import annotations

from collections import deque
from typing import Literal

from gradwatch.model.subjects import Site

FIRST = 48
LATEST = 32
MOST = 160
"""`FIRST` and `LATEST` marks are always kept. No more are pinned for findings once `MOST` are kept for good."""
ORDERS_PER_PASS = 1000
"""A mark's order is its pass's number times this, plus its place among the events that follow that pass."""

Kind = Literal["backward", "clear", "update", "read", "skip", "rebind"]
Fault = Literal["", "stale", "lost"]
"""A gradient is `stale` if it is applied on top of one that was applied before, and `lost` if it is cleared unused."""
Entry = tuple[int, int, int, Kind, Site, int, Fault]
"""A mark holds its serial number in its history, its order in the run, its step, kind and site, the passes since the
last clear, and its fault. It is a plain tuple because several are made on every step.
"""


class History:
    """This is one timeline. A gap in the serial numbers of its marks shows where some were left out."""

    __slots__ = ("_count", "_kept", "_latest", "_onset", "_room")

    def __init__(self) -> None:
        self._kept: list[Entry] = []
        """These marks stay for good. New ones go here while there are fewer than `_room`, and then to `_latest`."""
        self._latest: deque[Entry] = deque(maxlen=LATEST)
        self._onset: Entry | None = None
        self._room = FIRST
        self._count = 0

    def copy(self) -> History:
        other = History()
        other._kept, other._latest, other._room = self._kept.copy(), self._latest.copy(), self._room
        other._count, other._onset = self._count, self._onset
        return other

    def add(self, order: int, step: int, kind: Kind, site: Site, depth: int, fault: Fault = "") -> None:
        self._count += 1
        marks = self._kept if len(self._kept) < self._room else self._latest
        marks.append((self._count, order, step, kind, site, depth, fault))

    def skip(self) -> None:
        """Leave a gap in the serial numbers, since the program has run unobserved for a while."""
        self._count += 1

    def hold_onset(self) -> None:
        """Keep the last mark until the next call, since it may turn out long afterwards that a fault began there."""
        self._onset = self._latest[-1] if self._latest else None

    def pin(self) -> None:
        """Keep the latest marks, and the next few, for good. A rule calls for this when it first sees a fault."""
        if len(self._kept) < MOST:
            self._kept, self._onset = list(self.entries()), None
            self._latest.clear()
            self._room = max(self._room, len(self._kept) + LATEST)

    def flag(self, order: int, fault: Fault) -> None:
        """Give the mark of a backward pass the fault that its gradient has turned out to have."""
        for marks in (self._latest, self._kept):
            for index in range(len(marks) - 1, -1, -1):
                serial, own_order, step, kind, site, depth, _ = marks[index]
                if own_order <= order:
                    if own_order == order and kind == "backward":
                        marks[index] = serial, order, step, kind, site, depth, fault
                    return

    def entries(self) -> tuple[Entry, ...]:
        """Give the marks that are kept, oldest first."""
        if self._onset and self._onset[0] < self._latest[0][0]:
            return (*self._kept, self._onset, *self._latest)
        return (*self._kept, *self._latest)

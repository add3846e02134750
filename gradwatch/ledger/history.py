"""This module holds a cohort's bounded timeline: the first marks, the latest, and those around a finding."""

from __future__ import annotations

from collections import deque
from typing import Literal

from gradwatch.model.subjects import Site

FIRST = 48
LATEST = 32
MOST = 160
ORDERS_PER_PASS = 1000
"""A mark's order is its pass's number times this, plus its place among the events that follow that pass."""

Kind = Literal["backward", "clear", "update", "read", "skip", "rebind"]
Fault = Literal["", "stale", "lost"]
Entry = tuple[int, int, int, Kind, Site, int, Fault]
"""This holds a mark's serial number in its history, then its order in the run, step, kind, site, depth and fault."""


class History:
    __slots__ = ("_count", "_kept", "_latest", "_onset", "_room")

    def __init__(self) -> None:
        self._kept: list[Entry] = []
        self._latest: deque[Entry] = deque(maxlen=LATEST)
        self._onset: Entry | None = None
        self._room = FIRST
        self._count = 0

    def copy(self) -> History:
        twin = History()
        twin._kept, twin._latest, twin._room = self._kept.copy(), self._latest.copy(), self._room
        twin._count, twin._onset = self._count, self._onset
        return twin

    def add(self, order: int, step: int, kind: Kind, site: Site, depth: int, fault: Fault = "") -> None:
        self._count += 1
        marks = self._kept if len(self._kept) < self._room else self._latest
        marks.append((self._count, order, step, kind, site, depth, fault))

    def skip(self) -> None:
        """Something went unobserved since the last mark."""
        self._count += 1

    def hold_onset(self) -> None:
        """Keep the last mark until the next call, since it may turn out long afterwards that a fault began there."""
        self._onset = self._latest[-1] if self._latest else None

    def pin(self) -> None:
        """Keep the latest marks and the next few for good."""
        if len(self._kept) < MOST:
            self._kept, self._onset = list(self.entries()), None
            self._latest.clear()
            self._room = max(self._room, len(self._kept) + LATEST)

    def flag(self, order: int, fault: Fault) -> None:
        """Give the mark of a backward pass the fault that its gradient has turned out to have."""
        for marks in (self._latest, self._kept):
            for index in range(len(marks) - 1, -1, -1):
                mark = marks[index]
                if mark[1] <= order:
                    if mark[1] == order and mark[3] == "backward":
                        marks[index] = (*mark[:6], fault)
                    return

    def entries(self) -> tuple[Entry, ...]:
        if self._onset and self._onset[0] < self._latest[0][0]:
            return (*self._kept, self._onset, *self._latest)
        return (*self._kept, *self._latest)

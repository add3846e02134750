"""A leaf's bounded timeline: the first marks, the latest, and those around a finding."""

from __future__ import annotations

from typing import Literal, NamedTuple

from gradwatch.model.subjects import Site

FIRST = 48
LATEST = 24
MOST = 160

Kind = Literal["backward", "clear", "update", "read"]
Fault = Literal["", "stale", "lost"]


class Tick(NamedTuple):
    order: int
    step: int
    kind: Kind
    site: Site
    depth: int
    fault: Fault = ""
    gap: bool = False


class History:
    __slots__ = ("kept", "latest", "room", "skips")

    def __init__(self) -> None:
        self.kept: list[Tick] = []
        self.latest: list[Tick] = []
        self.room = FIRST
        self.skips = False
        """Whether marks were left out since the last one."""

    def add(self, tick: Tick) -> None:
        if self.skips:
            tick, self.skips = tick._replace(gap=True), False
        if len(self.kept) < self.room:
            self.kept.append(tick)
            return
        self.latest.append(tick)
        if len(self.latest) > 2 * LATEST:
            self.latest[: LATEST + 1] = [self.latest[LATEST]._replace(gap=True)]

    def pin(self) -> None:
        """Keep the latest marks and the next few for good."""
        if len(self.kept) < MOST:
            self.kept += self.latest
            self.latest = []
            self.room = max(self.room, len(self.kept) + LATEST)

    def flag(self, order: int, fault: Fault) -> None:
        """Mark the backward pass at `order`, once its fate is known."""
        for ticks in (self.latest, self.kept):
            for index in range(len(ticks) - 1, -1, -1):
                if ticks[index].order < order:
                    return
                if ticks[index].order == order and ticks[index].kind == "backward":
                    ticks[index] = ticks[index]._replace(fault=fault)
                    return

    def ticks(self) -> tuple[Tick, ...]:
        return (*self.kept, *self.latest)

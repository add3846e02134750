"""Finds the line that overwrites a leaf, from the leaf's version as each line of Python ends."""

from __future__ import annotations

from types import FrameType
from typing import TYPE_CHECKING

from gradwatch.model import events as ev
from gradwatch.model.requests import Measurement
from gradwatch.model.subjects import Leaf, Site
from gradwatch.observe import private, reading
from gradwatch.observe.probes.probe import Probe, Stepping
from gradwatch.observe.tracing.lines import tracer
from gradwatch.observe.tracking.leaves import Tracked
from gradwatch.observe.tracking.running import Running

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_MOST_LEAVES = 256


class Writes(Probe):
    triggers = (Measurement.WRITES,)

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._watched: list[Tracked] = []
        self._refs: list[private.Ref] = []
        self._versions: list[int] = []
        self._writes: dict[tuple[Tracked, ev.Digest | None], Site] = {}
        """By the leaf, and the digest of the value that it was given."""

    def before_backward(self, running: Running) -> None:
        self._report()

    def after_backward(self, running: Running) -> None:
        self._listen()

    def after_step(self, step: Stepping) -> None:
        self._listen()

    def finish(self) -> None:
        self._report()
        self.close()

    def close(self) -> None:
        tracer().on_line.pop(self, None)

    def _listen(self) -> None:
        wanted: frozenset[Leaf] = self.observer.schedule.wanted.get(Measurement.WRITES, frozenset())
        if not wanted:
            self.finish()
            return self.leave()
        living = self.observer.registry.living(
            one for one in self.observer.registry.leaves.values() if one.leaf in wanted
        )
        self._watched, self._versions = living.tracked[:_MOST_LEAVES], private.versions(living.tensors[:_MOST_LEAVES])
        self._refs = [tracked.ref for tracked in self._watched]
        tracer().on_line[self] = self.observer.guard(self._line_ended)
        self.stay()

    def _line_ended(self, frame: FrameType, event: str, result: object) -> None:
        tensors, touched = private.tensors_of(self._refs), self.observer.changes.touched
        if len(tensors) < len(self._refs):
            return self.close()
        before, self._versions = self._versions, private.versions(tensors)
        if before == self._versions and not touched:
            return
        for tracked, tensor, old, new in zip(self._watched, tensors, before, self._versions):
            # A write through `.data` raises no version of the leaf's.
            is_aliased = tracked.is_replaced or any(private.version(one) != first for one, first in tracked.counters)
            if old != new or (tracked in touched and is_aliased):
                self._writes.setdefault((tracked, reading.digest(tensor)), tracer().latest_site())

    def _report(self) -> None:
        writes, self._writes = self._writes, {}
        for (tracked, digest), site in writes.items():
            if (tensor := tracked.ref.tensor()) is not None:
                is_reset = digest is not None and digest == tracked.leaf.first_digest
                if is_reset or digest == reading.digest(tensor):
                    self.observer.emit(ev.Overwritten(tracked.leaf, site, is_reset))

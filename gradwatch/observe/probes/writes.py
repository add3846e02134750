"""This *probe*, a check that runs on only some steps, finds the line that overwrites a parameter. It runs at the
request of the rule `lost-update`, and answers with `Overwritten`.

After a backward pass or a step, it has the *line tracer*, a `sys.settrace` function, call it as each line of Python
ends. It then compares the parameters' `_version` with that before the line. After a write it takes a *digest*, which is
a hash of some values. At the next backward pass the digests show which line's value has lasted, and which line, if any,
put the initial values back.
"""

from __future__ import annotations

from types import FrameType
from typing import TYPE_CHECKING

from gradwatch.model import events as ev
from gradwatch.model.probe_events import Overwritten
from gradwatch.model.requests import Measurement
from gradwatch.model.subjects import Leaf, Site
from gradwatch.model.trace import Purpose
from gradwatch.observe import private
from gradwatch.observe.probes.probe import Probe, StepRound
from gradwatch.observe.reading import Pending
from gradwatch.observe.tracing.lines import tracer
from gradwatch.observe.tracing.recorder import digest
from gradwatch.observe.tracking.leaves import TrackedLeaf
from gradwatch.observe.tracking.running import RunningPass

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_MOST_LEAVES = 256
PendingDigest = Pending[ev.Digest | None]


class Writes(Probe):
    active_on = (Measurement.FORWARD_TRACE,)

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._watched: list[TrackedLeaf] = []
        """These are the parameters that the rule asks about. `_refs` and `_versions` are in the same order."""
        self._refs: list[private.Ref] = []
        self._versions: list[int] = []
        self._writes: dict[tuple[TrackedLeaf, Site], list[PendingDigest]] = {}
        """For each leaf and line, this holds the digests of the first and the latest value that it was given there."""

    def before_backward(self, running: RunningPass) -> None:
        self._report()

    def after_backward(self, running: RunningPass) -> None:
        self._listen()

    def after_step(self, step: StepRound) -> None:
        self._listen()

    def finish(self) -> None:
        self._report()
        self.close()

    def close(self) -> None:
        tracer().on_line.pop(self, None)

    def _listen(self) -> None:
        """Have the line tracer call us after each line, for as long as the rule asks about some leaves."""
        wanted = self.observer.tracing.wanted().get(Purpose.WRITES)
        if not wanted:
            self.finish()
            self.stop_keeping_active()
            return
        living = self.observer.registry.living(
            tracked for tracked in self.observer.registry.leaves.values() if tracked.leaf in wanted
        )
        self._watched = living.tracked[:_MOST_LEAVES]
        self._versions = private.versions(living.tensors[:_MOST_LEAVES])
        self._refs = [tracked.ref for tracked in self._watched]
        tracer().on_line[self] = self.observer.guard(self._line_ended)
        self.keep_active()

    def _line_ended(self, frame: FrameType, event: str, result: object) -> None:
        tensors = private.tensors_of(self._refs)
        if len(tensors) < len(self._refs):  # one has died
            self.close()
            return
        touched = self.observer.changes.touched  # the parameters whose `.data` or `.grad` has been fetched
        before, self._versions = self._versions, private.versions(tensors)
        if before == self._versions and not touched:
            return
        for tracked, tensor, old, new in zip(self._watched, tensors, before, self._versions):
            # A write through `.data` raises no version of the leaf's.
            is_written_through_data = tracked in touched and (tracked.is_data_assigned or tracked.has_written_alias())
            if old != new or is_written_through_data:
                digests = self._writes.setdefault((tracked, tracer().latest_site()), [])
                digests[1:] = [digest(tensor)]  # the first stays, and the latest is replaced

    def _report(self) -> None:
        writes, self._writes = self._writes, {}
        by_leaf: dict[TrackedLeaf, list[tuple[Site, PendingDigest]]] = {}
        for (tracked, site), digests in writes.items():
            by_leaf.setdefault(tracked, []).extend((site, written) for written in digests)
        for tracked, lines in by_leaf.items():
            if (tensor := tracked.ref.tensor()) is not None:
                now = digest(tensor)
                needs = [*(written for _, written in lines), now]
                self.observer.queue.later(needs, self._emit, tracked.leaf, lines, now)

    def _emit(self, leaf: Leaf, lines: list[tuple[Site, PendingDigest]], now: PendingDigest) -> None:
        """Report the first line that wrote the parameter's present value, and the first that wrote its initial
        value."""
        first_line_by_value = {written.value(): site for site, written in reversed(lines)}
        for value, site in reversed(first_line_by_value.items()):
            is_reset = value is not None and value == leaf.first_digest
            if is_reset or value == now.value():
                self.observer.emit(Overwritten(leaf, site, is_reset))

"""Checks that the gradient of every update is finite, over all its elements."""

from __future__ import annotations

import cmath
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from gradwatch.model import events as ev
from gradwatch.model.measures import LossExplained
from gradwatch.model.requests import Measurement
from gradwatch.model.subjects import NOWHERE, NonfiniteOrigin, Site
from gradwatch.observe import devices, private, values
from gradwatch.observe.context import Context
from gradwatch.observe.tracing.shapes import Place, Shape
from gradwatch.observe.tracking import nonfinite
from gradwatch.observe.tracking.changes import Changes
from gradwatch.observe.tracking.leaves import Group, Tracked, leaves_of
from gradwatch.observe.tracking.norms import Norms, number_of

_MOST_UNREAD = 16
"""The program may run this many readings ahead of its device before gradwatch waits for one."""
_MOST_REPORTS = 8
"""Weights that are NaN stay so. After this many updates, no more time goes into finding out which and why."""


class Blame(Struct, frozen=True):
    """A pass, and the node in it that made a NaN, if that was seen."""

    shape: Shape
    tracked: Sequence[Tracked]
    """The pass's leaves, in the order of its graph."""
    culprit: nonfinite.Culprit | None = None


class Check(NamedTuple):
    tracked: Sequence[Tracked]
    site: Site
    step: int
    latest: Blame | None
    blames: Mapping[Tracked, Blame]
    totals: Sequence[Any]
    """Numbers, or readings that are on their way."""
    counts: Mapping[Tracked, int] | None = None
    """Of the elements that are not finite; `None` where they were not counted."""


class Finite:
    def __init__(self, context: Context, changes: Changes, name_of: Callable[[Any], str]) -> None:
        self.latest: Blame | None = None
        self.waiting: deque[Check] = deque()
        """Checks whose answer is on its way, or whose update has yet to show in the weights."""
        self.losses: deque[tuple[ev.PassNumber, devices.Reading]] = deque()
        self.skips: deque[tuple[ev.StepWasSkipped, devices.Reading]] = deque()
        """What to say of each fused step, if the scaler turns out to have had it skipped."""
        self.unlocated: tuple[ev.NonfiniteUpdate, Blame] | None = None
        self.norms = Norms(context, self.totals)
        self._context = context
        self._changes = changes
        self._name_of = name_of
        self._reports = 0
        self._has_bad_loss = False
        """Whether a loss that is not finite has arrived since the last gradients that were."""

    @property
    def wants_causes(self) -> bool:
        return self._reports < _MOST_REPORTS

    def blame(self, blame: Blame, group: Group) -> None:
        """The pass has left a NaN, which an update may apply unless it is cleared."""
        for tracked in group.tracked:
            self._changes.on_clear.setdefault(tracked, blame)

    def explain_loss(self, blame: Blame) -> None:
        if origin := self._origin(blame):
            self._context.emit(LossExplained(origin))

    def totals(self, grads: Sequence[Tensor], scale: Tensor | None = None) -> list[Any]:
        """Numbers whose sum is the square of the norm, or else readings of them. `scale` is divided out."""
        if not grads:
            return []
        totals, is_whole = values.totals(grads)
        if scale is not None:
            totals = [one / scale.to(one.device, non_blocking=True).reshape(()).square() for one in totals]
        if not is_whole:
            self._context.listener.unchecked("some gradients could not be read, and were not checked for NaN")
        waits = self._context.waits_for_devices or self._context.schedule.sampled
        if waits or all(map(devices.is_host, totals)) or Measurement.NORM in self._context.schedule.wanted:
            return list(map(Tensor.item, totals))
        return list(map(devices.Reading, totals))

    def check(self, group: Group, totals: Sequence[Any], site: Site) -> Check | None:
        """`None` if the gradients are known to be finite."""
        counts = None
        if not totals or type(totals[0]) is not devices.Reading:
            if cmath.isfinite(sum(totals)):
                return None
            grads = zip(group.tracked, map(private.get_grad, group.tensors))
            counts = {one: n for one, grad in grads if grad is not None and (n := values.nonfinite_count(grad))}
            if not counts:
                return None
        blames, step = dict(self._changes.on_clear), self._context.listener.current_step()
        return Check(group.tracked, site, step, self.latest, blames, totals, counts)

    def poll(self, wait: bool = False) -> None:
        """Call it only where the updates that were checked have been made."""
        if private.is_intercepted() and not wait:
            return
        self._changes.zero_tests.poll(wait=wait)
        while self.skips and (wait or len(self.skips) > _MOST_UNREAD or self.skips[0][1].is_ready()):
            event, reading = self.skips.popleft()
            if reading.value():
                self._context.emit(event)
        while self.losses and (wait or len(self.losses) > _MOST_UNREAD or self.losses[0][1].is_ready()):
            number, reading = self.losses.popleft()
            self._has_bad_loss |= not cmath.isfinite(loss := float(reading.value()))
            self._context.emit(ev.LossArrived(number, loss))
        self.norms.poll(wait)
        while self.waiting:
            readings = [total for total in self.waiting[0].totals if type(total) is devices.Reading]
            if not (wait or len(self.waiting) > _MOST_UNREAD or all(map(devices.Reading.is_ready, readings))):
                break
            check = self.waiting.popleft()
            if not cmath.isfinite(sum(map(number_of, check.totals))):
                self._confirm(check)
            elif not self.waiting:
                self._has_bad_loss = False

    def _confirm(self, check: Check) -> None:
        """The program, or its optimizer, may have skipped or repaired the gradient. The weights tell."""
        suspects = list(check.counts or check.tracked)
        broken = [one for one, x in self._context.registry.living(suspects).items() if values.is_nonfinite(x)]
        broken += (one for one in suspects if one.ref() is None and (one.is_stepped or one.updated_at))
        if broken:
            self.report(check, broken)

    def report(self, check: Check, broken: Sequence[Tracked]) -> None:
        blame = next((check.blames[tracked] for tracked in broken if tracked in check.blames), check.latest)
        if blame and not blame.culprit and self.wants_causes:
            twin, is_broken = self._context.shapes.twin(blame.shape), set(broken).__contains__
            culprit = nonfinite.by_spread(blame.shape.kinds, twin, list(map(is_broken, blame.tracked)))
            blame = replace(
                blame, culprit=culprit._replace(phase="forward") if culprit and self._has_bad_loss else culprit
            )
        size = sum(tracked.leaf.size for tracked in check.tracked)
        share = sum(check.counts.values()) / max(size, 1) if check.counts else None
        origin = self._origin(blame) if blame and self.wants_causes else None
        backward = blame.shape.site if blame else NOWHERE
        event = ev.NonfiniteUpdate(leaves_of(broken), check.site, check.step, backward, origin, share)
        if not self._reports and blame and origin and not origin.origin.site.line:
            self.unlocated = event, blame
        self._reports += 1
        self._context.emit(event)

    def locate(self) -> None:
        """The first NaN came from a graph that had never been traced, and a later pass may have shown its lines."""
        if self.unlocated and (origin := self._origin(self.unlocated[1])) and origin.origin.site.line:
            event, self.unlocated = self.unlocated[0], None
            self._context.emit(replace(event, origin=origin))

    def _origin(self, blame: Blame) -> NonfiniteOrigin | None:
        if (culprit := blame.culprit) is None:
            return None
        place: Place = self._context.shapes.place(blame.shape, culprit.node)
        module = self._name_of(place.module()) if place.module else ""
        return NonfiniteOrigin(
            place.origin, culprit.phase, blame.shape.site, module, culprit.shapes, culprit.is_certain
        )

"""This module checks that the gradient of every update is finite, and tells the rule `nonfinite-grad` of one that is
not.

The check is the gradient's norm, which on a device may arrive several steps late. So each backward pass leaves a
`PassSuspects`, in which a probe may have noted where a NaN was made, and each update in doubt leaves an `UpdateCheck`.
A fused step under a `GradScaler` is not checked, since its kernel skips such an update.

It also tells `nonfinite-loss` where a loss turned NaN or infinite.
"""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gradwatch.model import events as ev
from gradwatch.model.measures import LossExplained
from gradwatch.model.subjects import NOWHERE, NonfiniteOrigin, Site
from gradwatch.observe import private, reading
from gradwatch.observe.reading import Pending
from gradwatch.observe.tracing.shapes import GraphShape
from gradwatch.observe.tracking import nonfinite
from gradwatch.observe.tracking.changes import Changes
from gradwatch.observe.tracking.leaves import LeafGroup, TrackedLeaf, leaves_of

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_MOST_REPORTS = 8
"""Weights that are NaN stay so. After this many updates of a model, no more time goes into finding out why."""
_MOST_BROKEN_MODELS = 8
"""Causes are looked for in at most this many models."""
_PASSES_AFTER_A_BAD_LOSS = 4
"""This many passes wait for their loss, so that a NaN that comes again is explained while its saved tensors are
there."""


class PassSuspects(Struct, eq=False):
    """This is a backward pass, with what may show which of its nodes made a NaN."""

    number: ev.PassNumber
    shape: GraphShape
    tracked: Sequence[TrackedLeaf]
    """The pass's leaves, in the order of its graph."""
    culprit: nonfinite.Culprit | None = None
    has_bad_loss: bool = False
    batch: nonfinite.BatchCheck | None = None
    backward: nonfinite.BackwardCheck | None = None

    def find_culprit(self) -> nonfinite.Culprit | None:
        """Read what was noted on the device while the pass ran."""
        batch, backward, self.batch, self.backward = self.batch, self.backward, None, None
        if batch and self.has_bad_loss:
            self.culprit = self.culprit or batch.culprit()
        if backward and not self.culprit and (found := backward.culprit()):
            # With such a loss, a slope that is not finite most likely belongs to a value that is not.
            self.culprit = found._replace(phase="forward", is_certain=False) if self.has_bad_loss else found
        return self.culprit


class UpdateCheck(NamedTuple):
    """This holds the gradient of an update that is not known to be finite."""

    tracked: Sequence[TrackedLeaf]
    site: Site
    latest: PassSuspects | None
    """This is the latest pass before the update."""
    passes: tuple[PassSuspects, ...]
    """These are the passes since the latest clear that may hold the cause."""
    squares: Pending[list[Any]]
    counts: Mapping[TrackedLeaf, int] | None
    """This counts the elements that are not finite, or is `None` where the gradient was gone by the time that the news
    came."""


class FiniteChecks:
    """This class makes the checks, and reports each update that fails one with its likeliest cause."""

    def __init__(self, observer: Observer, changes: Changes, name_of: Callable[[Any], str]) -> None:
        self.latest: PassSuspects | None = None
        self.by_hand: deque[tuple[UpdateCheck, ev.Moment]] = deque()
        """This holds the checks of hand-written updates that have yet to show in the weights."""
        self.waits_until: ev.PassNumber = 0
        """Up to this pass, each loss is waited for."""
        self._observer = observer
        self._changes = changes
        self._name_of = name_of
        self._passes: deque[PassSuspects] = deque(maxlen=64)
        self._unlocated: list[tuple[ev.NonfiniteUpdate, PassSuspects]] = []
        """This holds each model's first report, with its pass, while the line of its cause is unknown or borrowed."""
        self._reports: Counter[TrackedLeaf | None] = Counter()
        """This counts the updates that were reported, by the first leaf of the pass that was blamed."""

    def wants_cause(self, suspects: PassSuspects) -> bool:
        """Tell whether it is still worth finding out where a NaN in this pass's model comes from."""
        count = self._reports[next(iter(suspects.tracked), None)]
        return count < _MOST_REPORTS and (count > 0 or len(self._reports) < _MOST_BROKEN_MODELS)

    def bad_loss(self, suspects: PassSuspects) -> None:
        """Note that the loss of this pass has arrived, and is not finite."""
        suspects.has_bad_loss = True
        if self.wants_cause(suspects):
            self.waits_until = self._observer.pass_count + _PASSES_AFTER_A_BAD_LOSS

    def keep(self, suspects: PassSuspects) -> None:
        """Keep what is known of a pass, for as long as an update may apply a NaN that it has made."""
        if self._passes and self._passes[-1].number <= self._changes.cleared_at:
            self._passes.clear()
        self._passes.append(suspects)
        if suspects.batch or suspects.culprit:
            self._observer.queue.later((), self._explain_loss, suspects)

    def _uncleared(self) -> tuple[PassSuspects, ...]:
        is_current = self._passes and self._passes[-1].number > self._changes.cleared_at
        return tuple(self._passes) if is_current else ()

    def _explain_loss(self, suspects: PassSuspects) -> None:
        if suspects.has_bad_loss and suspects.find_culprit() and (origin := self._origin(suspects)):
            self._observer.emit(LossExplained(origin))

    def check(self, group: LeafGroup, squares: Pending[list[Any]], site: Site) -> UpdateCheck | None:
        """Begin to check an update of these leaves, which all have a gradient. Give `None` if those are known to be
        finite."""
        counts = None
        if squares.has_arrived or self._observer.queue.always_waits:
            if math.isfinite(sum(filter(None, squares.value()))):
                return None
            grads = list(map(private.get_grad, group.tensors))
            found = zip(group.tracked, grads, reading.peaks(grads).value())  # type: ignore[arg-type]
            broken = ((tracked, grad) for tracked, grad, peak in found if not math.isfinite(peak or 0.0))
            if not (counts := {tracked: reading.nonfinite_count(grad) for tracked, grad in broken}):  # type: ignore[arg-type]
                return None
        return UpdateCheck(group.tracked, site, self.latest, self._uncleared(), squares, counts)

    def judge(self, check: UpdateCheck, is_applied: bool, moment: ev.Moment | None = None) -> None:
        """Report the update, if it is not finite, once its numbers have arrived.

        `is_applied` tells that the optimizer is known to apply `.grad` as it is. Otherwise the update has to have been
        made by now, and the weights decide.
        """
        self._observer.queue.later([check.squares], self._judge, check, is_applied, moment)

    def judge_by_hand(self) -> None:
        """Judge the updates by hand that have had their time to show in the weights."""
        while self.by_hand:
            check, moment = self.by_hand.popleft()
            self.judge(check, False, moment)

    def _judge(self, check: UpdateCheck, is_applied: bool, moment: ev.Moment | None) -> None:
        if check.counts:
            suspects = list(check.counts)
            certain = set(suspects if is_applied else ())
        else:
            found = list(zip(check.tracked, check.squares.value()))
            suspects = [tracked for tracked, square in found if not math.isfinite(square or 0.0)]
            certain = {tracked for tracked, square in found if is_applied and math.isnan(square or 0.0)}
        # A square may have overflowed, or the program may have skipped or repaired the gradient. The weights tell.
        if doubted := [tracked for tracked in suspects if tracked not in certain]:
            living = self._observer.registry.living(doubted)
            peaks = reading.peaks(living.tensors).value()
            certain.update(tracked for tracked, peak in zip(living.tracked, peaks) if not math.isfinite(peak or 0.0))
            certain.update(
                member for member in doubted if member.ref() is None and (member.is_stepped or member.updated_at)
            )
        if certain:
            self.report(check, list(filter(certain.__contains__, suspects)), moment or self._observer.now())

    def report(self, check: UpdateCheck, broken: Sequence[TrackedLeaf], moment: ev.Moment) -> None:
        """Send the event for an update in which these leaves' gradients were not finite."""
        is_broken = set(broken).__contains__
        passes = (
            backward for backward in (*check.passes, check.latest) if backward and any(map(is_broken, backward.tracked))
        )
        suspects = next(
            (backward for backward in passes if self.wants_cause(backward) and backward.find_culprit()), check.latest
        )
        # A loss that is not finite spoils every leaf, so their pattern would say nothing of its cause.
        if suspects and not suspects.culprit and not suspects.has_bad_loss and self.wants_cause(suspects):
            traced_alike = self._observer.shapes.traced_alike(suspects.shape)
            culprit = nonfinite.by_spread(suspects.shape.kinds, traced_alike, list(map(is_broken, suspects.tracked)))
            suspects = replace(suspects, culprit=culprit)
        size = sum(tracked.leaf.size for tracked in check.tracked)
        share = sum(check.counts.values()) / max(size, 1) if check.counts else None
        origin = self._origin(suspects) if suspects and self.wants_cause(suspects) else None
        backward = suspects.shape.site if suspects else NOWHERE
        event = ev.NonfiniteUpdate(leaves_of(broken), check.site, moment.step, backward, origin, share)
        if suspects and self.wants_cause(suspects):
            model = next(iter(suspects.tracked), None)
            if not self._reports[model] and origin and not origin.origin.is_traced:
                self._unlocated.append((event, suspects))
            self._reports[model] += 1
        self._observer.emit(event)

    def locate(self) -> None:
        """Report a model's first NaN again if tracing has found a better line for its cause. A pass has just begun.

        The line is settled once the same model has run the same graph under the tracer. Until then it is unknown, or
        borrowed from a graph that only looks alike.
        """
        waiting, self._unlocated = self._unlocated, []
        for event, suspects in waiting:
            origin = self._origin_in_repeat(suspects)
            is_settled = origin is not None
            if not is_settled and event.origin and not event.origin.origin.site.line:
                origin = self._origin(suspects)
            if origin and origin.origin.site.line and origin != event.origin:
                event = replace(event, origin=origin, is_repeat=True)
                self._observer.emit(event)
            if not is_settled:
                self._unlocated.append((event, suspects))

    def _origin_in_repeat(self, suspects: PassSuspects) -> NonfiniteOrigin | None:
        """Locate the culprit by the latest pass, if that was traced and has the same leaves and the same graph."""
        latest = self.latest
        if not latest or latest.tracked != suspects.tracked or latest.shape.kinds != suspects.shape.kinds:
            return None
        cause = self._origin(replace(latest, culprit=suspects.culprit))
        if cause is None or not cause.origin.is_traced:
            return None
        return cause._replace(origin=cause.origin._replace(is_inferred=True))

    def _origin(self, suspects: PassSuspects) -> NonfiniteOrigin | None:
        if (culprit := suspects.culprit) is None:
            return None
        location = self._observer.shapes.locate(suspects.shape, culprit.node)
        module = self._name_of(location.module()) if location.module else ""
        return NonfiniteOrigin(
            location.origin, culprit.phase, suspects.shape.site, module, culprit.shapes, culprit.is_certain
        )

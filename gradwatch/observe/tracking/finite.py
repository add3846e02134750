"""This module checks that the gradient of every update is finite. It sends `NonfiniteUpdate` to the rule
`nonfinite-grad` for one that is not, with the operation that probably made the NaN.

The check is the gradient's norm, which on a device may arrive several steps late, when the graph is gone. So each
backward pass has a `PassSuspects`, in which `probes/nonfinite_cause.py` may leave evidence of where a NaN was made.
`steps.py`, or `accesses.py` for an update *by hand* (without an optimizer), calls `check` before the update. Unless the
norm is known to be finite, that returns an `UpdateCheck`, which `judge` decides once the norm has arrived. A fused step
under a `GradScaler` is not checked, since its kernel skips such an update.

It also sends `LossExplained` to `nonfinite-loss`, which says where a loss turned NaN or infinite.

A *leaf* is a tensor that gets a `.grad`, and a model is known here by the first leaf of its pass. The line of an
operation is known only if a graph like its own was *traced*, which few forward passes are.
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
from gradwatch.observe.tracking.leaf_events import LeafEvents
from gradwatch.observe.tracking.leaves import LeafGroup, TrackedLeaf, leaves_of

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_MOST_REPORTS = 8
"""Weights that are NaN stay so. After this many bad updates of a model, they are reported without a cause."""
_MOST_BROKEN_MODELS = 8
"""Causes are looked for in at most this many models."""
_PASSES_AFTER_A_BAD_LOSS = 4
"""After a loss that is not finite, this many passes wait for their loss to arrive from the device, so that a NaN that
comes again is explained while the graph's saved tensors are still there."""


class PassSuspects(Struct, eq=False):
    """This is a backward pass, with what may show which of its nodes made a NaN."""

    number: ev.PassNumber
    shape: GraphShape
    tracked: Sequence[TrackedLeaf]
    """These are the pass's leaves, in the order of its graph."""
    culprit: nonfinite.Culprit | None = None
    """This is the node that is to blame, once one has been found."""
    has_bad_loss: bool = False
    batch: nonfinite.BatchCheck | None = None
    """This notes whether the data that entered the model was finite. It is `None` if that was not checked, or has been
    read."""
    backward: nonfinite.BackwardCheck | None = None
    """This notes, likewise, whether the gradients were finite at the nodes, such as `sqrt`, whose derivative can be
    infinite."""

    def find_culprit(self) -> nonfinite.Culprit | None:
        """Return the node that is to blame, if any. The first call may wait for the device, to read the two checks."""
        batch, self.batch = self.batch, None
        backward, self.backward = self.backward, None
        if batch and self.has_bad_loss:
            self.culprit = self.culprit or batch.culprit()
        if backward and not self.culprit and (culprit := backward.culprit()):
            # If the loss is bad too, a derivative that is not finite most likely belongs to a value that is not.
            self.culprit = culprit._replace(phase="forward", is_certain=False) if self.has_bad_loss else culprit
        return self.culprit


class UpdateCheck(NamedTuple):
    """This describes an update whose gradient is not known to be finite. `site` is the line that makes the update."""

    tracked: Sequence[TrackedLeaf]
    site: Site
    latest: PassSuspects | None
    """This is the latest pass before the update."""
    passes: tuple[PassSuspects, ...]
    """These are the passes since the latest clear that may hold the cause."""
    squares: Pending[list[Any]]
    """These add up to the gradient's squared norm. If they arrive late, there is one for each leaf."""
    counts: Mapping[TrackedLeaf, int] | None
    """For each leaf whose gradient is not finite, this counts the bad elements. It is `None` if the norm had not
    arrived before the update, since the gradient may be gone afterwards."""


class FiniteChecks:
    """This class makes the checks, and reports each update that fails one with its likeliest cause."""

    def __init__(self, observer: Observer, leaf_events: LeafEvents, name_of: Callable[[Any], str]) -> None:
        self.latest: PassSuspects | None = None
        """This is the latest backward pass. `passes.py` sets it."""
        self.by_hand: deque[tuple[UpdateCheck, ev.Moment]] = deque()
        """These checks wait until their updates by hand have been made. Each comes with the step that it belongs to."""
        self.waits_until: ev.PassNumber = 0
        """Up to the pass with this number, `passes.py` waits for each loss to arrive from the device."""
        self._observer = observer
        self._leaf_events = leaf_events
        self._name_of = name_of
        self._passes: deque[PassSuspects] = deque(maxlen=64)
        """These are the passes that were given to `keep`. Those from before a clear of the gradients are dropped."""
        self._unlocated: list[tuple[ev.NonfiniteUpdate, PassSuspects]] = []
        """This holds each model's first report, with its pass, while the line of its cause is unknown or borrowed."""
        self._reports: Counter[TrackedLeaf | None] = Counter()
        """This counts the updates that were reported, by the first leaf of the pass that was blamed."""

    def wants_cause(self, suspects: PassSuspects) -> bool:
        """Return whether it is still worth finding out where a NaN in this pass's model comes from."""
        count = self._reports[next(iter(suspects.tracked), None)]
        return count < _MOST_REPORTS and (count > 0 or len(self._reports) < _MOST_BROKEN_MODELS)

    def bad_loss(self, suspects: PassSuspects) -> None:
        """Note that the loss of this pass has arrived, and is not finite."""
        suspects.has_bad_loss = True
        if self.wants_cause(suspects):
            self.waits_until = self._observer.pass_count + _PASSES_AFTER_A_BAD_LOSS

    def keep(self, suspects: PassSuspects) -> None:
        """Keep what is known of a pass, for as long as an update may apply a NaN that it has made."""
        if self._passes and self._passes[-1].number <= self._leaf_events.cleared_at:
            self._passes.clear()
        self._passes.append(suspects)
        if suspects.batch or suspects.culprit:
            self._observer.queue.later((), self._explain_loss, suspects)

    def _uncleared(self) -> tuple[PassSuspects, ...]:
        is_current = self._passes and self._passes[-1].number > self._leaf_events.cleared_at
        return tuple(self._passes) if is_current else ()

    def _explain_loss(self, suspects: PassSuspects) -> None:
        if suspects.has_bad_loss and suspects.find_culprit() and (origin := self._origin(suspects)):
            self._observer.emit(LossExplained(origin))

    def check(self, group: LeafGroup, squares: Pending[list[Any]], site: Site) -> UpdateCheck | None:
        """Begin to check an update of these leaves, which all have a gradient. `squares` add up to its squared norm.

        Return `None` if the gradients are already known to be finite.
        """
        counts = None
        if squares.has_arrived or self._observer.queue.always_waits:
            if math.isfinite(sum(filter(None, squares.value()))):
                return None
            grads: list[Any] = list(map(private.get_grad, group.tensors))
            counts = {
                tracked: reading.nonfinite_count(grad)
                for tracked, grad, peak in zip(group.tracked, grads, reading.peaks(grads).value())
                if not math.isfinite(peak or 0.0)
            }
            if not counts:  # only the squares have overflowed
                return None
        return UpdateCheck(group.tracked, site, self.latest, self._uncleared(), squares, counts)

    def judge(self, check: UpdateCheck, is_applied: bool, moment: ev.Moment | None = None) -> None:
        """Report the update, if it is not finite, once its numbers have arrived.

        `is_applied` is true if the optimizer is known to apply `.grad` as it is. Otherwise the update has to have been
        made by now, and only leaves whose weights are no longer finite count. `moment` gives its step, if that is past.
        """
        self._observer.queue.later([check.squares], self._judge, check, is_applied, moment)

    def judge_by_hand(self) -> None:
        """Judge the checks in `by_hand`. Call it when those updates, if they come at all, have been made."""
        while self.by_hand:
            check, moment = self.by_hand.popleft()
            self.judge(check, False, moment)

    def _judge(self, check: UpdateCheck, is_applied: bool, moment: ev.Moment | None) -> None:
        if check.counts:
            candidates = list(check.counts)
            certain = set(candidates if is_applied else ())
        else:
            squares = list(zip(check.tracked, check.squares.value()))
            candidates = [tracked for tracked, square in squares if not math.isfinite(square or 0.0)]
            certain = {tracked for tracked, square in squares if is_applied and math.isnan(square or 0.0)}
        # A square may have overflowed, or the program may have skipped or repaired the gradient. The weights tell.
        if doubted := [tracked for tracked in candidates if tracked not in certain]:
            living = self._observer.registry.living(doubted)
            peaks = reading.peaks(living.tensors).value()
            certain.update(tracked for tracked, peak in zip(living.tracked, peaks) if not math.isfinite(peak or 0.0))
            for tracked in doubted:  # a leaf that has died cannot be looked at, so it counts if it was being trained
                if tracked.ref() is None and (tracked.is_stepped or tracked.updated_at):
                    certain.add(tracked)
        if certain:
            self.report(check, list(filter(certain.__contains__, candidates)), moment or self._observer.now())

    def report(self, check: UpdateCheck, broken: Sequence[TrackedLeaf], moment: ev.Moment) -> None:
        """Send the event for an update in which these leaves' gradients were not finite."""
        suspects = self._pass_to_blame(check, set(broken))
        origin = None
        if suspects and self.wants_cause(suspects):
            origin = self._origin(suspects)
        size = sum(tracked.leaf.size for tracked in check.tracked)
        share = sum(check.counts.values()) / max(size, 1) if check.counts else None
        backward = suspects.shape.site if suspects else NOWHERE
        event = ev.NonfiniteUpdate(leaves_of(broken), check.site, moment.step, backward, origin, share)
        if suspects and self.wants_cause(suspects):
            model = next(iter(suspects.tracked), None)
            if not self._reports[model] and origin and not origin.origin.is_traced:
                self._unlocated.append((event, suspects))
            self._reports[model] += 1
        self._observer.emit(event)

    def _pass_to_blame(self, check: UpdateCheck, broken: set[TrackedLeaf]) -> PassSuspects | None:
        """Return the earliest pass that reached a broken leaf and has a culprit. Failing that, return the latest pass,
        with a culprit guessed from which of its leaves are broken, if possible and if its loss was not bad."""
        for suspects in filter(None, (*check.passes, check.latest)):
            if not broken.isdisjoint(suspects.tracked) and self.wants_cause(suspects) and suspects.find_culprit():
                return suspects
        latest = check.latest
        # A loss that is not finite spoils every leaf, so their pattern would say nothing of its cause.
        if not latest or latest.culprit or latest.has_bad_loss or not self.wants_cause(latest):
            return latest
        traced_alike = self._observer.shapes.traced_alike(latest.shape)
        is_broken = [tracked in broken for tracked in latest.tracked]
        return replace(latest, culprit=nonfinite.by_spread(latest.shape.kinds, traced_alike, is_broken))

    def locate(self) -> None:
        """Report a model's first NaN again if tracing has found a better line for its cause.

        `probes/tracing.py` calls this as a pass begins. The line is settled once the same model has run the same graph
        while traced. Until then it is unknown, or borrowed from a graph that only looks alike.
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
        """Describe the pass's culprit with its operation, line and module, or return `None` if it has none."""
        if (culprit := suspects.culprit) is None:
            return None
        location = self._observer.shapes.locate(suspects.shape, culprit.node)
        module = self._name_of(location.module()) if location.module else ""
        return NonfiniteOrigin(
            location.origin, culprit.phase, suspects.shape.site, module, culprit.shapes, culprit.is_certain
        )

"""This module holds the part of the ledger that books what `.grad` holds: passes, reads, clips, clears and writes, a
cohort at a time."""

import sys
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from gradwatch.ledger import facts
from gradwatch.ledger.cohorts import Cohorts
from gradwatch.ledger.course import MOST_UNFOLDED, Course
from gradwatch.ledger.dropped_passes import DroppedPasses
from gradwatch.ledger.history import ORDERS_PER_PASS, Kind
from gradwatch.ledger.incidents import Incidents
from gradwatch.ledger.parameters import Parameters
from gradwatch.ledger.records import (
    MOST_PENDING,
    BackwardSite,
    Cohort,
    Drop,
    OptimizerRecord,
    Pass,
)
from gradwatch.ledger.updates import UpdateCounter, step_of
from gradwatch.model import events as ev
from gradwatch.model.bounded import BoundedDict
from gradwatch.model.measures import ParametersFound, UpdateMeasured
from gradwatch.model.subjects import Optimizer, Site

MOST_SITES = 512
_MOST_HOLDERS = 8
_MOST_UNOWNED = 256


class Contributions:
    def __init__(self, judge: Callable[..., None]) -> None:
        """`judge` gets each fact that the ledger works out, and for some whether it is routine."""
        self.cohorts = Cohorts()
        self.parameters = Parameters(self.cohorts)
        self.course = Course()
        self.incidents = Incidents()
        self.squares: Sequence[float | None] | None = None
        """This holds what the step that is being booked says of its leaves' gradients."""
        self.on_new_model: Callable[[], None] | None = None
        """This is called when, in mid-run, an optimizer takes on tensors that have never been updated."""
        self.sites = BoundedDict[Site, BackwardSite](MOST_SITES)
        self.optimizers: dict[Optimizer, OptimizerRecord] = {}
        self.updates = UpdateCounter()
        self.backwards = self.clips = 0
        self.step = 1
        """This is the step that the latest pass or update belongs to."""
        self.first_loss: float | None = None
        self.latest: Pass | None = None
        self._judge = judge
        self._recent: deque[Pass] = deque(maxlen=32)
        self.dropped = DroppedPasses(self.cohorts, judge)
        self._order = 0
        self._early_moments: list[ev.Moment] = []
        self._unowned: dict[Cohort, None] = {}
        """This holds the cohorts without an optimizer that the passes since the update before the latest have
        reached."""
        self.handlers: dict[type, Callable[[Any], None]] = {
            ev.LeavesFound: lambda event: self.cohorts.add_new(event.leaves),
            ev.LeavesDied: self._died,
            ev.OptimizerChanged: self._optimizer_changed,
            ev.OptimizerLoaded: self._optimizer_loaded,
            ev.OptimizerDied: self._optimizer_died,
            ev.BackwardBegan: self._began,
            ev.NormMeasured: self._norm_measured,
            ev.Moment: self._fill_in,
            ev.NonfiniteUpdate: self.parameters.spoilt,
            ev.UpdatePrevented: self.parameters.spared,
            ev.GradAdded: self._added,
            ev.GradsSampled: self._sampled,
            ev.GradRead: self._read,
            ev.GradInspected: self._inspected,
            ev.GradEscaped: self._escaped,
            ev.GradCleared: self._cleared,
            ev.GradClipped: self._clipped,
            ev.GradWritten: self._written,
            ev.GradFound: self._grad_found,
            ev.GradUnscaled: self._unscaled,
            ParametersFound: self.parameters.found,
            UpdateMeasured: self.parameters.measured,
            ev.CutTraced: self.parameters.traced,
            ev.Resumed: self._resumed,
            ev.Rebound: self._rebound,
            ev.UpdateDropped: self._rebound,
        }

    def record_of(self, optimizer: Optimizer) -> OptimizerRecord:
        return self.optimizers.get(optimizer) or self.optimizers.setdefault(optimizer, OptimizerRecord(optimizer))

    def _mark(self, cohort: Cohort, kind: Kind, site: Site) -> None:
        order = self.backwards * ORDERS_PER_PASS + min(self._order, ORDERS_PER_PASS - 1)
        cohort.history.add(order, self.step, kind, site, cohort.depth)

    def _pass(self, number: ev.PassNumber) -> Pass | None:
        return next((backward for backward in reversed(self._recent) if backward.began.number == number), None)

    def _died(self, event: ev.LeavesDied) -> None:
        for cohort in self.cohorts.exactly(event.leaves):
            cohort.release()
            self.parameters.died(cohort)
            self.cohorts.remove(cohort)
            if cohort in self._unowned and not any(leaf.is_parameter for leaf in cohort.leaves):
                del self._unowned[cohort]

    def _optimizer_changed(self, event: ev.OptimizerChanged) -> None:
        record = self.record_of(event.optimizer)
        left = set(record.leaves).difference(event.leaves)
        for cohort in self.cohorts.exactly(tuple(leaf for leaf in left if leaf in self.cohorts.of_leaf)):
            cohort.optimizers = tuple(other for other in cohort.optimizers if other is not record)
        for cohort in self.cohorts.exactly(event.leaves):
            others = (other for other in cohort.optimizers[-_MOST_HOLDERS:] if other.is_alive and other is not record)
            cohort.optimizers = (*others, record)
            if self.on_new_model and self.updates.count and not cohort.updates:
                self.on_new_model()
        record.leaves, record.repeated, record.has_empty_group = event.leaves, event.repeated, event.has_empty_group

    def _optimizer_loaded(self, event: ev.OptimizerLoaded) -> None:
        self.record_of(event.optimizer).loads += 1

    def _optimizer_died(self, event: ev.OptimizerDied) -> None:
        if record := self.optimizers.pop(event.optimizer, None):
            record.is_alive = False

    def _began(self, event: ev.BackwardBegan) -> None:
        if self.dropped.passes:
            self.dropped.settle()
        if (source := self.sites.get(event.site)) is None:
            source = self.sites[event.site] = BackwardSite(event.site)
        source.passes += 1
        self._early_moments = []
        self.backwards, self._order = event.number, 0
        self.step += bool(self.updates.owners)
        if self.updates.owners:
            self._unowned = {}
        self.updates.owners.clear()
        if self.latest:
            self.latest.unowned = ()  # or each pass would keep the one before it alive
        self.latest = Pass(source, event, source.passes, self.step, event.loss, set())
        self._recent.append(self.latest)
        if len(self.course.passes) + len(self.course.steps) >= MOST_UNFOLDED:
            self.course.fold()
        self.course.passes.append(self.latest)
        gauge = source.gauge
        if event.loss is not None and not abs(event.loss) <= (gauge.limit if gauge else sys.float_info.max):
            self.incidents.odd_pass = 0 if gauge and gauge.episode and not gauge.episode.since else event.number
        if event.number == 1:
            self.first_loss = event.loss

    def _norm_measured(self, event: ev.NormMeasured) -> None:
        if backward := self.latest if event.number == self.backwards else self._pass(event.number):
            backward.norm, backward.is_clipped = event.norm, event.is_clipped
            if gauge := backward.source.gauge:
                self.squares = None
                self.incidents.add(None, gauge.leaves, event.norm, backward.step, (event.number,), backward.site)

    def _fill_in(self, moment: ev.Moment) -> None:
        moment.step, moment.updates = self.step, self.updates.count
        moment.next_step = self.step + bool(self.updates.owners)
        if self.latest and not self.latest.owners and len(self._early_moments) < 64:
            self._early_moments.append(moment)

    def _added(self, event: ev.GradAdded) -> None:
        backward = self.latest if event.number == self.backwards else self._pass(event.number)
        if backward is None:
            return
        evaluating = self.cohorts.exactly(event.evaluating) if event.evaluating else ()
        if event.unsynced:
            for reason in set(event.unsynced.values()):
                self.cohorts.exactly(tuple(leaf for leaf, why in event.unsynced.items() if why == reason))
        cohorts = self.cohorts.exactly(event.leaves)
        step = cohorts[0].step + 1 if len(cohorts) == 1 else step_of(backward, cohorts)
        self.step = backward.step = max(step, backward.step) if backward.owners else step  # it may come in parts
        if self._early_moments and backward is self.latest:
            for moment in self._early_moments:
                moment.step = moment.next_step = self.step
            self._early_moments = []
        source = backward.source
        if backward.loss is not None and not backward.owners:
            source.gauge = self.incidents.add(source, event.leaves, backward.loss, step, (event.number,), source.site)
        source.owners = backward.owners
        for cohort in cohorts:
            if cohort.last_pass is backward:
                continue
            if not cohort.backwards:
                # A tensor that joins late goes on from its own optimizer's step, not from another model's.
                joined_at = cohort.optimizers[-1].step if cohort.optimizers else backward.step - 1
                cohort.step = cohort.step or joined_at
                cohort.first_step = cohort.step + 1
            if not (pending := cohort.pending):
                cohort.is_counted = bool(cohort.optimizers or cohort.updates)
            else:
                _accumulate(backward, pending)
                if len(pending) >= MOST_PENDING:
                    pending = pending[: MOST_PENDING // 2] + pending[MOST_PENDING // 2 + 1 :]
            cohort.pending = (*pending, backward)
            backward.open += cohort.is_counted * len(cohort.leaves)
            backward.owners.update(cohort.optimizers or (None,))
            if not cohort.optimizers:
                backward.unowned += (cohort,)
                if len(self._unowned) < _MOST_UNOWNED:
                    self._unowned[cohort] = None
            cohort.read_before = None if cohort.is_zero else cohort.read_at or cohort.read_before
            cohort.read_at = cohort.cleared_read = None
            cohort.is_inspected = cohort.was_dropped = cohort.is_zero = False
            cohort.is_scaled = backward.began.is_scaled
            cohort.is_evaluating = bool(evaluating) and next(iter(cohort.leaves)) in event.evaluating
            cohort.unsynced = event.unsynced.get(next(iter(cohort.leaves))) if event.unsynced else None
            cohort.last_pass = backward
            cohort.depth += 1
            cohort.backwards += 1
            cohort.history.add(event.number * ORDERS_PER_PASS, self.step, "backward", backward.began.site, cohort.depth)

    def _sampled(self, event: ev.GradsSampled) -> None:
        if backward := self._pass(event.number):
            backward.samples = {**(backward.samples or {}), **event.samples}

    def _read(self, event: ev.GradRead) -> None:
        self._order += 1
        for cohort in self.cohorts.exactly(event.leaves):
            if cohort.read_at is None:
                self._judge(facts.FirstRead(cohort, event.site))
                cohort.reads += 1
                self._mark(cohort, "read", event.site)
            cohort.read_at = cohort.last_read = event.site
            cohort.unsynced = None
            for backward in cohort.pending:
                backward.is_used = True
                if not cohort.optimizers:
                    backward.source.consumers.add(None)

    def _inspected(self, event: ev.GradInspected) -> None:
        for cohort in self.cohorts.exactly(event.leaves):
            cohort.is_inspected = True
            for backward in cohort.pending:
                backward.is_inspected = True

    def _clipped(self, event: ev.GradClipped) -> None:
        cohorts = self.cohorts.exactly(event.leaves)
        is_routine = bool(cohorts) and not event.is_thrown_away
        for cohort in cohorts:
            is_routine = is_routine and len(cohort.pending) == 1 and not cohort.is_scaled
        self.clips += 1
        self._judge(facts.Clipped(event, cohorts), is_routine)
        if not event.is_thrown_away:
            for cohort in cohorts:
                cohort.is_inspected = True
                if cohort.pending or cohort.is_foreign:
                    cohort.clipped_to = min(cohort.clipped_to, event.limit or 0.0)
                for backward in cohort.pending:
                    backward.is_inspected = True

    def _escaped(self, event: ev.GradEscaped) -> None:
        for cohort in self.cohorts.exactly(event.leaves):
            cohort.reads += 1
        if event.number and (backward := self._pass(event.number)):
            backward.is_used = True

    def _drop(self, cohort: Cohort, site: Site, overwrites: bool) -> None:
        if cohort.pending and cohort.read_at:
            cohort.cleared_read = cohort.read_at
        elif cohort.pending:
            cohort.was_dropped = True
            for backward in cohort.pending:
                if not backward.is_used and not cohort.is_inspected:
                    backward.drops += (Drop(cohort, tuple(cohort.leaves), site, overwrites),)
                    self.dropped.passes[backward] = None
        cohort.release()
        cohort.spent, cohort.depth = None, 0

    def _cleared(self, event: ev.GradCleared) -> None:
        self._order += 1
        order = self.backwards * ORDERS_PER_PASS + min(self._order, ORDERS_PER_PASS - 1)
        for cohort in self.cohorts.exactly(event.leaves):
            if cohort.pending or cohort.is_foreign or cohort.read_at or cohort.read_before or cohort.is_inspected:
                self._drop(cohort, event.site, False)
            cohort.spent, cohort.depth = None, 0
            cohort.is_zero = not event.to_none
            cohort.clears += 1
            cohort.last_clear, cohort.last_clear_pass = event.site, self.backwards
            cohort.is_cleared_in_bulk = event.by_zero_grad
            cohort.history.add(order, self.step, "clear", event.site, 0)

    def _written(self, event: ev.GradWritten) -> None:
        for cohort in self.cohorts.exactly(event.leaves):
            if event.replaces and not cohort.read_at:
                self._drop(cohort, event.site, True)
            for backward in cohort.pending:
                backward.is_used = True
            if not cohort.pending or event.replaces:
                cohort.spent = cohort.read_before = None
            if not cohort.pending:
                cohort.read_at = None
            cohort.is_foreign = True
            cohort.is_zero = cohort.is_scaled = False
            cohort.unsynced = None
            cohort.writes += 1

    def _grad_found(self, event: ev.GradFound) -> None:
        for cohort in self.cohorts.exactly(event.leaves):
            cohort.is_foreign = True

    def _unscaled(self, event: ev.GradUnscaled) -> None:
        for cohort in self.cohorts.exactly(event.leaves):
            cohort.is_scaled = False

    def _rebound(self, event: ev.Rebound | ev.UpdateDropped) -> None:
        cohort = next((cohort for cohort in self.cohorts if event.leaf in cohort.leaves), None)
        if cohort and (isinstance(event, ev.Rebound) or event.variable) and event.site.line:
            self._order += 1
            self._mark(cohort, "rebind", event.site)

    def _resumed(self, event: ev.Resumed) -> None:
        self.dropped.passes.clear()
        self.cohorts.rebuild(event.leaves)
        for cohort in self.cohorts.living:
            cohort.release()
            cohort.spent = cohort.cleared_read = cohort.last_streak = cohort.last_pass = None
            cohort.depth, cohort.is_zero = 0, False
            cohort.history.skip()


def _accumulate(backward: Pass, pending: tuple[Pass, ...]) -> None:
    """Add to the pass's loss that of the last pass from its site whose gradient is still waiting for an update."""
    for earlier in reversed(pending):
        if earlier.source is backward.source:
            if not (earlier.is_applied or earlier.is_continued) and None not in (earlier.loss, backward.loss):
                before = earlier.loss if earlier.total is None else earlier.total
                backward.total, earlier.is_continued = (before or 0.0) + (backward.loss or 0.0), True
            return

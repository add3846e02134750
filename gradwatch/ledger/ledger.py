"""The ledger follows what each backward pass adds to `.grad`. This part records the updates that apply it."""

from collections.abc import Callable
from operator import attrgetter

from msgspec.structs import replace

from gradwatch.ledger import facts
from gradwatch.ledger.contributions import Contributions
from gradwatch.ledger.course import MOST_UNFOLDED, Stepped
from gradwatch.ledger.history import ORDERS_PER_PASS
from gradwatch.ledger.records import (
    Cohort,
    MissingGradStreak,
    Owner,
    Update,
)
from gradwatch.model import events as ev
from gradwatch.model.subjects import Site

_number_of = attrgetter("began.number")
_MOVES_BEFORE_A_STEP = 8
"""Weights that move this often, under an optimizer that never steps, are being updated by hand."""
_MOVES_OF_ONE_STEP = 2
"""SAM moves the weights out and back before its first step, so a run that ends there has made no update."""


class Ledger(Contributions):
    def __init__(self, judge: Callable[..., None]) -> None:
        super().__init__(judge)
        self.handlers |= {ev.WeightsMoved: self._moved, ev.Step: self._step}

    def _moved(self, event: ev.WeightsMoved) -> None:
        """Decide whether a change that was seen in the weights counts as an update, as one by hand does."""
        for cohort in self.cohorts.exactly(event.leaves):
            self._judge(facts.Moved(cohort, event.is_reset))
            cohort.moves += 1
            if cohort.moved_after and cohort.moves > _MOVES_BEFORE_A_STEP:
                self._count_earlier_moves(cohort)
            if event.by_compiled_step and cohort.pending and cohort.optimizers:
                owner = cohort.optimizers[-1]
                self._apply(owner, cohort.pending[-1].site, [cohort], self._count(cohort))
            elif cohort.optimizers and (cohort.is_stepped or cohort.moves <= _MOVES_BEFORE_A_STEP):
                # With an optimizer in charge, a move by hand is a perturbation, as in SAM or adversarial training.
                is_read = (cohort.pending and cohort.read_at) or cohort.cleared_read
                if (
                    is_read
                    and not cohort.is_stepped
                    and cohort.last_pass
                    and cohort.last_pass not in cohort.moved_after
                ):
                    cohort.moved_after += (cohort.last_pass,)
                cohort.read_at = cohort.read_before = None
            elif cohort.pending and cohort.read_at:
                self._apply(None, cohort.read_at, [cohort], self._count(cohort))
            elif cohort.cleared_read and cohort.last_pass:
                update = Update(None, cohort.cleared_read, self._count(cohort), cohort.last_pass.site)
                cohort.last_pass.source.update = update
                cohort.last_pass.source.note_trained(cohort)
                cohort.updates, cohort.last_update, cohort.cleared_read = cohort.updates + 1, update, None
                self._mark(cohort, "update", update.site)
            for backward in cohort.pending:
                backward.is_inspected = True

    def _count_earlier_moves(self, cohort: Cohort) -> None:
        """Count the moves that were taken for perturbations as updates, since the optimizer has still not stepped."""
        passes, cohort.moved_after = cohort.moved_after, ()
        if cohort.is_stepped:
            return
        for backward in passes:
            self.updates.count += not backward.is_applied
            cohort.updates, cohort.step = cohort.updates + 1, cohort.step + 1
            backward.is_used, backward.is_applied, backward.step = True, True, cohort.step

    def finish(self) -> None:
        """Decide what was still open, as the run ends here."""
        self.dropped.settle()
        for cohort in self.cohorts:
            if len(cohort.moved_after) > _MOVES_OF_ONE_STEP:
                self._count_earlier_moves(cohort)

    def _step(self, event: ev.Step) -> None:
        """Record an `optimizer.step()`, with the tensors that it updated and those that it skipped."""
        record = self.optimizers.get(event.optimizer) or self.record_of(event.optimizer)
        if event.frozen:
            self.cohorts.exactly(event.frozen)
        skipped = self.cohorts.exactly(event.skipped) if event.skipped else []
        cohorts = self.cohorts.exactly(event.leaves)
        everyone, frozen = cohorts + skipped, self.cohorts.containing(event.frozen) if event.frozen else ()
        for cohort in everyone:
            cohort.is_frozen = cohort in frozen
        if event.is_repeat:
            cohorts = [cohort for cohort in cohorts if cohort.pending]
        record.steps += not event.is_repeat
        record.last_step, record.last_pass = event.site, self.backwards
        if record.steps == 1:
            record.first_pass = self.backwards
        self._order += 1
        self.step = step = self.updates.add(record, everyone, event.is_repeat)
        latest = self.latest
        if not everyone:
            self.step = step = record.steps
        record.step = step
        if not event.is_repeat:
            course = self.course
            if len(course.steps) >= MOST_UNFOLDED:
                course.fold()
            figures = event.rate, event.lowest_rate, event.unclipped, event.is_clipped
            course.last_step = Stepped(record, event.site, step, self.backwards, *figures)
            course.steps.append(course.last_step)
            if event.unclipped is not None and cohorts and (pending := cohorts[0].pending):
                self.squares, passes = event.squares, list(map(_number_of, pending))
                self.incidents.add(None, event.leaves, event.unclipped, step, passes, event.site)
        order = self.backwards * ORDERS_PER_PASS + min(self._order, ORDERS_PER_PASS - 1)
        for cohort in skipped:
            streak = earlier = cohort.last_streak
            if not streak or streak.updates_before != cohort.updates or streak.is_frozen != cohort.is_frozen:
                streak = MissingGradStreak(
                    record, record.steps - 1, cohort.updates, step, self.backwards, cohort.is_frozen
                )
            is_by_clear = latest and cohort.last_pass is latest and not streak.is_by_clear
            cohort.last_streak = replace(streak, is_by_clear=True) if is_by_clear else streak
            if not cohort.is_frozen:
                cohort.history.add(order, step, "skip", event.site, cohort.depth)
                if streak is not earlier:
                    cohort.history.hold_onset()
        if latest and latest.unowned:
            unowned, latest.unowned = latest.unowned, ()
            for cohort in unowned:
                is_weight = cohort.backwards > 1 or next(iter(cohort.leaves)).is_parameter
                if cohort.pending and is_weight and not (cohort.reads or cohort.moves or cohort.optimizers):
                    self._mark(cohort, "skip", event.site)
        if latest and not cohorts and record not in latest.owners:
            latest.precedes_unrelated_step = True
        if skipped:
            for cohort in self._unowned:
                if record not in cohort.passed_over_by:
                    cohort.passed_over_by = (*cohort.passed_over_by[-7:], record)
            self._judge(facts.Skipped(Update(record, event.site, step, None, True), skipped))
        self._apply(record, event.site, cohorts, step, event)

    def _count(self, cohort: Cohort) -> int:
        """Count an update that was seen as a change of the weights, and give its step."""
        self._order += 1
        self.step = self.updates.add(None, [cohort])
        return self.step

    def _apply(self, owner: Owner, site: Site, cohorts: list[Cohort], step: int, event: ev.Step | None = None) -> None:
        """Tell the rules of an update, and then mark the gradients as `spent`: applied, but not yet cleared."""
        fresh, is_routine = None, bool(event and event.rate != 0 and cohorts and owner and not owner.repeated)
        fed_again = []
        for cohort in cohorts:
            if fresh is None and cohort.pending:
                fresh = cohort.pending[-1].began.site
            is_odd = cohort.spent or cohort.is_frozen or cohort.is_scaled or cohort.unsynced or cohort.is_evaluating
            if (streak := cohort.last_streak) and streak.updates_before == cohort.updates and not streak.is_frozen:
                fed_again.append(cohort)
            if is_odd or cohort.depth > 1 or len(cohort.pending) != 1:
                is_routine = False
        update = Update(owner, site, step, fresh, event is not None)
        for cohort in cohorts:
            for backward in cohort.pending:
                source = backward.source
                if not backward.is_applied:
                    source.note_loss(backward.loss)
                    backward.step = step  # until now, a site's first pass through several models could only guess
                backward.is_used = backward.is_applied = True
                source.update = update
                if cohort.read_at and owner:
                    source.routine_reads.add(cohort.read_at.place)
                if cohort.updates < 2 or not source.trained:
                    source.note_trained(cohort)
                if len(source.consumers) < 64:
                    source.consumers.add(owner)
        if fed_again:
            self._judge(facts.FedAgain(fed_again))
        self._judge(facts.Applied(update, cohorts, event), is_routine)
        order = self.backwards * ORDERS_PER_PASS + min(self._order, ORDERS_PER_PASS - 1)
        for cohort in cohorts:
            if cohort.spent:  # only now is it known that no clear came in time
                for backward in cohort.pending:
                    cohort.history.flag(backward.began.number * ORDERS_PER_PASS, "stale")
            cohort.history.add(order, self.step, "update", site, cohort.depth, (cohort.spent and "stale") or "")
            cohort.release()
            cohort.updates, cohort.last_update, cohort.cleared_read = cohort.updates + 1, update, None
            cohort.spent = None if cohort.is_zero else update

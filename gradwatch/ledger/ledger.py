"""This module holds `Ledger`, which follows each backward pass's gradient from `.grad` to the update that applies it.

The base class, in `contributions.py`, records what `.grad` holds. This class adds the two ways in which weights change:
`optimizer.step()`, and writes by the program (*moves*), which may be an update *by hand* such as `w -= lr * w.grad`.
`rules/engine/runner.py` owns the ledger and feeds it events. The ledger tells the rules what it concludes through the
*facts* of `facts.py`, and they decide whether a gradient was stale or lost.

A *cohort* is a set of leaf tensors with one history, and so one record. A pass is *pending* on it until an update
applies that gradient or a clear drops it. The *owner* of an update is its optimizer, or `None` for one by hand. A
*step* is the number of an update within its own model.
"""

from collections.abc import Callable
from operator import attrgetter

from msgspec.structs import replace

from gradwatch.ledger import facts
from gradwatch.ledger.contributions import Contributions
from gradwatch.ledger.curves import MOST_UNFOLDED, Stepped
from gradwatch.ledger.history import ORDERS_PER_PASS
from gradwatch.ledger.records import (
    Cohort,
    MissingGradStreak,
    OptimizerRecord,
    Owner,
    Pass,
    Update,
)
from gradwatch.ledger.updates import trained_by_line
from gradwatch.model import events as ev
from gradwatch.model.subjects import Site

_number_of = attrgetter("began.number")
_MOST_CONSUMERS = 64
_MOST_PASSED_OVER_BY = 8
_MOVES_BEFORE_A_STEP = 8
"""Weights that move more often than this, under an optimizer that never steps, are being updated by hand."""
_MOVES_OF_ONE_STEP = 2
"""SAM moves the weights out and back before its first step, so a run that ends there has made no update."""


class Ledger(Contributions):
    """This class adds the updates of weights to what `Contributions` records."""

    def __init__(self, tell_rules: Callable[..., None]) -> None:
        super().__init__(tell_rules)
        self.handlers |= {ev.WeightsMoved: self._moved, ev.Step: self._step}

    def _moved(self, event: ev.WeightsMoved) -> None:
        """Record a change of weights outside any observed step. The first of these that applies decides what it is:

        - If a compiled step made it, it is an update by the cohort's optimizer.
        - If an optimizer holds the weights, it is only a perturbation, unless that optimizer has never stepped and the
          weights keep moving.
        - If the program has read `.grad` since the last pass, it is an update by hand.

        Otherwise it is only counted.
        """
        moved = self.cohorts.exactly(event.leaves)
        for cohort in moved:
            self._tell_rules(facts.Moved(cohort, event.is_reset))
            grad, counts = cohort.grad, cohort.counts
            if cohort.step and not (counts.updates or cohort.optimizers) and (grad.read_at or grad.cleared_read):
                self._start_by_hand(cohort, moved)
            counts.moves += 1
            if cohort.moved_after and counts.moves > _MOVES_BEFORE_A_STEP:
                self._count_earlier_moves(cohort)
            if event.by_compiled_step and grad.pending and cohort.optimizers:
                self._apply(cohort.optimizers[-1], grad.pending[-1].site, [cohort], self._count_update(cohort))
            elif cohort.optimizers and (cohort.is_stepped or counts.moves <= _MOVES_BEFORE_A_STEP):
                _note_perturbation(cohort)
            elif grad.pending and grad.read_at:
                self._apply(None, grad.read_at, [cohort], self._count_update(cohort))
            elif grad.cleared_read and (backward := cohort.latest.backward):
                self._apply_after_clear(cohort, backward, grad.cleared_read)
            for pending in grad.pending:
                pending.is_inspected = True

    def _start_by_hand(self, cohort: Cohort, moved: list[Cohort]) -> None:
        """Let a cohort that is first updated by hand join those of its pass that its line trains, or that move too."""
        backward = cohort.latest.backward
        if backward and not backward.source.renewed:
            reached = [other for other in self.cohorts if other.latest.backward is backward and other.counts.updates]
            trained_with = trained_by_line(backward, reached) + [other for other in moved if other in reached]
            self.updates.start_by_hand(cohort, trained_with)

    def _apply_after_clear(self, cohort: Cohort, backward: Pass, read_at: Site) -> None:
        """Record an update by hand from a gradient that the program read, and cleared before it changed the weights."""
        update = Update(None, read_at, self._count_update(cohort), backward.site)
        backward.source.update = update
        backward.source.note_trained(cohort)
        cohort.counts.updates += 1
        cohort.latest.update = update
        cohort.grad.cleared_read = None
        self._mark(cohort, "update", read_at)

    def _count_earlier_moves(self, cohort: Cohort) -> None:
        """Count the moves that were taken for perturbations as updates, unless the optimizer has stepped after all."""
        passes, cohort.moved_after = cohort.moved_after, ()
        if cohort.is_stepped:
            return
        for backward in passes:
            if not backward.is_applied:  # the tensors of one pass share its update
                self.updates.count += 1
            cohort.counts.updates += 1
            cohort.step += 1
            backward.is_used = backward.is_applied = True
            backward.step = cohort.step

    def finish(self) -> None:
        """Decide what was still open, as the run ends here."""
        self.dropped.settle()
        for cohort in self.cohorts:
            if len(cohort.moved_after) > _MOVES_OF_ONE_STEP:
                self._count_earlier_moves(cohort)

    def _step(self, event: ev.Step) -> None:
        """Record an `optimizer.step()`, with the tensors that it updates and those that it skips for lack of
        a `.grad`.
        """
        record = self.optimizers.get(event.optimizer) or self.record_of(event.optimizer)
        if event.frozen:
            self.cohorts.exactly(event.frozen)  # splits the frozen leaves from the others
        skipped = self.cohorts.exactly(event.skipped) if event.skipped else []
        cohorts = self.cohorts.exactly(event.leaves)
        all_cohorts = cohorts + skipped
        frozen = self.cohorts.containing(event.frozen) if event.frozen else ()
        for cohort in all_cohorts:
            cohort.is_frozen = cohort in frozen

        # Number the step.
        if event.is_repeat:  # a step such as that of LBFGS has run its closure again
            cohorts = [cohort for cohort in cohorts if cohort.grad.pending]
        else:
            record.steps += 1
        record.last_step, record.last_pass = event.site, self.backwards
        if record.steps == 1:
            record.first_pass = self.backwards
        self._order += 1
        step = self.updates.add(record, all_cohorts, event.is_repeat)
        if cohorts:
            self.updates.is_idle = False
        if not all_cohorts:  # an optimizer without tensors has no model whose steps it could count
            step = record.steps
        self.step = record.step = step

        # Add its figures to the curves, and its gradient norm to the search for spikes.
        if not event.is_repeat:
            curves = self.curves
            if len(curves.steps) >= MOST_UNFOLDED:
                curves.fold()
            figures = event.lr, event.lowest_lr, event.unclipped, event.is_clipped
            curves.last_step = Stepped(record, event.site, step, self.backwards, *figures)
            curves.steps.append(curves.last_step)
            if event.unclipped is not None and cohorts and (pending := cohorts[0].grad.pending):
                self.squares = event.squares
                passes = list(map(_number_of, pending))
                self.incidents.add(None, event.leaves, event.unclipped, step, passes, event.site)

        latest = self.latest
        if latest and latest.unowned:
            self._mark_left_out(latest, event.site)
        if latest and not cohorts and record not in latest.owners:
            latest.precedes_unrelated_step = True
        if skipped:
            self._skip(record, event.site, skipped)
        self._apply(record, event.site, cohorts, step, event)

    def _skip(self, optimizer: OptimizerRecord, site: Site, skipped: list[Cohort]) -> None:
        """Record that a step has found no gradient on these cohorts, and tell the rules.

        Each cohort begins or continues a streak of such steps. Leaves in no optimizer that the same passes reached
        remember this optimizer, since they may have replaced the skipped ones in the model.
        """
        order = self.backwards * ORDERS_PER_PASS + min(self._order, ORDERS_PER_PASS - 1)
        for cohort in skipped:
            streak, updates = cohort.latest.streak, cohort.counts.updates
            is_new = streak is None or streak.updates_before != updates or streak.is_frozen != cohort.is_frozen
            if streak is None or is_new:
                streak = MissingGradStreak(
                    optimizer, optimizer.steps - 1, updates, self.step, self.backwards, cohort.is_frozen
                )
            if self.latest and cohort.latest.backward is self.latest and not streak.is_by_clear:
                streak = replace(streak, is_by_clear=True)
            cohort.latest.streak = streak
            if not cohort.is_frozen:
                cohort.history.add(order, self.step, "skip", site, cohort.grad.depth)
                if is_new:
                    cohort.history.hold_onset()
        for cohort in self._unowned:
            if optimizer not in cohort.passed_over_by:
                cohort.passed_over_by = (*cohort.passed_over_by, optimizer)[-_MOST_PASSED_OVER_BY:]
        self._tell_rules(facts.Skipped(Update(optimizer, site, self.step, is_step=True), skipped))

    def _mark_left_out(self, backward: Pass, site: Site) -> None:
        """Show a step as a skip on the timelines of weights that the pass reached, and that nothing trains."""
        unowned, backward.unowned = backward.unowned, ()
        for cohort in unowned:
            counts = cohort.counts
            is_weight = counts.backwards > 1 or next(iter(cohort.leaves)).is_parameter
            if cohort.grad.pending and is_weight and not (counts.reads or counts.moves or cohort.optimizers):
                self._mark(cohort, "skip", site)

    def _count_update(self, cohort: Cohort) -> int:
        """Count an update that was seen as a change of the weights, and return its step."""
        self._order += 1
        self.step = self.updates.add_by_hand(cohort)
        return self.step

    def _apply(self, owner: Owner, site: Site, cohorts: list[Cohort], step: int, event: ev.Step | None = None) -> None:
        """Tell the rules of an update while the cohorts still show what it applies, and then mark that as applied.

        An optimizer's step is *routine*, and most rules skip it, if each cohort holds one new gradient and nothing is
        unusual. This runs on every step, so it is one function: helpers would each cost a call.
        """
        is_routine = bool(event and event.lr != 0 and cohorts and owner and not owner.repeated)
        backward_site = None
        fed_again = []
        for cohort in cohorts:
            grad, streak = cohort.grad, cohort.latest.streak
            if backward_site is None and grad.pending:
                backward_site = grad.pending[-1].began.site
            if streak and streak.updates_before == cohort.counts.updates and not streak.is_frozen:
                fed_again.append(cohort)
            is_unusual = grad.applied_by or grad.is_scaled or grad.unsynced or cohort.is_frozen or cohort.is_evaluating
            if is_unusual or grad.depth > 1 or len(grad.pending) != 1:
                is_routine = False
        update = Update(owner, site, step, backward_site, is_step=event is not None)

        # Record on each pending pass, and on its `backward()` line, that this update has applied it.
        for cohort in cohorts:
            for backward in cohort.grad.pending:
                source = backward.source
                if not backward.is_applied:
                    source.note_loss(backward.loss)
                    backward.step = step  # until now, a site's first pass through several models could only guess
                elif step > backward.step and (owner is None or (backward.hand_model and backward is self.latest)):
                    backward.step = step  # by hand, each cohort is applied apart from the others
                backward.is_used = backward.is_applied = True
                source.update = update
                if cohort.grad.read_at and owner:
                    source.routine_reads.add(cohort.grad.read_at.file_line)
                if cohort.counts.updates < 2 or not source.trained:
                    source.note_trained(cohort)
                if len(source.consumers) < _MOST_CONSUMERS:
                    source.consumers.add(owner)

        if fed_again:
            self._tell_rules(facts.FedAgain(fed_again))
        self._tell_rules(facts.Applied(update, cohorts, event), is_routine)

        # The gradient stays in `.grad` until it is cleared. To apply it once more would be stale.
        order = self.backwards * ORDERS_PER_PASS + min(self._order, ORDERS_PER_PASS - 1)
        for cohort in cohorts:
            grad = cohort.grad
            if grad.applied_by:
                for backward in grad.pending:
                    cohort.history.flag(backward.began.number * ORDERS_PER_PASS, "stale")
            cohort.history.add(order, self.step, "update", site, grad.depth, "stale" if grad.applied_by else "")
            cohort.release()
            cohort.counts.updates += 1
            cohort.latest.update = update
            grad.cleared_read = None
            grad.applied_by = None if grad.is_zero else update


def _note_perturbation(cohort: Cohort) -> None:
    """Record a move of weights that an optimizer is in charge of, as in SAM or adversarial training, as no update.

    Until that optimizer has stepped, remember the pass: the program may turn out to use it only for `zero_grad()`.
    """
    grad, backward = cohort.grad, cohort.latest.backward
    is_read = (grad.pending and grad.read_at) or grad.cleared_read
    if is_read and not cohort.is_stepped and backward and backward not in cohort.moved_after:
        cohort.moved_after += (backward,)
    grad.read_at = grad.read_before = None

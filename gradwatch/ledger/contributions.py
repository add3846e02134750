"""This module holds the part of the ledger that follows what `.grad` holds: passes, reads, clips, clears and writes.

The rules tell a stale or discarded gradient from these records. A *contribution* is what one backward *pass* adds to a
leaf tensor's `.grad`. The pass is *pending* there until an update applies it or a clear drops it. Leaves with the same
history share one record, a *cohort*. An *owner* of a pass is an optimizer whose leaves it reached, or `None` for leaves
in none. Each pass is also given its step here, and its loss goes to the training curves and the search for spikes.

The state is in the base class, in `state.py`, and `ledger.py` adds the updates. `rules/engine/runner.py` calls these
methods through `handlers`. Most run on every training step, so they repeat a few expressions where a helper would cost
a call.
"""

import sys
from collections.abc import Callable

from gradwatch.ledger import facts
from gradwatch.ledger.curves import MOST_UNFOLDED
from gradwatch.ledger.history import ORDERS_PER_PASS
from gradwatch.ledger.records import (
    MOST_PENDING,
    BackwardSite,
    Cohort,
    Drop,
    GradState,
    HandModel,
    Pass,
)
from gradwatch.ledger.state import LedgerState
from gradwatch.ledger.updates import step_of
from gradwatch.model import events as ev
from gradwatch.model.probe_events import GradsSampled
from gradwatch.model.subjects import Leaves, Site

_MOST_UNOWNED = 256


class Contributions(LedgerState):
    """This class records each backward pass, and all that the program does with `.grad` short of an update."""

    def __init__(self, tell_rules: Callable[..., None]) -> None:
        super().__init__(tell_rules)
        self.handlers |= {
            ev.BackwardBegan: self._began,
            ev.NormMeasured: self._norm_measured,
            ev.GradAdded: self._added,
            GradsSampled: self._sampled,
            ev.GradRead: self._read,
            ev.GradInspected: self._inspected,
            ev.GradEscaped: self._escaped,
            ev.GradCleared: self._cleared,
            ev.GradClipped: self._clipped,
            ev.GradWritten: self._written,
            ev.GradFound: self._grad_found,
            ev.GradUnscaled: self._unscaled,
        }

    def _began(self, event: ev.BackwardBegan) -> None:
        """Open the record of a backward pass. Which leaves it reaches is recorded later, by `_added`."""
        if self.dropped.passes:
            self.dropped.settle()
        if (source := self.sites.get(event.site)) is None:
            source = self.sites[event.site] = BackwardSite(event.site)
        source.passes += 1
        self._early_moments = []
        self.backwards = event.number
        self._order = 0
        if self.updates.owners:  # an update has run since the last pass
            self.step += 1
            self._unowned = {}
        self.updates.owners.clear()
        if self.latest:
            self.latest.unowned = ()  # or each pass would keep the one before it alive
        self.latest = Pass(source, event, source.passes, self.step, event.loss, set())
        self._recent.append(self.latest)
        if len(self.curves.passes) + len(self.curves.steps) >= MOST_UNFOLDED:
            self.curves.fold()
        self.curves.passes.append(self.latest)

        # Tell the observer at once if the loss may be a spike, so that it can gather evidence during this pass.
        gauge = source.gauge
        limit = gauge.limit if gauge else sys.float_info.max
        if event.loss is not None and not abs(event.loss) <= limit:  # `not <=` is true for NaN too
            is_known_spike = gauge and gauge.episode and not gauge.episode.since
            self.incidents.odd_pass = 0 if is_known_spike else event.number
        if event.number == 1:
            self.first_loss = event.loss

    def _norm_measured(self, event: ev.NormMeasured) -> None:
        """Record the gradient norm of a pass that the program is about to apply by hand."""
        backward = self.latest if event.number == self.backwards else self._recent_pass(event.number)
        if backward:
            backward.norm, backward.is_clipped = event.norm, event.is_clipped
            # A line that has trained nothing while another has may only read gradients, as for a saliency map.
            may_train = backward.source.update or not self.updates.count
            if may_train and (gauge := backward.source.gauge):
                self.squares = None
                self.incidents.add(None, gauge.leaves, event.norm, backward.step, (event.number,), backward.site)

    def _added(self, event: ev.GradAdded) -> None:
        """Record that a pass has added to these leaves' `.grad`. One pass may be reported in several parts."""
        backward = self.latest if event.number == self.backwards else self._recent_pass(event.number)
        if backward is None:
            return
        if event.evaluating or event.unsynced:
            self._split_by_state(event)
        cohorts = self.cohorts.exactly(event.leaves)
        source = backward.source

        # The leaves show which model the pass is for, and so its step. `backward.owners` is empty in its first part.
        if not cohorts[0].counts.backwards and not backward.owners:
            self._continue_steps(source, event.leaves, cohorts)
            is_model = cohorts[0].optimizers or event.leaves[0].is_parameter
            if is_model and self.on_new_model and self.updates.count:
                self.on_new_model()
        step = cohorts[0].step + 1 if len(cohorts) == 1 else step_of(backward, cohorts)
        self.step = backward.step = max(step, backward.step) if backward.owners else step
        if self._early_moments and backward is self.latest:
            for moment in self._early_moments:
                moment.step = moment.next_step = self.step
            self._early_moments = []
        if backward.loss is not None and not backward.owners:
            source.gauge = self.incidents.add(source, event.leaves, backward.loss, step, (event.number,), source.site)
        source.owners = backward.owners

        for cohort in cohorts:
            if cohort.latest.backward is backward:  # an earlier part has reported it
                continue
            grad = cohort.grad
            if not cohort.counts.backwards:
                _set_first_step(cohort, backward)
            if grad.pending:
                _accumulate(backward, grad)
            else:
                grad.is_counted = bool(cohort.optimizers or cohort.counts.updates)
                grad.pending = (backward,)
            if grad.is_counted:
                backward.holder_count += len(cohort.leaves)
            backward.owners.update(cohort.optimizers or (None,))
            if not cohort.optimizers:
                if cohort.hand_model is None:
                    cohort.hand_model = self._join_hand_model(backward, cohort, cohorts)
                earlier = cohort.latest.backward
                # Its first pass went through several models, and only the update showed whose step that was.
                if earlier and earlier.step < cohort.first_step and not cohort.counts.updates:
                    cohort.first_step, cohort.step = earlier.step, earlier.step - 1
                backward.hand_model = backward.hand_model or cohort.hand_model
                backward.unowned += (cohort,)
                if len(self._unowned) < _MOST_UNOWNED:
                    self._unowned[cohort] = None
            grad.read_before = None if grad.is_zero else grad.read_at or grad.read_before
            grad.read_at = grad.cleared_read = None
            grad.is_inspected = grad.was_dropped = grad.is_zero = False
            grad.is_scaled = backward.began.is_scaled
            grad.unsynced = event.unsynced.get(next(iter(cohort.leaves))) if event.unsynced else None
            grad.depth += 1
            cohort.is_evaluating = bool(event.evaluating) and next(iter(cohort.leaves)) in event.evaluating
            cohort.latest.backward = backward
            cohort.counts.backwards += 1
            cohort.history.add(event.number * ORDERS_PER_PASS, self.step, "backward", backward.began.site, grad.depth)

    def _join_hand_model(self, backward: Pass, cohort: Cohort, cohorts: list[Cohort]) -> HandModel:
        """Return the model for a new cohort that no optimizer holds, which the pass has reached among `cohorts`.

        It joins the model of the others. A pass of nothing but new leaves begins another model if the line's last one
        has been trained and is still alive, and otherwise goes on with that.
        """
        model = backward.hand_model or next(filter(None, (other.hand_model for other in cohorts)), None)
        if model is None:
            model = backward.source.hand_model
            if model is None or (model.trained and not self._is_replaced(model)):
                model = HandModel(cohort)
        model.newest, model.newest_leaves = cohort, tuple(cohort.leaves)
        backward.source.hand_model = model
        return model

    def _continue_steps(self, source: BackwardSite, leaves: Leaves, cohorts: list[Cohort]) -> None:
        """Let new leaves go on with the steps of those that they replace, if the program makes new ones for each step.

        That is so with `w = (w - lr * w.grad).detach().requires_grad_()`, where no tensor is ever seen to change. Nor
        is a restart seen, so the report says what the steps of such a line count.
        """
        model = source.hand_model
        if model is None or any(cohort.counts.backwards or cohort.optimizers for cohort in cohorts):
            return
        old = model.newest
        if not old.counts.reads or old.counts.updates > 1 or not self._is_replaced(model):
            return
        for cohort in cohorts:
            cohort.step = old.first_step
        source.renewed = source.renewed or leaves
        if source.gauge:
            self.incidents.hand_on(source, source.gauge.leaves, leaves)

    def _is_replaced(self, model: HandModel) -> bool:
        """Tell whether the model's newest leaves have all been freed, or any that is a parameter. An input may die."""
        dead = [leaf for leaf in model.newest_leaves if leaf not in self.cohorts.of_leaf]
        return len(dead) == len(model.newest_leaves) or any(leaf.is_parameter for leaf in dead)

    def _split_by_state(self, event: ev.GradAdded) -> None:
        """Split the cohorts, so that each has one train or eval mode, and one reason for not being averaged."""
        if event.evaluating:
            self.cohorts.exactly(event.evaluating)
        for reason in set(event.unsynced.values()):
            self.cohorts.exactly(tuple(leaf for leaf, why in event.unsynced.items() if why == reason))

    def _sampled(self, event: GradsSampled) -> None:
        if backward := self._recent_pass(event.number):
            backward.samples = {**(backward.samples or {}), **event.samples}

    def _read(self, event: ev.GradRead) -> None:
        """Record that the program has read `.grad`, which counts as a use of the pending passes."""
        self._order += 1
        for cohort in self.cohorts.exactly(event.leaves):
            if cohort.grad.read_at is None:
                self._tell_rules(facts.FirstRead(cohort, event.site))
                cohort.counts.reads += 1
                self._mark(cohort, "read", event.site)
            cohort.grad.read_at = cohort.latest.read = event.site
            cohort.latest.read_after_update = self.updates.count
            cohort.grad.unsynced = None  # the program may be averaging it over the ranks itself
            for backward in cohort.grad.pending:
                backward.is_used = True
                if not cohort.optimizers:
                    backward.source.consumers.add(None)

    def _inspected(self, event: ev.GradInspected) -> None:
        for cohort in self.cohorts.exactly(event.leaves):
            cohort.grad.is_inspected = True
            for backward in cohort.grad.pending:
                backward.is_inspected = True

    def _clipped(self, event: ev.GradClipped) -> None:
        """Tell the rules of a clip, and note its limit unless it worked on a copy that nothing keeps.

        The clip is *routine*, and most rules skip it, if it acts in place on the unscaled gradient of exactly one pass.
        """
        cohorts = self.cohorts.exactly(event.leaves)
        is_routine = bool(cohorts) and not event.is_thrown_away
        for cohort in cohorts:
            is_routine = is_routine and len(cohort.grad.pending) == 1 and not cohort.grad.is_scaled
        self.clips += 1
        self._tell_rules(facts.Clipped(event, cohorts), is_routine)
        if not event.is_thrown_away:
            for cohort in cohorts:
                cohort.grad.is_inspected = True
                if cohort.grad.pending or cohort.grad.is_foreign:
                    cohort.grad.clipped_to = min(cohort.grad.clipped_to, event.limit or 0.0)
                for backward in cohort.grad.pending:
                    backward.is_inspected = True

    def _escaped(self, event: ev.GradEscaped) -> None:
        """Record that a hook or `autograd.grad` gave the program the gradient, which it may have used."""
        for cohort in self.cohorts.exactly(event.leaves):
            cohort.counts.reads += 1
        if event.number and (backward := self._recent_pass(event.number)):
            backward.is_used = True

    def _drop(self, cohort: Cohort, site: Site, overwrites: bool) -> None:
        """Empty the cohort's gradient, which was cleared or overwritten at `site`.

        If nothing had read or inspected it, its unused passes go to `dropped`, which later decides whether they were
        wasted.
        """
        if cohort.grad.pending and cohort.grad.read_at:
            cohort.grad.cleared_read = cohort.grad.read_at
        elif cohort.grad.pending:
            cohort.grad.was_dropped = True
            for backward in cohort.grad.pending:
                if not backward.is_used and not cohort.grad.is_inspected:
                    backward.drops += (Drop(cohort, tuple(cohort.leaves), site, overwrites),)
                    self.dropped.passes[backward] = None
        cohort.release()
        cohort.grad.applied_by = None
        cohort.grad.depth = 0

    def _cleared(self, event: ev.GradCleared) -> None:
        """Record that `.grad` was set to `None` or to zeros."""
        self._order += 1
        order = self.backwards * ORDERS_PER_PASS + min(self._order, ORDERS_PER_PASS - 1)
        for cohort in self.cohorts.exactly(event.leaves):
            grad = cohort.grad
            # After an update there is nothing to drop, and the test saves the call on an ordinary step.
            if grad.pending or grad.is_foreign or grad.read_at or grad.read_before or grad.is_inspected:
                self._drop(cohort, event.site, overwrites=False)
            grad.applied_by = None
            grad.depth = 0
            grad.is_zero = not event.to_none
            cohort.counts.clears += 1
            cohort.latest.clear = event.site
            cohort.latest.clear_after_pass = self.backwards
            cohort.latest.is_clear_by_zero_grad = event.by_zero_grad
            cohort.history.add(order, self.step, "clear", event.site, 0)

    def _written(self, event: ev.GradWritten) -> None:
        """Record that the program has put values of its own into `.grad`, or has changed it in place."""
        for cohort in self.cohorts.exactly(event.leaves):
            if event.replaces and not cohort.grad.read_at:
                self._drop(cohort, event.site, overwrites=True)
            for backward in cohort.grad.pending:
                backward.is_used = True
            if not cohort.grad.pending or event.replaces:
                cohort.grad.applied_by = cohort.grad.read_before = None
            if not cohort.grad.pending:
                cohort.grad.read_at = None
            if cohort.optimizers and not cohort.counts.backwards:
                self.updates.handed_on = self.backwards
            cohort.grad.is_foreign = True
            cohort.grad.is_zero = cohort.grad.is_scaled = False
            cohort.grad.unsynced = None
            cohort.counts.writes += 1

    def _grad_found(self, event: ev.GradFound) -> None:
        for cohort in self.cohorts.exactly(event.leaves):
            cohort.grad.is_foreign = True

    def _unscaled(self, event: ev.GradUnscaled) -> None:
        for cohort in self.cohorts.exactly(event.leaves):
            cohort.grad.is_scaled = False


def _set_first_step(cohort: Cohort, backward: Pass) -> None:
    """Set the step count of a cohort at its first pass.

    It goes on from its newest optimizer's count if it has one, and otherwise starts at the step of this pass.
    """
    joined_at = cohort.optimizers[-1].step if cohort.optimizers else backward.step - 1
    cohort.step = cohort.step or joined_at
    cohort.first_step = cohort.step + 1


def _accumulate(backward: Pass, grad: GradState) -> None:
    """Add a pass to those pending on a gradient.

    If an earlier one came from the same line and no update has applied it, they are micro-batches, and their losses are
    summed.
    """
    pending = grad.pending
    for earlier in reversed(pending):
        if earlier.source is backward.source:
            if not (earlier.is_applied or earlier.is_continued) and None not in (earlier.loss, backward.loss):
                before = earlier.loss if earlier.total is None else earlier.total
                backward.total = (before or 0.0) + (backward.loss or 0.0)
                earlier.is_continued = True
            break
    if len(pending) >= MOST_PENDING:  # keep the first passes and the latest
        pending = pending[: MOST_PENDING // 2] + pending[MOST_PENDING // 2 + 1 :]
    grad.pending = (*pending, backward)

"""This module holds the rule `wrong-schedule`, which finds a learning-rate scheduler that is out of step with the
optimizer's updates.

`schedule_history.py` adds the observer's events up into a history for each scheduler. In it, `steps` are the calls of
`scheduler.step()`, and `updates` those of `optimizer.step()`. Now and then the observer sends `SchedulerReviewed`, at
which the tests in `find_schedule_faults.py` and two of the rule's own are tried in turn. The first fault becomes a
*draft*, a finding in the making. The engine calls `verdicts` whenever it collects the findings.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gradwatch.blame import uses
from gradwatch.ledger.view import LedgerView
from gradwatch.model import schedule_events as ev
from gradwatch.model.labels import counted
from gradwatch.model.load_events import LoadsChecked
from gradwatch.rules.engine.rule import PROVISIONAL_AFTER, Draft, Outbox, Rule, TraceLine, on
from gradwatch.rules.state import find_schedule_faults as tests
from gradwatch.rules.state.find_schedule_faults import LEAST_UPDATES, Fault
from gradwatch.rules.state.schedule_history import ScheduleChecked, ScheduleHistories, ScheduleHistory

_MOST_SCHEDULERS = 64
_ONLY_AT_THE_END = 1 << 60
"""No count reaches this, so a draft with it as its `min_count_to_report_live` is never shown while the run goes on."""


class WrongSchedule(Rule):
    """This rule keeps each scheduler's history, and a draft for the first fault that it showed at its latest review."""

    name = "wrong-schedule"
    group = "State"
    severity = "warning"
    summary = """
        A learning-rate scheduler is out of step with the updates, or its learning rate never reaches them.
    """
    why = """
        A scheduler counts the calls of its `step()`, and knows nothing of epochs or updates. Sized in epochs and
        stepped on every batch, it is spent at once. It writes the learning rate into the one optimizer that it was
        given, where any later assignment overwrites it.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
        - for step in …
        + schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones=[2, 3])  # in epochs of 10 steps
        + for step in range(40):
              optimizer.step()
        +     if step % 10 == 9:
        +         schedule.step()
    """
    wrong_example_diff = """
        -     if step % 10 …
        -         schedule.step()
        +     schedule.step()
    """
    limits = """
        It knows schedulers that derive from PyTorch's, and follows the highest learning rate among the groups. One that
        steps too seldom is judged when the run ends by itself. Where the run may only have been short, or the harm is
        small, it is a note. A cosine that is meant to cycle past its length gets the warning too.
    """
    evidence = """
        The scheduler's steps against the updates, and the learning rates that those used.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._histories = ScheduleHistories(ledger)
        self._judged: dict[ev.Scheduler, ScheduleHistory] = {}
        """These are the schedulers that have been reviewed, with or without a fault."""
        self._drafts: dict[ev.Scheduler, tuple[Draft, Fault]] = {}
        self._is_resumed = False
        """This tells whether the program resumes a run, so that the end of one optimizer's updates is not the end of
        training."""

    @on(LoadsChecked)
    def loaded(self, event: LoadsChecked) -> None:
        self._is_resumed |= any(state.loaded_at for state in event.optimizers)

    @on(ev.SchedulerFound, ev.SchedulerStepped, ev.LrUsed, ev.LrLoaded, ev.SchedulerDropped, ev.OptimizerDropped)
    def add_to_history(self, event: object) -> None:
        self._histories.handlers[type(event)](event)

    @on(ev.SchedulerReviewed)
    def review(self, event: ev.SchedulerReviewed) -> None:
        """Judge one scheduler afresh, and replace or withdraw its draft."""
        if (history := self._histories.to_judge(event)) is None:
            return
        self.outbox.dispatch(ScheduleChecked(history))
        scheduler = event.scheduler
        if len(self._judged) < _MOST_SCHEDULERS:
            self._judged[scheduler] = history
        if (fault := self._find_fault(history, event)) is None:
            self._drafts.pop(scheduler, None)
        elif scheduler in self._drafts or len(self._drafts) < _MOST_SCHEDULERS:
            self._drafts[scheduler] = self._draft(history, fault), fault

    def _find_fault(self, history: ScheduleHistory, event: ev.SchedulerReviewed) -> Fault | None:
        """Return the first fault that a test finds. Those of too few steps need a scheduler that was seen from its
        making to the end of training."""
        fault = tests.does_not_reach_the_updates(history, event.files)
        fault = fault or tests.does_not_advance(history) or tests.is_over_early(history)
        has_seen_all = event.is_over and history.scheduler.made_at
        if not fault and has_seen_all and history.updates.count >= LEAST_UPDATES and history.updates.peak_lr:
            fault = self._never_steps(history, event.files) or self._is_doubled(history) or tests.falls_short(history)
        return fault or tests.may_run_ahead(history)

    def _never_steps(self, history: ScheduleHistory, files: Sequence[str]) -> Fault | None:
        """Test whether `scheduler.step()` was never called, or only once after the last update."""
        scheduler, steps, updates = history.scheduler, history.steps, history.updates
        is_after_training = steps.count == 1 and steps.last_after == updates.count and not scheduler.steps_in_loop
        if (steps.count and not is_after_training) or updates.changed_at or steps.early:
            return None
        # Compare the lines of the source that call some `step()` with those that have run.
        step_lines = uses.step_calls(files)
        step_sites = [optimizer.last_step for cohort in self.ledger.cohorts() for optimizer in cohort.optimizers]
        step_sites += (other.stepped_at for other in self._judged)
        # A `step()` in the source that never ran may be due in a longer run. Where the files step nothing at all, a
        # framework does the stepping.
        lines_run = {line for site in step_sites for line in (site.file_line, *site.callers)}
        may_step = not step_lines or not lines_run.issuperset(step_lines)
        when = "steps only once, after the last update" if steps.count else "never steps"
        return Fault(
            f"the `{scheduler.kind}` {when}, so the learning rate never changes",
            "call the scheduler's `step()` after each update or epoch, whichever it is sized in",
            f"all {counted(updates.count, 'update')} used a learning rate of {updates.lr:.3g}",
            None if steps.count else scheduler.made_at,
            needs_end=True,
            is_doubtful=not steps.count and may_step and updates.lr > 0.5 * history.base_lr,
        )

    def _is_doubled(self, history: ScheduleHistory) -> Fault | None:
        """Test whether the line that makes a scheduler was copied for a second optimizer, and still names the first."""
        scheduler, steps = history.scheduler, history.steps
        has_original = any(
            (other.optimizer, other.kind, other_history.steps.count)
            == (scheduler.optimizer, scheduler.kind, steps.count)
            for other, other_history in self._judged.items()
            if other.number < scheduler.number
        )
        if not (steps.changes and has_original):
            return None
        scheduled = {scheduler.optimizer, *(other.optimizer for other in self._judged)}
        for record in (record for cohort in self.ledger.cohorts() for record in cohort.optimizers):
            if record.steps >= LEAST_UPDATES and record.optimizer not in scheduled:
                return Fault(
                    f"a second `{scheduler.kind}` is given the same optimizer, while {record.label} has no schedule",
                    f"give it {record.label}",
                    f"both took {counted(steps.count, 'step')}, which left a learning rate of {history.updates.lr:.3g}",
                    scheduler.made_at,
                    needs_end=True,
                )
        return None

    def _draft(self, history: ScheduleHistory, fault: Fault) -> Draft:
        """Describe a fault. One that depends on how the run ends is held back until then."""
        scheduler = history.scheduler
        other = history.replacement.optimizer if history.replacement else None
        lines = [
            TraceLine("created", "the scheduler is made here", scheduler.made_at),
            TraceLine(
                "replaced", "the optimizer that makes the updates is made here", other.made_at if other else None
            ),
            TraceLine("schedule", "the scheduler steps here", scheduler.stepped_at),
        ]
        if fault.is_overwritten:
            lines.append(TraceLine("overwritten", "the learning rate is set again", fault.site, is_inferred=True))
        related = {
            leaf
            for cohort in self.ledger.cohorts()
            if any(record.optimizer in (scheduler.optimizer, other) for record in cohort.optimizers)
            for leaf in cohort.leaves
        }
        return Draft(
            fault.site or scheduler.stepped_at,
            fault.message,
            fault.advice,
            first_step=1,
            lines=lines,
            related=related,
            count=max(history.updates.count, 1),
            evidence=fault.evidence,
            severity="note" if fault.is_doubtful else None,
            fix=fault.fix,
            min_count_to_report_live=_ONLY_AT_THE_END if fault.needs_end or fault.needs_stop else PROVISIONAL_AFTER,
        )

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        """Return the drafts that hold for the way in which the run has ended, one for each line."""
        # A search that gives up on some trials makes all their schedulers on one line, with those of the whole trials.
        sound_lines = {
            scheduler.made_at.file_line
            for scheduler, history in self._judged.items()
            if scheduler not in self._drafts and scheduler.made_at and history.updates.count >= LEAST_UPDATES
        }
        drafts = []
        for scheduler, (draft, fault) in self._drafts.items():
            is_abandoned_trial = scheduler.made_at and scheduler.made_at.file_line in sound_lines
            is_whole_run = not (is_cut_short or self._is_resumed or is_abandoned_trial)
            if fault.needs_end and not is_whole_run:
                continue
            if fault.needs_stop and not is_cut_short:
                continue
            drafts.append(draft)
        yield from {draft.site.file_line: draft for draft in drafts}.values()

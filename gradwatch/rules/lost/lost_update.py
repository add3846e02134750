"""This module holds the rule `lost-update`: `optimizer.step()` runs on a gradient, and has no lasting effect.

It checks for a learning rate of zero itself, and passes its events on to a helper for each other way:

- `rounding.py`: the step is too small to change the weights' bits.
- `resets.py`: the program keeps putting the weights back to their first values.
- `overwrites.py`: the program keeps taking them most of the way back.

The engine calls the `@on` methods as the program runs, and `verdicts` each time that it collects findings. A step at a
learning rate of zero is never *routine*, so `skip_routine` misses none. A *sampled* step is one of the few at which the
observer compares the weights. A *draft* is a finding in the making. A *cohort* is the ledger's record of leaf tensors
that share one history. Its *pending* passes are the `backward()` calls whose gradient no update has applied yet. An
update's *owner* is its optimizer.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradwatch.ledger.facts import Applied, Moved
from gradwatch.ledger.records import OptimizerRecord
from gradwatch.ledger.view import LedgerView
from gradwatch.model import events as ev
from gradwatch.model.labels import counted
from gradwatch.model.probe_events import Overwritten, StepChecked, WeightsSampled
from gradwatch.model.subjects import Leaf
from gradwatch.rules.common.queries import trainable
from gradwatch.rules.engine.rule import PROVISIONAL_AFTER, TENSOR_NAMES, Draft, Outbox, Rule, TraceLine, on
from gradwatch.rules.engine.streaks import Streak, Streaks
from gradwatch.rules.lost.overwrites import Overwrites
from gradwatch.rules.lost.resets import Resets
from gradwatch.rules.lost.rounding import Rounding

_FEWEST_ZERO_LR_STEPS = 4
"""Fewer steps than this at a learning rate of zero may be only the start of a warm-up or the end of a decay."""


class LostUpdate(Rule):
    """This rule counts steps at a learning rate of zero, and collects the drafts of its three helpers."""

    name = "lost-update"
    group = "Lost"
    severity = "warning"
    summary = """
        An update ran and had no lasting effect: it was rounded away, had a zero learning rate, or was overwritten.
    """
    why = """
        bfloat16 keeps about three digits, so a step below 0.4% of a weight rounds back to the old value. A schedule
        that is too short leaves the learning rate at zero. Restoring a backup after the step, or copying between
        networks the wrong way round, undoes it.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
        - for step in …
        + schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=12)
        + for step in range(12):
              optimizer.step()
        +     schedule.step()
    """
    wrong_example_diff = """
        - schedule = …
        + schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=3)
    """
    limits = """
        It tests whether a step changes the weights, and whether they stay changed. Rounding is reported only for
        tensors that never move. A run that is restarted on purpose looks like a reset, unless it also builds the
        optimizer again.
    """
    evidence = """
        The share of the elements that were rounded back, the number of steps at a learning rate of zero, or the number
        of updates undone.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._zero_lr = Streaks[OptimizerRecord]()
        """For each optimizer whose latest step had an `lr` of zero, this counts such steps in a row."""
        self._moving: set[Leaf] = set()
        """A sampled step has been seen to change each of these."""
        self._rounding = Rounding(self, self._moving)
        self._resets = Resets(self, self._moving)
        self._overwrites = Overwrites(self)
        self._overwritten = self._overwrites.followed
        """This holds the optimizers whose every step `_overwrites` needs. `unless_nonempty` can name only attributes of
        the rule.
        """

    @on(Applied, skip_routine=True, unless_nonempty=("_zero_lr", "_overwritten"))
    def applied(self, fact: Applied) -> None:
        """Count a step at a learning rate of zero, or end that count. Pass the step on to `_overwrites` if that follows
        it.
        """
        if not fact.step or not (optimizer := fact.update.owner):
            return
        if fact.step.lr == 0 and fact.cohorts:
            self._zero_lr[optimizer].mark_seen(fact.update.step)
        else:
            self._zero_lr.pop(optimizer, None)
        if optimizer in self._overwritten:
            self._overwrites.stepped(optimizer)

    @on(StepChecked)
    def checked(self, event: StepChecked) -> None:
        """Pass on the comparison of the weights before and after a sampled step, and note which have changed."""
        optimizer = self.ledger.record_of(event.optimizer)
        if event.moved:
            self._zero_lr.pop(optimizer, None)  # it ignores `lr`, and chooses its own step size
        self._moving.update(event.moved)
        self._resets.checked(event, optimizer)
        self._rounding.checked(event, optimizer, has_zero_lr=optimizer in self._zero_lr)

    @on(WeightsSampled)
    def sampled(self, event: WeightsSampled) -> None:
        self._overwrites.sampled(event)

    @on(Moved)
    def moved(self, fact: Moved) -> None:
        """Pass on a write to the weights outside any step."""
        cohort = fact.cohort
        update = cohort.latest.update
        self._resets.moved(fact)
        if update and update.owner and not fact.is_reset and not cohort.grad.pending:
            self._overwrites.written(cohort, update.owner)

    @on(Overwritten)
    def overwritten(self, event: Overwritten) -> None:
        """Pass on the line of such a write, which a helper has had traced."""
        self._overwrites.locate(event)
        self._resets.locate(event)

    @on(ev.LeavesDied)
    def died(self, event: ev.LeavesDied) -> None:
        self._moving.difference_update(event.leaves)
        self._rounding.forget(event.leaves)
        self._resets.forget(event.leaves)

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        """Yield the drafts about a learning rate of zero, and those of the three helpers.

        If the run was stopped from outside (`is_cut_short`) and every step so far had an `lr` of zero, a warm-up may
        have been about to begin, and that is not reported.
        """
        for optimizer, streak in self._zero_lr.items():
            if streak.count < optimizer.steps or not is_cut_short:
                yield self._draft_zero_lr(optimizer, streak)
        yield from self._rounding.drafts()
        yield from self._overwrites.drafts()
        yield from self._resets.drafts()

    def _draft_zero_lr(self, optimizer: OptimizerRecord, streak: Streak) -> Draft:
        """Describe the steps at `lr=0`. It is an error if the run's only model has never trained.

        The end of the run reports them if they are a quarter of its steps and at least four. `PROVISIONAL_AFTER` of
        them are always enough.
        """
        step = streak.first_step
        is_late = streak.count < optimizer.steps
        since = ""
        advice = "set a learning rate above zero"
        if is_late:
            since = f" from step {step} on"
            advice = "make the schedule as long as the run, and step it as often as it expects"
        # Beside another model, a learning rate of zero may be a way to hold this one still.
        has_other_model = any(
            cohort.optimizers and optimizer not in cohort.optimizers for cohort in self.ledger.cohorts()
        )
        return Draft(
            optimizer.last_step,
            f"the learning rate is zero{since}, so steps leave {TENSOR_NAMES} unchanged",
            advice,
            step,
            [
                TraceLine("optimizer", "the optimizer is created", optimizer.made_at),
                TraceLine("update", "this step has a learning rate of zero", optimizer.last_step, step),
            ],
            dict.fromkeys(trainable(self.ledger, optimizer)),
            count=streak.count,
            evidence=f"{streak.count} of {counted(optimizer.steps, 'step')} ran at a learning rate of zero",
            severity=None if is_late or has_other_model or self._moving else "error",
            min_count_to_report_at_end=min(max(_FEWEST_ZERO_LR_STEPS, optimizer.steps // 4), PROVISIONAL_AFTER),
            min_count_to_report_live=PROVISIONAL_AFTER,
        )

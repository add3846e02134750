"""This module adds up the observer's events about learning-rate schedulers into one `ScheduleHistory` for each.

A history compares the *steps*, or calls of `scheduler.step()`, with the *updates* of the scheduler's optimizer, and
with the `lr` that those updates used. The rule `wrong-schedule` feeds and judges the histories, to find a scheduler
that is stepped too often, too seldom or to no effect, and passes them on to `partial-resume`. Of several parameter
groups, every `lr` here is the highest. A *pass* is a call of `backward()`, and passes are numbered through the run.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradwatch.ledger.view import LedgerView
from gradwatch.model import schedule_events as ev
from gradwatch.model.events import PassNumber
from gradwatch.model.subjects import Optimizer, Site

LOW_LRS = (0.11, 0.011, 0.001)
"""These are shares of the highest learning rate so far: about a tenth, a hundredth and a thousandth. The first two are
a little higher, so that an `lr` of exactly a tenth or a hundredth lies under them."""
_UPDATES_TO_LAST = 2
"""A new `lr` counts as kept if it is still in use this many updates after the scheduler's step. One is too few, since
another scheduler that is stepped on every batch may overwrite the `lr` only after the first update."""


@dataclass(slots=True)
class Steps:
    """These are the calls of one scheduler's `step`."""

    count: int = 0
    """This counts the calls since the first update."""
    early: int = 0
    """This counts the calls before the first update."""
    repeated: int = 0
    """This counts the calls that followed another with no update in between."""
    changes: int = 0
    """This counts the calls that changed the `lr`."""
    last_after: int = 0
    """The latest call came after this many updates."""
    position: int = 0
    """This is the scheduler's `last_epoch`."""
    lr: float = 0.0
    """This is the `lr` that the latest call left."""
    has_argument: bool = False
    """This tells whether the program gives `step` an argument: the epoch, or a metric."""
    argument: float | None = None
    """This is the latest such argument, if it is a number. The counts below compare each with the one before."""
    argument_rises: int = 0
    argument_falls: int = 0


@dataclass(slots=True)
class Updates:
    """These are the updates that the scheduler's optimizer has made since the scheduler was created."""

    count: int = 0
    lr: float = 0.0
    """This is the `lr` of the latest update."""
    peak_lr: float = 0.0
    is_rising: bool = False
    """This tells whether the latest change of the `lr` was upwards."""
    changed_at: int = 0
    """This is the number of the latest update whose `lr` differed from the one before it."""
    low_since: tuple[int, ...] = ()
    """For each of the `LOW_LRS` that the `lr` is now under, this has the first update of that stretch."""

    def add(self, lr: float) -> None:
        """Count an update that has used this `lr`."""
        self.count += 1
        if lr == self.lr:
            return
        if self.count > 1:
            self.is_rising = lr > self.lr
            self.changed_at = self.count
        self.lr = lr
        self.peak_lr = max(self.peak_lr, lr)
        if self.low_since or lr < LOW_LRS[0] * self.peak_lr:
            levels = sum(lr < share * self.peak_lr for share in LOW_LRS)
            still_under = self.low_since[:levels]
            self.low_since = still_under + (self.count,) * (levels - len(still_under))


@dataclass(slots=True)
class Changes:
    """This tells whether the scheduler's changes of the `lr` reach the updates, or something else overwrites them.

    A change is *pending* until the updates settle it. It is undone if one of them uses the old `lr` again. It is kept
    if the new `lr` is in use after `_UPDATES_TO_LAST` updates, or when the next change comes.
    """

    kept: int = 0
    """This counts the changes that the updates went on to use, if only in a group with a lower `lr`. Such a change
    counts as undone too."""
    undone: int = 0
    """This counts the changes after which the updates went on at the `lr` of before."""
    undone_at: Site | None = None
    """This is the step of another scheduler, which may be what undoes them."""
    lr_before_pending: float | None = None
    """This is the `lr` from before the pending change, or `None` if no change is pending."""
    undone_lrs: list[float] | None = None
    """These were the learning rates of all the groups when a change was last undone."""


class Replacement(NamedTuple):
    """This is an optimizer without a schedule that has been making the updates, while the scheduler's own made none."""

    optimizer: Optimizer
    lr: float
    missed_changes: int
    """The scheduler has changed its own optimizer's `lr` this often in that time."""


@dataclass(eq=False, slots=True)
class ScheduleHistory:
    """This is all that one scheduler has done so far."""

    scheduler: ev.Scheduler
    base_lr: float = 0.0
    """This is the optimizer's `lr` before any scheduler changed it."""
    steps: Steps = field(default_factory=Steps)
    updates: Updates = field(default_factory=Updates)
    changes: Changes = field(default_factory=Changes)
    replacement: Replacement | None = None
    ended_at: int = 0
    """This is the first update after the `lr` had fallen to next to nothing, or the scheduler reached its length. It is
    0 until then, and stays as it is if the `lr` climbs again."""
    remade: int = 0
    """The same line has made this many schedulers before it that were stepped at most once, never changed the `lr`, and
    were followed by one that began at the same `lr`."""
    passes: int = 0
    """This counts the backward passes from its making to the latest update."""


class ScheduleChecked(NamedTuple):
    """`wrong-schedule` sends this to the other rules whenever it judges a scheduler."""

    history: ScheduleHistory


@dataclass(slots=True)
class _OptimizerHistory:
    """This holds one optimizer's schedulers, and what its updates have used."""

    schedules: dict[ev.Scheduler, ScheduleHistory] = field(default_factory=dict)
    lr: float | None = None
    """This is the `lr` of the latest update."""
    stepped_after: PassNumber = 0
    """The latest update followed this backward pass."""
    changed_after: PassNumber = 0
    """The latest update with a new `lr` followed this backward pass."""


class ScheduleHistories:
    """This class keeps the histories. `handlers` maps each type of event to the method that takes it. The observer
    limits the number of schedulers."""

    def __init__(self, ledger: LedgerView) -> None:
        self._ledger = ledger
        self._optimizers: dict[Optimizer, _OptimizerHistory] = {}
        self.handlers: dict[type, Callable[[Any], None]] = {
            ev.SchedulerFound: self._scheduler_found,
            ev.SchedulerStepped: self._scheduler_stepped,
            ev.LrUsed: self._lr_used,
            ev.LrLoaded: self._lr_loaded,
            ev.SchedulerDropped: self._dropped,
            ev.OptimizerDropped: self._dropped,
        }

    def _history_of(self, optimizer: Optimizer) -> _OptimizerHistory:
        return self._optimizers.get(optimizer) or self._optimizers.setdefault(optimizer, _OptimizerHistory())

    def _scheduler_found(self, event: ev.SchedulerFound) -> None:
        """Begin a new scheduler's history, and count it as remade if the same line made an unused one before."""
        scheduler = event.scheduler
        schedules = self._history_of(scheduler.optimizer).schedules
        history = ScheduleHistory(scheduler)
        for old in schedules.values():
            is_same_line = scheduler.made_at and old.scheduler.made_at == scheduler.made_at
            had_no_effect = old.steps.count + old.steps.early <= 1 and not old.steps.changes
            if is_same_line and old.updates.count and had_no_effect:
                history.remade = old.remade + 1 if old.updates.lr == event.lr else old.remade
        if event.lr_before is not None:
            # The parts of a chain are made one after another, and each constructor may change the `lr`.
            unused = (old for old in schedules.values() if not old.steps.count and not _is_replaced(old, scheduler))
            history.base_lr = next((old.base_lr for old in unused), event.lr_before)
            history.steps.lr = event.lr or 0.0
        schedules[scheduler] = history

    def _scheduler_stepped(self, event: ev.SchedulerStepped) -> None:
        """Count a call of `scheduler.step()`, and note whether it changed the `lr` or ended the schedule."""
        optimizer = self._history_of(event.scheduler.optimizer)
        if (history := optimizer.schedules.get(event.scheduler)) is None:
            return
        steps, updates, changes = history.steps, history.updates, history.changes
        if event.has_argument:
            if steps.argument is not None and event.argument is not None:
                steps.argument_rises += event.argument > steps.argument
                steps.argument_falls += event.argument < steps.argument
            steps.has_argument = True
            steps.argument = event.argument
        is_repeated = steps.last_after == updates.count
        last_set = steps.lr
        steps.last_after = updates.count
        steps.position = event.position
        steps.lr = event.lr or 0.0
        if updates.count:
            steps.count += 1
            steps.repeated += is_repeated
        else:
            steps.early += 1
        lr_before = last_set if is_repeated else optimizer.lr
        if event.lr is not None and event.lr != lr_before:
            steps.changes += 1
            if changes.lr_before_pending is not None and not is_repeated and optimizer.lr == last_set:
                changes.kept += 1  # the latest update used the previous change
            changes.lr_before_pending = optimizer.lr if event.lr != optimizer.lr else None
            if is_repeated and optimizer.stepped_after < event.passes:
                history.replacement = self._find_replacement(history)
        is_past_length = event.scheduler.length and steps.position >= event.scheduler.length
        is_next_to_nothing = steps.lr < LOW_LRS[-1] * updates.peak_lr
        if not history.ended_at and updates.count and (is_past_length or is_next_to_nothing):
            history.ended_at = updates.count + 1

    def _lr_used(self, event: ev.LrUsed) -> None:
        """Count an update for each of the optimizer's schedulers, and see whether their latest changes have lasted."""
        optimizer = self._history_of(event.optimizer)
        lr = max(event.lrs)
        if optimizer.lr is not None and lr != optimizer.lr:
            optimizer.changed_after = event.passes
        optimizer.lr = lr
        optimizer.stepped_after = event.passes
        for history in optimizer.schedules.values():
            history.updates.add(lr)
            history.replacement = None
            changes = history.changes
            has_lasted = history.updates.count >= history.steps.last_after + _UPDATES_TO_LAST
            if lr == changes.lr_before_pending:
                if changes.undone_lrs not in (None, event.lrs):  # the schedule does reach the groups with a lower `lr`
                    changes.kept += 1
                changes.undone += 1
                changes.undone_lrs = event.lrs
                changes.lr_before_pending = None
            elif changes.lr_before_pending is not None and has_lasted:
                changes.kept += lr == history.steps.lr
                changes.lr_before_pending = None

    def _lr_loaded(self, event: ev.LrLoaded) -> None:
        """Going back to a checkpoint takes the `lr` back too, which undoes no scheduler's work."""
        for history in self._history_of(event.optimizer).schedules.values():
            history.changes.lr_before_pending = None

    def _dropped(self, event: ev.SchedulerDropped | ev.OptimizerDropped) -> None:
        if isinstance(event, ev.SchedulerDropped):
            self._history_of(event.scheduler.optimizer).schedules.pop(event.scheduler, None)
        else:
            self._optimizers.pop(event.optimizer, None)

    def to_judge(self, event: ev.SchedulerReviewed) -> ScheduleHistory | None:
        """Bring the scheduler's history up to date and return it, or return `None` if there is nothing to judge.

        A scheduler that has done nothing is judged only if training is over, no step of it can have been missed, and
        none of its optimizer's other schedulers has stepped.
        """
        optimizer = self._history_of(event.scheduler.optimizer)
        if (history := optimizer.schedules.get(event.scheduler)) is None:
            return None
        history.passes = optimizer.stepped_after - event.scheduler.made_after
        siblings = optimizer.schedules.values()
        if not (history.steps.count or history.replacement or history.remade):
            is_known_idle = event.is_over and event.scheduler.made_at and not event.may_step_unseen
            if not is_known_idle or any(other.steps.count for other in siblings):
                return None
        if history.changes.undone > 1 and not history.changes.undone_at:
            busier = (other.scheduler.stepped_at for other in siblings if other.steps.count > history.steps.count)
            history.changes.undone_at = next(busier, None)
        return history

    def _find_replacement(self, history: ScheduleHistory) -> Replacement | None:
        """Look for an optimizer that is stepped in place of this scheduler's, which has stood still since its last
        `scheduler.step()` though backward passes have run."""
        scheduler = history.scheduler
        idle_since = self._history_of(scheduler.optimizer).stepped_after
        for optimizer, other in self._optimizers.items():
            is_scheduled = other.changed_after > idle_since or any(
                schedule.steps.count for schedule in other.schedules.values()
            )
            is_at_work = other.stepped_after > max(idle_since, scheduler.made_after)
            if is_at_work and not is_scheduled and self._trains_the_same(scheduler.optimizer, optimizer):
                missed = history.replacement.missed_changes if history.replacement else 0
                return Replacement(optimizer, other.lr or 0.0, missed + 1)
        return None

    def _trains_the_same(self, own: Optimizer, other: Optimizer) -> bool:
        """Return whether the other optimizer holds some of the same tensors, or tensors of just the same shapes."""
        if other.kind == "LBFGS":  # it finds its own step size, and needs no schedule
            return False
        ours, theirs = self._ledger.record_of(own).leaves, self._ledger.record_of(other).leaves
        return not set(ours).isdisjoint(theirs) or [leaf.shape for leaf in ours] == [leaf.shape for leaf in theirs]


def _is_replaced(old: ScheduleHistory, new: ev.Scheduler) -> bool:
    """Return whether the line that made an old scheduler has made a new one, after some updates."""
    return bool(old.updates.count) and old.scheduler.made_at == new.made_at

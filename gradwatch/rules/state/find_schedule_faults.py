"""This module holds the tests that the rule `wrong-schedule` applies to one learning-rate scheduler, taken alone.

Each public function takes the scheduler's `ScheduleHistory`, and returns a `Fault`, or `None` if it finds nothing. In a
history, `steps` are the calls of `scheduler.step()`, and `updates` are those of `optimizer.step()`, with the `lr` that
they used. A scheduler's `length` is the number of steps that it was sized for, such as `T_max`, where that is known.
Its `position` is its `last_epoch`. The tests that compare several schedulers are in `wrong_schedule.py`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from gradwatch.blame import uses
from gradwatch.model import fixes
from gradwatch.model.labels import counted
from gradwatch.model.subjects import Site
from gradwatch.rules.state.schedule_history import ScheduleHistory

LEAST_UPDATES = 20
"""Most faults are judged only after this many updates."""
_LOW_SHARES = (0.9, 0.75, 0.5)
"""For each of the history's `LOW_LRS`, this is the share of the updates that have to be under it."""
_SIZED_IN_EPOCHS = ("StepLR", "MultiStepLR", "ExponentialLR")
"""A patch may move the step of these to the loop over the epochs."""
_LEAST_STEPS = 3
_LEAST_LOST_CHANGES = 2
"""This many changes of the `lr` must have missed the updates."""
_LEAST_FALLS = 3
_LEAST_REMADE = 3
_PER_UPDATE_SHARE = 0.9
"""A scheduler with this many steps for each update counts as stepped after every update."""
_EARLY_END_SHARE = 0.8
"""A schedule that is over within this share of the updates has ended early."""
_UPDATES_PER_BURST = 4
"""Repeated steps come in bursts if there are at least this many updates for each run of steps."""
_OVERRUN = 1.25
_CERTAIN_OVERRUN = 2.5
_PATCHABLE_OVERRUN = 4
"""These are multiples of a scheduler's length. One that goes beyond the first is noted. If it steps after every update,
it is a warning from the second on, and gets a patch from the third on.
"""
_CHANGING_PAST_END = 1.2
"""An overrun counts only if the `lr` still changed after this multiple of the updates that the schedule lasted."""
_UNFINISHED_SHARE = 0.55
"""A scheduler that got through no more than this share of its length was left unfinished."""
_LEAST_WARM_UP_STEPS = 4
_WARMED_UP_SHARE = 0.9
"""A warm-up has not ended while the `lr` is under this share of the optimizer's own."""
_NOISY_SHARE = 0.3
"""An argument of `step` is noisy if it rose in this share of the steps, and also fell in this share."""
_SMOOTH_SHARE = 0.4


class Fault(NamedTuple):
    """This is what is wrong with a scheduler, in the words of its finding."""

    message: str
    advice: str
    evidence: str
    site: Site | None = None
    """This is the line to blame, where that is not the call of `scheduler.step()`."""
    needs_end: bool = False
    """This tells whether it holds only for a run that ended by itself."""
    needs_stop: bool = False
    """This tells whether it holds only for a run that was stopped, since the end of the run would have settled it."""
    is_doubtful: bool = False
    """A doubtful fault is only a note."""
    fix: fixes.Fix | None = None
    is_overwritten: bool = False
    """This tells whether something else sets the `lr` again, at `site`."""


def does_not_reach_the_updates(history: ScheduleHistory, files: Sequence[str]) -> Fault | None:
    """Test whether the `lr` that the scheduler sets is the one that the updates use."""
    kind = f"the `{history.scheduler.kind}`"
    steps, changes = history.steps, history.changes
    if (other := history.replacement) and other.missed_changes >= _LEAST_LOST_CHANGES:
        return Fault(
            f"{kind} sets the learning rate of an optimizer that no longer makes the updates",
            "make a new scheduler for the new optimizer",
            f"it is at {steps.lr:.3g} after {counted(other.missed_changes, 'change')}, "
            f"while the updates stay at {other.lr:.3g}",
        )
    if history.updates.count >= LEAST_UPDATES and changes.undone >= _LEAST_LOST_CHANGES and not changes.kept:
        # Unless another scheduler is suspected, look in the source for an assignment to `group["lr"]`.
        line = None if changes.undone_at else uses.option_setting(files, "lr", "group", is_assigned=True)
        return Fault(
            f"the learning rate that {kind} sets is overwritten",
            "let one place set `group['lr']`, or have the other scale the scheduler's learning rate",
            f"{changes.undone} of its {counted(steps.changes, 'change')} were undone; "
            f"it last set {steps.lr:.3g}, and the updates use {history.updates.lr:.3g}",
            Site(*line) if line else changes.undone_at,
            is_overwritten=True,
        )
    return None


def does_not_advance(history: ScheduleHistory) -> Fault | None:
    """Test whether the scheduler's position moves on as it is stepped."""
    scheduler, steps = history.scheduler, history.steps
    if not scheduler.wants_metric and steps.argument_falls >= max(_LEAST_FALLS, (steps.count - 1) / 2):
        return Fault(
            f"the `{scheduler.kind}` takes the argument of `step` for the epoch, and is given what looks like a metric",
            "call `step()` with no argument: only `ReduceLROnPlateau` takes a metric",
            f"the argument fell in {steps.argument_falls} of {counted(steps.count, 'step')}",
        )
    if history.remade >= _LEAST_REMADE and steps.count <= 1 and not steps.changes and scheduler.kind != "LambdaLR":
        return Fault(
            f"the `{scheduler.kind}` is made afresh before it can change the learning rate",
            "make the scheduler once, outside the loop",
            f"it was made {history.remade + 1} times, and the learning rate stayed at {history.updates.lr:.3g}",
            scheduler.made_at,
        )
    return None


def is_over_early(history: ScheduleHistory) -> Fault | None:
    """Test whether the schedule was over long before the run: at its floor, climbing again, or next to nothing."""
    if not _can_be_judged(history):
        return None
    steps, updates = history.steps, history.updates
    steps_after_an_update = steps.count - steps.repeated
    is_at_floor = updates.lr < updates.peak_lr and _is_smooth(history) and not updates.is_rising
    end = history.ended_at  # the update by which the schedule was over, or 0
    if not end and is_at_floor:
        end = updates.changed_at
    has_ended_early = 0 < end < _EARLY_END_SHARE * updates.count
    is_stepped_in_bursts = _UPDATES_PER_BURST * steps_after_an_update <= updates.count and not history.scheduler.length
    if _steps_repeatedly(history) and (has_ended_early or is_stepped_in_bursts):
        return _ahead_of_training(history, f"; the schedule was over by update {end:,}" if end else "")
    if not updates.lr and updates.low_since and updates.count - updates.low_since[-1] > 1:
        return None  # `lost-update` reports an `lr` of zero
    is_per_update = steps_after_an_update >= _PER_UPDATE_SHARE * updates.count
    return _runs_past_its_length(history, is_per_update) or _decays_early(history, is_per_update)


def _runs_past_its_length(history: ScheduleHistory, is_per_update: bool) -> Fault | None:
    """Test whether the scheduler goes on changing the `lr` after its end. One that holds its last does no harm."""
    scheduler = history.scheduler
    lengths = history.steps.position / scheduler.length if scheduler.length else 0.0
    if lengths <= _OVERRUN or history.updates.changed_at <= _CHANGING_PAST_END * history.ended_at:
        return None
    return Fault(
        f"the `{scheduler.kind}` runs past its length of {scheduler.length:,} steps",
        _advice_on_size(is_per_update),
        f"{_steps_in_updates(history)}; the schedule was over by update {history.ended_at:,}",
        is_doubtful=not is_per_update or lengths < _CERTAIN_OVERRUN,
        fix=fixes.StepEachEpoch(scheduler.stepped_at) if is_per_update and lengths >= _PATCHABLE_OVERRUN else None,
    )


def _decays_early(history: ScheduleHistory, is_per_update: bool) -> Fault | None:
    """Test whether most of the updates ran at a tenth, a hundredth or a thousandth of the highest `lr`."""
    scheduler, updates = history.scheduler, history.updates
    # Levels 0, 1 and 2 are the tenth, the hundredth and the thousandth. `low_since` has the update at which the `lr`
    # fell under each. The more ordinary the schedule looks, the lower the `lr` has to be.
    if not is_per_update:
        first_level = 2
    elif _is_smooth(history):
        first_level = 1
    else:
        first_level = 0
    for level, since in reversed(list(enumerate(updates.low_since))[first_level:]):
        if updates.count - since + 1 >= _LOW_SHARES[level] * updates.count:
            # A single drop that comes late is what a schedule that is sized in updates looks like.
            is_one_late_drop = history.steps.changes == 1 and since > max(100, updates.count / 8)
            is_early = since <= updates.count / 4
            may_be_meant = not is_per_update and (scheduler.wants_metric or not is_early)
            can_be_moved = is_per_update and is_early and scheduler.kind in _SIZED_IN_EPOCHS
            return Fault(
                f"the `{scheduler.kind}` takes the learning rate to next to nothing early in the run",
                _advice_on_size(is_per_update),
                f"{_steps_in_updates(history)}; the learning rate has been under {10.0 ** -(level + 1):.1%} "
                f"of its peak of {updates.peak_lr:.3g} since update {since:,}, and is now {updates.lr:.3g}",
                is_doubtful=is_one_late_drop or may_be_meant,
                fix=fixes.StepEachEpoch(scheduler.stepped_at) if can_be_moved else None,
            )
    return None


def may_run_ahead(history: ScheduleHistory) -> Fault | None:
    """Test whether it steps more often than the optimizer. Only the run's end can show if it was sized for that."""
    if not (_can_be_judged(history) and _steps_repeatedly(history) and history.steps.changes):
        return None
    fault = _ahead_of_training(history, "; the run was stopped before the schedule could be seen to end early")
    return fault._replace(is_doubtful=True, needs_stop=True)


def falls_short(history: ScheduleHistory) -> Fault | None:
    """Test whether the run, which is over, got through the schedule, and up to the optimizer's own `lr`."""
    scheduler, steps, updates = history.scheduler, history.steps, history.updates
    base = history.base_lr
    kind = f"the `{scheduler.kind}`"
    length = scheduler.length
    if not steps.count:
        return None
    # `LambdaLR` multiplies `base` by its function's result, so one that returns a learning rate peaks at `base**2`.
    is_squared = base < 0.2 and math.isclose(updates.peak_lr, base**2, rel_tol=0.02)
    if scheduler.kind == "LambdaLR" and is_squared and not updates.is_rising:
        return Fault(
            f"the function of {kind} returns a learning rate, which is then multiplied by the optimizer's own",
            "return a factor, which is 1 at the peak",
            f"the optimizer was given {base:.3g}, and no update used more than {updates.peak_lr:.3g}",
            scheduler.made_at,
            needs_end=True,
        )
    if steps.has_argument:
        return None
    is_unfinished = False
    if length and steps.count > 1:
        is_sized_for_the_run = any(math.isclose(length, n, rel_tol=0.03) for n in (updates.count, history.passes))
        is_unfinished = is_sized_for_the_run and steps.position <= _UNFINISHED_SHARE * length
    is_still_rising = updates.is_rising and steps.count >= _LEAST_WARM_UP_STEPS and updates.lr == updates.peak_lr
    is_warming_up = is_still_rising and updates.peak_lr < _WARMED_UP_SHARE * base
    steps_seldom = 8 * steps.count <= updates.count
    is_far_behind = is_warming_up and steps_seldom and 3 * updates.peak_lr <= base
    if is_unfinished or is_far_behind:
        reach = f"it got to {steps.position:,} of {length:,}" if length else "the warm-up never ended"
        return Fault(
            f"{kind} steps too seldom for the way that it is sized",
            "step it after each update, and size it in updates",
            f"{_steps_in_updates(history)}; {reach}, at a learning rate of {updates.lr:.3g}",
            needs_end=True,
        )
    if is_warming_up:
        return Fault(
            f"the warm-up of {kind} is longer than the whole run",
            "shorten the warm-up, or train for longer",
            f"{_steps_in_updates(history)}; the learning rate got to {updates.peak_lr:.3g} of {base:.3g}",
            scheduler.made_at,
            needs_end=True,
            is_doubtful=True,
        )
    return None


def _can_be_judged(history: ScheduleHistory) -> bool:
    """Return whether the run is long enough to judge, and the program leaves the counting to the scheduler.

    One that passes the epoch to `step` has sized the schedule itself. A noisy metric of each batch is no epoch.
    """
    steps, updates = history.steps, history.updates.count
    is_per_update = steps.count >= _PER_UPDATE_SHARE * updates
    is_noisy = is_per_update and min(steps.argument_rises, steps.argument_falls) >= _NOISY_SHARE * steps.count
    is_passed_the_epoch = steps.has_argument and not (history.scheduler.wants_metric and is_noisy)
    return updates >= LEAST_UPDATES and steps.count >= _LEAST_STEPS and not is_passed_the_epoch


def _steps_repeatedly(history: ScheduleHistory) -> bool:
    """Return whether about half of the scheduler's steps, or more, followed another with no update in between."""
    return history.steps.repeated >= max(2, 0.45 * history.steps.count - 1)


def _is_smooth(history: ScheduleHistory) -> bool:
    """Return whether `_SMOOTH_SHARE` of the steps changed the `lr`, up to its last change. If not, it falls in
    stairs."""
    steps, updates = history.steps, history.updates
    return steps.changes >= _SMOOTH_SHARE * steps.count * updates.changed_at / updates.count and steps.changes > 2


def _ahead_of_training(history: ScheduleHistory, ending: str) -> Fault:
    kind = history.scheduler.kind
    return Fault(
        f"the `{kind}` steps several times between two updates, so the schedule runs ahead of the training",
        "step it once for each update or epoch, or size it in the steps that it really takes",
        _steps_in_updates(history) + ending,
    )


def _advice_on_size(is_per_update: bool) -> str:
    return "step it once an epoch, or size it in updates" if is_per_update else "size the schedule for the whole run"


def _steps_in_updates(history: ScheduleHistory) -> str:
    return f"{counted(history.steps.count, 'step')} in {counted(history.updates.count, 'update')}"

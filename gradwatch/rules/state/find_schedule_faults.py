"""These are the tests that `wrong-schedule` puts to the history of one scheduler, taken alone.

Each sets the `lr` that the scheduler chose against the `lr` that the updates used, or against the length of the run. It
gives a `Fault`, or `None` if it finds nothing. The tests that compare several schedulers are in the rule itself.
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
_LOW_SHARES = (0.9, 0.75, 0.5)
"""For each of the history's `LOW_LRS`, this is the share of the updates that have to be under it."""
_SIZED_IN_EPOCHS = ("StepLR", "MultiStepLR", "ExponentialLR")
"""A patch may move the step of these to the loop over the epochs."""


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
    kind, steps, changes = f"the `{history.scheduler.kind}`", history.steps, history.changes
    if (other := history.replacement) and other.missed_changes >= 2:
        return Fault(
            f"{kind} sets the rate of an optimizer that no longer makes the updates",
            "make a new scheduler for the new optimizer",
            f"it is at {steps.lr:.3g} after {counted(other.missed_changes, 'change')}, "
            f"while the updates stay at {other.lr:.3g}",
        )
    if history.updates.count >= LEAST_UPDATES and changes.undone >= 2 and not changes.kept:
        line = None if changes.undone_at else uses.option_setting(files, "lr", "group", is_assigned=True)
        return Fault(
            f"the rate that {kind} sets is overwritten",
            "let one place set `group['lr']`, or have the other scale the scheduler's rate",
            f"{changes.undone} of its {counted(steps.changes, 'change')} were undone; "
            f"it last set {steps.lr:.3g}, and the updates use {history.updates.lr:.3g}",
            Site(*line) if line else changes.undone_at,
            is_overwritten=True,
        )
    return None


def does_not_advance(history: ScheduleHistory) -> Fault | None:
    """Test whether the scheduler's position moves on as it is stepped."""
    scheduler, steps = history.scheduler, history.steps
    if not scheduler.wants_metric and steps.argument_falls >= max(3, (steps.count - 1) / 2):
        return Fault(
            f"the `{scheduler.kind}` takes the argument of `step` for the epoch, and is given what looks like a metric",
            "call `step()` with no argument: only `ReduceLROnPlateau` takes a metric",
            f"the argument fell in {steps.argument_falls} of {counted(steps.count, 'step')}",
        )
    if history.remade >= 3 and steps.count <= 1 and not steps.changes and scheduler.kind != "LambdaLR":
        return Fault(
            f"the `{scheduler.kind}` is made afresh before it can change the rate",
            "make the scheduler once, outside the loop",
            f"it was made {history.remade + 1} times, and the rate stayed at {history.updates.lr:.3g}",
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
    end = history.ended_at or (updates.changed_at if is_at_floor else 0)
    is_stepped_in_bursts = 4 * steps_after_an_update <= updates.count and not history.scheduler.length
    if _steps_repeatedly(history) and (0 < end < 0.8 * updates.count or is_stepped_in_bursts):
        return _ahead_of_training(history, f"; the schedule was over by update {end:,}" if end else "")
    if not updates.lr and updates.low_since and updates.count - updates.low_since[-1] > 1:
        return None  # `lost-update` reports an `lr` of zero
    is_per_update = steps_after_an_update >= 0.9 * updates.count
    return _runs_past_its_length(history, is_per_update) or _decays_early(history, is_per_update)


def _runs_past_its_length(history: ScheduleHistory, is_per_update: bool) -> Fault | None:
    """Test whether the scheduler goes on changing the `lr` after its end. One that holds its last does no harm."""
    scheduler = history.scheduler
    lengths = history.steps.position / scheduler.length if scheduler.length else 0.0
    if lengths <= 1.25 or history.updates.changed_at <= 1.2 * history.ended_at:
        return None
    return Fault(
        f"the `{scheduler.kind}` runs past its length of {scheduler.length:,} steps",
        _advice_on_size(is_per_update),
        f"{_steps_in_updates(history)}; the schedule was over by update {history.ended_at:,}",
        is_doubtful=not is_per_update or lengths < 2.5,
        fix=fixes.StepEachEpoch(scheduler.stepped_at) if is_per_update and lengths >= 4 else None,
    )


def _decays_early(history: ScheduleHistory, is_per_update: bool) -> Fault | None:
    """Test whether most of the updates ran at a tenth, a hundredth or a thousandth of the highest `lr`."""
    scheduler, updates = history.scheduler, history.updates
    first_level = 2 if not is_per_update else 1 if _is_smooth(history) else 0
    for level, since in reversed(list(enumerate(updates.low_since))[first_level:]):
        if updates.count - since + 1 >= _LOW_SHARES[level] * updates.count:
            # A single drop that comes late is what a schedule that is sized in updates looks like.
            is_one_late_drop = history.steps.changes == 1 and since > max(100, updates.count / 8)
            is_early = since <= updates.count / 4
            can_be_moved = is_per_update and is_early and scheduler.kind in _SIZED_IN_EPOCHS
            return Fault(
                f"the `{scheduler.kind}` takes the rate to next to nothing early in the run",
                _advice_on_size(is_per_update),
                f"{_steps_in_updates(history)}; the rate has been under {10.0 ** -(level + 1):.1%} of its peak of "
                f"{updates.peak_lr:.3g} since update {since:,}, and is now {updates.lr:.3g}",
                is_doubtful=is_one_late_drop or (not is_per_update and (scheduler.wants_metric or not is_early)),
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
    scheduler, steps, updates, base = history.scheduler, history.steps, history.updates, history.base_lr
    kind, length = f"the `{scheduler.kind}`", scheduler.length
    if not steps.count:
        return None
    is_squared = base < 0.2 and math.isclose(updates.peak_lr, base**2, rel_tol=0.02)
    if scheduler.kind == "LambdaLR" and is_squared and not updates.is_rising:
        return Fault(
            f"the function of {kind} returns a rate, which is then multiplied by the optimizer's own",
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
        is_unfinished = is_sized_for_the_run and steps.position <= 0.55 * length
    is_warming_up = updates.is_rising and steps.count >= 4 and updates.lr == updates.peak_lr < 0.9 * base
    is_far_behind = is_warming_up and 8 * steps.count <= updates.count and 3 * updates.peak_lr <= base
    if is_unfinished or is_far_behind:
        reach = f"it got to {steps.position:,} of {length:,}" if length else "the warm-up never ended"
        return Fault(
            f"{kind} steps too seldom for the way that it is sized",
            "step it after each update, and size it in updates",
            f"{_steps_in_updates(history)}; {reach}, at a rate of {updates.lr:.3g}",
            needs_end=True,
        )
    if is_warming_up:
        return Fault(
            f"the warm-up of {kind} is longer than the whole run",
            "shorten the warm-up, or train for longer",
            f"{_steps_in_updates(history)}; the rate got to {updates.peak_lr:.3g} of {base:.3g}",
            scheduler.made_at,
            needs_end=True,
            is_doubtful=True,
        )
    return None


def _can_be_judged(history: ScheduleHistory) -> bool:
    """Tell whether the run is long enough to judge, and the program leaves the counting to the scheduler.

    One that passes the epoch to `step` has sized the schedule itself. A noisy metric of each batch is no epoch.
    """
    steps, updates = history.steps, history.updates.count
    is_noisy = steps.count >= 0.9 * updates and min(steps.argument_rises, steps.argument_falls) >= 0.3 * steps.count
    is_told_the_epoch = steps.has_argument and not (history.scheduler.wants_metric and is_noisy)
    return updates >= LEAST_UPDATES and steps.count >= 3 and not is_told_the_epoch


def _steps_repeatedly(history: ScheduleHistory) -> bool:
    """Tell whether the scheduler steps several times between two updates."""
    return history.steps.repeated >= max(2, 0.45 * history.steps.count - 1)


def _is_smooth(history: ScheduleHistory) -> bool:
    """Tell whether most of its steps changed the `lr`, for as long as that changed. Otherwise it falls in stairs."""
    steps, updates = history.steps, history.updates
    return steps.changes >= 0.4 * steps.count * updates.changed_at / updates.count and steps.changes > 2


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

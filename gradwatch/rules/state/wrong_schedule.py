"""This module holds the rule `wrong-schedule`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradwatch.blame import uses
from gradwatch.ledger.view import LedgerView
from gradwatch.model import fixes
from gradwatch.model.labels import counted
from gradwatch.model.state_events import LoadsChecked, ScheduleChecked, ScheduleCounts
from gradwatch.model.subjects import Site
from gradwatch.rules.engine.rule import PATIENCE, Draft, Outbox, Rule, TraceLine, on

_LEAST_UPDATES = 20
_MOST_SCHEDULERS = 64
_ONLY_AT_THE_END = 1 << 60
_LOW_SHARES = (0.9, 0.75, 0.5)
"""For each of the `LOW_RATES`, this is the share of the updates that have to be under it."""
_SIZED_IN_EPOCHS = ("StepLR", "MultiStepLR", "ExponentialLR")
"""A patch may move the step of these to the loop over the epochs."""


class _Fault(NamedTuple):
    message: str
    advice: str
    evidence: str
    site: Site | None = None
    """Where it is not the scheduler's step."""
    needs_end: bool = False
    is_doubtful: bool = False
    fix: fixes.Fix | None = None
    is_overwritten: bool = False
    needs_cut: bool = False
    """This tells whether it holds only for a run that was stopped, since the end of the run would have settled it."""


class WrongSchedule(Rule):
    name = "wrong-schedule"
    group = "State"
    severity = "warning"
    summary = """
        A learning-rate scheduler is out of step with the updates, or its rate never reaches them.
    """
    why = """
        A scheduler counts the calls of its `step()`, and knows nothing of epochs or updates. Sized in epochs and
        stepped on every batch, it is spent at once. It writes the rate into the one optimizer that it was given, where
        any later assignment overwrites it.
    """
    wrong = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        batches = [(torch.randn(16, 4), torch.randn(16, 1)) for _ in range(10)]
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones=[2, 3])
        for epoch in range(4):
            for x, y in batches:
                optimizer.zero_grad()
                nn.functional.mse_loss(model(x), y).backward()
                optimizer.step()
                schedule.step()
    """
    right = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        batches = [(torch.randn(16, 4), torch.randn(16, 1)) for _ in range(10)]
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones=[2, 3])
        for epoch in range(4):
            for x, y in batches:
                optimizer.zero_grad()
                nn.functional.mse_loss(model(x), y).backward()
                optimizer.step()
            schedule.step()
    """
    limits = """
        It knows schedulers that derive from PyTorch's, and follows the highest learning rate among the groups. One that
        steps too seldom is judged when the run ends by itself. Where the run may only have been short, or the harm is
        small, it is a note. A cosine that is meant to cycle past its length gets the warning too.
    """
    evidence = """
        The scheduler's steps against the updates, and the rates that those used.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._schedules: dict[int, ScheduleChecked] = {}
        self._drafts: dict[int, tuple[Draft, _Fault]] = {}
        self._is_resumed = False
        """This tells whether the program resumes a run, so that the end of one optimizer's updates is not the end of
        training."""

    @on(LoadsChecked)
    def loaded(self, event: LoadsChecked) -> None:
        self._is_resumed |= any(state.loaded_at for state in event.optimizers)

    @on(ScheduleChecked)
    def checked(self, event: ScheduleChecked) -> None:
        counts = event.counts
        if counts.key in self._schedules or len(self._schedules) < _MOST_SCHEDULERS:
            self._schedules[counts.key] = event
        fault = _unreached(counts, event.files) or _stuck(counts) or _over_early(counts)
        if not fault and event.is_over and counts.updates >= _LEAST_UPDATES and counts.made_at and counts.peak:
            fault = self._never_steps(counts, event.files) or self._doubled(counts) or _too_slow(counts)
        if (fault := fault or _ahead(counts)) is None:
            self._drafts.pop(counts.key, None)
        elif counts.key in self._drafts or len(self._drafts) < _MOST_SCHEDULERS:
            self._drafts[counts.key] = self._draft(counts, fault), fault

    def _never_steps(self, counts: ScheduleCounts, files: Sequence[str]) -> _Fault | None:
        is_after_training = counts.ticks == 1 and counts.last_tick_at == counts.updates and not counts.is_tick_in_loop
        if (counts.ticks and not is_after_training) or counts.changed_at or counts.early_ticks:
            return None
        written = uses.step_calls(files)
        ran = [optimizer.last_step for cohort in self.ledger.cohorts() for optimizer in cohort.optimizers]
        ran += (schedule.counts.stepped_at for schedule in self._schedules.values())
        # Where the files step nothing at all, a framework does the stepping.
        may_step = not written or bool(written.difference(*((site.place, *site.callers) for site in ran)))
        when = "steps only once, after the last update" if counts.ticks else "never steps"
        return _Fault(
            f"the `{counts.kind}` {when}, so the rate never changes",
            "call the scheduler's `step()` after each update or epoch, whichever it is sized in",
            f"all {counted(counts.updates, 'update')} used a rate of {counts.rate:.3g}",
            None if counts.ticks else counts.made_at,
            needs_end=True,
            is_doubtful=not counts.ticks and may_step and counts.rate > 0.5 * counts.base,
        )

    def _doubled(self, counts: ScheduleCounts) -> _Fault | None:
        """A line was copied for a second optimizer, and still names the first."""
        others = [schedule.counts for schedule in self._schedules.values() if schedule.counts.key != counts.key]
        same = (other for other in others if other.optimizer is counts.optimizer and other.key < counts.key)
        if not counts.changes or not any((other.kind, other.ticks) == (counts.kind, counts.ticks) for other in same):
            return None
        scheduled = {counts.optimizer, *(other.optimizer for other in others)}
        records = {optimizer for cohort in self.ledger.cohorts() for optimizer in cohort.optimizers}
        if not (
            left := [
                record for record in records if record.steps >= _LEAST_UPDATES and record.optimizer not in scheduled
            ]
        ):
            return None
        return _Fault(
            f"a second `{counts.kind}` is given the same optimizer, while {left[0].label} has no schedule",
            f"give it {left[0].label}",
            f"both took {counted(counts.ticks, 'step')}, which left a rate of {counts.rate:.3g}",
            counts.made_at,
            needs_end=True,
        )

    def _draft(self, counts: ScheduleCounts, fault: _Fault) -> Draft:
        rival = counts.rival if counts.rival_changes else None
        lines = [
            TraceLine("created", "the scheduler is made here", counts.made_at),
            TraceLine(
                "replaced", "the optimizer that makes the updates is made here", rival.made_at if rival else None
            ),
            TraceLine("schedule", "the scheduler steps here", counts.stepped_at),
        ]
        if fault.is_overwritten:
            lines.append(TraceLine("overwritten", "the rate is set again", fault.site, None, True))
        owners = {counts.optimizer, rival}
        cohorts = [
            other
            for other in self.ledger.cohorts()
            if any(optimizer.optimizer in owners for optimizer in other.optimizers)
        ]
        return Draft(
            fault.site or counts.stepped_at,
            fault.message,
            fault.advice,
            1,
            lines,
            related={leaf for cohort in cohorts for leaf in cohort.leaves},
            count=max(counts.updates, 1),
            evidence=fault.evidence,
            severity="note" if fault.is_doubtful else None,
            fix=fault.fix,
            patience=_ONLY_AT_THE_END if fault.needs_end or fault.needs_cut else PATIENCE,
        )

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        # A search that gives up on some trials makes all their schedulers on one line.
        sound = (other.counts for key, other in self._schedules.items() if key not in self._drafts)
        lines = {other.made_at.place for other in sound if other.made_at and other.updates >= _LEAST_UPDATES}
        drafts = []
        for draft, fault in self._drafts.values():
            made = draft.lines[0].site
            is_whole_run = not (is_cut_short or self._is_resumed or (made and made.place in lines))
            if (is_whole_run or not fault.needs_end) and (is_cut_short or not fault.needs_cut):
                drafts.append(draft)
        yield from {draft.site.place: draft for draft in drafts}.values()


def _unreached(counts: ScheduleCounts, files: Sequence[str]) -> _Fault | None:
    """Test whether the rate that the scheduler sets is the one that the updates use."""
    kind = f"the `{counts.kind}`"
    if counts.rival_changes >= 2:
        return _Fault(
            f"{kind} sets the rate of an optimizer that no longer makes the updates",
            "make a new scheduler for the new optimizer",
            f"it is at {counts.scheduled:.3g} after {counted(counts.rival_changes, 'change')}, "
            f"while the updates stay at {counts.rival_rate:.3g}",
        )
    if counts.updates >= _LEAST_UPDATES and counts.undone >= 2 and not counts.kept:
        line = None if counts.undone_at else uses.option_setting(files, "lr", "group", is_assigned=True)
        return _Fault(
            f"the rate that {kind} sets is overwritten",
            "let one place set `group['lr']`, or have the other scale the scheduler's rate",
            f"{counts.undone} of its {counted(counts.changes, 'change')} were undone; "
            f"it last set {counts.scheduled:.3g}, and the updates use {counts.rate:.3g}",
            Site(*line) if line else counts.undone_at,
            is_overwritten=True,
        )
    return None


def _stuck(counts: ScheduleCounts) -> _Fault | None:
    """Test whether the scheduler's position moves on as it is stepped."""
    kind = f"the `{counts.kind}`"
    if not counts.wants_metric and counts.falls >= max(3, (counts.ticks - 1) / 2):
        return _Fault(
            f"{kind} takes the argument of `step` for the epoch, and is given what looks like a metric",
            "call `step()` with no argument: only `ReduceLROnPlateau` takes a metric",
            f"the argument fell in {counts.falls} of {counted(counts.ticks, 'step')}",
        )
    if counts.remade >= 3 and counts.ticks <= 1 and not counts.changes and counts.kind != "LambdaLR":
        return _Fault(
            f"{kind} is made afresh before it can change the rate",
            "make the scheduler once, outside the loop",
            f"it was made {counts.remade + 1} times, and the rate stayed at {counts.rate:.3g}",
            counts.made_at,
        )
    return None


def _pace(counts: ScheduleCounts) -> str:
    return f"{counted(counts.ticks, 'step')} in {counted(counts.updates, 'update')}"


def _is_repeated(counts: ScheduleCounts) -> bool:
    """Does the scheduler step several times between two updates?"""
    return counts.extra_ticks >= max(2, 0.45 * counts.ticks - 1)


def _is_smooth(counts: ScheduleCounts) -> bool:
    """Did most of its steps change the rate, for as long as the rate changed? Otherwise it falls in stairs."""
    return counts.changes >= 0.4 * counts.ticks * counts.changed_at / counts.updates and counts.changes > 2


def _can_be_judged(counts: ScheduleCounts) -> bool:
    """A program that tells `step` the epoch has sized the schedule itself. A metric of each batch is no epoch."""
    is_noisy = counts.ticks >= 0.9 * counts.updates and min(counts.rises, counts.falls) >= 0.3 * counts.ticks
    is_placed = counts.is_placed and not (counts.wants_metric and is_noisy)
    return counts.updates >= _LEAST_UPDATES and counts.ticks >= 3 and not is_placed


def _over_early(counts: ScheduleCounts) -> _Fault | None:
    """Test whether the schedule was over long before the run: at its floor, climbing again, or next to nothing."""
    if not _can_be_judged(counts):
        return None
    updates, kind, rounds = counts.updates, f"the `{counts.kind}`", counts.ticks - counts.extra_ticks
    is_at_floor = counts.rate < counts.peak and _is_smooth(counts) and not counts.is_rising
    end = counts.ended_at or (counts.changed_at if is_at_floor else 0)
    if _is_repeated(counts) and (0 < end < 0.8 * updates or (4 * rounds <= updates and not counts.length)):
        return _ahead_of_training(counts, f"; the schedule was over by update {end:,}" if end else "")
    if not counts.rate and counts.low_since and updates - counts.low_since[-1] > 1:
        return None  # `lost-update` reports a rate of zero
    is_per_update = rounds >= 0.9 * updates
    advice = "step it once an epoch, or size it in updates" if is_per_update else "size the schedule for the whole run"
    fix = fixes.StepEachEpoch(counts.stepped_at) if is_per_update else None
    lengths = counts.position / counts.length if counts.length else 0.0
    if lengths > 1.25 and counts.changed_at > 1.2 * counts.ended_at:  # one that holds its last rate does no harm
        return _Fault(
            f"{kind} runs past its length of {counts.length:,} steps",
            advice,
            f"{_pace(counts)}; the schedule was over by update {counts.ended_at:,}",
            is_doubtful=not is_per_update or lengths < 2.5,
            fix=fix if lengths >= 4 else None,
        )
    shallowest = 2 if not is_per_update else 1 if _is_smooth(counts) else 0
    for depth, since in reversed(list(enumerate(counts.low_since))[shallowest:]):
        if updates - since + 1 >= _LOW_SHARES[depth] * updates:
            is_one_late_drop = counts.changes == 1 and since > max(100, updates / 8)  # as when it is sized in updates
            return _Fault(
                f"{kind} takes the rate to next to nothing early in the run",
                advice,
                f"{_pace(counts)}; the rate has been under {10.0 ** -(depth + 1):.1%} of its peak of "
                f"{counts.peak:.3g} since update {since:,}, and is now {counts.rate:.3g}",
                is_doubtful=is_one_late_drop or (not is_per_update and (counts.wants_metric or since > updates / 4)),
                fix=fix if counts.kind in _SIZED_IN_EPOCHS and since <= updates / 4 else None,
            )
    return None


def _ahead(counts: ScheduleCounts) -> _Fault | None:
    """It steps more often than the optimizer. Only the end of the run can show whether it was sized for that."""
    if not (_can_be_judged(counts) and _is_repeated(counts) and counts.changes):
        return None
    fault = _ahead_of_training(counts, "; the run was stopped before the schedule could be seen to end early")
    return fault._replace(is_doubtful=True, needs_cut=True)


def _ahead_of_training(counts: ScheduleCounts, ending: str) -> _Fault:
    return _Fault(
        f"the `{counts.kind}` steps several times between two updates, so the schedule runs ahead of the training",
        "step it once for each update or epoch, or size it in the steps that it really takes",
        _pace(counts) + ending,
    )


def _too_slow(counts: ScheduleCounts) -> _Fault | None:
    """Test whether the run, which is over, got through the schedule, and to the optimizer's own rate."""
    updates, ticks, length, kind = counts.updates, counts.ticks, counts.length, f"the `{counts.kind}`"
    if not ticks:
        return None
    if (
        counts.kind == "LambdaLR"
        and counts.base < 0.2
        and math.isclose(counts.peak, counts.base**2, rel_tol=0.02)
        and not counts.is_rising
    ):
        return _Fault(
            f"the function of {kind} returns a rate, which is then multiplied by the optimizer's own",
            "return a factor, which is 1 at the peak",
            f"the optimizer was given {counts.base:.3g}, and no update used more than {counts.peak:.3g}",
            counts.made_at,
            needs_end=True,
        )
    if counts.is_placed:
        return None
    is_sized_for = length and ticks > 1 and any(math.isclose(length, n, rel_tol=0.03) for n in (updates, counts.passes))
    is_warming = counts.is_rising and ticks >= 4 and counts.rate == counts.peak < 0.9 * counts.base
    is_far_behind = is_warming and 8 * ticks <= updates and 3 * counts.peak <= counts.base
    if (is_sized_for and length and counts.position <= 0.55 * length) or is_far_behind:
        reach = f"it got to {counts.position:,} of {length:,}" if length else "the warm-up never ended"
        return _Fault(
            f"{kind} steps too seldom for the way that it is sized",
            "step it after each update, and size it in updates",
            f"{_pace(counts)}; {reach}, at a rate of {counts.rate:.3g}",
            needs_end=True,
        )
    if is_warming:
        return _Fault(
            f"the warm-up of {kind} is longer than the whole run",
            "shorten the warm-up, or train for longer",
            f"{_pace(counts)}; the rate got to {counts.peak:.3g} of {counts.base:.3g}",
            counts.made_at,
            needs_end=True,
            is_doubtful=True,
        )
    return None

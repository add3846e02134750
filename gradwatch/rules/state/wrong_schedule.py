"""`wrong-schedule`"""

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
"""For each of the `LOW_RATES`, the share of the updates that have to be under it."""
_STAIRS = ("StepLR", "MultiStepLR")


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
        It knows schedulers that derive from PyTorch's, follows the highest rate among the groups, and needs twenty
        updates. A scheduler that never steps, or steps too seldom, is judged when the run ends by itself, and not if
        another from the same line has run its course. If it never steps and the source has a call of `step` that did
        not run, the run may only have been short, and that is a note. So are a warm-up that outlasts the run, a cosine
        that is stepped once an epoch and climbs again, an epoch's decay that ends in the run's second half, and a
        single drop after more than 100 updates and an eighth of the run. A rate counts as overwritten only if none of
        the scheduler's changes lasts. A rate of exactly zero is left to `lost-update`, unless the scheduler steps more
        often than the optimizer. A cosine that is meant to run past its length, as a cycle, gets the warning too.
    """
    evidence = """
        The scheduler's steps against the updates, and the rates that those used.
    """
    explains = ("lost-update",)

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._schedules: dict[int, ScheduleChecked] = {}
        self._drafts: dict[int, tuple[Draft, bool]] = {}
        """By scheduler, each with whether it holds only for a run that ended by itself."""
        self._is_resumed = False
        """Whether the program resumes a run, so that the end of one optimizer's updates is not the end of training."""

    @on(LoadsChecked)
    def loaded(self, event: LoadsChecked) -> None:
        self._is_resumed |= any(state.loaded_at for state in event.optimizers)

    @on(ScheduleChecked)
    def checked(self, event: ScheduleChecked) -> None:
        counts = event.counts
        if counts.key in self._schedules or len(self._schedules) < _MOST_SCHEDULERS:
            self._schedules[counts.key] = event
        fault = _unreached(counts, event.files) or _too_fast(counts)
        if not fault and event.is_over and counts.updates >= _LEAST_UPDATES and counts.made_at and counts.peak:
            fault = self._never_steps(counts, event.files) or self._doubled(counts) or _too_slow(counts)
        if fault is None:
            self._drafts.pop(counts.key, None)
        elif counts.key in self._drafts or len(self._drafts) < _MOST_SCHEDULERS:
            self._drafts[counts.key] = self._draft(counts, fault), fault.needs_end

    def _never_steps(self, counts: ScheduleCounts, files: Sequence[str]) -> _Fault | None:
        is_after_training = counts.ticks == 1 and counts.last_tick_at == counts.updates and not counts.is_tick_in_loop
        if (counts.ticks and not is_after_training) or counts.changed_at or counts.early_ticks:
            return None
        written = uses.step_calls(files)
        ran = [one.last_step for cohort in self.ledger.cohorts() for one in cohort.optimizers]
        ran += (one.counts.stepped_at for one in self._schedules.values())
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
        others = [one.counts for one in self._schedules.values() if one.counts.key != counts.key]
        same = (one for one in others if one.optimizer is counts.optimizer and one.key < counts.key)
        if not counts.changes or not any((one.kind, one.ticks) == (counts.kind, counts.ticks) for one in same):
            return None
        scheduled = {counts.optimizer, *(one.optimizer for one in others)}
        records = {one for cohort in self.ledger.cohorts() for one in cohort.optimizers}
        if not (left := [one for one in records if one.steps >= _LEAST_UPDATES and one.optimizer not in scheduled]):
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
        cohorts = [one for one in self.ledger.cohorts() if any(it.optimizer in owners for it in one.optimizers)]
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
            patience=_ONLY_AT_THE_END if fault.needs_end else PATIENCE,
        )

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        # A search that gives up on some trials makes all their schedulers on one line.
        sound = (one.counts for key, one in self._schedules.items() if key not in self._drafts)
        lines = {one.made_at.place for one in sound if one.made_at and one.updates >= _LEAST_UPDATES}
        drafts = []
        for draft, needs_end in self._drafts.values():
            made = draft.lines[0].site
            if not (needs_end and (is_cut_short or self._is_resumed or (made and made.place in lines))):
                drafts.append(draft)
        yield from {draft.site.place: draft for draft in drafts}.values()


def _unreached(counts: ScheduleCounts, files: Sequence[str]) -> _Fault | None:
    """The scheduler's rate does not get to the updates."""
    kind = f"the `{counts.kind}`"
    if counts.rival_changes >= 2:
        return _Fault(
            f"{kind} sets the rate of an optimizer that no longer makes the updates",
            "make a new scheduler for the new optimizer",
            f"it is at {counts.scheduled:.3g} after {counted(counts.rival_changes, 'change')}, "
            f"while the updates stay at {counts.rival_rate:.3g}",
        )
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


def _too_fast(counts: ScheduleCounts) -> _Fault | None:
    updates, ticks, kind = counts.updates, counts.ticks, f"the `{counts.kind}`"
    is_fed_batches = counts.wants_metric and ticks >= 0.9 * updates and min(counts.rises, counts.falls) >= 0.3 * ticks
    if updates < _LEAST_UPDATES or ticks < 3 or (counts.is_placed and not is_fed_batches):
        return None
    rounds, pace = ticks - counts.extra_ticks, f"{counted(ticks, 'step')} in {counted(updates, 'update')}"
    is_per_update, is_repeated = rounds >= 0.9 * updates, counts.extra_ticks >= max(2, 0.45 * ticks - 1)
    is_overrun = bool(counts.length and counts.position > 1.25 * counts.length)
    is_flat = counts.rate < counts.peak and counts.changes >= 0.4 * ticks and not counts.is_rising
    end = counts.ended_at or (counts.changed_at if is_flat else 0)
    if is_repeated and ((end and end < 0.8 * updates) or (4 * rounds <= updates and not counts.length)):
        ending = f"; the schedule was over by update {end:,}" if end else ""
        return _Fault(
            f"{kind} steps several times between two updates, so the schedule runs ahead of the training",
            "step it once for each update or epoch, or size it in the steps that it really takes",
            pace + ending,
        )
    if not counts.rate and counts.low_since and updates - counts.low_since[-1] > 1:
        return None
    advice = "step it once an epoch, or size it in updates" if is_per_update else "size the schedule for the whole run"
    fix = fixes.StepEachEpoch(counts.stepped_at) if is_per_update else None
    if is_overrun and counts.length and (counts.kind != "SequentialLR" or counts.rate < counts.peak):
        is_far = is_per_update and counts.position >= (2.5 if "Cosine" in counts.kind else 10) * counts.length
        if is_far or "Cosine" in counts.kind:
            message = f"{kind} runs past its length of {counts.length:,} steps"
            evidence = f"{pace}; the schedule was over by update {counts.ended_at:,}"
            fix = fix if counts.position >= 4 * counts.length else None
            return _Fault(message, advice, evidence, is_doubtful=not is_far, fix=fix)
    for depth, (since, least) in reversed(list(enumerate(zip(counts.low_since, _LOW_SHARES)))):
        is_telling = depth == 2 or (is_per_update and (depth == 1 or counts.kind in _STAIRS))
        if is_telling and updates - since + 1 >= least * updates:
            is_one_late_drop = counts.changes == 1 and since > max(100, updates / 8)  # as when it is sized in updates
            return _Fault(
                f"{kind} takes the rate to next to nothing early in the run",
                advice,
                f"{pace}; the rate has been under {10.0 ** -(depth + 1):.1%} of its peak of {counts.peak:.3g} "
                f"since update {since:,}, and is now {counts.rate:.3g}",
                is_doubtful=is_one_late_drop or (not is_per_update and (counts.wants_metric or since > updates / 4)),
                fix=fix if counts.kind in (*_STAIRS, "ExponentialLR") and since <= updates / 4 else None,
            )
    return None


def _too_slow(counts: ScheduleCounts) -> _Fault | None:
    """No more updates will come."""
    updates, ticks, length, kind = counts.updates, counts.ticks, counts.length, f"the `{counts.kind}`"
    if not ticks:
        return None
    pace = f"{counted(ticks, 'step')} in {counted(updates, 'update')}"
    if counts.kind == "LambdaLR" and counts.base < 0.2 and math.isclose(counts.peak, counts.base**2, rel_tol=0.02):
        message = f"the function of {kind} returns a rate, which is then multiplied by the optimizer's own"
        evidence = f"the optimizer was given {counts.base:.3g}, and no update used more than {counts.peak:.3g}"
        if not counts.is_rising:
            return _Fault(message, "return a factor, which is 1 at the peak", evidence, counts.made_at, needs_end=True)
    if counts.is_placed:
        return None
    is_sized_for = length and ticks > 1 and any(math.isclose(length, n, rel_tol=0.03) for n in (updates, counts.passes))
    is_warming = counts.is_rising and ticks >= 4 and 8 * ticks <= updates and 3 * counts.peak <= counts.base
    if (is_sized_for and length and counts.position <= 0.55 * length) or is_warming:
        reach = f"it got to {counts.position:,} of {length:,}" if length else "the warm-up never ended"
        return _Fault(
            f"{kind} steps too seldom for the way that it is sized",
            "step it after each update, and size it in updates",
            f"{pace}; {reach}, at a rate of {counts.rate:.3g}",
            needs_end=True,
        )
    if counts.is_rising and counts.rate == counts.peak and counts.peak < 0.9 * counts.base and ticks >= 4:
        return _Fault(
            f"the warm-up of {kind} is longer than the whole run",
            "shorten the warm-up, or train for longer",
            f"{pace}; the rate got to {counts.peak:.3g} of {counts.base:.3g}",
            counts.made_at,
            needs_end=True,
            is_doubtful=True,
        )
    return None

"""This module holds the rule `discarded-grad`: a pass's gradient is cleared or overwritten before it is applied.

Correct programs throw a backward pass away now and then, in a warm-up or for a bad batch. So the rule collects the
wasted passes of each `backward()` line, and reports them only if the waste recurs until the present: in an unbroken
run, with a fixed period, or in most passes. It also reports a model of which no pass was ever applied. A pass that
`zero_grad()` takes from only some tensors before their step counts too, but only in an unbroken run.

A program that chooses its updates by the data wastes passes too. Its waste has no period, or is all that is left of one
model's training among several, so those two kinds are notes.

The engine calls the `@on` methods as the program runs, and `verdicts` each time that it collects findings. A *draft* is
a finding in the making. A *cohort* is the ledger's record of leaf tensors that share one history. A pass's `source`
sums up its `backward()` line, and `source.update` is the latest update that applied that line's gradient. A pass's
`serial` is its number among the passes of that line, from 1.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gradwatch.ledger.facts import Moved, Skipped, Wasted
from gradwatch.ledger.records import BackwardSite, Cohort, Pass, Update
from gradwatch.ledger.view import LedgerView
from gradwatch.model import fixes
from gradwatch.model.bounded import BoundedDict
from gradwatch.model.labels import counted
from gradwatch.model.subjects import NOWHERE, Leaf, Line, Site
from gradwatch.model.values import Severity
from gradwatch.rules.common.queries import leaves_in
from gradwatch.rules.engine.rule import TENSOR_NAMES, Draft, Outbox, Rule, TraceLine, on

_MIN_COUNT_LIVE = 24
"""While the run goes on, a finding waits for this many wasted passes, so that a warm-up can end first."""
_FEWEST_FROM_START = 2
"""This many wasted passes in a row are enough if they begin with the line's first. An error is then shown at once."""
_FEWEST_IN_A_ROW = 3
"""A run that begins later needs this many."""
_FEWEST_PARTIAL = 24
"""It needs this many if the passes were wasted for only some tensors."""
_MOST_RUNS = 65
"""This many of a line's latest runs are kept, to look for a period."""
_RECENT_GAPS = 8
"""A period must hold for this many of the latest gaps between runs if there are so many, and for two whole cycles."""
_PRUNE_EVERY = 64
_MOST_SITES = 512
_MOST_MODELS = 1024
_MOST_COHORTS = 64
_SMALL_SHARE = 0.1
"""To waste at most this share of the passes, such as the micro-batch left over in each epoch, is a note."""
_LEAST_SEVERE_FIRST = ("note", "warning", "error")


@dataclass
class _Run:
    """This is an unbroken run of wasted passes. `first` and `last` are their numbers among the passes of their line."""

    first: int
    last: int
    make: Callable[[], Draft]
    """This builds the draft. It is called late, since the update that the draft shows may not have run yet."""
    cohort: Cohort
    updates_before: int
    """`cohort` lost the run's first pass, and had been updated this many times by then."""

    @property
    def has_training_gone_on(self) -> bool:
        return self.cohort.counts.updates > self.updates_before


class _Recurrence(NamedTuple):
    """Waste has recurred since the run `first`, in `wasted` passes."""

    first: _Run
    wasted: int
    regular_runs: list[_Run]
    """These are the latest runs if they have a period, or the one unbroken run. It is empty for irregular waste."""


@dataclass
class _Waste:
    """This holds the wasted passes of one `backward()` call."""

    source: BackwardSite
    is_partial: bool
    """This tells whether those passes were wasted only for some tensors, and applied to others."""
    runs: deque[_Run] = field(default_factory=lambda: deque(maxlen=_MOST_RUNS))
    leaves: dict[Leaf, None] = field(default_factory=dict)
    first: _Run | None = None
    """This is the earliest run, which may have dropped out of `runs`."""
    count: int = 0
    """This counts all the wasted passes."""
    count_by_cohort: BoundedDict[Cohort, int] = field(default_factory=lambda: BoundedDict(_MOST_COHORTS))
    """This counts them for each model, which the first cohort to lose the pass stands for."""
    outliers: int = 0
    """This counts the wasted passes whose loss was over twice that of the applied ones, as when a bad batch is skipped.
    """
    models: set[Leaf | None] = field(default_factory=set)
    """These models have had a pass wasted during training, and not in a warm-up before or between the steps."""
    is_during_training: bool = False
    """This tells whether any one model has had two such passes wasted."""
    last_step: int = 0
    """The latest wasted pass belongs to this step."""

    def recurrence(self) -> _Recurrence | None:
        """Return how the waste has recurred, or `None` if it has not, has stopped, or concerns only `outliers`."""
        if self.first is None or self.outliers == self.count:
            return None
        runs = list(self.runs)
        latest = runs[-1]
        passes_since = self.source.passes - latest.last
        gaps = [later.first - earlier.first for earlier, later in itertools.pairwise(runs)]
        if gaps and not self.is_partial and passes_since <= max(gaps[-3:]) + 1:  # the next run is not overdue
            # In a very short program, two runs that end at passes n and 2n have to do.
            is_from_start = len(runs) == 2 and runs[1].last == 2 * runs[0].last and gaps[0] == runs[0].last
            if is_from_start or _is_periodic(gaps):
                return _Recurrence(self.first, self.count, runs[-_RECENT_GAPS:])
            if self.count >= 6 and 3 * self.count >= 2 * self._passes_from(self.first):
                return _Recurrence(self.first, self.count, regular_runs=[])
        length = latest.last - latest.first + 1
        fewest = _FEWEST_PARTIAL if self.is_partial else _FEWEST_IN_A_ROW
        if latest.first == 1:
            fewest = _FEWEST_FROM_START
        return _Recurrence(latest, length, [latest]) if length >= fewest and passes_since <= 1 else None

    def is_small(self, recurrence: _Recurrence) -> bool:
        """Return whether only a small share of the line's passes is wasted, and of each model's."""
        shares = [count / cohort.counts.backwards for cohort, count in self.count_by_cohort.items()]
        return max([recurrence.wasted / self._passes_from(recurrence.first), *shares]) <= _SMALL_SHARE

    def _passes_from(self, run: _Run) -> int:
        return self.source.passes - run.first + 1


def _is_periodic(gaps: list[int]) -> bool:
    """Return whether the latest gaps repeat in a cycle, which is longer than one where the end of an epoch shifts them,
    or where clients have different numbers of batches."""
    for cycle in range(1, len(gaps) // 2 + 1):
        needed = max(_RECENT_GAPS, 2 * cycle)
        recent = gaps[-needed:]
        if len(recent) >= min(3 * cycle - 1, needed) and recent[cycle:] == recent[:-cycle]:
            return True
    return False


class DiscardedGrad(Rule):
    """This rule counts each line's wasted passes, and judges at each review whether they recur."""

    name = "discarded-grad"
    group = "Lost"
    severity = "warning"
    summary = """
        Gradient was cleared or overwritten before any update used it.
    """
    why = """
        `zero_grad()` throws away whatever `.grad` holds, applied or not. Between `backward()` and `step()` it leaves
        the step nothing to apply. Before each micro-batch of an accumulation, it leaves only the last.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
        - for step in …
        + for batch in range(1, 13):
        -     optimizer.zero_grad()
        -     optimizer.step()
        +     if batch % 4 == 0:
        +         optimizer.step()
        +         optimizer.zero_grad()
    """
    wrong_example_diff = """
          for batch in …
        +     optimizer.zero_grad()
        -         optimizer.zero_grad()
    """
    limits = """
        A pass counts as used if any of its gradient was read, clipped, applied or open to a hook. The loss must recur
        until the run ends, so a warm-up and an occasional guard are silent. A guard with a fixed period looks like a
        bug, and so does a model that is kept from learning as a control. It is a note where only a few passes are lost,
        where they are lost at irregular times, and where some of the models that one line trains have stopped.
    """
    evidence = """
        How many of that line's backward passes were thrown away.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._wastes: dict[tuple[Site, bool], _Waste] = {}
        """The key is the site of the `backward()` call, and `_Waste.is_partial`."""

    @on(Wasted)
    def wasted(self, fact: Wasted) -> None:
        """Count a pass of which nothing was used, unless it is an evaluation, on a line that never trains."""
        backward = fact.backward
        if backward.source.update or not backward.began.is_evaluating:
            drop = backward.drops[0]  # the first clear or assignment that threw its gradient away
            self._count(backward, [dropped.cohort for dropped in backward.drops], drop.site, overwrites=drop.overwrites)

    @on(Skipped)
    def skipped(self, fact: Skipped) -> None:
        """Count a pass whose step finds no gradient, because `zero_grad()` ran between the two."""
        latest = self.ledger.latest
        if not latest or not math.isfinite(latest.loss or 0.0):
            return
        reached = (cohort for cohort in fact.cohorts if cohort.latest.backward is latest)
        if cleared := [cohort for cohort in reached if cohort.grad.was_dropped and cohort.latest.is_clear_by_zero_grad]:
            site = cleared[0].latest.clear or NOWHERE
            is_partial = latest.holder_count > 0 or latest.is_applied  # other tensors hold or have used its gradient
            self._count(latest, cleared, site, step=fact.update, is_partial=is_partial)

    @on(Moved)
    def moved(self, fact: Moved) -> None:
        """Count a pass whose update by hand applies only the zeros of a clear."""
        cohort = fact.cohort
        grad, latest = cohort.grad, cohort.latest
        if grad.was_dropped and grad.is_zero and grad.read_at and latest.backward and not cohort.optimizers:
            update = Update(owner=None, site=grad.read_at, step=self.ledger.step)
            self._count(latest.backward, [cohort], latest.clear or NOWHERE, step=update)

    def _count(
        self,
        backward: Pass,
        cohorts: list[Cohort],
        site: Site,
        overwrites: bool = False,
        step: Update | None = None,
        is_partial: bool = False,
    ) -> None:
        """Add a pass to its line's waste, once.

        `site` is the line that cleared or overwrote it. `step` is the update that then found nothing to apply, if one
        has.
        """
        key = backward.site, is_partial
        if (waste := self._wastes.get(key)) is None:
            if len(self._wastes) >= _MOST_SITES:
                return
            waste = self._wastes[key] = _Waste(backward.source, is_partial)
            self.outbox.keep_history(leaves_in(cohorts))
        waste.leaves.update(dict.fromkeys(leaves_in(cohorts)))
        if waste.runs and backward.serial <= waste.runs[-1].last:
            return
        if waste.runs and backward.serial == waste.runs[-1].last + 1:
            waste.runs[-1].last += 1
        else:
            make = functools.partial(_draft, backward, cohorts[0], site, overwrites, None if is_partial else step)
            waste.runs.append(_Run(backward.serial, backward.serial, make, cohorts[0], cohorts[0].counts.updates))
        waste.first = waste.first or waste.runs[0]
        waste.count += 1
        waste.count_by_cohort[cohorts[0]] = waste.count_by_cohort.get(cohorts[0], 0) + 1
        # Until these tensors have been updated, the line's usual loss is that of another model.
        has_trained = backward.is_applied or any(cohort.counts.updates for cohort in cohorts)
        if has_trained and 0 < 2 * backward.source.usual_loss < abs(backward.loss or 0.0):
            waste.outliers += 1
        # Warm-up and timing passes are never meant to be applied, and come before or between the steps.
        if (
            step
            or backward.source.update
            or (backward.step != waste.last_step and any(cohort.is_stepped for cohort in cohorts))
        ):
            model = self.ledger.model_id(cohorts[0].leaves)
            waste.is_during_training |= model in waste.models
            if len(waste.models) < _MOST_MODELS:
                waste.models.add(model)
        waste.last_step = backward.step
        self.outbox.should_publish |= waste.count in (_FEWEST_FROM_START, _FEWEST_IN_A_ROW)
        if waste.count % _PRUNE_EVERY == 0:
            self.drop_freed_duplicates(waste.leaves)

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        """Return one draft for each `backward()` line that trains, and whose waste recurs.

        `is_cut_short` means that the program was stopped from outside.
        """
        drafts: dict[Line, Draft] = {}
        wasted: Counter[Line] = Counter()
        for waste in self._wastes.values():
            is_training = waste.source.update or waste.is_during_training
            if not is_training:
                continue
            recurrence = self._whole_training(waste) or waste.recurrence()
            if recurrence is None:
                continue
            draft = recurrence.first.make()
            draft.severity = _severity(waste, recurrence, draft.severity == "error", is_cut_short)
            if draft.severity == "note" and not waste.is_small(recurrence):
                draft.help = f"nothing, if these passes are meant to be skipped; otherwise {draft.help}"
            draft.leaves.update(waste.leaves)
            draft.count = recurrence.wasted
            line = waste.source.site.file_line
            if earlier := drafts.get(line):
                draft = _joined(earlier, draft)
            drafts[line] = draft
            wasted[line] += waste.count
            total = sum(source.passes for source in self.ledger.sites() if source.site.file_line == line)
            passes = counted(max(total, wasted[line]), "pass")
            draft.evidence = f"{wasted[line]:,} of {passes} of this `backward()` had their gradient thrown away"
            if waste.is_partial:
                draft.evidence += " for these tensors"
        return iter(drafts.values())

    def _whole_training(self, waste: _Waste) -> _Recurrence | None:
        """Return all the waste if a model has lost every pass while its optimizer stepped, or else `None`.

        Other models may share the `backward()` line, and then its passes show no pattern.
        """
        cohorts = self.ledger.cohorts_of(waste.leaves)
        if waste.first is None or waste.is_partial or waste.count < _FEWEST_IN_A_ROW or not cohorts:
            return None
        has_never_trained = all(cohort.is_stepped and not cohort.counts.updates for cohort in cohorts)
        return _Recurrence(waste.first, waste.count, [waste.first]) if has_never_trained else None


def _severity(waste: _Waste, recurrence: _Recurrence, is_step_wasted: bool, is_cut_short: bool) -> Severity:
    """Judge recurring waste. `is_step_wasted` means that an update found nothing of its first pass to apply.

    It is an error only if no pass of that call was ever applied, since otherwise the program may be choosing.
    """
    if waste.is_partial:
        return "note" if is_cut_short else "warning"  # a warm-up that had not ended looks the same
    if waste.source.update is None and is_step_wasted:
        return "error"
    if waste.is_small(recurrence):
        return "note"
    if waste.source.update is None:
        return "warning"
    for run in recurrence.regular_runs:
        has_stepped_in_vain = not run.cohort.counts.updates and (is_step_wasted or run.cohort.is_stepped)
        if run.has_training_gone_on or has_stepped_in_vain:
            return "warning"
    has_all_training_stopped = len(recurrence.regular_runs) == 1 and len(waste.models) == 1
    return "warning" if has_all_training_stopped else "note"


def _joined(*drafts: Draft) -> Draft:
    """Return the first of the most severe drafts of one line, with the tensors and counts of them all."""
    worst = max(drafts, key=lambda draft: _LEAST_SEVERE_FIRST.index(draft.severity))
    worst.leaves = {leaf: None for draft in drafts for leaf in draft.leaves}
    worst.count = sum(draft.count for draft in drafts)
    return worst


def _draft(backward: Pass, cohort: Cohort, site: Site, overwrites: bool, step: Update | None) -> Draft:
    """Describe the first pass of a run. `step` is an update that found nothing at all to apply.

    Such a step, or an overwrite, makes it an error, which `_severity` may then lower.
    """
    verb = "overwritten" if overwrites else "cleared"
    update = step or cohort.latest.update
    update_site = update.site if update else None
    if not update and cohort.optimizers:
        update_site = cohort.optimizers[-1].last_step
    lines = [
        TraceLine("backward", "backward computes the gradient", backward.site, backward.step),
        TraceLine(
            "overwrite" if overwrites else "clear", f"it is {verb} before anything has used it", site, backward.step
        ),
        TraceLine("update", "the update runs here", update_site),
    ]
    if overwrites:
        advice = "add to `.grad` with `+=` instead of assigning to it"
    elif step or backward.holder_count or backward.source.update is None:
        advice = "clear before `backward()` or after `step()`, never between them"
    else:
        advice = "clear only after a `step()`, and make sure that a step follows every group of backward passes"
    is_error = overwrites or step is not None
    return Draft(
        site if site.line else backward.site,
        f"gradient of {TENSOR_NAMES} is {verb} before any update uses it",
        advice,
        backward.step,
        lines,
        severity="error" if is_error else None,
        fix=fixes.AddToGrad(site) if overwrites else fixes.MoveClear(site, backward.site, update_site),
        min_count_to_report_live=_FEWEST_FROM_START if is_error and backward.serial == 1 else _MIN_COUNT_LIVE,
    )

"""This module holds the rule `discarded-grad`."""

from __future__ import annotations

import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from gradwatch.ledger.facts import Moved, Skipped, Wasted
from gradwatch.ledger.records import BackwardSite, Cohort, Pass, Update
from gradwatch.ledger.view import LedgerView
from gradwatch.model import fixes
from gradwatch.model.labels import counted
from gradwatch.model.subjects import NOWHERE, Leaf, Line, Site
from gradwatch.rules.common.queries import leaves_in
from gradwatch.rules.engine.rule import TENSORS, Draft, Outbox, Rule, TraceLine, on

_LONG_RUN = 24
_MOST_SITES = 512
_SMALL_SHARE = 0.1
"""Of a line's passes, such as the micro-batch that is left over in each epoch."""


@dataclass
class _Run:
    """This is a run of passes from one line whose gradient was thrown away."""

    first: int
    last: int
    make: Callable[[], Draft]
    """It runs late, since the first update may come after the first loss."""


@dataclass
class _Waste:
    source: BackwardSite
    is_partial: bool
    """This tells whether the step did apply the rest of those passes."""
    runs: deque[_Run] = field(default_factory=lambda: deque(maxlen=13))
    leaves: dict[Leaf, None] = field(default_factory=dict)
    first: _Run | None = None
    count: int = 0
    outliers: int = 0
    """How many had a loss far above those that were applied."""
    steps: int = 0
    last_step: int = 0

    def recurring(self) -> tuple[_Run, int] | None:
        """Where the loss recurs until now: the run from which it has, and the count of passes since."""
        runs, passes, first = list(self.runs), self.source.passes, self.first
        latest, since = runs[-1], passes - runs[-1].last
        length = latest.last - latest.first + 1
        if first is None or self.outliers == self.count:
            return None
        if not self.is_partial and len(runs) > 1:
            gaps = [later.first - earlier.first for earlier, later in itertools.pairwise(runs)]
            is_from_start = len(runs) == 2 and latest.last == 2 * runs[0].last and gaps[0] == runs[0].last
            is_periodic = any(len(gaps) >= 3 * n - 1 and gaps[-8:][n:] == gaps[-8:][:-n] for n in (1, 2, 3))
            is_most = self.count >= 6 and 3 * self.count >= 2 * (passes - first.first + 1)
            if (is_from_start or is_periodic or is_most) and since <= max(gaps[-3:]) + 1:
                return first, self.count
        is_long = length >= (_LONG_RUN if self.is_partial and latest.first > 1 else 2 if latest.first == 1 else 3)
        return (latest, length) if is_long and since <= 1 else None


class DiscardedGrad(Rule):
    name = "discarded-grad"
    group = "Lost"
    severity = "warning"
    summary = """
        Gradient was cleared or overwritten before any update used it.
    """
    why = """
        `zero_grad()` throws away whatever `.grad` holds, applied or not. Between `backward()` and `step()` it leaves
        the step nothing to apply. On every batch of an accumulation window, it leaves only the last batch.
    """
    setup = """
        - for step in …
        + for batch in range(1, 13):
        -     optimizer.zero_grad()
        -     optimizer.step()
        +     if batch % 4 == 0:
        +         optimizer.step()
        +         optimizer.zero_grad()
    """
    mistake = """
          for batch in …
        +     optimizer.zero_grad()
        -         optimizer.zero_grad()
    """
    limits = """
        A pass counts as used if any of its gradient was read, clipped, applied or open to a hook. The loss must recur
        until the run ends, so a warm-up and an occasional guard are silent. A guard with a fixed period looks like a
        bug. Losing only a few passes is a note.
    """
    evidence = """
        How many of that line's backward passes were thrown away.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._wastes: dict[tuple[Site, bool], _Waste] = {}

    @on(Wasted)
    def wasted(self, fact: Wasted) -> None:
        backward = fact.backward
        if backward.source.update or not backward.began.is_evaluating:
            drop = backward.drops[0]
            self._count(backward, [dropped.cohort for dropped in backward.drops], drop.site, drop.overwrites)

    @on(Skipped)
    def skipped(self, fact: Skipped) -> None:
        """Note a step that finds nothing, because what was meant for it has just been cleared."""
        latest = self.ledger.latest
        cleared = [
            c
            for c in fact.cohorts
            if c.grad.was_dropped and c.latest.backward is latest and c.latest.is_clear_by_zero_grad
        ]
        if cleared and latest and math.isfinite(latest.loss or 0.0):
            self._count(
                latest,
                cleared,
                cleared[0].latest.clear or NOWHERE,
                False,
                fact.update,
                latest.open > 0 or latest.is_applied,
            )

    @on(Moved)
    def moved(self, fact: Moved) -> None:
        """Note a hand-written update that applies the zeros left by a clear."""
        cohort = fact.cohort
        if (
            cohort.grad.was_dropped
            and cohort.grad.is_zero
            and cohort.grad.read_at
            and cohort.latest.backward
            and not cohort.optimizers
        ):
            update = Update(None, cohort.grad.read_at, self.ledger.step)
            self._count(cohort.latest.backward, [cohort], cohort.latest.clear or NOWHERE, False, update)

    def _count(
        self,
        backward: Pass,
        cohorts: list[Cohort],
        site: Site,
        overwrites: bool,
        step: Update | None = None,
        is_partial: bool = False,
    ) -> None:
        if (waste := self._wastes.get(key := (backward.site, is_partial))) is None:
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
            waste.runs.append(_Run(backward.serial, backward.serial, make))
        waste.first, waste.count = waste.first or waste.runs[0], waste.count + 1
        waste.outliers += 0 < 2 * backward.source.usual_loss < abs(backward.loss or 0.0)
        # Warm-up and timing passes are never meant to be applied, and come before or between the steps.
        if step or backward.source.update or (backward.step != waste.last_step and any(c.is_stepped for c in cohorts)):
            waste.steps += 1
        waste.last_step = backward.step
        self.outbox.has_news |= waste.count in (2, 3)
        if waste.count % 64 == 0:
            self.thin_out(waste.leaves)

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        drafts: dict[Line, Draft] = {}
        for waste in self._wastes.values():
            if (waste.source.update or waste.steps > 1) and (found := waste.recurring()):
                place, (run, count) = waste.source.site.place, found
                draft = drafts.setdefault(place, run.make())
                draft.leaves.update(waste.leaves)
                draft.count += count
                total = sum(source.passes for source in self.ledger.sites() if source.site.place == place)
                draft.evidence = (
                    f"{draft.count} of {counted(max(total, draft.count), 'backward pass')} from that line went unused"
                )
                if not draft.severity and count <= _SMALL_SHARE * (waste.source.passes - run.first + 1):
                    draft.severity = "note"
                if waste.is_partial:
                    draft.evidence += " for these tensors"
                    draft.severity = "note" if is_cut_short else None  # a warm-up that had not ended looks the same
        return iter(drafts.values())


def _draft(backward: Pass, cohort: Cohort, site: Site, overwrites: bool, step: Update | None) -> Draft:
    """`step` is an update that found nothing at all to apply."""
    verb, update = "overwritten" if overwrites else "cleared", step or cohort.latest.update
    update_site = update.site if update else cohort.optimizers[-1].last_step if cohort.optimizers else None
    lines = [
        TraceLine("backward", "backward computes the gradient", backward.site, backward.step),
        TraceLine(
            "overwrite" if overwrites else "clear", f"it is {verb} before anything has used it", site, backward.step
        ),
        TraceLine("update", "the update runs here", update_site),
    ]
    if overwrites:
        advice = "add to `.grad` with `+=` instead of assigning to it"
    elif step or backward.open or backward.source.update is None:
        advice = "clear before `backward()` or after `step()`, never between them"
    else:
        advice = "clear only after a `step()`, and make sure that a step follows every group of backward passes"
    is_error = overwrites or step is not None
    return Draft(
        site if site.line else backward.site,
        f"gradient of {TENSORS} is {verb} before any update uses it",
        advice,
        backward.step,
        lines,
        severity="error" if is_error else None,
        fix=fixes.AddToGrad(site) if overwrites else fixes.MoveClear(site, backward.site, update_site),
        patience=2 if is_error and backward.serial == 1 else _LONG_RUN,
    )

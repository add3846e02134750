"""This module finds weights that steps change, and that the program keeps putting back to their initial values.

It is a part of the rule `lost-update`, which passes it events. Only a *sampled* step, one at which values are read, can
see a reset. So after one reset it asks for more sampled steps (`Measurement.VALUES`), and after a second for a trace to
find the line.

A *draft* is a finding in the making. A *cohort* is the ledger's record of leaf tensors that share one history. Its
*pending* passes are the `backward()` calls whose gradient no update has applied yet. An update's *owner* is its
optimizer.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from gradwatch.ledger.facts import Moved
from gradwatch.ledger.records import OptimizerRecord
from gradwatch.model.labels import counted
from gradwatch.model.probe_events import Overwritten, StepChecked
from gradwatch.model.requests import Measurement
from gradwatch.model.subjects import Leaf, Site
from gradwatch.model.trace import Purpose
from gradwatch.rules.common.queries import grouped, passes_for
from gradwatch.rules.engine.rule import TENSOR_NAMES, Draft, Rule, TraceLine
from gradwatch.rules.engine.streaks import Streak, Streaks

_MIN_COUNT_AT_END = 3
"""At the end of the run, this many resets are enough for a finding."""
_MIN_COUNT_LIVE = 8
"""While the run goes on, it waits for this many, since a few restarts may be meant."""
_LONGEST_WAIT = 24
"""After a reset, at most this many steps are sampled while waiting for the next."""
_MOST_KEPT = 10_000
"""While more leaves than this are followed, a freed one is forgotten even if it was to be reported."""


@dataclass
class _LeafResets:
    """This counts the resets of one leaf.

    It starts afresh when the optimizer is rebuilt or loaded, since that shows a deliberate restart.
    """

    optimizer: OptimizerRecord
    loads: int
    """This is the optimizer's count of `load_state_dict()` calls."""
    last_ok_step: int
    """This is the last sampled step before the unsampled ones that preceded the first reset, or 0 if there is none."""
    streak: Streak = field(default_factory=Streak)
    checks_since: int = 1
    longest_gap: int = 0
    """These count the sampled steps since the last reset, and the most between any two resets."""
    updates: int = 0
    """The leaf had had this many updates at its latest reset."""
    site: Site | None = None
    """This is the line that writes the first values, once a trace has found it."""


class Resets:
    """This class counts each leaf's resets, and drafts a finding for each optimizer where they keep recurring."""

    def __init__(self, rule: Rule, moving: set[Leaf]) -> None:
        """`moving` is the rule's own set of the leaves that have been seen to change."""
        self._rule, self._ledger, self._moving = rule, rule.ledger, moving
        self._resets: dict[Leaf, _LeafResets] = {}
        self._swapped: set[Leaf] = set()
        """These leaves were written to between `backward()` and the update, so the trained values are likely kept
        elsewhere. Their resets are not counted.
        """
        self._sampled = Streaks[OptimizerRecord](most=64)
        """This follows each optimizer's latest unbroken series of sampled steps, whether or not they saw a reset.

        Its `last_ok_step` is the end of the series before that, and `times_seen` counts all the sampled steps.
        """

    def checked(self, event: StepChecked, optimizer: OptimizerRecord) -> None:
        """Count a sampled step."""
        sampled, step = self._sampled[optimizer], self._ledger.step
        if step > sampled.last_step + 1:
            sampled.mark_ok(sampled.last_step)
        sampled.mark_seen(step)
        for leaf in event.digests.keys() & self._resets.keys():
            self._resets[leaf].checks_since += 1

    def moved(self, fact: Moved) -> None:
        """Take a write outside any step. Count it if it restored the initial values, at most once between two sampled
        steps.
        """
        cohort = fact.cohort
        update = cohort.latest.update
        if cohort.grad.pending and not cohort.grad.read_at:
            self._swapped.update(cohort.leaves)
        if not fact.is_reset or not update or not (optimizer := update.owner):
            return
        sampled = self._sampled[optimizer]
        latest = None
        for leaf in (self._moving & cohort.leaves.keys()) - self._swapped:
            resets = self._resets.get(leaf)
            if resets is None or (resets.optimizer, resets.loads) != (optimizer, optimizer.loads):
                resets = self._resets[leaf] = _LeafResets(optimizer, optimizer.loads, sampled.last_ok_step)
            if resets.checks_since:
                resets.streak.mark_seen(update.step)
                resets.longest_gap = max(resets.longest_gap, resets.checks_since)
                resets.checks_since = 0
                resets.updates = cohort.counts.updates
                latest = resets
        if latest and latest.streak.count < _MIN_COUNT_AT_END:
            self._wait_for_the_next(latest)

    def _wait_for_the_next(self, resets: _LeafResets) -> None:
        """Sample until the next reset is due. Once it has recurred, trace the writes too, to find its line."""
        has_recurred = resets.streak.count > 1
        steps = min(resets.longest_gap, _LONGEST_WAIT) if has_recurred else _LONGEST_WAIT
        self._rule.ask(Measurement.VALUES, passes=passes_for(self._ledger, steps + 1))
        if has_recurred:
            unlocated = (leaf for leaf, other in self._resets.items() if not other.site)
            self._rule.ask(Measurement.FORWARD_TRACE, unlocated, passes=16, purpose=Purpose.WRITES)

    def locate(self, event: Overwritten) -> None:
        """Take the line of a reset from a trace."""
        if event.is_reset and (resets := self._resets.get(event.leaf)):
            resets.site = resets.site or event.site
            self._rule.withdraw(Measurement.FORWARD_TRACE, purpose=Purpose.WRITES)

    def forget(self, dead: Collection[Leaf]) -> None:
        """Forget freed leaves, except those that are still to be reported."""
        self._swapped.difference_update(dead)
        for leaf in self._resets.keys() & dead:
            if self._resets[leaf].streak.count < _MIN_COUNT_AT_END or len(self._resets) > _MOST_KEPT:
                del self._resets[leaf]

    def drafts(self) -> Iterator[Draft]:
        """Yield a draft for each optimizer with leaves whose next reset is not overdue."""
        recurring = (leaf for leaf, resets in self._resets.items() if resets.checks_since <= resets.longest_gap + 1)
        for optimizer, leaves in grouped(recurring, lambda leaf: self._resets[leaf].optimizer).items():
            resets = max((self._resets[leaf] for leaf in leaves), key=lambda resets: bool(resets.site))
            step = resets.streak.first_step
            # With a `last_ok_step`, the report says that the fault may have begun before `step`.
            has_unsampled_steps = self._sampled[optimizer].times_seen < optimizer.steps
            last_ok_step = resets.last_ok_step if resets.last_ok_step or has_unsampled_steps else None
            updates = counted(resets.updates, "update")
            yield Draft(
                resets.site or optimizer.last_step,
                f"the updates of {TENSOR_NAMES} are overwritten with the starting values, again and again",
                "restore a backup before `step()`, not after it, and check which way any copy between networks goes",
                step,
                [
                    TraceLine("update", "the step changes the tensor", optimizer.last_step, step),
                    TraceLine("overwrite", "this puts its first value back", resets.site),
                ],
                dict.fromkeys(leaves),
                count=resets.streak.count,
                evidence=f"after {updates}, the sampled elements were back at their first values",
                min_count_to_report_at_end=_MIN_COUNT_AT_END,
                min_count_to_report_live=_MIN_COUNT_LIVE,
                last_ok_step=last_ok_step,
            )

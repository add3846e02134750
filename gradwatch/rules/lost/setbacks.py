"""This module measures whether a write that recurs between steps takes trained weights most of the way back."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from gradwatch.ledger.records import Cohort, OptimizerRecord
from gradwatch.model import events as ev
from gradwatch.model.requests import Measurement
from gradwatch.model.subjects import Leaf, Site
from gradwatch.model.trace import Purpose
from gradwatch.rules.common.queries import percent, trainable
from gradwatch.rules.engine.rule import TENSORS, Draft, Rule, TraceLine
from gradwatch.rules.engine.streaks import Streak

_SHORTEST_PERIOD = 4
_MOST_FOLLOWED = 2
_MOST_FINE = 4
"""After this many harmless writes, an optimizer's weights are no longer sampled."""
_MOST_KEPT = 0.5
_LEAST_COSINE = 0.7
_INTERPOLATION_COSINE = 0.99999


@dataclass
class _Writes:
    """The writes to one optimizer's weights are followed through a sample of one leaf."""

    leaf: Leaf
    streak: Streak = field(default_factory=Streak)
    written_at: int = 0
    """This is the optimizer's count of steps at the latest write."""
    period: int = 0
    start: ev.Sample | None = None
    """This was taken just after the write before the latest."""
    trained: ev.Sample | None = None
    """This was taken after the last step before the latest write."""
    awaits_sample: bool = False
    kept: float = 1.0
    """The latest write left this share of the training's progress."""
    site: Site | None = None

    def is_due(self, steps: int) -> bool:
        return steps == self.written_at + self.period

    def judge(self, sample: ev.Sample, step: int) -> None:
        """Take a sample of what the latest write has left."""
        start, trained = self.start, self.trained
        self.start, self.trained, self.awaits_sample = sample, None, False
        if start and trained and len(start) == len(trained) == len(sample):
            made, left = math.dist(start, trained), math.dist(start, sample)
            product = sum((a - origin) * (b - origin) for origin, a, b in zip(start, trained, sample))
            # Lookahead and Reptile stop on the straight line back, and a roll-back at its end. An average does neither.
            if 0 < left < _MOST_KEPT * made and _LEAST_COSINE < product / (made * left) < _INTERPOLATION_COSINE:
                self.kept = left / made
                self.streak.mark_seen(step)
                return
        self.streak.mark_fine(step)


class Setbacks:
    def __init__(self, rule: Rule) -> None:
        self._rule, self._ledger = rule, rule.ledger
        self.followed: dict[OptimizerRecord, _Writes] = {}

    def written(self, cohort: Cohort, optimizer: OptimizerRecord) -> None:
        """Note that the program has written to weights that the optimizer trains."""
        steps = optimizer.steps
        if optimizer not in self.followed and steps >= _SHORTEST_PERIOD and len(self.followed) < _MOST_FOLLOWED:
            self.followed[optimizer] = _Writes(max(cohort.leaves, key=lambda leaf: leaf.size))
        writes = self.followed.get(optimizer)
        if not writes or writes.leaf not in cohort.leaves:
            return
        if steps > writes.written_at and writes.streak.times_fine < _MOST_FINE:
            if not writes.is_due(steps):
                writes.trained = None
            writes.period, writes.written_at, writes.awaits_sample = steps - writes.written_at, steps, True
            if writes.period < _SHORTEST_PERIOD:
                writes.streak.mark_fine(self._ledger.step)
            self._rule.ask(Measurement.VALUES, [writes.leaf], passes=1, purpose="weights")

    def stepped(self, optimizer: OptimizerRecord) -> None:
        """Sample the weights if a write is about to follow this step."""
        writes = self.followed[optimizer]
        if writes.is_due(optimizer.steps) and writes.streak.times_fine < _MOST_FINE:
            self._rule.ask(Measurement.VALUES, [writes.leaf], passes=1, purpose="weights")
            if writes.streak.count and not writes.site:
                self._rule.ask(Measurement.FORWARD_TRACE, [writes.leaf], passes=1, purpose=Purpose.WRITES)

    def sampled(self, event: ev.WeightsSampled) -> None:
        for optimizer, writes in self.followed.items():
            if not (sample := event.samples.get(writes.leaf)):
                continue
            if writes.awaits_sample and not event.is_after_step:
                writes.judge(sample, self._ledger.step)
            elif event.is_after_step and writes.is_due(optimizer.steps):
                writes.trained = sample

    def locate(self, event: ev.Overwritten) -> None:
        for optimizer, writes in self.followed.items():
            if writes.leaf is event.leaf and event.site.place != optimizer.last_step.place:
                writes.site = event.site

    def drafts(self) -> Iterator[Draft]:
        for optimizer, writes in self.followed.items():
            if writes.streak.count and not self._has_a_replica(optimizer):
                yield _draft(optimizer, trainable(self._ledger, optimizer), writes)

    def _has_a_replica(self, optimizer: OptimizerRecord) -> bool:
        """Replicas that are averaged with each other, as in federated learning, go back in the same way."""
        shapes = [leaf.shape for leaf in optimizer.leaves]
        others = (other for other in self._ledger.optimizers() if other.steps and other is not optimizer)
        return any([leaf.shape for leaf in other.leaves] == shapes for other in others)


def _draft(optimizer: OptimizerRecord, leaves: list[Leaf], writes: _Writes) -> Draft:
    step = writes.streak.first_step
    return Draft(
        writes.site or optimizer.last_step,
        f"every {writes.period} steps, {TENSORS} are overwritten with older values, which undoes most of the training",
        "evaluate averaged weights in a copy of the model, or put the trained weights back afterwards",
        step,
        [
            TraceLine("update", "the steps change the weights", optimizer.last_step),
            TraceLine("overwrite", "this takes them most of the way back", writes.site, step),
        ],
        dict.fromkeys(leaves),
        count=writes.streak.count,
        evidence=f"a sample of `{writes.leaf.name}` kept {percent(writes.kept)} of the distance that it had moved",
        least=2,
        patience=3,
        last_well=0,
    )

"""This module finds a periodic write to the weights that undoes most of the training since the write before it.

The usual cause is a moving average that is copied into the model for evaluation, and never swapped back. This is a part
of the rule `lost-update`, which passes it events. It learns the period of the writes, and compares three samples of one
tensor's elements: after a write, just before the next, and after that one. It is silent where another optimizer trains
tensors of the same shapes, as in federated learning.

A *draft* is a finding in the making. A *cohort* is the ledger's record of leaf tensors that share one history.
`rule.ask` requests a measurement, which arrives later: `WeightsSampled` for values, and `Overwritten` for the line of a
write.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from gradwatch.ledger.records import Cohort, OptimizerRecord
from gradwatch.model import events as ev
from gradwatch.model.probe_events import Overwritten, WeightsSampled
from gradwatch.model.requests import Measurement
from gradwatch.model.subjects import Leaf, Site
from gradwatch.model.trace import Purpose
from gradwatch.rules.common.queries import percent, trainable
from gradwatch.rules.engine.rule import TENSOR_NAMES, Draft, Rule, TraceLine
from gradwatch.rules.engine.streaks import Streak

_SHORTEST_PERIOD = 4
"""More frequent writes, such as a clamp after each step, are left alone."""
_MOST_FOLLOWED = 2
_MOST_HARMLESS = 4
"""After this many writes that were harmless or could not be judged, an optimizer's weights are no longer sampled."""
_MIN_COUNT_AT_END = 2
_MIN_COUNT_LIVE = 3
"""A finding needs this many harmful writes in a row: the first at the end of the run, the second while it goes on."""
_MOST_PROGRESS_KEPT = 0.5
_LEAST_COSINE = 0.7
_INTERPOLATION_COSINE = 0.99999
"""A harmful write keeps under half of the distance moved, in roughly the same direction, but not in exactly it."""


@dataclass
class _Writes:
    """This follows the writes to one optimizer's weights, through samples of one leaf."""

    leaf: Leaf
    """This is the largest leaf of the first cohort that was written to."""
    streak: Streak = field(default_factory=Streak)
    """This counts the harmful writes in a row, and in `times_ok` all the harmless ones."""
    written_at: int = 0
    """This is the optimizer's count of steps at the latest write."""
    period: int = 0
    """This is the number of steps between the latest two writes."""
    start: ev.Sample | None = None
    """This was taken just after the write before the latest."""
    trained: ev.Sample | None = None
    """This was taken after the last step before the latest write."""
    awaits_sample: bool = False
    """This is true from a write until the sample of its result has arrived."""
    kept: float = 1.0
    """The latest write left this share of the training's progress."""
    site: Site | None = None
    """This is the line that writes, or `None` until a trace has found it."""

    def is_due(self, steps: int) -> bool:
        """Return whether the next write is expected at this count of the optimizer's steps."""
        return steps == self.written_at + self.period

    def judge(self, sample: ev.Sample, step: int) -> None:
        """Take a sample of what the latest write has left, and count that write as harmful or harmless."""
        start, trained = self.start, self.trained
        self.start = sample
        self.trained = None
        self.awaits_sample = False
        if start and trained and len(start) == len(trained) == len(sample):
            progress = math.dist(start, trained)
            remaining = math.dist(start, sample)
            if 0 < remaining < _MOST_PROGRESS_KEPT * progress:
                dot = sum((a - origin) * (b - origin) for origin, a, b in zip(start, trained, sample))
                # Lookahead and Reptile go back along the straight line on purpose. An average leaves that line.
                if _LEAST_COSINE < dot / (progress * remaining) < _INTERPOLATION_COSINE:
                    self.kept = remaining / progress
                    self.streak.mark_seen(step)
                    return
        self.streak.mark_ok(step)


class Overwrites:
    """This class follows the writes to the weights of the first `_MOST_FOLLOWED` optimizers that have any."""

    def __init__(self, rule: Rule) -> None:
        self._rule, self._ledger = rule, rule.ledger
        self.followed: dict[OptimizerRecord, _Writes] = {}

    def written(self, cohort: Cohort, optimizer: OptimizerRecord) -> None:
        """Note that the program has written to weights that the optimizer trains, and ask for a sample of the
        result."""
        steps = optimizer.steps
        if optimizer not in self.followed and steps >= _SHORTEST_PERIOD and len(self.followed) < _MOST_FOLLOWED:
            self.followed[optimizer] = _Writes(max(cohort.leaves, key=lambda leaf: leaf.size))
        writes = self.followed.get(optimizer)
        if not writes or writes.leaf not in cohort.leaves:
            return
        if steps > writes.written_at and writes.streak.times_ok < _MOST_HARMLESS:
            if not writes.is_due(steps):
                writes.trained = None  # it is not from just before this write
            writes.period = steps - writes.written_at
            writes.written_at = steps
            writes.awaits_sample = True
            if writes.period < _SHORTEST_PERIOD:
                writes.streak.mark_ok(self._ledger.step)
            self._rule.ask(Measurement.VALUES, [writes.leaf], passes=1, purpose="weights")

    def stepped(self, optimizer: OptimizerRecord) -> None:
        """If a write is about to follow this step, ask for a sample, and after a harmful write also for its line."""
        writes = self.followed[optimizer]
        if writes.is_due(optimizer.steps) and writes.streak.times_ok < _MOST_HARMLESS:
            self._rule.ask(Measurement.VALUES, [writes.leaf], passes=1, purpose="weights")
            if writes.streak.count and not writes.site:
                self._rule.ask(Measurement.FORWARD_TRACE, [writes.leaf], passes=1, purpose=Purpose.WRITES)

    def sampled(self, event: WeightsSampled) -> None:
        """Take requested samples of the weights, from just before a write or just after it."""
        for optimizer, writes in self.followed.items():
            if not (sample := event.samples.get(writes.leaf)):
                continue
            if writes.awaits_sample and not event.is_after_step:
                writes.judge(sample, self._ledger.step)
            elif event.is_after_step and writes.is_due(optimizer.steps):
                writes.trained = sample

    def locate(self, event: Overwritten) -> None:
        """Take the line of a write from a trace, unless it is the optimizer's own step."""
        for optimizer, writes in self.followed.items():
            if writes.leaf is event.leaf and event.site.file_line != optimizer.last_step.file_line:
                writes.site = event.site

    def drafts(self) -> Iterator[Draft]:
        for optimizer, writes in self.followed.items():
            if writes.streak.count and not self._has_a_replica(optimizer):
                yield _draft(optimizer, trainable(self._ledger, optimizer), writes)

    def _has_a_replica(self, optimizer: OptimizerRecord) -> bool:
        """Return whether another optimizer trains tensors of the same shapes.

        The program may then be averaging copies of a model on purpose, as in federated learning, which looks the same
        as this fault.
        """
        shapes = [leaf.shape for leaf in optimizer.leaves]
        others = (other for other in self._ledger.optimizers() if other.steps and other is not optimizer)
        return any([leaf.shape for leaf in other.leaves] == shapes for other in others)


def _draft(optimizer: OptimizerRecord, leaves: list[Leaf], writes: _Writes) -> Draft:
    """Describe the harmful writes to one optimizer's weights. Until their line is known, it blames the step."""
    step = writes.streak.first_step
    return Draft(
        writes.site or optimizer.last_step,
        f"every {writes.period} steps, {TENSOR_NAMES} are overwritten with older values, "
        "which undoes most of the training",
        "evaluate averaged weights in a copy of the model, or put the trained weights back afterwards",
        step,
        [
            TraceLine("update", "the steps change the weights", optimizer.last_step),
            TraceLine("overwrite", "this takes them most of the way back", writes.site, step),
        ],
        dict.fromkeys(leaves),
        count=writes.streak.count,
        evidence=f"a sample of `{writes.leaf.name}` kept {percent(writes.kept)} of the distance that it had moved",
        min_count_to_report_at_end=_MIN_COUNT_AT_END,
        min_count_to_report_live=_MIN_COUNT_LIVE,
        last_ok_step=0,  # the first writes cannot be judged, so the fault may be older than `step`
    )

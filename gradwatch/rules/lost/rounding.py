"""This module finds weights that have a gradient, and that every sampled step leaves bit for bit as they were.

The update is then too small for their dtype. Where the optimizer's other tensors do move, only those of 16 bits are
reported. This is a part of the rule `lost-update`, which passes it each `StepChecked`: the comparison of the weights
around a *sampled* step, one of the few at which values are read. Its `stuck` leaves had a gradient other than zero and
kept their values, and a *digest* is a hash of some of a tensor's elements.

Asking for `Measurement.VALUES` makes the next steps sampled ones, and adds `changes` for any leaves that the request
names. A *draft* is a finding in the making.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from gradwatch.ledger.records import OptimizerRecord
from gradwatch.model import events as ev
from gradwatch.model.probe_events import StepChecked
from gradwatch.model.requests import Measurement
from gradwatch.model.subjects import Leaf
from gradwatch.rules.common.queries import grouped, passes_for, percent, trainable
from gradwatch.rules.engine.rule import TENSOR_NAMES, Draft, Rule, TraceLine
from gradwatch.rules.engine.streaks import Streak

_MIN_COUNT_AT_END = 5
"""At the end of the run, this many sampled steps without a change are enough for a finding."""
_MIN_COUNT_LIVE = 24
"""This many steps are checked before it is shown, since Kahan summation moves a 16-bit weight only now and then."""
_MEASURED_AT = 3
"""After this many such steps, the share of the elements that keep their value is measured, as evidence."""
_MOST_MEASURED_LEAVES = 64
_MOST_KEPT = 10_000
"""While more leaves than this are followed, a freed one is forgotten even if it was to be reported."""
_HALF = ("bfloat16", "float16")


@dataclass
class _Stuck:
    """This counts the sampled steps that have left one leaf unchanged."""

    optimizer: OptimizerRecord
    digest: ev.Digest
    steps_before: int
    """The optimizer had made this many steps before the first of them."""
    streak: Streak = field(default_factory=Streak)
    share: float = 1.0
    """This share of the optimizer's sampled elements kept their value."""


class Rounding:
    """This class follows the leaves that have never been seen to move, and drafts a finding for each optimizer."""

    def __init__(self, rule: Rule, moving: set[Leaf]) -> None:
        """`moving` is the rule's own set of the leaves that have been seen to change."""
        self._rule, self._ledger, self._moving = rule, rule.ledger, moving
        self._stuck: dict[Leaf, _Stuck] = {}

    def checked(self, event: StepChecked, optimizer: OptimizerRecord, has_zero_lr: bool) -> None:
        """Forget the leaves that have moved, and count this step for the others, unless an `lr` of zero explains it."""
        for leaf in event.digests.keys() & self._stuck.keys():
            if self._stuck[leaf].digest != event.digests[leaf]:  # it may have moved in a step that was not sampled
                del self._stuck[leaf]
                self._moving.add(leaf)
        if not has_zero_lr:
            self._count(event, optimizer)
        if event.changes and self._stuck:
            kept = sum(change.unchanged * leaf.size for leaf, change in event.changes.items())
            share = kept / max(sum(leaf.size for leaf in event.changes), 1)
            for stuck in self._stuck.values():
                if stuck.optimizer is optimizer:
                    stuck.share = share
            self._rule.withdraw(Measurement.VALUES, purpose="changes")

    def _count(self, event: StepChecked, optimizer: OptimizerRecord) -> None:
        """Count the step for each leaf that has never moved, and have further steps sampled while that matters."""
        wants_values = wants_changes = False
        for leaf in event.stuck - self._moving:
            stuck = self._stuck.setdefault(leaf, _Stuck(optimizer, event.digests[leaf], optimizer.steps - 1))
            streak = stuck.streak
            streak.mark_seen(self._ledger.step)
            wants_values |= streak.count < _MIN_COUNT_LIVE and (leaf.dtype in _HALF or not event.moved)
            wants_changes |= streak.count == _MEASURED_AT and leaf.dtype in _HALF
        if wants_values:
            self._rule.ask(Measurement.VALUES, passes=passes_for(self._ledger, 1))
        if wants_changes:
            measured = optimizer.leaves[:_MOST_MEASURED_LEAVES]
            self._rule.ask(Measurement.VALUES, measured, passes_for(self._ledger, 2), purpose="changes")

    def forget(self, dead: Iterable[Leaf]) -> None:
        """Forget freed leaves, except those that are still to be reported."""
        for leaf in self._stuck.keys() & dead:
            if self._stuck[leaf].streak.count < _MIN_COUNT_AT_END or len(self._stuck) > _MOST_KEPT:
                del self._stuck[leaf]

    def drafts(self) -> Iterator[Draft]:
        """Report all of an optimizer's leaves if none moves, and otherwise only those of 16 bits."""
        for optimizer, leaves in grouped(self._stuck, lambda leaf: self._stuck[leaf].optimizer).items():
            if len(leaves) < len(trainable(self._ledger, optimizer)):
                leaves = [leaf for leaf in leaves if leaf.dtype in _HALF]
            if leaves:
                yield _draft(leaves, self._stuck[leaves[0]])


def _draft(leaves: list[Leaf], stuck: _Stuck) -> Draft:
    """Describe leaves whose updates are rounded away. The first of them gives the dtype and the counts."""
    site = stuck.optimizer.last_step  # the line of its `step()`
    dtype = leaves[0].dtype
    streak = stuck.streak
    has_unsampled_steps = streak.count < stuck.optimizer.steps - stuck.steps_before
    advice = "raise the learning rate, or look for what shrinks the gradient: a tiny factor, or saturation"
    if dtype in _HALF:
        advice = "keep the weights in float32, and use `torch.autocast` for speed"
    return Draft(
        site,
        f"each update of {TENSOR_NAMES} is too small for {dtype}, and is rounded away",
        advice,
        streak.first_step,
        [TraceLine("update", "there is a gradient, but the step leaves the value as it was", site, streak.first_step)],
        dict.fromkeys(leaves),
        count=streak.count,
        evidence=f"{percent(stuck.share)} of the sampled elements with a gradient kept their old value in {dtype}",
        min_count_to_report_at_end=_MIN_COUNT_AT_END,
        min_count_to_report_live=_MIN_COUNT_LIVE,
        last_ok_step=0 if has_unsampled_steps else None,  # with 0, the report says that it may have begun earlier
    )

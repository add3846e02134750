"""Compares the weights before and after a sampled step."""

from __future__ import annotations

import math

from torch import Tensor

from gradwatch.model import events as ev
from gradwatch.model.requests import Measurement
from gradwatch.model.subjects import Leaf
from gradwatch.observe import values
from gradwatch.observe.private import get_grad
from gradwatch.observe.probes.probe import Probe, ProbeContext, Stepping, Trigger
from gradwatch.observe.tracking.leaves import NO_GRAD
from gradwatch.observe.tracking.optimizers import TrackedOptimizer


class Digests(Probe):
    triggers = (Trigger.SAMPLED_STEP,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._before: dict[TrackedOptimizer, dict[Leaf, tuple[ev.Sample, ev.Sample]]] = {}
        """Samples of the weights and gradients that a rule has asked about."""

    def before_step(self, step: Stepping) -> None:
        self._before.pop(step.record, None)
        if measured := self.context.schedule.wanted.get(Measurement.CHANGES):
            grads = ((one.leaf, x, get_grad(x)) for one, x in step.group.items() if one.leaf in measured)
            self._before[step.record] = {
                leaf: (values.listed(x), values.listed(grad)) for leaf, x, grad in grads if grad is not None
            }

    def after_step(self, step: Stepping) -> None:
        measured, sample = self._before.pop(step.record, {}), self.context.schedule.sampled
        if not sample:
            return
        digests, moved, stuck = {}, set(), set()
        for tracked, tensor in step.group.items():
            before = tracked.digest if tracked.digest_sample == sample else None
            if before is not None and tracked.grad_state == NO_GRAD and step.record.is_pytorchs:
                digests[tracked.leaf] = before
                continue
            tracked.digest, tracked.digest_sample = values.digest(tensor), sample
            if before is not None and tracked.digest is not None:
                digests[tracked.leaf] = tracked.digest
                if tracked.digest != before:
                    moved.add(tracked.leaf)
                elif _has_sampled_gradient(tensor):
                    stuck.add(tracked.leaf)
        asked = ((one.leaf, x) for one, x in step.group.items() if one.leaf in measured)
        changes = {leaf: _change(*measured[leaf], values.listed(x)) for leaf, x in asked}
        self.context.emit(ev.StepChecked(step.record.subject, digests, frozenset(moved), frozenset(stuck), changes))


def _has_sampled_gradient(tensor: Tensor) -> bool:
    """A digest sees only a sample, so it proves nothing where the gradient touches other elements only."""
    grad = get_grad(tensor)
    return grad is not None and any(values.listed(grad, values.digest_size(grad)))


def _change(before: ev.Sample, grad: ev.Sample, after: ev.Sample) -> ev.Change:
    pushed = [old == new for old, slope, new in zip(before, grad, after) if slope]
    distance = math.dist(before, after) if len(before) == len(after) else 0.0
    return ev.Change(sum(pushed) / len(pushed) if pushed else 1.0, distance / (math.hypot(*before) or 1.0))

"""Samples the weights and the gradients that a rule has asked about."""

from __future__ import annotations

from gradwatch.model import events as ev
from gradwatch.model.requests import Measurement
from gradwatch.model.subjects import Leaf
from gradwatch.observe import values
from gradwatch.observe.private import get_grad
from gradwatch.observe.probes.probe import Probe, ProbeContext, Stepping
from gradwatch.observe.tracking.leaves import Group
from gradwatch.observe.tracking.running import Running


class WeightSamples(Probe):
    triggers = (Measurement.WEIGHTS,)

    def before_backward(self, running: Running) -> None:
        self._sample(running.group, is_after_step=False)

    def after_step(self, step: Stepping) -> None:
        self._sample(step.group, is_after_step=True)

    def _sample(self, group: Group, is_after_step: bool) -> None:
        if chosen := self.context.schedule.wanted.get(Measurement.WEIGHTS):
            samples = {tracked.leaf: values.listed(x) for tracked, x in group.items() if tracked.leaf in chosen}
            self.context.emit(ev.WeightsSampled(samples, is_after_step))


class GradSamples(Probe):
    triggers = (Measurement.GRAD_SAMPLES,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._before: dict[Running, dict[Leaf, ev.Sample]] = {}

    def before_backward(self, running: Running) -> None:
        chosen = self.context.schedule.wanted[Measurement.GRAD_SAMPLES]
        grads = ((one.leaf, grad) for one, grad in zip(running.group.tracked, running.old_grads) if one.leaf in chosen)
        self._before[running] = {leaf: [] if grad is None else values.listed(grad) for leaf, grad in grads}

    def grads_added(self, running: Running, group: Group) -> None:
        before = self._before.get(running, {})
        grads = ((one.leaf, get_grad(x)) for one, x in group.items() if one.leaf in before)
        if after := {leaf: values.listed(grad) for leaf, grad in grads if grad is not None}:
            samples = {leaf: (before[leaf] or [0.0] * len(new), new) for leaf, new in after.items()}
            self.context.emit(ev.GradsSampled(running.number, samples))

    def after_backward(self, running: Running) -> None:
        self._before.pop(running, None)

    def close(self) -> None:
        self._before.clear()

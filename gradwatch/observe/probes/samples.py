"""This *probe*, a check that runs on only some steps, reads a few elements of the weights and gradients that a rule has
asked about. It is active only while such a request for `Measurement.VALUES` holds.

It sends `GradsSampled` with each `.grad` from before and after a backward pass, and `WeightsSampled` before each pass
and after each optimizer's step. Rules use these as evidence, such as the angle between a stale gradient and the fresh
one. Each event waits in the observer's queue until its values have arrived from the device.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gradwatch.model import events as ev
from gradwatch.model.probe_events import GradsSampled, WeightsSampled
from gradwatch.model.requests import Measurement
from gradwatch.model.subjects import Leaf
from gradwatch.observe import reading
from gradwatch.observe.private import get_grad
from gradwatch.observe.probes.probe import Probe, StepRound
from gradwatch.observe.reading import Pending
from gradwatch.observe.tracking.leaves import LeafGroup, leaves_of
from gradwatch.observe.tracking.running import RunningPass

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_Samples = Pending[dict[Leaf, ev.Sample]]


class Samples(Probe):
    active_on = (Measurement.VALUES,)

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._grads_before: dict[RunningPass, _Samples] = {}

    def before_backward(self, running: RunningPass) -> None:
        if (asked := self._asked(running.group)).tracked:
            self._grads_before[running] = _read(asked, list(map(get_grad, asked.tensors)))
            self._sample_weights(asked, is_after_step=False)

    def grads_added(self, running: RunningPass, group: LeafGroup) -> None:
        if (before := self._grads_before.get(running)) and (asked := self._asked(group)).tracked:
            after = _read(asked, list(map(get_grad, asked.tensors)))
            self.observer.queue.later([after], self._emit_grads, running.number, before, after)

    def after_backward(self, running: RunningPass) -> None:
        self._grads_before.pop(running, None)

    def after_step(self, step: StepRound) -> None:
        if (asked := self._asked(step.group)).tracked:
            self._sample_weights(asked, is_after_step=True)

    def close(self) -> None:
        self._grads_before.clear()

    def _asked(self, group: LeafGroup) -> LeafGroup:
        chosen = self.observer.schedule.wanted.get(Measurement.VALUES, frozenset())
        return group.where(map(chosen.__contains__, leaves_of(group.tracked)))

    def _sample_weights(self, group: LeafGroup, is_after_step: bool) -> None:
        samples = _read(group, group.tensors)
        self.observer.queue.later([samples], lambda: self.observer.emit(WeightsSampled(samples.value(), is_after_step)))

    def _emit_grads(self, number: ev.PassNumber, before: _Samples, after: _Samples) -> None:
        """Send the pairs of samples. A gradient that was `None` before the pass counts as zeros."""
        old = before.value()
        pairs = {leaf: (old[leaf] or [0.0] * len(new), new) for leaf, new in after.value().items() if leaf in old}
        self.observer.emit(GradsSampled(number, pairs))


def _read(group: LeafGroup, tensors: list[Any]) -> _Samples:
    """Sample a tensor for each of the group's leaves. One that is missing or sparse gets an empty sample."""
    leaves = leaves_of(group.tracked)
    dense = {leaf: x for leaf, x in zip(leaves, tensors) if x is not None and not x.is_sparse}
    sampled = list(dense)  # the function below must not keep the tensors alive

    def by_leaf(arrays: list[Any]) -> dict[Leaf, ev.Sample]:
        return {leaf: [] for leaf in leaves} | dict(zip(sampled, map(reading.listed, arrays)))

    return reading.samples(list(dense.values())).then(by_leaf)

"""Finds the node that makes a NaN while its pass runs: the graph is gone by the time that an update applies it."""

from __future__ import annotations

import math

from msgspec.structs import replace

from gradwatch.observe import devices, private
from gradwatch.observe.probes.probe import Probe, ProbeContext, Trigger
from gradwatch.observe.tracking import nonfinite
from gradwatch.observe.tracking.running import Running


class NonfiniteCause(Probe):
    triggers = (Trigger.SAMPLED_STEP, Trigger.STEEP_GRAPH, Trigger.NONFINITE_LOSS)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._checks: dict[Running, nonfinite.BackwardCheck] = {}

    def before_backward(self, running: Running) -> None:
        context, graph, tensors = self.context, running.graph, running.group.tensors
        # The compiler would trace our hooks.
        if private.is_autograd_compiled() or not (graph.roots and tensors and context.finite.wants_causes):
            return
        if not math.isfinite(running.loss or 0.0):
            running.culprit = nonfinite.in_forward(graph)
        elif context.schedule.sampled:
            self._checks[running] = nonfinite.BackwardCheck(graph, nonfinite.risky_nodes(graph, True))
        elif context.waits_for_devices or devices.is_host(tensors[0]):
            self._checks[running] = nonfinite.BackwardCheck(graph, running.state.risky)

    def after_backward(self, running: Running) -> None:
        finite = self.context.finite
        if check := self._checks.pop(running, None):
            check.hooks.remove()
            running.culprit = check.culprit
        if running.culprit and finite.latest:
            finite.blame(replace(finite.latest, culprit=running.culprit), running.group)

    def close(self) -> None:
        self._checks.clear()

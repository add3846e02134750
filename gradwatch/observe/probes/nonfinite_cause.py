"""This *probe*, a check that runs on only some steps, finds the autograd node that makes a NaN while its pass runs, so
that `nonfinite-grad` and `nonfinite-loss` can name the operation.

By the time that an update applies the NaN, the graph is gone. So if the loss is not finite, the tensors that the
forward pass saved are searched at once. Otherwise hooks are put on the *risky* nodes, those such as `sqrt` and `log`
whose derivative can be infinite, and note on the device whether their gradients are finite. The few steps that are
*sampled* for slow checks hook more kinds of node. If the loss is still on the device, the probe also notes whether the
first layers' data is finite.

The result is kept in the pass's `PassSuspects`. `tracking/finite.py` reads it only if a gradient or the loss turns out
not to be finite. Nothing is checked under compiled autograd, or once a model's NaN has been reported several times.
"""

from __future__ import annotations

import math
from types import FrameType
from typing import TYPE_CHECKING

from torch import Tensor

from gradwatch.model.subjects import Phase
from gradwatch.observe import containers, private, reading
from gradwatch.observe.naming.sites import stack, variables
from gradwatch.observe.probes.probe import Probe, Trigger
from gradwatch.observe.tracking import nonfinite
from gradwatch.observe.tracking.finite import PassSuspects
from gradwatch.observe.tracking.running import RunningPass

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_MOST_FRAMES, _MOST_ITEMS = 8, 16


class NonfiniteCause(Probe):
    """This probe sets up its checks before a backward pass, and hands them to `tracking/finite.py` after it."""

    active_on = (Trigger.SAMPLED_STEP, Trigger.RISKY_GRAPH, Trigger.NONFINITE_LOSS, Trigger.UNKNOWN_LOSS)

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._checks: dict[RunningPass, PassSuspects] = {}

    def before_backward(self, running: RunningPass) -> None:
        observer, graph = self.observer, running.graph
        state = running.state  # what is remembered of this `backward()` line
        suspects = observer.finite.latest  # that of this pass
        if private.is_autograd_compiled():  # the compiler would trace our hooks
            return
        if not (suspects and graph.roots and graph.leaves and observer.finite.wants_cause(suspects)):
            return
        if not math.isfinite(running.loss or 0.0):
            if culprit := nonfinite.in_forward(graph):
                if culprit.phase == "data":
                    culprit = culprit._replace(phase=_phase_of_data(running.call.frame))
                running.culprit = suspects.culprit = culprit
                observer.finite.keep(suspects)
            return
        if Trigger.UNKNOWN_LOSS in observer.probes.pass_triggers:
            # The loss is still on the device. By the time it arrives, the batch will be gone, so check it now.
            if state.first_layers is None:
                state.first_layers = nonfinite.first_layers(graph)
            suspects.batch = nonfinite.BatchCheck(graph, state.first_layers)
        nodes = nonfinite.risky_nodes(graph, is_sampled=True) if observer.schedule.sampled else state.risky
        suspects.backward = nonfinite.BackwardCheck(graph, nodes) if nodes else None
        self._checks[running] = suspects

    def after_backward(self, running: RunningPass) -> None:
        if suspects := self._checks.pop(running, None):
            if suspects.backward:
                suspects.backward.close()
            self.observer.finite.keep(suspects)

    def close(self) -> None:
        self._checks.clear()


def _phase_of_data(frame: FrameType) -> Phase:
    """For a layer whose data was not finite, find out whether the batch, as the training loop holds it, is so too.

    This looks at the floating-point tensors that do not require grad, in the variables of the frames that led to
    `backward()`. Return "batch" if one holds NaN, "input" if all are finite, and "data" if that is not clear.
    """
    held = (value for caller in stack(frame)[:_MOST_FRAMES] for value in variables(caller).values())
    items = (item for value in held for item in containers.members_of(value, _MOST_ITEMS))
    data = [x for x in items if type(x) is Tensor and x.is_floating_point() and x.numel() > 1 and not x.requires_grad]
    peaks = [peak for peak in reading.peaks(data).value() if peak is not None]
    if any(map(math.isnan, peaks)):
        return "batch"
    return "input" if peaks and math.isfinite(sum(peaks)) else "data"

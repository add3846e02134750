"""This *probe*, a check that runs on only some steps, tests which gradients are all zeros after a backward pass. It
runs on the few steps that are *sampled* for slow checks, and sends `GradsChecked` to the rule `dead-grad`.

At that rule's request it also hooks every node with a `ZeroCheck`, to find where the gradient turns into zeros. And
where a trained tensor in the graph got no gradient at all, it looks for the custom `backward` that returned `None` for
it, and sends `CutTraced` to `missing-grad`.
"""

from __future__ import annotations

from itertools import compress
from typing import TYPE_CHECKING

from gradwatch.model.probe_events import CutTraced, GradsChecked
from gradwatch.model.subjects import Leaves
from gradwatch.model.trace import Purpose
from gradwatch.observe import private, reading
from gradwatch.observe.private import get_grad
from gradwatch.observe.probes.probe import Probe, Trigger
from gradwatch.observe.reading import Pending
from gradwatch.observe.tracing.shapes import GraphShape
from gradwatch.observe.tracing.zeros import ZeroCheck, cut_by_custom_backward
from gradwatch.observe.tracking.leaves import LeafGroup, leaves_of
from gradwatch.observe.tracking.running import RunningPass

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer


class Zeros(Probe):
    active_on = (Trigger.SAMPLED_STEP,)

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._checks: dict[RunningPass, ZeroCheck] = {}

    def before_backward(self, running: RunningPass) -> None:
        asked = self.observer.tracing.wanted().get(Purpose.ZEROS)
        can_hook = running.graph.roots and not private.is_autograd_compiled()  # the compiler would trace our hooks
        if asked and can_hook and not asked.isdisjoint(leaves_of(running.group.tracked)):
            tracing = self.observer.tracing
            self._checks[running] = ZeroCheck(
                running.graph, tracing.leaf_of, tracing.recorder.tensors if tracing.recorder else None
            )

    def grads_added(self, running: RunningPass, group: LeafGroup) -> None:
        if running.reached is None:  # in mid-pass, where the gradient may be gone by the end
            self._test(group)

    def after_backward(self, running: RunningPass) -> None:
        observer = self.observer
        reached = running.reached  # the tensors that the pass has added to, except any tested in mid-pass
        if check := self._checks.pop(running, None):
            check.close()
        if reached is None or not observer.schedule.sampled:
            return
        if reached.tracked:
            if check:
                observer.queue.later(check.read(), self._emit_check, check, running.shape)
            self._test(reached)
        is_all_at_end = running.unreported is None  # so `reached` is complete
        has_missed_some = is_all_at_end and len(reached.tracked) < len(running.group.tracked)
        if has_missed_some and not (running.has_failed or running.call.has_inputs):
            unreached = {id(x) for x in running.group.tensors if get_grad(x) is None}
            for tensors, origin in cut_by_custom_backward(running.graph, unreached, observer.shapes):
                observer.emit(CutTraced(leaves_of(observer.registry.find_all(tensors).tracked), origin, is_used=True))

    def close(self) -> None:
        self._checks.clear()

    def _emit_check(self, check: ZeroCheck, shape: GraphShape) -> None:
        self.observer.emit(check.result(self.observer.shapes, shape))

    def _test(self, group: LeafGroup) -> None:
        are_zero = reading.are_zero(list(map(get_grad, group.tensors)))  # type: ignore[arg-type]
        self.observer.queue.later([are_zero], self._emit, leaves_of(group.tracked), are_zero)

    def _emit(self, leaves: Leaves, are_zero: Pending[list[bool]]) -> None:
        self.observer.emit(GradsChecked(leaves, frozenset(compress(leaves, are_zero.value()))))

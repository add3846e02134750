"""One watch's view of the program: takes the hooks' calls, and passes them to the part that they concern."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from gradwatch.model import events as ev
from gradwatch.observe import availability, private
from gradwatch.observe.context import Listener
from gradwatch.observe.crashes import Crashes
from gradwatch.observe.endings import Endings
from gradwatch.observe.graph import Graph
from gradwatch.observe.naming.sites import site_of
from gradwatch.observe.probes.catalog import PROBES
from gradwatch.observe.probes.loads import Loads
from gradwatch.observe.probes.modes import Modes
from gradwatch.observe.probes.probe import NEVER, ProbeContext
from gradwatch.observe.probes.sizes import Sizes
from gradwatch.observe.probes.tracing import Tracing
from gradwatch.observe.tracing.lines import tracer
from gradwatch.observe.tracking.accesses import Accesses
from gradwatch.observe.tracking.changes import copy_versions
from gradwatch.observe.tracking.optimizers import listed_in
from gradwatch.observe.tracking.passes import Passes
from gradwatch.observe.tracking.running import Call, Running
from gradwatch.observe.tracking.steps import Steps


class Observer:
    def __init__(
        self, listener: Listener, given: Mapping[str, object], *, is_thorough: bool, is_strict: bool, is_scoped: bool
    ) -> None:
        """A scoped observer minds only what happens between `enter` and `leave`, and the tensors used there."""
        self.lock = threading.RLock()
        self.listener = listener
        self.context = context = ProbeContext(listener, given, is_thorough, is_strict, is_scoped)
        self.registry, self.schedule, self.names = context.registry, context.schedule, context.names
        self.changes, self.probes = context.changes, context.probes
        self.passes = Passes(context)
        self.steps = Steps(context, self.passes)
        self.accesses = Accesses(context, self.passes)
        self.crashes = Crashes(context, context.names, context.bindings)
        self.endings = Endings(context)
        for kind in PROBES:
            self.probes.add(kind(context))
        self.tracing, self.sizes = self.probes.get(Tracing), self.probes.get(Sizes)
        self.loads, self.modes = self.probes.get(Loads), self.probes.get(Modes)
        self.depth = 0 if is_scoped else 1
        self.is_interrupted = False
        """Whether an exception, such as Ctrl-C's, may have left the books half kept."""
        self._made_inside = range(0)
        for reason, rules in availability.LOST.items():
            listener.lose(rules, reason)

    def enter(self) -> None:
        self.depth += 1
        self._made_inside = range(private.next_sequence_number(), 1 << 62)

    def leave(self) -> None:
        self.depth -= 1
        self._made_inside = range(self._made_inside.start, private.next_sequence_number())

    def expect_forward(self, frame: FrameType) -> None:
        """The program's code is about to run: the watch has begun, or a notebook's next cell does."""
        if not self.context.passes or self.schedule.wants_lines:
            tracer().start(frame, after_imports=True)

    def before_backward(self, call: Call, was_step_active: bool) -> Running | None:
        graph = None if self.depth else Graph(call.outputs)
        if not call.outputs or (graph and not self._concerns(graph)):
            return None
        if self.passes.by_thread.pop(threading.get_ident(), None):
            self.start_afresh()  # the last pass was cut off before its end could be seen
        is_inside_step = bool(self.steps.by_thread) and self.steps.pause(call.frame, False, was_step_active)
        self.context.is_pass_compiled = call.is_compiled
        if call.is_compiled:
            self.listener.unchecked("inside `torch.compile`, reads of `.grad` and discarded gradients were not checked")
        if self.sizes.by_hand:
            self.sizes.compare(is_over=True)
        if self.tracing.runs_from != NEVER:
            return tracer().untraced(self.passes.begin, call, graph, is_inside_step)
        return self.passes.begin(call, graph, is_inside_step)

    def _concerns(self, graph: Graph) -> bool:
        is_made_inside = any(private.sequence_number(node) in self._made_inside for node in graph.nodes)
        return is_made_inside or any(map(self.registry.find, graph.leaves))

    def nested_backward(self, outputs: Sequence[Any]) -> None:
        if running := self.passes.running:
            self.passes.extend(running, outputs)

    def backward_failed(self, error: BaseException, outputs: Sequence[Any], frame: FrameType) -> None:
        if self.depth or self._concerns(Graph(outputs)):
            self.crashes.in_backward(error, outputs, frame)

    def _minds(self, optimizer: torch.optim.Optimizer) -> bool:
        return any(map(self.registry.find, listed_in(optimizer)))

    def before_step(self, optimizer: torch.optim.Optimizer, frame: FrameType, has_closure: bool) -> bool:
        """Like the next, it tells whether an optimizer's own code is now at work."""
        if not (self.depth or self._minds(optimizer)):
            return self.steps.is_running()
        if has_closure:
            self.tracing.before_training(frame, is_near=True)
        return self.steps.enter(optimizer, frame, has_closure)

    def after_closure(self, frame: FrameType) -> bool:
        self.steps.after_closure(frame)
        return self.steps.is_running()

    def before_zero_grad(self, frame: FrameType) -> None:
        self.changes.settle()
        self.tracing.before_training(frame, is_near=True)

    def optimizer_set_up(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> None:
        """It is being built, or its state is being loaded."""
        if self.depth:
            self.context.emit(ev.OptimizerLoaded(self.context.optimizers.record_of(optimizer, site_of(frame)).subject))
            self.tracing.before_training(frame, is_near=True)

    def registering(self, module: nn.Module, name: str, new: nn.Module | Tensor | None, frame: FrameType) -> None:
        self.names.registering(module, name, new, frame)
        if self.depth:
            self.tracing.before_training(frame, is_near=False)

    def late_work(self) -> list[Callable[[], None]]:
        """Give the experiments that have waited for the watch to end."""

        def run(work: Callable[[], None]) -> None:
            with private.without_torch_function():
                work()

        return [partial(run, work) for probe in self.probes.all for work in probe.late_work()]

    def start_afresh(self) -> None:
        self.sizes.by_hand = None
        self.changes.start_afresh()
        self.is_interrupted = False

    def refresh(self) -> None:
        """Bring the counts up to date for a report in mid-run."""
        if private.is_in_backward() or self.steps.is_running():
            self.changes.flush()
        else:
            self.changes.settle()
            self.probes.tell_all("refresh")
        copy_versions(list(self.registry.leaves.values()))

    def explain(self, error: BaseException | None) -> None:
        """`error` has left the watched code."""
        if self.steps.by_thread:
            self.steps.unfinished(None)
        if error is not None:
            self.crashes.at_end(error)
            self.endings.crashed(error)

    def catch_up(self, error: BaseException | None) -> None:
        """Check everything, as the watch or a notebook's cell ends."""
        self.changes.settle(True)
        self.changes.catch_up_all(self.registry.living())
        self.context.finite.poll(wait=True)
        self.probes.tell_all("finish")
        if not isinstance(error, Exception):
            self.endings.ended()
        self.explain(error)
        self.refresh()

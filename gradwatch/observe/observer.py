"""One watch's view of the program: takes the hooks' calls, and passes them to the part that they concern."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from gradwatch.model import events as ev
from gradwatch.observe import private
from gradwatch.observe.context import Context, Listener, raise_in_program
from gradwatch.observe.graph import Graph
from gradwatch.observe.naming.bindings import Bindings
from gradwatch.observe.naming.names import Names
from gradwatch.observe.naming.sites import site_of
from gradwatch.observe.probes.crashes import Crashes
from gradwatch.observe.probes.lines import tracer
from gradwatch.observe.probes.tracing import Tracing
from gradwatch.observe.state import State
from gradwatch.observe.tracking.accesses import Accesses
from gradwatch.observe.tracking.changes import Changes, copy_versions
from gradwatch.observe.tracking.finite import Finite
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
        self.context = context = Context(listener, is_thorough, is_strict, is_scoped)
        self.registry, self.schedule = context.registry, context.schedule
        self.names = names = Names(context, given)
        self.changes = changes = Changes(context)
        self.finite = finite = Finite(context, changes, names.of_module)
        self.tracing = Tracing(context, names)
        bindings = Bindings(context, names)
        self.passes = Passes(context, changes, finite, names, self.tracing)
        self.steps = Steps(context, changes, finite, self.passes, names, bindings, self.tracing)
        self.sizes = self.steps.sizes
        self.accesses = Accesses(context, changes, finite, self.passes, bindings)
        self.crashes = Crashes(context, names, bindings)
        self.state = State(context, names, self.tracing, self.passes)
        self.depth = 0 if is_scoped else 1
        self.is_interrupted = False
        """Whether an exception, such as Ctrl-C's, may have left the books half kept."""
        self._made_inside = range(0)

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
        graph = Graph(call.outputs)
        if not call.outputs or not (self.depth or self._concerns(graph)):
            return None
        if self.passes.by_thread.pop(threading.get_ident(), None):
            self.start_afresh()  # the last pass was cut off before its end could be seen
        is_inside_step = bool(self.steps.by_thread) and self.steps.pause(call.frame, False, was_step_active)
        self.context.is_pass_compiled = call.is_compiled
        if call.is_compiled:
            self.listener.unchecked("inside `torch.compile`, reads of `.grad` and discarded gradients were not checked")
        if self.sizes.by_hand:
            self.sizes.compare(is_over=True)
        running = self.passes.begin(call, graph, is_inside_step)
        self.state.before_backward(running, call)
        return running

    def _concerns(self, graph: Graph) -> bool:
        is_made_inside = any(private.sequence_number(node) in self._made_inside for node in graph.nodes)
        return is_made_inside or any(map(self.registry.find, graph.leaves))

    def nested_backward(self, outputs: Sequence[Any]) -> None:
        if running := self.passes.running:
            self.passes.extend(running, outputs)

    def after_backward(self, running: Running, call: Call, has_failed: bool) -> None:
        self.passes.end(running, call, has_failed)
        if self.schedule.sampled and not has_failed:
            self.sizes.after_pass(running.group)
        if self.state.underflow:
            self.state.after_backward()
        if self.tracing.is_active or self.schedule.wanted:
            self.tracing.start_or_stop(call.frame)
        if not has_failed:
            raise_in_program(self.listener.publish())

    def backward_failed(self, error: BaseException, outputs: Sequence[Any], frame: FrameType) -> None:
        if self.depth or self._concerns(Graph(outputs)):
            self.crashes.in_backward(error, outputs, frame)

    def _minds(self, optimizer: torch.optim.Optimizer) -> bool:
        return any(map(self.registry.find, listed_in(optimizer)))

    def before_step(self, optimizer: torch.optim.Optimizer, frame: FrameType, has_closure: bool) -> bool:
        """Like the next two, it tells whether an optimizer's own code is now at work."""
        if self.depth or self._minds(optimizer):
            self.steps.enter(optimizer, frame, has_closure)
            if has_closure:
                self.tracing.before_training(frame, is_near=True)
        return self.steps.is_running()

    def after_closure(self, frame: FrameType) -> bool:
        self.steps.after_closure(frame)
        return self.steps.is_running()

    def after_step(self, optimizer: torch.optim.Optimizer, frame: FrameType, was_active: bool) -> bool:
        self.steps.leave(optimizer, frame, was_active)
        if self.state.schedulers.by_id:
            self.state.schedulers.stepped(optimizer)
        if self.context.passes and (self.tracing.is_active or self.schedule.wanted):
            self.tracing.start_or_stop(frame)
        raise_in_program(self.listener.publish())
        return bool(self.steps.by_thread) and self.steps.is_running()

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
            self.sizes.compare(is_over=False)
        copy_versions(list(self.registry.leaves.values()))

    def explain(self, error: BaseException | None) -> None:
        """`error` has left the watched code."""
        if self.steps.by_thread:
            self.steps.unfinished(None)
        if error is not None:
            self.crashes.at_end(error)

    def catch_up(self, error: BaseException | None) -> None:
        """Look at everything, as the watch or a notebook's cell ends."""
        self.changes.settle(True)
        self.changes.catch_up_all(self.registry.living())
        self.finite.poll(wait=True)
        self.state.catch_up()
        self.tracing.finish()
        self.explain(error)
        self.refresh()

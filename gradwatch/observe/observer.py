"""One watch's view of the program: takes the hooks' calls, and passes them to the part that they concern."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from gradwatch.model import events as ev
from gradwatch.model.subjects import NOWHERE
from gradwatch.observe import graph, private, values
from gradwatch.observe.audit import Subject
from gradwatch.observe.bindings import Bindings
from gradwatch.observe.context import Context, Escape, Listener
from gradwatch.observe.crashes import Crashes
from gradwatch.observe.gradients import Gradients
from gradwatch.observe.passes import Call, Passes, Running
from gradwatch.observe.probes import Probes
from gradwatch.observe.registry import parameters_of
from gradwatch.observe.replicas import Replicas
from gradwatch.observe.sites import site_of
from gradwatch.observe.stamps import STAMPER
from gradwatch.observe.steps import Steps


class Observer:
    def __init__(self, listener: Listener, names: Mapping[str, object], is_scoped: bool) -> None:
        """A scoped observer minds only what happens between `enter` and `leave`, and the tensors used there."""
        self.lock = threading.RLock()
        self.listener = listener
        self.context = context = Context(listener, names)
        self.loop, self.registry = context.loop, context.registry
        self.registry.is_scoped = is_scoped
        self.replicas = Replicas()
        self.bindings = Bindings(context)
        self.probes = Probes(context)
        self.passes = Passes(context, self.bindings, self.probes, self.replicas)
        self.steps = Steps(context, self.passes, self.bindings, self.probes)
        self.gradients = Gradients(context, self.passes, self.bindings)
        self.crashes = Crashes(context, self.bindings)
        self.depth = 0 if is_scoped else 1
        self._made_inside = range(0)
        self._last_call: Hashable = None

    def enter(self) -> None:
        self.depth += 1
        self._made_inside = range(private.next_sequence_number(), 1 << 62)

    def leave(self) -> None:
        self.depth -= 1
        self._made_inside = range(self._made_inside.start, private.next_sequence_number())

    def tell_updates(self) -> None:
        """Asleep, between two steps."""
        if error := self.listener.updated(self.loop.updates):
            raise Escape(error)

    def wake(self, is_at_call: bool = False) -> None:
        if not self.loop.is_asleep:
            return
        is_routine = not is_at_call or self.loop.knows_arrival
        for event in self.loop.wake(is_at_call):
            self.listener.record(event)
        if self.registry.is_threaded:
            self.loop.forget()
            self.listener.record(ev.Resumed([], after_gap=True))
        self._excuse_broken_loss()
        self.context.look()
        self.replicas.assume_synced()
        for tracked, tensor in self.registry.living().items():
            has_moved = tracked.note_value(tensor, closely=True)
            tracked.note_grad(tensor, closely=True)
            has_grad, is_zero = tracked.grad is not None, tracked.peak == 0
            self.context.emit(ev.Resynced(tracked.leaf, has_grad, is_zero, has_moved, is_routine))

    def _excuse_broken_loss(self) -> None:
        kept, self.loop.last_loss = self.loop.last_loss, None
        if (loss := values.scalar(kept)) is not None:
            self.listener.record(ev.LastLoss(loss))

    def refresh(self) -> None:
        """Bring the counts up to date for a report in mid-run."""
        for event in self.loop.tally():
            self.listener.record(event)
        if not self.loop.is_asleep and not private.is_in_backward() and not self.steps.innermost():
            for tracked, tensor in self.registry.living(self.passes.touched).items():
                tracked.catch_up(tensor, self.context.emit, self.context.closely)

    def explain(self, error: BaseException | None) -> None:
        self.wake()
        self.steps.forget()
        if error is not None:
            self.crashes.at_end(error)

    def suspend(self) -> None:
        self.wake()
        self.refresh()

    def _falls_asleep(self, subject: Subject) -> bool:
        is_busy = self.wants_stamps or private.is_in_backward()
        if (
            not self.registry.is_threaded
            and self.loop.learn(subject)
            and not is_busy
            and not self.listener.has_suspicions()
        ):
            self.loop.is_asleep = True
            self.steps.forget()
        return self.loop.is_asleep

    @property
    def wants_stamps(self) -> bool:
        return not self.loop.is_asleep and (
            self.context.closely or self.probes.is_busy or self.passes.retention.is_suspicious
        )

    def before_backward(self, call: Call) -> Running | None:
        walked = graph.Graph(call.outputs)
        if not self.depth and not self._concerns(walked):
            return None
        self.wake(is_at_call=True)
        self.steps.pause(call.frame, by_closure=False)
        if call.is_compiled:
            self.listener.unchecked("inside `torch.compile`, reads of `.grad` and discarded gradients were not checked")
        held = self.passes.prepare(call, walked)
        self.loop.reach_user(call.frame.f_back)
        self.context.checkpoint(is_between_steps=True)
        return None if self._falls_asleep(call.outputs) else self.passes.begin(call, walked, held)

    def _concerns(self, walked: graph.Graph) -> bool:
        is_made_inside = any(private.sequence_number(node) in self._made_inside for node in walked.edges)
        return is_made_inside or any(map(self.registry.find, walked.leaves))

    def nested_backward(self, outputs: Sequence[Any]) -> None:
        if running := self.passes.running:
            self.passes.extend(running, outputs)

    def after_backward(self, running: Running, call: Call, has_failed: bool) -> None:
        self.passes.end(running, call, has_failed)
        self.probes.attend()
        if not has_failed:
            self.context.checkpoint()

    def backward_failed(self, error: BaseException, outputs: Sequence[Any], frame: FrameType) -> None:
        if self.depth or self._concerns(graph.Graph(outputs)):
            self.wake()
            self.crashes.in_backward(error, outputs, frame)

    def minds(self, optimizer: torch.optim.Optimizer) -> bool:
        return bool(self.depth) or any(map(self.registry.find, parameters_of(optimizer)))

    def before_step(self, optimizer: torch.optim.Optimizer, frame: FrameType, is_deferred: bool) -> None:
        """A step with a closure is judged when that returns, and is learnt when the step does."""
        if not self.minds(optimizer):
            return
        self.wake(is_at_call=True)
        step = self.steps.enter(optimizer, frame)
        if not is_deferred:
            held = self.steps.gather(optimizer, frame)
            is_between_steps, self._last_call = (
                self._last_call == (step.record, self.context.passes),
                (step.record, self.context.passes),
            )
            self.context.checkpoint(is_between_steps)
            if not self._falls_asleep(optimizer):
                self.steps.judge(step, optimizer, held, frame)
                self.context.checkpoint()

    def before_closure(self, frame: FrameType) -> None:
        self.steps.pause(frame, by_closure=True)

    def after_closure(self, frame: FrameType) -> None:
        step = self.steps.innermost()
        optimizer = next(
            (o for o in self.registry.living_optimizers() if step and self.registry.record_of(o) is step.record), None
        )
        if step and optimizer:
            self.steps.judge(step, optimizer, self.steps.gather(optimizer, frame), frame)
            self.context.checkpoint()

    def after_step(self, optimizer: torch.optim.Optimizer, frame: FrameType, is_deferred: bool) -> None:
        if not self.minds(optimizer):
            return
        self.wake(is_at_call=True)
        self.steps.leave(optimizer, frame, lambda: self.steps.gather(optimizer, frame))
        self.probes.attend()
        self.context.checkpoint()
        if is_deferred:
            self._falls_asleep(optimizer)

    def fetched(self, tensor: Tensor, is_none: bool, frame: FrameType) -> None:
        self.gradients.fetched(tensor, is_none, frame)
        if self.probes.is_busy:
            self.probes.attend()
        self.context.checkpoint()

    def optimizer_made(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> None:
        if self.depth:
            self.wake()
            self.registry.record_of(optimizer, site_of(frame)).starts += 1

    def registering(self, old: nn.Module | Tensor | None, new: nn.Module | Tensor | None, frame: FrameType) -> None:
        """A module is about to get `new` as a parameter or submodule, in place of `old`."""
        if isinstance(new, Tensor):
            note = self.registry.note_on(new)
            note.made_at = note.made_at or site_of(frame)
        if old is not None and old is not new:
            kept = {id(parameter): parameter for parameter in _parameters(new)}
            self.registry.replaced((p for p in _parameters(old) if id(p) not in kept), site_of(frame))
            self.registry.replaced(kept.values(), None)

    def forgive(self) -> None:
        """Take the present as a fresh start: nothing is blamed on what `.grad` holds now."""
        self.wake()
        self.loop.forget()
        self.steps.forget()
        self.context.emit(ev.Resumed([], after_gap=True, is_forgiving=True))
        for tracked, tensor in self.registry.living().items():
            has_changed = tracked.note_value(tensor, closely=True) | tracked.has_new_grad(tensor)
            tracked.note_grad(tensor, closely=True)
            if tracked.grad is not None or has_changed:
                self.context.emit(ev.Written(tracked.leaf, NOWHERE))

    def catch_up(self, error: BaseException | None) -> None:
        """Look at everything, as the watch or a notebook's cell ends."""
        self.explain(error)
        for tracked, tensor in self.registry.living().items():
            tracked.catch_up(tensor, self.context.emit, closely=True)
        for optimizer in self.registry.living_optimizers():
            record = self.registry.record_of(optimizer)
            held = self.registry.living(filter(None, map(self.registry.find, parameters_of(optimizer))))
            if record.steps and (broken := tuple(one.leaf for one, x in held.items() if values.has_nan(x))):
                self.context.emit(ev.Poisoned(record, broken))
        self.registry.bury()

    def close(self) -> None:
        self.probes.stop()
        STAMPER.want(self, False)


def _parameters(holder: nn.Module | Tensor | None) -> list[Tensor]:
    return [] if holder is None else [holder] if isinstance(holder, Tensor) else list(holder.parameters())

"""This module observes `optimizer.step()`. `hooks/optimizer_hooks.py` has it called before and after each step and
closure.

A step is reported just before the optimizer's own code runs, which with a closure is after that. One that runs its
closure several times, as L-BFGS does, has several *rounds*. Steps inside another, as in Lookahead, report each leaf
only once. The event of an optimizer that is not PyTorch's is *withheld* until it is seen to do something, since it may
skip the update.

Each step also has its gradient's norm read and checked for NaN, runs the active probes, and lets `--steps` or a strict
watch stop the program. A step that a `GradScaler` skips sends no event, nor does one that only makes the optimizer's
state.
"""

from __future__ import annotations

import math
import threading
from itertools import compress, repeat
from operator import attrgetter, is_not, not_
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from msgspec import Struct
from msgspec.structs import replace

from gradwatch.model import events as ev
from gradwatch.model.subjects import Leaf, Site
from gradwatch.observe import private, reading
from gradwatch.observe.naming.sites import site_of, stack
from gradwatch.observe.private import get_grad
from gradwatch.observe.probes.probe import Probe, StepRound
from gradwatch.observe.reading import Pending
from gradwatch.observe.tracking import unseen_writes
from gradwatch.observe.tracking.finite import UpdateCheck
from gradwatch.observe.tracking.leaves import (
    NO_GRAD,
    GradStatus,
    LeafGroup,
    TrackedLeaf,
    grad_state_of,
    grad_states,
    leaves_of,
    set_all,
    set_each,
    status_of,
    version_of,
)
from gradwatch.observe.tracking.norms import Clip, before_clipping
from gradwatch.observe.tracking.optimizers import TrackedOptimizer, has_tensor_lr, highest_lr, lr_range
from gradwatch.observe.tracking.passes import Passes
from gradwatch.observe.watch import OUT_OF_MEMORY, ForProgram, raise_in_program

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_requires_grad, _paths_of = attrgetter("requires_grad"), attrgetter("paths")
_NONE = repeat(None)
_ZEROED, _APPLIED = GradStatus.ZEROED, GradStatus.APPLIED


class StepReads(Struct, frozen=True):
    """This holds the numbers that a step's event waits for."""

    squares: Pending[list[Any]] | None
    """This is `None` where no leaf has a gradient."""
    clip: Clip | None
    scaler: Pending[list[Any]] | None
    """With `fused=True`, a `GradScaler` sets `found_inf` and `grad_scale`, and the kernel skips or unscales."""


class OpenStep(Struct, eq=False):
    """This is a call of `step` that has not returned. It holds no tensor, since an exception can leave it behind."""

    record: TrackedOptimizer
    site: Site
    frame_id: int
    """This is the `id` of the frame of the call, by which a step that has raised is recognised."""
    done: set[TrackedLeaf] | None
    """These leaves have been reported in this round. Steps that run inside one another share the set."""
    rounds: int = 0
    members: list[TrackedLeaf] | None = None
    """These are the optimizer's leaves while its own code is at work on them, and otherwise `None`."""
    is_active: bool = False
    """This tells whether that code has fetched a gradient."""
    withheld: ev.Step | None = None
    reads: StepReads = StepReads(None, None, None)
    check: UpdateCheck | None = None
    """This is the withheld check for NaN."""
    probes: tuple[Probe, ...] = ()
    """These probes have heard of the beginning of this round."""


class Steps:
    """This class follows the calls of `step` that are open on each thread, outermost first."""

    def __init__(self, observer: Observer, passes: Passes) -> None:
        self.by_thread: dict[int, list[OpenStep]] = {}
        self._observer = observer
        self._passes = passes
        self._changes, self._finite, self._names, self._probes = (
            observer.changes,
            observer.finite,
            observer.names,
            observer.probes,
        )

    def is_running(self) -> bool:
        """Is an optimizer's own code at work on this thread?"""
        steps = self.by_thread.get(threading.get_ident())
        return steps is not None and steps[-1].members is not None

    def unfinished(self, frame: FrameType | None) -> list[OpenStep]:
        """Give the steps that are still open below `frame`, and drop the others. No hook runs after a step that raises,
        so only the stack tells."""
        if not (steps := self.by_thread.pop(threading.get_ident(), None)):
            return []
        frames = set(map(id, stack(frame)))
        if still_open := [step for step in steps if step.frame_id in frames]:
            self.by_thread[threading.get_ident()] = still_open
        if any(step.members for step in steps[len(still_open) :]):
            self._changes.start_afresh()  # it was cut off while it changed the weights
        return still_open

    def enter(self, optimizer: torch.optim.Optimizer, frame: FrameType, has_closure: bool) -> bool:
        """Take note of a call of `step`, and tell whether the optimizer's own code is now at work."""
        outer = self.unfinished(frame.f_back) if self.by_thread else []
        if outer and outer[0].done is None:
            outer[0].done = set(outer[0].members or ()) if outer[0].withheld is None else set()
        optimizers = self._observer.optimizers
        if (record := optimizers.by_id.get(id(optimizer))) is None or record() is not optimizer:
            record = optimizers.record_of(optimizer)
        if ("found_inf" in vars(optimizer) or not record.steps) and self._is_no_update(record, optimizer, frame):
            return bool(outer) and outer[-1].members is not None
        step = OpenStep(record, site_of(frame), id(frame), outer[0].done if outer else None)
        self.by_thread[threading.get_ident()] = [*outer, step]
        if not has_closure:
            self._begin_round(step, optimizer, frame, bool(outer))
        return step.members is not None

    def _is_no_update(self, record: TrackedOptimizer, optimizer: torch.optim.Optimizer, frame: FrameType) -> bool:
        """Tell whether this call changes no weight: a scaler has found infinity, or it only makes the optimizer's
        state."""
        if not record.steps and any(above.f_code.co_name == private.PRIMING for above in stack(frame)[:4]):
            record.is_primed = True
            return True
        if "found_inf" not in vars(optimizer):
            return False
        # Where the answer comes later, the step's event is dropped then. A sampled step would measure it as stuck.
        found = reading.scalars(vars(optimizer)["found_inf"])
        return bool((found.has_arrived or self._observer.schedule.sampled) and found.value()[0])

    def after_closure(self, frame: FrameType) -> None:
        steps = self.by_thread.get(threading.get_ident())
        if steps and (optimizer := steps[-1].record()) is not None:
            self._begin_round(steps[-1], optimizer, frame, len(steps) > 1)

    def _gather(self, step: OpenStep, optimizer: torch.optim.Optimizer, frame: FrameType) -> LeafGroup:
        """Give the optimizer's leaves that no other part of this step has reported."""
        observer, registry, record = self._observer, self._observer.registry, step.record
        changes = self._changes
        if changes.touched or changes.collected or registry.notices or registry.dead:
            changes.settle()
        group, is_changed = observer.optimizers.members(record, optimizer)
        if changes.rescaled:
            changes.accept_rescaling(group)
        if is_changed or not record.steps or registry.is_threaded or registry.thread != threading.get_ident():
            group = registry.reachable(group) if private.is_in_backward() else observer.claim(group)
            set_all(group.tracked, "is_stepped", True)
            is_unnamed = not record.steps and not record.subject.name and len(observer.optimizers.by_id) < 8
            if observer.schedule.sampled and (is_unnamed or not all(member.leaf.is_named for member in registry.fresh)):
                self._names.find(frame, registry.living(registry.fresh))
                registry.fresh = []
        if step.done:
            group = group.where(tracked not in step.done for tracked in group.tracked)
        if self._passes.by_thread and (running := self._passes.running):
            self._passes.deposit_early(running, group.tracked)
        return group

    def _begin_round(self, step: OpenStep, optimizer: torch.optim.Optimizer, frame: FrameType, is_inner: bool) -> None:
        """Report a round of the step, just before the optimizer's own code runs. `is_inner` tells that it runs inside
        another optimizer's step."""
        observer, record, finite = self._observer, step.record, self._finite
        everyone = group = self._gather(step, optimizer, frame)
        grads = self._changes.catch_up_all(group)
        is_repeat = step.rounds > 0
        if not (is_inner or is_repeat) and (finite.by_hand or observer.watch.needs_step_callbacks):
            self._end_last_update(record)

        # Set apart the leaves that the optimizer will skip, or that are frozen.
        leaves = record.leaves if group.tracked is record.tracked else leaves_of(group.tracked)
        skipped: tuple[Leaf, ...] = ()
        if False in (has_grad := list(map(is_not, grads, _NONE))):
            group, grads = group.where(has_grad), list(compress(grads, has_grad))
            leaves, skipped = tuple(compress(leaves, has_grad)), tuple(compress(leaves, map(not_, has_grad)))
        frozen = () if all(map(_requires_grad, everyone.tensors)) else self._frozen(everyone)

        squares = self._measure(step, optimizer, everyone, group, grads)
        step.members, step.is_active, step.rounds, record.steps = (
            everyone.tracked,
            False,
            step.rounds + 1,
            record.steps + 1,
        )
        newly_skipped = () if is_repeat else skipped
        event = ev.Step(record.subject, step.site, leaves, newly_skipped, frozen, is_repeat, *lr_range(optimizer))
        if len(skipped) != record.skipped or (skipped and (observer.schedule.wanted or observer.schedule.sampled)):
            record.skipped = len(skipped)
            self._look_for_rebinding(everyone, step.site, frame)
        if probes := self._probes.active:
            step.probes = probes
            self._probes.call_active(
                "before_step", StepRound(optimizer, record, everyone, step.site, frame, step.rounds, skipped)
            )
        if not everyone.tracked and step.done:
            return

        check = finite.check(group, squares, step.site) if squares else None
        if record.is_pytorchs:
            self._apply(step, event, everyone.tracked)
            if check:
                finite.judge(check, is_applied=True)
        else:  # others may skip the update, or run backward themselves, so they are judged by what they did
            step.withheld, step.check = event, check
        if observer.capture:
            observer.capture.save(frame)
        if observer.rule_runner.should_publish and (error := observer.watch.publish()):
            if check and record.is_pytorchs:
                observer.emit(ev.UpdatePrevented())
            raise ForProgram(error)

    def _end_last_update(self, record: TrackedOptimizer) -> None:
        """Judge any update by hand that came before this step, and let a step limit stop the program."""
        observer = self._observer
        self._finite.judge_by_hand()
        if observer.watch.needs_step_callbacks:
            if observer.queue.waiting:
                observer.catch_up_queue()
            if not observer.queue.waiting:
                raise_in_program(observer.watch.before_step(record.subject))

    def _measure(
        self,
        step: OpenStep,
        optimizer: torch.optim.Optimizer,
        everyone: LeafGroup,
        with_grad: LeafGroup,
        grads: list[Any],
    ) -> Pending[list[Any]] | None:
        """Start reading the numbers for the step's event, and give the squares that have to be checked for NaN."""
        observer, record, attributes = self._observer, step.record, vars(optimizer)
        try:
            squares = reading.squares(grads) if grads else None
        except (MemoryError, torch.OutOfMemoryError):
            squares = None
            observer.watch.unchecked(OUT_OF_MEMORY)
        is_clipped = observer.norms.clipped_at == observer.pass_count and not step.rounds
        clip = observer.norms.clip_of(everyone.tracked) if is_clipped else None
        if "found_inf" in attributes:  # the fused kernel itself deals with a gradient that is not finite
            scaler = reading.scalars(attributes["found_inf"], attributes.get("grad_scale"))
            step.reads, squares = StepReads(squares, clip, scaler), None
        else:
            step.reads = StepReads(squares, clip, None)
        if observer.schedule.sampled:
            unseen_writes.check_cleared(observer, record, with_grad)
            if not record.steps and highest_lr(optimizer) is None and has_tensor_lr(optimizer):
                observer.watch.unchecked("a learning rate that lives on an accelerator was not followed")
        has_no_pass = record.passes == observer.pass_count
        if has_no_pass or record.has_unseen_writes or GradStatus.FRESH not in map(status_of, with_grad.tracked):
            unseen_writes.check_step(observer, record, with_grad, squares)
        record.passes, record.squares = observer.pass_count, squares
        return squares

    def _look_for_rebinding(self, group: LeafGroup, site: Site, frame: FrameType) -> None:
        """A skipped leaf that a plain variable holds may have lost its name to another tensor."""
        in_variables = compress(group.items(), map(_paths_of, group.tracked))
        skipped = (tracked for tracked, x in in_variables if tracked.grad_state == NO_GRAD and x.requires_grad)
        self._observer.bindings.skipped(skipped, site, frame)

    def _frozen(self, group: LeafGroup) -> tuple[Leaf, ...]:
        return leaves_of(compress(group.tracked, map(not_, map(_requires_grad, group.tensors))))

    def _apply(self, step: OpenStep, event: ev.Step, members: list[TrackedLeaf]) -> None:
        """Mark the leaves' gradients as applied, and send the step's event once its numbers have arrived."""
        if step.done is not None:
            step.done.update(members)
        for tracked in members:
            if tracked.status is not _ZEROED:
                tracked.status = _APPLIED
        observer, reads = self._observer, step.reads
        observer.updated_after = observer.pass_count
        needs = list(filter(None, (reads.clip.numbers if reads.clip else None, reads.squares, reads.scaler)))
        observer.queue.later(needs, self._emit_step, event, reads)

    def _emit_step(self, event: ev.Step, reads: StepReads) -> None:
        is_skipped, scale = reads.scaler.value() if reads.scaler else (None, None)
        if is_skipped:
            return
        if reads.squares and None in (squares := reads.squares.value()):
            self._observer.watch.unchecked("some gradients could not be read, and were not checked for NaN")
        if reads.squares and any(map(is_not, squares, _NONE)):
            norm = math.sqrt(sum(filter(None, squares))) / (scale or 1.0)
            unclipped, is_clipped = before_clipping(norm, reads.clip) if reads.clip else (norm, None)
            event = replace(event, norm=norm, unclipped=unclipped, is_clipped=is_clipped, squares=squares)
        self._observer.emit(event)

    def pause(self, frame: FrameType, by_closure: bool, was_active: bool) -> bool:
        """End the current round of each open step, as a closure or a backward pass begins inside it.

        `was_active` tells that the optimizer has fetched a gradient since its round began. The result tells whether an
        update is under way.
        """
        steps = self.unfinished(frame)
        for step in reversed(steps):
            step.is_active |= was_active
            if step.members is not None and step.withheld and not by_closure:
                if step.is_active:
                    self._observer.emit(ev.GradInspected(step.withheld.leaves))
                step.withheld, step.members, step.rounds = None, None, step.rounds - 1
            if step.members is not None:
                self._finish_round(step, self._observer.registry.living(step.members), frame, False)
            if step.done:
                step.done.clear()
        return any(step.rounds for step in steps)

    def leave(self, optimizer: torch.optim.Optimizer, frame: FrameType, was_active: bool) -> bool:
        """Take note that `step` is returning, and tell whether the code of an optimizer round this one is now at
        work."""
        thread = threading.get_ident()
        steps = self.by_thread.get(thread)
        if not steps or steps[-1].frame_id != id(frame):
            steps = self.unfinished(frame)
            if not steps or steps[-1].frame_id != id(frame):
                return bool(steps) and steps[-1].members is not None  # it began before the watch did
        step = steps[-1]
        step.is_active |= was_active
        if step.members is None and self._gather(step, optimizer, frame).tracked:
            self._begin_round(step, optimizer, frame, len(steps) > 1)
            step.is_active = True
        if step.members is not None:
            group, is_changed = self._observer.optimizers.members(step.record, optimizer)
            is_same = not is_changed and group.tracked is step.members
            self._finish_round(step, group if is_same else self._observer.registry.living(step.members), frame, True)
        steps.pop()
        if steps:
            steps[-1].is_active = True
        else:
            del self.by_thread[thread]
        if self._observer.schedulers.by_id:
            self._observer.schedulers.optimizer_stepped(optimizer)
        if self._observer.rule_runner.should_publish and (error := self._observer.watch.publish()):
            raise ForProgram(error)
        if self._observer.watch.needs_step_callbacks and not steps and not private.is_in_backward():
            self._observer.catch_up_queue()
            raise_in_program(None if self._observer.queue.waiting else self._observer.watch.after_step())
        return bool(steps) and steps[-1].members is not None

    def _finish_round(self, step: OpenStep, group: LeafGroup, frame: FrameType, is_over: bool) -> None:
        """Take the weights and gradients as the optimizer has left them, and send a withheld event if it did
        anything."""
        step.members = None
        tracked, tensors = group.tracked, group.tensors
        versions = private.versions(tensors)
        if step.withheld and (step.is_active or versions != list(map(version_of, tracked))):
            self._apply_withheld(step, step.withheld, [member for member in tracked if member not in (step.done or ())])
        step.withheld = step.check = None
        for member, version in zip(tracked, versions):
            member.version = version
        if (step.probes or self._probes.active) and (optimizer := step.record()) is not None:
            stepping = StepRound(optimizer, step.record, group, step.site, frame, step.rounds, (), is_over)
            self._probes.call_active("after_step", stepping, also=step.probes)
            if is_over and self._observer.schedule.may_wait and not private.is_in_backward():
                self._observer.queue.drain()  # the one wait of a sampled step, so that the rules can ask for more
            if is_over:
                self._probes.call_active("before_forward", frame, also=step.probes)
        states = grad_states(list(map(get_grad, tensors)))
        if states != list(map(grad_state_of, tracked)):
            step.record.squares = None
            for member, state in zip(tracked, states):
                if state == NO_GRAD != member.grad_state:
                    self._changes.add(member, ev.GradCleared, step.site, True)
            set_each(tracked, "grad_state", states)
            self._changes.flush()

    def _apply_withheld(self, step: OpenStep, event: ev.Step, left: list[TrackedLeaf]) -> None:
        """Send a withheld event for the leaves `left`, which no step inside this one has reported."""
        if left or not step.done:
            chosen = set(leaves_of(left)).__contains__
            parts = event.leaves, event.skipped, event.frozen
            leaves, skipped, frozen = (tuple(filter(chosen, part)) for part in parts)
            self._apply(step, replace(event, leaves=leaves, skipped=skipped, frozen=frozen), left)
            if step.check:
                self._finite.judge(step.check, is_applied=False)

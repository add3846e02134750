"""This module observes `optimizer.step()`, and sends the event `Step`, which says whose gradients were applied.

`hooks/optimizer_hooks.py` has `enter` and `leave` called around each step, and `pause` and `after_closure` around each
run of its closure. A *round* is a stretch in which the optimizer's own code is at work. It begins at `enter`, or with a
closure after each run of that, so a step of L-BFGS has several. Each round sends one event, as it begins. The event of
an optimizer that is not PyTorch's is *withheld* until the round's end, and sent only if the optimizer has fetched a
gradient or changed a weight, since it may skip the update. Steps inside another, as in Lookahead, report each *leaf* (a
tensor that gets a `.grad`) only once. A step that a `GradScaler` skips sends no event, nor does one that only makes the
optimizer's state.

Each round also has its gradient's norm read and checked for NaN, and calls the active *probes*, which are the slower
measurements. The *watch*, which owns the rules, may stop the program here, for `--steps` or `strict=True`.
"""

from __future__ import annotations

import threading
from itertools import compress, repeat
from operator import attrgetter, is_not, not_
from types import FrameType
from typing import TYPE_CHECKING

import torch
from msgspec import Struct
from msgspec.structs import replace

from gradwatch.model import events as ev
from gradwatch.model.subjects import Leaf, Site
from gradwatch.observe import private, reading
from gradwatch.observe.naming.sites import site_of, stack
from gradwatch.observe.private import get_grad
from gradwatch.observe.probes.probe import Probe, StepRound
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
    version_of,
)
from gradwatch.observe.tracking.optimizers import TrackedOptimizer, lr_range
from gradwatch.observe.tracking.passes import Passes
from gradwatch.observe.tracking.step_reads import StepReads, emit_step, measure
from gradwatch.observe.watch import ForProgram, raise_in_program

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_requires_grad, _paths_of = attrgetter("requires_grad"), attrgetter("paths")
_MOST_NAMED_OPTIMIZERS = 8
"""With this many optimizers or more, no search is made just for the name of a new one."""
_PRIMING_DEPTH = 4
"""The function that makes an optimizer's state is looked for among this many frames."""
_NONE = repeat(None)
_ZEROED, _APPLIED = GradStatus.ZEROED, GradStatus.APPLIED


class OpenStep(Struct, eq=False):
    """This is a call of `step` that has not returned. It holds no tensor, since an exception can leave it behind."""

    record: TrackedOptimizer
    site: Site
    frame_id: int
    """This is the `id` of the frame of the call, by which a step that has raised is recognised."""
    reported: set[TrackedLeaf] | None
    """These leaves have been reported in this round. Steps that run inside one another share the set, and it is `None`
    until there is such an inner step."""
    rounds: int = 0
    members: list[TrackedLeaf] | None = None
    """These are the optimizer's leaves during a round, and otherwise `None`."""
    has_fetched_grad: bool = False
    """This is true if the optimizer has fetched a gradient in this round, or run another optimizer's step."""
    withheld: ev.Step | None = None
    """This is the event that waits for the end of the round, if the optimizer is not PyTorch's."""
    reads: StepReads = StepReads()
    check: UpdateCheck | None = None
    """This is the withheld check for NaN."""
    probes: tuple[Probe, ...] = ()
    """These probes were active at the beginning of this round, and so are called at its end too."""


class Steps:
    """This class follows the calls of `step` that are open on each thread, outermost first."""

    def __init__(self, observer: Observer, passes: Passes) -> None:
        self.by_thread: dict[int, list[OpenStep]] = {}
        self._observer = observer
        self._passes = passes
        self._changes = observer.changes
        self._events = observer.leaf_events
        self._finite = observer.finite
        self._probes = observer.probes

    def is_running(self) -> bool:
        """Return whether an optimizer's own code is at work on this thread."""
        steps = self.by_thread.get(threading.get_ident())
        return steps is not None and steps[-1].members is not None

    def unfinished(self, frame: FrameType | None) -> list[OpenStep]:
        """Return the steps that are still on the stack of `frame`, and drop the others. With `None`, drop all.

        No hook runs after a step that raises, so only the stack shows that it is over.
        """
        if not (steps := self.by_thread.pop(threading.get_ident(), None)):
            return []
        frames = set(map(id, stack(frame)))
        if still_open := [step for step in steps if step.frame_id in frames]:
            self.by_thread[threading.get_ident()] = still_open
        if any(step.members for step in steps[len(still_open) :]):
            self._changes.start_afresh()  # it was cut off while it changed the weights
        return still_open

    def enter(self, optimizer: torch.optim.Optimizer, frame: FrameType, has_closure: bool) -> bool:
        """Handle a call of `step`, and return whether an optimizer's own code is now at work."""
        outer = self.unfinished(frame.f_back) if self.by_thread else []
        if outer and (outermost := outer[0]).reported is None:
            has_sent_event = outermost.withheld is None
            outermost.reported = set(outermost.members or ()) if has_sent_event else set()
        optimizers = self._observer.optimizers
        if (record := optimizers.by_id.get(id(optimizer))) is None or record() is not optimizer:
            record = optimizers.record_of(optimizer)
        may_be_no_update = "found_inf" in vars(optimizer) or not record.steps
        if may_be_no_update and self._is_no_update(record, optimizer, frame):
            return bool(outer) and outer[-1].members is not None
        step = OpenStep(record, site_of(frame), id(frame), outer[0].reported if outer else None)
        self.by_thread[threading.get_ident()] = [*outer, step]
        if not has_closure:
            self._begin_round(step, optimizer, frame, is_inner=bool(outer))
        return step.members is not None

    def _is_no_update(self, record: TrackedOptimizer, optimizer: torch.optim.Optimizer, frame: FrameType) -> bool:
        """Return whether this call is known to change no weight: a `GradScaler` has found infinity and told a fused
        optimizer so, or `torch.distributed.checkpoint` steps on zeros to make the optimizer's state."""
        if not record.steps and any(
            caller.f_code.co_name == private.PRIMING for caller in stack(frame)[:_PRIMING_DEPTH]
        ):
            record.is_primed = True
            return True
        if "found_inf" not in vars(optimizer):
            return False
        # Usually an answer from a device is not waited for, and `emit_step` drops the event later. A step that is
        # sampled for slow checks has to wait, or they would find its weights stuck.
        found_inf = reading.scalars(vars(optimizer)["found_inf"])
        return bool((found_inf.has_arrived or self._observer.schedule.sampled) and found_inf.value()[0])

    def after_closure(self, frame: FrameType) -> None:
        steps = self.by_thread.get(threading.get_ident())
        if steps and (optimizer := steps[-1].record()) is not None:
            self._begin_round(steps[-1], optimizer, frame, is_inner=len(steps) > 1)

    def _unreported_leaves(self, step: OpenStep, optimizer: torch.optim.Optimizer, frame: FrameType) -> LeafGroup:
        """Return the optimizer's leaves that no other part of this step has reported, and no other thread trains.

        First, what has happened before the step is reported. New leaves are marked as stepped, and may get their names.
        """
        observer, registry, record = self._observer, self._observer.registry, step.record
        changes = self._changes
        if changes.touched or self._events.collected or registry.death_notices or registry.dead:
            changes.settle()
        group, is_changed = observer.optimizers.members(record, optimizer)
        if changes.rescaled:
            changes.accept_rescaling(group)
        if is_changed or not record.steps or registry.is_threaded or registry.thread != threading.get_ident():
            group = registry.reachable(group) if private.is_in_backward() else observer.claim(group)
            set_all(group.tracked, "is_stepped", True)
            is_unnamed = not record.steps and not record.subject.name
            wants_name = is_unnamed and len(observer.optimizers.by_id) < _MOST_NAMED_OPTIMIZERS
            if observer.schedule.sampled and (wants_name or not all(new.leaf.is_named for new in registry.newcomers)):
                observer.names.find(frame, registry.living(registry.newcomers))
                registry.newcomers = []
        if step.reported:
            group = group.where(tracked not in step.reported for tracked in group.tracked)
        if self._passes.by_thread and (running := self._passes.running):
            self._passes.report_added_early(running, group.tracked)
        return group

    def _begin_round(self, step: OpenStep, optimizer: torch.optim.Optimizer, frame: FrameType, is_inner: bool) -> None:
        """Report a round of the step, just before the optimizer's own code runs.

        `is_inner` is true if it runs inside another optimizer's step.
        """
        observer, record, finite = self._observer, step.record, self._finite
        members = self._unreported_leaves(step, optimizer, frame)
        grads = self._changes.catch_up_all(members)  # reports what the program has written to them since the pass
        is_repeat = step.rounds > 0
        if not (is_inner or is_repeat) and (finite.by_hand or observer.watch.needs_step_callbacks):
            self._end_last_update(record)

        # Set apart the leaves that the optimizer will skip, or that are frozen.
        with_grad = members
        leaves = record.leaves if members.tracked is record.tracked else leaves_of(members.tracked)
        skipped: tuple[Leaf, ...] = ()
        has_grad = list(map(is_not, grads, _NONE))
        if not all(has_grad):
            with_grad = members.where(has_grad)
            grads = list(compress(grads, has_grad))
            skipped = tuple(compress(leaves, map(not_, has_grad)))
            leaves = tuple(compress(leaves, has_grad))
        frozen = () if all(map(_requires_grad, members.tensors)) else self._frozen(members)

        step.reads = measure(observer, record, optimizer, members, with_grad, grads, is_repeat=is_repeat)
        squares = record.squares  # `measure` has left here those that have to be checked for NaN
        step.members = members.tracked
        step.has_fetched_grad = False
        step.rounds += 1
        record.steps += 1
        newly_skipped = () if is_repeat else skipped
        lr, lowest_lr = lr_range(optimizer)
        event = ev.Step(record.subject, step.site, leaves, newly_skipped, frozen, is_repeat, lr, lowest_lr)
        runs_slow_checks = observer.schedule.wanted or observer.schedule.sampled
        if len(skipped) != record.skipped or (skipped and runs_slow_checks):
            record.skipped = len(skipped)
            self._look_for_rebinding(members, step.site, frame)
        if probes := self._probes.active:
            step.probes = probes
            step_round = StepRound(optimizer, record, members, step.site, frame, step.rounds, skipped)
            self._probes.call_active("before_step", step_round)
        if not members.tracked and step.reported:
            return  # the step around this one has reported all its leaves

        check = finite.check(with_grad, squares, step.site) if squares else None
        if record.is_builtin:
            self._apply(step, event, members.tracked)
            if check:
                finite.judge(check, is_applied=True)
        else:  # others may skip the update, or run backward themselves, so they are judged by what they did
            step.withheld, step.check = event, check
        if observer.capture:  # `--capture` saves a step that has gone wrong, before the weights change
            observer.capture.save(frame)
        if observer.rule_runner.should_publish and (error := observer.watch.publish()):
            if check and record.is_builtin:
                observer.emit(ev.UpdatePrevented())
            raise ForProgram(error)

    def _end_last_update(self, record: TrackedOptimizer) -> None:
        """Check for NaN any update without an optimizer that came before this step, and let `--steps` stop the
        program."""
        observer = self._observer
        self._finite.judge_by_hand()
        if observer.watch.needs_step_callbacks:
            if observer.queue.waiting:
                observer.catch_up_queue()
            if not observer.queue.waiting:
                raise_in_program(observer.watch.before_step(record.subject))

    def _look_for_rebinding(self, group: LeafGroup, site: Site, frame: FrameType) -> None:
        """Check whether the variable of a skipped leaf now holds another tensor, as after `w = w - lr * w.grad`."""
        in_variables = compress(group.items(), map(_paths_of, group.tracked))
        skipped = (tracked for tracked, x in in_variables if tracked.grad_state == NO_GRAD and x.requires_grad)
        self._observer.bindings.skipped(skipped, site, frame)

    def _frozen(self, group: LeafGroup) -> tuple[Leaf, ...]:
        return leaves_of(compress(group.tracked, map(not_, map(_requires_grad, group.tensors))))

    def _apply(self, step: OpenStep, event: ev.Step, members: list[TrackedLeaf]) -> None:
        """Mark the leaves' gradients as applied, and send the step's event once its numbers have arrived."""
        if step.reported is not None:
            step.reported.update(members)
        for tracked in members:
            if tracked.status is not _ZEROED:
                tracked.status = _APPLIED
        observer, reads = self._observer, step.reads
        observer.updated_after = observer.pass_count
        needs = list(filter(None, (reads.clip.numbers if reads.clip else None, reads.squares, reads.scaler)))
        observer.queue.later(needs, emit_step, observer, event, reads)

    def pause(self, frame: FrameType, by_closure: bool, has_fetched_grad: bool) -> bool:
        """End the current round of each open step, as a closure (`by_closure`) or a backward pass begins inside it.

        `has_fetched_grad` is true if the optimizer has fetched a gradient since its round began. Return whether an
        update is under way, that is, some open step has had a round.
        """
        steps = self.unfinished(frame)
        for step in reversed(steps):
            step.has_fetched_grad |= has_fetched_grad
            if step.members is not None and step.withheld and not by_closure:
                # The optimizer calls `backward()` itself, so its update is still to come. The round is taken back.
                if step.has_fetched_grad:
                    self._observer.emit(ev.GradInspected(step.withheld.leaves))
                step.withheld = step.members = None
                step.rounds -= 1
            if step.members is not None:
                self._finish_round(step, self._observer.registry.living(step.members), frame, is_over=False)
            if step.reported:
                step.reported.clear()
        return any(step.rounds for step in steps)

    def leave(self, optimizer: torch.optim.Optimizer, frame: FrameType, has_fetched_grad: bool) -> bool:
        """Handle the return of `step`. Return whether the code of an optimizer around this one is now at work."""
        thread = threading.get_ident()
        steps = self.by_thread.get(thread)
        if not steps or steps[-1].frame_id != id(frame):
            steps = self.unfinished(frame)
            if not steps or steps[-1].frame_id != id(frame):
                return bool(steps) and steps[-1].members is not None  # it began before the watch did
        step = steps[-1]
        step.has_fetched_grad |= has_fetched_grad
        if step.members is None and self._unreported_leaves(step, optimizer, frame).tracked:
            # The closure was never called, or the round was taken back, so the update is reported after the fact.
            self._begin_round(step, optimizer, frame, is_inner=len(steps) > 1)
            step.has_fetched_grad = True
        if step.members is not None:
            group, is_changed = self._observer.optimizers.members(step.record, optimizer)
            if is_changed or group.tracked is not step.members:
                group = self._observer.registry.living(step.members)
            self._finish_round(step, group, frame, is_over=True)
        steps.pop()
        if steps:
            steps[-1].has_fetched_grad = True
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
        """Remember the weights and gradients as the optimizer has left them, so that its writes are not taken for the
        program's. Send a withheld event if it did anything. `is_over` is true if `step` is returning."""
        step.members = None
        tracked, tensors = group.tracked, group.tensors
        versions = private.versions(tensors)
        if step.withheld and (step.has_fetched_grad or versions != list(map(version_of, tracked))):
            self._apply_withheld(
                step, step.withheld, [member for member in tracked if member not in (step.reported or ())]
            )
        step.withheld = step.check = None
        for member, version in zip(tracked, versions):
            member.version = version
        if (step.probes or self._probes.active) and (optimizer := step.record()) is not None:
            step_round = StepRound(optimizer, step.record, group, step.site, frame, step.rounds, is_over=is_over)
            self._probes.call_active("after_step", step_round, also=step.probes)
            if is_over and self._observer.schedule.may_wait and not private.is_in_backward():
                self._observer.queue.drain()  # the one wait of a sampled step, so that the rules can ask for more
            if is_over:
                self._probes.call_active("before_forward", frame, also=step.probes)
        states = grad_states(list(map(get_grad, tensors)))
        if states != list(map(grad_state_of, tracked)):  # the optimizer itself has changed or cleared gradients
            step.record.squares = None
            for member, state in zip(tracked, states):
                if state == NO_GRAD and member.grad_state != NO_GRAD:
                    self._events.add(member, [ev.GradCleared((), step.site, to_none=True)])
            set_each(tracked, "grad_state", states)
            self._events.flush()

    def _apply_withheld(self, step: OpenStep, event: ev.Step, unreported: list[TrackedLeaf]) -> None:
        """Send a withheld event for the leaves that no step inside this one has reported. If those have reported all,
        send nothing."""
        if unreported or not step.reported:
            is_unreported = set(leaves_of(unreported)).__contains__
            parts = event.leaves, event.skipped, event.frozen
            leaves, skipped, frozen = (tuple(filter(is_unreported, part)) for part in parts)
            self._apply(step, replace(event, leaves=leaves, skipped=skipped, frozen=frozen), unreported)
            if step.check:
                self._finite.judge(step.check, is_applied=False)

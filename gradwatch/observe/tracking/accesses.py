"""This module observes what the program does with gradients, other than backward passes and optimizers' steps.

It hears of each fetch of and assignment to `.grad`, use of `.data`, `zero_grad`, clip and unscaling. A fetch may be
followed by a write through the fetched tensor, so its leaf is marked as touched, and `changes.py` later looks at what
became of it.

An update by hand has no hook, so it is prepared for here. The first read after a pass measures the gradient's norm and
checks it for NaN, and a strict watch can stop the update before it is made.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable
from itertools import compress, repeat
from operator import ne
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from msgspec.structs import replace
from torch import Tensor

from gradwatch.model import events as ev
from gradwatch.model.requests import Measurement
from gradwatch.model.subjects import Leaves, Site
from gradwatch.observe import private, reading, values
from gradwatch.observe.naming.sites import site_of
from gradwatch.observe.private import get_grad
from gradwatch.observe.reading import Pending
from gradwatch.observe.tracking.bytecode import Access, classify, may_repair
from gradwatch.observe.tracking.leaves import (
    NO_GRAD,
    GradStatus,
    LeafGroup,
    TrackedLeaf,
    grad_state,
    grad_state_of,
    leaves_of,
)
from gradwatch.observe.tracking.norms import Clip, before_clipping
from gradwatch.observe.tracking.optimizers import listed_in
from gradwatch.observe.tracking.passes import Passes
from gradwatch.observe.watch import ForProgram, raise_in_program

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_PASSIVE = (None, Access.USE, Access.BY_TORCH, Access.IDLE_CLAMP)
_READING = (Access.USE, Access.MODIFY)
_NO_GRADS = repeat(NO_GRAD)


class Accesses:
    """The patches in `hooks/` call the methods of this class, which send the events."""

    def __init__(self, observer: Observer, passes: Passes) -> None:
        self._observer = observer
        self._passes = passes
        self._changes, self._finite, self._bindings = observer.changes, observer.finite, observer.bindings
        self._clipped: tuple[list[TrackedLeaf], Leaves] = [], ()
        """These are the leaves of the latest clip, kept so that the next can send the same tuple."""

    def fetched(self, tensor: Tensor, is_none: bool, access: Access, frame: FrameType) -> None:
        """Take note of a fetch of `tensor.grad`. `access` is what the bytecode shows that it is for."""
        observer, changes, tracked = self._observer, self._changes, self._observer.registry.find(tensor)
        if tracked is None:
            if is_none and access not in (Access.BY_TORCH, Access.ZERO_GRAD):
                self._bindings.read_none(tensor, frame, self._finite.latest.tracked if self._finite.latest else ())
                raise_in_program(observer.watch.publish())
            elif not is_none and not tensor.is_leaf:
                observer.emit(ev.GradEscaped((), observer.pass_count))  # through `retain_grad`
            return
        if not tensor.is_leaf or not self.before_access(tracked, tensor) or is_none or access is Access.GLANCE:
            return
        site = site_of(frame)
        if access in (*_READING, Access.BY_TORCH) and (running := self._passes.running):
            running.has_escaped = True
            changes.add(tracked, ev.GradEscaped)
            if access in _READING and not tracked.owner and tracked not in running.unreached():
                self._read_in_hook(tracked, tensor, site)
        elif access in _READING:
            is_first, tracked.used_at = tracked.status is GradStatus.FRESH, site
            if is_first:
                tracked.status = GradStatus.READ
            changes.add(tracked, ev.GradRead, site)
            if not tracked.is_stepped:
                self._read_by_hand(tracked, tensor, site, frame)
        elif access is Access.IDLE_CLAMP:
            changes.add(tracked, ev.GradClipped, site, None, False, True)
        tracked.access, tracked.access_site = access, site
        changes.touched[tracked] = None

    def _read_in_hook(self, tracked: TrackedLeaf, tensor: Tensor, site: Site) -> None:
        """Take note of a read in mid-pass of a gradient that is complete, which a hook may be about to apply."""
        if tracked.status is GradStatus.FRESH and (grad := get_grad(tensor)) is not None:
            tracked.status, tracked.used_at = GradStatus.READ, site
            self._changes.add(tracked, ev.GradRead, site)
            self._changes.expect_update(tracked, tensor)
            if check := self._finite.check(LeafGroup([tracked], [tensor]), reading.squares([grad]), site):
                self._finite.by_hand.append((check, self._observer.now()))

    def _read_by_hand(self, tracked: TrackedLeaf, tensor: Tensor, site: Site, frame: FrameType) -> None:
        """Prepare for an update by hand, which may follow this read. The first such read after a pass checks all its
        gradients for NaN."""
        observer, finite = self._observer, self._finite
        self._changes.expect_update(tracked, tensor)
        if reached := self._passes.unchecked_by_hand:
            self._passes.unchecked_by_hand = ()
            group = observer.registry.living(member for member in reached if not member.is_stepped)
            if (fed := group.where(map(private.is_not_none, map(get_grad, group.tensors)))).tracked:
                squares, clip = reading.squares(list(map(get_grad, fed.tensors))), observer.norms.clip_of(group.tracked)  # type: ignore[arg-type]
                observer.queue.later([squares], self._emit_norm, observer.pass_count, squares, clip)
                if check := finite.check(fed, squares, site):
                    finite.by_hand.append((check, observer.now()))
        if observer.is_strict:
            # The line that made the last update is about to make the next, and now is the time to stop it.
            counts = finite.by_hand[-1][0].counts if finite.by_hand else None
            if counts and tracked in counts and site == tracked.updated_at and not may_repair(frame):
                check, moment = finite.by_hand.pop()
                finite.report(check._replace(site=site), list(counts), moment)
                if error := observer.watch.publish():
                    observer.emit(ev.UpdatePrevented())
                    raise ForProgram(error)
            self._changes.flush()
            raise_in_program(observer.watch.publish())

    def _emit_norm(self, number: ev.PassNumber, squares: Pending[list[Any]], clip: Clip | None) -> None:
        if None in squares.value():
            self._observer.watch.unchecked("some gradients could not be read, and were not checked for NaN")
        else:
            norm = math.sqrt(sum(squares.value()))
            self._observer.emit(ev.NormMeasured(number, *(before_clipping(norm, clip) if clip else (norm, None))))

    def before_access(self, tracked: TrackedLeaf, tensor: Tensor) -> bool:
        """Record what the program's last access to this leaf did. Give `False` if the new one is part of PyTorch's own
        handling of shards."""
        if self._changes.rescaled:
            self._changes.accept_rescaling()
        if self._passes.by_thread and (running := self._passes.running):
            if self._passes.relays(running, tracked, tensor):
                return False
            self._passes.deposit_early(running, [tracked])
        if tracked.zero_test:
            self._changes.before_use(tracked)
        if (
            tracked.access not in _PASSIVE
            or tracked.counters
            or tracked.is_replaced
            or grad_state(get_grad(tensor)) != tracked.grad_state
            or private.version(tensor) != tracked.version
        ):
            self._changes.catch_up(tracked, tensor)
        return True

    def before_set(self, tensor: Tensor, grad: Tensor | None) -> TrackedLeaf | None:
        """Prepare for an assignment to `.grad`, or give `None` where it is of no interest, such as the end of `p.grad
        += …`."""
        tracked = self._observer.registry.find(tensor)
        is_new = tracked is not None and tensor.is_leaf and grad is not get_grad(tensor)
        return tracked if tracked and is_new and self.before_access(tracked, tensor) else None

    def after_set(self, tracked: TrackedLeaf, tensor: Tensor, frame: FrameType) -> None:
        self._changes.assigned(tracked, tensor, site_of(frame), classify(frame))

    def data_used(self, tensor: Tensor, alias: Tensor | None) -> None:
        """Take note that `.data` has given out `alias`, or with `None` has been assigned. Neither raises the leaf's own
        version, so the alias's version is followed."""
        if tracked := self._observer.registry.find(tensor):
            if alias is None:
                tracked.is_replaced = True
            elif (counter := values.version_counter(alias)) is not None:
                recent = tracked.counters
                if len(recent) > 16:
                    tracked.is_replaced |= any(
                        private.version(alias_counter) != first for alias_counter, first in recent
                    )
                tracked.counters = (*recent[-16:], (counter, private.version(counter)))
            self._changes.touched[tracked] = None

    def inspected(self, keys: Iterable[int]) -> None:
        """Report that PyTorch has fetched the gradients of the tensors with these `id`s."""
        registry = self._observer.registry
        registry.read_notices()
        if leaves := leaves_of(filter(None, map(registry.leaves.get, keys))):
            self._changes.flush()
            self._observer.emit(ev.GradInspected(leaves))

    def cleared(self, tensors: list[Tensor], optimizer: torch.optim.Optimizer | None, frame: FrameType) -> None:
        """Report a `zero_grad` that has gone through these tensors, or else through those of the optimizer."""
        observer, changes = self._observer, self._changes
        record = None if optimizer is None else observer.optimizers.by_id[id(optimizer)]
        if optimizer is not None and record:
            group = observer.optimizers.members(record, optimizer)[0]
        else:
            group = observer.registry.find_all(list(dict(zip(map(id, tensors), tensors)).values()))
        if not record or record.passes != observer.pass_count:  # a move before the clear may have used the gradient
            changes.catch_up_weights(group)
        cleared, to_none = [], True
        for tracked, tensor in zip(group.tracked, group.tensors):
            if tracked.grad_state is not NO_GRAD:
                cleared.append(tracked)
                if (grad := get_grad(tensor)) is None:
                    tracked.grad_state = NO_GRAD
                else:
                    tracked.grad_state, tracked.status, to_none = grad_state(grad), GradStatus.ZEROED, False
        if not cleared:
            return
        changes.cleared_at = observer.pass_count
        leaves = record.leaves if record and len(cleared) == len(record.leaves) else leaves_of(cleared)
        observer.emit(ev.GradCleared(leaves, site_of(frame), to_none, True))

    def _about_to_rescale(self, tensors: list[Tensor]) -> LeafGroup:
        """Record all changes so far to the tensors that PyTorch is about to clip or unscale, and give them."""
        if self._changes.touched or self._changes.collected or self._changes.rescaled:
            self._changes.settle()
        group = self._observer.registry.find_all(list(dict(zip(map(id, tensors), tensors)).values()))
        if self._passes.by_thread and (running := self._passes.running):
            self._passes.deposit_early(running, group.tracked)
        self._changes.catch_up_all(group)
        return group

    def clipping(self, given: list[Tensor], limit: float, norm: Tensor | None, frame: FrameType) -> None:
        """Report a clip that is about to scale these tensors' gradients. Without a `norm` it is a clip by value."""
        observer, group = self._observer, self._about_to_rescale(given)
        if not group.tracked and any(map(_may_take_part, given)):
            return
        scaler = observer.scaler() if observer.scaled else None
        total = norm if type(norm) is Tensor else None
        numbers = reading.scalars(total, private.scale_of(scaler)) if scaler else reading.scalars(total)
        peaks = None
        if norm is None and Measurement.VALUES in observer.schedule.wanted:
            peaks = reading.peaks([grad for grad in map(get_grad, group.tensors) if grad is not None])
        if group.tracked != self._clipped[0]:
            self._clipped = group.tracked, leaves_of(group.tracked)
        event = ev.GradClipped(
            self._clipped[1], site_of(frame), float(limit), norm is not None, tensor_count=len(given)
        )
        observer.queue.later([numbers, peaks] if peaks else [numbers], self._emit_clip, event, numbers, peaks)
        observer.norms.clipping(group, float(limit), None if total is None else numbers, frame)
        if observer.rule_runner.should_publish and (error := observer.watch.publish()):
            raise ForProgram(error)
        self._changes.rescaled = group.tracked

    def _emit_clip(self, event: ev.GradClipped, numbers: Pending[list[Any]], peaks: Pending[list[Any]] | None) -> None:
        norm, scale, *_ = *numbers.value(), None
        size = max(filter(None, peaks.value()), default=0.0) if peaks else norm
        self._observer.emit(replace(event, norm=norm if scale else None, scale=scale, size=size))

    def scaled(self, scaler: torch.amp.GradScaler, result: object) -> None:
        """Remember which losses a `GradScaler` has multiplied, by their nodes' sequence numbers."""
        outputs = result if isinstance(result, list | tuple) else [result]
        nodes = [x.grad_fn for x in outputs if isinstance(x, Tensor) and x.grad_fn is not None]
        self._observer.scaled = [*self._observer.scaled[-15:], *map(private.sequence_number, nodes)]
        self._observer.scaler = weakref.ref(scaler)

    def unscaling(self, optimizer: torch.optim.Optimizer) -> None:
        """Report that a `GradScaler` is about to take its factor out of this optimizer's gradients."""
        group = self._about_to_rescale(listed_in(optimizer))
        with_grad = list(compress(group.tracked, map(ne, map(grad_state_of, group.tracked), _NO_GRADS)))
        self._observer.emit(ev.GradUnscaled(leaves_of(with_grad)))
        self._changes.rescaled = with_grad


def _may_take_part(tensor: Tensor) -> bool:
    """Is it frozen for now, or has it a gradient that this watch did not see arrive?"""
    is_frozen = isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad
    return is_frozen or not tensor.is_leaf or get_grad(tensor) is not None

"""This module observes what the program does with gradients, other than backward passes and optimizers' steps.

The patches in `hooks/` call it on each fetch of and assignment to `.grad`, use of `.data`, `zero_grad`, clip and
unscaling. It sends events to the *ledger*, the history of each *leaf* (a tensor that gets a `.grad`) which the rules
read. A fetch may be followed by a write through the fetched tensor, so the leaf is added to `changes.touched`, and
`changes.py` later *catches up* with it, that is, looks at what became of it. Events for single leaves are made with
empty `leaves`, which `LeafEvents` fills in.

An update *by hand*, such as `p -= lr * p.grad`, has no hook, so it is prepared for here. After a backward pass, the
first read of a gradient that no optimizer steps measures the norm of all such gradients and checks it for NaN. With
`strict=True`, a bad update can be stopped before it is made: `watch.publish()` announces new findings and returns the
exception, if any, that the program is to get.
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

_NOT_WRITING = (None, Access.USE, Access.BY_TORCH, Access.DISCARDED_CLAMP)
_READING = (Access.USE, Access.MODIFY)
_NO_GRADS = repeat(NO_GRAD)
_MOST_ALIASES = 16
"""Besides a leaf's newest `.data` alias, this many earlier ones are followed."""
_MOST_SCALED = 15
"""Besides the newest losses that a `GradScaler` has multiplied, this many earlier ones are remembered."""


class Accesses:
    """This class handles those calls for one observer. Each `frame` is that of the program's line."""

    def __init__(self, observer: Observer, passes: Passes) -> None:
        self._observer = observer
        self._passes = passes
        self._changes = observer.changes
        self._events = observer.leaf_events
        self._finite = observer.finite
        self._clipped: list[TrackedLeaf] = []
        self._clipped_leaves: Leaves = ()
        """These are the leaves of the latest clip, kept so that the next can send the same tuple."""

    def fetched(self, tensor: Tensor, is_none: bool, access: Access, frame: FrameType) -> None:
        """Handle a fetch of `tensor.grad`. `access` is what the bytecode shows that it is for."""
        observer = self._observer
        tracked = observer.registry.find(tensor)
        if tracked is None:
            if is_none and access not in (Access.BY_TORCH, Access.ZERO_GRAD):
                # The program may be mistaking this tensor for a leaf, as after `w = w - lr * w.grad`.
                latest_pass = self._finite.latest
                observer.bindings.read_none(tensor, frame, latest_pass.tracked if latest_pass else ())
                raise_in_program(observer.watch.publish())
            elif not is_none and not tensor.is_leaf:
                # Through `retain_grad` the program has used the pass, without reading any leaf's `.grad`.
                observer.emit(ev.GradEscaped((), observer.pass_count))
            return
        if not tensor.is_leaf or not self.before_access(tracked, tensor):
            return
        if is_none or access is Access.METADATA:
            return
        site = site_of(frame)
        if access in (*_READING, Access.BY_TORCH) and (running := self._passes.running):
            # A hook is reading the gradient during backward. What it does with it cannot be followed.
            running.has_escaped = True
            self._events.add(tracked, [ev.GradEscaped()])
            if access in _READING and not tracked.owner and tracked not in running.unreported_leaves():
                self._read_in_hook(tracked, tensor, site)
        elif access in _READING:
            tracked.used_at = site
            if tracked.status is GradStatus.FRESH:
                tracked.status = GradStatus.READ
            self._events.add(tracked, [ev.GradRead((), site)])
            if not tracked.is_stepped:
                self._read_by_hand(tracked, tensor, site, frame)
        elif access is Access.DISCARDED_CLAMP:
            self._events.add(tracked, [ev.GradClipped((), site, limit=None, is_thrown_away=True)])
        tracked.access, tracked.access_site = access, site
        self._changes.touched[tracked] = None

    def _read_in_hook(self, tracked: TrackedLeaf, tensor: Tensor, site: Site) -> None:
        """Prepare for an update by a hook, which reads the complete gradient of a leaf that no optimizer holds."""
        if tracked.status is GradStatus.FRESH and (grad := get_grad(tensor)) is not None:
            tracked.status = GradStatus.READ
            tracked.used_at = site
            self._events.add(tracked, [ev.GradRead((), site)])
            self._changes.expect_update(tracked, tensor)
            if check := self._finite.check(LeafGroup([tracked], [tensor]), reading.squares([grad]), site):
                self._finite.by_hand.append((check, self._observer.now()))

    def _read_by_hand(self, tracked: TrackedLeaf, tensor: Tensor, site: Site, frame: FrameType) -> None:
        """Prepare for an update by hand, which may follow this read of a leaf that no optimizer steps."""
        observer, finite = self._observer, self._finite
        self._changes.expect_update(tracked, tensor)
        if reached := self._passes.unchecked_by_hand:  # this is the first such read since the pass
            self._passes.unchecked_by_hand = ()
            group = observer.registry.living(member for member in reached if not member.is_stepped)
            with_grad = group.where(map(private.is_not_none, map(get_grad, group.tensors)))
            if with_grad.tracked:
                squares = reading.squares(list(map(get_grad, with_grad.tensors)))  # type: ignore[arg-type]
                clip = observer.norms.clip_of(group.tracked)
                observer.queue.later([squares], self._emit_norm, observer.pass_count, squares, clip)
                if check := finite.check(with_grad, squares, site):
                    finite.by_hand.append((check, observer.now()))
        if observer.is_strict:
            # If the line that made the last update reads a gradient that is not finite, it is stopped now.
            nonfinite = finite.by_hand[-1][0].counts if finite.by_hand else None
            if nonfinite and tracked in nonfinite and site == tracked.updated_at and not may_repair(frame):
                check, moment = finite.by_hand.pop()
                finite.report(check._replace(site=site), list(nonfinite), moment)
                if error := observer.watch.publish():
                    observer.emit(ev.UpdatePrevented())
                    raise ForProgram(error)
            self._events.flush()
            raise_in_program(observer.watch.publish())

    def _emit_norm(self, number: ev.PassNumber, squares: Pending[list[Any]], clip: Clip | None) -> None:
        if None in squares.value():
            self._observer.watch.unchecked("some gradients could not be read, and were not checked for NaN")
        else:
            norm = math.sqrt(sum(squares.value()))
            unclipped, is_clipped = before_clipping(norm, clip) if clip else (norm, None)
            self._observer.emit(ev.NormMeasured(number, unclipped, is_clipped))

    def before_access(self, tracked: TrackedLeaf, tensor: Tensor) -> bool:
        """Catch up with a leaf before a new access to its `.grad`.

        Return `False` if the access is to be ignored, since it is part of FSDP's handing a shard its gradient.
        """
        if self._changes.rescaled:
            self._changes.accept_rescaling()
        if self._passes.by_thread and (running := self._passes.running):
            if self._passes.is_shard_handover(running, tracked, tensor):
                return False
            self._passes.report_added_early(running, [tracked])
        if tracked.zero_test:
            self._changes.before_use(tracked)
        if (
            tracked.access not in _NOT_WRITING
            or tracked.alias_versions
            or tracked.is_data_assigned
            or grad_state(get_grad(tensor)) != tracked.grad_state
            or private.version(tensor) != tracked.version
        ):
            self._changes.catch_up(tracked, tensor)
        return True

    def before_set(self, tensor: Tensor, grad: Tensor | None) -> TrackedLeaf | None:
        """Prepare for an assignment to `.grad`, and return the leaf's record if `after_set` is to be called with it.

        Return `None` for a tensor that is no followed leaf, for FSDP's own assignments, and where `.grad` is given the
        tensor that it already has, as at the end of `p.grad += …`.
        """
        tracked = self._observer.registry.find(tensor)
        is_new = tracked is not None and tensor.is_leaf and grad is not get_grad(tensor)
        return tracked if tracked and is_new and self.before_access(tracked, tensor) else None

    def after_set(self, tracked: TrackedLeaf, tensor: Tensor, frame: FrameType) -> None:
        self._changes.assigned(tracked, tensor, site_of(frame), classify(frame))

    def data_used(self, tensor: Tensor, alias: Tensor | None) -> None:
        """Note that `tensor.data` has returned `alias`, or with `None` that it has been assigned.

        A write through the alias raises only the alias's version, so that is followed. An assignment raises none.
        """
        if tracked := self._observer.registry.find(tensor):
            if alias is None:
                tracked.is_data_assigned = True
            elif (counter := values.version_counter(alias)) is not None:
                recent = tracked.alias_versions
                if len(recent) > _MOST_ALIASES and tracked.has_written_alias():
                    tracked.is_data_assigned = True  # so that the write is not forgotten with the alias
                tracked.alias_versions = (*recent[-_MOST_ALIASES:], (counter, private.version(counter)))
            self._changes.touched[tracked] = None

    def inspected(self, tensor_ids: Iterable[int]) -> None:
        """Report that PyTorch's own code has fetched the gradients of these tensors, as in a clip."""
        registry = self._observer.registry
        registry.remove_dead()
        if leaves := leaves_of(filter(None, map(registry.leaves.get, tensor_ids))):
            self._events.flush()
            self._observer.emit(ev.GradInspected(leaves))

    def cleared(self, tensors: list[Tensor], optimizer: torch.optim.Optimizer | None, frame: FrameType) -> None:
        """Report a `zero_grad` that has just returned. It went through the tensors of `optimizer`, or else
        `tensors`."""
        observer, changes = self._observer, self._changes
        record = None if optimizer is None else observer.optimizers.by_id[id(optimizer)]
        if optimizer is not None and record:
            group, _ = observer.optimizers.members(record, optimizer)
        else:
            group = observer.registry.find_all(list(dict(zip(map(id, tensors), tensors)).values()))
        has_stepped = record and record.passes == observer.pass_count
        if not has_stepped:  # an update by hand may have used the gradient, and has to be reported before the clear
            changes.catch_up_weights(group)
        cleared = []
        to_none = True
        for tracked, tensor in zip(group.tracked, group.tensors):
            if tracked.grad_state is not NO_GRAD:
                cleared.append(tracked)
                if (grad := get_grad(tensor)) is None:
                    tracked.grad_state = NO_GRAD
                else:
                    tracked.grad_state = grad_state(grad)
                    tracked.status = GradStatus.ZEROED
                    to_none = False
        if not cleared:
            return
        self._events.cleared_at = observer.pass_count
        leaves = record.leaves if record and len(cleared) == len(record.leaves) else leaves_of(cleared)
        observer.emit(ev.GradCleared(leaves, site_of(frame), to_none, by_zero_grad=True))

    def _about_to_rescale(self, tensors: list[Tensor]) -> LeafGroup:
        """Catch up with the tensors that PyTorch is about to clip or unscale, and return those that are followed
        leaves."""
        if self._changes.touched or self._events.collected or self._changes.rescaled:
            self._changes.settle()
        group = self._observer.registry.find_all(list(dict(zip(map(id, tensors), tensors)).values()))
        if self._passes.by_thread and (running := self._passes.running):
            self._passes.report_added_early(running, group.tracked)
        self._changes.catch_up_all(group)
        return group

    def clipping(self, tensors: list[Tensor], limit: float, norm: Tensor | None, frame: FrameType) -> None:
        """Report a clip that is about to change these tensors' gradients.

        `norm` is the total norm that the clip has measured, or `None` for a clip by value. A clip of no followed leaf
        is reported too, as a likely mistake, unless `_may_take_part` holds for one of its tensors.
        """
        observer, group = self._observer, self._about_to_rescale(tensors)
        if not group.tracked and any(map(_may_take_part, tensors)):
            return
        scaler = observer.scaler() if observer.scaled else None
        total = norm if type(norm) is Tensor else None
        numbers = reading.scalars(total, private.scale_of(scaler)) if scaler else reading.scalars(total)
        peaks = None
        if norm is None and Measurement.VALUES in observer.schedule.wanted:  # a rule has asked for values
            peaks = reading.peaks([grad for grad in map(get_grad, group.tensors) if grad is not None])
        if group.tracked != self._clipped:
            self._clipped, self._clipped_leaves = group.tracked, leaves_of(group.tracked)
        event = ev.GradClipped(
            self._clipped_leaves, site_of(frame), float(limit), is_by_norm=norm is not None, tensor_count=len(tensors)
        )
        observer.queue.later([numbers, peaks] if peaks else [numbers], self._emit_clip, event, numbers, peaks)
        observer.norms.clipping(group, float(limit), None if total is None else numbers, frame)
        if observer.rule_runner.should_publish and (error := observer.watch.publish()):
            raise ForProgram(error)
        self._changes.rescaled = group.tracked

    def _emit_clip(self, event: ev.GradClipped, numbers: Pending[list[Any]], peaks: Pending[list[Any]] | None) -> None:
        """Send a clip's event. `numbers` holds its norm, and then the `GradScaler`'s factor if there is a scaler. For a
        clip by value, `peaks` may hold each gradient's largest magnitude."""
        norm, scale, *_ = *numbers.value(), None
        size = max(filter(None, peaks.value()), default=0.0) if peaks else norm
        self._observer.emit(replace(event, norm=norm if scale else None, scale=scale, size=size))

    def scaled(self, scaler: torch.amp.GradScaler, result: object) -> None:
        """Remember which losses a `GradScaler` has multiplied, by their nodes' sequence numbers."""
        outputs = result if isinstance(result, list | tuple) else [result]
        nodes = [x.grad_fn for x in outputs if isinstance(x, Tensor) and x.grad_fn is not None]
        self._observer.scaled = [*self._observer.scaled[-_MOST_SCALED:], *map(private.sequence_number, nodes)]
        self._observer.scaler = weakref.ref(scaler)

    def unscaling(self, optimizer: torch.optim.Optimizer) -> None:
        """Report that a `GradScaler` is about to take its factor out of this optimizer's gradients."""
        group = self._about_to_rescale(listed_in(optimizer))
        with_grad = list(compress(group.tracked, map(ne, map(grad_state_of, group.tracked), _NO_GRADS)))
        self._observer.emit(ev.GradUnscaled(leaves_of(with_grad)))
        self._changes.rescaled = with_grad


def _may_take_part(tensor: Tensor) -> bool:
    """Return whether it makes sense to clip this tensor although it is not followed: it is a frozen parameter, is no
    leaf, or has a gradient that was not seen to arrive."""
    is_frozen = isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad
    return is_frozen or not tensor.is_leaf or get_grad(tensor) is not None

"""Finds out what the program has done to leaves and their gradients since they were last seen."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from operator import ne
from typing import Any

from torch import Tensor

from gradwatch.model import events as ev
from gradwatch.model.subjects import NOWHERE, Site
from gradwatch.observe import devices, private, values
from gradwatch.observe.context import Context
from gradwatch.observe.private import VERSION, get_grad
from gradwatch.observe.tracing.lines import tracer
from gradwatch.observe.tracking.bytecode import Access
from gradwatch.observe.tracking.leaves import (
    NO_GRAD,
    Group,
    Status,
    Tracked,
    grad_state,
    grad_states,
    leaves_of,
    version_of,
)
from gradwatch.observe.tracking.zero_tests import ZeroTests

Entry = tuple[Any, ...]
"""An event's class, and its fields after `leaves`."""
_WRITING = (Access.WRITE, Access.MODIFY)
_CONSUMED = (Status.READ, Status.APPLIED)
_BY_HAND = -1


class Changes:
    """What happens to single leaves is queued, and leaves that had the same happen to them share their events."""

    has_compiled_step = False
    """Whether the compiler has taken in an optimizer's step, which then runs without its hooks."""

    def __init__(self, context: Context) -> None:
        self.touched: dict[Tracked, None] = {}
        """Leaves whose `.grad` or `.data` the program has fetched, and may have changed since."""
        self.rescaled: list[Tracked] = []
        """Leaves whose gradient PyTorch has just clipped or unscaled, which is not the program's doing."""
        self.on_clear: dict[Tracked, Any] = {}
        """Anything kept here is forgotten when the leaf's gradient is cleared."""
        self.zero_tests = ZeroTests(context.emit)
        self._context = context
        self.awaited: dict[Tracked, None] = {}
        """Leaves that were read by hand since the last pass, and that an update may yet follow."""
        self.queue: dict[Tracked, list[Entry]] = {}

    def add(self, tracked: Tracked, *entry: Any) -> None:
        queued = self.queue.setdefault(tracked, [])
        if not queued or queued[-1] != entry:
            queued.append(entry)
        if entry[0] is ev.GradCleared:
            self.on_clear.pop(tracked, None)
            self.zero_tests.in_doubt.discard(tracked)
        if len(queued) > 64:
            self.flush()

    def flush(self) -> None:
        queue, self.queue = self.queue, {}
        alike: dict[tuple[Entry, ...], list[Tracked]] = {}
        for tracked, entries in queue.items():
            alike.setdefault(tuple(entries), []).append(tracked)
        for history, group in alike.items():
            leaves = leaves_of(group)
            for kind, *fields in history:
                self._context.emit(kind(leaves, *fields))

    def settle(self, is_new_pass: bool = False) -> None:
        """Bring the ledger up to date with every access so far, and with the leaves that have died."""
        registry = self._context.registry
        if self.rescaled:
            self.accept_rescaling()
        if self.touched or (is_new_pass and self.awaited):
            for tracked in list(self.touched | self.awaited if is_new_pass else self.touched):
                if tracked.is_within_reach or tracked.is_shared:
                    self.touched.pop(tracked, None)
                    self._settle(tracked, is_new_pass)
        if self.queue:
            self.flush()
        if registry.notices or registry.dead:
            registry.read_notices()
            dead, registry.dead = registry.dead, []
            for tracked in dead:
                self.touched.pop(tracked, None)
                self._settle(tracked, True)
                self.on_clear.pop(tracked, None)
            self.flush()
            if dead:
                copy_versions(dead)
                self._context.emit(ev.LeavesDied(leaves_of(dead)))

    def _settle(self, tracked: Tracked, is_new_pass: bool) -> None:
        if (tensor := tracked.ref.tensor()) is None:
            if tracked.is_replaced or any(private.version(one) != first for one, first in tracked.counters):
                self.add(tracked, ev.WeightsMoved)
            if tracked.access is Access.ZERO:
                self.add(tracked, ev.GradCleared, tracked.access_site, False)
            tracked.is_replaced, tracked.counters, tracked.access = False, (), None
        elif tensor.is_leaf and not tracked.is_shared:
            self.catch_up(tracked, tensor)
        if is_new_pass and self.awaited.pop(tracked, True) is None:
            tracked.needs_digest, tracked.counters, tracked.digest_sample = True, (), 0

    def accept_rescaling(self, known: Group | None = None) -> None:
        """`known` saves looking up the tensors, where it has the same leaves."""
        rescaled, self.rescaled = self.rescaled, []
        group = known if known and known.tracked == rescaled else self._context.registry.living(rescaled)
        for tracked, state in zip(group.tracked, grad_states(list(map(get_grad, group.tensors)))):
            tracked.grad_state = state

    def expect_update(self, tracked: Tracked, tensor: Tensor) -> None:
        """The program has read the gradient of a leaf that no optimizer steps."""
        self.awaited[tracked] = None
        if tracked.own_counter is None:
            tracked.own_counter = values.version_counter(tensor)
        if tracked.own_counter is not None:
            tracked.counters += ((tracked.own_counter, private.version(tracked.own_counter)),)
        # A write through NumPy, or through an alias from long ago, shows in the values alone.
        if tracked.needs_digest and devices.is_host(tensor):
            tracked.digest, tracked.digest_sample = values.digest(tensor), _BY_HAND

    def catch_up_all(self, group: Group, before_backward: bool = False) -> list[Any]:
        """Gives the leaves' gradients. Where nothing has changed, it makes no further call."""
        grads = list(map(get_grad, group.tensors))
        try:
            for tracked, tensor, grad in zip(group.tracked, group.tensors, grads):
                if grad is None:
                    is_same = tracked.grad_state is NO_GRAD
                else:
                    is_same = tracked.grad_state == complex(id(grad), getattr(grad, VERSION))
                    is_same = is_same and not (before_backward and tracked.status in _CONSUMED)
                if not is_same or tracked.version != getattr(tensor, VERSION):
                    break
            else:
                if not self._context.schedule.sampled:
                    return grads
        except RuntimeError:  # a tensor that was made in inference mode has no version
            pass
        self._catch_up_changed(group, grads, before_backward)
        return grads

    def _catch_up_changed(self, group: Group, grads: list[Any], before_backward: bool) -> None:
        sample, context = self._context.schedule.sampled, self._context
        may_wait = sample or context.waits_for_devices
        states, versions, tested = grad_states(grads), private.versions(group.tensors), []
        for one, tensor, grad, state, version in zip(group.tracked, group.tensors, grads, states, versions):
            # A clear through an alias raises no version, so only the values tell it from a stale gradient.
            is_suspect = before_backward and grad is not None and one.status in _CONSUMED
            is_changed = state != one.grad_state
            if is_suspect and not (may_wait or devices.is_host(grad)) and (one.is_stepped or is_changed):
                is_suspect, is_applied = False, one.status is Status.APPLIED
                if is_changed or is_applied:
                    tested.append(one)
                if is_applied and not is_changed:
                    self.zero_tests.in_doubt.add(one)
            is_due = sample and (before_backward or one.digest_sample != sample)
            if is_due or is_changed or version != one.version or (is_suspect and values.is_zero(grad)):
                self.catch_up(one, tensor, is_suspect)
        self.flush()
        if tested:
            self.zero_tests.start(group.where(map(set(tested).__contains__, group.tracked)), context.passes + 1)

    def catch_up_weights(self, group: Group) -> None:
        versions, known = private.versions(group.tensors), list(map(version_of, group.tracked))
        if versions != known:
            for tracked, tensor in group.where(map(ne, versions, known)).items():
                self._find_move(tracked, tensor)
            self.flush()

    def catch_up(self, tracked: Tracked, tensor: Tensor, is_suspect: bool = False) -> None:
        """A gradient is written before the update that uses it, and cleared after. A suspect one may be all zeros."""
        is_unused = tracked.status is Status.FRESH and tracked.grad_state != NO_GRAD
        if is_unused and tracked.owner and private.version(tensor) != tracked.version:
            self._find_move(tracked, tensor)  # perhaps a compiled step, after which the gradient counts as consumed
        entries = self._grad_change(tracked, tensor, is_suspect)
        is_cleared = bool(entries) and entries[0][0] is ev.GradCleared
        if is_cleared:
            self._find_move(tracked, tensor)
        for entry in entries:
            self.add(tracked, *entry)
        if not is_cleared:
            self._find_move(tracked, tensor)

    def _find_move(self, tracked: Tracked, tensor: Tensor) -> None:
        sample, version = self._context.schedule.sampled, private.version(tensor)
        has_moved = version != tracked.version or tracked.is_replaced
        for counter, first in tracked.counters:
            has_moved = has_moved or private.version(counter) != first
        tracked.needs_digest &= not has_moved
        is_comparable = not has_moved and tracked.digest_sample in (sample or _BY_HAND, _BY_HAND)
        if sample or is_comparable:
            digest = values.digest(tensor)
            has_moved = has_moved or (
                is_comparable and None not in (digest, tracked.digest) and digest != tracked.digest
            )
            tracked.digest = digest
        if has_moved or tracked.digest_sample != _BY_HAND:
            tracked.digest_sample = sample
        if not has_moved:
            tracked.counters = tracked.counters[-8:]
            return
        tracked.version, tracked.is_replaced, tracked.counters = version, False, ()
        if self.awaited.pop(tracked, True) is None:
            tracked.updated_at = tracked.used_at
        is_reset = bool(sample) and tracked.digest is not None and tracked.digest == tracked.leaf.first_digest
        by_compiled_step = (
            tracked.owner is not None
            and (tracked.status is Status.FRESH or self._context.is_pass_compiled)
            and tracked.grad_state != NO_GRAD
            and (self.has_compiled_step or (tracer().has_met_compiled_code and not tracked.is_stepped))
        )
        if by_compiled_step:
            tracked.status = Status.APPLIED
            self._context.listener.unchecked("steps inside `torch.compile` were checked for stale gradients only")
        self.add(tracked, ev.WeightsMoved, is_reset, by_compiled_step)

    def _grad_change(self, tracked: Tracked, tensor: Tensor, is_suspect: bool) -> Sequence[Entry]:
        grad, access, old = get_grad(tensor), tracked.access, tracked.grad_state
        site = tracked.access_site if access else NOWHERE
        if grad is None:
            tracked.access, tracked.grad_state = None, NO_GRAD
            return [(ev.GradCleared, site, True, access is Access.ZERO_GRAD)] if old != NO_GRAD else ()
        tracked.access, tracked.grad_state = None, grad_state(grad)
        is_changed, was_zero = tracked.grad_state != old, tracked.status is Status.ZEROED
        if access is Access.ZERO or (access is Access.ZERO_GRAD and is_changed):
            is_zero = True
        elif is_suspect or is_changed or access in (*_WRITING, Access.ZERO_GRAD):
            is_zero = (is_suspect or devices.is_host(grad)) and values.is_zero(grad)
        else:
            return ()
        is_clear = access in (Access.ZERO, Access.ZERO_GRAD)
        if is_zero and old != NO_GRAD and (is_clear or not was_zero):
            tracked.status = Status.ZEROED
            cleared = ev.GradCleared, site, False, access is Access.ZERO_GRAD
            # Zeros that were written some other way may be a gradient, and not a clear.
            return [cleared] if is_clear or access is Access.MODIFY else [cleared, (ev.GradWritten, site)]
        if is_changed or access in _WRITING:
            tracked.status = Status.FRESH if old == NO_GRAD or (was_zero and not is_zero) else tracked.status
            return [(ev.GradWritten, site, access is Access.WRITE)]
        return ()

    def assigned(self, tracked: Tracked, tensor: Tensor, site: Site, access: Access) -> None:
        """The program has just put another tensor, or `None`, in `.grad`."""
        had_grad, grad = tracked.grad_state != NO_GRAD, get_grad(tensor)
        is_zero = grad is not None and had_grad and devices.is_host(grad) and values.is_zero(grad)
        tracked.grad_state, tracked.access = grad_state(grad), None
        tracked.status = Status.ZEROED if is_zero else Status.FRESH
        if had_grad and (grad is None or is_zero):
            self.add(tracked, ev.GradCleared, site, grad is None, access is Access.ZERO_GRAD)
        if grad is not None:
            self.add(tracked, ev.GradWritten, site, True)

    def start_afresh(self) -> None:
        """Take the present as it is: nothing is to be blamed on what `.grad` holds now."""
        self.touched, self.awaited, self.queue, self.rescaled, self.on_clear = {}, {}, {}, [], {}
        self.zero_tests = ZeroTests(self._context.emit)
        self._context.emit(ev.Resumed(self._context.registry.recount()))
        self._context.optimizers.forget_members()
        for tracked, tensor in self._context.registry.living().items():
            state, version = grad_state(get_grad(tensor)), private.version(tensor)
            if state != NO_GRAD or (state, version) != (tracked.grad_state, tracked.version):
                self.add(tracked, ev.GradWritten, NOWHERE)
            tracked.grad_state, tracked.version, tracked.status = state, version, Status.FRESH
            tracked.access, tracked.counters, tracked.is_replaced, tracked.digest_sample = None, (), False, 0
        self.settle()


def copy_versions(everyone: Iterable[Tracked]) -> None:
    """For the report's table of tensors."""
    for tracked in everyone:
        tracked.leaf.version = tracked.version
        tracked.leaf.grad_version = None if tracked.grad_state == NO_GRAD else int(tracked.grad_state.imag)

"""This module finds out what the program has done to leaves and their gradients since they were last seen.

No hook tells of `p -= lr * p.grad` or `p.grad.zero_()`. So each leaf's version, and its gradient's identity and
version, are compared with what was remembered, which is called *catching up*. The changes become events for the ledger.
`passes.py`, `steps.py` and `accesses.py` have it catch up before each pass, step and access.

A write through an alias raises no version, so some values are compared too. Weights get a digest (a hash of some
elements) on sampled steps and round an update by hand. A gradient is tested for zeros if it was written to, or was used
and is still there at the next pass. A step inside `torch.compile` is also recognised here, by its write.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import ne
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradwatch.model import events as ev
from gradwatch.model.subjects import NOWHERE, Site
from gradwatch.observe import private, reading, values
from gradwatch.observe.private import VERSION, get_grad
from gradwatch.observe.reading import Pending
from gradwatch.observe.tracing.lines import tracer
from gradwatch.observe.tracking.batched_reads import BatchedReads, ReadShare, read_digests
from gradwatch.observe.tracking.bytecode import Access
from gradwatch.observe.tracking.leaves import (
    NO_GRAD,
    GradStatus,
    LeafGroup,
    TrackedLeaf,
    grad_state,
    grad_states,
    leaves_of,
    version_of,
)
from gradwatch.observe.watch import OUT_OF_MEMORY

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

Entry = tuple[Any, ...]
"""An entry is an event that is waiting for its leaves: its class, and its other fields."""
Entries = Sequence[Entry] | Callable[[], Sequence[Entry]]
"""A function stands for entries that depend on values, and is called once those have arrived."""
_WRITING = (Access.WRITE, Access.MODIFY)
_CONSUMED = (GradStatus.READ, GradStatus.APPLIED)
_BY_HAND = -1
"""As a leaf's `digest_sample`, this marks a digest that was taken for an update by hand."""


class Changes:
    """This class collects the changes leaf by leaf. Leaves that had the same happen to them then share their events."""

    has_compiled_step = False
    """This tells whether the compiler has taken in an optimizer's step, which then runs without its hooks."""

    def __init__(self, observer: Observer) -> None:
        self.touched: dict[TrackedLeaf, None] = {}
        """The program has fetched the `.grad` or `.data` of these leaves, and may have changed it since."""
        self.rescaled: list[TrackedLeaf] = []
        """PyTorch has just clipped or unscaled the gradient of these leaves, which is not the program's doing."""
        self.awaited: dict[TrackedLeaf, None] = {}
        """These leaves were read by hand since the last pass, and an update may yet follow."""
        self.collected: dict[TrackedLeaf, list[Any]] = {}
        """For each leaf, this holds its entries and the functions that stand for some."""
        self.cleared_at: ev.PassNumber = 0
        """This is the latest pass that a clear has followed."""
        self._observer = observer
        self._reads: list[Pending[Any]] = []
        self._zero_tests = BatchedReads(reading.are_zero, self._reads)
        self._digests = BatchedReads(read_digests, self._reads)

    def add(self, tracked: TrackedLeaf, *entry: Any) -> None:
        """Collect an event for one leaf, given as its class and its fields after `leaves`."""
        self._add_all(tracked, [entry])

    def _add_all(self, tracked: TrackedLeaf, entries: Entries) -> None:
        for entry in [entries] if callable(entries) else entries:
            collected = self.collected.setdefault(tracked, [])
            if not collected or collected[-1] != entry:
                collected.append(entry)
            if type(entry) is tuple and entry[0] is ev.GradCleared:
                self.cleared_at = self._observer.pass_count
            if len(collected) > 64:
                self.flush()

    def flush(self) -> None:
        """Put what has been collected in the event queue."""
        self._zero_tests.send()
        self._send_digests()
        collected, reads, self.collected = self.collected, tuple(self._reads), {}
        self._reads.clear()
        if collected or reads:
            self._observer.queue.later(reads, self._emit, collected, reads)

    def _send_digests(self) -> None:
        try:
            self._digests.send()
        except (MemoryError, torch.OutOfMemoryError):  # a digest that is missing shows no move
            self._observer.watch.unchecked(OUT_OF_MEMORY)

    def _emit(self, collected: dict[TrackedLeaf, list[Any]], reads: Sequence[Pending[Any]]) -> None:
        for pending in reads:
            pending.value()  # which also lets go of the samples behind a digest
        alike: dict[tuple[Entry, ...], list[TrackedLeaf]] = {}
        for tracked, entries in collected.items():
            known = [entry for item in entries for entry in (item() if callable(item) else (item,))]
            alike.setdefault(tuple(known), []).append(tracked)
        for history, group in alike.items():
            leaves = leaves_of(group)
            for kind, *fields in history:
                self._observer.emit(kind(leaves, *fields))

    def settle(self, is_new_pass: bool = False) -> None:
        """Bring the ledger up to date with every access so far, and with the leaves that have died."""
        registry = self._observer.registry
        if self.rescaled:
            self.accept_rescaling()
        if self.touched or (is_new_pass and self.awaited):
            for tracked in list(self.touched | self.awaited if is_new_pass else self.touched):
                if tracked.is_within_reach or tracked.is_shared:
                    self.touched.pop(tracked, None)
                    self._settle(tracked, is_new_pass)
        if self.collected or self._digests.tensors:
            self.flush()
        if registry.notices or registry.dead:
            registry.read_notices()
            dead, registry.dead = registry.dead, []
            for tracked in dead:
                self.touched.pop(tracked, None)
                self._settle(tracked, True)
            self.flush()
            if dead:
                copy_versions(dead)
                self._observer.emit(ev.LeavesDied(leaves_of(dead)))

    def _settle(self, tracked: TrackedLeaf, is_new_pass: bool) -> None:
        """Catch up with one leaf, which may have died since it was touched."""
        if (tensor := tracked.ref.tensor()) is None:
            if tracked.is_replaced or any(private.version(counter) != first for counter, first in tracked.counters):
                self.add(tracked, ev.WeightsMoved)
                self._note_move(tracked, tracked in self.awaited)
            if tracked.access is Access.ZERO:
                self.add(tracked, ev.GradCleared, tracked.access_site, False)
            tracked.is_replaced, tracked.counters, tracked.access = False, (), None
        elif tensor.is_leaf and not tracked.is_shared:
            self._catch_up(tracked, tensor)
        if is_new_pass and self.awaited.pop(tracked, True) is None:
            tracked.needs_digest, tracked.counters, tracked.digest_sample = True, (), 0

    def accept_rescaling(self, known: LeafGroup | None = None) -> None:
        """Take the gradients as they are after a clip or an unscaling. `known` saves looking up the tensors, where it
        has the same leaves."""
        rescaled, self.rescaled = self.rescaled, []
        group = known if known and known.tracked == rescaled else self._observer.registry.living(rescaled)
        for tracked, state in zip(group.tracked, grad_states(list(map(get_grad, group.tensors)))):
            tracked.grad_state = state

    def expect_update(self, tracked: TrackedLeaf, tensor: Tensor) -> None:
        """Prepare to notice an update by hand, as the program has read the gradient of a leaf that no optimizer
        steps."""
        self.awaited[tracked] = None
        if tracked.own_counter is None:
            tracked.own_counter = values.version_counter(tensor)
        if tracked.own_counter is not None:
            tracked.counters += ((tracked.own_counter, private.version(tracked.own_counter)),)
        # A write through NumPy, or through an alias from long ago, shows in the values alone.
        if tracked.needs_digest:
            tracked.digest, tracked.digest_sample = self._digests.add(tensor), _BY_HAND
            self._send_digests()

    def catch_up_all(self, group: LeafGroup, before_backward: bool = False) -> list[Any]:
        """Catch up with these leaves, and give their gradients. Where nothing has changed and the step is not sampled,
        this makes no call of Python code."""
        grads = list(map(get_grad, group.tensors))
        try:
            for tracked, tensor, grad in zip(group.tracked, group.tensors, grads):
                if grad is None:
                    is_same = tracked.grad_state is NO_GRAD
                else:
                    is_same = tracked.grad_state == (id(grad), getattr(grad, VERSION))
                    is_same = is_same and not (before_backward and tracked.status in _CONSUMED)
                if not is_same or tracked.version != getattr(tensor, VERSION):
                    break
            else:
                if not self._observer.schedule.sampled:
                    return grads
        except RuntimeError:  # a tensor that was made in inference mode has no version
            pass
        self._catch_up_changed(group, grads, before_backward)
        return grads

    def _catch_up_changed(self, group: LeafGroup, grads: list[Any], before_backward: bool) -> None:
        sample, states, versions = self._observer.schedule.sampled, grad_states(grads), private.versions(group.tensors)
        for tracked, tensor, grad, state, version in zip(group.tracked, group.tensors, grads, states, versions):
            # A clear through an alias raises no version, so only the values tell it from a stale gradient.
            is_suspect = before_backward and grad is not None and tracked.status in _CONSUMED
            is_due = sample and (before_backward or tracked.digest_sample != sample)
            if is_due or is_suspect or state != tracked.grad_state or version != tracked.version:
                self._catch_up(tracked, tensor, is_suspect)
        self.flush()

    def catch_up_weights(self, group: LeafGroup) -> None:
        """Report those of the leaves whose own version has risen, whatever their gradients did."""
        versions, known = private.versions(group.tensors), list(map(version_of, group.tracked))
        if versions != known:
            for tracked, tensor in group.where(map(ne, versions, known)).items():
                self._add_all(tracked, self._move(tracked, tensor))
            self.flush()

    def catch_up(self, tracked: TrackedLeaf, tensor: Tensor) -> None:
        """Catch up with one leaf, which the program is about to use again."""
        self._catch_up(tracked, tensor)
        self._send_digests()
        self._zero_tests.send()

    def before_use(self, tracked: TrackedLeaf) -> None:
        """Send the leaf's test for zeros, which has been waiting for others to join it."""
        if tracked.zero_test and tracked.zero_test.pending is None:
            self._zero_tests.send()

    def _catch_up(self, tracked: TrackedLeaf, tensor: Tensor, is_suspect: bool = False) -> None:
        """Collect the leaf's changes. `is_suspect` tells that its gradient has been used, and may have been zeroed
        through an alias since."""
        is_unused = tracked.status is GradStatus.FRESH and tracked.grad_state != NO_GRAD
        if is_unused and tracked.owner and private.version(tensor) != tracked.version:
            # Perhaps a compiled step, after which the gradient counts as consumed.
            self._add_all(tracked, self._move(tracked, tensor))
        change, move = self._grad_change(tracked, tensor, is_suspect), self._move(tracked, tensor)
        if callable(change) or callable(move):
            self._add_all(tracked, partial(_in_order, change, move))
        elif change or move:
            self._add_all(tracked, _in_order(change, move))

    def _move(self, tracked: TrackedLeaf, tensor: Tensor) -> Entries:
        """Tell whether the leaf has been written to, by its versions or else by a digest of its values."""
        sample, version, before = self._observer.schedule.sampled, private.version(tensor), tracked.digest
        has_moved = version != tracked.version or tracked.is_replaced
        for counter, first in tracked.counters:
            has_moved = has_moved or private.version(counter) != first
        tracked.needs_digest &= not has_moved
        is_comparable = not has_moved and tracked.digest_sample in (sample or _BY_HAND, _BY_HAND)
        if sample or is_comparable:
            tracked.digest = self._digests.add(tensor)
        if has_moved or tracked.digest_sample != _BY_HAND:
            tracked.digest_sample = sample
        after = tracked.digest if sample else None
        if not has_moved:
            tracked.counters = tracked.counters[-8:]
            if is_comparable and before and tracked.digest:
                return partial(self._hidden_move, tracked, before, tracked.digest, tracked in self.awaited)
            return ()
        tracked.version, tracked.is_replaced, tracked.counters = version, False, ()
        self._note_move(tracked, self.awaited.pop(tracked, True) is None)
        by_compiled_step = (
            tracked.owner is not None
            and (tracked.status is GradStatus.FRESH or self._observer.is_pass_compiled)
            and tracked.grad_state != NO_GRAD
            and (self.has_compiled_step or (tracer().has_met_compiled_code and not tracked.is_stepped))
        )
        if by_compiled_step:
            tracked.status, self._observer.updated_after = GradStatus.APPLIED, self._observer.pass_count
            self._observer.watch.unchecked("steps inside `torch.compile` were checked for stale gradients only")
        if after is None:
            return [(ev.WeightsMoved, False, by_compiled_step)]
        return lambda: [(ev.WeightsMoved, _is_reset(tracked, after), by_compiled_step)]

    def _hidden_move(
        self, tracked: TrackedLeaf, before: ReadShare[Any], after: ReadShare[Any], was_read: bool
    ) -> Sequence[Entry]:
        """Compare two digests of a leaf whose versions showed no write."""
        if None in (before.value(), after.value()) or before.value() == after.value():
            return ()
        self._note_move(tracked, was_read)
        return [(ev.WeightsMoved, _is_reset(tracked, after), False)]

    def _note_move(self, tracked: TrackedLeaf, was_read: bool) -> None:
        if was_read:  # so it is an update by hand
            tracked.updated_at, self._observer.updated_after = tracked.used_at, self._observer.pass_count

    def _grad_change(self, tracked: TrackedLeaf, tensor: Tensor, is_suspect: bool) -> Entries:
        """Tell whether the leaf's gradient has been cleared or written to since it was last seen."""
        grad, access, old = get_grad(tensor), tracked.access, tracked.grad_state
        site, by_zero_grad = tracked.access_site if access else NOWHERE, access is Access.ZERO_GRAD
        tracked.access, tracked.grad_state = None, grad_state(grad)
        if grad is None:
            return [(ev.GradCleared, site, True, by_zero_grad)] if old != NO_GRAD else ()
        is_changed, was_cleared = tracked.grad_state != old, tracked.status is GradStatus.ZEROED
        is_written, cleared = is_changed or access in _WRITING, (ev.GradCleared, site, False, by_zero_grad)
        if old != NO_GRAD and (access is Access.ZERO or (by_zero_grad and is_changed)):
            tracked.status = GradStatus.ZEROED
            return [cleared]
        if not (is_written or is_suspect or by_zero_grad):
            return ()
        if is_written:
            self._observer.norms.forget_clips()
        otherwise = [(ev.GradWritten, site, access is Access.WRITE)] if is_written else []
        if is_written and (old == NO_GRAD or was_cleared):
            tracked.status = GradStatus.FRESH
        if old == NO_GRAD or (was_cleared and not by_zero_grad):
            return otherwise
        # Zeros that were written some other way may be a gradient, and not a clear.
        if_zero = [cleared] if by_zero_grad or access is Access.MODIFY else [cleared, (ev.GradWritten, site)]
        is_tested = tracked.tested_at == self._observer.pass_count and not by_zero_grad
        earlier, test = tracked.zero_test if is_tested else None, self._test(tracked, grad)
        return lambda: if_zero if test.value() and not (earlier and earlier.value()) else otherwise

    def _test(self, tracked: TrackedLeaf, grad: Tensor) -> ReadShare[bool]:
        tracked.zero_test, tracked.tested_at = self._zero_tests.add(grad), self._observer.pass_count
        return tracked.zero_test

    def assigned(self, tracked: TrackedLeaf, tensor: Tensor, site: Site, access: Access) -> None:
        """Report that the program has just put another tensor, or `None`, in `.grad`."""
        self._observer.norms.forget_clips()
        had_grad, grad = tracked.grad_state != NO_GRAD, get_grad(tensor)
        tracked.grad_state, tracked.access, tracked.status = grad_state(grad), None, GradStatus.FRESH
        cleared, written = (
            (ev.GradCleared, site, grad is None, access is Access.ZERO_GRAD),
            (ev.GradWritten, site, True),
        )
        if had_grad and grad is not None:
            test = self._test(tracked, grad)
            self._add_all(tracked, lambda: [cleared, written] if test.value() else [written])
        elif had_grad or grad is not None:
            self.add(tracked, *(cleared if had_grad else written))

    def start_afresh(self) -> None:
        """Take the present as it is: nothing is to be blamed on what `.grad` holds now."""
        self.touched, self.awaited, self.collected, self.rescaled = {}, {}, {}, []
        self._zero_tests = BatchedReads(reading.are_zero, self._reads)
        self._digests = BatchedReads(read_digests, self._reads)
        self._observer.emit(ev.Resumed(self._observer.registry.recount()))
        self._observer.optimizers.forget_members()
        for tracked, tensor in self._observer.registry.living().items():
            state, version = grad_state(get_grad(tensor)), private.version(tensor)
            if state != NO_GRAD or (state, version) != (tracked.grad_state, tracked.version):
                self.add(tracked, ev.GradWritten, NOWHERE)
            tracked.grad_state, tracked.version, tracked.status = state, version, GradStatus.FRESH
            tracked.access, tracked.counters, tracked.is_replaced, tracked.digest_sample = None, (), False, 0
        self.settle()


def _in_order(change: Entries, move: Entries) -> Sequence[Entry]:
    """Join a gradient's change and a move of its weights. A write comes before the update, and a clear after it."""
    changed, moved = (entries() if callable(entries) else entries for entries in (change, move))
    return [*moved, *changed] if changed and changed[0][0] is ev.GradCleared else [*changed, *moved]


def _is_reset(tracked: TrackedLeaf, digest: ReadShare[Any]) -> bool:
    """Tell whether the leaf is back at the values that it had when it was first seen."""
    return digest.value() is not None and digest.value() == tracked.leaf.first_digest


def copy_versions(everyone: Iterable[TrackedLeaf]) -> None:
    """Copy each leaf's versions for the report's table of tensors."""
    for tracked in everyone:
        tracked.leaf.version = tracked.version
        tracked.leaf.grad_version = None if tracked.grad_state == NO_GRAD else tracked.grad_state[1]

"""This module finds out what the program has done to leaves and their gradients since they were last seen.

A *leaf* is a tensor to which backward gives a `.grad`. No hook reports `p -= lr * p.grad` or `p.grad.zero_()`. So the
leaf's `_version`, and its gradient's `id` and `_version`, are compared with those in its `TrackedLeaf` record. That is
called *catching up*, and `passes.py`, `steps.py` and `accesses.py` have it done before each backward pass, optimizer's
step and access to `.grad`. The results are the events `WeightsMoved`, `GradCleared` and `GradWritten`. They are made
with empty `leaves`, which `LeafEvents` fills in, and go to the *ledger*, the history that the rules read.

A write through NumPy or an old alias raises no version, so some values are compared too. Weights get a *digest*, a hash
of some elements, on the few steps that are *sampled* for slow checks, and around an update *by hand* (one without an
optimizer). A gradient is tested for zeros if it was written to, or was used and is still there at the next pass.

An optimizer's step inside `torch.compile` runs no hooks, so it too is recognised here, by its write to the weights.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from operator import ne
from typing import TYPE_CHECKING, Any

from torch import Tensor

from gradwatch.model import events as ev
from gradwatch.model.subjects import NOWHERE, Site
from gradwatch.observe import private, values
from gradwatch.observe.private import VERSION, get_grad
from gradwatch.observe.tracing.lines import tracer
from gradwatch.observe.tracking.batched_reads import ReadShare
from gradwatch.observe.tracking.bytecode import Access
from gradwatch.observe.tracking.leaf_events import Events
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

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_WRITING = (Access.WRITE, Access.MODIFY)
_CONSUMED = (GradStatus.READ, GradStatus.APPLIED)
_BY_HAND = -1
"""As a leaf's `digest_run`, this marks a digest that was taken for an update by hand."""
_MOST_ALIASES = 8
"""Of a leaf that has not been written to, only the latest this many `.data` aliases are still followed."""


class Changes:
    """This class catches up with leaves, and remembers which of them may have changed."""

    has_compiled_step = False
    """`hooks/optimizer_hooks.py` sets this once `torch.compile` has compiled an optimizer's step."""

    def __init__(self, observer: Observer) -> None:
        self.touched: dict[TrackedLeaf, None] = {}
        """The program has fetched the `.grad` or `.data` of these leaves, and may have changed it since."""
        self.rescaled: list[TrackedLeaf] = []
        """PyTorch has just clipped or unscaled the gradients of these leaves, which is not to count as a write."""
        self.awaiting_update: dict[TrackedLeaf, None] = {}
        """The program has read the gradients of these leaves since the last pass, and an update by hand may follow."""
        self._observer = observer
        self._events = observer.leaf_events

    def settle(self, is_new_pass: bool = False) -> None:
        """Catch up with the leaves in `touched`, report the leaves that have died, and send all collected events.

        With `is_new_pass`, also take a last look at those in `awaiting_update`. Other threads' leaves are left to them.
        """
        registry = self._observer.registry
        if self.rescaled:
            self.accept_rescaling()
        for tracked in list(self.touched | self.awaiting_update if is_new_pass else self.touched):
            if tracked.is_within_reach or tracked.is_shared:
                self.touched.pop(tracked, None)
                self._settle_leaf(tracked, stop_awaiting=is_new_pass)
        if self._events.collected or self._events.digests.tensors:
            self._events.flush()
        if registry.death_notices or registry.dead:
            registry.remove_dead()
            dead, registry.dead = registry.dead, []
            for tracked in dead:
                self.touched.pop(tracked, None)
                self._settle_leaf(tracked, stop_awaiting=True)
            self._events.flush()
            if dead:
                copy_versions(dead)
                self._observer.emit(ev.LeavesDied(leaves_of(dead)))

    def _settle_leaf(self, tracked: TrackedLeaf, stop_awaiting: bool) -> None:
        """Catch up with one leaf. If it has died, its record still shows a last write or clear."""
        if (tensor := tracked.ref.tensor()) is None:
            if tracked.is_data_assigned or tracked.has_written_alias():
                self._events.add(tracked, [ev.WeightsMoved(())])
                self._note_update(tracked, was_read=tracked in self.awaiting_update)
            if tracked.access is Access.ZERO:
                self._events.add(tracked, [ev.GradCleared((), tracked.access_site, to_none=False)])
            tracked.is_data_assigned = False
            tracked.alias_versions = ()
            tracked.access = None
        elif tensor.is_leaf and not tracked.is_shared:
            self._collect_changes(tracked, tensor)
        if stop_awaiting and tracked in self.awaiting_update:
            # No version showed an update, so the next one is looked for in the values too.
            self.awaiting_update.pop(tracked, None)
            tracked.needs_digest = True
            tracked.alias_versions = ()
            tracked.digest_run = 0

    def accept_rescaling(self, at_hand: LeafGroup | None = None) -> None:
        """Remember the gradients as a clip or an unscaling has left them, without reporting a write.

        `at_hand` only saves looking up the tensors, if it happens to have the same leaves.
        """
        rescaled, self.rescaled = self.rescaled, []
        group = at_hand if at_hand and at_hand.tracked == rescaled else self._observer.registry.living(rescaled)
        for tracked, state in zip(group.tracked, grad_states(list(map(get_grad, group.tensors)))):
            tracked.grad_state = state

    def expect_update(self, tracked: TrackedLeaf, tensor: Tensor) -> None:
        """Prepare to notice an update by hand. The program is reading the gradient of a leaf that no optimizer
        steps."""
        self.awaiting_update[tracked] = None
        # The leaf's own version counter is followed like an alias's, since it outlives the leaf.
        if tracked.own_counter is None:
            tracked.own_counter = values.version_counter(tensor)
        if tracked.own_counter is not None:
            tracked.alias_versions += ((tracked.own_counter, private.version(tracked.own_counter)),)
        # A write through NumPy, or through an alias from long ago, shows in the values alone.
        if tracked.needs_digest:
            tracked.digest = self._events.digests.add(tensor)
            tracked.digest_run = _BY_HAND
            self._events.send_digests()

    def catch_up_all(self, group: LeafGroup, before_backward: bool = False) -> list[Any]:
        """Catch up with these leaves, and return their gradients.

        With `before_backward`, gradients that were used and are still there are tested for zeros. The loop is the fast
        path: if it finds nothing to do and the step is not sampled, no Python function is called.
        """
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
        run = self._observer.schedule.sampled  # 0, or the number of this run of consecutive sampled steps
        states = grad_states(grads)
        versions = private.versions(group.tensors)
        for tracked, tensor, grad, state, version in zip(group.tracked, group.tensors, grads, states, versions):
            # A clear through an alias raises no version, so only the values tell it from a stale gradient.
            may_be_zeroed = before_backward and grad is not None and tracked.status in _CONSUMED
            is_digest_due = run and (before_backward or tracked.digest_run != run)
            if is_digest_due or may_be_zeroed or state != tracked.grad_state or version != tracked.version:
                self._collect_changes(tracked, tensor, may_be_zeroed)
        self._events.flush()

    def catch_up_weights(self, group: LeafGroup) -> None:
        """Report the leaves whose own version has risen, without looking at their gradients."""
        versions = private.versions(group.tensors)
        old_versions = list(map(version_of, group.tracked))
        if versions != old_versions:
            for tracked, tensor in group.where(map(ne, versions, old_versions)).items():
                self._events.add(tracked, self._weight_events(tracked, tensor))
            self._events.flush()

    def catch_up(self, tracked: TrackedLeaf, tensor: Tensor) -> None:
        """Catch up with one leaf, and read its values at once, since the program is about to use it again."""
        self._collect_changes(tracked, tensor)
        self._events.send_digests()
        self._events.zero_tests.send()

    def before_use(self, tracked: TrackedLeaf) -> None:
        """Start the leaf's test for zeros, if that is still waiting to be batched, before the gradient can change."""
        if tracked.zero_test and tracked.zero_test.pending is None:
            self._events.zero_tests.send()

    def _collect_changes(self, tracked: TrackedLeaf, tensor: Tensor, may_be_zeroed: bool = False) -> None:
        """Collect the events for what has happened to a leaf and its gradient, and bring its record up to date.

        With `may_be_zeroed`, the gradient is tested for zeros even if nothing shows a write.
        """
        has_unused_grad = tracked.status is GradStatus.FRESH and tracked.grad_state != NO_GRAD
        if has_unused_grad and tracked.owner and private.version(tensor) != tracked.version:
            # This may be a compiled step, which has to be found while the record still shows the gradient that it used.
            self._events.add(tracked, self._weight_events(tracked, tensor))
        of_grad = self._grad_events(tracked, tensor, may_be_zeroed)
        of_weights = self._weight_events(tracked, tensor)
        if callable(of_grad) or callable(of_weights):
            self._events.add(tracked, partial(_in_order, of_grad, of_weights))
        elif of_grad or of_weights:
            self._events.add(tracked, _in_order(of_grad, of_weights))

    def _weight_events(self, tracked: TrackedLeaf, tensor: Tensor) -> Events:
        """Return a `WeightsMoved` if the leaf has been written to, judging by versions or else by digests."""
        observer = self._observer
        run = observer.schedule.sampled  # 0, or the number of this run of consecutive sampled steps
        version = private.version(tensor)
        has_moved = version != tracked.version or tracked.is_data_assigned
        for counter, first_version in tracked.alias_versions:
            has_moved = has_moved or private.version(counter) != first_version

        if not has_moved:
            tracked.alias_versions = tracked.alias_versions[-_MOST_ALIASES:]
            # A digest from an earlier run of sampled steps is out of date, since updates have come in between.
            is_by_hand = tracked.digest_run == _BY_HAND
            is_comparable = is_by_hand or (run and tracked.digest_run == run)
            old_digest = tracked.digest
            if run or is_comparable:
                tracked.digest = self._events.digests.add(tensor)
            if not is_by_hand:
                tracked.digest_run = run
            if is_comparable and old_digest and tracked.digest:
                was_read = tracked in self.awaiting_update
                return partial(self._compare_digests, tracked, old_digest, tracked.digest, was_read)
            return ()

        digest = None
        if run:
            digest = tracked.digest = self._events.digests.add(tensor)
        tracked.digest_run = run
        tracked.needs_digest = False
        tracked.version = version
        tracked.is_data_assigned = False
        tracked.alias_versions = ()
        self._note_update(tracked, was_read=tracked in self.awaiting_update)
        self.awaiting_update.pop(tracked, None)

        by_compiled_step = False
        is_unused = tracked.status is GradStatus.FRESH or observer.is_pass_compiled
        if tracked.owner is not None and is_unused and tracked.grad_state != NO_GRAD:
            # An optimizer holds the leaf and had a gradient to apply, but no step was seen.
            by_compiled_step = self.has_compiled_step or (tracer().has_met_compiled_code and not tracked.is_stepped)
        if by_compiled_step:
            tracked.status = GradStatus.APPLIED
            observer.updated_after = observer.pass_count
            observer.watch.unchecked("steps inside `torch.compile` were checked for stale gradients only")
        if digest is None:
            return [ev.WeightsMoved((), by_compiled_step=by_compiled_step)]
        return lambda: [ev.WeightsMoved((), _is_reset(tracked, digest), by_compiled_step)]

    def _compare_digests(
        self, tracked: TrackedLeaf, before: ReadShare[Any], after: ReadShare[Any], was_read: bool
    ) -> Sequence[ev.Event]:
        """Return a `WeightsMoved` if two digests differ, for a leaf whose versions showed no write."""
        if None in (before.value(), after.value()) or before.value() == after.value():
            return ()
        self._note_update(tracked, was_read)
        return [ev.WeightsMoved((), _is_reset(tracked, after))]

    def _note_update(self, tracked: TrackedLeaf, was_read: bool) -> None:
        """Count a write to the leaf as an update by hand, if its gradient `was_read` first."""
        if was_read:
            tracked.updated_at = tracked.used_at
            self._observer.updated_after = self._observer.pass_count

    def _grad_events(self, tracked: TrackedLeaf, tensor: Tensor, may_be_zeroed: bool) -> Events:
        """Return the events for a clear of, or a write to, the leaf's gradient since it was last seen."""
        grad = get_grad(tensor)
        access, tracked.access = tracked.access, None  # what the bytecode showed the latest fetch of `.grad` to be for
        old_state, tracked.grad_state = tracked.grad_state, grad_state(grad)
        had_grad = old_state != NO_GRAD
        site = tracked.access_site if access else NOWHERE
        by_zero_grad = access is Access.ZERO_GRAD
        if grad is None:
            return [ev.GradCleared((), site, to_none=True, by_zero_grad=by_zero_grad)] if had_grad else ()

        is_changed = tracked.grad_state != old_state
        cleared = ev.GradCleared((), site, to_none=False, by_zero_grad=by_zero_grad)
        if had_grad and (access is Access.ZERO or (by_zero_grad and is_changed)):
            tracked.status = GradStatus.ZEROED
            return [cleared]
        is_written = is_changed or access in _WRITING
        if not (is_written or may_be_zeroed or by_zero_grad):
            return ()

        was_zeroed = tracked.status is GradStatus.ZEROED
        written = []
        if is_written:
            self._observer.norms.forget_clips()
            written = [ev.GradWritten((), site, replaces=access is Access.WRITE)]
            if not had_grad or was_zeroed:
                tracked.status = GradStatus.FRESH
        if not had_grad or (was_zeroed and not by_zero_grad):
            return written  # there was nothing to clear

        # The values decide: it is a clear if they are all zeros, and were not so at an earlier test since this pass.
        if_zero: list[ev.Event] = [cleared]
        if not (by_zero_grad or access is Access.MODIFY):  # then the zeros may also be meant as a gradient
            if_zero.append(ev.GradWritten((), site))
        is_tested = tracked.zero_tested_at == self._observer.pass_count and not by_zero_grad
        earlier_test = tracked.zero_test if is_tested else None
        test = self._test_for_zeros(tracked, grad)
        return lambda: if_zero if test.value() and not (earlier_test and earlier_test.value()) else written

    def _test_for_zeros(self, tracked: TrackedLeaf, grad: Tensor) -> ReadShare[bool]:
        tracked.zero_test = self._events.zero_tests.add(grad)
        tracked.zero_tested_at = self._observer.pass_count
        return tracked.zero_test

    def assigned(self, tracked: TrackedLeaf, tensor: Tensor, site: Site, access: Access) -> None:
        """Report that the line `site` has just put another tensor, or `None`, in `.grad`.

        Zeros in place of an old gradient count as both a clear and a write.
        """
        self._observer.norms.forget_clips()
        had_grad = tracked.grad_state != NO_GRAD
        grad = get_grad(tensor)
        tracked.grad_state = grad_state(grad)
        tracked.access = None
        tracked.status = GradStatus.FRESH
        cleared = ev.GradCleared((), site, to_none=grad is None, by_zero_grad=access is Access.ZERO_GRAD)
        written = ev.GradWritten((), site, replaces=True)
        if had_grad and grad is not None:
            test = self._test_for_zeros(tracked, grad)
            self._events.add(tracked, lambda: [cleared, written] if test.value() else [written])
        elif had_grad:
            self._events.add(tracked, [cleared])
        elif grad is not None:
            self._events.add(tracked, [written])

    def start_afresh(self) -> None:
        """Accept all leaves as they are, after a pause or an interruption has left a gap in what was observed.

        Each gradient that exists, and each leaf that has changed, is reported as written by an unknown line, so that no
        rule blames the program for it.
        """
        self.touched, self.awaiting_update, self.rescaled = {}, {}, []
        self._events.discard()
        self._observer.emit(ev.Resumed(self._observer.registry.recount()))
        self._observer.optimizers.forget_members()
        for tracked, tensor in self._observer.registry.living().items():
            state = grad_state(get_grad(tensor))
            version = private.version(tensor)
            if state != NO_GRAD or state != tracked.grad_state or version != tracked.version:
                self._events.add(tracked, [ev.GradWritten((), NOWHERE)])
            tracked.grad_state = state
            tracked.version = version
            tracked.status = GradStatus.FRESH
            tracked.access = None
            tracked.alias_versions = ()
            tracked.is_data_assigned = False
            tracked.digest_run = 0
        self.settle()


def _in_order(of_grad: Events, of_weights: Events) -> Sequence[ev.Event]:
    """Join a leaf's events in their likely order: a write to `.grad` before the update, and a clear after it."""
    grad_events = of_grad() if callable(of_grad) else of_grad
    weight_events = of_weights() if callable(of_weights) else of_weights
    if grad_events and type(grad_events[0]) is ev.GradCleared:
        return [*weight_events, *grad_events]
    return [*grad_events, *weight_events]


def _is_reset(tracked: TrackedLeaf, digest: ReadShare[Any]) -> bool:
    """Return whether the leaf is back at the values that it had when it was first seen."""
    return digest.value() is not None and digest.value() == tracked.leaf.first_digest


def copy_versions(records: Iterable[TrackedLeaf]) -> None:
    """Copy the version of each leaf and of its gradient to its `Leaf`, for the report's table of tensors."""
    for tracked in records:
        tracked.leaf.version = tracked.version
        tracked.leaf.grad_version = None if tracked.grad_state == NO_GRAD else tracked.grad_state[1]

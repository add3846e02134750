"""Decides when a loop is plain enough for a routine to follow it."""

from __future__ import annotations

import torch

from gradwatch.observe import devices
from gradwatch.observe.probes.probe import ProbeContext
from gradwatch.observe.tracking.leaves import NO_GRAD, Status, grad_state_of, status_of
from gradwatch.observe.tracking.optimizers import TrackedOptimizer, listed_in
from gradwatch.observe.tracking.passes import Passes
from gradwatch.observe.tracking.routine import CALLS_PER_STEP, Routine
from gradwatch.observe.tracking.running import SiteState
from gradwatch.observe.tracking.steps import Steps

_SHORTEST = 2
"""A routine of fewer passes costs more than it saves."""
_FREE_TRIES, _LONGEST_WAIT = 4, 128


class Routines:
    def __init__(self, context: ProbeContext, passes: Passes, steps: Steps) -> None:
        self.current: Routine | None = None
        self.due_at = 0
        """The pass after which to try again. A loop that does more than a routine knows is tried ever less often."""
        self._context, self._passes, self._steps = context, passes, steps
        self._tries = 0

    def start(self, optimizer: torch.optim.Optimizer) -> Routine | None:
        """The optimizer's step has just ended."""
        context, state = self._context, self._passes.latest
        if context.schedule.sampled:
            return None
        self.due_at = context.passes + min(2 ** max(self._tries - _FREE_TRIES, 0), _LONGEST_WAIT)
        self._tries += self._tries < _FREE_TRIES + _LONGEST_WAIT.bit_length()
        record = context.optimizers.by_id.get(id(optimizer))
        if not (state and state.known and record) or context.probes.active or context.probes.of_pass:
            return None
        length = min(
            context.schedule.ordinary_passes(state.due),
            context.listener.unheard_passes(),
            context.probes.due_at - context.passes - 1,
        )
        if length >= _SHORTEST and self._is_settled() and self._is_plain(optimizer, record, state):
            self.current = Routine(context, self._passes, self._steps, optimizer, state, state.known, length)
        return self.current

    def end(self) -> None:
        if routine := self.current:
            routine.end()
            self.current = None
            if routine.replayed >= _SHORTEST * CALLS_PER_STEP:
                self._tries = self.due_at = 0

    def _is_settled(self) -> bool:
        """Is nothing under way, or waiting to be put down?"""
        context, passes = self._context, self._passes
        changes, finite, registry = context.changes, context.finite, context.registry
        return not any(
            (
                *(changes.touched, changes.queue, changes.awaited, changes.rescaled, changes.on_clear),
                *(changes.zero_tests.waiting, changes.zero_tests.in_doubt),
                *(finite.waiting, finite.losses, finite.skips, finite.norms.waiting),
                *(registry.notices, registry.dead, registry.fresh, context.optimizers.unread),
                *(passes.by_thread, self._steps.by_thread),
            )
        )

    def _is_plain(self, optimizer: torch.optim.Optimizer, record: TrackedOptimizer, state: SiteState) -> bool:
        """Has one of PyTorch's optimizers just applied one pass to all its tensors, and to no others, on the CPU?"""
        context = self._context
        if context.is_scoped or context.scaled or context.is_pass_compiled or self._passes.replicas.reducers:
            return False
        if not (record.is_pytorchs and record.listing) or record.has_unseen_writes or record.passes != context.passes:
            return False
        if any(one.replaced_rate is not None for one in context.schedulers.of(optimizer)):
            return False  # each update then reads every group's rate
        if state.has_escaped or set(record.tracked) != set(state.tracked or ()):
            return False
        if set(map(status_of, record.tracked)) != {Status.APPLIED} or NO_GRAD in map(grad_state_of, record.tracked):
            return False
        return all(map(devices.is_host, listed_in(optimizer)))

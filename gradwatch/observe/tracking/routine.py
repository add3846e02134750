"""Follows a loop that only repeats itself: a clear, a backward pass and a step, all on one optimizer's tensors.

Between PyTorch's operations our code runs from a cold cache, at several times its usual cost. So a routine only checks
that each call is as expected, against one snapshot of the tensors, and notes it down. Any other call ends the routine,
as does a check that fails. The ledger then gets the very events that it would have got, the rest of the observer is
left as if it had followed every call, and the call in question goes the usual way.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from itertools import repeat
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from gradwatch.model import events as ev
from gradwatch.model.errors import own_failure
from gradwatch.observe import private, values
from gradwatch.observe.naming.sites import site_of
from gradwatch.observe.patching import unseen
from gradwatch.observe.private import get_grad, version_of_tensor, without_torch_function
from gradwatch.observe.probes.probe import ProbeContext
from gradwatch.observe.tracking.known_graph import KnownGraph
from gradwatch.observe.tracking.leaves import NO_GRAD, Status, set_all, set_each, version_of
from gradwatch.observe.tracking.optimizers import rate_of
from gradwatch.observe.tracking.passes import Passes
from gradwatch.observe.tracking.running import Call, Running, SiteState, mode_of
from gradwatch.observe.tracking.steps import OpenStep, Steps

CALLS_PER_STEP = 5
_CLEAR, _PASS_BEGINS, _PASS_ENDS, _STEP_BEGINS, _STEP_ENDS = range(CALLS_PER_STEP)
_PLAIN_BACKWARD = False, False, ()
"""The engine's `keep_graph`, `create_graph` and `inputs`."""
_requires_grad = attrgetter("requires_grad")


class Routine:
    """The methods that hooks call tell whether the call was as expected, which one that raises was not.

    They take no lock. A call counts once it is appended to `_calls`, which `end` takes away, and they change nothing
    else that the observer knows. Outside a backward pass they hold no tensor.
    """

    def __init__(
        self,
        context: ProbeContext,
        passes: Passes,
        steps: Steps,
        optimizer: torch.optim.Optimizer,
        state: SiteState,
        known: KnownGraph,
        length: int,
    ) -> None:
        """It starts as a step ends, and lasts for at most `length` passes."""
        self._context, self._passes, self._steps, self._registry = context, passes, steps, context.registry
        self._record = record = context.optimizers.by_id[id(optimizer)]
        self._state, self._known = state, known
        self._thread, self._most_calls = threading.get_ident(), length * CALLS_PER_STEP
        self._ids = [one.leaf.id for one in record.tracked]
        self._versions: list[int] = list(map(version_of, record.tracked))
        self._pace = context.schedulers.pace_of(optimizer) if context.schedulers.by_id else None
        self._is_joinable = values.is_joinable(self._tensors())
        self._made_until = passes.made_until
        self._pass: Any = None
        self._step_frame = 0
        self._noted: list[Any] = []
        self._calls: Any = self._noted
        self.replayed = 0
        self.running: Running | None = None
        """The pass that was under way when it ended."""

    def _tensors(self) -> list[Tensor]:
        """Raises if the optimizer has died, or has others now."""
        listed: list[Tensor] = []
        for group in self._record().param_groups:  # type: ignore[union-attr]
            listed += group["params"]
        if list(map(id, listed)) != self._ids or self._registry.notices:
            raise LookupError
        return listed

    @unseen
    def clears(self, args: Sequence[Any], kwargs: dict[str, Any], frame: FrameType) -> bool:
        try:
            if len(self._calls) % CALLS_PER_STEP != _CLEAR or args[-1] is not self._record() or not self._tensors():
                return False
            if kwargs and kwargs != {"set_to_none": True}:
                return False
            site = site_of(frame)
            self._calls.append(site)
        except own_failure():
            return False
        return True

    @unseen
    def begins_pass(self, outputs: Sequence[Any], args: Sequence[Any], frame: FrameType) -> bool:
        try:
            count, made_until = len(self._calls), private.next_sequence_number()
            if count % CALLS_PER_STEP != _PASS_BEGINS or count > self._most_calls or args[1:4] != _PLAIN_BACKWARD:
                return False
            with without_torch_function():
                loss, tensors = outputs[0], self._tensors()
                is_expected = (
                    self._known.is_like(outputs, made_until - self._made_until, self._registry)
                    and type(loss) is Tensor
                    and loss.is_cpu
                    and not (loss.ndim or self._passes.is_hooked or private.is_intercepted())
                    and list(map(version_of_tensor, tensors)) == self._versions
                    and False not in map(mode_of, self._record.tracked)
                    and site_of(frame) == self._known.shape.site
                    and math.isfinite(number := loss.item())
                )
            if not is_expected:
                return False
            self._pass, self._made_until = (outputs, frame, tensors), made_until
            self._calls.append((number, made_until))
        except own_failure():
            return False
        return True

    @unseen
    def ends_pass(self) -> bool:
        try:
            with without_torch_function():
                grads = list(map(get_grad, self._pass[2]))
                states = list(map(complex, map(id, grads), map(version_of_tensor, grads)))
                if self._known.unreached and self._known.has_missed():
                    return False
            self._calls.append(states)
        except own_failure():
            return False
        self._pass = None
        return True

    @unseen
    def begins_step(self, args: Sequence[Any], kwargs: dict[str, Any], frame: FrameType) -> bool:
        try:
            optimizer = args[-1]
            if len(self._calls) % CALLS_PER_STEP != _STEP_BEGINS or optimizer is not self._record() or kwargs:
                return False
            with without_torch_function():
                tensors = self._tensors()
                grads: list[Any] = list(map(get_grad, tensors))
                if not (
                    list(map(complex, map(id, grads), map(version_of_tensor, grads))) == self._calls[-1]
                    and list(map(version_of_tensor, tensors)) == self._versions
                    and all(map(_requires_grad, tensors))
                    and not (hasattr(optimizer, "found_inf") or private.is_intercepted())
                    and (rate := rate_of(args[-1]))
                ):
                    return False
                totals = [values.joined_square(grads)] if self._is_joinable else self._context.finite.totals(grads)
            if not math.isfinite(sum(totals)):
                return False
            self._step_frame, noted = id(frame), (site_of(frame), rate, totals)
            self._calls.append(noted)
        except own_failure():
            return False
        return True

    @unseen
    def ends_step(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> bool:
        try:
            if len(self._calls) % CALLS_PER_STEP != _STEP_ENDS or id(frame) != self._step_frame:
                return False
            with without_torch_function():
                tensors = self._tensors()
                grads = list(map(get_grad, tensors))
                if list(map(complex, map(id, grads), map(version_of_tensor, grads))) != self._calls[-2]:
                    return False
                if self._pace and rate_of(optimizer) != self._calls[-1][1]:
                    return False
                versions = list(map(version_of_tensor, tensors))
            self._calls.append(versions)
        except own_failure():
            return False
        self._versions = versions
        return True

    def end(self) -> None:
        """If an exception cuts it off, call it again. It reads no gradient, so any thread may call it."""
        self._calls, noted, tracked = None, self._noted, self._record.tracked
        self._replay()
        stage, count = len(noted) % CALLS_PER_STEP, len(noted[_PASS_BEGINS::CALLS_PER_STEP])
        if versions := noted[_STEP_ENDS::CALLS_PER_STEP]:
            set_each(tracked, "version", versions[-1])
        if stage in (_PASS_BEGINS, _PASS_ENDS):
            set_each(tracked, "grad_state", repeat(NO_GRAD))
        elif count:
            set_each(tracked, "grad_state", noted[_PASS_ENDS::CALLS_PER_STEP][-1])
        if stage == _STEP_BEGINS:
            set_all(tracked, "status", Status.FRESH)
        elif stage == _STEP_ENDS:
            step = OpenStep(self._record, noted[-1][0], self._step_frame, None, 1, tracked)
            self._steps.by_thread[self._thread] = [step]
        if count:
            call = Call(self._pass[0], False, self._pass[1], False, False) if stage == _PASS_ENDS else None
            loss = noted[_PASS_BEGINS::CALLS_PER_STEP][-1][0]
            self.running = self._passes.repeated(self._state, self._known, count, call, loss, self._thread)
        self._pass = None

    def _replay(self) -> None:
        context, record, state, emit = self._context, self._record, self._state, self._context.emit
        for noted in self._noted[self.replayed :]:
            stage = self.replayed % CALLS_PER_STEP
            self.replayed += 1
            if stage == _CLEAR:
                emit(ev.GradCleared(record.leaves, noted, True, True))
            elif stage == _PASS_BEGINS:
                context.passes += 1
                context.shapes.ends.append(noted[1])
                emit(ev.BackwardBegan(context.passes, self._known.shape.site, noted[0], False, False, state.feeds))
            elif stage == _PASS_ENDS:
                emit(ev.GradAdded(state.leaves, context.passes))
            elif stage == _STEP_BEGINS:
                site, rate, record.total = noted
                record.passes, record.steps, norm = context.passes, record.steps + 1, math.sqrt(sum(record.total))
                emit(ev.Step(record.subject, site, record.leaves, (), (), False, rate, norm, norm))
            elif self._pace:
                context.schedulers.count_update(self._pace, self._noted[self.replayed - 2][1])

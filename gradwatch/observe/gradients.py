"""Observes what the program does with `.grad` between passes and steps: fetching, setting, clipping, unscaling."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from types import FrameType

import torch
from torch import Tensor

from gradwatch.model import events as ev
from gradwatch.observe import private, values
from gradwatch.observe.access import Access, classify
from gradwatch.observe.bindings import Bindings
from gradwatch.observe.context import Context
from gradwatch.observe.passes import Passes
from gradwatch.observe.registry import Held, parameters_of
from gradwatch.observe.sites import site_of
from gradwatch.observe.tracking import Tracked

_PASSIVE = (None, Access.GLANCE, Access.BY_TORCH, Access.ZERO_GRAD, Access.IDLE_CLAMP)


class Gradients:
    def __init__(self, context: Context, passes: Passes, bindings: Bindings) -> None:
        self.scaler: weakref.ref[torch.amp.GradScaler] | None = None
        """The one whose factor may be in the gradients."""
        self._context = context
        self._passes = passes
        self._bindings = bindings

    def fetched(self, tensor: Tensor, is_none: bool, frame: FrameType) -> None:
        context, tracked = self._context, self._context.registry.find(tensor)
        access = classify(frame.f_code, frame.f_lasti)
        if tracked is None:
            if is_none and access not in (Access.BY_TORCH, Access.ZERO_GRAD):
                self._bindings.read_none(tensor, site_of(frame))
            elif not is_none and not tensor.is_leaf:
                context.emit(ev.Tapped())  # through `retain_grad`
            return
        if not tensor.is_leaf or self._passes.relays(tracked, tensor):
            return
        self.catch_up(tracked, tensor)
        if is_none or access is Access.GLANCE:
            return
        site = site_of(frame)
        if access in (Access.USE, Access.MODIFY, Access.BY_TORCH) and (running := self._passes.running):
            running.is_tapped = True
            context.emit(ev.Tapped((tracked.leaf,)))
        elif access in (Access.USE, Access.MODIFY):
            tracked.used_at, tracked.is_consumed = site, True
            context.emit(ev.Read(tracked.leaf, site))
        elif access is Access.BY_TORCH:
            context.emit(ev.Read(tracked.leaf, site, by_torch=True))
        elif access is Access.IDLE_CLAMP:
            context.emit(ev.Clipped(site, (tracked.leaf,), None, is_thrown_away=True))
        tracked.access, tracked.access_site = access, site
        self._passes.touched.add(tracked)

    def catch_up(self, tracked: Tracked, tensor: Tensor) -> None:
        """Before the program gets at `.grad` again, put down what its last access did."""
        if running := self._passes.running:
            if self._passes.relays(tracked, tensor):
                return
            self._passes.deposit(running, [tracked])
        is_changed = tracked.has_new_grad(tensor) or private.version(tensor) != tracked.leaf.version
        if is_changed or tracked.access not in _PASSIVE:
            tracked.catch_up(tensor, self._context.emit, self._context.closely)

    def assigned(self, tracked: Tracked, tensor: Tensor, frame: FrameType) -> None:
        if self._passes.relays(tracked, tensor):
            return
        access = classify(frame.f_code, frame.f_lasti)
        tracked.assigned(tensor, site_of(frame), access, self._context.emit, self._context.closely)
        self._passes.touched.add(tracked)

    def _held(self, tensors: Iterable[Tensor]) -> Held:
        held = {tracked: tensor for tensor in tensors if (tracked := self._context.registry.find(tensor))}
        for tracked, tensor in held.items():
            self.catch_up(tracked, tensor)
        return held

    def clipping(self, parameters: list[Tensor], limit: float, norm: Tensor | None, frame: FrameType) -> None:
        """Without a `norm` it is by value, and `parameters` are their gradients, as their generator is spent."""
        if norm is None:
            grads = set(map(id, parameters))
            parameters = [x for x in self._context.registry.living().values() if id(private.get_grad(x)) in grads]
            if grads and not parameters:
                return
        held, closely = self._held(parameters), self._context.closely
        if not held and any(_may_take_part(parameter) for parameter in parameters):
            return
        scaler = self.scaler() if self.scaler and closely else None
        scale = None if scaler is None else values.scalar(private.scale_of(scaler))
        measured = values.scalar(norm) if closely and type(norm) is Tensor else None
        leaves = tuple(tracked.leaf for tracked in held)
        self._context.emit(
            ev.Clipped(site_of(frame), leaves, float(limit), norm is not None, False, measured, scale, len(parameters))
        )
        for tracked in held:
            tracked.is_rescaled = True

    def scaled(self, scaler: torch.amp.GradScaler, result: object) -> None:
        outputs = result if isinstance(result, list | tuple) else [result]
        nodes = [x.grad_fn for x in outputs if isinstance(x, Tensor) and x.grad_fn is not None]
        self._passes.scaled = [*self._passes.scaled[-15:], *map(private.sequence_number, nodes)]
        self.scaler = weakref.ref(scaler)

    def unscaled(self, optimizer: torch.optim.Optimizer) -> None:
        held = self._held(parameters_of(optimizer))
        self._context.emit(ev.Unscaled(tuple(tracked.leaf for tracked in held)))
        for tracked in held:
            tracked.is_rescaled = True


def _may_take_part(tensor: Tensor) -> bool:
    """Is it frozen for now, or has it a gradient that this watch did not see arrive?"""
    is_frozen = isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad
    return is_frozen or not tensor.is_leaf or private.get_grad(tensor) is not None

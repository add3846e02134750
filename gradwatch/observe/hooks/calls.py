"""Wrappers round the PyTorch functions that clear, clip and scale gradients, and that build models and optimizers.

Dynamo inlines some of them into compiled code, so they begin by asking `is_compiling`, and then do nothing.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from gradwatch.observe import devices, private
from gradwatch.observe.hooks.dispatch import DISPATCHER, FETCHES
from gradwatch.observe.naming.sites import variables
from gradwatch.observe.patching import Function, drop_own_frame, uncompiled, unseen


def noticing(notice: Callable[..., None], is_after: bool = False) -> Callable[[Function], Function]:
    """A wrapper that shows `notice` the caller's frame and the arguments, or with `is_after` the result and those."""
    notice = unseen(notice)

    def make(original: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(*args, **kwargs)
            if not is_after:
                notice(sys._getframe(1), *args, **kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                drop_own_frame(error)
                raise
            if is_after:
                notice(result, *args, **kwargs)
            return result

        return wrapper

    return make


def wrap_zero_grad(original: Function) -> Function:
    def zero_grad(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(*args, **kwargs)
        batch = None
        try:
            batch = _clearing_begins(sys._getframe(1))
            result = original(*args, **kwargs)
            if batch is not None:
                _clearing_ends(batch, sys._getframe(1))
        except BaseException as error:
            FETCHES.batch = None
            DISPATCHER.note_interruption()
            drop_own_frame(error)
            raise
        return result

    return zero_grad


@unseen
def _clearing_begins(frame: FrameType) -> list[Any] | None:
    """`None` where the clear is part of a step or a pass, and is seen some other way."""
    if FETCHES.batch is not None:
        if any([DISPATCHER.call(one, one.steps.unfinished, frame) for one in DISPATCHER.observers]):
            return None
        FETCHES.batch = None
    if private.graph_task_id() != -1 or devices.is_capturing():
        return None
    for observer in DISPATCHER.observers:
        if observer.changes.is_unsettled or not observer.context.passes:
            DISPATCHER.call(observer, observer.before_zero_grad, frame)
    batch: list[Any] = []
    FETCHES.batch = batch
    return batch


@unseen
def _clearing_ends(batch: list[Any], frame: FrameType) -> None:
    FETCHES.batch = None
    for observer in DISPATCHER.observers:
        DISPATCHER.call(observer, observer.accesses.cleared, batch, frame)


def optimizer_set_up(frame: FrameType, optimizer: torch.optim.Optimizer) -> None:
    while frame.f_back and frame.f_code.co_name == "__init__" and frame.f_back.f_code.co_name == "__init__":
        if variables(frame.f_back).get("self", optimizer) is not optimizer:
            break
        frame = frame.f_back  # past the constructors of a subclass, to the line that calls it
    for observer in DISPATCHER.observers:
        DISPATCHER.call(observer, observer.optimizer_set_up, optimizer, frame.f_back or frame)


def clipping_by_norm(frame: FrameType, parameters: Any = None, max_norm: Any = None, *rest: Any, **named: Any) -> None:
    """Only a clip with no gradient to clip is reported here. Any other goes on to group its gradients."""
    listed = [parameters] if isinstance(parameters, Tensor) else parameters
    if type(listed) in (list, tuple, set) and all(isinstance(one, Tensor) for one in listed):
        with private.without_torch_function():
            is_idle = not any(not one.is_leaf or private.get_grad(one) is not None for one in listed)
        if is_idle:
            _clipping(frame, list(listed), max_norm, rest[0] if rest else named.get("total_norm"))


def grouping(frame: FrameType, *_: Any, **__: Any) -> None:
    """Clips are often imported by name before any watch begins, so they are recognised from within."""
    if (limit := private.CLIP_LIMITS.get(frame.f_code.co_name)) and DISPATCHER.observers:
        found = frame.f_locals
        given, by_torch = found["parameters"], FETCHES.by_torch
        if not isinstance(given, list | tuple | set):  # an iterator, which the clip has just gone through
            known = (one.registry.leaves.get(key) for one in DISPATCHER.observers for key in by_torch)
            given = [tensor for tracked in known if tracked and (tensor := tracked.ref.tensor()) is not None]
            if by_torch and not given:
                return
        _clipping(frame, list(given), found[limit], found.get("total_norm"))


def _clipping(frame: FrameType, given: list[Tensor], limit: Any, norm: Tensor | None) -> None:
    for observer in () if devices.is_capturing() or FETCHES.batch is not None else DISPATCHER.observers:
        DISPATCHER.call(observer, observer.accesses.clipping, given, limit, norm, frame)


def scaled(result: Any, scaler: torch.amp.GradScaler, *_: Any, **__: Any) -> None:
    for observer in DISPATCHER.observers if scaler.is_enabled() else ():
        DISPATCHER.call(observer, observer.accesses.scaled, scaler, result)


def unscaling(_: object, scaler: torch.amp.GradScaler, optimizer: Any = None, *__: Any, **___: Any) -> None:
    for observer in DISPATCHER.observers if scaler.is_enabled() and not devices.is_capturing() else ():
        DISPATCHER.call(observer, observer.accesses.unscaling, optimizer)


def hooking(*_: Any, **__: Any) -> None:
    for observer in DISPATCHER.observers:
        observer.passes.is_hooked = True


def replica_ran(_: FrameType, ddp: nn.parallel.DistributedDataParallel, *__: Any, **___: Any) -> None:
    for observer in DISPATCHER.observers:
        DISPATCHER.call(observer, observer.passes.replicas.forward, ddp)


@uncompiled
def registering(module: nn.Module, name: str, new: Any) -> None:
    if not is_compiling():
        for observer in DISPATCHER.observers:
            DISPATCHER.call(observer, observer.registering, module, name, new, sys._getframe(1))

"""This module wraps the PyTorch functions that clear and scale gradients, and that build models and optimizers. It also
notices `Tensor.register_hook`, and each forward pass through `DistributedDataParallel`.

`install.py` puts the wrappers in place, and each passes its call on to the running observers. `torch.compile` inlines
some of them into compiled code, so they report nothing while it traces them. `noticing` makes the simple wrappers, for
other modules too. The functions from `optimizer_set_up` to `replica_ran` are callbacks for it, and `registering` is a
global hook of `nn.Module`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, MutableSequence
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling

from gradwatch.observe import devices, private
from gradwatch.observe.hooks.dispatch import DISPATCHER
from gradwatch.observe.hooks.fetches import FETCHES, IGNORED, QUIET_GRAD
from gradwatch.observe.naming.sites import variables
from gradwatch.observe.patching import Function, drop_own_frame, uncompiled, unseen


def noticing(notice: Callable[..., None], is_after: bool = False) -> Callable[[Function], Function]:
    """Return a decorator, for `Patches.wrap`, that calls `notice(frame, *args, **kwargs)` before the function, with the
    caller's frame.

    With `is_after` it calls `notice(result, *args, **kwargs)` instead, once the function has returned.
    """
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
    """Wrap the `zero_grad` of optimizers or modules, so that all its clears are reported as one event."""

    def zero_grad(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        try:
            batch = _clearing_begins(args[0] if args else None, sys._getframe(1))
            if batch is IGNORED:
                with QUIET_GRAD:  # switches off our hook on `Tensor.grad`
                    result = original(*args, **kwargs)
            else:
                result = original(*args, **kwargs)
            if batch is not None:
                FETCHES.batch = None
                optimizer = args[0] if batch is IGNORED else None
                for observer in DISPATCHER.observers:
                    DISPATCHER.call(observer, observer.accesses.cleared, batch, optimizer, sys._getframe(1))
        except BaseException as error:
            FETCHES.batch = None
            DISPATCHER.note_interruption()
            drop_own_frame(error)
            raise
        return result

    return zero_grad


@unseen
def _clearing_begins(owner: object, frame: FrameType) -> MutableSequence[Any] | None:
    """Prepare for the `zero_grad` of `owner`, and return the list in which the tensors that it touches will be
    collected.

    That is `IGNORED`, which keeps nothing, for an optimizer that has stepped, since its tensors are known. It is
    `None`, and the clear is not reported, inside a step or a backward pass, whose effect is read afterwards, and while
    a device graph is being captured.
    """
    if FETCHES.batch is not None:  # a step is running, or has raised and left this behind
        if any([DISPATCHER.call(other, other.steps.unfinished, frame) for other in DISPATCHER.observers]):
            return None
        FETCHES.batch = None
    if private.graph_task_id() != -1 or (devices.CAPTURING and devices.is_capturing()):
        return None
    is_known = QUIET_GRAD.is_allowed
    for observer in DISPATCHER.observers:
        changes = observer.changes
        has_unreported_changes = changes.touched or changes.rescaled or observer.leaf_events.collected
        if has_unreported_changes or not observer.pass_count:
            DISPATCHER.call(observer, observer.before_zero_grad, frame)
        record = observer.optimizers.by_id.get(id(owner))  # a weak reference to the optimizer
        is_known = is_known and record is not None and record() is owner and record.steps > 0
    batch = FETCHES.batch = IGNORED if is_known else []
    return batch


def optimizer_set_up(frame: FrameType, optimizer: torch.optim.Optimizer) -> None:
    """Report an optimizer that is being built or loaded, with the program's line that does so."""
    while frame.f_back and frame.f_code.co_name == "__init__" and frame.f_back.f_code.co_name == "__init__":
        if variables(frame.f_back).get("self", optimizer) is not optimizer:
            break
        frame = frame.f_back  # past the constructors of a subclass, to the line that calls it
    for observer in DISPATCHER.observers:
        DISPATCHER.call(observer, observer.optimizer_set_up, optimizer, frame.f_back or frame)


def scaled(result: Any, scaler: torch.amp.GradScaler, *_: Any, **__: Any) -> None:
    """Report a loss that `GradScaler.scale` has just multiplied."""
    if scaler.is_enabled():
        for observer in DISPATCHER.observers:
            DISPATCHER.call(observer, observer.accesses.scaled, scaler, result)


def unscaling(_: object, scaler: torch.amp.GradScaler, optimizer: Any = None, *__: Any, **___: Any) -> None:
    """Report a call of `GradScaler.unscale_` or `step`, which is about to take the scale out of the optimizer's
    gradients."""
    if scaler.is_enabled() and not devices.is_capturing():
        for observer in DISPATCHER.observers:
            DISPATCHER.call(observer, observer.accesses.unscaling, optimizer)


def hooking(*_: Any, **__: Any) -> None:
    """Note a call of `Tensor.register_hook`, through which the program may get at gradients unseen."""
    for observer in DISPATCHER.observers:
        observer.passes.is_hooked = True


def replica_ran(_: FrameType, ddp: nn.parallel.DistributedDataParallel, *__: Any, **___: Any) -> None:
    """Report a forward pass through `DistributedDataParallel`."""
    for observer in DISPATCHER.observers:
        DISPATCHER.call(observer, observer.passes.replicas.forward, ddp)


@uncompiled
def registering(module: nn.Module, name: str, new: Any) -> None:
    """Report that a module is about to get a parameter or a submodule."""
    if not is_compiling():
        for observer in DISPATCHER.observers:
            DISPATCHER.call(observer, observer.registering, module, name, new, sys._getframe(1))

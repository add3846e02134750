"""This module wraps learning-rate schedulers, `torch.load`, the `load_state_dict` methods and `Module.train`. That
serves the rules about schedulers, about resuming from a checkpoint, and about train and eval mode.

Each wrapper passes its call on to the running observers, and does nothing while `torch.compile` traces it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.optim import lr_scheduler

from gradwatch.model.errors import own_failure
from gradwatch.observe import private
from gradwatch.observe.hooks.calls import noticing
from gradwatch.observe.hooks.dispatch import DISPATCHER
from gradwatch.observe.observer import Observer
from gradwatch.observe.patching import Function, Patches, drop_own_frame, stand_in, unseen
from gradwatch.observe.tracking.optimizers import snapshot

_TRAIN = nn.Module.train.__code__
_SCHEDULER_BASES = (
    lr_scheduler.LRScheduler,
    lr_scheduler.SequentialLR,
    lr_scheduler.ChainedScheduler,
    lr_scheduler.ReduceLROnPlateau,
)
"""The constructor of every scheduler of PyTorch's is, or calls, that of one of these."""


def _reporting_to(
    handler_of: Callable[[Observer], Callable[..., None]], *, with_snapshot: bool = False
) -> Callable[[Function], Function]:
    """Return a decorator for a method. Once the method has returned, `handler_of(observer)` is called for each
    observer.

    The handler gets the caller's frame, the object, the other arguments, the result, and a snapshot of the optimizer
    from before the call. The snapshot is `None` without `with_snapshot`, or if neither the object nor its first
    argument is or has an optimizer.
    """

    @unseen
    def before(args: Any, kwargs: Any) -> Any:
        try:
            with private.without_torch_function():
                return snapshot(*args[:2], kwargs.get("optimizer"))
        except own_failure():  # a wrapper's properties may raise anything
            return None

    @unseen
    def after(frame: FrameType, args: Any, kwargs: Any, result: object, earlier: Any) -> None:
        others = (*args[1:], *kwargs.values())
        if args:
            for observer in DISPATCHER.observers:
                DISPATCHER.call(observer, handler_of(observer), frame, args[0], others, result, earlier)

    def make(original: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(*args, **kwargs)
            frame = sys._getframe(1)
            earlier = before(args, kwargs) if with_snapshot else None
            try:
                result = stand_in(frame)(original, args, kwargs)  # a scheduler's warnings name its caller's line
            except BaseException as error:
                drop_own_frame(error)  # this wrapper's
                drop_own_frame(error)  # the stand-in's
                raise
            after(frame, args, kwargs, result, earlier)
            return result

        return wrapper

    return make


def _wrap_train(original: Function) -> Function:
    def train(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and sys._getframe(1).f_code is not _TRAIN:
            _setting_mode(sys._getframe(1), args, kwargs)
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            drop_own_frame(error)
            raise

    return train


@unseen
def _setting_mode(frame: FrameType, args: Any, kwargs: Any) -> None:
    """Report the program's own call of `train()` or `eval()`, and not those that it makes on submodules."""
    while frame.f_back and frame.f_code.co_name == "train" and frame.f_code.co_varnames[1:2] == ("mode",):
        if frame.f_code is _TRAIN:
            return
        frame = frame.f_back  # past a subclass's own `train`
    mode = args[1] if len(args) > 1 else kwargs.get("mode", True)
    if args and isinstance(args[0], nn.Module):
        for observer in DISPATCHER.observers:
            DISPATCHER.call(observer, observer.modes.before_train_call, args[0], mode is not False, frame)


def _checkpoint_read(result: object, *_: Any, **__: Any) -> None:
    for observer in DISPATCHER.observers:
        DISPATCHER.call(observer, observer.loads.checkpoint_read, result, sys._getframe(1))


def install(patches: Patches) -> None:
    patches.wrap(nn.Module, "train", _wrap_train)
    patches.wrap(nn.Module, "load_state_dict", _reporting_to(lambda observer: observer.loads.module_loaded))
    patches.wrap(
        torch.optim.Optimizer,
        "load_state_dict",
        _reporting_to(lambda observer: observer.loads.optimizer_loaded, with_snapshot=True),
    )
    patches.wrap(*private.READ_CHECKPOINT, noticing(_checkpoint_read, is_after=True))
    for base in _SCHEDULER_BASES:
        patches.wrap(
            base, "__init__", _reporting_to(lambda observer: observer.schedulers.scheduler_created, with_snapshot=True)
        )
    report_step = _reporting_to(lambda observer: observer.schedulers.scheduler_stepped)
    report_load = _reporting_to(lambda observer: observer.loads.scheduler_loaded)
    for kind in vars(lr_scheduler).values():
        if isinstance(kind, type) and issubclass(kind, lr_scheduler.LRScheduler):
            if "step" in vars(kind):
                patches.wrap(kind, "step", report_step)
            if "load_state_dict" in vars(kind):
                patches.wrap(kind, "load_state_dict", report_load)

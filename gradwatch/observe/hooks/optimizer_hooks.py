"""This module holds the global hooks that run before and after every `optimizer.step()`, and report it to the
observers.

They also wrap the step's closure, because a closure runs the program's own forward and backward pass in the middle of
the step. While the optimizer's own code runs, `FETCHES.batch` keeps its last fetch of `.grad` instead of reporting it.
A step that has made such a fetch is *active*. While the program's code runs, `FETCHES.batch` is `None`.

`torch.compile` inlines the hooks, so while it traces them they only note that some step has been compiled. Such a step
is never reported, and `tracking/changes.py` infers it from the weights.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections import deque
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from gradwatch.observe import devices, private
from gradwatch.observe.hooks.dispatch import DISPATCHER
from gradwatch.observe.hooks.fetches import FETCHES, QUIET_GRAD
from gradwatch.observe.patching import Function, drop_own_frame, uncompiled, unseen
from gradwatch.observe.tracking.changes import Changes


class _Closure:
    """This wraps a step's closure, and reports its beginning and its end to the observers."""

    def __init__(self, closure: Function) -> None:
        self.__wrapped__ = closure

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    @uncompiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _closure_begins(sys._getframe(1))
        try:
            result = self.__wrapped__(*args, **kwargs)
        except BaseException as error:
            drop_own_frame(error)
            raise
        _closure_ends(sys._getframe(1))
        return result


@unseen
def _closure_begins(frame: FrameType) -> None:
    was_active = bool(FETCHES.batch)
    FETCHES.batch = None
    for observer in DISPATCHER.observers:
        DISPATCHER.call(observer, observer.steps.pause, frame, True, was_active)  # by_closure


@unseen
def _closure_ends(frame: FrameType) -> None:
    if any([DISPATCHER.call(observer, observer.after_closure, frame) for observer in DISPATCHER.observers]):
        FETCHES.batch = deque(maxlen=1)


@functools.lru_cache(maxsize=256)
def _takes_closure_first(kind: Any) -> bool:
    return list(inspect.signature(kind.step).parameters)[1:2] == ["closure"]


@private.run_while_compiling
def _note_compiled_step() -> None:
    Changes.has_compiled_step = True


@uncompiled
def before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    if is_dynamo_compiling():
        return _note_compiled_step()
    return _step_begins(optimizer, args, kwargs, sys._getframe(1))


@unseen
def _step_begins(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any, frame: FrameType) -> Any:
    """Report a step. Return new `(args, kwargs)` for it if it has a closure to wrap, and otherwise `None`."""
    if devices.CAPTURING and devices.is_capturing():
        return None
    # `args` begins with the optimizer itself.
    is_positional = len(args) > 1 and callable(args[1]) and _takes_closure_first(args[0].__class__)
    closure = args[1] if is_positional else kwargs.get("closure")
    is_running = False
    for observer in DISPATCHER.observers:
        is_running |= bool(DISPATCHER.call(observer, observer.before_step, optimizer, frame, closure is not None))
    FETCHES.batch = deque(maxlen=1) if is_running else None
    # PyTorch's own optimizers are known to fetch their gradients, so our hook on `.grad` can be switched off for them.
    is_known = is_running and type(optimizer).__module__.startswith("torch.optim.") and private.graph_task_id() == -1
    if is_known:
        QUIET_GRAD.begin()
    if closure is None or type(closure) is _Closure:
        return None
    if is_positional:
        return (args[0], _Closure(closure), *args[2:]), kwargs
    return args, {**kwargs, "closure": _Closure(closure)}


@uncompiled
def after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if is_dynamo_compiling():
        return
    QUIET_GRAD.end()
    frame = sys._getframe(1)
    was_active = bool(FETCHES.batch)
    FETCHES.batch = None
    for observer in DISPATCHER.observers:
        if DISPATCHER.call(observer, observer.steps.leave, optimizer, frame, was_active):
            FETCHES.batch = deque([None], maxlen=1)  # an outer optimizer's step goes on, and counts as active

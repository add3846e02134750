"""The global hooks round optimizer steps. Dynamo inlines them, so they begin by asking `is_compiling`."""

from __future__ import annotations

import functools
import inspect
import sys
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_compiling

from gradwatch.observe import values
from gradwatch.observe.hub import HUB
from gradwatch.observe.observer import Observer
from gradwatch.observe.patching import Function, drop_own_frame, uncompiled, unseen


class _Closure:
    """A step's closure, which tells the observers when it runs.

    It stands in while they sleep too, since a settled loop knows a call by its stack.
    """

    def __init__(self, closure: Function) -> None:
        self.__wrapped__ = closure

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    @uncompiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for observer in HUB.awake:
            HUB.call(observer, observer.before_closure, sys._getframe(1))
        try:
            result = self.__wrapped__(*args, **kwargs)
        except BaseException as error:
            drop_own_frame(error)
            raise
        for observer in HUB.awake:
            HUB.call(observer, observer.after_closure, sys._getframe(1))
        return result


@functools.lru_cache(maxsize=256)
def _takes_closure_first(kind: Any) -> bool:
    return list(inspect.signature(kind.step).parameters)[1:2] == ["closure"]


@unseen
def _closure_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if len(args) > 1 and callable(args[1]) and _takes_closure_first(args[0].__class__):
        return args[1]
    return kwargs.get("closure")


def _is_usual(observer: Observer, optimizer: torch.optim.Optimizer, frame: FrameType) -> bool:
    try:
        # An optimizer is known by its first tensor, so that one made anew on each step is the same.
        first = optimizer.param_groups[0]["params"] if optimizer.param_groups else ()
        is_usual = observer.loop.follows(frame.f_back, id(first[0]) if first else 0, optimizer)
    except Exception as error:
        HUB.give_up(observer, error)
        return True
    if is_usual and observer.listener.wants_updates and observer.loop.is_repeating:
        HUB.call(observer, observer.tell_updates)
    return is_usual


@uncompiled
def before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    return None if is_compiling() else _step_begins(optimizer, args, kwargs, sys._getframe(1))


@unseen
def _step_begins(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any, frame: FrameType) -> Any:
    closure = _closure_of(args, kwargs) if kwargs or len(args) > 1 else None
    for observer in HUB.observers:
        if closure is not None and observer.loop.is_asleep:
            observer.steps.began_unseen = observer.loop.updates, observer.context.passes
        elif (closure is not None or not _is_usual(observer, optimizer, frame)) and not values.is_capturing():
            HUB.call(observer, observer.before_step, optimizer, frame, closure is not None)
    if closure is None or type(closure) is _Closure:
        return None
    if "closure" in kwargs:
        return args, {**kwargs, "closure": _Closure(closure)}
    return (args[0], _Closure(closure), *args[2:]), kwargs


@uncompiled
def after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if not is_compiling() and (HUB.awake or kwargs or len(args) > 1):
        _step_ends(optimizer, _closure_of(args, kwargs) is not None, sys._getframe(1))


@unseen
def _step_ends(optimizer: torch.optim.Optimizer, has_closure: bool, frame: FrameType) -> None:
    for observer in () if values.is_capturing() else HUB.observers if has_closure else HUB.awake:
        if not has_closure or not _is_usual(observer, optimizer, frame):
            HUB.call(observer, observer.after_step, optimizer, frame, has_closure)

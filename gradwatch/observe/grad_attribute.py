"""Sees each fetch and assignment of `.grad`, while an observer is awake."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from torch import Tensor, nn

from gradwatch.observe import private, values
from gradwatch.observe.hub import HUB
from gradwatch.observe.observer import Observer
from gradwatch.observe.patching import drop_own_frame, stand_in, uncompiled, unseen


class GradAttribute:
    """Stands in for `Tensor.grad` while an observer is awake."""

    @uncompiled
    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if tensor is None:
            return private.GRAD  # tensor subclasses dispatch on the identity of `Tensor.grad.__get__`
        frame = sys._getframe(1)
        is_plain_leaf = type(tensor) is nn.Parameter or (type(tensor) is Tensor and _is_leaf(tensor))
        grad = private.get_grad(tensor) if is_plain_leaf else stand_in(frame)(private.get_grad, (tensor,), {})
        _fetched(tensor, grad is None, frame)
        return grad

    @uncompiled
    def __set__(self, tensor: Tensor, grad: Tensor | None) -> None:
        setting = _before_set(tensor)
        try:
            private.GRAD.__set__(tensor, grad)
        except BaseException as error:
            drop_own_frame(error)
            raise
        _after_set(setting, tensor, sys._getframe(1))

    @uncompiled
    def __delete__(self, tensor: Tensor) -> None:
        setting = _before_set(tensor)
        private.GRAD.__delete__(tensor)
        _after_set(setting, tensor, sys._getframe(1))


@unseen
def _is_leaf(tensor: Tensor) -> bool:
    with private.without_torch_function():
        return tensor.is_leaf


@unseen
def _fetched(tensor: Tensor, is_none: bool, frame: FrameType) -> None:
    for observer in HUB.awake:
        if not observer.steps.is_running() and not values.is_capturing():
            HUB.call(observer, observer.fetched, tensor, is_none, frame)


@unseen
def _before_set(tensor: Tensor) -> list[tuple[Observer, Any]]:
    awake = (observer for observer in HUB.awake if not observer.steps.is_running() and not values.is_capturing())
    setting = [(observer, tracked) for observer in awake if (tracked := observer.registry.find(tensor))]
    for observer, tracked in setting:
        HUB.call(observer, observer.gradients.catch_up, tracked, tensor)
    return setting


@unseen
def _after_set(setting: list[tuple[Observer, Any]], tensor: Tensor, frame: FrameType) -> None:
    for observer, tracked in setting:
        HUB.call(observer, observer.gradients.assigned, tracked, tensor, frame)

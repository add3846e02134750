"""This module stands in for `Tensor.grad` and `Tensor.data`, to see each fetch and assignment with its line.

That is how reads of a gradient, clears by hand and updates by hand are noticed. `fetches.py` keeps it cheap while
PyTorch's own code goes through all the gradients.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from gradwatch.model.errors import own_failure
from gradwatch.observe import devices, private
from gradwatch.observe.hooks.dispatch import DISPATCHER
from gradwatch.observe.hooks.fetches import FETCHES, QUIET_GRAD
from gradwatch.observe.naming.sites import Author, author
from gradwatch.observe.patching import drop_own_frame, stand_in, uncompiled, unseen
from gradwatch.observe.private import DATA, GRAD, get_grad
from gradwatch.observe.tracking.bytecode import Access, classify

_set_grad, _get_data = GRAD.__set__, DATA.__get__


class GradAttribute(property):
    """This descriptor passes each access to `.grad` on to PyTorch's own. It reports the access, unless `fetches.py` is
    collecting them."""

    def __init__(self) -> None:
        super().__init__(GRAD.__get__, GRAD.__set__, GRAD.__delete__, GRAD.__doc__)
        # A quiet one gives itself for `Tensor.grad`, where a torch function is looked up by these names.
        vars(self).update(__get__=GRAD.__get__, __set__=GRAD.__set__, __delete__=GRAD.__delete__)

    @uncompiled
    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if tensor is None:
            return GRAD  # tensor subclasses dispatch on the identity of `Tensor.grad.__get__`
        if (batch := FETCHES.batch) is not None:
            batch.append(tensor)
            return get_grad(tensor)
        frame = sys._getframe(1)
        is_plain_leaf = owner is Parameter or (owner is Tensor and _is_leaf(tensor))
        grad = get_grad(tensor) if is_plain_leaf else stand_in(frame)(get_grad, (tensor,), {})
        _fetched(tensor, grad is None, frame)
        return grad

    @uncompiled
    def __set__(self, tensor: Tensor, grad: Tensor | None) -> None:
        setting = _before_set(tensor, grad) if FETCHES.batch is None else None
        try:
            _set_grad(tensor, grad)
        except BaseException as error:
            drop_own_frame(error)
            raise
        if setting:
            _after_set(setting, tensor, sys._getframe(1))

    @uncompiled
    def __delete__(self, tensor: Tensor) -> None:
        setting = _before_set(tensor, None)
        GRAD.__delete__(tensor)
        _after_set(setting, tensor, sys._getframe(1))


class DataAttribute:
    """This descriptor reports the uses of `.data`, since a write through that raises no version of the tensor's.

    It leaves out those inside `zero_grad`, a clip or an optimizer's step, and the assignments of `Module.to`.
    """

    @uncompiled
    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if tensor is None:
            return DATA
        alias = _get_data(tensor)
        if FETCHES.batch is None:
            _data_used(tensor, alias, sys._getframe(1))
        return alias

    @uncompiled
    def __set__(self, tensor: Tensor, data: Tensor) -> None:
        try:
            DATA.__set__(tensor, data)
        except BaseException as error:
            drop_own_frame(error)
            raise
        if FETCHES.batch is None and sys._getframe(1).f_code is not private.MODULE_CONVERSION:
            _data_used(tensor, None, sys._getframe(1))

    @uncompiled
    def __delete__(self, tensor: Tensor) -> None:
        DATA.__delete__(tensor)


@unseen
def _is_leaf(tensor: Tensor) -> bool:
    with private.without_torch_function():
        return tensor.is_leaf


@unseen
def _fetched(tensor: Tensor, is_none: bool, frame: FrameType) -> None:
    """Report a fetch of `.grad`.

    Outside a backward pass, those by PyTorch's own code are only collected. A mere test is left out there too, unless
    it finds `None` on a tensor that is no `nn.Parameter`, which may have replaced a leaf.
    """
    try:
        access = classify(frame)
    except own_failure() as error:
        return DISPATCHER.fail(error)
    if access in (Access.BY_TORCH, Access.GLANCE) and private.graph_task_id() == -1:
        if access is Access.BY_TORCH:
            FETCHES.by_torch[id(tensor)] = None
            clip = frame.f_back if frame.f_code.co_name == "<listcomp>" else frame
            if clip and clip.f_code is private.CLIP_NORM and QUIET_GRAD.is_allowed:  # it goes on to fetch them all
                FETCHES.by_torch.update(dict.fromkeys(map(id, clip.f_locals["parameters"])))
                QUIET_GRAD.begin()
        if access is Access.BY_TORCH or not is_none or type(tensor) is not Tensor:
            return
    if not devices.is_capturing():
        for observer in DISPATCHER.observers:
            DISPATCHER.call(observer, observer.accesses.fetched, tensor, is_none, access, frame)


@unseen
def _before_set(tensor: Tensor, grad: Tensor | None) -> list[Any]:
    """Give the observers that mind an assignment to this tensor's `.grad`, each with its record of the tensor."""
    observers = () if devices.is_capturing() else DISPATCHER.observers
    return [
        (observer, found)
        for observer in observers
        if (found := DISPATCHER.call(observer, observer.accesses.before_set, tensor, grad))
    ]


@unseen
def _after_set(setting: list[Any], tensor: Tensor, frame: FrameType) -> None:
    for observer, tracked in setting:
        DISPATCHER.call(observer, observer.accesses.after_set, tracked, tensor, frame)


@unseen
def _data_used(tensor: Tensor, alias: Tensor | None, frame: FrameType) -> None:
    if private.is_in_backward() and author(frame.f_code.co_filename) is not Author.USER:
        return  # sharded training moves memory about there
    for observer in DISPATCHER.observers:
        if id(tensor) in observer.registry.leaves:
            DISPATCHER.call(observer, observer.accesses.data_used, tensor, alias)

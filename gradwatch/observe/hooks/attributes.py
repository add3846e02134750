"""This module has the descriptors that replace `Tensor.grad` and `Tensor.data` while gradwatch runs. They pass each
access on to PyTorch's own descriptors, and report it with its line to every observer's `tracking/accesses.py`.

That is how reads of a gradient, clears by hand and updates by hand are noticed. Inside `zero_grad`, a clip or an
optimizer's step, `FETCHES.batch` is not `None`. Fetches of `.grad` are then only appended to it, and assignments are
not reported. `@uncompiled` and `@unseen` keep `torch.compile` out of our code.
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
    """This descriptor replaces `Tensor.grad`. It derives from `property` so that `QUIET_GRAD` can switch its class to a
    plain one, which runs no Python."""

    def __init__(self) -> None:
        super().__init__(GRAD.__get__, GRAD.__set__, GRAD.__delete__, GRAD.__doc__)
        # As a plain property, it returns itself for `Tensor.grad`. `__torch_function__` must then still find PyTorch's
        # own `Tensor.grad.__get__` and the like on it.
        vars(self).update(__get__=GRAD.__get__, __set__=GRAD.__set__, __delete__=GRAD.__delete__)

    @uncompiled
    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if tensor is None:
            return GRAD  # tensor subclasses dispatch on the identity of `Tensor.grad.__get__`
        if (batch := FETCHES.batch) is not None:
            batch.append(tensor)
            return get_grad(tensor)
        frame = sys._getframe(1)
        # PyTorch warns of a fetch on a non-leaf, and `stand_in` makes that warning name the program's line.
        is_plain_leaf = owner is Parameter or (owner is Tensor and _is_leaf(tensor))
        grad = get_grad(tensor) if is_plain_leaf else stand_in(frame)(get_grad, (tensor,), {})
        _report_fetch(tensor, grad is None, frame)
        return grad

    @uncompiled
    def __set__(self, tensor: Tensor, grad: Tensor | None) -> None:
        followers = _before_set(tensor, grad) if FETCHES.batch is None else None
        try:
            _set_grad(tensor, grad)
        except BaseException as error:
            drop_own_frame(error)
            raise
        if followers:
            _after_set(followers, tensor, sys._getframe(1))

    @uncompiled
    def __delete__(self, tensor: Tensor) -> None:
        followers = _before_set(tensor, None)
        GRAD.__delete__(tensor)
        _after_set(followers, tensor, sys._getframe(1))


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
def _report_fetch(tensor: Tensor, is_none: bool, frame: FrameType) -> None:
    """Report a fetch of `.grad`, with its purpose as the caller's bytecode shows it.

    Outside a backward pass, two kinds are treated differently. A fetch by PyTorch's own code is only noted in
    `FETCHES.by_torch`, which the dispatcher reports later. A `GLANCE`, such as `p.grad is None`, is dropped, unless it
    finds `None` on a plain tensor, which may have replaced a leaf.
    """
    try:
        access = classify(frame)
    except own_failure() as error:
        return DISPATCHER.fail(error)
    if access in (Access.BY_TORCH, Access.METADATA) and private.graph_task_id() == -1:
        if access is Access.BY_TORCH:
            FETCHES.by_torch[id(tensor)] = None
            caller = frame.f_back if frame.f_code.co_name == "<listcomp>" else frame
            if caller and caller.f_code is private.CLIP_NORM and QUIET_GRAD.is_allowed:
                # `clip_grad_norm_` goes on to fetch every gradient, so note them all now and switch this hook off.
                FETCHES.by_torch.update(dict.fromkeys(map(id, caller.f_locals["parameters"])))
                QUIET_GRAD.begin()
            return
        if not is_none or type(tensor) is not Tensor:
            return
    if not devices.is_capturing():
        for observer in DISPATCHER.observers:
            DISPATCHER.call(observer, observer.accesses.fetched, tensor, is_none, access, frame)


@unseen
def _before_set(tensor: Tensor, grad: Tensor | None) -> list[Any]:
    """Return the observers that follow an assignment to this tensor's `.grad`, each with its record of the tensor."""
    observers = () if devices.is_capturing() else DISPATCHER.observers
    return [
        (observer, tracked)
        for observer in observers
        if (tracked := DISPATCHER.call(observer, observer.accesses.before_set, tensor, grad))
    ]


@unseen
def _after_set(followers: list[Any], tensor: Tensor, frame: FrameType) -> None:
    for observer, tracked in followers:
        DISPATCHER.call(observer, observer.accesses.after_set, tracked, tensor, frame)


@unseen
def _data_used(tensor: Tensor, alias: Tensor | None, frame: FrameType) -> None:
    """Report a use of a tracked leaf's `.data`. `alias` is the tensor that was fetched, or `None` for an assignment."""
    if private.is_in_backward() and author(frame.f_code.co_filename) is not Author.USER:
        return  # sharded training moves memory about there
    for observer in DISPATCHER.observers:
        if id(tensor) in observer.registry.leaves:
            DISPATCHER.call(observer, observer.accesses.data_used, tensor, alias)

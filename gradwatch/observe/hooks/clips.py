"""This module notices `clip_grad_norm_` and `clip_grad_value_`, and reports their tensors and limits.

Programs often import those by name before any watch begins, so patching them would be too late. It wraps two private
functions instead, which they call: the one that scales gradients by their norm, and the one that groups them by device.
`install.py` puts the wrappers in place, and both report to `tracking/accesses.py`.

A clip fetches every `.grad`, and those fetches are not reads by the program. `QUIET_GRAD` switches off our hook on
`Tensor.grad`, and `FETCHES.batch` is not `None` during `zero_grad`, an optimizer's step or the scaling in a clip.
`FETCHES.by_torch` has the `id` of each tensor whose gradient PyTorch has fetched at other times, as for a clip's norm.
The hook switches itself off at the first fetch by `clip_grad_norm_`, and whichever wrapper runs next switches it on.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gradwatch.observe import devices, private
from gradwatch.observe.hooks.dispatch import DISPATCHER
from gradwatch.observe.hooks.fetches import FETCHES, IGNORED, QUIET_GRAD
from gradwatch.observe.patching import Function, drop_own_frame, unseen

_COLLECTIONS = (list, tuple, set)


def wrap_clip_by_norm(original: Function) -> Function:
    """Wrap the function that scales gradients once their total norm is known."""

    def clip(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        is_reported = _clip_begins(sys._getframe(1), *args, **kwargs)
        try:
            if not is_reported:
                return original(*args, **kwargs)
            with QUIET_GRAD:
                return original(*args, **kwargs)
        except BaseException as error:
            drop_own_frame(error)
            raise
        finally:
            if is_reported:
                FETCHES.batch = None

    return clip


@unseen
def _clip_begins(
    frame: FrameType, /, parameters: Any = None, max_norm: Any = None, total_norm: Any = None, *_: Any, **__: Any
) -> bool:
    """Report a clip, and return whether it was reported.

    One that was given an iterator is reported later, by `_report_clip_in`. One inside an optimizer's own code is not
    reported.
    """
    if QUIET_GRAD.is_on:
        QUIET_GRAD.end()
    if isinstance(parameters, Tensor):
        tensors = [parameters]
    elif type(parameters) in _COLLECTIONS:
        tensors = list(parameters)
    else:
        return False
    if FETCHES.batch is not None or not all(map(Tensor.__instancecheck__, tensors)):
        return False
    if FETCHES.by_torch.keys() <= set(map(id, tensors)):
        FETCHES.by_torch = {}  # these were fetched for the norm, which the clip's own event covers
    if not (devices.CAPTURING and devices.is_capturing()):
        for observer in DISPATCHER.observers:
            DISPATCHER.call(observer, observer.accesses.clipping, tensors, max_norm, total_norm, frame)
    FETCHES.batch = IGNORED
    return True


def wrap_grouping(original: Function) -> Function:
    """Wrap the function with which each clip, and the norm before one, groups the gradients that it has fetched.

    This reports the clips by value, and the clips by norm that were given an iterator.
    """

    def group(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and FETCHES.batch is None:
            QUIET_GRAD.end()
            if (frame := sys._getframe(1)).f_code.co_name in private.CLIP_LIMITS:
                _report_clip_in(frame)
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            drop_own_frame(error)
            raise

    return group


@unseen
def _report_clip_in(frame: FrameType) -> None:
    """Report the clip that runs in `frame`. If it was given an iterator, its tensors are those it has just fetched."""
    variables = frame.f_locals
    by_torch = FETCHES.by_torch
    tensors = variables["parameters"]
    if not isinstance(tensors, _COLLECTIONS):
        known = (other.registry.leaves.get(key) for other in DISPATCHER.observers for key in by_torch)
        tensors = [tensor for tracked in known if tracked and (tensor := tracked.ref.tensor()) is not None]
        if by_torch and not tensors:
            return  # none of them is tracked
    limit = variables[private.CLIP_LIMITS[frame.f_code.co_name]]
    norm = variables.get("total_norm")
    if not devices.is_capturing():
        for observer in DISPATCHER.observers:
            DISPATCHER.call(observer, observer.accesses.clipping, list(tensors), limit, norm, frame)

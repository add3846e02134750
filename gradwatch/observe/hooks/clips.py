"""This module notices `clip_grad_norm_` and `clip_grad_value_`, and reports their tensors and limits.

Programs often import those by name before any watch begins, so patching them would be too late. It wraps two private
functions instead, which they call: the one that scales gradients by their norm, and the one that groups them by device.
Both wrappers report to `tracking/accesses.py`.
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

_LISTS = (list, tuple, set)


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
    """Report a clip, and tell whether it was reported.

    One that was given an iterator is reported later, by `_grouping`. One inside an optimizer's own code is not
    reported.
    """
    if QUIET_GRAD.is_on:
        QUIET_GRAD.end()
    given = [parameters] if isinstance(parameters, Tensor) else list(parameters) if type(parameters) in _LISTS else None
    if given is None or FETCHES.batch is not None or not all(map(Tensor.__instancecheck__, given)):
        return False
    if FETCHES.by_torch.keys() <= set(map(id, given)):
        FETCHES.by_torch = {}  # the clip's own event says as much
    if not (devices.CAPTURING and devices.is_capturing()):
        for observer in DISPATCHER.observers:
            DISPATCHER.call(observer, observer.accesses.clipping, given, max_norm, total_norm, frame)
    FETCHES.batch = IGNORED
    return True


def wrap_grouping(original: Function) -> Function:
    """Wrap the function with which each clip, and the norm before one, groups the gradients that it has fetched."""

    def group(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and FETCHES.batch is None:
            QUIET_GRAD.end()
            if (frame := sys._getframe(1)).f_code.co_name in private.CLIP_LIMITS:
                _grouping(frame)
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            drop_own_frame(error)
            raise

    return group


@unseen
def _grouping(frame: FrameType) -> None:
    """Report the clip that runs in `frame`. If it was given an iterator, its tensors are those it has just fetched."""
    found, by_torch = frame.f_locals, FETCHES.by_torch
    given = found["parameters"]
    if not isinstance(given, _LISTS):
        known = (other.registry.leaves.get(key) for other in DISPATCHER.observers for key in by_torch)
        given = [tensor for tracked in known if tracked and (tensor := tracked.ref.tensor()) is not None]
        if by_torch and not given:
            return
    limit, norm = found[private.CLIP_LIMITS[frame.f_code.co_name]], found.get("total_norm")
    if not devices.is_capturing():
        for observer in DISPATCHER.observers:
            DISPATCHER.call(observer, observer.accesses.clipping, list(given), limit, norm, frame)

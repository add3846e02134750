"""The wrapper round autograd's engine, which `backward` and `autograd.grad` both go through."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from torch import Tensor

from gradwatch.observe import private, values
from gradwatch.observe.hub import HUB
from gradwatch.observe.observer import Observer
from gradwatch.observe.passes import Call, Running
from gradwatch.observe.patching import Function, drop_own_frame, unseen
from gradwatch.observe.stamps import STAMPER


def _call(outputs: Any, args: tuple[Any, ...], is_compiled: bool, frame: FrameType) -> Call:
    _, retains, creates, inputs = (*args, None, None, None, None)[:4]
    return Call(outputs, inputs or (), bool(retains or creates), frame, is_compiled)


@unseen
def _before_backward(
    outputs: Any, args: tuple[Any, ...], accumulates: bool, is_compiled: bool, frame: FrameType
) -> list[tuple[Observer, Running, Call]]:
    started = []
    is_nested = private.is_in_backward()
    if is_nested or not accumulates:
        for observer in () if values.is_capturing() or private.is_in_transform() else HUB.awake:
            action = observer.nested_backward if accumulates else observer.passes.differentiated
            HUB.call(observer, action, _call(outputs, args, is_compiled, frame))
        return []
    for observer in HUB.observers:
        if not HUB.is_usual(observer, frame.f_back, outputs, True) and not values.is_capturing():
            call = _call(outputs, args, is_compiled, frame)
            if running := HUB.call(observer, observer.before_backward, call):
                started.append((observer, running, call))
                continue
        if outputs and type(loss := outputs[0]) is Tensor and not loss.ndim:
            observer.last_loss = loss.data
    return started


@unseen
def _after_backward(started: list[tuple[Observer, Running, Call]], has_failed: bool) -> None:
    STAMPER.next_generation(is_kept_on_purpose=started[0][2].keeps_graph)
    for observer, running, call in started:
        HUB.call(observer, observer.after_backward, running, call, has_failed)


def wrap_engine(original: Function) -> Function:
    def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        accumulates, is_compiled = kwargs.get("accumulate_grad", False), private.in_compiled_region() is not None
        started = _before_backward(outputs, args, accumulates, is_compiled, sys._getframe(1))
        if is_paused := STAMPER.is_on:
            STAMPER.pause()
        try:
            result = original(outputs, *args, **kwargs)
        except BaseException as error:
            for observer in HUB.observers if isinstance(error, RuntimeError) and not private.is_in_backward() else ():
                HUB.call(observer, observer.backward_failed, error, outputs, sys._getframe(1))
            if started:
                _after_backward(started, has_failed=True)
            drop_own_frame(error)
            raise
        finally:
            if is_paused:
                STAMPER.resume()
        if started:
            _after_backward(started, has_failed=False)
        return result

    return run_backward

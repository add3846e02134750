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


@unseen
def _call(outputs: Any, args: tuple[Any, ...], is_compiled: bool, frame: FrameType) -> Call:
    _, retains, creates, inputs = (*args, None, None, None, None)[:4]
    return Call(outputs, inputs or (), bool(retains or creates), frame, is_compiled)


@unseen
def _unusual(outputs: Any, frame: FrameType) -> list[Observer]:
    """The observers for which this pass is not just the next turn of a settled loop."""
    unusual = []
    for observer in HUB.observers:
        try:
            mark, observer.replicas.synced_forwards = observer.replicas.synced_forwards, 0
            if not observer.loop.follows(frame, mark, outputs):
                unusual.append(observer)
                continue
            loss = outputs[0]
            if type(loss) is Tensor and not loss.ndim:
                observer.loop.last_loss = loss.item() if loss.is_cpu else loss.data
        except Exception as error:
            HUB.give_up(observer, error)
        if observer.listener.wants_updates:
            HUB.call(observer, observer.tell_updates)
    return unusual


@unseen
def _begin(observers: list[Observer], call: Call) -> list[tuple[Observer, Running, Call]]:
    begun = [(one, HUB.call(one, one.before_backward, call)) for one in observers if not values.is_capturing()]
    return [(observer, running, call) for observer, running in begun if running]


@unseen
def _aside(call: Call, accumulates: bool) -> None:
    """A pass inside another, or `autograd.grad`."""
    for observer in () if values.is_capturing() or private.is_in_transform() else HUB.awake:
        HUB.call(observer, observer.nested_backward if accumulates else observer.passes.differentiated, call)


@unseen
def _after_backward(started: list[tuple[Observer, Running, Call]], has_failed: bool) -> None:
    STAMPER.next_generation(is_kept_on_purpose=started[0][2].keeps_graph)
    for observer, running, call in started:
        HUB.call(observer, observer.after_backward, running, call, has_failed)


def wrap_engine(original: Function) -> Function:
    def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        started, accumulates = None, kwargs.get("accumulate_grad", False)
        if accumulates and private.graph_task_id() == -1:
            if unusual := _unusual(outputs, sys._getframe(2)):
                started = _begin(unusual, _call(outputs, args, private.is_in_compiled_region(), sys._getframe(1)))
        elif HUB.awake:
            _aside(_call(outputs, args, False, sys._getframe(1)), accumulates)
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

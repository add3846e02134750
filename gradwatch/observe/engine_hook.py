"""The wrapper round autograd's engine, which `backward` and `autograd.grad` both go through."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from torch import Tensor

from gradwatch.observe import groove, private, values
from gradwatch.observe.hub import HUB
from gradwatch.observe.observer import Observer
from gradwatch.observe.passes import Call, Running
from gradwatch.observe.patching import Function, drop_own_frame, unseen
from gradwatch.observe.stamps import STAMPER

Started = list[tuple[Observer, Running, Call]]
_FRAMES_ABOVE = 2
"""From the wrapper to the caller of `torch.autograd.backward`."""


@unseen
def _unusual(outputs: Any, frame: FrameType) -> list[Observer]:
    """The observers for which this pass is not just the next turn of a settled loop."""
    unusual, HUB.in_groove = [], groove.never
    for observer in HUB.observers:
        try:
            mark, observer.replicas.synced_forwards = observer.replicas.synced_forwards, 0
            if not observer.loop.follows(frame, mark, outputs):
                unusual.append(observer)
                continue
            if type(loss := outputs[0]) is Tensor and not loss.ndim and not private.dispatch_modes():
                observer.loop.last_loss = loss.data
                if observer.loop.is_audited and not (mark or HUB.observers[1:] or observer.listener.wants_updates):
                    HUB.in_groove = observer.loop.cut_groove(frame, _FRAMES_ABOVE + 1)
        except Exception as error:
            HUB.give_up(observer, error)
        if observer.listener.wants_updates:
            HUB.call(observer, observer.tell_updates)
    return unusual


@unseen
def _begin(observers: list[Observer], outputs: Any, keeps_graph: bool, frame: FrameType, is_compiled: bool) -> Started:
    call = Call(outputs, bool(keeps_graph), frame, is_compiled)
    begun = [(one, HUB.call(one, one.before_backward, call)) for one in observers if not values.is_capturing()]
    return [(observer, running, call) for observer, running in begun if running]


@unseen
def _aside(outputs: Any, inputs: Any, accumulates: bool) -> None:
    """A pass inside another, or `autograd.grad`."""
    for observer in () if values.is_capturing() or private.is_in_transform() else HUB.awake:
        if accumulates:
            HUB.call(observer, observer.nested_backward, outputs)
        else:
            HUB.call(observer, observer.passes.differentiated, inputs or ())


@unseen
def _after_backward(started: Started, has_failed: bool) -> None:
    STAMPER.next_generation(is_kept_on_purpose=started[0][2].keeps_graph)
    for observer, running, call in started:
        HUB.call(observer, observer.after_backward, running, call, has_failed)


def wrap_engine(original: Function) -> Function:
    # These are the engine's own parameters, in its order. Through `*args, **kwargs`, a call costs 5 µs more.
    def run_backward(
        outputs: Any,
        grads: Any,
        keep_graph: bool,
        create_graph: bool,
        inputs: Any = (),
        allow_unreachable: bool = False,
        accumulate_grad: bool = False,
        **newer: Any,
    ) -> Any:
        started = is_paused = None
        if not (accumulate_grad and HUB.in_groove(outputs)):
            if accumulate_grad and private.graph_task_id() == -1:
                if unusual := _unusual(outputs, sys._getframe(_FRAMES_ABOVE)):
                    is_compiled = private.is_in_compiled_region()
                    started = _begin(unusual, outputs, keep_graph or create_graph, sys._getframe(1), is_compiled)
            elif HUB.awake:
                _aside(outputs, inputs, accumulate_grad)
            if is_paused := STAMPER.is_on:
                STAMPER.pause()
        try:
            if newer:
                result = original(
                    outputs, grads, keep_graph, create_graph, inputs, allow_unreachable, accumulate_grad, **newer
                )
            else:
                result = original(outputs, grads, keep_graph, create_graph, inputs, allow_unreachable, accumulate_grad)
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

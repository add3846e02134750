"""This module wraps the entry to autograd's engine, which `backward()` and `autograd.grad` both go through.

The observers hear of the beginning and the end of each outermost backward pass, of its error if it raises, and briefly
of nested passes and of `autograd.grad`. They do not hear of the gradients that `gradwatch.why`, `terms` or a
`torch.func` transform computes. A pass that is being captured into a device graph is only noted as unchecked.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

from gradwatch.observe import devices, private
from gradwatch.observe.graph import Graph
from gradwatch.observe.hooks.dispatch import DISPATCHER
from gradwatch.observe.hooks.fetches import FETCHES
from gradwatch.observe.observer import Observer
from gradwatch.observe.patching import Function, drop_own_frame, unseen
from gradwatch.observe.tracking.running import BackwardCall, RunningPass

Started = list[tuple[Observer, RunningPass]]


@unseen
def _begin(call: BackwardCall) -> Started:
    """Tell the observers of an outermost pass, and give those that follow it, each with its record of the pass."""
    started, batch = [], FETCHES.batch
    FETCHES.batch = None
    is_capturing = devices.CAPTURING and devices.is_capturing()
    for observer in DISPATCHER.observers:
        if is_capturing:
            DISPATCHER.call(observer, lambda observer=observer: observer.passes.captured(Graph(call.outputs)))
        elif running := DISPATCHER.call(observer, observer.before_backward, call, bool(batch)):
            started.append((observer, running))
    return started


@unseen
def _aside(outputs: Sequence[Any], inputs: Any, accumulates: bool) -> None:
    """Report a pass inside another, or a call of `autograd.grad`."""
    is_unseen = FETCHES.is_asking or devices.is_capturing() or private.is_in_transform()
    if not is_unseen:
        for observer in DISPATCHER.observers:
            if accumulates:
                DISPATCHER.call(observer, observer.nested_backward, outputs)
            else:
                DISPATCHER.call(observer, observer.passes.differentiated, inputs or ())


@unseen
def _failed(error: BaseException, outputs: Sequence[Any], frame: FrameType, started: Started) -> None:
    """Have the error explained if it is autograd's own, and end the pass for each observer."""
    is_crash = isinstance(error, RuntimeError) and not private.is_in_backward() and not FETCHES.is_asking
    if is_crash:
        for observer in DISPATCHER.observers:
            DISPATCHER.call(observer, observer.backward_failed, error, outputs, frame)
    for observer, running in started:
        DISPATCHER.call(observer, observer.passes.end, running, True)


def wrap_engine(original: Function) -> Function:
    def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        # After `outputs`, the engine takes the gradients, `keep_graph`, `create_graph`, `inputs` and two more flags.
        accumulates = kwargs.get("accumulate_grad") or args[5:6] == (True,)
        frame, inputs = sys._getframe(1), args[3] if len(args) > 3 else kwargs.get("inputs")
        started: Started = []
        if accumulates and private.graph_task_id() == -1:
            started = _begin(
                BackwardCall(outputs, any(args[1:3]), frame, private.is_in_compiled_region(), bool(inputs))
            )
        else:
            _aside(outputs, inputs, accumulates)
        try:
            result = original(outputs, *args, **kwargs)
        except BaseException as error:
            _failed(error, outputs, frame, started)
            drop_own_frame(error)
            raise
        for observer, running in started:
            DISPATCHER.call(observer, observer.passes.end, running, False)
        return result

    return run_backward

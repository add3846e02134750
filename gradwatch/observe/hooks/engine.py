"""The wrapper round autograd's engine, which `backward` and `autograd.grad` both go through."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

from gradwatch.observe import devices, private
from gradwatch.observe.graph import Graph
from gradwatch.observe.hooks.dispatch import DISPATCHER, FETCHES
from gradwatch.observe.observer import Observer
from gradwatch.observe.patching import Function, drop_own_frame, unseen
from gradwatch.observe.tracking.routine import Routine
from gradwatch.observe.tracking.running import Call, Running

Started = list[tuple[Observer, Running]]


@unseen
def _begin(call: Call) -> Started:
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
    """A pass inside another, or `autograd.grad`."""
    is_unseen = FETCHES.is_asking or devices.is_capturing() or private.is_in_transform()
    for observer in () if is_unseen else DISPATCHER.observers:
        if accumulates:
            DISPATCHER.call(observer, observer.nested_backward, outputs)
        else:
            DISPATCHER.call(observer, observer.passes.differentiated, inputs or ())


@unseen
def _failed(error: BaseException, outputs: Sequence[Any], frame: FrameType, started: Started) -> None:
    is_crash = isinstance(error, RuntimeError) and not private.is_in_backward() and not FETCHES.is_asking
    for observer in DISPATCHER.observers if is_crash else ():
        DISPATCHER.call(observer, observer.backward_failed, error, outputs, frame)
    for observer, running in started:
        DISPATCHER.call(observer, observer.passes.end, running, True)


@unseen
def _taken_over(routine: Routine) -> Started:
    """The routine has seen the pass begin, and its end is not as expected."""
    for observer in DISPATCHER.observers:
        DISPATCHER.call(observer, observer.routines.end)
    running, routine.running = routine.running, None
    return [(one, running) for one in DISPATCHER.observers if running and running in one.passes.by_thread.values()]


def wrap_engine(original: Function) -> Function:
    def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        # After `outputs`, the engine takes the gradients, `keep_graph`, `create_graph`, `inputs` and two more flags.
        accumulates = kwargs.get("accumulate_grad") or args[5:6] == (True,)
        routine, frame, is_compiled = FETCHES.routine, sys._getframe(1), private.is_in_compiled_region()
        started: Started = []
        if not (routine and accumulates and not is_compiled and routine.begins_pass(outputs, args, frame)):
            routine, inputs = None, args[3] if len(args) > 3 else kwargs.get("inputs")
            if accumulates and private.graph_task_id() == -1:
                started = _begin(Call(outputs, any(args[1:3]), frame, is_compiled, bool(inputs)))
            else:
                _aside(outputs, inputs, accumulates)
        try:
            result = original(outputs, *args, **kwargs)
        except BaseException as error:
            _failed(error, outputs, frame, _taken_over(routine) if routine else started)
            drop_own_frame(error)
            raise
        if routine and not routine.ends_pass():
            started = _taken_over(routine)
        for observer, running in started:
            DISPATCHER.call(observer, observer.passes.end, running, False)
        return result

    return run_backward

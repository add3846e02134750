"""This module wraps the entry to autograd's engine, which `backward()` and `autograd.grad` both go through.

The observers are called at the beginning and the end of each outermost backward pass. They are called once before a
nested pass, as in reentrant checkpointing, or an `autograd.grad`, unless that comes from `gradwatch.why`, `terms` or a
`torch.func` transform. A `RuntimeError` from an outermost call of either kind is passed to them to be explained. A pass
that is being captured into a CUDA graph is only noted as unchecked.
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
"""These are the observers that follow a pass, each with its record of it."""

# These are positions among the engine's arguments after `outputs`.
_KEEP_AND_CREATE_GRAPH = slice(1, 3)
_INPUTS = 3
_ACCUMULATE_GRAD = 5


@unseen
def _begin(call: BackwardCall) -> Started:
    """Report the beginning of an outermost pass to every observer."""
    started = []
    was_step_active = bool(FETCHES.batch)  # a running `optimizer.step()` has fetched a gradient
    FETCHES.batch = None
    is_capturing = devices.CAPTURING and devices.is_capturing()
    for observer in DISPATCHER.observers:
        if is_capturing:
            DISPATCHER.call(observer, lambda observer=observer: observer.passes.captured(Graph(call.outputs)))
        elif running := DISPATCHER.call(observer, observer.before_backward, call, was_step_active):
            started.append((observer, running))
    return started


@unseen
def _report_other_call(outputs: Sequence[Any], inputs: Any, accumulates: bool) -> None:
    """Report a pass inside another, which `accumulates` into `.grad`, or else a call of `autograd.grad`."""
    is_ignored = FETCHES.is_asking or devices.is_capturing() or private.is_in_transform()
    if not is_ignored:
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
        DISPATCHER.call(observer, observer.passes.end, running, True)  # has_failed


def wrap_engine(original: Function) -> Function:
    def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        accumulates = kwargs.get("accumulate_grad") or (len(args) > _ACCUMULATE_GRAD and args[_ACCUMULATE_GRAD] is True)
        inputs = args[_INPUTS] if len(args) > _INPUTS else kwargs.get("inputs")
        frame = sys._getframe(1)
        started: Started = []
        if accumulates and private.graph_task_id() == -1:
            keeps_graph = any(args[_KEEP_AND_CREATE_GRAPH])
            is_compiled = private.is_in_compiled_region()
            started = _begin(BackwardCall(outputs, keeps_graph, frame, is_compiled, has_inputs=bool(inputs)))
        else:
            _report_other_call(outputs, inputs, accumulates)
        try:
            result = original(outputs, *args, **kwargs)
        except BaseException as error:
            _failed(error, outputs, frame, started)
            drop_own_frame(error)
            raise
        for observer, running in started:
            DISPATCHER.call(observer, observer.passes.end, running, False)  # has_failed
        return result

    return run_backward

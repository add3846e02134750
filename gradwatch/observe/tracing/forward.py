"""This module holds the `TorchFunctionMode` behind a *forward trace*, the list of all tensor operations that some rules
ask for. It runs each operation unchanged, and hands it to a `Recorder`.

A mode can change what a Python function of PyTorch's computes. So during training (`probes/tracing.py`) this one is
handed only calls of PyTorch's C++ functions. The *line tracer*, a `sys.settrace` function, takes it off the stack for
every Python function that would ask about it, and reports those calls through `record_call`. `gradwatch.why` uses it as
a plain mode, since its loss trains nothing. Operations inside a backward pass or a `torch.func` transform are not
recorded.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gradwatch.model.errors import own_failure
from gradwatch.observe import private
from gradwatch.observe.patching import drop_own_frame, stand_in
from gradwatch.observe.tracing import lines
from gradwatch.observe.tracing.recorder import Recorder


def _name_of(func: Any) -> str:
    """Name an operation. Any access to `.grad` is `_grad`, and an assignment to another attribute ends in `=`."""
    name: str = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        attribute = getattr(func.__self__, "__name__", "")
        if attribute == "grad":
            return "_grad"
        return f"{attribute}=" if name == "__set__" else attribute
    return name


class RecordingMode(TorchFunctionMode):
    def __init__(self, recorder: Recorder, fail: Callable[[Exception], None], needs_tracer: bool = True) -> None:
        """Record into `recorder`, and hand our own failures to `fail`.

        With `needs_tracer`, recording ends once the line tracer has stopped, since without it a mode may change the
        last bits of a result.
        """
        super().__init__()
        self.is_finished = False
        """This is true once nothing more is recorded: the mode was abandoned or has failed, or the recorder is full."""
        self._recorder = recorder
        self._needs_tracer = needs_tracer
        self._fail = fail

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        frame = sys._getframe(1)
        try:
            result = stand_in(frame)(func, args, kwargs)  # from a frame like the caller's, so warnings name its line
        except BaseException as error:
            drop_own_frame(error)  # this method's
            drop_own_frame(error)  # the stand-in's
            raise
        if self._needs_tracer and not lines.tracer().is_installed:
            self.is_finished = True
        self._record(func, args, kwargs, result, frame)
        return result

    def record_call(self, frame: FrameType, arguments: dict[str, Any], result: object) -> None:
        """Record the call of a Python function that has run, in `frame`, while this mode was off the stack."""
        code = frame.f_code
        args = [arguments.pop(name, None) for name in code.co_varnames[: code.co_argcount]]
        if type(arguments.get("args")) is tuple:
            args += arguments.pop("args")
        self._record(code.co_name, args, arguments, result, frame)

    def abandon(self) -> None:
        self.is_finished = True

    def _record(self, function: Any, args: Any, kwargs: Any, result: object, frame: FrameType) -> None:
        if self.is_finished or private.is_in_backward() or private.is_in_transform():
            return
        was_grad_enabled = torch.is_grad_enabled()
        try:
            with private.without_torch_function():
                name = function if type(function) is str else _name_of(function)
                self._recorder.add_operation(name, args, kwargs, result, frame)
            self.is_finished |= self._recorder.is_full
        except own_failure() as error:
            self.is_finished = True
            self._fail(error)
        except BaseException:  # such as Ctrl-C, after which the trace lacks an operation
            self.is_finished = True
            with private.without_torch_function():
                torch.set_grad_enabled(was_grad_enabled)  # our `no_grad` may have been cut off as it began or ended
            raise

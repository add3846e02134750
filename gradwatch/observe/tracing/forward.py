"""This module holds the torch function mode that hears of each operation of a traced forward pass, and hands it to a
`Recorder`.

A mode can change what a Python function of PyTorch's computes. So this one is handed only calls of PyTorch's C++
functions, which it passes on with the very objects that it got. The line tracer takes it off the stack for every Python
function that would ask about it, and reports those calls through `follow_call`. `probes/tracing.py` uses the mode
during training, and `questions/why.py` for `gradwatch.why`.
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
    """Name an operation. A fetch of `.grad` is `_grad`, and an assignment to an attribute ends in `=`."""
    name: str = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        attribute = getattr(func.__self__, "__name__", "")
        return "_grad" if attribute == "grad" else f"{attribute}=" if name == "__set__" else attribute
    return name


class RecordingMode(TorchFunctionMode):
    def __init__(self, recorder: Recorder, fail: Callable[[Exception], None], needs_tracer: bool = True) -> None:
        """Record into `recorder`, and hand our own failures to `fail`.

        With `needs_tracer`, recording ends once the line tracer has stopped, since without it a mode may change the
        last bits of a result.
        """
        super().__init__()
        self.is_finished = False
        self._recorder = recorder
        self._needs_tracer = needs_tracer
        self._fail = fail

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, frame = kwargs or {}, sys._getframe(1)
        try:
            result = stand_in(frame)(func, args, kwargs)
        except BaseException as error:
            drop_own_frame(error)
            drop_own_frame(error)
            raise
        self.is_finished |= self._needs_tracer and not lines.tracer().is_listening
        self._record(func, args, kwargs, result, frame)
        return result

    def follow_call(self, frame: FrameType, arguments: dict[str, Any], result: object) -> None:
        """Record the call of a Python function that has run, in `frame`, while this mode was off the stack."""
        code = frame.f_code
        args = [arguments.pop(name, None) for name in code.co_varnames[: code.co_argcount]]
        args += arguments.pop("args", ()) if type(arguments.get("args")) is tuple else ()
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

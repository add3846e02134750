"""This module replaces attributes of PyTorch so that they can be put back, and keeps our wrappers out of sight.

They must not show in the program's tracebacks, in the lines that its warnings name, or to `torch.compile`, whose tracer
is called dynamo.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

from gradwatch.observe import private

Function = Callable[..., Any]
_F = TypeVar("_F", bound=Callable[..., Any])
_ABSENT = object()
STAND_IN = "<gradwatch>"
"""This is the name of the frames that `stand_in` makes."""


class Patches:
    """This is a set of replaced attributes, which `undo` puts back in reverse order. It leaves one that other code has
    replaced again since."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def set(self, owner: object, name: str, value: object) -> None:
        original = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)

        def restore() -> None:
            if vars(owner).get(name) is not value:
                return  # somebody has wrapped ours, which now only passes calls on
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

        self._undo.append(restore)

    def wrap(self, owner: object, name: str, make: Callable[[Any], Callable[..., Any]]) -> None:
        """Replace a function with the wrapper `make(function)`, which is marked `uncompiled` and gets the original's
        name, signature and defaults."""
        original = getattr(owner, name)
        wrapper: Any = functools.update_wrapper(uncompiled(make(original)), original)
        if not hasattr(original, "__wrapped__"):  # `inspect.getfullargspec` does not follow `__wrapped__`
            wrapper.__signature__ = inspect.signature(original)
        wrapper.__defaults__, wrapper.__kwdefaults__ = original.__defaults__, original.__kwdefaults__
        self.set(owner, name, wrapper)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


def uncompiled(function: _F) -> _F:
    """Keep dynamo from compiling this function as a frame of its own. What the function calls may be compiled, and
    dynamo may still inline it into a caller that it compiles."""
    private.hide_from_dynamo([function.__code__], callees_too=False)
    return function


def unseen(function: _F) -> _F:
    """Keep dynamo out of the function and all that it calls."""
    private.hide_from_dynamo([function.__code__], callees_too=True)
    if private.CAN_HIDE_CALLEES:
        return function

    @functools.wraps(function)
    @uncompiled
    def without_dynamo(*args: Any, **kwargs: Any) -> Any:
        compiler = private.set_compiler(None)
        try:
            return function(*args, **kwargs)
        finally:
            private.set_compiler(compiler)

    return cast(_F, without_dynamo)


@unseen
def drop_own_frame(error: BaseException) -> None:
    """Drop our frame from the traceback before a bare `raise`, so that it reads as it would without us."""
    if error.__traceback__:
        error.__traceback__ = error.__traceback__.tb_next


_CALL = (lambda function, args, kwargs: function(*args, **kwargs)).__code__


@functools.lru_cache(maxsize=4096)
def _stand_in_code(file: str, line: int) -> types.CodeType:
    code = _CALL.replace(co_filename=file, co_firstlineno=line, co_name=STAND_IN)
    private.hide_from_dynamo([code], callees_too=False)
    return code


@unseen
def stand_in(frame: types.FrameType) -> Callable[[Any, Any, Any], Any]:
    """Return a function `call(function, args, kwargs)` whose frame has the file and the line of `frame`.

    PyTorch's warnings name the line that called it. A wrapper of ours calls through this, so that they still name the
    program's.
    """
    return types.FunctionType(_stand_in_code(frame.f_code.co_filename, frame.f_lineno or 1), frame.f_globals)

"""This module holds the exceptions for bad input and for an unsupported torch, and `own_failure`, which keeps gradwatch
from catching an exception that one of the program's signal handlers has raised."""

import functools
import signal
import sys
import traceback
from itertools import pairwise
from types import FrameType
from typing import TypeVar, overload

_E = TypeVar("_E", bound=Exception)


class UnsupportedTorch(RuntimeError):
    """This version of torch lacks something that every check needs."""


class UsageError(ValueError):
    """An argument, flag or setting is wrong. The message names the bad value and says how to correct it."""


class ReportError(UsageError):
    """A file is not a report or a record that this version can read."""


@overload
def own_failure() -> tuple[type[Exception], ...]: ...


@overload
def own_failure(kind: type[_E]) -> tuple[type[_E], ...]: ...


def own_failure(kind: type[Exception] = Exception) -> tuple[type[Exception], ...]:
    """Return the exception types for `except own_failure():`, which catches any `kind` unless a signal handler raised
    it.

    Python can run a signal handler between any two instructions, even inside gradwatch. The handler's exception, such
    as the `TimeoutError` of an alarm, is meant for the program. Python evaluates an `except` clause only once there is
    an exception, so this can look at the traceback, and give an empty tuple that catches nothing.
    """
    frames = [frame for frame, _ in traceback.walk_tb(sys.exc_info()[2])]
    is_from_handler = any(_is_signal_handler(frame, caller) for caller, frame in pairwise(frames))
    return () if is_from_handler else (kind,)


def _is_signal_handler(frame: FrameType, caller: FrameType) -> bool:
    """Tell whether `frame` is one of the program's signal handlers, and not gradwatch's, that has interrupted
    `caller`."""
    if frame.f_globals.get("__name__", "").partition(".")[0] == "gradwatch":
        return False
    for handler in map(signal.getsignal, signal.valid_signals()):
        function = handler.func if isinstance(handler, functools.partial) else handler
        if frame.f_code is getattr(function, "__code__", None):
            return True
    # A handler may have uninstalled itself. It is still known by its argument, the frame that it interrupted.
    # Tuples are searched too, since the handler may take `*args`.
    arguments = (item for value in frame.f_locals.values() for item in (value if type(value) is tuple else (value,)))
    return any(argument is caller for argument in arguments)

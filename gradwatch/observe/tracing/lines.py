"""This module finds the line of Python that makes each autograd node, with a trace function as in `sys.settrace`.

As each line starts, the `Tracer` notes autograd's sequence number, and keeps the result in `spans.py`. A trace function
only listens: no operation is re-routed, and no lock of PyTorch's is involved. It runs for a few passes at a time, and
gives up on a long stretch of code that makes no node. It does not start under a debugger or a coverage tool, and stops
at compiled code. Probes can listen to it for the calls of modules and the ends of lines.

It also serves the forward trace. While that runs, our torch function mode, the *follower*, must not be seen by
PyTorch's Python functions. So the tracer takes it off the stack of modes as such a function is called, and puts it back
as the function returns.
"""

from __future__ import annotations

import functools
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, ClassVar, Protocol, TypeVar

from torch import nn

from gradwatch.model.errors import own_failure
from gradwatch.model.subjects import Site
from gradwatch.observe import private
from gradwatch.observe.naming.sites import site_of, stack
from gradwatch.observe.patching import unseen
from gradwatch.observe.private import next_sequence_number
from gradwatch.observe.tracing.code_kinds import KNOWN, Kind, classify
from gradwatch.observe.tracing.spans import Span, Spans

_T = TypeVar("_T")
_IDLE_EVENTS = 60_000
"""The tracer stops after this many trace events without a new node, unless a forward trace is running."""
_MOST_EVENTS = 2_000_000
_settrace, _gettrace = sys.settrace, sys.gettrace
_TRACE_NOTHING: Any = ().__init__  # type: ignore[misc]
"""It takes any arguments and gives `None`, without running Python."""
CAN_TRACE = isinstance(_settrace, types.BuiltinFunctionType)
"""This is false under a debugger that has put its own function there, and objects to its use."""


class Follower(Protocol):
    """This is a torch function mode that the tracer keeps out of sight of Python code."""

    def follow_call(self, frame: FrameType, arguments: dict[str, Any], result: object) -> None: ...

    def abandon(self) -> None: ...


class Tracer:
    """This class notes the line that makes each autograd node, for one thread. Other threads may only call `stop`."""

    on_failure: ClassVar[Callable[[Exception], None]] = lambda error: None
    """A trace function must not raise, since the program would get the error."""

    def __init__(self) -> None:
        self.is_on = self._is_paused = False
        self.has_met_compiled_code = False
        self.spans = Spans()
        self.events = 0
        """This counts the trace events of its whole life."""
        self.lines_since_node: deque[tuple[CodeType, int]] = deque(maxlen=256)
        """These are the lines that have run since the last node was made, among which a graph may have been cut."""
        self.outermost: deque[weakref.ref[nn.Module]] = deque(maxlen=16)
        """This holds the latest modules that were called by no other."""
        self.on_outermost: dict[object, Callable[[nn.Module, FrameType], None]] = {}
        """These functions hear of each such call, and are kept by their owners. They may stop the trace."""
        self.on_line: dict[object, Callable[[FrameType, str, object], None]] = {}
        """These functions hear of the end of each line, with the trace event that follows it, and are kept by their
        owners."""
        self.on_module: Callable[[bool, bool], None] | None = None
        """It hears of each call of a module and of its return: whether it is the outermost, and whether it returns."""
        self.mode_changes = 0
        """How often the program has changed the stack of function modes, and so has put an end to a follower."""
        self.follower: Follower | None = None
        self._thread = threading.get_ident()
        self._number = 0
        """The next node will get this sequence number, as of the latest event."""
        self._idle_until = 0
        """It stops at this count of events unless a node is made by then, and at `_stop_at` in any case."""
        self._stop_at = 0
        self._line = 0
        self._frame: FrameType | None = None
        self._modules: list[weakref.ref[nn.Module]] = []
        self._hidden: tuple[FrameType, dict[str, Any]] | None = None
        """While the follower is off the stack, this has the frame for which it is, and that frame's arguments."""
        # Each access makes a new bound method, and these are compared by identity.
        self._on_call, self._on_line, self._on_return = self._call, self._line_event, self._return
        self._after_import: Any = type("AfterImport", (), {})

    @property
    def is_listening(self) -> bool:
        """Return whether it is on, and nothing else has taken the trace function's place."""
        return self.is_on and (self._is_paused or _gettrace() is self._on_call)

    def untraced(self, function: Callable[..., _T], *args: Any) -> _T:
        """Call a long function of our own with tracing off, since it would run slowly and use up the trace's events."""
        if self._is_paused or not self.is_listening:
            return function(*args)
        try:
            self._is_paused = True
            _settrace(None)
            return function(*args)
        finally:
            was_paused, self._is_paused = self._is_paused, False
            if was_paused:
                _settrace(self._on_call)

    def start(self, frame: FrameType | None, after_imports: bool = False) -> bool:
        """Trace from `frame` on, or for longer. Return `False` where a debugger or a coverage tool is tracing, or
        inside compiled code.

        With `after_imports`, an import that is running in the frames above is left to finish first.
        """
        self._idle_until, self._stop_at = self.events + _IDLE_EVENTS, self.events + _MOST_EVENTS
        if self.is_listening:
            return True
        self.stop()
        if _gettrace() is not None or not CAN_TRACE:
            return False
        self.is_on, self._number, importing = True, next_sequence_number(), None
        for above in reversed(stack(frame)):
            kind = (KNOWN.get(id(above.f_code)) or classify(above.f_code))[0]
            if kind is Kind.IMPORT and after_imports:
                importing = above
                break
            if kind is Kind.COMPILED:
                self.has_met_compiled_code = True
                self.stop()
                return False
            if kind is Kind.LINES:
                above.f_trace, self._frame, self._line = self._on_line, above, above.f_lineno
        if importing:
            importing.f_trace = self._pause_for_import()
        else:
            _settrace(self._on_call)
        return True

    def stop(self) -> None:
        self.is_on = False
        if threading.get_ident() != self._thread:
            return  # its own thread does the rest at its next event
        self._is_paused = False
        if "__del__" in vars(self._after_import):
            del self._after_import.__del__
        if is_tracing(_gettrace()):
            _settrace(None)
        self.drop_follower()
        try:
            self.flush()
        except own_failure() as error:
            Tracer.on_failure(error)
        frame, self._frame = self._frame, None
        while frame is not None:
            if frame.f_trace is self._on_line:
                frame.f_trace = None
            frame = frame.f_back
        self._modules.clear()
        self.on_module = None

    def add_follower(self, follower: Follower) -> bool:
        """Push our function mode. Return `False` where the program has a torch function mode of its own, there is a
        follower already, the tracer is off, or this torch cannot do it."""
        if not private.HAS_FUNCTION_MODES:
            return False
        if not self.is_on or self.follower or _has_other_modes():
            return False
        self.follower = follower
        private.push_function_mode(follower)
        return True

    def drop_follower(self) -> None:
        """End the follower's recording, and pop it. While its own handler runs it is off the stack, so then it goes at
        a later call."""
        if (follower := self.follower) is not None:
            follower.abandon()
            if self._hidden or self._take_follower_off():
                self.follower = self._hidden = None

    def _take_follower_off(self) -> bool:
        count = private.function_mode_count()
        if count and private.function_mode_at(count - 1) is self.follower and not private.is_in_backward():
            private.pop_function_mode()
            return True
        return False

    def flush(self) -> None:
        """Put the nodes that were made since the last event down to the current line."""
        if self._frame is not None and (number := next_sequence_number()) != self._number:
            module = self._modules[-1] if self._modules else None
            self.spans.append(Span(self._number, number, site_of(self._frame, self._line), module))
            self._number, self._idle_until = number, self.events + _IDLE_EVENTS
            self.lines_since_node.clear()
            self.lines_since_node.append((self._frame.f_code, self._line))

    def latest_site(self) -> Site:
        """Return the site of the line that has just run."""
        return site_of(self._frame, self._line)

    def _pause_for_import(self) -> Any:
        """Let an import run untraced. The result is for the import's frame to hold as its trace function, and tracing
        resumes when that frame drops it."""
        if sys.version_info >= (3, 14):  # it crashes if the trace function is set while a frame is being freed
            _settrace(_TRACE_NOTHING)
            return self._import_ends
        _settrace(None)
        self._after_import.__del__ = functools.partial(_settrace, self._resume)  # no Python, so Ctrl-C cannot be lost
        return self._after_import()

    @unseen
    def _import_ends(self, frame: FrameType, event: str, argument: object) -> None:
        if event == "return" and _gettrace() is _TRACE_NOTHING:
            _settrace(self._on_call if self.is_on else None)

    @unseen
    def _resume(self, frame: FrameType, event: str, argument: object) -> Any:
        is_ours = threading.get_ident() == self._thread and self.is_on
        _settrace(self._on_call if is_ours else None)
        return self._call(frame, event, argument) if is_ours else None

    @unseen
    def _call(self, frame: FrameType, event: str, argument: object) -> Any:
        """Handle the call of a Python function, and return the trace function for its frame. This is the global trace
        function."""
        self.events += 1
        try:
            kind = (KNOWN.get(id(frame.f_code)) or classify(frame.f_code))[0]
            if not self.is_on or (self.events > self._idle_until and not self.follower) or self.events > self._stop_at:
                self.stop()
            elif kind is Kind.LINES:
                self.flush()
                self._frame, self._line = frame, frame.f_lineno or 0
                return self._on_line
            elif kind is not Kind.OTHER:
                return self._special_call(frame, kind)
        except RecursionError:  # the program's own call may still fit
            self.is_on = False
        except own_failure() as error:
            self._fail(error)
        except BaseException:  # Python drops a trace function that raises
            self.stop()
            raise
        return None

    def _special_call(self, frame: FrameType, kind: Kind) -> Any:
        """Handle the call of a module, of an import, or of a function that must not meet the follower."""
        if kind is Kind.MODULE_CALL:
            self.flush()
            self._modules.append(weakref.ref(frame.f_locals["self"]))
            if self.on_module:
                self.on_module(len(self._modules) == 1, False)
            if len(self._modules) == 1:
                self.outermost.append(self._modules[0])
                for notice in list(self.on_outermost.values()):
                    notice(frame.f_locals["self"], frame)
        elif kind is Kind.OVERRIDABLE and self.follower and self._take_follower_off():
            # Handed to a mode, such a function may lose arguments, or leave a fast path that rounds differently.
            self._hidden = frame, dict(frame.f_locals)
        else:
            if kind is Kind.COMPILED:
                self.has_met_compiled_code = True
                self.stop()
            elif kind is Kind.OTHER_TRACER or (kind is Kind.CHANGES_MODES and not self._hidden):
                # While the follower is off the stack, a default device's mode comes and goes around each call.
                self.mode_changes += self.follower is not None
                self.drop_follower()
            return self._pause_for_import() if kind is Kind.IMPORT and not self.follower else None
        frame.f_trace_lines = False
        return self._on_return

    @unseen
    def _return(self, frame: FrameType, event: str, result: object) -> None:
        """Handle the return of a module's call, or of a function for which the follower was taken off."""
        if event != "return" or not self.is_on:
            return
        try:
            if self._hidden and self._hidden[0] is frame and self.follower:
                (_, arguments), self._hidden = self._hidden, None
                self._put_follower_back(self.follower, frame, arguments, result)
            elif frame.f_code is private.MODULE_CALL and self._modules:
                self.flush()
                self._modules.pop()
                if self.on_module:
                    self.on_module(not self._modules, True)
        except own_failure() as error:
            self._fail(error)

    def _put_follower_back(
        self, follower: Follower, frame: FrameType, arguments: dict[str, Any], result: object
    ) -> None:
        if _has_other_modes():
            follower.abandon()
            self.follower = None
        else:
            private.push_function_mode(follower)
            follower.follow_call(frame, arguments, result)

    def _fail(self, error: Exception) -> None:
        self.stop()
        Tracer.on_failure(error)

    @unseen
    def _line_event(self, frame: FrameType, event: str, argument: object) -> None:
        """Handle a line, a return or an exception in a frame of the user's or a library's."""
        self.events += 1
        try:
            if not self.is_on or (self.events > self._idle_until and not self.follower) or self.events > self._stop_at:
                self.stop()
                frame.f_trace = None
                return
            if next_sequence_number() != self._number:
                self.flush()
            if self.on_line:
                for notice in list(self.on_line.values()):
                    notice(frame, event, argument)
            if event == "line":
                self._frame, self._line = frame, frame.f_lineno
                self.lines_since_node.append((frame.f_code, self._line))
            elif event == "return":
                caller = frame.f_back
                while caller is not None and caller.f_trace is not self._on_line:
                    caller = caller.f_back
                self._frame, self._line = caller, (caller and caller.f_lineno) or 0
        except RecursionError:
            self.is_on = False
        except own_failure() as error:
            self._fail(error)
        except BaseException:
            self.stop()
            raise


def _has_other_modes() -> bool:
    """Has the program a function mode of its own, other than that of a default device?"""
    count = private.function_mode_count()
    return count > 0 and not all(map(private.is_default_device_mode, map(private.function_mode_at, range(count))))


def is_tracing(function: object) -> bool:
    """Is this trace function one of ours?"""
    return function is _TRACE_NOTHING or isinstance(getattr(function, "__self__", None), Tracer)


_local = threading.local()
_started: list[weakref.ref[Tracer]] = []


def tracer() -> Tracer:
    """Return this thread's tracer. Both trace functions and sequence numbers belong to a thread."""
    if (own := getattr(_local, "tracer", None)) is None:
        own = _local.tracer = Tracer()
        _started[:] = [*(ref for ref in _started if ref()), weakref.ref(own)]
    return own


def stop_all() -> None:
    global _local
    for ref in _started:
        if alive := ref():
            alive.stop()
    _local = threading.local()


@unseen
def gettrace() -> Any:
    """Stand in for `sys.gettrace`, from which some programs conclude that they are being debugged."""
    return None if is_tracing(function := _gettrace()) else function


@unseen
def settrace(function: Any, /) -> None:
    """Stand in for `sys.settrace`, so that a debugger finds nothing of ours in its way."""
    tracer().stop()
    _settrace(function)

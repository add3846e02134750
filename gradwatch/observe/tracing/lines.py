"""This module holds the *line tracer*, a `sys.settrace` function that finds which line makes each autograd node.

That is how a finding can point at the line of a forward operation. Autograd gives each new node the next *sequence
number* of its thread. The `Tracer` reads that counter as each line starts, and stores the range of numbers that each
line has used as a `Span`. It changes no operation. Since it is slow, `probes/tracing.py` runs it for only a few passes
at a time, and it stops by itself after a long stretch of code that makes no node. It does not start under a debugger or
a coverage tool, stops at compiled code, and usually lets imports run untraced.

*Probes*, the observer's occasional measurements, can have it call them for each call of a module and each line. It also
tells its `ModeSlot` of the calls from which the `TorchFunctionMode` of a forward trace has to be hidden. Functions
marked `@unseen` are kept from `torch.compile`.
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
from typing import Any, ClassVar, TypeVar

from torch import nn

from gradwatch.model.errors import own_failure
from gradwatch.model.subjects import Site
from gradwatch.observe import private
from gradwatch.observe.naming.sites import site_of, stack
from gradwatch.observe.patching import unseen
from gradwatch.observe.private import next_sequence_number
from gradwatch.observe.tracing.code_kinds import KNOWN, Kind, classify
from gradwatch.observe.tracing.mode_slot import Mode, ModeSlot
from gradwatch.observe.tracing.spans import Span, Spans

_T = TypeVar("_T")
_IDLE_EVENTS = 60_000
"""The tracer stops after this many trace events without a new node, unless a forward trace is running."""
_MOST_EVENTS = 2_000_000
"""The tracer stops this many events after the latest `start`, in any case."""
_settrace, _gettrace = sys.settrace, sys.gettrace
_TRACE_NOTHING: Any = ().__init__  # type: ignore[misc]
"""This trace function does nothing. It takes any arguments and returns `None`, without running Python code."""
CAN_TRACE = isinstance(_settrace, types.BuiltinFunctionType)
"""This is false under a debugger that has put its own function there, and objects to its use."""


class Tracer:
    """This class notes the line that makes each autograd node, for one thread. Other threads may only call `stop`."""

    on_failure: ClassVar[Callable[[Exception], None]] = lambda error: None
    """This receives the tracer's own errors. A trace function must not raise, since the program would get the error."""

    def __init__(self) -> None:
        self.is_on = False
        self._is_paused = False
        """This is true inside `untraced`."""
        self.has_met_compiled_code = False
        self.spans = Spans()
        self.events = 0
        """This counts the trace events of its whole life."""
        self.lines_since_node: deque[tuple[CodeType, int]] = deque(maxlen=256)
        """These are the lines that have run since the last node was made, among which a graph may have been cut."""
        self.outermost: deque[weakref.ref[nn.Module]] = deque(maxlen=16)
        """This holds the latest modules that were called from outside any other module."""
        self.on_outermost: dict[object, Callable[[nn.Module, FrameType], None]] = {}
        """Each of these is called with such a module and the frame of its call, and may stop the tracer. The keys are
        their owners."""
        self.on_line: dict[object, Callable[[FrameType, str, object], None]] = {}
        """Each of these is called after each line, with the frame, event and argument of the trace event that follows
        it. The keys are their owners."""
        self.on_module: Callable[[bool, bool], None] | None = None
        """This is called with `is_outermost` and `is_returning` as each module is called and as it returns."""
        self.mode_slot = ModeSlot()
        self._thread = threading.get_ident()
        self._next_number = 0
        """The nodes from this sequence number on have not been given a line yet."""
        self._idle_until = 0
        """It stops at this count of events unless a node is made by then, and at `_stop_at` in any case."""
        self._stop_at = 0
        self._frame: FrameType | None = None
        self._line = 0
        """This is the line of `_frame` that is running, to which new nodes belong."""
        self._modules: list[weakref.ref[nn.Module]] = []
        """These are the modules whose calls are running, outermost first."""
        # Each access makes a new bound method, so one of each is kept, which can be compared by identity.
        self._on_call = self._call
        self._on_line = self._line_event
        self._on_return = self._return
        self._after_import: Any = type("AfterImport", (), {})
        """An instance of this class resumes tracing as it is freed. See `_pause_for_import`."""

    @property
    def is_installed(self) -> bool:
        """Return whether the tracer is on, and no other tool has replaced its trace function."""
        return self.is_on and (self._is_paused or _gettrace() is self._on_call)

    def untraced(self, function: Callable[..., _T], *args: Any) -> _T:
        """Call a long function of our own with tracing off, since it would run slowly and use up the trace's events."""
        if self._is_paused or not self.is_installed:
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
        """Trace from `frame` on, including its callers. If the tracer is already on, only renew its limits on events.

        Return `False` where a debugger or a coverage tool is tracing, or inside compiled code. With `after_imports`, an
        import that is running among the callers is left to finish first.
        """
        self._idle_until = self.events + _IDLE_EVENTS
        self._stop_at = self.events + _MOST_EVENTS
        if self.is_installed:
            return True
        self.stop()
        if _gettrace() is not None or not CAN_TRACE:
            return False
        self.is_on = True
        self._next_number = next_sequence_number()
        importing = None
        for caller in reversed(stack(frame)):  # outermost first
            kind, _ = KNOWN.get(id(caller.f_code)) or classify(caller.f_code)
            if kind is Kind.IMPORT and after_imports:
                importing = caller
                break
            if kind is Kind.COMPILED:
                self.has_met_compiled_code = True
                self.stop()
                return False
            if kind is Kind.LINES:
                caller.f_trace = self._on_line
                self._frame, self._line = caller, caller.f_lineno
        if importing:
            importing.f_trace = self._pause_for_import()
        else:
            _settrace(self._on_call)
        return True

    def stop(self) -> None:
        """Stop tracing, end any forward trace, and give the last nodes their line. The spans are kept."""
        self.is_on = False
        if threading.get_ident() != self._thread:
            return  # its own thread does the rest at its next event
        self._is_paused = False
        if "__del__" in vars(self._after_import):
            del self._after_import.__del__
        if is_tracing(_gettrace()):
            _settrace(None)
        self.mode_slot.drop()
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

    def push_mode(self, mode: Mode) -> bool:
        """Begin a forward trace with this mode, and return whether that worked. It needs the tracer to be on."""
        return self.is_on and self.mode_slot.push(mode)

    def flush(self) -> None:
        """Record the current line as the maker of the nodes that have no line yet."""
        if self._frame is not None and (number := next_sequence_number()) != self._next_number:
            module = self._modules[-1] if self._modules else None
            self.spans.append(Span(self._next_number, number, site_of(self._frame, self._line), module))
            self._next_number = number
            self._idle_until = self.events + _IDLE_EVENTS
            self.lines_since_node.clear()
            self.lines_since_node.append((self._frame.f_code, self._line))

    def latest_site(self) -> Site:
        """Return the line that has just run, with its callers."""
        return site_of(self._frame, self._line)

    def _pause_for_import(self) -> Any:
        """Let an import run untraced, and return the object that the import's frame is to hold as its `f_trace`.

        Tracing resumes when that frame is freed and drops the object, or from Python 3.14 when the frame returns.
        """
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
        """This is the global trace function for the first call after an import. It puts the usual one back."""
        is_ours = threading.get_ident() == self._thread and self.is_on
        _settrace(self._on_call if is_ours else None)
        return self._call(frame, event, argument) if is_ours else None

    @unseen
    def _call(self, frame: FrameType, event: str, argument: object) -> Any:
        """Handle the call of a Python function, and return the trace function for its frame. This is the global trace
        function."""
        self.events += 1
        try:
            kind, _ = KNOWN.get(id(frame.f_code)) or classify(frame.f_code)
            is_idle = self.events > self._idle_until and not self.mode_slot.mode
            if not self.is_on or is_idle or self.events > self._stop_at:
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
        """Handle a call that needs something other than its lines followed, and return its frame's trace function."""
        slot = self.mode_slot
        if kind is Kind.MODULE_CALL:
            self.flush()
            module = frame.f_locals["self"]
            self._modules.append(weakref.ref(module))
            if self.on_module:
                self.on_module(len(self._modules) == 1, False)
            if len(self._modules) == 1:
                self.outermost.append(self._modules[0])
                for listener in list(self.on_outermost.values()):
                    listener(module, frame)
        if kind is Kind.MODULE_CALL or (kind is Kind.OVERRIDABLE and slot.mode and slot.hide_from(frame)):
            frame.f_trace_lines = False
            return self._on_return
        if kind is Kind.IMPORT and not slot.mode:  # a mode needs the tracer, even during an import
            return self._pause_for_import()
        if kind is Kind.COMPILED:
            self.has_met_compiled_code = True
            self.stop()
        elif kind is Kind.OTHER_TRACER or (kind is Kind.CHANGES_MODES and not slot.hidden_from):
            # While ours is hidden, a default device's mode comes and goes around each call, which does no harm.
            slot.interrupt()
        return None

    @unseen
    def _return(self, frame: FrameType, event: str, result: object) -> None:
        """Handle the return of a module's call, or of a function from which the mode was hidden."""
        if event != "return" or not self.is_on:
            return
        try:
            if self.mode_slot.hidden_from is frame:
                self.mode_slot.restore(result)
            elif frame.f_code is private.MODULE_CALL and self._modules:
                self.flush()
                self._modules.pop()
                if self.on_module:
                    self.on_module(not self._modules, True)
        except own_failure() as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self.stop()
        Tracer.on_failure(error)

    @unseen
    def _line_event(self, frame: FrameType, event: str, argument: object) -> None:
        """Handle a line, a return or an exception in a frame of the user's or a library's."""
        self.events += 1
        try:
            is_idle = self.events > self._idle_until and not self.mode_slot.mode
            if not self.is_on or is_idle or self.events > self._stop_at:
                self.stop()
                frame.f_trace = None
                return
            if next_sequence_number() != self._next_number:
                self.flush()
            if self.on_line:
                for listener in list(self.on_line.values()):
                    listener(frame, event, argument)
            if event == "line":
                self._frame, self._line = frame, frame.f_lineno
                self.lines_since_node.append((frame.f_code, self._line))
            elif event == "return":  # new nodes now belong to the nearest caller whose lines are followed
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


def is_tracing(function: object) -> bool:
    """Return whether this trace function is one of ours."""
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
    """Stop the tracers of all threads, and have each thread start with a new one."""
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

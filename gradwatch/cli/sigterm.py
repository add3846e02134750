"""This module makes a report on SIGTERM, for a program that would simply have died of it.

Our handler stands in for the default action only. The program never sees it, because frameworks call the handler that
they replace, and ours would then end a run that they meant to save. `session.py` installs the handler for `gradwatch
run` and `check`.
"""

from __future__ import annotations

import _thread
import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from gradwatch.run import watcher
from gradwatch.run.signals import blocked_for_new_threads

_MAIN_THREAD_WAIT_S = 1.0
"""The main thread gets this long to run the handler, before another thread writes the report."""
_DEADLINE_S = 10.0
"""The report may take this long, and then the process dies without it."""

_set_handler = signal.signal
_get_handler = signal.getsignal
_active: SigtermHandler | None = None
_forking = threading.local()


class SigtermHandler:
    """On a SIGTERM that the program does not handle, `write_report` is called and the process then dies."""

    def __init__(self, write_report: Callable[[], object]) -> None:
        self._write_report = write_report
        self._is_deferred = False
        self._is_pending = False
        self._read_end = -1
        self._write_end = -1
        """Python writes the number of each signal to this pipe, once `install` has made it."""

    def install(self) -> None:
        """Take over SIGTERM if it has its default action, and patch `signal` to hide that from the program."""
        global _active
        if os.name != "posix" or os.getpid() == 1:  # the default action does not end a container's first process
            return
        if threading.current_thread() is not threading.main_thread() or _get_handler(signal.SIGTERM) != signal.SIG_DFL:
            return
        _active = self
        _set_handler(signal.SIGTERM, _on_sigterm)
        signal.signal, signal.getsignal = _patched_signal, _patched_getsignal
        # Python runs handlers between bytecodes, so never while the main thread waits in a collective operation.
        # The wake-up descriptor is written at once. A raw thread reads it, which `threading` does not list.
        self._read_end, self._write_end = os.pipe()
        os.set_blocking(self._write_end, False)
        signal.set_wakeup_fd(self._write_end, warn_on_full_buffer=False)
        with blocked_for_new_threads():
            _thread.start_new_thread(self._wait_for_signal, ())

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Let the ordinary final report finish before a SIGTERM takes effect, and then remove the handler."""
        self._is_deferred = True
        try:
            yield
        finally:
            self.remove()
            if self._is_pending:
                _kill_process()

    def remove(self, *, is_forked: bool = False) -> None:
        """Undo `install`, but leave in place any handler or wake-up descriptor that the program has set since."""
        global _active
        if _active is not self:
            return
        _active = None
        signal.signal, signal.getsignal = _set_handler, _get_handler
        if _get_handler(signal.SIGTERM) is _on_sigterm:
            _set_handler(signal.SIGTERM, signal.SIG_DFL)
        if (descriptor := signal.set_wakeup_fd(-1)) != self._write_end:
            signal.set_wakeup_fd(descriptor)  # the program's own
        elif is_forked:
            for end in (self._read_end, self._write_end):
                with suppress(OSError):
                    os.close(end)

    def terminate(self) -> None:
        """Write the report and die. If a report is being written already, die only once that is done."""
        was_pending, self._is_pending = self._is_pending, True
        if was_pending or self._is_deferred:
            return
        try:
            for running in watcher.running():
                running.is_terminated = True
            self._write_report()
        finally:
            _kill_process()

    def _wait_for_signal(self) -> None:
        """In a background thread, write the report if the main thread is stuck and does not run the handler in time."""
        with suppress(OSError):
            while numbers := os.read(self._read_end, 64):
                if signal.SIGTERM in numbers and _get_handler(signal.SIGTERM) is _on_sigterm:
                    time.sleep(_MAIN_THREAD_WAIT_S)
                    _thread.start_new_thread(self.terminate, ())
                    time.sleep(_DEADLINE_S)
                    _kill_process()


def _on_sigterm(number: int, frame: object) -> None:
    if _active is None:
        _kill_process()
    else:
        _active.terminate()


def _kill_process() -> None:
    """Restore the default action of SIGTERM, and die of that signal."""
    ctypes.pythonapi.PyOS_setsig(int(signal.SIGTERM), None)  # `signal.signal` refuses any thread but the main one
    os.kill(os.getpid(), signal.SIGTERM)


def _patched_signal(signalnum: int, handler: Any) -> Any:
    if _active is not None and signalnum == signal.SIGTERM and handler == signal.SIG_DFL:
        handler = _on_sigterm
    previous = _set_handler(signalnum, handler)
    return signal.SIG_DFL if previous is _on_sigterm else previous


def _patched_getsignal(signalnum: int) -> Any:
    handler = _get_handler(signalnum)
    return signal.SIG_DFL if handler is _on_sigterm else handler


# A new child has our handler and our wake-up descriptor until `_after_fork` has run. A SIGTERM in that moment
# (`start(); terminate()`) would be lost to the child and wake the parent, so it is blocked across the fork.
def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]) if _active else None


def _after_fork(*, in_child: bool) -> None:
    if in_child and _active is not None:
        _active.remove(is_forked=True)
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(in_child=False),
        after_in_child=lambda: _after_fork(in_child=True),
    )

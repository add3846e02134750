"""This module passes the signals that gradwatch gets on to the child process that it is waiting for.

`check`, `fix` and `compare --rev` run the user's script in such a child, and so does `gradwatch run torchrun ...`. The
child should get each signal exactly once, as it would without gradwatch in between.
"""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from gradwatch.dry.guards import GroupSignalDetector

_ENDING = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)]
_FORWARDED = _ENDING + [getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


class SignalForwarder:
    """Enter this context before starting the child, and call `forward_to` as soon as its pid is known."""

    def __init__(self) -> None:
        self.ending_signal: int | None = None
        """This is the latest signal that asked this process to end, whatever the child made of it."""
        self._pid: int | None = None
        self._early_signals: list[int] = []
        self._old_handlers: dict[int, Any] = {}
        self._detector: GroupSignalDetector | None = None

    def __enter__(self) -> SignalForwarder:
        """Take over each signal that is not being ignored, and start the helper process that detects group signals."""
        if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
            for number in _FORWARDED:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._old_handlers[number] = signal.signal(number, self._on_signal)
        if sys.platform != "win32":
            try:
                with self.blocked():
                    self._detector = GroupSignalDetector()
            except BaseException:
                self._restore_handlers()
                raise
        return self

    def __exit__(self, *details: object) -> None:
        self._pid = None
        if self._detector:
            self._detector.stop()
        self._restore_handlers()

    @contextmanager
    def blocked(self) -> Iterator[Iterable[int]]:
        """Block the forwarded signals for a while, and yield the signal mask from before."""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._old_handlers)
        try:
            yield mask
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def forward_to(self, pid: int) -> None:
        """Send the child the signals that came before it existed, and from now on each one as it comes."""
        self._pid = pid
        for number in self._early_signals:
            os.kill(pid, number)

    def leave_in_forked_child(self) -> None:
        """Undo the forwarding in a forked child, which has inherited our handlers and pipes."""
        if self._detector:
            self._detector.disown()
        self._restore_handlers()

    def _restore_handlers(self) -> None:
        for number, handler in self._old_handlers.items():
            signal.signal(number, handler)

    def _on_signal(self, number: int, frame: object) -> None:
        """Pass a signal on to the child, unless it went to the whole process group and the child has it already."""
        if number in _ENDING:
            self.ending_signal = number
        if self._pid is None:
            self._early_signals.append(number)
        # Windows has no detector and needs none, since it sends Ctrl-C to the whole console.
        elif self._detector and not self._detector.went_to_whole_group(number):
            with suppress(ProcessLookupError):
                os.kill(self._pid, number)

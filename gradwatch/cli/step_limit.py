"""For `--steps`, this module ends a program that has not come to its end."""

from __future__ import annotations

import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.process import BaseProcess

_GRACE_S = 3.0
# Unless it is handled this signal does nothing, so it is safe to send to a parent that may have gone.
_SIGNAL = getattr(signal, "SIGURG", None)


class StepLimit:
    """This class stops the whole program, whose first process is `root`, when any process or thread has made `steps`
    updates.

    It raises a plain `SystemExit`, which passes `except Exception`, runs `finally` blocks and ends a thread quietly.
    """

    def __init__(self, steps: int | None, root: int) -> None:
        self._steps = steps
        self._root = root
        self._is_listening = False
        self.is_reached = False
        self.is_rank = False
        """A rank is never interrupted by another, since it has to finish the collective operations of its own step."""

    def listen(self) -> None:
        """In the first process: let a child or a thread interrupt the main thread, which may be waiting for it."""
        if self._steps is not None and _SIGNAL is not None and threading.current_thread() is threading.main_thread():
            self._is_listening = True
            signal.signal(_SIGNAL, self._on_signal)

    def stop_listening(self) -> None:
        self._is_listening = False

    def stop_soon(self) -> None:
        """Lower the limit, so that the program is stopped after its next update."""
        self._steps = 0

    def on_update(self, count: int) -> float:
        """Stop the program at the limit. Before that, give the limit."""
        if self._steps is None or count < self._steps:
            return self._steps or math.inf
        was_reached, self.is_reached = self.is_reached, True
        if os.getpid() == self._root and threading.current_thread() is threading.main_thread():
            self.stop_listening()
        elif not was_reached:
            self.interrupt_root()
        raise SystemExit(0)

    def interrupt_root(self) -> None:
        if _SIGNAL is not None:
            with suppress(OSError):
                if os.getpid() == self._root:
                    signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)
                else:
                    os.kill(self._root, _SIGNAL)

    def _on_signal(self, number: int, frame: object) -> None:
        if os.getpid() == self._root and (self.is_reached or not self.is_rank):
            self.is_reached = True
            if self._is_listening:
                self.stop_listening()
                raise SystemExit(0)


def end_process_group() -> None:
    """Do what the program had no chance to do. A gloo group that is left to the interpreter's exit can abort it."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        with suppress(RuntimeError, ValueError):
            if "nccl" not in distributed.get_backend():  # its shutdown would wait for the other ranks
                distributed.destroy_process_group()


def end_children() -> None:
    """Give child processes a moment to reach their own limit, and end those that wait for work that will not come."""
    for child in _stragglers():
        child.terminate()
    for child in _stragglers():
        child.kill()


def _stragglers() -> list[BaseProcess]:
    deadline = time.monotonic() + _GRACE_S
    children = [child for child in multiprocessing.active_children() if not child.daemon]
    for child in children:
        child.join(max(0, deadline - time.monotonic()))
    return [child for child in children if child.is_alive()]


def threads_end_soon() -> bool:
    """Would waiting for the program's threads end? One may be waiting for a word that the script never got to say."""
    deadline = time.monotonic() + _GRACE_S
    threads = [t for t in threading.enumerate() if not t.daemon and t is not threading.current_thread()]
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return not any(thread.is_alive() for thread in threads)

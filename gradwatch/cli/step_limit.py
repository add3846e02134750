"""This module implements `--steps N`: it stops a program after N updates, with its threads and child processes.

An *update* is an optimizer's step, or a hand-written change of the weights. Each process's `Session` has a `StepLimit`,
whose `on_update` the watcher calls between updates. After a stop, `run.py` and `session.py` use the functions at the
end to clean up what the program left running.
"""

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
"""After the stop, each wait for the program's children or threads lasts this long at most."""
# Unless it is handled this signal does nothing, so it is safe to send to a parent that may have gone.
_SIGNAL = getattr(signal, "SIGURG", None)


class StepLimit:
    """The whole program stops when any of its processes or threads has made `steps` updates.

    Whichever gets there first raises `SystemExit`, and signals the main thread of process `main_pid` to do the same.
    That exception passes `except Exception`, runs `finally` blocks and ends a thread quietly. A rank of a
    distributed job stops only at its own count. If `steps` is `None`, there is no limit.
    """

    def __init__(self, steps: int | None, main_pid: int) -> None:
        self._steps = steps
        self._main_pid = main_pid
        self._is_listening = False
        self.is_reached = False
        self.is_rank = False
        """A rank is never interrupted by another, since it has to finish the collective operations of its own step."""

    def listen(self) -> None:
        """In the main process, let a child or a thread interrupt the main thread, which may be waiting for it."""
        if self._steps is not None and _SIGNAL is not None and threading.current_thread() is threading.main_thread():
            self._is_listening = True
            signal.signal(_SIGNAL, self._on_signal)

    def stop_listening(self) -> None:
        self._is_listening = False

    def stop_soon(self) -> None:
        """Lower the limit, so that the program is stopped after its next update."""
        self._steps = 0

    def on_update(self, count: int) -> float:
        """Raise `SystemExit` if `count` has reached the limit. Otherwise return the count at which to call again."""
        if self._steps is None or count < self._steps:
            return self._steps or math.inf
        was_reached = self.is_reached
        self.is_reached = True
        if os.getpid() == self._main_pid and threading.current_thread() is threading.main_thread():
            self.stop_listening()
        elif not was_reached:
            self.interrupt_main()
        raise SystemExit(0)

    def interrupt_main(self) -> None:
        """Signal the main thread of the main process that the limit is reached."""
        if _SIGNAL is not None:
            with suppress(OSError):
                if os.getpid() == self._main_pid:
                    signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)
                else:
                    os.kill(self._main_pid, _SIGNAL)

    def _on_signal(self, number: int, frame: object) -> None:
        if os.getpid() == self._main_pid and (self.is_reached or not self.is_rank):
            self.is_reached = True
            if self._is_listening:
                self.stop_listening()
                raise SystemExit(0)


def end_process_group() -> None:
    """Destroy the process group, which the stopped program had no chance to do. Left alone, gloo can abort at exit."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        with suppress(RuntimeError, ValueError):
            if "nccl" not in distributed.get_backend():  # its shutdown would wait for the other ranks
                distributed.destroy_process_group()


def end_children() -> None:
    """Give child processes a moment to reach their own limit, and end those that wait for work that will not come."""
    for child in _children_still_running():
        child.terminate()
    for child in _children_still_running():
        child.kill()


def _children_still_running() -> list[BaseProcess]:
    """Wait briefly for the `multiprocessing` children that are not daemons, and return those that are still alive."""
    deadline = time.monotonic() + _GRACE_S
    children = [child for child in multiprocessing.active_children() if not child.daemon]
    for child in children:
        child.join(max(0, deadline - time.monotonic()))
    return [child for child in children if child.is_alive()]


def threads_end_soon() -> bool:
    """Wait briefly for the program's threads, and return whether all ended.

    One may wait forever for the stopped script.
    """
    deadline = time.monotonic() + _GRACE_S
    threads = [
        thread for thread in threading.enumerate() if not thread.daemon and thread is not threading.current_thread()
    ]
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return not any(thread.is_alive() for thread in threads)

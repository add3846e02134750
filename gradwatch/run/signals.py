"""This module keeps signals away from the threads that gradwatch starts."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def blocked_for_new_threads() -> Iterator[None]:
    """Block signals while a thread is started, so that it inherits the mask.

    Our thread would otherwise take a signal that the program has blocked in its own threads.
    """
    if not hasattr(signal, "pthread_sigmask"):  # Windows
        yield
        return
    faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

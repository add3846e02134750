"""This module keeps signals away from the threads that gradwatch starts."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def blocked_for_new_threads() -> Iterator[None]:
    """A thread that starts inside inherits this mask. It would otherwise take a signal that the program has blocked."""
    if not hasattr(signal, "pthread_sigmask"):  # Windows
        yield
        return
    faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

"""This module keeps the program's signals working as they would without gradwatch.

A lasting thread of ours, or of TensorBoard's writer, is started with signals blocked, so that it takes none of them.
The saves of a running job's report go through `run_undisturbed`, so that they lose no exception that a signal handler
raises.
"""

import signal
import threading
from collections.abc import Callable, Iterator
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


def run_undisturbed(action: Callable[[], None]) -> None:
    """Run `action` on another thread, wait for it, and raise what it has raised.

    Python runs signal handlers on the main thread, between any two instructions. The `TimeoutError` of an alarm is an
    `OSError`, so inside a file operation it would be swallowed, as by `os.path.exists`. Here a handler can only
    interrupt the wait, and its exception goes on to the program once the action is over. A second interruption
    does not wait for that. After any interruption, an error of the action is dropped.

    The thread inherits the signal mask of its caller, and lasts only while that waits, so it needs no mask of its own.
    """
    errors: list[BaseException] = []
    running = threading.Lock()

    def work() -> None:
        try:
            action()
        except BaseException as error:
            errors.append(error)
        finally:
            running.release()

    running.acquire()
    thread = threading.Thread(target=work, name="gradwatch")
    try:
        thread.start()
        with running:  # unlike `join`, this can safely be tried again after an interruption
            pass
    finally:
        if thread.ident is not None:
            with running:
                thread.join()
    if errors:
        raise errors.pop()

"""This module starts the child process of one dry run, and waits for it. `dry_run.py` is its only caller.

A *dry run* runs the user's program without changing the user's files. The child first enters its *view* of the files,
in which writes go to a scratch folder (see `gradwatch.dry`), and then runs a `gradwatch` command line. Where that is
safe it is forked, which saves importing everything again. Otherwise it is a new Python. The `Janitor` is a helper
process that kills the child and cleans up if this process is killed.
"""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any, NamedTuple, NoReturn

from gradwatch import cli
from gradwatch.cli.forwarding import SignalForwarder
from gradwatch.cli.program import report_ending
from gradwatch.dry import real
from gradwatch.dry.entering import enter
from gradwatch.dry.guards import Janitor
from gradwatch.dry.python_path import PACKAGE_FOLDER
from gradwatch.run.signals import blocked_for_new_threads

Stream = int | IO[Any] | None
"""This is a descriptor, an open file or `subprocess.DEVNULL`. `None` is this process's own."""

# A new Python runs this with the folder that holds gradwatch, the view's folder and the command's words.
# It is run as a file, because since Python 3.13 the text of a `-c` would appear in the program's tracebacks.
_START = """\
import os, sys
if os.path.realpath(sys.path[0]) == os.path.dirname(sys.argv[2]):
    sys.path[0] = sys.argv[1]
from gradwatch.cli.dry_child import _main
sys.exit(_main(sys.argv[2], sys.argv[3:]))
"""


@dataclass(frozen=True)
class Child:
    """The child runs `gradwatch <words>` in the view whose state is kept in `view_folder`."""

    view_folder: str
    words: Sequence[str]
    streams: tuple[Stream, Stream, Stream]
    """These are its stdin, stdout and stderr."""
    env: Mapping[str, str] | None
    """This is its whole environment. With `None` it inherits ours."""


class Exit(NamedTuple):
    """These facts tell how the child ended."""

    status: int
    """A negative status stands for a signal."""
    ending_signal: int | None
    """This signal, if any, asked gradwatch itself to end while the child ran."""
    has_timed_out: bool


def run_child(child: Child, janitor: Janitor, time_limit_s: float | None) -> Exit:
    """Start the child and wait for it. After the time limit, if there is one, it is killed with its descendants."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    with SignalForwarder() as signals:
        if _can_fork():
            process = None
            pid = _fork(child, janitor, signals)
        else:
            process = _spawn(child)
            pid = process.pid
        janitor.set_child(pid)
        signals.forward_to(pid)
        with _killed_after(time_limit_s, pid) as timed_out:
            if process:
                status = process.wait()
            else:
                _, wait_status = os.waitpid(pid, 0)
                status = os.waitstatus_to_exitcode(wait_status)
        janitor.set_child(0)
    return Exit(status, signals.ending_signal, timed_out.is_set())


@contextmanager
def _killed_after(seconds: float | None, pid: int) -> Iterator[threading.Event]:
    """Kill a process and its descendants if the block lasts too long. The event is set if that has happened."""
    timed_out = threading.Event()
    if seconds is None:
        yield timed_out
        return

    def kill() -> None:
        import psutil  # type: ignore[import-untyped]

        with suppress(psutil.Error):
            child = psutil.Process(pid)
            timed_out.set()
            for process in [child, *child.children(recursive=True)]:
                with suppress(psutil.Error):
                    process.kill()

    timer = threading.Timer(seconds, kill)
    with blocked_for_new_threads():
        timer.start()
    try:
        yield timed_out
    finally:
        timer.cancel()
        timer.join()  # the next child can be forked only if no other thread is left


def _spawn(child: Child) -> subprocess.Popen[bytes]:
    """Start the child as a new Python, with the interpreter flags of this one."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    if getattr(sys.__stdout__, "write_through", False):
        flags.append("-u")
    start_script = os.path.join(os.path.dirname(child.view_folder), "start.py")
    real.write(start_script, _START.encode())
    command = [sys.executable, *flags, start_script, os.path.dirname(PACKAGE_FOLDER), child.view_folder, *child.words]
    stdin, stdout, stderr = child.streams
    return subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=stderr, env=child.env, close_fds=False)


def _fork(child: Child, janitor: Janitor, signals: SignalForwarder) -> int:
    """Start the child as a copy of this process, and return its pid. Signals wait until it has its own handlers."""
    with signals.blocked() as mask:
        pid = os.fork()
        if pid == 0:
            signals.leave_in_forked_child()
            janitor.disown()
            _go_on_as_child(child, mask)
    return pid


def _can_fork() -> bool:
    """Can a copy of this process go on as the child? That spares it the imports which are done already.

    The process must be the command itself: the copy of a program that calls `main` would run its exit handlers.
    It must also have no other thread and no initialised GPU. Outside Linux, it must not have imported torch or NumPy.
    """
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    is_command = spec.name == "gradwatch.__main__" if spec else os.path.basename(sys.argv[0]) == "gradwatch"
    if sys.platform == "win32" or not is_command or threading.active_count() > 1:
        return False
    if (torch := sys.modules.get("torch")) is None:
        return sys.platform == "linux" or "numpy" not in sys.modules
    return sys.platform == "linux" and not torch.cuda.is_initialized() and not torch.xpu.is_initialized()


def _go_on_as_child(child: Child, mask: Any) -> NoReturn:
    """Run the command in a forked child, and end as Python does, without returning into the parent's code."""
    status = 1
    is_interrupted = False
    try:
        sys.stdin, sys.stdout, sys.stderr = sys.__stdin__, sys.__stdout__, sys.__stderr__
        for number, stream in enumerate(child.streams):
            if stream == subprocess.DEVNULL:
                stream = os.open(os.devnull, os.O_RDWR)
            elif stream == subprocess.STDOUT:
                stream = 1
            if stream is not None:
                os.dup2(stream if isinstance(stream, int) else stream.fileno(), number)
        if child.env is not None:
            wanted = dict(child.env)
            os.environ.clear()
            os.environ.update(wanted)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        status = _main(child.view_folder, child.words)
    except BaseException as error:
        is_interrupted = isinstance(error, KeyboardInterrupt)
        status = report_ending(error)
    finally:
        if is_interrupted:
            # After Ctrl-C, Python dies of SIGINT once it has cleaned up. No Python code can run so late, so C's `raise`
            # is registered as an exit handler.
            with suppress(AttributeError):
                libc = ctypes.CDLL(None)
                libc["__cxa_atexit"](libc["raise"], ctypes.c_void_p(signal.SIGINT), None)
        # The interpreter's own ending joins threads, runs exit handlers and destructors, and flushes open files.
        ctypes.pythonapi.Py_Exit(status)
        os._exit(status)


def _main(view_folder: str, words: Sequence[str]) -> int:
    enter(view_folder)
    return cli.main(words)

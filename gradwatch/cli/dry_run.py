"""This module holds the runner of `check`, `fix` and `compare --rev`: `gradwatch` in a child process whose writes are
held back."""

from __future__ import annotations

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import IO, Any, NoReturn

from gradwatch import cli
from gradwatch.cli.program import report_ending
from gradwatch.dry import real
from gradwatch.dry.entering import enter, write_sitecustomize
from gradwatch.dry.guards import VIEW_FOLDER, Janitor, Witness
from gradwatch.dry.scratch import Link, Scratch
from gradwatch.report.streams import tell
from gradwatch.report.wording import relative
from gradwatch.run.launcher import given_rank

Stream = int | IO[Any] | None
"""This is a descriptor, an open file or `subprocess.DEVNULL`. `None` is this process's own."""

_ENDING = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)]
_FORWARDED = _ENDING + [getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signal, name)]
_MOST_NAMES = 4
# A file, because since Python 3.13 the text of a `-c` would appear in the tracebacks of the program's `exec`.
_START = """\
import os, sys
if os.path.realpath(sys.path[0]) == os.path.dirname(sys.argv[2]):
    sys.path[0] = sys.argv[1]
from gradwatch.cli.dry_run import _main
sys.exit(_main(sys.argv[2], sys.argv[3:]))
"""


class Stopped(BaseException):
    """A signal has asked a command that makes several runs to end."""

    def __init__(self, number: int) -> None:
        self.number = number

    def conclude(self) -> int:
        """Say so, and return the exit status."""
        tell("interrupted" if self.number == signal.SIGINT else f"stopped by {signal.Signals(self.number).name}")
        return 128 + self.number


class DryRun:
    """This class runs commands that change no file. Each run starts from the files as they are, and `files` on top of
    those.

    `files` holds contents by real path, which need not exist. `None` hides a file. They may be changed
    between runs.
    """

    def __init__(self, files: Mapping[str, bytes | Link | None] | None = None) -> None:
        self.files = dict(files or {})
        self.folder = ""
        """This is a private folder for our own outputs, which lasts as long as the context."""
        self.signal: int | None = None
        """This is the signal with which someone asked this process to end during a run, whatever the child made
        of it."""
        self.imported: list[tuple[str, ...]] = []
        """If there are `files`, this has each top-level name that the last run imported, with the folder that it came
        from."""
        self.unserved: list[str] = []
        """These are the `files` that the last run named to a program which sees only the disk."""
        self._changed: list[str] = []
        self._new: list[str] = []
        self._left: list[str] = []
        """What is new and had to stay, because it may be another job's. Later runs do not see it."""

    def __enter__(self) -> DryRun:
        self._root = os.path.realpath(tempfile.mkdtemp(prefix="gradwatch-"))
        self.folder = os.path.join(self._root, "outputs")
        os.mkdir(self.folder)
        self._janitor = Janitor(self._root)
        return self

    def __exit__(self, *details: object) -> None:
        shutil.rmtree(self._root, ignore_errors=True)
        self._janitor.dismiss()

    def run(
        self,
        words: Sequence[str],
        *,
        stdout: Stream = None,
        stderr: Stream = None,
        stdin: Stream = None,
        env: Mapping[str, str] | None = None,
        exempt: Iterable[str | os.PathLike[str]] = (),
    ) -> int:
        """Run `gradwatch <words>`, and return its status, which is negative for a signal.

        `env` is the whole environment. `exempt` names our own outputs, which are written for real: files, or folders
        for records and TensorBoard's events. The program's own files in such a folder are still held back.
        """
        outputs = [os.path.realpath(path) for path in exempt]
        rank = given_rank()
        scratch = Scratch(os.path.join(self._root, VIEW_FOLDER))
        scratch.create(
            served=list(self.files),
            outputs=outputs,
            working_folders=[os.getcwd(), *_script_folders(words)],
            is_one_of_many_ranks=bool(rank and rank[1] > 1),
        )
        try:
            write_sitecustomize(scratch)
            for path, content in {**dict.fromkeys(self._left), **self.files}.items():
                scratch.serve(path, content)
            return self._supervise(scratch.root, words, (stdin, stdout, stderr), env)
        finally:
            self._conclude(scratch, outputs)

    def run_aside(self, words: Sequence[str]) -> int:
        """Make one of a command's several runs, with its stdout sent to stderr. Raises `Stopped` after a signal."""
        status = self.run(words, stdout=2)
        if self.signal or status == -signal.SIGINT:
            raise Stopped(self.signal or signal.SIGINT)
        return status

    def tell_held_back(self) -> None:
        if line := self.held_back():
            tell(line)

    def held_back(self) -> str:
        """Return the line that says what the runs were kept from doing, or "" if there was nothing."""
        held = [f"changes to {_listed(self._changed)}"] if self._changed else []
        held += [f"the new {_listed(self._new)}"] if self._new else []
        parts = [f"this dry run held back {', and '.join(held)}"] if held else []
        if self._left:
            parts.append(f"left in place, as native code or another job wrote there: {_listed(self._left)}")
        return "; ".join(parts)

    def _supervise(self, root: str, words: Sequence[str], streams: Sequence[Stream], env: Any) -> int:
        """Start the child and wait for it, passing on the signals that only this process gets."""
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            with suppress(Exception):
                stream.flush()  # type: ignore[union-attr]
        is_main = threading.current_thread() is threading.main_thread()
        numbers = [
            number for number in _FORWARDED if is_main and signal.getsignal(number) not in (signal.SIG_IGN, None)
        ]
        witness, process, pid = None, None, 0
        early: list[int] = []

        def forward(number: int, frame: object) -> None:
            if number in _ENDING:
                self.signal = number
            if not pid:
                early.append(number)
            elif witness and not witness.has_seen(number):  # Windows sends Ctrl-C to the whole console.
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

        with ExitStack() as stack:
            handlers = {number: signal.signal(number, forward) for number in numbers}
            for number, handler in handlers.items():
                stack.callback(signal.signal, number, handler)
            if sys.platform != "win32":
                mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
                try:
                    witness = Witness()
                    stack.callback(witness.dismiss)
                    if _can_fork() and (pid := os.fork()) == 0:
                        witness.disown()
                        self._janitor.disown()
                        for number, handler in handlers.items():
                            signal.signal(number, handler)
                        _go_on_as_child(root, words, streams, env, mask)
                finally:
                    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            if not pid:
                flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
                flags += ["-u"] * bool(getattr(sys.__stdout__, "write_through", False))
                package_parent = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
                real.write(start := os.path.join(self._root, "start.py"), _START.encode())
                command = [sys.executable, *flags, start, package_parent, root, *words]
                stdin, stdout, stderr = streams
                process = subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=stderr, env=env, close_fds=False)
                pid = process.pid
            self._janitor.guard(pid)
            for number in early:
                os.kill(pid, number)
            status = process.wait() if process else os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            pid = 0
            self._janitor.guard(0)
            return status

    def _conclude(self, scratch: Scratch, outputs: list[str]) -> None:
        made = [path for path in scratch.claims() if real.status(path)]
        left = scratch.remove_made()
        touched = [path for (path,) in scratch.notes("changed")]
        changed = [path for path in touched if real.status(path) and path not in left]
        new = [path for path in touched if path not in changed and real.status(scratch.held_path(path))]
        folder = os.getcwd()
        new += [path for path in made if path not in left and (real.is_within(path, folder) or not _is_temporary(path))]
        left = [path for path in left if not any(real.is_within(output, path) for output in outputs)]
        self._changed += changed
        self._new += new
        self._left += _outermost(left)
        self.imported = scratch.notes("imported")
        self.unserved = [path for (path,) in scratch.notes("unserved")]
        shutil.rmtree(scratch.root, ignore_errors=True)


def _script_folders(words: Sequence[str]) -> list[str]:
    return [os.path.dirname(os.path.realpath(word)) for word in words if word.endswith(".py")]


def _is_temporary(path: str) -> bool:
    return real.is_within(path, os.path.realpath(tempfile.gettempdir()))


def _outermost(paths: Iterable[str]) -> list[str]:
    kept: list[str] = []
    for path in sorted(set(paths), key=lambda path: path.split(os.sep)):
        if not kept or not real.is_within(path, kept[-1]):
            kept.append(path)
    return kept


def _listed(paths: Iterable[str]) -> str:
    names = [relative(path, os.getcwd()) for path in _outermost(paths)]
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def _can_fork() -> bool:
    """Can a copy of this process go on as the child? That spares it the imports which are done already.

    The process must be the command itself: the copy of a program that calls `main` would run its exit handlers.
    """
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    is_command = spec.name == "gradwatch.__main__" if spec else os.path.basename(sys.argv[0]) == "gradwatch"
    if not is_command or threading.active_count() > 1:
        return False
    if (torch := sys.modules.get("torch")) is None:
        return sys.platform == "linux" or "numpy" not in sys.modules
    return sys.platform == "linux" and not torch.cuda.is_initialized() and not torch.xpu.is_initialized()


def _go_on_as_child(root: str, words: Sequence[str], streams: Sequence[Stream], env: Any, mask: Any) -> NoReturn:
    """Run the command in a forked child, and end as Python does, without returning into the parent's code."""
    status, is_interrupted = 1, False
    try:
        sys.stdin, sys.stdout, sys.stderr = sys.__stdin__, sys.__stdout__, sys.__stderr__
        for number, stream in enumerate(streams):
            if stream == subprocess.DEVNULL:
                stream = os.open(os.devnull, os.O_RDWR)
            elif stream == subprocess.STDOUT:
                stream = 1
            if stream is not None:
                os.dup2(stream if isinstance(stream, int) else stream.fileno(), number)
        if env is not None:
            wanted = dict(env)
            os.environ.clear()
            os.environ.update(wanted)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        status = _main(root, words)
    except BaseException as error:
        is_interrupted = isinstance(error, KeyboardInterrupt)
        status = report_ending(error)
    finally:
        if is_interrupted:  # Python dies of the signal after its clean-up. No Python code can run so late.
            with suppress(AttributeError):
                libc = ctypes.CDLL(None)
                libc["__cxa_atexit"](libc["raise"], ctypes.c_void_p(signal.SIGINT), None)
        # The interpreter's own ending joins threads, runs exit handlers and destructors, and flushes open files.
        ctypes.pythonapi.Py_Exit(status)
        os._exit(status)


def _main(root: str, words: Sequence[str]) -> int:
    enter(root)
    return cli.main(words)

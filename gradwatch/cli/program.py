"""This module runs a script or a module in this process as `python` would, from `sys.argv` to the exit status.

`gradwatch run`, and through it `check`, `fix` and `compare --rev`, start the user's program here. It also prints the
program's traceback without our frames, and runs its exit handlers early. A command such as `torchrun` is passed to
`command.py`, and runs as a child.
"""

from __future__ import annotations

import atexit
import builtins
import io
import os
import pkgutil
import runpy
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from types import ModuleType, TracebackType

from gradwatch.blame import source
from gradwatch.cli import command
from gradwatch.model.errors import UsageError

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


@dataclass(frozen=True)
class Program:
    """A program is what follows `python` on a command line, or else a command of its own, such as `torchrun`."""

    target: str
    arguments: Sequence[str]
    is_module: bool

    @classmethod
    def from_words(cls, words: Sequence[str], is_module: bool) -> Program:
        words = words[1:] if words and words[0] == "--" else words
        if not words:
            raise UsageError("nothing to run; name a script, as in `gradwatch run train.py`, or a module after -m")
        return cls(words[0], words[1:], is_module)

    @property
    def words(self) -> list[str]:
        """Return the end of a `gradwatch run` command line that runs this program."""
        words = ["--", self.target, *self.arguments]
        return ["-m", *words] if self.is_module else words

    @property
    def is_command(self) -> bool:
        return not self.is_module and command.is_command(self.target)

    def enter(self) -> None:
        """Give the process the program's `sys.argv`, `sys.path[0]` and `__main__`, or raise `UsageError`."""
        if self.is_command:
            return
        if self.is_module:
            _put_first_on_path(os.getcwd())
            package = self.target.partition(".")[0]
            if not package or (package not in sys.modules and find_spec(package) is None):
                raise UsageError(f"cannot run -m {self.target}: there is no module named {package!r}")
        elif self._is_folder_or_zip():
            _put_first_on_path(self._path(), always=True)
            finder = pkgutil.get_importer(self._path())
            if finder is None or finder.find_spec("__main__") is None:
                raise UsageError(f"cannot run {self.target}: it holds no __main__.py")
        else:
            if not os.access(self.target, os.R_OK):
                reason = "it cannot be read" if os.path.exists(self.target) else "there is no such file or command"
                raise UsageError(f"cannot run {self.target}: {reason}")
            _put_first_on_path(os.path.dirname(os.path.realpath(self.target)))
        sys.argv = ["-m" if self.is_module else self.target, *self.arguments]
        main = ModuleType("__main__")
        vars(main).update(__builtins__=builtins)
        if sys.version_info < (3, 14):  # from then on, an empty one would hide the annotations that are made on demand
            main.__annotations__ = {}
        sys.modules["__main__"] = main
        if "__mp_main__" in sys.modules:  # multiprocessing's alias, under which spawned children pickle classes
            sys.modules["__mp_main__"] = main

    def execute(self) -> None:
        """Run the program's code. Whatever it raises comes out of here."""
        if self.is_command:
            raise SystemExit(command.run_command([self.target, *self.arguments]))
        if self.is_module or self._is_folder_or_zip():
            # The interpreter's own entry point, so that the traceback starts with the same frames.
            name = self.target if self.is_module else "__main__"
            runpy._run_module_as_main(name, self.is_module)  # type: ignore[attr-defined]
            return
        path = self._path()
        namespace = vars(sys.modules["__main__"])
        namespace.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
        with io.open_code(path) as file:
            code = compile(file.read(), path, "exec", dont_inherit=True)
        source.lines(path)  # cache the text for the findings to quote, before anyone can edit the file
        exec(code, namespace)

    def _path(self) -> str:
        return os.path.join(os.getcwd(), self.target)  # absolute but, as under python, not normalised

    def _is_folder_or_zip(self) -> bool:
        return pkgutil.get_importer(self._path()) is not None


def _put_first_on_path(folder: str, *, always: bool = False) -> None:
    """Set `sys.path[0]` as `python` would. Under `-I` or `-P` it adds only a folder or zip file that is being run."""
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = folder
    elif always:
        sys.path.insert(0, folder)


def report_ending(error: BaseException | None) -> int:
    """Print what the interpreter prints when a program ends with `error`, and return its exit status.

    Raise `UsageError` if the error only says that the module after `-m` could not be found.
    """
    flush_streams()
    if error is None:
        return 0
    if isinstance(error, SystemExit):
        if isinstance(error.code, int | None):
            return error.code or 0
        if isinstance(error.__context__, runpy._Error):  # type: ignore[attr-defined]
            raise UsageError(f"cannot run the module: {error.__context__}")
        with suppress(Exception):
            sys.stderr.write(f"{error.code}\n")
        return 1
    hide_our_frames(error)
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
    try:
        sys.excepthook(type(error), error, error.__traceback__)
    except SystemExit as stop:
        return report_ending(stop)
    except BaseException as failure:
        hide_our_frames(failure)
        for title, shown in (("Error in sys.excepthook:", failure), ("\nOriginal exception was:", error)):
            with suppress(Exception):
                sys.stderr.write(f"{title}\n")
            sys.__excepthook__(type(shown), shown, shown.__traceback__)
    return 1


def failure_in(error: BaseException | None) -> BaseException | None:
    """Return `error`, or `None` if it only asks for a successful exit."""
    return None if isinstance(error, SystemExit) and not error.code else error


def hide_our_frames(error: BaseException) -> None:
    """Take gradwatch's frames out of the traceback of `error`, and of every exception chained to it."""
    seen: set[int] = set()
    pending: list[object] = [error]
    while pending:
        current = pending.pop()
        if not isinstance(current, BaseException) or id(current) in seen:
            continue
        seen.add(id(current))
        kept: list[TracebackType] = []
        entry = current.__traceback__
        while entry is not None:
            if not entry.tb_frame.f_code.co_filename.startswith(_OUR_FOLDER):
                kept.append(entry)
            entry = entry.tb_next
        traceback = None
        for outer in reversed(kept):
            outer.tb_next = traceback
            traceback = outer
        current.with_traceback(traceback)
        pending += [current.__cause__, current.__context__]
        if sys.version_info >= (3, 11) and isinstance(current, builtins.BaseExceptionGroup):
            pending += current.exceptions


def wait_and_run_exit_handlers() -> None:
    """Wait for the program's threads and run its `atexit` handlers now, while they can still be watched.

    The interpreter would do both a moment later, in this order, and then finds nothing left to do.
    """
    with suppress(KeyboardInterrupt):  # as under python, it ends the wait and leaves the status alone
        threading._shutdown()  # type: ignore[attr-defined]
    run_exit_handlers()


def run_exit_handlers() -> None:
    """Run the program's `atexit` handlers without waiting for its threads, which may be stuck after a step limit."""
    atexit._run_exitfuncs()
    flush_streams()


def flush_streams() -> None:
    for stream in (sys.stderr, sys.stdout):
        with suppress(Exception):  # the interpreter tries again at exit, and reports it then
            stream.flush()


def exit_as(status: int) -> int:
    """Pass on a child process's status: return it, or die of the signal that a negative one stands for."""
    if status < 0:
        flush_streams()
        if -status != getattr(signal, "SIGKILL", None):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status

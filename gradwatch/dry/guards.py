"""This module runs two small processes beside a dry run, which do what its parent cannot do for itself."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

from gradwatch.dry.scratch import Scratch

_JANITOR = """\
import sys
lines = sys.stdin.read().split()
if "done" not in lines:
    sys.modules["gradwatch"] = type(sys)("gradwatch")
    sys.modules["gradwatch"].__path__ = [sys.argv[1]]
    from gradwatch.dry.guards import clean_up
    clean_up(sys.argv[2], int(lines[-1]) if lines else 0)
"""
_WITNESS = """\
import os, signal, time
while asked := os.read(0, 1):
    if asked[0] not in signal.sigpending():
        time.sleep(0.05)
    os.write(1, bytes([asked[0] in signal.sigpending() and signal.sigwait([asked[0]])]))
"""
_PYTHON = (sys.executable, "-I", "-S", "-c")
VIEW_FOLDER = "view"


class Janitor:
    """This class ends the child and removes all traces if the parent is killed, even along with its whole process
    group."""

    def __init__(self, folder: str) -> None:
        command = [*_PYTHON, _JANITOR, os.path.dirname(os.path.dirname(__file__)), folder]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0, start_new_session=True
        )

    def guard(self, pid: int) -> None:
        """Name the running child, or with 0 say that there is none."""
        self._tell(str(pid))

    def dismiss(self) -> None:
        self._tell("done")
        self._process.communicate()

    def disown(self) -> None:
        _disown(self._process)

    def _tell(self, word: str) -> None:
        if self._process.stdin:
            with suppress(OSError):
                self._process.stdin.write(f"{word}\n".encode())


class Witness:
    """This class tells whether a signal went to the whole process group, as Ctrl-C does, so that the child has it
    already.

    Start it while the signals are blocked. It inherits that, so they stay pending until it is asked.
    """

    def __init__(self) -> None:
        self._process = subprocess.Popen([*_PYTHON, _WITNESS], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

    def has_seen(self, number: int) -> bool:
        if self._process.stdin and self._process.stdout:
            with suppress(OSError):
                self._process.stdin.write(bytes([number]))
                return bool(self._process.stdout.read(1) == bytes([number]))
        return False

    def dismiss(self) -> None:
        self._process.kill()
        self._process.communicate()

    def disown(self) -> None:
        _disown(self._process)


def _disown(process: subprocess.Popen[bytes]) -> None:
    """In a forked child, let go of the process, which must see its pipe close when the parent dies."""
    for pipe in (process.stdin, process.stdout):
        if pipe:
            pipe.close()
    process.returncode = 0


def clean_up(folder: str, pid: int) -> None:
    if pid:
        with suppress(OSError):
            os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))
            time.sleep(0.05)  # for the call that it was in
    Scratch(os.path.join(folder, VIEW_FOLDER)).remove_made()
    shutil.rmtree(folder, ignore_errors=True)

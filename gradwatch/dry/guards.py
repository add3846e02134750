"""This module runs two small helper processes beside gradwatch, for what a process cannot do for itself.

`Janitor` cleans up if gradwatch is killed during a *dry run*, which is a run of the user's program in a child process
whose new files are to be removed afterwards. `cli/dry_run.py` starts it for `check`, `fix` and `compare --rev`.
`GroupSignalDetector` tells `cli/forwarding.py` whether a signal still has to be passed on to a child.
"""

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
"""This program reads pids until its stdin closes. Unless it was told "done", the parent has died, and it cleans up.

An empty stand-in for the package `gradwatch` lets it import this module without gradwatch's dependencies.
"""
_DETECTOR = """\
import os, signal, time
while asked := os.read(0, 1):
    if asked[0] not in signal.sigpending():
        time.sleep(0.05)
    os.write(1, bytes([asked[0] in signal.sigpending() and signal.sigwait([asked[0]])]))
"""
"""This program reads a signal's number, and answers with that number if the signal is pending for it, or else with 0.
"""
_PYTHON = (sys.executable, "-I", "-S", "-c")
VIEW_FOLDER = "view"
"""This is the name of the scratch folder (see `scratch.py`) inside a dry run's private folder."""


class Janitor:
    """A helper process kills the child and removes the dry run's files if the parent dies without calling `stop`.

    It has a session of its own, so it survives even when the parent's whole process group is killed.
    """

    def __init__(self, folder: str) -> None:
        command = [*_PYTHON, _JANITOR, os.path.dirname(os.path.dirname(__file__)), folder]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0, start_new_session=True
        )

    def set_child(self, pid: int) -> None:
        """Name the running child, or with 0 say that there is none."""
        self._send(str(pid))

    def stop(self) -> None:
        self._send("done")
        self._process.communicate()

    def disown(self) -> None:
        _disown(self._process)

    def _send(self, word: str) -> None:
        if self._process.stdin:
            with suppress(OSError):
                self._process.stdin.write(f"{word}\n".encode())


class GroupSignalDetector:
    """A helper process tells whether a signal went to the whole process group, as Ctrl-C does.

    If so, the child has it already, and it must not be forwarded. Start the helper while the signals are blocked. It
    inherits the mask, so they stay pending there until it is asked.
    """

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [*_PYTHON, _DETECTOR], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )

    def went_to_whole_group(self, number: int) -> bool:
        if self._process.stdin and self._process.stdout:
            with suppress(OSError):
                self._process.stdin.write(bytes([number]))
                return bool(self._process.stdout.read(1) == bytes([number]))
        return False

    def stop(self) -> None:
        self._process.kill()
        self._process.communicate()

    def disown(self) -> None:
        _disown(self._process)


def _disown(process: subprocess.Popen[bytes]) -> None:
    """In a forked child, close the inherited pipes to a helper, which must see them close when the parent dies."""
    for pipe in (process.stdin, process.stdout):
        if pipe:
            pipe.close()
    process.returncode = 0  # or `Popen.__del__` would warn that it is still running


def clean_up(folder: str, pid: int) -> None:
    """Kill the child, unless `pid` is 0, and remove the files that the dry run made and its private folder."""
    if pid:
        with suppress(OSError):
            os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))
            time.sleep(0.05)  # a system call that it was in may still create a file
    Scratch(os.path.join(folder, VIEW_FOLDER)).remove_new_files()
    shutil.rmtree(folder, ignore_errors=True)

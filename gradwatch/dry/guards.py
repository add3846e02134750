"""This module runs two small helper processes beside gradwatch, for what a process cannot do for itself.

One cleans up after a dry run whose parent was killed. The other finds out who else was sent a signal. `cli/dry_run.py`
and `cli/forwarding.py` use them for `check`, `fix`, `compare --rev` and launcher commands.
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
"""This program reads pids until its stdin closes. Unless it was told "done", the parent has died, and it cleans up."""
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
    """In a forked child, let go of the process, which must see its pipe close when the parent dies."""
    for pipe in (process.stdin, process.stdout):
        if pipe:
            pipe.close()
    process.returncode = 0


def clean_up(folder: str, pid: int) -> None:
    """Kill the child, unless `pid` is 0, and remove the files that the dry run made and its private folder."""
    if pid:
        with suppress(OSError):
            os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))
            time.sleep(0.05)  # for the call that it was in
    Scratch(os.path.join(folder, VIEW_FOLDER)).remove_new_files()
    shutil.rmtree(folder, ignore_errors=True)

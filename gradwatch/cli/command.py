"""This module lets `gradwatch run` take a command, such as `torchrun`, in place of a Python script.

It tells a command from a script, and runs it as a child process. Its Python descendants are watched through
`dry/following.py`.
"""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Sequence

from gradwatch.cli.forwarding import SignalForwarder


def is_command(word: str) -> bool:
    """Is this word a command to run as a child process, rather than something for `python` to run?

    A name that is found on the `PATH` is, unless a folder of that name here has a `__main__.py`. An executable file is
    a command if it is binary, or has a `#!` line that does not name Python. A `.py`, `.pyz` or `.zip` never is.
    """
    if word.endswith((".py", ".pyz", ".zip")) or shutil.which(word) is None:
        return False
    if not os.path.isfile(word):
        return not os.path.exists(os.path.join(word, "__main__.py"))
    with open(word, "rb") as file:
        first_line = file.readline(256)
    return b"\0" in first_line or (first_line.startswith(b"#!") and b"python" not in first_line)


def run_command(words: Sequence[str]) -> int:
    """Wait for the command and return its status, which is negative for a signal. Signals to this process go to it."""
    with SignalForwarder() as signals:
        process = subprocess.Popen(words, close_fds=False)
        signals.forward_to(process.pid)
        return process.wait()

"""This module runs a command such as `torchrun` as a shell would, while its Python descendants are watched."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from gradwatch.dry.guards import Witness

_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


def is_command(word: str) -> bool:
    """Tell a program on the `PATH`, or an executable file that is not Python's, from something for `python` to run."""
    if word.endswith((".py", ".pyz", ".zip")) or shutil.which(word) is None:
        return False
    if not os.path.isfile(word):
        return not os.path.exists(word) or not os.path.exists(os.path.join(word, "__main__.py"))
    with open(word, "rb") as file:
        first_line = file.readline(256)
    return b"\0" in first_line or (first_line.startswith(b"#!") and b"python" not in first_line)


def run_command(words: Sequence[str]) -> int:
    """Wait for the command and give its status, which is negative for a signal. Signals to this process go to it."""
    if sys.platform == "win32":  # Ctrl-C reaches the whole console
        signal.signal(signal.SIGINT, lambda *_: None)
        return subprocess.call(words)
    numbers = [number for name in _FORWARDED if signal.getsignal(number := getattr(signal, name)) != signal.SIG_IGN]
    with ExitStack() as undo:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        try:
            witness = Witness()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        undo.callback(witness.dismiss)
        process = subprocess.Popen(words, close_fds=False)

        def forward(number: int, frame: object) -> None:
            if not witness.has_seen(number):
                with suppress(ProcessLookupError):
                    os.kill(process.pid, number)

        for number in numbers:
            undo.callback(signal.signal, number, signal.signal(number, forward))
        return process.wait()

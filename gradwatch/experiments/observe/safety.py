"""This module helps the experiments decide whether the program's code may be run again, and keeps such a run quiet.

The experiments are the extra backward passes of `gradwatch check`. One that goes through a custom Function or a
checkpoint runs the program's own code.
"""

from __future__ import annotations

import contextlib
import io
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from gradwatch.observe.naming.sites import stack, user_files
from gradwatch.observe.random_state import same_random_state


class CannotRun(Exception):
    """An experiment is given up. The text says why, for the report."""


class _Muted(io.TextIOBase):
    """This wrapper of a stream drops what the current thread writes, and lets the other threads through."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._thread = threading.get_ident()

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._thread else int(self._stream.write(text))


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Drop what this thread prints, and rewind the global random generators afterwards."""
    out, err = contextlib.redirect_stdout(_Muted(sys.stdout)), contextlib.redirect_stderr(_Muted(sys.stderr))
    with same_random_state(), out, err, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def has_other_threads() -> bool:
    """Is another thread running the user's code? Rewinding a generator would make it repeat its draws."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return any(user_files(stack(frame)) for frame in frames.values())


def is_distributed() -> bool:
    """Could the program's code wait for another process, which does not run the same experiment?"""
    api = torch.distributed
    return api.is_available() and api.is_initialized() and api.get_world_size() > 1


def runs_a_pass(function: Any) -> bool:
    """Might this Function's backward call `backward()` itself, and so add to gradients?"""
    code = getattr(getattr(function.backward, "__wrapped__", function.backward), "__code__", None)
    return code is None or "backward" in code.co_names

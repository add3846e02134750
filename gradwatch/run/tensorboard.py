"""This module implements `--tensorboard DIR`, as a `log` function that `metrics.py` calls."""

from __future__ import annotations

import importlib.util
import os
import tempfile
from contextlib import suppress
from typing import Any

from gradwatch.model.errors import UsageError
from gradwatch.run.signals import blocked_for_new_threads


def checked_folder(folder: str) -> str:
    """Return the folder's absolute path. Raise `UsageError` where nothing could be written there."""
    if importlib.util.find_spec("tensorboard") is None:
        raise UsageError("--tensorboard needs TensorBoard: run `pip install tensorboard`")
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"cannot write to the folder {folder or repr(folder)}: {error.strerror}") from None
    return os.path.abspath(folder)


class TensorBoard:
    """Calling this writes one step's metrics. The writer is opened at the first call, when torch has been imported."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._writer: Any = None

    def __call__(self, metrics: dict[str, float], step: int) -> None:
        if self._writer is None:
            from gradwatch.observe.tensorboard import open_writer

            with blocked_for_new_threads():
                self._writer = open_writer(self._folder)
        for key, value in metrics.items():
            self._writer.add_scalar(key, value, step)
        self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            with suppress(OSError):  # every call has flushed, so the error has been reported
                self._writer.close()

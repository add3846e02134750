"""This module keeps the saved report of a running job up to date, so that a job which is killed still leaves one.

The regular saves take at most a hundredth of the job's time. It serves `watch(save=...)`, `--json` and `--html`.
`coordinator.py` asks before each backward pass whether a save is due, and `publisher.py` saves at each new finding or
incident.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from gradwatch.model.errors import UsageError
from gradwatch.report.file_kinds import checked_path
from gradwatch.report.page import page
from gradwatch.report.report import Report
from gradwatch.report.storage import as_json, is_stream, write_atomically
from gradwatch.run.launcher import given_rank

FIRST_WAIT_S, LONGEST_WAIT_S = 2.0, 30.0
_LARGEST_SHARE = 0.01


class Autosave:
    """The waits between saves double from two seconds to thirty, and are longer still if saving is slow."""

    def __init__(self, save: Callable[[Report], None], clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self.due_at = 0.0
        """This is the clock's time for the next save. It is 0 until the first backward pass."""
        self._save = save
        self._wait = FIRST_WAIT_S

    def save_when_due(self, report: Callable[[], Report]) -> None:
        """Save the report and set the next `due_at`.

        Call this once `due_at` has passed; the first call only starts the wait.
        """
        began = self.clock()
        if self.due_at:
            self._wait = min(2 * self._wait, LONGEST_WAIT_S)
            self.save(report())
        self.due_at = began + max(self._wait, (self.clock() - began) / _LARGEST_SHARE)

    def save(self, report: Report) -> None:
        """Save the report now, stamped with the time."""
        self._save(replace(report, written_at=datetime.now().astimezone().isoformat(timespec="seconds")))


def writer_for(given: object) -> Callable[[Report], None]:
    """Return the function that writes a report to this file, as HTML for `.html` or `.htm` and otherwise as JSON.

    Raise `UsageError` if the file must not or cannot be written. A rank adds its number to the name. A stream, such as
    a pipe, gets only the final report.
    """
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f"`save` is the name of a file, not {type(given).__name__}")
    is_page = Path(given).suffix.lower() in (".html", ".htm")
    rank, _ = given_rank() or (None, None)
    path = checked_path(os.fspath(given), "html" if is_page else "json", {}, rank, option="`save`")

    def write(report: Report) -> None:
        if report.complete or not is_stream(path):
            write_atomically(path, page(report) if is_page else as_json(report))

    return write

"""This module passes a report from the child process that runs the user's script to `gradwatch check`, through files.

The child posts its report as it goes, so that `check` still has one if an *experiment*, such as an extra backward pass,
crashes the child. It posts the program's exit status too, which tells such a crash from the program's own.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gradwatch.report.report import Report, load
from gradwatch.report.storage import as_json, write_final, write_interim


@dataclass(frozen=True)
class Handover:
    """The child calls the `post` methods, and the parent reads `report` and `status` once the child has ended."""

    folder: Path

    def post(self, report: Report, is_running: Callable[[], bool] = lambda: True) -> None:
        """Replace the report that was posted before, while `is_running()`."""
        write_interim(self.folder / "report.json", as_json(report), is_running)

    def post_final(self, report: Report) -> None:
        """Post the last report, which no `post` that is under way in another process can replace."""
        write_final(self.folder / "report.json", as_json(report))

    def withdraw(self) -> None:
        """Take the report back, since the program turned out not to exist."""
        (self.folder / "report.json").unlink()

    def post_status(self, status: int) -> None:
        """Record the status with which the program has ended. A negative one stands for a signal."""
        (self.folder / "status").write_text(str(status), "ascii")

    def report(self) -> Report | None:
        """Return the latest report, or `None` if the program never began."""
        path = self.folder / "report.json"
        return load(path) if path.exists() else None

    def status(self) -> int | None:
        """Return the program's status, or `None` if the process died before the program had ended."""
        path = self.folder / "status"
        return int(path.read_text("ascii")) if path.exists() else None

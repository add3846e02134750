"""This module defines `Report`, which users get from a watch: the data, with the ways to print, save and load it.

It also defines `GradientError`, which carries one.
"""

from __future__ import annotations

import sys
from typing import TextIO

from gradwatch.model.report import ReportData
from gradwatch.report import storage, streams


class Report(ReportData):
    """A report holds everything that a watch found, so far or in all."""

    def print(self, tensors: bool = False, file: TextIO | None = None, *, parameters: bool = False) -> None:
        """Print the report to `file`, by default stdout.

        `tensors` adds a table of each tensor's backward passes, clears and updates. `parameters` adds a tree of the
        modules that shows what trained.
        """
        if (stream := file or sys.stdout) is not None:
            streams.print_report(self, stream, tensors=tensors, parameters=parameters)

    def save(self, path: storage.FilePath) -> None:
        """Write the report as JSON, atomically. `gradwatch.load` reads it back."""
        storage.write_atomically(path, storage.as_json(self))

    def _repr_html_(self) -> str:
        from gradwatch.report.page import fragment

        return fragment(self)


class GradientError(RuntimeError):
    """A strict watch found an error, or an `expect` was not met. `report` holds everything found up to then."""

    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message)
        self.report = report

    def __reduce__(self) -> tuple[type[GradientError], tuple[str, Report]]:
        return type(self), (str(self), self.report)


def load(path: storage.FilePath) -> Report:
    """Read a saved report. Whatever is wrong with the file, the only exception is `ReportError`."""
    return Report(**vars(storage.read(path)))

"""The exceptions that gradwatch raises."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradwatch.report.model import Report


class UsageError(ValueError):
    """An argument, flag or setting is wrong. The message names the bad value and the way out."""


class ReportError(UsageError):
    """A file is not a report that this version can read."""


class GradientError(RuntimeError):
    """A strict watch found an error. `report` holds everything found up to then."""

    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message)
        self.report = report

    def __reduce__(self) -> tuple[type[GradientError], tuple[str, Report]]:
        return type(self), (str(self), self.report)

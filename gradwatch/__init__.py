"""gradwatch is a runtime gradient-hygiene debugger for PyTorch. Importing it does not import torch."""

from __future__ import annotations

from typing import Any

from gradwatch.api import compare, expect, last_report, paused, terms, watch, why
from gradwatch.model.errors import ReportError, UsageError
from gradwatch.model.report import Finding
from gradwatch.report.report import GradientError, Report, load

__version__ = "0.4.0"
__all__ = [
    "Finding",
    "GradientError",
    "Report",
    "ReportError",
    "UsageError",
    "compare",
    "expect",
    "last_report",
    "load",
    "paused",
    "terms",
    "watch",
    "why",
]


def load_ipython_extension(shell: Any) -> None:
    from gradwatch import ipython

    ipython.load_ipython_extension(shell)


def unload_ipython_extension(shell: Any) -> None:
    from gradwatch import ipython

    ipython.unload_ipython_extension(shell)

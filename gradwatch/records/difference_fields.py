"""This module has small helpers that fill in the fields of a `Difference`, which is how `gradwatch compare` reports the
first point at which two runs differ. Every module that builds one uses them.
"""

from __future__ import annotations

import math

from gradwatch.records import format as fmt
from gradwatch.records.result import SourceLine
from gradwatch.report.wording import plural

MOST_NAMES = 50
"""A difference lists at most this many names of tensors or modules."""


def lines_of(*lines: fmt.Line | None) -> tuple[SourceLine | None, SourceLine | None]:
    """Convert run A's recorded source line and run B's to the result's form, with `None` for an unknown one."""
    ours, other = (SourceLine(line.file, line.line, line.source) if line and line.file else None for line in lines)
    return ours, other


def and_others(count: int) -> str:
    """Return the words that follow the first name of `count` tensors, as in " and 3 other tensors"."""
    return f" and {plural(count - 1, 'other tensor')}" if count > 1 else ""


def finite(number: float | None) -> float | None:
    """Return the number as a `float`, or `None` if it is missing, NaN or infinite, which JSON cannot hold."""
    return float(number) if number is not None and math.isfinite(number) else None

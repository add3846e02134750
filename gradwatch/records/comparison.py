"""This module defines what `gradwatch.compare` returns, and the JSON form of that.

The fields are in `result.py`. This subclass is apart from them because it prints through `text.py`, which imports them.
"""

from __future__ import annotations

from gradwatch.records.result import ComparisonData
from gradwatch.records.text import describe
from gradwatch.report.storage import json_by_lines


class Comparison(ComparisonData):
    """A comparison is true if no difference was found or could have been missed. It prints as the command does."""

    def __bool__(self) -> bool:
        return self.same

    def __repr__(self) -> str:
        return describe(self)


def as_json(comparison: ComparisonData) -> str:
    """Return the text that `compare --json` writes."""
    return json_by_lines(
        {"version": comparison.version, "same": comparison.same, **vars(comparison)}, ("runs", "steps")
    )

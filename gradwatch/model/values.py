"""This module holds two small types of a finding: its severity, and a value that it quotes as evidence.

They are apart from `report.py` because the rules use them too, while a finding is still being built.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Value:
    """This is a named value, formatted for the report. `before` is `None` unless the finding is about its change."""

    name: str
    value: str
    before: str | None = None

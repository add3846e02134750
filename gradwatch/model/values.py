"""This module holds the two types that a rule's draft and a report's finding share: a severity, and an observed
value."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Value:
    """This is an observed value. `before` is `None` unless the finding is about its change."""

    name: str
    value: str
    before: str | None = None

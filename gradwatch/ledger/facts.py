"""What the ledger works out from events. The rules hear of each before the books change for it."""

from __future__ import annotations

from typing import NamedTuple

from gradwatch.ledger.records import Cohort, Pass, Update
from gradwatch.model.events import Step
from gradwatch.model.subjects import Site


class Applied(NamedTuple):
    """An update is about to apply these cohorts' gradients. `step` is `None` unless an optimizer makes it."""

    update: Update
    cohorts: list[Cohort]
    step: Step | None


class Skipped(NamedTuple):
    """An optimizer's step finds no gradient on these cohorts."""

    update: Update
    cohorts: list[Cohort]


class FirstRead(NamedTuple):
    """The program reads a cohort's gradient, for the first time since a pass or a clear."""

    cohort: Cohort
    site: Site


class Moved(NamedTuple):
    """A cohort's weights were written to outside any optimizer's step."""

    cohort: Cohort
    is_reset: bool


class Wasted(NamedTuple):
    """A pass was dropped, and nothing had used any of it."""

    backward: Pass

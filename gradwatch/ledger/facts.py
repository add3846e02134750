"""This module defines the facts that the ledger works out from events, and that rules subscribe to with `@on`.

With `Applied`, `Clipped`, `FirstRead` and `Moved`, the cohorts (sets of leaves with one history, see `records.py`)
still show the state just before. `Skipped` and `Wasted` come after they have been recorded. A clip or an optimizer's
step is *routine* where each of its cohorts holds the gradient of exactly one pass and nothing is unusual. Rules can ask
to skip those, which keeps an ordinary step cheap.
"""

from __future__ import annotations

from msgspec import Struct

from gradwatch.ledger.records import Cohort, Pass, Update
from gradwatch.model.events import GradClipped, Step
from gradwatch.model.subjects import Site


class Applied(Struct, frozen=True):
    """An update is about to apply these cohorts' gradients. `step` is `None` unless an optimizer makes it."""

    update: Update
    cohorts: list[Cohort]
    step: Step | None


class Clipped(Struct, frozen=True):
    """The program clips the gradients of these cohorts."""

    clip: GradClipped
    cohorts: list[Cohort]


class FedAgain(Struct, frozen=True):
    """An update applies a gradient to cohorts that the steps before it had skipped, though they were not frozen."""

    cohorts: list[Cohort]


class Skipped(Struct, frozen=True):
    """An optimizer's step finds no gradient on these cohorts."""

    update: Update
    cohorts: list[Cohort]


class FirstRead(Struct, frozen=True):
    """The program reads a cohort's gradient, for the first time since a pass, a clear or an update."""

    cohort: Cohort
    site: Site


class Moved(Struct, frozen=True):
    """A cohort's weights were written to outside any optimizer's step. `is_reset` says that they are back at their
    first values.
    """

    cohort: Cohort
    is_reset: bool


class Wasted(Struct, frozen=True):
    """A pass's gradient is gone from every trained leaf, and nothing had used any of it."""

    backward: Pass

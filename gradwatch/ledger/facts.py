"""This module defines *facts*: conclusions that the ledger draws from the observer's events, and sends to the rules.

A rule subscribes to one with `@on`, as to an event. A fact has the ledger's own records, such as *cohorts*, which are
sets of tensors with one history. With `Skipped` and `Wasted` those records are already up to date. With the others a
cohort's `grad`, `counts` and `latest` still show the state just before. At `Applied`, though, its `step` is already the
new one, and its pending passes are already marked as applied.

The ledger sends an `Applied` or `Clipped` as *routine* where each of its cohorts holds the unscaled gradient of exactly
one backward pass, and the further tests in `Ledger._apply` or `Contributions._clipped` find nothing unusual. A rule
skips those with `@on(..., skip_routine=True)`, which keeps an ordinary step cheap.
"""

from __future__ import annotations

from msgspec import Struct

from gradwatch.ledger.records import Cohort, Pass, Update
from gradwatch.model.events import GradClipped, Step
from gradwatch.model.subjects import Site


class Applied(Struct, frozen=True):
    """An update is about to apply these cohorts' gradients. Most rules about stale or wrong gradients check them
    here."""

    update: Update
    cohorts: list[Cohort]
    step: Step | None
    """This is the event of the `optimizer.step()`, or `None` for an update that was seen only as a change of the
    weights."""


class Clipped(Struct, frozen=True):
    """The program clips the gradients of these cohorts. `misplaced-clip` and `scaled-grad` check that it is the right
    time."""

    clip: GradClipped
    cohorts: list[Cohort]


class FedAgain(Struct, frozen=True):
    """An update applies a gradient to cohorts that the steps before it had skipped, though they were not frozen.

    It is sent just before `Applied`, and tells `missing-grad` that their gradient is back.
    """

    cohorts: list[Cohort]


class Skipped(Struct, frozen=True):
    """An optimizer's step finds `.grad` to be `None` on these cohorts, for `missing-grad` and `discarded-grad`."""

    update: Update
    cohorts: list[Cohort]


class FirstRead(Struct, frozen=True):
    """The program reads a cohort's gradient, for the first time since a pass, a clear or an update.

    Loops without an optimizer are checked here, since the read may be for an update by hand.
    """

    cohort: Cohort
    site: Site


class Moved(Struct, frozen=True):
    """A cohort's weights were written to outside any optimizer's step. `is_reset` says that they are back at their
    first values. If the write is taken for an update from a gradient that is still in `.grad`, an `Applied` follows.
    """

    cohort: Cohort
    is_reset: bool


class Wasted(Struct, frozen=True):
    """A pass's gradient is gone from every trained leaf, and nothing had used any of it. `discarded-grad` reports
    it."""

    backward: Pass

"""Turns the ledger's curves into a report's history."""

from __future__ import annotations

import math

from gradwatch.ledger import series
from gradwatch.ledger.course import Course, Curve
from gradwatch.model.report import History, Series
from gradwatch.run.compose import locate


def history(course: Course) -> History:
    losses, updates = course.losses.kept, course.updates.kept
    return History(
        tuple(_series(curve, curve.values) for curve in losses if curve.values.size),
        tuple(_series(curve, curve.values, curve.clipped) for curve in updates if curve.values.size),
        tuple(_series(curve, curve.rates) for curve in updates if curve.rates.size),
        course.losses.omitted + course.updates.omitted,
    )


def _series(curve: Curve, values: series.Series, clipped: int | None = None) -> Series:
    optimizer = curve.owner.optimizer if curve.owner else None
    name = (optimizer.listed_as or optimizer.name or optimizer.kind) if optimizer else ""
    first, last = (x if math.isfinite(x) else None for x in (values.first[0], values.latest[-1][1]))
    return Series(name, locate(curve.site), tuple(values.buckets), first, last, clipped)

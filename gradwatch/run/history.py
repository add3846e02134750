"""This module turns the ledger's curves of the loss, the gradient's norm and the learning rate into `report.history`.

The ledger keeps a curve for each model's loss, and one for its updates, which holds the norm and the learning
rates. `assembly.py` calls this module for each report. A report has room for `MOST_SERIES` curves of each kind.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gradwatch.ledger import series
from gradwatch.ledger.curves import KEPT_FIRST, Curve, TrainingCurves
from gradwatch.model.report import MOST_SERIES, Finding, History, Series
from gradwatch.run.compose import locate


def history(curves: TrainingCurves, findings: Sequence[Finding]) -> History:
    """Return the curves for the report, with a count of those that were left out."""
    faulty = {name for finding in findings if finding.severity != "note" for name in finding.tensors}
    all_losses, all_updates = curves.losses.kept, curves.updates.kept
    losses, updates = _chosen(all_losses, faulty), _chosen(all_updates, faulty)
    left_out = len(all_losses) - len(losses) + len(all_updates) - len(updates)
    return History(
        tuple(_series(curve, curve.values) for curve in losses if curve.values.size),
        tuple(_series(curve, curve.values, curve.clipped) for curve in updates if curve.values.size),
        tuple(lr for curve in updates for lr in _lr_series(curve))[:MOST_SERIES],
        curves.losses.omitted + curves.updates.omitted + left_out,
    )


def _chosen(curves: list[Curve], faulty: set[str]) -> list[Curve]:
    """Put first the models with a NaN, an error or a warning. Of the rest, keep the first few and the latest that
    fit."""
    troubled = [
        curve for curve in curves if curve.values.nonfinite or any(leaf.name in faulty for leaf in curve.leaves)
    ]
    troubled.sort(key=lambda curve: not curve.values.nonfinite)
    rest = [curve for curve in curves if curve not in troubled]
    room = MOST_SERIES - len(troubled)
    if len(rest) > room > KEPT_FIRST:
        latest_count = room - KEPT_FIRST
        rest = rest[:KEPT_FIRST] + rest[-latest_count:]
    return (troubled + rest)[:MOST_SERIES]


def _lr_series(curve: Curve) -> Iterator[Series]:
    """Yield an optimizer's learning rate: one series, or the highest and the lowest if its groups differ."""
    if curve.lowest_lrs.size:
        yield replace(_series(curve, curve.lrs), group="highest")
        yield replace(_series(curve, curve.lowest_lrs), group="lowest")
    elif curve.lrs.size:
        yield _series(curve, curve.lrs)


def _series(curve: Curve, values: series.Series, clipped: int | None = None) -> Series:
    """Copy the `values` of one curve into the report's form, under the name of its optimizer.

    `clipped` counts the updates whose gradient a clip shrank. It is `None` if no clip ran, and for any other quantity.
    """
    optimizer = curve.owner.optimizer if curve.owner else None
    name = (optimizer.listed_as or optimizer.name or optimizer.kind) if optimizer else ""
    first, last = (value if math.isfinite(value) else None for value in (values.first[0], values.latest[-1][1]))
    return Series(name, locate(curve.site), tuple(values.buckets), first, last, clipped)

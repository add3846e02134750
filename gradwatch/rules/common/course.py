"""This module answers questions about the course of a run: what changed before a step, and whether a bad turn may have
been meant."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from gradwatch.ledger.course import Curve
from gradwatch.ledger.series import mean_of
from gradwatch.ledger.view import LedgerView
from gradwatch.model.report import Point
from gradwatch.model.values import Value
from gradwatch.rules.engine.rule import Draft, TraceLine

_JUST_BEFORE = 20
_JUST_AFTER = 3
_JUMP = 3
_LAYER_GROWTH = 30
GROWTH = 100
LATEST = 5


def one_for_each_line(drafts: Iterable[Draft]) -> Iterable[Draft]:
    """Keep one draft for the models that one line trains in turn: the latest, and a warning before a note."""
    return {
        draft.site.place: draft for draft in sorted(drafts, key=lambda candidate: candidate.severity != "note")
    }.values()


def figure(number: float) -> str:
    return f"{number:.3g}"


def start_level(curve: Curve) -> float:
    """Give the size of its first values; 0 where those are not known."""
    sizes = [abs(value) for value in curve.values.first if math.isfinite(value)]
    return max(sizes[0], statistics.median_low(sizes[:3])) if sizes else 0.0


def end_level(curve: Curve) -> float:
    """Give the lowest of its latest values, with NaN taken as infinite."""
    return min((value if value == value else math.inf for value in curve.values.last(LATEST)), default=0.0)


def has_grown(curve: Curve, factor: float = GROWTH) -> bool:
    return curve.values.size > LATEST and end_level(curve) >= factor * start_level(curve) > 0


def is_rate_search(updates: Curve | None) -> bool:
    """Has the rate been raised again and again, through orders of magnitude, and was it still rising near the end?

    A search spends as long in each decade, so most of its rates are a small part of its last. A ramp's are not.
    """
    rates = [bucket.high for bucket in updates.lrs.buckets if bucket.high] if updates else []
    rises = [at for at, (before, after) in enumerate(pairwise(rates), 1) if after > before]
    return len(rises) >= 3 and 3 * rises[-1] >= 2 * len(rates) and rates[-1] >= 4 * statistics.median(rates)


def is_one_trial(ledger: LedgerView, curve: Curve) -> bool:
    """Did the same loop train another model well, as in a sweep, or did the program go on to such training?"""

    def is_well(other: Curve) -> bool:
        return other.values.size > LATEST and end_level(other) < start_level(other)

    def is_sibling(other: Curve) -> bool:
        is_earlier_stage = other.site != curve.site and other.leaves[:1] == curve.leaves[:1]
        return other.site.place == curve.site.place and not is_earlier_stage

    others = (other for other in ledger.losses() if other is not curve and is_well(other))
    return any(other.first_pass > curve.last_pass or is_sibling(other) for other in others)


def is_adversarial(ledger: LedgerView, curve: Curve) -> bool:
    """Does another loss, trained in turns with this one, run through this model, or this one through that model?"""

    def reaches(candidate: Curve, other: Curve) -> bool:
        return candidate.source is not None and other.owner is not None and other.owner in candidate.source.owners

    others = (
        candidate for candidate in ledger.losses() if candidate.owner is not curve.owner and candidate.overlaps(curve)
    )
    return any(reaches(candidate, curve) or reaches(curve, candidate) for candidate in others)


class Onset(NamedTuple):
    """This tells when a bad turn began, and what changed just before."""

    step: int
    last_well: int | None
    """Set where it is known only to lie between the two."""
    values: list[Value]
    lines: list[TraceLine]
    has_rate_jump: bool


def onset(ledger: LedgerView, curve: Curve, step: int, last_well: int | None = None) -> Onset:
    updates, values, lines, has_jump = ledger.updates_of(curve), [], [], False
    start = (step if last_well is None else last_well) - _JUST_BEFORE
    if updates and (rates := [bucket for bucket in updates.lrs.between(start, step) if bucket.mean is not None]):
        before, after = rates[0].low or 0.0, rates[-1].high or 0.0
        has_jump = after >= _JUMP * before > 0 and mean_of(rates[-1:]) >= mean_of(rates[:1])
        values.append(Value("learning rate", figure(after), figure(before) if has_jump else None))
        if has_jump:
            at = next(rate.last_step for rate in rates if (rate.high or 0.0) >= _JUMP * before)
            text = f"the learning rate has risen from {figure(before)} to {figure(after)}"
            lines.append(TraceLine("update", text, updates.site, at))
    if updates and (
        peaks := [bucket.high for bucket in updates.values.between(step, step + _JUST_AFTER) if bucket.high]
    ):
        usual = mean_of(updates.values.between(start, step - 1))
        values.append(Value("gradient norm", figure(max(peaks)), figure(usual) if usual == usual else None))
    return Onset(step, last_well, values, lines, has_jump)


def first_layers(ledger: LedgerView, curve: Curve) -> list[Value]:
    """Give the tensors whose gradient was the first to grow for good, and to die, as far as the sampled steps show."""
    grown, dead = [], []
    for leaf in curve.leaves:
        norms = [(step, norm) for step, norm, _ in ledger.sizes_of(leaf) if norm is not None and math.isfinite(norm)]
        if not (alive := [point for point in norms if point[1]]):
            continue
        usual = alive[0][1]
        if norms[-1][1] == 0:
            dead.append((alive[-1][0], leaf.order, leaf.name))
        elif norms[-1][1] >= _LAYER_GROWTH * usual:
            step, norm = next(point for point in alive if point[1] >= _LAYER_GROWTH * usual)
            grown.append((step, -norm / usual, leaf.name))
    found = [Value("first seen to grow", min(grown)[2])] if grown else []
    return found + ([Value("first seen to die", min(dead)[2])] if dead else [])


def latest_change(ledger: LedgerView, curve: Curve) -> float:
    """Give ‖Δw‖/‖w‖ of the latest measured update, for the median weight. A first update is left out."""
    found: list[tuple[Point, int]] = [
        (p[-1], leaf.size) for leaf in curve.leaves if len(p := ledger.sizes_of(leaf)) > 2
    ]
    changes = sorted((change, size) for (_, _, change), size in found if change is not None and change == change)
    left = sum(size for _, size in changes) / 2
    for change, size in changes:
        if (left := left - size) <= 0:
            return change
    return 0.0

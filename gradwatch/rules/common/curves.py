"""This module answers questions about training curves: when one went wrong, and whether that may have been meant.

`diverging-loss`, `flat-loss`, `nonfinite-loss` and `dead-grad` use it. A `Curve` holds in `values` one model's losses,
or else its gradient norms, with the learning rates in `lrs`. The second kind is called `updates` here. A curve's
`owner` is its optimizer, and its `site` its line in the program. Older values are known only in *buckets* of several
steps, each with a `low`, a `mean` and a `high`. A *draft* is a finding in the making.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from gradwatch.ledger.curves import Curve
from gradwatch.ledger.series import mean_of
from gradwatch.ledger.view import LedgerView
from gradwatch.model.values import Value
from gradwatch.rules.engine.rule import Draft, TraceLine

_JUST_BEFORE = 20
"""This many steps before a problem began are searched for a cause."""
_JUST_AFTER = 3
"""The gradient norm's peak is looked for up to this many steps after it began."""
_JUMP = 3
"""A learning rate that rises by this factor just before a problem has jumped."""
_LAYER_GROWTH = 30
"""A tensor's gradient has grown once its norm is this many times the first that was measured."""
GROWTH = 100
"""A loss has diverged once it is this many times its first values."""
LATEST = 5
"""A curve's present level is judged from this many of its latest values."""


def one_for_each_line(drafts: Iterable[Draft]) -> Iterator[Draft]:
    """Mark drafts so that only one is reported for all the models that one line trains."""
    for draft in drafts:
        draft.is_one_for_its_line = True
        yield draft


def figure(number: float) -> str:
    """Format a number with three significant digits."""
    return f"{number:.3g}"


def start_level(curve: Curve) -> float:
    """Return the magnitude of the curve's first finite value, or the median of the first three if that is larger. It is
    0 if none of the first values was finite.
    """
    sizes = [abs(value) for value in curve.values.first if math.isfinite(value)]
    return max(sizes[0], statistics.median_low(sizes[:3])) if sizes else 0.0


def end_level(curve: Curve) -> float:
    """Return the lowest of the curve's latest values, with NaN taken as infinite."""
    return min((math.inf if math.isnan(value) else value for value in curve.values.last(LATEST)), default=0.0)


def has_grown(curve: Curve, factor: float = GROWTH) -> bool:
    """Return whether all the curve's latest values are at least `factor` times its first."""
    return curve.values.size > LATEST and end_level(curve) >= factor * start_level(curve) > 0


def is_lr_search(updates: Curve | None) -> bool:
    """Return whether the learning rate keeps rising exponentially until near the end, as in an LR range test.

    Such a search spends as long in each decade, so its median is a small part of its last value. A linear warm-up's is
    not.
    """
    lrs = [bucket.high for bucket in updates.lrs.buckets if bucket.high] if updates else []
    rises = [index for index, (before, after) in enumerate(pairwise(lrs), 1) if after > before]
    if len(rises) < 3:
        return False
    rises_in_last_third = 3 * rises[-1] >= 2 * len(lrs)
    return rises_in_last_third and lrs[-1] >= 4 * statistics.median(lrs)


def is_one_trial(ledger: LedgerView, curve: Curve) -> bool:
    """Return whether the curve may be just one failed trial among good ones, which makes its finding less severe.

    That is so if another loss has fallen, either at the same line, as in a sweep, or in training that came later. An
    earlier stage of the same model, which reached that line from another caller, does not count.
    """

    def has_improved(other: Curve) -> bool:
        return other.values.size > LATEST and end_level(other) < start_level(other)

    def is_in_same_loop(other: Curve) -> bool:
        is_earlier_stage = other.site != curve.site and other.leaves[:1] == curve.leaves[:1]
        return other.site.file_line == curve.site.file_line and not is_earlier_stage

    others = (other for other in ledger.losses() if other is not curve and has_improved(other))
    return any(other.first_pass > curve.last_pass or is_in_same_loop(other) for other in others)


def is_adversarial(ledger: LedgerView, curve: Curve) -> bool:
    """Return whether this model and another train in turns, and one's loss runs through the other, as in a GAN."""

    def reaches(candidate: Curve, other: Curve) -> bool:
        return other.owner is not None and other.owner in candidate.reached

    others = (
        candidate for candidate in ledger.losses() if candidate.owner is not curve.owner and candidate.overlaps(curve)
    )
    return any(reaches(candidate, curve) or reaches(curve, candidate) for candidate in others)


class Onset(NamedTuple):
    """This says at which step a problem began, and what changed just before it."""

    step: int
    last_ok_step: int | None
    """Where the start is known only roughly, it lies between this step and `step`. It is `None` if `step` is exact."""
    values: list[Value]
    lines: list[TraceLine]
    """`values` and `lines` are ready to be put into a draft."""
    has_lr_jump: bool


def onset(ledger: LedgerView, curve: Curve, step: int, last_ok_step: int | None = None) -> Onset:
    """Describe the learning rate and the gradient's norm around the step at which a loss curve's problem began."""
    values: list[Value] = []
    lines: list[TraceLine] = []
    if (updates := ledger.updates_of(curve)) is None:
        return Onset(step, last_ok_step, values, lines, has_lr_jump=False)
    start = (step if last_ok_step is None else last_ok_step) - _JUST_BEFORE
    has_jump = False
    if lrs := [bucket for bucket in updates.lrs.between(start, step) if bucket.mean is not None]:
        before = lrs[0].low or 0.0
        after = lrs[-1].high or 0.0
        has_jump = after >= _JUMP * before > 0 and mean_of(lrs[-1:]) >= mean_of(lrs[:1])
        # A `Value` shows a label and a figure, and optionally the earlier figure that it has changed from.
        values.append(Value("learning rate", figure(after), figure(before) if has_jump else None))
        if has_jump:
            jumped_at = next(bucket.last_step for bucket in lrs if (bucket.high or 0.0) >= _JUMP * before)
            text = f"the learning rate has risen from {figure(before)} to {figure(after)}"
            lines.append(TraceLine("update", text, updates.site, jumped_at))
    if peaks := [bucket.high for bucket in updates.values.between(step, step + _JUST_AFTER) if bucket.high]:
        usual = mean_of(updates.values.between(start, step - 1))
        values.append(Value("gradient norm", figure(max(peaks)), None if math.isnan(usual) else figure(usual)))
    return Onset(step, last_ok_step, values, lines, has_jump)


def first_layers(ledger: LedgerView, curve: Curve) -> list[Value]:
    """Return values that name the tensor whose gradient grew first, and the one whose gradient turned zero first.

    Only the steps at which the tensors were measured are known, and only a gradient that is still large, or still zero,
    counts. Ties go to the larger growth, and to the earlier layer.
    """
    grown: list[tuple[int, float, str]] = []
    dead: list[tuple[int, float, str]] = []
    for leaf in curve.leaves:
        norms = [(step, norm) for step, norm, _ in ledger.sizes_of(leaf) if norm is not None and math.isfinite(norm)]
        if not (nonzero := [(step, norm) for step, norm in norms if norm]):
            continue
        _, first_norm = nonzero[0]
        _, last_norm = norms[-1]
        last_nonzero_step, _ = nonzero[-1]
        if last_norm == 0:
            dead.append((last_nonzero_step, leaf.order, leaf.name))
        elif last_norm >= _LAYER_GROWTH * first_norm:
            step, norm = next((step, norm) for step, norm in nonzero if norm >= _LAYER_GROWTH * first_norm)
            grown.append((step, -norm / first_norm, leaf.name))
    values = []
    for label, candidates in (("first seen to grow", grown), ("first seen to die", dead)):
        if candidates:
            *_, name = min(candidates)
            values.append(Value(label, name))
    return values


def latest_change(ledger: LedgerView, curve: Curve) -> float:
    """Return ‖Δw‖/‖w‖ of the latest measured update, as a median over the tensors that is weighted by their sizes.

    A tensor's first two measured updates are left out, since those are often large in a healthy run.
    """
    changes = []
    for leaf in curve.leaves:
        if len(points := ledger.sizes_of(leaf)) > 2:
            _, _, change = points[-1]
            if change is not None and not math.isnan(change):
                changes.append((change, leaf.size))
    elements_to_median = sum(size for _, size in changes) / 2
    for change, size in sorted(changes):
        elements_to_median -= size
        if elements_to_median <= 0:
            return change
    return 0.0

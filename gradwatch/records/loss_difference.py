"""This module measures how the losses of one update differ between two recorded runs, for `gradwatch compare`.

An update's loss is the sum over its backward passes, averaged over the ranks. `judge.py` decides what the result means.
"""

from __future__ import annotations

import math

import numpy as np

from gradwatch.records.runs import Update
from gradwatch.records.tolerance import (
    distances,
)

_LEAST_LOSS_SCALE = 7
"""A loss scale is taken to be at least 2 to this power."""


def loss_difference(a: Update, b: Update, least_scale: float = 0.0) -> float | None:
    """Return the relative difference of two updates' losses, or `None` if either is unknown.

    It is relative to the passes' absolute losses, and to at least `least_scale`, since their sum may be near zero. It
    is infinite if only one loss is NaN or infinite, and 0 if both are.
    """
    if a.loss is None or b.loss is None:
        return None
    distance = float(distances(np.array([a.loss]), np.array([b.loss])))
    scale = max(
        sum(abs(backward.loss or 0.0) for backward in update.passes) / len(update.rank_steps) for update in (a, b)
    )
    return distance / max(scale, least_scale) if 0 < distance < math.inf else distance


def is_loss_scaled(a: Update, b: Update, tolerance: float) -> bool:
    """Is one loss the other times a large power of two, as under a loss scale for float16?"""
    if not a.loss or not b.loss or not 0 < b.loss / a.loss < math.inf:
        return False
    power = math.log2(b.loss / a.loss)
    return abs(round(power)) >= _LEAST_LOSS_SCALE and abs(power - round(power)) <= 2 * tolerance

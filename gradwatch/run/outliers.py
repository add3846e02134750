"""This module scores the rows of a batch by how far their values lie outside those of the batches before it.

`sample_ranking.py` uses it to find the sample behind a spike or a NaN. Where there are few earlier rows, the range
comes from the middle values of all rows, the batch's own included.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_MOST_COLUMNS = 256
"""Rows of up to this many elements are compared element by element too."""
_FEWEST_EARLIER = 32
"""With fewer earlier rows than this, their lowest and highest values are not trusted as the range."""
_USUALLY_FINITE = 0.9
"""A NaN or infinity marks a row only if at least this share of the earlier rows have none."""


class Scores(NamedTuple):
    distances: Any
    """For each row, this is its furthest feature's distance from the earlier range, in widths of that range.

    It is zero or negative for a row that lies inside the range."""
    nonfinite: Any
    """For each row, whether it holds NaN or infinity where rows seldom do."""


def scores(rows: Any, earlier: Sequence[Any]) -> Scores:
    """Score each row of the batch `rows` against the `earlier` batches.

    Each batch is a matrix with one row for each sample. Their widths may differ, as those of padded sequences do.
    """
    by_column = rows.shape[1] <= _MOST_COLUMNS and all(other.shape[1] == rows.shape[1] for other in earlier)
    features, *before = (_features(matrix, by_column) for matrix in (rows, *earlier))
    is_finite = np.concatenate([np.isfinite(matrix).all(1) for matrix in (rows, *earlier)])
    is_usually_finite = not earlier or is_finite[len(rows) :].mean() >= _USUALLY_FINITE
    nonfinite = ~is_finite[: len(rows)] & is_usually_finite
    if sum(map(len, before)) >= _FEWEST_EARLIER:
        reference = np.concatenate(before)
        low, high = reference.min(0), reference.max(0)
    else:  # take the middle 70% of all rows, and widen that range by its own width on each side
        low, high = np.quantile(np.concatenate([features, *before]), (0.15, 0.85), axis=0)
        low, high = low - (high - low), high + (high - low)
    width = np.where(high > low, high - low, np.maximum(np.abs(high), 1.0))
    return Scores((np.maximum(features - high, low - features) / width).max(1), nonfinite)


def _features(rows: Any, by_column: bool) -> Any:
    """Sum each row up by its extremes, mean, spread, order of magnitude and signs, taking NaN and infinity for 0.

    With `by_column`, each element and its sign are features too.
    """
    rows = np.where(np.isfinite(rows), rows, 0)
    lowest, highest = rows.min(1).astype(float), rows.max(1).astype(float)
    sizes = np.maximum(-lowest, highest)
    signs = lowest < 0, lowest == 0, highest == 0, lowest == highest
    summary = np.stack([lowest, highest, rows.mean(1, dtype=float), highest - lowest, np.log(sizes + 1e-30), *signs], 1)
    return np.concatenate([summary, rows, rows < 0, rows == 0], 1) if by_column else summary

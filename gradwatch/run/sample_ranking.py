"""This module ranks the samples behind an incident, with the likeliest cause of the spike or the NaN first.

`flight_recorder.py` calls it with the evidence that `observe/probes/suspects.py` has read. A *row* is one sample of a
batch. The first of these that singles out some rows decides the order: NaN or infinity in data that is usually finite,
a gradient that is not finite or is most of the batch's, and values far from those of earlier batches. If none does, the
order is a guess, by the gradient where that was measured and otherwise by the values.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradwatch.model.incidents import BatchEvidence, Matrix, RankedBy, SampleEvidence, Suspects
from gradwatch.run import outliers

_MOST_LISTED = 8
_CLEAR_SHARE = 0.6
"""A row stands out if it has this share of the squared gradient, in a batch of at least `_FEWEST_ROWS`."""
_FEWEST_ROWS = 4
_CLEAR_DISTANCE = 3.0
"""A row stands out if it lies outside the range of the earlier batches by this many times the width of that range."""


class _Ranking(NamedTuple):
    by: RankedBy
    scores: Any
    """This is an array with a score for each row. The highest is the likeliest. Where some rows are not finite, they
    score infinity and the others zero."""
    stands_out: bool
    """This is true if the top rows are far ahead of the rest. Otherwise the order is a guess."""


def rank_samples(evidence: SampleEvidence) -> Suspects:
    """Rank the samples of the batch that most likely caused the incident.

    Where several batches took part, or may have, the gradient cannot be matched to one of them. They are then ranked by
    their values alone, and the batch whose worst row stands out most is chosen.
    """
    batches, row_norms = evidence
    with np.errstate(all="ignore"):
        if not batches:
            return _suspects(_by_gradient(row_norms, len(row_norms[0]) if row_norms else 0), None)
        ranked = [(_rank(batch, row_norms if len(batches) == 1 else []), batch) for batch in batches]
        ranking, likeliest = max(ranked, key=lambda pair: _strength(pair[0]))
        return _suspects(ranking, likeliest)._replace(is_batch_finite=_are_finite(batches))


def _are_finite(batches: Sequence[BatchEvidence]) -> bool | None:
    """Tell whether all batches were finite as loaded. Return `None` if that depends on one of which it is unknown."""
    answers = [batch.is_finite for batch in batches]
    if False in answers:
        return False
    return None if None in answers else True


def _rank(batch: BatchEvidence, row_norms: Sequence[Matrix]) -> _Ranking | None:
    by_values, by_gradient = _by_values(batch), _by_gradient(row_norms, batch.size)
    is_gradient_clear = by_gradient is not None and by_gradient.stands_out
    if by_values and by_values.stands_out and (by_values.by == "nonfinite" or not is_gradient_clear):
        return by_values
    return by_gradient or by_values


def _by_gradient(row_norms: Sequence[Matrix], count: int) -> _Ranking | None:
    """Rank by the first layer that has an axis of `count` rows, and a gradient other than zero.

    `row_norms` has, for each layer near the loss, the norms of its gradient over all but the first two axes. If more
    than half of the rows are not finite, the gradient singles out none, and the result is `None`.
    """
    for norms in row_norms:
        if count and count in norms.shape:
            squares = norms.astype(float) ** 2
            rows = squares if squares.ndim == 1 else squares.sum(1 if len(squares) == count else 0)
            if (broken := ~np.isfinite(rows)).any():
                if 2 * broken.sum() > count:
                    return None
                return _Ranking("gradient", np.where(broken, np.inf, 0.0), stands_out=True)
            if rows.sum():
                shares = rows / rows.sum()
                return _Ranking("gradient", shares, count >= _FEWEST_ROWS and shares.max() >= _CLEAR_SHARE)
    return None


def _by_values(batch: BatchEvidence) -> _Ranking | None:
    """Rank by the batch's own tensors, each compared with earlier batches. Return `None` if none was read."""
    by_field = [outliers.scores(rows, earlier) for rows, earlier in batch.fields]
    if not by_field:
        return None
    if (nonfinite := np.any([scores.nonfinite for scores in by_field], 0)).any():
        return _Ranking("nonfinite", np.where(nonfinite, np.inf, 0.0), stands_out=True)
    distances = np.max([scores.distances for scores in by_field], 0)
    # The worst row stands out only if at most half of the rows lie even a tenth as far out as it does.
    is_few = 2 * np.sum(distances > max(distances.max() / 10, 0)) <= max(batch.size, 2)
    return _Ranking("values", distances, distances.max() >= _CLEAR_DISTANCE and is_few)


def _strength(ranking: _Ranking | None) -> tuple[bool, float]:
    return (ranking.stands_out, np.nanmax(ranking.scores)) if ranking else (False, -math.inf)


def _suspects(ranking: _Ranking | None, batch: BatchEvidence | None) -> Suspects:
    """List the rows in the order of their scores, by their indices in the data set where those are known."""
    indices = batch.indices if batch else None
    rows: Sequence[int] = range(len(indices or ()))
    suspects = Suspects()
    if ranking:
        scores = np.nan_to_num(ranking.scores, nan=0.0, posinf=np.inf)
        rows = [int(row) for row in np.argsort(-scores, kind="stable")]
        rows = [row for row in rows if scores[row] == np.inf] or rows  # beside a NaN, the others are of no interest
        share = float(scores.max()) if ranking.by == "gradient" and scores.max() <= 1 else None
        suspects = Suspects((), ranking.by, bool(ranking.stands_out), share)
    samples = tuple(indices[row] if indices else row for row in rows[:_MOST_LISTED])
    if batch is None:
        return suspects._replace(samples=samples)
    return suspects._replace(
        samples=samples,
        dataset=batch.dataset if indices else "",
        loaded_at=batch.loaded_at,
        may_be_reordered=len(indices or ()) > 1 and not batch.keeps_order,
    )

"""This module measures how far two runs are apart in one step, whether or not that is more than rounding.

`judge.py` calls it for every step that the runs share. The figures are the `steps` of `gradwatch compare --json`, and
the curves and the heat map of `--html`. They are estimates, made from the short random projections that a record holds
of each tensor.
"""

from __future__ import annotations

import numpy as np

from gradwatch.records.difference_fields import finite
from gradwatch.records.result import StepDifference
from gradwatch.records.runs import Floats, Rows
from gradwatch.records.step_pair import StepPair, module_of
from gradwatch.records.tolerance import (
    distances,
    overall,
    ratios,
    sizes,
)


def measure_step(pair: StepPair, tolerance: float | None) -> StepDifference:
    """Return the relative differences over the tensors that either run updated, and the gradient's for each module.

    `tolerance` is only passed on. It is `None` for a step that was not judged.
    """
    a, b = pair.a, pair.b
    rows = np.flatnonzero(a.is_updated | b.is_updated)

    def difference(ours: Floats, theirs: Floats) -> float | None:
        if not len(rows):
            return None
        return _rounded(overall(distances(ours[rows], theirs[rows]), sizes(ours[rows], theirs[rows])))

    return StepDifference(
        pair.step,
        weights=difference(a.weights, b.weights),
        gradient=difference(a.grads, b.grads),
        update=difference(a.changes, b.changes),
        tolerance=_rounded(tolerance),
        modules=_gradient_by_module(pair, rows),
    )


def _gradient_by_module(pair: StepPair, rows: Rows) -> dict[str, float | None]:
    """Return the relative difference of the gradients at `rows`, with the tensors of each module taken as one."""
    ours, theirs = pair.a.grads[rows], pair.b.grads[rows]
    names = [module_of(pair.a.infos[row].name) for row in rows]
    index_of = {name: index for index, name in enumerate(dict.fromkeys(names))}
    indices = np.array([index_of[name] for name in names], np.intp)
    squared_distances = np.bincount(indices, distances(ours, theirs) ** 2).astype(float)
    squared_norms = np.bincount(indices, sizes(ours, theirs) ** 2).astype(float)
    relative = np.sqrt(ratios(squared_distances, squared_norms))
    return dict(zip(index_of, map(_rounded, relative.tolist())))


def _rounded(number: float | None) -> float | None:
    """Round an estimate to three digits, and turn one that is not finite into `None`."""
    return None if finite(number) is None else float(f"{number:.3g}")

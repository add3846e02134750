"""This module works out how many of an evaluation's samples belong to the training set, and how many surely do not.

The rules `leaked-samples` and `dropped-samples`, and the report's summary of the data, use it. A `LoaderPass` is one
iteration over a `DataLoader`. Its `members` are the samples that its sampler draws from, where those are known, and
`is_part` says that a list of indices chose them. Its `rows` are those of its first batches, each as a `digest`, or
hash, of its values. `trains` and `evaluates` hold the optimizers whose models it trained or evaluated.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from gradwatch.experiments.loader_events import LoaderPass, Sample

_DISTINCT = 0.99
"""Where fewer of the training samples than this are distinct, equal rows arise by chance."""


class Overlap(NamedTuple):
    """Of an evaluation's `size` samples, `shared` are also in the training set."""

    size: int
    shared: int
    held_out: int
    """This many are surely not in the training set. Of the rest, nothing is known."""
    covers_training: bool
    """This tells whether the whole training set is among them, as when a model labels all the data."""
    is_by_index: bool
    """This is true if the samplers' indices were compared, and false if the rows' values were."""


def training_for(evaluation: LoaderPass, passes: Sequence[LoaderPass]) -> list[LoaderPass]:
    """Return the earlier passes that trained the evaluated model. A new optimizer starts afresh, as each fold does."""
    earlier = passes[: passes.index(evaluation)]
    return [other for other in earlier if not other.trains.isdisjoint(evaluation.evaluates)]


def overlap(evaluation: LoaderPass, training: Sequence[LoaderPass]) -> Overlap | None:
    """Compare by the samplers' indices where they choose from the same data sets, and otherwise by the rows seen.

    Return `None` if there is no training, or there are no rows to compare.
    """
    if not training:
        return None
    sources = list({other.source: other for other in training}.values())
    if evaluation.members and all(other.members for other in sources):
        trained = frozenset[Sample]().union(*(other.members or () for other in sources))
        shared = len(evaluation.members & trained)
        is_part = any(other.is_part for other in (evaluation, *sources))
        if shared and (is_part or evaluation.members == trained):
            size = len(evaluation.members)
            return Overlap(
                size, shared, held_out=size - shared, covers_training=shared == len(trained), is_by_index=True
            )
    return _by_rows(evaluation, training, sources)


def _by_rows(evaluation: LoaderPass, training: Sequence[LoaderPass], sources: list[LoaderPass]) -> Overlap | None:
    """Compare by the hashes of the rows that were seen. `sources` has one pass for each training set."""
    digests: defaultdict[Sample | None, list[int]] = defaultdict(list)
    for row in (row for other in training for row in other.rows):
        digests[row.sample].append(row.digest)
    trained = {digest for of_sample in digests.values() for digest in of_sample}
    rows = {row.digest for row in evaluation.rows}
    if not rows or not trained:
        return None
    shared = len(rows & trained)
    are_repeats_equal = [len(set(of_sample)) == 1 for of_sample in digests.values() if len(of_sample) > 1]
    # With augmentation, or before the whole training set has been seen, a row that matches none may still be of it.
    is_steady = all(other.is_fixed for other in sources) or (bool(are_repeats_equal) and all(are_repeats_equal))
    is_distinct = len(trained) >= _DISTINCT * len(digests) and len(rows) >= _DISTINCT * len(evaluation.rows)
    if None in digests or not (is_steady and is_distinct) or any(other.size is None for other in sources):
        return Overlap(len(rows), shared, held_out=0, covers_training=False, is_by_index=False)
    unseen = max(sum(other.size or 0 for other in sources) - len(digests), 0)
    held_out = max(len(rows) - shared - unseen, 0)
    return Overlap(len(rows), shared, held_out, covers_training=shared == len(trained), is_by_index=False)

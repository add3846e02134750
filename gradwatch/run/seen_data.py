"""This module sums up the training and evaluation data that `gradwatch check` has seen, for its report.

A `LoaderPass` is one iteration over a `DataLoader`, and its `source` identifies the dataset.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gradwatch.experiments.loader_events import LoaderPass
from gradwatch.experiments.overlap import overlap, training_for
from gradwatch.model.report import SeenData
from gradwatch.report.wording import plural
from gradwatch.run.compose import locate

_MOST_OF_EACH = 3


def seen_data(passes: Sequence[LoaderPass], fields: Mapping[object, tuple[tuple[str, str], ...]]) -> list[SeenData]:
    """Give an entry for each of the first few training sets and evaluation sets. `fields` describes each source's
    batches."""
    training = {seen.source: seen for seen in reversed(passes) if seen.trains}
    evaluations = {seen.source: seen for seen in passes if seen.is_evaluation}
    found = [
        SeenData("training", _training(seen), fields.get(seen.source, ()), locate(seen.site))
        for seen in list(reversed(training.values()))[:_MOST_OF_EACH]
    ]
    for seen in list(evaluations.values())[:_MOST_OF_EACH]:
        own = () if seen.source in training else fields.get(seen.source, ())
        found.append(SeenData("evaluation", _evaluation(seen, passes), own, locate(seen.site)))
    return [*found, SeenData("evaluation", "none was seen")] if found and not evaluations else found


def _training(seen: LoaderPass) -> str:
    """Describe a training set, as in "1,000 samples, 998 distinct, shuffled"."""
    rows = seen.rows
    parts = [] if seen.size is None else [plural(seen.size, "sample")]
    distinct = f"{len({row.digest for row in rows}):,} distinct"
    if rows:
        parts.append(distinct if len(rows) == seen.size else f"{distinct} of {len(rows):,} seen")
    if seen.is_shuffled is not None:
        parts.append("shuffled" if seen.is_shuffled else "in order")
    return ", ".join(parts)


def _evaluation(seen: LoaderPass, passes: Sequence[LoaderPass]) -> str:
    """Describe an evaluation set by its size, and by how many of its samples were trained on."""
    size = plural(len(seen.rows) if seen.size is None else seen.size, "sample")
    if (found := overlap(seen, training_for(seen, passes))) is None:
        return size
    if found.is_by_index:
        return f"{size}, {found.shared:,} of them in the training set"
    return f"{size}, {found.shared:,} of them equal to a row that was trained on"

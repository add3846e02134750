"""This module sums up the training and evaluation data that `gradwatch check` has seen, for its report.

A `LoaderPass` is one iteration over a `DataLoader`, and its `source` identifies the dataset. Its `rows` stand for the
samples of its first batches. A pass that was used neither to train nor to evaluate a model is left out.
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
    """Return an entry for each of a few training sets and evaluation sets.

    `fields` has, for each source, the name and a description of each tensor of its batches. A training set is described
    by its first pass, and an evaluation set by its last. The sets of each kind come in the order of their first passes.
    If there is only training data, a last entry says so.
    """
    training: dict[object, LoaderPass] = {}
    for loader_pass in passes:
        if loader_pass.trains:
            training.setdefault(loader_pass.source, loader_pass)
    evaluations = {loader_pass.source: loader_pass for loader_pass in passes if loader_pass.is_evaluation}
    entries = [
        SeenData("training", _training(loader_pass), fields.get(loader_pass.source, ()), locate(loader_pass.site))
        for loader_pass in list(training.values())[:_MOST_OF_EACH]
    ]
    for loader_pass in list(evaluations.values())[:_MOST_OF_EACH]:
        new_fields = () if loader_pass.source in training else fields.get(loader_pass.source, ())
        entries.append(SeenData("evaluation", _evaluation(loader_pass, passes), new_fields, locate(loader_pass.site)))
    return [*entries, SeenData("evaluation", "none was seen")] if entries and not evaluations else entries


def _training(loader_pass: LoaderPass) -> str:
    """Describe a training set, as in "1,000 samples, 998 distinct, shuffled"."""
    rows = loader_pass.rows
    parts = [] if loader_pass.size is None else [plural(loader_pass.size, "sample")]
    distinct = f"{len({row.digest for row in rows}):,} distinct"
    if rows:
        parts.append(distinct if len(rows) == loader_pass.size else f"{distinct} of {len(rows):,} seen")
    if loader_pass.is_shuffled is not None:
        parts.append("shuffled" if loader_pass.is_shuffled else "in order")
    return ", ".join(parts)


def _evaluation(loader_pass: LoaderPass, passes: Sequence[LoaderPass]) -> str:
    """Describe an evaluation set by its size, and by how many of its samples were trained on."""
    size = plural(len(loader_pass.rows) if loader_pass.size is None else loader_pass.size, "sample")
    if (common := overlap(loader_pass, training_for(loader_pass, passes))) is None:
        return size
    if common.is_by_index:
        return f"{size}, {common.shared:,} of them in the training set"
    return f"{size}, {common.shared:,} of them equal to a row that was trained on"

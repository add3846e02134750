"""These records describe the training samples behind an *incident*: a spike of the loss or the gradient, or a NaN.

They let the report say which rows of the batch probably caused it. `observe/probes/suspects.py` reads the evidence, and
`run/sample_ranking.py` turns it into `Suspects`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from gradwatch.model.subjects import NOWHERE, Site

RankedBy = Literal["", "gradient", "nonfinite", "values"]
"""Rows are ranked by their share of the gradient, by holding NaN or infinity, or by how far their values lie outside
those of earlier batches. The empty string means that they could not be ranked."""
Matrix = Any
"""This is a NumPy array with one row for each sample."""


class BatchEvidence(NamedTuple):
    """This is a batch that the step with the incident was trained on, or may have been."""

    indices: list[int] | None
    """These are its samples' indices in the data set, or `None` where the data set has none."""
    size: int
    fields: Sequence[tuple[Matrix, Sequence[Matrix]]]
    """This pairs each tensor of the batch with the same tensor of the batches before it."""
    is_finite: bool | None
    """This tells whether it was finite as the loader gave it, and is `None` where that is no longer known."""
    dataset: str
    """This is the name of the data set's class."""
    loaded_at: Site
    """This is the line that iterates over the loader."""
    keeps_order: bool
    """This tells whether its rows are known to be in the order of `indices`."""


class SampleEvidence(NamedTuple):
    """This is what the observer has read for one incident."""

    batches: Sequence[BatchEvidence]
    row_norms: Sequence[Matrix]
    """For each of the layers nearest the loss, this has the gradient's norm over all but the first two axes, or over
    all but the first where it has no more than two."""


class Suspects(NamedTuple):
    """These are the samples of an incident's batches, with the likeliest cause first. The default stands for no
    evidence."""

    samples: tuple[int, ...] = ()
    ranked_by: RankedBy = ""
    stands_out: bool = False
    """This tells whether the first sample is far ahead of what is usual. Otherwise the order is a guess."""
    share: float | None = None
    """This holds the first sample's share of the squared gradient at the model's output."""
    dataset: str = ""
    """This is the class of the data set that `samples` index. It is empty where they count the rows of the batch."""
    loaded_at: Site = NOWHERE
    is_batch_finite: bool | None = None
    may_be_reordered: bool = False
    """This tells whether a `collate_fn` of the program's made the batch, and so may have sorted its rows."""

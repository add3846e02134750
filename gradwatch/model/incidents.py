"""What the observer can tell of the samples behind an incident."""

from __future__ import annotations

from typing import Literal, NamedTuple

from gradwatch.model.subjects import NOWHERE, Site

RankedBy = Literal["", "gradient", "nonfinite", "values"]
"""Rows are ranked by their share of the gradient, by holding NaN or infinity, or by how far out their values lie."""


class Suspects(NamedTuple):
    """The samples of some backward passes, with the likeliest cause of trouble first."""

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

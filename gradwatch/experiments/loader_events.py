"""This module defines what `gradwatch check` has seen of the program's `DataLoader`s, as plain data.

A *pass* here is one iteration over a loader, such as an epoch or an evaluation. `observe/loader_passes.py` fills a
`LoaderPass` in for each, and the rules on dropped, leaked and repeated samples read them. So does `run/seen_data.py`,
for the report's lines on the data.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from gradwatch.model.events import Moment
from gradwatch.model.subjects import Optimizer, Site

Sample = tuple[int, int]
"""A sample is named by its dataset's number and its index there, with any `Subset` or `ConcatDataset` resolved."""


class Row(NamedTuple):
    """One row of a batch is kept as a hash of its values, with the sample that it is if that is known."""

    digest: int
    sample: Sample | None


@dataclass(eq=False)
class LoaderPass:
    """One iteration over a loader is sent to the rules as it begins, and is filled in as its batches come."""

    site: Site
    """This is the line that iterates over the loader."""
    began: Moment
    """This gives the training step at which the iteration began."""
    source: Hashable
    """This key is equal for passes over the same samples."""
    size: int | None
    """This tells how many samples the sampler draws from, where that is known."""
    members: frozenset[Sample] | None
    """These are the samples that the sampler draws from, where they are known."""
    is_part: bool
    """This tells whether `members` were chosen by a list of indices."""
    is_fixed: bool
    """This tells whether the data set only indexes tensors, and so gives the same row every time."""
    is_shuffled: bool | None
    """This is `None` where the sampler does not show it."""
    drawn: int | None
    """The sampler yields this many samples in one pass, before `drop_last`. It is `None` if that is not known."""
    batch_size: int | None
    drops_last: bool
    workers: int
    batches: list[list[Row]] = field(default_factory=list)
    """These are the first batches, up to a few thousand rows in all."""
    is_whole: bool = True
    """This tells whether `batches` holds every batch so far."""
    count: int = 0
    """This counts all batches so far."""
    has_ended: bool = False
    """This tells whether the loader was iterated to its end."""
    trains: set[Optimizer | None] = field(default_factory=set)
    """This holds the optimizers that have applied its gradients. `None` stands for updates by hand."""
    evaluates: set[Optimizer | None] = field(default_factory=set)
    """This holds the optimizers whose models were run on it without a gradient, or in eval mode."""
    only_predicts: bool = True
    """This is false once a trained model has run on it with a gradient, or with its running statistics in training."""
    fields: int = 0
    """A batch holds this many tensors. Floats of one shape count once, since they may be views of one input."""
    width: int = 0
    """A row holds this many numbers."""
    losses: list[bytes] = field(default_factory=list)
    """These are the bytes of its first few losses under `DistributedDataParallel`, for comparing the ranks."""
    is_replicated: bool = False
    """This tells whether it has fed a model under `DistributedDataParallel`."""

    @property
    def rows(self) -> list[Row]:
        return [row for batch in self.batches for row in batch]

    @property
    def is_evaluation(self) -> bool:
        """Was a trained model evaluated on this pass, and nothing trained on it?"""
        return bool(self.evaluates) and not self.trains

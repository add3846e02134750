"""What `check` has seen of the program's loaders, as plain data."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from gradwatch.model.events import Moment
from gradwatch.model.subjects import Optimizer, Site

Sample = tuple[int, int]
"""This holds the number of a data set below any `Subset` or `ConcatDataset`, and an index into it."""


class Row(NamedTuple):
    digest: int
    sample: Sample | None


@dataclass(eq=False)
class LoaderPass:
    """This is one pass over a loader. It is sent as it begins, and fills up as the batches come."""

    site: Site
    began: Moment
    source: Hashable
    """It is equal for passes over the same samples."""
    size: int | None
    """This tells how many samples the sampler draws from, where that is known."""
    members: frozenset[Sample] | None
    is_part: bool
    """This tells whether `members` were chosen by a list of indices."""
    is_fixed: bool
    """This tells whether the data set only indexes tensors, and so gives the same row every time."""
    is_shuffled: bool | None
    drawn: int | None
    """How many samples the sampler gives in one pass."""
    batch_size: int | None
    drops_last: bool
    workers: int
    batches: list[list[Row]] = field(default_factory=list)
    """This holds the first few thousand rows."""
    is_whole: bool = True
    """This tells whether `batches` holds every batch so far."""
    count: int = 0
    has_ended: bool = False
    trains: set[Optimizer | None] = field(default_factory=set)
    """This holds the optimizers that have applied its gradients. `None` stands for updates by hand."""
    evaluates: set[Optimizer | None] = field(default_factory=set)
    """This holds the optimizers whose models were run on it without a gradient, or in eval mode."""
    only_predicts: bool = True
    """This is false once a trained model has run on it with a gradient, or with its running statistics in training."""
    fields: int = 0
    """How many tensors a batch holds. Floats of one shape count once, since they may be views of one input."""
    width: int = 0
    """How many numbers a row holds."""
    losses: list[bytes] = field(default_factory=list)
    """This holds its first few losses under `DistributedDataParallel`."""
    is_replicated: bool = False
    """This tells whether it has fed a model under `DistributedDataParallel`."""

    @property
    def rows(self) -> list[Row]:
        return [row for batch in self.batches for row in batch]

    @property
    def is_evaluation(self) -> bool:
        return bool(self.evaluates) and not self.trains

"""These are the events from which a report tells what trained, and how it went. They change no count in the ledger.

The ledger keeps the first two for the table of parameters. `UpdateMeasured` also feeds `log`, `vanishing-grad` and
`exploding-grad`. The others are for `flat-loss` and `nonfinite-loss`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from gradwatch.model.subjects import Leaf, Leaves, NonfiniteOrigin, Optimizer, Site


class UpdateMeasured(NamedTuple):
    """This has each leaf's gradient norm, and the relative change of its weights, in one update. `step` counts the
    updates of the whole run."""

    step: int
    optimizer: Optimizer | None
    leaves: Leaves
    grad_norms: Sequence[float]
    changes: Sequence[float | None]
    lrs: Mapping[Leaf, float] = MappingProxyType({})


class ParametersFound(NamedTuple):
    """The models in training have these parameters besides the tracked leaves, each with whether it is frozen."""

    frozen: Mapping[Leaf, bool]


class FitMeasured(NamedTuple):
    """This is a classifier's mean loss on some of a pass's samples."""

    number: int
    site: Site
    loss: float
    shuffled: float
    """This is the loss with each prediction set against the labels of all those samples."""


class LossExplained(NamedTuple):
    """This tells where a pass's loss turned NaN or infinite."""

    cause: NonfiniteOrigin


class NonfiniteCrash(NamedTuple):
    """An exception at `site` has ended the program, while it held this tensor that is not finite."""

    site: Site
    step: int
    name: str
    cause: NonfiniteOrigin | None


class LossesSkipped(NamedTuple):
    """The run ends on a loss that is not finite, about `passes` forward passes after the last backward pass."""

    site: Site
    step: int
    passes: int
    cause: NonfiniteOrigin | None

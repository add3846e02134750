"""The events from which a report tells what trained. They change no count in the ledger."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from gradwatch.model.subjects import Leaf, Leaves, Optimizer


class UpdateMeasured(NamedTuple):
    """The sizes of the leaves' gradients, and of their changes against the weights. `step` counts the run's updates."""

    step: int
    optimizer: Optimizer | None
    leaves: Leaves
    grad_norms: Sequence[float]
    changes: Sequence[float | None]
    rates: Mapping[Leaf, float] = MappingProxyType({})


class ParametersFound(NamedTuple):
    """Modules that take part have these parameters besides the tracked leaves."""

    frozen: Mapping[Leaf, bool]

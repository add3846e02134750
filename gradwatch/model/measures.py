"""These events carry measurements of how training goes: sizes of gradients and updates, and losses that are not finite.

The observer sends them, mostly on the few *sampled* steps at which it reads values. Each class says what receives it. A
*leaf* stands for a tensor that gets a `.grad`, and a *site* is a line of the user's program.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from gradwatch.model.subjects import Leaf, Leaves, NonfiniteOrigin, Optimizer, Site


class UpdateMeasured(NamedTuple):
    """This has the gradient norm and the change of each of `leaves`, in one sampled update.

    It feeds the report's table of parameters, the option `log`, `vanishing-grad` and `exploding-grad`.
    """

    step: int
    """This counts the updates of the whole run, and not only those of this model."""
    optimizer: Optimizer | None
    """This is `None` for an update by hand."""
    leaves: Leaves
    grad_norms: Sequence[float]
    changes: Sequence[float | None]
    """Each is ‖Δw‖/‖w‖, or `None` where it was not measured."""
    lrs: Mapping[Leaf, float] = MappingProxyType({})


class ParametersFound(NamedTuple):
    """The models in training also have these parameters, which no backward pass or optimizer has touched.

    The ledger gives them rows in the report's table of parameters.
    """

    frozen: Mapping[Leaf, bool]
    """This has all those parameters, each with whether its `requires_grad` is off."""


class FitMeasured(NamedTuple):
    """This is a classifier's mean loss on some samples of the backward pass `number`, for `flat-loss`."""

    number: int
    site: Site
    loss: float
    shuffled: float
    """This is the loss with each prediction scored against the labels of all those samples. It is about the same as
    `loss` if the predictions have nothing to do with their own labels."""


class LossExplained(NamedTuple):
    """This tells where a pass's loss turned NaN or infinite."""

    cause: NonfiniteOrigin


class NonfiniteCrash(NamedTuple):
    """An exception at `site` has ended the program, which held a tensor `name` with NaN or infinity in it.

    It is sent to `nonfinite-loss` where the exception looks like the program's own check for that.
    """

    site: Site
    step: int
    name: str
    cause: NonfiniteOrigin | None
    """This is `None` where the operation that made those values was not found."""
    leaves: Leaves = ()
    """The tensor was computed from these leaves, whose steps then take the place of `step`."""


class LossesSkipped(NamedTuple):
    """The run ends on a loss that is not finite, about `passes` forward passes after the last backward pass.

    So the program has probably skipped `backward()` for all those batches. `nonfinite-loss` reports it.
    """

    site: Site
    """This is the line of the last `backward()`, or `NOWHERE` if there was none."""
    step: int
    passes: int
    cause: NonfiniteOrigin | None

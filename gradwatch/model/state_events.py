"""Events about what surrounds an update: checkpoints, schedules, modes and options. Only the rules hear them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from gradwatch.model.events import PassNumber
from gradwatch.model.subjects import NOWHERE, Leaves, Optimizer, Site

LOW_RATES = (0.11, 0.011, 0.001)
"""Shares of the highest learning rate so far."""


@dataclass(eq=False, slots=True)
class ScheduleCounts:
    """One scheduler's history. A tick is a call of its `step`, and updates are those of its own optimizer."""

    key: int
    kind: str
    optimizer: Optimizer
    made_at: Site | None
    """`None` where it was made before the watch, or came out of a pickle."""
    stepped_at: Site = NOWHERE
    length: int | None = None
    """In ticks, where its arguments say so."""
    position: int = 0
    ticks: int = 0
    """Since the first update."""
    early_ticks: int = 0
    extra_ticks: int = 0
    """Those that followed another with no update in between."""
    is_placed: bool = False
    """Whether the program gives `step` an argument: the epoch, or a metric."""
    wants_metric: bool = False
    rises: int = 0
    falls: int = 0
    """Of that argument, from one tick to the next."""
    updates: int = 0
    passes: int = 0
    base: float = 0.0
    """The optimizer's rate before the scheduler first changed it."""
    peak: float = 0.0
    rate: float = 0.0
    """That of the latest update. Of several groups, every rate here is the highest."""
    is_rising: bool = False
    changed_at: int = 0
    """The number of the latest update whose rate differed from the one before it."""
    low_since: tuple[int, ...] = ()
    """For each of the `LOW_RATES` that the rate is now under, the first update of that stretch."""
    ended_at: int = 0
    """The first update after the rate had fallen to next to nothing, or the position had reached the length."""
    changes: int = 0
    """Ticks that changed the rate."""
    undone: int = 0
    """Those after which the updates went on at the rate of before."""
    undone_at: Site | None = None
    """The step of another scheduler."""
    scheduled: float = 0.0
    """The rate that the latest tick left."""
    remade: int = 0
    """How many schedulers the same line made before it, for the same optimizer, that each ticked at most once."""
    rival: Optimizer | None = None
    """An optimizer of like tensors, with no schedule, that has been making the updates while its own has made none."""
    rival_rate: float = 0.0
    rival_changes: int = 0
    """Ticks that changed the rate in that time."""
    kept: int = 0
    """Changes of the rate that lasted."""
    is_tick_in_loop: bool = True
    """Of its first tick."""
    last_tick_at: int = 0
    """Its count of updates at the latest tick."""
    settings: tuple[object, ...] = ()
    """The numbers that it was made with."""
    period: int | None = None
    """After so many ticks it goes on as a new one would, from the rate that it has got to."""


class ScheduleChecked(NamedTuple):
    counts: ScheduleCounts
    """A copy."""
    is_over: bool
    """Whether no more updates are expected."""
    files: tuple[str, ...] = ()
    """The user's."""


class SchedulerState(NamedTuple):
    key: int
    kind: str
    made_at: Site | None
    loaded_at: Site | None
    position: int
    rate: float | None
    """What it last gave the optimizer, or was loaded as having given it."""
    first_rate: float | None
    """What it gave the optimizer when it was made."""
    is_made_after_load: bool
    settings: tuple[object, ...]


class OptimizerState(NamedTuple):
    """An optimizer that has yet to make its first update."""

    optimizer: Optimizer
    leaves: Leaves
    loaded_at: Site | None
    loaded_rate: float | None
    loaded_initial_rate: float | None
    """`None` where the saved optimizer had no scheduler."""
    is_rate_rewritten: bool
    """Whether the program itself has set another rate since the load."""
    rate: float | None
    is_blank: bool
    """Whether it is known to need state of its own, such as momentum, and to have none."""
    has_loaded_weights: bool
    has_resumed_weights: bool
    """Whether its weights are from a checkpoint that holds some optimizer's state."""
    has_trained_weights: bool
    """Whether another optimizer has updated its tensors."""
    saved_at: Site | None
    """Where a checkpoint was read that holds the state of an optimizer like it."""
    schedulers: tuple[SchedulerState, ...]


class LostWeights(NamedTuple):
    """Weights that were in a checkpoint, and that the model does not have as training starts."""

    kind: Literal["unmatched", "overwritten", "replaced", "not loaded"]
    leaves: Leaves
    loaded_at: Site
    total: int
    """How many tensors were compared."""
    keys: tuple[str, str] | None = None
    """One that the checkpoint has, and one that the module wanted."""
    replaced_at: Site | None = None
    gone: int | None = None
    """Where they are new tensors: how many loaded ones are no longer trained."""


class LoadsChecked(NamedTuple):
    """The first backward pass since something was loaded is about to run."""

    optimizers: tuple[OptimizerState, ...]
    lost: tuple[LostWeights, ...]


class EvalMode(NamedTuple):
    """A module that a backward pass reaches in eval mode."""

    leaves: Leaves
    """Those of its tensors that the pass reaches."""
    module: str
    site: Site
    """The call that changed its mode."""
    latest_site: Site
    layers: tuple[str, ...]
    """The classes of the layers that behave differently in eval mode, from the first tensor that is reached on."""
    idle_passes: tuple[bool | None, bool | None]
    """For each of the two calls: whether the next forward pass went to no backward pass, if that was seen."""
    rounds: int
    """How often those lines have run, counting once between two backward passes."""
    has_trained: bool
    """Whether the program had chosen train mode for it, or had updated it in that mode."""
    is_set_for_training: bool
    """Whether, since the change, training or another `eval()` has directly followed a call of `eval()`."""


class EvalModesChecked(NamedTuple):
    """It replaces the last such event."""

    modes: tuple[EvalMode, ...]


class BatchesCounted(NamedTuple):
    """The count of batches of a BatchNorm layer whose extra batches have been traced was read."""

    forgotten: int
    """How far that count is behind the number of times that it was changed."""


class BrokenBuffer(NamedTuple):
    name: str
    share: float
    forward: Site
    is_inferred: bool
    backward: Site
    leaves: Leaves
    """Those of that pass."""
    step: int
    last_well: int | None
    """`None` where the pass that did it was seen."""
    is_statistic: bool
    """Whether it is a running mean or variance."""
    has_nan: bool
    is_rewritten: bool = False
    """Whether the program has written to it since, and left it broken."""
    was_mended: bool = False
    """Whether it has been broken before, and then finite again."""


class BuffersChecked(NamedTuple):
    broken: tuple[BrokenBuffer, ...]
    """All that are not finite now."""


class Underflow(NamedTuple):
    """A pass cast its gradient to float16, and a share of its size became zero. Without leaves, none did."""

    leaves: Leaves
    share: float
    typical: float
    """The mean size of the elements that were not zero."""
    cast: Site
    backward: Site


class NodesUnreached(NamedTuple):
    """The user's lines made graph nodes that this pass does not go through, so the scalars of the next are traced."""

    backward: Site
    number: PassNumber
    passes: int
    """How many are to be traced."""


class GraphGrew(NamedTuple):
    """The site has a larger graph than when its scalars were traced."""

    backward: Site


class OddOption(NamedTuple):
    """A name that resembles one of an optimizer's options, and that the optimizer's class does not mention."""

    holder: Literal["group", "attribute", "defaults"]
    name: str
    values: tuple[object, ...]
    option: str
    real: tuple[object, ...]
    """The values of that option, in the groups concerned. For a scale, both are of all the groups."""
    is_scale: bool


class OptionsChecked(NamedTuple):
    """Sent when any of it has changed."""

    optimizer: Optimizer
    odd: tuple[OddOption, ...]
    files: tuple[str, ...]
    """The user's."""

"""This module holds the events about what surrounds an update: checkpoints, schedules, modes and options. Only the
rules hear them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from gradwatch.model.events import PassNumber
from gradwatch.model.subjects import NOWHERE, Leaves, Optimizer, Site

LOW_RATES = (0.11, 0.011, 0.001)
"""These are shares of the highest learning rate so far."""


@dataclass(eq=False, slots=True)
class ScheduleCounts:
    """This is one scheduler's history. A tick is a call of its `step`, and updates are those of its own optimizer."""

    key: int
    kind: str
    optimizer: Optimizer
    made_at: Site | None
    """This is `None` where it was made before the watch, or came out of a pickle."""
    stepped_at: Site = NOWHERE
    length: int | None = None
    """This is its length in calls of `scheduler.step()`, where its arguments say so."""
    position: int = 0
    ticks: int = 0
    """This counts the calls of `scheduler.step()` since the first update."""
    early_ticks: int = 0
    extra_ticks: int = 0
    """This counts the calls that followed another with no update in between."""
    is_placed: bool = False
    """This tells whether the program gives `step` an argument: the epoch, or a metric."""
    wants_metric: bool = False
    rises: int = 0
    falls: int = 0
    """This counts the falls of that argument, from one call to the next."""
    updates: int = 0
    passes: int = 0
    base: float = 0.0
    """This is the optimizer's rate before the scheduler first changed it."""
    peak: float = 0.0
    rate: float = 0.0
    """This is the `lr` of the latest update. Of several groups, every rate here is the highest."""
    is_rising: bool = False
    changed_at: int = 0
    """This is the number of the latest update whose rate differed from the one before it."""
    low_since: tuple[int, ...] = ()
    """For each of the `LOW_RATES` that the `lr` is now under, this has the first update of that stretch."""
    ended_at: int = 0
    """This is the first update after the rate had fallen to next to nothing, or the position had reached the length."""
    changes: int = 0
    """This counts the calls that changed the `lr`."""
    undone: int = 0
    """This counts the changes after which the updates went on at the `lr` of before."""
    undone_at: Site | None = None
    """This is the step of another scheduler."""
    scheduled: float = 0.0
    """This is the rate that the latest tick left."""
    remade: int = 0
    """This tells how many schedulers the same line made before it, for the same optimizer, that each ticked at most
    once."""
    rival: Optimizer | None = None
    """This is an optimizer of like tensors, with no schedule, that has been making the updates while its own has made
    none."""
    rival_rate: float = 0.0
    rival_changes: int = 0
    """This counts the calls that changed the `lr` in that time."""
    kept: int = 0
    """This counts the changes of the `lr` that lasted."""
    is_tick_in_loop: bool = True
    """This tells whether its first `scheduler.step()` stood in a loop."""
    last_tick_at: int = 0
    """This is its count of updates at the latest tick."""
    settings: tuple[object, ...] = ()
    """This holds the numbers that it was made with."""
    period: int | None = None
    """After this many calls it goes on as a new one would, from the `lr` that it has got to."""


class ScheduleChecked(NamedTuple):
    counts: ScheduleCounts
    """This is a copy."""
    is_over: bool
    """This tells whether no more updates are expected."""
    files: tuple[str, ...] = ()
    """These are the user's source files."""


class SchedulerState(NamedTuple):
    key: int
    kind: str
    made_at: Site | None
    loaded_at: Site | None
    position: int
    rate: float | None
    """What it last gave the optimizer, or was loaded as having given it."""
    first_rate: float | None
    """This is what it gave the optimizer when it was made."""
    is_made_after_load: bool
    settings: tuple[object, ...]


class OptimizerState(NamedTuple):
    """This is an optimizer that has yet to make its first update."""

    optimizer: Optimizer
    leaves: Leaves
    loaded_at: Site | None
    loaded_rate: float | None
    loaded_initial_rate: float | None
    """This is `None` where the saved optimizer had no scheduler."""
    is_rate_rewritten: bool
    """This tells whether the program itself has set another rate since the load."""
    rate: float | None
    is_blank: bool
    """This tells whether it is known to need state of its own, such as momentum, and to have none."""
    has_loaded_weights: bool
    has_resumed_weights: bool
    """This tells whether its weights are from a checkpoint that holds some optimizer's state."""
    has_trained_weights: bool
    """This tells whether another optimizer has updated its tensors."""
    saved_at: Site | None
    """Where a checkpoint was read that holds the state of an optimizer like it."""
    schedulers: tuple[SchedulerState, ...]


class LostWeights(NamedTuple):
    """These weights were in a checkpoint, and the model does not have them as training starts."""

    kind: Literal["unmatched", "overwritten", "replaced", "not loaded"]
    leaves: Leaves
    loaded_at: Site
    total: int
    """How many tensors were compared."""
    keys: tuple[str, str] | None = None
    """This is a key that the checkpoint has, and one that the module wanted."""
    replaced_at: Site | None = None
    gone: int | None = None
    """Where they are new tensors: how many loaded ones are no longer trained."""


class LoadsChecked(NamedTuple):
    """The first backward pass since something was loaded is about to run."""

    optimizers: tuple[OptimizerState, ...]
    lost: tuple[LostWeights, ...]


class EvalMode(NamedTuple):
    """This is a module that a backward pass reaches in eval mode."""

    leaves: Leaves
    """These are the module's tensors that the pass reaches."""
    module: str
    site: Site
    """This is the call that changed its mode."""
    latest_site: Site
    layers: tuple[str, ...]
    """This holds the classes of the layers that behave differently in eval mode, from the first tensor that is reached
    on."""
    idle_passes: tuple[bool | None, bool | None]
    """For each of the two calls, this tells whether the next forward pass went to no backward pass, if that was
    seen."""
    rounds: int
    """How often those lines have run, counting once between two backward passes."""
    has_trained: bool
    """This tells whether the program had chosen train mode for it, or had updated it in that mode."""
    is_set_for_training: bool
    """This tells whether, since the change, training or another `eval()` has directly followed a call of `eval()`."""


class EvalModesChecked(NamedTuple):
    """It replaces the last such event."""

    modes: tuple[EvalMode, ...]


class BatchesCounted(NamedTuple):
    """The count of batches of a BatchNorm layer whose extra batches have been traced was read."""

    forgotten: int
    """This tells how far that count is behind the number of times that it was changed."""


class BrokenBuffer(NamedTuple):
    name: str
    share: float
    forward: Site
    is_inferred: bool
    backward: Site
    leaves: Leaves
    """These are the leaves of that pass."""
    step: int
    last_well: int | None
    """This is `None` where the pass that did it was seen."""
    is_statistic: bool
    """This tells whether it is a running mean or variance."""
    has_nan: bool
    is_rewritten: bool = False
    """This tells whether the program has written to it since, and left it broken."""
    was_mended: bool = False
    """This tells whether it has been broken before, and then finite again."""


class BuffersChecked(NamedTuple):
    broken: tuple[BrokenBuffer, ...]
    """These are all the buffers that are not finite now."""


class Underflow(NamedTuple):
    """A pass cast its gradient to float16, and a share of its size became zero. Without leaves, none did."""

    leaves: Leaves
    share: float
    typical: float
    """This is the mean size of the elements that were not zero."""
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
    """This is a name that resembles one of an optimizer's options, and that the optimizer's class does not mention."""

    holder: Literal["group", "attribute", "defaults"]
    name: str
    values: tuple[object, ...]
    option: str
    real: tuple[object, ...]
    """This holds the values of that option, in the groups concerned. For a scale, both are of all the groups."""
    is_scale: bool


class OptionsChecked(NamedTuple):
    """This is sent whenever the options that were checked have changed."""

    optimizer: Optimizer
    odd: tuple[OddOption, ...]
    files: tuple[str, ...]
    """These are the user's source files."""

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
    """The step of another scheduler, or else the assignment to a rate that the source suggests."""
    scheduled: float = 0.0
    """The rate that the latest tick left."""
    remade: int = 0
    """How many schedulers the same line made before it, for the same optimizer, that each ticked at most once."""
    rival: Optimizer | None = None
    """An optimizer of like tensors, with no schedule, that has been making the updates while its own has made none."""
    rival_rate: float = 0.0
    rival_changes: int = 0
    """Ticks that changed the rate in that time."""
    is_step_written: bool = True
    """False where it never ticked, and the user's files hold no call of its `step`."""


class ScheduleChecked(NamedTuple):
    counts: ScheduleCounts
    """A copy."""
    is_over: bool
    """Whether no more updates are expected."""


class SchedulerState(NamedTuple):
    kind: str
    made_at: Site | None
    loaded_at: Site | None
    position: int
    rate: float | None
    """What it last gave the optimizer, or was loaded as having given it."""
    first_rate: float | None
    """What it gave the optimizer when it was made."""
    is_made_after_load: bool


class OptimizerState(NamedTuple):
    """An optimizer that has yet to make its first update."""

    optimizer: Optimizer
    leaves: Leaves
    loaded_at: Site | None
    loaded_rate: float | None
    is_rate_rewritten: bool
    """Whether the program itself has set another rate since the load."""
    rate: float | None
    is_blank: bool
    """Whether it is known to need state of its own, such as momentum, and to have none."""
    has_loaded_weights: bool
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


class LoadsChecked(NamedTuple):
    """The first backward pass since something was loaded is about to run."""

    optimizers: tuple[OptimizerState, ...]
    lost: tuple[LostWeights, ...]


class EvalMode(NamedTuple):
    leaves: Leaves
    module: str
    site: Site
    layers: tuple[str, ...]
    """The classes of the layers that behave differently in eval mode."""
    is_for_validation: bool
    """Whether a pass with no backward followed. Otherwise a library set it."""
    was_training: bool
    """Whether the program had chosen train mode, or has validated like this before."""


class EvalModesChecked(NamedTuple):
    """These modules are in an eval mode that was not set for training. It replaces the last such event."""

    modes: tuple[EvalMode, ...]


class StatisticsRewritten(NamedTuple):
    """A gradient-free pass in train mode gave a number that the program read."""

    buffers: tuple[str, ...]
    forward: Site
    read: Site
    batches: int
    passes: int
    """So many batches went into the statistics without training, after so many backward passes."""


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


class BuffersChecked(NamedTuple):
    broken: tuple[BrokenBuffer, ...]
    """All that are not finite now."""


class Term(NamedTuple):
    """One of the numbers that a loss is a weighted sum of."""

    node: int
    operation: str
    weight: float
    items: float | None
    """How many elements it is the mean of."""
    is_of_tokens: bool
    """Whether that number leaves out padding."""
    divisors: tuple[float, ...]
    """The constants that it was divided by."""


class LossWeighed(NamedTuple):
    number: PassNumber
    terms: tuple[Term, ...]
    keeps_graph: bool


class Underflow(NamedTuple):
    """A pass cast its gradient to float16, and a share of its size became zero."""

    leaves: Leaves
    share: float
    typical: float
    """The mean size of the elements that were not zero."""
    cast: Site
    backward: Site


Fate = Literal["dropped", "overwritten", "added late", "added aside", "logged"]
"""A scalar is `added late` after the backward pass of the loss that it joins, and `added aside` before it."""


class UnusedScalar(NamedTuple):
    leaves: Leaves
    site: Site
    fate: Fate
    added_at: Site | None
    backward: Site
    passes: int


class UnusedLossesChecked(NamedTuple):
    """It replaces the last such event about this backward site."""

    backward: Site
    found: tuple[UnusedScalar, ...]


class IdleOption(NamedTuple):
    holder: Literal["group", "attribute", "defaults"]
    name: str
    value: str
    option: str
    """The real option that it resembles."""
    real: str
    """The value of that option."""
    site: Site | None
    """Inferred from the source."""


class OptionsChecked(NamedTuple):
    """It replaces the last such event about this optimizer."""

    optimizer: Optimizer
    idle: tuple[IdleOption, ...]

"""These events tell the rule `wrong-schedule` what the program does with its learning-rate schedulers.

`observe/tracking/schedulers.py` sends them, and `rules/state/schedule_history.py` adds them up, to find for example a
scheduler that is never stepped, or stepped too often. None is sent until the program has a scheduler. An `lr` is the
highest among an optimizer's groups, or `None` where that could not be read.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct

from gradwatch.model.events import PassNumber
from gradwatch.model.subjects import NOWHERE, Optimizer, Site


@dataclass(eq=False, slots=True)
class Scheduler:
    """A `Scheduler` stands for one of the program's schedulers. The observer fills it in as it learns more."""

    number: int
    """Schedulers are numbered from 1, in the order in which the watch met them."""
    kind: str
    """This is the name of its class."""
    optimizer: Optimizer
    made_at: Site | None
    """This is `None` where it was made before the watch, or came out of a pickle."""
    made_after: PassNumber
    """This many backward passes had begun when it was first seen."""
    wants_metric: bool
    """This tells whether its `step` takes a metric, as that of `ReduceLROnPlateau` does."""
    first_lr: float | None = None
    """This is the `lr` that its constructor left in the optimizer."""
    settings: tuple[object, ...] = ()
    """These are the numbers that it was made with, such as `T_max` and `gamma`."""
    period: int | None = None
    """After this many calls of `step` it goes on as a new one would from the current `lr`, as `StepLR` does after
    `step_size`. It is `None` for a scheduler that does not repeat itself."""
    length: int | None = None
    """Its decay is over after this many calls of `step`. It is `None` where its arguments do not say."""
    stepped_at: Site = NOWHERE
    """This is the line that calls its `step`, or `NOWHERE` until one has."""
    steps_in_loop: bool = True
    """This tells whether the call at `stepped_at` stands in a loop."""


class SchedulerFound(NamedTuple):
    """A scheduler is seen for the first time: as its constructor returns, or else at its first `step`."""

    scheduler: Scheduler
    lr_before: float | None
    """This is the optimizer's `lr` before the constructor ran, or `None` where that was not seen."""
    lr: float | None


class SchedulerStepped(Struct, frozen=True):
    """The program has called `scheduler.step()`."""

    scheduler: Scheduler
    passes: PassNumber
    """This many backward passes had begun by then."""
    lr: float | None
    """This is the optimizer's `lr` afterwards."""
    position: int
    """This is the scheduler's `last_epoch` afterwards."""
    has_argument: bool
    """This tells whether `step` was given an epoch or a metric."""
    argument: float | None
    """This is the epoch or the metric that `step` was given, where that is a number."""


class LrUsed(Struct, frozen=True):
    """An optimizer, with or without a scheduler, has made a step with these learning rates, one for each group."""

    optimizer: Optimizer
    passes: PassNumber
    lrs: list[float]


class LrLoaded(NamedTuple):
    """`load_state_dict` has set the learning rates of an optimizer that has a scheduler."""

    optimizer: Optimizer


class SchedulerReviewed(NamedTuple):
    """This asks the rule to judge the scheduler on what it has done so far. It is sent when the findings are reviewed,
    and before `SchedulerDropped`."""

    scheduler: Scheduler
    is_over: bool
    """This tells whether no more updates are expected."""
    may_step_unseen: bool
    """This tells whether it could have been stepped without our seeing it, as through a `step` of the program's own."""
    files: tuple[str, ...]
    """These are the user's source files."""


class SchedulerDropped(NamedTuple):
    """The observer has stopped following this scheduler, because it was freed or replaced, or there are too many."""

    scheduler: Scheduler


class OptimizerDropped(NamedTuple):
    """The observer has stopped following this optimizer's learning rate and its schedulers, because it was freed."""

    optimizer: Optimizer

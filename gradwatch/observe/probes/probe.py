"""This module says what a probe is, and calls those that are active.

A probe measures something that would be too slow to measure on every step, such as whether gradients are all zeros.
`tracking/passes.py` and `tracking/steps.py` call the active probes around each backward pass and each optimizer's step.
A probe is active while one of the conditions in its `active_on` holds, or while it has called `keep_active`. The
commonest condition is a *sampled* step, one of the few that the schedule picks for slow checks. On an ordinary step, no
probe is active.
"""

from __future__ import annotations

import enum
from collections.abc import Collection
from types import FrameType
from typing import TYPE_CHECKING, ClassVar, NamedTuple, TypeVar

import torch

from gradwatch.model.errors import own_failure
from gradwatch.model.requests import Measurement
from gradwatch.model.subjects import Leaves, Site
from gradwatch.observe.tracking.leaves import LeafGroup
from gradwatch.observe.tracking.optimizers import TrackedOptimizer
from gradwatch.observe.tracking.running import RunningPass
from gradwatch.observe.watch import OUT_OF_MEMORY

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

NEVER = 1 << 62
"""No backward pass has a number as high as this."""
_P = TypeVar("_P", bound="Probe")


class Trigger(enum.Enum):
    """A trigger makes probes active. Apart from the first, each is set off by a backward pass and holds until the
    next."""

    SAMPLED_STEP = enum.auto()
    """The schedule has chosen this step for reading values."""
    NEW_GRAPH = enum.auto()
    """The pass has other operations than the last from its line, and the schedule finds that worth following up."""
    RISKY_GRAPH = enum.auto()
    """The pass has an operation whose derivative can be infinite."""
    NONFINITE_LOSS = enum.auto()
    ODD_LOSS = enum.auto()
    """Its loss may be the start of a spike or of another incident."""
    UNKNOWN_LOSS = enum.auto()
    """Its loss is still on its way from the device."""
    EVAL_MODE = enum.auto()
    """It reaches a module in eval mode."""


class StepRound(NamedTuple):
    """This is one run of an optimizer's own code inside `step()`. A step that runs its closure several times has
    several."""

    optimizer: torch.optim.Optimizer
    record: TrackedOptimizer
    group: LeafGroup
    """These are its tensors, with or without a gradient, except those that an enclosing step has reported."""
    site: Site
    frame: FrameType
    round: int
    """Rounds are numbered from 1."""
    skipped: Leaves = ()
    """Before the step, these are the leaves without a gradient."""
    is_over: bool = False
    """After a round, this is true if `step` is returning."""


class Probe:
    """This class measures something that an ordinary step does not, and emits it as events for the rules to judge.

    Its methods from `before_backward` to `before_forward` are called only while it is active. If it was active as a
    pass or a step began, it is called at the end too. If it became active in between, it is called only at the end. The
    methods run with torch functions disabled, and what they raise does not reach the program. Between two calls a probe
    holds no tensor of the program's, and no graph beyond the end of its pass.
    """

    active_on: ClassVar[Collection[Trigger | Measurement]] = ()
    """It is active while one of these holds. A `Measurement` holds while a rule's request for it does."""
    needed_by_rules: ClassVar[tuple[str, ...]] = ()
    """If it fails, it is no longer called and these rules are turned off. With none, its failure stops all
    observation."""

    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.kept_active_from = NEVER
        """From the backward pass with this number on, it is active whatever `active_on` says."""

    def keep_active(self, from_pass: int = 0) -> None:
        """Be active from the backward pass with this number on, or at once, whatever `active_on` says."""
        if self.kept_active_from != from_pass:
            self.kept_active_from = from_pass
            self.observer.probes.update_active()

    def stop_keeping_active(self) -> None:
        """Be active only while a condition in `active_on` holds."""
        self.keep_active(NEVER)

    @property
    def is_kept_active(self) -> bool:
        """Return whether the probe has called `keep_active`, and the pass that it named has come."""
        return self.kept_active_from <= self.observer.pass_count

    def before_backward(self, running: RunningPass) -> None:
        """Handle a pass that is about to run. Its graph is whole, and still has what it saved."""

    def grads_added(self, running: RunningPass, group: LeafGroup) -> None:
        """Handle the pass's having added to these gradients. If something uses them in mid-pass, this comes in
        parts."""

    def after_backward(self, running: RunningPass) -> None:
        """Handle the end of a pass, also of one that raised."""

    def before_step(self, step: StepRound) -> None:
        """Handle a round of a step. The gradients are those that the optimizer is about to apply."""

    def after_step(self, step: StepRound) -> None:
        """Handle the end of a round, unless it raised."""

    def before_forward(self, frame: FrameType) -> None:
        """Prepare for the program's own code, which runs next in `frame`, after a pass or a step."""

    # The following are called on every probe, active or not.

    def before_stop(self, running: RunningPass) -> None:
        """Handle a pass that will never run, since the program is being stopped, as by `--steps`."""

    def before_report(self) -> None:
        """Bring the rules up to date for a report that is made outside any pass or step."""

    def finish(self) -> None:
        """Send what is left, as observation ends or pauses, or a notebook's cell ends. More passes may follow."""

    def close(self) -> None:
        """Observation has stopped, perhaps after a failure or in a forked child: take every hook off the program.

        It may come more than once, and after a pause more passes may follow.
        """


class Probes:
    """This class holds one observer's probes, and knows which are active."""

    def __init__(self, observer: Observer) -> None:
        self.all: list[Probe] = []
        self.active: tuple[Probe, ...] = ()
        """These probes have a condition that holds, or are kept active."""
        self.pass_triggers: tuple[Trigger, ...] = ()
        """This holds the triggers that the latest pass has set off."""
        self.due_at = NEVER
        """This is the next pass from which some probe is to be kept active."""
        self._observer = observer
        self._overriding: dict[str, list[Probe]] = {name: [] for name in vars(Probe) if not name.startswith("_")}
        """For each method of `Probe`, this lists the probes that override it, in the order in which they are called."""
        observer.schedule.on_change = self.update_active

    def add(self, probe: _P) -> _P:
        """Add a probe. Probes are called in the order in which they were added, except that `after_backward`,
        `after_step` and `finish` go in the opposite order."""
        self.all.append(probe)
        for name, probes in self._overriding.items():
            if getattr(type(probe), name) is not getattr(Probe, name):
                is_reversed = name.startswith("after") or name == "finish"
                probes.insert(0 if is_reversed else len(probes), probe)
        self.update_active()
        return probe

    def get(self, kind: type[_P]) -> _P:
        return next(probe for probe in self.all if isinstance(probe, kind))

    def update_active(self) -> None:
        """Work out anew which probes are active."""
        schedule, passes = self._observer.schedule, self._observer.pass_count
        holding = {*self.pass_triggers, *schedule.wanted}
        if schedule.sampled:
            holding.add(Trigger.SAMPLED_STEP)
        self.active = tuple(
            [probe for probe in self.all if probe.kept_active_from <= passes or not holding.isdisjoint(probe.active_on)]
        )
        self.due_at = min(
            [probe.kept_active_from for probe in self.all if probe.kept_active_from > passes], default=NEVER
        )

    def call_active(self, method: str, *args: object, also: Collection[Probe] = ()) -> None:
        """Call the method of the active probes, and of those in `also`. One that an earlier probe's event makes active
        is called too. One that runs out of memory only misses this call."""
        for probe in self._overriding[method]:
            if probe in self.active or probe in also:
                try:
                    getattr(probe, method)(*args)
                except (MemoryError, torch.OutOfMemoryError):
                    self._observer.watch.unchecked(OUT_OF_MEMORY)
                except own_failure() as error:
                    if not probe.needed_by_rules:
                        raise
                    self._retire(probe, error)

    def _retire(self, probe: Probe, error: Exception) -> None:
        """Stop calling a probe that has failed, and have the report name the rules that are lost with it."""
        self._overriding = {
            name: [other for other in probes if other is not probe] for name, probes in self._overriding.items()
        }
        probe.close()
        self._observer.watch.lose(probe.needed_by_rules, error)

    def call_all(self, method: str, *args: object) -> None:
        """Call the method of every probe, active or not."""
        self.call_active(method, *args, also=self.all)

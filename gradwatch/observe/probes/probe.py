"""This module says what a probe is, and calls those that are due.

A probe measures something that would be too slow to measure on every step, such as whether gradients are all zeros.
`tracking/passes.py` and `tracking/steps.py` call the active probes around each backward pass and each optimizer's step.
On a step that is not sampled, a probe is active only if a request or the pass itself triggers it, or if it has asked to
stay.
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
_P = TypeVar("_P", bound="Probe")


class Trigger(enum.Enum):
    """A trigger makes probes active. Apart from the first, each holds from one backward pass to the next."""

    SAMPLED_STEP = enum.auto()
    """The schedule has chosen this step for reading values."""
    NEW_GRAPH = enum.auto()
    """The pass has other operations than the last from its site, and the schedule finds that worth following up."""
    RISKY_GRAPH = enum.auto()
    """The pass has an operation whose derivative can be infinite."""
    NONFINITE_LOSS = enum.auto()
    ODD_LOSS = enum.auto()
    """Its loss may be the start of an incident."""
    UNKNOWN_LOSS = enum.auto()
    """Its loss is still on its way from the device."""
    EVAL_MODE = enum.auto()
    """It reaches a module in eval mode."""


class StepRound(NamedTuple):
    """This is one round of an optimizer's step. A step that runs its closure several times has several."""

    optimizer: torch.optim.Optimizer
    record: TrackedOptimizer
    group: LeafGroup
    """Its leaves, with or without a gradient, except those that a step around this one has taken."""
    site: Site
    frame: FrameType
    round: int
    """Rounds are numbered from 1."""
    skipped: Leaves = ()
    """Before the step, these are the leaves without a gradient."""
    is_over: bool = False
    """After a round, this tells whether `step` is returning."""


class Probe:
    """This class measures something that an ordinary step does not, and emits it as events for the rules to judge.

    It hears of passes and steps while one of its triggers holds, and between `stay()` and `leave()`. One that heard of
    a beginning hears of that end too; one that starts running in between hears only of the end. Its methods run with
    torch functions disabled, and what they raise does not reach the program. Between two calls it holds no
    tensor of the program's, and no graph beyond the end of its pass.
    """

    active_on: ClassVar[Collection[Trigger | Measurement]] = ()
    """It is active while one of these holds. A measurement holds while a rule's request for it does."""
    needed_by_rules: ClassVar[tuple[str, ...]] = ()
    """This holds the rules that are lost if it fails. Where none is named, its failure stops the whole watch."""

    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.kept_active_from = NEVER
        """This is the pass from which it runs whatever its triggers."""

    def keep_active(self, from_pass: int = 0) -> None:
        """Be active from the pass with this number on, or at once, whatever the triggers."""
        if self.kept_active_from != from_pass:
            self.kept_active_from = from_pass
            self.observer.probes.update_active()

    def stop_keeping_active(self) -> None:
        """Be active only while a trigger holds."""
        self.keep_active(NEVER)

    @property
    def is_kept_active(self) -> bool:
        """Return whether the probe is active because it has called `stay()`."""
        return self.kept_active_from <= self.observer.pass_count

    def before_backward(self, running: RunningPass) -> None:
        """Hear of a pass that is about to run. Its graph is whole, and still has what it saved."""

    def grads_added(self, running: RunningPass, group: LeafGroup) -> None:
        """Hear that the pass has added to these leaves. If something uses them in mid-pass, this comes in parts."""

    def after_backward(self, running: RunningPass) -> None:
        """Hear of the end of a pass, also of one that raised."""

    def before_step(self, step: StepRound) -> None:
        """Hear of a step. The gradients are those that the optimizer is about to apply."""

    def after_step(self, step: StepRound) -> None:
        """Hear of the end of a step, unless it raised."""

    def before_forward(self, frame: FrameType) -> None:
        """Hear that the program's own code runs next, after a pass or a step."""

    # Every probe hears of the following, running or not.

    def before_stop(self, running: RunningPass) -> None:
        """Hear that the program is being stopped, so that this pass will never run."""

    def before_report(self) -> None:
        """Bring the rules up to date for a report that is made outside any pass or step."""

    def finish(self) -> None:
        """Send what is left, as the watch ends or pauses, or a notebook's cell ends. More passes may follow."""

    def close(self) -> None:
        """Observation has stopped, perhaps after a failure or in a forked child: take every hook off the program.

        It may come more than once, and after a pause more passes may follow.
        """


class Probes:
    """This class holds one observer's probes, and knows which are active."""

    def __init__(self, observer: Observer) -> None:
        self.all: list[Probe] = []
        self.active: tuple[Probe, ...] = ()
        """These probes have a trigger that holds, or have asked to stay."""
        self.pass_triggers: tuple[Trigger, ...] = ()
        """This holds the triggers that the latest pass has set off."""
        self.due_at = NEVER
        """This is the next pass at which a probe has asked to run."""
        self._observer = observer
        self._hearing: dict[str, list[Probe]] = {name: [] for name in vars(Probe) if not name.startswith("_")}
        observer.schedule.on_change = self.update_active

    def add(self, probe: _P) -> _P:
        """Probes hear of a beginning in the order in which they were added, and of an end in the opposite order."""
        self.all.append(probe)
        for name, hearing in self._hearing.items():
            if getattr(type(probe), name) is not getattr(Probe, name):
                hearing.insert(0 if name.startswith("after") or name == "finish" else len(hearing), probe)
        self.update_active()
        return probe

    def get(self, kind: type[_P]) -> _P:
        return next(probe for probe in self.all if isinstance(probe, kind))

    def update_active(self) -> None:
        """Work out anew which probes are active."""
        schedule, passes = self._observer.schedule, self._observer.pass_count
        holding = {*self.pass_triggers, *schedule.wanted, *([Trigger.SAMPLED_STEP] if schedule.sampled else ())}
        self.active = tuple(
            [probe for probe in self.all if probe.kept_active_from <= passes or not holding.isdisjoint(probe.active_on)]
        )
        self.due_at = min(
            [probe.kept_active_from for probe in self.all if probe.kept_active_from > passes], default=NEVER
        )

    def call_active(self, method: str, *args: object, also: Collection[Probe] = ()) -> None:
        """Call the method of the active probes. One that an earlier probe's event makes active is called too."""
        for probe in self._hearing[method]:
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
        self._hearing = {name: [other for other in told if other is not probe] for name, told in self._hearing.items()}
        probe.close()
        self._observer.watch.lose(probe.needed_by_rules, error)

    def call_all(self, method: str, *args: object) -> None:
        """Call the method of every probe, active or not."""
        self.call_active(method, *args, also=self.all)

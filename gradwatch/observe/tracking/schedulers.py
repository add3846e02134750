"""This module reports each learning-rate scheduler, each `scheduler.step()`, and the `lr` that each `optimizer.step()`
then uses, for the rule `wrong-schedule`.

The wrappers in `hooks/loads_and_modes.py` call it for schedulers, and `steps.py` for an optimizer's step, but only
while the program has some scheduler. It only describes what happens, in the events of `model/schedule_events.py`. The
rule does the counting, and judges a scheduler when it is *reviewed*, which `probes/schedules.py` has done now and then.
`probes/loads.py` asks here for an optimizer's schedulers.
"""

from __future__ import annotations

import functools
import numbers
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import lr_scheduler

from gradwatch.model import schedule_events as ev
from gradwatch.model.subjects import Site
from gradwatch.observe import private
from gradwatch.observe.naming.names import Names
from gradwatch.observe.naming.sites import site_of, stack, variables
from gradwatch.observe.tracking.bytecode import is_in_loop
from gradwatch.observe.tracking.optimizers import Snapshot, TrackedOptimizer, as_number, highest_lr, lrs_of

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_MOST_PER_OPTIMIZER = 8
_MOST_OPTIMIZERS = 64
_DESCRIBED_STEPS = 2
"""The line of `scheduler.step()` is looked up until it has run this often during training. Later calls cost less."""
_LENGTHS = ("T_max", "total_steps", "total_iters")
"""PyTorch's schedulers keep their number of steps in one of these attributes."""
_SETTINGS = (*_LENGTHS, "step_size", "gamma", "T_0", "T_mult", "eta_min", "start_factor", "end_factor", "power")


@dataclass(eq=False, slots=True)
class TrackedScheduler:
    """This is the observer's record of one scheduler, to which it refers weakly."""

    ref: weakref.ref[Any]
    key: int
    """This is the `id` that the scheduler had."""
    optimizer_key: int
    """This is the `id` of the optimizer that it was given, which may be a trainer's wrapper."""
    owner: _ScheduledOptimizer
    subject: ev.Scheduler
    """This is the plain data that stands for the scheduler in events."""
    before: Snapshot | None = None
    """This is its optimizer as the constructor found it, or `None` where the constructor was not seen."""
    first_position: int = 0
    """This is its `last_epoch` as the constructor left it."""
    loaded_at: Site | None = None
    """This is the line that loaded its state, if one has. `probes/loads.py` sets it."""
    has_optimizer_stepped: bool = False
    has_stepped: bool = False
    steps_in_training: int = 0
    """This counts the calls of its `step` that came after a step of its optimizer."""
    is_inner: bool = False
    """This is true if another scheduler holds it, as a `SequentialLR` does."""


@dataclass(eq=False, slots=True)
class _ScheduledOptimizer:
    """This is an optimizer whose learning rate is followed, with the schedulers that it has, if any."""

    record: TrackedOptimizer
    schedulers: list[TrackedScheduler] = field(default_factory=list)


class Schedulers:
    """This class knows the program's schedulers, and which optimizer each belongs to."""

    def __init__(self, observer: Observer, names: Names) -> None:
        self.by_id: dict[int, TrackedScheduler] = {}
        self.count = 0
        """This many schedulers have been met so far."""
        self._observer = observer
        self._names = names
        self._optimizers: dict[int, _ScheduledOptimizer] = {}

    def of(self, optimizer: torch.optim.Optimizer) -> list[TrackedScheduler]:
        """Return the optimizer's living schedulers, leaving out those that another holds."""
        owner = self._optimizers.get(id(optimizer))
        candidates = owner.schedulers if owner and owner.record() is optimizer else []
        return [tracked for tracked in candidates if tracked.ref() is not None and not tracked.is_inner]

    def find(self, scheduler: Any) -> TrackedScheduler | None:
        """Return the scheduler's record, or `None` if it is unknown or has been given another optimizer."""
        tracked = self.by_id.get(id(scheduler))
        if tracked and tracked.ref() is scheduler and tracked.optimizer_key == id(vars(scheduler).get("optimizer")):
            return tracked
        return None

    def scheduler_created(
        self, frame: FrameType, scheduler: Any, arguments: object, result: object, before: Snapshot | None
    ) -> None:
        """Follow a scheduler whose constructor has just returned. `before` is its optimizer as the constructor found
        it."""
        while frame.f_back and frame.f_code.co_name == "__init__" and variables(frame).get("self") is scheduler:
            frame = frame.f_back  # past the constructors of a subclass, to the line that calls it
        if (tracked := self._track(scheduler, site_of(frame), before)) and before:
            self._mark_inner(tracked.owner)

    def scheduler_stepped(self, frame: FrameType, scheduler: Any, arguments: Sequence[object], *_: object) -> None:
        """Report a call of `scheduler.step()` that has just returned, unless the scheduler's own constructor made
        it."""
        tracked = self.find(scheduler)
        if tracked is None and not private.is_stepped_only_by_constructor(scheduler):
            tracked = self._track(scheduler, made_at=None, before=None)
        if tracked is None:
            return
        if tracked.steps_in_training < _DESCRIBED_STEPS:
            self._describe_step(tracked, scheduler, frame)
        tracked.has_stepped = True
        tracked.steps_in_training += tracked.has_optimizer_stepped
        has_argument = bool(arguments) and arguments[0] is not None
        self._observer.emit(
            ev.SchedulerStepped(
                tracked.subject,
                self._observer.pass_count,
                highest_lr(scheduler.optimizer),
                position(scheduler),
                has_argument,
                as_number(arguments[0]) if has_argument else None,
            )
        )

    def optimizer_stepped(self, optimizer: torch.optim.Optimizer) -> None:
        """Report the learning rates of an `optimizer.step()` that has just returned."""
        if (owner := self._owner_for(optimizer)) and (lrs := lrs_of(optimizer)):
            for tracked in owner.schedulers:
                tracked.has_optimizer_stepped = True
            self._observer.emit(ev.LrUsed(owner.record.subject, self._observer.pass_count, lrs))

    def optimizer_loaded(self, optimizer: torch.optim.Optimizer) -> None:
        """Report that `load_state_dict` has set the optimizer's learning rates, if it has a scheduler."""
        if schedulers := self.of(optimizer):
            self._observer.emit(ev.LrLoaded(schedulers[0].subject.optimizer))

    def review(self, is_over: bool) -> None:
        """Have the rule judge every scheduler, and drop those that were freed after use. `is_over` is true if no more
        updates are expected."""
        self._drop_dead_optimizers()
        for owner in self._optimizers.values():
            for tracked in list(owner.schedulers):
                if tracked.ref() is None and tracked.steps_in_training and not tracked.is_inner:
                    self._drop(tracked)
                else:
                    self._review(tracked, is_over)

    def _owner_for(self, optimizer: torch.optim.Optimizer) -> _ScheduledOptimizer | None:
        """Return the optimizer's entry, making one if it is new, or `None` if too many optimizers are followed."""
        if (owner := self._optimizers.get(id(optimizer))) and owner.record() is optimizer:
            return owner
        self._drop_dead_optimizers()
        if len(self._optimizers) >= _MOST_OPTIMIZERS:
            return None
        owner = self._optimizers[id(optimizer)] = _ScheduledOptimizer(self._observer.optimizers.record_of(optimizer))
        return owner

    def _track(self, scheduler: Any, made_at: Site | None, before: Snapshot | None) -> TrackedScheduler | None:
        """Begin to follow a scheduler, or return `None` if it has no optimizer or too many optimizers are followed.

        It replaces one that the same line made for the same optimizer, if that optimizer has stepped since. An
        optimizer with too many schedulers loses its oldest.
        """
        observer, optimizer = self._observer, vars(scheduler).get("optimizer")
        if not isinstance(optimizer, torch.optim.Optimizer):
            return None
        if (owner := self._owner_for(observer.optimizers.unwrapped(optimizer))) is None:
            return None
        self.count += 1
        kind, wants_metric = type(scheduler).__name__, isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
        subject = ev.Scheduler(self.count, kind, owner.record.subject, made_at, observer.pass_count, wants_metric)
        tracked = TrackedScheduler(weakref.ref(scheduler), id(scheduler), id(optimizer), owner, subject, before)
        if before:
            tracked.first_position = position(scheduler)
            subject.first_lr = highest_lr(optimizer)
            subject.settings = _settings(scheduler)
            subject.period = _period(scheduler)
        lr_before = (before.lr or 0.0) if before else None
        observer.emit(ev.SchedulerFound(subject, lr_before, highest_lr(optimizer)))
        for old in list(owner.schedulers):
            is_replaced = made_at and old.subject.made_at == made_at and old.has_optimizer_stepped
            if is_replaced or old.key == tracked.key or len(owner.schedulers) >= _MOST_PER_OPTIMIZER:
                self._drop(old)
        owner.schedulers.append(tracked)
        self.by_id[tracked.key] = tracked
        return tracked

    def _describe_step(self, tracked: TrackedScheduler, scheduler: Any, frame: FrameType) -> None:
        """Note the line that steps the scheduler, whether it or a caller is in a loop, and the schedule's length."""
        self._mark_inner(tracked.owner)
        subject, frames = tracked.subject, stack(frame)
        subject.stepped_at = site_of(frame)
        subject.length = _length(scheduler)
        # Loops above the script's top level, such as a test runner's, do not count.
        script_index = next(
            (index for index, caller in enumerate(frames) if caller.f_code.co_name == "<module>"), len(frames)
        )
        subject.steps_in_loop = any(map(is_in_loop, frames[: script_index + 1]))

    def _mark_inner(self, owner: _ScheduledOptimizer) -> None:
        """Mark those of an optimizer's schedulers that another of them holds, as an attribute or in a list."""
        living = [scheduler for tracked in owner.schedulers if (scheduler := tracked.ref()) is not None]
        values = [value for scheduler in living for value in vars(scheduler).values()]
        held = {id(item) for value in values for item in (value if type(value) in (list, tuple) else (value,))}
        for tracked in owner.schedulers:
            tracked.is_inner |= tracked.key in held

    def _review(self, tracked: TrackedScheduler, is_over: bool) -> None:
        """Ask the rule to judge a scheduler, unless another holds it.

        It may have been stepped unseen if its class has a `step` of its own, or its `last_epoch` has moved without a
        load.
        """
        if tracked.is_inner:
            return
        may_step_unseen = False
        if (scheduler := tracked.ref()) is not None:
            has_own_step = getattr(type(scheduler).step, "__module__", "") != lr_scheduler.__name__
            may_step_unseen = has_own_step or (position(scheduler) != tracked.first_position and not tracked.loaded_at)
        made_at = tracked.subject.made_at
        lines = (made_at.file_line, *made_at.callers) if made_at else ()
        files = dict.fromkeys([*self._names.files, *(line.file for line in lines)])
        self._observer.emit(ev.SchedulerReviewed(tracked.subject, is_over, may_step_unseen, tuple(files)))

    def _drop(self, tracked: TrackedScheduler) -> None:
        self._review(tracked, is_over=False)
        self._observer.emit(ev.SchedulerDropped(tracked.subject))
        tracked.owner.schedulers.remove(tracked)
        if self.by_id.get(tracked.key) is tracked:
            del self.by_id[tracked.key]

    def _drop_dead_optimizers(self) -> None:
        for key, owner in list(self._optimizers.items()):
            if owner.record() is None:
                del self._optimizers[key]
                for tracked in owner.schedulers:
                    self._review(tracked, is_over=True)
                self._observer.emit(ev.OptimizerDropped(owner.record.subject))
                self.by_id = {key: tracked for key, tracked in self.by_id.items() if tracked.owner is not owner}


def position(scheduler: Any) -> int:
    """Return the scheduler's `last_epoch`, or 0 where it has none."""
    value = vars(scheduler).get("last_epoch")
    return int(float(value)) if isinstance(value, numbers.Real) else 0


def _length(scheduler: Any) -> int | None:
    """Return the number of calls of `step` after which the scheduler's decay is over, if that is known."""
    state = vars(scheduler)
    if phase := private.last_phase(scheduler):  # a `SequentialLR`
        last_scheduler, begins_at = phase
        length = _length(last_scheduler)
        return length and length + begins_at
    if isinstance(scheduler, lr_scheduler.ConstantLR) or state.get("start_factor", 1) < state.get("end_factor", 0):
        return None  # a warm-up
    # The schedules of Transformers are partial functions.
    functions = state.get("lr_lambdas") or [None]
    keywords = functions[0].keywords if type(functions) is list and type(functions[0]) is functools.partial else {}
    for length in (keywords.get("num_training_steps"), *map(state.get, _LENGTHS)):
        if isinstance(length, numbers.Real) and 1 <= float(length) < 1e18:
            return int(float(length))
    return None


def _settings(scheduler: Any) -> tuple[object, ...]:
    """Return the scheduler's main arguments, by which the rule recognises the same schedule when it is made again."""
    state = vars(scheduler)
    milestones = state.get("milestones")
    arguments = tuple(as_number(state.get(name)) for name in _SETTINGS)
    return (*arguments, tuple(sorted(milestones)) if isinstance(milestones, dict) else ())


def _period(scheduler: Any) -> int | None:
    """Return the number of steps after which the schedule repeats itself from the current `lr`, or `None` if it does
    not."""
    if isinstance(scheduler, lr_scheduler.ExponentialLR | lr_scheduler.MultiplicativeLR):
        return 1
    state = vars(scheduler)
    period = state.get("step_size") or state.get("total_size") or (state.get("T_mult") == 1 and state.get("T_0"))
    return int(float(period)) if period and isinstance(period, numbers.Real) else None

"""This module counts each `scheduler.step()` against the updates, and notes the learning rates that those use.

A call of `scheduler.step()` is called a tick, to tell it from a step of the optimizer.
"""

from __future__ import annotations

import copy
import functools
import numbers
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import lr_scheduler

from gradwatch.model.state_events import LOW_RATES, ScheduleChecked, ScheduleCounts
from gradwatch.model.subjects import Site
from gradwatch.observe import private
from gradwatch.observe.naming.names import Names
from gradwatch.observe.naming.sites import site_of, stack, variables
from gradwatch.observe.tracking.bytecode import is_in_loop
from gradwatch.observe.tracking.optimizers import Snapshot, TrackedOptimizer, option_tables, rate_from, rate_of

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_MOST_PER_OPTIMIZER = 8
_MOST_OPTIMIZERS = 64
_LENGTHS = ("T_max", "total_steps", "total_iters")
_SETTINGS = (*_LENGTHS, "step_size", "gamma", "T_0", "T_mult", "eta_min", "start_factor", "end_factor", "power")
_UPDATES_TO_UNDO = 2
"""A rate that another scheduler overwrites still reaches one update."""


@dataclass(eq=False, slots=True)
class Followed:
    """What is remembered about one scheduler."""

    ref: weakref.ref[Any]
    key: int
    optimizer_key: int
    pace: Pace
    counts: ScheduleCounts
    first_pass: int
    before: Snapshot | None = None
    """This is its optimizer, as the scheduler found it."""
    first_rate: float | None = None
    first_position: int = 0
    loaded_at: Site | None = None
    replaced_rate: float | None = None
    """This is the `lr` that the latest `scheduler.step()` changed, until the updates have shown whether the change
    lasts."""
    total_rate: float | None = None
    """This is the sum of all the groups' `lr` when a change was last undone."""
    argument: float | None = None
    is_inner: bool = False
    """This tells whether another scheduler holds it."""


@dataclass(eq=False, slots=True)
class Pace:
    """This holds one optimizer's learning rate, and its schedulers."""

    record: TrackedOptimizer
    followed: list[Followed] = field(default_factory=list)
    rate: float | None = None
    stepped_in: int = 0
    changed_in: int = 0
    """The run's count of passes at its latest step, and at the latest that had a new rate."""


class Schedulers:
    def __init__(self, observer: Observer, names: Names) -> None:
        self.by_id: dict[int, Followed] = {}
        self._observer = observer
        self._names = names
        self._paces: dict[int, Pace] = {}
        self.count = 0
        """This counts the schedulers so far, which gives each its key."""

    def of(self, optimizer: torch.optim.Optimizer) -> list[Followed]:
        """Give its living schedulers, leaving out those that another holds."""
        pace = self._paces.get(id(optimizer))
        candidates = pace.followed if pace and pace.record() is optimizer else []
        return [followed for followed in candidates if followed.ref() is not None and not followed.is_inner]

    def find(self, scheduler: Any) -> Followed | None:
        followed = self.by_id.get(id(scheduler))
        is_same = (
            followed and followed.ref() is scheduler and followed.optimizer_key == id(vars(scheduler).get("optimizer"))
        )
        return followed if is_same else None

    def pace_of(self, optimizer: torch.optim.Optimizer) -> Pace | None:
        if (pace := self._paces.get(id(optimizer))) and pace.record() is optimizer:
            return pace
        self._drop_dead()
        if len(self._paces) >= _MOST_OPTIMIZERS:
            return None
        pace = self._paces[id(optimizer)] = Pace(self._observer.optimizers.record_of(optimizer))
        return pace

    def _follow(self, scheduler: Any, made_at: Site | None) -> Followed | None:
        given = vars(scheduler).get("optimizer")
        if not isinstance(given, torch.optim.Optimizer):
            return None
        if (pace := self.pace_of(self._observer.optimizers.unwrapped(given))) is None:
            return None
        self.count += 1
        counts = ScheduleCounts(self.count, type(scheduler).__name__, pace.record.subject, made_at)
        counts.wants_metric = isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
        followed = Followed(weakref.ref(scheduler), id(scheduler), id(given), pace, counts, self._observer.pass_count)
        for old in list(pace.followed):
            is_remade = made_at and old.counts.made_at == made_at and old.counts.updates
            if is_remade and old.counts.ticks + old.counts.early_ticks <= 1 and not old.counts.changes:
                counts.remade = old.counts.remade + (old.counts.rate == rate_of(given))
            if is_remade or old.key == followed.key or len(pace.followed) >= _MOST_PER_OPTIMIZER:
                self._retire(old)
        pace.followed.append(followed)
        self.by_id[followed.key] = followed
        return followed

    def made(self, frame: FrameType, scheduler: Any, given: Any, _: object, before: Snapshot | None) -> None:
        while frame.f_back and frame.f_code.co_name == "__init__" and variables(frame).get("self") is scheduler:
            frame = frame.f_back
        if (followed := self._follow(scheduler, site_of(frame))) and before:
            followed.before, followed.first_rate, followed.first_position = (
                before,
                rate_of(scheduler.optimizer),
                position(scheduler),
            )
            followed.counts.scheduled = followed.first_rate or 0.0
            followed.counts.settings, followed.counts.period = _settings(scheduler), _period(scheduler)
            earlier = (
                other.counts.base
                for other in followed.pace.followed
                if other is not followed and not other.counts.ticks
            )
            followed.counts.base = next(earlier, before.rate or 0.0)
            self._find_inner(followed.pace)

    def ticked(self, frame: FrameType, scheduler: Any, given: Sequence[object], *_: object) -> None:
        followed = self.find(scheduler)
        if followed is None and not private.is_first_tick(scheduler):
            followed = self._follow(scheduler, None)
        if followed is None:
            return
        counts, rate = followed.counts, rate_of(scheduler.optimizer)
        if given and given[0] is not None:
            _note_argument(followed, rate_from(given[0]))
        if counts.ticks < 2 and counts.early_ticks < 2:
            self._find_inner(followed.pace)
        if counts.ticks < 2:
            counts.stepped_at, counts.length = site_of(frame), _length(scheduler)
            frames = stack(frame)
            script = next((at for at, above in enumerate(frames) if above.f_code.co_name == "<module>"), len(frames))
            counts.is_tick_in_loop = any(map(is_in_loop, frames[: script + 1]))
        is_extra, counts.last_tick_at = counts.last_tick_at == counts.updates, counts.updates
        scheduled_rate, before = counts.scheduled, counts.scheduled if is_extra else followed.pace.rate
        counts.position, counts.scheduled = position(scheduler), rate or 0.0
        if counts.updates:
            counts.ticks += 1
            counts.extra_ticks += is_extra
        else:
            counts.early_ticks += 1
        if rate is not None and rate != before:
            counts.changes += 1
            counts.kept += followed.replaced_rate is not None and not is_extra and followed.pace.rate == scheduled_rate
            followed.replaced_rate = followed.pace.rate if rate != followed.pace.rate else None
            if is_extra and followed.pace.stepped_in < self._observer.pass_count:
                self._find_rival(followed)
        is_past = counts.length and counts.position >= counts.length
        if not counts.ended_at and counts.updates and (is_past or counts.scheduled < LOW_RATES[-1] * counts.peak):
            counts.ended_at = counts.updates + 1

    def stepped(self, optimizer: torch.optim.Optimizer) -> None:
        if (pace := self.pace_of(optimizer)) and (rate := rate_of(optimizer)) is not None:
            self.count_update(pace, rate)

    def count_update(self, pace: Pace, rate: float) -> None:
        before, pace.rate, pace.stepped_in = pace.rate, rate, self._observer.pass_count
        if before is not None and rate != before:
            pace.changed_in = pace.stepped_in
        for followed in pace.followed:
            counts = followed.counts
            counts.updates += 1
            counts.rival_changes = 0
            if rate != counts.rate:
                _note_rate(counts, rate)
            if followed.replaced_rate is not None:
                if rate == followed.replaced_rate:
                    groups = option_tables(optimizer)[1] if (optimizer := pace.record()) else ()
                    total, followed.total_rate = (
                        followed.total_rate,
                        sum(rate_from(group.get("lr")) or 0.0 for group in groups),
                    )
                    counts.kept += total not in (
                        None,
                        followed.total_rate,
                    )  # only the group with the highest rate is held
                    counts.undone, followed.replaced_rate = counts.undone + 1, None
                elif counts.updates >= counts.last_tick_at + _UPDATES_TO_UNDO:
                    counts.kept, followed.replaced_rate = counts.kept + (rate == counts.scheduled), None

    def loaded(self, optimizer: torch.optim.Optimizer) -> None:
        """Going back to a checkpoint takes the rate back too, which undoes no scheduler's work."""
        for followed in self.of(optimizer):
            followed.replaced_rate = None

    def _find_rival(self, followed: Followed) -> None:
        """Look for an optimizer with no schedule that is being stepped in place of this scheduler's.

        Its own optimizer has not stepped since the last tick, though backward passes have run.
        """
        own, counts = followed.pace, followed.counts
        for pace in self._paces.values():
            is_unscheduled = pace.changed_in <= own.stepped_in and not any(
                followed.counts.ticks for followed in pace.followed
            )
            if pace.stepped_in > max(own.stepped_in, followed.first_pass) and is_unscheduled and _are_alike(own, pace):
                counts.rival, counts.rival_rate = pace.record.subject, pace.rate or 0.0
                counts.rival_changes += 1
                return
        counts.rival_changes = 0

    def _find_inner(self, pace: Pace) -> None:
        living = [scheduler for followed in pace.followed if (scheduler := followed.ref()) is not None]
        values = [value for scheduler in living for value in vars(scheduler).values()]
        held = {id(item) for value in values for item in (value if type(value) in (list, tuple) else (value,))}
        for followed in pace.followed:
            followed.is_inner |= followed.key in held

    def report(self, is_over: bool) -> None:
        self._drop_dead()
        for pace in self._paces.values():
            for followed in list(pace.followed):
                if followed.ref() is None and followed.counts.ticks and not followed.is_inner:
                    self._retire(followed)
                else:
                    self._report(followed, is_over)

    def _report(self, followed: Followed, is_over: bool) -> None:
        counts, scheduler, others = followed.counts, followed.ref(), followed.pace.followed
        if followed.is_inner:
            return
        counts.passes = followed.pace.stepped_in - followed.first_pass
        if not counts.ticks and not counts.rival_changes and not counts.remade:
            is_unseen = scheduler is not None and (
                getattr(type(scheduler).step, "__module__", "") != lr_scheduler.__name__
                or (position(scheduler) != followed.first_position and not followed.loaded_at)
            )
            if not is_over or is_unseen or not counts.made_at or any(other.counts.ticks for other in others):
                return
        if counts.undone > 1 and not counts.undone_at:
            ticking = (
                other.counts.stepped_at
                for other in others
                if other is not followed and other.counts.ticks > counts.ticks
            )
            counts.undone_at = next(ticking, None)
        places = (counts.made_at.place, *counts.made_at.callers) if counts.made_at else ()
        files = dict.fromkeys([*self._names.files, *(place.file for place in places)])
        self._observer.emit(ScheduleChecked(copy.copy(counts), is_over, tuple(files)))

    def _retire(self, followed: Followed) -> None:
        self._report(followed, is_over=False)
        followed.pace.followed.remove(followed)
        if self.by_id.get(followed.key) is followed:
            del self.by_id[followed.key]

    def _drop_dead(self) -> None:
        for key, pace in list(self._paces.items()):
            if pace.record() is None:
                del self._paces[key]
                for followed in pace.followed:
                    self._report(followed, is_over=True)
                self.by_id = {key: followed for key, followed in self.by_id.items() if followed.pace is not pace}


def position(scheduler: Any) -> int:
    value = vars(scheduler).get("last_epoch")
    return int(float(value)) if isinstance(value, numbers.Real) else 0


def _note_argument(followed: Followed, argument: float | None) -> None:
    before, followed.argument, followed.counts.is_placed = followed.argument, argument, True
    if before is not None and argument is not None:
        followed.counts.rises += argument > before
        followed.counts.falls += argument < before


def _note_rate(counts: ScheduleCounts, rate: float) -> None:
    if counts.updates > 1:
        counts.is_rising, counts.changed_at = rate > counts.rate, counts.updates
    counts.rate = rate
    if rate > counts.peak:
        counts.peak = rate
    if counts.low_since or rate < LOW_RATES[0] * counts.peak:
        depth = sum(rate < share * counts.peak for share in LOW_RATES)
        counts.low_since = (*counts.low_since, *[counts.updates] * depth)[:depth]


def _length(scheduler: Any) -> int | None:
    """Give the number of ticks after which its decay is over, if that is known."""
    state = vars(scheduler)
    if last := private.last_phase(scheduler):
        length = _length(last[0])
        return length and length + last[1]
    if isinstance(scheduler, lr_scheduler.ConstantLR) or state.get("start_factor", 1) < state.get("end_factor", 0):
        return None  # a warm-up
    # The schedules of Transformers are partial functions.
    functions = state.get("lr_lambdas") or [None]
    keywords = functions[0].keywords if type(functions) is list and type(functions[0]) is functools.partial else {}
    lengths = (keywords.get("num_training_steps"), *map(state.get, _LENGTHS))
    return next(
        (int(float(size)) for size in lengths if isinstance(size, numbers.Real) and 1 <= float(size) < 1e18), None
    )


def _settings(scheduler: Any) -> tuple[object, ...]:
    state = vars(scheduler)
    milestones = state.get("milestones")
    given = tuple(rate_from(state.get(name)) for name in _SETTINGS)
    return (*given, tuple(sorted(milestones)) if isinstance(milestones, dict) else ())


def _period(scheduler: Any) -> int | None:
    if isinstance(scheduler, lr_scheduler.ExponentialLR | lr_scheduler.MultiplicativeLR):
        return 1
    state = vars(scheduler)
    period = state.get("step_size") or state.get("total_size") or (state.get("T_mult") == 1 and state.get("T_0"))
    return int(float(period)) if period and isinstance(period, numbers.Real) else None


def _are_alike(own: Pace, other: Pace) -> bool:
    """Has the other optimizer taken this one's place? L-BFGS finds its own step size."""
    if isinstance(other.record(), torch.optim.LBFGS):
        return False
    ours, theirs = own.record.leaves, other.record.leaves
    return not set(ours).isdisjoint(theirs) or [leaf.shape for leaf in ours] == [leaf.shape for leaf in theirs]

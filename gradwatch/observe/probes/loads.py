"""This *probe*, a check that runs on only some steps, notes what the program loads from checkpoints, so that the rule
`partial-resume` can find what a resumed run has failed to restore.

The wrappers around `torch.load`, and around the `load_state_dict` of modules, optimizers and schedulers, call it. A
load keeps the probe active until the next backward pass. Before that pass it sends one `LoadsChecked` event, with what
was loaded and what the run is about to train with. `wrong-schedule` receives that too. A *site* is a line of the
program, and one that loads again and again is followed only the first few times.
"""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from gradwatch.model.load_events import LoadsChecked, OptimizerState, SchedulerState
from gradwatch.model.subjects import Site
from gradwatch.observe import private
from gradwatch.observe.naming.sites import site_of
from gradwatch.observe.probes.loaded_weights import LoadedWeights, is_checkpoint, may_hide_weights
from gradwatch.observe.probes.probe import Probe
from gradwatch.observe.tracking.leaves import leaves_of
from gradwatch.observe.tracking.optimizers import (
    Snapshot,
    TrackedOptimizer,
    as_number,
    has_only_zeros,
    needs_state,
    snapshot,
)
from gradwatch.observe.tracking.running import RunningPass
from gradwatch.observe.tracking.schedulers import TrackedScheduler, position

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_CHECKS_PER_SITE = 4
"""A line that loads again and again, as for a target network, is checked only at first."""
_MOST_SITES = 256
_MOST_LOADS = 256
"""One check covers at most this many loads, and as many optimizers."""


class _Load(NamedTuple):
    """This is a call of an optimizer's `load_state_dict`."""

    site: Site
    after: Snapshot
    """This holds the optimizer's `lr`, `initial_lr` and size of state just after the load."""
    scheduler_count: int
    """This many schedulers had been made by then. They are numbered in order, so a later one has a higher number."""


class Loads(Probe):
    """This probe is idle until something is loaded, and then runs for one backward pass."""

    needed_by_rules = ("partial-resume",)

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._schedulers = observer.schedulers
        self._weights = LoadedWeights(observer.registry)
        self._optimizers: dict[TrackedOptimizer, _Load] = {}
        self._sites: list[Site] = []
        """These are the sites of the loads since the last check."""
        self._checks: Counter[Site] = Counter()
        self._has_unknown_weights = False
        """This is true if weights may have been read that are not among those sampled since the last check. After a
        check it stays true, since what was read before may be loaded later."""

    def _admit(self, frame: FrameType) -> Site | None:
        """Return the line of a load and have the next pass checked, or return `None` if this load is not to be
        followed.

        Once a check is due, a load from any line counts, since it may replace an earlier one. After `_MOST_LOADS` loads
        before one check, the samples of weights are dropped and no more loads are followed until that check.
        """
        site = site_of(frame)
        if not self.is_kept_active and (self._checks[site] >= _CHECKS_PER_SITE or len(self._checks) >= _MOST_SITES):
            return None
        if len(self._sites) >= _MOST_LOADS:  # too many to follow
            self._weights = LoadedWeights(self.observer.registry)
            return None
        self._sites.append(site)
        self.keep_active()
        return site

    def checkpoint_read(self, content: object, frame: FrameType) -> None:
        """Sample the weights in what `torch.load` has returned, or note that it may hold some that are not sampled."""
        if type(content) in (list, tuple):
            content = dict(enumerate(content))  # type: ignore[arg-type]
        site = None
        if is_checkpoint(content) and (site := self._admit(frame)):
            self._weights.checkpoint_read(content, site)
        if not self._has_unknown_weights:
            self._has_unknown_weights = may_hide_weights(content, is_sampled=site is not None)

    def module_loaded(self, frame: FrameType, module: Any, arguments: Sequence[object], result: Any, _: object) -> None:
        """Note what a module's `load_state_dict` was given, and which keys its `result` says did not match."""
        state = next((argument for argument in arguments if isinstance(argument, Mapping)), None)
        if isinstance(module, nn.Module) and state is not None and (site := self._admit(frame)):
            self._weights.module_loaded(module, state, result.missing_keys, result.unexpected_keys, site)

    def optimizer_loaded(
        self, frame: FrameType, optimizer: Any, _: object, __: object, before: Snapshot | None
    ) -> None:
        """Note a load that has changed an optimizer from the state `before`.

        One that changes nothing is ignored, since Accelerate loads an optimizer's own state back into it. But an
        optimizer that `is_primed` got a state of zeros from `torch.distributed.checkpoint`, so there a real load may
        show no change.
        """
        after = snapshot(optimizer)
        self._schedulers.optimizer_loaded(optimizer)
        record = self.observer.optimizers.by_id.get(id(optimizer))
        is_change = after != before or (record and record.is_primed)
        if before and after and is_change and (site := self._admit(frame)):
            self._optimizers[self.observer.optimizers.record_of(optimizer)] = _Load(site, after, self._schedulers.count)

    def scheduler_loaded(self, frame: FrameType, scheduler: Any, *_: object) -> None:
        if (tracked := self._schedulers.find(scheduler)) and (site := self._admit(frame)):
            tracked.loaded_at = site

    def before_backward(self, running: RunningPass) -> None:
        """Send `LoadsChecked` for the loads since the last check, and then be idle until the next load."""
        loaded, self._optimizers = self._optimizers, {}
        weights, self._weights = self._weights, LoadedWeights(self.observer.registry)
        self._checks.update(set(self._sites))
        self._sites = []
        self.stop_keeping_active()
        # If the checkpoint was saved by this same process, that training's schedulers are to be judged first.
        self._schedulers.review(is_over=False)
        # safetensors reads weights without `torch.load`, so they are not seen.
        weights.checkpoints.is_complete = not self._has_unknown_weights and "safetensors" not in sys.modules
        self._has_unknown_weights = True
        not_yet_stepped = (record for record in (*loaded, *self.observer.optimizers.by_id.values()) if not record.steps)
        records = list(dict.fromkeys(not_yet_stepped))[:_MOST_LOADS]
        states = tuple(self._describe(record, loaded.get(record)) for record in records)
        current = weights.sample_current(chain(running.group.tracked, *(record.tracked for record in records)))
        reached = leaves_of(running.group.tracked)
        self.observer.emit(
            LoadsChecked(weights.checkpoints, weights.loaded, weights.partial_loads(), current, reached, states)
        )

    def _describe(self, record: TrackedOptimizer, load: _Load | None) -> OptimizerState:
        """Describe an optimizer that has made no step yet. `load` is `None` if its state was not loaded."""
        optimizer: torch.optim.Optimizer | None = record()
        now = snapshot(optimizer)
        schedulers = self._schedulers.of(optimizer) if optimizer else []
        made_after_load = [
            tracked
            for tracked in schedulers
            if load and tracked.before and tracked.subject.number > load.scheduler_count
        ]
        # Has the program itself changed the `lr` since the load? Making a scheduler sets it too, so what counts is the
        # `lr` that the first scheduler after the load found. Nor does a change by a scheduler's `step` count.
        compared = made_after_load[0].before if made_after_load else now
        is_rewritten = False
        if load and compared:
            has_stepped = any(tracked.has_stepped and not tracked.loaded_at for tracked in schedulers)
            is_by_scheduler = has_stepped and not made_after_load
            has_other_lr = compared.lr != load.after.lr and not is_by_scheduler
            is_rewritten = has_other_lr or compared.initial_lr != load.after.initial_lr
        # It is blank if it was seen being built, and lacks the state, such as momentum, that a resumed one would have.
        is_empty = bool(optimizer and now and (not now.states or (record.is_primed and has_only_zeros(optimizer))))
        return OptimizerState(
            optimizer=record.subject,
            leaves=record.leaves,
            loaded_at=load.site if load else None,
            loaded_lr=load.after.lr if load else None,
            loaded_initial_lr=load.after.initial_lr if load else None,
            is_lr_rewritten=is_rewritten,
            lr=now.lr if now else None,
            is_blank=bool(optimizer and is_empty and record.subject.made_at and needs_state(optimizer)),
            has_trained_weights=any(tracked.is_stepped for tracked in record.tracked),
            schedulers=tuple(_scheduler_state(tracked, tracked in made_after_load) for tracked in schedulers),
        )


def _scheduler_state(tracked: TrackedScheduler, is_made_after_load: bool) -> SchedulerState:
    scheduler = tracked.ref()
    lrs = [lr for lr in map(as_number, private.last_lrs(scheduler)) if lr is not None and math.isfinite(lr)]
    latest = max(lrs, default=None)
    return SchedulerState(tracked.subject, tracked.loaded_at, position(scheduler), latest, is_made_after_load)

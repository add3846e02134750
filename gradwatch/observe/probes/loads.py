"""This module remembers what has been loaded, and at the next backward pass says what the run has got back."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from gradwatch.model.state_events import LoadsChecked, OptimizerState, SchedulerState
from gradwatch.model.subjects import Site
from gradwatch.observe import private
from gradwatch.observe.naming.sites import site_of
from gradwatch.observe.probes.probe import Probe
from gradwatch.observe.probes.restored import Restored, is_checkpoint, may_hide_weights
from gradwatch.observe.tracking.optimizers import (
    Snapshot,
    TrackedOptimizer,
    has_only_zeros,
    needs_state,
    rate_from,
    snapshot,
)
from gradwatch.observe.tracking.running import Running
from gradwatch.observe.tracking.schedulers import Followed, position

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_CHECKS_PER_SITE = 4
"""A line that loads again and again, as for a target network, is checked only at first."""
_MOST_SITES = 256
_MOST_LOADS = 256


class _Load(NamedTuple):
    site: Site
    after: Snapshot
    schedulers: int
    """How many had been made by then."""


class Loads(Probe):
    needed_by = ("partial-resume",)

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._schedulers = observer.schedulers
        self._weights = Restored(observer)
        self._optimizers: dict[TrackedOptimizer, _Load] = {}
        self._sites: list[Site] = []
        """These are the sites of the loads since the last check."""
        self._checks: Counter[Site] = Counter()
        self._has_unknown_weights = False
        """This tells whether weights may have been read that are not among those sampled since the last check."""

    def _admit(self, frame: FrameType) -> Site | None:
        """Once a check is due, every load counts, since it may replace an earlier one."""
        site = site_of(frame)
        if not self.is_staying and (self._checks[site] >= _CHECKS_PER_SITE or len(self._checks) >= _MOST_SITES):
            return None
        if len(self._sites) >= _MOST_LOADS:  # too many to follow
            self._weights = Restored(self.observer)
            return None
        self._sites.append(site)
        self.stay()
        return site

    def checkpoint_read(self, content: object, frame: FrameType) -> None:
        site, content = None, dict(enumerate(content)) if type(content) in (list, tuple) else content  # type: ignore[arg-type]
        if is_checkpoint(content) and (site := self._admit(frame)):
            self._weights.checkpoint_read(content, site)
        self._has_unknown_weights = self._has_unknown_weights or may_hide_weights(content, site is not None)

    def module_loaded(self, frame: FrameType, module: Any, given: Sequence[object], result: Any, _: object) -> None:
        state = next((argument for argument in given if isinstance(argument, Mapping)), None)
        if isinstance(module, nn.Module) and state is not None and (site := self._admit(frame)):
            self._weights.module_loaded(module, state, result.missing_keys, result.unexpected_keys, site)

    def optimizer_loaded(
        self, frame: FrameType, optimizer: Any, _: object, __: object, before: Snapshot | None
    ) -> None:
        """Accelerate loads an optimizer's own state back into it, which restores nothing."""
        after = snapshot(optimizer)
        self._schedulers.loaded(optimizer)
        record = self.observer.optimizers.by_id.get(id(optimizer))
        if before and after and (after != before or (record and record.is_primed)) and (site := self._admit(frame)):
            self._optimizers[self.observer.optimizers.record_of(optimizer)] = _Load(site, after, self._schedulers.count)

    def scheduler_loaded(self, frame: FrameType, scheduler: Any, *_: object) -> None:
        if (scheduled := self._schedulers.find(scheduler)) and (site := self._admit(frame)):
            scheduled.loaded_at = site

    def before_backward(self, running: Running) -> None:
        loaded, self._optimizers = self._optimizers, {}
        weights, self._weights = self._weights, Restored(self.observer)
        self._checks.update(set(self._sites))
        self._sites = []
        self.leave()
        self._schedulers.report(is_over=False)  # those of the run that was saved
        resumed = {record: load.site for record, load in loaded.items() if not record.steps}
        lost = weights.lost(running.group, resumed, not self._has_unknown_weights and "safetensors" not in sys.modules)
        self._has_unknown_weights = True
        waiting = (record for record in self.observer.optimizers.by_id.values() if not record.steps)
        records = dict.fromkeys([*resumed, *waiting])
        states = tuple(self._describe(record, loaded.get(record), weights) for record in list(records)[:_MOST_LOADS])
        self.observer.emit(LoadsChecked(states, lost))

    def _describe(self, record: TrackedOptimizer, load: _Load | None, weights: Restored) -> OptimizerState:
        optimizer: torch.optim.Optimizer | None = record()
        now, followed = snapshot(optimizer), self._schedulers.of(optimizer) if optimizer else []
        later = [
            scheduled for scheduled in followed if load and scheduled.before and scheduled.counts.key > load.schedulers
        ]
        # Making a scheduler sets the rate too, so what counts is the rate that the first one found.
        found = later[0].before if later else now
        has_ticked = not later and any(
            scheduled.counts.early_ticks and not scheduled.loaded_at for scheduled in followed
        )
        is_rewritten = bool(load and found and not has_ticked and found.rate != load.after.rate)
        if load and found and found.initial_rate != load.after.initial_rate:
            is_rewritten = True
        is_empty = bool(optimizer and now and (not now.states or (record.is_primed and has_only_zeros(optimizer))))
        return OptimizerState(
            record.subject,
            record.leaves,
            load.site if load else None,
            load.after.rate if load else None,
            load.after.initial_rate if load else None,
            is_rewritten,
            now.rate if now else None,
            bool(optimizer and is_empty and record.subject.made_at and needs_state(optimizer)),
            weights.covers(record.tracked),
            weights.are_saved_with_optimizer(record.tracked),
            any(tracked.is_stepped for tracked in record.tracked),
            weights.saved_optimizer(len(record.leaves)),
            tuple(_describe(scheduled, scheduled in later) for scheduled in followed),
        )


def _describe(scheduled: Followed, is_made_after_load: bool) -> SchedulerState:
    scheduler, counts = scheduled.ref(), scheduled.counts
    rates = [rate for rate in map(rate_from, private.last_rates(scheduler)) if rate is not None and math.isfinite(rate)]
    return SchedulerState(
        counts.key,
        counts.kind,
        counts.made_at,
        scheduled.loaded_at,
        position(scheduler),
        max(rates, default=None),
        scheduled.first_rate,
        is_made_after_load,
        counts.settings,
    )

"""This module calls the user's `log(metrics, step)` with the loss, `lr` and the sizes of gradients and updates.

That function is given as `watch(log=...)` or by `--tensorboard`. A `Tracker`, such as W&B, may stand in for it. The
*ledger*, which records each backward pass and update, calls `Metrics.add` for each measured optimizer step or update by
hand. Several optimizers may take part in one update, so their measurements are collected and logged in one call.
`coordinator.py` calls `flush` before the next backward pass.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable

from gradwatch.ledger.ledger import Ledger
from gradwatch.model.errors import own_failure
from gradwatch.model.measures import UpdateMeasured
from gradwatch.report.streams import print_message
from gradwatch.run.exceptions import raised
from gradwatch.run.trackers import Log, Tracker

_REFUSED = re.compile(r"[^\w.-]+")
"""MLflow refuses brackets and quotes in a key."""


class Metrics:
    """Every `every`th update is logged. If `log` raises, `on_failure` is told once, and training goes on."""

    def __init__(self, log: Log | Tracker, every: int, ledger: Ledger, on_failure: Callable[[str], None]) -> None:
        self._log = log
        self._every = every
        self._ledger = ledger
        self._on_failure = on_failure
        self.waiting: list[UpdateMeasured] = []
        """These are the measurements of the current update that have not been logged yet."""
        self._target: Log | None = None
        """The waiting measurements go to this function. It is `None` if the tracker has no active run."""
        self._loss_and_lr: dict[str, float] = {}
        self._norms: dict[object, float] = {}
        """This has each optimizer's gradient norm before clipping."""
        self._logged_step = 0
        self._has_failed = self._has_logged = False

    def add(self, event: UpdateMeasured) -> None:
        """Take one optimizer's measurement. The update before is logged first, if it is still waiting."""
        is_due = event.step > self._logged_step and event.step % self._every == 0
        is_update = event.optimizer or any(event.changes)  # without an optimizer, some weight must have changed
        if not (is_due and is_update):
            return
        if self.waiting and self.waiting[0].step != event.step:
            self.flush()
        self.waiting.append(event)
        self._note_totals(event)
        if not isinstance(self._log, Tracker):
            self._target = self._log
            return
        try:
            self._target = self._log.bind()
        except own_failure() as error:
            self._failed(error, event.step)
        # The program may end its run, or commit its own row, before the next pass. So a tracker gets the update as
        # soon as every optimizer that the latest pass reached has stepped.
        latest = self._ledger.latest
        if event.optimizer and latest and latest.owners - {None} <= self._ledger.updates.owners:
            self.flush()

    def _note_totals(self, event: UpdateMeasured) -> None:
        """Note the figures of the whole update: the loss, `lr` and the gradient's norm before clipping."""
        ledger = self._ledger
        if ledger.latest and (loss := ledger.latest.whole_loss) is not None:
            self._loss_and_lr["loss"] = loss
        if event.lrs:
            self._loss_and_lr["lr"] = max(self._loss_and_lr.get("lr", -math.inf), *event.lrs.values())
        measured = ledger.curves.last_step if event.optimizer else ledger.latest
        if measured and measured.norm is not None:
            self._norms[event.optimizer] = measured.norm

    def flush(self) -> None:
        """Log the waiting measurements as one row."""
        if not self.waiting:
            return
        metrics = _flat(self.waiting) | self._loss_and_lr
        self._logged_step = self.waiting[0].step
        if self._norms:
            metrics["grad_norm_before_clip"] = math.hypot(*self._norms.values())
        log = self._target
        self._target = None
        self.waiting = []
        self._loss_and_lr = {}
        self._norms = {}
        try:
            if log is not None:
                self._has_logged = True
                log(metrics, self._logged_step)
        except own_failure() as error:
            self._failed(error, self._logged_step)

    def finish(self) -> None:
        """Log what is left, and complain if a tracker never had an active run to log to."""
        self.flush()
        if isinstance(self._log, Tracker) and self._logged_step and not (self._has_logged or self._has_failed):
            self._on_failure(f'`log="{self._log.name}"` found no active run, so nothing was logged')

    def _failed(self, error: Exception, step: int) -> None:
        if not self._has_failed:
            self._has_failed = True
            if self._on_failure is print_message:
                print_message(f"`log` raised {type(error).__name__} at step {step:,}: {error}"[:500])
            else:  # it goes into the saved report, and the text may hold a tracking server's password
                self._on_failure(f"`log` raised {raised(error).headline('')}, at step {step:,}")


def _flat(events: list[UpdateMeasured]) -> dict[str, float]:
    """Return the measurements by key, such as `grad_norm/model.bias`."""
    sizes = {leaf: pair for event in events for leaf, *pair in zip(event.leaves, event.grad_norms, event.changes)}
    metrics = {"grad_norm": math.hypot(*(norm or 0.0 for norm, _ in sizes.values()))}
    for event in events:
        if event.optimizer and event.lrs:
            metrics[f"lr/{_safe(event.optimizer.name or event.optimizer.kind)}"] = max(event.lrs.values())
    for leaf, (norm, change) in sizes.items():
        name = _safe(leaf.name if leaf.is_named else f"{leaf.name}{leaf.order}")
        if norm is not None:
            metrics[f"grad_norm/{name}"] = norm
        if change is not None:
            metrics[f"change/{name}"] = change
    return metrics


def _safe(name: str) -> str:
    """Turn a name into a key that every tracker accepts."""
    return re.sub(r"\.+", ".", _REFUSED.sub(".", name)).strip(".")

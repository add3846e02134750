"""This module tells the command line how many updates a watched run has made, so that it can stop the run at `--steps`.

`coordinator.py` calls it before each backward pass and round each optimizer's step.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from gradwatch.ledger.ledger import Ledger
from gradwatch.model.subjects import Optimizer


class StepCounter:
    """This class calls `on_update` with the number of finished updates, before the next update begins.

    `on_update` returns the next count at which it must be called without delay. What it raises is meant for the
    program, so each method here returns that exception, or else `None`.
    """

    def __init__(self, ledger: Ledger, on_update: Callable[[int], float] | None) -> None:
        self.due_at: float = 0 if on_update else math.inf
        """Once the run has made this many updates, `on_update` has to be called without waiting for a device."""
        self._ledger = ledger
        self._on_update = on_update
        self._reported_count = 0

    def notify(self) -> BaseException | None:
        """Report the count, unless it has been reported already."""
        if self._on_update and (count := self._ledger.updates.count) > self._reported_count:
            try:
                self.due_at = self._on_update(count)
                self._reported_count = count
            except BaseException as error:
                return error
        return None

    def before_step(self, optimizer: Optimizer) -> BaseException | None:
        """Report the count if this optimizer's step begins a new update, and is not part of the last one."""
        ledger = self._ledger
        record = ledger.record_of(optimizer)
        return self.notify() if ledger.updates.is_new(record, ledger.cohorts.containing(record.leaves)) else None

    def after_step(self) -> BaseException | None:
        """Report the count if it is due, and the latest pass has left no gradient for another optimizer to apply."""
        latest = self._ledger.latest
        is_all_applied = latest is not None and not latest.holder_count
        return self.notify() if is_all_applied and self._ledger.updates.count >= self.due_at else None

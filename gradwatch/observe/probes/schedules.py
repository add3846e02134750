"""This *probe*, a check that runs on only some steps, has the rule `wrong-schedule` judge the learning-rate schedulers.

It measures nothing itself. It asks for a review on some of the steps that are *sampled* for slow checks, ever more
seldom, and once more as observation ends.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from gradwatch.observe.probes.probe import Probe, Trigger
from gradwatch.observe.schedule.sampling import Backoff
from gradwatch.observe.tracking.running import RunningPass

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer


class Schedules(Probe):
    active_on = (Trigger.SAMPLED_STEP,)
    needed_by_rules = ("wrong-schedule",)

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._backoff = Backoff()

    def before_backward(self, running: RunningPass) -> None:
        if self._backoff.is_due(running.number):
            self.observer.schedulers.review(is_over=False)

    def finish(self) -> None:
        self.observer.schedulers.review(is_over=True)

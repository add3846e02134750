"""This probe has `wrong-schedule` judge the learning-rate schedulers now and then, and once more as the watch ends."""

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

"""Shows the rules the schedulers' counts now and then."""

from __future__ import annotations

from gradwatch.observe.probes.probe import Probe, ProbeContext, Trigger
from gradwatch.observe.schedule.sampling import Backoff
from gradwatch.observe.tracking.running import Running


class Schedules(Probe):
    triggers = (Trigger.SAMPLED_STEP,)
    needed_by = ("wrong-schedule",)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._backoff = Backoff()

    def before_backward(self, running: Running) -> None:
        if self._backoff.is_due(running.number):
            self.context.schedulers.report(is_over=False)

    def finish(self) -> None:
        self.context.schedulers.report(is_over=True)

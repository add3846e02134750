"""The parts that observe what surrounds an update, and when each of them gets its turn."""

from __future__ import annotations

from gradwatch.model.requests import Measurement
from gradwatch.observe.context import Context
from gradwatch.observe.naming.names import Names
from gradwatch.observe.probes.buffers import Buffers
from gradwatch.observe.probes.loads import Loads
from gradwatch.observe.probes.modes import Modes
from gradwatch.observe.probes.options import Options
from gradwatch.observe.probes.statistics import Statistics
from gradwatch.observe.probes.tracing import Tracing
from gradwatch.observe.probes.underflow import UnderflowCheck
from gradwatch.observe.probes.unused import UnusedLosses
from gradwatch.observe.probes.weighing import weigh
from gradwatch.observe.tracking.passes import Passes
from gradwatch.observe.tracking.running import Call, Running
from gradwatch.observe.tracking.schedulers import Schedulers

_SHORTEST_WAIT, _LONGEST_WAIT = 8, 512
"""Buffers, options and schedules are surveyed at a look, once the run has grown by an eighth, within these passes."""


class State:
    def __init__(self, context: Context, names: Names, tracing: Tracing, passes: Passes) -> None:
        self.schedulers = Schedulers(context, names)
        self.loads = Loads(context, self.schedulers)
        self.modes = Modes(context, names, tracing)
        self.underflow: UnderflowCheck | None = None
        """Set while its hooks are in the running pass."""
        self._context = context
        self._passes = passes
        self._buffers = Buffers(context, names)
        self._options = Options(context, names)
        self._statistics = Statistics(context, names, tracing)
        self._unused = UnusedLosses(context, names, tracing)
        self._survey_at = 0

    def before_backward(self, running: Running, call: Call) -> None:
        """Outside a look, and with nothing suspected, this only tests a few flags and one tensor's version."""
        schedule = self._context.schedule
        if self.loads.is_due:
            self.loads.check(running)
        if running.modes or self.modes.is_due:
            self.modes.check(running)
        if running.culprit or self._buffers.is_due:
            self._buffers.suspect(running)
        if self._statistics.counter:
            self._statistics.count(running.number)
        if schedule.sampled or self._unused.is_due:
            self._unused.before_backward(running)
        if schedule.wanted and Measurement.LOSS_WEIGHTS in schedule.wanted:
            weigh(self._context, running, call, self._passes.scaled)
        if schedule.sampled:
            self._look(running)

    def _look(self, running: Running) -> None:
        self.underflow = UnderflowCheck.start(running, self._passes.scaled)
        if running.number >= self._survey_at:
            wait = min(running.number, max(_SHORTEST_WAIT, running.number // 8), _LONGEST_WAIT)
            self._survey_at = running.number + wait
            self._buffers.look(running)
            if not self._statistics.counter:
                self._statistics.choose(self._buffers.modules())
            self._options.check()
            self.schedulers.report(is_over=False)

    def after_backward(self) -> None:
        check, self.underflow = self.underflow, None
        for event in check.close(self._context) if check else ():
            self._context.emit(event)

    def catch_up(self) -> None:
        self.modes.stop_listening()
        self._statistics.report()
        self._buffers.check()
        self._options.check()
        self.schedulers.report(is_over=True)

"""The one owner of the costly looks: when values are read, when lines are traced, and which requests are granted."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from gradwatch.model.requests import Measurement, Request
from gradwatch.model.subjects import Leaf

LOOK_EVERY = 64
"""After its first steps, a backward site gets a look of one step in this many passes."""
_FIRST_LOOK_BUDGET = 600
"""A new backward site is looked at for this many steps, divided by the cost of one."""
_SHORTEST_FIRST_LOOK = 4
_LONGEST_FIRST_LOOK = 48
_LONGEST_WAIT = 32
"""A look waits for its updates, but not for more than this many extra passes."""
_ALLOWANCE = 128
_PASSES_PER_GRANT = 50
"""An owner's requests are granted for its allowance of passes, and for one more in each fifty of the run."""
_FIRST_TRACES = 10
_PASSES_PER_TRACE = 256
"""A site's lines are traced for its first few new graphs, and for one more in so many passes."""
_LONGEST_TRACE = 16
_NEED_VALUES = (Measurement.VALUES, Measurement.CHANGES, Measurement.ZEROS)


@dataclass(eq=False, slots=True)
class Due:
    """When one backward site is next looked at."""

    passes_left: int = 0
    is_new: bool = True
    traces: int = 0

    @property
    def checks_modules(self) -> bool:
        """Modules are checked for new attributes and hooks more often than values are, since that reads no tensor."""
        return self.passes_left % 16 == 15


class Schedule:
    def __init__(self, is_thorough: bool) -> None:
        self.is_thorough = is_thorough
        self.sampled = 1
        """The number of the running look at values, or 0. What one look saw is out of date at the next."""
        self.wanted: dict[Measurement, frozenset[Leaf]] = {}
        """The granted requests, each with the leaves that it is about."""
        self._requests: dict[tuple[str, Measurement], Request] = {}
        self._granted: Counter[str] = Counter()
        self._tracing: dict[Due, int] = {}
        """The sites whose next forward pass is to be traced, each with the last pass to wait for."""
        self._looks = 1
        self._passes = 0
        self._until_update = self._until_pass = 0

    def request(self, request: Request) -> None:
        self._requests[request.owner, request.measurement] = request
        self._collect()

    def refuse(self, measurements: Collection[Measurement]) -> None:
        """These cannot run."""
        self._requests = {
            key: request for key, request in self._requests.items() if request.measurement not in measurements
        }
        self._collect()

    def begin_pass(self, due: Due, number: int, updates: int, cost: int) -> None:
        """`cost` is that of looking at one step, counted in small leaves. It matters only at a new site."""
        self._passes = number
        due.passes_left -= 1
        if due.passes_left < 0:
            steps = max(_SHORTEST_FIRST_LOOK, min(_LONGEST_FIRST_LOOK, _FIRST_LOOK_BUDGET // max(cost, 1)))
            self._look_for(steps if due.is_new else 1, updates)
            due.passes_left, due.is_new = LOOK_EVERY - 1, False
        if self._tracing:
            self._tracing = {site: last for site, last in self._tracing.items() if site is not due and last > number}
        if self._requests:
            self._collect()
            self._granted.update({owner for owner, _ in self._requests})
            if any(measurement in self.wanted for measurement in _NEED_VALUES):
                self._look_for(1, updates)
        if self.is_thorough or (updates < self._until_update and number <= self._until_pass):
            self.sampled = self.sampled or self._looks
        elif self.sampled:
            self.sampled, self._looks = 0, self._looks + 1

    def trace_next_pass(self, due: Due) -> bool:
        """The site's graph is one whose lines are not known. Tells whether its next pass will be traced."""
        if due.traces >= _FIRST_TRACES + self._passes // _PASSES_PER_TRACE:
            return False
        due.traces += 1
        self._tracing[due] = self._passes + _LONGEST_TRACE
        return True

    @property
    def wants_lines(self) -> bool:
        return bool(self._tracing) or self.is_thorough

    def _look_for(self, steps: int, updates: int) -> None:
        self._until_update = max(self._until_update * bool(self.sampled), updates + steps)
        self._until_pass = max(self._until_pass, self._passes + steps + _LONGEST_WAIT)

    def _collect(self) -> None:
        allowance = _ALLOWANCE + self._passes // _PASSES_PER_GRANT
        self.wanted = {}
        for key, request in list(self._requests.items()):
            if request.expires_at < self._passes or self._granted[request.owner] >= allowance:
                del self._requests[key]
            else:
                self.wanted[request.measurement] = self.wanted.get(request.measurement, frozenset()) | request.leaves

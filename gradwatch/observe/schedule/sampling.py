"""This module decides which steps are sampled, when lines are traced, and which of the rules' requests are granted.

Every step has its loss and its gradient's norm read, but the slower checks of values run on *sampled* steps. Each line
that calls `backward()`, a *site*, has its first few steps sampled, and then about one in 64 of its passes. A rule may
request more, within a budget that grows with the run. A thorough watch samples every step.

To *trace* a forward pass is to record which line makes each autograd node. That is slow, so it is done only for a
site's first few new graphs. `tracking/passes.py` calls `begin_pass` before each backward pass.
"""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field

from gradwatch.model.requests import Measurement, Request
from gradwatch.model.subjects import Leaf

MEAN_GAP = 64
"""After its first steps, a backward site has one step sampled in this many passes, on average."""
_GAPS = range(MEAN_GAP * 3 // 4, MEAN_GAP * 5 // 4 + 1)
"""The gaps are drawn from this range. With a fixed even gap, one of two heads that take turns would never be
sampled."""
_CHECK_GAP = 32
"""A site's modules are checked at least once in this many of its passes."""
_EARLY_CHECK_GAP = 16
_EARLY_PASSES = 128
"""The shorter gap holds for this many passes at the start of the run."""
_FIRST_BUDGET = 600
"""A new backward site has this many steps sampled, divided by the cost of one."""
_FEWEST_FIRST_STEPS, _MOST_FIRST_STEPS = 4, 48
_LONGEST_WAIT = 32
"""Sampling waits for the step's update, but not for more than this many extra passes."""
_SHORTEST_BACKOFF, _LONGEST_BACKOFF = 8, 512
_ALLOWANCE = 128
_PASSES_PER_GRANT = 50
"""Each rule's requests are granted for `_ALLOWANCE` passes in all, and for one more in this many passes of the run."""
_MOST_OUTLINES = 256
_FIRST_NEW_GRAPHS = 2
"""This many changed graphs with a known outline count as new, and one more in every `_PASSES_PER_TRACE` passes."""
_FIRST_TRACES = 10
_PASSES_PER_TRACE = 256
"""A site's lines are traced for its first few new graphs, and for one more in this many passes."""
_LONGEST_TRACE = 16
"""The line tracer waits this many passes for a `backward()` line to run again."""


@dataclass(eq=False, slots=True)
class SiteSchedule:
    """This says when one `backward()` line is next sampled, checked and traced."""

    passes_left: int = 0
    """After this many more of its passes, one is sampled."""
    is_new: bool = True
    traces: int = 0
    """This counts the traces that it has been granted."""
    outlines: set[Hashable] = field(default_factory=set)
    """These are the outlines of the graphs that it has had: their kinds of operation, and their loss's terms."""
    new_graphs: int = 0
    """This counts the graphs that were taken for new although their outline was known."""
    until_check: int = 0
    """After this many more of its passes, its modules are checked."""
    checks_modules: bool = False
    """This is true if the current pass checks the modules for new attributes and hooks. That reads no tensor, so it is
    done more often than sampling."""


class Backoff:
    """This class spaces out slow work: it is due again once the number of passes has grown by an eighth.

    The gap doubles up to `_SHORTEST_BACKOFF` passes at first, and never exceeds `_LONGEST_BACKOFF`.
    """

    def __init__(self) -> None:
        self._due_at = 0

    def is_due(self, number: int) -> bool:
        """Return whether the work is due at the pass `number`. If so, it counts as done, and the next gap begins."""
        if is_due := number >= self._due_at:
            self._due_at = number + min(number, max(_SHORTEST_BACKOFF, number // 8), _LONGEST_BACKOFF)
        return is_due


class Schedule:
    """This class holds the state of sampling for one watch. `begin_pass` advances it."""

    def __init__(self, is_thorough: bool) -> None:
        self.is_thorough = is_thorough
        self.sampled = 1
        """This is 0 on an ordinary step. On a sampled one it numbers the run of consecutive sampled steps, so that a
        value from an earlier run is known to be out of date."""
        self.is_early = True
        """This is true on the first sampled steps of a site, which also wait for their loss to arrive from the
        device."""
        self.may_wait = True
        """This is true if this step may wait for the device once, at its end. That holds for a site's own sampled
        steps, and not for those that only a request has added."""
        self.wanted: dict[Measurement, frozenset[Leaf]] = {}
        """These are the granted requests, each with the leaves that it is about."""
        self._requests: dict[tuple[str, Measurement, str], Request] = {}
        self._granted: Counter[str] = Counter()
        """This counts, for each rule or probe, the passes on which it had a request granted."""
        self._tracing: dict[SiteSchedule, int] = {}
        """This holds the sites whose next forward pass is to be traced, each with the last pass to wait for."""
        self.on_change: Callable[[], None] = lambda: None
        """It is called whenever `sampled` or the kinds of request have changed."""
        self._random = random.Random(0)  # the program's own generators are left alone
        self._gaps: list[int] = []
        """These are the gaps that are left from one shuffle of `_GAPS`."""
        self._run_number = 1
        self._passes = 0
        self._until_update = 0
        """Sampling lasts until the run has made this many updates, or at most until the pass `_until_pass`."""
        self._until_pass = 0
        self._first_until = 0
        """Before this many updates, a sampled step is among the first of its line."""
        self._waits_until = 0
        """Before this many updates, a sampled step may wait for the device."""

    def request(self, request: Request) -> None:
        self._requests[request.owner, request.measurement, request.purpose] = request
        self._collect()

    def refuse(self, measurement: Measurement, purposes: Collection[str]) -> None:
        """Drop the requests for a measurement that cannot run for these purposes."""
        self._requests = {
            key: request
            for key, request in self._requests.items()
            if request.measurement is not measurement or request.purpose not in purposes
        }
        self._collect()

    def purposes_of(self, measurement: Measurement) -> dict[str, frozenset[Leaf]]:
        """Return the purposes of the granted requests for a measurement, each with the leaves that it is about."""
        purposes: dict[str, frozenset[Leaf]] = {}
        for request in self._requests.values():
            if request.measurement is measurement:
                purposes[request.purpose] = request.leaves.union(purposes.get(request.purpose, ()))
        return purposes

    def begin_pass(self, site: SiteSchedule, number: int, updates: int, cost: int) -> None:
        """Decide whether the backward pass `number`, from this site, is part of a sampled step, and whether it checks
        modules.

        `updates` counts the run's updates so far. `cost` is that of sampling one step, counted in small leaves. It
        matters only at a new site.
        """
        self._passes = number
        site.passes_left -= 1
        site.until_check -= 1
        site.checks_modules = site.until_check < 0 or site.passes_left < 0
        if site.checks_modules:
            site.until_check = (_CHECK_GAP if number > _EARLY_PASSES else _EARLY_CHECK_GAP) - 1
        if site.passes_left >= 0 and not (self.sampled or self._tracing or self._requests):
            return  # the common case: an ordinary step follows another
        if site.passes_left < 0:
            steps = max(_FEWEST_FIRST_STEPS, min(_MOST_FIRST_STEPS, _FIRST_BUDGET // max(cost, 1)))
            self._sample(steps if site.is_new else 1, updates)
            if site.is_new:
                self._first_until = updates + steps
            self._waits_until = max(self._first_until, updates + 1)
            self._gaps = self._gaps or self._random.sample(_GAPS, len(_GAPS))
            site.passes_left = self._gaps.pop() - 1
            site.is_new = False
        if self._tracing:  # this site's trace is done, and others may have expired
            self._tracing = {
                other: last for other, last in self._tracing.items() if other is not site and last > number
            }
        if self._requests:
            self._collect()
            self._granted.update({owner for owner, *_ in self._requests})
            if Measurement.VALUES in self.wanted:
                self._sample(1, updates)
        if self.is_thorough or (updates < self._until_update and number <= self._until_pass):
            if not self.sampled:
                self.sampled = self._run_number
                self.on_change()
        elif self.sampled:
            self.sampled = 0
            self._run_number += 1
            self.on_change()
        self.may_wait = bool(self.sampled) and updates < self._waits_until
        self.is_early = bool(self.sampled) and updates < self._first_until

    def is_new_graph(self, site: SiteSchedule, outline: Hashable) -> bool:
        """Return whether a graph that differs from the line's last one is worth following up. Where the graph keeps
        changing, as with experts, most changes are not."""
        is_known = outline in site.outlines or len(site.outlines) >= _MOST_OUTLINES
        if is_known and site.new_graphs >= _FIRST_NEW_GRAPHS + self._passes // _PASSES_PER_TRACE:
            return False
        if is_known:
            site.new_graphs += 1
        else:
            site.outlines.add(outline)
        return True

    def trace_next_pass(self, site: SiteSchedule) -> bool:
        """Have the line's next forward pass traced if its budget allows, and return whether it does."""
        if site.traces >= _FIRST_TRACES + self._passes // _PASSES_PER_TRACE:
            return False
        site.traces += 1
        self._tracing[site] = self._passes + _LONGEST_TRACE
        return True

    @property
    def wants_lines(self) -> bool:
        return bool(self._tracing) or self.is_thorough

    def _sample(self, steps: int, updates: int) -> None:
        """Have the next `steps` updates sampled."""
        self._until_update = max(self._until_update if self.sampled else 0, updates + steps)
        self._until_pass = max(self._until_pass, self._passes + steps + _LONGEST_WAIT)

    def _collect(self) -> None:
        """Drop the requests that have expired or used up their budget, and gather the rest in `wanted`."""
        allowance = _ALLOWANCE + self._passes // _PASSES_PER_GRANT
        before = self.wanted
        self.wanted = {}
        for key, request in list(self._requests.items()):
            if request.expires_at < self._passes or self._granted[request.owner] >= allowance:
                del self._requests[key]
            else:
                self.wanted[request.measurement] = self.wanted.get(request.measurement, frozenset()) | request.leaves
        if before.keys() != self.wanted.keys():
            self.on_change()

"""This probe looks for losses that are computed but never reach `backward()`, for the rule `unused-loss`.

Autograd numbers its nodes in sequence. A number that was given out between two backward passes, and is not in the
second one's graph, belongs to a node that the pass does not reach. If the user's code may have made such a node, the
next few passes are traced, to record their scalar tensors and the variables that hold them. The rule judges that trace.
If the graph of the same `backward()` line grows later, the probe sends `GraphGrew`, and the rule withdraws its finding,
since the loss may now include the term.
"""

from __future__ import annotations

from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

from gradwatch.model.state_events import GraphGrew, NodesUnreached
from gradwatch.model.subjects import Site
from gradwatch.model.trace import Purpose
from gradwatch.observe import private
from gradwatch.observe.naming.sites import Author, author, has_shared_locals, stack, variables
from gradwatch.observe.probes.probe import Probe, Trigger
from gradwatch.observe.probes.tracing import Tracing
from gradwatch.observe.tracing.holders import record_holders
from gradwatch.observe.tracing.lines import tracer
from gradwatch.observe.tracking.running import RunningPass

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_TRACED_PASSES = 4
_SUSPECT_AT = 2
"""Each `backward()` line is examined at its second pass, since the nodes before its first include the model's setup."""
_MOST_TRACES = 3
_MOST_SITES = 64


class UnusedLosses(Probe):
    active_on = (Trigger.SAMPLED_STEP,)
    needed_by_rules = ("unused-loss",)

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._tracing = observer.probes.get(Tracing)
        self._passes: dict[Site, int] = {}
        """This counts the sampled passes of each `backward()` line."""
        self._sizes: dict[Site, int] = {}
        """This holds the largest graph of each site that has been traced."""
        self._previous = (0, 0)
        """This holds the latest pass that was sampled, and the sequence number then."""
        self._traces = 0
        self._trace: tuple[Site, int] | None = None
        """This is the site that the running trace was begun for, and the last pass that it covers."""
        self._loop: set[CodeType] = set()
        """These are the functions that were on the stack at that site."""

    def before_backward(self, running: RunningPass) -> None:
        site, size = running.shape.site, len(running.graph.nodes)
        if size > self._sizes.get(site, size) and not self._trace:
            del self._sizes[site]
            self.observer.emit(GraphGrew(site))
        if site in self._passes or len(self._passes) < _MOST_SITES:
            self._passes[site] = self._passes.get(site, 0) + 1
        (last, start), end = self._previous, private.next_sequence_number()
        if self._trace:
            self._count(running, *self._trace)
        elif self._traces < _MOST_TRACES and self._passes.get(site) == _SUSPECT_AT and last == running.number - 1:
            spans = map(tracer().spans.find, set(range(start, end)).difference(running.shape.numbers))
            if not tracer().has_met_compiled_code and any(not (span and span.site.library) for span in spans):
                self._start(running)
        self._previous = running.number, end

    def _start(self, running: RunningPass) -> None:
        """Ask for a trace of the next passes."""
        site, until = running.shape.site, running.number + _TRACED_PASSES
        self._trace, self._traces, self._sizes[site] = (site, until), self._traces + 1, len(running.graph.nodes)
        self._loop = {frame.f_code for frame in stack(running.call.frame)}
        self.observer.emit(NodesUnreached(site, running.number, _TRACED_PASSES))
        tracer().on_line[self] = self.observer.guard(self._line_ended)
        self._tracing.ask(Purpose.SCALARS, until - 1)
        self.keep_active()

    def _line_ended(self, frame: FrameType, event: str, result: Any) -> None:
        """Record which variables hold scalars as each function returns. This runs in the trace function."""
        if event == "exception" and frame.f_code in self._loop and not issubclass(result[0], StopIteration):
            tracer().drop_follower()  # a loss that was computed just now will miss its `backward()`, by no fault
        recorder = self._tracing.recorder
        if event == "return" and recorder and recorder.has_scalars and not has_shared_locals(frame.f_code):
            record_holders(recorder, frame, frame.f_locals, result)

    def _count(self, running: RunningPass, site: Site, until: int) -> None:
        """Record which variables hold the traced scalars at this pass, and end the trace at the pass `until`."""
        if running.shape.site == site:
            self._sizes[site] = max(self._sizes[site], len(running.graph.nodes))
        if (recorder := self._tracing.recorder) and self._tracing.is_following:
            for frame in stack(running.call.frame):
                if author(frame.f_code.co_filename) is Author.USER:
                    record_holders(recorder, frame, variables(frame))
            if running.number < until:
                return
        self._tracing.ask(Purpose.SCALARS, -1)
        self._tracing.deliver(Purpose.SCALARS)
        self.close()

    def close(self) -> None:
        self._trace = None
        tracer().on_line.pop(self, None)
        self.stop_keeping_active()

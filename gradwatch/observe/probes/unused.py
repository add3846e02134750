"""This *probe*, a check that runs on only some steps, looks for losses that are computed but never reach `backward()`.
It serves the rule `unused-loss`.

Autograd numbers its nodes in sequence. A number that was given out between two backward passes, and is not in the
second one's graph, belongs to a node that the pass does not reach. If the user's code may have made such a node, the
probe asks for a *forward trace* (a list of all operations) of the next few passes, and adds to it which variables hold
their scalar tensors. The rule judges that trace. If the graph of the same `backward()` line (a *site*) grows later, the
probe sends `GraphGrew`, and the rule withdraws its finding, since the loss may now include the term. Apart from such a
trace, it sees only the steps that are *sampled* for slow checks, which include each line's first.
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
        """This counts the passes of each `backward()` line that the probe has seen."""
        self._sizes: dict[Site, int] = {}
        """For each line that has been traced, this is the number of nodes in its largest graph during that trace."""
        self._previous = (0, 0)
        """This holds the number of the latest pass that the probe has seen, and the sequence number then."""
        self._traces = 0
        self._trace: tuple[Site, int] | None = None
        """This is the site that the running trace was begun for, and the last pass that it covers."""
        self._training_loop: set[CodeType] = set()
        """These are the functions that were on the stack at that site."""

    def before_backward(self, running: RunningPass) -> None:
        site, size = running.shape.site, len(running.graph.nodes)
        if size > self._sizes.get(site, size) and not self._trace:
            del self._sizes[site]
            self.observer.emit(GraphGrew(site))
        if site in self._passes or len(self._passes) < _MOST_SITES:
            self._passes[site] = self._passes.get(site, 0) + 1
        previous_pass, start = self._previous
        end = private.next_sequence_number()
        is_due = self._passes.get(site) == _SUSPECT_AT and previous_pass == running.number - 1
        if self._trace:
            self._continue_trace(running, *self._trace)
        elif is_due and self._traces < _MOST_TRACES and not tracer().has_met_compiled_code:
            unreached = set(range(start, end)).difference(running.shape.numbers)
            spans = map(tracer().spans.find, unreached)  # each node's line, or `None` where that is not known
            if not all(span and span.site.library for span in spans):
                self._start(running)
        self._previous = running.number, end

    def _start(self, running: RunningPass) -> None:
        """Ask for a trace of the next passes."""
        site, until = running.shape.site, running.number + _TRACED_PASSES
        self._trace = site, until
        self._traces += 1
        self._sizes[site] = len(running.graph.nodes)
        self._training_loop = {frame.f_code for frame in stack(running.call.frame)}
        self.observer.emit(NodesUnreached(site, running.number, _TRACED_PASSES))
        tracer().on_line[self] = self.observer.guard(self._line_ended)
        self._tracing.ask(Purpose.SCALARS, until - 1)
        self.keep_active()

    def _line_ended(self, frame: FrameType, event: str, result: Any) -> None:
        """Record which variables hold scalars as each function returns, and break off the trace if an exception reaches
        the training loop. The line tracer calls this with the arguments of a `sys.settrace` function."""
        if event == "exception" and frame.f_code in self._training_loop and not issubclass(result[0], StopIteration):
            tracer().mode_slot.drop()  # the exception alone may keep a loss from its `backward()`
        recorder = self._tracing.recorder
        if event == "return" and recorder and recorder.has_scalars and not has_shared_locals(frame.f_code):
            record_holders(recorder, frame, frame.f_locals, result)

    def _continue_trace(self, running: RunningPass, site: Site, until: int) -> None:
        """Record which variables hold the traced scalars at this pass. Send the trace at the pass `until`, or if it has
        been broken off."""
        if running.shape.site == site:
            self._sizes[site] = max(self._sizes[site], len(running.graph.nodes))
        if (recorder := self._tracing.recorder) and self._tracing.is_recording:
            for frame in stack(running.call.frame):
                if author(frame.f_code.co_filename) is Author.USER:
                    record_holders(recorder, frame, variables(frame))
            if running.number < until:
                return
        self._tracing.withdraw(Purpose.SCALARS)
        self._tracing.deliver(Purpose.SCALARS)
        self.close()

    def close(self) -> None:
        self._trace = None
        tracer().on_line.pop(self, None)
        self.stop_keeping_active()

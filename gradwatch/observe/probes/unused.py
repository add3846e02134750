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

from collections import Counter
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from gradwatch.model.state_events import GraphGrew, NodesUnreached
from gradwatch.model.subjects import Optimizer, Site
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
_LONGEST_TRACE = 32
"""A trace goes on until each model of its line has had `_TRACED_PASSES`, or for this many passes in all."""
_SUSPECT_AT = 2
"""Each `backward()` line, and each model there, is examined at its second pass, since the nodes before its first
include the model's setup."""
_MOST_TRACES = 3
_MOST_SITES = 64
_MOST_MODELS = 8
"""This many models of a line are told apart."""
_Model = frozenset[Optimizer | None]
"""A model is known by the optimizers of the leaves that its passes reach."""


@dataclass(slots=True)
class _Line:
    """This is what the probe has seen of one `backward()` line."""

    passes: int = 0
    passes_by_model: Counter[_Model] = field(default_factory=Counter)
    is_traced: bool = False
    sizes: dict[_Model, int] = field(default_factory=dict)
    """These are the numbers of nodes in each model's largest graph during a trace, until a graph has grown."""

    def count_pass(self, model: _Model) -> bool:
        """Count a pass, and return whether it is one to examine."""
        self.passes += 1
        if model in self.passes_by_model or len(self.passes_by_model) < _MOST_MODELS:
            self.passes_by_model[model] += 1
        return not self.is_traced and _SUSPECT_AT in (self.passes, self.passes_by_model[model])


class _Trace(NamedTuple):
    """This is a trace that was begun for the line `site`, at the pass `start`."""

    site: Site
    start: int
    passes_left: dict[_Model, int]
    """Each model of that line needs this many more passes in the trace."""

    def is_complete(self, number: int) -> bool:
        """Return whether the trace may end at this pass."""
        length = number - self.start
        is_waiting = len(self.passes_left) <= _MOST_MODELS and max(self.passes_left.values()) > 0
        return length >= (_LONGEST_TRACE if is_waiting else _TRACED_PASSES)


class UnusedLosses(Probe):
    active_on = (Trigger.SAMPLED_STEP,)
    needed_by_rules = ("unused-loss",)

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._tracing = observer.probes.get(Tracing)
        self._lines: dict[Site, _Line] = {}
        self._previous = (0, 0)
        """This holds the number of the latest pass that the probe has seen, and the sequence number then."""
        self._traces = 0
        self._trace: _Trace | None = None
        self._training_loop: set[CodeType] = set()
        """These are the functions that were on the stack as the trace began."""

    def before_backward(self, running: RunningPass) -> None:
        site, size, model = running.shape.site, len(running.graph.nodes), frozenset(running.state.owners)
        if site not in self._lines and len(self._lines) < _MOST_SITES:
            self._lines[site] = _Line()
        line = self._lines.get(site) or _Line()
        if line.sizes and size > line.sizes.get(model, max(line.sizes.values())) and not self._trace:
            line.sizes.clear()
            self.observer.emit(GraphGrew(site))
        previous_pass, start = self._previous
        end = private.next_sequence_number()
        is_due = line.count_pass(model) and previous_pass == running.number - 1
        if self._trace:
            line.sizes[model] = max(line.sizes.get(model, 0), size)
            if site == self._trace.site:
                self._trace.passes_left[model] = self._trace.passes_left.get(model, _TRACED_PASSES) - 1
            self._continue_trace(running, self._trace)
        elif is_due and self._traces < _MOST_TRACES and not tracer().has_met_compiled_code:
            unreached = set(range(start, end)).difference(running.shape.numbers)
            spans = map(tracer().spans.find, unreached)  # each node's line, or `None` where that is not known
            if not all(span and span.site.library for span in spans):
                line.is_traced = True
                line.sizes[model] = size
                self._start(running, model)
        self._previous = running.number, end

    def _start(self, running: RunningPass, model: _Model) -> None:
        """Ask for a trace of the next passes."""
        site = running.shape.site
        self._trace = _Trace(site, running.number, {model: _TRACED_PASSES})
        self._traces += 1
        self._training_loop = {frame.f_code for frame in stack(running.call.frame)}
        # A function that is called from several places has a site for each.
        alike = (
            line for other, line in self._lines.items() if other.file_line == site.file_line and not line.is_traced
        )
        follows_another = self._lines[site].passes > _SUSPECT_AT or any(line.passes >= _SUSPECT_AT for line in alike)
        self.observer.emit(NodesUnreached(site, running.number, _TRACED_PASSES, follows_another))
        tracer().on_line[self] = self.observer.guard(self._line_ended)
        self._tracing.ask(Purpose.SCALARS, running.number + 1)
        self.keep_active()

    def _line_ended(self, frame: FrameType, event: str, result: Any) -> None:
        """Record which variables hold scalars as each function returns, and break off the trace if an exception reaches
        the training loop. The line tracer calls this with the arguments of a `sys.settrace` function."""
        if event == "exception" and frame.f_code in self._training_loop and not issubclass(result[0], StopIteration):
            tracer().mode_slot.drop()  # the exception alone may keep a loss from its `backward()`
        recorder = self._tracing.recorder
        if event == "return" and recorder and recorder.has_scalars and not has_shared_locals(frame.f_code):
            record_holders(recorder, frame, frame.f_locals, result)

    def _continue_trace(self, running: RunningPass, trace: _Trace) -> None:
        """Record which variables hold the traced scalars at this pass. Send the trace if it is complete, or has been
        broken off."""
        if (recorder := self._tracing.recorder) and self._tracing.is_recording:
            for frame in stack(running.call.frame):
                if author(frame.f_code.co_filename) is Author.USER:
                    record_holders(recorder, frame, variables(frame))
            if not trace.is_complete(running.number):
                self._tracing.ask(Purpose.SCALARS, running.number + 1)
                return
        self._tracing.withdraw(Purpose.SCALARS)
        self._tracing.deliver(Purpose.SCALARS)
        self.close()

    def close(self) -> None:
        self._trace = None
        tracer().on_line.pop(self, None)
        self.stop_keeping_active()

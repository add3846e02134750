"""Notices batches that go into BatchNorm's statistics between two updates, and traces the next such stretch."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from types import FrameType

import torch
from torch import Tensor, nn

from gradwatch.model.requests import Measurement, Request
from gradwatch.model.state_events import StatisticsRewritten
from gradwatch.model.subjects import NOWHERE, Site
from gradwatch.observe import private
from gradwatch.observe.graph import node_of
from gradwatch.observe.naming.sites import site_of
from gradwatch.observe.private import Ref
from gradwatch.observe.probes.buffers import Buffers
from gradwatch.observe.probes.probe import Probe, ProbeContext, Trigger
from gradwatch.observe.probes.tracing import Tracing
from gradwatch.observe.tracing.forward import READS, ForwardTrace
from gradwatch.observe.tracing.lines import tracer
from gradwatch.observe.tracking.running import Running

_USUAL_PASSES = 2
_MOST_TRACES = 3
_MOST_CALLS = 8
"""So many gradient-free calls of the model are traced."""
_COMPARISONS = frozenset({"eq", "ne", "sub", "rsub", "cross_entropy", "kl_div", "binary_cross_entropy"})


class Statistics(Probe):
    triggers = (Trigger.SAMPLED_STEP,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self.counter: Ref | None = None
        """One layer's count of batches, whose version is read at each pass."""
        self._tracing = context.probes.get(Tracing)
        self._layer: weakref.ref[nn.Module] | None = None
        self._version = self._first = self._usual = self._traces = self._batches = 0
        self._last = self._period = 0
        """The pass that followed the latest surplus of batches, and how many passes that was after the one before."""
        self._trace: _Trace | None = None

    def before_backward(self, running: Running) -> None:
        if self.counter:
            self.count(running.number)
        else:
            self.choose(self.context.probes.get(Buffers).modules())
        self.stay() if self.counter else self.leave()

    def finish(self) -> None:
        self.report()

    def choose(self, modules: Iterable[nn.Module]) -> None:
        for module in modules if self._traces < _MOST_TRACES else ():
            if vars(module).get("training") and (counter := private.batch_counter(module)) is not None:
                self.counter, self._layer, self._version = Ref(counter), weakref.ref(module), private.version(counter)
                self._first = self._last = self.context.passes
                self._usual = self._period = 0
                return

    def count(self, number: int) -> None:
        if (counter := self.counter() if self.counter else None) is None:
            self.counter = None
            return self.report()
        before, self._version = self._version, private.version(counter)
        if self._trace:
            self.report()
        if (rise := self._version - before) > self._usual:
            if number <= self._first + _USUAL_PASSES:
                self._usual = rise
            else:
                self._batches, self._period, self._last = rise - self._usual, number - self._last, number
        if self._period and number == self._last + self._period - 1 and self.counter:
            self._start(number)

    def _start(self, number: int) -> None:
        layer = self._layer() if self._layer else None
        if layer is not None and not tracer().has_met_compiled_code:
            self._trace = self._tracing.listeners[self] = _Trace(layer)
            tracer().on_outermost[self] = self._trace.called
            self.context.schedule.request(Request("statistics", Measurement.STATISTICS, frozenset(), number))
        self._traces += 1

    def report(self) -> None:
        trace, self._trace = self._trace, None
        if trace is None:
            return
        del self._tracing.listeners[self]
        tracer().on_outermost.pop(self, None)
        if trace.read and not trace.is_used and (layer := self._layer() if self._layer else None) is not None:
            name, self._traces = self.context.names.of_module(layer), _MOST_TRACES
            buffers = f"{name}.running_mean", f"{name}.running_var"
            self.context.emit(StatisticsRewritten(buffers, trace.forward, trace.read, self._batches, self._period))
        if self._traces >= _MOST_TRACES:
            self.counter = None


class _Trace:
    """Follows the layer's gradient-free output, to see whether it is compared with something and the score is read."""

    def __init__(self, layer: nn.Module) -> None:
        self.forward: Site = NOWHERE
        self.read: Site | None = None
        self.is_used = False
        """Whether it went into something with a graph, as a target does."""
        self._layer = weakref.ref(layer)
        self._mean = Ref(private.members(layer)[2]["running_mean"])
        self._call: Site = NOWHERE
        self._calls = 0
        self._values: dict[int, tuple[Ref, bool]] = {}
        """Each with whether it comes from a comparison."""

    def called(self, module: nn.Module, frame: FrameType) -> None:
        """It runs inside the trace function, where the trace can be stopped safely."""
        if not torch.is_grad_enabled():
            self._call, self._calls = site_of(frame), self._calls + 1
            if self._calls > 4 * _MOST_CALLS or (self.read and self._calls > _MOST_CALLS):
                tracer().stop()

    def follow(
        self, trace: ForwardTrace, name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], frame: FrameType
    ) -> None:
        known = [value[1] for x in inputs if (value := self._values.get(id(x))) and value[0]() is x]
        is_source = name == "batch_norm" and not torch.is_grad_enabled() and any(x is self._mean() for x in inputs)
        is_source = is_source and getattr(self._layer(), "training", False)
        if is_source and self.forward is NOWHERE:
            self.forward = self._call if self._call.line else site_of(frame)
        if not known and not is_source:
            return
        is_compared = name.strip("_") in _COMPARISONS or name.endswith(("_loss", "_with_logits"))
        is_score = any(known) or (is_compared and len(known) < len(inputs))
        if is_score and name in READS and inputs[0].numel() == 1:
            self.read = self.read or site_of(frame)
        for output in outputs:
            self.is_used |= node_of(output) is not None
            self._values[id(output)] = Ref(output), is_score

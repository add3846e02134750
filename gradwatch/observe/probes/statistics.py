"""Notices batches that go into BatchNorm's statistics between two updates, and traces the next such stretch."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor, nn

from gradwatch.model.events import Digest
from gradwatch.model.requests import Measurement, Request
from gradwatch.model.state_events import StatisticsReset, StatisticsTraced
from gradwatch.model.subjects import NOWHERE, Site
from gradwatch.observe import devices, private, reading
from gradwatch.observe.graph import Graph, node_of, saved_tensors
from gradwatch.observe.naming.sites import site_of
from gradwatch.observe.probes.buffers import Buffers
from gradwatch.observe.probes.probe import Probe, Trigger
from gradwatch.observe.probes.tracing import Tracing
from gradwatch.observe.tracing.forward import READS
from gradwatch.observe.tracing.lines import tracer
from gradwatch.observe.tracing.tags import Operation, Tags
from gradwatch.observe.tracking.running import Running

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_USUAL_PASSES = 2
_FIRST_PASSES = 256
"""So many are counted one by one. After them, only once a sampled step has found a surplus."""
_MOST_TRACES = 3
_MOST_CALLS = 8
"""Once a score has been read, the operations of so many calls of the model are followed."""
_MOST_SAVING = 64
"""So many of a pass's first operations are asked for the batch that they saved."""
_COMPARISONS = frozenset({"eq", "ne", "sub", "rsub", "cross_entropy", "kl_div", "binary_cross_entropy"})


class Statistics(Probe):
    triggers = (Trigger.SAMPLED_STEP,)
    needed_by = ("wrong-mode",)

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._tracing = observer.probes.get(Tracing)
        self._layer: weakref.ref[nn.Module] | None = None
        """The version of its count of batches is followed."""
        self._version = self._read_at = self._first = self._usual = self._traces = self._batches = 0
        self._last = self._period = 0
        """The pass that followed the latest surplus of batches, and how many passes that was after the one before."""
        self._trace: _Trace | None = None
        self._lag: int | None = None
        """The layer's, when a trace was reported."""

    def before_backward(self, running: Running) -> None:
        self._report(set(running.shape.numbers) if self._trace else set())
        layer, number = self._layer() if self._layer else None, running.number
        if self._traces >= _MOST_TRACES:
            self._check_reset()
            self.leave()
        elif layer is None or (counter := private.batch_counter(layer)) is None:
            self._choose(number)
        else:
            self._count(layer, private.version(counter), running)

    def finish(self) -> None:
        self._report(set())
        self._check_reset()

    def _check_reset(self) -> None:
        """Each change to the count raises its version by one, so a count that lags has been set back."""
        layer = self._layer() if self._layer else None
        if self._lag is not None and layer is not None and (_lag_of(layer) or 0) > self._lag:
            self._lag = None
            self.observer.emit(StatisticsReset())

    def _choose(self, number: int) -> None:
        for module in self.observer.probes.get(Buffers).modules():
            if vars(module).get("training") and (counter := private.batch_counter(module)) is not None:
                self._layer, self._version = weakref.ref(module), private.version(counter)
                self._first = self._last = self._read_at = number
                self._usual = self._period = 0
                return self.stay()
        self.leave()

    def _count(self, layer: nn.Module, version: int, running: Running) -> None:
        number = running.number
        rise, passes = version - self._version, number - self._read_at
        self._version, self._read_at = version, number
        if rise <= self._usual * passes:
            if self._last == self._first and number > self._first + _FIRST_PASSES:
                self.leave()
        elif number <= self._first + _USUAL_PASSES:
            self._usual = rise
        else:
            self._batches, self._period, self._last = rise - self._usual, (number - self._last) * (passes == 1), number
            self.stay()
        if self._period and number == self._last + self._period - 1:
            self._traces += 1
            if not tracer().has_met_compiled_code:
                self._trace = self._tracing.listeners[self] = _Trace(layer, _batches_of(running.graph))
                tracer().on_outermost[self] = self.observer.guard(self._trace.called)
                self.observer.schedule.request(Request("statistics", Measurement.STATISTICS, frozenset(), number))

    def _report(self, reached: set[int]) -> None:
        trace, layer = self._trace, self._layer() if self._layer else None
        self.close()
        if trace is None or layer is None:
            return
        untrained = [call for call in trace.calls if call.node not in reached]
        if first := next((call for call in untrained if call.read), None):
            later = trace.calls[trace.calls.index(untrained[-1]) + 1 :]
            is_changed = first.digest != (later[0].digest if later else trace.last_digest(bool(reached)))
            is_used = any(not call.joined.isdisjoint(reached) for call in untrained)
            name, self._traces = self.observer.names.of_module(layer), _MOST_TRACES
            counts = trace.is_recomputed, all(call.is_trained_on for call in untrained), self._batches, self._period
            self._lag = _lag_of(layer)
            self.observer.emit(StatisticsTraced(name, first.site, first.read or NOWHERE, is_used, is_changed, *counts))

    def close(self) -> None:
        self._trace = None
        self._tracing.listeners.pop(self, None)
        tracer().on_outermost.pop(self, None)


def _lag_of(layer: nn.Module) -> int | None:
    counter = private.batch_counter(layer)
    if counter is None or counter.numel() != 1 or not devices.has_values(counter) or private.is_intercepted():
        return None
    return private.version(counter) - int(counter.item())


def _batches_of(graph: Graph) -> set[Digest | None]:
    """Of the tensors without a gradient that the pass's first operations have saved."""
    first = sorted(graph.nodes, key=private.sequence_number)[:_MOST_SAVING]
    return {reading.digest(x) for node in first for _, x in saved_tensors(node) if not x.requires_grad} - {None}


@dataclass(eq=False)
class _Call:
    """One batch that went through the layer in train mode."""

    site: Site
    digest: Digest | None
    """Of the running mean, just before."""
    is_trained_on: bool
    node: int | None
    joined: set[int]
    """The nodes that something made from its output went into, without a gradient of its own."""
    read: Site | None = None
    """Where the program read a number that comes from comparing its output with something."""


class _Value(NamedTuple):
    call: _Call
    is_score: bool


class _Trace:
    def __init__(self, layer: nn.Module, trained_on: set[Digest | None]) -> None:
        self._trained_on, self._is_trained_on = trained_on, False
        self.calls: list[_Call] = []
        self._layer = weakref.ref(layer)
        self._site, self._digest = NOWHERE, self._now()
        self._entries = 0
        self.is_recomputed = False
        self._values = Tags[_Value]()

    def _mean(self) -> Tensor | None:
        return None if (layer := self._layer()) is None else private.members(layer)[2].get("running_mean")

    def _now(self) -> Digest | None:
        return None if (mean := self._mean()) is None else reading.digest(mean)

    def last_digest(self, has_trained: bool) -> Digest | None:
        """Before the latest call, where that was for training."""
        return self._digest if has_trained else self._now()

    def called(self, module: nn.Module, frame: FrameType) -> None:
        """It runs inside the trace function, where the function mode can be taken off safely."""
        self._site, self._digest, self._entries = site_of(frame), self._now(), self._entries + 1
        given = private.call_arguments(frame)[0][:1]
        self._is_trained_on = any(isinstance(x, Tensor) and reading.digest(x) in self._trained_on for x in given)
        state = vars(self._layer() or self)
        self.is_recomputed |= not state.get("training") or state.get("momentum") is None
        if self._entries > 4 * _MOST_CALLS or (self._entries > _MOST_CALLS and any(one.read for one in self.calls)):
            tracer().drop_follower()

    def follow(self, operation: Operation) -> None:
        name, inputs, outputs = operation.name, operation.inputs, operation.outputs
        if not operation.uses_values:
            return
        known, mean, node = self._values.of(inputs), self._mean(), node_of(outputs[0]) if outputs else None
        number = None if node is None else private.sequence_number(node)
        if name == "batch_norm" and any(x is mean for x in inputs) and getattr(self._layer(), "training", False):
            site = self._site if self._site.line else site_of(operation.frame)
            self.calls.append(_Call(site, self._digest, self._is_trained_on, number, set()))
            known = [_Value(self.calls[-1], False)]
        if not known:
            return
        is_compared = name.strip("_") in _COMPARISONS or name.endswith(("_loss", "_with_logits"))
        is_score = any(value.is_score for value in known) or (is_compared and len(known) < len(inputs))
        for value in known:
            if number is not None:
                value.call.joined.add(number)
            if is_score and name in READS and inputs[0].numel() == 1:
                value.call.read = value.call.read or site_of(operation.frame)
        for output in outputs:
            self._values[output] = _Value(known[0].call, is_score)

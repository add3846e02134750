"""This probe gives the rules the graphs of a few passes as plain data, from which they judge the loss and its labels.

The whole graph, up to `_MOST_NODES` nodes, is read for the first passes of each `backward()` line, for a new kind of
graph, and then ever more seldom. It is also read when a rule has had a model traced to find a line. While a rule asks
for `Measurement.GRAPH`, the part near the loss is read on every pass.

In a run's first passes it also copies the token ids that the model is called with. The experiments of `gradwatch check`
use those too.
"""

from __future__ import annotations

from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from gradwatch.model.graph import GraphRead
from gradwatch.model.requests import Measurement
from gradwatch.model.subjects import Site
from gradwatch.model.trace import Purpose
from gradwatch.observe import plain_graph, private, values
from gradwatch.observe.probes.probe import Probe, Trigger
from gradwatch.observe.tracing.lines import tracer
from gradwatch.observe.tracking.running import RunningPass

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_MOST_NODES = 5000
_FIRST_READS = 4
_MOST_NEW_GRAPHS = 8
_GROWTH = 1.5
"""After its first passes, a site is read again when the run has grown by this factor."""
_MOST_SITES = 64
_MOST_GIVEN = 4
_PASSES_WITH_TOKENS = 16


@dataclass(slots=True)
class _Reads:
    """This counts how often the graph of one `backward()` line has been read, and tells when it is next due."""

    count: int = 0
    of_new_graphs: int = 0
    next_pass: float = 0


class Graphs(Probe):
    active_on = (Trigger.SAMPLED_STEP, Trigger.NEW_GRAPH, Measurement.GRAPH, Measurement.FORWARD_TRACE)
    needed_by_rules = ("broadcast-loss", "wrong-activation", "wrong-labels", "trained-target", "misweighted-grad")

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._sites: dict[Site, _Reads] = {}
        self._given: list[Tensor] = []
        self._given_for = 0
        self._listeners = tracer().on_outermost
        self._listeners[self] = observer.guard(self._called)

    @property
    def given(self) -> list[Tensor]:
        """Return copies of the tokens that models were called with for this pass, if it is among the run's first."""
        return self._given if self._given_for == self.observer.pass_count else []

    def _called(self, module: nn.Module, frame: FrameType) -> None:
        """Copy the token ids that an outermost module is called with. A frozen embedding leaves none in the graph."""
        if self.observer.pass_count >= _PASSES_WITH_TOKENS or not torch.is_grad_enabled() or private.is_intercepted():
            return
        if self._given_for <= self.observer.pass_count:
            self._given, self._given_for = [], self.observer.pass_count + 1
        args, kwargs = private.call_arguments(frame)
        named = args[0] if args and type(args[0]) is dict else kwargs
        for tokens in (*args[:1], named.get("input_ids"), named.get("decoder_input_ids")):
            if type(tokens) is not Tensor or not values.is_ordinary(tokens) or len(self._given) >= _MOST_GIVEN:
                continue
            if tokens.ndim == 2 and tokens.dtype is torch.int64 and tokens.numel() < 1 << 20:
                self._given.append(tokens.clone())

    def before_backward(self, running: RunningPass) -> None:
        observer, site = self.observer, running.shape.site
        if not running.graph.roots or (site not in self._sites and len(self._sites) >= _MOST_SITES):
            return
        reads = self._sites.setdefault(site, _Reads())
        is_new = Trigger.NEW_GRAPH in observer.probes.pass_triggers and reads.of_new_graphs < _MOST_NEW_GRAPHS
        is_due = observer.schedule.sampled and (reads.count < _FIRST_READS or running.number >= reads.next_pass)
        if is_new or is_due:
            reads.count, reads.next_pass = reads.count + 1, _GROWTH * running.number
            reads.of_new_graphs += is_new
        is_whole = is_new or bool(is_due) or self._is_traced_on_request(running)
        if is_whole:
            indexes = plain_graph.all_up_to(running.graph, _MOST_NODES)
            graph, _ = plain_graph.read(observer, running, indexes, self.given)
        elif Measurement.GRAPH in observer.schedule.wanted:
            graph, _ = plain_graph.read(observer, running, plain_graph.near_loss(running.graph))
        else:
            return
        observer.queue.later([graph], lambda: observer.emit(GraphRead(graph.value(), is_whole)))

    def _is_traced_on_request(self, running: RunningPass) -> bool:
        """Return whether a rule wants the lines of this pass's model, and the line tracer has run for the pass."""
        leaves = self.observer.schedule.purposes_of(Measurement.FORWARD_TRACE).get(Purpose.LINES)
        return bool(leaves and tracer().is_on and not leaves.isdisjoint(running.state.leaves))

    def close(self) -> None:
        self._listeners.pop(self, None)
        self._given = []

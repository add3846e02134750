"""This *probe*, a check that runs on only some steps, sends the rules the autograd graph of a backward pass as plain
data (`GraphRead`). From that they judge the loss and its labels.

The whole graph, up to `_MOST_NODES` nodes, is read for the first few new graphs of each `backward()` line. It is also
read on steps that are *sampled* for slow checks, at first on each and then ever more seldom, and when a rule has had a
model's lines traced. On other passes, the part near the loss is read while a rule asks for `Measurement.GRAPH`.

In a run's first passes it also copies the token ids that the model is called with, which `wrong-labels` compares with
the labels. The experiments of `gradwatch check` use those too. It sees such calls only while the *line tracer*, a
`sys.settrace` function, is on.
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
_MOST_TOKEN_TENSORS = 4
_PASSES_WITH_TOKENS = 16
_MOST_TOKENS = 1 << 20


@dataclass(slots=True)
class _Reads:
    """This counts the scheduled reads of one `backward()` line's graph, and says from which pass the next is due."""

    count: int = 0
    of_new_graphs: int = 0
    next_pass: float = 0


class Graphs(Probe):
    active_on = (Trigger.SAMPLED_STEP, Trigger.NEW_GRAPH, Measurement.GRAPH, Measurement.FORWARD_TRACE)
    needed_by_rules = ("broadcast-loss", "wrong-activation", "wrong-labels", "trained-target", "misweighted-grad")

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._sites: dict[Site, _Reads] = {}
        self._token_ids: list[Tensor] = []
        self._tokens_pass = 0
        """This is the number of the backward pass that `_token_ids` belong to."""
        self._listeners = tracer().on_outermost
        self._listeners[self] = observer.guard(self._module_called)

    @property
    def token_ids(self) -> list[Tensor]:
        """Return copies of the tokens that models were called with for this pass, if it is among the run's first."""
        return self._token_ids if self._tokens_pass == self.observer.pass_count else []

    def _module_called(self, module: nn.Module, frame: FrameType) -> None:
        """Copy the token ids that an outermost module is called with. A frozen embedding leaves none in the graph."""
        if self.observer.pass_count >= _PASSES_WITH_TOKENS or not torch.is_grad_enabled() or private.is_intercepted():
            return
        if self._tokens_pass <= self.observer.pass_count:
            self._token_ids = []
            self._tokens_pass = self.observer.pass_count + 1
        args, kwargs = private.call_arguments(frame)
        named = args[0] if args and type(args[0]) is dict else kwargs
        for tokens in (*args[:1], named.get("input_ids"), named.get("decoder_input_ids")):
            if (
                type(tokens) is not Tensor
                or not values.is_ordinary(tokens)
                or len(self._token_ids) >= _MOST_TOKEN_TENSORS
            ):
                continue
            if tokens.ndim == 2 and tokens.dtype is torch.int64 and tokens.numel() < _MOST_TOKENS:
                self._token_ids.append(tokens.clone())

    def before_backward(self, running: RunningPass) -> None:
        observer, site = self.observer, running.shape.site
        if not running.graph.roots or (site not in self._sites and len(self._sites) >= _MOST_SITES):
            return
        reads = self._sites.setdefault(site, _Reads())
        is_new = Trigger.NEW_GRAPH in observer.probes.pass_triggers and reads.of_new_graphs < _MOST_NEW_GRAPHS
        is_due = observer.schedule.sampled and (reads.count < _FIRST_READS or running.number >= reads.next_pass)
        if is_new or is_due:
            reads.count += 1
            reads.next_pass = _GROWTH * running.number
            reads.of_new_graphs += is_new
        is_whole = is_new or bool(is_due) or self._is_traced_on_request(running)
        if is_whole:
            indexes = plain_graph.all_up_to(running.graph, _MOST_NODES)
            graph, _ = plain_graph.read(observer, running, indexes, self.token_ids)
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
        self._token_ids = []

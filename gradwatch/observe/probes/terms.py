"""This probe has the next passes traced when a loss has or gains a term without a gradient, for the rule
`constant-term`.

The graph shows that something without a gradient was added, as in `loss + penalty.item()`. Only a forward trace shows
whether that was a plain constant, or was computed from the weights.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from gradwatch.model.events import Moment
from gradwatch.model.subjects import Optimizer, Site
from gradwatch.model.trace import LossSums, Purpose
from gradwatch.observe import graph
from gradwatch.observe.probes.probe import Probe, Trigger
from gradwatch.observe.probes.tracing import Tracing
from gradwatch.observe.tracing.tensor_ids import node_id
from gradwatch.observe.tracking.running import RunningPass

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_TRACED_PASSES = 2
_LONGEST_WAIT = 32
"""A trace waits this many passes for the loss's `backward()` line to run again."""
_MOST_TERMS = 4
_MOST_SITES = 64


@dataclass
class _Loss:
    """This holds the most terms without a gradient that a backward site has had."""

    count: int
    since: Moment
    owners: set[Optimizer | None]
    """They tell apart the models that share the site."""
    passes_left: int = _TRACED_PASSES


class Terms(Probe):
    active_on = (Trigger.NEW_GRAPH,)
    needed_by_rules = ("constant-term",)

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._tracing = observer.probes.get(Tracing)
        self._losses: dict[Site, _Loss] = {}

    def before_backward(self, running: RunningPass) -> None:
        site, roots, recorder = running.shape.site, running.graph.roots, self._tracing.recorder
        loss, sums = self._losses.get(site), tuple(map(node_id, graph.sums(roots)))
        count = min(len(sums), _MOST_TERMS)
        is_new = Trigger.NEW_GRAPH in self.observer.probes.pass_triggers and count > (loss.count if loss else 0)
        if is_new and len(self._losses) < _MOST_SITES:
            self._losses[site] = _Loss(count, self.observer.now(), running.state.owners)
            self._ask()
        elif Purpose.TERMS not in self._tracing.wanted():  # the request has run out, or was refused
            for other in self._losses.values():
                other.passes_left = 0
            self.stop_keeping_active()
        elif loss and loss.passes_left and recorder and self._tracing.is_following:
            is_same_loss = count >= loss.count or running.state.owners == loss.owners
            if is_same_loss:
                loss.passes_left -= 1
                recorder.add(LossSums(sums, frozenset(map(node_id, graph.linear_part(roots))), loss.since))
                self._ask()

    def _ask(self) -> None:
        """Keep the trace running while some loss needs more traced passes, and otherwise deliver it to the rules."""
        if any(loss.passes_left for loss in self._losses.values()):
            self._tracing.ask(Purpose.TERMS, self.observer.pass_count + _LONGEST_WAIT)
            self.keep_active()
        else:
            self._tracing.ask(Purpose.TERMS, -1)
            self._tracing.deliver(Purpose.TERMS)
            self.stop_keeping_active()

"""This *probe*, a check that runs on only some steps, has the next passes traced when a loss has or gains a term
without a gradient. It serves the rule `constant-term`.

The graph shows that something without a gradient was added, as in `loss + penalty.item()`. Only a *forward trace*, a
list of all operations, shows whether that was a plain constant, or was computed from the weights. So when a
`backward()` line (a *site*) has a new graph with more such sums than before, this probe asks `Tracing` for a trace. It
stays active to add a `LossSums` record for each traced pass of that line, and then has the trace sent to the rule.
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
    """This is the loss of one `backward()` line."""

    count: int
    """This is the most sums that it has had in which an operand lacks a gradient, up to `_MOST_TERMS`."""
    since: Moment
    """This marks the step at which it first had that many."""
    owners: set[Optimizer | None]
    """These are the optimizers of its tensors, which tell apart the models that share the line."""
    passes_left: int = _TRACED_PASSES


class Terms(Probe):
    """This probe counts the sums with a constant in the loss's *linear part*: its final sums, means and scalings."""

    active_on = (Trigger.NEW_GRAPH,)
    needed_by_rules = ("constant-term",)

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._tracing = observer.probes.get(Tracing)
        self._losses: dict[Site, _Loss] = {}

    def before_backward(self, running: RunningPass) -> None:
        site, roots = running.shape.site, running.graph.roots
        recorder = self._tracing.recorder
        loss = self._losses.get(site)
        sums = tuple(map(node_id, graph.sums_with_constant(roots)))
        count = min(len(sums), _MOST_TERMS)
        is_new = Trigger.NEW_GRAPH in self.observer.probes.pass_triggers and count > (loss.count if loss else 0)
        if is_new and (loss or len(self._losses) < _MOST_SITES):
            self._losses[site] = _Loss(count, self.observer.now(), running.state.owners)
            self._ask()
        elif Purpose.TERMS not in self._tracing.wanted():  # the request has run out, or was refused
            # `Tracing` delivers what it has recorded by itself. A line is traced again only if it gains a further term.
            for other in self._losses.values():
                other.passes_left = 0
            self.stop_keeping_active()
        elif loss and loss.passes_left and recorder and self._tracing.is_recording:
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
            self._tracing.withdraw(Purpose.TERMS)
            self._tracing.deliver(Purpose.TERMS)
            self.stop_keeping_active()

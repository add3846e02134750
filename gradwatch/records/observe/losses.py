"""What a backward pass shows of its loss: the labels that it was given, and the terms that it is a sum of."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from gradwatch.model.subjects import NOWHERE, Site
from gradwatch.observe import private, reading
from gradwatch.observe.graph import children, operation_of, saved_operand, spine
from gradwatch.observe.node_hooks import Grads, NodeHooks
from gradwatch.observe.private import Node
from gradwatch.observe.tracing.lines import tracer
from gradwatch.observe.tracking.running import Running

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_MOST_TERMS = 32
_WITH_LABELS = frozenset(
    """NllLoss NllLoss2D MseLoss SmoothL1Loss HuberLoss BinaryCrossEntropy BinaryCrossEntropyWithLogits SoftMarginLoss
    MultiMarginLoss MultilabelMarginLoss CtcLoss""".split()  # noqa: SIM905
)


class Term(NamedTuple):
    operation: str
    site: Site
    norms: list[float | None]
    """These are the norms of the gradients that it has passed on. The list is filled as the pass runs."""

    @property
    def norm(self) -> float | None:
        known = [norm for norm in self.norms if norm is not None]
        return math.hypot(*known) if known else None


class Loss:
    """It lasts for one backward pass. A graph keeps no term's value, so a term is known by the gradient it sends."""

    def __init__(self, observer: Observer, running: Running) -> None:
        self._observer, self._running = observer, running
        self._hooks: NodeHooks[Term] | None = None
        self.terms: list[Term] = []
        owners = _owners(running.graph.roots)
        self._ends = [node for node in owners if owners.keys().isdisjoint(children(node))]
        if len(self._ends) > _MOST_TERMS or private.is_intercepted():
            self._ends = []
        self._ends.sort(key=private.sequence_number)
        terms = {owners[end]: Term(operation_of(type(end)), self._site(owners[end]), []) for end in self._ends}
        self.terms = list(terms.values())
        if len(terms) > 1 and not running.call.is_compiled:
            self._hooks = NodeHooks(((terms[owners[end]], end) for end in self._ends), _measure)

    def labels(self) -> Iterator[tuple[Tensor, Site]]:
        """Give the targets of PyTorch's loss functions, unless autograd computed them."""
        for node in self._ends:
            if (operation := operation_of(type(node))) in _WITH_LABELS:
                target = saved_operand(node, "targets" if operation == "CtcLoss" else "target")
                if target is not None and not target.requires_grad:
                    site = self._site(node)
                    yield target, site if site.file else self._running.shape.site

    def close(self) -> None:
        if self._hooks:
            self._hooks.remove()

    def _site(self, node: Node) -> Site:
        lines = tracer()
        lines.flush()
        span = lines.span_of(private.sequence_number(node))
        if span is None and (twin := self._observer.shapes.twin(self._running.shape)):
            span = twin.spans[self._running.graph.nodes.index(node)]
        return span.site if span else NOWHERE


def _owners(roots: list[Node]) -> dict[Node, Node]:
    """For each node that the loss depends on linearly, give the nearest scalar at or above it, which is its term."""
    above: dict[Node, Node] = {}
    owners: dict[Node, Node] = {}
    for node in spine(roots):
        owners[node] = node if private.is_scalar(node) else above.get(node, node)
        above.update(dict.fromkeys(children(node), owners[node]))
    return owners


def _measure(term: Term, made: Grads, given: Grads) -> None:
    if not private.is_intercepted():
        with suppress(MemoryError, torch.OutOfMemoryError):
            term.norms.extend(reading.norms([grad for grad in made if grad is not None]).value())

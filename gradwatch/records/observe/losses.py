"""This module records the labels that a loss was given, and the *terms*: the scalars of which it is a weighted sum.

With these, `gradwatch compare` can say that the labels differ, or name the line of the one term that does.
`thread_recorder.py` calls it before each backward pass of `gradwatch run --record`. Both are read from the autograd
graph. A `Site` is a line of the user's program.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from gradwatch.model.subjects import NOWHERE, Site
from gradwatch.observe import private, reading
from gradwatch.observe.graph import children, linear_part, operation_of, saved_operand
from gradwatch.observe.node_hooks import Grads, NodeHooks
from gradwatch.observe.private import Node
from gradwatch.observe.tracing.lines import tracer
from gradwatch.observe.tracking.running import RunningPass

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_MOST_TERMS = 32
"""A loss with more terms than this has neither its terms nor its labels recorded."""
_WITH_LABELS = frozenset(
    """NllLoss NllLoss2D MseLoss SmoothL1Loss HuberLoss BinaryCrossEntropy BinaryCrossEntropyWithLogits SoftMarginLoss
    MultiMarginLoss MultilabelMarginLoss CtcLoss""".split()  # noqa: SIM905
)


class MeasuredTerm(NamedTuple):
    """A scalar that the loss adds up is known by its operation, its line and the gradient that it passes on."""

    operation: str
    site: Site
    norms: list[float | None]
    """These are the norms of the gradients that it has passed on. The list is filled as the pass runs."""

    @property
    def norm(self) -> float | None:
        known = [norm for norm in self.norms if norm is not None]
        return math.hypot(*known) if known else None


class Loss:
    """The terms of one backward pass are found before it runs, and hooks measure them until `close` is called.

    A graph does not keep a term's value, so it is measured by the gradient that it sends into the model. A loss of one
    term is not measured, nor is one inside compiled code.
    """

    def __init__(self, observer: Observer, running: RunningPass) -> None:
        self._observer, self._running = observer, running
        self._hooks: NodeHooks[MeasuredTerm] | None = None
        self.terms: list[MeasuredTerm] = []
        term_of = _terms_by_node(running.graph.roots)
        self._ends = [node for node in term_of if term_of.keys().isdisjoint(children(node))]
        """These are the nodes at which the loss's sums and scalings end, such as `NllLossBackward`."""
        if len(self._ends) > _MOST_TERMS or private.is_intercepted():
            self._ends = []
        self._ends.sort(key=private.sequence_number)
        terms = {
            term_of[end]: MeasuredTerm(operation_of(type(end)), self._site(term_of[end]), []) for end in self._ends
        }
        self.terms = list(terms.values())
        if len(terms) > 1 and not running.call.is_compiled:
            self._hooks = NodeHooks(((terms[term_of[end]], end) for end in self._ends), _measure)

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
        """Return the user's line that made a node, or `NOWHERE`.

        gradwatch traces the lines of only some forward passes. A *span* is the nodes that one line made, and it comes
        from this pass or from an earlier one with the same graph.
        """
        lines = tracer()
        lines.flush()
        span = lines.spans.find(private.sequence_number(node))
        if span is None and (traced := self._observer.shapes.traced_alike(self._running.shape)):
            span = traced.spans[self._running.graph.nodes.index(node)]
        return span.site if span else NOWHERE


def _terms_by_node(roots: list[Node]) -> dict[Node, Node]:
    """Map each node that the loss depends on linearly to its term: the nearest scalar at it or between it and the loss.

    A node without such a scalar is mapped to the root above it.
    """
    term_of_parent: dict[Node, Node] = {}
    term_of: dict[Node, Node] = {}
    for node in linear_part(roots):
        term_of[node] = node if private.is_scalar(node) else term_of_parent.get(node, node)
        term_of_parent.update(dict.fromkeys(children(node), term_of[node]))
    return term_of


def _measure(term: MeasuredTerm, grad_inputs: Grads, grad_outputs: Grads) -> None:
    """Add the norms of the gradients that a node passes on to its term. This runs as the node's hook."""
    if not private.is_intercepted():
        with suppress(MemoryError, torch.OutOfMemoryError):
            term.norms.extend(reading.norms([grad for grad in grad_inputs if grad is not None]).value())

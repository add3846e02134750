"""Probes inside one backward pass, to find the operation that makes a gradient NaN or zero."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from torch import Tensor

from gradwatch.model.subjects import Origin
from gradwatch.observe import private, values
from gradwatch.observe.graph import Graph, saved_tensors
from gradwatch.observe.private import AccumulateGrad, Node
from gradwatch.observe.stamps import operation_of, origin_of

SINGULAR = frozenset(
    {
        *(
            "Sqrt",
            "Rsqrt",
            "Pow",
            "Div",
            "Reciprocal",
            "Exp",
            "Expm1",
            "Log",
            "Log2",
            "Log10",
            "Log1P",
            "Logit",
            "Xlogy",
        ),
        *("Acos", "Asin", "Acosh", "Atanh", "Atan2", "Tan", "Sinh", "Cosh", "Angle", "Hypot", "Erfinv", "Lgamma"),
        *("Softmax", "LogSoftmax", "Logsumexp", "Std", "Var", "Norm", "LinalgVectorNorm", "Cdist", "KlDiv", "CtcLoss"),
        *("LinalgSvd", "LinalgEigh", "LinalgEig", "LinalgCholeskyEx", "LinalgInvEx", "LinalgSlogdet", "LinalgQr"),
    }
)
"""Operations whose value or slope can be infinite or undefined for finite input."""
_MOST_PROBES = 2000
Grads = Sequence[Tensor | None]


class NodeProbe:
    def __init__(self, graph: Graph, is_loss_finite: bool, zero_leaves: Sequence[Tensor]) -> None:
        self.nonfinite_origin: Origin | None = None
        self.zeroed_by: dict[int, tuple[Origin, bool]] = {}
        """By the leaf's `id`."""
        self._graph = graph
        self._handles = []
        self._zero_leaves = set(map(id, zero_leaves))
        self._killers: list[tuple[Node, Node]] = []
        if is_loss_finite:
            risky = [node for node in graph.edges if operation_of(node) in SINGULAR][:_MOST_PROBES]
            self._handles += [node.register_hook(functools.partial(self._check_finite, node)) for node in risky]
        else:
            self.nonfinite_origin = _first_nonfinite_result(graph)
        if zero_leaves:
            inner = [node for node in graph.edges if type(node) is not AccumulateGrad][: 10 * _MOST_PROBES]
            self._handles += [node.register_hook(functools.partial(self._check_zero, node)) for node in inner]

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        for killer, cut_off in self._killers:
            waiting, seen = [cut_off], set()
            while waiting:
                if (node := waiting.pop()) not in seen:
                    seen.add(node)
                    waiting += self._graph.edges[node]
                    if type(node) is AccumulateGrad and id(node.variable) in self._zero_leaves:
                        self.zeroed_by.setdefault(id(node.variable), (origin_of(killer), node is cut_off))

    def _check_finite(self, node: Node, made: Grads, given: Grads) -> None:
        with private.without_torch_function():
            if self.nonfinite_origin is None and _has_nonfinite(made) and not _has_nonfinite(given):
                self.nonfinite_origin = origin_of(node)

    def _check_zero(self, node: Node, made: Grads, given: Grads) -> None:
        with private.without_torch_function():
            if not any(grad is not None and values.peak(grad) for grad in given):
                return
            edges = [(child, grad) for (child, _), grad in zip(node.next_functions, made) if child is not None]
            zeroed = [child for child, grad in edges if grad is not None and values.peak(grad) == 0]
        if operation_of(node) == "Mul" and len(edges) == 1:
            return  # a weight or mask of zero is a choice
        # Terms that cancel in a bias leave the node's other gradients standing.
        self._killers += ((node, c) for c in zeroed if type(c) is not AccumulateGrad or len(zeroed) == len(edges))


def _has_nonfinite(grads: Grads) -> bool:
    return any(grad is not None and values.is_nonfinite(grad) for grad in grads)


def _first_nonfinite_result(graph: Graph) -> Origin | None:
    """Where the forward pass broke, from the tensors that it saved; `None` if that is no singular operation."""
    for node in sorted(graph.edges, key=private.sequence_number):
        for name, tensor in saved_tensors(node):
            peak = values.peak(tensor) or 0.0
            if math.isnan(peak) or (name == "result" and math.isinf(peak) and operation_of(node) != "LogSoftmax"):
                makers = [node] if name == "result" else graph.edges[node]
                return next((origin_of(maker) for maker in makers if operation_of(maker) in SINGULAR), None)
    return None

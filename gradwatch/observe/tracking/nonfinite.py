"""Finds the operation that turned finite values into NaN or infinity."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from itertools import compress, count
from typing import NamedTuple

from gradwatch.model.subjects import Phase
from gradwatch.observe import private, values
from gradwatch.observe.graph import Graph, children, operation_of, saved_tensors
from gradwatch.observe.node_hooks import Grads, NodeHooks
from gradwatch.observe.private import AccumulateGrad, Node
from gradwatch.observe.tracing.shapes import Learnt

_STEEP = frozenset(
    """Sqrt Rsqrt Pow Div Reciprocal Exp Expm1 Log Log2 Log10 Log1P Logit Xlogy Acos Asin Acosh Atanh Atan2 Tan Sinh
    Cosh Angle Hypot Erfinv Lgamma Std Var Norm LinalgVectorNorm Cdist KlDiv CtcLoss LinalgSvd LinalgEigh LinalgEig
    LinalgCholeskyEx LinalgInvEx LinalgSlogdet LinalgQr""".split()  # noqa: SIM905
)
"""Operations whose slope can be infinite or undefined where their value is finite."""
SINGULAR = _STEEP | {"Softmax", "LogSoftmax", "Logsumexp"}
"""Those, and the operations of which only the value can be."""
_TAKE_DATA = frozenset({"Addmm", "Mm", "Bmm", "Mv", "Convolution", "MseLoss", "NativeLayerNorm", "NativeBatchNorm"})
"""Infinity in an operand without a gradient is bad data for these. For others it may be a mask."""
_SAVE_NOTHING = frozenset({"Add", "Sub", "Rsub", "Cat", "Stack", "Where"})
_HUGE = 1e9
"""A few products of such weights or activations leave the range of float32."""
_MOST_HOOKS = 64
_MOST_SAMPLED_HOOKS = 2000


class Culprit(NamedTuple):
    node: int
    """Its index among the nodes of the graph."""
    phase: Phase
    shapes: tuple[tuple[int, ...], ...] = ()
    is_certain: bool = True


def _is_harmless(node: Node) -> bool:
    """Is it a power with a whole exponent, or a division by a plain number?"""
    if operation_of(type(node)) == "Div":
        return len(node.next_functions) < 2
    exponent = private.constant_exponent(node)
    return isinstance(exponent, int | float) and exponent >= 1 and exponent % 1 == 0


@functools.lru_cache(maxsize=256)
def _risky_kinds(kinds: frozenset[type], is_sampled: bool) -> set[type]:
    if is_sampled:
        return {kind for kind in kinds if operation_of(kind) in SINGULAR or private.is_custom_kind(kind)}
    return {kind for kind in kinds if operation_of(kind) in _STEEP}


def risky_nodes(graph: Graph, is_sampled: bool) -> list[int]:
    """The nodes whose backward is checked, by index. Sampled steps add the dear ones that are seldom at fault."""
    found = compress(count(), map(_risky_kinds(graph.operations, is_sampled).__contains__, graph.kinds))
    most = _MOST_SAMPLED_HOOKS if is_sampled else _MOST_HOOKS
    return [at for at in found if not _is_harmless(graph.nodes[at])][:most]


class BackwardCheck:
    """Finds the first of some nodes that is given finite gradients and makes others."""

    def __init__(self, graph: Graph, indices: Sequence[int]) -> None:
        self.culprit: Culprit | None = None
        self.hooks = NodeHooks(((at, graph.nodes[at]) for at in indices), self._check)

    def _check(self, index: int, made: Grads, given: Grads) -> None:
        if self.culprit is None and _has_nonfinite(made) and not _has_nonfinite(given):
            shapes = tuple(tuple(grad.shape) for grad in made if grad is not None and not grad.is_nested)
            self.culprit = Culprit(index, "backward", shapes)


def _has_nonfinite(grads: Grads) -> bool:
    return any(grad is not None and values.is_nonfinite(grad) for grad in grads)


def in_forward(graph: Graph) -> Culprit | None:
    """For a loss that is not finite: where that began, from the tensors that the forward pass saved."""
    finite: set[Node] = set()
    broken, largest = graph.roots[0], 0.0
    for node in sorted(graph.nodes, key=private.sequence_number) if private.CAN_SEE_SAVED_HOOKS else ():
        operation = operation_of(type(node))
        for _, tensor in sorted(saved_tensors(node), key=lambda saved: saved[1].grad_fn is node):
            peak, maker = values.peak(tensor) or 0.0, tensor.grad_fn
            is_data = maker is None and not tensor.requires_grad
            is_fault = operation in (_TAKE_DATA if is_data else _STEEP if maker is node else ())
            if math.isfinite(peak):
                finite.add(maker)
                largest = max(largest, peak if tensor.requires_grad else 0.0)
            elif math.isnan(peak) or is_fault:
                if maker is None:
                    return _culprit(graph, node, ("batch" if tensor.ndim else "constant") if is_data else "weights")
                return _below(graph, maker, finite, largest)
    return _below(graph, broken, finite, largest)


def _below(graph: Graph, broken: Node, finite: Collection[Node], largest: float) -> Culprit | None:
    """The fault lies at `broken`, whose result is not finite, or between it and the results known to be finite."""
    unknown, seen = [broken], {broken}
    for node in unknown:
        fresh = [child for child in children(node) if child not in finite and child not in seen]
        seen.update(fresh)
        unknown += fresh
    unknown.sort(key=private.sequence_number)
    for node in unknown:
        if any(type(child) is AccumulateGrad and values.is_nonfinite(child.variable) for child in children(node)):
            return _culprit(graph, node, "weights")
    is_singular = (node for node in unknown if operation_of(type(node)) in SINGULAR and not _is_harmless(node))
    tests = {node: _is_outside_domain(node) for node in is_singular}
    if proven := next((node for node, is_outside in tests.items() if is_outside), None):
        return _culprit(graph, proven, "forward")
    possible = [node for node, is_outside in tests.items() if is_outside is None]
    blind = [node for node in unknown if operation_of(type(node)) in _SAVE_NOTHING and len(children(node)) < 2]
    if max([largest, *(values.peak(leaf) or 0.0 for leaf in graph.leaves)]) > _HUGE:
        return _culprit(graph, broken, "overflow", False)
    if possible:
        return _culprit(graph, broken if broken in possible else possible[-1], "forward", len(possible + blind) == 1)
    return (
        _culprit(graph, blind[-1], "operand", False) if blind else _culprit(graph, broken, "forward", len(unknown) == 1)
    )


def _is_outside_domain(node: Node) -> bool | None:
    """`None` where its saved inputs do not tell."""
    saved = {name: values.readable(x) for name, x in saved_tensors(node)} if private.CAN_SEE_SAVED_HOOKS else {}
    operation = operation_of(type(node))
    operand = saved.get("other" if operation == "Div" else "self")
    if operand is None or operand.is_complex():
        return None
    if operation == "Div":
        return bool((operand == 0).any())
    if operation in ("Log", "Log2", "Log10"):
        return bool((operand <= 0).any())
    return bool((operand.abs() > 1).any()) if operation in ("Acos", "Asin") else None


def _culprit(graph: Graph, node: Node, phase: Phase, is_certain: bool = True) -> Culprit:
    saved = saved_tensors(node) if private.CAN_SEE_SAVED_HOOKS else ()
    data = (x for name, x in saved if not x.requires_grad and not name.startswith("result") and not x.is_nested)
    shapes = (*private.input_shapes(node), *(tuple(tensor.shape) for tensor in data))
    return Culprit(graph.nodes.index(node), phase, shapes, is_certain)


def by_spread(kinds: Sequence[type], twin: Learnt | None, broken: Sequence[bool]) -> Culprit | None:
    """A guess from the graph's shape alone. `broken` tells for each leaf, in the graph's order, whether it got NaN.

    A NaN spreads to every leaf below the node that made it, so that node has the broken leaves below it and no others.
    """
    suspects = [at for at, kind in enumerate(kinds) if operation_of(kind) in SINGULAR]
    leaves = [at for at, kind in enumerate(kinds) if kind is AccumulateGrad]
    if twin and len(leaves) == len(broken):
        below = {at: 1 << bit for bit, at in enumerate(leaves)}
        for at in sorted(set(range(len(kinds))) - set(leaves), key=twin.shape.numbers.__getitem__):
            below[at] = functools.reduce(int.__or__, (below.get(child, 0) for child in twin.children[at]), 0)
        wanted = sum(1 << bit for bit, is_broken in enumerate(broken) if is_broken)
        suspects = [at for at in suspects if below[at] == wanted]
    likeliest = [at for at in suspects if operation_of(kinds[at]) not in ("Pow", "LogSoftmax")] or suspects
    return Culprit(likeliest[0], "backward", (), False) if len(likeliest) == 1 else None

"""This module finds the operation that turned finite values into NaN or infinity.

There are four ways. `in_forward` searches the saved tensors of a loss that is known to be bad. `BackwardCheck` hooks
the risky nodes of a pass. `BatchCheck` notes whether the first layers' data was finite. And `by_spread` guesses
afterwards, from which leaves got the NaN. `probes/nonfinite_cause.py` and `finite.py` use them during training,
`endings.py` as the program ends, and `gradwatch.why` on request.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from itertools import compress, count, islice
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from gradwatch.model.subjects import Phase
from gradwatch.observe import private, reading, values
from gradwatch.observe.graph import Graph, children, operation_of, saved_tensors
from gradwatch.observe.node_hooks import Grads, NodeHooks
from gradwatch.observe.private import AccumulateGrad, Node
from gradwatch.observe.tracing.shapes import TracedGraph

_INFINITE_DERIVATIVE = frozenset(
    """Sqrt Rsqrt Pow Div Reciprocal Exp Expm1 Log Log2 Log10 Log1P Logit Xlogy Acos Asin Acosh Atanh Atan2 Tan Sinh
    Cosh Angle Hypot Erfinv Lgamma Std Var Norm LinalgVectorNorm Cdist KlDiv CtcLoss LinalgSvd LinalgEigh LinalgEig
    LinalgCholeskyEx LinalgInvEx LinalgSlogdet LinalgQr""".split()  # noqa: SIM905
)
"""The derivative of these operations can be infinite or undefined where their value is finite."""
SINGULAR = _INFINITE_DERIVATIVE | {"Softmax", "LogSoftmax", "Logsumexp"}
"""This adds the operations of which only the value can be infinite or undefined."""
_TAKE_DATA = frozenset({"Linear", "Bmm", "Mv", "Convolution", "MseLoss", "LayerNorm", "BatchNorm"})
"""Infinity in an operand without a gradient is bad data for these. For others it may be a mask."""
_SAVE_NOTHING = frozenset({"Add", "Sub", "Rsub", "Cat", "Stack", "Where"})
_HUGE = 1e9
"""A few products of such weights or activations leave the range of float32."""
_DATA_NAMES = frozenset({"self", "input", "mat1", "mat2", "vec", "target"})
_MOST_HELD = 1 << 14
"""The hooks keep gradients alive until they add up to this many elements."""
_MOST_HOOKS = 64
_MOST_SAMPLED_HOOKS = 2000


class Culprit(NamedTuple):
    """This is the node that is to blame, and how: `phase` says whether its result, its derivative or its input was
    bad."""

    node: int
    """This is its index among the nodes of the graph."""
    phase: Phase
    shapes: tuple[tuple[int, ...], ...] = ()
    is_certain: bool = True


def _is_harmless(node: Node) -> bool:
    """Is it a power with a positive whole exponent, or a division by a plain number?"""
    if operation_of(type(node)) == "Div":
        return len(node.next_functions) < 2
    exponent = private.constant_exponent(node)
    return isinstance(exponent, int | float) and exponent >= 1 and exponent % 1 == 0


@functools.lru_cache(maxsize=256)
def _risky_kinds(kinds: frozenset[type], is_sampled: bool) -> set[type]:
    if is_sampled:
        return {kind for kind in kinds if operation_of(kind) in SINGULAR or private.is_custom_kind(kind)}
    return {kind for kind in kinds if operation_of(kind) in _INFINITE_DERIVATIVE}


def risky_nodes(graph: Graph, is_sampled: bool) -> list[int]:
    """Give the indices of the nodes whose backward is to be checked. A sampled step adds those that are slow to check
    and seldom at fault."""
    found = compress(count(), map(_risky_kinds(graph.operations, is_sampled).__contains__, graph.kinds))
    most = _MOST_SAMPLED_HOOKS if is_sampled else _MOST_HOOKS
    return [at for at in found if not _is_harmless(graph.nodes[at])][:most]


class BackwardCheck:
    """This class finds the first of some nodes that is given finite gradients and makes others.

    Its hooks never wait for the device. They collect the gradients, and reduce many of them with one kernel.
    """

    def __init__(self, graph: Graph, indices: Sequence[int]) -> None:
        self._peaks: list[reading.Reduced] = []
        self._calls: list[tuple[int, int, list[torch.Size]]] = []
        """For each node that has run: its index, how many gradients it was given, and the shapes of those it made."""
        self._held: list[Tensor] = []
        self._held_size = 0
        self._hooks = NodeHooks(((at, graph.nodes[at]) for at in indices), self._collect)

    def _collect(self, index: int, grad_inputs: Grads, grad_outputs: Grads) -> None:
        received, computed = (
            [x for x in grads if x is not None and not x.is_nested] for grads in (grad_outputs, grad_inputs)
        )
        self._calls.append((index, len(received), list(map(Tensor.size, computed))))
        self._held += received + computed
        self._held_size += sum(map(Tensor.numel, received + computed))
        if self._held_size > _MOST_HELD:
            self._reduce()

    def _reduce(self) -> None:
        self._peaks.append(reading.Reduced(self._held))
        self._held, self._held_size = [], 0

    def close(self) -> None:
        """Take the hooks off, once the pass is over."""
        self._hooks.remove()
        if self._held:
            self._reduce()

    def culprit(self) -> Culprit | None:
        """Give the first node that made a gradient that is not finite. This waits for the device."""
        peaks = [peak for pending in [reduced.read() for reduced in self._peaks] for peak in pending.value()]
        if math.isfinite(sum(filter(None, peaks))):
            return None
        is_finite = (math.isfinite(peak or 0.0) for peak in peaks)
        for index, inputs, shapes in self._calls:
            given, made = list(islice(is_finite, inputs)), list(islice(is_finite, len(shapes)))
            if all(given) and not all(made):
                return Culprit(index, "backward", tuple(map(tuple, shapes)))
        return None


def first_layers(graph: Graph) -> list[int]:
    """Give the nodes that may take the batch, by index."""
    takes_data = {kind for kind in graph.operations if operation_of(kind) in _TAKE_DATA}
    found = compress(count(), map(takes_data.__contains__, graph.kinds))
    return [at for at in found if any(child is None for child, _ in graph.nodes[at].next_functions)][-_MOST_HOOKS:]


class BatchCheck:
    """This class notes whether the data of some layers is finite, since it will be gone by the time that the loss is
    known."""

    def __init__(self, graph: Graph, indices: Sequence[int]) -> None:
        found = [
            (private.sequence_number(graph.nodes[at]), at, tensor)
            for at in indices
            for name, tensor in saved_tensors(graph.nodes[at])
            if name in _DATA_NAMES and not tensor.requires_grad and not tensor.is_nested
        ]
        found.sort(key=itemgetter(0))
        self._suspects = [Culprit(at, "data" if x.ndim else "constant", (tuple(x.shape),)) for _, at, x in found]
        self._peaks = reading.Reduced([tensor for *_, tensor in found])

    def culprit(self) -> Culprit | None:
        """Give the first layer whose data was not finite. This waits for the device."""
        peaks = self._peaks.read().value()
        return next((suspect for suspect, peak in zip(self._suspects, peaks) if not math.isfinite(peak or 0.0)), None)


def in_forward(graph: Graph) -> Culprit | None:
    """Find where a loss that is not finite began to be so, from the tensors that the forward pass saved."""
    finite: set[Node] = set()
    broken, largest = graph.roots[0], 0.0
    for node in sorted(graph.nodes, key=private.sequence_number):
        operation = operation_of(type(node))
        for _, tensor in sorted(saved_tensors(node), key=lambda saved: saved[1].grad_fn is node):
            peak, maker = reading.peak(tensor) or 0.0, tensor.grad_fn
            is_data = maker is None and not tensor.requires_grad
            is_fault = operation in (_TAKE_DATA if is_data else _INFINITE_DERIVATIVE if maker is node else ())
            if math.isfinite(peak):
                finite.add(maker)
                largest = max(largest, peak if tensor.requires_grad else 0.0)
            elif math.isnan(peak) or is_fault:
                if maker is None:
                    return _culprit(graph, node, ("data" if tensor.ndim else "constant") if is_data else "weights")
                return _below(graph, maker, finite, largest)
    return _below(graph, broken, finite, largest)


def _below(graph: Graph, broken: Node, finite: Collection[Node], largest: float) -> Culprit | None:
    """Find the fault, which lies at `broken`, whose result is not finite, or between it and the results known to be
    finite.

    `largest` is the largest value that was seen on the way.
    """
    unknown, seen = [broken], {broken}
    for node in unknown:
        fresh = [child for child in children(node) if child not in finite and child not in seen]
        seen.update(fresh)
        unknown += fresh
    unknown.sort(key=private.sequence_number)
    for node in unknown:
        if any(type(child) is AccumulateGrad and reading.is_nonfinite(child.variable) for child in children(node)):
            return _culprit(graph, node, "weights")
    if empty := next(filter(_is_mean_of_nothing, unknown), None):
        return _culprit(graph, empty, "empty")
    is_singular = (node for node in unknown if operation_of(type(node)) in SINGULAR and not _is_harmless(node))
    tests = {node: _is_outside_domain(node) for node in is_singular}
    if proven := next((node for node, is_outside in tests.items() if is_outside), None):
        return _culprit(graph, proven, "forward")
    possible = [node for node, is_outside in tests.items() if is_outside is None]
    blind = [node for node in unknown if operation_of(type(node)) in _SAVE_NOTHING and len(children(node)) < 2]
    if max([largest, *(reading.peak(leaf) or 0.0 for leaf in graph.leaves)]) > _HUGE:
        return _culprit(graph, broken, "overflow", False)
    if possible:
        return _culprit(graph, broken if broken in possible else possible[-1], "forward", len(possible + blind) == 1)
    return (
        _culprit(graph, blind[-1], "operand", False) if blind else _culprit(graph, broken, "forward", len(unknown) == 1)
    )


def _is_mean_of_nothing(node: Node) -> bool:
    is_mean = operation_of(type(node)) == "Mean" or private.takes_mean(node)
    return is_mean and any(0 in shape for shape in private.input_shapes(node)[:1])


def _is_outside_domain(node: Node) -> bool | None:
    """Tell whether the node's input lies outside its domain, or give `None` where its saved inputs do not tell."""
    saved = {name: values.readable(x) for name, x in saved_tensors(node)}
    operation = operation_of(type(node))
    operand = saved.get("other" if operation == "Div" else "self")
    if operand is None or operand.is_complex():
        return None
    if operation == "Div":
        return bool(reading.array(operand.count_nonzero()) < operand.numel())
    if operation in ("Log", "Log2", "Log10"):
        return bool(reading.array(operand.min()) <= 0)
    return (reading.peak(operand) or 0.0) > 1 if operation in ("Acos", "Asin") else None


def _culprit(graph: Graph, node: Node, phase: Phase, is_certain: bool = True) -> Culprit:
    saved = saved_tensors(node)
    data = (x for name, x in saved if not x.requires_grad and not name.startswith("result") and not x.is_nested)
    shapes = (*private.input_shapes(node), *(tuple(tensor.shape) for tensor in data))
    return Culprit(graph.nodes.index(node), phase, shapes, is_certain)


def by_spread(kinds: Sequence[type], traced_alike: TracedGraph | None, broken: Sequence[bool]) -> Culprit | None:
    """Give a guess from the graph's shape alone. `broken` tells for each leaf, in the graph's order, whether it got
    NaN.

    A NaN spreads to every leaf below the node that made it, so that node has the broken leaves below it and no others.
    The result is `None` unless exactly one likely node fits.
    """
    suspects = [at for at, kind in enumerate(kinds) if operation_of(kind) in SINGULAR]
    leaves = [at for at, kind in enumerate(kinds) if kind is AccumulateGrad]
    if traced_alike and len(leaves) == len(broken):
        below = {at: 1 << bit for bit, at in enumerate(leaves)}
        for at in sorted(set(range(len(kinds))) - set(leaves), key=traced_alike.shape.numbers.__getitem__):
            below[at] = functools.reduce(int.__or__, (below.get(child, 0) for child in traced_alike.children[at]), 0)
        wanted = sum(1 << bit for bit, is_broken in enumerate(broken) if is_broken)
        suspects = [at for at in suspects if below[at] == wanted]
    likeliest = [at for at in suspects if operation_of(kinds[at]) not in ("Pow", "LogSoftmax")] or suspects
    return Culprit(likeliest[0], "backward", (), False) if len(likeliest) == 1 else None

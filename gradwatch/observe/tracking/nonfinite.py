"""This module finds the autograd node that turned finite values into NaN or infinity, so that a report can name it.

There are four ways, and each gives a `Culprit` or `None`. `in_forward` searches the saved tensors of a loss that is
known to be bad. `BackwardCheck` hooks some nodes for one backward pass. `BatchCheck` notes whether the first layers'
data was finite. And `by_spread` guesses afterwards, from which leaves got the NaN. `probes/nonfinite_cause.py` and
`finite.py` use them during training, `endings.py` as the program ends, and `gradwatch.why` on request.

A node's *children* are the nodes of its operands, and lie *below* it. A tensor's *peak* is its largest magnitude, which
is not finite if any element is not, and is `None` if the tensor cannot be read.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from itertools import compress, count, islice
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
_SINGULAR = _INFINITE_DERIVATIVE | {"Softmax", "LogSoftmax", "Logsumexp"}
"""This adds the operations of which only the value can be infinite or undefined."""
_TAKE_DATA = frozenset({"Linear", "Bmm", "Mv", "Convolution", "MseLoss", "LayerNorm", "BatchNorm"})
"""Infinity in an operand without a gradient is bad data for these. For others it may be a mask."""
_SAVE_NOTHING = frozenset({"Add", "Sub", "Rsub", "Cat", "Stack", "Where"})
"""These operations do not save their operands for backward, so a bad one that they were given cannot be seen."""
_HUGE = 1e9
"""A few products of such weights or activations leave the range of float32."""
_DATA_NAMES = frozenset({"self", "input", "mat1", "mat2", "vec", "target"})
"""Autograd saves a layer's input, or a loss's target, under one of these names."""
_MOST_HELD = 1 << 14
"""The hooks keep gradients alive until they add up to this many elements."""
_MOST_HOOKS = 64
_MOST_SAMPLED_HOOKS = 2000
"""This replaces `_MOST_HOOKS` on a *sampled* step, one of the few on which slow checks run."""


class Culprit(NamedTuple):
    """This is the node that is to blame. `phase` says how: by its result, its derivative, its data, and so on."""

    node: int
    """This is its index among the nodes of the graph."""
    phase: Phase
    shapes: tuple[tuple[int, ...], ...] = ()
    """These are the shapes of its operands, as far as they are known."""
    is_certain: bool = True
    """This is false for a guess."""


def _is_harmless(node: Node) -> bool:
    """Return whether the node is a power with a positive whole exponent, or a division by a plain number."""
    if operation_of(type(node)) == "Div":
        return len(node.next_functions) < 2
    exponent = private.constant_exponent(node)
    return isinstance(exponent, int | float) and exponent >= 1 and exponent % 1 == 0


@functools.lru_cache(maxsize=256)
def _risky_kinds(kinds: frozenset[type], is_sampled: bool) -> set[type]:
    if is_sampled:
        return {kind for kind in kinds if operation_of(kind) in _SINGULAR or private.is_custom_kind(kind)}
    return {kind for kind in kinds if operation_of(kind) in _INFINITE_DERIVATIVE}


def risky_nodes(graph: Graph, is_sampled: bool) -> list[int]:
    """Return the indices of the nodes for a `BackwardCheck`: those whose derivative can be infinite.

    With `is_sampled`, the softmax family and custom `Function`s are added, which are slow to check and seldom at fault.
    """
    indices = compress(count(), map(_risky_kinds(graph.distinct_kinds, is_sampled).__contains__, graph.kinds))
    most = _MOST_SAMPLED_HOOKS if is_sampled else _MOST_HOOKS
    return [index for index in indices if not _is_harmless(graph.nodes[index])][:most]


class BackwardCheck:
    """This class finds the first of some nodes whose backward receives finite gradients and returns one that is not.

    Its hooks never wait for the device. They collect the gradients, and reduce many of them with one kernel.
    """

    def __init__(self, graph: Graph, indices: Sequence[int]) -> None:
        self._peaks: list[reading.Reduced] = []
        self._calls: list[tuple[int, int, list[torch.Size]]] = []
        """For each node that has run, this holds its index, how many gradients it received, and the shapes of those
        that it returned. `_peaks` has the peaks of all those gradients in the same order."""
        self._held: list[Tensor] = []
        self._held_size = 0
        self._hooks = NodeHooks(((at, graph.nodes[at]) for at in indices), self._collect)

    def _collect(self, index: int, grad_inputs: Grads, grad_outputs: Grads) -> None:
        received = [grad for grad in grad_outputs if grad is not None and not grad.is_nested]
        computed = [grad for grad in grad_inputs if grad is not None and not grad.is_nested]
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
        """Return the first node that made a gradient that is not finite. This waits for the device."""
        reads = [reduced.read() for reduced in self._peaks]  # all are started before any is waited for
        peaks = [peak for pending in reads for peak in pending.value()]
        if math.isfinite(sum(filter(None, peaks))):
            return None
        is_finite = (math.isfinite(peak or 0.0) for peak in peaks)
        for index, received_count, shapes in self._calls:
            received = list(islice(is_finite, received_count))
            computed = list(islice(is_finite, len(shapes)))
            if all(received) and not all(computed):
                return Culprit(index, "backward", tuple(map(tuple, shapes)))
        return None


def first_layers(graph: Graph) -> list[int]:
    """Return the indices of the layers and losses that have an operand without a gradient, which may be the batch."""
    takes_data = {kind for kind in graph.distinct_kinds if operation_of(kind) in _TAKE_DATA}
    indices = compress(count(), map(takes_data.__contains__, graph.kinds))
    return [index for index in indices if any(child is None for child, _ in graph.nodes[index].next_functions)][
        -_MOST_HOOKS:
    ]


class BatchCheck:
    """This class notes whether the data of some layers is finite, since it will be gone by the time that the loss is
    known."""

    def __init__(self, graph: Graph, indices: Sequence[int]) -> None:
        data = [
            (index, tensor)
            for index in sorted(indices, key=lambda index: private.sequence_number(graph.nodes[index]))
            for name, tensor in saved_tensors(graph.nodes[index])
            if name in _DATA_NAMES and not tensor.requires_grad and not tensor.is_nested
        ]
        self._suspects = [Culprit(index, "data" if x.ndim else "constant", (tuple(x.shape),)) for index, x in data]
        self._peaks = reading.Reduced([tensor for _, tensor in data])

    def culprit(self) -> Culprit | None:
        """Return the first layer whose data was not finite. This waits for the device."""
        peaks = self._peaks.read().value()
        return next((suspect for suspect, peak in zip(self._suspects, peaks) if not math.isfinite(peak or 0.0)), None)


def in_forward(graph: Graph) -> Culprit | None:
    """Find where a loss that is not finite began to be so, from the tensors that the forward pass saved.

    They are read in the order of the forward pass, up to the first that is bad. NaN is always bad. Infinity may be a
    mask, so it is bad only as a layer's data, or as the result of an operation such as `log`.
    """
    finite: set[Node] = set()
    largest = 0.0
    for node in sorted(graph.nodes, key=private.sequence_number):
        operation = operation_of(type(node))
        for _, tensor in sorted(saved_tensors(node), key=lambda saved: saved[1].grad_fn is node):  # its result last
            peak = reading.peak(tensor) or 0.0
            maker = tensor.grad_fn
            if math.isfinite(peak):
                finite.add(maker)
                if tensor.requires_grad:
                    largest = max(largest, peak)
            elif maker is not None:
                if math.isnan(peak) or (maker is node and operation in _INFINITE_DERIVATIVE):
                    return _culprit_below(graph, maker, finite, largest)
            elif tensor.requires_grad:
                if math.isnan(peak):
                    return _culprit(graph, node, "weights")
            elif math.isnan(peak) or operation in _TAKE_DATA:
                return _culprit(graph, node, "data" if tensor.ndim else "constant")
    return _culprit_below(graph, graph.roots[0], finite, largest)


def _culprit_below(graph: Graph, broken: Node, finite: Collection[Node], largest: float) -> Culprit | None:
    """Find the fault, which lies at `broken`, whose result is bad, or between it and the nodes with `finite` results.

    `largest` is the largest magnitude of the weights and activations so far. Proofs are tried first, and then guesses.
    """
    candidates, seen = [broken], {broken}
    for node in candidates:
        unseen = [child for child in children(node) if child not in finite and child not in seen]
        seen.update(unseen)
        candidates += unseen
    candidates.sort(key=private.sequence_number)

    for node in candidates:
        if any(type(child) is AccumulateGrad and reading.is_nonfinite(child.variable) for child in children(node)):
            return _culprit(graph, node, "weights")
    if empty := next(filter(_is_mean_of_nothing, candidates), None):
        return _culprit(graph, empty, "empty")
    singular = (node for node in candidates if operation_of(type(node)) in _SINGULAR and not _is_harmless(node))
    tests = {node: _is_outside_domain(node) for node in singular}
    if proven := next((node for node, is_outside in tests.items() if is_outside), None):
        return _culprit(graph, proven, "forward")

    if max([largest, *(reading.peak(leaf) or 0.0 for leaf in graph.leaves)]) > _HUGE:
        return _culprit(graph, broken, "overflow", is_certain=False)
    undecided = [node for node, is_outside in tests.items() if is_outside is None]
    with_unseen_operand = [
        node for node in candidates if operation_of(type(node)) in _SAVE_NOTHING and len(children(node)) < 2
    ]
    if undecided:
        likeliest = broken if broken in undecided else undecided[-1]
        return _culprit(graph, likeliest, "forward", is_certain=len(undecided + with_unseen_operand) == 1)
    if with_unseen_operand:
        return _culprit(graph, with_unseen_operand[-1], "operand", is_certain=False)
    return _culprit(graph, broken, "forward", is_certain=len(candidates) == 1)


def _is_mean_of_nothing(node: Node) -> bool:
    is_mean = operation_of(type(node)) == "Mean" or private.takes_mean(node)
    return is_mean and any(0 in shape for shape in private.input_shapes(node)[:1])


def _is_outside_domain(node: Node) -> bool | None:
    """Return whether the node's input lies outside its domain, or return `None` where its saved inputs do not tell."""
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
    """Guess the culprit of a graph that is gone, from its nodes' classes `kinds`, and from which leaves got NaN.

    `broken` has a flag for each leaf, in the graph's order. A NaN spreads to every leaf below the node that made it, so
    that node has the broken leaves below it and no others. That test needs the edges of a recorded graph with the same
    nodes, `traced_alike`, and is skipped without one. The result is `None` unless exactly one likely node is left.
    """
    suspects = [index for index, kind in enumerate(kinds) if operation_of(kind) in _SINGULAR]
    leaves = [index for index, kind in enumerate(kinds) if kind is AccumulateGrad]
    if traced_alike and len(leaves) == len(broken):
        # A set of leaves is an integer with one bit for each. In forward order, a node comes after its children.
        leaves_below = {index: 1 << bit for bit, index in enumerate(leaves)}
        for index in sorted(set(range(len(kinds))) - set(leaves), key=traced_alike.shape.numbers.__getitem__):
            leaves_below[index] = functools.reduce(
                int.__or__, (leaves_below.get(child, 0) for child in traced_alike.children[index]), 0
            )
        wanted = sum(1 << bit for bit, is_broken in enumerate(broken) if is_broken)
        suspects = [index for index in suspects if leaves_below[index] == wanted]
    # Nearly every loss has a `Pow` or a `LogSoftmax`, so those are blamed only if nothing else fits.
    likeliest = [index for index in suspects if operation_of(kinds[index]) not in ("Pow", "LogSoftmax")] or suspects
    return Culprit(likeliest[0], "backward", is_certain=False) if len(likeliest) == 1 else None

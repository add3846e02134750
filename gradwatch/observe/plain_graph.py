"""Copies an autograd graph into plain data. It runs no hook of the program's, and uses up no saved tensor."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from itertools import compress
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from gradwatch.model.graph import Labels, Op, PassGraph, Size
from gradwatch.model.losses import NLL, REGRESSIONS
from gradwatch.observe import devices, private
from gradwatch.observe.graph import operands, operation_of, saved_operand
from gradwatch.observe.private import AccumulateGrad, Node
from gradwatch.observe.tracing.lines import tracer
from gradwatch.observe.tracking.leaves import leaves_of
from gradwatch.observe.tracking.running import Running

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_MOST_LABELS = 1 << 14
_MOST_READS = 24
"""Of one graph's saved tensors of one kind. A loop over time has a loss and an embedding for each step."""
_AXES = ("dim", "dim0", "dim1", "dims", "start", "index")
_ATTRIBUTES = (*_AXES, "reduction", "ignore_index", "exponent", "is_causal", "bidirectional")
_BINARY = ("BinaryCrossEntropy", "BinaryCrossEntropyWithLogits")
_MODULES = (nn.MultiheadAttention, nn.LSTM, nn.GRU, nn.RNN)
_INTEGERS = (torch.int64, torch.int32)


@functools.lru_cache(maxsize=1024)
def _describe(kind: type) -> tuple[str, tuple[str, ...]]:
    """The operation's name, and those of its attributes. A custom Function could have any name, so it gets a mark."""
    if kind is AccumulateGrad:
        return "Leaf", ()
    if private.is_custom_kind(kind):
        return kind.__name__.removesuffix("Backward") + ".apply", ()
    if kind.__name__.count("Backward") > 1:  # a step of a backward pass that was itself recorded, as in MAML
        return f"{operation_of(kind)}.backward", ()
    return operation_of(kind), private.plain_attributes(kind, _ATTRIBUTES)


def read(
    observer: Observer, running: Running, most: int, given: Iterable[Tensor], may_wait: bool = False
) -> tuple[PassGraph, dict[Op, Node]]:
    """Reads the `most` nodes nearest the loss, and embeddings. Also gives each operation's node."""
    graph, lines = running.graph, tracer()
    lines.flush()
    indexes = list(range(min(most, len(graph.nodes))))
    if embedding := {kind for kind in set(graph.kinds[most:]) if operation_of(kind) == "Embedding"}:
        far = compress(range(most, len(graph.nodes)), map(embedding.__contains__, graph.kinds[most:]))
        indexes += list(far)[:_MOST_READS]
    twin = observer.shapes.twin(running.shape)
    ops: dict[Node, Op] = {}
    for index in indexes:
        node, number = graph.nodes[index], running.shape.numbers[index]
        name, attributes = _describe(graph.kinds[index])
        op = ops[node] = Op(name, private.result_shapes(node) or ((),), number)
        if name == "Leaf":
            op.order, op.leaf = -1, tracked.leaf if (tracked := observer.registry.find(node.variable)) else None
        elif span := lines.span_of(number) or (twin and twin.spans[index]):
            op.site, module = span.site, span.module and span.module()
            if issubclass(type(module), _MODULES):
                op.module = next(kind.__name__ for kind in _MODULES if issubclass(type(module), kind))
        if attributes:
            op.attributes = {key: private.attribute(node, key) for key in attributes}
    nodes = {op: node for node, op in ops.items()}
    for op, node in nodes.items():
        edges = operands(node)
        for child, _ in edges:
            if child is not None and child not in ops:
                ops[child] = Op("", private.result_shapes(child) or ((),))
        op.inputs = tuple([ops.get(child) for child, _ in edges])
        op.input_shapes = tuple(
            [one.shapes[at] if one and at < len(one.shapes) else () for one, (_, at) in zip(op.inputs, edges)]
        )
    reader = _Reader(bool(may_wait or observer.schedule.sampled or observer.queue.always_waits))
    with torch.no_grad():
        reader.read(nodes)
        tokens = [labels for tensor in given if (labels := reader.labels(tensor))]
    roots = [ops[root] for root in graph.roots if root in ops]
    return PassGraph(running.shape.site, roots, list(nodes), leaves_of(running.group.tracked), tokens), nodes


class _Reader:
    """Adds what the saved tensors tell."""

    def __init__(self, may_wait: bool) -> None:
        self._may_wait = may_wait
        self._reads: dict[str, int] = {}

    def read(self, nodes: dict[Op, Node]) -> None:
        for op, node in nodes.items() if not private.is_intercepted() else ():
            name = op.name
            if name in NLL:
                op.labels = self.labels(self._saved(op, node, "target"), op.attributes["ignore_index"])
                op.attributes["is_weighted"] = bool(op.labels) and saved_operand(node, "weight") is not None
            elif name in _BINARY:
                op.labels = self._binary_labels(self._saved(op, node, "target"))
            elif name == "Gather" and op.shape and op.shape[op.attributes["dim"]] == 1:
                op.labels = self.labels(self._saved(op, node, "index"))
            elif name == "Index" and len(op.shape) == len(op.input_shapes[0]) - 1 and self._is_allowed(op):
                last = private.last_index(node, len(op.input_shapes[0]))
                op.labels = self.labels(last) if last is not None and tuple(last.shape) == op.shape else None
            elif name == "Embedding":
                op.labels = self.labels(indices := self._saved(op, node, "indices"))
                _note_base(op, indices, 1)
            elif name in ("Linear", "Recurrent") and op.inputs[0] is None:
                if (first := self._saved(op, node, "input")) is not None:
                    _note_base(op, first, first.shape[-1])
            elif (
                name in ("Mul", *REGRESSIONS) and max(map(len, (op.shape, *op.input_shapes))) > 1 and None in op.inputs
            ):
                if (constant := self._constant(op, node)) is not None:
                    op.attributes["constant"] = _unrepeated(constant)
            elif name == "Sub" and op.inputs[0] is None and (product := op.inputs[-1]) and product.name == "Mul":
                if None in product.inputs and self._has_values(weights := self._constant(product, nodes[product])):
                    product.attributes["weighs_distribution"] = weights is not None and _is_distribution(weights)
            elif name in ("Softmax", "SafeSoftmax") and len(op.shape) > 2:
                self._note_causality(op, self._saved(op, node, "result"), 0.0)
            elif name == "Attention" and not op.attributes.get("is_causal"):
                self._note_causality(op, self._saved(op, node, "mask"), -1e3)

    def _is_allowed(self, op: Op) -> bool:
        self._reads[op.name] = count = self._reads.get(op.name, 0) + 1
        return count <= _MOST_READS

    def _saved(self, op: Op, node: Node, name: str) -> Tensor | None:
        return saved_operand(node, name) if self._is_allowed(op) else None

    def _constant(self, op: Op, node: Node) -> Tensor | None:
        return self._saved(op, node, "self" if op.inputs[0] is None else "other" if op.name == "Mul" else "target")

    def _has_values(self, tensor: Tensor | None) -> bool:
        if tensor is None or not tensor.numel() or not devices.has_values(tensor) or not tensor.data_ptr():
            return False
        return self._may_wait or devices.is_host(tensor)

    def labels(self, tensor: Tensor | None, ignored: int | None = None) -> Labels | None:
        if tensor is None or tensor.dtype not in _INTEGERS or not self._has_values(tensor):
            return None
        flat = tensor.reshape(-1)
        kept = flat if ignored is None else flat[flat != ignored]
        span = (int(kept.min()), int(kept.max())) if len(kept) else None
        return Labels(tuple(tensor.shape), tuple(flat[:_MOST_LABELS].tolist()), ignored, span)

    def _binary_labels(self, target: Tensor | None) -> Labels | None:
        """Only their span is read. Soft labels have none of one class."""
        if target is None or not self._has_values(target):
            return None
        return Labels(tuple(target.shape), (), None, (int(target.min() >= 1), int(target.max() > 0)))

    def _note_causality(self, op: Op, weights: Tensor | None, hidden: float) -> None:
        if weights is not None and self._has_values(weights) and weights.ndim > 1 and min(weights.shape[-2:]) > 1:
            is_seen = weights[..., :2, :2] > hidden
            op.attributes["is_causal"] = bool((is_seen[..., 1, 1] & is_seen[..., 1, 0] & ~is_seen[..., 0, 1]).any())


def _unrepeated(tensor: Tensor) -> Size:
    return tuple(size if stride else 1 for size, stride in zip(tensor.shape, tensor.stride()))


def _is_distribution(weights: Tensor) -> bool:
    if not weights.is_floating_point() or weights.ndim < 2 or bool(weights.min() < 0):
        return False
    return any(bool(((weights.sum(axis) - 1).abs() < 0.02).all()) for axis in (-1, 1))


def _note_base(op: Op, tensor: Tensor | None, features: int) -> None:
    if tensor is not None and features and (base := private.base(tensor)) is not tensor:
        is_plain = base.ndim > 1 and tensor.is_contiguous() and base.is_contiguous()
        op.attributes["base_rows"] = math.prod(base.shape[1:]) / features if is_plain else None

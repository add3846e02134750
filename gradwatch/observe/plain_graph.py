"""This module copies an autograd graph into the plain data of `model/graph.py`, which rules can read without torch.

`probes/graphs.py` and the experiments of `gradwatch check` call it just before a backward pass, while the graph still
has its saved tensors. They choose nodes with `all_up_to` or `near_loss`, and pass them to `read`. Reading runs no hook
of the program's, and never waits for the device. `saved_values.py` adds labels, constants and masks from the saved
tensors, unless a dispatch mode or a transform is active.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from itertools import compress, islice
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from gradwatch.model.graph import Op, PassGraph
from gradwatch.observe import private
from gradwatch.observe.graph import Graph, children, operands, operation_of
from gradwatch.observe.naming.sites import variables
from gradwatch.observe.private import AccumulateGrad, Node
from gradwatch.observe.reading import Pending
from gradwatch.observe.saved_values import MOST_READS, SavedValues
from gradwatch.observe.tracing.lines import tracer
from gradwatch.observe.tracking.leaves import leaves_of
from gradwatch.observe.tracking.running import RunningPass

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_MOST_NEAR_LOSS = 256
_DEPTH_NEAR_LOSS = 10
"""This many operations lead from a loss function to the last layer's weight, with casts and reshapes between."""
_AXES = ("dim", "dim0", "dim1", "dims", "start", "step", "index")
_ATTRIBUTES = (*_AXES, "reduction", "ignore_index", "exponent", "alpha", "is_causal", "bidirectional")
_MODULES = (nn.MultiheadAttention, nn.LSTM, nn.GRU, nn.RNN)


@functools.lru_cache(maxsize=1024)
def _describe(kind: type) -> tuple[str, tuple[str, ...]]:
    """Return the name of a node type's operation, and the names of the attributes to copy from it.

    A custom `autograd.Function` gets the suffix `.apply`, so that it is never mistaken for a built-in operation.
    """
    if kind is AccumulateGrad:
        return "Leaf", ()
    if private.is_custom_kind(kind):
        return kind.__name__.removesuffix("Backward") + ".apply", ()
    if kind.__name__.count("Backward") > 1:  # a step of a backward pass that was itself recorded, as in MAML
        return f"{operation_of(kind)}.backward", ()
    return operation_of(kind), private.plain_attributes(kind, _ATTRIBUTES)


def all_up_to(graph: Graph, most: int) -> list[int]:
    """Return the indexes of the `most` nodes nearest the loss, and of a few embedding lookups beyond those."""
    indexes = list(range(min(most, len(graph.nodes))))
    if embedding := {kind for kind in set(graph.kinds[most:]) if operation_of(kind) == "Embedding"}:
        far = compress(range(most, len(graph.nodes)), map(embedding.__contains__, graph.kinds[most:]))
        indexes += islice(far, MOST_READS)
    return indexes


def near_loss(graph: Graph) -> list[int]:
    """Return the indexes of the scalars that the loss is made of, and of the operations up to `_DEPTH_NEAR_LOSS` before
    each. There are at most `_MOST_NEAR_LOSS`."""
    depths = dict.fromkeys(graph.roots, 0)
    indexes: list[int] = []
    for index, node in enumerate(graph.nodes):
        if node not in depths:
            continue
        indexes.append(index)
        depth = 0 if private.is_scalar(node) else depths[node] + 1
        if depth < _DEPTH_NEAR_LOSS:
            for child in children(node):
                depths.setdefault(child, depth)
        if len(indexes) == len(depths) or len(indexes) == _MOST_NEAR_LOSS:
            break
    return indexes


def read(
    observer: Observer,
    running: RunningPass,
    indexes: Sequence[int],
    model_tokens: Iterable[Tensor] = (),
    any_labels: bool = False,
) -> tuple[Pending[PassGraph], dict[Op, Node]]:
    """Copy the nodes of the running pass that have these indexes. Return the plain graph, which is pending until its
    saved values have reached the host, and the live node of each `Op`. Only the latter keeps nodes alive.

    An operand that was not chosen becomes an `Op` with a shape and no name. `model_tokens` are the token ids that the
    model was called with. With `any_labels`, it also looks for labels in custom Functions, and for the masks that have
    picked the rows which get a loss.
    """
    ops = _operations(observer, running, indexes)
    nodes = {op: node for node, op in ops.items()}
    for op, node in nodes.items():
        edges = operands(node)
        for child, _ in edges:
            if child is not None and child not in ops:
                ops[child] = Op("", private.result_shapes(child) or ((),))
        op.inputs = tuple([ops.get(child) for child, _ in edges])
        op.input_shapes = tuple(
            [
                operand.shapes[output_nr] if operand and output_nr < len(operand.shapes) else ()
                for operand, (_, output_nr) in zip(op.inputs, edges)
            ]
        )
    roots = [ops[root] for root in running.graph.roots if root in ops]
    graph = PassGraph(running.shape.site, roots, list(nodes), leaves_of(running.group.tracked))
    graph.number = running.number
    graph.keeps_graph = running.call.keeps_graph
    graph.has_given_gradient = variables(running.call.frame).get("grad_tensors") is not None
    saved = SavedValues(nodes, observer.scaled, any_labels)
    if not private.is_intercepted():
        with torch.no_grad():
            saved.gather(graph, model_tokens)
    return saved.read().then(lambda _: graph), nodes


def _operations(observer: Observer, running: RunningPass, indexes: Sequence[int]) -> dict[Node, Op]:
    """Make an `Op` for each chosen node, with its line and attributes, but not yet with its operands.

    If this forward pass was not traced, the lines come from an earlier one whose graph had the same types of nodes.
    """
    graph = running.graph
    lines = tracer()
    lines.flush()
    traced_alike = observer.shapes.traced_alike(running.shape)
    ops: dict[Node, Op] = {}
    for index in indexes:
        node, number = graph.nodes[index], running.shape.numbers[index]
        name, attributes = _describe(graph.kinds[index])
        op = ops[node] = Op(name, private.result_shapes(node) or ((),), number)
        if name == "Leaf":
            tracked = observer.registry.find(node.variable)
            op.leaf = tracked.leaf if tracked else None
            op.order = -1  # before every operation
        elif span := lines.spans.find(number) or (traced_alike and traced_alike.spans[index]):
            op.site = span.site
            module = span.module and span.module()  # a weak reference to the module that ran that line
            if issubclass(type(module), _MODULES):
                op.module = next(kind.__name__ for kind in _MODULES if issubclass(type(module), kind))
        if attributes:
            op.attributes = {key: private.attribute(node, key) for key in attributes}
    return ops

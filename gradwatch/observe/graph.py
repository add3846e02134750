"""This module walks over live autograd graphs, and names their nodes alike on every device. It also finds the terms of
a loss, and reads the tensors that nodes have saved.

A node's *children* are the nodes of its operands, so *below* means earlier in the forward pass. `plain_graph.py` copies
a graph for the rules.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import compress, repeat
from operator import attrgetter, is_
from typing import TypeVar

from torch import Tensor
from torch.autograd.graph import GradientEdge

from gradwatch.observe import private, values
from gradwatch.observe.private import AccumulateGrad, Node

_T = TypeVar("_T")
_LONGEST_DERIVATION = 4
"""A result counts as derived from one leaf if at most this many operations lie between them."""
_LONGEST_SAFE_CHAIN = 2000
"""Freeing a graph with more nodes than this may overflow the stack; see `_make_safe_to_free`."""
_MOST_LINEAR_NODES = 2000
_LINEAR = frozenset(
    {"Add", "Sub", "Rsub", "Neg", "Mean", "Sum", "Stack", "View", "Squeeze", "Unsqueeze", "ToCopy", "Clone"}
)
"""The result of these operations is linear in their operands."""
_BACKENDS = {
    "Linear": "Addmm Mm MkldnnLinear",
    "Convolution": "ConvolutionOverrideable MpsConvolution",
    "Recurrent": "MkldnnRnnLayer CudnnRnn MiopenRnn LstmMps",
    "Attention": """ScaledDotProductFlashAttention ScaledDotProductFlashAttentionForCpu ScaledDotProductCudnnAttention
        ScaledDotProductEfficientAttention ScaledDotProductFusedAttentionOverrideable""",
    "BatchNorm": """NativeBatchNorm NativeBatchNormLegit NativeBatchNormLegitNoTraining BatchNormWithUpdate
        BatchNormNoUpdate CudnnBatchNorm MiopenBatchNorm""",
    "LayerNorm": "NativeLayerNorm",
    "GroupNorm": "NativeGroupNorm",
    "Dropout": "NativeDropout",
}
"""This maps each operation to the other names that its node has on some backend. No other module knows those."""
_OPERATIONS = {name: operation for operation, names in _BACKENDS.items() for name in names.split()}
_BIAS_FIRST = "AddmmBackward0"
"""This node has its bias as its first operand, where other layers have it last."""
_SAVED_AS = {"input": ("mat1", "input", "self"), "mask": ("attn_mask", "attn_bias")}
_ACCUMULATORS = repeat(AccumulateGrad)
"""This endless iterator lets `Graph` pick out the leaves' nodes with `map`, which is faster than a loop in Python."""
_variable = attrgetter("variable")


class Graph:
    """This holds every autograd node below some outputs. It keeps the nodes alive, so it must not outlive the call that
    made it."""

    def __init__(self, outputs: Iterable[Tensor | GradientEdge]) -> None:
        nodes: list[Node] = []
        leaf_outputs: dict[int, Tensor] = {}
        seen: set[Node] = {None}
        for output in outputs:
            node = output.grad_fn if isinstance(output, Tensor) else output.node
            if node not in seen:
                seen.add(node)
                nodes.append(node)
            elif node is None and isinstance(output, Tensor) and output.requires_grad:
                leaf_outputs[id(output)] = output
        self.roots = nodes.copy()
        """These are the nodes of the outputs themselves."""
        for node in nodes:
            for child, _ in node.next_functions:
                if child not in seen:
                    seen.add(child)
                    nodes.append(child)
        self.nodes = nodes
        """They are in breadth-first order, so that the same graph always gives the same order."""
        if len(nodes) > _LONGEST_SAFE_CHAIN:
            _make_safe_to_free(nodes)
        self.kinds: list[type] = list(map(type, nodes))
        """This has the class of each node, in the same order."""
        self.leaves: list[Tensor] = list(map(_variable, compress(nodes, map(is_, self.kinds, _ACCUMULATORS))))
        """These are the tensors of the `AccumulateGrad` nodes, and any output that is itself a leaf."""
        if leaf_outputs:
            self.leaves = list((leaf_outputs | dict(zip(map(id, self.leaves), self.leaves))).values())

    @functools.cached_property
    def distinct_kinds(self) -> frozenset[type]:
        """These are the distinct classes of the nodes."""
        return frozenset(self.kinds)

    @functools.cached_property
    def edges(self) -> dict[Node, list[Node]]:
        """This maps each node to its children."""
        return {node: children(node) for node in self.nodes}

    def operation_nodes(self) -> list[Node]:
        """Return the nodes other than the leaves' own."""
        return [node for node in self.nodes if type(node) is not AccumulateGrad]

    def outline(self) -> Hashable:
        """Return a coarse description of the graph: its set of node classes, and the classes in its loss's
        `linear_part`. That stays the same as experts or layers come and go."""
        return self.distinct_kinds, tuple(map(type, linear_part(self.roots)))

    def bottom_up(self) -> list[Node]:
        """List each node after all that it was computed from."""
        order: dict[Node, None] = {}
        waiting = [(root, False) for root in self.roots]
        while waiting:
            node, is_ready = waiting.pop()
            if is_ready:
                order[node] = None
            elif node not in order:
                waiting.append((node, True))
                waiting += ((child, False) for child in self.edges[node])
        return list(order)

    def feeds(self, groups: Mapping[int, int]) -> set[tuple[int, int]]:
        """Return the pairs (a, b) where the forward pass fed something made from group a's leaves into group b's.

        `groups` gives each leaf's `id` the small number of its group, such as its optimizer's. A generator feeds its
        discriminator in this sense: its result is an operand of the node in which a weight of the discriminator is
        first used.
        """
        groups_below: dict[Node, int] = {}  # a bit mask of the groups that the node depends on
        weight_group: dict[Node, int] = {}  # for a leaf, and for a function of that leaf alone, such as its transpose
        uses: set[tuple[int, int]] = set()  # the mask of a node that uses a weight, and the group of that weight
        for node in self.bottom_up():
            inputs = self.edges[node]
            if type(node) is AccumulateGrad:
                if (group := groups.get(id(node.variable))) is not None:
                    weight_group[node] = group
                groups_below[node] = 0 if group is None else 1 << group
                continue
            groups_below[node] = 0
            for child in inputs:
                groups_below[node] |= groups_below[child]
            if len(inputs) == 1 and inputs[0] in weight_group:
                weight_group[node] = weight_group[inputs[0]]
            else:
                uses.update((groups_below[node], weight_group[child]) for child in inputs if child in weight_group)
        return {(a, b) for mask, b in uses for a in range(mask.bit_length()) if mask >> a & 1 and a != b}


def _make_safe_to_free(nodes: Iterable[Node]) -> None:
    """Prepare a long graph so that it can be freed later without overflowing the stack.

    Once Python has seen its nodes, PyTorch 2.13 frees a chain by recursion in C. Python frees nested containers without
    deep recursion, so each node's children are held by a tuple as well.
    """
    for node in nodes:
        if type(node) is not AccumulateGrad:
            node.metadata["gradwatch.children"] = node.next_functions


def operation_of(kind: type) -> str:
    """Name a class of nodes alike on every device: `SqrtBackward0` is `Sqrt`, and `AddmmBackward0` is `Linear`."""
    name = kind.__name__.partition("Backward")[0]
    return _OPERATIONS.get(name, name)


def in_operand_order(node: Node, per_edge: Sequence[_T]) -> Sequence[_T]:
    """Reorder what is listed for each of the node's edges, so that every layer has input, weight and bias in turn."""
    return (*per_edge[1:], per_edge[0]) if type(node).__name__ == _BIAS_FIRST else per_edge


def operands(node: Node) -> Sequence[tuple[Node, int]]:
    """Return the node's edges, in the same order on every device."""
    return in_operand_order(node, node.next_functions)


def saved_operand(node: Node, name: str) -> Tensor | None:
    """Return a tensor that the node has saved. Return `None` if it is missing, freed or changed, is not an ordinary
    dense tensor, or reading it may run a hook of the program's. Under torch 2.6 it always may.

    A layer's `input` and an attention's `mask` are found under whichever name the backend has saved them.
    """
    try:
        found = (private.plain_saved(node, alias) for alias in _SAVED_AS.get(name, (name,)))
        tensor = next(filter(private.is_not_none, found), None)
    except RuntimeError:  # freed, or changed in place: the pass itself will say so
        return None
    return tensor if tensor is not None and values.is_ordinary(tensor) else None


def node_of(tensor: Tensor) -> Node:
    """Return the tensor's `grad_fn`, or `None` where asking for it raises. That happens for a view that was made under
    `no_grad` and has been changed since."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def children(node: Node) -> list[Node]:
    return [child for child, _ in node.next_functions if child is not None]


def sole_leaf(node: Node) -> Tensor | None:
    """Return the leaf from which a chain of at most `_LONGEST_DERIVATION` operations leads to this node. Return `None`
    if there is no such chain, or one of them has a second operand that requires grad."""
    for _ in range(_LONGEST_DERIVATION + 1):
        if type(node) is AccumulateGrad:
            leaf: Tensor = node.variable
            return leaf
        if len(below := children(node)) != 1:
            break
        node = below[0]
    return None


def linear_part(roots: Sequence[Node]) -> Iterator[Node]:
    """Yield the nodes that the loss depends on linearly, such as sums, means and products with a constant, down to and
    including the node of each term. It stops after `_MOST_LINEAR_NODES`."""
    waiting = list(roots)
    seen: set[Node] = set()
    while waiting and len(seen) < _MOST_LINEAR_NODES:
        if (node := waiting.pop()) in seen or type(node) is AccumulateGrad:
            continue
        seen.add(node)
        yield node
        operation, below = operation_of(type(node)), children(node)
        # A division is linear only in its first operand.
        is_scaling = len(below) == 1 and (operation == "Mul" or (operation == "Div" and node.next_functions[0][0]))
        if operation in _LINEAR or is_scaling:
            waiting += below


def sums_with_constant(roots: Sequence[Node]) -> Iterator[Node]:
    """Yield the additions, subtractions and stacks in the loss's `linear_part` that have an operand without a gradient,
    which may be a term that trains nothing."""
    for node in linear_part(roots):
        if operation_of(type(node)) in ("Add", "Sub", "Rsub", "Stack"):
            edges = node.next_functions
            if len(edges) < 2 or any(child is None for child, _ in edges):  # a Python number may have no edge
                yield node


def saved_tensors(node: Node) -> Iterator[tuple[str, Tensor]]:
    """Yield the node's saved tensors that backward could still read, and whose reading runs no hook of the program's.

    Torch 2.6 does not show those hooks, so there this gives none.
    """
    if not private.CAN_SEE_SAVED_HOOKS:
        return
    for name in private.saved_names(node):
        try:
            yield from ((name, tensor) for tensor in private.unpack(node, name))
        except RuntimeError:
            continue


def saved_data(nodes: Iterable[Node]) -> list[Tensor]:
    """Return the tensors without a gradient that the nodes have saved, such as inputs, labels and masks."""
    return [tensor for node in nodes for _, tensor in saved_tensors(node) if not tensor.requires_grad]

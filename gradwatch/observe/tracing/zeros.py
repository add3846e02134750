"""This module measures where a backward pass turns gradient into zeros, for the rule `dead-grad` and `gradwatch.why`.

From the leaves that got no gradient, it also infers which custom `backward` returned `None` for an input, for
`missing-grad` and `gradwatch.why`. During training, `probes/zeros.py` calls it. Nodes are known by their index in the
graph, and a node's *children* are the nodes of its operands. A tensor's *peak* is its largest magnitude. `PRODUCTS` are
the layers that multiply an input by a weight.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from itertools import islice
from typing import Any

from torch import Tensor

from gradwatch.model.subjects import Leaf, Origin, Site
from gradwatch.model.trace import TensorId
from gradwatch.model.zeros import PRODUCTS, CheckedNode, ZerosChecked
from gradwatch.observe import private
from gradwatch.observe.graph import Graph, children, operation_of, saved_tensors
from gradwatch.observe.naming.sites import Author, author
from gradwatch.observe.node_hooks import Grads, NodeHooks
from gradwatch.observe.private import AccumulateGrad, Node
from gradwatch.observe.reading import Pending, Reduced
from gradwatch.observe.tracing.recorder import are_all_zeros, holds_integers
from gradwatch.observe.tracing.shapes import GraphShape, Shapes
from gradwatch.observe.tracing.tensor_ids import TensorIds

_MOST_HOOKS = 20_000
_MOST_PEERS = 64
"""Lines are also looked up for this many nodes with the same operation as one that passed on zeros. They show whether
the same line passes a gradient elsewhere."""


class ZeroCheck:
    """This class hooks the nodes of a graph for one pass, and notes the peak of each gradient that goes in and out.

    It also tests the saved tensors that could explain zeros. Make it before the pass, and afterwards call `close`,
    `read` and `result`. Its hooks never wait for a device.
    """

    def __init__(self, graph: Graph, leaf_of: Callable[[Tensor], Leaf | None], traced: TensorIds | None = None) -> None:
        """`traced` numbers the tensors of the forward trace, if one is running, so that the rule can find there where
        an operand of zeros came from."""
        index_of = {node: index for index, node in enumerate(graph.nodes)}
        self._nodes = [_describe(node, index_of, leaf_of) for node in graph.nodes]
        self._edges = [[index_of.get(child) for child, _ in node.next_functions] for node in graph.nodes]
        self._calls: list[tuple[int, int, list[int], Reduced]] = []
        """For each node that has run, this holds its index, how many gradients it received, the children to which it
        passed one, and the peaks of all those gradients in that order."""
        self._peaks: list[Pending[list[Any]]] = []
        self._saved: list[tuple[int, TensorId | None]] = []
        """For each saved tensor that is tested for zeros, this holds its node's index and its number in the trace."""
        self._unseen: list[int] = []
        """This holds the products whose constant operand cannot be looked at, and may be zeros."""
        self._saved_are_zero = are_all_zeros(list(self._saved_operands(graph, traced)))
        # A compiled region is one node, which does not tell a mask from a flat function.
        inner = (n for n in graph.nodes if type(n) is not AccumulateGrad and type(n).__name__ != private.COMPILED_NODE)
        self._hooks = NodeHooks(((index_of[node], node) for node in islice(inner, _MOST_HOOKS)), self._measure)

    def _saved_operands(self, graph: Graph, traced: TensorIds | None) -> Iterator[Tensor]:
        """Yield the saved tensors whose being all zeros could explain a zero gradient, and note their nodes in
        `_saved`.

        Those are a ReLU's result, a product's operand without a gradient, and a mask just before a ReLU.
        """
        relus = [node for node in self._nodes if node.operation == "Relu"]
        before_relus = {child for relu in relus for child in relu.children}
        for index, (node, plain) in enumerate(zip(graph.nodes, self._nodes)):
            is_mask = index in before_relus and plain.operation in ("Mul", "MaskedFill")
            if not private.CAN_SEE_SAVED_HOOKS:
                if plain.operation in PRODUCTS and None in self._edges[index]:
                    self._unseen.append(index)
            elif is_mask or plain.operation == "Relu" or plain.operation in PRODUCTS:
                is_fill = plain.operation == "MaskedFill"
                for _, tensor in saved_tensors(node):
                    is_constant = holds_integers(tensor) if is_fill else not tensor.requires_grad
                    if is_constant or plain.operation == "Relu":
                        value = traced and traced.find(private.base(tensor))
                        self._saved.append((index, value.id if value else None))
                        yield tensor.logical_not() if is_fill else tensor  # a mask that fills everything gives zeros

    def _measure(self, index: int, grad_inputs: Grads, grad_outputs: Grads) -> None:
        inflow = [grad for grad in grad_outputs if grad is not None]
        edges = [
            (child, grad)
            for child, grad in zip(self._edges[index], grad_inputs)
            if child is not None and grad is not None
        ]
        reduced = Reduced([*inflow, *(grad for _, grad in edges)])
        self._calls.append((index, len(inflow), [child for child, _ in edges], reduced))

    def close(self) -> None:
        self._hooks.remove()

    def read(self) -> list[Pending[Any]]:
        """Once the pass is over, start reading the numbers that `result` needs."""
        self._peaks = [reduced.read() for *_, reduced in self._calls]
        return [self._saved_are_zero, *self._peaks]

    def result(self, shapes: Shapes, shape: GraphShape) -> ZerosChecked:
        """Return the measurements as an event, once the values from `read` have arrived.

        `shape` is the record of this pass's graph, with which `shapes` finds the source line of a node.
        """
        # For each node that received a gradient other than zero, find the children to which it passed only zeros.
        zeroed: dict[int, tuple[int, ...]] = {}
        for (index, received, fed_children, _), pending in zip(self._calls, self._peaks):
            peaks = pending.value()
            if any(peaks[:received]):
                zeroed[index] = tuple(child for child, peak in zip(fed_children, peaks[received:]) if peak == 0)
        dead_relus, masks = set(), set()
        operands: dict[int, tuple[TensorId, ...]] = dict.fromkeys(self._unseen, ())
        for (index, tensor), is_zero in zip(self._saved, self._saved_are_zero.value()):
            if is_zero and self._nodes[index].operation == "Relu":
                dead_relus.add(index)
            elif is_zero and self._nodes[index].operation in PRODUCTS:
                operands[index] = (*operands.get(index, ()), *filter(None, [tensor]))
            elif is_zero:
                masks.add(index)
        causes = [index for index, children_of_zeros in zeroed.items() if children_of_zeros]
        operations = {self._nodes[index].operation for index in causes}
        peers = (index for index in zeroed if self._nodes[index].operation in operations)
        located = {*causes, *dead_relus, *(islice(peers, _MOST_PEERS) if shapes.traced_alike(shape) else ())}
        origins = {index: shapes.locate(shape, index).origin for index in located}
        return ZerosChecked(self._nodes, zeroed, frozenset(dead_relus), operands, frozenset(masks), origins)


def _describe(node: Node, index_of: dict[Node, int], leaf_of: Callable[[Tensor], Leaf | None]) -> CheckedNode:
    plain = CheckedNode(
        operation_of(type(node)), private.sequence_number(node), tuple(map(index_of.__getitem__, children(node)))
    )
    if type(node) is AccumulateGrad:
        return plain._replace(leaf=leaf_of(node.variable), is_vector=node.variable.ndim < 2)
    return plain


def _below(top: Node, seen: set[Node]) -> Iterator[Node]:
    """Yield the node and all that it was computed from, leaving out those already `seen`, and add them to `seen`."""
    stack = [top]
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            stack += children(node)
            yield node


def cut_by_custom_backward(
    graph: Graph, unreached: Collection[int], shapes: Shapes
) -> Iterator[tuple[list[Tensor], Origin]]:
    """Yield the leaves below each input of a custom `Function` if none of them got a gradient, with the line to blame.

    `unreached` holds the `id`s of the leaves without a gradient. The line is the last of the user's `backward`, or for
    a library's `Function` the line that calls it. PyTorch's own are never blamed.
    """
    seen: set[Node] = set()
    for node in graph.nodes:
        code = private.backward_code(node)
        if not code or author(code.co_filename) is Author.TORCH:
            continue
        for child in children(node):
            leaves = [below.variable for below in _below(child, seen) if type(below) is AccumulateGrad]
            lost = [leaf for leaf in leaves if id(leaf) in unreached]
            if not lost:
                continue
            if len(lost) < len(leaves):  # some other node below this one is at fault
                seen.clear()
            elif author(code.co_filename) is Author.USER:
                last_line = max(line or 0 for *_, line in code.co_lines())
                yield lost, Origin("backward", Site(code.co_filename, last_line))
            else:
                yield lost, Origin("backward", shapes.origin(node).site)

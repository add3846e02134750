"""This module measures where a backward pass turns gradient into zeros, for `dead-grad` and `gradwatch.why`.

It also finds a custom `backward` that returns `None` for an input, for `missing-grad` and `gradwatch.why`. Nodes are
known by their *place*, which is their index in the graph.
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


class ZeroCheck:
    """This class hooks every node for one pass, and notes the largest value of each gradient that goes in and out. Its
    hooks never wait for a device."""

    def __init__(self, graph: Graph, leaf_of: Callable[[Tensor], Leaf | None], traced: TensorIds | None = None) -> None:
        places = {node: place for place, node in enumerate(graph.nodes)}
        self._nodes = [_describe(node, places, leaf_of) for node in graph.nodes]
        self._edges = [[places.get(child) for child, _ in node.next_functions] for node in graph.nodes]
        self._sizes: list[tuple[int, int, list[int], Reduced]] = []
        """For each node that has run, this holds how many gradients it was given, the children that got one, and all
        the peaks."""
        self._peaks: list[Pending[list[Any]]] = []
        self._saved: list[tuple[int, TensorId | None]] = []
        self._unseen: list[int] = []
        """This holds the products whose constant operand cannot be looked at, and may be zeros."""
        self._saved_are_zero = are_all_zeros(list(self._saved_operands(graph, traced)))
        # A compiled region is one node, which does not tell a mask from a flat function.
        inner = (n for n in graph.nodes if type(n) is not AccumulateGrad and type(n).__name__ != private.COMPILED_NODE)
        self._hooks = NodeHooks(((places[node], node) for node in islice(inner, _MOST_HOOKS)), self._measure)

    def _saved_operands(self, graph: Graph, traced: TensorIds | None) -> Iterator[Tensor]:
        """Return the saved tensors whose being all zeros could explain a zero gradient, and note whose they are."""
        relus = [node for node in self._nodes if node.operation == "Relu"]
        before_relus = {child for relu in relus for child in relu.children}
        for place, (node, plain) in enumerate(zip(graph.nodes, self._nodes)):
            is_mask = place in before_relus and plain.operation in ("Mul", "MaskedFill")
            if not private.CAN_SEE_SAVED_HOOKS:
                if plain.operation in PRODUCTS and None in self._edges[place]:
                    self._unseen.append(place)
            elif is_mask or plain.operation == "Relu" or plain.operation in PRODUCTS:
                for _, tensor in saved_tensors(node):
                    is_filled = plain.operation == "MaskedFill"
                    if plain.operation == "Relu" or (holds_integers(tensor) if is_filled else not tensor.requires_grad):
                        known = traced and traced.find(private.base(tensor))
                        self._saved.append((place, known.id if known else None))
                        yield tensor.logical_not() if is_filled else tensor

    def _measure(self, place: int, grad_inputs: Grads, grad_outputs: Grads) -> None:
        inflow = [grad for grad in grad_outputs if grad is not None]
        edges = [
            (child, grad)
            for child, grad in zip(self._edges[place], grad_inputs)
            if child is not None and grad is not None
        ]
        sizes = Reduced([*inflow, *(grad for _, grad in edges)])
        self._sizes.append((place, len(inflow), [child for child, _ in edges], sizes))

    def close(self) -> None:
        self._hooks.remove()

    def read(self) -> list[Pending[Any]]:
        """Once the pass is over, start reading the numbers that `result` needs."""
        self._peaks = [sizes.read() for *_, sizes in self._sizes]
        return [self._saved_are_zero, *self._peaks]

    def result(self, shapes: Shapes, shape: GraphShape) -> ZerosChecked:
        """Return the measurements as an event, once the values from `read` have arrived."""
        zeroed: dict[int, tuple[int, ...]] = {}
        for (place, count, fed, _), pending in zip(self._sizes, self._peaks):
            if any((peaks := pending.value())[:count]):
                zeroed[place] = tuple(child for child, peak in zip(fed, peaks[count:]) if peak == 0)
        results, masks = set(), set()
        operands: dict[int, tuple[TensorId, ...]] = dict.fromkeys(self._unseen, ())
        for (place, tensor), is_zero in zip(self._saved, self._saved_are_zero.value()):
            if is_zero and self._nodes[place].operation == "Relu":
                results.add(place)
            elif is_zero and self._nodes[place].operation in PRODUCTS:
                operands[place] = (*operands.get(place, ()), *filter(None, [tensor]))
            elif is_zero:
                masks.add(place)
        causes = [place for place, children_of_zeros in zeroed.items() if children_of_zeros]
        operations = {self._nodes[place].operation for place in causes}
        peers = (place for place in zeroed if self._nodes[place].operation in operations)
        located = {*causes, *results, *(islice(peers, _MOST_PEERS) if shapes.traced_alike(shape) else ())}
        origins = {place: shapes.locate(shape, place).origin for place in located}
        return ZerosChecked(self._nodes, zeroed, frozenset(results), operands, frozenset(masks), origins)


def _describe(node: Node, places: dict[Node, int], leaf_of: Callable[[Tensor], Leaf | None]) -> CheckedNode:
    plain = CheckedNode(
        operation_of(type(node)), private.sequence_number(node), tuple(map(places.__getitem__, children(node)))
    )
    if type(node) is AccumulateGrad:
        return plain._replace(leaf=leaf_of(node.variable), is_vector=node.variable.ndim < 2)
    return plain


def _below(top: Node, seen: set[Node]) -> Iterator[Node]:
    """Return the node and all that it was computed from, leaving out those already `seen`."""
    waiting = [top]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += children(node)
            yield node


def withheld(graph: Graph, unreached: Collection[int], shapes: Shapes) -> Iterator[tuple[list[Tensor], Origin]]:
    """Return the leaves that the pass gave nothing, grouped by the custom `backward` above them, with its line.
    `unreached` has their `id`s."""
    seen: set[Node] = set()
    for node in graph.nodes:
        code = private.backward_code(node)
        if code and author(code.co_filename) is not Author.TORCH:
            for child in children(node):
                leaves = [below.variable for below in _below(child, seen) if type(below) is AccumulateGrad]
                if code and (lost := [leaf for leaf in leaves if id(leaf) in unreached]):
                    if len(lost) < len(leaves):  # some other node below this one is at fault
                        seen.clear()
                        continue
                    last_line = max(line or 0 for *_, line in code.co_lines())
                    is_users = author(code.co_filename) is Author.USER
                    yield (
                        lost,
                        Origin("backward", Site(code.co_filename, last_line) if is_users else shapes.origin(node).site),
                    )

"""Finds the operation that turns a leaf's gradient into zeros, or withholds it."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import islice

from torch import Tensor

from gradwatch.model.events import Zeroing
from gradwatch.model.subjects import Origin, Site
from gradwatch.observe import private, reading, values
from gradwatch.observe.graph import Graph, children, operation_of, saved_tensors
from gradwatch.observe.naming.sites import Author, author, site_of
from gradwatch.observe.node_hooks import Grads, NodeHooks
from gradwatch.observe.private import AccumulateGrad, Node
from gradwatch.observe.tracing.shapes import Shapes
from gradwatch.observe.tracing.tags import Operation, Tags

_MOST_HOOKS = 20_000
_PRODUCTS = frozenset({"Linear", "Bmm", "Mv", "Convolution", "Recurrent"})


class ComputedZeros:
    """In a traced forward pass: the tensors without a graph that came out all zeros, from values that were not."""

    def __init__(self) -> None:
        self._found = Tags[Site]()
        self._nonzero = Tags[bool]()

    def site_of(self, tensor: Tensor) -> Site | None:
        return self._found.get(private.base(tensor))

    def follow(self, operation: Operation) -> None:
        name, inputs = operation.name, operation.inputs
        if not operation.uses_values or not inputs or name in ("zero_", "fill_"):
            return
        for output in inputs[:1] if name == "__setitem__" else operation.outputs:
            if output.requires_grad:
                continue
            base = private.base(output)
            if not _is_all_zeros(output):
                self._nonzero[base] = True
                continue
            site = next(filter(None, map(self.site_of, inputs)), None)
            if site or (output is inputs[0] and self._nonzero.get(base)) or not _is_all_zeros(inputs[0]):
                self._found[base] = site or site_of(operation.frame)


def _is_all_zeros(tensor: Tensor) -> bool:
    is_integer = values.is_ordinary(tensor) and not (tensor.is_floating_point() or tensor.is_complex())
    return reading.is_zero(tensor.float() if is_integer and not tensor.is_quantized else tensor)


class ZeroCheck:
    """Looks at what every node makes, for the length of one pass."""

    def __init__(self, graph: Graph, computed: ComputedZeros | None) -> None:
        self._zeroed: list[tuple[Node, Node]] = []
        """Each node that was given a gradient and passed on zeros, with the child that got them."""
        self._dead_relus: set[Node] = set()
        self._zero_inputs: dict[Node, Site | None] = {}
        """Products with an operand of zeros that has no graph, each with the line that computed it, if one did."""
        for node in graph.nodes:
            operation = operation_of(type(node))
            if not private.CAN_SEE_SAVED_HOOKS:
                if operation in _PRODUCTS and len(children(node)) < len(node.next_functions):
                    self._zero_inputs[node] = None
                continue
            for _, tensor in saved_tensors(node) if operation == "Relu" or operation in _PRODUCTS else ():
                if operation == "Relu":
                    if reading.is_zero(tensor) and not any(map(_is_masked_out, children(node))):
                        self._dead_relus.add(node)
                elif not tensor.requires_grad and reading.is_zero(tensor):
                    self._zero_inputs[node] = self._zero_inputs.get(node) or (
                        computed.site_of(tensor) if computed else None
                    )
        # A compiled region is one node, which does not tell a mask from a flat function.
        inner = (n for n in graph.nodes if type(n) is not AccumulateGrad and type(n).__name__ != private.COMPILED_NODE)
        self.hooks = NodeHooks(((node, node) for node in islice(inner, _MOST_HOOKS)), self._check)

    def close(self) -> None:
        self.hooks.remove()

    def causes(self, shapes: Shapes) -> Iterator[tuple[Tensor, Zeroing]]:
        """For each leaf that got zeros. A later one for the same leaf is the better."""
        for is_choice in (True, False):
            seen: set[Node] = set()
            for cause, first in self._zeroed:
                if _is_constant_factor(cause) == is_choice and first not in seen:
                    zeroing = self._explain(cause, first, shapes)
                    for node in _below(first, seen):
                        if type(node) is AccumulateGrad:
                            yield node.variable, zeroing._replace(is_direct=node is first)

    def _explain(self, cause: Node, first: Node, shapes: Shapes) -> Zeroing:
        origin = shapes.origin(cause)
        if cause in self._zero_inputs:
            site = self._zero_inputs[cause]
            return Zeroing(Origin("", site), "computed input") if site else Zeroing(origin, "constant input")
        if _is_constant_factor(cause):
            return Zeroing(origin, "factor")
        may_be_dead = self._dead_relus and (origin.operation in _PRODUCTS or cause in self._dead_relus)
        if dead := may_be_dead and self._dead_relus.intersection(_below(cause, set())):
            earliest = shapes.origin(min(dead, key=private.sequence_number))
            return Zeroing(earliest, "flat" if cause in dead else "dead input")
        return Zeroing(origin, "flat")

    def _check(self, node: Node, made: Grads, given: Grads) -> None:
        if not any(grad is not None and reading.peak(grad) for grad in given):
            return
        edges = [(child, grad) for (child, _), grad in zip(node.next_functions, made) if child is not None]
        zeroed = [child for child, grad in edges if grad is not None and reading.peak(grad) == 0]
        # Terms that cancel in a bias leave the node's other gradients standing.
        self._zeroed += ((node, child) for child in zeroed if not _is_bias(child) or len(zeroed) == len(edges))


def _is_bias(node: Node) -> bool:
    return type(node) is AccumulateGrad and node.variable.ndim < 2


def _is_constant_factor(node: Node) -> bool:
    return operation_of(type(node)) == "Mul" and len(children(node)) == 1


def _is_masked_out(node: Node) -> bool:
    """Is its result multiplied by a mask of zeros, or filled in by one?"""
    if _is_constant_factor(node):
        return any(not tensor.requires_grad and _is_all_zeros(tensor) for _, tensor in saved_tensors(node))
    return operation_of(type(node)) == "MaskedFill" and all(bool(mask.all()) for _, mask in saved_tensors(node))


def _below(top: Node, seen: set[Node]) -> Iterator[Node]:
    """The node and all that it was computed from, leaving out those already `seen`."""
    waiting = [top]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += children(node)
            yield node


def withheld(graph: Graph, unreached: Collection[int], shapes: Shapes) -> Iterator[tuple[list[Tensor], Origin]]:
    """Leaves of the graph that the pass gave nothing, by the custom `backward` above them. They go by `id`."""
    seen: set[Node] = set()
    for node in graph.nodes:
        code = private.backward_code(node)
        for child in children(node) if code and author(code.co_filename) is not Author.TORCH else ():
            leaves = [one.variable for one in _below(child, seen) if type(one) is AccumulateGrad]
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

"""Walks over autograd graphs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from torch import Tensor
from torch.autograd.graph import GradientEdge

from gradwatch.observe import private
from gradwatch.observe.private import AccumulateGrad, Node
from gradwatch.observe.stamps import operation_of

_LONGEST_DERIVATION = 4
_LINEAR = frozenset(
    {"Add", "Sub", "Rsub", "Neg", "Mean", "Sum", "Stack", "View", "Squeeze", "Unsqueeze", "ToCopy", "Clone"}
)


class Graph:
    """Everything below some outputs. It keeps the nodes alive, so it must not outlive the call that made it."""

    def __init__(self, outputs: Iterable[Tensor | GradientEdge]) -> None:
        self.roots: list[Node] = []
        self.leaves: list[Tensor] = []
        self.edges: dict[Node, list[Node]] = {}
        for output in outputs:
            node = output.grad_fn if isinstance(output, Tensor) else output.node
            if node is not None:
                self.roots.append(node)
            elif isinstance(output, Tensor) and output.requires_grad:
                self.leaves.append(output)
        waiting = list(self.roots)
        while waiting:
            node = waiting.pop()
            if node in self.edges:
                continue
            self.edges[node] = below = [child for child, _ in node.next_functions if child is not None]
            waiting += below
            if type(node) is AccumulateGrad:
                self.leaves.append(node.variable)

    def bottom_up(self) -> list[Node]:
        """Each node after all that it was computed from."""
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
        """Pairs (a, b) where a leaf of group b first meets other data in a node that group a leads to.

        `groups` gives each leaf's `id` a small number.
        """
        below: dict[Node, int] = {}
        alone: dict[Node, int] = {}
        meetings: set[tuple[int, int]] = set()
        for node in self.bottom_up():
            children = self.edges[node]
            if type(node) is AccumulateGrad:
                if (group := groups.get(id(node.variable))) is not None:
                    alone[node] = group
                below[node] = 0 if group is None else 1 << group
                continue
            below[node] = 0
            for child in children:
                below[node] |= below[child]
            if len(children) == 1 and children[0] in alone:
                alone[node] = alone[children[0]]
            else:
                meetings.update((below[node], alone[child]) for child in children if child in alone)
        return {(a, b) for mask, b in meetings for a in range(mask.bit_length()) if mask >> a & 1 and a != b}


def sole_leaf(node: Node) -> Tensor | None:
    """The leaf that the node is a short function of, if it has no other input with a gradient."""
    for _ in range(_LONGEST_DERIVATION + 1):
        if type(node) is AccumulateGrad:
            leaf: Tensor = node.variable
            return leaf
        children = [child for child, _ in node.next_functions if child is not None]
        if len(children) != 1:
            break
        node = children[0]
    return None


def spine(roots: Sequence[Node]) -> Iterator[Node]:
    """The nodes that the loss depends on linearly, down to and including each term's own."""
    waiting = list(roots)
    seen: set[Node] = set()
    while waiting and len(seen) < 2000:
        if (node := waiting.pop()) in seen or type(node) is AccumulateGrad:
            continue
        seen.add(node)
        yield node
        children = [child for child, _ in node.next_functions if child is not None]
        if operation_of(node) in _LINEAR or (operation_of(node) in ("Mul", "Div") and len(children) == 1):
            waiting += children


def sums(roots: Sequence[Node]) -> Iterator[Node]:
    """The additions on the spine that have an operand without a gradient."""
    additions = (node for node in spine(roots) if operation_of(node) in ("Add", "Sub", "Rsub", "Stack"))
    return (
        node for node in additions if len(node.next_functions) < 2 or any(c is None for c, _ in node.next_functions)
    )


def saved_tensors(node: Node) -> Iterator[tuple[str, Tensor]]:
    """Those that backward could still read."""
    for name in dict(private.saved_slots(node)):
        try:
            yield from ((name, tensor) for tensor in private.unpack(node, name))
        except RuntimeError:
            continue

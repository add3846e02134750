"""Tells when a pass can only reach the leaves of its site's last one, so that its graph need not be walked."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import repeat
from operator import attrgetter, is_not
from typing import Any

from torch import Tensor

from gradwatch.observe import private
from gradwatch.observe.graph import Graph
from gradwatch.observe.tracing.shapes import Shape, Shifted
from gradwatch.observe.tracking.leaves import Group, Tracked
from gradwatch.observe.tracking.registry import Registry

_OTHERS_PER_NODE = 2
"""With more leaves than this outside the graph, walking it is quicker than going through them."""
_requires_grad, _is_leaf = attrgetter("requires_grad"), attrgetter("is_leaf")


class KnownGraph:
    """A graph that was walked. A later pass is taken to have it if as many nodes were made for it, it ends in the same
    operation, no leaf has come or gone, and no other leaf that a pass has ever reached requires a gradient. Those
    that none has reached are checked after the pass.

    That leaves one gap: a bare tensor that takes the place of a constant. The next walk finds it.
    """

    def __init__(
        self, shape: Shape, group: Group, others: Collection[Tracked], made: range, registry: Registry
    ) -> None:
        """`made` are the sequence numbers of the nodes that were made since the pass before."""
        self.shape = shape
        self._start = made.start
        self.uses = 0
        self._size = len(made)
        self._generation = registry.generation
        self.tracked = group.tracked
        self.refs = [tracked.ref for tracked in group.tracked]
        self._others = [tracked.ref for tracked in others if tracked.is_reached]
        self.unreached = [tracked.ref for tracked in others if not tracked.is_reached]

    @classmethod
    def of(cls, shape: Shape, graph: Graph, group: Group, made: range, registry: Registry) -> KnownGraph | None:
        """`None` where part of the graph is older than the pass before, or the saving would not be one."""
        if len(graph.roots) != 1 or min(shape.numbers) < made.start or registry.notices:
            return None
        if len(registry.known) - len(group.tracked) > _OTHERS_PER_NODE * len(graph.nodes):
            return None
        others = set(registry.known.values()).difference(group.tracked)
        if any(map(_requires_grad, private.tensors_of([tracked.ref for tracked in others if tracked.is_reached]))):
            return None
        known = cls(shape, group, others, made, registry)
        return None if known.has_missed() else known

    def has_missed(self) -> bool:
        """Has one of the leaves that no pass was seen to reach got a gradient?"""
        tensors = private.tensors_of(self.unreached)
        return any(map(is_not, map(private.get_grad, filter(_is_leaf, tensors)), repeat(None)))

    def shape_from(self, start: int, is_freed: bool) -> Shape:
        """Of a pass with this graph, for which nodes were made from that sequence number on."""
        numbers: Any = Shifted(self.shape.numbers, start - self._start)
        return Shape(self.shape.site, self.shape.kinds, numbers, is_freed)

    def is_like(self, outputs: Sequence[Any], size: int, registry: Registry) -> bool:
        """Has the pass this graph, if its tensors are still leaves? `size` nodes were made since the pass before."""
        if size != self._size or registry.notices or registry.generation != self._generation or len(outputs) != 1:
            return False
        if not isinstance(loss := outputs[0], Tensor) or type(loss.grad_fn) is not self.shape.kinds[0]:
            return False
        return not (self._others and any(map(_requires_grad, private.tensors_of(self._others))))

    def leaves(self, outputs: Sequence[Any], size: int, registry: Registry) -> Group | None:
        """`None` where the pass may have another graph."""
        if not self.is_like(outputs, size, registry):
            return None
        tensors = private.tensors_of(self.refs)
        return Group(self.tracked, tensors) if all(map(_is_leaf, tensors)) else None

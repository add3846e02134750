"""This module gives a line to an autograd node, even if its own forward pass was not traced.

Only a few passes are traced. A graph's *shape* is the list of its nodes' classes. Where a pass has the shape of a
traced one from the same `backward()` line, each node gets the line of the node in its place, and that line is marked as
inferred. Failing that, its nodes are matched with those of the traced graph that is nearest in size. Probes, and the
explanations of errors and NaNs, ask `Shapes` whenever a finding needs the line of an operation.

`Shapes` also remembers the latest passes, which tells whether one of them went through a node and freed it.
"""

from __future__ import annotations

import difflib
import weakref
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct
from torch import nn

from gradwatch.model.bounded import BoundedDict
from gradwatch.model.subjects import NOWHERE, Line, Origin, Site
from gradwatch.observe import private
from gradwatch.observe.graph import Graph, operation_of
from gradwatch.observe.private import Node
from gradwatch.observe.tracing.lines import tracer
from gradwatch.observe.tracing.spans import Span

MOST_SHAPES = 8
MOST_PASS_STARTS = 128
MOST_RECENT = 4
_MOST_SITES = 64
_LONGEST_ALIGNMENT = 3000


class GraphShape(Struct, frozen=True):
    """This is one graph as plain data, with its nodes in the order of `Graph.nodes`. `site` is its `backward()`
    line."""

    site: Site
    kinds: list[type]
    numbers: Sequence[int]
    """This holds the nodes' sequence numbers."""
    is_freed: bool = False
    """This is true if a backward pass has gone through the nodes and freed what they saved."""


class TracedGraph(NamedTuple):
    """This is a traced graph, with the line of each node and the indices of its children."""

    shape: GraphShape
    spans: list[Span | None]
    children: list[list[int]]


class NodeLocation(NamedTuple):
    """This is the operation, the line and the innermost module that made a node."""

    origin: Origin
    module: weakref.ref[nn.Module] | None = None


def shape_of(site: Site, graph: Graph, is_freed: bool = False) -> GraphShape:
    return GraphShape(site, graph.kinds, list(map(private.sequence_number, graph.nodes)), is_freed)


class Shapes:
    """This class remembers the shapes of the latest passes, and the lines of those that were traced."""

    def __init__(self) -> None:
        self.recent: deque[GraphShape] = deque(maxlen=MOST_RECENT)
        """These are the shapes of the latest passes that have ended."""
        self.pass_starts: deque[int] = deque(maxlen=MOST_PASS_STARTS)
        """This holds the sequence number at which each of the latest passes began, leaving out those that keep their
        graph."""
        self._traced = BoundedDict[Line, deque[TracedGraph]](_MOST_SITES)

    def traced_alike(self, shape: GraphShape) -> TracedGraph | None:
        """Return the traced pass from the same line that has this very shape, if there is one."""
        return next(
            (
                candidate
                for candidate in self._traced.get(shape.site.file_line, ())
                if candidate.shape.kinds == shape.kinds
            ),
            None,
        )

    def learn(self, shape: GraphShape, graph: Graph) -> None:
        """Keep the lines of a pass with a new shape, if more than half of its operations were traced."""
        if self.traced_alike(shape):
            return
        spans = list(map(tracer().spans.find, shape.numbers))
        if 2 * sum(map(bool, spans)) <= len(spans) - len(graph.leaves):
            return
        index = {node: at for at, node in enumerate(graph.nodes)}
        children = [[index[child] for child in below] for below in graph.edges.values()]
        if shape.site.file_line not in self._traced:
            self._traced[shape.site.file_line] = deque(maxlen=MOST_SHAPES)
        self._traced[shape.site.file_line].append(TracedGraph(shape, spans, children))

    def freed_by(self, node: Node) -> GraphShape | None:
        """Return the earliest of the recent passes that went through the node and freed what it had saved."""
        number = private.sequence_number(node)
        is_operation = type(node) is not private.AccumulateGrad
        return next(
            (
                candidate
                for candidate in self.recent
                if is_operation and candidate.is_freed and number in candidate.numbers
            ),
            None,
        )

    def origin(self, node: Node, within: GraphShape | None = None) -> Origin:
        """Return the operation and the line that made a node. `within` is the shape of a graph that holds the node, if
        that has had no backward pass."""
        number = private.sequence_number(node)
        shape = next(
            (candidate for candidate in (*self.recent, within) if candidate and number in candidate.numbers), None
        )
        shape = shape or GraphShape(NOWHERE, [type(node)], [number])
        return self.locate(shape, shape.numbers.index(number)).origin

    def locate(self, shape: GraphShape, index: int) -> NodeLocation:
        """Locate the node at this index: from its own trace, from a traced graph of the same shape, or from a similar
        one."""
        operation = operation_of(shape.kinds[index])
        tracer().flush()
        if span := tracer().spans.find(shape.numbers[index]):
            return NodeLocation(Origin(operation, span.site), span.module)
        if (traced_alike := self.traced_alike(shape)) and (span := traced_alike.spans[index]):
            return NodeLocation(Origin(operation, span.site, is_inferred=True), span.module)
        traced = self._traced.get(shape.site.file_line, ())
        if nearest := min(traced, key=lambda candidate: abs(len(candidate.spans) - len(shape.kinds)), default=None):
            match = _counterpart(shape, index, nearest.shape)
            if match is not None and (span := nearest.spans[match]):
                return NodeLocation(Origin(operation, span.site, is_inferred=True))
        return NodeLocation(Origin(operation, NOWHERE))


def _counterpart(shape: GraphShape, index: int, other: GraphShape) -> int | None:
    """Return the node of the other graph that stands in a like run of operations."""
    ours, theirs = (
        sorted(range(len(candidate.kinds)), key=candidate.numbers.__getitem__) for candidate in (shape, other)
    )
    if max(len(ours), len(theirs)) > _LONGEST_ALIGNMENT:
        return None
    matcher = difflib.SequenceMatcher(None, [shape.kinds[i] for i in ours], [other.kinds[i] for i in theirs], False)
    at = ours.index(index)
    return next((theirs[b + at - a] for a, b, n in matcher.get_matching_blocks() if a <= at < a + n and n > 2), None)

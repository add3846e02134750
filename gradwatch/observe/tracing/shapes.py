"""This module finds the line of Python that made an autograd node, even if its own forward pass was not traced.

The *line tracer* (`lines.py`) notes each node's line, as a `Span`, but runs for only a few passes. A graph's *shape* is
the list of its nodes' classes. Where a pass has the shape of a traced one from the same `backward()` line, each node
gets the line of the node at the same index, and that line is marked as inferred. Failing that, its nodes are matched
with those of the traced graph that is nearest in size. Failing that too, the line is `NOWHERE`. Whatever needs the line
of an operation for a finding asks `Shapes`.

`Shapes` also remembers the latest passes, which shows whether one of them went through a node and freed it. A node is
recognised by its *sequence number*, which autograd counts up with each new node.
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
from gradwatch.model.subjects import NOWHERE, Leaves, Line, Origin, Site
from gradwatch.observe import private
from gradwatch.observe.graph import Graph, operation_of
from gradwatch.observe.private import Node
from gradwatch.observe.tracing.lines import tracer
from gradwatch.observe.tracing.spans import Span

_MOST_SHAPES = 8
"""This many traced graphs are kept for each `backward()` line."""
_PASS_STARTS_PER_MODEL = 512
_MOST_PASS_STARTS = 2048
"""This is room for the few dozen passes that `retained-graph` needs, of each of 50 models that train in turns."""
_MOST_RECENT = 4
_MOST_SITES = 64
_SHORTEST_RUN = 3
_LONGEST_ALIGNMENT = 3000
"""Graphs with more nodes than this are not matched with similar ones, which would take too long."""


class GraphShape(Struct, frozen=True):
    """This is one graph as plain data, with its nodes in the order of `Graph.nodes`. `site` is its `backward()`
    line."""

    site: Site
    kinds: list[type]
    numbers: Sequence[int]
    """This holds the nodes' sequence numbers."""
    is_freed: bool = False
    """This is true if a backward pass has gone through the nodes and freed what they saved."""


class PassStart(Struct, frozen=True):
    """A backward pass through `leaves` began at `site`, when autograd's next sequence number was `number`."""

    number: int
    site: Site
    leaves: Leaves


class TracedGraph(NamedTuple):
    """This is a traced graph, with the line of each node and the indices of its children, along which
    `nonfinite.by_spread` follows a NaN."""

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
        self.recent: deque[GraphShape] = deque(maxlen=_MOST_RECENT)
        """These are the shapes of the latest passes that have ended."""
        self.pass_starts: deque[PassStart] = deque(maxlen=_PASS_STARTS_PER_MODEL)
        """These are the latest backward passes, leaving out those that keep their graph. The probes tell from them
        whether a node was made before or after a pass."""
        self._was_full = False
        self._traced = BoundedDict[Line, deque[TracedGraph]](_MOST_SITES)

    @property
    def has_forgotten_passes(self) -> bool:
        """Return whether there may have been passes before the first of `pass_starts`."""
        return self._was_full or len(self.pass_starts) == self.pass_starts.maxlen

    def make_room_for(self, models: int) -> None:
        """Remember more passes from now on if this many models share them."""
        room = min(models * _PASS_STARTS_PER_MODEL, _MOST_PASS_STARTS)
        if room > (self.pass_starts.maxlen or 0):
            self._was_full = self.has_forgotten_passes
            self.pass_starts = deque(self.pass_starts, room)

    def traced_alike(self, shape: GraphShape) -> TracedGraph | None:
        """Return the traced pass from the same line that has this very shape, if there is one."""
        for traced in self._traced.get(shape.site.file_line, ()):
            if traced.shape.kinds == shape.kinds:
                return traced
        return None

    def learn(self, shape: GraphShape, graph: Graph) -> None:
        """Keep the lines of a pass with a new shape, if more than half of its operations were traced."""
        if self.traced_alike(shape):
            return
        spans = list(map(tracer().spans.find, shape.numbers))
        operation_count = len(spans) - len(graph.leaves)
        if 2 * sum(map(bool, spans)) <= operation_count:
            return
        index_of = {node: index for index, node in enumerate(graph.nodes)}
        children = [[index_of[child] for child in below] for below in graph.edges.values()]
        if shape.site.file_line not in self._traced:
            self._traced[shape.site.file_line] = deque(maxlen=_MOST_SHAPES)
        self._traced[shape.site.file_line].append(TracedGraph(shape, spans, children))

    def freed_by(self, node: Node) -> GraphShape | None:
        """Return the earliest of the recent passes that went through the node and freed what it had saved."""
        if type(node) is private.AccumulateGrad:
            return None
        number = private.sequence_number(node)
        return next((shape for shape in self.recent if shape.is_freed and number in shape.numbers), None)

    def origin(self, node: Node, within: GraphShape | None = None) -> Origin:
        """Return the operation and the line that made a node. `within` is the shape of a graph that holds the node, in
        case that is not among the `recent` ones."""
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
    """Return the index of the other graph's node that corresponds to the node at `index`, if there is one.

    Both graphs' operations are put in forward order and compared as in a diff. The node has to lie in a matching run of
    at least `_SHORTEST_RUN`.
    """
    ours = sorted(range(len(shape.kinds)), key=shape.numbers.__getitem__)
    theirs = sorted(range(len(other.kinds)), key=other.numbers.__getitem__)
    if max(len(ours), len(theirs)) > _LONGEST_ALIGNMENT:
        return None
    our_kinds = [shape.kinds[i] for i in ours]
    their_kinds = [other.kinds[i] for i in theirs]
    matcher = difflib.SequenceMatcher(None, our_kinds, their_kinds, autojunk=False)
    position = ours.index(index)
    for our_start, their_start, length in matcher.get_matching_blocks():
        if our_start <= position < our_start + length and length >= _SHORTEST_RUN:
            return theirs[their_start + position - our_start]
    return None

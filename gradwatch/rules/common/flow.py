"""This module follows leaf tensors through a forward trace, and finds the *cuts* at which their values leave the graph.

A forward trace (`model/trace.py`) lists the operations of a forward pass as plain data. A cut is an operation, such as
`detach()`, `item()` or anything under `no_grad`, that gives a value without a graph from one with. For each tensor,
`Flow` knows which leaves its graph leads to, and which cuts it came through. `lost/find_cuts.py`,
`subtle/find_terms.py` and `state/find_scalars.py` build on that, for `missing-grad`, `constant-term`, `unused-loss` and
`gradwatch.why`.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from gradwatch.blame import source
from gradwatch.model.subjects import Leaf, Leaves, Origin, Site
from gradwatch.model.trace import ESCAPES, NodeId, Operation, TensorId, Value

LeafBits = int
"""This is a set of leaves as an integer, with one bit for each, since a trace takes a union at every operation."""
_MOST_NODES = 4096
"""A cut stops collecting autograd nodes once it has this many."""


class Escape(enum.IntEnum):
    """This tells whether a cut's value became a Python number or an array, whose further use no trace can see."""

    NO = 0
    LATER = 1
    """Something that was computed from the cut's result did."""
    HERE = 2
    """The cut itself is such a conversion, as `item()` is."""


@dataclass(eq=False)
class Cut:
    """This is a line that gives a value without a graph, from one that has one."""

    operation: str
    site: Site
    leaves: LeafBits = 0
    """These are the leaves that it has cut off."""
    order: int = 0
    """This is higher for a cut whose latest run came later in the trace."""
    escape: Escape = Escape.NO
    nodes: set[NodeId] = field(default_factory=set)
    """These are the autograd nodes that it has cut off."""
    freed_at: Site | None = None
    """This is the `backward()` that had already gone through the graph that it cut off, if one had."""

    def origin(self) -> Origin:
        """Return the operation and line to blame. For `no_grad`, that is the line which turned grad mode off, if the
        source shows it.
        """
        if self.operation == "no_grad":
            for line in (self.site.file_line, *self.site.callers):
                if guard := source.tracking_turned_off(line):
                    return Origin("no_grad", Site(*guard))
        return Origin(self.operation, self.site)


class Sources(NamedTuple):
    """This says what a tensor was computed from."""

    live: LeafBits = 0
    """Its graph leads to these leaves."""
    cuts: frozenset[Cut] = frozenset()
    """Its value depends on the results of these cuts."""
    smooth_cuts: frozenset[Cut] = frozenset()
    """These are the `cuts` whose results reach it as floating-point values, and not only as indices or a mask."""
    had_graph: bool = False
    """This tells whether it had a graph when it was made."""


_NOTHING = Sources()


class Flow:
    """This holds the state of a walk through a trace. Call `follow` with each operation in turn.

    A `Value` describes a tensor in the trace. Its `node` stands for its `grad_fn`, so it is set only if the tensor has
    a graph. Its `alias_of` is another tensor with the same data.
    """

    def __init__(self, leaves: Iterable[Leaf], counts_earlier_graphs: bool = False) -> None:
        """Follow these leaves, and no others.

        A tensor that was made before the trace began has no sources, unless `counts_earlier_graphs` is set: then it
        leads to the leaves of its graph.
        """
        self.bits = {leaf: 1 << index for index, leaf in enumerate(dict.fromkeys(leaves))}
        """This maps each followed leaf to its bit in a `LeafBits`."""
        self.used: LeafBits = 0
        """These leaves have gone into some tensor with a graph."""
        self.cuts: dict[tuple[Site, str], Cut] = {}
        self._sources: dict[TensorId | None, Sources] = {}
        self._counts_earlier_graphs = counts_earlier_graphs
        self._order = 0

    def bits_of(self, leaves: Iterable[Leaf]) -> LeafBits:
        return sum({self.bits.get(leaf, 0) for leaf in leaves})

    def leaves_of(self, bits: LeafBits) -> Leaves:
        return tuple(leaf for leaf, bit in self.bits.items() if bits & bit)

    def cuts_before(self, value: Value) -> frozenset[Cut]:
        """Return the cuts that a tensor came from, even if it has been given a graph in place since."""
        return (self._sources.get(value.id) or self._sources.get(value.alias_of, _NOTHING)).cuts

    def sources_of(self, value: Value) -> Sources:
        """Return the leaves and the cuts that a tensor comes from."""
        if value.requires_grad and value.leaf in self.bits:
            return Sources(self.bits[value.leaf])
        if (sources := self._sources.get(value.id) or self._sources.get(value.alias_of)) is None:
            return Sources(self.bits_of(value.made_from)) if self._counts_earlier_graphs else _NOTHING
        if value.node and not sources.had_graph:
            # A custom Function computes without tracking, and is joined to the graph afterwards.
            live = 0
            for cut in sources.cuts:
                live |= cut.leaves
            return Sources(live)
        return sources

    def joint_sources(self, values: Iterable[Value]) -> Sources:
        """Return the leaves and the cuts that any of these tensors comes from."""
        live, cuts, smooth, _ = _NOTHING
        for sources in map(self.sources_of, values):
            live |= sources.live
            if sources.cuts:
                cuts, smooth = cuts | sources.cuts, smooth | sources.smooth_cuts
        return Sources(live, cuts, smooth)

    def follow(self, operation: Operation) -> Cut | None:
        """Take in the next operation, and add any cut that it makes to `cuts`.

        Return that cut only if the operation turns a tensor with a graph into a number or an array, and otherwise
        `None`.
        """
        name, inputs = operation.name, operation.inputs
        if not operation.uses_values:  # it only takes a shape, sets a flag, or the like
            return None
        is_copy = name in ("data=", "copy_") and len(inputs) > 1  # `target.data = x`, or `target.copy_(x)`
        if is_copy and inputs[1].node and not inputs[0].node:
            # The values are copied into a tensor without a graph, and the trace does not follow them from there.
            self._cut("data", self.sources_of(inputs[1]).live, operation).escape = Escape.HERE
        sources = self.joint_sources(inputs)
        if name in ESCAPES and not operation.outputs:
            return self._escape(operation, sources)
        for output in operation.outputs:
            if output.leaf not in self.bits and (sources.live or sources.cuts):
                self._sources[output.id] = self._result(operation, output, sources)
        return None

    def _escape(self, operation: Operation, sources: Sources) -> Cut | None:
        """Handle an operation, such as `item()`, whose result is no tensor. It is a cut if its input has a graph."""
        if sources.live:
            cut = self._cut(operation.name.strip("_"), sources.live, operation)
            cut.escape = Escape.HERE
            return cut
        for cut in sources.cuts:
            if cut.escape is Escape.NO:
                cut.escape = Escape.LATER
        return None

    def _result(self, operation: Operation, output: Value, sources: Sources) -> Sources:
        """Return the sources of an output from those of the inputs. If it has lost their graph, it comes from a new
        cut.
        """
        live, cuts, smooth, _ = sources
        if output.node:
            self.used |= live
            return Sources(live, cuts, smooth, had_graph=True)
        if live:
            # With grad mode off, `no_grad` is to blame, unless the operation would have dropped the graph anyway.
            drops_graph = operation.is_grad_enabled or operation.name in ("detach", "data")
            cut = self._cut(operation.name.strip("_") if drops_graph else "no_grad", live, operation)
            cuts, smooth = cuts | {cut}, smooth | {cut}
        return Sources(0, cuts, frozenset() if output.is_discrete else smooth)

    def _cut(self, name: str, leaves: LeafBits, operation: Operation) -> Cut:
        """Note that this operation cuts these leaves off. All the runs of one operation on one line share a `Cut`."""
        site = operation.site
        details = operation.exit  # what the trace noted about the graph that this operation leaves
        if name == "no_grad" and details and details.inside:
            # PyTorch turned grad mode off itself, in `sample()` or `checkpoint()`, so the cut is named after that.
            name, site = details.inside, details.caller or site
        if (cut := self.cuts.get((site, name))) is None:
            cut = self.cuts[site, name] = Cut(name, site)
        self._order += 1
        cut.order = self._order
        cut.leaves |= leaves
        if details and details.nodes:
            cut.freed_at = details.freed_at
            if len(cut.nodes) < _MOST_NODES:
                cut.nodes.update(details.nodes)
        return cut

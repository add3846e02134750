"""Follows leaves through the operations of a forward trace, and finds where their values leave the graph."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from gradwatch.blame import source
from gradwatch.model.subjects import Leaf, Leaves, Origin, Site
from gradwatch.model.trace import ESCAPES, NodeId, Operation, TensorId, Value

LeafBits = int
"""A set of leaves, with one bit for each that a `Flow` follows."""
_MOST_NODES = 4096


@dataclass(eq=False)
class Cut:
    """This is a line that gives a value without a graph, from one that has one."""

    operation: str
    site: Site
    leaves: LeafBits = 0
    order: int = 0
    """It is higher for a cut that ran later."""
    escape: int = 0
    """This is 2 where a tracked tensor became a number or array here, and 1 where the result became one later."""
    nodes: set[NodeId] = field(default_factory=set)
    """These are the nodes that it cut off."""
    freed_at: Site | None = None
    """This is the backward pass that had already gone through the graph that it cut off."""

    def origin(self) -> Origin:
        """Give the line to blame, which for `no_grad` is the one that turned tracking off."""
        if self.operation == "no_grad":
            for place in (self.site.place, *self.site.callers):
                if guard := source.tracking_turned_off(place):
                    return Origin("no_grad", Site(*guard))
        return Origin(self.operation, self.site)


class Sources(NamedTuple):
    """What a tensor was computed from."""

    live: LeafBits = 0
    """The leaves that its graph leads to."""
    cuts: frozenset[Cut] = frozenset()
    smooth_cuts: frozenset[Cut] = frozenset()
    """These are the cuts from which some way leads here through floating-point values alone."""
    had_graph: bool = False


_NOTHING = Sources()


class Flow:
    """This holds the state of a walk through a trace. Give it each operation in turn."""

    def __init__(self, leaves: Iterable[Leaf], counts_earlier_graphs: bool = False) -> None:
        """With `counts_earlier_graphs`, a tensor from before the trace leads to the leaves of its graph."""
        self.bits = {leaf: 1 << place for place, leaf in enumerate(dict.fromkeys(leaves))}
        self.used: LeafBits = 0
        """The leaves that went into some tensor with a graph."""
        self.cuts: dict[tuple[Site, str], Cut] = {}
        self._sources: dict[TensorId | None, Sources] = {}
        self._counts_earlier_graphs = counts_earlier_graphs
        self._order = 0

    def bits_of(self, leaves: Iterable[Leaf]) -> LeafBits:
        return sum({self.bits.get(leaf, 0) for leaf in leaves})

    def leaves_of(self, bits: LeafBits) -> Leaves:
        return tuple(leaf for leaf, bit in self.bits.items() if bits & bit)

    def cuts_before(self, value: Value) -> frozenset[Cut]:
        """Give the cuts that a tensor came from, even if it has been given a graph in place since."""
        return (self._sources.get(value.id) or self._sources.get(value.alias_of, _NOTHING)).cuts

    def sources_of(self, value: Value) -> Sources:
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
        live, cuts, smooth, _ = _NOTHING
        for sources in map(self.sources_of, values):
            live |= sources.live
            if sources.cuts:
                cuts, smooth = cuts | sources.cuts, smooth | sources.smooth_cuts
        return Sources(live, cuts, smooth)

    def follow(self, operation: Operation) -> Cut | None:
        """Take in the next operation. Where it turns a tracked tensor into a number, give that cut."""
        name, inputs = operation.name, operation.inputs
        if not operation.uses_values:
            return None
        if name in ("data=", "copy_") and len(inputs) > 1 and inputs[1].node and not inputs[0].node:
            self._cut("data", self.sources_of(inputs[1]).live, operation).escape = 2
        sources = self.joint_sources(inputs)
        if name in ESCAPES and not operation.outputs:
            return self._escape(operation, sources)
        for output in operation.outputs:
            if output.leaf not in self.bits and (sources.live or sources.cuts):
                self._sources[output.id] = self._result(operation, output, sources)
        return None

    def _escape(self, operation: Operation, sources: Sources) -> Cut | None:
        if sources.live:
            cut = self._cut(operation.name.strip("_"), sources.live, operation)
            cut.escape = 2
            return cut
        for cut in sources.cuts:
            cut.escape = cut.escape or 1
        return None

    def _result(self, operation: Operation, output: Value, sources: Sources) -> Sources:
        live, cuts, smooth, _ = sources
        if output.node:
            self.used |= live
            return Sources(live, cuts, smooth, had_graph=True)
        if live:
            is_by_itself = operation.is_grad_enabled or operation.name in ("detach", "data")
            cut = self._cut(operation.name.strip("_") if is_by_itself else "no_grad", live, operation)
            cuts, smooth = cuts | {cut}, smooth | {cut}
        return Sources(0, cuts, frozenset() if output.is_discrete else smooth)

    def _cut(self, name: str, leaves: LeafBits, operation: Operation) -> Cut:
        site, details = operation.site, operation.exit
        if name == "no_grad" and details and details.inside:
            name, site = details.inside, details.caller or site
        if (cut := self.cuts.get((site, name))) is None:
            cut = self.cuts[site, name] = Cut(name, site)
        self._order += 1
        cut.leaves, cut.order = cut.leaves | leaves, self._order
        if details and details.nodes:
            cut.freed_at = details.freed_at
            if len(cut.nodes) < _MOST_NODES:
                cut.nodes.update(details.nodes)
        return cut

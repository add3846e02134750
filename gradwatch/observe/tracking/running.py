"""This module holds what is known of a backward pass while it runs, and of its `backward()` line between passes.

`passes.py` fills both in, and hands the first to the probes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from types import FrameType
from typing import Any

from msgspec import Struct
from torch import Tensor

from gradwatch.model import events as ev
from gradwatch.model.subjects import Leaves, Optimizer
from gradwatch.observe import values
from gradwatch.observe.graph import Graph
from gradwatch.observe.schedule.sampling import SiteSchedule
from gradwatch.observe.tracing.shapes import GraphShape
from gradwatch.observe.tracking import nonfinite
from gradwatch.observe.tracking.leaves import (
    NO_MODULE,
    LeafGroup,
    TrackedLeaf,
)

_MOST_OWNERS = 16
_NODES_PER_LEAF = 20
_LEAVES_PER_LARGE_ONE = 16
mode_of, owner_of = attrgetter("module.training"), attrgetter("owner")
Feeds = frozenset[tuple[Optimizer | None, Optimizer | None]]
"""These are the pairs of optimizers (a, b) where the forward pass fed a's leaves into b's, as in a GAN."""


class BackwardCall(Struct, frozen=True):
    """These are the arguments and the circumstances of one outermost call of `backward()`."""

    outputs: Sequence[Any]
    keeps_graph: bool
    frame: FrameType
    is_compiled: bool
    is_limited: bool
    """This tells whether it was given `inputs`."""


@dataclass(slots=True)
class SiteState:
    """This is remembered of a `backward()` line, so that a pass like its last one need not work it out again."""

    due: SiteSchedule = field(default_factory=SiteSchedule)
    searches: int = 0
    """This counts its passes that have brought leaves without a name."""
    fresh: list[TrackedLeaf] = field(default_factory=list)
    """These are the leaves that were new in the latest pass that had any."""
    tracked: list[TrackedLeaf] | None = None
    leaves: Leaves = ()
    kinds: list[type] | None = None
    """These are the classes of the nodes in its latest graph."""
    risky: list[int] = field(default_factory=list)
    """These are the indices of the nodes whose derivative can be infinite."""
    first_layers: list[int] | None = None
    has_module_hooks: bool = False
    has_hook_nodes: bool = False
    has_escaped: bool = False
    """This tells whether hooks, or the compiler, may have taken its latest gradient."""
    owners: set[Optimizer | None] = field(default_factory=set)
    feeds: Feeds = frozenset()


class RunningPass(Struct, eq=False):
    """This is a backward pass, from just before it runs to just after."""

    number: ev.PassNumber
    call: BackwardCall
    state: SiteState
    loss: float | None
    """This is `None` where the loss is no scalar, or is still on its way from an accelerator."""
    shape: GraphShape
    graph: Graph
    group: LeafGroup
    old_grads: list[Tensor | None]
    """These are kept until the pass ends, so that no new gradient can have the `id` of an old one."""
    modes: list[bool | None] | None
    """This holds each leaf's `module.training`, where some module is in eval mode."""
    has_escaped: bool
    """This tells whether a hook or the compiler may have used its gradient where we could not see it."""
    culprit: nonfinite.Culprit | None = None
    probes: tuple[Any, ...] = ()
    """These probes have heard of its beginning."""
    reached: LeafGroup | None = None
    """Once it is over, these are the leaves that it added to, except those that were reported in mid-pass."""
    has_failed: bool = False
    waiting: dict[TrackedLeaf, Tensor] | None = None
    """Once anything reads a gradient in mid-pass, this has the leaves that the pass has not yet added to."""
    relayed: set[TrackedLeaf] | None = None
    """These are shards outside the graph, to which PyTorch hands their part of its gradient."""

    def unreached(self) -> dict[TrackedLeaf, Tensor]:
        if self.waiting is None:
            self.waiting = dict(self.group.items())
        return self.waiting


def modes_of(tracked: Sequence[TrackedLeaf]) -> list[bool | None] | None:
    """Give each leaf's `module.training`, or `None` where no leaf's module is in eval mode."""
    try:
        modes = list(map(mode_of, tracked))
    except ReferenceError:  # a leaf has outlived its module
        modes = [_mode(member) for member in tracked]
    return modes if False in modes else None


def _mode(tracked: TrackedLeaf) -> bool | None:
    try:
        return bool(tracked.module.training) if tracked.module is not NO_MODULE else None
    except ReferenceError:
        tracked.module = NO_MODULE
        return None


def cost_of_sampling(graph: Graph) -> int:
    """Estimate what sampling one step of this graph costs, counted in small leaves."""
    leaves = sum(_LEAVES_PER_LARGE_ONE if leaf.numel() > 8 * values.LARGE else 1 for leaf in graph.leaves)
    return leaves + len(graph.nodes) // _NODES_PER_LEAF


def feeds_of(graph: Graph, group: LeafGroup) -> Feeds:
    owners = list(dict.fromkeys(map(owner_of, group.tracked)))
    if not 1 < len(owners) <= _MOST_OWNERS:
        return frozenset()
    pairs = graph.feeds({id(tensor): owners.index(tracked.owner) for tracked, tensor in group.items()})
    return frozenset((owners[a], owners[b]) for a, b in pairs)

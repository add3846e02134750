"""This module holds what is known of a backward pass while it runs, and of its `backward()` line between passes.

`passes.py` fills both in, and hands the `RunningPass` to the *probes*, which are the slower measurements. A *leaf* is a
tensor that gets a `.grad`, and its *owner* is the optimizer that holds it, or `None`.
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
"""For a pass with more optimizers than this, `feeds_of` gives up."""
_NODES_PER_LEAF = 20
"""In `cost_of_sampling`, this many nodes cost as much as a small leaf."""
_LEAVES_PER_LARGE_ONE = 16
mode_of, owner_of = attrgetter("module.training"), attrgetter("owner")
Feeds = frozenset[tuple[Optimizer | None, Optimizer | None]]
"""These are the pairs of optimizers (a, b) where the forward pass fed a's leaves into b's, as in a GAN."""


class BackwardCall(Struct, frozen=True):
    """These are the arguments and the circumstances of one outermost call of `backward()`."""

    outputs: Sequence[Any]
    keeps_graph: bool
    """This is `retain_graph`."""
    frame: FrameType
    is_compiled: bool
    """This is true if the call comes from inside `torch.compile`."""
    has_inputs: bool
    """This is true if it was given `inputs`, so that other leaves of the graph get no gradient."""


@dataclass(slots=True)
class SiteState:
    """This is remembered of a `backward()` line, so that a pass like its last one need not work it out again."""

    schedule: SiteSchedule = field(default_factory=SiteSchedule)
    searches: int = 0
    """This counts its passes that have brought leaves without a name."""
    last_unnamed: list[TrackedLeaf] = field(default_factory=list)
    """These are the new leaves without a name of the latest pass that had any."""
    tracked: list[TrackedLeaf] | None = None
    """These are the leaves of its latest pass, or `None` before its first. `leaves` is the same as events carry it."""
    leaves: Leaves = ()
    kinds: list[type] | None = None
    """These are the classes of the nodes in its latest graph."""
    risky: list[int] = field(default_factory=list)
    """These are the indices of the nodes whose derivative can be infinite."""
    first_layers: list[int] | None = None
    """These are the indices of the nodes that may take the batch, or `None` until they are needed."""
    has_module_hooks: bool = False
    """This is true if a module of its model had a backward hook when they were last checked."""
    has_hook_nodes: bool = False
    """This is true if its graph has one of the nodes that PyTorch adds for a module's backward hook."""
    has_escaped: bool = False
    """This is true if hooks, or the compiler, may have taken its latest gradient."""
    owners: set[Optimizer | None] = field(default_factory=set)
    feeds: Feeds = frozenset()


class RunningPass(Struct, eq=False):
    """This is a backward pass, from just before it runs to just after."""

    number: ev.PassNumber
    call: BackwardCall
    state: SiteState
    shape: GraphShape
    """This is the graph as plain data, which may be kept after the pass. Its `site` is the `backward()` line."""
    graph: Graph
    group: LeafGroup
    """These are the graph's leaves, except those that another thread trains."""
    old_grads: list[Tensor | None]
    """These are kept until the pass ends, so that no new gradient can have the `id` of an old one."""
    loss: float | None = None
    """This is `None` where the loss is no scalar, or is still on its way from an accelerator."""
    modes: list[bool | None] | None = None
    """This is the result of `modes_of` for `group`, so it is `None` unless some module is in eval mode."""
    has_escaped: bool = False
    """This is true if a hook or the compiler may have used its gradient where we could not see it."""
    culprit: nonfinite.Culprit | None = None
    """This is the node that made the loss NaN or infinite, if one was found before the pass ran."""
    probes: tuple[Any, ...] = ()
    """These probes were active at its beginning, and so are called at its end too."""
    reached: LeafGroup | None = None
    """Once it is over, these are the leaves that it added to, except those that were reported in mid-pass."""
    has_failed: bool = False
    unreported: dict[TrackedLeaf, Tensor] | None = None
    """These are the leaves for which no `GradAdded` has been sent yet. It is `None`, which stands for all of `group`,
    unless something has used a gradient in mid-pass or a pass has run inside this one."""
    shards: set[TrackedLeaf] | None = None
    """These are FSDP's shards, which lie outside the graph, and are handed their gradient during the pass."""

    def unreported_leaves(self) -> dict[TrackedLeaf, Tensor]:
        """Return `unreported`, after filling it in if it was `None`."""
        if self.unreported is None:
            self.unreported = dict(self.group.items())
        return self.unreported


def modes_of(tracked: Sequence[TrackedLeaf]) -> list[bool | None] | None:
    """Return each leaf's `module.training`, with `None` for a leaf without a module. If no module is in eval mode,
    return `None` instead of the list."""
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
    """Estimate what the slow checks cost for one step of this graph, counted in small leaves. The schedule runs them on
    fewer of a costly model's first steps."""
    leaves = sum(_LEAVES_PER_LARGE_ONE if leaf.numel() > 8 * values.LARGE else 1 for leaf in graph.leaves)
    return leaves + len(graph.nodes) // _NODES_PER_LEAF


def feeds_of(graph: Graph, group: LeafGroup) -> Feeds:
    """Return which of the leaves' optimizers feed which. That is empty for a single optimizer."""
    owners = list(dict.fromkeys(map(owner_of, group.tracked)))
    if not 1 < len(owners) <= _MOST_OWNERS:
        return frozenset()
    pairs = graph.feeds({id(tensor): owners.index(tracked.owner) for tracked, tensor in group.items()})
    return frozenset((owners[a], owners[b]) for a, b in pairs)

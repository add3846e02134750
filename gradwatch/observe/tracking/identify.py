"""This module finds the names, modules and optimizers of the leaves that a backward pass reaches.

A *leaf* is a tensor to which backward gives a `.grad`. Reports call it by its name in the program, and some rules need
to know its module and its optimizer. Those are found by a *search* of the program's variables (`naming/names.py`),
which is slow, so this module decides when one is worth making. It also refreshes what the `SiteState` of the
`backward()` line remembers about those leaves.

`passes.py` calls it when a pass has other leaves than the last from its line, when the step is sampled for slow checks
or the modules are due for a check, and where there are new optimizers or several threads. An ordinary step skips it.
"""

from __future__ import annotations

from types import FrameType
from typing import TYPE_CHECKING, Any

from gradwatch.observe import private
from gradwatch.observe.graph import Graph
from gradwatch.observe.tracking.leaves import LeafGroup, TrackedLeaf, leaves_of, set_all
from gradwatch.observe.tracking.running import SiteState, feeds_of, owner_of

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_FIRST_SEARCHES = 5
"""The first this many passes of a line that bring unnamed leaves each get a search."""


def identify_leaves(
    observer: Observer, state: SiteState, graph: Graph, group: LeafGroup, frame: FrameType
) -> LeafGroup:
    """Identify the leaves `group` of the pass that `frame` runs, and return those that no other thread trains."""
    is_first_pass = state.tracked is None
    checks_modules = observer.schedule.sampled or state.schedule.checks_modules
    if group.tracked != state.tracked:
        state.tracked = group.tracked
        state.leaves = leaves_of(group.tracked)
    group = observer.claim(group)
    unnamed = [tracked for tracked in observer.registry.newcomers if not tracked.leaf.is_named]
    if observer.optimizers.unlisted:
        observer.optimizers.list_new(group, observer.is_scoped)

    # A new attribute may be a misspelt `requires_grad`, which the search finds. Asking a family also resets its count
    # of attributes, so the list makes sure that all are asked.
    has_new_attributes = checks_modules and any([family.has_new_attributes() for family in _families(group)])
    if is_first_pass or has_new_attributes or _needs_search(observer, state, unnamed):
        _search(observer, group, frame)
    elif unnamed and [new.leaf.shape for new in unnamed] == [old.leaf.shape for old in state.last_unnamed]:
        observer.names.inherit(unnamed, state.last_unnamed)  # the program makes the same tensors anew for each pass
    state.last_unnamed = unnamed or state.last_unnamed
    observer.registry.newcomers = []

    if checks_modules:
        observer.optimizers.list_again(group)
        families = _families(group)
        state.has_module_hooks = any(any(map(private.has_backward_hooks, family.living())) for family in families)
        set_all(families, "ok_at", observer.now())  # an attribute that is found later was set after this step
    owners = set(map(owner_of, group.tracked))
    if owners != state.owners or (observer.schedule.sampled and len(owners) > 1):
        state.owners = owners
        state.feeds = feeds_of(graph, group)
    return group


def _needs_search(observer: Observer, state: SiteState, unnamed: list[TrackedLeaf]) -> bool:
    """Return whether new leaves without a name call for a search, and count the pass if there are any.

    If each pass brings the same number of them, only the first few passes get a search, and then the 8th, 16th, etc.
    """
    if all(tracked.leaf.is_named for tracked in observer.registry.newcomers):
        return False
    state.searches += 1
    is_power_of_two = state.searches.bit_count() == 1
    return state.searches <= _FIRST_SEARCHES or is_power_of_two or len(unnamed) != len(state.last_unnamed)


def _search(observer: Observer, group: LeafGroup, frame: FrameType) -> None:
    """Search the program's variables for the new leaves' names, for `DistributedDataParallel` and for optimizers."""
    registry = observer.registry
    for modules in observer.names.find(frame, registry.living(registry.newcomers)).modules.values():
        observer.passes.replicas.notice(modules)
    if observer.optimizers.unlisted:  # the search has found optimizers that were made before gradwatch started
        observer.optimizers.list_new(group, observer.is_scoped)
        observer.names.find(frame, registry.living(registry.newcomers))  # they may hold further leaves


def _families(group: LeafGroup) -> set[Any]:
    """Return the leaves' families. A `Family` is an outermost module with all its submodules."""
    return {tracked.family for tracked in group.tracked} - {None}

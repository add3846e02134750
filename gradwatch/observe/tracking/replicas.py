"""This module works out whether `DistributedDataParallel` has averaged a backward pass's gradients over the ranks.

The rule `unsynced-grad` needs that. It is inferred from the wrapper's forward passes, which `hooks/calls.py` reports,
and never by talking to other ranks or comparing values. `passes.py` asks `unsynced` at the end of each pass.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradwatch.model.subjects import Leaf
from gradwatch.observe import private
from gradwatch.observe.tracking.leaves import LeafGroup, TrackedLeaf


@dataclass
class _Reducer:
    """This is what is remembered about one `DistributedDataParallel` wrapper."""

    wrapper: weakref.ref[DistributedDataParallel]
    reduced: set[int]
    """This holds the `id` of each parameter that was trainable when the wrapper was built. It is empty with a single
    rank, and where other code does the reducing, so that nothing is reported."""
    state: str = "bypassed"
    """This is "synced" if a forward pass outside `no_sync()` has gone through the wrapper since its last backward pass,
    "no_sync" if only passes inside `no_sync()` have, and "bypassed" if none has."""
    outside: set[TrackedLeaf] = field(default_factory=set)
    """These tensors are known not to belong to the wrapped module. They are kept so that it is not searched again."""


class Replicas:
    """This class knows the program's wrappers, by `id`."""

    def __init__(self) -> None:
        self.reducers: dict[int, _Reducer] = {}

    def notice(self, modules: Iterable[nn.Module]) -> None:
        """Begin to follow any of these modules that is a `DistributedDataParallel`."""
        for ddp in modules:
            reducer = self.reducers.get(id(ddp))
            if isinstance(ddp, DistributedDataParallel) and (reducer is None or reducer.wrapper() is not ddp):
                replicated = private.replicated_parameters(ddp) if ddp.process_group.size() > 1 else ()
                self.reducers[id(ddp)] = _Reducer(weakref.ref(ddp), {id(p) for p in replicated if p.requires_grad})

    def forward(self, ddp: DistributedDataParallel) -> None:
        """Note a forward pass through the wrapper, and whether it ran under `no_sync()`. One without gradients is
        ignored."""
        if torch.is_grad_enabled():
            self.notice([ddp])
            if (reducer := self.reducers[id(ddp)]).state != "synced":
                reducer.state = "synced" if ddp.require_backward_grad_sync else "no_sync"

    def unsynced(self, group: LeafGroup) -> dict[Leaf, str]:
        """Return those of a finished pass's tensors that were not averaged, each with the reason.

        That is "bypassed" or "no_sync" (see `_Reducer.state`), or "unknown" for a parameter that was added or unfrozen
        after the wrapper was built, or "outside" for one that is in no wrapper but shares an optimizer with a wrapped
        one. Each wrapper that the pass has reached is put back to "bypassed".
        """
        reasons: dict[Leaf, str] = {}
        reached = dict(zip(map(id, group.tensors), group.tracked))
        for wrapper_id, reducer in list(self.reducers.items()):
            if (ddp := reducer.wrapper()) is None:
                del self.reducers[wrapper_id]
                continue
            unsorted = {reached[key] for key in reached.keys() - reducer.reduced} - reducer.outside
            if unsorted and reducer.reduced:
                own = {id(p) for name, p in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore}
                reasons |= {tracked.leaf: "unknown" for tracked in unsorted if tracked.leaf.id in own}
                outside = {tracked for tracked in unsorted if tracked.leaf.id not in own}
                reducer.outside = outside | reducer.outside.intersection(group.tracked)
            if wrapped_ids := reached.keys() & reducer.reduced:
                if reducer.state != "synced":
                    reasons |= {reached[key].leaf: reducer.state for key in wrapped_ids}
                optimizers = {reached[key].owner for key in wrapped_ids} - {None}
                for tracked in reducer.outside:
                    key = tracked.leaf.id
                    is_beside = tracked.owner in optimizers and key in reached
                    if is_beside and not any(key in other.reduced for other in self.reducers.values()):
                        reasons[tracked.leaf] = "outside"
                reducer.state = "bypassed"
        return reasons

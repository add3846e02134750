"""This module tells whether `DistributedDataParallel` has averaged a pass's gradients over the ranks, for
`unsynced-grad`.

It infers that from the wrapper's forward passes, and never talks to other ranks or compares values.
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
    """This is "synced" or "no_sync" once a forward pass has gone through the wrapper since its last backward pass, and
    "bypassed" until then."""
    outside: set[TrackedLeaf] = field(default_factory=set)
    """These leaves are known not to be its module's."""


class Replicas:
    """This class knows the program's wrappers, by `id`."""

    def __init__(self) -> None:
        self.reducers: dict[int, _Reducer] = {}

    def notice(self, modules: Iterable[nn.Module]) -> None:
        """Begin to follow any of these modules that is a wrapper."""
        for ddp in modules:
            known = self.reducers.get(id(ddp))
            if isinstance(ddp, DistributedDataParallel) and (known is None or known.wrapper() is not ddp):
                replicated = private.replicated_parameters(ddp) if ddp.process_group.size() > 1 else ()
                self.reducers[id(ddp)] = _Reducer(weakref.ref(ddp), {id(p) for p in replicated if p.requires_grad})

    def forward(self, ddp: DistributedDataParallel) -> None:
        """Note a forward pass through the wrapper, and whether it ran under `no_sync()`."""
        if torch.is_grad_enabled():
            self.notice([ddp])
            if (reducer := self.reducers[id(ddp)]).state != "synced":
                reducer.state = "synced" if ddp.require_backward_grad_sync else "no_sync"

    def unsynced(self, group: LeafGroup) -> dict[Leaf, str]:
        """Give those of a finished pass's leaves that were not averaged, each with the reason.

        That is a wrapper's `state`, or "unknown" for a parameter that was added or unfrozen after it was built, or
        "outside" for one that shares an optimizer with its parameters and is in no wrapper.
        """
        reasons: dict[Leaf, str] = {}
        reached = dict(zip(map(id, group.tensors), group.tracked))
        for key, reducer in list(self.reducers.items()):
            if (ddp := reducer.wrapper()) is None:
                del self.reducers[key]
                continue
            others = {reached[key] for key in reached.keys() - reducer.reduced} - reducer.outside
            if others and reducer.reduced:
                own = {id(p) for name, p in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore}
                reasons |= {tracked.leaf: "unknown" for tracked in others if tracked.leaf.id in own}
                outside = {tracked for tracked in others if tracked.leaf.id not in own}
                reducer.outside = outside | reducer.outside.intersection(group.tracked)
            if shared := reached.keys() & reducer.reduced:
                if reducer.state != "synced":
                    reasons |= {reached[key].leaf: reducer.state for key in shared}
                owners = {reached[key].owner for key in shared} - {None}
                beside = (member for member in reducer.outside if member.owner in owners and member.leaf.id in reached)
                wrapped = [other.reduced for other in self.reducers.values()]
                reasons |= {
                    member.leaf: "outside" for member in beside if not any(member.leaf.id in keys for keys in wrapped)
                }
                reducer.state = "bypassed"
        return reasons

"""Whether `DistributedDataParallel` will reduce a pass's gradients. It never talks to other ranks."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradwatch.model.subjects import Leaf
from gradwatch.observe import private
from gradwatch.observe.registry import Held


@dataclass
class _Reducer:
    known: dict[int, bool]
    """For each parameter that the wrapper was built with, by `id`, whether it was trainable."""
    state: str = "bypassed"


class Replicas:
    def __init__(self) -> None:
        self.synced_forwards = 0
        """Since the last backward pass."""
        self._reducers: weakref.WeakKeyDictionary[DistributedDataParallel, _Reducer] = weakref.WeakKeyDictionary()

    def notice(self, modules: Iterable[nn.Module], state: str = "bypassed") -> None:
        for module in modules:
            if isinstance(module, DistributedDataParallel) and module not in self._reducers:
                known = {id(p): p.requires_grad for p in private.replicated_parameters(module)}
                self._reducers[module] = _Reducer(known if module.process_group.size() > 1 else {}, state)

    def forward(self, ddp: DistributedDataParallel) -> None:
        if torch.is_grad_enabled():
            if ddp not in self._reducers:
                self.notice([ddp])
            self.synced_forwards += ddp.require_backward_grad_sync
            if (reducer := self._reducers[ddp]).state != "synced":
                reducer.state = "synced" if ddp.require_backward_grad_sync else "no_sync"

    def unsynced(self, held: Held) -> dict[Leaf, str]:
        """Those of a finished pass's leaves that were not reduced, each with the reason."""
        reasons = {}
        leaves = {id(tensor): tracked.leaf for tracked, tensor in held.items()} if self._reducers else {}
        for ddp, reducer in list(self._reducers.items()):
            named = ddp.module.named_parameters() if reducer.known else ()
            reached = [id(p) for name, p in named if id(p) in leaves and name not in ddp.parameters_to_ignore]
            for key in reached:
                if not reducer.known.get(key):
                    reasons[leaves[key]] = "unknown"
                elif reducer.state != "synced":
                    reasons[leaves[key]] = reducer.state
            if reached:
                reducer.state = "bypassed"
        return reasons

    def assume_synced(self) -> None:
        """After a stretch of unobserved passes, which of them used up a forward pass is not known."""
        for reducer in self._reducers.values():
            reducer.state = "synced"

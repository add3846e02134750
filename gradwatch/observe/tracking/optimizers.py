"""This module is the observer's view of the program's optimizers.

Its functions read learning rates, options and state, without waiting for a device, except for `has_only_zeros`.
`Optimizers` keeps a record of each optimizer. It sends events that say which *leaves* (tensors that get a `.grad`) each
one holds, from which rules find for example a parameter that is in no optimizer. `steps.py` has an optimizer's tensors
listed at each step, and `identify.py` at a backward pass if the optimizer has not stepped yet.
"""

from __future__ import annotations

import math
import numbers
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradwatch.model import events as ev
from gradwatch.model.subjects import Leaves, Optimizer, Site
from gradwatch.observe import reading
from gradwatch.observe.tracking.leaves import LeafGroup, TrackedLeaf, leaves_of, set_all
from gradwatch.observe.tracking.registry import Registry


def listed_in(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Return the optimizer's tensors as it lists them, with any repeats. A wrapper that skips `__init__` may have no
    groups yet."""
    listed: list[Tensor] = []
    for group in getattr(optimizer, "param_groups", ()):
        listed += group["params"]
    return listed


def lr_of_each_tensor(optimizer: torch.optim.Optimizer) -> dict[int, float]:
    """Return the learning rate by the `id` of each tensor whose group has one."""
    lrs: dict[int, float] = {}
    for group in optimizer.param_groups:
        if (lr := as_number(group.get("lr"))) is not None:
            lrs.update(dict.fromkeys(map(id, group["params"]), lr))
    return lrs


def has_tensor_lr(optimizer: torch.optim.Optimizer) -> bool:
    return any(isinstance(group.get("lr"), Tensor) for group in optimizer.param_groups)


def as_number(value: object) -> float | None:
    """Return an option's value as a float, or `None` if it is no number or lives on an accelerator."""
    if isinstance(value, Tensor):
        return reading.scalar_at_hand(value)
    return float(value) if isinstance(value, numbers.Real) else None


def lrs_of(optimizer: torch.optim.Optimizer, key: str = "lr") -> list[float]:
    """Return the learning rate of each group, or an empty list if any cannot be read. `key` may be "initial_lr"."""
    lrs = []
    for group in optimizer.param_groups:
        lr = group.get(key)
        if type(lr) is not float:
            lr = as_number(lr)
        if lr is None:
            return []
        lrs.append(lr)
    return lrs


def lr_range(optimizer: torch.optim.Optimizer, key: str = "lr") -> tuple[float, float] | tuple[None, None]:
    """Return the highest and the lowest of the groups' learning rates, or `None` twice if any cannot be read.

    A NaN counts as the highest. `max` alone would hide it in every group but the first.
    """
    lrs = lrs_of(optimizer, key)
    if not lrs:
        return None, None
    if any(map(math.isnan, lrs)):
        return math.nan, min((lr for lr in lrs if not math.isnan(lr)), default=math.nan)
    return max(lrs), min(lrs)


def highest_lr(optimizer: torch.optim.Optimizer, key: str = "lr") -> float | None:
    """Return the highest of the groups' learning rates, or `None` if any cannot be read."""
    highest, _ = lr_range(optimizer, key)
    return highest


class Snapshot(NamedTuple):
    """This is as much of an optimizer as shows what a load or a new scheduler has changed."""

    lr: float | None
    """This is the highest among the groups, or `None` if any cannot be read."""
    initial_lr: float | None
    """This is, likewise, the highest `initial_lr`, which a scheduler adds to each group and multiplies."""
    states: int
    """It keeps state for this many tensors."""


def snapshot(*candidates: object) -> Snapshot | None:
    """Take a snapshot of the first of these that is an optimizer, or a scheduler that has one."""
    for candidate in candidates:
        optimizer = candidate
        if not isinstance(candidate, torch.optim.Optimizer):
            optimizer = getattr(candidate, "__dict__", {}).get("optimizer")
        if isinstance(optimizer, torch.optim.Optimizer) and hasattr(optimizer, "param_groups"):
            states = len(getattr(optimizer, "state", ()))
            return Snapshot(highest_lr(optimizer), highest_lr(optimizer, "initial_lr"), states)
    return None


def needs_state(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether the optimizer is known to keep something in `state` from one step to the next."""
    if isinstance(optimizer, torch.optim.SGD):
        return any(group.get("momentum") for group in optimizer.param_groups)
    return type(optimizer).__module__.startswith("torch.optim.")


def has_only_zeros(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether the state of the optimizer's first tensor is all zeros, apart from its count of steps."""
    state: dict[str, Any] = next(iter(optimizer.state.values()), {})
    return all(reading.are_zero([x for key, x in state.items() if isinstance(x, Tensor) and key != "step"]).value())


def option_tables(optimizer: torch.optim.Optimizer) -> tuple[Mapping[str, Any], Sequence[Mapping[str, Any]]]:
    """Return the optimizer's defaults and its groups, which must only be read."""
    return vars(optimizer).get("defaults") or {}, vars(optimizer).get("param_groups") or ()


def saved_size(table: dict[Any, Any]) -> int:
    """Count the tensors that an optimizer's `state_dict` is for. Any other dictionary, or one without state, gives
    0."""
    groups, state = dict.get(table, "param_groups"), dict.get(table, "state")
    if type(groups) is not list or not isinstance(state, dict) or not state:
        return 0
    listed = (group.get("params") for group in groups if type(group) is dict)
    return sum(len(indices) for indices in listed if type(indices) is list)


class TrackedOptimizer(weakref.ref[torch.optim.Optimizer]):
    """This is the observer's record of one optimizer. Calling it gives the optimizer, for as long as that lives."""

    key: int
    """This is the `id` that the optimizer had."""
    subject: Optimizer
    """This is the plain data that stands for the optimizer in events."""
    thread: int
    """This is the thread on which it was first seen."""
    is_builtin: bool
    """This is true for a class of `torch.optim`, which is known to apply exactly what `.grad` holds. Others may skip
    the update or repair the gradient."""
    tracked: list[TrackedLeaf]
    leaves: Leaves = ()
    """This is `tracked` as events carry it."""
    listing: tuple[list[int], int] | None = None
    """These are the `id`s of the tensors that it last listed, and the count of dead leaves then. While both stay the
    same, so do its tensors. With `None`, the tensors are looked up anew."""
    steps = 0
    """This counts its steps. A step that runs its closure three times counts as three."""
    is_primed = False
    """This is true if `torch.distributed.checkpoint` has made its state by a step on zero gradients, before a load."""
    has_unseen_writes = False
    """This is true once its gradients have been found to change with no rise in their version, as in shared memory."""
    measured_at = 0
    """This is the latest of its steps at which each tensor's gradient norm and change were measured."""
    skipped = 0
    """Its latest step passed over this many leaves without a gradient."""
    passes = 0
    """This many backward passes had begun by its latest step."""
    squares: reading.Pending[list[Any]] | None = None
    """These add up to the squared gradient norm of its latest step. It is `None` if there is none to compare with."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__


class Optimizers:
    """This class holds the records of all the living optimizers."""

    def __init__(self, emit: Callable[[ev.Event], None], registry: Registry) -> None:
        self.by_id: dict[int, TrackedOptimizer] = {}
        self.unlisted: dict[TrackedOptimizer, None] = {}
        """The tensors of these optimizers have not been listed yet."""
        self._emit = emit
        self._registry = registry
        self._death_notices: deque[TrackedOptimizer] = deque()

    def record_of(self, optimizer: torch.optim.Optimizer, made_at: Site | None = None) -> TrackedOptimizer:
        """Return the optimizer's record, making one if it is new. Any optimizers that have died are reported first.

        `made_at` is the line that is building it, if that is being seen.
        """
        while self._death_notices:
            dead = self._death_notices.popleft()
            self.by_id.pop(dead.key, None)
            self.unlisted.pop(dead, None)
            self._emit(ev.OptimizerDied(dead.subject))
        if (record := self.by_id.get(id(optimizer))) is None:
            record = self.by_id[id(optimizer)] = TrackedOptimizer(optimizer, self._death_notices.append)
            record.key = id(optimizer)
            record.thread = threading.get_ident()
            record.subject = Optimizer("", made_at)  # its name is found later
            record.subject.made_after = self._registry.count if made_at else 0
            record.subject.kind = type(optimizer).__name__
            record.is_builtin = type(optimizer).__module__.startswith("torch.optim.")
            record.tracked = []
            self.unlisted[record] = None
        return record

    def forget_members(self) -> None:
        """Have each optimizer's tensors listed and reported again, after a gap in what was observed."""
        self.by_id = {key: record for key, record in self.by_id.items() if record() is not None}
        for record in self.by_id.values():
            record.listing = record.squares = self.unlisted[record] = None

    def unwrapped(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        """Return the optimizer that a trainer's wrapper holds, or else the optimizer itself. Such a wrapper skips
        `__init__`, so it has no record."""
        record = self.by_id.get(id(optimizer))
        if record and record() is optimizer:
            return optimizer
        held = next((value for value in vars(optimizer).values() if isinstance(value, torch.optim.Optimizer)), None)
        return optimizer if held is None or held is optimizer else self.unwrapped(held)

    def members(self, record: TrackedOptimizer, optimizer: torch.optim.Optimizer) -> tuple[LeafGroup, bool]:
        """Return the optimizer's leaves without repeats, and whether they may have changed since the last call.

        If they really have, or this is the first call, the leaves get their `owner` and `OptimizerChanged` is sent.
        """
        listed: list[Tensor] = []  # as `listed_in` does, without the cost of a call on every step
        for param_group in getattr(optimizer, "param_groups", ()):
            listed += param_group["params"]
        registry = self._registry
        if registry.death_notices:
            registry.remove_dead()
        listing = list(map(id, listed)), registry.deaths
        if listing == record.listing:
            return LeafGroup(record.tracked, listed), False
        usable = [p for p in listed if isinstance(p, Tensor) and not nn.parameter.is_lazy(p) and p.is_leaf]
        group = registry.adopt(list(dict(zip(map(id, usable), usable)).values()))
        record.listing = listing if len(group.tracked) == len(listed) else None
        if group.tracked != record.tracked or record in self.unlisted:
            self._report_members(record, optimizer, group, usable)
        return group, True

    def _report_members(
        self, record: TrackedOptimizer, optimizer: torch.optim.Optimizer, group: LeafGroup, with_repeats: list[Tensor]
    ) -> None:
        set_all((tracked for tracked in record.tracked if tracked.owner is record.subject), "owner", None)
        set_all(group.tracked, "owner", record.subject)
        record.tracked, record.leaves = group.tracked, leaves_of(group.tracked)
        counts = Counter(map(id, with_repeats))
        repeated = tuple(self._registry.leaves[key].leaf for key, count in counts.items() if count > 1)
        has_empty_group = not all(param_group["params"] for param_group in getattr(optimizer, "param_groups", ()))
        _, tables = option_tables(optimizer)
        record.subject.has_decay = any(as_number(table.get("weight_decay")) for table in tables)
        record.subject.maximizes = any(table.get("maximize") is True for table in tables)
        self.unlisted.pop(record, None)
        self._emit(ev.OptimizerChanged(record.subject, record.leaves, repeated, has_empty_group))

    def list_new(self, reached: LeafGroup, is_scoped: bool) -> None:
        """List the tensors of the optimizers in `unlisted`, at a backward pass that has `reached` these leaves.

        An optimizer that holds none of them is left for later if it may be another thread's, or if only a part of the
        program is watched (`is_scoped`).
        """
        thread, reached_ids = threading.get_ident(), set(map(id, reached.tensors))
        for record in list(self.unlisted):
            if (optimizer := record()) is None:
                del self.unlisted[record]
                continue
            is_alone = threading.active_count() == 1 or (record.thread == thread and not self._registry.is_threaded)
            if (is_alone and not is_scoped) or not reached_ids.isdisjoint(map(id, listed_in(optimizer))):
                self.members(record, optimizer)

    def list_again(self, reached: LeafGroup) -> None:
        """List anew the tensors of these leaves' optimizers that have never stepped. A step lists its own."""
        waiting = {tracked.owner for tracked in reached.tracked if not tracked.is_stepped} - {None}
        if waiting:
            for record in list(self.by_id.values()):
                if record.subject in waiting and (optimizer := record()) is not None:
                    self.members(record, optimizer)

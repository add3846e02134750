"""This module is the observer's view of an optimizer: nothing else in `observe/` reads an optimizer's `param_groups`.

Its functions read learning rates, options and state. `Optimizers` keeps a record of each optimizer, and tells the
ledger which tensors it holds.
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
    """Give the optimizer's tensors as it lists them, with any repeats. A wrapper that skips `__init__` may have no
    groups yet."""
    listed: list[Tensor] = []
    for group in getattr(optimizer, "param_groups", ()):
        listed += group["params"]
    return listed


def lr_of_each_tensor(optimizer: torch.optim.Optimizer) -> dict[int, float]:
    """Give the learning rate by the `id` of each tensor whose group has one."""
    lrs: dict[int, float] = {}
    for group in optimizer.param_groups:
        if (lr := as_number(group.get("lr"))) is not None:
            lrs.update(dict.fromkeys(map(id, group["params"]), lr))
    return lrs


def has_tensor_lr(optimizer: torch.optim.Optimizer) -> bool:
    return any(isinstance(group.get("lr"), Tensor) for group in optimizer.param_groups)


def as_number(value: object) -> float | None:
    """Give an option's value as a float, or `None` if it is no number or lives on an accelerator."""
    if isinstance(value, Tensor):
        return reading.scalar_at_hand(value)
    return float(value) if isinstance(value, numbers.Real) else None


def lr_range(optimizer: torch.optim.Optimizer, key: str = "lr") -> tuple[float, float] | tuple[None, None]:
    """Give the highest and the lowest of its groups' learning rates, or `None` twice where one cannot be read."""
    highest, lowest = -math.inf, math.inf
    for group in optimizer.param_groups:
        if type(lr := group.get(key)) is not float and (lr := as_number(lr)) is None:
            return None, None
        if not lr <= highest:
            highest = lr
        if lr < lowest:
            lowest = lr
    return (highest, lowest) if optimizer.param_groups else (None, None)


def lrs_of(optimizer: torch.optim.Optimizer) -> list[float]:
    """Give the learning rate of each group, or none at all where one cannot be read."""
    lrs = []
    for group in optimizer.param_groups:
        if type(lr := group.get("lr")) is not float and (lr := as_number(lr)) is None:
            return []
        lrs.append(lr)
    return lrs


def highest_lr(optimizer: torch.optim.Optimizer, key: str = "lr") -> float | None:
    """Give the highest of its groups' learning rates."""
    return lr_range(optimizer, key)[0]


class Snapshot(NamedTuple):
    """This is as much of an optimizer as shows what a load or a new scheduler has changed."""

    lr: float | None
    initial_lr: float | None
    """This is the `initial_lr` that a scheduler multiplies."""
    states: int
    """It keeps state for this many tensors."""


def snapshot(*candidates: object) -> Snapshot | None:
    """Take a snapshot of the first of these that is an optimizer, or a scheduler that has one."""
    for candidate in candidates:
        optimizer = (
            candidate
            if isinstance(candidate, torch.optim.Optimizer)
            else getattr(candidate, "__dict__", {}).get("optimizer")
        )
        if isinstance(optimizer, torch.optim.Optimizer) and hasattr(optimizer, "param_groups"):
            states = len(getattr(optimizer, "state", ()))
            return Snapshot(highest_lr(optimizer), highest_lr(optimizer, "initial_lr"), states)
    return None


def needs_state(optimizer: torch.optim.Optimizer) -> bool:
    """Is it known to keep something in `state` from one step to the next?"""
    if isinstance(optimizer, torch.optim.SGD):
        return any(group.get("momentum") for group in optimizer.param_groups)
    return type(optimizer).__module__.startswith("torch.optim.")


def has_only_zeros(optimizer: torch.optim.Optimizer) -> bool:
    """Tell whether the state of the optimizer's first tensor is all zeros, counters aside."""
    state: dict[str, Any] = next(iter(optimizer.state.values()), {})
    return all(reading.are_zero([x for key, x in state.items() if isinstance(x, Tensor) and key != "step"]).value())


def option_tables(optimizer: torch.optim.Optimizer) -> tuple[Mapping[str, Any], Sequence[Mapping[str, Any]]]:
    """Give the optimizer's defaults and its groups, which must only be read."""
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
    subject: Optimizer
    thread: int
    is_pytorchs: bool
    """This tells whether it is known to apply exactly what `.grad` holds. Others may skip the update or repair the
    gradient."""
    tracked: list[TrackedLeaf]
    leaves: Leaves = ()
    listing: tuple[list[int], int] | None = None
    """These are the `id`s that it last listed, and the count of dead leaves then. While both stay the same, so do its
    tensors."""
    steps = 0
    """This counts the rounds of its steps, so a step that runs its closure three times counts as three."""
    is_primed = False
    """This tells whether its state was made by a step on zeros."""
    has_unseen_writes = False
    measured_at = 0
    """This is the latest of its steps whose sizes were measured."""
    skipped = 0
    """Its latest step passed over this many leaves without a gradient."""
    passes = 0
    """This many backward passes had begun by its latest step."""
    squares: reading.Pending[list[Any]] | None = None
    """This holds the numbers that its latest check for NaN gave."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__


class Optimizers:
    """This class holds the records of all the living optimizers."""

    def __init__(self, emit: Callable[[ev.Event], None], registry: Registry) -> None:
        self.by_id: dict[int, TrackedOptimizer] = {}
        self.unread: dict[TrackedOptimizer, None] = {}
        """The tensors of these optimizers have not been listed yet."""
        self._emit = emit
        self._registry = registry
        self._notices: deque[TrackedOptimizer] = deque()

    def record_of(self, optimizer: torch.optim.Optimizer, made_at: Site | None = None) -> TrackedOptimizer:
        """Give the optimizer's record, making one if it is new. Any that have died are reported first."""
        while self._notices:
            dead = self._notices.popleft()
            self.by_id.pop(dead.key, None)
            self.unread.pop(dead, None)
            self._emit(ev.OptimizerDied(dead.subject))
        if (record := self.by_id.get(id(optimizer))) is None:
            record = self.by_id[id(optimizer)] = TrackedOptimizer(optimizer, self._notices.append)
            record.key, record.subject, record.thread = id(optimizer), Optimizer("", made_at), threading.get_ident()
            record.subject.made_after = self._registry.count if made_at else 0
            record.subject.kind = type(optimizer).__name__
            record.is_pytorchs, record.tracked = type(optimizer).__module__.startswith("torch.optim."), []
            self.unread[record] = None
        return record

    def forget_members(self) -> None:
        """Have the ledger told again what each optimizer holds."""
        self.by_id = {key: record for key, record in self.by_id.items() if record() is not None}
        for record in self.by_id.values():
            record.listing = record.squares = self.unread[record] = None

    def unwrapped(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        """Give the optimizer that a trainer's wrapper holds, or else the optimizer itself. Such a wrapper skips
        `__init__`, so it has no record."""
        known = self.by_id.get(id(optimizer))
        inner = (value for value in vars(optimizer).values() if isinstance(value, torch.optim.Optimizer))
        held = None if known and known() is optimizer else next(inner, None)
        return optimizer if held is None or held is optimizer else self.unwrapped(held)

    def members(self, record: TrackedOptimizer, optimizer: torch.optim.Optimizer) -> tuple[LeafGroup, bool]:
        """Give the optimizer's leaves, and whether they may have changed, in which case the ledger is told."""
        listed: list[Tensor] = []
        for param_group in getattr(optimizer, "param_groups", ()):
            listed += param_group["params"]
        registry = self._registry
        if registry.notices:
            registry.read_notices()
        listing = list(map(id, listed)), registry.deaths
        if listing == record.listing:
            return LeafGroup(record.tracked, listed), False
        usable = [p for p in listed if isinstance(p, Tensor) and not nn.parameter.is_lazy(p) and p.is_leaf]
        group = registry.adopt(list(dict(zip(map(id, usable), usable)).values()))
        record.listing = listing if len(group.tracked) == len(listed) else None
        if group.tracked != record.tracked or record in self.unread:
            set_all((tracked for tracked in record.tracked if tracked.owner is record.subject), "owner", None)
            set_all(group.tracked, "owner", record.subject)
            record.tracked, record.leaves = group.tracked, leaves_of(group.tracked)
            repeated = tuple(registry.leaves[key].leaf for key, n in Counter(map(id, usable)).items() if n > 1)
            has_empty_group = not all(param_group["params"] for param_group in getattr(optimizer, "param_groups", ()))
            record.subject.has_decay = any(
                as_number(table.get("weight_decay")) for table in option_tables(optimizer)[1]
            )
            record.subject.maximizes = any(table.get("maximize") is True for table in option_tables(optimizer)[1])
            self.unread.pop(record, None)
            self._emit(ev.OptimizerChanged(record.subject, record.leaves, repeated, has_empty_group))
        return group, True

    def read_new(self, reached: LeafGroup, is_scoped: bool) -> None:
        """List the tensors of new optimizers. Where other threads or unwatched code run, only some are ours."""
        thread, ours = threading.get_ident(), set(map(id, reached.tensors))
        for record in list(self.unread):
            if (optimizer := record()) is None:
                del self.unread[record]
                continue
            is_alone = threading.active_count() == 1 or (record.thread == thread and not self._registry.is_threaded)
            if (is_alone and not is_scoped) or not ours.isdisjoint(map(id, listed_in(optimizer))):
                self.members(record, optimizer)

    def read_again(self, reached: LeafGroup) -> None:
        """List anew the tensors of these leaves' optimizers that have never stepped. A step lists its own."""
        waiting = {tracked.owner for tracked in reached.tracked if not tracked.is_stepped} - {None}
        if waiting:
            for record in list(self.by_id.values()):
                if record.subject in waiting and (optimizer := record()) is not None:
                    self.members(record, optimizer)

"""The leaves, optimizers and modules that one watch knows, and their names."""

from __future__ import annotations

import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from gradwatch.blame import inference
from gradwatch.model import events as ev
from gradwatch.model.subjects import FalseFlag, Leaf, Optimizer, Site
from gradwatch.observe import graph, names, private
from gradwatch.observe.private import Ref
from gradwatch.observe.sites import user_files
from gradwatch.observe.stamps import origin_of
from gradwatch.observe.tracking import Emit, Tracked

_MOST_HOLDERS = 8
Held = dict[Tracked, Tensor]
"""Leaves with their tensors, for the length of one call."""


class Note:
    """Where a parameter was registered or replaced, kept from before it has any gradient."""

    def __init__(self, ref: Ref) -> None:
        self.ref = ref
        self.made_at: Site | None = None
        self.replaced_at: Site | None = None


class Registry:
    def __init__(self, emit: Emit, given: Mapping[str, object]) -> None:
        self.leaves: dict[int, Tracked] = {}
        self.optimizers: dict[int, tuple[weakref.ref[torch.optim.Optimizer], Optimizer]] = {}
        self.modules: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        """Each with the number of its attributes, to notice a new one."""
        self.files: dict[str, None] = {}
        """The user's files that take part."""
        self.found = 0
        self.is_scoped = False
        self.is_threaded = False
        """Whether more than one thread has run a backward pass or a step."""
        self.given = given
        self._emit = emit
        self._notes: dict[int, Note] = {}
        # Weak references call back at any moment and on any thread, so they only leave a message here.
        self._dead: deque[Tracked | Optimizer] = deque()

    def find(self, tensor: Tensor) -> Tracked | None:
        tracked = self.leaves.get(id(tensor))
        return tracked if tracked and tracked.is_within_reach else None

    def living(self, tracked: Iterable[Tracked] | None = None) -> Held:
        everyone = [one for one in list(self.leaves.values() if tracked is None else tracked) if one.is_within_reach]
        return {one: tensor for one in everyone if (tensor := one.ref.tensor()) is not None and tensor.is_leaf}

    def bury(self) -> None:
        while self._dead:
            dead = self._dead.popleft()
            if isinstance(dead, Optimizer):
                dead.is_alive = False
            else:
                self._emit(ev.Died(dead.leaf))

    def adopt(self, tensors: Iterable[Tensor], closely: bool, fresh: Held) -> Held:
        """Start to track those that are new, and add them to `fresh`."""
        held = {}
        for tensor in tensors:
            if (tracked := self.leaves.get(id(tensor))) is None:
                tracked = self._track(tensor, closely)
                fresh[tracked] = tensor
            if tracked.is_within_reach:
                held[tracked] = tensor
        return held

    def claim(self, tensors: Iterable[Tensor]) -> bool:
        """This thread is training these. Tells whether another is too, in which case they are left alone for good."""
        thread, is_contested = threading.current_thread(), False
        for tracked in filter(None, (self.leaves.get(id(tensor)) for tensor in tensors)):
            if tracked.is_within_reach:
                tracked.thread = thread
            elif not tracked.is_shared:
                tracked.is_shared = is_contested = True
                self._emit(ev.Tapped((tracked.leaf,)))
        return is_contested

    def _track(self, tensor: Tensor, closely: bool) -> Tracked:
        shape, key = tuple(tensor.shape) if not tensor.is_nested else (), id(tensor)
        is_parameter = isinstance(tensor, nn.Parameter)
        name = f"<{'parameter' if is_parameter else 'tensor'} {'x'.join(map(str, shape)) or 'scalar'}>"
        leaf = Leaf(
            key, name, shape, tensor.numel(), str(tensor.dtype).removeprefix("torch."), is_parameter, self.found
        )
        self.found += 1
        if note := self._notes.get(key):
            leaf.made_at, leaf.replaced_at = note.made_at, note.replaced_at
        tracked = self.leaves[key] = Tracked(Ref(tensor, self._on_death(self.leaves, key)), leaf)
        tracked.note_value(tensor, closely)
        tracked.note_grad(tensor, closely)
        self._emit(ev.Found(leaf, tracked.digest))
        if tracked.grad is not None:
            self._emit(ev.Resynced(leaf, True, False, False))
        return tracked

    def _on_death(self, table: dict[int, Any], key: int) -> Callable[[object], None]:
        def forget(_: object) -> None:
            entry = table.pop(key, None)
            if isinstance(entry, Tracked | tuple):
                self._dead.append(entry[1] if isinstance(entry, tuple) else entry)

        private.hide_from_dynamo(forget.__code__, callees_too=True)
        return forget

    def note_on(self, parameter: Tensor) -> Note:
        if (key := id(parameter)) not in self._notes:
            self._notes[key] = Note(Ref(parameter, self._on_death(self._notes, key)))
        return self._notes[key]

    def replaced(self, parameters: Iterable[Tensor], site: Site | None) -> None:
        for parameter in parameters:
            self.note_on(parameter).replaced_at = site
            if tracked := self.find(parameter):
                tracked.leaf.replaced_at = site

    def record_of(self, optimizer: torch.optim.Optimizer, made_at: Site | None = None) -> Optimizer:
        if (key := id(optimizer)) not in self.optimizers:
            ref = weakref.ref(optimizer, self._on_death(self.optimizers, key))
            self.optimizers[key] = ref, Optimizer("", made_at, threading.get_ident())
        return self.optimizers[key][1]

    def living_optimizers(self) -> Iterator[torch.optim.Optimizer]:
        return (optimizer for ref, _ in list(self.optimizers.values()) if (optimizer := ref()) is not None)

    def members(self, optimizer: torch.optim.Optimizer, closely: bool, fresh: Held) -> Held:
        """The optimizer's leaves, with its record brought up to date."""
        record, listed = self.record_of(optimizer), parameters_of(optimizer)
        held = self.adopt(listed, closely, fresh)
        leaves = tuple(tracked.leaf for tracked in held)
        if leaves != record.leaves:
            for leaf in record.leaves:
                leaf.optimizers = [other for other in leaf.optimizers if other is not record]
            for leaf in leaves:
                leaf.optimizers = [*(other for other in leaf.optimizers[-_MOST_HOLDERS:] if other.is_alive), record]
            record.leaves = leaves
        counts = Counter(map(id, listed)) if len(listed) > len(held) else Counter()
        record.repeated = tuple(self.leaves[key].leaf for key, count in counts.items() if count > 1)
        return held

    def update_optimizers(self, reached: Held, closely: bool, fresh: Held) -> None:
        """Where other threads or unwatched code run, only the optimizers of the leaves at hand are ours."""
        is_alone = threading.active_count() == 1 and not self.is_scoped
        ours = set() if is_alone else set(map(id, reached.values()))
        for optimizer in self.living_optimizers():
            is_made_here = self.record_of(optimizer).thread == threading.get_ident() and not (
                self.is_threaded or self.is_scoped
            )
            if is_alone or is_made_here or not ours.isdisjoint(map(id, parameters_of(optimizer))):
                self.members(optimizer, closely, fresh)

    def has_new_attributes(self) -> bool:
        """Might a flag have been set on a module or a parameter since the last search?"""
        return any(_attribute_count(module) != count for module, count in list(self.modules.items()))

    def name(self, frames: Sequence[FrameType], fresh: Held) -> names.Survey:
        survey = names.survey(frames, self.given, list(fresh.values()))
        self.files |= dict.fromkeys(user_files(frames)) | survey.files
        for module in survey.modules:
            if type(module).__hash__ is object.__hash__:
                self.modules[module] = _attribute_count(module)
        for optimizer, name in survey.optimizers.values():
            record = self.record_of(optimizer)
            record.name = record.name or name
        flags: dict[tuple[str, str], FalseFlag | None] = {}
        for key, sighting in survey.tensors.items():
            if tracked := self.leaves.get(key):
                self._describe(tracked, sighting)
                if flag := sighting.flag:
                    kind = (flag.holder if flag.module is not None else "", flag.attribute)
                    flags[kind] = flags[kind] if kind in flags else self._false_flag(flag)
                    tracked.leaf.false_flag = flags[kind]
        if any(not tracked.leaf.is_named for tracked in fresh):
            self._name_by_results(survey)
        return survey

    def _describe(self, tracked: Tracked, sighting: names.Sighting) -> None:
        leaf = tracked.leaf
        if not leaf.is_named or (sighting.module is not None and tracked.module is None):
            leaf.name, leaf.is_named, leaf.derived = sighting.paths[0].name, True, None
            tracked.paths = [] if sighting.is_registered else sighting.paths
        if sighting.module is not None:
            tracked.module, leaf.module = weakref.ref(sighting.module), id(sighting.module)
            leaf.is_attribute, leaf.is_alternative, leaf.container = True, sighting.is_alternative, sighting.container

    def _false_flag(self, flag: names.Flag) -> FalseFlag | None:
        is_on_module = flag.module is not None
        if flag.module is not None and any(p.requires_grad == flag.value for p in flag.module.parameters()):
            return None  # the flag only records what was also done properly
        place = inference.flag_assignment(self.files, flag.holder, flag.attribute, flag.value, is_on_module)
        return place and FalseFlag(flag.holder, flag.attribute, flag.value, Site(*place), is_on_module)

    def _name_by_results(self, survey: names.Survey) -> None:
        """A leaf that no variable holds goes by the name of the first result made from it alone."""
        results = [sighting for sighting in survey.tensors.values() if sighting.tensor.grad_fn is not None]
        for sighting in sorted(results, key=lambda sighting: private.sequence_number(sighting.tensor.grad_fn)):
            leaf = graph.sole_leaf(sighting.tensor.grad_fn)
            tracked = None if leaf is None else self.find(leaf)
            if tracked and not tracked.leaf.is_named and tracked.leaf.size == sighting.tensor.numel():
                tracked.leaf.name, tracked.leaf.is_named = sighting.paths[0].name, True
                tracked.leaf.derived = origin_of(sighting.tensor.grad_fn)
                tracked.leaf.is_attribute = sighting.module is not None


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    groups = getattr(optimizer, "param_groups", ())
    listed = (p for group in groups for p in group["params"] if isinstance(p, Tensor))
    return [p for p in listed if not nn.parameter.is_lazy(p) and p.is_leaf]


def _attribute_count(module: nn.Module) -> int:
    return len(vars(module)) + sum(len(vars(p)) for p in private.members(module)[0].values() if p is not None)

"""This module names one thread's tensors and sketches their values, for `gradwatch run --record`.

A *sketch* is a short random projection of a tensor, which a record holds in its place. `thread_recorder.py` says when
to take one, and gets a `TensorEntry` with the tensor's name and the sketch of its weights. A parameter or buffer is
named by its path in a model, so this module also decides when to search the program's variables for models again.

A `TrackedLeaf` is gradwatch's handle on a leaf tensor, and a `LeafGroup` has those of one backward pass or optimizer
step.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from types import FrameType
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from gradwatch.observe.tracking.leaves import LeafGroup, TrackedLeaf
from gradwatch.records import format as fmt
from gradwatch.records.observe.calls import ModuleCall
from gradwatch.records.observe.models import Models
from gradwatch.records.observe.output import TensorEntry
from gradwatch.records.observe.sketches import Sketch, is_shard, sketch
from gradwatch.records.writer import storable

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

OUT_OF_MEMORY = "some tensors were left out for want of memory, which can look like a difference"
_EARLY_UPDATES = 32
"""The program's variables are searched for models at each of the first updates, and later only now and then."""
_UPDATES_BETWEEN_SEARCHES = 16


class TensorEntries:
    """`note` is called with a sentence for the record whenever a tensor has to be left out."""

    def __init__(self, observer: Observer, note: Callable[[str], None]) -> None:
        self.models = Models(observer.names.given)
        self._note = note
        self._is_main_thread = threading.current_thread() is threading.main_thread()
        self._last_search_at = -1
        self._searched_for: frozenset[TrackedLeaf] = frozenset()
        self._member_names: dict[int, str] | None = None
        """This caches the name of each of the models' parameters and buffers, by the tensor's `id`."""
        self._other_names: dict[TrackedLeaf, str] = {}
        """These are the names given in this update to leaves that no model holds."""
        self._other_names_in_use: set[str] = set()

    def search_if_due(self, updates: int, calls: list[ModuleCall], frame: FrameType, group: LeafGroup) -> None:
        """Search for models on schedule, or if `group` has a new parameter, or if a known module has been freed.

        `updates` counts the updates so far, and `calls` are the latest module calls.
        """
        parameters = frozenset(tracked for tracked, tensor in group.items() if isinstance(tensor, nn.Parameter))
        is_scheduled = updates < _EARLY_UPDATES or updates % _UPDATES_BETWEEN_SEARCHES == 0
        is_due = is_scheduled and self._last_search_at != updates
        if not is_due and parameters <= self._searched_for and not self.models.has_freed_module:
            return
        outermost = (call.module() for call in calls if not call.parent)
        called = {id(module): module for module in outermost if module is not None}
        self.models.find(frame, group.tensors, list(called.values()), only_used=not self._is_main_thread)
        self._last_search_at = updates
        self._member_names = None
        self._searched_for = parameters.union(tracked for tracked in self._searched_for if tracked.ref() is not None)

    def name(self, tracked: TrackedLeaf, tensor: Tensor) -> str:
        """Return a leaf's path in a model, or else its own name, with a suffix such as `#2` if that is taken."""
        if name := self._name_in_model(tensor):
            return name
        if tracked not in self._other_names:
            name = plain_name = storable(tracked.leaf.name)
            copies = 1
            while name in self._other_names_in_use:
                copies += 1
                name = f"{plain_name}#{copies}"
            self._other_names[tracked] = name
            self._other_names_in_use.add(name)
        return self._other_names[tracked]

    def _name_in_model(self, tensor: Tensor) -> str | None:
        if self._member_names is None:
            self._member_names = {key: member.name for key, member in self.models.members().items()}
        return self._member_names.get(id(tensor))

    def forget_name(self, tracked: TrackedLeaf) -> None:
        self._other_names_in_use.discard(self._other_names.pop(tracked, ""))

    def forget_all_names(self) -> None:
        """Begin a new update, in which a new tensor may take the name of one that it has replaced."""
        self._member_names = None
        self._other_names = {}
        self._other_names_in_use = set()

    def sketch(self, tensor: Tensor, like: Tensor | None = None) -> Sketch | None:
        """Return a sketch, or `None` if the tensor cannot be read. For a gradient, `like` is its parameter."""
        try:
            return sketch(tensor, like)
        except (MemoryError, torch.OutOfMemoryError):
            self._note(OUT_OF_MEMORY)
            return None

    def of_leaf(self, tracked: TrackedLeaf, tensor: Tensor) -> TensorEntry | None:
        """Return an entry with a leaf's present values, or `None` if they cannot be read."""
        is_parameter = self._name_in_model(tensor) or isinstance(tensor, nn.Parameter)
        entry = self._entry(self.name(tracked, tensor), tensor, "parameter" if is_parameter else "leaf")
        if entry is None and tensor.numel():
            self._note("some tensors could not be read, and were left out")
        return entry

    def of_models(self, buffers: Mapping[tuple[int, str], Sketch | None]) -> dict[str, TensorEntry]:
        """Return entries for all parameters and persistent buffers of the models, by name.

        `buffers` has sketches from before the forward pass, by the module's `id` and the buffer's name. They are used
        in place of the present values.
        """
        members = self.models.members()
        self._member_names = {key: member.name for key, member in members.items()}
        entries = (
            self._entry(member.name, member.tensor, member.kind, buffers.get(member.slot))
            for member in members.values()
        )
        return {entry.info.name: entry for entry in entries if entry}

    def _entry(
        self, name: str, tensor: Tensor, kind: fmt.TensorKind, weights: Sketch | None = None
    ) -> TensorEntry | None:
        if weights is None:
            weights = self.sketch(tensor)
        if weights is None:
            return None
        dtype = str(tensor.dtype).removeprefix("torch.")
        return TensorEntry(fmt.TensorInfo(name, tuple(tensor.shape), dtype, kind, is_shard(tensor)), weights)

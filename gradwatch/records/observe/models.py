"""This module holds the modules that a record covers, and the names of their tensors."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Literal, NamedTuple

from torch import Tensor, nn

from gradwatch.observe import private
from gradwatch.observe.naming import search
from gradwatch.observe.naming.sites import stack
from gradwatch.records.writer import storable


class Member(NamedTuple):
    name: str
    tensor: Tensor
    kind: Literal["parameter", "buffer"]
    slot: tuple[int, str]
    """This is the `id` of its module, and its attribute."""


def saved_buffers(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The others are caches, whose size may depend on the batches so far."""
    unsaved = private.unsaved_buffers(module)
    for name, buffer in list(private.members(module)[2].items()):
        if isinstance(buffer, Tensor) and name not in unsaved:
            yield name, buffer


class Models:
    """This holds every module that the program's variables lead to, whether or not an optimizer holds it. It keeps none
    alive."""

    def __init__(self, given: Mapping[str, object]) -> None:
        self._given = given
        self._modules: dict[int, tuple[weakref.ref[nn.Module], str]] = {}

    def find(self, frame: FrameType, wanted: Sequence[Tensor], called: list[nn.Module], only_used: bool) -> None:
        """`only_used` leaves out the models that this thread has not touched, which another may be training."""
        survey = search.survey(stack(frame), self._given, wanted, called)
        used = set(map(id, called)) | {id(held.module) for x in wanted if (held := survey.tensors.get(id(x)))}
        self._modules = {}
        roots: set[str] = set()
        for family in survey.modules.values():
            if only_used and used.isdisjoint(map(id, family)):
                continue
            root = survey.module_names[id(family[0])][1]
            unique = next(
                name for n in range(len(roots) + 1) if (name := root + (f"#{n + 1}" if n else "")) not in roots
            )
            roots.add(unique)
            for module in family:
                name = unique + survey.module_names[id(module)][1][len(root) :]
                self._modules[id(module)] = weakref.ref(module), storable(name)

    @property
    def has_lost_one(self) -> bool:
        return any(ref() is None for ref, _ in self._modules.values())

    def name_of(self, module: nn.Module | None) -> str | None:
        ref, name = self._modules.get(id(module), (None, None))
        return name if ref and ref() is module else None

    def members(self) -> dict[int, Member]:
        """By the tensor's `id`, so a tied weight comes once."""
        found: dict[int, Member] = {}
        for key, (ref, path) in self._modules.items():
            if (module := ref()) is None:
                continue
            for name, tensor in list(private.members(module)[0].items()):
                if isinstance(tensor, Tensor):
                    found.setdefault(id(tensor), Member(f"{path}.{name}", tensor, "parameter", (key, name)))
            for name, tensor in saved_buffers(module):
                found.setdefault(id(tensor), Member(f"{path}.{name}", tensor, "buffer", (key, name)))
        return found

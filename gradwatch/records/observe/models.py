"""This module finds the models whose parameters and buffers go into a record, and names their tensors.

It searches the program's variables, so it also finds a model that no optimizer holds, such as a teacher or an EMA. It
runs under `gradwatch run --record`, whose record `gradwatch compare` reads.
"""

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
    """A member is a parameter or a buffer of some model, with its full name."""

    name: str
    tensor: Tensor
    kind: Literal["parameter", "buffer"]
    slot: tuple[int, str]
    """This tells where it is registered: the `id` of its module, and its attribute's name there."""


def persistent_buffers(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield a module's own persistent buffers. The others are caches, whose size may depend on the batches so far."""
    unsaved = private.unsaved_buffers(module)
    buffers = private.own_buffers(module) or private.scripted_buffers(module)
    for name, buffer in list(buffers.items()):
        if isinstance(buffer, Tensor) and name not in unsaved:
            yield name, buffer


class Models:
    """The modules found by the latest search are kept weakly, with their names.

    `watched` has the objects that the user passed to `gradwatch.watch`, by name. They are searched too.
    """

    def __init__(self, watched: Mapping[str, object]) -> None:
        self._watched = watched
        self._modules: dict[int, tuple[weakref.ref[nn.Module], str]] = {}

    def find(self, frame: FrameType, wanted: Sequence[Tensor], called: list[nn.Module], only_used: bool) -> None:
        """Search the variables of the stack at `frame` for models, and replace those found earlier.

        The search widens to libraries' frames and the `called` modules while a `wanted` tensor is missing. `only_used`
        leaves out the models with no wanted tensor and no called module, which another thread may be training. Of two
        models with the same name, the second gets the suffix `#2`.
        """
        survey = search.survey(stack(frame), self._watched, wanted, called)
        holders = (survey.tensors.get(id(tensor)) for tensor in wanted)
        used = set(map(id, called)) | {id(holder.module) for holder in holders if holder}
        self._modules = {}
        roots: set[str] = set()
        for model_modules in survey.modules.values():
            if only_used and used.isdisjoint(map(id, model_modules)):
                continue
            _, root = survey.module_names[id(model_modules[0])]
            unique = root
            copies = 1
            while unique in roots:
                copies += 1
                unique = f"{root}#{copies}"
            roots.add(unique)
            for module in model_modules:
                _, path = survey.module_names[id(module)]
                name = unique + path[len(root) :]
                self._modules[id(module)] = weakref.ref(module), storable(name)

    @property
    def has_freed_module(self) -> bool:
        """Has any of the modules been freed since the search?"""
        return any(ref() is None for ref, _ in self._modules.values())

    def name_of(self, module: nn.Module | None) -> str | None:
        """Return a module's dotted name, or `None` if the latest search did not find it."""
        ref, name = self._modules.get(id(module), (None, None))
        return name if ref and ref() is module else None

    def members(self) -> dict[int, Member]:
        """Return all parameters and persistent buffers by the tensor's `id`, so that a tied weight comes once."""
        members: dict[int, Member] = {}
        for key, (ref, path) in self._modules.items():
            if (module := ref()) is None:
                continue
            for name, tensor in list(private.own_parameters(module).items()):
                if isinstance(tensor, Tensor):
                    members.setdefault(id(tensor), Member(f"{path}.{name}", tensor, "parameter", (key, name)))
            for name, tensor in persistent_buffers(module):
                members.setdefault(id(tensor), Member(f"{path}.{name}", tensor, "buffer", (key, name)))
        return members

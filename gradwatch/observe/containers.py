"""This module walks the nested lists, dicts and objects in which programs keep tensors, and runs none of their code.

It finds the tensors in a batch, a checkpoint, a module's arguments or a variable. The search for names has a walk of
its own, in `naming/search.py`.
"""

from __future__ import annotations

from collections import UserDict
from collections.abc import Iterable, Iterator
from itertools import islice
from types import ModuleType

from torch import Tensor, nn

_DEEPEST = 6
_NOT_CONTAINERS = (Tensor, nn.Module, type, ModuleType)


def items_of(value: object) -> Iterable[tuple[object, object]] | None:
    """Return the (key, member) pairs of a list, tuple or dict, or the attributes of any other object with a `__dict__`.

    A named tuple's keys are its fields. Tensors, modules, classes and objects without a `__dict__` give `None`.
    """
    kind = type(value)
    if issubclass(kind, (list, tuple)):
        members: Iterator[object] = list.__iter__(value) if issubclass(kind, list) else tuple.__iter__(value)  # type: ignore[arg-type]
        return zip(kind._fields, members) if hasattr(kind, "_fields") else enumerate(members)
    if issubclass(kind, dict):
        return dict.items(value)  # type: ignore[arg-type]
    if issubclass(kind, _NOT_CONTAINERS) or not kind.__dictoffset__:
        return None
    attributes = object.__getattribute__(value, "__dict__")
    return items_of(attributes.get("data")) if issubclass(kind, UserDict) else attributes.items()


def members_of(value: object, most: int | None = None) -> list[object]:
    """Return the first `most` members of a list, tuple or dict (all for `None`), or else the value itself in a list."""
    if not issubclass(type(value), list | tuple | dict):
        return [value]
    return [member for _, member in islice(items_of(value) or (), most)]


def tensors_in(value: object, most: int, path: tuple[object, ...] = ()) -> Iterator[tuple[tuple[object, ...], Tensor]]:
    """Yield each tensor with the keys that lead to it. It looks at the first `most` members of each container, down to
    `_DEEPEST` levels."""
    if issubclass(type(value), Tensor):
        yield path, value  # type: ignore[misc]
    elif len(path) < _DEEPEST and (items := items_of(value)):
        for _, (key, member) in zip(range(most), items):
            if type(member) is Tensor:  # saves a call in the common case
                yield (*path, key), member
            elif type(member) not in (str, int, float):
                yield from tensors_in(member, most, (*path, key))

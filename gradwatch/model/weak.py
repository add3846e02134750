"""This module holds a weak dictionary whose entries go away without running Python code.

Python drops an exception that is raised inside a weak reference's callback. So a Ctrl-C that arrived inside the
callback of a `WeakKeyDictionary` would never reach the program.
"""

from __future__ import annotations

import weakref
from typing import Any, Generic, TypeVar

_V = TypeVar("_V")


class WeakTable(Generic[_V]):
    """This maps objects to values, and keeps none of the objects alive."""

    def __init__(self) -> None:
        self._entries: dict[weakref.ref[Any], _V] = {}

    def get(self, key: object) -> _V | None:
        return self._entries.get(weakref.ref(key))

    def put(self, key: object, value: _V) -> _V:
        self._entries[weakref.ref(key, self._entries.pop)] = value
        return value

    def living_keys(self) -> list[object]:
        return [key for reference in list(self._entries) if (key := reference()) is not None]

    def clear(self) -> None:
        self._entries.clear()

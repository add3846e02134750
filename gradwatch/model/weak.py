"""This module holds a weak dictionary whose entries go away without running Python code.

Python drops an exception that is raised inside a weak reference's callback. So a Ctrl-C that arrived inside the
callback of a `WeakKeyDictionary` would never reach the program.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, MutableMapping
from typing import TypeVar

_K = TypeVar("_K")
_V = TypeVar("_V")


class WeakTable(MutableMapping[_K, _V]):
    """This maps objects to values, and keeps none of the objects alive."""

    def __init__(self) -> None:
        self._entries: dict[weakref.ref[_K], _V] = {}

    def __getitem__(self, key: _K) -> _V:
        return self._entries[weakref.ref(key)]

    def __setitem__(self, key: _K, value: _V) -> None:
        self._entries[weakref.ref(key, self._entries.pop)] = value

    def __delitem__(self, key: _K) -> None:
        del self._entries[weakref.ref(key)]

    def __iter__(self) -> Iterator[_K]:
        """Go through the keys that are alive now, and keep them so until the end."""
        return iter([key for reference in list(self._entries) if (key := reference()) is not None])

    def __len__(self) -> int:
        return len(self._entries)

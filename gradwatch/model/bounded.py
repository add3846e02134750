"""This module holds a dictionary of limited size, for caches and tables that would otherwise grow with a long run."""

from typing import TypeVar

_K = TypeVar("_K")
_V = TypeVar("_V")


class BoundedDict(dict[_K, _V]):
    """Once this dictionary is full, assigning to a new key removes the key that was inserted first.

    Only `d[key] = value` enforces the limit; `update` and `setdefault` do not. Looking up runs no Python code.
    """

    def __init__(self, most: int) -> None:
        super().__init__()
        self._most = most

    def __setitem__(self, key: _K, value: _V) -> None:
        if len(self) >= self._most and key not in self:
            del self[next(iter(self))]
        super().__setitem__(key, value)

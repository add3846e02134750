"""A `Path` is the way from a variable to an object, such as `tasks['a'].model`, and gives that object its name.

The search in `search.py` may find several paths to one object. `Routes` chooses between a loop's variable and the
container that the loop walks.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

_MOST_ROUTES = 4

Key = tuple[bool, Any]
"""This is one step into an object: whether it is an attribute, and its name or index."""


class Path(NamedTuple):
    """A path begins at a variable, whose `scope` is the `id` of a function's code or of a module's globals."""

    scope: int
    keys: tuple[Key, ...]

    @property
    def name(self) -> str:
        return "".join(f".{key}" if is_attribute else f"[{key!r}]" for is_attribute, key in self.keys)[1:]

    @property
    def identifier(self) -> str:
        """Give the last variable or attribute in the path."""
        return str(next(key for is_attribute, key in reversed(self.keys) if is_attribute))

    def to(self, is_attribute: bool, key: object) -> Path:
        return Path(self.scope, (*self.keys, (is_attribute, key)))


class Routes:
    """This holds the first few paths to each container that a search went through. The search followed only the
    first."""

    def __init__(self) -> None:
        self._by_id: dict[int, list[Path]] = {}
        self._by_first: dict[Path, list[Path]] = {}

    def add(self, key: int, path: Path) -> None:
        if len(paths := self._by_id.setdefault(key, [])) < _MOST_ROUTES:
            paths.append(path)
        if len(paths) == 2:
            self._by_first[paths[0]] = paths

    def in_containers(self, ranked: Sequence[tuple[Path, int]]) -> dict[int, Path]:
        """Give paths for the objects that are better named like the others in their container: `tasks['a']`, not
        `model`.

        `ranked` has the paths that were found, each with its object's `id`, and the shortest of an object first. In
        `[encoder, decoder]` each has a variable of its own, and keeps it.
        """
        best = {key: path for path, key in reversed(ranked)}
        kinds: dict[Hashable, dict[int, Path]] = {}
        for found, key in ranked:
            for path in self._ways_to(found):
                kinds.setdefault(_kind(path), {}).setdefault(key, path)
        named, chosen = Counter(map(_kind, best.values())), dict[int, Path]()
        for kind, members in kinds.items():
            if 2 * named[kind] >= len(members) > 1:
                for key, path in members.items():
                    if _count_indices(best[key]) < _count_indices(path):
                        chosen.setdefault(key, path)
        return chosen

    def _ways_to(self, path: Path) -> Iterator[Path]:
        """Give the path, and its variants through the other paths to each container along it."""
        yield path
        for length in range(1, len(path.keys)):
            for other in self._by_first.get(Path(path.scope, path.keys[:length]), ())[1:]:
                yield Path(other.scope, other.keys + path.keys[length:])


def _kind(path: Path) -> Hashable:
    """Give a key that is the same for all the items of one container."""
    return path.scope, tuple(key if is_attribute else None for is_attribute, key in path.keys)


def _count_indices(path: Path) -> int:
    return sum(not is_attribute for is_attribute, _ in path.keys)

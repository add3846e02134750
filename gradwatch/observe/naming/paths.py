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
"""This is one step into an object: `(True, name)` for a variable or an attribute, and `(False, key)` for an item."""


class Path(NamedTuple):
    """A path begins at a variable, whose `scope` is the `id` of a function's code or of a module's globals."""

    scope: int
    keys: tuple[Key, ...]

    @classmethod
    def of_variable(cls, scope: int, name: str) -> Path:
        return cls(scope, ((True, name),))

    @property
    def variable(self) -> str:
        """Return the name with which the path begins."""
        _, name = self.keys[0]
        return str(name)

    def attribute(self, name: str) -> Path:
        return Path(self.scope, (*self.keys, (True, name)))

    @property
    def name(self) -> str:
        return "".join(f".{key}" if is_attribute else f"[{key!r}]" for is_attribute, key in self.keys)[1:]

    @property
    def identifier(self) -> str:
        """Return the last variable or attribute in the path."""
        return str(next(key for is_attribute, key in reversed(self.keys) if is_attribute))

    def to(self, is_attribute: bool, key: object) -> Path:
        return Path(self.scope, (*self.keys, (is_attribute, key)))


class Routes:
    """This holds the first few paths to each container that a search went through. The search followed only the
    first."""

    def __init__(self) -> None:
        self._by_id: dict[int, list[Path]] = {}
        self._by_first: dict[Path, list[Path]] = {}
        """This has the same lists by their first path, for the containers that have several."""

    def add(self, container_id: int, path: Path) -> None:
        if len(paths := self._by_id.setdefault(container_id, [])) < _MOST_ROUTES:
            paths.append(path)
        if len(paths) == 2:
            self._by_first[paths[0]] = paths

    def in_containers(self, ranked: Sequence[tuple[Path, int]]) -> dict[int, Path]:
        """Return new paths, by `id`, for the objects that are better named like the others in their container.

        After `for model in tasks.values()`, the last task is best named `tasks['c']`, though `model` is shorter. That
        holds if at least half of the container's items are named through it anyway. In `[encoder, decoder]` each has a
        variable of its own, and keeps it.

        `ranked` has all the paths that were found, each with its object's `id`. An object's best path comes first.
        """
        best = {object_id: path for path, object_id in reversed(ranked)}
        items_by_pattern: dict[Hashable, dict[int, Path]] = {}
        for ranked_path, object_id in ranked:
            for path in self._ways_to(ranked_path):
                items_by_pattern.setdefault(_pattern(path), {}).setdefault(object_id, path)
        named_by_pattern = Counter(map(_pattern, best.values()))
        chosen: dict[int, Path] = {}
        for pattern, items in items_by_pattern.items():
            if len(items) > 1 and 2 * named_by_pattern[pattern] >= len(items):
                for object_id, path in items.items():
                    if _count_indices(best[object_id]) < _count_indices(path):
                        chosen.setdefault(object_id, path)
        return chosen

    def _ways_to(self, path: Path) -> Iterator[Path]:
        """Yield the path, and its variants through the other paths to each container along it."""
        yield path
        for length in range(1, len(path.keys)):
            for other in self._by_first.get(Path(path.scope, path.keys[:length]), ())[1:]:
                yield Path(other.scope, other.keys + path.keys[length:])


def _pattern(path: Path) -> Hashable:
    """Return the path with its indices blanked, which is the same for all the items of one container."""
    return path.scope, tuple(key if is_attribute else None for is_attribute, key in path.keys)


def _count_indices(path: Path) -> int:
    return sum(not is_attribute for is_attribute, _ in path.keys)

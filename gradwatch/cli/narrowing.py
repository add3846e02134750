"""This module has the two search algorithms of `compare --bisect`: one over commits, and one over subsets of hunks.

They know nothing of git or of runs. `bisection.py` gives each a function that tests a candidate.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import combinations
from math import comb
from typing import TypeVar

_T = TypeVar("_T")
_MOST_SUBSETS = 16
"""Each subset costs a run, so the subsets of one size are skipped if there are more of them than this. Those
of one item, and of all but one, are always tried."""


class Interval:
    """`good` is the index of the last version known to be good, and `bad` that of the first known to be bad."""

    def __init__(self, count: int) -> None:
        self.good, self.bad = 0, count - 1

    def narrow(self, is_bad: Callable[[int], bool | None]) -> None:
        """Halve it until only versions that cannot be judged, for which `is_bad` gives `None`, are left inside."""
        skipped: set[int] = set()
        while inside := [index for index in range(self.good + 1, self.bad) if index not in skipped]:
            index = inside[len(inside) // 2]
            if (verdict := is_bad(index)) is None:
                skipped.add(index)
            elif verdict:
                self.bad = index
            else:
                self.good = index


def smallest(items: Sequence[_T], is_enough: Callable[[frozenset[_T]], bool]) -> list[_T]:
    """Find a small subset of the items that is enough, given that all together are and the empty set is not.

    For `--bisect`, the items are hunks, and a subset is enough if applying it makes the runs differ.
    The last item of the shortest prefix that is enough must be needed, so each needed item takes one binary search.
    `is_enough` should remember its answers, since it may be asked about a subset twice.
    """
    needed: frozenset[_T] = frozenset()
    count = len(items)
    while count and not (needed and is_enough(needed)):
        if needed and is_enough(needed | {items[count - 1]}):  # the two halves of one edit are often neighbours
            needed |= {items[count - 1]}
            break
        low, high = 0, count
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if is_enough(needed.union(items[:middle])) else (middle, high)
        count = high - 1
        needed |= {items[count]}
    return _without_unneeded([item for item in items if item in needed], is_enough)


def _without_unneeded(items: list[_T], is_enough: Callable[[frozenset[_T]], bool]) -> list[_T]:
    """Drop the items that only need one another, such as the two ends of a renaming."""
    for size in range(1, len(items)):
        if 1 < size < len(items) - 1 and comb(len(items), size) > _MOST_SUBSETS:
            continue
        for subset in combinations(items, size):
            if is_enough(frozenset(subset)):
                return _without_unneeded(list(subset), is_enough)
    return items

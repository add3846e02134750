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
    """`good` is the index of the last version known to be good, and `bad` that of the first known to be bad.

    At the start these are the first and the last of `count` versions, which are not tested. A search that is
    stopped early leaves in them what it has found so far.
    """

    def __init__(self, count: int) -> None:
        self.good, self.bad = 0, count - 1

    def narrow(self, is_bad: Callable[[int], bool | None]) -> None:
        """Bisect until nothing is left between the two ends but versions for which `is_bad` returns `None`."""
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
    count = len(items)  # `needed` and the first `count` items are always enough together
    while count and not (needed and is_enough(needed)):
        if needed and is_enough(needed | {items[count - 1]}):  # the two halves of one edit are often neighbours
            needed |= {items[count - 1]}
            break
        low, high = 0, count  # with `needed`, a prefix of `high` items is enough, and one of `low` items is not
        while high - low > 1:
            middle = (low + high) // 2
            if is_enough(needed.union(items[:middle])):
                high = middle
            else:
                low = middle
        count = high - 1
        needed |= {items[count]}
    return _without_unneeded([item for item in items if item in needed], is_enough)


def _without_unneeded(items: list[_T], is_enough: Callable[[frozenset[_T]], bool]) -> list[_T]:
    """Return a smaller subset that is still enough, if one is found, or else all the items.

    This drops items that are needed only by one another, such as the two hunks of a renaming.
    """
    for size in range(1, len(items)):
        if 1 < size < len(items) - 1 and comb(len(items), size) > _MOST_SUBSETS:
            continue
        for subset in combinations(items, size):
            if is_enough(frozenset(subset)):
                return _without_unneeded(list(subset), is_enough)
    return items

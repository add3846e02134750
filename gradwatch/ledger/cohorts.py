"""This module keeps track of which cohort each leaf tensor is in, and splits cohorts when their members differ.

A *cohort* is a set of tensors to which the same backward passes, clears and updates have happened. One record serves
them all, so the work for each step does not grow with the number of parameters. Cohorts are split and never joined.

The ledger calls `Cohorts.exactly` for nearly every event, to turn the event's leaves into the records that it must
change. `Cohorts` also keeps the latest freed cohorts, so that the rules can still judge them, and counts the tensors
for the report.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain

from gradwatch.ledger.records import Cohort
from gradwatch.model.subjects import Leaf, Leaves

MOST_DEAD = 512
"""This many freed cohorts of each of the two kinds are kept, and this many names of freed inputs."""
_CACHE_ROOM = 256
_CACHE_ROOM_PER_LEAF = 16
_CACHE_ENTRY_COST = 16
"""The cache of `exactly` has a fixed room, plus some for each living leaf, and is emptied when that is used up. An
entry takes one unit for each of its leaves, plus this cost."""


class Cohorts:
    """This holds all the living cohorts, and the latest of those whose tensors have been freed."""

    def __init__(self) -> None:
        self.of_leaf: dict[Leaf, Cohort] = {}
        self.living: dict[Cohort, None] = {}
        self._dead: deque[Cohort] = deque(maxlen=MOST_DEAD)
        self._dead_untrained: deque[Cohort] = deque(maxlen=MOST_DEAD)
        """Weights that died without any update are kept apart, so that short-lived inputs cannot push them out."""
        self._leaf_count = 0
        """This counts all the leaves seen, less the freed ones that looked like inputs."""
        self._cache: dict[int, tuple[Leaves, list[Cohort]]] = {}
        """This holds what `exactly` gave, by the `id` of its argument. The observer sends the same tuple on every step.
        Each entry keeps its tuple alive, so that the `id` is not reused.
        """
        self._cache_size = 0
        self._input_names: set[str] = set()
        """These are the names of freed leaves that looked like inputs. A living one with such a name is taken for the
        next input."""

    @property
    def tensor_count(self) -> int:
        """Count the tensors seen, except inputs that require a gradient for one pass, and FSDP's gathered copies."""
        candidates = (leaf for cohort in self.living for leaf in _one_pass_leaves(cohort))
        living_inputs = sum(leaf.name in self._input_names or not leaf.is_named for leaf in candidates)
        return self._leaf_count - living_inputs - sum(leaf.is_gathered for leaf in self.of_leaf)

    def __iter__(self) -> Iterator[Cohort]:
        """Return the living cohorts, and the latest of the dead."""
        return chain(self.living, self._dead_untrained, self._dead)

    def add_new(self, leaves: Leaves) -> None:
        """Put leaves that have never been seen into a cohort of their own."""
        self.add(Cohort(dict.fromkeys(leaves)))
        self._leaf_count += len(leaves)

    def add(self, cohort: Cohort) -> Cohort:
        self.living[cohort] = None
        self.of_leaf.update(dict.fromkeys(cohort.leaves, cohort))
        return cohort

    def remove(self, cohort: Cohort) -> None:
        """Move a cohort whose tensors have been freed to the dead ones."""
        cohort.is_alive = False
        self._cache.clear()
        del self.living[cohort]
        for leaf in cohort.leaves:
            del self.of_leaf[leaf]
        for leaf in _one_pass_leaves(cohort):
            self._leaf_count -= 1
            if len(self._input_names) < MOST_DEAD:
                self._input_names.add(leaf.name)
        is_weight = cohort.counts.backwards > 2 or any(leaf.is_parameter for leaf in cohort.leaves)
        (self._dead_untrained if is_weight and not cohort.counts.updates else self._dead).append(cohort)

    def rebuild(self, leaves: Leaves) -> None:
        """Make these the living leaves, each in one cohort. An interrupt may have left a split half done."""
        missing = dict.fromkeys(leaves)
        cohorts = list(self.living)
        self.of_leaf, self.living, self._cache = {}, {}, {}
        for cohort in cohorts:
            cohort.leaves = {leaf: missing.pop(leaf) for leaf in cohort.leaves if leaf in missing}
        for cohort in (*cohorts, Cohort(missing)):
            if cohort.leaves:
                self.add(cohort)

    def containing(self, leaves: Iterable[Leaf]) -> list[Cohort]:
        """Return the living cohorts that hold any of these leaves, without splitting them."""
        return list(dict.fromkeys(filter(None, map(self.of_leaf.get, leaves))))

    def exactly(self, leaves: Leaves) -> list[Cohort]:
        """Return cohorts that hold these living leaves and no others, splitting any that holds more.

        As long as nothing splits, no Python code runs for each leaf. The caller must not change the list.
        """
        if cached := self._cache.get(id(leaves)):
            _, cohorts = cached
            return cohorts
        touched: list[Cohort] = list(dict.fromkeys(map(self.of_leaf.__getitem__, leaves)))
        size = 0
        for cohort in touched:
            size += len(cohort.leaves)
        if size == len(leaves):  # these cohorts hold no other leaves
            self._cache_size += size + _CACHE_ENTRY_COST
            if self._cache_size > _CACHE_ROOM + _CACHE_ROOM_PER_LEAF * len(self.of_leaf):
                self._cache, self._cache_size = {}, 0
            self._cache[id(leaves)] = leaves, touched
            return touched
        parts: dict[Cohort, dict[Leaf, None]] = {cohort: {} for cohort in touched}
        for leaf in leaves:
            parts[self.of_leaf[leaf]][leaf] = None
        return [whole if len(part) == len(whole.leaves) else self._split(whole, part) for whole, part in parts.items()]

    def _split(self, whole: Cohort, leaves: dict[Leaf, None]) -> Cohort:
        """Move some of a cohort's leaves into a new cohort, and give that."""
        self._cache.clear()
        for leaf in leaves:
            del whole.leaves[leaf]
        return self.add(whole.copy_for(leaves))


def _one_pass_leaves(cohort: Cohort) -> list[Leaf]:
    """Return the leaves that look like inputs: no parameters, in no optimizer, never updated, and with at most one
    pass."""
    if cohort.counts.backwards > 1 or cohort.counts.updates or cohort.optimizers:
        return []
    return [leaf for leaf in cohort.leaves if not leaf.is_parameter]

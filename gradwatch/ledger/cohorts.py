"""Which cohort each leaf is in."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain

from gradwatch.ledger.records import Cohort
from gradwatch.model.subjects import Leaf, Leaves

MOST_DEAD = 512
_MOST_REMEMBERED = 256


class Cohorts:
    def __init__(self) -> None:
        self.of_leaf: dict[Leaf, Cohort] = {}
        self.living: dict[Cohort, None] = {}
        self._dead: deque[Cohort] = deque(maxlen=MOST_DEAD)
        self._dead_unused: deque[Cohort] = deque(maxlen=MOST_DEAD)
        self._found = 0
        self._answers: dict[int, tuple[Leaves, list[Cohort]]] = {}
        """What `exactly` gave, by the `id` of the leaves. The observer sends the same tuple on step after step."""
        self._remembered = 0
        self._activations: set[str] = set()
        """The names of leaves that lived for one pass and were never updated."""

    @property
    def tensor_count(self) -> int:
        """Count the tensors, except activations, which are leaves for one pass, and the gathered copies of shards."""
        living = (leaf for cohort in self.living for leaf in _activations(cohort))
        passing = sum(leaf.name in self._activations or not leaf.is_named for leaf in living)
        return self._found - passing - sum(leaf.is_gathered for leaf in self.of_leaf)

    def __iter__(self) -> Iterator[Cohort]:
        """Give the living cohorts, and the latest of the dead."""
        return chain(self.living, self._dead_unused, self._dead)

    def add_new(self, leaves: Leaves) -> None:
        self.add(Cohort(dict.fromkeys(leaves)))
        self._found += len(leaves)

    def add(self, cohort: Cohort) -> Cohort:
        self.living[cohort] = None
        self.of_leaf.update(dict.fromkeys(cohort.leaves, cohort))
        return cohort

    def remove(self, cohort: Cohort) -> None:
        cohort.is_alive = False
        self._answers.clear()
        del self.living[cohort]
        for leaf in cohort.leaves:
            del self.of_leaf[leaf]
        for leaf in _activations(cohort):
            self._found -= 1
            if len(self._activations) < MOST_DEAD:
                self._activations.add(leaf.name)
        is_weight = cohort.backwards > 2 or any(leaf.is_parameter for leaf in cohort.leaves)
        (self._dead_unused if is_weight and not cohort.updates else self._dead).append(cohort)

    def rebuild(self, leaves: Leaves) -> None:
        """Have exactly these leaves, each in one cohort, whatever was half done."""
        missing, cohorts = dict.fromkeys(leaves), list(self.living)
        self.of_leaf, self.living, self._answers = {}, {}, {}
        for cohort in cohorts:
            cohort.leaves = {leaf: missing.pop(leaf) for leaf in cohort.leaves if leaf in missing}
        for cohort in (*cohorts, Cohort(missing)):
            if cohort.leaves:
                self.add(cohort)

    def containing(self, leaves: Iterable[Leaf]) -> list[Cohort]:
        return list(dict.fromkeys(filter(None, map(self.of_leaf.get, leaves))))

    def exactly(self, leaves: Leaves) -> list[Cohort]:
        """Give cohorts that hold these living leaves and no others, split off where need be.

        As long as nothing splits, the work for each leaf runs in C. The list is not to be changed.
        """
        if answer := self._answers.get(id(leaves)):
            return answer[1]
        found: list[Cohort] = list({}.fromkeys(map(self.of_leaf.__getitem__, leaves)))
        size = 0
        for cohort in found:
            size += len(cohort.leaves)
        if size == len(leaves):
            self._remembered += size + 16
            if self._remembered > _MOST_REMEMBERED + 16 * len(self.of_leaf):
                self._answers, self._remembered = {}, 0
            self._answers[id(leaves)] = leaves, found
            return found
        parts: dict[Cohort, dict[Leaf, None]] = {cohort: {} for cohort in found}
        for leaf in leaves:
            parts[self.of_leaf[leaf]][leaf] = None
        return [whole if len(part) == len(whole.leaves) else self._split(whole, part) for whole, part in parts.items()]

    def _split(self, whole: Cohort, leaves: dict[Leaf, None]) -> Cohort:
        self._answers.clear()
        part = copy.copy(whole)
        part.leaves, part.history = leaves, whole.history.copy()
        for leaf in leaves:
            del whole.leaves[leaf]
        return self.add(part)


def _activations(cohort: Cohort) -> list[Leaf]:
    is_passing = cohort.backwards < 2 and not (cohort.updates or cohort.optimizers)
    return [leaf for leaf in cohort.leaves if not leaf.is_parameter] if is_passing else []

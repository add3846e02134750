"""This module answers the questions about the ledger that several rules ask."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from itertools import chain
from typing import NamedTuple, TypeVar

from gradwatch.ledger.records import BackwardSite, Cohort, OptimizerRecord, Pass
from gradwatch.ledger.view import LedgerView
from gradwatch.model.labels import counted
from gradwatch.model.subjects import Leaf
from gradwatch.rules.engine.rule import Draft, Rule

_K = TypeVar("_K", bound=Hashable)
_T = TypeVar("_T")


class Unclaimed(NamedTuple):
    leaf: Leaf
    cohort: Cohort
    backward: Pass
    """This is the latest pass that reached it."""


def leaves_in(cohorts: Iterable[Cohort]) -> Iterator[Leaf]:
    return chain.from_iterable(cohort.leaves for cohort in cohorts)


def first_leaf(cohort: Cohort) -> Leaf:
    return min(cohort.leaves, key=lambda leaf: leaf.order)


def grouped(items: Iterable[_T], key: Callable[[_T], _K]) -> dict[_K, list[_T]]:
    groups: dict[_K, list[_T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def trainable(ledger: LedgerView, optimizer: OptimizerRecord) -> list[Leaf]:
    """Give the optimizer's leaves that are not frozen."""
    return [leaf for leaf in optimizer.leaves if not ((cohort := ledger.cohort_of(leaf)) and cohort.is_frozen)]


def passes_for(ledger: LedgerView, steps: int) -> int:
    """Give the number of backward passes that the run has needed for so many steps of the latest model."""
    return steps * math.ceil(ledger.backwards / max(ledger.step, 1))


def unclaimed(ledger: LedgerView) -> Iterator[Unclaimed]:
    """Give the leaves that get gradients which nothing uses and no optimizer could."""
    for cohort in ledger.cohorts():
        backward = cohort.latest.backward
        if backward and not (cohort.counts.updates or cohort.counts.moves or cohort.optimizers or cohort.is_evaluating):
            is_routine = cohort.latest.read and (
                cohort.latest.read.place in backward.source.routine_reads or backward.precedes_unrelated_step
            )
            for leaf in sorted(cohort.leaves, key=lambda leaf: leaf.order):
                if not (cohort.counts.reads or cohort.counts.writes) or (is_routine and leaf.is_parameter):
                    yield Unclaimed(leaf, cohort, backward)


def read_in_vain(ledger: LedgerView, leaves: Collection[Leaf]) -> list[Cohort]:
    """The cohorts of those of the leaves whose gradient the program reads again and again, though they never change."""
    unchanged = (
        cohort
        for cohort in ledger.cohorts()
        if cohort.counts.reads > 1 and not cohort.counts.moves and not cohort.counts.updates
    )
    return [cohort for cohort in unchanged if not cohort.leaves.keys().isdisjoint(leaves)]


def is_fatal_or_stops_training(rule: Rule, draft: Draft) -> bool:
    """Tell whether one of autograd's errors has ended the program, or its training. A program that catches it, and
    trains all the same, expected it."""
    trained = {leaf.name for leaf in leaves_in(cohort for cohort in rule.ledger.cohorts() if cohort.counts.updates)}
    named = {leaf.name for leaf in draft.related}.intersection(draft.names)
    return draft.severity != "note" or not (named & trained if named else trained)


def trains_modules(source: BackwardSite) -> bool:
    return any(leaf.is_attribute for leaf in source.trained)


def looks_like_a_weight(leaf: Leaf, backward: Pass) -> bool:
    """Data may require a gradient too. A weight belongs to a module, or does not feed the trained ones."""
    source = backward.source
    if leaf.is_attribute:
        return trains_modules(source)  # otherwise an input is being optimized through a fixed network
    if leaf.is_parameter or leaf.size == 1:
        return True
    if not trains_modules(source):
        return any(leaf.size <= trained.size for trained in source.trained)
    return not any(upstream is None for upstream, _ in backward.began.feeds)


def unmoved(leaves: Iterable[Leaf], ledger: LedgerView, steps: int) -> str:
    """Evidence for leaves that no update has reached."""
    chosen = set(leaves)
    everyone = chosen.union(leaves_in(cohort for cohort in ledger.cohorts() if cohort.counts.updates))
    share = sum(leaf.size for leaf in chosen) / max(sum(leaf.size for leaf in everyone), 1)
    subject = f"{len(chosen)} of {counted(len(everyone), 'tensor')} ({percent(share)} of the weights)"
    return f"{subject} got no update in {counted(steps, 'step')}"


def percent(share: float) -> str:
    return "under 1%" if 0 < share < 0.005 else f"{share:.0%}"

"""This module holds the questions about the ledger, and the small helpers, that several rules share.

A *leaf* is a tensor that backward gives a `.grad`, and a *cohort* a set of leaves with one history; see
`ledger/__init__.py`. A *draft* is a finding in the making; see `rules/engine/rule.py`.
"""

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
    """This is a leaf that gets gradients, is in no optimizer, and is never updated."""

    leaf: Leaf
    cohort: Cohort
    backward: Pass
    """This is the latest pass that reached it."""


def leaves_in(cohorts: Iterable[Cohort]) -> Iterator[Leaf]:
    return chain.from_iterable(cohort.leaves for cohort in cohorts)


def first_leaf(cohort: Cohort) -> Leaf:
    """Give the cohort's leaf that comes first in its model's order."""
    return min(cohort.leaves, key=lambda leaf: leaf.order)


def grouped(items: Iterable[_T], key: Callable[[_T], _K]) -> dict[_K, list[_T]]:
    """Sort the items into lists by their key, keeping their order."""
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
    """Give the leaves whose gradients nothing uses, and that no optimizer holds. Those in eval mode are left out."""
    for cohort in ledger.cohorts():
        backward, counts, read = cohort.latest.backward, cohort.counts, cohort.latest.read
        if not backward or counts.updates or counts.moves or cohort.optimizers or cohort.is_evaluating:
            continue
        # A line that logs or clips all the parameters' gradients reads this one too, and that is no use of it.
        is_only_logged = read and (read.file_line in backward.source.routine_reads or backward.precedes_unrelated_step)
        for leaf in sorted(cohort.leaves, key=lambda leaf: leaf.order):
            if not (counts.reads or counts.writes) or (is_only_logged and leaf.is_parameter):
                yield Unclaimed(leaf, cohort, backward)


def read_in_vain(ledger: LedgerView, leaves: Collection[Leaf]) -> list[Cohort]:
    """Give the cohorts of those leaves whose gradient the program reads again and again, though they never change."""
    unchanged = (
        cohort
        for cohort in ledger.cohorts()
        if cohort.counts.reads > 1 and not cohort.counts.moves and not cohort.counts.updates
    )
    return [cohort for cohort in unchanged if not cohort.leaves.keys().isdisjoint(leaves)]


def is_fatal_or_stops_training(rule: Rule, draft: Draft) -> bool:
    """Tell whether an error from autograd has ended the program, or kept its tensors from training.

    The rules about such errors use this as their `is_standing`. They make the draft a note if the program caught the
    error, and that is reported only if the tensors never train: otherwise the program expected it.
    """
    trained = {leaf.name for leaf in leaves_in(cohort for cohort in rule.ledger.cohorts() if cohort.counts.updates)}
    named = {leaf.name for leaf in draft.related}.intersection(draft.names)
    return draft.severity != "note" or not (named & trained if named else trained)


def trains_modules(source: BackwardSite) -> bool:
    """Tell whether this `backward()` call trains a module's tensors, and not only free ones such as an input."""
    return any(leaf.is_attribute for leaf in source.trained)


def looks_like_a_weight(leaf: Leaf, backward: Pass) -> bool:
    """Tell whether a leaf that is never updated was likely meant to be trained, or is data that requires a gradient."""
    source = backward.source
    if leaf.is_attribute:
        return trains_modules(source)  # otherwise an input is being optimized through a fixed network
    if leaf.is_parameter or leaf.size == 1:
        return True
    if not trains_modules(source):
        return any(leaf.size <= trained.size for trained in source.trained)
    # An input is fed into the trained layers, and a weight is not.
    return not any(upstream is None for upstream, _ in backward.began.feeds)


def unmoved(leaves: Iterable[Leaf], ledger: LedgerView, steps: int) -> str:
    """Give the sentence of evidence for leaves that no update has reached, with their share of the weights.

    The share is of these leaves and the updated ones together, so frozen weights do not count.
    """
    chosen = set(leaves)
    everyone = chosen.union(leaves_in(cohort for cohort in ledger.cohorts() if cohort.counts.updates))
    share = sum(leaf.size for leaf in chosen) / max(sum(leaf.size for leaf in everyone), 1)
    subject = f"{len(chosen)} of {counted(len(everyone), 'tensor')} ({percent(share)} of the weights)"
    return f"{subject} got no update in {counted(steps, 'step')}"


def percent(share: float) -> str:
    """Write a share as a percentage, and never one above zero as 0%."""
    return "under 1%" if 0 < share < 0.005 else f"{share:.0%}"

"""This module holds the questions about the ledger, and the small helpers, that several rules share.

The *ledger* is the history of each *leaf*, a tensor that backward gives a `.grad`. A *cohort* is its record of leaves
that share one history. A cohort's `counts` include the program's own `reads` of `.grad` and `writes` to it, and its
`moves`: the changes of the weights outside any `optimizer.step()`. A pass's `source` sums up all the passes of its
`backward()` line. A *draft* is a finding in the making.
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
    """Return the cohort's leaf that comes first in its model's order."""
    return min(cohort.leaves, key=lambda leaf: leaf.order)


def grouped(items: Iterable[_T], key: Callable[[_T], _K]) -> dict[_K, list[_T]]:
    """Sort the items into lists by their key, keeping their order."""
    groups: dict[_K, list[_T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def trainable(ledger: LedgerView, optimizer: OptimizerRecord) -> list[Leaf]:
    """Return the optimizer's leaves that are not frozen."""
    return [leaf for leaf in optimizer.leaves if not ((cohort := ledger.cohort_of(leaf)) and cohort.is_frozen)]


def passes_for(ledger: LedgerView, steps: int) -> int:
    """Estimate how many backward passes the next `steps` steps will take, from the passes per step so far."""
    return steps * math.ceil(ledger.backwards / max(ledger.step, 1))


def steps_done(ledger: LedgerView, leaves: Iterable[Leaf]) -> int:
    """Count the steps that the model of these leaves has finished. `ledger.step` may be that of another model."""
    steps = [0]
    for cohort in ledger.cohorts_of(leaves):
        if cohort.counts.updates:
            steps.append(cohort.step)
        elif cohort.optimizers:
            steps.append(cohort.optimizers[-1].step)
        elif backward := cohort.latest.backward:  # nothing trains it, so it goes by the steps of its passes
            steps.append(backward.step if backward.is_applied else backward.step - 1)
    return max(steps)


def unclaimed(ledger: LedgerView, may_have_moved: bool = False) -> Iterator[Unclaimed]:
    """Yield the leaves that get gradients, are in no optimizer, have never changed, and are not in eval mode.

    A leaf whose `.grad` the program reads or writes is left out, unless it is a parameter and the read looks like
    logging. With `may_have_moved`, a change that used no gradient is allowed.
    """
    for cohort in ledger.cohorts():
        backward, read = cohort.latest.backward, cohort.latest.read
        counts = cohort.counts
        has_changed = counts.updates or (counts.moves and not may_have_moved)
        if not backward or has_changed or cohort.optimizers or cohort.is_evaluating:
            continue
        # A line that logs or clips all the parameters' gradients reads this one too, and that is no use of it.
        # `routine_reads` are the lines that have read gradients which an optimizer then applied.
        is_only_logged = read and (read.file_line in backward.source.routine_reads or backward.precedes_unrelated_step)
        for leaf in sorted(cohort.leaves, key=lambda leaf: leaf.order):
            if not (counts.reads or counts.writes) or (is_only_logged and leaf.is_parameter):
                yield Unclaimed(leaf, cohort, backward)


def read_in_vain(ledger: LedgerView, leaves: Collection[Leaf]) -> list[Cohort]:
    """Return the cohorts of these leaves whose gradient the program has read more than once, and whose weights have
    never changed.
    """
    unchanged = (
        cohort
        for cohort in ledger.cohorts()
        if cohort.counts.reads > 1 and not cohort.counts.moves and not cohort.counts.updates
    )
    return [cohort for cohort in unchanged if not cohort.leaves.keys().isdisjoint(leaves)]


def is_fatal_or_stops_training(rule: Rule, draft: Draft) -> bool:
    """Return whether an error from autograd has ended the program, or kept its tensors from training.

    The rules about such errors use this as their `is_standing`, which decides whether a draft is reported. They make
    the draft a note if the program caught the error. Such a note is reported only if none of the tensors that it names
    was ever updated, or if it names no known leaf, only if nothing was. Otherwise the program expected the error.
    """
    trained = {leaf.name for leaf in leaves_in(cohort for cohort in rule.ledger.cohorts() if cohort.counts.updates)}
    named = {leaf.name for leaf in draft.related}.intersection(draft.names)
    has_trained = bool(named & trained) if named else bool(trained)
    return draft.severity != "note" or not has_trained


def trains_modules(source: BackwardSite) -> bool:
    """Return whether this `backward()` call trains a module's tensors, and not only free ones such as an input."""
    return any(leaf.is_attribute for leaf in source.trained)


def looks_like_a_weight(leaf: Leaf, backward: Pass) -> bool:
    """Return whether a leaf that is never updated was likely meant to be trained, and is not data with
    `requires_grad`."""
    source = backward.source
    if leaf.is_attribute:  # a module holds it
        return trains_modules(source)  # otherwise an input is being optimized through a fixed network
    if leaf.is_parameter or leaf.size == 1:
        return True
    if not trains_modules(source):
        return any(leaf.size <= trained.size for trained in source.trained)
    # An input is fed into the trained layers, and a weight is not. `feeds` has a pair of optimizers wherever a result
    # of one's leaves went into a layer of the other's, with `None` for the leaves that are in no optimizer.
    return not any(upstream is None for upstream, _ in backward.began.feeds)


def unmoved(leaves: Iterable[Leaf], ledger: LedgerView, steps: int) -> str:
    """Return the sentence of evidence for leaves that no update has reached, with their share of the weights.

    The share is of these leaves and the updated ones together, so frozen weights do not count.
    """
    chosen = set(leaves)
    all_leaves = chosen.union(leaves_in(cohort for cohort in ledger.cohorts() if cohort.counts.updates))
    share = sum(leaf.size for leaf in chosen) / max(sum(leaf.size for leaf in all_leaves), 1)
    subject = f"{len(chosen)} of {counted(len(all_leaves), 'tensor')} ({percent(share)} of the weights)"
    return f"{subject} got no update in {counted(steps, 'step')}"


def percent(share: float) -> str:
    """Write a share as a percentage, and never one above zero as 0%."""
    return "under 1%" if 0 < share < 0.005 else f"{share:.0%}"

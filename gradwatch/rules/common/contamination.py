"""This module measures how far unwanted gradient has changed what `.grad` holds, as evidence for a finding.

`stale-grad`, `leaked-grad` and `piled-up-grad` call `measure` each time that they see their fault. It asks the observer
for samples of `.grad` before and after each backward pass, which a later call finds on those passes. From them it works
out the gradient that the intended passes alone would have left, and compares the real one with it in size and
direction.

A *draft* is a finding in the making. A *cohort* is the ledger's record of leaf tensors that share one history. Its
*pending* passes are the `backward()` calls whose gradient no update has applied yet.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradwatch.ledger.records import Cohort, Pass
from gradwatch.model.requests import Measurement
from gradwatch.rules.engine.rule import Draft, Rule

_MOST_LEAVES = 64
"""At most this many tensors are sampled, evenly spread over those that the finding names."""
_MOST_TRIES = 8
"""The samples are asked for at this many occurrences in a row. The next try waits for at least as many more."""


class _Comparison(NamedTuple):
    """This compares the real gradient with the intended one."""

    ratio: float
    """This is the norm of the real one divided by that of the intended one."""
    degrees: float
    is_estimate: bool
    """This tells whether some elements or tensors were not sampled."""


def measure(
    rule: Rule, draft: Draft, cohorts: Sequence[Cohort], subject: str, meant: str, is_meant: Callable[[Pass], bool]
) -> float | None:
    """Put the comparison into the draft's evidence, and return its angle in degrees.

    Return `None` if no measurement is due or there are no usable samples yet. In the second case, ask for them, or
    pause after `_MOST_TRIES`. A draft is measured once, but while it is only a note, again each time that its count has
    grown by a quarter and by at least `_MOST_TRIES`.

    `is_meant` picks the intended passes among the pending ones. `subject` and `meant` are the sentence's words for the
    real gradient and the intended one.
    """
    if draft.count < draft.measure_at or (draft.evidence and draft.severity != "note"):
        return None
    if comparison := _compare(cohorts, is_meant):
        ratio, degrees = comparison.ratio, comparison.degrees
        draft.evidence = f"{subject} was {ratio:.2f} times the size of {meant}, and {degrees:.0f}° away from it"
        if comparison.is_estimate:
            draft.evidence += " (estimated from a sample of the elements)"
    if comparison or draft.count >= draft.measure_at + _MOST_TRIES:
        draft.measure_at = draft.count + max(_MOST_TRIES, draft.count // 4)
        rule.withdraw(Measurement.VALUES, purpose="grad samples")
    else:
        leaves = list(draft.leaves)
        stride = math.ceil(len(leaves) / _MOST_LEAVES)
        rule.ask(Measurement.VALUES, leaves[::stride], passes=16, purpose="grad samples")
    return comparison.degrees if comparison else None


def _compare(cohorts: Sequence[Cohort], is_meant: Callable[[Pass], bool]) -> _Comparison | None:
    """Compare the two gradients over the sampled elements, or return `None` if either is unknown, zero or not
    finite."""
    real_squared = intended_squared = dot = 0.0
    is_estimate = False
    for cohort in cohorts:
        intended_passes = [backward.samples or {} for backward in cohort.grad.pending if is_meant(backward)]
        latest = cohort.grad.pending[-1].samples or {}
        for leaf in cohort.leaves:
            if leaf not in latest or not all(leaf in samples for samples in intended_passes):
                is_estimate = True
                continue
            _, real = latest[leaf]  # `.grad` after the latest pass
            intended = [0.0] * len(real)
            for before, after in (samples[leaf] for samples in intended_passes):
                intended = [total + new - old for total, old, new in zip(intended, before, after)]
            weight = leaf.size / max(len(real), 1)  # each sampled element stands for this many
            real_squared += weight * sum(x * x for x in real)
            intended_squared += weight * sum(x * x for x in intended)
            dot += weight * sum(x * y for x, y in zip(real, intended))
            is_estimate |= len(real) < leaf.size
    if not (real_squared > 0 and intended_squared > 0 and math.isfinite(real_squared * intended_squared)):
        return None
    cosine = max(-1.0, min(1.0, dot / math.sqrt(real_squared * intended_squared)))
    return _Comparison(math.sqrt(real_squared / intended_squared), math.degrees(math.acos(cosine)), is_estimate)

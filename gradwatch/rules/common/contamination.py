"""This module measures how far a gradient was from the part of it that the intended backward passes added."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from gradwatch.ledger.records import Cohort, Pass
from gradwatch.model.requests import Measurement
from gradwatch.rules.engine.rule import Draft, Rule

_MOST_LEAVES = 64
_MOST_TRIES = 8


def measure(
    rule: Rule, draft: Draft, cohorts: Sequence[Cohort], subject: str, meant: str, is_meant: Callable[[Pass], bool]
) -> float | None:
    """Ask for samples at the first occurrence, and at the next put the comparison in the draft and give its angle.

    While the draft is a note, it is measured again each time that its count has grown by a quarter.
    """
    if draft.count < draft.measure_at or (draft.evidence and draft.severity != "note"):
        return None
    angle = None
    whole = part = both = 0.0  # the squared norms of the gradient and of its intended part, and their dot product
    is_partial = False
    for cohort in cohorts:
        passes = [backward.samples or {} for backward in cohort.grad.pending if is_meant(backward)]
        latest = cohort.grad.pending[-1].samples or {}
        for leaf in cohort.leaves:
            if leaf not in latest or not all(leaf in samples for samples in passes):
                is_partial = True
                continue
            total = latest[leaf][1]
            own = [0.0] * len(total)
            for before, after in (samples[leaf] for samples in passes):
                own = [sofar + new - old for sofar, old, new in zip(own, before, after)]
            weight = leaf.size / max(len(total), 1)
            whole += weight * sum(x * x for x in total)
            part += weight * sum(x * x for x in own)
            both += weight * sum(x * y for x, y in zip(total, own))
            is_partial |= len(total) < leaf.size
    if whole > 0 and part > 0 and math.isfinite(whole * part):
        angle = math.degrees(math.acos(max(-1.0, min(1.0, both / math.sqrt(whole * part)))))
        draft.evidence = (
            f"{subject} was {math.sqrt(whole / part):.2f} times the size of {meant}, and {angle:.0f}° away from it"
            + (" (estimated from a sample of the elements)" if is_partial else "")
        )
    if angle is not None or draft.count >= draft.measure_at + _MOST_TRIES:
        draft.measure_at = draft.count + max(_MOST_TRIES, draft.count // 4)
        rule.withdraw(Measurement.VALUES, purpose="grad samples")
    else:
        leaves = list(draft.leaves)
        rule.ask(Measurement.VALUES, leaves[:: -(-len(leaves) // _MOST_LEAVES)], passes=16, purpose="grad samples")
    return angle

"""Measures how far a gradient was from the part of it that was meant."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from gradwatch.ledger.accounts import Account, Pass
from gradwatch.model.events import Feedback
from gradwatch.rules.engine.rule import Case

_MOST_LEAVES = 64


def measure(
    case: Case,
    accounts: Sequence[Account],
    feedback: Feedback,
    subject: str,
    meant: str,
    is_meant: Callable[[Pass], bool],
) -> None:
    """Ask for samples at the first occurrence, and put the comparison in the case at the next."""
    if case.evidence or case.is_dismissed:
        return
    chosen = accounts[:: -(-len(accounts) // _MOST_LEAVES)]
    sampled = [a for a in accounts if a.samples and {p for p in a.pending if is_meant(p)} <= {s[0] for s in a.samples}]
    if not sampled:
        if case.count < 8:
            feedback.samples.update(account.leaf for account in chosen)
        return
    feedback.samples.difference_update(case.leaves)
    whole = part = both = 0.0
    for account in sampled:
        total = account.samples[-1][2]
        own = [0.0] * len(total)
        for backward, before, after in account.samples:
            if is_meant(backward):
                own = [sofar + new - old for sofar, old, new in zip(own, before, after)]
        weight = account.leaf.size / max(len(total), 1)
        whole += weight * sum(x * x for x in total)
        part += weight * sum(x * x for x in own)
        both += weight * sum(x * y for x, y in zip(total, own))
    if whole > 0 and part > 0 and math.isfinite(whole * part):
        angle = math.degrees(math.acos(max(-1.0, min(1.0, both / math.sqrt(whole * part)))))
        is_partial = len(sampled) < len(accounts) or any(len(a.samples[-1][2]) < a.leaf.size for a in sampled)
        case.evidence = (
            f"{subject} was {math.sqrt(whole / part):.2f} times the size of {meant}, and {angle:.0f}° away from it"
            + " (estimated from a sample of the elements)" * is_partial
        )

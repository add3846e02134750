"""This module names the rules that a run was too short for, so that the report does not pass it as clean.

`assembly.py` puts them in the final report.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gradwatch.ledger.ledger import Ledger
from gradwatch.model.report import Parameter, Status

_BY_STATUS: dict[Status, tuple[str, int]] = {
    "no-gradient": ("missing-grad", 3),
    "not-optimized": ("unoptimized-param", 3),
    "zero-gradient": ("dead-grad", 6),
    "unchanged": ("lost-update", 5),
}
"""For a parameter with this status, this is the rule that might explain it, and the updates that the rule needs."""


def unjudged(ledger: Ledger, parameters: Sequence[Parameter], undecided: Iterable[str]) -> set[str]:
    """Return the names of the rules that needed more steps.

    `undecided` names the rules that have seen signs of a fault, but too few for a finding. A run without any
    backward pass returns none, since its report says that nothing was checked.
    """
    if not ledger.backwards:
        return set()
    updates = ledger.updates.count
    rules = set(undecided)
    if ledger.backwards == 1 or updates == 1:  # a missing `zero_grad()` cannot show before the second step
        rules.add("stale-grad")
    for status in {row.status for row in parameters} & _BY_STATUS.keys():
        rule, least = _BY_STATUS[status]
        if 0 < updates < least:
            rules.add(rule)
    return rules

"""Where two losses differ, this module finds which of their terms does."""

from __future__ import annotations

import math
from typing import NamedTuple

from gradwatch.records import format as fmt
from gradwatch.records.matching import pair_up
from gradwatch.records.runs import Update


class Term(NamedTuple):
    operation: str
    line: fmt.Line
    norm: float | None
    """This is the norm of the gradient that it sends into the model."""


def terms_of(update: Update) -> list[Term]:
    """Give the terms of an update's loss. Those of one line, such as the parts of a smoothed loss, count as one."""
    found: dict[object, Term] = {}
    for file, step in update.parts:
        for backward in step.passes:
            for position, term in enumerate(backward.terms):
                line = file.lines[term.line]
                known = found.get(key := line if line.file else position, Term(term.operation, line, 0.0))
                norm = None if term.norm is None or known.norm is None else math.hypot(term.norm, known.norm)
                found[key] = known._replace(norm=norm)
    return list(found.values())


def differing_term(ours: list[Term], theirs: list[Term], tolerance: float) -> tuple[Term | None, Term | None] | None:
    """Give the first term that only one run has, or else the first that differs while another does not."""
    keys = [
        ([term.line.source for term in ours], [term.line.source for term in theirs]),
        ([term.operation for term in ours], [term.operation for term in theirs]),
        ([""] * len(ours), [""] * len(theirs)),
    ]
    if not ours or not theirs:
        return None
    pairs = pair_up(keys)
    if len(ours) > len(theirs):
        return next(term for index, term in enumerate(ours) if index not in pairs), None
    if len(theirs) > len(ours):
        return None, next(term for index, term in enumerate(theirs) if index not in pairs.values())
    matched = [(ours[index], theirs[other]) for index, other in sorted(pairs.items())]
    differing = [(a, b) for a, b in matched if a.norm is None or b.norm is None or _differ(a.norm, b.norm, tolerance)]
    return differing[0] if 0 < len(differing) < len(matched) else None


def _differ(ours: float, theirs: float, tolerance: float) -> bool:
    return not math.isclose(ours, theirs, rel_tol=tolerance) and not (math.isnan(ours) and math.isnan(theirs))

"""This module finds which term of the loss differs between two recorded runs, A (`ours`) and B (`theirs`).

`differences.py` uses it, so that `gradwatch compare` can point at that term's line. A *term* is one of the scalars that
are added up to make the loss. A record does not hold its value, so it is compared by the norm of the gradient that it
sends into the model.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from gradwatch.records import format as fmt
from gradwatch.records.matching import pair_up
from gradwatch.records.runs import Update


class LoadedTerm(NamedTuple):
    """A term of the loss is known by the operation that made it, and by that operation's line."""

    operation: str
    line: fmt.Line
    norm: float | None
    """This is the norm of the gradient that it sends into the model, or `None` if that was not measured."""


def terms_of(update: Update) -> list[LoadedTerm]:
    """Return the terms of an update's loss, merged over its backward passes and ranks.

    Those of one line, such as the parts of a smoothed loss, count as one. Without a line, they are merged by position.
    """
    terms: dict[fmt.Line | int, LoadedTerm] = {}
    for file, step in update.rank_steps:
        for backward in step.passes:
            for position, term in enumerate(backward.terms):
                line = file.lines[term.line]
                key = line if line.file else position
                so_far = terms.get(key, LoadedTerm(term.operation, line, norm=0.0))
                norm = None if term.norm is None or so_far.norm is None else math.hypot(term.norm, so_far.norm)
                terms[key] = so_far._replace(norm=norm)
    return list(terms.values())


def differing_term(
    ours: list[LoadedTerm], theirs: list[LoadedTerm], tolerance: float
) -> tuple[LoadedTerm | None, LoadedTerm | None] | None:
    """Return the first extra term of the run that has more, or else the first that differs while another does not.

    The result has A's term and B's, with `None` for a missing one. It is itself `None` if no term can be singled out. A
    term that was not measured counts as differing.
    """
    # Terms are paired by the text of their line, then by their operation, and the rest in order.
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

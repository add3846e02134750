"""This module prepares the timeline on a report's HTML page, which `web/timeline.js` draws.

The timeline has a *lane* for each cohort, which is a group of tensors with the same history. A lane is a row of
*marks*, one for each backward pass, clear, read, update, skip or rebinding. Each finding is linked to the mark that
shows it, if there is one.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gradwatch.model.report import Cohort, Finding, Location, Mark, Parameter
from gradwatch.report import wording

_MARK_OF_RULE = {
    **dict.fromkeys(("missing-grad", "orphaned-param", "unoptimized-param"), "skip"),
    **dict.fromkeys(("stale-grad", "ghost-update", "piled-up-grad", "reused-grad"), "stale"),
    **dict.fromkeys(("discarded-grad", "missing-step"), "lost"),
    "nonfinite-grad": "update",
    "rebound-leaf": "rebind",
}
"""For each rule, this is the `kind` or the `fault` of a mark that shows what the rule found.

At a `skip`, a step left the tensor out. At a `rebind`, its variable was assigned another tensor. A `stale` gradient was
not meant for its step, and a `lost` one was used by no update.
"""


class Lines:
    """The source lines that the page quotes are numbered here, so that each is stored once. The unknown line is 0."""

    def __init__(self, root: str) -> None:
        self._root, self._numbers = root, {Location(): 0}

    def number(self, location: Location) -> int:
        return self._numbers.setdefault(location, len(self._numbers))

    def texts(self) -> list[list[str]]:
        """Return each line's `file:line` and source, in the order of their numbers.

        If the line only led into an installed package, the same two texts follow for the package's line.
        """

        def parts(location: Location | None) -> list[str]:
            return [wording.place(location, self._root), location.source] if location else []

        return [list(map(wording.printable, parts(line) + parts(line.library))) for line in self._numbers]


def lanes(
    cohorts: Sequence[Cohort], findings: Sequence[Finding], parameters: Sequence[Parameter], lines: Lines
) -> list[dict[str, Any]]:
    """Return the data of each lane, with the faulty ones first.

    A lane's `findings` are the indices of those that name its tensors. Its `own` maps the index of a finding, which may
    also be one without tensors, to the index of the mark that shows it.
    """
    concerning: defaultdict[str, set[int]] = defaultdict(set)
    nonfinite: defaultdict[str, set[tuple[int, int]]] = defaultdict(set)
    for number, finding in enumerate(findings):
        for name in finding.tensors:
            concerning[name].add(number)
            if finding.rule == "nonfinite-grad":
                nonfinite[name].add((finding.first_step, finding.first_step))
    for row in parameters:
        nonfinite[row.name].update(row.nonfinite_steps)
    nameless = [number for number, finding in enumerate(findings) if not finding.tensors]
    sound: list[dict[str, Any]] = []
    faulty: list[dict[str, Any]] = []
    for cohort in cohorts:
        names = _names(cohort, parameters)
        numbers = sorted({number for name in (cohort.name, *names) for number in concerning.get(name, ())})
        spans = {span for name in names for span in nonfinite.get(name, ())}
        own = {number: _mark_showing(findings[number], cohort) for number in (*numbers, *nameless)}
        lane = _lane(cohort, names, spans, lines)
        lane |= {"findings": numbers, "own": {number: index for number, index in own.items() if index is not None}}
        has_only_notes = all(findings[number].severity == "note" for number in numbers)
        is_sound = has_only_notes and not spans and not any(mark.fault for mark in cohort.marks)
        (sound if is_sound else faulty).append(lane)
    return faulty + sound


def _names(cohort: Cohort, parameters: Sequence[Parameter]) -> list[str]:
    """Return a cohort's tensor names. An old report lists only the first few, so its label's globs give the rest."""
    names = [*cohort.names, *cohort.more_names]
    if not cohort.more_names and len(names) < cohort.count and "*" in cohort.name:
        globs = ([re.escape(part) for part in glob.split("*", 3)] for glob in cohort.name.split(", "))
        covers = re.compile("|".join(map(".*".join, globs))).fullmatch
        names += (row.name for row in parameters if row.status != "frozen" and covers(row.name))
    return list(dict.fromkeys(names))


def _mark_showing(finding: Finding, cohort: Cohort) -> int | None:
    """Return the index of the mark that shows a finding's fault, or is at one of its lines. `None` if there is none."""
    wanted = _MARK_OF_RULE.get(finding.rule)
    first = finding.first_step
    marks = list(enumerate(cohort.marks))
    file_lines = {index: (line.file, line.line) for index, line in enumerate(cohort.lines) if line.file}

    def is_at(mark: Mark, location: Location, step: int | None) -> bool:
        return mark.step == (step or first) and file_lines.get(mark.line) == (location.file, location.line)

    rebindings = [index for index, mark in marks if wanted == mark.kind == "rebind" and mark.step <= first]
    if rebindings:  # a tensor is rebound before the step at which that is noticed
        return rebindings[-1]
    has_tensors = bool(finding.tensors)
    tests: list[Callable[[Mark], bool]] = [  # from the best kind of match to the weakest
        lambda mark: has_tensors and mark.step == first and wanted in (mark.fault, mark.kind),
        lambda mark: has_tensors and mark.step > first and wanted == mark.kind == "skip",
        lambda mark: is_at(mark, finding.location, first),
        lambda mark: has_tensors and any(is_at(mark, event.location, event.step) for event in finding.events),
    ]
    return next((index for test in tests for index, mark in marks if test(mark)), None)


def _lane(cohort: Cohort, names: list[str], nonfinite: Iterable[tuple[int, int]], lines: Lines) -> dict[str, Any]:
    """Return one lane's data. `nonfinite` has the ranges of steps in which its gradient was NaN or infinite."""
    numbers = dict(enumerate(map(lines.number, cohort.lines)))

    def shown(mark: Mark) -> list[object]:
        is_nonfinite = mark.kind == "update" and any(first <= mark.step <= last for first, last in nonfinite)
        flags = int(mark.gap), int(is_nonfinite)
        return [mark.order, mark.step, mark.kind, numbers.get(mark.line, 0), mark.depth, mark.fault, *flags]

    return {
        "name": wording.printable(", ".join(dict.fromkeys(cohort.name.replace("`", "").split(", ")))),
        "names": list(map(wording.printable, names)),
        "counts": [
            wording.plural(cohort.count, "tensor"),
            wording.plural(cohort.backwards, "backward pass", "es"),
            f"{wording.plural(cohort.clears, 'clear')}, {wording.plural(cohort.updates, 'update')}",
        ],
        "nonfinite": wording.joined_spans(nonfinite),
        "marks": list(map(shown, cohort.marks)),
    }

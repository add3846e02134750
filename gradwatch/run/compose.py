"""This module turns the watch's own objects into the plain findings and tables of a report, for `assembly.py`.

A *draft* is a finding as its rule states it, before names, source text, ignores and a patch are added. A *cohort* is a
group of tensors that have had the same backward passes, clears and updates.

The `# gradwatch: ignore` comments are applied here, and the other ignores in `ignoring.py`. Other modules use `locate`
to add the source text to a `Site`, which is a file and a line of the running program.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from gradwatch.blame import source
from gradwatch.ledger import records
from gradwatch.ledger.ledger import Ledger
from gradwatch.model.labels import summarise
from gradwatch.model.report import MOST_PARAMETERS, Cohort, Finding, Location, Mark, RelatedLine
from gradwatch.model.subjects import Leaf, Site
from gradwatch.rules.engine.rule import TENSOR_NAMES
from gradwatch.rules.engine.runner import Result
from gradwatch.run import ignoring

MOST_COHORTS = 200
_LONGEST_LINE = 300
_FIRST_NAMES = 8
_SHORT_LIFE_PASSES = 16
_order = attrgetter("order")
_COMMENT = re.compile(r"#\s*gradwatch:\s*ignore(?:\[([^\]]*)\])?")


class _Group(NamedTuple):
    """These leaves share a row of the table, which shows the history of `cohort`."""

    cohort: records.Cohort
    leaves: list[Leaf]


def locate(site: Site) -> Location:
    """Turn a site in the running program into a report's location, which also holds the text of its line."""
    library = site.library and locate(Site(*site.library))
    return Location(site.file, site.line, source.text(site.file, site.line)[:_LONGEST_LINE], library)


def _is_silenced(rule: str, sites: Iterable[Site]) -> bool:
    """Does a `# gradwatch: ignore` comment for this rule, or for all rules, apply to any of these lines?"""
    for site in sites:
        for line in _lines_for_comment(site):
            if comment := _COMMENT.search(source.text(site.file, line)):
                listed_rules = comment[1]
                if listed_rules is None or rule in re.split(r"[\s,]+", listed_rules):
                    return True
    return False


def _lines_for_comment(site: Site) -> Iterable[int]:
    """Return the lines on which a comment counts for this site: all those of a simple statement, or else its own."""
    if "gradwatch" not in "".join(source.lines(site.file)):  # the file has no such comment, so it need not be parsed
        return [site.line]
    statement = source.statement(site.file_line)
    if statement is None or hasattr(statement, "body"):
        return [site.line]
    return range(statement.lineno, (statement.end_lineno or 0) + 1)


def finding(result: Result, ignores: ignoring.Filter, known: Collection[str], is_final: bool) -> Finding | None:
    """Turn a draft into a finding, or return `None` where the user has asked to ignore it.

    `known` names all the tensors that the watch has seen, so that a glob in the message covers no others. Only with
    `is_final` does an error or a warning get its patch.
    """
    rule, draft = result.rule.name, result.draft
    lines = [(line, line.site) for line in draft.lines if line.site and line.site.line]
    all_tensors = [*draft.names, *(leaf.name for leaf in sorted(draft.leaves, key=_order))]
    severity = draft.severity or result.rule.severity
    names = ignores.kept(rule, severity, all_tensors, locate(draft.site).source, draft.site.file)
    if names is None or _is_silenced(rule, [draft.site, *(site for _, site in lines)]):
        return None
    label = summarise(names, known)  # it takes the place of `TENSOR_NAMES` in the draft's texts
    advice = draft.help
    if severity == "warning":
        advice += f"; {ignoring.advice(rule, draft.site.line, names, known)}"
    unpatched = Finding(
        rule,
        severity,
        tuple(names),
        locate(draft.site),
        draft.message.replace(TENSOR_NAMES, label),
        advice.replace(TENSOR_NAMES, label),
        draft.first_step,
        draft.count,
        tuple(
            RelatedLine(
                trace_line.kind,
                trace_line.text.replace(TENSOR_NAMES, label) + (" (inferred)" if trace_line.is_inferred else ""),
                locate(site),
                trace_line.step,
            )
            for trace_line, site in lines
        ),
        tuple(draft.values),
        draft.evidence,
        provisional=result.is_provisional and not is_final,
        last_well=draft.last_ok_step,
        label=label.replace("`", ""),
    )
    if not is_final or not draft.fix or severity == "note":
        return unpatched
    from gradwatch.fixes import suggest  # late, so that a healthy run never loads it

    return replace(unpatched, edits=suggest(draft.fix, tuple(ignores.aliases.get(name, name) for name in names)))


def cohorts(ledger: Ledger, concerned: set[str], known: Collection[str]) -> list[Cohort]:
    """Return the rows of the report's table of tensors, in which those with one history share a row.

    Short-lived leaves, such as each step's input, share a row by their name instead. FSDP's gathered copies get none.
    If there are too many, the rows with a tensor that is `concerned` in a finding are kept first.
    """
    groups: dict[object, list[records.Cohort]] = {}
    for cohort in ledger.cohorts:
        if (leaf := next(iter(cohort.leaves))).is_gathered:
            continue
        is_short_lived = not cohort.is_alive and not leaf.is_attribute and cohort.counts.backwards < _SHORT_LIFE_PASSES
        history = cohort.counts.backwards, cohort.counts.updates, cohort.counts.clears, _history_hash(cohort)
        groups.setdefault(leaf.name if is_short_lived else history, []).append(cohort)
    rows = [
        _Group(alike[0], sorted((leaf for member in alike for leaf in member.leaves), key=_order))
        for alike in groups.values()
    ]
    rows.sort(key=lambda row: (concerned.isdisjoint(leaf.name for leaf in row.leaves), row.leaves[0].order))
    return [_row(row.cohort, row.leaves, concerned, known) for row in rows[:MOST_COHORTS]]


def _history_hash(cohort: records.Cohort) -> int:
    """Return a hash of a cohort's history, leaving out its reads, its rebindings and all source lines.

    The lines are left out because a hand-written update has a line for each tensor.
    """
    entries = cohort.history.entries()
    return hash(
        tuple(
            (step, kind, depth, fault)
            for _, _, step, kind, _, depth, fault in entries
            if kind not in ("read", "rebind")
        )
    )


def _row(cohort: records.Cohort, leaves: list[Leaf], concerned: set[str], known: Collection[str]) -> Cohort:
    """Make the row for `leaves`, which all have the history of `cohort`."""
    names = list(dict.fromkeys(leaf.name for leaf in leaves))
    listed = tuple(sorted(names, key=lambda name: name not in concerned)[:MOST_PARAMETERS])
    lines: dict[Site, int] = {}  # sites that differ only in their callers share one index
    index_of: dict[Site, int] = {}
    marks = []
    previous_serial = 0
    for serial, order, step, kind, site, depth, fault in cohort.history.entries():
        if (index := index_of.get(site)) is None:
            index = index_of[site] = lines.setdefault(site._replace(callers=()), len(lines))
        marks.append(Mark(order, step, kind, index, depth, fault, gap=serial != previous_serial + 1))
        previous_serial = serial
    return Cohort(
        name=summarise(names, known).replace("`", "").partition(" (")[0],
        count=len(leaves),
        names=listed[:_FIRST_NAMES],
        id=leaves[0].id,
        version=leaves[0].version,
        grad_version=leaves[0].grad_version,
        accumulated=cohort.grad.depth,
        backwards=cohort.counts.backwards,
        clears=cohort.counts.clears,
        updates=cohort.counts.updates,
        last_backward=locate(cohort.latest.backward.site) if cohort.latest.backward else None,
        last_clear=cohort.latest.clear and locate(cohort.latest.clear),
        last_update=locate(cohort.latest.update.site) if cohort.latest.update else None,
        lines=tuple(map(locate, lines)),
        marks=tuple(marks),
        more_names=listed[_FIRST_NAMES:],
    )

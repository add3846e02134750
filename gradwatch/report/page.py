"""The report as HTML: a fragment for notebooks, and a self-contained page with the timeline."""

from __future__ import annotations

import base64
import hashlib
import html
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from string import Template
from typing import Any

from gradwatch.model.report import Cohort, Finding, Location, ReportData
from gradwatch.report import heat_map, tree, wording

# The kind of mark that shows a rule's fault, where that is not a stale or a lost gradient.
_TELLING_KIND = {
    "missing-grad": "skip",
    "orphaned-param": "skip",
    "unoptimized-param": "skip",
    "rebound-leaf": "rebind",
}


def fragment(report: ReportData) -> str:
    """The verdict and the findings, with no script, in the colours of whatever surrounds them."""
    return _styled(_verdict(report) + "".join(_stories(report.findings, report.root)))


def stories(findings: Iterable[Finding], root: str) -> str:
    """Like `fragment`, for some findings alone."""
    return _styled("".join(_stories(findings, root)))


def answer(parts: Iterable[str | Sequence[Sequence[str]]]) -> str:
    """Sentences, and tables whose first row is the header."""

    def table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
        for index, (name, *cells) in enumerate(rows):
            tag = "td" if index else "th"
            yield f"<tr><th>{_text(name)}</th>{''.join(f'<{tag}>{_text(cell)}</{tag}>' for cell in cells)}</tr>"

    shown = (
        f"<p>{_prose(one)}</p>" if isinstance(one, str) else f"<table>{''.join(table(one))}</table>" for one in parts
    )
    return _styled("".join(shown))


def page(report: ReportData) -> str:
    """One document that loads nothing from anywhere."""
    script = _asset("timeline_axis.js") + _asset("timeline.js") + _asset("parameters.js")
    return Template(_asset("page.html")).substitute(
        style=_asset("findings.css") + _asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        title=_text(wording.relative(report.script, report.root) or "Gradient report"),
        verdict=_verdict(report),
        findings="".join(_stories(report.findings, report.root, with_buttons=True)),
        # Inside a script element only `<` can end the data early.
        data=json.dumps(_timeline(report) | _trained(report), separators=(",", ":")).replace("<", "\\u003c"),
    )


def _asset(name: str) -> str:
    return files("gradwatch.report").joinpath(name).read_text(encoding="utf-8")


def _styled(body: str) -> str:
    return f'<div class="gradwatch"><style>{_asset("findings.css")}</style>{body}</div>'


def _text(text: str) -> str:
    return html.escape(wording.printable(text))


def _prose(text: str) -> str:
    return re.sub(r"`([^`]*)`", r"<code>\1</code>", "<br>".join(map(_text, text.split("\n"))))


def _labelled(label: str, text: str) -> str:
    return f"<p><b>{label}:</b> {_prose(text)}</p>"


def _verdict(report: ReportData) -> str:
    crash = [("crashed", "the program ended with an exception")] if report.crashed else []
    caveats = "".join(_labelled(label, sentence) for label, sentence in crash + wording.caveats(report))
    return f'<p class="gw-verdict"><b>gradwatch:</b> {_text(wording.verdict(report))}</p>{caveats}'


def _stories(findings: Iterable[Finding], root: str, *, with_buttons: bool = False) -> Iterator[str]:
    for index, finding in enumerate(wording.by_severity(findings)):
        yield f'<section class="gw-finding gw-{finding.severity}">'
        yield f'<h3><span class="gw-rule">{finding.severity}[{_text(finding.rule)}]</span> '
        yield f"{_prose(finding.message)}</h3><p>"
        if finding.tensors:
            yield f"<code>{_text(wording.tensor_label(finding))}</code>, "
        yield f"{_text(wording.occurrence(finding))}, at {_place(finding.location, root)}"
        if with_buttons:
            yield f' <button type="button" data-finding="{index}" aria-pressed="false">Show on the timeline</button>'
        yield "</p>"
        if all(event.location != finding.location for event in finding.events):
            yield _source(finding.location, root)
        yield from _details(finding, root)
        yield "</section>"


def _details(finding: Finding, root: str) -> Iterator[str]:
    yield "<ol>"
    for event in finding.events:
        yield f"<li>{_place(event.location, root)} {_prose(wording.caption(event))}{_source(event.location, root)}</li>"
    yield "</ol>"
    if finding.values:
        has_before = any(value.before is not None for value in finding.values)
        yield "<table><tr><td></td><th>before</th><th>after</th></tr>" if has_before else "<table>"
        for value in finding.values:
            before = f"<td>{_text(value.before or '')}</td>" if has_before else ""
            yield f"<tr><th>{_text(value.name)}</th>{before}<td>{_text(value.value)}</td></tr>"
        yield "</table>"
    if finding.evidence:
        yield _labelled("evidence", finding.evidence)
    if finding.provisional:
        yield f"<p><i>{wording.PROVISIONAL}</i></p>"
    if finding.help:
        yield _labelled("help", finding.help)
    for edit in finding.edits:
        tagged = (({"-": "del", "+": "ins"}.get(line[0], "span"), line) for line in wording.diff_in_context(edit))
        lines = "".join(f"<{tag}>{_text(line)}</{tag}>" for tag, line in tagged)
        yield f"{_place(Location(edit.file, edit.line), root)}<pre>{lines}</pre>"


def _place(location: Location, root: str) -> str:
    return f'<span class="gw-place">{_text(wording.place(location, root))}</span>'


def _source(location: Location, root: str) -> str:
    quoted = f"<pre>{_text(location.source)}</pre>" if location.source else ""
    if library := location.library:
        quoted += f'<div class="gw-library">in {_place(library, root)}{_source(library, root)}</div>'
    return quoted


def _trained(report: ReportData) -> dict[str, Any]:
    """The script's data for the heat map, the folded tree, and the search among all the parameters."""
    lines, (steps, rows) = tree.lines(report.parameters), heat_map.grid(report.parameters)
    singles = [lines[0]._replace(label=row.name, rows=[row], copies=1, is_odd=False) for row in report.parameters]

    def shown(line: tree.Line) -> list[object]:
        return [line.depth, wording.printable(line.label), line.stands_out, *line.cells()]

    return {
        "heat": {"steps": steps, "rows": [row._replace(module=wording.printable(row.module)) for row in rows]},
        "tree": list(map(shown, lines)),
        "parameters": list(map(shown, singles)),
    }


def _timeline(report: ReportData) -> dict[str, Any]:
    """The script's data. Faulty lanes come first, and a line that many lanes share is stored once."""
    findings = wording.by_severity(report.findings)
    by_name: defaultdict[str, set[int]] = defaultdict(set)
    for number, finding in enumerate(findings):
        for name in finding.tensors:
            by_name[name].add(number)

    def findings_on(cohort: Cohort) -> list[int]:
        return sorted({number for name in (cohort.name, *cohort.names) for number in by_name.get(name, ())})

    def is_sound(cohort: Cohort) -> bool:
        has_only_notes = all(findings[number].severity == "note" for number in findings_on(cohort))
        return has_only_notes and not any(mark.fault for mark in cohort.marks)

    lines: dict[Location, int] = {Location(): 0}
    lanes = [_lane(cohort, findings_on(cohort), lines) for cohort in sorted(report.tensors, key=is_sound)]

    def line(location: Location) -> list[str]:
        parts = [wording.place(location, report.root), location.source]
        if library := location.library:
            parts += [wording.place(library, report.root), library.source]
        return [wording.printable(part) for part in parts]

    return {
        "lanes": lanes,
        "lines": [line(location) for location in lines],
        "findings": [_finding(finding) for finding in findings],
        "crashed": report.crashed,
    }


def _finding(finding: Finding) -> dict[str, Any]:
    return {
        "rule": wording.printable(finding.rule),
        "severity": finding.severity,
        "kind": _TELLING_KIND.get(finding.rule),
        "first": finding.first_step,
        "steps": sorted({finding.first_step, *(event.step for event in finding.events if event.step is not None)}),
    }


def _lane(cohort: Cohort, findings: list[int], lines: dict[Location, int]) -> dict[str, Any]:
    shared = {index: lines.setdefault(location, len(lines)) for index, location in enumerate(cohort.lines)}
    counts = [
        wording.plural(cohort.backwards, "backward pass", "es"),
        wording.plural(cohort.clears, "clear"),
        wording.plural(cohort.updates, "update"),
    ]
    return {
        "name": wording.printable(cohort.name.replace("`", "")),
        "names": [wording.printable(name) for name in cohort.names],
        "counts": counts,
        "findings": findings,
        "marks": [[m.order, m.step, m.kind, shared.get(m.line, 0), m.depth, m.fault, int(m.gap)] for m in cohort.marks],
    }

"""This module renders a report as HTML: a whole page for `--html`, and fragments without scripts for notebooks.

The page's charts are drawn by the scripts in `web/`, from the data that `page_data.py` makes. `watch(save=…)` writes
the same page. The results of `why`, `terms` and `expect` get their HTML here too.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from string import Template

from gradwatch.model.report import Experiment, Finding, Location, ReportData
from gradwatch.report import incident_text, page_data, wording
from gradwatch.report.markup import asset, document, labelled, place, prose, source, text

_ASSETS = ("timeline.css", "course.js", "timeline_columns.js", "timeline_lane.js", "timeline.js", "report.js")
_BUTTONS = {"timeline": "Show on the timeline", "modules": "Show on the heat map", "step": "Show its step"}
"""A finding's button gets its label from the view that it leads to. Any other view is one of the charts."""


def fragment(report: ReportData) -> str:
    """Return the verdict, experiments, findings and incidents, with no script, in the colours of whatever surrounds
    them."""
    experiments = "".join(labelled(*line) for line in wording.experiments(report))
    findings = "".join(_findings(report.findings, report.root))
    incidents = "".join(_incidents(report))
    return _styled(_verdict(report) + experiments + findings + incidents)


def findings_fragment(findings: Iterable[Finding], root: str) -> str:
    """Return some findings alone, in the style of `fragment`."""
    return _styled("".join(_findings(findings, root)))


def answer(parts: Iterable[str | Sequence[Sequence[str]]]) -> str:
    """Render sentences, and tables whose first row is the header."""

    def table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
        for index, (name, *cells) in enumerate(rows):
            tag = "td" if index else "th"
            yield f"<tr><th>{text(name)}</th>{''.join(f'<{tag}>{text(cell)}</{tag}>' for cell in cells)}</tr>"

    shown = (
        f"<p>{prose(part)}</p>" if isinstance(part, str) else f"<table>{''.join(table(part))}</table>" for part in parts
    )
    return _styled("".join(shown))


def page(report: ReportData) -> str:
    """Return the whole report as one document that loads nothing from anywhere."""
    data = page_data.of(report)
    buttons = [_BUTTONS.get(finding["view"], "Show on the curves") for finding in data["findings"]]
    body = Template(asset("report.html")).substitute(
        verdict=_verdict(report),
        findings="".join(_findings(report.findings, report.root, buttons)),
        experiments="".join(_experiments(report)),
        samples="".join(_seen_data(report)),
        incidents="".join(_incidents(report, has_buttons=True)),
    )
    return document(wording.relative(report.script, report.root) or "Gradient report", body, data, _ASSETS)


def _styled(body: str) -> str:
    return f'<div class="gradwatch"><style>{asset("findings.css")}</style>{body}</div>'


def _verdict(report: ReportData) -> str:
    caveats = "".join(labelled(*line) for line in wording.caveats(report))
    return f'<p class="gw-verdict"><b>gradwatch:</b> {text(wording.verdict(report))}</p>{caveats}'


def _incidents(report: ReportData, has_buttons: bool = False) -> Iterator[str]:
    """Yield a section for each spike or NaN."""
    for index, incident in enumerate(report.incidents):
        yield '<section class="gw-finding gw-incident">'
        yield f'<h3><span class="gw-rule">{incident_text.title(incident)}</span> '
        yield f"{prose(incident_text.course(incident))}</h3>"
        yield from (labelled(*line) for line in incident_text.details(incident, report.root))
        if has_buttons:
            yield f'<p><button type="button" id="incident-{index}">Show on the curves</button></p>'
        yield "</section>"
    if more := incident_text.more(report, len(report.incidents)):
        yield f"<p>{more}</p>"


def _seen_data(report: ReportData) -> Iterator[str]:
    """Yield the HTML on the training and evaluation data that `check` has seen."""
    for seen in report.data:
        where = f", at {place(seen.location, report.root)}" if seen.location.file else ""
        yield f"<p><b>{seen.use}</b> {text(seen.summary)}{where}</p><ul>"
        yield from (f"<li><code>{text(name)}</code> {text(phrase)}</li>" for name, phrase in seen.fields)
        yield "</ul>"


def _experiments(report: ReportData) -> Iterator[str]:
    """Yield a list item for each experiment. One that failed links to its finding."""
    findings = wording.by_severity(report.findings)
    for experiment in sorted(report.experiments, key=lambda experiment: experiment.outcome):
        where = f", at {place(experiment.location, report.root)}" if experiment.location.file else ""
        if experiment.outcome == "failed" and (index := _finding_of(experiment, findings)) is not None:
            where = f', at <a href="#about-{index}">{place(findings[index].location, report.root)}</a>'
        yield f'<li class="{experiment.outcome}"><b>{experiment.outcome}</b> '
        yield f"<span><code>{text(experiment.rule)}</code>: {prose(experiment.detail)}{where}</span></li>"


def _finding_of(experiment: Experiment, findings: Sequence[Finding]) -> int | None:
    """Return the index of the finding that a failed experiment led to, or `None` if it was ignored or is in doubt."""
    of_rule = [index for index, finding in enumerate(findings) if finding.rule == experiment.rule]
    for index in of_rule:
        if experiment.location in (findings[index].location, *(event.location for event in findings[index].events)):
            return index
    return of_rule[0] if len(of_rule) == 1 else None


def _findings(findings: Iterable[Finding], root: str, buttons: Sequence[str] = ()) -> Iterator[str]:
    """Yield a section for each finding. `buttons` has the label of each one's button, on a page that has charts."""
    for index, finding in enumerate(wording.by_severity(findings)):
        anchor = f' id="about-{index}"' if buttons else ""
        yield f'<section class="gw-finding gw-{finding.severity}"{anchor}>'
        yield f'<h3><span class="gw-rule">{finding.severity}[{text(finding.rule)}]</span> '
        yield f"{prose(finding.message)}</h3><p>"
        if finding.tensors:
            yield f"<code>{text(wording.tensor_label(finding))}</code>, "
        yield f"{text(wording.occurrence(finding))}, at {place(finding.location, root)}"
        if buttons:
            yield f' <button type="button" id="finding-{index}" aria-pressed="false">{buttons[index]}</button>'
        yield "</p>"
        if all(event.location != finding.location for event in finding.events):
            yield source(finding.location, root)
        yield from _details(finding, root)
        yield "</section>"


def _details(finding: Finding, root: str) -> Iterator[str]:
    """Yield a finding's source lines, values, evidence, help and patch."""
    yield "<ol>"
    for event in finding.events:
        yield f"<li>{place(event.location, root)} {prose(wording.caption(event))}{source(event.location, root)}</li>"
    yield "</ol>"
    if finding.values:
        has_before = any(value.before is not None for value in finding.values)
        yield "<table><tr><td></td><th>before</th><th>after</th></tr>" if has_before else "<table>"
        for value in finding.values:
            before = f"<td>{text(value.before or '')}</td>" if has_before else ""
            yield f"<tr><th>{text(value.name)}</th>{before}<td>{text(value.value)}</td></tr>"
        yield "</table>"
    if finding.evidence:
        yield labelled("evidence", finding.evidence)
    if finding.provisional:
        yield f"<p><i>{wording.PROVISIONAL}</i></p>"
    if finding.help:
        yield labelled("help", finding.help)
    for edit in finding.edits:
        tagged = (({"-": "del", "+": "ins"}.get(line[0], "span"), line) for line in wording.diff_in_context(edit))
        lines = "".join(f"<{tag}>{text(line)}</{tag}>" for tag, line in tagged)
        yield f"{place(Location(edit.file, edit.line), root)}<pre>{lines}</pre>"

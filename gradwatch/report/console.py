"""The report for a terminal, a pipe or a log. All text goes through `Text`, so none of it is read as markup."""

import os
import re
from collections.abc import Iterator
from typing import TextIO

from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.measure import Measurement
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from gradwatch.model.report import Finding, Location, ReportData
from gradwatch.report import curves, tree, wording

_COLOURS = {"error": "bold red", "warning": "bold yellow", "note": "bold blue"}
_OUTCOMES = {"passed": "green", "failed": "bold yellow", "skipped": "dim"}
_CODE = r"`[^`]*`"
# Stands for a space inside backticks while rich wraps, so that code to be copied stays on one line.
_UNBREAKABLE_SPACE = "\N{BRAILLE PATTERN BLANK}"


def render(report: ReportData, stream: TextIO, *, tensors: bool = False, parameters: bool = False) -> str:
    """The report as it should be written to `stream`: in its width, encoding and colours."""
    console = Console(file=stream, force_jupyter=False, color_system=None if os.environ.get("NO_COLOR") else "auto")
    if not console.is_terminal and "COLUMNS" not in os.environ:
        console.width = 80
    console.width = max(console.width, 40)
    # Rendered, not printed: rich answers a broken pipe by ending the process.
    segments = console.render(_view(report, tensors, parameters, console.options.ascii_only))
    text = "".join(s.style.render(s.text) if s.style and console.color_system else s.text for s in segments)
    return "".join(line.rstrip(" ") + "\n" for line in text.replace(_UNBREAKABLE_SPACE, " ").splitlines())


def _view(report: ReportData, tensors: bool, parameters: bool, is_ascii: bool) -> RenderableType:
    """The table, each finding's details, the ledger and the tree if asked for, and the verdict."""
    parts: list[RenderableType] = []
    findings = wording.by_severity(report.findings)
    if findings:
        parts += [Text(), _findings_table(findings, report.root), Text()]
    for finding in findings:
        parts += [*_details(finding, report.root), Text()]
    if tensors and report.tensors:
        parts += [_ledger_table(report), Text()]
    if parameters:
        parts += [
            _tree_table(report, is_ascii) if report.parameters else Text("this report lists no parameters"),
            Text(),
        ]
    parts += [_labelled(label, sentence, _OUTCOMES[label]) for label, sentence in wording.experiments(report)]
    parts += [_labelled(label, sentence, "yellow") for label, sentence in wording.caveats(report)]
    verdict = _text(wording.verdict(report), "green" if wording.is_clean(report) else "bold")
    # Alone, the verdict stays on one line, however narrow the terminal.
    is_alone = not parts
    line = Text.assemble(("gradwatch: ", "bold"), verdict, no_wrap=is_alone, overflow="ignore" if is_alone else "fold")
    return Group(*parts, line, *_course(report, is_ascii))


def _course(report: ReportData, is_ascii: bool) -> list[RenderableType]:
    grid = Table.grid(padding=(0, 2, 0, 0))
    for is_prose in (True, False, False, True):
        grid.add_column(no_wrap=not is_prose, overflow="fold")
    for label, span, sparkline, remark in curves.lines(report, is_ascii):
        grid.add_row(_text(label, "dim"), Text(span), Text(sparkline), _prose(remark))
    return [Padding(grid, (0, 0, 0, 2))] if grid.rows else []


def _text(text: str, style: str = "") -> Text:
    return Text(wording.printable(text).expandtabs(4), style, overflow="fold")


def _prose(text: str, style: str = "") -> Text:
    text = re.sub(_CODE, lambda code: code[0].replace(" ", _UNBREAKABLE_SPACE) if len(code[0]) <= 70 else code[0], text)
    prose = _text(text, style)
    prose.highlight_regex(_CODE, "cyan")
    return prose


def _hanging(head: Text, body: Text, indent: int = 0) -> RenderableType:
    """`body` wraps beside `head`."""
    grid = Table.grid(padding=(0, 1, 0, 0))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    grid.add_row(head, body)
    return Padding(grid, (0, 0, 0, indent))


def _labelled(label: str, text: str, style: str, indent: int = 0) -> RenderableType:
    return _hanging(Text(f"{label}:", style), _prose(text), indent)


def _table(*headers: str, numeric: tuple[str, ...]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for header in headers:
        table.add_column(header, overflow="fold", justify="right" if header in numeric else "left")
    return table


def _findings_table(findings: list[Finding], root: str) -> Table:
    is_exact = all(finding.last_well is None for finding in findings)
    headers = ("severity", "rule", "tensors", "first\nstep" if is_exact else "step", "count", "location")
    table = _table(*headers, numeric=headers[3:5])
    for index in (0, 1, 3, 4):
        table.columns[index].no_wrap = True
    for finding in findings:
        where = _text(wording.place(finding.location, root, brief=True))
        if finding.ranks:
            where.append(f"\n{wording.rank_phrase(wording.spans(finding.ranks))}")
        when = "" if is_exact else "first at\n" if finding.last_well is None else "seen at\n"
        table.add_row(
            Text(finding.severity, _COLOURS[finding.severity]),
            _text(finding.rule),
            _text(wording.tensor_label(finding), "cyan"),
            Text(f"{when}{finding.first_step:,}"),
            Text(f"{finding.count:,}" if finding.last_well is None else f"at least\n{finding.count:,}"),
            where,
        )
    return table


def _details(finding: Finding, root: str) -> Iterator[RenderableType]:
    label = _text(f"{finding.severity}[{finding.rule}]", _COLOURS[finding.severity])
    yield Text.assemble(label, ": ", _prose(finding.message, "bold"), overflow="fold")
    yield _hanging(Text("-->", "dim"), _placed(finding.location, wording.occurrence(finding), root), 2)
    if all(event.location != finding.location for event in finding.events):
        yield from _source(finding.location, root)
    for event in finding.events:
        yield Padding(_placed(event.location, wording.caption(event), root), (0, 0, 0, 2))
        yield from _source(event.location, root)
    if finding.values:
        yield Padding(_values_table(finding), (0, 0, 0, 2))
    if finding.evidence:
        yield _labelled("evidence", finding.evidence, "bold")
    if finding.provisional:
        yield Text(wording.PROVISIONAL, "dim")
    if finding.help:
        yield _labelled("help", finding.help, "bold green")
    for edit in finding.edits:
        yield Padding(_text(wording.place(Location(edit.file, edit.line), root), "blue"), (0, 0, 0, 2))
        for line in wording.diff_in_context(edit):
            colour = {"-": "red", "+": "green", " ": "dim"}[line[0]]
            yield _hanging(Text(line[0], colour), _text(line[2:], colour), 4)


def _placed(location: Location, caption: str, root: str) -> Text:
    return Text.assemble(_text(wording.place(location, root), "blue"), "  ", _prose(caption), overflow="fold")


def _source(location: Location, root: str) -> Iterator[RenderableType]:
    if location.source:
        yield _hanging(Text("|", "dim"), _text(location.source), 4)
    if library := location.library:
        yield Padding(_text(f"in {wording.place(library, root)}", "dim"), (0, 0, 0, 4))
        if library.source:
            yield _hanging(Text("|", "dim"), _text(library.source, "dim"), 4)


def _values_table(finding: Finding) -> Table:
    has_before = any(value.before is not None for value in finding.values)
    table = Table(box=None, show_header=has_before, header_style="dim", pad_edge=False)
    for header in ("", "before", "after") if has_before else ("", ""):
        table.add_column(header, overflow="fold")
    for value in finding.values:
        before = [_text(value.before or "")] if has_before else []
        table.add_row(_text(value.name, "dim"), *before, _text(value.value))
    return table


class _Dotted:
    """A module's path, which wraps between its parts."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement.get(console, options, _text(self._path))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        lines = [""]
        for part in re.split(r"(?=[. ])", self._path):
            if lines[-1] and len(lines[-1] + part) > options.max_width:
                lines.append("")
            lines[-1] += part
        yield from map(_text, lines)


def _tree_table(report: ReportData, is_ascii: bool) -> Table:
    table = _table("parameters", *tree.HEADERS, numeric=tree.HEADERS[1:4])
    for column in table.columns[1:]:
        column.no_wrap = True
    for line in tree.lines(report.parameters):
        style = "bold yellow" if line.stands_out else "dim" if line.status == "frozen" else ""
        label = Padding(_Dotted(line.label), (0, 0, 0, min(2 * line.depth, 16)))
        table.add_row(label, *map(Text, line.cells(is_ascii)), style=style)
    return table


def _ledger_table(report: ReportData) -> Table:
    headers = ("tensors", "_version", "passes\nheld", "backward\npasses", "clears", "updates")
    table = _table(*headers, numeric=headers[1:])

    def tally(count: int, last: Location | None) -> Text:
        where = [_text(wording.place(last, report.root, brief=True), "blue")] if last else []
        return Text("\n", overflow="fold").join([Text(f"{count:,}"), *where])

    for cohort in report.tensors:
        name = cohort.name.replace("`", "")
        if cohort.count > 1 and not name.endswith("tensors)"):
            name += f" ({wording.plural(cohort.count, 'tensor')})"
        table.add_row(
            Text.assemble(_text(name, "cyan"), (f"\nid {cohort.id:#x}", "dim"), overflow="fold"),
            Text(f"{cohort.version}\ngrad {'-' if cohort.grad_version is None else cohort.grad_version}"),
            Text(f"{cohort.accumulated:,}"),
            tally(cohort.backwards, cohort.last_backward),
            tally(cohort.clears, cohort.last_clear),
            tally(cohort.updates, cohort.last_update),
        )
    return table

"""This module lays a report out with rich, for a terminal, a pipe or a log.

All output is as wide as `COLUMNS` says. Without that variable it is as wide as the terminal, or 80 columns for a pipe
or a file. It is never laid out for fewer than 40.

Import this module only through `streams.py`, which keeps rich's import from changing the program's random state.
"""

import os
import re
from collections.abc import Iterator, Sequence
from typing import TextIO

from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.measure import Measurement
from rich.padding import Padding
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

from gradwatch.model.report import Finding, Location, ReportData
from gradwatch.report import curves, incident_text, tree, wording
from gradwatch.report.finding_text import FindingText
from gradwatch.report.styled import SEVERITY_STYLES, UNBREAKABLE_SPACE, hanging, labelled, plain, prose

_WIDTH_WITHOUT_TERMINAL = 80
_NARROWEST = 40
_MOST_INCIDENTS = 5
_OUTCOMES = {"passed": "green", "failed": "bold yellow", "skipped": "dim"}


class _Console(Console):
    """This is rich's console, but a broken pipe does not end the process."""

    def on_broken_pipe(self) -> None:
        """Raise, where rich would end the process. That process is the user's program."""
        raise BrokenPipeError


def _segments(console: Console, report: ReportData, tensors: bool, parameters: bool) -> Iterator[Segment]:
    """Lay the report out in the console's width, with no spaces at the ends of its lines."""
    view = _view(report, tensors, parameters, console.options.ascii_only, console.width)
    for line in Segment.split_lines(console.render(view)):
        while line and not line[-1].text.strip(" "):
            line.pop()
        for number, segment in enumerate(line, 1):
            text = segment.text.rstrip(" ") if number == len(line) else segment.text
            yield Segment(text.replace(UNBREAKABLE_SPACE, " "), segment.style)
        yield Segment.line()


def _console(stream: TextIO) -> Console:
    """Return a console for the stream, of the width that the module's docstring states."""
    console = _Console(file=stream, force_jupyter=False, color_system=None if os.environ.get("NO_COLOR") else "auto")
    if not console.is_terminal and "COLUMNS" not in os.environ:
        console.width = _WIDTH_WITHOUT_TERMINAL  # rich would take the width of a terminal on stdin or stdout
    console.width = max(console.width, _NARROWEST)
    return console


def render(report: ReportData, stream: TextIO, *, tensors: bool = False, parameters: bool = False) -> str:
    """Return the report as it should be written to `stream`: in its width, encoding and colours."""
    console = _console(stream)
    with console.capture() as capture:
        console.print(Segments(list(_segments(console, report, tensors, parameters))), end="", crop=False)
    return capture.get()


def render_findings(findings: Sequence[Finding], root: str, stream: TextIO) -> str:
    """Return the details of these findings alone, without the table and the closing lines."""
    console = _console(stream)
    details = FindingText(root, console.width, console.options.ascii_only, with_internals=False)
    with console.capture() as capture:
        console.print(Group(*(line for finding in findings for line in details.lines(finding))))
    return "".join(line.rstrip() + "\n" for line in capture.get().replace(UNBREAKABLE_SPACE, " ").splitlines())


def print_to_terminal(report: ReportData, stream: TextIO, *, tensors: bool = False, parameters: bool = False) -> None:
    """Have rich write the report itself. An old Windows console takes its colours through calls, not escapes."""
    console = _console(stream)
    segments = _segments(console, report, tensors, parameters)
    encodable = [segment._replace(text=wording.encodable(segment.text, stream)) for segment in segments]
    console.print(Segments(encodable), end="", crop=False)


def _view(report: ReportData, tensors: bool, parameters: bool, is_ascii: bool, width: int) -> RenderableType:
    """Put the whole report together.

    The table of findings and their details come first, then the tables of `--tensors` and `--parameters`.
    The experiments, caveats and verdict follow, and last the curves, the spikes and NaNs, and the data that was seen.
    """
    parts: list[RenderableType] = []
    findings = wording.by_severity(report.findings)
    details = FindingText(report.root, width, is_ascii, with_internals=tensors)
    if findings:
        parts += [Text(), _findings_table(findings, report.root, width), Text()]
    for finding in findings:
        parts += [*details.lines(finding), Text()]
    if tensors and report.tensors:
        parts += [_tensors_table(report), Text()]
    if parameters:
        parts += [
            _tree_table(report, is_ascii) if report.parameters else Text("this report lists no parameters"),
            Text(),
        ]
    parts += [labelled(label, sentence, _OUTCOMES[label]) for label, sentence in wording.experiments(report)]
    parts += [labelled(label, sentence, "yellow") for label, sentence in wording.caveats(report)]
    verdict = plain(wording.verdict(report), "green" if wording.is_clean(report) else "bold")
    # Alone, the verdict stays on one line, however narrow the terminal.
    is_alone = not parts
    line = Text.assemble(("gradwatch: ", "bold"), verdict, no_wrap=is_alone, overflow="ignore" if is_alone else "fold")
    return Group(*parts, line, *_curve_lines(report, is_ascii, width), *_incidents(report), *_loader_lines(report))


def _loader_lines(report: ReportData) -> Iterator[RenderableType]:
    """Yield the lines on the training and evaluation data that `check` has seen."""
    for seen in report.data:
        yield hanging(Text(f"{seen.use:11}", "bold"), plain(seen.summary))
        width = max((plain(name).cell_len for name, _ in seen.fields), default=0)
        for name, phrase in seen.fields:
            yield hanging(plain(name.ljust(max(width, 9)), "cyan"), plain(phrase), 2)


def _incidents(report: ReportData) -> Iterator[RenderableType]:
    """Yield the lines on the first few spikes and NaNs."""
    for incident in report.incidents[:_MOST_INCIDENTS]:
        title = Text(f"{incident_text.title(incident)}: ", "yellow")
        yield Padding(Text.assemble(title, prose(incident_text.course(incident))), (0, 0, 0, 2))
        for label, phrase in incident_text.details(incident, report.root):
            yield hanging(Text(f"{label:8}", "dim"), prose(phrase), 4)
    if more := incident_text.more(report, _MOST_INCIDENTS):
        yield Text(f"  {more}")


def _curve_lines(report: ReportData, is_ascii: bool, width: int) -> Iterator[RenderableType]:
    """Yield an aligned line for each curve of the run. A remark that has no room beside its line goes below it."""
    rows = list(curves.lines(report, is_ascii))
    label_width = max((plain(row.label).cell_len for row in rows), default=0)
    span_width = max((plain(row.span).cell_len for row in rows), default=0)
    sparkline_width = max((plain(row.sparkline).cell_len for row in rows), default=0)
    gap = 2
    span_column = gap + label_width + gap
    sparkline_column = span_column + span_width + gap
    remark_column = sparkline_column + sparkline_width + gap
    for label, span, sparkline, remark in rows:
        line = Text.assemble(" " * gap, plain(label, "dim"), overflow="fold")
        is_remark_below = bool(remark) and remark_column + len(remark) > width
        cells = [(span, span_column), (sparkline, sparkline_column)]
        if not is_remark_below:
            cells.append((remark, remark_column))
        for text, column in cells:
            if text:
                line.pad_right(max(column - line.cell_len, gap))
                line.append(prose(text))
        yield line
        if is_remark_below:
            yield Text.assemble("    ", prose(remark), overflow="fold")


def _table(*headers: str, numeric: tuple[str, ...]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for header in headers:
        table.add_column(header, overflow="fold", justify="right" if header in numeric else "left")
    return table


def _findings_table(findings: list[Finding], root: str, width: int) -> Table:
    """Make the summary table of the findings. No word is broken, so the tensors' column goes if there is no room."""
    rows = [_cells(finding, root) for finding in findings]
    headers = ["severity", "rule", "tensors", "step", "count", "location"]
    least_widths = {
        header: max(Text(part).cell_len for row in rows for part in (header, *_unbroken_parts(header, row[header])))
        for header in headers
    }
    if sum(least_widths.values()) + 2 * (len(headers) - 1) > width:
        headers.remove("tensors")
    wrapping_column = "tensors" if "tensors" in headers else "location"
    table = _table(*headers, numeric=("step", "count"))
    for column, header in zip(table.columns, headers):
        column.no_wrap = header != wrapping_column
    for row in rows:
        table.add_row(*map(row.__getitem__, headers))
    return table


def _unbroken_parts(header: str, cell: Text) -> list[str]:
    return cell.plain.split(" " if header == "tensors" else "\n")


def _cells(finding: Finding, root: str) -> dict[str, Text]:
    """Return a finding's cells by column. One that is checked only on some steps shows "by N" and "N+"."""
    where = plain(wording.place(finding.location, root, brief=True))
    if finding.ranks:
        where.append(f"\n{wording.rank_phrase(wording.spans(finding.ranks))}")
    # Only such a check sets `last_well`, which is the last step at which that check passed.
    is_exact = finding.last_well is None
    is_first_step_known = is_exact or finding.last_well == finding.first_step - 1
    return {
        "severity": Text(finding.severity, SEVERITY_STYLES[finding.severity]),
        "rule": plain(finding.rule),
        "tensors": plain(wording.tensor_label(finding), "cyan"),
        "step": Text(f"{finding.first_step:,}" if is_first_step_known else f"by {finding.first_step:,}"),
        "count": Text(f"{finding.count:,}" if is_exact else f"{finding.count:,}+"),
        "location": where,
    }


class _ModulePath:
    """rich renders this as a module's dotted path, and wraps it only between its parts."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement.get(console, options, plain(self._path))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        lines = [""]
        for part in re.split(r"(?=[. ])", self._path):
            if lines[-1] and len(lines[-1] + part) > options.max_width:
                lines.append("")
            lines[-1] += part
        yield from map(plain, lines)


def _tree_table(report: ReportData, is_ascii: bool) -> Table:
    """Make the table for `--parameters`, which shows what trained as a tree of modules."""
    table = _table("parameters", *tree.HEADERS, numeric=tree.HEADERS[1:4])
    for column in table.columns[1:]:
        column.no_wrap = True
    for line in tree.lines(report.parameters):
        style = ""
        if line.stands_out:
            style = "bold yellow"
        elif line.status == "frozen":
            style = "dim"
        label = Padding(_ModulePath(line.label), (0, 0, 0, min(2 * line.depth, 16)))
        table.add_row(label, *map(Text, line.cells(is_ascii)), style=style)
    return table


def _tensors_table(report: ReportData) -> Table:
    """Make the table for `--tensors`, with a row for each group of tensors that have the same history.

    "Passes held" is the number of backward passes whose gradients are summed in `.grad` at the end.
    """
    headers = ("tensors", "_version", "passes\nheld", "backward\npasses", "clears", "updates")
    table = _table(*headers, numeric=headers[1:])

    def tally(count: int, last: Location | None) -> Text:
        where = [plain(wording.place(last, report.root, brief=True), "blue")] if last else []
        return Text("\n", overflow="fold").join([Text(f"{count:,}"), *where])

    for cohort in report.tensors:
        name = cohort.name.replace("`", "")
        if cohort.count > 1 and not name.endswith("tensors)"):
            name += f" ({wording.plural(cohort.count, 'tensor')})"
        table.add_row(
            Text.assemble(plain(name, "cyan"), (f"\nid {cohort.id:#x}", "dim"), overflow="fold"),
            Text(f"{cohort.version}\ngrad {'-' if cohort.grad_version is None else cohort.grad_version}"),
            Text(f"{cohort.accumulated:,}"),
            tally(cohort.backwards, cohort.last_backward),
            tally(cohort.clears, cohort.last_clear),
            tally(cohort.updates, cohort.last_update),
        )
    return table

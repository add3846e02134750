"""This module lays out the details of one finding for the console, in the style of rustc's errors.

They are its headline, the user's source lines with what happened on each, the evidence, the help and the patch.
"""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from gradwatch.model.report import Edit, Finding, Location, RelatedLine
from gradwatch.model.values import Value
from gradwatch.report import wording
from gradwatch.report.styled import SEVERITY_STYLES, hanging, labelled, plain, prose

_INTERNALS = frozenset({"id()", "_version", "is_leaf", "requires_grad", "backward passes since the last clear"})
"""These values are shown only under `--tensors`."""
_GUTTER = 5
"""This is the width of the line numbers."""
_BAR_WIDTH = len(" | ")
_GAP = 3
"""This many spaces separate a source line from its *caption*, which says what happened on it."""


class FindingText:
    """Findings are laid out for one console width. Paths are shown from `root`."""

    def __init__(self, root: str, width: int, is_ascii: bool, with_internals: bool) -> None:
        self._root, self._width, self._with_internals = root, width, with_internals
        self._bar, self._arrow = ("|", "->") if is_ascii else ("│", "→")

    def lines(self, finding: Finding) -> Iterator[RenderableType]:
        """Yield all the lines of one finding."""
        label = plain(f"{finding.severity}[{finding.rule}]", SEVERITY_STYLES[finding.severity])
        yield Text.assemble(label, ": ", prose(finding.message, "bold"), overflow="fold")
        where = plain(wording.place(finding.location, self._root), "blue")
        yield hanging(Text("-->", "dim"), Text.assemble(where, ", ", wording.occurrence(finding)), 2)
        yield from self._source_lines(finding)
        if values := [value for value in finding.values if self._with_internals or value.name not in _INTERNALS]:
            yield labelled("values", "; ".join(map(self._value, values)), "bold")
        if finding.evidence:
            yield labelled("evidence", finding.evidence, "bold")
        if finding.provisional:
            yield Text(wording.PROVISIONAL, "dim")
        if finding.help:
            yield labelled("help", finding.help, "bold green")
        file = finding.location.file
        for edit in finding.edits:
            yield from self._file_name(Location(edit.file, edit.line), file)
            yield from self._patch(edit)
            file = edit.file

    def _value(self, value: Value) -> str:
        change = value.value if value.before is None else f"{value.before} {self._arrow} {value.value}"
        return f"{value.name} {change}"

    def _source_lines(self, finding: Finding) -> Iterator[RenderableType]:
        """Show each line once, with all that happened on it. The finding's own file comes first."""
        files: dict[str, dict[int, tuple[Location, list[RelatedLine]]]] = {finding.location.file: {}}
        for event in finding.events:
            lines = files.setdefault(event.location.file, {})
            lines.setdefault(event.location.line, (event.location, []))[1].append(event)
        if finding.location.source:
            files[finding.location.file].setdefault(finding.location.line, (finding.location, []))
        for file, lines in files.items():
            rows = [(location, _caption(events, finding)) for _, (location, events) in sorted(lines.items())]
            # The captions line up behind the longest source line that has room for its own.
            lengths = [len(plain(location.source)) for location, text in rows if self._fits(location.source, text)]
            column = max(lengths, default=0) if file else 0
            if rows:
                yield from self._file_name(rows[0][0], finding.location.file)
            for location, text in rows:
                yield from self._line(location, text, column)

    def _fits(self, source: str, caption: str, column: int = 0) -> bool:
        """Is there room for the caption beside a source line that is padded to `column`?"""
        return (
            _GUTTER + _BAR_WIDTH + max(plain(source).cell_len, column) + _GAP + plain(caption).cell_len <= self._width
        )

    def _file_name(self, location: Location, current: str) -> Iterator[RenderableType]:
        """Yield a line that names the location's file, if that is not the current one."""
        if location.file != current:
            yield hanging(Text(":::", "dim"), plain(wording.place(location, self._root), "blue"), 2)

    def _line(self, location: Location, caption: str, column: int) -> Iterator[RenderableType]:
        """Yield a source line with its caption: beside it at `column` if it fits, and otherwise below."""
        code = plain(location.source)
        is_beside = bool(caption) and self._fits(location.source, caption)
        if is_beside:
            padding = column - code.cell_len if self._fits(location.source, caption, column) else 0
            gap = _GAP if code else 0
            code = Text.assemble(code, " " * (max(padding, 0) + gap), prose(caption, "dim"))
        yield self._row(str(location.line or "?"), code)
        if caption and not is_beside:
            yield self._row("", Padding(prose(caption, "dim"), (0, 0, 0, 2)))
        if location.library:
            yield self._row("", plain(f"  in {wording.place(location.library, self._root)}", "dim"))

    def _row(self, margin: str, body: RenderableType, style: str = "dim") -> RenderableType:
        return hanging(Text(f"{margin:>{_GUTTER}} {self._bar}", style), body)

    def _patch(self, edit: Edit) -> Iterator[RenderableType]:
        """Yield an edit as a diff.

        One that only adds lines is shown with the line below them, or else the line above.
        """
        context = () if edit.removed else [line for line in edit.below if line.strip()] or edit.above
        is_below = bool(context) and context[0] in edit.below
        removed = [line.rstrip("\r\n") for line in edit.removed]
        added = [line.rstrip("\r\n") for line in edit.added]
        unchanged = [line.rstrip("\r\n") for line in context]
        texts = [*removed, *added, *unchanged]
        indent = min((len(text) - len(text.lstrip()) for text in texts if text.strip()), default=0)
        rows = [(f"{number} -", text, "red") for number, text in enumerate(removed, edit.line)]
        rows += [("+", text, "green") for text in added]
        if is_below:
            rows.append((str(edit.line), unchanged[-1], "dim"))
        elif unchanged:
            rows.insert(0, (str(edit.line - 1), unchanged[-1], "dim"))
        for margin, text, style in rows:
            yield self._row(margin, plain(text[indent:], style), style)


def _caption(events: Sequence[RelatedLine], finding: Finding) -> str:
    """Join what happened on one line. A step is named only if it is not the finding's first."""
    texts = (event.text if event.step == finding.first_step else wording.caption(event) for event in events)
    return "; ".join(dict.fromkeys(texts))

"""This module puts the result of `gradwatch compare` into words, for the terminal. `page.py` uses its phrases too.

To the user, runs A and B "part" at the first point where they differ. Steps are numbered as in run A. A run's `start`
is its first step that the other has too, which is above 1 if the other was resumed there. `common` counts the shared
steps, and `judged` is the last in which rounding was still small enough for a difference to show.
"""

from __future__ import annotations

import re
import textwrap
from itertools import groupby

from gradwatch.records.result import Change, ComparisonData, Difference, RunSummary, Search, SourceLine
from gradwatch.report.wording import plural, printable

_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]", re.DOTALL)
_LOSS_COLUMNS = 6
_MOST_DIFF_LINES = 30
_MANY_TIMES = 1.9
"""From this ratio of norms on, a difference is told as "2 times larger" and not as a percentage."""
_Line = tuple[str, int]
"""This holds a line's text, and the indent with which it goes on if it is wrapped."""
_STAGES = {
    "weights": "the weights",
    "data": "the batch",
    "forward": "the forward pass",
    "loss": "the loss",
    "gradient": "the gradient",
    "update": "the update",
    "evaluation": "the evaluation",
    "saved": "the saved weights",
}
_ENDINGS = {"finished": "", "stopped": " and was stopped", "crashed": " and crashed", "killed": " and was cut off"}


def describe(result: ComparisonData, width: int | None = None) -> str:
    """Return the whole text. With a `width`, longer lines are wrapped, and the table of losses has fewer columns."""
    first = result.first
    rows = evidence(result)
    lines = [(headline(result), 2)]
    if first is None:
        lines += _rows(rows, width)
        last_common_step = result.runs[0].start + result.common - 1
        if result.judged < last_common_step:
            lines += _losses(result, result.judged, width)
    else:
        lines += _search(result)
        source_rows = [(f"in `{run.name}`", _quoted_line(line)) for run, line in zip(result.runs, first.lines) if line]
        if first.lines[0] and first.lines[0] == first.lines[1]:
            lines += [(f"  {_quoted_line(first.lines[0])}", 4), *_rows(rows, width)]
        else:
            lines += _rows(source_rows + rows, width)
        lines += _losses(result, first.step, width)
    lines += [(f"{label}: {text}", 2) for label, text in remarks(result)]
    return "\n".join(_wrapped(printable(text), indent, width) for text, indent in lines)


def _wrapped(text: str, indent: int, width: int | None) -> str:
    if width is None or len(text) <= width:
        return text
    return textwrap.fill(text, max(width, 2 * indent, 1), subsequent_indent=" " * indent, break_on_hyphens=False)


def remarks(result: ComparisonData) -> list[tuple[str, str]]:
    """Return the hints, the reasons why a difference may have been missed, and the notes, each with its label."""
    hints = [("help", text) for text in (result.first.help if result.first else "", result.advice) if text]
    return hints + [("not judged", reason) for reason in result.unjudged] + [("note", note) for note in result.notes]


def where(result: ComparisonData) -> str:
    """Say where the runs first differ, as in "at step 1, in the loss"."""
    if (first := result.first) is None:
        return "nowhere"
    stage = _STAGES[first.stage] + (f" of `{first.names[0]}`" if first.stage == "forward" else "")
    unit = "step" if result.unit == "update" else "backward pass"
    when = f"at {unit} {first.step}"
    if first.stage in ("evaluation", "saved"):
        when = f"after {unit} {first.step}" if first.step else f"before the first {unit}"
    return f"{when}, in {stage}" + (f", on rank {first.rank}" if first.rank else "")


def search_title(result: ComparisonData, search: Search) -> str:
    what = "the change that does it" if len(result.changes) == 1 else "the changes that do it together"
    among = f"{plural(search.commits, 'commit')} and " if search.commits else ""
    return f"{what}, of {among}{plural(search.hunks, 'hunk')}, found in {plural(search.runs, 'run')}"


def origin(change: Change) -> str:
    """Name the commit of a blamed hunk by its short hash and subject."""
    return f"{change.commit[:7]} {change.subject}" if change.commit else "not committed"


def _search(result: ComparisonData) -> list[_Line]:
    """Return the lines on what `--bisect` found: the blamed hunks by commit, and the conclusion."""
    if result.search is None:
        return []
    lines = [(f"{search_title(result, result.search)}:", 2)] if result.changes else []
    for commit, changes in groupby(result.changes, origin):
        lines.append((f"  {commit}", 4))
        for change in changes:
            diff = change.diff.expandtabs(4).split("\n")
            lines += [(f"  {change.file}:{change.line}", 4), *((f"  {line}", 4) for line in diff[:_MOST_DIFF_LINES])]
            if len(diff) > _MOST_DIFF_LINES:
                lines.append((f"  and {plural(len(diff) - _MOST_DIFF_LINES, 'more line')}", 4))
    return [*lines, (result.search.conclusion, 2), ("", 0)]


def headline(result: ComparisonData) -> str:
    """Return the verdict in one line."""
    if result.first:
        return f"the runs part {where(result)}"
    if all(step.tolerance is None for step in result.steps):
        return "no step of the runs could be judged"
    start = result.runs[0].start
    span = f"steps {start} to {result.judged}" if result.judged > start else f"step {start}"
    if result.unjudged:
        return f"no difference was found in {span}, but not all could be judged"
    return f"the runs are the same in {span}"


def evidence(result: ComparisonData) -> list[tuple[str, str]]:
    """Give what the headline rests on, as labels and phrases."""
    rows = _evidence_of_difference(result, result.first) if result.first else _evidence_of_same(result)
    return [(label, phrase) for label, phrase in rows if phrase]


def _percent(share: float) -> str:
    """Format a share as a percentage with two digits, or a tiny one as a plain number such as 3e-07."""
    return f"{float(f'{100 * share:.2g}'):g}%" if share >= 1e-6 or not share else f"{share:.0e}"


def _rows(rows: list[tuple[str, str]], width: int | None) -> list[_Line]:
    """Lay out labelled phrases in two aligned columns."""
    longest = max((len(label) for label, _ in rows), default=0)
    indent = longest + 4 if width is None or longest + 4 <= width // 2 else 4
    return [(f"  {label:<{longest}}  {text}", indent) for label, text in rows]


def _count(number: int, result: ComparisonData) -> str:
    return plural(number, result.unit, "s" if result.unit == "update" else "es")


def _evidence_of_same(result: ComparisonData) -> list[tuple[str, str]]:
    """Return the labelled phrases for runs in which no difference was found."""
    a, b = result.runs
    judged = [step for step in result.steps if step.tolerance is not None]
    largest = max((step.gradient or 0.0 for step in judged), default=0.0)
    tightest = min((step.tolerance or 0.0 for step in judged), default=0.0)
    tolerance = " to ".join(dict.fromkeys(map(_percent, (tightest, result.tolerance))))
    gradients = f"differ by about {_percent(largest)} at most" if largest else "show no difference"
    rows = [
        ("gradients", gradients if any(step.gradient is not None for step in judged) else ""),
        ("tolerance", f"{tolerance} of each tensor's gradient, for {result.precision}"),
        ("compared", "backward passes, as neither run has an update" if result.unit != "update" else ""),
        *_evaluations_and_saves(result),
        *_resumption(result),
    ]
    if a.steps - a.start != b.steps - b.start or "killed" in (a.ending, b.ending):
        lengths = (f"`{run.name}` has {_count(run.steps, result)}{_ENDINGS[run.ending]}" for run in result.runs)
        rows.append(("lengths", ", ".join(lengths)))
    return rows


def _evaluations_and_saves(result: ComparisonData) -> list[tuple[str, str]]:
    """Say how many evaluations and saves agreed, or why there were none to compare."""
    counts = {"evaluation": result.evaluations, "save": result.saves}
    agreeing = " and ".join(plural(count, noun) for noun, count in counts.items() if count)
    absent = " and ".join(f"{noun}s" for noun, count in counts.items() if count is None)
    is_cut = any(run.ending != "finished" for run in result.runs)
    reason = "neither run got that far" if is_cut else "none was seen in either run"
    return [("also the same", agreeing), ("not compared", absent and f"{absent}: {reason}")]


def _resumption(result: ComparisonData) -> list[tuple[str, str]]:
    """Say at which step of one run the other was resumed. The phrase is empty if neither was."""
    a, b = result.runs
    resumed, original = (b, a) if a.start > 1 else (a, b)
    text = f"`{resumed.name}` begins with the weights of step {original.start} of `{original.name}`"
    return [("lined up", text if original.start > 1 else "")]


def _quoted_line(line: SourceLine) -> str:
    return f"{_INSTALLED.sub('', line.file)}:{line.line}  {line.source}".rstrip()


def _evidence_of_difference(result: ComparisonData, first: Difference) -> list[tuple[str, str]]:
    """Return the labelled phrases about the first difference."""
    a, b = result.runs
    size = ""
    if first.size is not None and first.tolerance is not None:
        size = f", by about {_percent(first.size)}; rounding explains {_percent(first.tolerance)}"
    if first.ratio and not 1 / _MANY_TIMES < first.ratio < _MANY_TIMES:
        times, larger = (first.ratio, b) if first.ratio > 1 else (1 / first.ratio, a)
        size = f", which is {float(f'{times:.2g}'):g} times larger in `{larger.name}`"
    is_afterwards = first.stage in ("evaluation", "saved") or first.step > result.judged
    count = min(result.judged, first.step) - a.start
    if is_afterwards:  # that step itself has agreed too
        count += 1
    so_far = filter(None, (f"{_count(count, result)} before it" if count > 0 else "", first.same_so_far))
    rows = [*_resumption(result), ("same so far", ", then ".join(so_far)), ("differs", first.what + size)]
    rows.append(("looks like", first.likeness))
    for setting in first.settings:
        rows.append((setting.name, f"{setting.values[0]} in `{a.name}`, {setting.values[1]} in `{b.name}`"))
    if a.torch != b.torch:
        rows.append(("torch", f"{a.torch} in `{a.name}`, {b.torch} in `{b.name}`"))
    return rows


def _losses(result: ComparisonData, first: int, width: int | None) -> list[_Line]:
    """Tabulate the losses from step `first` of run A to the end, at wider and wider intervals."""
    start = result.runs[0].start
    first = max(first, start)
    span = max(run.steps - run.start for run in result.runs) - (first - start)
    if span < 0 or not any(loss is not None for run in result.runs for loss in run.losses):
        return []
    powers = (round(span ** (column / (_LOSS_COLUMNS - 2))) for column in range(_LOSS_COLUMNS - 1))
    steps = [first + later for later in sorted({0, *powers}) if later <= span]

    def cell(run: RunSummary, step: int) -> str:
        index = step - start + run.start - 1
        if index >= run.steps:
            return ""
        loss = run.losses[index]
        return "-" if loss is None else f"{loss:.6g}"

    table = [["loss at step", *map(str, steps)]]
    table += [[f"`{run.name}`", *(cell(run, step) for step in steps)] for run in result.runs]
    widths = [max(map(len, column)) for column in zip(*table)]
    while width is not None and len(widths) > 2 and sum(widths) + 2 * len(widths) > width:
        widths.pop()
    rows = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in table)
    return [("", 0), *((f"  {'  '.join(row)}".rstrip(), 4) for row in rows)]

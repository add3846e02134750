"""A comparison as text."""

from __future__ import annotations

import re

from gradwatch.records.result import ComparisonData, Difference, RunSummary, SourceLine
from gradwatch.report.wording import plural, printable

_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]", re.DOTALL)
_LOSS_COLUMNS = 6
_STAGES = {
    "weights": "the weights",
    "data": "the batch",
    "forward": "the forward pass",
    "loss": "the loss",
    "gradient": "the gradient",
    "update": "the update",
}
_ENDINGS = {"finished": "", "stopped": " and was stopped", "crashed": " and crashed", "killed": " and was cut off"}


def describe(result: ComparisonData) -> str:
    first, rows = result.first, facts(result)
    if first is None:
        is_cut = result.judged < result.runs[0].start + result.common - 1
        lines = [headline(result), *_rows(rows), *(_losses(result, result.judged) if is_cut else [])]
    else:
        places = [(f"in `{run.name}`", _place(line)) for run, line in zip(result.runs, first.lines) if line]
        is_one_line = first.lines[0] and first.lines[0] == first.lines[1]
        lines = [headline(result), *([f"  {places[0][1]}", *_rows(rows)] if is_one_line else _rows(places + rows))]
        lines += [*_losses(result, first.step), *[f"help: {first.help}"] * bool(first.help)]
    return "\n".join(map(printable, [*lines, *(f"{label}: {text}" for label, text in remarks(result))]))


def remarks(result: ComparisonData) -> list[tuple[str, str]]:
    """The labelled sentences that end each view."""
    return [("not judged", reason) for reason in result.unjudged] + [("note", note) for note in result.notes]


def headline(result: ComparisonData) -> str:
    if first := result.first:
        where = _STAGES[first.stage] + (f" of `{first.names[0]}`" if first.stage == "forward" else "")
        step = "step" if result.unit == "update" else "backward pass"
        return f"the runs part at {step} {first.step}, in {where}" + (f", on rank {first.rank}" if first.rank else "")
    if all(step.tolerance is None for step in result.steps):
        return "no step of the runs could be judged"
    start = result.runs[0].start
    span = f"steps {start} to {result.judged}" if result.judged > start else f"step {start}"
    if result.unjudged:
        return f"no difference was found in {span}, but not all could be judged"
    return f"the runs are the same in {span}"


def facts(result: ComparisonData) -> list[tuple[str, str]]:
    """What the headline rests on, as labels and phrases."""
    return [row for row in (_different(result, result.first) if result.first else _same(result)) if row[1]]


def _percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%" if share >= 1e-6 or not share else f"{share:.0e}"


def _rows(rows: list[tuple[str, str]]) -> list[str]:
    width = max((len(label) for label, _ in rows), default=0)
    return [f"  {label:<{width}}  {text}" for label, text in rows]


def _count(number: int, result: ComparisonData) -> str:
    return plural(number, result.unit, "s" if result.unit == "update" else "es")


def _same(result: ComparisonData) -> list[tuple[str, str]]:
    a, b = result.runs
    judged = [step for step in result.steps if step.tolerance is not None]
    largest = max((step.gradient or 0.0 for step in judged), default=0.0)
    tightest = min((step.tolerance or 0.0 for step in judged), default=0.0)
    tolerance = " to ".join(dict.fromkeys(map(_percent, (tightest, result.tolerance))))
    rows = [
        ("gradients", f"differ by about {_percent(largest)} at most" if largest else "have equal sketches"),
        ("tolerance", f"{tolerance} of each tensor's gradient, for {result.precision}"),
        ("compared", "backward passes, as neither run has an update" * (result.unit != "update")),
        *_extent(result),
    ]
    if a.steps - a.start != b.steps - b.start or "killed" in (a.ending, b.ending):
        lengths = (f"`{run.name}` has {_count(run.steps, result)}{_ENDINGS[run.ending]}" for run in result.runs)
        rows.append(("lengths", ", ".join(lengths)))
    return rows


def _extent(result: ComparisonData) -> list[tuple[str, str]]:
    a, b = result.runs
    resumed, whole = (b, a) if a.start > 1 else (a, b)
    text = f"`{resumed.name}` begins with the weights of step {whole.start} of `{whole.name}`"
    return [("lined up", text * (whole.start > 1))]


def _place(line: SourceLine) -> str:
    return f"{_INSTALLED.sub('', line.file)}:{line.line}  {line.source}".rstrip()


def _different(result: ComparisonData, first: Difference) -> list[tuple[str, str]]:
    a, b = result.runs
    size = ""
    if first.size is not None and first.tolerance is not None:
        size = f", by about {_percent(first.size)}; rounding explains {_percent(first.tolerance)}"
    earlier = _count(result.judged - a.start + (first.step > result.judged), result)
    so_far = [f"{earlier} before it"] * (first.step > a.start) + [first.same_so_far] * bool(first.same_so_far)
    rows = [*_extent(result), ("same so far", ", then ".join(so_far)), ("differs", first.what + size)]
    rows.append(("looks like", first.likeness))
    rows += [(one.name, f"{one.values[0]} in `{a.name}`, {one.values[1]} in `{b.name}`") for one in first.settings]
    if a.torch != b.torch:
        rows.append(("torch", f"{a.torch} in `{a.name}`, {b.torch} in `{b.name}`"))
    return rows


def _losses(result: ComparisonData, first: int) -> list[str]:
    """From step `first` of run A to the end, at wider and wider intervals."""
    start = result.runs[0].start
    span = max(run.steps - run.start for run in result.runs) - (first - start)
    if span < 0 or not any(loss is not None for run in result.runs for loss in run.losses):
        return []
    powers = (round(span ** (column / (_LOSS_COLUMNS - 2))) for column in range(_LOSS_COLUMNS - 1))
    steps = [first + later for later in sorted({0, *powers}) if later <= span]

    def cell(run: RunSummary, step: int) -> str:
        index = step - start + run.start - 1
        return "" if index >= run.steps else "-" if (loss := run.losses[index]) is None else f"{loss:.6g}"

    table = [["loss at step", *map(str, steps)]]
    table += [[f"`{run.name}`", *(cell(run, step) for step in steps)] for run in result.runs]
    widths = [max(map(len, column)) for column in zip(*table)]
    rows = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in table)
    return ["", *(f"  {'  '.join(row)}".rstrip() for row in rows)]

"""This module renders the comparison of two recorded runs, A and B, as one HTML file, for `gradwatch compare --html`.

The page has the first difference in words, both runs' losses, and the size of the difference by step and by module.
`report/web/comparison.js` draws the charts from the data that is made here, in which a `Bucket` sums up the values of a
range of steps. A run's `start` is its first step that the other has too.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from string import Template
from typing import Any, NamedTuple

from gradwatch.model.report import Bucket, Location
from gradwatch.records.result import ComparisonData
from gradwatch.records.step_pair import module_of
from gradwatch.records.text import evidence, headline, origin, remarks, search_title
from gradwatch.report import curves, heat_map, markup
from gradwatch.report.wording import printable

_CURVE_BUCKETS, _MAP_BUCKETS = 256, 100
Values = dict[int, float | None]
"""The values are kept by the step of run A. `None` stands for a value that is not finite, or unknown."""


def page(result: ComparisonData) -> str:
    """Return the whole comparison as one document that loads nothing from anywhere."""
    a, b = result.runs
    rows = (f"<dt>{markup.text(label)}</dt><dd>{markup.prose(phrase)}</dd>" for label, phrase in evidence(result))
    body = Template(markup.asset("comparison.html")).substitute(
        tone=_tone(result),
        headline=markup.prose(headline(result)),
        lines="".join(_lines(result)),
        changes="".join(_changes(result)),
        facts="".join(rows),
        remarks="".join(markup.labelled(*line) for line in remarks(result)),
        first_run=markup.text(a.name),
    )
    return markup.document(f"{a.name} against {b.name}", body, _data(result), ("comparison.js",))


def _tone(result: ComparisonData) -> str:
    """Return the CSS class that colours the headline."""
    if result.first:
        return "error"
    return "warning" if result.unjudged else "note"


def _changes(result: ComparisonData) -> Iterator[str]:
    """Yield the HTML for the hunks that `--bisect` blames, and for its conclusion."""
    if result.search is None:
        return
    if result.changes:
        yield f"<p><b>{markup.text(search_title(result, result.search))}:</b></p>"
    for change in result.changes:
        tagged = (("del" if line.startswith("-") else "ins", line) for line in change.diff.expandtabs(4).split("\n"))
        diff = "".join(f"<{tag}>{markup.text(line)}</{tag}>" for tag, line in tagged)
        link = markup.place(Location(change.file, change.line, ""), "")
        yield f"<div>{link} {markup.text(origin(change))}<pre>{diff}</pre></div>"
    yield f"<p>{markup.prose(result.search.conclusion)}</p>"


def _lines(result: ComparisonData) -> Iterator[str]:
    """Yield the HTML for the source line of the first difference in each run."""
    lines = result.first.lines if result.first else (None, None)
    labels = [f"in `{run.name}`" for run in result.runs] if lines[0] != lines[1] else ["in both runs"]
    for label, line in zip(labels, lines):
        if line:
            location = Location(line.file, line.line, line.source)
            yield f"<div>{markup.place(location, '')} {markup.prose(label)}{markup.source(location, '')}</div>"


def _data(result: ComparisonData) -> dict[str, Any]:
    """Return what the page's script draws: the charts' series, and the rows of the heat map."""
    first = result.first
    ends = (result.runs[0].start + run.steps - run.start for run in result.runs)
    differing_step = first.step if first else 0
    axis = _Axis(max(1, *ends, differing_step), differing_step)
    charts = []
    if losses := _loss_series(result, axis):
        charts.append({"id": "loss", "title": "loss", "note": "", "scale": "", "series": losses})
    if result.steps:
        series = _difference_series(result, axis)
        charts.append({"id": "difference", "title": "difference", "note": "relative", "scale": "log", "series": series})
    return {
        "steps": [1, axis.last_step],
        "first": first and first.step,
        "charts": charts,
        "modules": _heat_map_rows(result, axis),
    }


class _Axis(NamedTuple):
    """The charts and the heat map share one axis, of the steps of run A."""

    last_step: int
    differing_step: int
    """This is the step of the first difference, or 0."""

    def buckets(self, values: Values, most: int) -> list[Bucket]:
        """Merge the values into about `most` ranges of steps. The differing step gets a range to itself."""
        width = math.ceil(self.last_step / most)
        groups: dict[tuple[int, bool, bool], list[Bucket]] = {}
        for step, value in values.items():
            key = (step - 1) // width, step < self.differing_step, step > self.differing_step
            groups.setdefault(key, []).append(Bucket(step, step, 1, value, value, value, value is None))
        return [functools.reduce(Bucket.joined, group) for group in groups.values()]

    def series(self, label: str, values: Values, span: str = "") -> dict[str, Any]:
        """Return one curve of a chart. `span` is the text for its first and last value."""
        label = printable(label)
        return {"model": label, "label": label, "span": span, "buckets": self.buckets(values, _CURVE_BUCKETS)}


def _loss_series(result: ComparisonData, axis: _Axis) -> list[dict[str, Any]]:
    """Return a curve for each run that has any loss, shifted so that the steps line up with run A's."""
    losses = []
    for run in result.runs:
        numbered = enumerate(run.losses, 1 + result.runs[0].start - run.start)
        values = {step: loss for step, loss in numbered if step > 0}
        if any(loss is not None for loss in values.values()):
            ends = values[min(values)], values[max(values)]
            losses.append(axis.series(run.name, values, " → ".join(map(curves.figure, ends))))
    return losses


def _difference_series(result: ComparisonData, axis: _Axis) -> list[dict[str, Any]]:
    """Return the curves of how far the gradients, the weights and the updates differ, and that of the tolerance."""
    kinds = ["gradient", "weights", *(["update"] if result.unit == "update" else [])]
    series = [
        axis.series(kind, {compared.step: getattr(compared, kind) for compared in result.steps}) for kind in kinds
    ]
    allowed: Values = {compared.step: compared.tolerance for compared in result.steps if compared.tolerance is not None}
    return [*series, axis.series("the gradient's tolerance", allowed)]


def _heat_map_rows(result: ComparisonData, axis: _Axis) -> list[heat_map.Row]:
    """Return the tree of modules with the difference of their gradients. The one that differs first stands out."""
    first = result.first
    by_module: dict[str, Values] = {}
    for compared in result.steps:
        for name, size in compared.modules.items():
            by_module.setdefault(name, {})[compared.step] = size
    culprit = first.names[0] if first and first.names else ""
    culprit_values = by_module.get(culprit) or by_module.get(module_of(culprit))

    def describe(modules: list[Values]) -> heat_map.Row:
        """Return the row for some modules, with the largest of their differences at each step."""
        largest: Values = {}
        for values in modules:
            for step, value in values.items():
                so_far = largest.get(step, 0.0)
                largest[step] = None if value is None or so_far is None else max(value, so_far)
        cells = axis.buckets(dict(sorted(largest.items())), _MAP_BUCKETS)
        peaks = ["NaN" if cell.nonfinite else cell.high for cell in cells]
        at_first = next((peak for cell, peak in zip(cells, peaks) if first and cell.first_step == first.step), None)
        return {
            "standsOut": any(values is culprit_values for values in modules),
            "figures": [at_first, "NaN" if "NaN" in peaks else max(cell.high or 0.0 for cell in cells)],
            "samples": [[cell.first_step, cell.last_step, "", peak] for cell, peak in zip(cells, peaks)],
        }

    return heat_map.rows(list(by_module.items()), describe, "(its own tensors)")

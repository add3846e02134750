"""This module turns a report into the data that the scripts of its HTML page draw.

The page has charts of the loss, the gradient's norm and the learning rate, a heat map of the modules, and a timeline of
each tensor's passes and updates. All share one axis of steps, and each finding points into one of them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from gradwatch.model.report import Finding, Parameter, ReportData, Series
from gradwatch.report import curves, heat_map, incident_text, wording
from gradwatch.report.lanes import Lines, lanes

_VIEWS = {
    "wrong-schedule": "lr",
    **dict.fromkeys(("diverging-loss", "flat-loss", "nonfinite-loss"), "loss"),
    **dict.fromkeys(("dead-grad", "exploding-grad", "vanishing-grad"), "modules"),
}
"""The harm that these rules find shows in a chart or in the heat map, and not in the timeline."""


def of(report: ReportData) -> dict[str, Any]:
    """Return all the data for a report's page, ready for JSON."""
    findings = wording.by_severity(report.findings)
    lines = Lines(report.root)
    history = report.history
    buckets = (bucket for series in (*history.loss, *history.grad_norm, *history.lr) for bucket in series.buckets)
    last = max(
        [1, *(mark.step for cohort in report.tensors for mark in cohort.marks), *(kept.last_step for kept in buckets)]
    )
    # A step counts one model's updates, so a run in which several models take turns has more updates than steps.
    updates_per_step = report.updates / last if report.tensors else 1.0
    is_estimated = updates_per_step > 1 and any(row.history and not row.steps for row in report.parameters)
    parameters = [_completed(row, report.version, updates_per_step, last) for row in report.parameters]
    last = max(
        [last, *(reported.first_step for reported in findings), *(step for row in parameters for step in row.steps)]
    )
    timeline = lanes(report.tensors, findings, parameters, lines)
    charts = list(_charts(report))
    marked = {number for lane in timeline for number in lane["own"]}  # the findings that the timeline shows
    measured = {row.name for row in parameters if row.history}

    def shown(number: int, finding: Finding) -> dict[str, Any]:
        """Return one finding's data, with the `view` that its button leads to."""
        tensor = next((name for name in finding.tensors if name in measured), None)
        possible = {"step", *(chart["id"] for chart in charts)}  # "step" only marks the step on the shared axis
        if tensor is not None:
            possible.add("modules")
        if number in marked:
            possible.add("timeline")
        wanted = (_VIEWS[finding.rule], "step") if finding.rule in _VIEWS else ("timeline", "loss", "step")
        return {
            "rule": wording.printable(finding.rule),
            "severity": finding.severity,
            "label": wording.printable(wording.tensor_label(finding) if finding.tensors else ""),
            "message": wording.printable(finding.message),
            "line": lines.number(finding.location),
            "first": finding.first_step,
            "earliest": finding.first_step if finding.last_well is None else finding.last_well + 1,
            "onset": wording.onset(finding),
            "steps": sorted({finding.first_step, *(event.step for event in finding.events if event.step is not None)}),
            "view": next(view for view in wanted if view in possible),
            "tensor": tensor and wording.printable(tensor),
        }

    return {
        "steps": [1, last],
        "findings": [shown(*entry) for entry in enumerate(findings)],
        "incidents": [
            {
                "title": incident_text.title(incident),
                "first": incident.step,
                "last": max(incident.last_step, incident.step),
            }
            for incident in report.incidents
        ],
        "charts": charts,
        "omitted": history.omitted,
        "modules": heat_map.of_parameters(parameters),
        "areSamplesEstimated": is_estimated,
        "lanes": timeline,
        "lines": lines.texts(),
        "crashed": report.crashed,
    }


def _completed(row: Parameter, version: int, updates_per_step: float, last: int) -> Parameter:
    """Add what a report of an earlier release does not hold, as far as that can be inferred.

    That is the status "nonfinite", and `steps`: the model's own step for each point of `history`, where the points are
    numbered by the updates of the whole run.
    """
    if version == 1 and row.history:
        _, last_norm, _ = row.history[-1]
        if last_norm is None:
            row = replace(row, status="nonfinite")
    if len(row.steps) == len(row.history):
        return row
    updates = [update for update, _, _ in row.history]
    if updates_per_step > 1 and updates:
        # A model's first steps are all measured, so their distance tells how many models took turns.
        turns = min([updates_per_step, *(max(after - before, 1) for before, after in pairwise(updates))])
        updates = [min(1 + round((update - updates[0]) / turns), last) for update in updates]
    return replace(row, steps=tuple(updates))


def _charts(report: ReportData) -> Iterator[dict[str, Any]]:
    """Yield each chart that has any values."""
    history = report.history
    for key, title, note, all_series in (
        ("loss", "loss", "", history.loss),
        ("norm", "gradient norm", "before clipping", history.grad_norm),
        ("lr", "learning rate", "", history.lr),
    ):
        if filled := [series for series in all_series if series.buckets]:
            series = list(_series(filled, report.root, is_lr=key == "lr"))
            yield {
                "id": key,
                "title": title,
                "note": note,
                "scale": ("linear" if key == "lr" else ""),
                "series": series,
            }


def _series(all_series: Sequence[Series], root: str, is_lr: bool) -> Iterator[dict[str, Any]]:
    """Yield the curves of one chart. A model has the same `model` in every chart, and so keeps its colour."""
    seen: Counter[object] = Counter()
    for series in all_series:
        where = wording.place(series.location, root, brief=True)
        if series.group != "lowest":  # an optimizer's lowest `lr` follows its highest, and is the same model
            seen[series.name, where] += 1
        model = series.name or "by hand"
        if seen[series.name, where] > 1:
            model += f" ({seen[series.name, where]})"
        shares_name = any(other.name == series.name and other.location != series.location for other in all_series)
        label = model + (f", {where}" if shares_name else "") + (f", {series.group} group" if series.group else "")
        summary = curves.summary("", series, is_lr, is_ascii=False)
        yield {
            "model": wording.printable(model),
            "label": wording.printable(label) if len(all_series) > 1 else "",
            "span": summary.span,
            "remark": summary.remark,
            "buckets": series.buckets,
        }

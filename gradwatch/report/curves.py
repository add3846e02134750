"""This module sums up how the loss, the gradient's norm and the learning rate went, in a line for each.

The console prints these lines at the end of a report, and the page uses them as captions. A curve is stored as
*buckets*, each of which has the lowest, highest and mean value of some consecutive steps.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradwatch.model.report import Bucket, ReportData, Series
from gradwatch.report import wording

_BARS, _ASCII_BARS = "▁▂▃▄▅▆▇█", "_.,-=+*#"
_NONFINITE = "!"
_LENGTH = 10
_MOST_SHOWN = 3
_PEAK, _LR_PEAK = 10, 1.001
"""A peak is named if it is this many times the larger end. A schedule may return to its first `lr` a little off."""


class Line(NamedTuple):
    """A line has a label, the curve's first and last value (`span`), a small chart of it, and a remark."""

    label: str
    span: str = ""
    sparkline: str = ""
    remark: str = ""


def lines(report: ReportData, is_ascii: bool) -> Iterator[Line]:
    """Yield the lines for a report. Of many models only a few are shown, and the rest are counted."""
    history = report.history
    for kind, all_series in (
        ("loss", history.loss),
        ("gradient norm", history.grad_norm),
        ("learning rate", history.lr),
    ):
        filled = [series for series in all_series if series.buckets and series.group != "lowest"]
        shown = filled if len(filled) <= _MOST_SHOWN else [*filled[: _MOST_SHOWN - 1], filled[-1]]
        names = dict(zip(map(id, filled), names_of(filled, report.root)))
        for series in shown:
            label = f"{kind}, {names[id(series)]}" if len(filled) > 1 else kind
            is_lr = all_series is history.lr
            for part in _with_lowest_lr(series, all_series):
                yield summary(f"{label}, {part.group}" if part.group else label, part, is_lr, is_ascii)
        if len(shown) < len(filled):
            yield Line(kind, f"{len(filled) - len(shown)} more")


def _with_lowest_lr(series: Series, all_series: Sequence[Series]) -> list[Series]:
    """Return the series, and its partner if it has one.

    An optimizer whose parameter groups differ has two series in a row, for its "highest" and its "lowest" `lr`.
    """
    after = all_series.index(series) + 1
    if after < len(all_series) and all_series[after].group == "lowest":
        return [series, all_series[after]]
    return [series]


def names_of(all_series: Sequence[Series], root: str) -> list[str]:
    """Return a distinct name for each series: its optimizer's, or else its source line, with a number if need be."""
    by_name = Counter(series.name for series in all_series)
    names = [
        series.name if series.name and by_name[series.name] == 1 else wording.place(series.location, root, brief=True)
        for series in all_series
    ]
    totals, seen = Counter(names), Counter[str]()
    for index, name in enumerate(names):
        seen[name] += 1
        names[index] = name if totals[name] == 1 else f"{name} #{seen[name]}"
    return names


def summary(label: str, series: Series, is_lr: bool, is_ascii: bool) -> Line:
    """Sum up one series, with a remark on its NaNs, its peak and how often it was clipped."""
    whole = functools.reduce(Bucket.joined, series.buckets)
    remarks = []
    if whole.nonfinite:
        remarks.append(f"NaN or infinite {whole.nonfinite:,} of {wording.plural(whole.size, 'time')}")
    if whole.low == whole.high and not whole.nonfinite:
        span, bars = figure(whole.low), ""
    else:
        span = f"{figure(series.first)} {'->' if is_ascii else '→'} {figure(series.last)}"
        bars = _sparkline(series.buckets, _ASCII_BARS if is_ascii else _BARS)
    ends = max(abs(series.first or 0.0), abs(series.last or 0.0))
    if whole.high is not None and whole.high > (_LR_PEAK if is_lr else _PEAK) * ends:
        peak = max(series.buckets, key=lambda bucket: -math.inf if bucket.high is None else bucket.high)
        when = "at" if peak.first_step == peak.last_step else "by"
        remarks.append(f"peak {figure(whole.high)} {when} step {peak.last_step:,}")
    if series.clipped is not None and whole.size > 0:
        remarks.append(f"clipped in {_percentage(series.clipped / whole.size)} of updates")
    return Line(label, span, bars, "; ".join(remarks))


def _percentage(share: float) -> str:
    """Format a share, without rounding it to none or all."""
    if 0 < share < 0.01:
        return "under 1%"
    if 0.99 < share < 1:
        return "over 99%"
    return f"{share:.0%}"


def figure(number: float | None) -> str:
    """Format a value with three digits. `None` stands for NaN or infinity."""
    if number is None:
        return "not finite"
    return f"{number:.3g}" if not number or 1e-3 <= abs(number) < 999.5 else f"{number:.1e}"


def _sparkline(buckets: Sequence[Bucket], bars: str) -> str:
    """Draw the buckets' means as a row of characters, on a logarithmic scale if they are positive and far apart."""
    count = min(_LENGTH, len(buckets))
    parts = (buckets[len(buckets) * at // count : len(buckets) * (at + 1) // count] for at in range(count))
    cells = [functools.reduce(Bucket.joined, part) for part in parts]
    means = [cell.mean for cell in cells if cell.mean is not None] or [0.0]
    is_logarithmic = max(means) > 1000 * min(means) > 0
    scale = math.log if is_logarithmic else lambda mean: mean / 2  # halved, so that no difference overflows
    low, high = scale(min(means)), scale(max(means))
    least_span = 0.0 if is_logarithmic else 0.2 * abs(high)  # noise must not look like progress
    span = max(high - low, least_span) or 1.0

    def bar(cell: Bucket) -> str:
        if cell.nonfinite or cell.mean is None:
            return _NONFINITE
        return bars[round((1 - (high - scale(cell.mean)) / span) * (len(bars) - 1))]

    return "".join(map(bar, cells))

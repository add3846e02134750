"""This module arranges a report's parameters as a tree of modules, for the table that `--parameters` prints.

Numbered blocks that are built alike and trained alike are *folded* into one line, such as `layers.0-11`. A block that
fared unlike most of its kind is *odd*, and gets its own line. The page's heat map uses the same figures.

Norms are measured only on some steps, which are called *sampled*. A parameter's `history` has, for each of those, the
step, the gradient's norm (`None` if it was not finite) and the *change*, which is ‖Δw‖/‖w‖ of that update.
"""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from gradwatch.model.report import Parameter
from gradwatch.report.wording import spans

HEADERS = ("status", "count", "grad\nnorm", "change", "norm over\nthe run")
_BARS, _ASCII_BARS = "▁▂▃▄▅▆▇█", "_.,-=+*#"
_SPARK_LENGTH = 10
_FEWEST_TO_FOLD = 4
_MOST_SPELT_OUT = 16
"""With more parameters than this, a layer's weight and bias share a line."""
_MOST_LISTED = 3
_DEEPEST = 32
_DECADES_APART = 3
"""Blocks are grouped by gradient norm into bands of this many powers of ten, one of which is centred on the median."""
_PART = re.compile(r"\[[^\]]*\]|\.?[^.\[]+|.", re.DOTALL)
_NUMBERED = re.compile(r"(?P<prefix>\D*)(?P<number>\d{1,9})(?P<suffix>\D*)")

_T = TypeVar("_T")
Entry = tuple[tuple[str, ...], Parameter]
"""An entry is a parameter, with the parts of its name that lie below some module."""


class Line(NamedTuple):
    """One line of the table stands for the parameters in `rows`."""

    depth: int
    label: str
    rows: list[Parameter]
    steps: Sequence[int]
    """These are the steps that the sparkline shows."""
    copies: int = 1
    """This many blocks are folded into the line. Its gradient norm is that of a typical one."""
    is_odd: bool = False

    @property
    def status(self) -> str:
        """Return the status of its parameters, or an empty string where they differ."""
        return self.rows[0].status if len({row.status for row in self.rows}) == 1 else ""

    @property
    def stands_out(self) -> bool:
        return self.is_odd or self.status not in ("", "trained", "frozen")

    def cells(self, is_ascii: bool = False) -> list[str]:
        """Return one cell for each of `HEADERS`."""
        norm = latest_norm(self.rows)
        measured = [row for row in self.rows if row.history]
        series = [joint_norm([_norm_at(row, step) for row in measured]) for step in self.steps]
        return [
            self.status,
            f"{sum(row.count for row in self.rows):,}",
            figure(norm and norm / math.sqrt(self.copies)),
            figure(latest_change(self.rows)),
            _sparkline(series, _ASCII_BARS if is_ascii else _BARS),
        ]


def figure(number: float | None) -> str:
    """Format a number with two digits. `None` becomes an empty cell."""
    if number is None:
        return ""
    if math.isnan(number):
        return "NaN"
    return f"{number:.1e}" if number else "0"


def latest_step(rows: Sequence[Parameter]) -> int | None:
    """Return the last step at which any of them was sampled."""
    return max(filter(None, map(_last_sampled, rows)), default=None)


def latest_norm(rows: Sequence[Parameter]) -> float | None:
    """Return the norm of their gradients at the latest step, or NaN if any last gradient was not finite."""
    return math.nan if any(map(_ends_nonfinite, rows)) else joint_norm([row.grad_norm for row in _latest(rows)])


def latest_change(rows: Sequence[Parameter]) -> float | None:
    """Return the median change of their weights at the latest step, or NaN if any last gradient was not finite."""
    if any(map(_ends_nonfinite, rows)):
        return math.nan
    changes = [row.change for row in _latest(rows) if row.change is not None]
    return statistics.median_high(changes) if changes else None


def _latest(rows: Sequence[Parameter]) -> list[Parameter]:
    step = latest_step(rows)
    return [row for row in rows if _last_sampled(row) == step]


def _last_sampled(row: Parameter) -> int | None:
    if row.steps:
        return row.steps[-1]
    if not row.history:
        return None
    step, _, _ = row.history[-1]  # a report of an earlier release has no `steps`
    return step


def _ends_nonfinite(row: Parameter) -> bool:
    if not row.history:
        return False
    _, norm, _ = row.history[-1]
    return norm is None


def joint_norm(norms: Sequence[float | None]) -> float | None:
    """Return the norm of several tensors taken as one, from those of their norms that are known."""
    known = [norm for norm in norms if norm is not None]
    return min(math.hypot(*known), 1e308) if known else None


def _norm_at(row: Parameter, step: int) -> float | None:
    """Return a parameter's gradient norm from its latest sample at or before `step`."""
    return next((math.nan if norm is None else norm for at, norm, _ in reversed(row.history) if at <= step), None)


def _sparkline(series: Sequence[float | None], bars: str) -> str:
    """Draw norms as a row of characters, on a logarithmic scale whose full height is a factor of four at least."""
    logs = [math.log(norm) for norm in series if norm and norm > 0]
    low, high = (min(logs), max(logs)) if logs else (0.0, 0.0)
    middle, span = (low + high) / 2, max(high - low, math.log(4))

    def bar(norm: float | None) -> str:
        if norm and math.isnan(norm):
            return "!"
        height = 0.5 + (math.log(norm) - middle) / span if norm else 0.0
        return " " if norm is None else bars[round(height * (len(bars) - 1))]

    return "".join(map(bar, series))


def parts_of(name: str) -> tuple[str, ...]:
    """Split a name into parts such as `model`, `.layers`, `[0]` and `.weight`. Joined, they give the name."""
    parts = _PART.findall(name) or [""]
    return (*parts[:_DEEPEST], "".join(parts[_DEEPEST:])) if len(parts) > _DEEPEST else tuple(parts)


def lines(parameters: Sequence[Parameter]) -> list[Line]:
    """Return the lines of the whole table."""
    steps = sorted({step for row in parameters for step, _, _ in row.history})
    if len(steps) > _SPARK_LENGTH:
        steps = [steps[0] + (steps[-1] - steps[0]) * n // (_SPARK_LENGTH - 1) for n in range(_SPARK_LENGTH)]
    entries = [(parts_of(row.name), row) for row in parameters]
    return list(_below(entries, Line(0, "", [], steps), spells_out=len(parameters) <= _MOST_SPELT_OUT))


def odd_blocks(parameters: Sequence[Parameter]) -> Iterator[list[Parameter]]:
    """Return the parameters of each numbered block that fares unlike most of its kind."""
    waiting = [[(parts_of(row.name), row) for row in parameters]]
    while waiting:
        children = children_of(waiting.pop())
        waiting += (inner for name, inner in children.items() if name and len(inner) >= _FEWEST_TO_FOLD)
        for name in (name for names, is_odd in _fold_blocks(children) if is_odd for name in names):
            yield [row for _, row in children[name]]


def children_of(entries: list[tuple[tuple[str, ...], _T]]) -> dict[str, list[tuple[tuple[str, ...], _T]]]:
    """Group entries by the first part of their names, and take that part off. Those with no part left go under ""."""
    children: dict[str, list[tuple[tuple[str, ...], _T]]] = {}
    for parts, row in entries:
        children.setdefault(parts[0] if parts else "", []).append((parts[1:], row))
    return children


def _below(entries: list[Entry], like: Line, spells_out: bool) -> Iterator[Line]:
    """Yield the lines for one module's children. They take their depth, copies and steps from `like`.

    Below the top level, two or more wholly frozen children share one last line. With `spells_out`, a layer's parameters
    get a line each.
    """
    children = children_of(entries)
    frozen = [name for name, inner in children.items() if all(row.status == "frozen" for _, row in inner)]
    if len(frozen) < 2 or not like.depth:
        frozen = []
    frozen_rows = [row for name in frozen for _, row in children.pop(name)]
    for names, is_odd in _fold_blocks(children):
        inner = [entry for name in names for entry in children[name]]
        label = _listed(names)
        while (
            len(grandchildren := children_of(inner)) == 1 and "" not in grandchildren
        ):  # an only child joins the label
            [(part, inner)] = grandchildren.items()
            label += part
        if len(names) > 1:
            label += f" (x{len(names):,})"
        if is_odd:
            label += " (odd)"
        line = Line(like.depth, label, [row for _, row in inner], like.steps, like.copies * len(names), is_odd)
        is_tensor = not any(parts for parts, _ in inner)
        is_small_layer = all(len(parts) <= 1 for parts, _ in inner) and len(grandchildren) <= _FEWEST_TO_FOLD
        if is_tensor and not line.status:  # two tensors of one name, whose statuses differ
            yield from (line._replace(rows=[row]) for row in line.rows)
        elif is_tensor or line.status == "frozen" or (is_small_layer and line.status and not spells_out):
            yield line
        elif len(names) == 1 and len(blocks := _fold_blocks(grandchildren)) == 1:  # a list of blocks that are all alike
            first, *rest = _below(inner, line, spells_out)
            separator = "" if "[" in blocks[0].names[0] else "."
            yield from (first._replace(label=label + separator + first.label), *rest)
        else:
            yield line
            yield from _below(inner, line._replace(depth=like.depth + 1), spells_out)
    if frozen:
        yield like._replace(label=_listed(frozen), rows=frozen_rows, is_odd=False)


class _Fold(NamedTuple):
    """These children of one module share a line."""

    names: list[str]
    is_odd: bool = False


def _fold_blocks(children: dict[str, list[Entry]]) -> list[_Fold]:
    """Group the numbered children that are built alike and trained alike. Any other child is a group by itself.

    A group is odd if it has at most a quarter of the blocks that are built like it, and another has more than half.
    """
    by_structure: dict[Hashable, list[str]] = {}
    for name, inner in children.items():
        structure: Hashable = name
        if numbered := _NUMBERED.fullmatch(name):
            structure = numbered["prefix"], numbered["suffix"], frozenset((parts, row.shape) for parts, row in inner)
        by_structure.setdefault(structure, []).append(name)
    folds: list[_Fold] = []
    for names in by_structure.values():
        if len(names) < _FEWEST_TO_FOLD:
            folds += [_Fold([name]) for name in names]
            continue
        norms = {name: joint_norm([row.grad_norm for _, row in children[name]]) for name in names}
        median = statistics.median_high([norm for norm in norms.values() if norm] or [1.0])
        by_outcome: dict[Hashable, list[str]] = {}
        for name, norm in norms.items():
            band = round((math.log10(norm) - math.log10(median)) / _DECADES_APART) if norm else None
            statuses = frozenset((parts, row.status) for parts, row in children[name])
            by_outcome.setdefault((band, statuses), []).append(name)
        has_majority = 2 * max(map(len, by_outcome.values())) > len(names)
        folds += [_Fold(alike, has_majority and 4 * len(alike) <= len(names)) for alike in by_outcome.values()]
    order = {name: index for index, name in enumerate(children)}
    return sorted(folds, key=lambda fold: order[fold.names[0]])


def _listed(names: list[str]) -> str:
    """List names as `0-4,6-31` for numbered blocks, and as `norm, mlp` for others."""
    matches = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    affixes = {(match["prefix"], match["suffix"]) for match in matches}
    if len(matches) == len(names) > 1 and len(affixes) == 1:
        [(prefix, suffix)] = affixes
        runs = [f"{a}-{b}" if a < b else str(a) for a, b in spans(int(match["number"]) for match in matches)]
        if len(runs) > _MOST_LISTED + 1:
            runs = [*runs[:2], "...", runs[-1]]
        return f"{prefix}{','.join(runs)}{suffix}".removeprefix(".")
    listed = ", ".join(name.removeprefix(".") for name in names[:_MOST_LISTED])
    return listed + (", ..." if len(names) > _MOST_LISTED else "")

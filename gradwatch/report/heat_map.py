"""The parameters' histories as a grid of modules against steps."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from gradwatch.model.report import Parameter
from gradwatch.report.tree import joint_norm, parts_of

_MOST_ROWS = 80
_MOST_COLUMNS = 48


class Row(NamedTuple):
    module: str
    grad_norms: list[float | None]
    changes: list[float | None]


def grid(parameters: Sequence[Parameter]) -> tuple[list[int], list[Row]]:
    """The steps, and a row for each module. Where there are too many steps, each stands for those since the last."""
    measured = [row for row in parameters if row.history]
    steps = sorted({point[0] for row in measured for point in row.history})
    column_of = {step: index * min(len(steps), _MOST_COLUMNS) // len(steps) for index, step in enumerate(steps)}
    columns = {column: step for step, column in column_of.items()}
    rows = []
    for module, members in _modules(measured).items():
        points = [{column_of[point[0]]: point for point in row.history} for row in members]
        cells = [[one[column] for one in points if column in one] for column in columns]
        changes = [[change for _, _, change in cell if change is not None] for cell in cells]
        norms = [joint_norm([norm for _, norm, _ in cell]) for cell in cells]
        rows.append(Row(module, norms, [statistics.median_high(known) if known else None for known in changes]))
    return list(columns.values()), rows


def _modules(parameters: Sequence[Parameter]) -> dict[str, list[Parameter]]:
    """The innermost that fit. The layers of a very deep model share rows with their neighbours."""
    names = [parts_of(row.name) for row in parameters]
    modules: dict[str, list[Parameter]] = {}
    for depth in range(1, max(map(len, names), default=0) + 1):
        finer: dict[str, list[Parameter]] = {}
        for parts, row in zip(names, parameters):
            finer.setdefault("".join(parts[: min(depth, max(len(parts) - 1, 1))]), []).append(row)
        if len(finer) > _MOST_ROWS and 8 * len(modules) > _MOST_ROWS:
            break
        modules = finer
    order, size = list(modules), math.ceil(len(modules) / _MOST_ROWS) or 1
    runs = (order[at : at + size] for at in range(0, len(order), size))
    return {
        " to ".join(dict.fromkeys((run[0], run[-1]))): [row for name in run for row in modules[name]] for run in runs
    }

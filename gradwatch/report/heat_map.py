"""This module prepares the rows of the heat map on an HTML page, which `web/heat_map.js` draws.

The rows form a tree of modules, and each stands for all tensors below it. A report's page shows their gradient norms
over the steps, and a comparison's page shows how far two runs differ.
"""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from gradwatch.model.report import Parameter
from gradwatch.report import tree, wording

_MOST_CHILDREN = 64
"""More than these are put into groups, which open like modules."""
_MOST_SAMPLES = 128
_WORST_FIRST = ("nonfinite", "no-gradient", "zero-gradient", "unchanged", "not-optimized", "trained", "frozen")

_T = TypeVar("_T")
Row = dict[str, Any]
"""A `label`, a full `name` unless it is only a group, its `children`, and the fields that the caller's `describe` adds:

- `status`, `count`, `figures` and the `lastStep` that they are of, for the columns, and `standsOut`, for highlighting;
- `isOdd`, for a numbered block that trained unlike most of its kind;
- `samples`, each a first and a last step, a remark, and a value for each measure;
- `nonfinite`, the first and last of each run of steps in which the gradient was NaN or infinite.
"""


def rows(named: Sequence[tuple[str, _T]], describe: Callable[[list[_T]], Row], own_label: str) -> list[Row]:
    """Arrange named items into a tree by their dotted names, and return its outermost rows.

    `describe` gives the other fields of a row from the items below it. `own_label` is for an item whose name is also
    that of a module.
    """

    def below(entries: list[tuple[tuple[str, ...], _T]], prefix: str) -> list[Row]:
        """Return the rows for the children of one module, in groups if there are very many."""
        children = list(tree.children_of(entries).items())
        if len(children) > _MOST_CHILDREN:
            size = max(_MOST_CHILDREN // 2, math.ceil(len(children) / _MOST_CHILDREN))
            return [group(children[at : at + size], prefix) for at in range(0, len(children), size)]
        return [child for part, inner in children for child in module(part, inner, prefix)]

    def group(children: list[tuple[str, list[tuple[tuple[str, ...], _T]]]], prefix: str) -> Row:
        entries = [((part, *parts) if part else parts, item) for part, inner in children for parts, item in inner]
        label = " to ".join(dict.fromkeys(part.removeprefix(".") for part, _ in (children[0], children[-1])))
        return row(label, "", [item for _, item in entries], below(entries, prefix))

    def module(label: str, inner: list[tuple[tuple[str, ...], _T]], prefix: str) -> list[Row]:
        """Return the row of one module. A chain of modules with one child each becomes a single row."""
        while len(only := tree.children_of(inner)) == 1 and "" not in only:
            [(part, inner)] = only.items()
            label += part
        name, label = prefix + label, label.removeprefix(".") or own_label
        if not any(parts for parts, _ in inner):  # two items may have one name
            return [row(label, name, [item], []) for _, item in inner]
        return [row(label, name, [item for _, item in inner], below(inner, name))]

    def row(label: str, name: str, items: list[_T], children: list[Row]) -> Row:
        names = {"label": wording.printable(label), "name": wording.printable(name)}
        return names | {"children": children} | describe(items)

    return below([(tree.parts_of(name), item) for name, item in named], "")


def of_parameters(parameters: Sequence[Parameter]) -> list[Row]:
    """Return the rows for a report's parameters, each of which must have its `steps`."""
    odd = {frozenset(map(id, block)) for block in tree.odd_blocks(parameters)}

    def describe(members: list[Parameter]) -> Row:
        """Return the row for some parameters, which shows the worst status among them."""
        tally: Counter[str] = Counter()
        for row in members:
            tally[row.status] += row.count
        worst = min(tally, key=_WORST_FIRST.index)
        is_odd = bool(odd) and frozenset(map(id, members)) in odd
        return {
            "status": worst if len(tally) == 1 else f"{tally[worst]:,} {worst}",
            "count": tally.total(),
            "isOdd": is_odd,
            "standsOut": is_odd or worst not in ("trained", "frozen"),
            "figures": [_for_json(tree.latest_norm(members)), _for_json(tree.latest_change(members))],
            "lastStep": tree.latest_step(members),
            "samples": _samples(members),
            "nonfinite": wording.joined_spans(span for row in members for span in row.nonfinite_steps),
        }

    return rows([(row.name, row) for row in parameters], describe, "(itself)")


def _samples(members: list[Parameter]) -> list[list[object]]:
    """Return one row's cells: the joint gradient norm and the median change of its tensors at each measured step.

    The *change* of a tensor is ‖Δw‖/‖w‖ of one update. In a history, a norm of `None` was NaN or infinite.
    """
    measured = [row for row in members if row.history]
    at_step: dict[int, list[tuple[float | None, float | None]]] = {}
    for row in measured:
        points = {step: (norm, change) for step, (_, norm, change) in zip(row.steps, row.history)}
        if row.grad_norm is not None:  # the history holds the same figure, with fewer digits
            _, _, last_change = row.history[-1]
            points[row.steps[-1]] = row.grad_norm, last_change
        for step, point in points.items():
            at_step.setdefault(step, []).append(point)
    samples: list[list[object]] = []
    stride = max(math.ceil(len(at_step) / _MOST_SAMPLES), 1)
    kept_steps = sorted(at_step, reverse=True)[::stride]  # counted from the end, so that the last step is kept
    for step in reversed(kept_steps):
        norms = [math.nan if norm is None else norm for norm, _ in at_step[step]]
        changes = [change for _, change in at_step[step] if change is not None]
        norm = tree.joint_norm(norms)
        change = statistics.median_high(changes) if changes else None
        if norm is not None and math.isnan(norm):
            change = math.nan
        remark = f"only {len(norms):,} of its {len(measured):,} tensors" if len(norms) < len(measured) else ""
        samples.append([step, step, remark, _for_json(norm), _for_json(change)])
    return samples


def _for_json(number: float | None) -> float | str | None:
    """Round a number to three digits, and spell NaN as a string, which JSON can hold."""
    if number is None:
        return None
    return "NaN" if math.isnan(number) else float(f"{number:.3g}")

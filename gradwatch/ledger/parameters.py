"""This module builds the report's table of parameters: whether each trained, its gradient norm, and how far it moved.

The ledger passes on the measurements of *sampled* steps, the few at which values are read, and they are kept for each
*leaf* (a tensor that gets a `.grad`) as `Figures`. `run/assembly.py` calls `Parameters.rows`, which joins them with the
counts of passes and updates in the leaf's *cohort*, the record that it shares with leaves of the same history. The
rules read the same figures, to tell which layer first grew or died. The results of forward traces are kept here too,
for `gradwatch.why`.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Final, NamedTuple, get_args

from gradwatch.ledger.cohorts import Cohorts
from gradwatch.ledger.records import Cohort, Pass
from gradwatch.model import events as ev
from gradwatch.model.measures import ParametersFound, UpdateMeasured
from gradwatch.model.probe_events import CutTraced
from gradwatch.model.report import MOST_PARAMETERS, Parameter, Point, Status
from gradwatch.model.subjects import Leaf

_POINTS = 50_000
"""The measured points of all the parameters together are thinned out to about this number."""
_FEWEST_POINTS = 2
_MOST_POINTS = 48
_MOST_SPANS = 8
_UPDATE: Final = 0
_GRAD_NORM: Final = 1
"""These are indices into a `Point`."""
Key = tuple[str, int]
"""A leaf is known by its name, and also by its `order` if that name is only a description."""
RowKey = tuple[Key, Status, bool]
"""Tensors share a row if they have the same key and status. Trained ones must also agree on whether a change was
measured."""


@dataclass(slots=True)
class Figures:
    """This holds what has been measured of one leaf."""

    lr: float | None = None
    change: float | None = None
    """This is ‖Δw‖/‖w‖ for the latest measured update that moved it, or 0 if none did."""
    has_gradient: bool = False
    """This tells whether any measured gradient was other than zero."""
    is_nonfinite: bool = False
    """This tells whether an update has applied a gradient that was not finite."""
    nonfinite_steps: list[tuple[int, int]] = field(default_factory=list)
    """These are the first and last steps of the spans in which such gradients were applied."""
    points: list[Point] = field(default_factory=list)
    """Each point has the run's count of updates, the gradient's norm, and the relative change of the weights."""
    steps: dict[int, int] = field(default_factory=dict)
    """For each of those counts, this holds the tensor's own step."""

    def mark_nonfinite(self, step: int) -> None:
        """Note that this step has applied a NaN or infinite gradient."""
        self.is_nonfinite = True
        spans = self.nonfinite_steps
        if spans:
            first, last = spans[-1]
            if step <= last + 1:
                spans[-1] = first, max(step, last)
                return
        spans[_MOST_SPANS - 1 :] = [(step, step)]  # appends, or replaces the last span once the list is full


class _Row(NamedTuple):
    """This is a row of the table in the making. It may stand for several tensors that had one name in turn."""

    leaf: Leaf
    status: Status
    optimizer: str | None
    figures: Figures
    tensors: int = 1

    @property
    def key(self) -> RowKey:
        return _key(self.leaf), self.status, self.status != "trained" or self.figures.change is not None


_UNMEASURED = Figures()


class Parameters:
    """This holds the figures of the living leaves, and the finished rows of those that have been freed."""

    def __init__(self, cohorts: Cohorts) -> None:
        self.figures: dict[Leaf, Figures] = {}
        self.cuts: dict[Leaf, CutTraced] = {}
        """For leaves that get no gradient, this holds what a forward trace has shown, for `gradwatch.why`."""
        self.on_measured: Callable[[UpdateMeasured], None] | None = None
        """This is called with each measured update, for the option `log`."""
        self._cohorts = cohorts
        self._untouched: dict[Key, tuple[Leaf, bool]] = {}
        """These are the parameters that no pass or optimizer had touched when they were found, each with whether it was
        frozen."""
        self._dead: dict[RowKey, _Row] = {}
        self._unmoved: list[tuple[Figures, Pass | None]] = []
        """The latest measurement found these unchanged after a pass and outside any optimizer's step. That says nothing
        about their training unless an update has applied the pass."""
        self._newly_nonfinite: list[Leaf] = []
        """These are the leaves that the last `NonfiniteUpdate` marked for the first time."""

    def found(self, event: ParametersFound) -> None:
        """Note a model's parameters, so that those which nothing ever touches get a row too."""
        if len(self._untouched) < MOST_PARAMETERS:
            self._untouched.update((_key(leaf), (leaf, is_frozen)) for leaf, is_frozen in event.frozen.items())

    def traced(self, event: CutTraced) -> None:
        self.cuts.update((leaf, event) for leaf in event.leaves if leaf in self._cohorts.of_leaf)

    def update_prevented(self, event: ev.UpdatePrevented) -> None:
        """Take back the marks of the last non-finite update, since a strict watch raised before it was made."""
        for leaf in self._newly_nonfinite:
            if figures := self.figures.get(leaf):
                figures.is_nonfinite, figures.nonfinite_steps = False, []
        self._newly_nonfinite = []

    def nonfinite_update(self, event: ev.NonfiniteUpdate) -> None:
        """Mark the leaves to which an update has applied a NaN or infinite gradient."""
        self._newly_nonfinite = [leaf for leaf in event.leaves if not self.figures.get(leaf, _UNMEASURED).is_nonfinite]
        for leaf in event.leaves:
            if leaf in self._cohorts.of_leaf:
                self.figures.setdefault(leaf, Figures()).mark_nonfinite(event.step)
            elif (row := self._row_of_dead(leaf)) and row.status != "nonfinite":
                # On an accelerator the event comes late, and the tensor was freed meanwhile.
                del self._dead[row.key]
                if row.tensors > 1:
                    self._dead[row.key] = row._replace(tensors=row.tensors - 1, leaf=copy.copy(leaf))
                _join(self._dead, row._replace(status="nonfinite", tensors=1))

    def _row_of_dead(self, leaf: Leaf) -> _Row | None:
        """Return the row of a freed leaf, or `None` if it has none or a later tensor has taken the row over."""
        keys = ((_key(leaf), status, is_measured) for status in get_args(Status) for is_measured in (True, False))
        return next((row for key in keys if (row := self._dead.get(key)) and row.leaf is leaf), None)

    def sizes_of(self, leaf: Leaf) -> list[Point]:
        """Return the measured points of a leaf, living or freed."""
        row = None if leaf in self._cohorts.of_leaf else self._row_of_dead(leaf)
        return (row.figures if row else self.figures.get(leaf, _UNMEASURED)).points

    def measured(self, event: UpdateMeasured) -> None:
        """Add the measurements of one update to its leaves' figures, and thin out those that have grown too long."""
        self._confirm_unmoved()
        self._unmoved = []
        step = event.step
        living = self._cohorts.of_leaf
        for leaf in (living.keys() & {*event.leaves, *event.lrs}) - self.figures.keys():
            self.figures[leaf] = Figures()
        for leaf in self.figures.keys() & event.lrs.keys():
            self.figures[leaf].lr = event.lrs[leaf]
        most = _points_allowed(len(self.figures))
        for leaf, norm, change in zip(event.leaves, event.grad_norms, event.changes):
            figures = self.figures.get(leaf)
            if figures is None:
                continue
            figures.has_gradient |= norm != 0
            cohort = living[leaf]
            if change:
                figures.change = change
            elif figures.change is None:
                if event.optimizer is None and change == 0 and not cohort.grad.cleared_read:
                    self._unmoved.append((figures, cohort.latest.backward))
                else:
                    figures.change = change
            if figures.points and figures.points[-1][_UPDATE] >= step:  # the same update was measured before
                figures.points.pop()
            if step not in figures.steps:
                if event.optimizer is None and cohort.latest.backward:
                    # An update by hand is measured before it is recorded, so `cohort.step` is behind.
                    figures.steps[step] = cohort.latest.backward.step
                else:
                    figures.steps[step] = cohort.step
            figures.points.append((step, norm, change))
            if len(figures.points) > 2 * most:
                figures.points = _thinned(figures.points, most)
                figures.steps = {update: figures.steps[update] for update, _, _ in figures.points}
        if self.on_measured:
            self.on_measured(event)

    def _confirm_unmoved(self) -> None:
        """Record a change of 0 for the leaves that did not move although an update by hand has applied their pass."""
        for figures, backward in self._unmoved:
            if figures.change is None and backward and backward.is_applied:
                figures.change = 0.0

    def died(self, cohort: Cohort) -> None:
        """Keep rows for freed tensors. Those with one name and status, as in cross-validation, share a row."""
        self._confirm_unmoved()
        for row in self._rows_of(cohort):
            if row.key in self._dead or len(self._dead) < MOST_PARAMETERS:
                _join(self._dead, row)
        for leaf in cohort.leaves:
            self.figures.pop(leaf, None)
            self.cuts.pop(leaf, None)

    def _rows_of(self, cohort: Cohort) -> Iterable[_Row]:
        """Yield a row for each of the cohort's leaves that is a weight, and not merely an input."""
        owner = (cohort.latest.update and cohort.latest.update.owner) or next(reversed(cohort.optimizers), None)
        name = (owner.optimizer.name or owner.optimizer.kind) if owner else None
        is_weight = cohort.counts.backwards > 1 or cohort.counts.updates or cohort.optimizers
        for leaf in cohort.leaves:
            if (is_weight or leaf.is_parameter) and not leaf.is_gathered:
                figures = self.figures.get(leaf, _UNMEASURED)
                yield _Row(leaf, _status(cohort, figures), name, figures)

    def rows(self) -> list[Parameter]:
        """Return a row for each parameter, with each model's in the order of its `named_parameters()`."""
        self._confirm_unmoved()
        earlier = dict(self._dead)
        living = []
        for cohort in self._cohorts.living:
            living += [_merged(earlier.pop(row.key, None), row) for row in self._rows_of(cohort)]
        rows = [*living, *earlier.values()]
        taken = {_key(row.leaf) for row in rows}
        # In a loop without an optimizer, a gradient is all that a parameter lacks.
        idle: Status = "not-optimized" if any(row.optimizer for row in rows) else "no-gradient"
        for key, (leaf, is_frozen) in self._untouched.items():
            if key not in taken:
                rows.append(_Row(leaf, "frozen" if is_frozen else idle, None, _UNMEASURED))
        rows.sort(key=lambda row: row.leaf.order)
        most = _points_allowed(len(self.figures) + len(earlier))
        return [_parameter(row, most) for row in rows]


def _key(leaf: Leaf) -> Key:
    return leaf.name, -1 if leaf.is_named else leaf.order


def _merged(old: _Row | None, new: _Row) -> _Row:
    """Join two rows with the same key. The newer figures stand, if there are any."""
    if old is None:
        return new
    figures = new.figures if new.figures.points else old.figures
    return new._replace(figures=figures, tensors=old.tensors + new.tensors)


def _join(rows: dict[RowKey, _Row], row: _Row) -> None:
    rows[row.key] = _merged(rows.get(row.key), row)


def _status(cohort: Cohort, figures: Figures) -> Status:
    """Return the one word for how the cohort's leaf has fared, the worst that applies."""
    if figures.is_nonfinite:
        return "nonfinite"
    if cohort.is_frozen and not cohort.counts.updates:
        return "frozen"
    if not (cohort.optimizers or cohort.counts.updates):
        return "not-optimized"
    if not (cohort.counts.backwards or cohort.counts.updates):
        return "no-gradient"
    if figures.points and not figures.has_gradient:
        return "zero-gradient"
    return "trained" if cohort.counts.updates and figures.change != 0 else "unchanged"


def _points_allowed(count: int) -> int:
    """Return the number of points that each of so many parameters may keep."""
    return max(_FEWEST_POINTS, min(_MOST_POINTS, _POINTS // max(count, 1)))


def _thinned(points: list[Point], most: int) -> list[Point]:
    """Keep the first point, and the last in each of some equal stretches of the run."""
    if len(points) <= most:
        return points
    first = points[0][_UPDATE]
    length = max(points[-1][_UPDATE] - first, 1)
    return list({math.ceil((point[_UPDATE] - first) * (most - 1) / length): point for point in points}.values())


def _finite(number: float | None, digits: int = 7) -> float | None:
    """Round a number for the report, or give `None` for NaN and infinity, which JSON cannot hold."""
    return float(f"{number:.{digits}g}") if number is not None and math.isfinite(number) else None


def _parameter(row: _Row, most: int) -> Parameter:
    """Turn a row into the report's record, with at most `most` points."""
    figures = row.figures
    points = _thinned(figures.points, most)
    return Parameter(
        name=row.leaf.name,
        shape=row.leaf.shape,
        status=row.status,
        optimizer=row.optimizer,
        lr=_finite(figures.lr, digits=17),
        grad_norm=_finite(figures.points[-1][_GRAD_NORM]) if figures.points else None,
        change=None if row.status == "not-optimized" else _finite(figures.change),
        history=tuple((step, _finite(norm, digits=5), _finite(change, digits=3)) for step, norm, change in points),
        count=row.tensors,
        steps=tuple(figures.steps[update] for update, _, _ in points),
        nonfinite_steps=tuple(figures.nonfinite_steps),
    )

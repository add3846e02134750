"""Judges two series of updates step by step, until they part."""

from __future__ import annotations

import math

import numpy as np

from gradwatch.records import differences
from gradwatch.records.differences import Pair, finite, holder_of
from gradwatch.records.format import PRECISIONS, Precision
from gradwatch.records.forward import Forward
from gradwatch.records.matching import Match, Matcher, Start
from gradwatch.records.result import Difference, StepDifference
from gradwatch.records.runs import Series, Update
from gradwatch.records.tolerance import (
    FORWARD_SHARE,
    GRADIENT,
    LIMIT,
    Tolerances,
    distances,
    factor,
    overall,
    ratios,
    sizes,
)

_TIGHTEST = FORWARD_SHARE * GRADIENT["float32"]
_UNSEEN_ROUNDING = 1e-7
_BACKWARD_SHARE = 0.4
"""Of a coarse type's tolerance: what the loss and the backward pass use up, where the forward pass used none."""


class Judge:
    def __init__(self, a: Series, b: Series, start: Start, labels: tuple[str, str]) -> None:
        self.first: Difference | None = None
        self.steps: list[StepDifference] = []
        self.judged = start.a
        self.precision: Precision = "float32"
        self.tolerance = 0.0
        self.one_sided: tuple[dict[str, None], dict[str, None]] = {}, {}
        """The tensors of each run's models that the other lacks, and that do not train."""
        self.doubt: float | None = None
        """The difference of the first gradient, where it is too large for its cause and yet within the tolerance."""
        self._runs, self._start, self._labels = (a, b), start, labels
        self._matcher, self._tolerances = Matcher(), Tolerances()
        self._precisions: set[Precision] = {self.precision}
        self._previous: Pair | None = None
        self._have_met_again = False

    def run(self) -> None:
        (a, b), start, is_judging = self._runs, self._start, True
        for index in range(min(len(a) - start.a, len(b) - start.b)):
            updates = a[start.a + index], b[start.b + index]
            match = self._matcher.match(updates[0].tensors, updates[1].tensors)
            ours, theirs = (update.tensors.take(rows) for update, rows in zip(updates, match.rows))
            pair, tolerance = Pair(start.a + index + 1, self._labels, updates, ours, theirs), None
            if is_judging:
                self._precisions.update(one.precision for update in updates for one in update.passes)
                self.precision = max(self._precisions, key=PRECISIONS.index)
                self._tolerances.begin(ours, theirs, match.slots, self._precisions)
                self.first = self._judge_weights(pair, match)
                if is_judging := bool(self.first) or self._tolerances.gradient <= LIMIT:
                    self.first = self.first or self._judge_update(pair)
                    self.judged, tolerance = pair.step, min(self._tolerances.gradient, LIMIT)
                    self.tolerance = max(self.tolerance, tolerance)
                    self._tolerances.accept()
                    self._previous, is_judging = pair, self.first is None
            self.steps.append(_measure(pair, tolerance))

    def _judge_weights(self, pair: Pair, match: Match) -> Difference | None:
        tolerances, is_start = self._tolerances, self._previous is None
        if not (is_start and self._start.is_near) and len((weights := tolerances.weights()).rows):
            seeds = {run.files[0].header.seed for run in self._runs}
            return differences.in_weights(pair, weights, is_start, len(seeds) == 1 and None not in seeds)
        for side, (update, rows) in enumerate(zip(pair.updates, match.unmatched)):
            tensors = update.tensors
            if trained := [row for row in rows if tensors.is_updated[row] and tensors.grads[row].any()]:
                return differences.in_tensors(pair, [tensors.infos[row] for row in trained], side)
            self.one_sided[side].update({tensors.infos[row].name: None for row in rows if not tensors.has_grad[row]})
        return None

    def _judge_update(self, pair: Pair) -> Difference | None:
        tolerances, is_start = self._tolerances, self._previous is None
        if len(tolerances.gradients().rows):
            if found := self._explain_gradient(pair):
                return found
        elif is_start and len(tolerances.gradients(GRADIENT["float32"]).rows) and (found := self._find_cause(pair)):
            return found
        if all(step.are_changes_known for update in pair.updates for _, step in update.parts):
            changes = tolerances.updates()
            if len(changes.rows) and not self._meet_again(pair):
                return differences.in_update(pair, changes)
        return None

    def _explain_gradient(self, pair: Pair) -> Difference | None:
        """Go back through the batch, the module calls and the loss. `None` where rounding explains it after all."""
        tolerances, forward = self._tolerances, Forward(*pair.updates, pair.renamed)
        tolerance, excess = FORWARD_SHARE * tolerances.gradient, tolerances.gradients()
        loss = _loss_difference(*pair.updates)
        is_loss_same = loss is None or loss <= tolerance
        if found := forward.first(tolerance, is_loss_same):
            return differences.in_forward(pair, forward, *found, tolerance)
        if loss is not None and not is_loss_same:
            return differences.in_loss(pair, forward, excess, loss, tolerance)
        is_multiple = factor(pair.a.grads[excess.rows], pair.b.grads[excess.rows]) is not None
        is_missing = (pair.a.has_grad != pair.b.has_grad)[excess.rows].any()
        if any(one.has_kinks for update in pair.updates for one in update.passes) and not (is_multiple or is_missing):
            largest = _UNSEEN_ROUNDING if forward.largest is None else min(forward.largest, tolerance)
            tolerances.gradient = tolerances.with_kinks(max(largest, tolerances.drift))
            if not len((excess := tolerances.gradients()).rows):
                return None
        return differences.in_gradient(pair, forward, excess, self._previous, loss is not None)

    def _find_cause(self, pair: Pair) -> Difference | None:
        """A coarse type could explain the gradients, but not another batch, or a module that is set up otherwise."""
        forward = Forward(*pair.updates, pair.renamed)
        if found := forward.first(_TIGHTEST, False):
            difference = differences.in_forward(pair, forward, *found, _TIGHTEST)
            is_set_otherwise = any(setting.name != "class" for setting in difference.settings)
            precisions = {one.precision for update in pair.updates for one in update.passes}
            if (found[0].is_data and found[0].kind == "integer") or (is_set_otherwise and len(precisions) == 1):
                return difference
        excess = self._tolerances.gradients()
        size = overall(excess.distance, excess.scale)
        if forward.is_split_alike and forward.largest == 0 and self.precision != "float32":
            self.doubt = size if size > _BACKWARD_SHARE * GRADIENT[self.precision] else None
        return None

    def _meet_again(self, pair: Pair) -> bool:
        """A change by hand takes in all that happens before the next pass, such as a clamp, and a step's does not."""
        rows = self._tolerances.updates().rows
        indices = pair.step, pair.step - self._start.a + self._start.b
        if not (pair.a.is_by_hand != pair.b.is_by_hand)[rows].all():
            return False
        if any(index >= len(run) for run, index in zip(self._runs, indices)):
            return self._have_met_again
        ours, theirs = (run[index].tensors for run, index in zip(self._runs, indices))
        left, right = self._matcher.match(ours, theirs).rows
        apart = dict(zip((ours.infos[row] for row in left), distances(ours.weights[left], theirs.weights[right])))
        allowed = self._tolerances.updates().allowed
        self._have_met_again = all(apart.get(pair.a.infos[row], math.inf) <= allowed[row] for row in rows)
        return self._have_met_again


def _loss_difference(a: Update, b: Update) -> float | None:
    """Relative, but not to a loss that happens to pass through zero while its parts do not."""
    if a.loss is None or b.loss is None:
        return None
    distance = float(distances(np.array([a.loss]), np.array([b.loss])))
    scale = max(sum(abs(one.loss or 0.0) for one in update.passes) / len(update.parts) for update in (a, b))
    return distance / scale if 0 < distance < math.inf else distance


def _measure(pair: Pair, tolerance: float | None) -> StepDifference:
    a, b = pair.a, pair.b
    rows = np.flatnonzero(a.is_updated | b.is_updated)
    parts = [(x[rows], y[rows]) for x, y in ((a.weights, b.weights), (a.grads, b.grads), (a.changes, b.changes))]
    measured = [(distances(*both), sizes(*both)) for both in parts]
    holders: dict[str, int] = {}
    numbers = np.array([holders.setdefault(holder_of(a.infos[row].name), len(holders)) for row in rows], np.intp)
    each = np.sqrt(ratios(*(np.bincount(numbers, values**2).astype(float) for values in measured[1])))
    weights, gradient, update = (_rounded(overall(*both)) for both in measured)
    modules = dict(zip(holders, map(_rounded, each.tolist())))
    return StepDifference(pair.step, weights, gradient, update, _rounded(tolerance), modules)


def _rounded(number: float | None) -> float | None:
    """An estimate has no more digits than these."""
    return None if finite(number) is None else float(f"{number:.3g}")

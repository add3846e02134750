"""This module judges two series of updates step by step, until they part."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from gradwatch.records import differences
from gradwatch.records.averages import Averages
from gradwatch.records.differences import Pair, finite, holder_of
from gradwatch.records.format import PRECISIONS, Precision, Products
from gradwatch.records.forward import Forward
from gradwatch.records.matching import Match, Matcher, Start
from gradwatch.records.products import ProductJudge
from gradwatch.records.result import Difference, StepDifference
from gradwatch.records.runs import Series, Update
from gradwatch.records.tolerance import (
    FORWARD_SHARE,
    GRADIENT,
    LAST_BIT,
    LIMIT,
    Tolerances,
    distances,
    factor,
    overall,
    ratios,
    sizes,
)

_TIGHTEST = FORWARD_SHARE * GRADIENT["float32"]
_GROWTH = 5
_UNSEEN_ROUNDING = 1e-7
_SMALLEST_LOSS = 0.01
"""A loss below this may be what is left of larger terms, and so gets the allowance of one of this size."""
_LEAST_LOSS_SCALE = 7
"""A loss that is 2 to this power or more times the other, with equal gradients, was scaled against underflow."""
_BACKWARD_SHARE = 0.4
"""This is the share of a coarse type's tolerance that the loss and the backward pass use up, where the forward pass
used none."""


class Judge:
    def __init__(self, a: Series, b: Series, start: Start, labels: tuple[str, str]) -> None:
        self.first: Difference | None = None
        self.steps: list[StepDifference] = []
        self.judged = start.a
        self.precision: Precision = "float32"
        self.tolerance = 0.0
        self.one_sided: tuple[dict[str, None], dict[str, None]] = {}, {}
        """This holds the tensors of each run's models that the other lacks, and that do not train."""
        self.doubt: float | None = None
        """This is the difference of the first gradient, where it is too large for its cause and yet within the
        tolerance."""
        self.unmatched: tuple[str, str] | None = None
        """This is a name from each run, where both train tensors that have no match in the other."""
        self.is_blind = False
        """This tells whether some step then had neither an output nor a loss to be judged by."""
        self.products = ProductJudge(labels, len(a.files) == len(b.files))
        self._averages = Averages()
        self._largest_loss = self._output_noise = 0.0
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
                self._precisions.update(backward.precision for update in updates for backward in update.passes)
                self.precision = max(self._precisions, key=PRECISIONS.index)
                self._tolerances.begin(ours, theirs, match.slots, self._precisions)
                self.first = self._judge_weights(pair, match)
                if is_judging := bool(self.first) or self._tolerances.gradient <= LIMIT:
                    self.first = self.first or self._judge_update(pair)
                    self.judged, tolerance = pair.step, min(self._tolerances.gradient, LIMIT)
                    self.tolerance = max(self.tolerance, tolerance)
                    self._tolerances.accept()
                    self._judge_products(pair)
                    self._previous, is_judging = pair, self.first is None
            self.steps.append(_measure(pair, tolerance))
        if is_judging and len(a) - start.a == len(b) - start.b and a.end.ending == b.end.ending:
            self.first = self._compare_products(len(a), a.files[0].end.products, b.files[0].end.products)
        if self.first and self.unmatched:
            so_far = self.first.same_so_far.replace("the weights", "the weights that could be matched")
            self.first = replace(self.first, same_so_far=so_far)

    def _compare_products(self, step: int, ours: Products, theirs: Products) -> Difference | None:
        if any(run.files[0].version == 1 for run in self._runs):
            return None
        return self.products.judge(step, ours, theirs)

    def _judge_products(self, pair: Pair) -> None:
        """Judge what came before this update. A teacher's passes look like an evaluation, so the update goes first."""
        tolerance, first = max(self._tolerances.gradient, _GROWTH * self._output_noise), self.first
        is_in_weights = first is not None and first.stage == "weights"
        if not is_in_weights:
            self.products.follow(pair, tolerance, with_changes=False)
        if self._previous or self._start[:2] == (0, 0):  # a resumed run lacks what came before its first update
            found = self._compare_products(pair.step - 1, *(update.parts[0][1].products for update in pair.updates))
            if found and (first is None or (found.stage == "saved" and not is_in_weights)):
                self.first = found
            elif found and is_in_weights and self._previous and "training" in [x.name for x in found.settings]:
                self.first = found  # in training mode, it has changed the running statistics
        self.products.follow(pair, tolerance, with_changes=True)

    def _judge_weights(self, pair: Pair, match: Match) -> Difference | None:
        tolerances, is_start = self._tolerances, self._previous is None
        if not (is_start and self._start.is_near) and len((weights := tolerances.weights()).rows):
            return differences.in_weights(pair, weights, is_start)
        trained = []
        for side, (update, rows) in enumerate(zip(pair.updates, match.unmatched)):
            tensors = update.tensors
            trained.append([tensors.infos[row] for row in rows if tensors.is_updated[row] and tensors.grads[row].any()])
            self.one_sided[side].update({tensors.infos[row].name: None for row in rows if not tensors.has_grad[row]})
        if all(trained):  # as when three layers are fused into one
            self.unmatched = self.unmatched or (trained[0][0].name, trained[1][0].name)
            self.products.are_tensors_matched = False
        elif any(trained) and not self.unmatched:
            return differences.in_tensors(pair, trained[0] or trained[1], 0 if trained[0] else 1)
        return self._averages.judge(pair, match)

    def _judge_update(self, pair: Pair) -> Difference | None:
        tolerances, found = self._tolerances, None
        if len(tolerances.gradients().rows):
            found = self._explain_gradient(pair)
        elif tolerances.has_been_exact and len(tolerances.gradients(GRADIENT["float32"]).rows):
            found = self._find_cause(pair)
        if found := found or self._judge_outputs(pair):
            return found
        if all(step.are_changes_known for update in pair.updates for _, step in update.parts):
            changes = tolerances.updates()
            if len(changes.rows) and not self._meet_again(pair):
                return differences.in_update(pair, changes)
        return None

    def _judge_outputs(self, pair: Pair) -> Difference | None:
        """Judge the loss though the gradients agree, and the model's output where not all gradients can be compared."""
        a, b = pair.updates
        tolerance = max(self._tolerances.gradient, min(_GROWTH * self._output_noise, LIMIT))
        loss = _loss_difference(a, b, max(0.1 * self._largest_loss, _SMALLEST_LOSS))
        self._largest_loss = max(self._largest_loss, abs(finite(a.loss) or 0.0))
        if self.unmatched:
            forward = Forward(a, b, pair.renamed)
            output = forward.last_output
            if output and output.size > tolerance:
                event, calls = forward.first(tolerance, False) or (output, 0)
                return differences.in_forward(pair, forward, event, calls, tolerance)
            self.is_blind |= output is None and loss is None
            self._output_noise = max(self._output_noise, output.size if output else 0.0, finite(loss) or 0.0)
        elif loss != math.inf and (len(a.passes) != len(b.passes) or _is_loss_scaled(a, b, tolerance)):
            return None  # the weight of each part may be applied to the gradient, and not to the loss
        if loss is None or loss <= tolerance:
            return None
        return self._in_labels_or_loss(pair, Forward(a, b, pair.renamed), loss, tolerance)

    def _in_labels_or_loss(self, pair: Pair, forward: Forward, loss: float, tolerance: float) -> Difference:
        if labels := forward.other_labels(tolerance):
            return differences.in_forward(pair, forward, labels, 0, _TIGHTEST)
        return differences.in_loss(pair, forward, self._tolerances.gradients(), loss, tolerance)

    def _explain_gradient(self, pair: Pair) -> Difference | None:
        """Go back through the batch, the module calls and the loss. `None` where rounding explains it after all."""
        tolerances, forward = self._tolerances, Forward(*pair.updates, pair.renamed)
        tolerance, excess = FORWARD_SHARE * tolerances.gradient, tolerances.gradients()
        loss = _loss_difference(*pair.updates)
        is_loss_same = loss is None or loss <= tolerance
        if found := forward.first(tolerance, is_loss_same):
            return differences.in_forward(pair, forward, *found, tolerance)
        if loss is not None and not is_loss_same:
            return self._in_labels_or_loss(pair, forward, loss, tolerance)
        if loss and loss > _TIGHTEST and (labels := forward.other_labels(tolerance)):
            return differences.in_forward(pair, forward, labels, 0, _TIGHTEST)
        if loss and forward.largest == 0 and loss > (exact := self._loss_rounding(pair)):
            return differences.in_loss(pair, forward, excess, loss, exact)
        is_multiple = factor(pair.a.grads[excess.rows], pair.b.grads[excess.rows]) is not None
        is_missing = (pair.a.has_grad != pair.b.has_grad)[excess.rows].any()
        if any(backward.has_kinks for update in pair.updates for backward in update.passes) and not (
            is_multiple or is_missing
        ):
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
            precisions = {backward.precision for update in pair.updates for backward in update.passes}
            if (found[0].is_data and found[0].kind == "integer") or (is_set_otherwise and len(precisions) == 1):
                return difference
        excess = self._tolerances.gradients()
        size = overall(excess.distance, excess.scale)
        if not forward.is_split_alike or forward.largest != 0 or self.precision == "float32":
            return None
        loss, rounding = _loss_difference(*pair.updates) or 0.0, self._loss_rounding(pair)
        if loss > _TIGHTEST and (labels := forward.other_labels(FORWARD_SHARE * GRADIENT[self.precision])):
            return differences.in_forward(pair, forward, labels, 0, _TIGHTEST)
        if self._previous and size > LAST_BIT[self.precision]:  # more than a kernel that adds in another order makes
            if loss > rounding:
                return differences.in_loss(pair, forward, excess, loss, rounding)
            excess = self._tolerances.gradients(LAST_BIT[self.precision])
            if len(excess.rows) and factor(pair.a.grads[excess.rows], pair.b.grads[excess.rows]) is not None:
                return differences.in_gradient(pair, forward, excess, self._previous, True)
        if size > _BACKWARD_SHARE * GRADIENT[self.precision]:
            self.doubt = size
        return None

    def _loss_rounding(self, pair: Pair) -> float:
        """Give how far the losses may differ after equal forward passes: by a last bit, if one has a coarse type."""
        losses = np.array([backward.loss or 0.0 for update in pair.updates for backward in update.passes], np.float32)
        is_coarse = bool((losses.view(np.uint32) % 2**13 == 0).any())  # float16 has 13 bits fewer
        return max(_TIGHTEST, 2 * LAST_BIT[self.precision] if is_coarse else 0.0)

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


def _is_loss_scaled(a: Update, b: Update, tolerance: float) -> bool:
    if not a.loss or not b.loss or not 0 < b.loss / a.loss < math.inf:
        return False
    power = math.log2(b.loss / a.loss)
    return abs(round(power)) >= _LEAST_LOSS_SCALE and abs(power - round(power)) <= 2 * tolerance


def _loss_difference(a: Update, b: Update, least_scale: float = 0.0) -> float | None:
    """Give the relative difference, but not relative to a loss that happens to pass through zero while its parts do
    not."""
    if a.loss is None or b.loss is None:
        return None
    distance = float(distances(np.array([a.loss]), np.array([b.loss])))
    scale = max(sum(abs(backward.loss or 0.0) for backward in update.passes) / len(update.parts) for update in (a, b))
    return distance / max(scale, least_scale) if 0 < distance < math.inf else distance


def _measure(pair: Pair, tolerance: float | None) -> StepDifference:
    a, b = pair.a, pair.b
    rows = np.flatnonzero(a.is_updated | b.is_updated)
    parts = [(x[rows], y[rows]) for x, y in ((a.weights, b.weights), (a.grads, b.grads), (a.changes, b.changes))]
    measured = [(distances(*both), sizes(*both)) for both in parts]
    holders: dict[str, int] = {}
    numbers = np.array([holders.setdefault(holder_of(a.infos[row].name), len(holders)) for row in rows], np.intp)
    each = np.sqrt(ratios(*(np.bincount(numbers, values**2).astype(float) for values in measured[1])))
    weights, gradient, update = (_rounded(overall(*both)) if len(rows) else None for both in measured)
    modules = dict(zip(holders, map(_rounded, each.tolist())))
    return StepDifference(pair.step, weights, gradient, update, _rounded(tolerance), modules)


def _rounded(number: float | None) -> float | None:
    """An estimate has no more digits than these."""
    return None if finite(number) is None else float(f"{number:.3g}")

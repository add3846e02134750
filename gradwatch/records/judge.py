"""This module goes through two recorded runs step by step, until it finds their first difference.

Within a step it checks the weights, the gradients, the loss and the change of weights, and then the evaluations and
saves since the step before. If the gradients differ, it looks back through the forward pass for the earliest sign.
`tolerance.py` says how much rounding may explain, and `differences.py` describes what is found. `compare.py` calls it,
for `gradwatch compare`.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from gradwatch.records import differences
from gradwatch.records.averages import Averages
from gradwatch.records.differences import StepPair, finite, module_of
from gradwatch.records.evaluations_and_saves import EvaluationAndSaveJudge
from gradwatch.records.format import PRECISIONS, EvaluationsAndSaves, Precision
from gradwatch.records.forward import ForwardComparison
from gradwatch.records.matching import Match, Matcher, Start
from gradwatch.records.result import Difference, StepDifference
from gradwatch.records.runs import RecordedRun, Update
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
"""This is the tolerance for the forward pass in float32, which no type goes below."""
_GROWTH = 5
"""The noise in the outputs may grow by this factor from one step to the next."""
_UNSEEN_ROUNDING = 1e-7
"""The activations are taken to differ by this much where no module call could be compared."""
_SMALLEST_LOSS = 0.01
"""A loss below this may be what is left of larger terms, and so gets the allowance of one of this size."""
_LEAST_LOSS_SCALE = 7
"""A loss that is 2 to this power or more times the other, with equal gradients, was scaled against underflow."""
_BACKWARD_SHARE = 0.4
"""After equal forward passes, a gradient that uses up more than this share of its tolerance is suspicious."""


class Judge:
    """A judge compares one rank of two runs. Call `run`, and then read the outcome from the public attributes."""

    def __init__(self, a: RecordedRun, b: RecordedRun, start: Start, labels: tuple[str, str]) -> None:
        self.first: Difference | None = None
        self.steps: list[StepDifference] = []
        self.judged = start.a
        """This is the last step of run A that was judged, before a difference or too much rounding ended that."""
        self.precision: Precision = "float32"
        self.tolerance = 0.0
        self.one_sided: tuple[dict[str, None], dict[str, None]] = {}, {}
        """For each run, these are the names of untrained tensors that the other run lacks."""
        self.suspicious_size: float | None = None
        """The gradients differed by this much after equal forward passes: within the tolerance, but suspiciously large.
        """
        self.unmatched: tuple[str, str] | None = None
        """Where both runs train tensors that have no match in the other, this names one from each."""
        self.has_unjudgeable_step = False
        """This is true if a step with such unmatched tensors had neither an output nor a loss to be judged by."""
        self.evaluations_and_saves = EvaluationAndSaveJudge(labels, len(a.files) == len(b.files))
        self._averages = Averages()
        self._largest_loss = self._output_noise = 0.0
        self._runs, self._start, self._labels = (a, b), start, labels
        self._matcher, self._tolerances = Matcher(), Tolerances()
        self._precisions: set[Precision] = {self.precision}
        self._previous: StepPair | None = None
        self._last_agreed_at_next_step = False

    def run(self) -> None:
        """Judge the common steps until one differs, or rounding has grown too large. The steps after it are still
        measured, for the page's curves."""
        (a, b), start, is_judging = self._runs, self._start, True
        for index in range(min(len(a) - start.a, len(b) - start.b)):
            updates = a[start.a + index], b[start.b + index]
            match = self._matcher.match(updates[0].tensors, updates[1].tensors)
            ours, theirs = (update.tensors.take(rows) for update, rows in zip(updates, match.rows))
            pair, tolerance = StepPair(start.a + index + 1, self._labels, updates, ours, theirs), None
            if is_judging:
                tolerance = self._judge_step(pair, match)
                is_judging = tolerance is not None and self.first is None
            self.steps.append(_measure(pair, tolerance))
        if is_judging and len(a) - start.a == len(b) - start.b and a.end.ending == b.end.ending:
            self.first = self._compare_evaluations_and_saves(
                len(a), a.files[0].end.evaluations_and_saves, b.files[0].end.evaluations_and_saves
            )
        if self.first and self.unmatched:
            so_far = self.first.same_so_far.replace("the weights", "the weights that could be matched")
            self.first = replace(self.first, same_so_far=so_far)

    def _judge_step(self, pair: StepPair, match: Match) -> float | None:
        """Judge one step, and set `first` if it differs.

        Return the tolerance that was used, or `None` if rounding has grown too large for the step to be judged.
        """
        self._precisions.update(backward.precision for update in pair.updates for backward in update.passes)
        self.precision = max(self._precisions, key=PRECISIONS.index)
        self._tolerances.begin(pair.a, pair.b, match.slots, self._precisions)
        self.first = self._judge_weights(pair, match)
        can_be_judged = self._tolerances.gradient <= LIMIT
        if not self.first and not can_be_judged:
            return None
        self.first = self.first or self._judge_update(pair)
        tolerance = min(self._tolerances.gradient, LIMIT)
        self.judged, self.tolerance = pair.step, max(self.tolerance, tolerance)
        self._tolerances.accept()
        self._judge_between_updates(pair)
        self._previous = pair
        return tolerance

    def _compare_evaluations_and_saves(
        self, step: int, ours: EvaluationsAndSaves, theirs: EvaluationsAndSaves
    ) -> Difference | None:
        """Compare what the runs evaluated and saved after `step`, unless a record of format 1 lacks all that."""
        if any(run.files[0].version == 1 for run in self._runs):
            return None
        return self.evaluations_and_saves.judge(step, ours, theirs)

    def _judge_between_updates(self, pair: StepPair) -> None:
        """Judge the evaluations and saves that came before this update, and let a difference there replace `first`.

        The update is judged first, since a teacher's forward passes look like an evaluation but belong to the step.
        """
        tolerance, first = max(self._tolerances.gradient, _GROWTH * self._output_noise), self.first
        is_in_weights = first is not None and first.stage == "weights"
        if not is_in_weights:
            self.evaluations_and_saves.track_drift(pair, tolerance, with_changes=False)
        if self._previous or not self._start.is_resumed:  # a resumed run lacks what came before its first update
            found = self._compare_evaluations_and_saves(
                pair.step - 1, *(update.rank_steps[0][1].evaluations_and_saves for update in pair.updates)
            )
            if found and (first is None or (found.stage == "saved" and not is_in_weights)):
                self.first = found
            elif found and is_in_weights and self._previous and "training" in [x.name for x in found.settings]:
                self.first = found  # in training mode, it has changed the running statistics
        self.evaluations_and_saves.track_drift(pair, tolerance, with_changes=True)

    def _judge_weights(self, pair: StepPair, match: Match) -> Difference | None:
        """Judge the weights before the update, the tensors that only one run trains, and the averages of weights."""
        tolerances, is_start = self._tolerances, self._previous is None
        if not (is_start and self._start.is_near) and len((weights := tolerances.weights()).exceeding_rows):
            return differences.in_weights(pair, weights, is_start)
        trained = []
        for side, (update, rows) in enumerate(zip(pair.updates, match.unmatched)):
            tensors = update.tensors
            trained.append([tensors.infos[row] for row in rows if tensors.is_updated[row] and tensors.grads[row].any()])
            self.one_sided[side].update({tensors.infos[row].name: None for row in rows if not tensors.has_grad[row]})
        if all(trained):  # as when three layers are fused into one
            self.unmatched = self.unmatched or (trained[0][0].name, trained[1][0].name)
            self.evaluations_and_saves.are_tensors_matched = False
        elif any(trained) and not self.unmatched:
            return differences.in_tensors(pair, trained[0] or trained[1], 0 if trained[0] else 1)
        return self._averages.judge(pair, match)

    def _judge_update(self, pair: StepPair) -> Difference | None:
        """Judge the gradients, then the loss, and then the change of weights."""
        tolerances, found = self._tolerances, None
        if len(tolerances.gradients().exceeding_rows):
            found = self._explain_gradient(pair)
        elif tolerances.has_been_exact and len(tolerances.gradients(GRADIENT["float32"]).exceeding_rows):
            found = self._judge_coarse_gradient(pair)
        if found := found or self._judge_outputs(pair):
            return found
        if all(step.are_changes_known for update in pair.updates for _, step in update.rank_steps):
            changes = tolerances.updates()
            if len(changes.exceeding_rows) and not self._agree_at_next_step(pair):
                return differences.in_update(pair, changes)
        return None

    def _judge_outputs(self, pair: StepPair) -> Difference | None:
        """Judge the loss though the gradients agree, and the model's output where not all gradients can be compared."""
        a, b = pair.updates
        tolerance = max(self._tolerances.gradient, min(_GROWTH * self._output_noise, LIMIT))
        loss = _loss_difference(a, b, max(0.1 * self._largest_loss, _SMALLEST_LOSS))
        self._largest_loss = max(self._largest_loss, abs(finite(a.loss) or 0.0))
        if self.unmatched:
            forward = ForwardComparison(a, b, pair.renamed)
            output = forward.last_output
            if output and output.size > tolerance:
                values, calls = forward.first(tolerance, False) or (output, 0)
                return differences.in_forward(pair, forward, values, calls, tolerance)
            self.has_unjudgeable_step |= output is None and loss is None
            self._output_noise = max(self._output_noise, output.size if output else 0.0, finite(loss) or 0.0)
        elif loss != math.inf and (len(a.passes) != len(b.passes) or _is_loss_scaled(a, b, tolerance)):
            return None  # the weight of each part may be applied to the gradient, and not to the loss
        if loss is None or loss <= tolerance:
            return None
        return self._in_labels_or_loss(pair, ForwardComparison(a, b, pair.renamed), loss, tolerance)

    def _in_labels_or_loss(
        self, pair: StepPair, forward: ForwardComparison, loss: float, tolerance: float
    ) -> Difference:
        """Describe a differing loss by its labels if those differ, and otherwise by itself."""
        if labels := forward.other_labels(tolerance):
            return differences.in_forward(pair, forward, labels, 0, _TIGHTEST)
        return differences.in_loss(pair, forward, self._tolerances.gradients(), loss, tolerance)

    def _explain_gradient(self, pair: StepPair) -> Difference | None:
        """Find the earliest sign of differing gradients: in the batch, a module call, the loss or the gradient itself.

        Return `None` if rounding explains them after all, by flipping a unit such as a ReLU that is near zero.
        """
        tolerances, forward = self._tolerances, ForwardComparison(*pair.updates, pair.renamed)
        tolerance, apart = FORWARD_SHARE * tolerances.gradient, tolerances.gradients()
        loss = _loss_difference(*pair.updates)
        is_loss_same = loss is None or loss <= tolerance
        if found := forward.first(tolerance, is_loss_same):
            return differences.in_forward(pair, forward, *found, tolerance)
        if loss is not None and not is_loss_same:
            return self._in_labels_or_loss(pair, forward, loss, tolerance)
        if loss and loss > _TIGHTEST and (labels := forward.other_labels(tolerance)):
            return differences.in_forward(pair, forward, labels, 0, _TIGHTEST)
        if loss and forward.largest == 0 and loss > (exact := self._loss_rounding(pair)):
            return differences.in_loss(pair, forward, apart, loss, exact)
        is_multiple = factor(pair.a.grads[apart.exceeding_rows], pair.b.grads[apart.exceeding_rows]) is not None
        is_missing = (pair.a.has_grad != pair.b.has_grad)[apart.exceeding_rows].any()
        if any(backward.has_kinks for update in pair.updates for backward in update.passes) and not (
            is_multiple or is_missing
        ):
            largest = _UNSEEN_ROUNDING if forward.largest is None else min(forward.largest, tolerance)
            tolerances.gradient = tolerances.with_flipped_units(max(largest, tolerances.drift))
            if not len((apart := tolerances.gradients()).exceeding_rows):
                return None
        return differences.in_gradient(pair, forward, apart, self._previous, loss is not None)

    def _judge_coarse_gradient(self, pair: StepPair) -> Difference | None:
        """Judge the first gradients that differ at all, when they are within the wide tolerance of a type such as
        bfloat16.

        Rounding could explain their size, but not another batch, other labels, or a module that is set up otherwise.
        """
        forward = ForwardComparison(*pair.updates, pair.renamed)
        if found := forward.first(_TIGHTEST, False):
            difference = differences.in_forward(pair, forward, *found, _TIGHTEST)
            is_set_otherwise = any(setting.name != "class" for setting in difference.settings)
            precisions = {backward.precision for update in pair.updates for backward in update.passes}
            if (found[0].is_data and found[0].kind == "integer") or (is_set_otherwise and len(precisions) == 1):
                return difference
        apart = self._tolerances.gradients()
        size = overall(apart.distance, apart.scale)
        if not forward.is_split_alike or forward.largest != 0 or self.precision == "float32":
            return None
        loss, rounding = _loss_difference(*pair.updates) or 0.0, self._loss_rounding(pair)
        if loss > _TIGHTEST and (labels := forward.other_labels(FORWARD_SHARE * GRADIENT[self.precision])):
            return differences.in_forward(pair, forward, labels, 0, _TIGHTEST)
        if self._previous and size > LAST_BIT[self.precision]:  # more than a kernel that adds in another order makes
            if loss > rounding:
                return differences.in_loss(pair, forward, apart, loss, rounding)
            apart = self._tolerances.gradients(LAST_BIT[self.precision])
            if (
                len(apart.exceeding_rows)
                and factor(pair.a.grads[apart.exceeding_rows], pair.b.grads[apart.exceeding_rows]) is not None
            ):
                return differences.in_gradient(pair, forward, apart, self._previous, True)
        if size > _BACKWARD_SHARE * GRADIENT[self.precision]:
            self.suspicious_size = size
        return None

    def _loss_rounding(self, pair: StepPair) -> float:
        """Give how far the losses may differ after equal forward passes: by a last bit, if one has a coarse type."""
        losses = np.array([backward.loss or 0.0 for update in pair.updates for backward in update.passes], np.float32)
        is_coarse = bool((losses.view(np.uint32) % 2**13 == 0).any())  # float16 has 13 bits fewer
        return max(_TIGHTEST, 2 * LAST_BIT[self.precision] if is_coarse else 0.0)

    def _agree_at_next_step(self, pair: StepPair) -> bool:
        """Where one run updates by hand and the other with an optimizer, do the weights agree again at the next step?

        The recorded change of an update by hand includes all that happens until the next pass, such as a clamp. That of
        `optimizer.step()` does not, so the two may differ for no real reason.
        """
        rows = self._tolerances.updates().exceeding_rows
        indices = pair.step, pair.step - self._start.a + self._start.b
        if not (pair.a.is_by_hand != pair.b.is_by_hand)[rows].all():
            return False
        if any(index >= len(run) for run, index in zip(self._runs, indices)):
            return self._last_agreed_at_next_step
        ours, theirs = (run[index].tensors for run, index in zip(self._runs, indices))
        left, right = self._matcher.match(ours, theirs).rows
        apart = dict(zip((ours.infos[row] for row in left), distances(ours.weights[left], theirs.weights[right])))
        allowed = self._tolerances.updates().allowed
        self._last_agreed_at_next_step = all(apart.get(pair.a.infos[row], math.inf) <= allowed[row] for row in rows)
        return self._last_agreed_at_next_step


def _is_loss_scaled(a: Update, b: Update, tolerance: float) -> bool:
    """Is one loss the other times a large power of two, as under a loss scale for float16?"""
    if not a.loss or not b.loss or not 0 < b.loss / a.loss < math.inf:
        return False
    power = math.log2(b.loss / a.loss)
    return abs(round(power)) >= _LEAST_LOSS_SCALE and abs(power - round(power)) <= 2 * tolerance


def _loss_difference(a: Update, b: Update, least_scale: float = 0.0) -> float | None:
    """Return the relative difference of two updates' losses, or `None` if either is unknown.

    It is relative to the passes' absolute losses, and to at least `least_scale`, since their sum may be near zero.
    """
    if a.loss is None or b.loss is None:
        return None
    distance = float(distances(np.array([a.loss]), np.array([b.loss])))
    scale = max(
        sum(abs(backward.loss or 0.0) for backward in update.passes) / len(update.rank_steps) for update in (a, b)
    )
    return distance / max(scale, least_scale) if 0 < distance < math.inf else distance


def _measure(pair: StepPair, tolerance: float | None) -> StepDifference:
    """Measure one step's relative differences for the result, overall and for each module."""
    a, b = pair.a, pair.b
    rows = np.flatnonzero(a.is_updated | b.is_updated)
    parts = [(x[rows], y[rows]) for x, y in ((a.weights, b.weights), (a.grads, b.grads), (a.changes, b.changes))]
    measured = [(distances(*both), sizes(*both)) for both in parts]
    module_numbers: dict[str, int] = {}
    numbers = np.array(
        [module_numbers.setdefault(module_of(a.infos[row].name), len(module_numbers)) for row in rows], np.intp
    )
    each = np.sqrt(ratios(*(np.bincount(numbers, values**2).astype(float) for values in measured[1])))
    weights, gradient, update = (_rounded(overall(*both)) if len(rows) else None for both in measured)
    modules = dict(zip(module_numbers, map(_rounded, each.tolist())))
    return StepDifference(pair.step, weights, gradient, update, _rounded(tolerance), modules)


def _rounded(number: float | None) -> float | None:
    """Round an estimate to three digits, and turn one that is not finite into `None`."""
    return None if finite(number) is None else float(f"{number:.3g}")

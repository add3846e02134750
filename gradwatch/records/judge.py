"""This module goes through two recorded runs, A and B, step by step, until it finds their first difference.

`compare.py` calls it, for `gradwatch compare`. Within a step it checks the weights, the gradients, the loss and the
change of weights, and then the evaluations and saves since the step before. If the gradients differ, it looks back
through the forward pass for the earliest sign. `tolerance.py` says how much rounding may explain, and `differences.py`
describes what is found.

To *judge* a step is to decide whether it differs by more than rounding. Rounding errors build up in training, so the
tolerance widens, and judging ends once it passes `LIMIT`. Tolerances are relative to a value's norm. A *row* is the
index of a tensor.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from gradwatch.records import differences
from gradwatch.records.averages import Averages
from gradwatch.records.difference_fields import finite
from gradwatch.records.evaluations_and_saves import EvaluationAndSaveJudge
from gradwatch.records.format import PRECISIONS, EvaluationsAndSaves, Precision
from gradwatch.records.forward import ForwardComparison
from gradwatch.records.loss_difference import is_loss_scaled, loss_difference
from gradwatch.records.matching import Match, Matcher, Start
from gradwatch.records.result import Difference, StepDifference
from gradwatch.records.runs import RecordedRun
from gradwatch.records.step_measures import measure_step
from gradwatch.records.step_pair import StepPair
from gradwatch.records.tolerance import (
    FORWARD_SHARE,
    GRADIENT,
    LAST_BIT,
    LIMIT,
    TensorDistances,
    Tolerances,
    distances,
    factor,
    overall,
)

_TIGHTEST = FORWARD_SHARE * GRADIENT["float32"]
"""This is the tolerance for the forward pass in float32, which no type goes below."""
_GROWTH = 5
"""The noise in the outputs may grow by this factor from one step to the next."""
_UNSEEN_ROUNDING = 1e-7
"""The activations are taken to differ by this much where no module call could be compared."""
_SMALLEST_LOSS = 0.01
"""A loss below this may be what is left of larger terms, and so gets the allowance of one of this size."""
_BACKWARD_SHARE = 0.4
"""After equal forward passes, a gradient that uses up more than this share of its tolerance is suspicious."""


class Judge:
    """A judge compares one rank of two runs. Call `run`, and then read the outcome from the public attributes.

    `start` has the index of each run's first common step, which is above 0 if the other run was resumed there.
    """

    def __init__(self, a: RecordedRun, b: RecordedRun, start: Start, run_names: tuple[str, str]) -> None:
        self.first: Difference | None = None
        self.steps: list[StepDifference] = []
        self.judged = start.a
        """This is the last step of run A that was judged, before a difference or too much rounding ended that."""
        self.precision: Precision = "float32"
        """This is the coarsest type that either run has computed in."""
        self.tolerance = 0.0
        """This is the widest tolerance that was used for the gradients."""
        self.one_sided: tuple[dict[str, None], dict[str, None]] = {}, {}
        """For each run, these are the names of untrained tensors that the other run lacks."""
        self.suspicious_size: float | None = None
        """The gradients differed by this much after equal forward passes: within the tolerance, but suspiciously large.
        """
        self.unmatched: tuple[str, str] | None = None
        """Where both runs train tensors that have no match in the other, this names one from each."""
        self.has_unjudgeable_step = False
        """This is true if a step with such unmatched tensors had neither an output nor a loss to be judged by."""
        self.evaluations_and_saves = EvaluationAndSaveJudge(run_names, len(a.files) == len(b.files))
        self._averages = Averages()
        self._largest_loss = 0.0
        self._output_noise = 0.0
        """This is the largest difference so far in the output or the loss. It stays 0 unless `unmatched` is set."""
        self._runs = a, b
        self._start = start
        self._run_names = run_names
        self._matcher = Matcher()
        self._tolerances = Tolerances()
        self._precisions: set[Precision] = {self.precision}
        self._previous: StepPair | None = None
        self._last_agreed_at_next_step = False

    def run(self) -> None:
        """Judge the common steps until one differs, or rounding has grown too large. The steps after it are still
        measured, for the page's curves."""
        a, b = self._runs
        start = self._start
        is_judging = True
        for index in range(min(len(a) - start.a, len(b) - start.b)):
            updates = a[start.a + index], b[start.b + index]
            match = self._matcher.match(updates[0].tensors, updates[1].tensors)
            ours, theirs = (update.tensors.take(rows) for update, rows in zip(updates, match.rows))
            pair = StepPair(start.a + index + 1, self._run_names, updates, ours, theirs)
            tolerance = None
            if is_judging:
                tolerance = self._judge_step(pair, match)
                is_judging = tolerance is not None and self.first is None
            self.steps.append(measure_step(pair, tolerance))
        have_ended_alike = len(a) - start.a == len(b) - start.b and a.end.ending == b.end.ending
        if is_judging and have_ended_alike:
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
        self.judged = pair.step
        self.tolerance = max(self.tolerance, tolerance)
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
        """Judge the evaluations and saves that came before this update, and set `first` if they differ.

        They override a difference in the update itself in only two cases. Otherwise the update goes first, since a
        teacher's forward passes look like an evaluation but belong to the step.
        """
        tolerance = max(self._tolerances.gradient, _GROWTH * self._output_noise)
        do_weights_differ = self.first is not None and self.first.stage == "weights"
        if not do_weights_differ:
            self.evaluations_and_saves.track_drift(pair, tolerance, with_changes=False)
        earlier = None
        if self._previous or not self._start.is_resumed:  # a resumed run lacks what came before its first update
            ours, theirs = (update.frame.evaluations_and_saves for update in pair.updates)
            earlier = self._compare_evaluations_and_saves(pair.step - 1, ours, theirs)
        if earlier and do_weights_differ:
            # An evaluation in training mode changes the running statistics, and so is the cause.
            if self._previous and any(setting.name == "training" for setting in earlier.settings):
                self.first = earlier
        elif earlier and (self.first is None or earlier.stage == "saved"):
            self.first = earlier
        self.evaluations_and_saves.track_drift(pair, tolerance, with_changes=True)

    def _judge_weights(self, pair: StepPair, match: Match) -> Difference | None:
        """Judge the weights before the update, the tensors that only one run trains, and the averages of weights."""
        is_start = self._previous is None
        if not (is_start and self._start.is_near):  # a run resumed from a third run's checkpoint starts only nearby
            weights = self._tolerances.weights()
            if len(weights.exceeding_rows):
                return differences.in_weights(pair, weights, is_start)
        trained_unmatched = []
        for side, (update, rows) in enumerate(zip(pair.updates, match.unmatched)):
            tensors = update.tensors
            trained_unmatched.append(
                [tensors.infos[row] for row in rows if tensors.is_updated[row] and tensors.grads[row].any()]
            )
            self.one_sided[side].update({tensors.infos[row].name: None for row in rows if not tensors.has_grad[row]})
        if all(trained_unmatched):  # as when three layers are fused into one
            self.unmatched = self.unmatched or (trained_unmatched[0][0].name, trained_unmatched[1][0].name)
            self.evaluations_and_saves.are_tensors_matched = False
        elif any(trained_unmatched) and not self.unmatched:
            side = 0 if trained_unmatched[0] else 1
            return differences.in_unmatched_tensors(pair, trained_unmatched[side], side)
        return self._averages.judge(pair, match)

    def _judge_update(self, pair: StepPair) -> Difference | None:
        """Judge the gradients, then the loss, and then the change of weights."""
        tolerances = self._tolerances
        difference = None
        if len(tolerances.gradients().exceeding_rows):
            difference = self._explain_gradient(pair)
        elif tolerances.has_been_exact and len(tolerances.gradients(GRADIENT["float32"]).exceeding_rows):
            difference = self._judge_coarse_gradient(pair)
        if difference := difference or self._judge_outputs(pair):
            return difference
        if all(step.are_changes_known for update in pair.updates for _, step in update.rank_steps):
            changes = tolerances.updates()
            if len(changes.exceeding_rows) and not self._agree_at_next_step(pair):
                return differences.in_update(pair, changes)
        return None

    def _judge_outputs(self, pair: StepPair) -> Difference | None:
        """Judge the loss though the gradients agree, and the model's output where not all gradients can be compared."""
        a, b = pair.updates
        tolerance = max(self._tolerances.gradient, min(_GROWTH * self._output_noise, LIMIT))
        loss = loss_difference(a, b, max(0.1 * self._largest_loss, _SMALLEST_LOSS))
        self._largest_loss = max(self._largest_loss, abs(finite(a.loss) or 0.0))
        if self.unmatched:
            forward = ForwardComparison(a, b, pair.renamed)
            output = forward.last_output
            if output and output.size > tolerance:
                values, calls = forward.first(tolerance, is_loss_same=False) or (output, 0)
                return differences.in_forward(pair, forward, values, calls, tolerance)
            self.has_unjudgeable_step |= output is None and loss is None
            self._output_noise = max(self._output_noise, output.size if output else 0.0, finite(loss) or 0.0)
        elif loss != math.inf and (len(a.passes) != len(b.passes) or is_loss_scaled(a, b, tolerance)):
            return None  # the weight of each part may be applied to the gradient, and not to the loss
        if loss is None or loss <= tolerance:
            return None
        return self._in_labels_or_loss(pair, ForwardComparison(a, b, pair.renamed), loss, tolerance)

    def _in_labels_or_loss(
        self, pair: StepPair, forward: ForwardComparison, loss: float, tolerance: float
    ) -> Difference:
        """Describe a differing loss by its labels if those differ, and otherwise by itself."""
        if labels := forward.other_labels(tolerance):
            return differences.in_forward(pair, forward, labels, calls=0, tolerance=_TIGHTEST)
        return differences.in_loss(pair, forward, self._tolerances.gradients(), loss, tolerance)

    def _explain_gradient(self, pair: StepPair) -> Difference | None:
        """Find the earliest sign of differing gradients: in the batch, a module call, the loss or the gradient itself.

        Return `None` if rounding explains them after all, by flipping a unit such as a ReLU that is near zero.
        """
        tolerances = self._tolerances
        forward = ForwardComparison(*pair.updates, pair.renamed)
        tolerance = FORWARD_SHARE * tolerances.gradient
        gradients = tolerances.gradients()
        loss = loss_difference(*pair.updates)
        is_loss_same = loss is None or loss <= tolerance
        if differing := forward.first(tolerance, is_loss_same):
            return differences.in_forward(pair, forward, *differing, tolerance)
        if loss is not None and not is_loss_same:
            return self._in_labels_or_loss(pair, forward, loss, tolerance)
        # A loss within its tolerance may still be the sign, if the labels differ or the forward passes agree exactly.
        if loss and loss > _TIGHTEST and (labels := forward.other_labels(tolerance)):
            return differences.in_forward(pair, forward, labels, calls=0, tolerance=_TIGHTEST)
        if loss and forward.largest == 0 and loss > (rounding := self._loss_rounding(pair)):
            return differences.in_loss(pair, forward, gradients, loss, rounding)
        is_missing = (pair.a.has_grad != pair.b.has_grad)[gradients.exceeding_rows].any()
        has_kinks = any(backward.has_kinks for update in pair.updates for backward in update.passes)
        if has_kinks and not is_missing and not _differ_by_a_factor(pair, gradients):
            largest = _UNSEEN_ROUNDING if forward.largest is None else min(forward.largest, tolerance)
            tolerances.gradient = tolerances.with_flipped_units(max(largest, tolerances.drift))
            gradients = tolerances.gradients()
            if not len(gradients.exceeding_rows):
                return None
        return differences.in_gradient(pair, forward, gradients, self._previous, has_loss=loss is not None)

    def _judge_coarse_gradient(self, pair: StepPair) -> Difference | None:
        """Judge gradients that are within a wide tolerance, such as bfloat16's, though all earlier steps agreed
        exactly.

        Rounding could explain their size, but not other integer inputs or a module with other attributes. After equal
        forward passes, nor does it explain other labels, or, from the second step on, another loss or a constant
        factor. A large difference without such a sign only sets `suspicious_size`.
        """
        forward = ForwardComparison(*pair.updates, pair.renamed)
        if differing := forward.first(_TIGHTEST, is_loss_same=False):
            values, calls = differing
            difference = differences.in_forward(pair, forward, values, calls, _TIGHTEST)
            has_other_settings = any(setting.name != "class" for setting in difference.settings)
            precisions = {backward.precision for update in pair.updates for backward in update.passes}
            if (values.is_data and values.kind == "integer") or (has_other_settings and len(precisions) == 1):
                return difference
        gradients = self._tolerances.gradients()
        size = overall(gradients.distance, gradients.scale)
        if not forward.is_split_alike or forward.largest != 0 or self.precision == "float32":
            return None
        loss = loss_difference(*pair.updates) or 0.0
        rounding = self._loss_rounding(pair)
        if loss > _TIGHTEST and (labels := forward.other_labels(FORWARD_SHARE * GRADIENT[self.precision])):
            return differences.in_forward(pair, forward, labels, calls=0, tolerance=_TIGHTEST)
        if self._previous and size > LAST_BIT[self.precision]:  # more than a kernel that adds in another order makes
            if loss > rounding:
                return differences.in_loss(pair, forward, gradients, loss, rounding)
            gradients = self._tolerances.gradients(LAST_BIT[self.precision])
            if len(gradients.exceeding_rows) and _differ_by_a_factor(pair, gradients):
                return differences.in_gradient(pair, forward, gradients, self._previous, has_loss=True)
        if size > _BACKWARD_SHARE * GRADIENT[self.precision]:
            self.suspicious_size = size
        return None

    def _loss_rounding(self, pair: StepPair) -> float:
        """Give how far the losses may differ after equal forward passes: by a last bit, if one has a coarse type."""
        losses = np.array([backward.loss or 0.0 for update in pair.updates for backward in update.passes], np.float32)
        is_coarse = bool((losses.view(np.uint32) % 2**13 == 0).any())  # from float16, the last 13 bits are 0
        return max(_TIGHTEST, 2 * LAST_BIT[self.precision] if is_coarse else 0.0)

    def _agree_at_next_step(self, pair: StepPair) -> bool:
        """Where one run updates by hand and the other with an optimizer, do the weights agree again at the next step?

        The recorded change of an update by hand includes all that happens until the next pass, such as a clamp. That of
        `optimizer.step()` does not, so the two may differ for no real reason. The last step has no next one, and gets
        the previous answer.
        """
        rows = self._tolerances.updates().exceeding_rows
        next_indices = pair.step, pair.step - self._start.a + self._start.b
        if not (pair.a.is_by_hand != pair.b.is_by_hand)[rows].all():
            return False
        if any(index >= len(run) for run, index in zip(self._runs, next_indices)):
            return self._last_agreed_at_next_step
        ours, theirs = (run[index].tensors for run, index in zip(self._runs, next_indices))
        left, right = self._matcher.match(ours, theirs).rows
        distance_of = dict(zip((ours.infos[row] for row in left), distances(ours.weights[left], theirs.weights[right])))
        allowed = self._tolerances.updates().allowed
        self._last_agreed_at_next_step = all(
            distance_of.get(pair.a.infos[row], math.inf) <= allowed[row] for row in rows
        )
        return self._last_agreed_at_next_step


def _differ_by_a_factor(pair: StepPair, gradients: TensorDistances) -> bool:
    """Are B's gradients a constant multiple of A's, in the tensors that differ by more than is allowed?"""
    rows = gradients.exceeding_rows
    return factor(pair.a.grads[rows], pair.b.grads[rows]) is not None

"""This module holds the rule `diverging-loss`: the loss and the gradient's norm grow a great deal, and stay high.

The engine calls `verdicts` whenever it collects the *drafts*, or findings in the making, and the rule then reads the
run's curves. A `Curve` holds in `values` one model's losses, or else its gradient norms, in which case it is called
`updates` here. Its `owner` is its optimizer. Older values are known only in *buckets* of several steps, each with a
`low` and a `high`. An `Onset` has the step at which the rise began, and what the learning rate did just before.

Growth can be meant, as with rising returns, so the rule warns only where the weights change a great deal in each update
of an optimizer, or the loss is still running away. Otherwise it gives a note.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from gradwatch.ledger.curves import Curve
from gradwatch.ledger.series import mean_of
from gradwatch.ledger.view import LedgerView
from gradwatch.model.weak import WeakTable
from gradwatch.rules.common import curves
from gradwatch.rules.common.curves import Onset, end_level, figure, has_grown, start_level
from gradwatch.rules.engine.rule import PROVISIONAL_AFTER, Draft, Outbox, Rule, TraceLine

_NORM_GROWTH = 10
"""The gradient's norm must have grown by this factor, and the loss by `curves.GROWTH`."""
_SMALLEST_LOSS = 10
"""A loss that ends below this gets at most a note."""
_LARGE_CHANGE = 0.2
_STEADY_CHANGE = 0.02
"""These are values of ‖Δw‖/‖w‖ for one update. A large one is damage in itself."""
_RUNAWAY = 1e4
_FAR_RUNAWAY = 1e9
"""The loss runs away if it has grown by the first factor while the weights change steadily, or else by the second."""
_LATE_GROWTH = 10
"""A loss that runs away must also have grown by this factor in the second half of its rise."""
_ONSET_GROWTH = 3
"""The onset is noted once the loss has grown by this factor, long before it can be reported."""
_LEAST_RISE = 1.02
"""Going back in time, a bucket belongs to the rise while the next is more than this many times as high."""
_RECOVERY = 100
"""A loss that has fallen by this factor from its peak is recovering."""
_ADVICE = "lower the learning rate; if the loss is a sum over the batch, or the inputs are not normalised, mend that"
_ADVICE_FOR_UPDATES_BY_HAND = "check the sign of the update, and lower the learning rate"


class DivergingLoss(Rule):
    """This rule judges each loss curve at each review."""

    name = "diverging-loss"
    group = "Outcome"
    severity = "warning"
    summary = """
        The loss and the gradients grow by orders of magnitude, and do not come back.
    """
    why = """
        A step that is too long for the loss's curvature lands further up the other side, where the gradient is larger
        and the next step longer still. Every value can stay finite for hours. A loss that is summed at a learning rate
        meant for its mean does this, and so do inputs that are not normalised, and an update with the wrong sign.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
        - model = …
        - x, y = …
        - optimizer = …
        - for step in …
        + model = nn.Linear(4, 1)
        + x, y = 10 * torch.randn(64, 4), torch.randn(64, 1)
        + optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
        + for step in range(30):
    """
    wrong_example_diff = """
        - optimizer = …
        + optimizer = torch.optim.SGD(model.parameters(), lr=0.012)
    """
    limits = """
        A spike that recovers is silent; it is an [incident](long-jobs.md#incidents). It warns where the weights show
        the damage or the loss runs away. Otherwise it is a note, as for a sweep, a search for the learning rate, a GAN
        or growing returns. An update by hand may be meant to ascend or to add noise, so there the loss must have grown
        a billionfold.
    """
    evidence = """
        The first and the last loss and gradient norm. It also gives the learning rate and the norm around the step at
        which the rise began, and the first tensor whose gradient was seen to grow.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._onsets = WeakTable[Curve, Onset]()
        """Each curve's onset is worked out when it begins to grow, while the single steps around it are still known."""

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        """Yield at most one draft for each model and each line, preferring a warning to a note."""
        drafts: dict[object, Draft] = {}
        for curve in self.ledger.losses():
            if not has_grown(curve, _ONSET_GROWTH):
                self._onsets.pop(curve, None)
                continue
            if curve not in self._onsets:
                self._onsets[curve] = self._onset(curve)
            key = curve.model or curve.site.file_line
            if (draft := self._judge(curve)) and (key not in drafts or draft.severity != "note"):
                drafts[key] = draft
        yield from curves.one_for_each_line(drafts.values())

    def _judge(self, curve: Curve) -> Draft | None:
        """Return a draft if the loss and the gradient's norm have both grown, and the loss is still finite.

        Return `None` if the loss is maximized, or this is a search for the learning rate beside a run that did improve.
        """
        updates = self.ledger.updates_of(curve)
        if not (updates and has_grown(curve) and has_grown(updates, _NORM_GROWTH) and math.isfinite(end_level(curve))):
            return None
        is_search = curves.is_lr_search(updates)
        is_trial = curves.is_one_trial(self.ledger, curve)
        if (curve.owner and curve.owner.optimizer.maximizes) or (is_search and is_trial):
            return None
        return self._draft(curve, updates, may_be_meant=is_search or is_trial)

    def _onset(self, curve: Curve) -> Onset:
        """Find where the rise began: at the bottom of the last dip to the loss's first size, or below it."""
        buckets = [bucket for bucket in curve.values.between(0) if bucket.low is not None]
        start = start_level(curve)
        index = max((index for index, bucket in enumerate(buckets) if (bucket.low or 0.0) <= start), default=0)
        while index and mean_of([buckets[index - 1]]) < mean_of([buckets[index]]) / _LEAST_RISE > 0:
            index -= 1
        last_ok = buckets[index]
        first_risen = buckets[min(index + 1, len(buckets) - 1)]
        last_ok_step = None if last_ok.size == 1 else last_ok.first_step  # `None` says that the onset is exact
        return curves.onset(self.ledger, curve, first_risen.last_step, last_ok_step)

    def _is_harmful(self, curve: Curve, onset: Onset) -> bool:
        """Return whether the updates are wrecking the weights, or the loss is huge and rose tenfold in the rise's
        second half.

        A loss that is small, or is recovering, is not harmful. Only an optimizer is known to aim at a lower loss, so
        the size of an update by hand is no evidence.
        """
        end = end_level(curve)
        rise = curve.values.between(onset.step)
        peak = max((bucket.high or 0.0 for bucket in rise), default=end)
        if end < _SMALLEST_LOSS or _RECOVERY * max(curve.values.last(curves.LATEST)) < peak:
            return False
        middle = (onset.step + curve.last_step) // 2
        change = curves.latest_change(self.ledger, curve) if _has_optimizer(curve) else 0.0
        is_far = has_grown(curve, _RUNAWAY if change >= _STEADY_CHANGE else _FAR_RUNAWAY)
        is_still_growing = end >= _LATE_GROWTH * mean_of(curve.values.between(middle, middle))
        return change >= _LARGE_CHANGE or (is_far and is_still_growing)

    def _draft(self, curve: Curve, updates: Curve, may_be_meant: bool) -> Draft:
        """Describe a diverging loss. It is a warning only if it is harmful, and is no trial and no GAN."""
        onset = self._onsets[curve]
        losses, norms = (
            f"{figure(measured.values.first[0])} to {figure(measured.values.last(1)[0])}"
            for measured in (curve, updates)
        )
        is_certain = not may_be_meant and self._is_harmful(curve, onset)
        advice = _ADVICE if _has_optimizer(curve) else _ADVICE_FOR_UPDATES_BY_HAND
        if onset.has_lr_jump:
            advice = "check what raised the learning rate just before, and keep it lower"
        if not is_certain or curves.is_adversarial(self.ledger, curve):
            is_certain = False
            advice = f"nothing, if it is meant to grow; otherwise {advice}"
        return Draft(
            curve.site,
            f"the loss grows from {losses}, and does not come back",
            advice,
            onset.step,
            [*onset.lines, TraceLine("backward", "the loss begins to grow", curve.site, onset.step)],
            dict.fromkeys(curve.leaves),
            count=max(curve.last_step - onset.step + 1, 1),
            values=onset.values + curves.first_layers(self.ledger, curve),
            evidence=f"by step {curve.last_step:,} the gradient's norm had gone from {norms}",
            severity=None if is_certain else "note",
            min_count_to_report_live=PROVISIONAL_AFTER,
            last_ok_step=onset.last_ok_step,
        )


def _has_optimizer(curve: Curve) -> bool:
    """Return whether an optimizer's steps update the curve's model, and not the program by hand."""
    return bool(curve.owner and curve.owner.steps)

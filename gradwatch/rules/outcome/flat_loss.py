"""This module holds the rule `flat-loss`: a classifier's predictions say nothing of its labels.

On sampled batches the observer measures a *fit*: the loss against the real labels, and against the same labels
shuffled. A model that has learnt anything does better on the real ones. The rule notes a long *stretch* of fits that
show no learning, provided that the model's loss has stopped falling.

The engine calls `verdicts` at each *review*, when it collects the *drafts*, or findings in the making. A `Curve` holds
one model's losses at one `backward()` line. Older values are known only in *buckets* of several steps. An `Onset` has
the step at which a stretch began, and what the learning rate did just before.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from gradwatch.ledger.curves import Curve
from gradwatch.ledger.records import Pass
from gradwatch.ledger.series import mean_of
from gradwatch.ledger.view import LedgerView
from gradwatch.model.measures import FitMeasured
from gradwatch.model.requests import Measurement
from gradwatch.model.values import Value
from gradwatch.model.weak import WeakTable
from gradwatch.rules.common import curves
from gradwatch.rules.common.curves import Onset, figure
from gradwatch.rules.engine.causes import LR_JUMP
from gradwatch.rules.engine.rule import Draft, Outbox, Rule, TraceLine, on

_FEWEST_STEPS = 50
_FEWEST_BATCHES = 3
_STEPS_TO_LEARN = 30
"""Fits from only this many first steps of a stretch prove nothing, since a healthy model may start slowly."""
_PASSES_PER_MODEL = 6
_MOST_ASKED_PASSES = 48
"""Fresh fits are requested for the first number of passes for each model, and at most for the second in all."""
_LEARNT = 0.85
_FLAT = 0.96
"""A batch shows learning if its loss is below the first share of the shuffled loss. Several show none above
the second.
"""
_STILL_FALLING = 0.95
"""A loss is still falling if its mean is below this share of its mean over the steps before."""
_CLEARLY_LOWER = 0.8
"""A loss below this share of the flat level is clearly lower."""
_STILL_LOW = 5
"""A clearly lower loss counts as still low up to this multiple of the loss that showed learning."""
_WARM_UP_RISE = 1.05
_ADVICE = (
    "check that the inputs are normalised and still paired with their labels, and try a learning rate ten times "
    "lower and higher; a hard task may only need more steps"
)


@dataclass
class _Stretch:
    """This holds one loss curve's fits, with their steps, since the latest that showed learning."""

    learnt_at: int = 0
    """This is the step of that fit, or 0 if there has been none."""
    fits: deque[tuple[int, FitMeasured]] = field(default_factory=lambda: deque(maxlen=32))
    onset: Onset | None = None
    has_fallen_back: bool = False
    """This tells whether the loss was clearly lower at that step than it is now."""
    layers: list[Value] | None = None
    """These name the tensors whose gradients first grew or died. They are cached until the next fit."""


class FlatLoss(Rule):
    """This rule collects the fits of each loss curve, and judges them at each review."""

    name = "flat-loss"
    group = "Outcome"
    severity = "note"
    summary = """
        A classifier's loss stays at the level of a constant prediction, or falls back to it for good.
    """
    why = """
        A classifier that ignores its input still lowers its loss at first, by learning how common each class is. It
        then sits at that level, which is log 10 = 2.3 for ten even classes. Labels that have come apart from their
        inputs do this, and so does a learning rate that is far too high or too low.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
        - model = …
        - x, y = …
        + model = nn.Linear(4, 4)
        - for step in …
        + for step in range(150):
        +     x = torch.randn(64, 4)
        +     y, order = x.argmax(1), torch.randperm(64)
        -     loss = …
        +     loss = nn.functional.cross_entropy(model(x[order]), y[order])
    """
    wrong_example_diff = """
        -     loss = …
        +     loss = nn.functional.cross_entropy(model(x[order]), y)
    """
    limits = """
        It is always a note, since a plateau that is about to end looks the same. It reads a loss with one term of
        PyTorch's cross-entropy, and asks whether the predictions do better on their own labels than on other samples'.
        It is silent while the learning rate warms up, and about a loss whose gradient no step applies.
    """
    evidence = """
        The loss of the sampled batches against their own labels, and against shuffled ones. After a fall back, it also
        gives the learning rate and the gradient's norm around that step, and the first tensor whose gradient died.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._unassigned: deque[tuple[Pass, FitMeasured]] = deque(maxlen=256)
        """These fits wait for their pass to be added to a curve, which happens at a review."""
        self._stretches = WeakTable[Curve, _Stretch]()

    @on(FitMeasured)
    def measured(self, event: FitMeasured) -> None:
        if self.ledger.latest:
            self._unassigned.append((self.ledger.latest, event))

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        """Bring the stretches up to date, and report those that are flat, one for each line."""
        self._assign_fits()
        drafts = []
        for curve, stretch in list(self._stretches.items()):
            if stretch.fits and stretch.onset is None:
                stretch.onset = self._onset(curve, stretch)
            if not (stretch.onset and self._is_flat(curve, stretch, stretch.onset.step)):
                continue
            if _needs_fresh_fits(curve, stretch, stretch.onset.step):
                passes = min(_PASSES_PER_MODEL * len(self.ledger.losses()), _MOST_ASKED_PASSES)
                self.ask(Measurement.VALUES, passes=passes)
            else:
                drafts.append(self._draft(curve, stretch, stretch.onset))
        yield from curves.one_for_each_line(drafts)

    def _assign_fits(self) -> None:
        """Add each waiting fit to the curve of its pass, once the curves have got as far as that pass."""
        losses = self.ledger.losses()
        last_pass = max((curve.last_pass for curve in losses), default=0)
        while self._unassigned:
            backward, fit = self._unassigned[0]
            if fit.number > last_pass:
                return
            self._unassigned.popleft()
            for curve in losses:
                is_within = curve.first_pass <= fit.number <= curve.last_pass
                is_own = curve.owner in backward.owners if curve.owner else curve.hand_model is backward.hand_model
                if is_within and is_own and curve.source is backward.source:
                    self._add_fit(curve, backward.step, fit)

    def _add_fit(self, curve: Curve, step: int, fit: FitMeasured) -> None:
        """Extend the curve's stretch, or begin it afresh if this fit shows learning."""
        if fit.loss < _LEARNT * fit.shuffled:
            self._stretches[curve] = _Stretch(learnt_at=step)
        else:
            stretch = self._stretches.setdefault(curve, _Stretch())
            stretch.fits.append((step, fit))
            stretch.layers = None

    def _onset(self, curve: Curve, stretch: _Stretch) -> Onset | None:
        """Find where the stretch began: at the first step, or after the last at which the loss was still low.

        Return `None` while the curve has no value for those steps, as in the middle of an accumulation.
        """
        if not stretch.learnt_at:
            return curves.onset(self.ledger, curve, curve.first_step)
        flat_at, first_fit = stretch.fits[0]
        if not (buckets := curve.values.between(stretch.learnt_at, flat_at)):
            return None
        learnt_loss = mean_of(buckets[:1])
        low = max(learnt_loss, min(_CLEARLY_LOWER * first_fit.loss, _STILL_LOW * learnt_loss))
        last_ok = next(
            (bucket for bucket in reversed(buckets) if bucket.low is not None and bucket.low <= low), buckets[0]
        )
        stretch.has_fallen_back = learnt_loss < _CLEARLY_LOWER * first_fit.loss
        step = min(last_ok.last_step + 1, flat_at)
        return curves.onset(self.ledger, curve, step, None if last_ok.size == 1 else last_ok.first_step)

    def _is_flat(self, curve: Curve, stretch: _Stretch, start: int) -> bool:
        """Return whether a stretch that began at the step `start` is long enough, shows no learning, and is not
        improving.

        A GAN's discriminator is meant to stay at chance, so it never is.
        """
        end = curve.last_step
        length = end - start + 1
        if length < _FEWEST_STEPS or len(stretch.fits) < _FEWEST_BATCHES or _trains_nothing(curve):
            return False
        loss, shuffled = _recent_losses(stretch, start)
        if not loss >= _FLAT * shuffled > 0 or curves.is_adversarial(self.ledger, curve):
            return False
        if not stretch.learnt_at and self._may_be_starting(curve, start, end):
            return False
        # Compare the last eighth of the stretch with the rest of its second half.
        last_eighth = end - length // 8
        return curve.values.mean(last_eighth) >= _STILL_FALLING * curve.values.mean(end - length // 2, last_eighth) > 0

    def _may_be_starting(self, curve: Curve, start: int, end: int) -> bool:
        """Return whether the learning rate is still warming up, or the loss still falling. Both compare the end of the
        stretch with its second quarter."""
        updates = self.ledger.updates_of(curve)
        half = (start + end) // 2
        quarter = (3 * start + end) // 4
        is_warming_up = updates is not None and updates.lrs.mean(half) > _WARM_UP_RISE * updates.lrs.mean(quarter, half)
        return is_warming_up or curve.values.mean((half + end) // 2) < _FLAT * curve.values.mean(quarter, half)

    def _draft(self, curve: Curve, stretch: _Stretch, onset: Onset) -> Draft:
        """Describe a flat stretch. If the loss fell back just after the learning rate jumped, that is the advice."""
        _, latest_fit = stretch.fits[-1]
        site = latest_fit.site if latest_fit.site.line else curve.site
        loss, shuffled = _recent_losses(stretch, onset.step)
        if stretch.layers is None:
            stretch.layers = curves.first_layers(self.ledger, curve)
        is_by_lr = stretch.has_fallen_back and onset.has_lr_jump
        what = "falls back to" if stretch.has_fallen_back else "stays at"
        return Draft(
            site,
            f"the loss {what} the level of a constant prediction",
            "check what raised the learning rate just before, and keep it lower" if is_by_lr else _ADVICE,
            onset.step,
            [
                *onset.lines,
                TraceLine("loss", "from here on the predictions say nothing of the labels", site, onset.step),
            ],
            dict.fromkeys(curve.leaves),
            count=curve.last_step - onset.step + 1,
            values=onset.values + stretch.layers,
            evidence=f"the latest sampled batches have a loss of {figure(loss)}, and of {figure(shuffled)} with their "
            "labels shuffled",
            min_count_to_report_live=_FEWEST_STEPS,
            last_ok_step=onset.last_ok_step,
            diagnosis=LR_JUMP if is_by_lr else "",
        )


def _needs_fresh_fits(curve: Curve, stretch: _Stretch, start: int) -> bool:
    """Return whether the model may have learnt since its latest fit. One that shares its line is sampled seldom."""
    measured_at, _ = stretch.fits[-1]
    half = (start + curve.last_step) // 2
    has_fallen_since = measured_at < half and curve.values.mean(half) < _FLAT * curve.values.mean(start, measured_at)
    return measured_at < start + _STEPS_TO_LEARN or has_fallen_since


def _trains_nothing(curve: Curve) -> bool:
    """Return whether the model's optimizer steps, but none has ever applied this line's gradient, as for an attack."""
    return bool(curve.owner and curve.owner.steps and curve.source and not any(curve.source.consumers))


def _recent_losses(stretch: _Stretch, start: int) -> tuple[float, float]:
    """Return the mean loss on the real labels, and on shuffled ones, over the later half of the stretch's fits.

    Those from its first steps are left out if there are others.
    """
    later = list(stretch.fits)[len(stretch.fits) // 2 :]
    fits = [fit for step, fit in later if step >= start + _STEPS_TO_LEARN] or [fit for _, fit in later]
    return sum(fit.loss for fit in fits) / len(fits), sum(fit.shuffled for fit in fits) / len(fits)

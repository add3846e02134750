"""This module holds the rule `flat-loss`."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from gradwatch.ledger.course import Curve
from gradwatch.ledger.records import Pass
from gradwatch.ledger.series import mean_of
from gradwatch.ledger.view import LedgerView
from gradwatch.model.measures import FitMeasured
from gradwatch.model.values import Value
from gradwatch.rules.common import course
from gradwatch.rules.common.course import Onset, figure
from gradwatch.rules.engine.causes import RATE_JUMP
from gradwatch.rules.engine.rule import Draft, Outbox, Rule, TraceLine, on

_FEWEST_STEPS = 50
_FEWEST_BATCHES = 3
_LEARNT, _FLAT = 0.85, 0.96
"""These are shares of the loss against shuffled labels: of one batch that shows learning, and of several that show
none."""
_STILL_FALLING = 0.95
_ADVICE = (
    "check that the inputs are normalised and still paired with their labels, and try a rate ten times lower and "
    "higher; a hard task may only need more steps"
)


@dataclass
class _Stretch:
    """This holds the sampled batches since the latest that showed learning."""

    learnt_at: int = 0
    fits: deque[tuple[int, FitMeasured]] = field(default_factory=lambda: deque(maxlen=32))
    onset: Onset | None = None
    has_fallen_back: bool = False
    layers: list[Value] | None = None
    """These are as of the latest sampled batch."""


class FlatLoss(Rule):
    name = "flat-loss"
    group = "Outcome"
    severity = "note"
    summary = """
        A classifier's loss stays at the level of a constant prediction, or falls back to it for good.
    """
    why = """
        A classifier that ignores its input still lowers its loss at first, by learning how common each class is. It
        then sits at that level, which is log 10 = 2.3 for ten even classes. Labels that have come apart from their
        inputs do this, and so does a rate that is far too high or too low.
    """
    setup = """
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
    mistake = """
        -     loss = …
        +     loss = nn.functional.cross_entropy(model(x[order]), y)
    """
    limits = """
        It is always a note, since a plateau that is about to end looks the same. It reads a loss with one term of
        PyTorch's cross-entropy, and asks whether the predictions do better on their own labels than on other samples'.
        It is silent while the learning rate warms up.
    """
    evidence = """
        The loss of the sampled batches against their own labels, and against shuffled ones. After a fall back, it also
        gives the rate and the gradient's norm around that step, and the first tensor whose gradient was seen to die.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._unplaced: deque[tuple[Pass, FitMeasured]] = deque(maxlen=256)
        self._stretches = weakref.WeakKeyDictionary[Curve, _Stretch]()

    @on(FitMeasured)
    def measured(self, event: FitMeasured) -> None:
        if self.ledger.latest:
            self._unplaced.append((self.ledger.latest, event))

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        self._place()
        drafts = []
        for curve, stretch in list(self._stretches.items()):
            if stretch.fits and stretch.onset is None:
                stretch.onset = self._onset(curve, stretch)
            if stretch.onset and self._is_flat(curve, stretch, stretch.onset.step):
                drafts.append(self._draft(curve, stretch, stretch.onset))
        yield from course.one_for_each_line(drafts)

    def _place(self) -> None:
        """A pass joins a curve only once it is over."""
        curves = self.ledger.losses() if self._unplaced else ()
        while (
            curves
            and self._unplaced
            and self._unplaced[0][1].number <= max(candidate.last_pass for candidate in curves)
        ):
            backward, fit = self._unplaced.popleft()
            for curve in curves:
                is_within = curve.first_pass <= fit.number <= curve.last_pass
                if is_within and curve.source is backward.source and curve.owner in backward.owners:
                    if fit.loss < _LEARNT * fit.shuffled:
                        self._stretches[curve] = _Stretch(backward.step)
                    else:
                        stretch = self._stretches.setdefault(curve, _Stretch())
                        stretch.fits.append((backward.step, fit))
                        stretch.layers = None

    def _onset(self, curve: Curve, stretch: _Stretch) -> Onset:
        if not stretch.learnt_at:
            return course.onset(self.ledger, curve, curve.first_step)
        flat_at = stretch.fits[0][0]
        points = curve.values.between(stretch.learnt_at, flat_at)
        level = stretch.fits[0][1].loss
        learnt = mean_of(points[:1])
        usual = max(learnt, min(0.8 * level, 5 * learnt))
        well = next((point for point in reversed(points) if point.low is not None and point.low <= usual), points[0])
        stretch.has_fallen_back = learnt < 0.8 * level
        step = min(well.last_step + 1, flat_at)
        return course.onset(self.ledger, curve, step, None if well.size == 1 else well.first_step)

    def _is_flat(self, curve: Curve, stretch: _Stretch, start: int) -> bool:
        length, end = curve.last_step - start + 1, curve.last_step
        if length < _FEWEST_STEPS or len(stretch.fits) < _FEWEST_BATCHES:
            return False
        loss, shuffled = _pooled(stretch)
        if not loss >= _FLAT * shuffled > 0 or course.is_adversarial(self.ledger, curve):
            return False
        if not stretch.learnt_at and self._may_be_starting(curve, start, end):
            return False
        turn = end - length // 8
        return curve.values.mean(turn) >= _STILL_FALLING * curve.values.mean(end - length // 2, turn) > 0

    def _may_be_starting(self, curve: Curve, start: int, end: int) -> bool:
        """Is the rate still rising, or was the second half of the run so far lower than its second quarter?"""
        updates, half, quarter = self.ledger.updates_of(curve), (start + end) // 2, (3 * start + end) // 4
        is_warming_up = updates is not None and updates.lrs.mean(half) > 1.05 * updates.lrs.mean(quarter, half)
        return is_warming_up or curve.values.mean(half) < _STILL_FALLING * curve.values.mean(quarter, half)

    def _draft(self, curve: Curve, stretch: _Stretch, began: Onset) -> Draft:
        site, (loss, shuffled) = stretch.fits[-1][1].site, _pooled(stretch)
        site = site if site.line else curve.site
        if stretch.layers is None:
            stretch.layers = course.first_layers(self.ledger, curve)
        is_by_rate = stretch.has_fallen_back and began.has_rate_jump
        what = "falls back to" if stretch.has_fallen_back else "stays at"
        return Draft(
            site,
            f"the loss {what} the level of a constant prediction",
            "check what raised the learning rate just before, and keep it lower" if is_by_rate else _ADVICE,
            began.step,
            [
                *began.lines,
                TraceLine("loss", "from here on the predictions say nothing of the labels", site, began.step),
            ],
            dict.fromkeys(curve.leaves),
            count=curve.last_step - began.step + 1,
            values=began.values + stretch.layers,
            evidence=f"the latest sampled batches have a loss of {figure(loss)}, and of {figure(shuffled)} with their "
            "labels shuffled",
            patience=_FEWEST_STEPS,
            last_well=began.last_well,
            diagnosis=RATE_JUMP if is_by_rate else "",
        )


def _pooled(stretch: _Stretch) -> tuple[float, float]:
    fits = [fit for _, fit in stretch.fits][len(stretch.fits) // 2 :]
    return sum(fit.loss for fit in fits) / len(fits), sum(fit.shuffled for fit in fits) / len(fits)

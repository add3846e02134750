"""This module keeps the training curves: each model's loss, gradient norm and learning rate at every step.

The ledger only appends each backward pass and optimizer step to a list, which is cheap. `TrainingCurves.fold` later
moves those lists into the curves, before findings are collected or when a list is full. The rules in `rules/outcome/`
and `dead-grad` read the curves, and `run/history.py` puts them into the report.

A model is identified by its *owner*: its optimizer, or `None` if the program updates it by hand. A *step* counts the
updates of one model, while passes are numbered over the whole run.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable
from operator import attrgetter

from msgspec import Struct

from gradwatch.ledger.records import BackwardSite, HandModel, OptimizerRecord, Owner, Pass
from gradwatch.ledger.series import Series
from gradwatch.model import events as ev
from gradwatch.model.subjects import Leaves, Site

MOST_UNFOLDED = 256
"""The lists of passes and steps are folded into the curves once they are this long."""
KEPT_FIRST = 4
"""The first curves of a run are never dropped to make room."""
_MOST_CURVES = 64
_MOST_KEYS = 4096
_MOST_WAITING = 32
_MOST_NONFINITE_PASSES = 64
_BRIEF = 4
"""An optimizer that is replaced within this many steps hands its curve on to the next, as when a loop makes a new
optimizer for every step."""


class Stepped(Struct):
    """This holds the figures of one `optimizer.step()`. `number` is the run's count of backward passes by then."""

    owner: OptimizerRecord
    site: Site
    step: int
    number: ev.PassNumber
    lr: float | None
    lowest_lr: float | None
    """`lr` is the highest learning rate among the parameter groups, and this is the lowest."""
    norm: float | None
    """This is the gradient's norm before clipping."""
    is_clipped: bool | None


class Curve:
    """A curve holds either the losses of one model at one `backward()` line, or the figures of one model's updates."""

    def __init__(self, key: Hashable, owner: Owner, site: Site, step: int, number: ev.PassNumber) -> None:
        self.key, self.owner, self.site = key, owner, site
        self.first_step = self.last_step = self.owned_from = step
        """The curve has belonged to its present optimizer since the step `owned_from`."""
        self.first_pass = self.last_pass = number
        self.values = Series()
        """This is the loss of each pass, or the gradient's norm before clipping. Under gradient accumulation, the
        losses of one update make one value, their sum."""
        self.lrs, self.lowest_lrs = Series(), Series()
        """A curve of updates has the highest `lr` of the parameter groups, and the lowest from when they first differ.
        """
        self.clipped: int | None = None
        """This counts the updates whose gradient a clip shrank, or is `None` if no clip ran."""
        self.source: BackwardSite | None = None
        """A curve of losses comes from this `backward()` call."""
        self.reached: set[Owner] = set()
        """Its latest pass reached the leaves of these owners. Other models may share `source`."""
        self.is_of_sums = False
        """This is true if its latest update added up several passes, so that a pass alone is not comparable."""
        self.hand_model: HandModel | None = None
        """This stands for the model where `owner` is `None`, because no optimizer holds its tensors."""
        self.nonfinite: deque[Pass] = deque(maxlen=_MOST_NONFINITE_PASSES)
        """These are the latest passes whose loss was NaN or infinite."""

    @property
    def model(self) -> OptimizerRecord | HandModel | None:
        """Return what tells the curve's model from the others."""
        return self.owner or self.hand_model

    @property
    def leaves(self) -> Leaves:
        """Return the tensors of the curve's model."""
        if self.owner:
            return self.owner.leaves
        return self.hand_model.trained if self.hand_model and self.source else ()

    def overlaps(self, other: Curve) -> bool:
        """Tell whether the two curves cover a common stretch of the run."""
        return self.first_pass <= other.last_pass and other.first_pass <= self.last_pass


class Curves:
    """This holds a bounded number of curves: the first few, those that hold a NaN, and the most recently active."""

    def __init__(self) -> None:
        self.kept: list[Curve] = []
        self.omitted = 0
        """This many curves were dropped, or never begun, for lack of room."""
        self._by_key: dict[Hashable, Curve | None] = {}
        """`None` stands for a curve that had to be dropped, so that it is not begun again."""

    def advance(
        self, key: Hashable, owner: Owner, site: Site, step: int, number: ev.PassNumber, is_nonfinite: bool = False
    ) -> Curve | None:
        """Return the curve with this key, extended to `step`, or `None` if there is no room for it.

        A new curve is begun for a new key, for a dropped key whose value is not finite, and where the steps of a model
        that is updated by hand start again from 1, which means that the same line now trains another model.
        """
        curve = self._by_key.get(key)
        if curve is None:
            needs_new_curve = is_nonfinite or key not in self._by_key
        else:
            has_restarted = step == 1 and curve.last_step > 1
            needs_new_curve = has_restarted and not (owner and owner.steps)
        if needs_new_curve:
            if len(self._by_key) >= _MOST_KEYS:
                self._by_key = {kept.key: kept for kept in self.kept}
            curve = self._by_key[key] = self._open(Curve(key, owner, site, step, number))
        if curve is not None:
            curve.last_pass = number
            if step > curve.last_step:
                curve.last_step = step
        return curve

    def _open(self, new: Curve) -> Curve | None:
        """Add a curve and return it, or return the curve of a short-lived optimizer before it, which it takes over.

        To make room, the finite curve that has been idle longest is dropped. Return `None` if none is idle.
        """
        old = next((kept for kept in reversed(self.kept) if kept.site == new.site), None)
        if old and new.first_step == old.last_step + 1 and new.first_step - old.owned_from <= _BRIEF:
            self._by_key.pop(old.key, None)
            old.key, old.owner, old.owned_from = new.key, new.owner, new.first_step
            return old
        if len(self.kept) >= _MOST_CURVES:
            self.omitted += 1
            finite = (curve for curve in self.kept[KEPT_FIRST:] if not (curve.nonfinite or curve.values.nonfinite))
            idle = min(finite, key=attrgetter("last_pass"), default=None)
            if idle is None or idle.last_pass >= new.first_pass:
                return None
            self.kept.remove(idle)
            if self._by_key.get(idle.key) is idle:
                self._by_key[idle.key] = None
        self.kept.append(new)
        return new


_NewPoints = dict[Series, tuple[list[int], list[float]]]
"""For each series, this holds the steps and the values that are about to be appended to it."""


class TrainingCurves:
    """This holds all the curves of a run, and the passes and steps that have yet to be folded into them."""

    def __init__(self) -> None:
        self.passes: list[Pass] = []
        self.steps: list[Stepped] = []
        self.last_step: Stepped | None = None
        self.losses, self.updates = Curves(), Curves()

    def updates_of(self, loss: Curve) -> Curve | None:
        """Return the curve of gradient norms and learning rates that goes with a curve of losses."""
        return next(
            (curve for curve in reversed(self.updates.kept) if curve.model is loss.model and curve.overlaps(loss)), None
        )

    def fold(self, is_final: bool = False) -> None:
        """Move the listed passes and steps into their curves. Those still undecided wait, unless `is_final`."""
        points: _NewPoints = {}
        count = len(self.passes) if is_final else _count_decided(self.passes)
        passes, self.passes = self.passes[:count], self.passes[count:]
        self._fold_passes(points, passes)
        steps, self.steps = self.steps, []
        self._fold_steps(points, steps)
        for series, (at_steps, values) in points.items():
            series.extend(at_steps, values)

    def _fold_steps(self, points: _NewPoints, steps: list[Stepped]) -> None:
        """Add each step's learning rates and gradient norm to its optimizer's curve."""
        for stepped in steps:
            if curve := self.updates.advance(stepped.owner, stepped.owner, stepped.site, stepped.step, stepped.number):
                _add(points, curve.lrs, curve.last_step, stepped.lr)
                if stepped.lowest_lr != stepped.lr or curve.lowest_lrs.size or curve.lowest_lrs in points:
                    _add(points, curve.lowest_lrs, curve.last_step, stepped.lowest_lr)
                _add(points, curve.values, curve.last_step, stepped.norm)
                if stepped.is_clipped is not None:
                    curve.clipped = (curve.clipped or 0) + stepped.is_clipped

    def _fold_passes(self, points: _NewPoints, passes: list[Pass]) -> None:
        """Add each pass's loss to its curve. Where the program updates by hand, the pass has the gradient norm too."""
        for backward in passes:
            if not backward.owners:  # it reached no leaf
                continue
            source, number, loss = backward.source, backward.began.number, backward.loss
            owner = next(iter(backward.owners)) if len(backward.owners) == 1 else _main_owner(backward)
            hand_model = None if owner else backward.hand_model
            key = source, owner or hand_model
            update = source.update
            if loss is not None:
                is_nonfinite = not math.isfinite(loss)
                if curve := self.losses.advance(key, owner, source.site, backward.step, number, is_nonfinite):
                    curve.source, curve.reached, curve.hand_model = source, backward.owners, hand_model
                    if backward.is_applied and not backward.is_continued:
                        curve.is_of_sums = backward.total is not None
                    is_unfinished = curve.is_of_sums and not (backward.is_applied or is_nonfinite)
                    # An accumulation is one point, its sum.
                    if not (is_unfinished or (backward.is_continued and (owner or update))):
                        _add(points, curve.values, curve.last_step, backward.whole_loss)
                    if is_nonfinite:
                        curve.nonfinite.append(backward)
            if backward.norm is None or not update or update.owner or (owner and owner.steps):
                continue  # this is no update by hand
            if curve := self.updates.advance(key, owner, update.site, backward.step, number):
                curve.hand_model = hand_model
                _add(points, curve.values, curve.last_step, backward.norm)
                if backward.is_clipped is not None:
                    curve.clipped = (curve.clipped or 0) + backward.is_clipped


def _count_decided(passes: list[Pass]) -> int:
    """Count the passes before the first recent one that an update may yet apply, or a later micro-batch add to.

    Only the update shows which model a pass is for, and whether its loss is the whole of a step's.
    """
    for index in range(max(0, len(passes) - _MOST_WAITING), len(passes)):
        backward = passes[index]
        is_held = backward is passes[-1] or (backward.holder_count and not backward.is_continued)
        if is_held and not backward.is_applied:
            return index
    return len(passes)


def _add(points: _NewPoints, series: Series, step: int, value: float | None) -> None:
    if value is not None:
        steps, values = points.get(series) or points.setdefault(series, ([], []))
        steps.append(step)
        values.append(value)


def _main_owner(backward: Pass) -> Owner:
    """Choose the optimizer that a pass through several models is for.

    Prefer one that has stepped since the pass, then one that has applied this line's gradients before, then the
    largest.
    """
    consumers, number = backward.source.consumers, backward.began.number
    optimizers = [owner for owner in backward.owners if owner]
    return max(
        optimizers,
        key=lambda optimizer: (
            optimizer.last_pass >= number,
            optimizer in consumers,
            len(optimizer.leaves),
            id(optimizer),
        ),
    )

"""This module holds the course of the run: each model's loss, gradient norm and learning rate at every step.

An ordinary step only appends to a list. The lists are folded into series at each review.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from operator import attrgetter

from msgspec import Struct

from gradwatch.ledger.records import BackwardSite, OptimizerRecord, Owner, Pass
from gradwatch.ledger.series import Series
from gradwatch.model import events as ev
from gradwatch.model.subjects import Leaves, Site

MOST_UNFOLDED = 256
KEPT_FIRST = 4
_MOST_CURVES = 64
_MOST_KEYS = 4096
_BRIEF = 4
"""An optimizer that is replaced within this many steps hands its curve on to the next."""


class Stepped(Struct):
    """This is one optimizer's part in an update."""

    owner: OptimizerRecord
    site: Site
    step: int
    number: ev.PassNumber
    rate: float | None
    lowest_rate: float | None
    norm: float | None
    is_clipped: bool | None


class Curve:
    """The passes from one backward site through one model, or else that model's updates."""

    def __init__(self, key: Hashable, owner: Owner, site: Site, step: int, number: ev.PassNumber) -> None:
        self.key, self.owner, self.site = key, owner, site
        self.first_step = self.last_step = self.owned_from = step
        self.first_pass = self.last_pass = number
        self.values = Series()
        """This is the loss of each pass, or the gradient's norm before clipping."""
        self.rates, self.lowest_rates = Series(), Series()
        """This holds the highest learning rate of the optimizer's groups, and the lowest from when they first
        differ."""
        self.clipped: int | None = None
        self.source: BackwardSite | None = None
        self.nonfinite: deque[Pass] = deque(maxlen=64)
        """The latest passes whose loss was not finite."""

    @property
    def leaves(self) -> Leaves:
        return self.owner.leaves if self.owner else self.source.trained if self.source else ()

    def overlaps(self, other: Curve) -> bool:
        return self.first_pass <= other.last_pass and other.first_pass <= self.last_pass


class Curves:
    """This class keeps the first few curves, those that hold a NaN, and those that were active last."""

    def __init__(self) -> None:
        self.kept: list[Curve] = []
        self.omitted = 0
        self._by_key: dict[Hashable, Curve | None] = {}

    def advance(
        self, key: Hashable, owner: Owner, site: Site, step: int, number: ev.PassNumber, is_nonfinite: bool = False
    ) -> Curve | None:
        """Give the curve that this step belongs to, unless there is no room for it. Room is made for a NaN."""
        curve = self._by_key.get(key)
        is_next_model = curve is not None and step == 1 < curve.last_step and not (owner and owner.steps)
        if is_next_model or (curve is None and (is_nonfinite or key not in self._by_key)):
            if len(self._by_key) >= _MOST_KEYS:
                self._by_key = {kept.key: kept for kept in self.kept}
            curve = self._by_key[key] = self._open(Curve(key, owner, site, step, number))
        if curve is not None:
            curve.last_pass = number
            if step > curve.last_step:
                curve.last_step = step
        return curve

    def _open(self, new: Curve) -> Curve | None:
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


Batch = dict[Series, tuple[list[int], list[float]]]


class Course:
    def __init__(self) -> None:
        self.passes: list[Pass] = []
        self.steps: list[Stepped] = []
        """These steps have yet to be folded into the curves."""
        self.last_step: Stepped | None = None
        self.losses, self.updates = Curves(), Curves()

    def updates_of(self, loss: Curve) -> Curve | None:
        return next(
            (curve for curve in reversed(self.updates.kept) if curve.owner is loss.owner and curve.overlaps(loss)), None
        )

    def fold(self, is_final: bool = False) -> None:
        batch: Batch = {}
        # It is not yet known whose the latest pass is, until an update has applied it.
        is_open = bool(self.passes) and not (is_final or self.passes[-1].is_applied)
        self._fold_passes(batch, len(self.passes) - is_open)
        ready, self.steps = self.steps, []
        for stepped in ready:
            if curve := self.updates.advance(stepped.owner, stepped.owner, stepped.site, stepped.step, stepped.number):
                _add(batch, curve.rates, curve.last_step, stepped.rate)
                if stepped.lowest_rate != stepped.rate or curve.lowest_rates.size or curve.lowest_rates in batch:
                    _add(batch, curve.lowest_rates, curve.last_step, stepped.lowest_rate)
                _add(batch, curve.values, curve.last_step, stepped.norm)
                if stepped.is_clipped is not None:
                    curve.clipped = (curve.clipped or 0) + stepped.is_clipped
        for series, (steps, values) in batch.items():
            series.extend(steps, values)

    def _fold_passes(self, batch: Batch, count: int) -> None:
        ready, self.passes = self.passes[:count], self.passes[count:]
        for backward in ready:
            if not backward.owners:
                continue
            source, number = backward.source, backward.began.number
            [owner] = backward.owners if len(backward.owners) == 1 else [_main_owner(backward)]
            key, loss = (source, owner), backward.loss
            is_nonfinite = loss is not None and loss - loss != 0
            advance = self.losses.advance
            if loss is not None and (curve := advance(key, owner, source.site, backward.step, number, is_nonfinite)):
                curve.source = source
                if not (backward.is_continued and (owner or source.update)):  # an accumulation is one point, its sum
                    _add(batch, curve.values, curve.last_step, backward.whole_loss)
                if is_nonfinite:
                    curve.nonfinite.append(backward)
            update = source.update
            is_by_hand = backward.norm is not None and update and not update.owner and not (owner and owner.steps)
            if (
                update
                and is_by_hand
                and (curve := self.updates.advance(key, owner, update.site, backward.step, number))
            ):
                _add(batch, curve.values, curve.last_step, backward.norm)
                if backward.is_clipped is not None:
                    curve.clipped = (curve.clipped or 0) + backward.is_clipped


def _add(batch: Batch, series: Series, step: int, value: float | None) -> None:
    if value is not None:
        steps, values = batch.get(series) or batch.setdefault(series, ([], []))
        steps.append(step)
        values.append(value)


def _main_owner(backward: Pass) -> Owner:
    """A pass through several networks belongs to the largest of those that it trains."""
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

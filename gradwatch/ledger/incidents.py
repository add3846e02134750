"""This module finds *incidents*: steps whose loss or gradient norm is NaN, infinite, or a spike.

The ledger gives every loss and norm to `Incidents.add`. A `Gauge` holds the recent values of one such quantity, and an
`Episode` follows a spike until the model has recovered. `run/flight_recorder.py` sets the callbacks, gathers evidence,
and lists the incidents in the report. They are not findings: a correct program can have them.

A value is *far out* if it is more than twice as large as any that the model has had, and lies ten times as far from the
recent median as any recent value does. So a well-trained model may meet a hard batch, and be as bad as it was at first.
NaN and infinity are always far out, and no other value is while a gauge warms up.

A far-out value opens an episode, which is not yet *certain* to be an incident. If the next step's value is about as
high, the task has changed, and the episode is dropped. A value that is extreme or not finite is certain at once.
"""

from __future__ import annotations

import math
import statistics
import sys
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from gradwatch.model.bounded import BoundedDict
from gradwatch.model.incidents import Suspects
from gradwatch.model.subjects import Leaves, Site

MOST_INCIDENTS = 32
RECOVERY_STEPS = 50
"""A model that is not back after this many steps has a new level, against which later steps are judged."""
_SETTLING = 5
"""The first values do not count as the model's highest, since they are often far above the rest."""
_WARM_UP = 20
"""No finite value is far out before the gauge has had this many."""
_RECENT = 128
_ABOVE_HIGHEST = 2
_OUTSIDE_RECENT = 10
_BEYOND_DOUBT = 1000
"""A value that is this many times the highest so far is an incident, whatever follows it."""
_SAME_LEVEL = 3
"""Two distances from the median that differ by less than this factor are at the same level."""
_MOST_GAUGES = 512
_ANY_FINITE = sys.float_info.max

Quantity = Literal["loss", "gradient"]


class Gauge:
    """This holds the recent values of one model's loss at one backward site, or of its gradient's norm."""

    __slots__ = ("episode", "highest", "leaves", "limit", "quantity", "recent")

    def __init__(self, quantity: Quantity, leaves: Leaves) -> None:
        self.quantity, self.leaves = quantity, leaves
        self.recent: deque[float] = deque(maxlen=_RECENT)
        self.highest = 0.0
        """This is the largest absolute value that was accepted as normal."""
        self.limit = _ANY_FINITE
        """A value of at most this size is not far out."""
        self.episode: Episode | None = None
        """This is the open episode that the gauge takes part in, if any."""

    def accept(self, value: float) -> None:
        """Take a value as part of the model's normal behaviour."""
        self.recent.append(value)
        if len(self.recent) > _SETTLING:
            self.highest = max(self.highest, abs(value))
        if len(self.recent) >= _WARM_UP and self.highest:
            self.limit = _ABOVE_HIGHEST * self.highest

    def usual(self) -> float | None:
        """Return the median of the recent values."""
        return statistics.median(self.recent) if self.recent else None

    def is_within(self, value: float, spreads: float) -> bool:
        """Tell whether the value lies no further from the median than so many times the furthest recent value."""
        median = self.usual() or 0.0
        return abs(value - median) <= spreads * max((abs(other - median) for other in self.recent), default=0.0)

    def is_far_out(self, value: float) -> bool:
        return not math.isfinite(value) or (abs(value) > self.limit and not self.is_within(value, _OUTSIDE_RECENT))


@dataclass(eq=False)
class Episode:
    """This follows one spike or NaN from its first step. It may still turn out to be a new level, and no incident."""

    gauge: Gauge
    """This gauge jumped first, from a median of `usual` to `value`."""
    value: float
    usual: float | None
    step: int
    passes: Sequence[int]
    """These are the numbers of the backward passes behind the first value."""
    site: Site
    last_step: int
    """This is the last of the consecutive steps that were far out."""
    last_pass: int
    seen_until: int
    """This is the latest step of the model that the episode has followed."""
    is_certain: bool = False
    """This tells whether it is known to be an incident."""
    is_open: bool = True
    back_at: int | None = None
    """This is the step at which the value was back at its usual level, if it has been."""
    nonfinite_from: int | None = None
    since: list[float] = field(default_factory=list)
    """This holds the gauge's values after the last one that was far out."""
    gauges: list[Gauge] = field(default_factory=list)
    """These gauges have all jumped with it, as the gradient norm does after the loss."""
    suspects: Suspects = field(default_factory=Suspects)
    """These are the rows of the batch that may have caused it."""
    has_update: bool = False
    """This tells whether the gradient of its first step has been seen."""
    growth: tuple[str, float] | None = None
    """This is the layer whose gradient grew most, and the factor."""
    capture: str = ""
    """This is the path of the file in which the step is saved for replay, or an empty string."""


class Incidents:
    """This holds the gauges of a run, and its first `MOST_INCIDENTS` episodes. `omitted` counts the later ones."""

    def __init__(self) -> None:
        self.episodes: list[Episode] = []
        self.omitted = 0
        self.odd_pass = 0
        """This is the number of the latest backward pass whose loss may begin a spike, or 0. The ledger sets it as the
        pass begins, and the observer then measures each sample's gradient in that pass."""
        self.on_jump: Callable[[Episode], None] = lambda episode: None
        """This is called as an episode opens, and may fill in its suspects."""
        self.on_update: Callable[[Episode, Gauge, float], None] = lambda episode, gauge, norm: None
        """This is called with the norm of the gradient that the episode's first step applies."""
        self.on_verdict: Callable[[Episode], None] = lambda episode: None
        """This is called once an episode is certain, or has been dropped."""
        self._gauges = BoundedDict[Hashable, Gauge](_MOST_GAUGES)
        self._open: list[Episode] = []

    def add(
        self, source: Hashable, leaves: Leaves, value: float, step: int, passes: Sequence[int], site: Site
    ) -> Gauge:
        """Take a loss from the `backward()` line `source`, or the norm of an update's gradient if `source` is `None`.

        `passes` are the numbers of the backward passes behind the value. The first leaf tells the models apart. Return
        the gauge.
        """
        key = source, leaves[0]
        if (gauge := self._gauges.get(key)) is None:
            gauge = self._gauges[key] = Gauge("gradient" if source is None else "loss", leaves)
        if abs(value) <= gauge.highest and not self._open and len(gauge.recent) >= _WARM_UP:
            gauge.recent.append(value)
        else:
            gauge.leaves = leaves
            self._judge(gauge, value, step, passes, site)
        return gauge

    def hand_on(self, source: Hashable, old: Leaves, new: Leaves) -> None:
        """Let an open episode of some leaves' loss at `source`, or of their gradient, go on with their replacements.

        Ordinary levels are not handed on, since new leaves may also be the start of another trial.
        """
        for measured in (source, None):
            gauge = self._gauges.pop((measured, old[0]), None)
            if gauge and gauge.episode:
                gauge.leaves = new
                self._gauges[measured, new[0]] = gauge

    def _judge(self, gauge: Gauge, value: float, step: int, passes: Sequence[int], site: Site) -> None:
        """Let an unusual value, or any value while an episode is open, begin, extend or end an episode."""
        episode = gauge.episode or self._under_way(gauge, passes[0])
        if episode and episode.gauge is gauge and not episode.is_certain and step > episode.step:
            self._decide(episode, value)
            episode = gauge.episode  # `None` if the jump was a new level
        is_far_out = gauge.is_far_out(value)
        if episode and is_far_out and _is_new_spike(episode, gauge, value, step):
            self._close(episode)
            episode = None
        if is_far_out and episode is None:
            episode = self._begin(gauge, value, step, passes, site)
        if episode and gauge.quantity == "gradient" and not episode.has_update:
            episode.has_update = True
            if episode.last_pass >= passes[0]:
                self.on_update(episode, gauge, value)
        if episode and is_far_out:
            self._extend(episode, gauge, value, step, passes[-1])
        elif episode and episode.gauge is gauge:
            self._recover(episode, value, step)
        elif gauge.episode is None:
            gauge.accept(value)

    def _under_way(self, gauge: Gauge, number: int) -> Episode | None:
        """Return an open episode that has been far out within the last few passes on any of this gauge's tensors.

        So a bad loss and the large gradient norm that follows it make one incident. `number` is the current pass.
        """
        for episode in self._open:
            is_recent = number - episode.last_pass <= len(episode.gauges) + 1
            if is_recent and any(not set(other.leaves).isdisjoint(gauge.leaves) for other in episode.gauges):
                return episode
        return None

    def _begin(self, gauge: Gauge, value: float, step: int, passes: Sequence[int], site: Site) -> Episode:
        """Open an episode. It is certain at once if the value is extreme, or if one row of the batch stands out."""
        episode = Episode(
            gauge,
            value,
            gauge.usual(),
            step,
            passes,
            site,
            last_step=step,
            last_pass=passes[-1],
            seen_until=step,
            gauges=[gauge],
        )
        gauge.episode = episode
        if len(self._open) >= MOST_INCIDENTS:
            self._close(self._open[0])
        self._open.append(episode)
        if len(self.episodes) < MOST_INCIDENTS:
            self.episodes.append(episode)
            self.on_jump(episode)
        is_extreme = not abs(value) <= min(_BEYOND_DOUBT * gauge.highest, _ANY_FINITE)  # true for NaN too
        if is_extreme or episode.suspects.stands_out:
            self._confirm(episode)
        return episode

    def _confirm(self, episode: Episode) -> None:
        """Mark the episode as an incident. Call `on_verdict` if it is among those kept, and otherwise count it as
        omitted."""
        if not episode.is_certain:
            episode.is_certain = True
            if episode in self.episodes:
                self.on_verdict(episode)
            else:
                self.omitted += 1

    def _decide(self, episode: Episode, following: float) -> None:
        """Confirm a jump as an incident, unless the next step's value is about as far out, which makes it a
        new level.
        """
        usual = episode.usual or 0.0
        jump = abs(episode.value - usual)
        next_jump = abs(following - usual)
        if not jump / _SAME_LEVEL <= next_jump <= jump * _SAME_LEVEL:
            self._confirm(episode)
            return
        self._accept_new_level(episode, [episode.value])
        if episode in self.episodes:
            self.episodes.remove(episode)
            self.on_verdict(episode)

    def _extend(self, episode: Episode, gauge: Gauge, value: float, step: int, number: int) -> None:
        """Add a further value that is far out to an open episode."""
        if gauge not in episode.gauges:
            episode.gauges.append(gauge)
            gauge.episode = episode
        episode.last_pass = number
        is_own = gauge is episode.gauge
        if is_own and step <= episode.last_step + 1:
            episode.last_step = step
            episode.since = []
        if not math.isfinite(value):
            episode.nonfinite_from = episode.nonfinite_from or step
            self._confirm(episode)
        if is_own:
            episode.seen_until = step
        if is_own and math.isfinite(value) and step - episode.step >= RECOVERY_STEPS:
            self._accept_new_level(episode, [value])

    def _recover(self, episode: Episode, value: float, step: int) -> None:
        """Take a value that is no longer far out, and close the episode if it is back at the usual level."""
        episode.seen_until = step
        if step == episode.last_step:  # another micro-batch of the same step
            return
        episode.since.append(value)
        if episode.gauge.is_within(value, _SAME_LEVEL) or len(episode.gauge.recent) < _WARM_UP:
            episode.back_at = step
            self._close(episode)
            episode.gauge.accept(value)
        elif step - episode.step >= RECOVERY_STEPS:
            self._accept_new_level(episode, episode.since[-_WARM_UP:])

    def _accept_new_level(self, episode: Episode, values: list[float]) -> None:
        """Close the episode because the model has moved to a new level, and let its gauges warm up again."""
        self._close(episode)
        for gauge in episode.gauges:
            gauge.recent.clear()
            gauge.limit = _ANY_FINITE
        episode.gauge.highest = max(episode.gauge.highest, *map(abs, values))

    def _close(self, episode: Episode) -> None:
        episode.is_open = False
        self._open.remove(episode)
        for gauge in episode.gauges:
            gauge.episode = None

    def certain(self, is_final: bool) -> list[Episode]:
        """Return the incidents. At the end of the run, a jump that no other step has followed is one too."""
        return [episode for episode in self.episodes if episode.is_certain or is_final]


def _is_new_spike(episode: Episode, gauge: Gauge, value: float, step: int) -> bool:
    """Tell whether a value is a second spike, and not one of the ups and downs of a recovery from the first."""
    if gauge is not episode.gauge or step <= episode.last_step + 1 or not episode.since:
        return False
    return not abs(value) <= _OUTSIDE_RECENT * max(map(abs, episode.since[-_SETTLING:]))

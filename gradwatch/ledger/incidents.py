"""This module finds the steps whose loss or gradient is not finite, or lies far outside its model's recent course.

A value is far out if it is more than twice as large as any that the model has had, and lies ten times as far from the
recent median as any recent value does. So a well-trained model may meet a hard batch, or a new task, and be as bad as
it was at first. A jump to a level that then holds is a change of task too, which only the next value can show.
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
_SETTLING, _WARM_UP, _RECENT = 5, 20, 128
"""The first values do not count as the model's highest, and no value is far out before the warm-up is over."""
_ABOVE_HIGHEST, _OUTSIDE_RECENT, _BEYOND_DOUBT, _SAME_LEVEL = 2, 10, 1000, 3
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
        self.limit = _ANY_FINITE
        """A value of at most this size is not far out."""
        self.episode: Episode | None = None

    def accept(self, value: float) -> None:
        self.recent.append(value)
        if len(self.recent) > _SETTLING:
            self.highest = max(self.highest, abs(value))
        if len(self.recent) >= _WARM_UP and self.highest:
            self.limit = _ABOVE_HIGHEST * self.highest

    def usual(self) -> float | None:
        return statistics.median(self.recent) if self.recent else None

    def is_within(self, value: float, spreads: float) -> bool:
        """Tell whether the value lies no further from the median than so many times the furthest recent value."""
        median = self.usual() or 0.0
        return abs(value - median) <= spreads * max((abs(other - median) for other in self.recent), default=0.0)

    def is_far_out(self, value: float) -> bool:
        return not math.isfinite(value) or (abs(value) > self.limit and not self.is_within(value, _OUTSIDE_RECENT))


@dataclass(eq=False)
class Episode:
    """This is an incident, or a jump that may still turn out to be a new level."""

    gauge: Gauge
    value: float
    usual: float | None
    step: int
    passes: Sequence[int]
    """The numbers of the backward passes behind the first value."""
    site: Site
    last_step: int
    """This is the last of the consecutive steps that were far out."""
    last_pass: int
    seen_until: int
    is_certain: bool = False
    is_open: bool = True
    back_at: int | None = None
    nonfinite_from: int | None = None
    since: list[float] = field(default_factory=list)
    """This holds the gauge's values after the last one that was far out."""
    gauges: list[Gauge] = field(default_factory=list)
    suspects: Suspects = field(default_factory=Suspects)
    has_update: bool = False
    """This tells whether the gradient of its first step has been seen."""
    growth: tuple[str, float] | None = None
    """This is the layer whose gradient grew most, and the factor."""
    capture: str = ""


class Incidents:
    def __init__(self) -> None:
        self.episodes: list[Episode] = []
        self.omitted = 0
        self.odd_pass = 0
        """This is the latest backward pass whose loss may be far out."""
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
        """Take a loss from the backward site `source`, or with `None` for it the norm of an update's gradient."""
        if (gauge := self._gauges.get(key := (source, leaves[0]))) is None:
            gauge = self._gauges[key] = Gauge("gradient" if source is None else "loss", leaves)
        if abs(value) <= gauge.highest and not self._open and len(gauge.recent) >= _WARM_UP:
            gauge.recent.append(value)
        else:
            gauge.leaves = leaves
            self._judge(gauge, value, step, passes, site)
        return gauge

    def _judge(self, gauge: Gauge, value: float, step: int, passes: Sequence[int], site: Site) -> None:
        is_far_out, episode = gauge.is_far_out(value), gauge.episode or self._under_way(gauge, passes[0])
        if episode and episode.gauge is gauge and not episode.is_certain and step > episode.step:
            self._decide(episode, value)
            is_far_out, episode = gauge.is_far_out(value), gauge.episode
        if episode and is_far_out and _has_struck_again(episode, gauge, value, step):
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
        """Give the episode that has just touched any of the gauge's tensors, as a bad loss does before its update."""
        for episode in self._open:
            is_recent = number - episode.last_pass <= len(episode.gauges) + 1
            if is_recent and any(not set(other.leaves).isdisjoint(gauge.leaves) for other in episode.gauges):
                return episode
        return None

    def _begin(self, gauge: Gauge, value: float, step: int, passes: Sequence[int], site: Site) -> Episode:
        episode = Episode(gauge, value, gauge.usual(), step, passes, site, step, passes[-1], step, gauges=[gauge])
        gauge.episode = episode
        if len(self._open) >= MOST_INCIDENTS:
            self._close(self._open[0])
        self._open.append(episode)
        if len(self.episodes) < MOST_INCIDENTS:
            self.episodes.append(episode)
            self.on_jump(episode)
        if episode.suspects.stands_out or not abs(value) <= min(_BEYOND_DOUBT * gauge.highest, _ANY_FINITE):
            self._confirm(episode)
        return episode

    def _confirm(self, episode: Episode) -> None:
        if not episode.is_certain:
            episode.is_certain = True
            if episode in self.episodes:
                self.on_verdict(episode)
            else:
                self.omitted += 1

    def _decide(self, episode: Episode, following: float) -> None:
        """A jump was an incident unless the next step's value is about as far out."""
        jump, then = (abs(value - (episode.usual or 0.0)) for value in (episode.value, following))
        if not jump / _SAME_LEVEL <= then <= jump * _SAME_LEVEL:
            self._confirm(episode)
            return
        self._adopt(episode, [episode.value])
        if episode in self.episodes:
            self.episodes.remove(episode)
            self.on_verdict(episode)

    def _extend(self, episode: Episode, gauge: Gauge, value: float, step: int, number: int) -> None:
        if gauge not in episode.gauges:
            episode.gauges.append(gauge)
            gauge.episode = episode
        episode.last_pass, is_own = number, gauge is episode.gauge
        if is_own and step <= episode.last_step + 1:
            episode.last_step, episode.since = step, []
        if not math.isfinite(value):
            episode.nonfinite_from = episode.nonfinite_from or step
            self._confirm(episode)
        if is_own:
            episode.seen_until = step
        if is_own and math.isfinite(value) and step - episode.step >= RECOVERY_STEPS:
            self._adopt(episode, [value])

    def _recover(self, episode: Episode, value: float, step: int) -> None:
        episode.seen_until = step
        if step == episode.last_step:  # another micro-batch of the same step
            return
        episode.since.append(value)
        if episode.gauge.is_within(value, _SAME_LEVEL) or len(episode.gauge.recent) < _WARM_UP:
            episode.back_at = step
            self._close(episode)
            episode.gauge.accept(value)
        elif step - episode.step >= RECOVERY_STEPS:
            self._adopt(episode, episode.since[-_WARM_UP:])

    def _adopt(self, episode: Episode, values: list[float]) -> None:
        """The model has moved to a new level, so its gauges warm up again."""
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
        """Give the incidents. At the end of the run, a jump that no other step has followed is one too."""
        return [episode for episode in self.episodes if episode.is_certain or is_final]


def _has_struck_again(episode: Episode, gauge: Gauge, value: float, step: int) -> bool:
    """Tell a new blow from the ups and downs of a model that has yet to recover from the last."""
    if gauge is not episode.gauge or step <= episode.last_step + 1 or not episode.since:
        return False
    return not abs(value) <= _OUTSIDE_RECENT * max(map(abs, episode.since[-_SETTLING:]))

"""This module holds `Streak`, the counter with which a rule notes at each check whether it saw a fault.

Many faults can be checked only on sampled steps. A streak tells how many checks in a row have seen one, since when, and
the last step that was fine, which become a draft's `count`, `first_step` and `last_ok_step`.

A *moment* is any value that says when a check was made, such as the number of a backward pass. Of several checks in a
row that give the same moment, only the first counts.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TypeVar

from gradwatch.model.bounded import BoundedDict

_K = TypeVar("_K", bound=Hashable)


@dataclass(slots=True)
class Streak:
    """This counts the checks of one subject, such as a tensor. The steps are those of the subject's own model."""

    count: int = 0
    """This many checks in a row have seen the fault."""
    first_step: int = 0
    last_step: int = 0
    """The first and the latest of those checks were made at these steps."""
    last_ok_step: int = 0
    """This is the latest step at which all was fine, or 0."""
    times_seen: int = 0
    times_ok: int = 0
    """Unlike `count`, these two cover all the checks."""
    _moment: object = None
    """This is the moment of the latest check that counted."""

    def mark_seen(self, step: int, moment: object = None) -> bool:
        """Note the fault, and tell whether that counted. Checks that give the same `moment` count as one."""
        if moment is not None and moment == self._moment:
            return False
        if not self.count:
            self.first_step = step
        self.count += 1
        self.times_seen += 1
        self.last_step, self._moment = step, moment
        return True

    def mark_ok(self, step: int, moment: object = None) -> None:
        """End the streak, unless this `moment` has been counted already."""
        if moment is None or moment != self._moment:
            self.count = 0
            self.times_ok += 1
            self.last_ok_step, self._moment = step, moment

    def has_counted(self, moment: object) -> bool:
        """Tell whether the latest check was made at this `moment`."""
        return moment == self._moment

    @property
    def checks(self) -> int:
        return self.times_seen + self.times_ok

    @property
    def share(self) -> float:
        """Give the share of all the checks that have seen the fault."""
        return self.times_seen / max(self.checks, 1)


class Streaks(BoundedDict[_K, Streak]):
    """This holds a streak for each subject: a tensor, an optimizer, or a line together with a model.

    Looking a subject up starts its streak. Beyond `most` subjects, the oldest is forgotten.
    """

    def __init__(self, most: int = 1024) -> None:
        super().__init__(most)

    def __missing__(self, subject: _K) -> Streak:
        streak = self[subject] = Streak()
        return streak

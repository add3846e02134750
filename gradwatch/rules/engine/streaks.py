"""This module holds `Streak`, the counter with which a rule notes at each check whether it saw a fault.

Many faults can be checked only on *sampled* steps, the few at which the values of tensors are read. A streak holds how
many checks in a row have seen the fault, since when, and the last step that was ok. The rule copies those into its
finding.

A *moment* is any value that says when a check was made, such as the number of a backward pass. Of several checks in a
row that give the same moment, only the first counts. With a moment of `None`, every check counts.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TypeVar

from gradwatch.model.bounded import BoundedDict

_K = TypeVar("_K", bound=Hashable)


@dataclass(slots=True)
class Streak:
    """This counts the checks of one subject, such as a tensor. Each model of a run numbers its own steps."""

    count: int = 0
    """This many checks in a row have seen the fault."""
    first_step: int = 0
    last_step: int = 0
    """The first and the latest of those checks were made at these steps."""
    last_ok_step: int = 0
    """This is the latest step at which a check passed, or 0 if none has."""
    times_seen: int = 0
    times_ok: int = 0
    """Unlike `count`, these two cover all the checks."""
    _moment: object = None
    """This is the moment of the latest check that counted."""

    def mark_seen(self, step: int, moment: object = None) -> bool:
        """Note the fault, and return whether that counted. Checks that give the same `moment` count as one."""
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
        """Return whether the latest check was made at this `moment`."""
        return moment == self._moment

    @property
    def checks(self) -> int:
        return self.times_seen + self.times_ok

    @property
    def share(self) -> float:
        """Return the share of all the checks that have seen the fault."""
        return self.times_seen / max(self.checks, 1)


class Streaks(BoundedDict[_K, Streak]):
    """This is a dictionary with a streak for each subject, such as a tensor or an optimizer.

    Looking a subject up starts its streak. Beyond `most` subjects, the oldest is forgotten.
    """

    def __init__(self, most: int = 1024) -> None:
        super().__init__(most)

    def __missing__(self, subject: _K) -> Streak:
        streak = self[subject] = Streak()
        return streak

"""This module keeps what came of one experiment at each line where it was tried: passed, failed or skipped.

Each experiment's rule has an `Outcomes`, and `run/experiments.py` lists them in the report of `gradwatch check`. An
experiment that must run the program's own code again is *put off* until a dry run, in which what the program computes
is thrown away. Until then it counts as skipped, with the detail `NEEDS_DRY_RUN`, and any later outcome replaces that,
unless the line is also `undecided`.
"""

from __future__ import annotations

from typing import NamedTuple

from gradwatch.experiments.events import NEEDS_DRY_RUN, NotRun
from gradwatch.model.report import Outcome
from gradwatch.model.subjects import Site

_RANKS: tuple[Outcome, ...] = ("skipped", "passed", "failed")
"""Of several trials at one line, the outcome that comes later here stands."""
_MOST_LINES = 64


class Tried(NamedTuple):
    """This is the outcome at one line, with a few words for the user."""

    site: Site
    outcome: Outcome
    detail: str


class Outcomes:
    """This holds the outcomes of one experiment. `failed` overrides `passed`, which overrides `skipped`."""

    def __init__(self, experiment: str) -> None:
        self.experiment = experiment
        self.by_line: dict[object, Tried] = {}
        self._undecided: set[object] = set()
        """At these lines, `add` takes nothing but a failure."""
        self._put_off: set[object] = set()
        """At these lines a trial was put off, whatever the outcome is now."""

    def add(self, site: Site, outcome: Outcome, detail: str, key: object = None) -> None:
        """Note a trial under its line, or under `key`, unless an earlier outcome there overrides it.

        `wrong-backward` gives a `key`, since it has one outcome for each custom Function.
        """
        key = key or site.file_line
        if outcome != "failed" and key in self._undecided:
            return
        if (earlier := self.by_line.get(key)) is None:
            should_store = len(self.by_line) < _MOST_LINES
        else:
            should_store = earlier.detail == NEEDS_DRY_RUN or _RANKS.index(outcome) > _RANKS.index(earlier.outcome)
        if should_store:
            self.by_line[key] = Tried(site, outcome, detail)

    def withdraw(self, key: object) -> None:
        """Forget the outcome under a key, since later trials have overtaken it."""
        self.by_line.pop(key, None)

    def undecided(self, site: Site, detail: str) -> None:
        """Note a trial that saw something which may be a fault or may be meant, unless one has failed at this line.

        It counts as skipped, and no later success replaces it.
        """
        if site.file_line not in self.by_line or self.by_line[site.file_line].outcome != "failed":
            self.by_line[site.file_line] = Tried(site, "skipped", detail)
            self._undecided.add(site.file_line)

    def was_put_off(self, site: Site) -> bool:
        """Return whether a trial at this line was put off, so that a further dry run could test more batches."""
        return site.file_line in self._put_off

    def not_run(self, event: NotRun) -> None:
        """Note a trial that did not run, if it is this experiment's."""
        if event.experiment == self.experiment:
            if event.reason == NEEDS_DRY_RUN:
                self._put_off.add(event.site.file_line)
            self.add(event.site, "skipped", event.reason)

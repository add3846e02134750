"""This module holds what came of one experiment, at each line at which it was tried."""

from __future__ import annotations

from typing import NamedTuple

from gradwatch.experiments.events import NEEDS_DRY_RUN, NotRun
from gradwatch.model.report import Outcome
from gradwatch.model.subjects import Site

_RANKS: tuple[Outcome | None, ...] = (None, "skipped", "passed", "failed")
_MOST_PLACES = 64


class Tried(NamedTuple):
    site: Site
    outcome: Outcome
    detail: str


class Outcomes:
    """Of several trials in one place, a failure stands before a pass, and a pass before a trial that did not run."""

    def __init__(self, experiment: str) -> None:
        self.experiment = experiment
        self.by_place: dict[object, Tried] = {}
        self._undecided: set[object] = set()
        self._put_off: set[object] = set()

    def add(self, site: Site, outcome: Outcome, detail: str, key: object = None) -> None:
        known = self.by_place.get(key := key or site.place)
        is_put_off = known is not None and known.detail == NEEDS_DRY_RUN
        is_news = is_put_off or _RANKS.index(outcome) > _RANKS.index(known and known.outcome)
        if (
            is_news
            and (outcome == "failed" or key not in self._undecided)
            and (known or len(self.by_place) < _MOST_PLACES)
        ):
            self.by_place[key] = Tried(site, outcome, detail)

    def withdraw(self, key: object) -> None:
        """Later trials have overtaken what was found there."""
        self.by_place.pop(key, None)

    def undecided(self, site: Site, detail: str) -> None:
        """It saw what would be a fault unless it is meant, so no other trial can make it a pass."""
        if site.place not in self.by_place or self.by_place[site.place].outcome != "failed":
            self.by_place[site.place] = Tried(site, "skipped", detail)
            self._undecided.add(site.place)

    def was_put_off(self, site: Site) -> bool:
        """Could the experiment have only the one batch at which a dry run was stopped? Another run can give more."""
        return site.place in self._put_off

    def not_run(self, event: NotRun) -> None:
        if event.experiment == self.experiment:
            if event.reason == NEEDS_DRY_RUN:
                self._put_off.add(event.site.place)
            self.add(event.site, "skipped", event.reason)

"""This module passes events to the ledger and the rules, and folds the rules' drafts into one for each cause."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from gradwatch.ledger.ledger import Ledger
from gradwatch.ledger.view import LedgerView
from gradwatch.model.errors import own_failure
from gradwatch.model.events import Event
from gradwatch.model.requests import Request
from gradwatch.model.subjects import Leaf
from gradwatch.rules.engine.causes import unexplained
from gradwatch.rules.engine.rule import Draft, Rule


class Result(NamedTuple):
    rule: Rule
    draft: Draft
    is_provisional: bool


class Runner:
    def __init__(
        self,
        kinds: Iterable[type[Rule]],
        on_request: Callable[[Request], None],
        on_failure: Callable[[Exception, str], None],
    ) -> None:
        self.ledger = Ledger(self._judge)
        self.request = on_request
        self.has_news = False
        self.has_waiting_drafts = False
        """This tells whether the last review found a draft that is on its way to being reported."""
        self.undecided: set[str] = set()
        """This holds the rules of which the last review found a draft that needs more steps than the whole run
        has had."""
        self._on_failure = on_failure
        self._rules = [kind(LedgerView(self.ledger), self) for kind in kinds]
        self._handlers: dict[type, list[Callable[[Any], None]]] = {}
        self._routine: dict[type, list[tuple[Callable[[Any], None], Any, tuple[str, ...] | None]]] = {}
        """This holds the handlers that may want a routine fact, each with its rule's attributes and the names
        to test."""
        self._list_handlers()

    def _list_handlers(self) -> None:
        self._handlers, self._routine = {}, {}
        for rule in self._rules:
            for kind, handler in rule.handlers():
                self._handlers.setdefault(kind, []).append(handler)
                if (names := handler.if_routine) != ():  # type: ignore[attr-defined]
                    self._routine.setdefault(kind, []).append((handler, vars(rule).__getitem__, names))

    @property
    def rules(self) -> tuple[Rule, ...]:
        """Give the rules that have not failed."""
        return tuple(self._rules)

    def record(self, event: Event) -> None:
        """The rules hear of it before the books change."""
        if (kind := type(event)) in self._routine:
            self._judge(event, is_routine=True)
        if book := self.ledger.handlers.get(kind):
            book(event)

    def keep_history(self, leaves: Iterable[Leaf]) -> None:
        for cohort in self.ledger.cohorts.containing(leaves):
            cohort.history.pin()

    def _judge(self, fact: Event, is_routine: bool = False) -> None:
        if is_routine:
            handlers = []
            for handler, attribute, names in self._routine.get(type(fact), ()):
                if names is None or any(map(attribute, names)):
                    handlers.append(handler)
        else:
            handlers = self._handlers.get(type(fact), [])
        for handler in handlers:
            try:
                handler(fact)
            except own_failure() as error:
                self._retire(handler.__self__, error)  # type: ignore[attr-defined]

    def retire(self, names: Collection[str]) -> None:
        """Stop running these rules, and drop what they have found."""
        self._rules = [rule for rule in self._rules if rule.name not in names]
        self._list_handlers()

    def _retire(self, rule: Rule, error: Exception) -> None:
        self.retire([rule.name])
        self._on_failure(error, f"the rule `{rule.name}`")

    def review(self, is_final: bool, is_cut_short: bool = False) -> list[Result]:
        """Give what to report now, or with `is_final` if the run ended here."""
        if is_final:
            self.ledger.finish()
        self.ledger.course.fold(is_final)
        drafts: list[tuple[Rule, Draft]] = []
        for rule in self._rules:
            try:
                drafts += [(rule, draft) for draft in rule.incidents.values() if rule.is_standing(draft)]
                drafts += [(rule, draft) for draft in rule.verdicts(is_cut_short)]
            except own_failure() as error:
                self._retire(rule, error)
        self.has_waiting_drafts = any(draft.count < draft.patience for _, draft in drafts)
        causes = [(rule, draft) for rule, draft in drafts if not is_final or draft.count >= draft.least]
        updates = self.ledger.updates.count
        short = ((rule, draft) for rule, draft in drafts if is_final and max(draft.count, updates) < draft.least)
        self.undecided = {rule.name for rule, draft in short if unexplained(rule, draft, causes)}
        due = [(rule, draft) for rule, draft in causes if is_final or draft.count >= draft.patience]
        results: dict[object, Result] = {}
        for rule, whole in due:
            if draft := unexplained(rule, whole, causes):
                key = (rule, draft.message) if (draft.severity or rule.severity) == "note" and draft.leaves else draft
                if first := results.get(key):  # notes of one kind make one entry
                    draft = dataclasses.replace(first.draft, leaves=first.draft.leaves | draft.leaves, evidence=None)
                results[key] = Result(rule, draft, whole.patience > 2)
        return list(results.values())

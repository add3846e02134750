"""Runs the rules, and folds what they say into one case for each cause."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from gradwatch.ledger.books import Ledger
from gradwatch.model import events as ev
from gradwatch.rules import RULES
from gradwatch.rules.engine.rule import Case, Rule

_REQUEST_PASSES = 64
"""A request for evidence, and a suspicion that does not grow, lapse after this many passes."""


class Entry(NamedTuple):
    rule: Rule
    case: Case
    original: Case
    is_provisional: bool


class Casebook:
    def __init__(self, on_failure: Callable[[Exception, str], None]) -> None:
        self.ledger = Ledger(self._judge)
        self.is_suspicious = False
        """As of the last review: is a case on its way to being reported?"""
        self._on_failure = on_failure
        self._rules = [kind(self.ledger) for kind in RULES.values()]
        self._handlers: dict[type, list[tuple[Rule, Callable[[Any], None]]]] = {}
        self._growth: dict[Hashable, tuple[int, int]] = {}
        self._idle_at = 0
        for rule in self._rules:
            for kind, handler in rule.handlers():
                self._handlers.setdefault(kind, []).append((rule, handler))

    def _judge(self, fact: object) -> None:
        for rule, handler in self._handlers.get(type(fact), ()):
            try:
                handler(fact)
            except Exception as error:
                self._retire(rule, error)
        if type(fact) is ev.Began:
            self._lapse_requests()

    def _retire(self, rule: Rule, error: Exception) -> None:
        self._rules = [other for other in self._rules if other is not rule]
        self._handlers = {kind: [h for h in handlers if h[0] is not rule] for kind, handlers in self._handlers.items()}
        self._on_failure(error, f"the rule `{rule.name}`")

    def _lapse_requests(self) -> None:
        feedback = self.ledger.feedback
        if not (feedback.samples or feedback.changes or feedback.zeros or feedback.norm):
            self._idle_at = self.ledger.backwards
        elif self.ledger.backwards > self._idle_at + _REQUEST_PASSES:
            feedback.samples, feedback.changes, feedback.zeros, feedback.norm = set(), set(), set(), False

    def take_news(self) -> bool:
        """Has an incident become reportable since the last call?"""
        has_news = False
        for rule in self._rules:
            if rule.has_news:
                has_news, rule.has_news = True, False
        return has_news

    def review(self, is_final: bool, is_cut_short: bool = False) -> list[Entry]:
        """The cases to report now, or with `is_final` if the run ended here."""
        if is_final:
            self.ledger.settle_doubts()
        candidates: list[tuple[Rule, Case, bool]] = []
        for rule in self._rules:
            try:
                incidents = [case for case in rule.incidents.values() if rule.is_standing(case)]
                candidates += [(rule, case, case.patience > 2) for case in incidents]
                candidates += [(rule, case, True) for case in rule.verdicts(is_cut_short)]
            except Exception as error:
                self._retire(rule, error)
        self._note_growth([(rule, case) for rule, case, _ in candidates if case.count < case.patience])
        causes = [(rule, case) for rule, case, _ in candidates if not is_final or case.count >= case.least]
        return [
            Entry(rule, rest, case, is_open)
            for rule, case, is_open in candidates
            if case.count >= (case.least if is_final else case.patience) and (rest := _unexplained(rule, case, causes))
        ]

    def _note_growth(self, open_cases: list[tuple[Rule, Case]]) -> None:
        now, before = self.ledger.backwards, self._growth
        self._growth = {}
        for rule, case in open_cases:
            key = rule.name, case.site, case.first_step
            self._growth[key] = before[key] if before.get(key, (None,))[0] == case.count else (case.count, now)
        self.is_suspicious = any(now - grew_at < _REQUEST_PASSES for _, grew_at in self._growth.values())


def _unexplained(rule: Rule, case: Case, causes: list[tuple[Rule, Case]]) -> Case | None:
    """`None` where another rule's case accounts for this one."""
    for other, cause in causes:
        if rule.name in other.explains and (cause.severity or other.severity) != "note":
            covered = cause.related.union(cause.leaves)
            if cause.site.place == case.site.place and not rule.is_per_tensor:
                return None
            if covered.isdisjoint(case.leaves) and covered.isdisjoint(case.related):
                continue
            rest = {leaf: None for leaf in case.leaves if leaf not in covered}
            if not rest or not rule.is_per_tensor:
                return None
            case = dataclasses.replace(case, leaves=rest)
    return case

"""This module passes each event to the rules and the ledger, and collects what the rules have found.

`run/coordinator.py` makes one `Runner` for a watched run, gives it the observer's events through `dispatch`, and calls
`review` now and then and at the end. A *draft* is a finding that a rule is still building. A review holds back the
drafts whose fault has not happened often enough, and drops those that `causes.py` calls symptoms of another. A rule
that raises is retired with all that it has found, and the others go on.

The *ledger* keeps the history of each tensor's backward passes, clears and updates. From the events it derives *facts*,
such as that an update has applied a gradient, and calls back to have the rules receive those too. It marks an update or
a clip as *routine* if that uses the gradient of one backward pass and nothing is unusual. A handler with
`@on(skip_routine=True)` gets neither routine facts nor events, unless one of its `unless_nonempty` attributes is
truthy.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

from gradwatch.ledger.ledger import Ledger
from gradwatch.ledger.view import LedgerView
from gradwatch.model.errors import own_failure
from gradwatch.model.events import Event
from gradwatch.model.requests import Request
from gradwatch.model.subjects import Leaf
from gradwatch.rules.engine.causes import unexplained
from gradwatch.rules.engine.rule import Draft, Rule

_HIGHEST_DEFINITE_MIN_COUNT = 2
"""A draft that has to wait for more occurrences than this is one that later steps could disprove: it is provisional."""


class Result(NamedTuple):
    """This is a draft that is ready to report. A provisional one may still be withdrawn before the run ends."""

    rule: Rule
    draft: Draft
    is_provisional: bool


class Runner:
    """This class owns the ledger and the rules. Each rule is given it as `outbox`, to send requests and events."""

    def __init__(
        self,
        kinds: Iterable[type[Rule]],
        on_request: Callable[[Request], None],
        on_failure: Callable[[Exception, str], None],
    ) -> None:
        """Make one rule of each class in `kinds`.

        `on_request` is called with a rule's request for a measurement. `on_failure` is called with the exception of a
        rule that raised, and a phrase that names the rule.
        """
        self.ledger = Ledger(self._call_handlers)
        self.request = on_request
        self.should_publish = False
        """A rule sets this to have `review` called soon."""
        self.has_waiting_drafts = False
        """This is true if the last review met a draft whose count is still too low to show, so that reviews come more
        often.
        """
        self.undecided: set[str] = set()
        """These are the names of the rules that had an unexplained draft at the end, but too few steps to confirm it.
        """
        self._on_failure = on_failure
        self._rules = [kind(LedgerView(self.ledger), self) for kind in kinds]
        self._handlers: dict[type, list[Callable[[Any], None]]] = {}
        """For each type of event or fact, this lists all its handlers."""
        self._routine_handlers: dict[type, list[tuple[Callable[[Any], None], Any, tuple[str, ...] | None]]] = {}
        """This lists the handlers that may want an event or a routine fact. Each comes with a getter of its rule's
        attributes and its `unless_nonempty` names, or `None` if it is never skipped. Testing those costs no Python
        call.
        """
        self._list_handlers()

    def _list_handlers(self) -> None:
        self._handlers, self._routine_handlers = {}, {}
        for rule in self._rules:
            for kind, handler in rule.handlers():
                self._handlers.setdefault(kind, []).append(handler)
                skip_routine, names = handler.skip_routine, handler.unless_nonempty  # type: ignore[attr-defined]
                if names or not skip_routine:
                    entry = handler, vars(rule).__getitem__, names if skip_routine else None
                    self._routine_handlers.setdefault(kind, []).append(entry)

    @property
    def rules(self) -> tuple[Rule, ...]:
        """Return the rules that have not failed."""
        return tuple(self._rules)

    def dispatch(self, event: Event) -> None:
        """Pass an event to the rules, and then to the ledger, so that the rules still see the state before it."""
        if (kind := type(event)) in self._routine_handlers:
            self._call_handlers(event, is_routine=True)
        if update_ledger := self.ledger.handlers.get(kind):
            update_ledger(event)

    def keep_history(self, leaves: Iterable[Leaf]) -> None:
        """Keep the history of these tensors around this moment, which a long run would otherwise drop."""
        for cohort in self.ledger.cohorts.containing(leaves):
            cohort.history.pin()

    def _call_handlers(self, fact: Event, is_routine: bool = False) -> None:
        """Call the handlers that want this event or fact. For a routine one, skip those whose `@on` says so."""
        if is_routine:
            handlers = []
            for handler, attribute, names in self._routine_handlers.get(type(fact), ()):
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
        """Return what to report now, or with `is_final` what to report if the run ends here.

        A draft is due once its fault has happened `draft.min_count_to_report_live` times, or
        `draft.min_count_to_report_at_end` times at the end of the run. `is_cut_short` means that the run was stopped
        from outside, so that what has not happened might yet have.
        """
        if is_final:
            self.ledger.finish()
        self.ledger.curves.fold(is_final)  # bring the loss curves, which some rules read, up to date
        drafts = self._all_drafts(is_cut_short)
        self.has_waiting_drafts = any(draft.count < draft.min_count_to_report_live for _, draft in drafts)
        if not is_final:
            self.undecided = set()
            due = [(rule, draft) for rule, draft in drafts if draft.count >= draft.min_count_to_report_live]
            return _results(due, causes=drafts)  # a cause that is not due yet already hides its symptoms
        due = [(rule, draft) for rule, draft in drafts if draft.count >= draft.min_count_to_report_at_end]
        updates = self.ledger.updates.count
        too_few = [
            (rule, draft) for rule, draft in drafts if max(draft.count, updates) < draft.min_count_to_report_at_end
        ]
        self.undecided = {rule.name for rule, draft in too_few if unexplained(rule, draft, due)}
        return _results(due, causes=due)

    def _all_drafts(self, is_cut_short: bool) -> list[tuple[Rule, Draft]]:
        """Collect each rule's counted drafts that still hold, and those that it works out afresh at each review."""
        drafts: list[tuple[Rule, Draft]] = []
        for rule in self._rules:
            try:
                drafts += [(rule, draft) for draft in rule.drafts.values() if rule.is_standing(draft)]
                drafts += [(rule, draft) for draft in rule.verdicts(is_cut_short)]
            except own_failure() as error:
                self._retire(rule, error)
        return drafts


def _results(due: list[tuple[Rule, Draft]], causes: list[tuple[Rule, Draft]]) -> list[Result]:
    """Leave out what is only a symptom of a cause, and join a rule's notes about tensors that have the same message."""
    left = [(rule, rest) for rule, draft in due if (rest := unexplained(rule, draft, causes))]
    results: dict[object, Result] = {}
    for rule, draft in _one_for_each_line(left):
        is_provisional = draft.min_count_to_report_live > _HIGHEST_DEFINITE_MIN_COUNT
        is_joined = _is_note(rule, draft) and draft.leaves and not draft.is_one_for_its_line
        key = (rule, draft.message) if is_joined else draft
        if first := results.get(key):
            draft = dataclasses.replace(first.draft, leaves=first.draft.leaves | draft.leaves, evidence=None)
        results[key] = Result(rule, draft, is_provisional)
    return list(results.values())


def _one_for_each_line(drafts: list[tuple[Rule, Draft]]) -> Iterator[tuple[Rule, Draft]]:
    """Join a rule's drafts with `is_one_for_its_line` into the last of their line. Notes give way to any others.

    This comes after the symptoms are gone, so that a draft which is hidden anyway displaces no other model's.
    """
    by_line: dict[tuple[Rule, object], list[Draft]] = {}
    for rule, draft in drafts:
        by_line.setdefault((rule, draft.site.file_line if draft.is_one_for_its_line else draft), []).append(draft)
    for (rule, _), alike in by_line.items():
        *others, last = [draft for draft in alike if not _is_note(rule, draft)] or alike
        if more := {leaf: None for draft in others for leaf in draft.leaves if leaf not in last.leaves}:
            scope = "several models do this here, and the steps and figures are those of the last"
            evidence = f"{last.evidence}; {scope}" if last.evidence else scope
            last = dataclasses.replace(last, leaves=more | last.leaves, evidence=evidence)
        yield rule, last


def _is_note(rule: Rule, draft: Draft) -> bool:
    return (draft.severity or rule.severity) == "note"

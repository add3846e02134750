"""What a rule is, and the draft of a finding that it builds."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

from gradwatch.ledger.view import LedgerView
from gradwatch.model.events import Event
from gradwatch.model.fixes import Fix
from gradwatch.model.requests import Measurement, Request
from gradwatch.model.subjects import Leaf, Site
from gradwatch.model.values import Severity, Value
from gradwatch.rules.engine.streaks import Streak

PATIENCE = 200
"""After this many steps, a "never" finding is shown as provisional."""
TENSORS = "\0"
"""This stands for the finding's tensors in a text. They are filled in last, when all have joined and have their
names."""
_MOST_DRAFTS = 50
_MOST_ONSETS = 4
_MOST_LEAVES = 20_000
_TEXTS = ("summary", "why", "wrong", "right", "limits", "evidence")

_M = TypeVar("_M", bound=Callable[..., None])


class TraceLine(NamedTuple):
    """This is one of the lines that a finding shows. It is left out where `site` is unknown."""

    kind: str
    text: str
    site: Site | None
    step: int | None = None
    is_inferred: bool = False


@dataclass(eq=False)
class Draft:
    """This is a finding in the making."""

    site: Site
    message: str
    help: str
    first_step: int
    lines: list[TraceLine]
    leaves: dict[Leaf, None] = field(default_factory=dict)
    names: tuple[str, ...] = ()
    """These are the names of tensors that are not tracked leaves."""
    related: set[Leaf] = field(default_factory=set)
    """Further leaves that suffer from the same cause."""
    count: int = 0
    values: list[Value] = field(default_factory=list)
    evidence: str | None = None
    severity: Severity | None = None
    """Where it is not the rule's usual one."""
    fix: Fix | None = None
    """This is the repair to offer as a patch. A note gets none."""
    least: int = 1
    """This is the count at which it is reported when the run ends."""
    patience: int = 1
    """This is the count at which it is reported while the run goes on. Above 2, it is shown as provisional until the
    end."""
    last_well: int | None = None
    """Set where it rests on sampled steps: the last step at which one found all well, or 0."""
    diagnosis: str = ""
    """The table of causes knows it by this name too, where it has symptoms that the rule's other findings lack."""
    streak: Streak = field(default_factory=Streak)
    measure_at: int = 0
    """This is the count from which its harm is next measured."""


class Outbox(Protocol):
    """This is all that a rule can do besides reading the ledger and making drafts."""

    has_news: bool
    """Set it to have the drafts reviewed at once."""

    def request(self, request: Request) -> None: ...

    def record(self, event: Event) -> None:
        """Tell the ledger and the other rules what an analysis has found."""

    def keep_history(self, leaves: Iterable[Leaf]) -> None:
        """Keep the marks round this moment on the leaves' timelines."""


def on(*kinds: type, if_routine: tuple[str, ...] | None = None) -> Callable[[_M], _M]:
    """Have the method called with each event or fact of these kinds.

    With `if_routine`, it hears of an event, or a routine fact, only while the rule has something in an attribute of
    one of those names.
    """

    def mark(method: _M) -> _M:
        method.hears, method.if_routine = kinds, if_routine  # type: ignore[attr-defined]
        return method

    return mark


class Rule:
    """Incidents are recorded as they happen. Verdicts about "never" are worked out afresh at each review."""

    name: ClassVar[str]
    group: ClassVar[str]
    severity: ClassVar[Severity]
    summary: ClassVar[str]
    why: ClassVar[str]
    wrong: ClassVar[str]
    right: ClassVar[str]
    limits: ClassVar[str]
    evidence: ClassVar[str]

    def __init_subclass__(cls) -> None:
        for text in _TEXTS:
            cleaned = inspect.cleandoc(getattr(cls, text))
            is_prose = text not in ("wrong", "right")
            setattr(cls, text, "\n\n".join(" ".join(p.split()) for p in cleaned.split("\n\n")) if is_prose else cleaned)

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        self.ledger = ledger
        self.outbox = outbox
        self.incidents: dict[Hashable, Draft] = {}
        self._later_onsets: dict[Hashable, list[Hashable]] = {}
        """For an incident's key, this holds the keys under which other models have it from other steps."""

    def handlers(self) -> Iterable[tuple[type, Callable[[Any], None]]]:
        for name, method in vars(type(self)).items():
            for kind in getattr(method, "hears", ()):
                yield kind, getattr(self, name)

    def verdicts(self, is_cut_short: bool) -> Iterable[Draft]:
        """`is_cut_short` tells that the run was stopped from outside, so that its next step might have come."""
        return ()

    def is_standing(self, draft: Draft) -> bool:
        """Does an incident still hold, given what has happened since?"""
        return True

    def ask(self, measurement: Measurement, leaves: Iterable[Leaf] = (), passes: int = 64, purpose: str = "") -> None:
        """Have a measurement run in the next passes, in place of this rule's earlier request for the same purpose."""
        expires_at = self.ledger.backwards + passes if passes >= 0 else -1
        self.outbox.request(Request(self.name, measurement, frozenset(leaves), expires_at, purpose))

    def withdraw(self, measurement: Measurement, purpose: str = "") -> None:
        self.ask(measurement, passes=-1, purpose=purpose)

    def record(self, key: Hashable, leaves: Iterable[Leaf], make: Callable[[], Draft], moment: object = None) -> Draft:
        """Count one occurrence, at most once a step or `moment`, of the incident with this key.

        Models that have it from different steps are counted apart. The key `None` is for an incident of the whole run.
        """
        leaves = list(leaves)
        if key is not None and leaves and key in self.incidents and leaves[0] not in self.incidents[key].leaves:
            key = self._key_for_model(key, leaves, make)
        if (draft := self.incidents.get(key)) is None:
            draft = make()
            if len(self.incidents) < _MOST_DRAFTS:
                self.incidents[key] = draft
        if len(draft.leaves) < _MOST_LEAVES:
            draft.leaves.update(dict.fromkeys(leaves))
        if not draft.count:
            self.outbox.keep_history(draft.leaves)
        if draft.streak.mark_seen(self.ledger.step, moment or (self.ledger.backwards, self.ledger.step)):
            draft.count += 1
            self.outbox.has_news |= draft.count == draft.patience
            if draft.count % 64 == 0:
                self.thin_out(draft.leaves)
        return draft

    def _key_for_model(self, key: Hashable, leaves: list[Leaf], make: Callable[[], Draft]) -> Hashable:
        """Give the key of the draft that already counts this model, or else of that for the step at which it begins."""
        if not (model := self.ledger.trained_with(leaves)):
            return key
        later = self._later_onsets.setdefault(key, [])
        for known in (key, *later):
            if known in self.incidents and not model.isdisjoint(self.incidents[known].leaves):
                return known
        step = make().first_step
        if (key, step) in later:
            return key, step
        if step == self.incidents[key].first_step or len(later) >= _MOST_ONSETS or len(self.incidents) >= _MOST_DRAFTS:
            return key
        later.append((key, step))
        return key, step

    def thin_out(self, leaves: dict[Leaf, None]) -> None:
        """A loop that makes new leaves on each step must not grow a draft for ever."""
        names: set[str] = set()
        for leaf in list(leaves):
            if leaf.name in names and not self.ledger.cohort_of(leaf):
                del leaves[leaf]
            names.add(leaf.name)

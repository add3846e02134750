"""What a rule is, and the case that it builds."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeVar

from gradwatch.ledger.books import Ledger
from gradwatch.model.fixes import Fix
from gradwatch.model.subjects import Leaf, Optimizer, Site
from gradwatch.model.values import Severity, Value

PATIENCE = 200
"""After this many steps, a "never" finding is shown as provisional."""
TENSORS = "\0"
"""Stands for the finding's tensors in a text. They are filled in last, when all have joined and have their names."""
_MOST_CASES = 50
_MOST_LEAVES = 20_000
_TEXTS = ("summary", "why", "wrong", "right", "limits", "evidence")

_M = TypeVar("_M", bound=Callable[..., None])


class TraceLine(NamedTuple):
    """A line of a case's story; it is left out where `site` is unknown."""

    kind: str
    text: str
    site: Site | None
    step: int | None = None


@dataclass(eq=False)
class Case:
    """A finding in the making."""

    site: Site
    message: str
    help: str
    first_step: int
    story: list[TraceLine]
    leaves: dict[Leaf, None] = field(default_factory=dict)
    names: tuple[str, ...] = ()
    """Of tensors that are not tracked leaves."""
    related: set[Leaf] = field(default_factory=set)
    """Further leaves that suffer from the same cause."""
    count: int = 0
    values: list[Value] = field(default_factory=list)
    evidence: str | None = None
    severity: Severity | None = None
    """Where it is not the rule's usual one."""
    fix: Fix | None = None
    """The repair to offer as a patch. A note gets none."""
    least: int = 1
    """The count at which it is reported when the run ends."""
    patience: int = 1
    """The count at which it is reported while the run goes on."""
    counted_at: object = None
    is_dismissed: bool = False
    """Whether the user has asked to ignore it."""


def on(*kinds: type) -> Callable[[_M], _M]:
    """Have the method called with each event or fact of these kinds."""

    def mark(method: _M) -> _M:
        method.hears = kinds  # type: ignore[attr-defined]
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
    explains: ClassVar[tuple[str, ...]] = ()
    """The rules whose findings on the same tensors are only symptoms of this one."""

    is_per_tensor: ClassVar[bool] = False
    """Whether its finding still stands for those of its tensors that no other cause accounts for."""

    def __init_subclass__(cls) -> None:
        for text in _TEXTS:
            cleaned = inspect.cleandoc(getattr(cls, text))
            is_prose = text not in ("wrong", "right")
            setattr(cls, text, "\n\n".join(" ".join(p.split()) for p in cleaned.split("\n\n")) if is_prose else cleaned)

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.feedback = ledger.feedback
        self.incidents: dict[Hashable, Case] = {}
        self.has_news = False

    def handlers(self) -> Iterable[tuple[type, Callable[[Any], None]]]:
        for name, method in vars(type(self)).items():
            for kind in getattr(method, "hears", ()):
                yield kind, getattr(self, name)

    def verdicts(self, is_cut_short: bool) -> Iterable[Case]:
        """`is_cut_short` tells that the run was stopped from outside, so that its next step might have come."""
        return ()

    def is_standing(self, case: Case) -> bool:
        """Does an incident still hold, given what has happened since?"""
        return True

    def ask_for_values(self, steps: int) -> None:
        """Keep up the close look, which for a large model is short, for this many more steps."""
        self.feedback.look_until = max(self.feedback.look_until, self.ledger.updates + steps)

    def record(self, key: Hashable, leaves: Iterable[Leaf], make: Callable[[], Case], moment: object = None) -> Case:
        """Count one occurrence, at most once a step or `moment`, of the case with this key."""
        if (case := self.incidents.get(key)) is None:
            case = make()
            if len(self.incidents) < _MOST_CASES:
                self.incidents[key] = case
        for leaf in leaves:
            if leaf not in case.leaves and len(case.leaves) < _MOST_LEAVES:
                case.leaves[leaf] = None
                if not case.count and (account := self.ledger.accounts.get(leaf)):
                    account.history.pin()
        if case.counted_at != (now := moment or (self.ledger.backwards, self.ledger.step)):
            case.count, case.counted_at = case.count + 1, now
            self.has_news |= case.count == case.patience
            self.feedback.alarms += not case.is_dismissed
            if case.count % 64 == 0:
                _thin_out(case, self.ledger)
        return case


def _thin_out(case: Case, ledger: Ledger) -> None:
    """A loop that makes new leaves on each step must not grow its case for ever."""
    names: set[str] = set()
    for leaf in list(case.leaves):
        if leaf not in ledger.accounts and leaf.name in names:
            del case.leaves[leaf]
        names.add(leaf.name)


def called(optimizer: Optimizer) -> str:
    """The optimizer's name for use in code."""
    return optimizer.name or "optimizer"

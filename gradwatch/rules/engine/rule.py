"""This module defines `Rule`, the base class of every check, and `Draft`, a finding that a rule is still building.

A rule marks methods with `@on(...)` to receive *events*, which the observer sends from its hooks in PyTorch, and
*facts*, which the ledger derives from them. The *ledger* is the history of each tensor's backward passes, clears and
updates. A rule reports in two ways: it calls `count_fault` each time that a fault happens, or it overrides `verdicts`
to work findings out from the state of the run, as for a step that never ran.

`runner.py` calls the rules, and collects their drafts at each *review*: now and then, and at the end. `run/compose.py`
turns those into findings. A *leaf* is a tensor that gets a `.grad`, a *site* is a line of the user's program, and a
*sampled step* is one of the few at which values are read. `docs/contributing.md` shows how to add a rule.
"""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

from gradwatch.ledger.view import LedgerView
from gradwatch.model.events import Event
from gradwatch.model.fixes import Fix
from gradwatch.model.requests import Measurement, Request
from gradwatch.model.subjects import Leaf, Site
from gradwatch.model.trace import Purpose
from gradwatch.model.values import Severity, Value
from gradwatch.rules.engine.examples import SHARED_PROGRAM, changed
from gradwatch.rules.engine.streaks import Streak

PROVISIONAL_AFTER = 200
"""This is the usual `Draft.min_count_to_report_live` of a finding that later steps could still disprove."""
TENSOR_NAMES = "\0"
"""Write this in a draft's text where the names of its tensors go. They are filled in last, when all are known."""
_MOST_DRAFTS = 50
"""`Rule.count_fault` keeps this many drafts for one rule. A draft for a further key is returned, and never reported."""
_MOST_ONSETS = 4
"""Under one key, models whose fault begins at up to this many further steps get drafts of their own."""
_MOST_LEAVES = 20_000
"""A draft that names this many leaves gets no more."""
_PRUNE_EVERY = 64
"""A draft is rid of its freed leaves each time that its count has grown by this much."""
_PROSE = ("summary", "why", "limits", "evidence")

_M = TypeVar("_M", bound=Callable[..., None])


class TraceLine(NamedTuple):
    """This is a line of the user's source that a finding shows, with a remark. It is left out if `site` is unknown."""

    kind: str
    """This is a short word for the line's role, such as `backward` or `clear`. It is saved in the report."""
    text: str
    site: Site | None
    step: int | None = None
    is_inferred: bool = False
    """This is true if the line is a guess, which the report then says."""


@dataclass(eq=False)
class Draft:
    """A draft is a finding that a rule can still add to, change or withdraw."""

    site: Site
    """This is the line that the finding blames."""
    message: str
    help: str
    """This is the advice on how to mend it."""
    first_step: int
    lines: list[TraceLine]
    leaves: dict[Leaf, None] = field(default_factory=dict)
    """These are the tensors that the finding names. The dictionary serves as an ordered set."""
    names: tuple[str, ...] = ()
    """These are the names of tensors that are not tracked leaves."""
    related: set[Leaf] = field(default_factory=set)
    """These further leaves are affected too. The finding does not name them, but `causes.py` uses them to tell which
    model it is about and which other findings it explains.
    """
    count: int = 0
    """This counts how often the fault has happened."""
    values: list[Value] = field(default_factory=list)
    """These are observed values to show, such as a learning rate."""
    evidence: str | None = None
    """This is a sentence with the measured harm."""
    severity: Severity | None = None
    """`None` stands for the rule's usual severity."""
    fix: Fix | None = None
    """This is the repair to offer as a patch. A note gets none."""
    min_count_to_report_at_end: int = 1
    """When the run ends, it is reported only if `count` has reached this."""
    min_count_to_report_live: int = 1
    """While the run goes on, it is shown once `count` has reached this. Above 2, it is marked as provisional."""
    last_ok_step: int | None = None
    """Where only sampled steps could see the fault, this is the last step known to be ok, or 0 if there is none. The
    report then says that the fault may have begun before `first_step`. It is `None` where `first_step` is exact.
    """
    diagnosis: str = ""
    """`causes.py` can match on this as well as on the rule's name, where only some of a rule's findings explain others.
    """
    is_one_for_its_line: bool = False
    """A rule's drafts with this flag on one line make one finding, as for a sweep in which many trials fail."""
    streak: Streak = field(default_factory=Streak)
    """`Rule.count_fault` uses this to count each step only once."""
    measure_at: int = 0
    """`common/contamination.py` next measures how far the gradient is off once `count` has reached this."""


class Outbox(Protocol):
    """This is all that a rule can do besides reading the ledger and making drafts."""

    should_publish: bool
    """Set this to have the drafts reviewed, and new findings printed, without waiting for the next periodic review."""

    def request(self, request: Request) -> None:
        """Ask the observer for a measurement."""

    def dispatch(self, event: Event) -> None:
        """Send an event that a rule has derived, as from a trace, to all the rules and to the ledger."""

    def keep_history(self, leaves: Iterable[Leaf]) -> None:
        """Keep the entries around this moment on the leaves' timelines, which a long run would otherwise drop."""


def on(*kinds: type, skip_routine: bool = False, unless_nonempty: tuple[str, ...] = ()) -> Callable[[_M], _M]:
    """Mark a rule's method to be called with each event or fact of these types.

    `skip_routine` keeps ordinary steps cheap. It skips the *routine* facts, which are the updates and clips of one
    backward pass's gradient with nothing unusual about them, and also all the observer's events. `unless_nonempty`
    names attributes of the rule: while any of them is truthy, nothing is skipped.
    """

    def mark(method: _M) -> _M:
        vars(method).update(event_types=kinds, skip_routine=skip_routine, unless_nonempty=unless_nonempty)
        return method

    return mark


class Rule:
    """A rule detects one kind of fault, and carries the text that `gradwatch explain` prints about it.

    One instance serves the whole run. A subclass without a `name` is only a base for other rules.
    """

    name: ClassVar[str]
    group: ClassVar[str]
    severity: ClassVar[Severity]
    summary: ClassVar[str]
    why: ClassVar[str]
    """`summary` says what is wrong, and `why` how that comes about."""
    limits: ClassVar[str]
    """This tells a user in a few sentences what the rule misses, and where it may be wrong."""
    evidence: ClassVar[str]
    """This says what a finding measures."""

    program: ClassVar[str] = SHARED_PROGRAM
    """The examples start from this. A rule has its own only if its fault needs a program of another shape."""
    right_example_diff: ClassVar[str] = ""
    """This diff turns `program` into a correct program in which the fault could happen. `examples.py` has the format.
    """
    wrong_example_diff: ClassVar[str]
    """This diff puts the fault into that correct program."""
    right: ClassVar[str]
    wrong: ClassVar[str]
    """`__init_subclass__` sets these two to the whole text of the correct example and of the faulty one."""

    def __init_subclass__(cls) -> None:
        """Unwrap the rule's prose, and build its two example programs."""
        if not hasattr(cls, "name"):
            return
        for attribute in _PROSE:
            paragraphs = inspect.cleandoc(getattr(cls, attribute)).split("\n\n")
            setattr(cls, attribute, "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs))
        cls.right = changed(textwrap.dedent(cls.program).strip("\n"), cls.right_example_diff)
        cls.wrong = changed(cls.right, cls.wrong_example_diff)

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        self.ledger = ledger
        self.outbox = outbox
        self.drafts: dict[Hashable, Draft] = {}
        """These are the drafts that `count_fault` has made, by their keys."""
        self._later_onsets: dict[Hashable, list[Hashable]] = {}
        """For a key of `count_fault`, this lists the further keys of models whose fault began at other steps."""

    def handlers(self) -> Iterable[tuple[type, Callable[[Any], None]]]:
        """Yield each event type that a method is marked with by `@on`, together with the bound method, inherited or
        not.
        """
        methods = {name: method for base in reversed(type(self).__mro__) for name, method in vars(base).items()}
        for name, method in methods.items():
            for kind in getattr(method, "event_types", ()):
                yield kind, getattr(self, name)

    def verdicts(self, is_cut_short: bool) -> Iterable[Draft]:
        """Return the drafts that follow from the state of the run. They are worked out afresh at each review.

        `is_cut_short` means that the run was stopped from outside, so that what has not happened might yet have.
        """
        return ()

    def is_standing(self, draft: Draft) -> bool:
        """Return whether a draft of `count_fault` still holds. Each review asks, and leaves it out if it does not."""
        return True

    def ask(self, measurement: Measurement, leaves: Iterable[Leaf] = (), passes: int = 64, purpose: str = "") -> None:
        """Request a measurement for the next `passes` backward passes. The results come as events.

        It replaces this rule's earlier request for the same measurement and purpose, so a negative `passes` cancels
        that. `purpose` tells a rule's requests apart, and for a forward trace it also selects what is recorded. The
        observer has a budget, and may refuse.
        """
        expires_at = self.ledger.backwards + passes if passes >= 0 else -1
        self.outbox.request(Request(self.name, measurement, frozenset(leaves), expires_at, purpose))

    def ask_for_lines(self, leaves: Iterable[Leaf] = ()) -> None:
        """Have the lines of every model's next forward pass traced, and the graphs that reach `leaves` sent again.

        By itself the observer traces only the pass after a new graph. In a shared loop that may be another model's.
        """
        self.ask(Measurement.FORWARD_TRACE, leaves, passes=self.ledger.count_models() + 2, purpose=Purpose.LINES)

    def withdraw(self, measurement: Measurement, purpose: str = "") -> None:
        """Cancel this rule's request for a measurement."""
        self.ask(measurement, passes=-1, purpose=purpose)

    def count_fault(
        self, key: Hashable, leaves: Iterable[Leaf], make: Callable[[], Draft], moment: object = None
    ) -> Draft:
        """Count one occurrence of a fault, add the leaves to its draft, and return that draft.

        Occurrences with the same `key`, usually a line, share a draft, which `make` builds when one is needed.
        Consecutive calls count once if they give the same `moment`, which by default is the current pass and step.
        Models whose fault begins at different steps get drafts of their own, unless the key is `None`, which stands for
        the whole run. Only the first `_MOST_DRAFTS` drafts are kept.
        """
        leaves = list(leaves)
        if key is not None and leaves and key in self.drafts and leaves[0] not in self.drafts[key].leaves:
            key = self._key_for_model(key, leaves, make)
        if (draft := self.drafts.get(key)) is None:
            draft = make()
            if len(self.drafts) < _MOST_DRAFTS:
                self.drafts[key] = draft
        self.count_again(draft, leaves, moment)
        return draft

    def count_again(self, draft: Draft, leaves: Iterable[Leaf], moment: object = None) -> None:
        """Count one more occurrence in a draft that is already at hand, and add the leaves, as `count_fault` does."""
        if len(draft.leaves) < _MOST_LEAVES:
            draft.leaves.update(dict.fromkeys(leaves))
        if not draft.count:
            self.outbox.keep_history(draft.leaves)
        if draft.streak.mark_seen(self.ledger.step, moment or (self.ledger.backwards, self.ledger.step)):
            draft.count += 1
            if draft.count == draft.min_count_to_report_live:
                self.outbox.should_publish = True
            if draft.count % _PRUNE_EVERY == 0:
                self.drop_freed_duplicates(draft.leaves)

    def _key_for_model(self, key: Hashable, leaves: list[Leaf], make: Callable[[], Draft]) -> Hashable:
        """Return the key of the draft in which to count these leaves, where `key` has a draft that may be another
        model's.

        That is the draft which already has their model, or else one for the step at which their fault begins. Leaves
        that nothing trains yet join the key's first draft, unless their step is earlier. So do models beyond
        `_MOST_ONSETS`.
        """
        first = self.drafts[key]
        model = self.ledger.trained_with(leaves)
        later = self._later_onsets.setdefault(key, [])
        for candidate in (key, *later):
            if candidate in self.drafts and not model.isdisjoint(self.drafts[candidate].leaves):
                return candidate
        if not model and self.ledger.step >= first.first_step:
            return key
        step = make().first_step
        if (key, step) in later:
            return key, step
        has_room = len(later) < _MOST_ONSETS and len(self.drafts) < _MOST_DRAFTS
        if step != first.first_step and has_room:
            later.append((key, step))
            return key, step
        first.first_step = min(first.first_step, step)
        return key

    def drop_freed_duplicates(self, leaves: dict[Leaf, None]) -> None:
        """Remove each freed leaf that has an earlier one's name, so that a loop of new leaves cannot grow a draft for
        ever.
        """
        names: set[str] = set()
        for leaf in list(leaves):
            if leaf.name in names and not self.ledger.cohort_of(leaf):
                del leaves[leaf]
            names.add(leaf.name)

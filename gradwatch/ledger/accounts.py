"""The ledger's records, and the facts that it derives for the rules."""

from __future__ import annotations

from dataclasses import dataclass, field

from gradwatch.ledger.history import History
from gradwatch.model.events import Began, Digest, Owner, Sample, Step
from gradwatch.model.subjects import Leaf, Line, Optimizer, Origin, Site

KEPT_PASSES = 8


@dataclass(eq=False, slots=True)
class Source:
    """A backward call in the program, over all its passes."""

    site: Site
    passes: int = 0
    owners: set[Owner] = field(default_factory=set)
    """Those of the leaves that its latest pass reached."""
    consumers: set[Owner] = field(default_factory=set)
    """Who has used its gradient: the optimizers, and `None` for the program's own reads."""
    update: Update | None = None
    """The latest that applied its gradient."""
    routine_reads: set[Line] = field(default_factory=set)
    """Lines that read gradients which an optimizer then applied, as logging and clipping by hand do."""
    trains_modules: bool = False
    largest_trained: int = 0


@dataclass(eq=False, slots=True)
class Pass:
    source: Source
    began: Began
    number: int
    step: int
    owners: set[Owner] = field(default_factory=set)
    """Those of the leaves that it reached."""
    is_used: bool = False
    """Whether any of its gradient was applied, or may have been taken by the program."""
    is_applied: bool = False
    is_inspected: bool = False
    is_nonfinite: bool = False
    is_stranded: bool = False
    """Whether the step that followed it belonged to an optimizer that it did not reach."""
    origin: Origin | None = None
    """Where it turned NaN or infinite."""
    open: int = 0
    """How many trained leaves still hold its contribution."""
    dropped: list[tuple[Account, Site, bool]] = field(default_factory=list)
    """Each with the line that dropped it, and whether that line overwrote rather than cleared."""

    @property
    def site(self) -> Site:
        return self.source.site


@dataclass(slots=True)
class Update:
    owner: Owner
    site: Site
    step: int
    backward: Site | None
    is_step: bool = False
    """Whether it was seen as an optimizer's step, and not inferred from a change of value."""


@dataclass(slots=True)
class Hunger:
    """A run of steps in which an optimizer has found no gradient on a leaf."""

    optimizer: Optimizer
    steps_before: int
    updates_before: int
    first_step: int
    is_frozen: bool
    is_by_clear: bool = False
    """Whether the pass before such a step did reach the leaf, so that its gradient was taken away."""

    @property
    def steps(self) -> int:
        return self.optimizer.steps - self.steps_before


@dataclass(eq=False, slots=True)
class Account:
    """One leaf's books."""

    leaf: Leaf
    history: History = field(default_factory=History)

    # What `.grad` holds now.
    pending: list[Pass] = field(default_factory=list)
    """The first and the latest passes that no update has applied."""
    depth: int = 0
    """Backward passes since the last clear."""
    spent: Update | None = None
    """The update that has applied what is still in it."""
    is_foreign: bool = False
    """Whether it holds values that the program put there."""
    is_zero: bool = False
    is_counted: bool = False
    """Whether the pending passes count this leaf as `open`."""
    is_scaled: bool = False
    is_inspected: bool = False
    unsynced: str | None = None
    read_at: Site | None = None
    """Where the program read it, since the latest pass."""
    read_before: Site | None = None
    """Where the program read it before that pass, with no clear or update since."""
    cleared_read: Update | None = None
    """A read whose gradient was then cleared, and that an update may yet follow."""
    samples: list[tuple[Pass, Sample, Sample]] = field(default_factory=list)

    # Over the whole run.
    backwards: int = 0
    clears: int = 0
    updates: int = 0
    reads: int = 0
    writes: int = 0
    moves: int = 0
    first_step: int = 0
    first_digest: Digest | None = None
    last_pass: Pass | None = None
    last_read: Site | None = None
    last_clear: Site | None = None
    last_clear_pass: int = 0
    is_cleared_in_bulk: bool = False
    last_update: Update | None = None
    was_dropped: bool = False
    """Whether its latest contribution was cleared unused."""
    starving: Hunger | None = None

    @property
    def hunger(self) -> Hunger | None:
        """`None` if any update has applied a gradient to it since."""
        return self.starving if self.starving and self.starving.updates_before == self.updates else None


@dataclass(slots=True)
class Applied:
    """An update is about to apply these accounts' gradients. `step` is `None` for a hand-written one."""

    update: Update
    accounts: list[Account]
    step: Step | None


@dataclass(slots=True)
class Consulted:
    """The program read an account's gradient."""

    account: Account
    site: Site


@dataclass(slots=True)
class Wasted:
    """A pass was dropped, and nothing had used any of it."""

    backward: Pass


@dataclass(slots=True)
class Closed:
    """An account's leaf has died."""

    account: Account

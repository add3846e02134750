"""What the ledger keeps. Rules read these records, and only the ledger writes to them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from msgspec import Struct

from gradwatch.ledger.history import History
from gradwatch.ledger.incidents import Gauge
from gradwatch.model.events import BackwardBegan, Sample
from gradwatch.model.subjects import NOWHERE, Leaf, Leaves, Line, Optimizer, Site

_MOST_TRAINED = 1024
MOST_PENDING = 8
"""Of a longer accumulation, a cohort remembers the first passes and the latest."""


@dataclass(eq=False, slots=True)
class OptimizerRecord:
    optimizer: Optimizer
    leaves: Leaves = ()
    repeated: Leaves = ()
    """These are the leaves that it lists more than once."""
    has_empty_group: bool = False
    is_alive: bool = True
    loads: int = 0
    """How often its state has been loaded."""
    steps: int = 0
    step: int = 0
    """This is the number of its model's latest step, which goes on from that of an optimizer that it has replaced."""
    last_step: Site = NOWHERE
    first_pass: int = 0
    last_pass: int = 0
    """The run's count of passes at its first and its latest step."""

    @property
    def name(self) -> str:
        """Give its name for use in code."""
        return self.optimizer.name or "optimizer"

    @property
    def label(self) -> str:
        """Give its name for use in a sentence."""
        return f"`{self.optimizer.name}`" if self.optimizer.name else "the optimizer"

    @property
    def made_at(self) -> Site | None:
        return self.optimizer.made_at


Owner = OptimizerRecord | None
"""This tells who updates a leaf; `None` stands for the program's own code."""


class Update(Struct, frozen=True):
    """This is one owner's part in an update."""

    owner: Owner
    site: Site
    step: int
    backward: Site | None = None
    is_step: bool = False
    """This tells whether it was seen as an optimizer's step, and not as a change of the weights."""


@dataclass(eq=False, slots=True)
class BackwardSite:
    """A backward call in the program, over all its passes."""

    site: Site
    passes: int = 0
    owners: set[Owner] = field(default_factory=set)
    """Those of the leaves that its latest pass reached."""
    consumers: set[Owner] = field(default_factory=set)
    """Who has used its gradient: the optimizers, and `None` for the program's own reads."""
    update: Update | None = None
    """This is the latest update that applied its gradient."""
    routine_reads: set[Line] = field(default_factory=set)
    """These lines read gradients which an optimizer then applied, as logging and clipping by hand do."""
    trained: Leaves = ()
    """Some of the leaves that its gradient has trained."""
    usual_loss: float = 0.0
    """This is the largest size of its recently applied losses."""
    gauge: Gauge | None = None
    """This is the gauge of the model which its latest pass reached."""

    def note_trained(self, cohort: Cohort) -> None:
        if cohort.updates < 2 or not self.trained:
            self.trained += tuple(islice(cohort.leaves, max(0, _MOST_TRAINED - len(self.trained))))

    def note_loss(self, loss: float | None) -> None:
        if loss is not None:
            self.usual_loss = max(self.usual_loss * 0.95, abs(loss))


class Drop(NamedTuple):
    """A contribution was cleared, or overwritten, before anything had used it."""

    cohort: Cohort
    leaves: Leaves
    """These are the leaves that the cohort had then. It may have split since."""
    site: Site
    overwrites: bool


class Pass(Struct, eq=False):
    source: BackwardSite
    began: BackwardBegan
    serial: int
    """How many passes its site has made, this one included."""
    step: int
    loss: float | None
    owners: set[Owner]
    """Those of the leaves that it reached."""
    unowned: tuple[Cohort, ...] = ()
    """This holds the cohorts that it reached and that no optimizer holds."""
    is_used: bool = False
    """This tells whether any of its gradient was applied, or may have been taken by the program."""
    is_applied: bool = False
    is_inspected: bool = False
    precedes_unrelated_step: bool = False
    """This tells whether the step that followed it belonged to an optimizer that it did not reach."""
    open: int = 0
    """How many trained leaves still hold its contribution."""
    drops: tuple[Drop, ...] = ()
    samples: Mapping[Leaf, tuple[Sample, Sample]] | None = None
    norm: float | None = None
    """This is the norm of its gradient before clipping, where the program went on to use that by hand."""
    is_clipped: bool | None = None
    total: float | None = None
    """The sum of its loss and those of the passes from its site that it was accumulated with, if there were any."""
    is_continued: bool = False
    """This tells whether a later pass from its site was accumulated with it."""

    @property
    def whole_loss(self) -> float | None:
        """Give the loss whose gradient an update applies, where this is the last pass before that update."""
        return self.total if self.total is not None and self.is_applied else self.loss

    @property
    def site(self) -> Site:
        return self.source.site

    @property
    def number(self) -> int:
        return self.began.number


class MissingGradStreak(Struct, frozen=True):
    """This is a run of steps in which an optimizer has found no gradient on a cohort."""

    optimizer: OptimizerRecord
    steps_before: int
    updates_before: int
    first_step: int
    first_pass: int
    is_frozen: bool
    is_by_clear: bool = False
    """This tells whether the pass before such a step did reach the cohort, so that its gradient was taken away."""

    @property
    def steps(self) -> int:
        return self.optimizer.steps - self.steps_before


@dataclass(eq=False, slots=True)
class Cohort:
    """A cohort is a set of leaves with the same history, which are booked as one. It splits when an event concerns only
    some of them."""

    leaves: dict[Leaf, None]
    history: History = field(default_factory=History)
    is_alive: bool = True
    optimizers: tuple[OptimizerRecord, ...] = ()
    """This holds the optimizers that hold it, and the last that did."""
    is_frozen: bool = False
    """This is as of its optimizer's latest step."""
    is_evaluating: bool = False
    """This tells whether its modules were in eval mode at its latest backward pass."""

    # What `.grad` holds now.
    pending: tuple[Pass, ...] = ()
    """The passes that no update has applied."""
    depth: int = 0
    """Backward passes since the last clear."""
    spent: Update | None = None
    """This is the update that has applied what is still in it."""
    is_foreign: bool = False
    """This tells whether it holds values that no observed pass put there."""
    is_zero: bool = False
    """This tells whether it holds the zeros of a clear."""
    is_counted: bool = False
    """This tells whether the pending passes count these leaves as `open`."""
    is_scaled: bool = False
    is_inspected: bool = False
    clipped_to: float = math.inf
    """This is the lowest limit of the clips that it has been through."""
    unsynced: str | None = None
    read_at: Site | None = None
    """This is where the program read it, since the latest pass."""
    read_before: Site | None = None
    """This is where the program read it before that pass, with no clear or update since."""
    cleared_read: Site | None = None
    """This is a read whose gradient was then cleared, and that an update may yet follow."""

    # Over the whole run.
    step: int = 0
    """This is the number of its latest step. Steps count the updates of these tensors, and not those of other
    optimizers."""
    stepped_in: int = 0
    """This is the run's count of updates at that step."""
    backwards: int = 0
    clears: int = 0
    updates: int = 0
    reads: int = 0
    writes: int = 0
    moves: int = 0
    first_step: int = 1
    last_pass: Pass | None = None
    last_read: Site | None = None
    last_clear: Site | None = None
    last_clear_pass: int = 0
    is_cleared_in_bulk: bool = False
    last_update: Update | None = None
    was_dropped: bool = False
    """This tells whether its latest contribution was cleared unused."""
    passed_over_by: tuple[OptimizerRecord, ...] = ()
    """For a cohort that no optimizer holds, these optimizers stepped after its passes and found a gradient missing."""
    last_streak: MissingGradStreak | None = None
    moved_after: tuple[Pass, ...] = ()

    @property
    def streak(self) -> MissingGradStreak | None:
        """Give its run of steps without a gradient, or `None` if an update has applied one since a step last skipped
        it."""
        return self.last_streak if self.last_streak and self.last_streak.updates_before == self.updates else None

    @property
    def is_stepped(self) -> bool:
        return any(optimizer.steps for optimizer in self.optimizers)

    def release(self) -> None:
        """Let go of its contributions without a judgement."""
        if self.is_counted:
            for backward in self.pending:
                backward.open -= len(self.leaves)
        self.pending = ()
        self.read_at = self.read_before = self.unsynced = None
        self.is_foreign = self.is_scaled = self.is_inspected = False
        self.clipped_to = math.inf

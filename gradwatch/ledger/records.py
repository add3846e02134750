"""This module defines the records that the ledger keeps of optimizers, backward passes, updates and tensors.

Only the ledger writes to them. The rules read them, to tell for example that a gradient was applied twice or never. The
central one is `Cohort`: a set of *leaves*, the tensors that get a `.grad`, to which the same things have happened.

A *pass* is one `backward()`, a *site* is a line of the user's program, and a *clear* sets `.grad` to `None` or zeros.
An *update* changes weights, by `optimizer.step()` or *by hand* as in `w -= lr * w.grad`. A *step* is the number of an
update within its own model.
"""

from __future__ import annotations

import copy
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
_LOSS_DECAY = 0.95
MOST_PENDING = 8
"""Of a longer gradient accumulation, a cohort remembers only the first four passes and the latest four."""


@dataclass(eq=False, slots=True)
class OptimizerRecord:
    """This holds what one optimizer contains, and what it has done so far."""

    optimizer: Optimizer
    leaves: Leaves = ()
    repeated: Leaves = ()
    """These are the leaves that it lists more than once."""
    has_empty_group: bool = False
    is_alive: bool = True
    loads: int = 0
    """This goes up as the optimizer is built, and at each `load_state_dict()`."""
    steps: int = 0
    """This counts the calls of its `step()`."""
    step: int = 0
    """This is the number of its model's latest step, which goes on from that of an optimizer that it has replaced."""
    last_step: Site = NOWHERE
    """This is the line of its latest `step()`."""
    first_pass: int = 0
    last_pass: int = 0
    """`first_pass` and `last_pass` are the run's count of backward passes at its first and latest step."""

    @property
    def name(self) -> str:
        """Return the optimizer's variable, for use in a suggested line of code."""
        return self.optimizer.name or "optimizer"

    @property
    def label(self) -> str:
        """Return the words for the optimizer in a sentence."""
        return f"`{self.optimizer.name}`" if self.optimizer.name else "the optimizer"

    @property
    def made_at(self) -> Site | None:
        return self.optimizer.made_at


Owner = OptimizerRecord | None
"""This tells who updates a leaf; `None` stands for the program's own code."""


@dataclass(eq=False, slots=True)
class HandModel:
    """This stands for leaves that no optimizer holds and that share backward passes, as an optimizer does for its own.

    It tells apart models that the program updates by hand in one loop.
    """

    newest: Cohort
    newest_leaves: Leaves = ()
    """This cohort was the last to join it, and had these leaves then."""
    trained: Leaves = ()
    """These are up to `_MOST_TRAINED` of its leaves that have been updated."""


class Update(Struct, frozen=True):
    """This describes a change of weights by one optimizer, or by the program's own code, at `site`."""

    owner: Owner
    site: Site
    step: int
    backward: Site | None = None
    """This is the `backward()` line whose gradient it applies, or `None` if there is no new gradient."""
    is_step: bool = False
    """This tells whether it was seen as an optimizer's step, and not as a change of the weights."""


@dataclass(eq=False, slots=True)
class BackwardSite:
    """This sums up all the passes that one `backward()` call in the program has made."""

    site: Site
    passes: int = 0
    owners: set[Owner] = field(default_factory=set)
    """These are the optimizers of the leaves that its latest pass reached, with `None` for leaves in none."""
    consumers: set[Owner] = field(default_factory=set)
    """These optimizers have applied its gradient. `None` means that the program used it by hand."""
    update: Update | None = None
    """This is the latest update that applied its gradient."""
    routine_reads: set[Line] = field(default_factory=set)
    """These lines read gradients which an optimizer then applied, as logging and clipping by hand do."""
    trained: Leaves = ()
    """These are up to `_MOST_TRAINED` of the leaves that its gradient has trained."""
    hand_model: HandModel | None = None
    """This is the model of the latest leaves without an optimizer that it was the first to reach."""
    renewed: Leaves = ()
    """If one of its passes has found only new leaves, in place of those of the pass before, these are the first
    such."""
    usual_loss: float = 0.0
    """This is a slowly decaying maximum of the absolute losses whose gradient was applied."""
    gauge: Gauge | None = None
    """This holds the recent losses of the model that its latest pass reached, to detect a spike."""

    def note_trained(self, cohort: Cohort) -> None:
        """Add the cohort's leaves to `trained`, here and in its `hand_model`, if this is one of their first updates."""
        records: tuple[BackwardSite | HandModel | None, ...] = (self, cohort.hand_model)
        for record in records:
            if record and (cohort.counts.updates < 2 or not record.trained):
                record.trained += tuple(islice(cohort.leaves, max(0, _MOST_TRAINED - len(record.trained))))

    def note_loss(self, loss: float | None) -> None:
        """Take the loss of an applied pass into `usual_loss`."""
        if loss is not None:
            self.usual_loss = max(self.usual_loss * _LOSS_DECAY, abs(loss))


class Drop(NamedTuple):
    """This says that a pass's gradient on one cohort was cleared, or overwritten, at `site` before anything used it."""

    cohort: Cohort
    leaves: Leaves
    """These are the leaves that the cohort had then. It may have split since."""
    site: Site
    overwrites: bool


class Pass(Struct, eq=False):
    """This describes one call of `backward()`, and what has become of its gradient so far."""

    source: BackwardSite
    """This is the record of the line that called it."""
    began: BackwardBegan
    serial: int
    """This is its number among the passes of its own site, from 1."""
    step: int
    loss: float | None
    owners: set[Owner]
    """These are the optimizers of the leaves that it reached, with `None` for leaves in none. It is empty at first."""
    unowned: tuple[Cohort, ...] = ()
    """This holds the cohorts that it reached and that no optimizer holds."""
    hand_model: HandModel | None = None
    """This is the model of those cohorts."""
    is_used: bool = False
    """This tells whether any of its gradient was applied, or may have been taken by the program."""
    is_applied: bool = False
    is_inspected: bool = False
    """This tells whether a clip or a `GradScaler` looked at its gradient, or weights moved while it was held."""
    precedes_unrelated_step: bool = False
    """This tells whether the next step was by an optimizer that it did not reach, and that had no gradient to apply."""
    holder_count: int = 0
    """This counts the leaves whose `.grad` still holds its gradient unapplied. Only leaves that are in an optimizer, or
    have been updated, count."""
    drops: tuple[Drop, ...] = ()
    """These are the clears that threw its gradient away, kept until it has been decided whether it was wasted."""
    samples: Mapping[Leaf, tuple[Sample, Sample]] | None = None
    """On request, this holds for some leaves a sample of `.grad` before the pass and after it."""
    norm: float | None = None
    """This is the norm of its gradient before clipping, where the program went on to use that by hand."""
    is_clipped: bool | None = None
    total: float | None = None
    """Under gradient accumulation, this is the sum of its loss and those of the earlier micro-batches."""
    is_continued: bool = False
    """This tells whether a later pass from its site was accumulated with it."""

    @property
    def whole_loss(self) -> float | None:
        """Return the sum over the micro-batches if this pass ended an accumulation, and otherwise its own loss."""
        return self.total if self.total is not None and self.is_applied else self.loss

    @property
    def site(self) -> Site:
        return self.source.site

    @property
    def number(self) -> int:
        return self.began.number


class MissingGradStreak(Struct, frozen=True):
    """This is an unbroken series of steps in which an optimizer has found `.grad` to be `None` on a cohort."""

    optimizer: OptimizerRecord
    steps_before: int
    updates_before: int
    """`steps_before` counts the optimizer's steps before the series, and this the cohort's updates."""
    first_step: int
    first_pass: int
    is_frozen: bool
    is_by_clear: bool = False
    """This tells whether the pass before such a step did reach the cohort, so that its gradient was taken away."""

    @property
    def steps(self) -> int:
        """Count the optimizer's steps since the series began."""
        return self.optimizer.steps - self.steps_before


@dataclass(eq=False, slots=True)
class GradState:
    """This describes what the `.grad` of a cohort's leaves holds at the moment."""

    pending: tuple[Pass, ...] = ()
    """These passes have added to it, and no update has applied them yet."""
    depth: int = 0
    """This counts the passes since the last clear, applied or not."""
    applied_by: Update | None = None
    """This update has applied what it holds, and it has not been cleared since."""
    is_foreign: bool = False
    """This tells whether it holds values that no observed pass put there, as after `p.grad = x` or `p.grad.mul_(2)`."""
    is_zero: bool = False
    """This tells whether it holds the zeros of a clear, as after `zero_grad(set_to_none=False)`."""
    is_counted: bool = False
    """This tells whether the pending passes count these leaves in `Pass.holder_count`."""
    is_scaled: bool = False
    """This tells whether it is still multiplied by a `GradScaler`'s scale."""
    is_inspected: bool = False
    """This tells whether a clip or a `GradScaler` has looked at it since the latest pass."""
    clipped_to: float = math.inf
    """This is the lowest limit of the clips that it has been through."""
    unsynced: str | None = None
    """This is the reason why `DistributedDataParallel` did not average it, if it did not."""
    read_at: Site | None = None
    """This is where the program read it, since the latest pass."""
    read_before: Site | None = None
    """This is where the program read it before that pass, with no clear or update since."""
    cleared_read: Site | None = None
    """This is where the program read it and then cleared it. An update by hand may still follow."""
    was_dropped: bool = False
    """This tells whether the latest pass's gradient was cleared without being read or applied."""


@dataclass(eq=False, slots=True)
class Counts:
    """This counts what has happened to a cohort over the whole run."""

    backwards: int = 0
    clears: int = 0
    updates: int = 0
    reads: int = 0
    """This counts the program's reads of `.grad`, at most one between two passes, clears or updates. It also counts
    each time that a hook or `autograd.grad` gave the program the gradient."""
    writes: int = 0
    """This counts the program's writes to `.grad`, other than clears."""
    moves: int = 0
    """This counts the changes of the weights outside any `optimizer.step()`."""


@dataclass(eq=False, slots=True)
class Latest:
    """This holds the most recent event of each kind that concerned a cohort."""

    backward: Pass | None = None
    read: Site | None = None
    read_after_update: int = 0
    """This is the run's count of updates at that read."""
    clear: Site | None = None
    clear_after_pass: int = 0
    """This is the run's count of passes at that clear."""
    is_clear_by_zero_grad: bool = False
    update: Update | None = None
    streak: MissingGradStreak | None = None
    """The series may be over. `Cohort.streak` gives it only while it lasts."""


@dataclass(eq=False, slots=True)
class Cohort:
    """A cohort is a set of leaves to which the same things have happened, so that one record serves them all.

    A model with a thousand parameters is usually one cohort. It is split when an event concerns only some of them.
    """

    leaves: dict[Leaf, None]
    """The dictionary serves as an ordered set."""
    grad: GradState = field(default_factory=GradState)
    counts: Counts = field(default_factory=Counts)
    latest: Latest = field(default_factory=Latest)
    history: History = field(default_factory=History)
    is_alive: bool = True
    """This is false once the tensors have been freed."""
    is_frozen: bool = False
    """This tells whether `requires_grad` was off at its optimizer's latest step."""
    is_evaluating: bool = False
    """This tells whether its modules were in eval mode at its latest backward pass."""

    optimizers: tuple[OptimizerRecord, ...] = ()
    """These optimizers hold it, the newest last. A freed one stays until another takes the cohort on."""
    hand_model: HandModel | None = None
    """This is its model, if a pass has reached it while no optimizer held it."""
    passed_over_by: tuple[OptimizerRecord, ...] = ()
    """Where no optimizer holds it, these stepped after its passes, and found gradients of their own missing. Only the
    latest eight are kept."""
    moved_after: tuple[Pass, ...] = ()
    """The program moved the weights after each of these passes, before the optimizer had ever stepped."""

    first_step: int = 1
    """This is the step of its first backward pass."""
    step: int = 0
    """This is the number of its latest step. Steps count the updates of its own model, and not those of others."""
    stepped_in: int = 0
    """This is the run's count of updates at that step."""

    @property
    def streak(self) -> MissingGradStreak | None:
        """Return the series of steps that have found no gradient on it, or `None` if it has been updated since."""
        streak = self.latest.streak
        return streak if streak and streak.updates_before == self.counts.updates else None

    @property
    def is_stepped(self) -> bool:
        """Tell whether any optimizer that holds it has ever stepped."""
        return any(optimizer.steps for optimizer in self.optimizers)

    def copy_for(self, leaves: dict[Leaf, None]) -> Cohort:
        """Return a cohort of these leaves with the same past, which can then go its own way."""
        other = copy.copy(self)
        other.leaves, other.history = leaves, self.history.copy()
        other.grad, other.counts, other.latest = copy.copy(self.grad), copy.copy(self.counts), copy.copy(self.latest)
        return other

    def release(self) -> None:
        """Forget the pending passes and all that was noted about them, once they are applied, cleared or gone."""
        grad = self.grad
        if grad.is_counted:
            for backward in grad.pending:
                backward.holder_count -= len(self.leaves)
        grad.pending = ()
        grad.read_at = grad.read_before = grad.unsynced = None
        grad.is_foreign = grad.is_scaled = grad.is_inspected = False
        grad.clipped_to = math.inf

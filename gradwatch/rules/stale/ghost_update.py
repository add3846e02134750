"""This module holds the rule `ghost-update`: an optimizer moves a tensor that got no gradient.

It works in two parts. At each step, `applied` notes the *idle* tensors, whose `.grad` is only zeros or left over from
an earlier step. On a *sampled* step, one of the few at which the observer compares the weights, `checked` then reports
those that did move. Asking for `Measurement.VALUES` makes the next steps sampled ones.

The engine calls the `@on` methods as the program runs. A *draft* is a finding in the making. A *cohort* is the ledger's
record of leaf tensors that share one history. Its *pending* passes are the `backward()` calls whose gradient no update
has applied yet. An update's *owner* is its optimizer.
"""

from __future__ import annotations

from typing import NamedTuple

from gradwatch.ledger.facts import Applied
from gradwatch.ledger.records import Cohort, OptimizerRecord, Update
from gradwatch.ledger.view import LedgerView
from gradwatch.model import fixes
from gradwatch.model.bounded import BoundedDict
from gradwatch.model.probe_events import StepChecked
from gradwatch.model.requests import Measurement
from gradwatch.model.subjects import Leaf, Line
from gradwatch.model.weak import WeakTable
from gradwatch.rules.common.queries import first_leaf, leaves_in
from gradwatch.rules.engine.rule import TENSOR_NAMES, Draft, Outbox, Rule, TraceLine, on
from gradwatch.rules.engine.streaks import Streaks

_MIN_COUNT = 2
"""The tensors must be seen to move in this many steps."""
_MOST_MODELS = 256
_MOST_COHORTS = 4096
_MOST_MEASURED_LEAVES = 64
_MOST_TRIES = 8
"""The size of the move is asked for only until the fault has been counted this often."""


class _Idle(NamedTuple):
    """This is a cohort that a step is given without a new gradient."""

    cohort: Cohort
    applied_by: Update | None
    """This update has already applied what its `.grad` holds. It is `None` where that is the zeros of a clear."""


class GhostUpdate(Rule):
    """This rule reports tensors that a step moves although no backward pass has reached them."""

    name = "ghost-update"
    group = "Stale"
    severity = "warning"
    summary = """
        A tensor that got no gradient still moved: a frozen or unused tensor with a left-over `.grad`, momentum or
        weight decay.
    """
    why = """
        An optimizer skips a tensor only if its `.grad` is `None`. It does not look at `requires_grad`. Zeros count as
        a gradient, so momentum and weight decay go on moving the tensor.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
        - optimizer = …
        + optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
          for step in …
        +     model[0].requires_grad_(step < 2)
    """
    wrong_example_diff = """
        -     optimizer.zero_grad()
        +     optimizer.zero_grad(set_to_none=False)
    """
    limits = """
        It has to read the weights, so it counts only the steps whose values were checked. Zeros that the program
        assigns to `.grad` are taken for a gradient.
    """
    evidence = """
        How far one step moved the tensors, against their size.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._idle: tuple[Update, list[_Idle]] | None = None
        """This holds the running step and its idle cohorts, if it has any."""
        self._idle_steps = Streaks[tuple[Line, Leaf | None]]()
        """For each line and model, this counts the steps with an idle cohort, whether or not they were sampled."""
        self._models = WeakTable[Draft, set[Leaf | None]]()
        """These are the models that each draft is about. A model is known by one of its leaves."""
        self._asked = BoundedDict[int, None](_MOST_COHORTS)
        """A sampled step has been requested for the cohorts whose first leaves have these ids."""

    @on(Applied, skip_routine=True, unless_nonempty=("_idle",))
    def applied(self, fact: Applied) -> None:
        """Note the step's idle cohorts, and ask for a sampled step when one is idle for the first time."""
        self._idle = None
        update = fact.update
        if not fact.step or not (idle := _idle_cohorts(fact)):  # `fact.step` is `None` for an update by hand
            return
        self._idle = update, idle
        model = self.ledger.model_id(idle[0].cohort.leaves)
        self._idle_steps[update.site.file_line, model].mark_seen(update.step)
        if unasked := [key for cohort, _ in idle if (key := first_leaf(cohort).id) not in self._asked]:
            for key in unasked:
                self._asked[key] = None
            self.ask(Measurement.VALUES, passes=4)

    @on(StepChecked)
    def checked(self, event: StepChecked) -> None:
        """Report the idle tensors that this sampled step has moved, and ask for the size of the move as evidence."""
        if self._idle is None:
            return
        update, idle = self._idle
        self._idle = None
        moved = [entry for entry in idle if not event.moved.isdisjoint(entry.cohort.leaves)]
        if not moved or not (optimizer := update.owner):
            return
        leaves = [leaf for leaf in leaves_in(entry.cohort for entry in moved) if leaf in event.moved]
        draft = self.count_fault(update.site.file_line, leaves, lambda: _draft(moved[0], update, optimizer))
        models = self._models.setdefault(draft, set())
        if len(models) < _MOST_MODELS:
            models.add(self.ledger.model_id(leaves))
        if changes := [event.changes[leaf].relative for leaf in leaves if leaf in event.changes]:
            draft.evidence = f"step {update.step} moved them by up to {max(changes):.2%} of their size (from a sample)"
            self.withdraw(Measurement.VALUES, purpose="changes")
        elif not draft.evidence and draft.count < _MOST_TRIES:
            self.ask(Measurement.VALUES, leaves[:_MOST_MEASURED_LEAVES], passes=8, purpose="changes")

    def is_standing(self, draft: Draft) -> bool:
        """Return `True`, since this finding is never withdrawn, and bring the draft's `last_ok_step` up to date.

        If some idle steps were not sampled, that is the step before the first idle one, and the report then says that
        the fault may have begun earlier and happened more often than was seen. Otherwise it is `None`, since the first
        step of the fault is known exactly.
        """
        streaks = [self._idle_steps[draft.site.file_line, model] for model in self._models[draft]]
        has_unsampled_steps = sum(streak.count for streak in streaks) > draft.count
        draft.last_ok_step = min(streak.first_step for streak in streaks) - 1 if has_unsampled_steps else None
        return True


def _idle_cohorts(fact: Applied) -> list[_Idle]:
    """Return the step's idle cohorts. A step on nothing but old gradients is left to `reused-grad`, except for its
    frozen cohorts and those that hold zeros."""
    has_new_gradient = any(cohort.grad.pending for cohort in fact.cohorts)
    idle = []
    for cohort in fact.cohorts:
        grad = cohort.grad
        is_left_over = has_new_gradient and grad.applied_by and grad.applied_by.owner is fact.update.owner
        is_fresh = grad.pending or grad.is_foreign  # from a backward pass, or written by the program itself
        if not is_fresh and (grad.is_zero or cohort.is_frozen or is_left_over):
            idle.append(_Idle(cohort, grad.applied_by))
    return idle


def _draft(idle: _Idle, update: Update, optimizer: OptimizerRecord) -> Draft:
    """Describe the move, whose cause is a gradient that was never cleared, or one that was cleared to zeros."""
    cohort, earlier = idle
    state = "frozen" if cohort.is_frozen else "without a gradient"
    if earlier:
        cause = TraceLine("update", "the gradient from this step stays in `.grad`", earlier.site, earlier.step)
    else:
        cause = TraceLine("clear", "`.grad` is set to zeros, not to `None`", cohort.latest.clear)
    lines = [cause, TraceLine("update", "the optimizer moves the tensor all the same", update.site, update.step)]
    if earlier or cohort.latest.is_clear_by_zero_grad:
        advice = f"clear with `{optimizer.name}.zero_grad(set_to_none=True)`: a step skips only a `.grad` of `None`"
    else:
        advice = "freeze with `requires_grad_(False)`, or set `.grad = None`: a step skips only a `.grad` of `None`"
    message = f"the optimizer moves {TENSOR_NAMES}, though {state}"
    fix = None if earlier else fixes.ClearToNone(cohort.latest.clear)
    return Draft(
        update.site,
        message,
        advice,
        update.step,
        lines,
        fix=fix,
        min_count_to_report_at_end=_MIN_COUNT,
        min_count_to_report_live=_MIN_COUNT,
    )

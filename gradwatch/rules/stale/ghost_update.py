"""This module holds the rule `ghost-update`: an optimizer moves a tensor that got no gradient.

It works in two parts. At each step, `applied` notes the *idle* tensors, whose `.grad` is only zeros or a left-over. On
a sampled step, which compares the weights, `checked` then reports those that did move. `rules/engine/runner.py` calls
the methods marked with `@on`. A *draft* is a finding in the making; see `rules/engine/rule.py`. A *cohort* is a set of
leaf tensors with one history; see `ledger/__init__.py`.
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
        """For each line and model, this counts the steps on such a cohort, whether or not they were sampled."""
        self._models = WeakTable[Draft, set[Leaf | None]]()
        """These are the models that each draft is about."""
        self._asked = BoundedDict[int, None](4096)
        """A sampled step has been requested for the cohorts whose first leaves have these ids."""

    @on(Applied, skip_routine=True, unless_nonempty=("_idle",))
    def applied(self, fact: Applied) -> None:
        """Note the step's idle cohorts, and ask for a sampled step when one is idle for the first time."""
        self._idle, update = None, fact.update
        if not fact.step or not (idle := _idle_cohorts(fact)):
            return
        self._idle = update, idle
        self._idle_steps[update.site.file_line, self.ledger.model_id(idle[0].cohort.leaves)].mark_seen(update.step)
        if unasked := [key for cohort, _ in idle if (key := first_leaf(cohort).id) not in self._asked]:
            for key in unasked:
                self._asked[key] = None
            self.ask(Measurement.VALUES, passes=4)

    @on(StepChecked)
    def checked(self, event: StepChecked) -> None:
        """Report the idle tensors that this sampled step has moved, and ask for the size of the move as evidence."""
        if self._idle is None:
            return
        (update, idle), self._idle = self._idle, None
        moved = [entry for entry in idle if not event.moved.isdisjoint(entry.cohort.leaves)]
        if not moved or not (optimizer := update.owner):
            return
        leaves = [leaf for leaf in leaves_in(entry.cohort for entry in moved) if leaf in event.moved]
        draft = self.count_fault(update.site.file_line, leaves, lambda: _draft(moved[0], update, optimizer))
        if len(models := self._models.setdefault(draft, set())) < 256:
            models.add(self.ledger.model_id(leaves))
        if changes := [event.changes[leaf].relative for leaf in leaves if leaf in event.changes]:
            draft.evidence = f"step {update.step} moved them by up to {max(changes):.2%} of their size (from a sample)"
            self.withdraw(Measurement.VALUES, purpose="changes")
        elif not draft.evidence and draft.count < 8:
            self.ask(Measurement.VALUES, leaves[:64], passes=8, purpose="changes")

    def is_standing(self, draft: Draft) -> bool:
        """The finding always stands. Where some of its models' steps were not sampled, mark its count as partial."""
        streaks = [self._idle_steps[draft.site.file_line, model] for model in self._models[draft]]
        has_unsampled_steps = sum(streak.count for streak in streaks) > draft.count
        draft.last_ok_step = min(streak.first_step for streak in streaks) - 1 if has_unsampled_steps else None
        return True


def _idle_cohorts(fact: Applied) -> list[_Idle]:
    """Give the step's idle cohorts. A step on nothing but old gradients is left to `reused-grad`."""
    has_new_gradient = any(cohort.grad.pending for cohort in fact.cohorts)
    idle = []
    for cohort in fact.cohorts:
        grad = cohort.grad
        is_left_over = has_new_gradient and grad.applied_by and grad.applied_by.owner is fact.update.owner
        if not (grad.pending or grad.is_foreign) and (grad.is_zero or cohort.is_frozen or is_left_over):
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
        min_count_to_report_at_end=2,
        min_count_to_report_live=2,
    )

"""This module holds the rule `ghost-update`."""

from __future__ import annotations

import weakref

from gradwatch.ledger.facts import Applied
from gradwatch.ledger.records import Cohort, OptimizerRecord, Update
from gradwatch.ledger.view import LedgerView
from gradwatch.model import events as ev
from gradwatch.model import fixes
from gradwatch.model.requests import Measurement
from gradwatch.model.subjects import Leaf, Line
from gradwatch.rules.common.queries import first_leaf, leaves_in
from gradwatch.rules.engine.rule import TENSORS, Draft, Outbox, Rule, TraceLine, on
from gradwatch.rules.engine.streaks import Streaks


class GhostUpdate(Rule):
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
    setup = """
        - optimizer = …
        + optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
          for step in …
        +     model[0].requires_grad_(step < 2)
    """
    mistake = """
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
        self._idle: tuple[Update, list[tuple[Cohort, Update | None]]] | None = None
        """This holds the running step's cohorts that have no new gradient, each with the update that applied the old
        one."""
        self._idle_steps = Streaks[tuple[Line, Leaf | None]]()
        """For each line and model, this counts the steps on such a cohort, whether or not they were sampled."""
        self._models = weakref.WeakKeyDictionary[Draft, set[Leaf | None]]()
        """These are the models that each draft is about."""
        self._asked: set[int] = set()

    @on(Applied, if_routine=("_idle",))
    def applied(self, fact: Applied) -> None:
        self._idle = None
        if not fact.step or not (unfed := [c for c in fact.cohorts if not c.grad.pending and not c.grad.is_foreign]):
            return
        has_fresh, update = any(cohort.grad.pending for cohort in fact.cohorts), fact.update
        idle = [
            (c, c.grad.applied_by)
            for c in unfed
            if c.grad.is_zero
            or c.is_frozen
            or (has_fresh and c.grad.applied_by and c.grad.applied_by.owner is update.owner)
        ]
        if idle:
            self._idle = update, idle
            self._idle_steps[update.site.place, self.ledger.model_id(idle[0][0].leaves)].mark_seen(update.step)
            if unasked := {first_leaf(cohort).id for cohort, _ in idle} - self._asked:
                self._asked = unasked | self._asked if len(self._asked) < 4096 else unasked
                self.ask(Measurement.VALUES, passes=4)

    @on(ev.StepChecked)
    def checked(self, event: ev.StepChecked) -> None:
        (update, idle), self._idle = self._idle or (None, []), None
        moved = [(cohort, spent) for cohort, spent in idle if not event.moved.isdisjoint(cohort.leaves)]
        if not update or not update.owner or not moved:
            return
        leaves, optimizer = [leaf for leaf in leaves_in(c for c, _ in moved) if leaf in event.moved], update.owner
        draft = self.record(update.site.place, leaves, lambda: _draft(*moved[0], update, optimizer))
        if len(models := self._models.setdefault(draft, set())) < 256:
            models.add(self.ledger.model_id(leaves))
        if changes := [event.changes[leaf].relative for leaf in leaves if leaf in event.changes]:
            draft.evidence = f"step {update.step} moved them by up to {max(changes):.2%} of their size (from a sample)"
            self.withdraw(Measurement.VALUES, purpose="changes")
        elif not draft.evidence and draft.count < 8:
            self.ask(Measurement.VALUES, leaves[:64], passes=8, purpose="changes")

    def is_standing(self, draft: Draft) -> bool:
        """The finding always stands. Where some of its models' steps were not sampled, mark its count as partial."""
        streaks = [self._idle_steps[draft.site.place, model] for model in self._models[draft]]
        has_unsampled_steps = sum(streak.count for streak in streaks) > draft.count
        draft.last_well = min(streak.first_step for streak in streaks) - 1 if has_unsampled_steps else None
        return True


def _draft(cohort: Cohort, spent: Update | None, update: Update, optimizer: OptimizerRecord) -> Draft:
    state = "frozen" if cohort.is_frozen else "without a gradient"
    if spent:
        cause = TraceLine("update", "the gradient from this step stays in `.grad`", spent.site, spent.step)
    else:
        cause = TraceLine("clear", "`.grad` is set to zeros, not to `None`", cohort.latest.clear)
    lines = [cause, TraceLine("update", "the optimizer moves the tensor all the same", update.site, update.step)]
    if spent or cohort.latest.is_clear_by_zero_grad:
        advice = f"clear with `{optimizer.name}.zero_grad(set_to_none=True)`: a step skips only a `.grad` of `None`"
    else:
        advice = "freeze with `requires_grad_(False)`, or set `.grad = None`: a step skips only a `.grad` of `None`"
    message = f"the optimizer moves {TENSORS}, though {state}"
    fix = None if spent else fixes.ClearToNone(cohort.latest.clear)
    return Draft(update.site, message, advice, update.step, lines, fix=fix, least=2, patience=2)

"""This module holds the rule `reused-grad`."""

from __future__ import annotations

from gradwatch.ledger.facts import Applied
from gradwatch.ledger.records import OptimizerRecord, Update
from gradwatch.ledger.view import LedgerView
from gradwatch.model import fixes
from gradwatch.model.labels import counted
from gradwatch.rules.common.queries import leaves_in
from gradwatch.rules.engine.rule import TENSORS, Draft, Outbox, Rule, TraceLine, on


class ReusedGrad(Rule):
    name = "reused-grad"
    group = "Stale"
    severity = "error"
    summary = """
        One gradient was applied twice: two steps on one backward pass, or a tensor that is in two optimizers or is
        listed twice.
    """
    why = """
        `step()` applies whatever `.grad` holds and leaves it there. Nothing records that it has been used, so a
        second step, or a second entry for the same tensor, moves the weights again.
    """
    mistake = """
              optimizer.step()
        +     optimizer.step()
    """
    limits = """
        Steps inside another optimizer's step count as one. Hand-written updates are not counted, since one update may
        take several statements. Two optimizers on one tensor are a warning, as that can be meant.
    """
    evidence = """
        How many times one gradient was applied.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._times = 0, 0
        """This holds the latest pass whose gradient was applied again, and how often."""

    @on(Applied, if_routine=())
    def applied(self, fact: Applied) -> None:
        optimizer, site = fact.update.owner, fact.update.site
        if fact.step is None or optimizer is None:
            return
        if optimizer.repeated and (
            repeated := [
                leaf for leaf in leaves_in(c for c in fact.cohorts if c.grad.pending) if leaf in optimizer.repeated
            ]
        ):
            self.record(("listed", optimizer.made_at), repeated, lambda: _listed_twice(optimizer, fact.update))
        if not (
            spent := [
                (c, c.grad.applied_by)
                for c in fact.cohorts
                if c.grad.applied_by and not (c.grad.pending or c.grad.is_foreign or c.is_frozen)
            ]
        ):
            return
        has_fresh = any(cohort.grad.pending for cohort in fact.cohorts)
        if again := [
            (c, first) for c, first in spent if first.owner and (first.owner is not optimizer or not has_fresh)
        ]:
            draft = self.record(
                site.place, leaves_in(c for c, _ in again), lambda: _stepped_twice(again[0][1], fact.update)
            )
            self._times = self.ledger.backwards, self._times[1] + 1 if self._times[0] == self.ledger.backwards else 2
            draft.evidence = f"the gradient of one backward pass was applied {self._times[1]} times"


def _listed_twice(optimizer: OptimizerRecord, update: Update) -> Draft:
    lines = [
        TraceLine("optimizer", "the optimizer is given the same tensor more than once", optimizer.made_at),
        TraceLine("update", "each entry gets an update of its own", update.site, update.step),
    ]
    message = f"{optimizer.label} lists {TENSORS} twice, so each gradient is applied twice"
    advice = "list each shared tensor once: `nn.ModuleList([…]).parameters()` leaves out repeats"
    evidence = (
        f"{len(optimizer.repeated)} of {counted(len(optimizer.leaves), 'tensor')} had more than one update a step"
    )
    fix = fixes.ListOnce(optimizer.made_at)
    return Draft(optimizer.made_at or update.site, message, advice, update.step, lines, evidence=evidence, fix=fix)


def _stepped_twice(first: Update, second: Update) -> Draft:
    lines = [
        TraceLine("backward", "backward computes the gradient", first.backward, first.step),
        TraceLine("update", "this step applies it", first.site, first.step),
        TraceLine("update", "this step applies it again", second.site, first.step),
    ]
    message = f"one gradient of {TENSORS} is applied by two steps"
    fix = fixes.RemoveSecondStep(second.site, first.site)
    if first.owner is second.owner or not first.owner or not second.owner:
        advice = "remove the second step, or run a new `backward()` before it"
        return Draft(second.site, message, advice, first.step, lines, fix=fix)
    advice = f"keep these tensors in only one of `{first.owner.name}` and `{second.owner.name}`"
    return Draft(second.site, message, advice, first.step, lines, severity="warning", fix=fix)

"""This module holds the rule `reused-grad`: one gradient is applied twice, with no backward pass in between.

That happens where `step()` is called twice, where two optimizers hold a tensor, or where one lists it twice. (If a new
pass is added to the old gradient first, that is `stale-grad`.)

The engine calls the `@on` methods as the program runs. A *draft* is a finding in the making. A *cohort* is the ledger's
record of leaf tensors that share one history. Its *pending* passes are the `backward()` calls whose gradient no update
has applied yet. An update's *owner* is its optimizer, or `None` if the program changed the weights by hand.
"""

from __future__ import annotations

from gradwatch.ledger.facts import Applied
from gradwatch.ledger.records import Cohort, OptimizerRecord, Update
from gradwatch.ledger.view import LedgerView
from gradwatch.model import fixes
from gradwatch.model.labels import counted
from gradwatch.rules.common.queries import leaves_in
from gradwatch.rules.engine.rule import TENSOR_NAMES, Draft, Outbox, Rule, TraceLine, on


class ReusedGrad(Rule):
    """This rule reports steps that apply a gradient which a step has applied already."""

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
    # `gradwatch explain` shows the program in `rules/engine/examples.py` before this diff, and after it.
    wrong_example_diff = """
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
        self._reused_pass = 0
        """This is the number of the latest backward pass whose gradient was applied again."""
        self._times_applied = 0
        """That gradient has been applied this often."""

    @on(Applied, skip_routine=True)
    def applied(self, fact: Applied) -> None:
        """Check an optimizer's step for tensors that it lists twice, and for gradients that were applied before."""
        if fact.step and (optimizer := fact.update.owner):
            self._check_listing(fact, optimizer)
            self._check_second_step(fact, optimizer)

    def _check_listing(self, fact: Applied, optimizer: OptimizerRecord) -> None:
        """Count a step that applies a new gradient to tensors which the optimizer lists more than once."""
        if not optimizer.repeated:
            return
        updated = leaves_in(cohort for cohort in fact.cohorts if cohort.grad.pending)
        if repeated := [leaf for leaf in updated if leaf in optimizer.repeated]:
            self.count_fault(("listed", optimizer.made_at), repeated, lambda: _listed_twice(optimizer, fact.update))

    def _check_second_step(self, fact: Applied, optimizer: OptimizerRecord) -> None:
        """Count a step on gradients that an optimizer has applied already, and that no pass has added to since."""
        has_new_gradient = any(cohort.grad.pending for cohort in fact.cohorts)
        first_updates: dict[Cohort, Update] = {}
        for cohort in fact.cohorts:
            first = cohort.grad.applied_by
            if not first or not first.owner or cohort.is_frozen:
                continue
            if cohort.grad.pending or cohort.grad.is_foreign:  # a pass, or the program itself, has changed it since
                continue
            # An optimizer's own left-over, in a step that has new gradients too, is for `ghost-update`.
            if first.owner is not optimizer or not has_new_gradient:
                first_updates[cohort] = first
        if not first_updates:
            return
        earlier = next(iter(first_updates.values()))
        update = fact.update
        draft = self.count_fault(
            update.site.file_line, leaves_in(first_updates), lambda: _stepped_twice(earlier, update)
        )
        self._times_applied = self._times_applied + 1 if self._reused_pass == self.ledger.backwards else 2
        self._reused_pass = self.ledger.backwards
        draft.evidence = f"the gradient of one backward pass was applied {self._times_applied} times"


def _listed_twice(optimizer: OptimizerRecord, update: Update) -> Draft:
    """Describe an optimizer that has a tensor in its parameter groups more than once."""
    lines = [
        TraceLine("optimizer", "the optimizer is given the same tensor more than once", optimizer.made_at),
        TraceLine("update", "each entry gets an update of its own", update.site, update.step),
    ]
    message = f"{optimizer.label} lists {TENSOR_NAMES} twice, so each gradient is applied twice"
    advice = "list each shared tensor once: `nn.ModuleList([…]).parameters()` leaves out repeats"
    evidence = (
        f"{len(optimizer.repeated)} of {counted(len(optimizer.leaves), 'tensor')} had more than one update a step"
    )
    fix = fixes.ListOnce(optimizer.made_at)
    return Draft(optimizer.made_at or update.site, message, advice, update.step, lines, evidence=evidence, fix=fix)


def _stepped_twice(first: Update, second: Update) -> Draft:
    """Describe two steps on one gradient. By two optimizers it is only a warning, since that can be meant."""
    lines = [
        TraceLine("backward", "backward computes the gradient", first.backward, first.step),
        TraceLine("update", "this step applies it", first.site, first.step),
        TraceLine("update", "this step applies it again", second.site, first.step),
    ]
    message = f"one gradient of {TENSOR_NAMES} is applied by two steps"
    fix = fixes.RemoveSecondStep(second.site, first.site)
    if first.owner is second.owner or not first.owner or not second.owner:
        advice = "remove the second step, or run a new `backward()` before it"
        return Draft(second.site, message, advice, first.step, lines, fix=fix)
    advice = f"keep these tensors in only one of `{first.owner.name}` and `{second.owner.name}`"
    return Draft(second.site, message, advice, first.step, lines, severity="warning", fix=fix)

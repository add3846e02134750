"""This module holds the rule `stale-grad`."""

from __future__ import annotations

from dataclasses import replace

from gradwatch.ledger.facts import Applied, FirstRead
from gradwatch.ledger.records import Cohort, Update
from gradwatch.model import fixes
from gradwatch.model.subjects import Site
from gradwatch.model.values import Value
from gradwatch.rules.common import contamination
from gradwatch.rules.common.queries import first_leaf, leaves_in
from gradwatch.rules.engine.rule import TENSORS, Draft, Rule, TraceLine, on


class StaleGrad(Rule):
    name = "stale-grad"
    group = "Stale"
    severity = "error"
    summary = """
        `.grad` was not cleared after an update, so the next backward pass added to it and the next update applied
        both.
    """
    why = """
        `backward()` adds to `.grad`, so that several batches or losses can be summed. Neither `backward()` nor
        `step()` ever empties it. Without a clear, update 10 applies the sum of the gradients of steps 1 to 10.
    """
    mistake = """
        -     optimizer.zero_grad()
    """
    limits = """
        A gradient that the program changes in place after the update, as in `p.grad.mul_(0.9)`, is taken to be kept
        on purpose.
    """
    evidence = """
        The size of the applied gradient against that of the step's own, and the angle between them.
    """

    @on(Applied, if_routine=())
    def applied(self, fact: Applied) -> None:
        # A move by hand before a step is a perturbation, so both updates must be steps, or both by hand.
        if stale := [
            c
            for c in fact.cohorts
            if c.grad.applied_by and c.grad.pending and c.grad.applied_by.is_step == fact.update.is_step
        ]:
            draft = self._record(stale, fact.update)
            if isinstance(fix := draft.fix, fixes.AddClear) and fact.update.site not in (
                fix.update,
                *fix.other_updates,
            ):
                draft.fix = replace(fix, other_updates=(*fix.other_updates[:7], fact.update.site))
            subject = f"the gradient applied at step {fact.update.step}"
            contamination.measure(self, draft, stale, subject, "that step's own", lambda _: True)

    @on(FirstRead)
    def read(self, fact: FirstRead) -> None:
        # The line that made the last hand-written update is about to make the next.
        cohort, spent = fact.cohort, fact.cohort.grad.applied_by
        if spent and spent.owner is None and spent.site == fact.site and cohort.grad.pending:
            self._record([cohort], Update(None, fact.site, cohort.step + 1))

    def _record(self, stale: list[Cohort], update: Update) -> Draft:
        return self.record(stale[0].grad.pending[-1].site.place, leaves_in(stale), lambda: self._draft(stale, update))

    def _draft(self, stale: list[Cohort], update: Update) -> Draft:
        first = stale[0]
        spent, backward = first.grad.applied_by or update, first.grad.pending[-1]
        near_miss = self._clear_of_siblings(stale, update)
        clear = f"{update.owner.name}.zero_grad()" if update.owner else f"{first_leaf(first).name}.grad = None"
        if near_miss:
            advice = f"clear everything that is updated: use `{clear}`"
        elif update.owner:
            advice = f"call `{clear}` between `step()` and the next `backward()`"
        else:
            advice = f"clear each gradient after its update: `{clear}`"
        lines = [
            TraceLine("update", "applies the gradient", None if spent.site == update.site else spent.site, spent.step),
            TraceLine("clear", f"this clear misses {TENSORS}", near_miss, backward.step),
            TraceLine("backward", "adds to the gradient of the step before", backward.site, backward.step),
            TraceLine("update", "applies both", update.site, update.step),
        ]
        message = f"the gradient of {TENSORS} is applied again"
        values = [Value("backward passes since the last clear", str(first.grad.depth))]
        fix: fixes.Fix = fixes.ClearByHand(backward.site, update.site)
        if update.owner:
            fix = fixes.AddClear(backward.site, update.site, spent.site, near_miss)
        return Draft(near_miss or backward.site, message, advice, update.step, lines, values=values, fix=fix)

    def _clear_of_siblings(self, stale: list[Cohort], update: Update) -> Site | None:
        """Give the site where the rest of what the same update applies was cleared."""
        spent, since = stale[0].grad.applied_by, stale[0].grad.pending[0].number - 1
        for other in self.ledger.cohorts():
            is_sibling = spent and update.owner and other.latest.update is spent
            if is_sibling and other.latest.clear and other.latest.clear.line and other.latest.clear_after_pass >= since:
                return other.latest.clear
        return None

"""This module holds the rule `stale-grad`, which finds a forgotten `zero_grad()`.

A gradient is *stale* if an update has applied it, nothing has cleared it, and another backward pass has added to it.
The rule reports the next update of the same kind: `optimizer.step()` after a step, or an update by hand after one by
hand. Gradient accumulation is not stale, since nothing has applied the sum yet.

The engine calls the `@on` methods as the program runs. A *draft* is a finding in the making. A *cohort* is the ledger's
record of leaf tensors that share one history. Its *pending* passes are the `backward()` calls whose gradient no update
has applied yet. An update's *owner* is its optimizer, or `None` if the program changed the weights by hand. A `fix` is
the patch that `gradwatch fix` offers.
"""

from __future__ import annotations

from dataclasses import replace

from gradwatch.ledger.facts import Applied, FirstRead
from gradwatch.ledger.records import Cohort, Update
from gradwatch.model import fixes
from gradwatch.model.subjects import Site
from gradwatch.model.values import Value
from gradwatch.rules.common import contamination
from gradwatch.rules.common.queries import first_leaf, leaves_in
from gradwatch.rules.engine.rule import TENSOR_NAMES, Draft, Rule, TraceLine, on

_MOST_OTHER_UPDATES = 8
"""The patch clears after the steps of at most this many further optimizers."""


class StaleGrad(Rule):
    """This rule reports an update that applies a new gradient together with one that was applied before."""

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
    # `gradwatch explain` shows the program in `rules/engine/examples.py` before this diff, and after it.
    wrong_example_diff = """
        -     optimizer.zero_grad()
    """
    limits = """
        A gradient that the program changes in place after the update, as in `p.grad.mul_(0.9)`, is taken to be kept
        on purpose.
    """
    evidence = """
        The size of the applied gradient against that of the step's own, and the angle between them.
    """

    @on(Applied, skip_routine=True)
    def applied(self, fact: Applied) -> None:
        """Count an update of stale gradients, and have its harm measured."""
        update = fact.update
        if not (stale := [cohort for cohort in fact.cohorts if _is_stale(cohort, update)]):
            return
        draft = self._count_stale(stale, update)
        # Several optimizers may apply the same line's gradient, and the patch has to clear them all.
        fix = draft.fix
        if isinstance(fix, fixes.AddClear) and update.site not in (fix.update, *fix.other_updates):
            draft.fix = replace(fix, other_updates=(*fix.other_updates[: _MOST_OTHER_UPDATES - 1], update.site))
        subject = f"the gradient applied at step {update.step}"
        contamination.measure(self, draft, stale, subject, "that step's own", is_meant=lambda _: True)

    @on(FirstRead)
    def read(self, fact: FirstRead) -> None:
        """Count a stale update by hand at its read of `.grad`, which is on the line that made the last update.

        The change of the weights that makes it an update is seen only later.
        """
        cohort = fact.cohort
        earlier = cohort.grad.applied_by
        if earlier and earlier.owner is None and earlier.site == fact.site and cohort.grad.pending:
            self._count_stale([cohort], Update(owner=None, site=fact.site, step=cohort.step + 1))

    def _count_stale(self, stale: list[Cohort], update: Update) -> Draft:
        """Count the update under the line of the `backward()` that added to the stale gradient, and return its
        draft."""
        return self.count_fault(
            stale[0].grad.pending[-1].site.file_line, leaves_in(stale), lambda: self._draft(stale, update)
        )

    def _draft(self, stale: list[Cohort], update: Update) -> Draft:
        """Describe the fault. Blame a clear that misses these tensors, if there is one, and otherwise `backward()`."""
        first = stale[0]
        earlier = first.grad.applied_by or update
        backward = first.grad.pending[-1]
        partial_clear = self._clear_of_siblings(stale, update)
        clear = f"{update.owner.name}.zero_grad()" if update.owner else f"{first_leaf(first).name}.grad = None"
        if partial_clear:
            advice = f"clear everything that is updated: use `{clear}`"
        elif update.owner:
            advice = f"call `{clear}` between `step()` and the next `backward()`"
        else:
            advice = f"clear each gradient after its update: `{clear}`"
        earlier_site = None if earlier.site == update.site else earlier.site
        lines = [
            TraceLine("update", "applies the gradient", earlier_site, earlier.step),
            TraceLine("clear", f"this clear misses {TENSOR_NAMES}", partial_clear, backward.step),
            TraceLine("backward", "adds to the gradient of the step before", backward.site, backward.step),
            TraceLine("update", "applies both", update.site, update.step),
        ]
        message = f"the gradient of {TENSOR_NAMES} is applied again"
        values = [Value("backward passes since the last clear", str(first.grad.depth))]
        fix: fixes.Fix = fixes.ClearByHand(backward.site, update.site)
        if update.owner:
            fix = fixes.AddClear(backward.site, update.site, earlier.site, partial_clear)
        return Draft(partial_clear or backward.site, message, advice, update.step, lines, values=values, fix=fix)

    def _clear_of_siblings(self, stale: list[Cohort], update: Update) -> Site | None:
        """Find a clear that reached the other tensors of the same optimizer's last step, but not the stale ones."""
        earlier = stale[0].grad.applied_by
        if not earlier or not update.owner:
            return None
        previous_pass = stale[0].grad.pending[0].number - 1
        for other in self.ledger.cohorts():
            latest = other.latest
            is_cleared_since = latest.clear and latest.clear.line and latest.clear_after_pass >= previous_pass
            if latest.update is earlier and is_cleared_since:
                return latest.clear
        return None


def _is_stale(cohort: Cohort, update: Update) -> bool:
    """Return whether the update applies a new pass on top of a gradient that an update of its own kind has applied.

    A move by hand before an optimizer's step is a perturbation, as in SAM, and uses nothing up.
    """
    earlier = cohort.grad.applied_by
    return earlier is not None and bool(cohort.grad.pending) and earlier.is_step == update.is_step

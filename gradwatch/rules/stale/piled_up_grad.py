"""This module holds the rule `piled-up-grad`: the program reads a `.grad` that holds the sum of several passes.

It fires where a gradient is read, added to by another `backward()` with no clear in between, and read again. That is
harmless logging if an update later applies the sum, so the finding is withdrawn once any update uses that `backward()`
line. While the run goes on, it is shown only after `PROVISIONAL_AFTER` such reads, or once the sum is gone.

The engine calls the `@on` methods as the program runs. A *draft* is a finding in the making. A *cohort* is the ledger's
record of leaf tensors that share one history. Its *pending* passes are the `backward()` calls whose gradient no update
has applied yet. A pass's `source` sums up its `backward()` line, and `source.update` is the latest update that applied
that line's gradient.
"""

from __future__ import annotations

from gradwatch.ledger.facts import FirstRead
from gradwatch.ledger.records import BackwardSite, Cohort, Pass
from gradwatch.ledger.view import LedgerView
from gradwatch.model import events as ev
from gradwatch.model import fixes
from gradwatch.model.labels import summarise
from gradwatch.model.subjects import Site
from gradwatch.model.values import Value
from gradwatch.rules.common import contamination
from gradwatch.rules.common.queries import first_leaf
from gradwatch.rules.engine.rule import PROVISIONAL_AFTER, TENSOR_NAMES, Draft, Outbox, Rule, TraceLine, on


class PiledUpGrad(Rule):
    """This rule reports reads of a summed gradient in code that never updates, such as a saliency map."""

    name = "piled-up-grad"
    group = "Stale"
    severity = "warning"
    summary = """
        With no update at all, repeated backward passes added into one `.grad` that the program reads as if it were
        fresh.
    """
    why = """
        `backward()` adds to `.grad` and never replaces it. A second saliency map, Jacobian row or run of a notebook
        cell therefore shows the sum of all the gradients so far.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
        - optimizer = …
        -     optimizer.zero_grad()
        +     model.zero_grad()
        -     optimizer.step()
        +     print(model[2].bias.grad)
    """
    wrong_example_diff = """
        -     model.zero_grad()
    """
    limits = """
        Reading between the passes of a sum that an update later applies is taken for logging. So while a run goes on,
        the finding waits until the gradient is cleared.
    """
    evidence = """
        The size of the value read against that of the latest pass's own gradient, and the angle between them.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._sources: dict[Draft, BackwardSite] = {}
        """This holds the `backward()` call behind each draft."""

    @on(FirstRead)
    def read(self, fact: FirstRead) -> None:
        """Count a read that follows an earlier read and a new pass, with no clear or update in between."""
        cohort = fact.cohort
        if not cohort.grad.read_before or not cohort.grad.pending:
            return
        backward = cohort.grad.pending[-1]
        if backward.source.update:
            return
        draft = self.count_fault(
            backward.site.file_line, cohort.leaves, lambda: self._draft(cohort, backward, fact.site)
        )
        if backward.site.file_line in self.drafts:  # a rule keeps only so many drafts
            self._sources[draft] = backward.source
        subject = f"the gradient of {summarise([leaf.name for leaf in cohort.leaves])} that was read"
        contamination.measure(self, draft, [cohort], subject, "the latest pass's own", lambda other: other is backward)

    @on(ev.GradCleared, ev.LeavesDied, skip_routine=True, unless_nonempty=("_sources",))
    def sum_discarded(self, event: ev.GradCleared | ev.LeavesDied) -> None:
        """Show a draft at once when its sum is cleared or freed and no optimizer holds it: no update can come now.

        This is called only while `_sources` is non-empty.
        """
        for draft, source in self._sources.items():
            if draft.min_count_to_report_live > 1 and not source.update:
                cohorts = self.ledger.cohorts_of(leaf for leaf in event.leaves if leaf in draft.leaves)
                if any(not cohort.optimizers for cohort in cohorts):
                    draft.min_count_to_report_live = 1
                    self.outbox.should_publish = True

    def is_standing(self, draft: Draft) -> bool:
        """Keep the finding only as long as no update has applied that line's gradient."""
        return self._sources[draft].update is None

    def _draft(self, cohort: Cohort, backward: Pass, read_at: Site) -> Draft:
        """Describe the two reads and the pass between them. It is held back, since an update may yet come."""
        clear = f"{first_leaf(cohort).name}.grad = None"
        lines = [
            TraceLine("read", "the gradient is read", cohort.grad.read_before),
            TraceLine("backward", "backward adds to it, with no clear in between", backward.site),
            TraceLine("read", "the sum is read", read_at),
        ]
        message = f"the gradient of {TENSOR_NAMES} adds up over backward passes, but is read as if it were fresh"
        how = "call `zero_grad()` on the model" if first_leaf(cohort).is_attribute else f"set `{clear}`"
        advice = f"{how} before each `backward()`, or use `torch.autograd.grad`, which adds to nothing"
        values = [Value("backward passes since the last clear", str(cohort.grad.depth))]
        fix = fixes.ClearBetweenReads(backward.site, cohort.grad.read_before, read_at)
        return Draft(
            backward.site,
            message,
            advice,
            backward.step,
            lines,
            values=values,
            fix=fix,
            min_count_to_report_live=PROVISIONAL_AFTER,
        )

"""This module holds the rule `constant-term`: a term of the loss has lost its graph, so it trains nothing.

When a loss gains a term without a gradient, the observer records the operations of the next forward passes as a
*trace*, and the engine calls `analyse` with it. `find_terms.py` finds out whether the term came from trained tensors
through a *cut*, such as `item()` or `detach()`. This module makes a *draft*, a finding in the making, for each such
line.

A *cohort* is the ledger's record of parameters that share one history. It has a `streak` while its optimizer keeps
stepping and no gradient reaches it.
"""

from __future__ import annotations

from gradwatch.model import fixes
from gradwatch.model.trace import ForwardTrace, Purpose
from gradwatch.rules.common.cuts import describe_cut, mend_cut
from gradwatch.rules.common.queries import leaves_in
from gradwatch.rules.engine.rule import PROVISIONAL_AFTER, TENSOR_NAMES, Draft, Rule, TraceLine, on
from gradwatch.rules.subtle.find_terms import CutTerm, find_terms

_COMPUTE_AGAIN = "run the network that this loss trains again, and detach its input instead of its output"


class ConstantTerm(Rule):
    """This rule reports each line that cuts a term of the loss off."""

    name = "constant-term"
    group = "Subtle"
    severity = "warning"
    summary = """
        A term that is added to the loss was computed from trainable tensors and then cut off, so it trains nothing.
    """
    why = """
        The gradient of a constant is zero. A penalty that has passed through `item()`, `detach()`, `argmax` or
        `autograd.grad` without `create_graph=True` still shows in the logged loss, while the weights never feel it.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
        -     loss = …
        +     penalty = model[0].weight.abs().sum()
        +     loss = nn.functional.mse_loss(model(x), y) + 0.1 * penalty
    """
    wrong_example_diff = """
        -     penalty = …
        +     penalty = model[0].weight.abs().sum().item()
    """
    limits = """
        It looks at the first passes from each `backward()`, and again when a term joins later, but not under
        `torch.compile`. A Python number carries no trace, so its line may be inferred. Targets, baselines, weights and
        straight-through estimates stay silent.
    """
    evidence = """
        None: the term has no gradient that could be measured.
    """

    @on(ForwardTrace)
    def analyse(self, trace: ForwardTrace) -> None:
        if trace.purpose is Purpose.TERMS:
            without_gradient = leaves_in(
                cohort for cohort in self.ledger.cohorts() if cohort.streak and not cohort.is_frozen
            )
            for term in find_terms(trace, without_gradient):
                self._report(term)

    def _report(self, term: CutTerm) -> None:
        """Count a term. It gets a patch only if it has one cut, and its graph has not been freed by another loss."""
        backward = term.backward
        step = self.ledger.step_of_running_pass(backward.number, backward.leaves) or backward.moment.step
        reason = describe_cut(term.cut.operation)
        lines = [
            TraceLine("cut", reason, term.cut.site, is_inferred=term.cut.is_inferred),
            TraceLine("added", "the result is added to the loss", term.added_at),
            TraceLine("backward", "backward treats it as a constant", term.backward.site, step),
        ]
        message = f"a term of the loss is computed from {TENSOR_NAMES}, but trains nothing: {reason}"
        can_be_patched = term.is_only_cut and not term.is_freed
        draft = Draft(
            term.cut.site,
            message,
            _COMPUTE_AGAIN if term.is_freed else mend_cut(term.cut.operation),
            step,
            lines,
            last_ok_step=term.first_step - 1,
            fix=fixes.RemoveCut(term.cut.site, term.cut.operation) if can_be_patched else None,
        )
        if any(cohort.streak for cohort in self.ledger.cohorts_of(term.leaves)):
            draft.min_count_to_report_live = PROVISIONAL_AFTER  # `missing-grad` is about to account for it
        self.count_fault(term.cut.site.file_line, term.leaves, lambda: draft, moment=term.backward.number)

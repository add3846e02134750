"""This module holds the rule `non-leaf-param`: what the program takes for a weight is the result of an operation on it.

An example is `nn.Parameter(...).to(device)`. Either that does visible harm, as when the program gives the result to an
optimizer, and the observer sends `NonLeafUsed`. Or it goes unnoticed, and the real leaf gets gradients that nothing
applies. It is then *unclaimed*, and its `derived` names the operation.

The engine calls the `@on` methods as the program runs, and `verdicts` each time that it collects findings. A *draft* is
a finding in the making. A *cohort* is the ledger's record of leaf tensors that share one history. A pass's `source`
sums up its `backward()` line, and `source.update` is the latest update that applied that line's gradient.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradwatch.blame import source
from gradwatch.model import fixes
from gradwatch.model.probe_events import NonLeafUsed
from gradwatch.model.subjects import NOWHERE, Origin, Site
from gradwatch.rules.common.queries import Unclaimed, looks_like_a_weight, unclaimed, unmoved
from gradwatch.rules.engine.rule import TENSOR_NAMES, Draft, Rule, TraceLine, on

_MIN_PASSES_AT_END = 2
_MIN_PASSES_LIVE = 8
"""An unclaimed leaf is reported after this many backward passes: at the end of the run, and while it goes on."""
_IN_WORDS = {"ToCopy": "`.to(…)`", "Mul": "factor", "Div": "divisor", "View": "`.view(…)`"}
"""This gives the advice's words for the names of some autograd nodes."""


class NonLeafParam(Rule):
    """This rule reports each line whose result is used as if it were a trainable leaf."""

    name = "non-leaf-param"
    group = "Lost"
    severity = "error"
    summary = """
        The tensor that is meant to be trained is the result of an operation (`.to()`, `* 0.01`, `.view()`), so its
        `.grad` stays `None`.
    """
    why = """
        Only leaves keep a gradient. An operation on a leaf gives a new tensor that merely passes gradient back to it.
        If only that result has a name, the real leaf is out of reach: a module does not register it, and no update
        finds it.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
        - model = …
        + w = (torch.randn(4, 1) * 0.01).requires_grad_()
        - optimizer = …
        + optimizer = torch.optim.SGD([w], lr=0.1)
        -     loss = …
        +     loss = nn.functional.mse_loss(x @ w, y)
    """
    wrong_example_diff = """
        - w = …
        + w = torch.randn(4, 1, requires_grad=True) * 0.01
    """
    limits = """
        The result must be a few operations from one leaf that has no name of its own. `.to(device)` makes no copy where
        the tensor is already there, so the same code may be sound on the CPU.
    """
    evidence = """
        The share of the weights that got no update, and for how many steps. Where PyTorch raises at once, there is
        nothing to measure.
    """

    @on(NonLeafUsed)
    def used(self, event: NonLeafUsed) -> None:
        """Count a use of such a result in place of the leaf."""
        leaves = [event.leaf] if event.leaf else []

        def make_draft() -> Draft:
            step = self.ledger.step_of_running_pass(self.ledger.backwards, leaves) or self.ledger.step
            new_draft = _draft(event.origin, TraceLine("harm", event.harm, event.harm_site), step)
            if not event.leaf:  # the real leaf is not known, so name the variable
                new_draft.names = (event.name,)
            return new_draft

        draft = self.count_fault(event.origin.site.file_line, leaves, make_draft)
        if event.leaf and self.ledger.updates:
            draft.evidence = unmoved(leaves, self.ledger, self.ledger.updates)

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        """Report the leaves that are hidden behind an operation, and stay as they are while the rest trains."""
        reported = {leaf for draft in self.drafts.values() for leaf in draft.leaves}
        by_origin: dict[Origin, list[Unclaimed]] = {}
        for entry in unclaimed(self.ledger):
            leaf = entry.leaf
            if leaf.derived and leaf not in reported and looks_like_a_weight(leaf, entry.backward):
                without_callers = leaf.derived._replace(site=Site(*leaf.derived.site.file_line))
                by_origin.setdefault(without_callers, []).append(entry)
        for origin, hidden in by_origin.items():
            _, cohort, backward = hidden[0]
            if update := backward.source.update:
                harm = TraceLine("backward", "its gradient goes on to a leaf that nothing updates", backward.site)
                draft = _draft(origin, harm, cohort.first_step)
                draft.leaves = dict.fromkeys(entry.leaf for entry in hidden)
                draft.evidence = unmoved(draft.leaves, self.ledger, update.step - cohort.first_step + 1)
                draft.count = cohort.counts.backwards
                draft.min_count_to_report_at_end = _MIN_PASSES_AT_END
                draft.min_count_to_report_live = _MIN_PASSES_LIVE
                yield draft


def _draft(origin: Origin, harm: TraceLine, step: int) -> Draft:
    """Describe the operation that hides a leaf. `harm` is the line at which that shows."""
    what = _IN_WORDS.get(origin.operation, "operation")
    if "Parameter" in source.text(*origin.site.file_line):
        advice = f"move the {what} inside `nn.Parameter(…)`, so that the parameter is made last"
    else:
        advice = f"apply the {what} first, to a plain tensor, and call `.requires_grad_()` on the result"
    lines = [TraceLine("made", f"`{origin.operation}` makes a new tensor from the leaf", origin.site), harm]
    message = f"{TENSOR_NAMES} is the result of an operation, not a leaf, so it is never trained"
    fix = fixes.MakeLeafLast(origin.site)
    return Draft(origin.site if origin.site.line else harm.site or NOWHERE, message, advice, step, lines, fix=fix)

"""This module holds the rule `non-leaf-param`."""

from __future__ import annotations

from collections.abc import Iterator

from gradwatch.blame import source
from gradwatch.model import events as ev
from gradwatch.model import fixes
from gradwatch.model.subjects import NOWHERE, Origin, Site
from gradwatch.rules.common.queries import grouped, looks_like_a_weight, unclaimed, unmoved
from gradwatch.rules.engine.rule import TENSORS, Draft, Rule, TraceLine, on


class NonLeafParam(Rule):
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
    setup = """
        - model = …
        + w = (torch.randn(4, 1) * 0.01).requires_grad_()
        - optimizer = …
        + optimizer = torch.optim.SGD([w], lr=0.1)
        -     loss = …
        +     loss = nn.functional.mse_loss(x @ w, y)
    """
    mistake = """
        - w = …
        + w = torch.randn(4, 1, requires_grad=True) * 0.01
    """
    limits = """
        The result must be at most four operations from one leaf that has no name of its own. `.to(device)` makes no
        copy where the tensor is already there, so the same code may be sound on the CPU.
    """
    evidence = """
        The share of the weights that got no update, and for how many steps. Where PyTorch raises at once, there is
        nothing to measure.
    """

    @on(ev.NonLeafUsed)
    def used(self, event: ev.NonLeafUsed) -> None:
        def draft() -> Draft:
            made = _draft(event.origin, TraceLine("harm", event.harm, event.harm_site), self.ledger.step)
            made.names = () if event.leaf else (event.name,)
            return made

        found = self.record(event.origin.site.place, [event.leaf] if event.leaf else [], draft)
        if event.leaf and self.ledger.updates:
            found.evidence = unmoved([event.leaf], self.ledger, self.ledger.updates)

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        reported = {leaf for draft in self.incidents.values() for leaf in draft.leaves}
        hidden = (
            (unclaimed_leaf, unclaimed_leaf.leaf.derived._replace(site=Site(*unclaimed_leaf.leaf.derived.site.place)))
            for unclaimed_leaf in unclaimed(self.ledger)
            if unclaimed_leaf.leaf.derived
            and unclaimed_leaf.leaf not in reported
            and looks_like_a_weight(unclaimed_leaf.leaf, unclaimed_leaf.backward)
        )
        for origin, found in grouped(hidden, lambda pair: pair[1]).items():
            _, cohort, backward = found[0][0]
            if update := backward.source.update:
                harm = TraceLine("backward", "its gradient goes on to a leaf that nothing updates", backward.site)
                draft = _draft(origin, harm, cohort.first_step)
                draft.leaves, draft.count = (
                    dict.fromkeys(unclaimed_leaf.leaf for unclaimed_leaf, _ in found),
                    cohort.counts.backwards,
                )
                draft.evidence = unmoved(draft.leaves, self.ledger, update.step - cohort.first_step + 1)
                draft.least, draft.patience = 2, 8
                yield draft


def _draft(origin: Origin, harm: TraceLine, step: int) -> Draft:
    what = {"ToCopy": "`.to(…)`", "Mul": "factor", "Div": "divisor", "View": "`.view(…)`"}.get(
        origin.operation, "operation"
    )
    if "Parameter" in source.text(*origin.site.place):
        advice = f"move the {what} inside `nn.Parameter(…)`, so that the parameter is made last"
    else:
        advice = f"apply the {what} first, to a plain tensor, and call `.requires_grad_()` on the result"
    lines = [TraceLine("made", f"`{origin.operation}` makes a new tensor from the leaf", origin.site), harm]
    message = f"{TENSORS} is the result of an operation, not a leaf, so it is never trained"
    fix = fixes.MakeLeafLast(origin.site)
    return Draft(origin.site if origin.site.line else harm.site or NOWHERE, message, advice, step, lines, fix=fix)

"""This module holds the rule `nonfinite-grad`: an update applies a gradient that is NaN or infinite.

The observer checks every update, and searches for the operation at fault. This rule only groups its `NonfiniteUpdate`
events into findings, and words them. `rules/engine/runner.py` calls the methods marked with `@on`. A *draft* is a
finding in the making; see `rules/engine/rule.py`.
"""

from __future__ import annotations

from collections.abc import Hashable

from gradwatch.model import events as ev
from gradwatch.rules.common import nonfinite
from gradwatch.rules.common.queries import percent
from gradwatch.rules.engine.rule import TENSORS, Draft, Rule, TraceLine, on

_FROM_FINITE_VALUES = ("forward", "backward", "overflow", "empty")
"""With these kinds of cause, an operation makes a NaN of its own, and does not just pass one on. "empty" stands for the
mean of no elements."""


class NonfiniteGrad(Rule):
    """This rule gives one finding for each source of NaN, however many models that spreads to."""

    name = "nonfinite-grad"
    group = "Corrupt"
    severity = "error"
    summary = """
        A NaN or infinite gradient was applied.
    """
    why = """
        A finite loss can have an infinite slope, as `sqrt` has at zero. And backward multiplies through branches that
        `torch.where` did not select, so an infinity there becomes NaN. One step with such a gradient makes the
        weights NaN for good.
    """
    setup = """
        -     loss = …
        +     squared = (model(x) - model(x)).square().sum()
        +     loss = (squared + 1e-9).sqrt()
    """
    mistake = """
        -     loss = …
        +     loss = squared.sqrt()
    """
    limits = """
        Every element of every update is checked, and steps that a `GradScaler` or the program skips are fine. On an
        accelerator the answer comes a step or so later, and the operation may then be inferred. A model that only
        caught the NaN from another gets no finding of its own.
    """
    evidence = """
        The share of the gradient's elements that were NaN or infinite.
    """

    @on(ev.NonfiniteUpdate)
    def applied(self, event: ev.NonfiniteUpdate) -> None:
        """Count the update, unless it is the first one sent again with the line of its cause."""
        first = self.drafts.get(key := self._key(event))
        if first and first.first_step == event.step and event.origin and first.site == event.backward:
            fresh = self._draft(event)
            first.site, first.lines = fresh.site, fresh.lines
        else:
            self.record(key, event.leaves, lambda: self._draft(event), moment=event.step)

    def _key(self, event: ev.NonfiniteUpdate) -> Hashable:
        """Give the key of the draft that the update belongs to, where `None` is that of the run's first NaN.

        NaN spreads to all that a model feeds, so another model gets a draft of its own only if it made its own NaN.
        """
        if not self.drafts:
            return None
        model = self.ledger.trained_with(event.leaves).union(event.leaves)
        for key, draft in self.drafts.items():
            if not model.isdisjoint(draft.leaves):
                return key
        cause = event.origin
        if cause and cause.is_certain and cause.phase in _FROM_FINITE_VALUES:
            return cause.origin.operation, cause.backward.file_line
        return None

    def _draft(self, event: ev.NonfiniteUpdate) -> Draft:
        """Describe the first such update. It blames the operation if its line is known, and otherwise `backward()`."""
        step, cause = event.step, event.origin
        advice = "lower the learning rate" if self.ledger.clips else "lower the learning rate or clip the gradient"
        advice += ", and skip the step when it is not finite"
        backward_text = "`.grad` is not finite after this pass; the operation at fault is not known"
        lines, values = [], []
        if cause:
            lines = [made := nonfinite.made(cause, step)]
            has_line = bool(cause.origin.site.line)
            backward_text = "backward carries that into `.grad`" if has_line else f"{made.text}; its line is not known"
            advice, values = nonfinite.advice(cause, advice), nonfinite.values(cause)
        lines += [
            TraceLine("backward", backward_text, event.backward, step),
            TraceLine("update", "the update applies it", event.site, step),
        ]
        site = next((line.site for line in lines if line.site and line.site.line), event.site)
        share = event.share and f"{percent(event.share)} of the gradient's elements were NaN or infinite at step {step}"
        message = f"a NaN or infinite gradient is applied to {TENSORS}"
        return Draft(site, message, advice, step, lines, values=values, evidence=share or None)

"""This module holds the rule `scaled-grad`: a clip or a step uses a gradient that a `GradScaler` has not yet unscaled.

The ledger knows which gradients still carry the scale, from `scaler.scale(loss).backward()` until `unscale_`. A clip or
an update of such a gradient is never *routine*, so `skip_routine` misses none.

The engine calls the `@on` methods as the program runs. A *draft* is a finding in the making. A *cohort* is the ledger's
record of leaf tensors that share one history. Its *pending* passes are the `backward()` calls whose gradient no update
has applied yet. An update's *owner* is its optimizer.
"""

from __future__ import annotations

import math

from gradwatch.ledger.facts import Applied, Clipped
from gradwatch.ledger.records import Cohort
from gradwatch.model import fixes
from gradwatch.model.subjects import NOWHERE
from gradwatch.rules.common.queries import leaves_in
from gradwatch.rules.engine.rule import TENSOR_NAMES, Draft, Rule, TraceLine, on

_ALLOWS_FOR_SCALE = 20
"""A clip's limit of at least the scale divided by this is taken to have been multiplied by the scale on purpose."""


class ScaledGrad(Rule):
    """This rule reports each line that clips or applies a gradient that is still scaled."""

    name = "scaled-grad"
    group = "Corrupt"
    severity = "error"
    summary = """
        Gradients were clipped or applied while they were still multiplied by a `GradScaler`'s scale.
    """
    why = """
        `scaler.scale(loss).backward()` leaves gradients that are tens of thousands of times too large. Only
        `scaler.unscale_` or `scaler.step` divides that out. A clip before then shrinks the true gradient to almost
        nothing, and a plain `optimizer.step()` applies it at full size.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
          optimizer = …
        + scaler = torch.amp.GradScaler("cpu")
        -     loss.backward()
        -     optimizer.step()
        +     scaler.scale(loss).backward()
        +     scaler.unscale_(optimizer)
        +     nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        +     scaler.step(optimizer)
        +     scaler.update()
    """
    wrong_example_diff = """
        -     scaler.unscale_(optimizer)
    """
    limits = """
        A clip whose limit is about as large as the scale is taken to allow for it. Loss scaling by hand is not
        followed.
    """
    evidence = """
        The norm that the clip saw and the limit that it really imposed, or the norm that was applied.
    """

    @on(Clipped, skip_routine=True)
    def clipped(self, fact: Clipped) -> None:
        """Count a clip of scaled gradients, unless its limit is unknown or so high that it allows for the scale.

        Where the scale was not read, count it only on a line that has a draft already.
        """
        event = fact.clip
        scaled = [cohort for cohort in fact.cohorts if cohort.grad.is_scaled and cohort.grad.pending]
        limit, scale = event.limit, event.scale
        if not scaled or limit is None:
            return
        is_fault = limit * _ALLOWS_FOR_SCALE < scale if scale else event.site.file_line in self.drafts
        if not is_fault:
            return
        optimizers = scaled[0].optimizers
        name = optimizers[-1].name if optimizers else "optimizer"
        harm = TraceLine("clip", "the clip sees the scaled gradient", event.site, self.ledger.step)
        advice = f"call `scaler.unscale_({name})` before the clip"
        draft = self.count_fault(
            event.site.file_line, leaves_in(scaled), lambda: self._draft(scaled[0], "clipped", harm, advice)
        )
        if scale and not draft.evidence and (event.norm is None or math.isfinite(event.norm)):
            seen = "" if event.norm is None else f"the clip saw a norm of {event.norm:.3g}; "
            draft.evidence = f"{seen}at a scale of {scale:g}, its limit of {limit:g} is really {limit / scale:.3g}"

    @on(Applied, skip_routine=True)
    def applied(self, fact: Applied) -> None:
        """Count an `optimizer.step()` that bypasses the scaler."""
        scaled = [cohort for cohort in fact.cohorts if cohort.grad.is_scaled and cohort.grad.pending]
        if scaled and fact.step and fact.update.owner:
            name = fact.update.owner.name
            harm = TraceLine("update", "the step applies the scaled gradient", fact.update.site, fact.update.step)
            advice = f"call `scaler.step({name})` and then `scaler.update()`, instead of `{name}.step()`"
            draft = self.count_fault(
                fact.update.site.file_line,
                leaves_in(scaled),
                lambda: self._draft(scaled[0], "applied", harm, advice),
            )
            if fact.step.norm is not None and not draft.evidence:
                draft.evidence = f"the applied norm was {fact.step.norm:.3g} at step {fact.update.step}"

    def _draft(self, cohort: Cohort, verb: str, harm: TraceLine, advice: str) -> Draft:
        """Describe the fault. `verb` is `clipped` or `applied`, and `harm` is the line that does so."""
        backward = cohort.grad.pending[-1]
        lines = [TraceLine("backward", "backward runs on the scaled loss", backward.site, backward.step), harm]
        message = f"the gradient of {TENSOR_NAMES} is {verb} while still multiplied by the scaler's factor"
        fix_type = fixes.AddUnscale if verb == "clipped" else fixes.StepThroughScaler
        fix = fix_type(harm.site, backward.site)
        return Draft(harm.site or NOWHERE, message, advice, backward.step, lines, fix=fix)

"""This module holds the rule `leaked-grad`."""

from __future__ import annotations

from gradwatch.ledger.facts import Applied
from gradwatch.ledger.records import Cohort, OptimizerRecord, Pass, Update
from gradwatch.model import fixes
from gradwatch.model.subjects import Site
from gradwatch.rules.common import contamination
from gradwatch.rules.common.queries import grouped, leaves_in
from gradwatch.rules.engine.rule import TENSORS, Draft, Rule, TraceLine, on

_SMALL_DEGREES = 5
Purpose = OptimizerRecord | str
"""A purpose is another optimizer, or words for some other use."""


class LeakedGrad(Rule):
    name = "leaked-grad"
    group = "Stale"
    severity = "warning"
    summary = """
        A backward pass that was meant for something else (another network's loss, an attack, validation) left
        gradient that this update applied.
    """
    why = """
        `backward()` adds to every leaf that the loss depends on, not only to those that you have in mind. A
        generator's loss passes through the discriminator, and an attack's through the model. What they leave there is
        applied by the next step, unless it is cleared first.
    """
    setup = """
        -     optimizer.zero_grad()
        +     probe = x.clone().requires_grad_()
        +     nn.functional.mse_loss(model(probe), y).backward()
        +     attacked = x + 0.1 * probe.grad.sign()
        +     optimizer.zero_grad()
        -     loss = …
        +     loss = nn.functional.mse_loss(model(attacked), y)
    """
    mistake = """
          for step in …
        +     optimizer.zero_grad()
        -     optimizer.zero_grad()
    """
    limits = """
        A pass that is meant both for an attack and as a loss term looks the same as a leak. Networks that are all
        updated by hand cannot be told apart. A leak that turns the gradient by under 5° is a note, and is measured
        again as the run goes on.
    """
    evidence = """
        The size of the applied gradient against the same without the leak, and the angle between them.
    """

    @on(Applied, if_routine=())
    def applied(self, fact: Applied) -> None:
        owner = fact.update.owner
        if owner and (mixed := [cohort for cohort in fact.cohorts if len(cohort.grad.pending) > 1]):
            for passes, cohorts in grouped(mixed, lambda cohort: cohort.grad.pending).items():
                if len(set(map(_kind, passes))) > 1 and (
                    leaks := [(p, why) for p in passes if (why := _purpose(p, passes, owner))]
                ):
                    self._record(cohorts, leaks, fact.update, owner)

    def _record(
        self, cohorts: list[Cohort], leaks: list[tuple[Pass, Purpose]], update: Update, owner: OptimizerRecord
    ) -> None:
        (leak, meant_for), kinds = leaks[0], {_kind(backward) for backward, _ in leaks}
        purpose = (
            meant_for
            if isinstance(meant_for, str)
            else f"`{meant_for.name}`"
            if meant_for.optimizer.name
            else "another optimizer"
        )
        own = next((p for p in cohorts[0].grad.pending if _kind(p) not in kinds), leak)

        def draft() -> Draft:
            lines = [
                TraceLine(
                    "backward", f"this backward pass is for {purpose}, but reaches {TENSORS}", leak.site, leak.step
                ),
                TraceLine("own-backward", "this one is for the update", own.site, own.step),
            ][:: 1 if leak.number <= own.number else -1]
            lines.append(TraceLine("update", "the update applies both", update.site, update.step))
            clear = f"{owner.name}.zero_grad()"
            if purpose == "evaluation":
                advice = "evaluate under `torch.no_grad()`, with no `backward()`"
            elif leak.number < own.number:
                before = (
                    "the backward pass that is for it"
                    if own.site.library
                    else f"the `backward()` on line {own.site.line}"
                )
                advice = f"call `{clear}` after this pass, just before {before}"
            else:
                advice = f"call `{owner.name}.step()` before this pass, or limit the pass with `backward(inputs=…)`"
            message = f"the update of {TENSORS} applies gradient from a backward pass meant for {purpose}"
            fix: fixes.Fix | None = None
            if leak.site._replace(callers=()) != own.site._replace(callers=()):
                if leak.number < own.number:
                    fix = fixes.ClearAfterLeak(own.site, update.site)
                elif isinstance(meant_for, OptimizerRecord) and meant_for.optimizer.name:
                    fix = fixes.LimitBackward(leak.site, meant_for.name)
            return Draft(leak.site, message, advice, update.step, lines, fix=fix, patience=2)

        found = self.record(leak.site.place, leaves_in(cohorts), draft)
        subject = f"the gradient applied at step {update.step}"
        angle = contamination.measure(self, found, cohorts, subject, "what was meant", lambda p: _kind(p) not in kinds)
        if angle is not None:
            self.outbox.has_news |= angle >= _SMALL_DEGREES
            found.severity = "note" if angle < _SMALL_DEGREES else None


def _kind(backward: Pass) -> tuple[Site, bool]:
    return backward.site, backward.began.is_evaluating


def _purpose(suspect: Pass, passes: tuple[Pass, ...], owner: OptimizerRecord) -> Purpose | None:
    """What else the suspect was for, if it is a by-product among the passes that `owner` applies."""
    others = [backward for backward in passes if _kind(backward) != _kind(suspect)]
    if suspect.began.is_evaluating and others and not any(other.began.is_evaluating for other in others):
        repeats = sum(_kind(backward) == _kind(suspect) for backward in passes)
        if repeats > 1 and all(other.number > suspect.number for other in others):
            return "evaluation"
    for consumer in suspect.source.consumers - {owner}:
        if consumer not in suspect.owners:
            continue
        # Either the pass only went through the owner's leaves to reach the consumer's, as a generator's loss does,
        # or the consumer takes this pass and leaves the other, as a discriminator does.
        is_passing_through = (consumer and consumer.optimizer, owner.optimizer) in suspect.began.feeds
        for other in (other for other in others if other.site != suspect.site):
            is_left = consumer is not None and consumer in other.owners and consumer not in other.source.consumers
            if (is_passing_through and consumer not in other.owners) or (is_left and not is_passing_through):
                return consumer or "an input's gradient"
    return None

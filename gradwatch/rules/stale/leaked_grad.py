"""This module holds the rule `leaked-grad`: an update applies gradient from a pass that was meant for something else.

It looks at optimizer steps that apply several backward passes which differ in their line or in train and eval mode. Of
each pass it asks whether it has another *purpose*: to train another optimizer's model, to get an input's gradient, or
to evaluate. If not, it is just a second loss term.

The engine calls the `@on` methods as the program runs. A *draft* is a finding in the making. A *cohort* is the ledger's
record of leaf tensors that share one history. Its *pending* passes are the `backward()` calls whose gradient no update
has applied yet. An update's *owner* is its optimizer, or `None` if the program changed the weights by hand. A `fix` is
the patch that `gradwatch fix` offers.
"""

from __future__ import annotations

from gradwatch.ledger.facts import Applied
from gradwatch.ledger.records import Cohort, OptimizerRecord, Pass, Update
from gradwatch.model import fixes
from gradwatch.model.subjects import Site
from gradwatch.rules.common import contamination
from gradwatch.rules.common.queries import grouped, leaves_in
from gradwatch.rules.engine.rule import TENSOR_NAMES, Draft, Rule, TraceLine, on

_SMALL_DEGREES = 5
"""A leak that turns the gradient by less than this is a note."""
_MIN_COUNT_LIVE = 2
"""While the run goes on, wait for a second leak, at which the requested samples can show whether it is only a note."""
Purpose = OptimizerRecord | str
"""A purpose is another optimizer, or words for some other use."""


class LeakedGrad(Rule):
    """This rule reports a pass whose gradient reaches a model only as a by-product, and is then applied to it."""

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
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
        -     optimizer.zero_grad()
        +     probe = x.clone().requires_grad_()
        +     nn.functional.mse_loss(model(probe), y).backward()
        +     attacked = x + 0.1 * probe.grad.sign()
        +     optimizer.zero_grad()
        -     loss = …
        +     loss = nn.functional.mse_loss(model(attacked), y)
    """
    wrong_example_diff = """
          for step in …
        +     optimizer.zero_grad()
        -     optimizer.zero_grad()
    """
    limits = """
        A pass that is meant both for an attack and as a loss term looks the same as a leak. Networks that are all
        updated by hand cannot be told apart. A leak that hardly turns the gradient is a note, and is measured again as
        the run goes on.
    """
    evidence = """
        The size of the applied gradient against the same without the leak, and the angle between them.
    """

    @on(Applied, skip_routine=True)
    def applied(self, fact: Applied) -> None:
        """Look for leaks wherever an optimizer applies passes of more than one kind."""
        if not (owner := fact.update.owner):
            return
        accumulated = [cohort for cohort in fact.cohorts if len(cohort.grad.pending) > 1]
        for passes, cohorts in grouped(accumulated, lambda cohort: cohort.grad.pending).items():
            if len(set(map(_kind, passes))) == 1:
                continue
            if leaks := [(suspect, purpose) for suspect in passes if (purpose := _purpose(suspect, passes, owner))]:
                self._count_leak(cohorts, leaks, fact.update, owner)

    def _count_leak(
        self, cohorts: list[Cohort], leaks: list[tuple[Pass, Purpose]], update: Update, owner: OptimizerRecord
    ) -> None:
        """Count the first leak, and set the severity by how far all the leaks turn the gradient."""
        leak, purpose = leaks[0]
        leaking = {_kind(backward) for backward, _ in leaks}

        def is_meant(backward: Pass) -> bool:
            return _kind(backward) not in leaking

        own = next(filter(is_meant, cohorts[0].grad.pending), leak)
        draft = self.count_fault(
            leak.site.file_line, leaves_in(cohorts), lambda: _draft(leak, purpose, own, update, owner)
        )
        subject = f"the gradient applied at step {update.step}"
        angle = contamination.measure(self, draft, cohorts, subject, "what was meant", is_meant)
        if angle is not None:
            if angle >= _SMALL_DEGREES:
                draft.severity = None  # the rule's own severity
                self.outbox.should_publish = True
            else:
                draft.severity = "note"


def _draft(leak: Pass, purpose: Purpose, own: Pass, update: Update, owner: OptimizerRecord) -> Draft:
    """Describe a leak. `own` is a pass that is meant for the update."""
    if isinstance(purpose, str):
        words = purpose
    else:
        words = f"`{purpose.name}`" if purpose.optimizer.name else "another optimizer"
    lines = [
        TraceLine("backward", f"this backward pass is for {words}, but reaches {TENSOR_NAMES}", leak.site, leak.step),
        TraceLine("own-backward", "this one is for the update", own.site, own.step),
    ]
    if own.number < leak.number:
        lines.reverse()
    lines.append(TraceLine("update", "the update applies both", update.site, update.step))
    if purpose == "evaluation":
        advice = "evaluate under `torch.no_grad()`, with no `backward()`"
    elif leak.number < own.number:
        before = "the backward pass that is for it" if own.site.library else f"the `backward()` on line {own.site.line}"
        advice = f"call `{owner.name}.zero_grad()` after this pass, just before {before}"
    else:
        advice = f"call `{owner.name}.step()` before this pass, or limit the pass with `backward(inputs=…)`"
    message = f"the update of {TENSOR_NAMES} applies gradient from a backward pass meant for {words}"
    return Draft(
        leak.site,
        message,
        advice,
        update.step,
        lines,
        fix=_fix(leak, purpose, own, update),
        min_count_to_report_live=_MIN_COUNT_LIVE,
    )


def _fix(leak: Pass, purpose: Purpose, own: Pass, update: Update) -> fixes.Fix | None:
    """Choose the patch: a clear after a leak that comes first, or else `backward(inputs=…)` on the leak.

    There is none where one line, as in a helper, makes both passes, or where a later leak has no named optimizer.
    """
    if leak.site._replace(callers=()) == own.site._replace(callers=()):
        return None
    if leak.number < own.number:
        return fixes.ClearAfterLeak(own.site, update.site)
    if isinstance(purpose, OptimizerRecord) and purpose.optimizer.name:
        return fixes.LimitBackward(leak.site, purpose.name)
    return None


def _kind(backward: Pass) -> tuple[Site, bool]:
    """Return what the micro-batches of one loss have in common: their site, and their train or eval mode."""
    return backward.site, backward.began.is_evaluating


def _purpose(suspect: Pass, passes: tuple[Pass, ...], owner: OptimizerRecord) -> Purpose | None:
    """Return what else the suspect was for, or `None` if it may be meant for `owner` like the other passes.

    A *consumer* of a pass's line (its `source`) is an optimizer that has applied that line's gradient, or `None` if the
    program used the gradient by hand. A pass's `owners` are the optimizers whose leaves it reached, with `None` for
    leaves in no optimizer. `feeds` has a pair (a, b) if the output of a's model went into b's model.
    """
    others = [backward for backward in passes if _kind(backward) != _kind(suspect)]
    if suspect.began.is_evaluating and others and not any(other.began.is_evaluating for other in others):
        repeats = sum(_kind(backward) == _kind(suspect) for backward in passes)
        # One pass in eval mode may be a loss term. Several, and all before the training passes, are a validation.
        if repeats > 1 and all(other.number > suspect.number for other in others):
            return "evaluation"
    for consumer in suspect.source.consumers - {owner}:
        if consumer not in suspect.owners:
            continue
        consumer_feeds_owner = (consumer and consumer.optimizer, owner.optimizer) in suspect.began.feeds
        for other in others:
            if other.site == suspect.site:
                continue
            if consumer_feeds_owner:
                # Only the suspect goes on through the owner's leaves to the consumer's, as a generator's loss does.
                is_for_consumer = consumer not in other.owners
            else:
                # Both passes reach the consumer, which applies only the suspect, as a discriminator's optimizer does.
                reaches_consumer = consumer is not None and consumer in other.owners
                is_for_consumer = reaches_consumer and consumer not in other.source.consumers
            if is_for_consumer:
                return consumer or "an input's gradient"
    return None

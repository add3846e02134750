"""This module holds the rule `leaked-grad`: an update applies gradient from a backward pass that was for something
else.

It looks at updates that apply several passes from different lines, and asks of each pass whether it has another
*purpose*: to train another optimizer's model, to get an input's gradient, or to evaluate. If not, it is just a second
loss term. `rules/engine/runner.py` calls the methods marked with `@on`. A *draft* is a finding in the making; see
`rules/engine/rule.py`. A *cohort* is a set of leaf tensors with one history; see `ledger/__init__.py`.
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
                self._record(cohorts, leaks, fact.update, owner)

    def _record(
        self, cohorts: list[Cohort], leaks: list[tuple[Pass, Purpose]], update: Update, owner: OptimizerRecord
    ) -> None:
        """Count the first leak, and set the severity by how far all the leaks turn the gradient."""
        (leak, purpose), leaking = leaks[0], {_kind(backward) for backward, _ in leaks}

        def is_meant(backward: Pass) -> bool:
            return _kind(backward) not in leaking

        own = next(filter(is_meant, cohorts[0].grad.pending), leak)
        draft = self.count_fault(
            leak.site.file_line, leaves_in(cohorts), lambda: _draft(leak, purpose, own, update, owner)
        )
        subject = f"the gradient applied at step {update.step}"
        angle = contamination.measure(self, draft, cohorts, subject, "what was meant", is_meant)
        if angle is not None:
            self.outbox.should_publish |= angle >= _SMALL_DEGREES
            draft.severity = "note" if angle < _SMALL_DEGREES else None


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
        leak.site, message, advice, update.step, lines, fix=_fix(leak, purpose, own, update), min_count_to_report_live=2
    )


def _fix(leak: Pass, purpose: Purpose, own: Pass, update: Update) -> fixes.Fix | None:
    """Choose the patch. There is none where one line, as in a helper, makes both passes."""
    if leak.site._replace(callers=()) == own.site._replace(callers=()):
        return None
    if leak.number < own.number:
        return fixes.ClearAfterLeak(own.site, update.site)
    if isinstance(purpose, OptimizerRecord) and purpose.optimizer.name:
        return fixes.LimitBackward(leak.site, purpose.name)
    return None


def _kind(backward: Pass) -> tuple[Site, bool]:
    """Give what the micro-batches of one loss have in common: their site, and their train or eval mode."""
    return backward.site, backward.began.is_evaluating


def _purpose(suspect: Pass, passes: tuple[Pass, ...], owner: OptimizerRecord) -> Purpose | None:
    """Tell what else the suspect was for, or give `None` if it may be meant for `owner` like the other passes.

    A *consumer* of a `backward()` line is an optimizer that has applied its gradient, or `None` if the program used the
    gradient by hand. A pass's `owners` are the optimizers whose leaves it reached. `feeds` has a pair (a, b) if the
    output of a's model went into b's model.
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
        # Either the pass only went through the owner's leaves to reach the consumer's, as a generator's loss does,
        # or the consumer takes this pass and leaves the other, as a discriminator does.
        is_passing_through = (consumer and consumer.optimizer, owner.optimizer) in suspect.began.feeds
        for other in (other for other in others if other.site != suspect.site):
            is_left = consumer is not None and consumer in other.owners and consumer not in other.source.consumers
            if (is_passing_through and consumer not in other.owners) or (is_left and not is_passing_through):
                return consumer or "an input's gradient"
    return None

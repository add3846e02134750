"""This module holds the rule `nonfinite-grad`: an update applies a gradient that is NaN or infinite.

`observe/tracking/finite.py` checks every update, searches for the operation at fault, and sends a `NonfiniteUpdate`.
This rule groups those events into one finding for each source of NaN, and words it. NaN spreads from a model to all
that it feeds, so when a further model breaks, the rule decides whether that made its own NaN or only caught one.

A *draft* is a finding in the making. The *ledger* knows which tensors are trained together as a *model*, and counts the
updates of each *cohort*, a set of tensors with one history. An event's `origin` is the cause, or `None` if none was
found, and its *phase* says how that operation came to give NaN: "weights" means that its weights held NaN already.
"""

from __future__ import annotations

from gradwatch.ledger.view import LedgerView
from gradwatch.model import events as ev
from gradwatch.model.bounded import BoundedDict
from gradwatch.model.subjects import Leaf, Line, NonfiniteOrigin
from gradwatch.rules.common import nonfinite
from gradwatch.rules.common.queries import percent
from gradwatch.rules.engine.rule import TENSOR_NAMES, Draft, Outbox, Rule, TraceLine, on

_FROM_FINITE_VALUES = ("forward", "backward", "empty")
"""In these phases an operation makes a NaN of its own, and does not just pass one on. "empty" stands for the mean of no
elements."""
_MOST_ONSETS = 256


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
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
        -     loss = …
        +     squared = (model(x) - model(x)).square().sum()
        +     loss = (squared + 1e-9).sqrt()
    """
    wrong_example_diff = """
        -     loss = …
        +     loss = squared.sqrt()
    """
    limits = """
        Every element of every update is checked, and steps that a `GradScaler` or the program skips are fine. On an
        accelerator the answer comes a step or so later, and the operation may then be inferred. A model that seems only
        to have caught the NaN from another is named in that one's finding.
    """
    evidence = """
        The share of the gradient's elements that were NaN or infinite.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._latest: Draft | None = None
        """This is the draft of the model that broke last."""
        self._updates_then: dict[Leaf, int] = {}
        """This holds how many updates each tensor had had when that model broke."""
        self._by_onset = BoundedDict[tuple[Line, int], Draft](_MOST_ONSETS)
        """This holds the draft of a model that broke at this `backward()` line and step."""

    @on(ev.NonfiniteUpdate)
    def applied(self, event: ev.NonfiniteUpdate) -> None:
        """Count the update in its model's draft.

        The observer sends a model's first event again, with `is_repeat`, once it has found the line of the cause. That
        is not counted, and only corrects the lines that the draft shows.
        """
        model = self.ledger.trained_with(event.leaves) | self.ledger.model_of(event.leaves)
        draft = next((draft for draft in self.drafts.values() if not model.isdisjoint(draft.leaves)), None)
        if event.is_repeat:
            if draft and event.leaves[0] is next(iter(draft.leaves)):  # the draft describes its first model
                located = self._draft(event)
                self.outbox.should_publish |= draft.site.file_line != located.site.file_line
                draft.site = located.site
                draft.lines[:2] = located.lines[:2]  # the operation and the backward pass
        elif draft:
            self.count_again(draft, event.leaves, moment=event.step)
        else:
            self._add_model(event)

    def _add_model(self, event: ev.NonfiniteUpdate) -> None:
        """Count the first such update of a model, in the draft of the NaN's source or in one of its own."""
        cause = event.origin
        if draft := self._source(event):
            # A loop that makes new leaves for each update gives them the old names.
            is_another = event.leaves[0].name not in {leaf.name for leaf in draft.leaves}
            self.count_again(draft, event.leaves, moment=event.step)
            if is_another and not any(line.kind == "spread" for line in draft.lines):
                text = f"another model's gradient follows at its step {event.step}, probably for the same reason"
                draft.lines.append(TraceLine("spread", text, event.backward, event.step))
        else:
            operation = cause.origin.operation if cause else None
            key = operation, event.backward.file_line
            draft = self.count_fault(key, event.leaves, lambda: self._draft(event), moment=event.step)
            if cause and not cause.origin.is_traced:
                self.ask_for_lines()  # trace the next forward pass, to find the line of the operation
        self._latest = self._by_onset[event.backward.file_line, event.step] = draft
        self._updates_then = {leaf: cohort.counts.updates for cohort in self.ledger.cohorts() for leaf in cohort.leaves}

    def _source(self, event: ev.NonfiniteUpdate) -> Draft | None:
        """Return the draft of the earlier NaN that this model has probably caught, or `None` if it has made its own.

        A model catches NaN when another's weights are copied into it, or the first time that a broken model feeds it.
        One that has had a sound update since the last model broke is evidently not fed by that.
        """
        cause = event.origin
        if cause and _is_own(cause):
            return None
        if cause is None and (alike := self._by_onset.get((event.backward.file_line, event.step))):
            return alike  # the observer looks for causes in a few models only
        if cause and cause.phase == "weights":
            return self._latest
        leaf = event.leaves[0]
        cohort = self.ledger.cohort_of(leaf)
        updates_since = cohort.counts.updates - self._updates_then.get(leaf, 0) if cohort else 0
        return self._latest if updates_since <= 1 else None  # the broken update is counted too

    def _draft(self, event: ev.NonfiniteUpdate) -> Draft:
        """Describe the first such update. It blames the operation if its line is known, and otherwise `backward()`."""
        step, cause = event.step, event.origin
        advice = "lower the learning rate" if self.ledger.clips else "lower the learning rate or clip the gradient"
        advice += ", and skip the step when it is not finite"
        backward_text = "`.grad` is not finite after this pass; the operation at fault is not known"
        lines = []
        values = []
        if cause:
            made = nonfinite.made(cause, step)
            lines.append(made)
            has_line = bool(cause.origin.site.line)
            backward_text = "backward carries that into `.grad`" if has_line else f"{made.text}; its line is not known"
            advice = nonfinite.advice(cause, otherwise=advice)
            values = nonfinite.values(cause)
        lines += [
            TraceLine("backward", backward_text, event.backward, step),
            TraceLine("update", "the update applies it", event.site, step),
        ]
        site = next((line.site for line in lines if line.site and line.site.line), event.site)
        evidence = None
        if event.share:
            share = percent(event.share)
            evidence = f"{share} of the gradient's elements were NaN or infinite at step {step}"
        message = f"a NaN or infinite gradient is applied to {TENSOR_NAMES}"
        return Draft(site, message, advice, step, lines, values=values, evidence=evidence)


def _is_own(cause: NonfiniteOrigin) -> bool:
    """Return whether the model is known to have made the NaN from finite values.

    An "overflow" counts even if it is not certain, since the doubt is then only about which operation overflowed.
    """
    return cause.phase == "overflow" or (cause.is_certain and cause.phase in _FROM_FINITE_VALUES)

"""This module hides the findings that are only symptoms of another, so that one mistake gives one finding.

A forgotten `zero_grad()`, for example, also makes the loss diverge. `LINKS` says which rule can explain which others.
`runner.py` puts each *draft*, a finding in the making, through `unexplained` before reporting it.

A cause explains symptoms only on the tensors that it shares with them or within its own *model*, the tensors that are
trained together. If the model of either is not known, they count as the same. A cause whose severity is only "note"
hides nothing, unless its row says so.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Literal, NamedTuple

from gradwatch.ledger.view import LedgerView
from gradwatch.model.subjects import Leaf
from gradwatch.rules.engine.rule import Draft, Rule

Reach = Literal["tensors", "finding", "model"]
"""This tells how much of a symptom a cause explains.

- `tensors`: only the tensors that both concern. The symptom is still reported for the others.
- `finding`: all of it that lies in the cause's model, if the two share a tensor or a line.
- `model`: all of it that lies in the cause's model.
"""

ANY_FAULT = "any fault"
"""As a cause, this stands for every rule outside the groups Outcome and Crashes, except `_HARMLESS_TO_LEARNING`."""
NO_GRADIENT = "labels that give no gradient"
LR_JUMP = "a collapse after the learning rate jumped"
"""These two are values of `Draft.diagnosis`, with which a rule labels a special case among its findings."""


class Link(NamedTuple):
    """This is a row of the table: a finding of `cause` hides findings of the rules in `symptoms`."""

    cause: str
    """This is a rule's name, or a draft's `diagnosis` where only some of a rule's findings have these symptoms."""
    symptoms: tuple[str, ...]
    reach: Reach = "finding"
    holds_for_notes: bool = False
    """This tells whether the cause hides them even where it is itself only a note."""


_NOT_TRAINED = ("missing-grad", "unoptimized-param")
_NOT_APPLIED = ("missing-step", "discarded-grad")
_LEFT_OVER = ("reused-grad", "ghost-update", "piled-up-grad")
_NO_EFFECT = ("dead-grad", "lost-update")
_HARMLESS_TO_LEARNING = ("retained-graph", "ignored-option")

LINKS = (
    Link("stale-grad", ("leaked-grad", *_LEFT_OVER)),
    Link("discarded-grad", ("ghost-update", "misplaced-clip")),
    Link("rebound-leaf", _NOT_TRAINED, "tensors"),
    Link("rebound-leaf", ("orphaned-param", "non-leaf-param", *_NOT_APPLIED, *_LEFT_OVER)),
    Link("non-leaf-param", _NOT_TRAINED, "tensors"),
    Link("non-leaf-param", ("missing-step", "orphaned-param")),
    Link("orphaned-param", _NOT_TRAINED, "tensors"),
    Link("orphaned-param", ("misplaced-clip", *_NOT_APPLIED, *_LEFT_OVER)),
    Link("missing-grad", ("constant-term", "discarded-grad", "misplaced-clip", "unused-loss")),
    Link("dead-grad", ("lost-update", "ghost-update")),
    Link("missing-step", ("unoptimized-param",), "tensors"),
    Link("missing-step", ("misplaced-clip", "piled-up-grad")),
    Link("missing-step", ("discarded-grad",), holds_for_notes=True),
    Link("nonfinite-grad", ("ghost-update", "discarded-grad", "nonfinite-buffer", *_NO_EFFECT)),
    Link("scaled-grad", ("nonfinite-grad",)),
    Link("freed-graph", ("misplaced-clip", *_NOT_APPLIED)),
    Link("modified-in-place", ("misplaced-clip", *_NOT_APPLIED)),
    Link("partial-resume", ("wrong-schedule",)),
    Link("wrong-schedule", ("lost-update",)),
    Link("underflowed-grad", ("ghost-update", *_NO_EFFECT)),
    Link("nonfinite-loss", ("diverging-loss", "flat-loss", "unused-loss", *_NOT_APPLIED, *_NO_EFFECT)),
    Link("diverging-loss", ("flat-loss",), holds_for_notes=True),
    Link("unused-samples", ("mixed-samples",)),
    Link(NO_GRADIENT, ("nonfinite-grad", *_NO_EFFECT)),
    Link(LR_JUMP, ("dead-grad",), holds_for_notes=True),
    Link(ANY_FAULT, ("diverging-loss", "nonfinite-loss", "flat-loss"), "model"),
)
_BY_NAMES = {(link.cause, symptom): link for link in LINKS for symptom in link.symptoms}


def unexplained(rule: Rule, draft: Draft, others: Iterable[tuple[Rule, Draft]]) -> Draft | None:
    """Return the draft without the tensors that other findings explain, or `None` if they explain all of it."""
    for other, cause in others:
        link = _link(other, cause, rule, draft)
        if link is None:
            continue
        is_note = (cause.severity or other.severity) == "note"
        if is_note and not link.holds_for_notes:
            continue
        rest = _unexplained_leaves(rule.ledger, link.reach, cause, draft)
        if rest is None:
            continue
        if not rest:
            return None
        draft = dataclasses.replace(draft, leaves=dict.fromkeys(rest))
    return draft


def _link(cause_rule: Rule, cause: Draft, symptom_rule: Rule, symptom: Draft) -> Link | None:
    """Return the row by which one draft explains another, or `None` if there is none.

    `ANY_FAULT` is the fallback. It does not apply if a row says that the supposed symptom explains the supposed cause.
    """
    if link := _named_link(cause_rule, cause, symptom_rule):
        return link
    is_fault = cause_rule.group not in ("Outcome", "Crashes") and cause_rule.name not in _HARMLESS_TO_LEARNING
    if is_fault and not _named_link(symptom_rule, symptom, cause_rule):
        return _BY_NAMES.get((ANY_FAULT, symptom_rule.name))
    return None


def _named_link(cause_rule: Rule, cause: Draft, symptom_rule: Rule) -> Link | None:
    return _BY_NAMES.get((cause_rule.name, symptom_rule.name)) or _BY_NAMES.get((cause.diagnosis, symptom_rule.name))


def _unexplained_leaves(ledger: LedgerView, reach: Reach, cause: Draft, symptom: Draft) -> list[Leaf] | None:
    """Return the symptom's tensors that the cause does not account for.

    An empty list means that it explains the whole symptom, and `None` that the two are unrelated.
    """
    covered = cause.related.union(cause.leaves)
    shares_a_tensor = not (covered.isdisjoint(symptom.leaves) and covered.isdisjoint(symptom.related))
    if reach == "tensors":
        return [leaf for leaf in symptom.leaves if leaf not in covered] if shares_a_tensor else None
    if not shares_a_tensor and reach == "finding" and cause.site.file_line != symptom.site.file_line:
        return None
    model, symptom_model = _model(ledger, cause), _model(ledger, symptom)
    if not model or not symptom_model:  # a finding that cannot be put down to any model may be about any
        return []
    if model.isdisjoint(symptom_model):
        return None
    model |= ledger.trained_with(model)
    # What remains is the tensors that are trained as part of some other model.
    return [leaf for leaf in symptom.leaves if leaf not in model and ledger.model_id([leaf])]


def _model(ledger: LedgerView, draft: Draft) -> set[Leaf]:
    """Return the leaves of the model that a draft is about, from its tensors or else from its `backward()` lines."""
    return ledger.model_of({*draft.leaves, *draft.related}, [line.site for line in draft.lines if line.site])

"""This module words the findings of the rule `missing-grad`, once `missing_grad.py` has decided on a cause.

There is a function for each way in which a missing gradient shows: an optimizer skips the tensor, an update by hand
finds only zeros, or PyTorch raises. A *cut* is an operation, such as `detach()`, whose result has left the autograd
graph. A *draft* is a finding in the making, and its `fix` is the patch that `gradwatch fix` offers. An optimizer's
`made_at` is the line that built it, and `last_step` is the line of its `step()`.
"""

from __future__ import annotations

from typing import NamedTuple

from gradwatch.ledger.records import MissingGradStreak
from gradwatch.ledger.view import LedgerView
from gradwatch.model import fixes
from gradwatch.model.crash_events import NoGradient
from gradwatch.model.subjects import FalseFlag, Leaf, Origin, Site
from gradwatch.rules.common.cuts import describe_cut, mend_cut
from gradwatch.rules.common.queries import unmoved
from gradwatch.rules.engine.rule import PROVISIONAL_AFTER, TENSOR_NAMES, Draft, TraceLine
from gradwatch.rules.engine.streaks import Streak

_MIN_COUNT_AT_END = 3
"""At the end of the run, a tensor that never had a gradient needs this many skipped steps, unless it has a cut."""
_MIN_COUNT_FOR_A_CUT = 2
"""With a cut, two are enough: the first step skips the tensor, and the second is traced and shows the cut."""
_LATE_MIN_COUNT = 24
"""A tensor that trained at first is reported after this many steps without a gradient."""
_OTHER_CAUSES = {
    "unused": (
        "the forward pass never uses it",
        "use it in the forward pass, or remove it or freeze it with `requires_grad_(False)`",
    ),
    "unreached": (
        "what is computed from it never enters the loss",
        "add its result to the loss, or freeze it with `requires_grad_(False)`",
    ),
    "dead end": (
        "its result is dropped inside the forward that computes it",
        "pass the result on, as was likely meant, or remove the layer",
    ),
    "choice": (
        "it runs under `no_grad`, and only gives indices or a mask, which pass no gradient in any case",
        "give it a loss of its own if it is to learn, or freeze it with `requires_grad_(False)`",
    ),
    "untraced": (
        "it is unused, or the graph is cut",
        "check that the loss depends on it, with no `detach()`, `item()` or `no_grad` on the way",
    ),
    "frozen": ("everything in the optimizer is frozen", "call `requires_grad_(True)` on what is to be trained"),
}
"""For each cause that is no cut, this has the reason and the advice."""
Cause = Origin | FalseFlag | Site | str
"""A cause is a cut, an attribute that was set to unfreeze and does not, a line whose result is dropped, or a key of
`_OTHER_CAUSES`."""


class _Wording(NamedTuple):
    """This holds the parts of a draft that depend on its cause."""

    site: Site
    reason: str
    advice: str
    line: TraceLine
    fix: fixes.Fix | None = None


def skipped_by_optimizer(
    ledger: LedgerView, cause: Cause, leaves: list[Leaf], streak: MissingGradStreak, is_late: bool
) -> Draft:
    """Describe leaves that an optimizer's steps skip. `is_late` says that they did train at first."""
    optimizer = streak.optimizer
    wording = _wording(cause, min(leaves, key=lambda leaf: leaf.order), optimizer.made_at or optimizer.last_step)
    lines = [
        TraceLine("optimizer", f"the optimizer is given {TENSOR_NAMES}", optimizer.made_at),
        wording.line,
        TraceLine("update", "the step finds no gradient, and skips it", optimizer.last_step, streak.first_step),
    ]
    min_count_to_report_at_end = _MIN_COUNT_FOR_A_CUT if isinstance(cause, Origin) else _MIN_COUNT_AT_END
    return Draft(
        wording.site,
        f"no gradient reaches {TENSOR_NAMES}{' any more' if is_late else ''}: {wording.reason}",
        wording.advice,
        streak.first_step,
        lines,
        dict.fromkeys(leaves),
        count=streak.steps,
        evidence=unmoved(leaves, ledger, streak.steps),
        fix=wording.fix,
        min_count_to_report_at_end=_LATE_MIN_COUNT if is_late else min_count_to_report_at_end,
        min_count_to_report_live=_LATE_MIN_COUNT if is_late else PROVISIONAL_AFTER,
    )


def _wording(cause: Cause, leaf: Leaf, optimizer_site: Site) -> _Wording:
    """Word a cause. One that has no line of its own is blamed on the optimizer's."""
    if isinstance(cause, Origin):
        return _wording_of_cut(cause)
    if isinstance(cause, FalseFlag):
        text = f"this only sets an attribute `{cause.attribute}`, which autograd never reads"
        holder = f"`{cause.holder}`" if cause.holder else "the tensors"
        advice = f"call `requires_grad_(True)` on {holder}"
        line = TraceLine("flag", text, cause.site)
        return _Wording(cause.site, "it is still frozen", advice, line, fixes.CallRequiresGrad(cause.site))
    if isinstance(cause, Site):
        line = TraceLine("forward", "the layer runs, and nothing keeps what it gives", cause)
        return _Wording(cause, *_OTHER_CAUSES["dead end"], line)
    return _Wording(optimizer_site, *_OTHER_CAUSES[cause], TraceLine("made", "the tensor is made", leaf.made_at))


def _wording_of_cut(cut: Origin) -> _Wording:
    reason = describe_cut(cut.operation)
    line = TraceLine("cut", reason, cut.site, is_inferred=cut.is_inferred)
    return _Wording(cut.site, reason, mend_cut(cut.operation), line, _fix(cut))


def cut_off_by_hand(ledger: LedgerView, cut: Origin, leaves: list[Leaf], streak: Streak) -> Draft:
    """Describe leaves that were trained by hand, until a cut left their updates with only the zeros of a clear."""
    wording = _wording_of_cut(cut)
    steps = streak.last_step - streak.first_step + 1
    read_at = ledger.cohorts_of(leaves)[0].latest.read
    return Draft(
        cut.site,
        f"no gradient reaches {TENSOR_NAMES} any more: {wording.reason}",
        wording.advice,
        streak.first_step,
        [wording.line, TraceLine("read", "the update finds only zeros", read_at, streak.first_step)],
        dict.fromkeys(leaves),
        count=steps,
        evidence=unmoved(leaves, ledger, steps),
        fix=wording.fix,
        min_count_to_report_at_end=_LATE_MIN_COUNT,
        min_count_to_report_live=_LATE_MIN_COUNT,
    )


def crash(event: NoGradient, step: int) -> Draft:
    """Describe a `backward()` on a loss without a graph, or the use of a `.grad` that is `None`."""
    cut = event.cut
    if cut is None:
        reason, advice = _OTHER_CAUSES["untraced"]
    elif cut.operation == "frozen":
        reason = "no tensor here requires one"
        advice = "create the tensors with `requires_grad=True`, or call `requires_grad_(True)`"
    else:
        reason, advice = describe_cut(cut.operation), mend_cut(cut.operation)
    harm = "its `.grad` is `None` here" if event.is_read else "backward fails, because the loss has no graph"
    lines = [TraceLine("harm", harm, event.site)]
    fix = None
    if cut and cut.site != event.site:
        lines.insert(0, TraceLine("cut", reason, cut.site, is_inferred=True))
        fix = _fix(cut, has_failed=True)
    message = f"no gradient reaches {TENSOR_NAMES if event.names else 'any tensor'}: {reason}"
    return Draft(cut.site if cut else event.site, message, advice, step, lines, names=event.names, fix=fix)


def _fix(cut: Origin, has_failed: bool = False) -> fixes.Fix | None:
    """Return the patch that removes a cut, where there is a safe one."""
    if "no_grad" in cut.operation:
        # Unless the backward pass has failed, the block may be a way to freeze, and the optimizer the mistake.
        return fixes.RemoveNoGrad(cut.site) if has_failed else None
    return fixes.RemoveCut(cut.site, cut.operation) if cut.operation in ("detach", "data", "item", "sample") else None

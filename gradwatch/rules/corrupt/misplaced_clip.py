"""This module holds the rule `misplaced-clip`, which finds two mistakes with gradient clipping.

- A clip is *idle*: it finds no gradient, or works on a copy. That is counted when the next update applies a gradient
  that no other clip has limited. A clip just below a step is counted for that step, and any other for the next.
- A clip runs after each micro-batch of an accumulation. That is counted if it really shrank a partial sum.

The engine calls the `@on` methods as the program runs. A clip or an update is *routine* if it uses the gradient of just
one backward pass. A *draft* is a finding in the making. A *cohort* is the ledger's record of leaf tensors that share
one history. Its *pending* passes are the `backward()` calls whose gradient no update has applied yet.
"""

from __future__ import annotations

from typing import NamedTuple

from gradwatch.ledger.facts import Applied, Clipped
from gradwatch.ledger.records import Cohort, Pass, Update
from gradwatch.ledger.view import LedgerView
from gradwatch.model import events as ev
from gradwatch.model import fixes
from gradwatch.model.requests import Measurement
from gradwatch.model.subjects import Leaf, Line, Site
from gradwatch.rules.common.queries import leaves_in
from gradwatch.rules.engine.rule import TENSOR_NAMES, Draft, Outbox, Rule, TraceLine, on

_NO_REAL_LIMIT = 1e6
"""A limit as high as this, usually `inf`, is only a way to get the gradient's norm."""
_MIN_COUNT = 2
"""A finding needs this many updates, so that a mishap at the first step alone is not reported."""
_MOST_MEASURED = 8
"""A clip by value is measured until its finding has been counted this often."""
_MOVE = "move the clip between `backward()` and `step()`"
_KINDS = {
    "early": ("it runs when there is no gradient", _MOVE),
    "late": ("it runs on gradients that have already been applied", _MOVE),
    "empty": (
        "it is given no parameters",
        "pass a list of the parameters, or a fresh `model.parameters()`: an iterator can be read only once",
    ),
    "elsewhere": ("it is given tensors that get no gradient", "pass the parameters that the optimizer updates"),
    "copy": ("it returns a copy, which is dropped", "clip in place, with the underscore: `clamp_`"),
}
"""For each way in which a clip can have no effect, this has the reason to show and the advice."""


class _IdleClip(NamedTuple):
    """This is a line whose clip had no effect, and that waits for the next update."""

    clip: ev.GradClipped
    kind: str
    """This is a key of `_KINDS`."""
    leaves: set[Leaf]
    """The line was given these, in all its calls since the last update. If none, it may be meant for any update."""
    is_for_last_update: bool
    """This is true if it was meant for the update before it, which no other clip had limited either."""


class _WorkingClip(NamedTuple):
    """This is a clip that had a gradient to work on, and the latest pass before it."""

    clip: ev.GradClipped
    backward: Pass


class MisplacedClip(Rule):
    """This rule notes suspicious clips, and judges each at the update that follows it."""

    name = "misplaced-clip"
    group = "Corrupt"
    severity = "warning"
    summary = """
        Clipping had no effect on the update: it ran before backward, after the step, on a used-up iterator, or on
        a copy. Or it shrank a partial sum in mid-accumulation.
    """
    why = """
        A clip changes what `.grad` holds at that moment. Before `backward()` there is nothing to clip, and after
        `step()` it is too late. An iterator of parameters is empty once the optimizer has read it, and `clamp`
        without the underscore returns a copy. A clip after every micro-batch shrinks the early ones again and again.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
              loss.backward()
        +     nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    """
    wrong_example_diff = """
              optimizer.zero_grad()
        +     nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        -     nn.utils.clip_grad_norm_(…
    """
    limits = """
        It needs two updates that no other clip protects. A huge limit is taken for a way to measure the norm. A clip in
        mid-accumulation is reported only if it shrinks the sum, with the same `backward()` before and after it.
    """
    evidence = """
        The norm that the next step applied, or that of the partial sum, against the limit.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._idle: dict[Line, _IdleClip] = {}
        """These are the idle clips, by their line, that no update has followed yet."""
        self._unclipped: dict[Line, tuple[Update, Draft]] = {}
        """For each line of an idle clip, this has the latest update that was seen to be unclipped, and its draft."""
        self._latest_clip: _WorkingClip | None = None
        """This is the latest clip that had a gradient to work on, of those that this rule was called for."""
        self._clip_of_partial_sum: ev.GradClipped | None = None
        """This clip shrank a sum that a pass has added to since."""

    @on(Clipped, skip_routine=True, unless_nonempty=("_latest_clip",))
    def clipped(self, fact: Clipped) -> None:
        """Note a clip that has no effect, and check any other for being in mid-accumulation."""
        clip, cohorts = fact.clip, fact.cohorts
        if clip.limit is not None and not clip.limit < _NO_REAL_LIMIT:
            return
        # `is_thrown_away` marks an out-of-place clamp, and `is_foreign` a `.grad` that the program wrote itself.
        if not clip.is_thrown_away and any(cohort.grad.pending or cohort.grad.is_foreign for cohort in cohorts):
            self._check_accumulation(clip, cohorts[0])
            return
        if not cohorts:
            kind = "elsewhere" if clip.tensor_count else "empty"
        elif clip.is_thrown_away:
            kind = "copy"
        else:
            kind = "late" if any(cohort.grad.applied_by for cohort in cohorts) else "early"
        earlier = self._idle.get(clip.site.file_line)
        leaves = {*clip.leaves, *earlier.leaves} if earlier else set(clip.leaves)
        missed = _update_just_missed(clip, cohorts[0]) if kind == "late" else None
        self._idle[clip.site.file_line] = _IdleClip(clip, kind, leaves, is_for_last_update=bool(missed))
        unclipped, draft = self._unclipped.get(clip.site.file_line, (None, None))
        if draft and missed is unclipped:  # count it now, since no update may follow
            self.count_again(draft, (), moment=missed)

    def _check_accumulation(self, clip: ev.GradClipped, cohort: Cohort) -> None:
        """Set `_clip_of_partial_sum` if the same clip ran after the previous micro-batch too, and shrank the gradient
        then.

        Both micro-batches must come from one `backward()` call. A clip's `size` is what it compares with its `limit`.
        """
        pending = cohort.grad.pending
        earlier = self._latest_clip
        self._latest_clip = _WorkingClip(clip, pending[-1]) if pending else None
        if len(pending) < 2:
            return
        if earlier is None or earlier.backward is not pending[-2]:
            if cohort.grad.clipped_to == clip.limit:  # the earlier clip was routine, so this rule was not called
                self._ask_for_size(clip)
            return
        before = earlier.clip
        is_same_clip = before.site == clip.site and before.leaves == clip.leaves
        if earlier.backward.source is not pending[-1].source or not is_same_clip or before.limit is None:
            return
        if (draft := self.drafts.get(clip.site.file_line)) is None or draft.count < _MOST_MEASURED:
            self._ask_for_size(clip)
        if before.size is not None and before.size > before.limit:
            self._clip_of_partial_sum = before

    @on(Applied, skip_routine=True, unless_nonempty=("_idle",))
    def applied(self, fact: Applied) -> None:
        """Report the noted clips that were meant for this update."""
        if self._clip_of_partial_sum and not set(self._clip_of_partial_sum.leaves).isdisjoint(leaves_in(fact.cohorts)):
            self._count_partial(self._clip_of_partial_sum, fact.update)
            self._clip_of_partial_sum = None
        if not self._idle or not (cohorts := [cohort for cohort in fact.cohorts if cohort.grad.pending]):
            return
        updated = list(leaves_in(cohorts))
        unclipped = list(leaves_in(cohort for cohort in cohorts if not cohort.grad.clipped_to < _NO_REAL_LIMIT))
        for line, idle in list(self._idle.items()):
            if not idle.leaves:  # its target is unknown, so it counts only if no tensor at all was clipped
                missed = unclipped if len(unclipped) == len(updated) else []
            elif idle.leaves.isdisjoint(updated):
                continue  # it is for another model's update
            else:
                missed = [leaf for leaf in unclipped if leaf in idle.leaves]
            del self._idle[line]
            if missed:
                self._count_idle(idle, missed, fact)

    def _count_idle(self, idle: _IdleClip, leaves: list[Leaf], fact: Applied) -> None:
        """Count an update of these leaves that the clip should have limited."""
        reason, advice = _KINDS[idle.kind]
        clip, update = idle.clip, fact.update
        if idle.is_for_last_update:
            update = self.ledger.cohorts_of(leaves)[0].latest.update or update
        lines = [
            TraceLine("clip", reason, clip.site),
            TraceLine("backward", "backward computes the gradient", update.backward, update.step),
        ]
        if idle.kind not in ("early", "late"):  # the other kinds run after `backward()`, as a clip should
            lines.reverse()
        lines.append(TraceLine("update", "the update applies it unclipped", update.site, update.step))
        message = f"clipping has no effect on the update of {TENSOR_NAMES}: {reason}"
        repairs = {"copy": fixes.ClipInPlace(clip.site), "empty": fixes.KeepParameters(clip.site)}
        fix = repairs.get(idle.kind, fixes.MoveClip(clip.site, update.backward, update.site))
        new_draft = Draft(
            clip.site,
            message,
            advice,
            update.step,
            lines,
            fix=fix,
            min_count_to_report_at_end=_MIN_COUNT,
            min_count_to_report_live=_MIN_COUNT,
        )
        draft = self.count_fault(clip.site.file_line, leaves, lambda: new_draft, moment=update)
        self._unclipped[clip.site.file_line] = fact.update, draft
        if fact.step and fact.step.norm is not None and not draft.evidence:
            limit = f", against a limit of {clip.limit:g}" if clip.is_by_norm else ""
            draft.evidence = f"the applied norm was {fact.step.norm:.3g} at step {fact.update.step}{limit}"

    def _ask_for_size(self, clip: ev.GradClipped) -> None:
        """Have the largest element measured at the next clips by value. A clip by norm returns its norm anyway."""
        if not clip.is_by_norm:
            self.ask(Measurement.VALUES, passes=16)

    def _count_partial(self, clip: ev.GradClipped, update: Update) -> None:
        """Count an update whose early micro-batches the clip has shrunk."""
        lines = [
            TraceLine("clip", "it shrinks the sum so far", clip.site),
            TraceLine("backward", "the next micro-batch adds to that", update.backward, update.step),
            TraceLine("update", "the update applies the result", update.site, update.step),
        ]
        message = f"clipping in mid-accumulation shrinks the early micro-batches' gradient of {TENSOR_NAMES}"
        advice = "clip once, after the last `backward()` of the update"
        new_draft = Draft(
            clip.site,
            message,
            advice,
            update.step,
            lines,
            min_count_to_report_at_end=_MIN_COUNT,
            min_count_to_report_live=_MIN_COUNT,
        )
        new_draft.evidence = (
            f"a partial sum measured {clip.size:.3g} at step {update.step}, against a limit of {clip.limit:g}"
        )
        new_draft.fix = fixes.ClipOnce(clip.site, update.site)
        self.count_fault(clip.site.file_line, clip.leaves, lambda: new_draft)


def _update_just_missed(clip: ev.GradClipped, cohort: Cohort) -> Update | None:
    """Return the update that has applied the cohort's gradient, if this late clip was meant for it.

    A clip above the step is at the top of the loop, and meant for the next. If something inspected the gradient before
    the step, that may have been another clip, unless a `GradScaler` accounts for it.
    """
    update, backward = cohort.grad.applied_by, cohort.latest.backward
    if not update or not backward or (backward.is_inspected and not backward.began.is_scaled):
        return None
    return update if _is_below(clip.site, update.site) else None


def _is_below(site: Site, other: Site) -> bool:
    """Return whether `site` stands below `other`, at the outermost call in which the two differ."""
    stacks = (reversed((each.file_line, *each.callers)) for each in (site, other))
    return next((line > other_line for line, other_line in zip(*stacks) if line != other_line), False)

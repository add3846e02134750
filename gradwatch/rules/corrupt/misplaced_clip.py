"""This module holds the rule `misplaced-clip`."""

from __future__ import annotations

from gradwatch.ledger.facts import Applied, Clipped
from gradwatch.ledger.records import Cohort, Pass, Update
from gradwatch.ledger.view import LedgerView
from gradwatch.model import events as ev
from gradwatch.model import fixes
from gradwatch.model.requests import Measurement
from gradwatch.model.subjects import Leaf, Line
from gradwatch.rules.common.queries import leaves_in
from gradwatch.rules.engine.rule import TENSORS, Draft, Outbox, Rule, TraceLine, on

_MEASURING = 1e6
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


class MisplacedClip(Rule):
    name = "misplaced-clip"
    group = "Corrupt"
    severity = "warning"
    summary = """
        Clipping had no effect on the update: it ran before backward, after the step, on a spent iterator, or on a
        copy. Or it shrank a partial sum in mid-accumulation.
    """
    why = """
        A clip changes what `.grad` holds at that moment. Before `backward()` there is nothing to clip, and after
        `step()` it is too late. An iterator of parameters is empty once the optimizer has read it, and `clamp`
        without the underscore returns a copy. A clip after every micro-batch shrinks the early ones again and again.
    """
    setup = """
              loss.backward()
        +     nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    """
    mistake = """
              optimizer.zero_grad()
        +     nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        -     nn.utils.clip_grad_norm_(…
    """
    limits = """
        It needs two updates that no other clip protects. A limit of a million or more is taken for a way to measure
        the norm. A clip in mid-accumulation has to shrink the sum in two updates, with the same `backward()` before and
        after it.
    """
    evidence = """
        The norm that the next step applied, or that of the partial sum, against the limit.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._idle: dict[Line, tuple[ev.GradClipped, str, set[Leaf]]] = {}
        self._latest: tuple[ev.GradClipped, Pass] | None = None
        """This is the latest clip that had something to clip, and the pass before it."""
        self._partial: ev.GradClipped | None = None
        """This is a clip that shrank a sum which a pass has added to since."""

    @on(Clipped, if_routine=("_latest",))
    def clipped(self, fact: Clipped) -> None:
        event, cohorts = fact.clip, fact.cohorts
        if event.limit is not None and not event.limit < _MEASURING:
            return
        if not event.is_thrown_away and any(cohort.grad.pending or cohort.grad.is_foreign for cohort in cohorts):
            self._follow(event, cohorts[0])
            return
        if cohorts:
            kind = "copy" if event.is_thrown_away else "late" if any(a.grad.applied_by for a in cohorts) else "early"
        else:
            kind = "elsewhere" if event.given else "empty"
        leaves = self._idle[event.site.place][2] if event.site.place in self._idle else set()
        self._idle[event.site.place] = event, kind, leaves | set(event.leaves)

    def _follow(self, event: ev.GradClipped, cohort: Cohort) -> None:
        pending = cohort.grad.pending
        earlier, self._latest = self._latest, (event, pending[-1]) if pending else None
        if (
            len(pending) > 1
            and cohort.grad.clipped_to == event.limit
            and (not earlier or earlier[1] is not pending[-2])
        ):
            self._ask_for_size(event)
        if earlier and len(pending) > 1 and earlier[1] is pending[-2] and earlier[1].source is pending[-1].source:
            clip = earlier[0]
            if clip.site == event.site and clip.leaves == event.leaves and clip.limit is not None:
                if (draft := self.incidents.get(clip.site.place)) is None or draft.count < 8:
                    self._ask_for_size(event)
                if clip.size is not None and clip.size > clip.limit:
                    self._partial = clip

    def _ask_for_size(self, clip: ev.GradClipped) -> None:
        if not clip.is_by_norm:  # a clip by norm always tells what it measured
            self.ask(Measurement.VALUES, passes=16)

    def _record_partial(self, clip: ev.GradClipped, update: Update) -> None:
        lines = [
            TraceLine("clip", "it shrinks the sum so far", clip.site),
            TraceLine("backward", "the next micro-batch adds to that", update.backward, update.step),
            TraceLine("update", "the update applies the result", update.site, update.step),
        ]
        message = f"clipping in mid-accumulation shrinks the early micro-batches' gradient of {TENSORS}"
        advice = "clip once, after the last `backward()` of the update"
        fresh = Draft(clip.site, message, advice, update.step, lines, least=2, patience=2)
        fresh.evidence = (
            f"a partial sum measured {clip.size:.3g} at step {update.step}, against a limit of {clip.limit:g}"
        )
        fresh.fix = fixes.ClipOnce(clip.site, update.site)
        self.record(clip.site.place, clip.leaves, lambda: fresh)

    @on(Applied, if_routine=("_idle",))
    def applied(self, fact: Applied) -> None:
        if self._partial and not set(self._partial.leaves).isdisjoint(leaves_in(fact.cohorts)):
            self._record_partial(self._partial, fact.update)
            self._partial = None
        fresh = list(leaves_in(cohort for cohort in fact.cohorts if cohort.grad.pending)) if self._idle else []
        exposed = list(
            leaves_in(c for c in fact.cohorts if fresh and c.grad.pending and not c.grad.clipped_to < _MEASURING)
        )
        for place, (clip, kind, leaves) in list(self._idle.items()):
            if fresh and (not leaves or not leaves.isdisjoint(fresh)):
                del self._idle[place]
                if hit := [leaf for leaf in exposed if leaf in leaves or (not leaves and len(exposed) == len(fresh))]:
                    self._record(clip, kind, hit, fact)

    def _record(self, clip: ev.GradClipped, kind: str, leaves: list[Leaf], fact: Applied) -> None:
        text, advice = _KINDS[kind]
        update = fact.update
        lines = [
            TraceLine("clip", text, clip.site),
            TraceLine("backward", "backward computes the gradient", update.backward, update.step),
            TraceLine("update", "the update applies it unclipped", update.site, update.step),
        ]
        if kind in ("copy", "empty", "elsewhere"):
            lines[:2] = lines[1::-1]
        message = f"clipping has no effect on the update of {TENSORS}: {text}"
        repairs = {"copy": fixes.ClipInPlace(clip.site), "empty": fixes.KeepParameters(clip.site)}
        fix = repairs.get(kind, fixes.MoveClip(clip.site, update.backward, update.site))
        fresh = Draft(clip.site, message, advice, update.step, lines, fix=fix, least=2, patience=2)
        draft = self.record(clip.site.place, leaves, lambda: fresh)
        if fact.step and fact.step.norm is not None and not draft.evidence:
            limit = f", against a limit of {clip.limit:g}" if clip.is_by_norm else ""
            draft.evidence = f"the applied norm was {fact.step.norm:.3g} at step {update.step}{limit}"

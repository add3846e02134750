"""This module holds the rule `nonfinite-loss`: the loss is NaN or infinite, though no update applies a NaN.

It reads the run's loss curves, each of which belongs to one model and one `backward()` line. A curve's `values` are its
losses, and `curve.nonfinite` lists the latest backward passes whose loss was not finite. The observer adds the *cause*,
which is the operation that made the value. The observer also reports two endings that no curve shows: a NaN crashes the
program, or a guard skips every `backward()` from some step on. Most other faults of a model hide this finding, as
`nonfinite-grad` does where an update applies a NaN.

The engine calls the `@on` methods as the program runs, and `verdicts` at each *review*, when it collects the *drafts*,
or findings in the making. A pass's `owners` are the optimizers of the tensors that it reaches, with `None` for tensors
that are updated by hand, for which its `hand_model` stands. A *cohort* is the ledger's record of parameters that share
one history.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import takewhile

from gradwatch.ledger.curves import Curve
from gradwatch.ledger.records import HandModel, Owner, Pass
from gradwatch.ledger.view import LedgerView
from gradwatch.model.bounded import BoundedDict
from gradwatch.model.labels import counted
from gradwatch.model.measures import LossesSkipped, LossExplained, NonfiniteCrash
from gradwatch.model.subjects import NonfiniteOrigin, Site
from gradwatch.model.weak import WeakTable
from gradwatch.rules.common import curves, nonfinite
from gradwatch.rules.common.curves import Onset
from gradwatch.rules.common.queries import steps_done
from gradwatch.rules.engine.rule import Draft, Outbox, Rule, TraceLine, on

_FEWEST_APPLIED = 3
_LEAST_APPLIED_SHARE = 1 / 20
"""Where updates follow such losses, a warning needs this many of them, and this share of all the losses."""
_FEWEST_HANDLED = 10
_LEAST_HANDLED_SHARE = 1 / 3
"""Where the program skips their updates or repairs their gradients, it needs these."""
_STREAK = 10
"""A run whose last losses, this many, are all NaN or infinite gets a warning too."""
_FEWEST_SKIPPED_AT_END = 10
_LEAST_SKIPPED_SHARE = 1 / 4
"""The last forward passes, which had no `backward()`, are reported if they come to this many, and to this share of the
number of backward passes."""
_MIN_COUNT_LIVE = 20
"""After this many such losses the finding is shown without waiting for the end of the run."""
_MOST_CAUSES = 256
_ADVICE = "find the first value that is not finite: test the batch, the model's output and each term of the loss"
_MASKED_CLASS = (
    "a class that is masked with `-inf` must get no weight from the target: keep the label itself unmasked, and leave "
    "masked classes out of label smoothing and soft targets"
)


class NonfiniteLoss(Rule):
    """This rule judges, at each review, the curves that hold such a loss, and the way in which the run has ended."""

    name = "nonfinite-loss"
    group = "Outcome"
    severity = "warning"
    summary = """
        A loss is NaN or infinite though every applied gradient is finite, or a NaN from a forward pass ends the
        program.
    """
    why = """
        A mask's backward writes zeros over whatever reaches it, so a row in which every class is masked, as under a
        causal mask that also covers the diagonal, can give a NaN loss and a finite gradient. Every average of that loss
        is NaN, and no best checkpoint is ever chosen. A `GradScaler` or a guard skips such steps without a word, even
        if that is all of them. And a NaN often ends a program far from its source, with a complaint about a value's
        range.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
        - model = …
        - x, y = …
        + model = nn.Linear(4, 6)
        + x, y = torch.randn(6, 4), torch.zeros(6, dtype=torch.long)
        + hidden = torch.ones(6, 6, dtype=torch.bool).triu(1)
        -     loss = …
        +     loss = nn.functional.cross_entropy(model(x).masked_fill(hidden, -torch.inf), y)
    """
    wrong_example_diff = """
        - hidden = …
        + hidden = torch.ones(6, 6, dtype=torch.bool).triu()
    """
    limits = """
        It warns where such losses are frequent or last to the end, and where a NaN ends the program. An occasional one
        is at most a note, and a scaler's first overflows do not count. A batch that is skipped before `backward()` is
        seen only if the run ends that way.
    """
    evidence = """
        How many losses were not finite, and whether updates followed them. It also gives the operation that made the
        first, and the learning rate and the gradient's norm around that step.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._causes = BoundedDict[tuple[Site, Owner | HandModel], NonfiniteOrigin](_MOST_CAUSES)
        """This holds the operation at fault for each `backward()` call and model."""
        self._latest_cause: tuple[Pass, NonfiniteOrigin] | None = None
        """A cause waits here until its pass has reached some tensors, which tells whose model it belongs to."""
        self._onsets = WeakTable[Curve, Onset]()
        self._ending: NonfiniteCrash | LossesSkipped | None = None
        self._passes_at_ending = 0
        """The ending came after this many backward passes. It no longer holds once another pass has run."""

    @on(LossExplained)
    def explained(self, event: LossExplained) -> None:
        """Take the cause of the latest pass's loss."""
        self._assign_cause()
        if self.ledger.latest:
            self._latest_cause = self.ledger.latest, event.cause

    def _assign_cause(self) -> None:
        """Keep the first cause for each model at each `backward()` line, until a later pass locates it better."""
        if self._latest_cause is None:
            return
        backward, cause = self._latest_cause
        if backward.owners:
            self._latest_cause = None
        for owner in [owner or backward.hand_model for owner in backward.owners]:
            earlier = self._causes.get((cause.backward, owner))
            if earlier is None and not cause.origin.is_traced:
                # The line is unknown, or borrowed from a similar graph that another branch or model may have made.
                self.ask_for_lines()
            if earlier is None or _is_better_located(cause, earlier):
                self._causes[cause.backward, owner] = cause

    @on(NonfiniteCrash, LossesSkipped)
    def ended(self, event: NonfiniteCrash | LossesSkipped) -> None:
        """Note a crash, or skipped passes at the end if they are a sizeable part of the run."""
        fewest = max(_FEWEST_SKIPPED_AT_END, _LEAST_SKIPPED_SHARE * self.ledger.backwards)
        if isinstance(event, NonfiniteCrash) or event.passes >= fewest:
            self._ending = event
            self._passes_at_ending = self.ledger.backwards

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        """Report the curves. Where they give no warning, report the ending in their place."""
        self._assign_cause()
        drafts = [
            draft for curve in self.ledger.losses() if curve.nonfinite and (draft := self._draft_for_curve(curve))
        ]
        has_only_notes = all(draft.severity == "note" for draft in drafts)
        if self._ending and self._passes_at_ending == self.ledger.backwards and has_only_notes:
            drafts = [self._draft_for_ending(self._ending)]
        yield from curves.one_for_each_line(drafts)

    def _draft_for_curve(self, curve: Curve) -> Draft | None:
        """Describe a curve's NaN or infinite losses, or return `None` if they are few and the program deals with
        them."""
        series = curve.values
        passes = curve.nonfinite
        if curve not in self._onsets:
            self._onsets[curve] = curves.onset(self.ledger, curve, series.nonfinite_from)
        is_applied = 2 * sum(backward.is_applied for backward in passes) > len(passes)
        # The program may repair the gradient by writing to it, as with `nan_to_num_`.
        is_repaired = any(cohort.counts.writes for cohort in self.ledger.cohorts_of(curve.leaves))
        is_handled = is_repaired or not is_applied
        is_frequent = _is_frequent(curve, is_handled)
        if is_handled and not is_frequent:
            return None
        # A search for a learning rate, or a sweep in which other trials learn, is expected to blow up at times.
        is_trial = curves.is_lr_search(self.ledger.updates_of(curve)) or curves.is_one_trial(self.ledger, curve)
        is_expected = is_trial and math.isfinite(series.first[0])
        kinds = {"NaN" if math.isnan(backward.loss or 0.0) else "infinite" for backward in passes}
        what = "NaN or infinite" if len(kinds) > 1 else kinds.pop()
        owners = (curve.model, *passes[0].owners)  # a curve may have been handed on to a newer optimizer since
        cause = next(filter(None, (self._causes.get((curve.site, owner)) for owner in owners)), None)
        onset = self._onsets[curve]
        draft = _draft(f"the loss is {what}", cause, onset, "backward", "backward is called on it", curve.site)
        if what == "infinite" and cause and cause.origin.operation in ("LogSoftmax", "NllLoss"):
            draft.help = _MASKED_CLASS
        fate = "updates went ahead" if is_applied else "no update followed"
        draft.evidence = f"{series.nonfinite:,} of {counted(series.size, 'loss')} were not finite, and {fate}"
        draft.leaves = dict.fromkeys(curve.leaves)
        draft.count = series.nonfinite
        draft.min_count_to_report_live = _MIN_COUNT_LIVE
        draft.severity = None if is_frequent and not is_expected else "note"
        return draft

    def _draft_for_ending(self, event: NonfiniteCrash | LossesSkipped) -> Draft:
        """Describe a run that a NaN has crashed, or whose last passes were all skipped.

        It concerns the model that computed the NaN, or where that is not known, the latest.
        """
        leaves = set(event.leaves if isinstance(event, NonfiniteCrash) else ())
        own = [curve for curve in self.ledger.losses() if not leaves or not leaves.isdisjoint(curve.leaves)]
        curve = max(own, key=lambda candidate: candidate.last_pass, default=None)
        step = steps_done(self.ledger, leaves) + 1 if leaves else event.step
        onset = Onset(step, last_ok_step=None, values=[], lines=[], has_lr_jump=False)
        if curve:
            onset = curves.onset(self.ledger, curve, step)
        if isinstance(event, NonfiniteCrash):
            message = "a NaN or infinite value from the forward pass ends the program"
            draft = _draft(message, event.cause, onset, "read", "the exception is raised here", event.site)
            draft.names = () if event.name.startswith("<") else (event.name,)  # a name in angle brackets is made up
        else:
            message = "the loss is NaN or infinite at the end of the run, and training has stopped"
            draft = _draft(message, event.cause, onset, "backward", "backward is no longer called", event.site)
            draft.evidence = f"about {counted(event.passes, 'forward pass')} at the end had no backward pass"
        draft.related = set(curve.leaves if curve else ())
        draft.count = 1
        return draft


def _is_frequent(curve: Curve, is_handled: bool) -> bool:
    """Return whether enough of a curve's losses are not finite for a warning, or all its latest ones are."""
    series = curve.values
    count = series.nonfinite
    if curve.nonfinite[0].began.is_scaled and count < series.size:  # a `GradScaler` may overflow at the very start
        count -= sum(bucket.size for bucket in takewhile(lambda bucket: bucket.mean is None, series.buckets))
    fewest = _FEWEST_HANDLED if is_handled else _FEWEST_APPLIED
    share = _LEAST_HANDLED_SHARE if is_handled else _LEAST_APPLIED_SHARE
    is_stuck = series.size >= _STREAK and not any(map(math.isfinite, series.last(_STREAK)))
    return is_stuck or count >= max(fewest, share * series.size)


def _is_better_located(new: NonfiniteOrigin, earlier: NonfiniteOrigin) -> bool:
    """Return whether the earlier cause has no line, or only an inferred one where the new has traced the same fault."""
    if not earlier.origin.site.line:
        return True
    is_same_fault = (new.origin.operation, new.phase) == (earlier.origin.operation, earlier.phase)
    return earlier.origin.is_inferred and new.origin.is_traced and is_same_fault


def _draft(message: str, cause: NonfiniteOrigin | None, onset: Onset, kind: str, text: str, site: Site) -> Draft:
    """Make a draft that blames the cause's line if that is known, and otherwise `site`, which `kind` and `text`
    describe.
    """
    lines = [*onset.lines, TraceLine(kind, text, site, onset.step)]
    if cause is None:
        return Draft(site, message, _ADVICE, onset.step, lines, values=onset.values)
    lines.insert(-1, nonfinite.made(cause, onset.step))
    advice = nonfinite.advice(cause, _ADVICE)
    values = nonfinite.values(cause) + onset.values
    return Draft(
        cause.origin.site if cause.origin.site.line else site, message, advice, onset.step, lines, values=values
    )

"""This module holds the rule `missing-step`: gradients are computed again and again, and no update applies them.

It has three diagnoses: `optimizer.step()` never runs; an update by hand is computed into a new tensor and dropped; or
the optimizer was given no tensor at all. For the second it asks for a trace of the program's operations. The rule
`rebound-leaf` analyses that, and sends `UpdateDropped`.

The engine calls the `@on` methods as the program runs, and `verdicts` each time that it collects findings. A *draft* is
a finding in the making. A *cohort* is the ledger's record of leaf tensors that share one history. A *move* is a change
of the weights outside any `optimizer.step()`. A pass's `source` sums up its `backward()` line, and `source.update` is
the latest update that applied that line's gradient. Its `consumers` are the optimizers that have applied it, with
`None` for a use by hand.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator

from gradwatch.ledger.facts import Applied, FirstRead, Wasted
from gradwatch.ledger.records import BackwardSite, Cohort, OptimizerRecord
from gradwatch.ledger.view import LedgerView
from gradwatch.model import fixes
from gradwatch.model.bounded import BoundedDict
from gradwatch.model.labels import counted
from gradwatch.model.probe_events import UpdateDropped
from gradwatch.model.requests import Measurement
from gradwatch.model.subjects import Leaf, Site
from gradwatch.model.trace import Purpose
from gradwatch.model.values import Severity
from gradwatch.rules.common.queries import grouped, leaves_in, read_in_vain, trains_modules
from gradwatch.rules.engine.rule import PROVISIONAL_AFTER, TENSOR_NAMES, Draft, Outbox, Rule, TraceLine, on

_MOST_TRACES = 3
"""A trace is requested after at most this many backward passes of the run."""
_MOST_SITES = 64
_MOST_OPTIMIZERS = 16
_MIN_READS_AT_END = 2
_MIN_READS_LIVE = 8
"""A dropped update is reported after this many reads of the gradient: at the end of the run, and while it goes on."""
_MIN_PASSES_AT_END = 4
"""At the end of the run, this many backward passes without an update are enough for a finding."""
_LONGEST_ACCUMULATION = 10 * PROVISIONAL_AFTER
"""A gradient that is not being cleared may be accumulating, for up to this many passes."""


class MissingStep(Rule):
    """This rule looks at each review for tensors that have had several backward passes and no update."""

    name = "missing-step"
    group = "Lost"
    severity = "error"
    summary = """
        Gradients are computed again and again, and no update ever runs.
    """
    why = """
        `backward()` only fills `.grad`. The weights change when `optimizer.step()` or a hand-written update runs. A
        scheduler's `step()` changes only the learning rate.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` before this diff, and after it.
    wrong_example_diff = """
        -     optimizer.step()
    """
    limits = """
        Where no optimizer holds the tensors it is a note, since timing loops and tests look the same. Where the same
        `backward()` call trains another model it is a warning, or a note if that model's passes are sometimes thrown
        away too. Gradient that is never cleared may be a
        long accumulation, so the finding comes late.
    """
    evidence = """
        The number of backward passes that no update followed.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._suspects: list[Leaf] = []
        """These leaves may have their update dropped, and are to be followed in the next trace."""
        self._asked_at: set[int] = set()
        """A trace was requested after each of the passes with these numbers."""
        self._dropped: dict[Leaf, Site] = {}
        """This holds the line at which each leaf's update was computed and dropped."""
        self._empty_optimizer: OptimizerRecord | None = None
        self._before_empty_step: BackwardSite | None = None
        """That optimizer has stepped and holds no tensor, and this `backward()` call came last before its step."""
        self._wasted_for = BoundedDict[BackwardSite, set[OptimizerRecord]](_MOST_SITES)
        """For each `backward()` call, this holds the optimizers that had a pass of their model alone cleared unused."""

    @on(Wasted)
    def wasted(self, fact: Wasted) -> None:
        """Note the optimizer of a pass that nothing used, if the pass reached no other."""
        source, owners = fact.backward.source, fact.backward.owners
        if source not in self._wasted_for:
            self._wasted_for[source] = set()
        if len(owners) == 1 and len(self._wasted_for[source]) < _MOST_OPTIMIZERS:
            self._wasted_for[source].update(filter(None, owners))

    @on(Applied, skip_routine=True)
    def applied(self, fact: Applied) -> None:
        """Note an optimizer that steps although it holds no tensor. Such a step is never routine."""
        if (optimizer := fact.update.owner) and not optimizer.leaves and optimizer.has_empty_group:
            self._empty_optimizer = optimizer
            self._before_empty_step = self.ledger.latest.source if self.ledger.latest else None

    @on(FirstRead)
    def read(self, fact: FirstRead) -> None:
        """Ask for a trace when a gradient is read a second time, before any update or change of its weights."""
        cohort = fact.cohort
        number = self.ledger.backwards
        is_second_read = cohort.counts.reads == 1  # this read is not counted yet
        if not is_second_read or cohort.counts.moves or cohort.counts.updates or self.ledger.updates:
            return
        if len(self._asked_at) < _MOST_TRACES or number in self._asked_at:
            earlier = self._suspects if number in self._asked_at else []
            self._suspects = [*earlier, *cohort.leaves]
            self._asked_at.add(number)
            self.ask(Measurement.FORWARD_TRACE, self._suspects, passes=2, purpose=Purpose.DROPPED_UPDATES)

    @on(UpdateDropped)
    def dropped(self, event: UpdateDropped) -> None:
        """Note a dropped update. One that is assigned to the leaf's own variable is for `rebound-leaf`."""
        if not event.variable:
            self._dropped[event.leaf] = event.site

    def _dropped_updates(self) -> Iterator[Draft]:
        """Yield a draft for each `backward()` line whose tensors have their updates dropped, and still never change."""
        unchanged = read_in_vain(self.ledger, self._dropped)
        by_site = grouped(unchanged, lambda cohort: cohort.latest.backward and cohort.latest.backward.site)
        for cohorts in by_site.values():
            first = cohorts[0]
            leaves = dict.fromkeys(leaves_in(cohorts))
            site = Site(*min(self._dropped[leaf].file_line for leaf in leaves if leaf in self._dropped))
            yield Draft(
                site,
                f"the update of {TENSOR_NAMES} is computed and dropped",
                "update in place: `-=` under `torch.no_grad()`, or `sub_` with the underscore",
                first.first_step,
                [TraceLine("read", "this makes a new tensor, which nothing keeps", site)],
                leaves,
                count=first.counts.reads,
                evidence=_evidence(first),
                min_count_to_report_at_end=_MIN_READS_AT_END,
                min_count_to_report_live=_MIN_READS_LIVE,
            )

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        """Report the dropped updates, an optimizer that holds nothing, and the optimizers that never step."""
        if self._dropped:
            yield from self._dropped_updates()
        cohorts = list(self.ledger.cohorts())
        if self._empty_optimizer:
            source = self._before_empty_step
            others = {cohort for cohort in cohorts if _is_trained_elsewhere(cohort, source)}
            own = [cohort for cohort in cohorts if cohort not in others]
            if not any(cohort.counts.updates or cohort.counts.moves > 1 for cohort in own):
                yield _holds_nothing(self._empty_optimizer, leaves_in(own), is_only_model=not others)
                cohorts = [cohort for cohort in cohorts if cohort in others]
        for group in grouped(filter(self._is_waiting, cohorts), self._cause).values():
            yield self._never_steps(group, is_cut_short)

    def _cause(self, cohort: Cohort) -> Hashable:
        """Return what the cohorts of one finding share, or `None` for all those that no optimizer holds.

        It is their `backward()` call, and the optimizer's name unless that call does train other models.
        """
        if not cohort.optimizers:
            return None
        source = self._source(cohort)
        return source, None if source.update else cohort.optimizers[-1].name

    def _source(self, cohort: Cohort) -> BackwardSite:
        """Return the `backward()` call that a step should follow.

        That is the latest to reach the cohort. If it trains another model, one whose gradient nothing uses is
        preferred.
        """
        assert cohort.latest.backward
        latest = cohort.latest.backward.source
        if not latest.update:
            return latest
        optimizer = cohort.optimizers[-1] if cohort.optimizers else None
        unused = (source for source in self.ledger.sites() if not source.consumers and source.passes > 1)
        return next((source for source in unused if optimizer in source.owners), latest)

    def _never_steps(self, cohorts: list[Cohort], is_cut_short: bool) -> Draft:
        """Describe cohorts that get gradients and no update.

        It is an error, but only a warning if their `backward()` call does train something else, and a note without an
        optimizer. It is a note too if that call's passes are also thrown away for a model that does train. The program
        is then seen to choose which passes to apply, as among candidates or experts.
        """
        first = max(cohorts, key=lambda cohort: cohort.counts.backwards)
        optimizer = first.optimizers[-1] if first.optimizers else None
        source = self._source(first)
        severity: Severity | None = None
        fix = None
        if optimizer:
            call = f"`{optimizer.name}.step()`"
            others = {cohort.optimizers[-1].name for cohort in cohorts} - {optimizer.name}
            likewise = f", nor that of {counted(len(others), 'other optimizer')}" if others else ""
            message = f"{call} never runs{likewise}, so the gradients of {TENSOR_NAMES} are never applied"
            advice = f"call {call} after `backward()`, and check that any condition around it comes true"
            if any(other.steps for other in self._wasted_for.get(source, ())):
                severity = "note"
            elif source.update:
                severity = "warning"
            # Where the call takes turns between models, a step after it would run for the others' passes too.
            if others or (source.update and source.passes > first.counts.backwards):
                advice = "step each optimizer after its own model's `backward()`, and check any condition around that"
            else:
                fix = fixes.AddStep(source.site, optimizer.name)
        else:
            message = f"the gradients of {TENSOR_NAMES} are computed again and again, and nothing uses them"
            advice = "to train, update the tensors after `backward()`, with an optimizer's `step()` or by hand"
            severity = "note"
        may_be_accumulating = first.counts.clears < 2
        # A run that was stopped from outside (`is_cut_short`) may have been in mid-accumulation, so it waits as long.
        min_count = _LONGEST_ACCUMULATION if may_be_accumulating else PROVISIONAL_AFTER
        return Draft(
            source.site,
            message,
            advice,
            first.first_step,
            [
                TraceLine("optimizer", "the optimizer is created", optimizer.made_at if optimizer else None),
                TraceLine("backward", "backward computes the gradient, and no update follows", source.site),
                TraceLine("clear", "it is cleared unused", first.latest.clear),
            ],
            dict.fromkeys(leaves_in(cohorts)),
            count=first.counts.backwards,
            evidence=_evidence(first),
            fix=fix,
            severity=severity,
            min_count_to_report_at_end=min_count if is_cut_short and may_be_accumulating else _MIN_PASSES_AT_END,
            min_count_to_report_live=min_count,
        )

    def _is_waiting(self, cohort: Cohort) -> bool:
        """Return whether the cohort gets gradients that seem meant for an update, and nothing has ever used them."""
        backward, counts = cohort.latest.backward, cohort.counts
        if not backward or counts.updates or counts.reads or counts.writes or not math.isfinite(backward.loss or 0.0):
            return False
        if cohort.is_stepped or None in backward.source.consumers:
            return False
        if backward.source.update:  # the same line trains other tensors, and may only be passing through these
            return bool(cohort.optimizers) and not cohort.is_evaluating and trains_modules(backward.source)
        return not backward.is_used and (bool(cohort.optimizers) or not self.ledger.updates)


def _evidence(cohort: Cohort) -> str:
    return f"{counted(cohort.counts.backwards, 'backward pass')} reached these tensors, and no update did"


def _is_trained_elsewhere(cohort: Cohort, source: BackwardSite | None) -> bool:
    """Return whether the cohort belongs to another model: it trains, while this `backward()` call trains nothing."""
    latest = cohort.latest.backward
    return bool(source and not source.update and cohort.counts.updates and latest and latest.source is not source)


def _holds_nothing(optimizer: OptimizerRecord, all_leaves: Iterable[Leaf], is_only_model: bool) -> Draft:
    """Describe an optimizer without tensors. The draft hides other findings about `all_leaves` not training."""
    return Draft(
        optimizer.made_at or optimizer.last_step,
        f"{'nothing trains' if is_only_model else 'a loss trains nothing'}: {optimizer.label} holds no tensor",
        "check the filter that chooses the parameters, and that it runs after they are added and unfrozen",
        first_step=1,
        lines=[
            TraceLine("optimizer", "the optimizer is given no tensor", optimizer.made_at),
            TraceLine("update", "so this step changes nothing", optimizer.last_step, step=1),
        ],
        related=set(all_leaves),
        count=optimizer.steps,
        evidence=f"{counted(optimizer.steps, 'step')} changed no tensor",
        min_count_to_report_live=PROVISIONAL_AFTER,
    )

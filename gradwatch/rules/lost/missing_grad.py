"""This module holds the rule `missing-grad`: a tensor that is meant to be trained gets no gradient.

When a step skips a tensor because its `.grad` is `None`, the rule asks for a trace of the next forward pass.
`find_cuts.py` reads from it whether the tensor is unused, or is behind a *cut* such as `detach()`. The tensor may
*never* have had a gradient, or have lost it *late*, after training at first. One that gets a gradient on some steps, as
an expert does, is left alone. The rule also reports frozen tensors that were meant to train, an update by hand that
finds only zeros, and the errors from a loss without a graph or a `.grad` of `None`. `missing_grad_drafts.py` words the
findings. `rules/engine/runner.py` calls the methods marked with `@on`, and `verdicts` at each review. A *draft* is a
finding in the making; see `rules/engine/rule.py`. A *cohort* is a set of leaf tensors with one history; see
`ledger/__init__.py`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gradwatch.ledger.facts import FedAgain, FirstRead, Skipped
from gradwatch.ledger.records import Cohort, MissingGradStreak, OptimizerRecord
from gradwatch.ledger.view import LedgerView
from gradwatch.model import events as ev
from gradwatch.model.crash_events import NoGradient
from gradwatch.model.probe_events import CutTraced
from gradwatch.model.requests import Measurement
from gradwatch.model.subjects import Leaf, Origin, Site
from gradwatch.model.trace import ForwardTrace, Purpose
from gradwatch.rules.common.queries import first_leaf, grouped, is_fatal_or_stops_training, leaves_in
from gradwatch.rules.engine.rule import Draft, Outbox, Rule, on
from gradwatch.rules.engine.streaks import Streak
from gradwatch.rules.lost import missing_grad_drafts as drafts
from gradwatch.rules.lost.find_cuts import find_cuts
from gradwatch.rules.lost.missing_grad_drafts import Cause

_LATE_TRACE = 8
"""A tensor that trained at first is traced after this many steps without a gradient."""
_PASSES_PER_MODEL = 32


class _ReadsOfZeros(NamedTuple):
    """This counts the steps in which an update by hand has read only zeros, since the leaf's latest real update."""

    updates: int
    streak: Streak


class MissingGrad(Rule):
    """This rule has skipped tensors traced, and at each review reports those that are still skipped."""

    name = "missing-grad"
    group = "Lost"
    severity = "warning"
    summary = """
        A tensor that is being optimized never gets a gradient: the graph is cut, or the tensor is unused or frozen by
        mistake.
    """
    why = """
        Gradient flows only along operations that autograd recorded. `detach()`, `.data`, `item()`, NumPy,
        `torch.tensor([...])`, `argmax`, `sample()` and `no_grad` all give values with no record. What lies before the
        cut keeps a `.grad` of `None`, and the optimizer skips it without a word.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
        -     loss = …
        +     hidden = model[:2](x)
        +     loss = nn.functional.mse_loss(model[2](hidden), y)
    """
    wrong_example_diff = """
        -     hidden = …
        +     hidden = model[:2](x).detach()
    """
    limits = """
        The cut is found by tracing the next forward pass, so not under `torch.compile` or a debugger. A layer that is
        unused, or whose output is returned and not needed, is a note. Frozen tensors among trained ones and idle
        experts are silent. Where nothing trains, it is an error.
    """
    evidence = """
        The share of the weights that got no update, and for how many steps.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._traces: dict[Leaf, CutTraced] = {}
        """This holds what a forward trace has shown of each leaf."""
        self._untraced: set[Leaf] = set()
        """These leaves wait for a trace."""
        self._intermittent: set[tuple[tuple[int, ...], str]] = set()
        """These are the kinds of leaf that get a gradient on some steps and not on others."""
        self._reads_of_zeros: dict[Leaf, _ReadsOfZeros] = {}

    @on(FedAgain)
    def fed_again(self, fact: FedAgain) -> None:
        for cohort in fact.cohorts:
            self._note_intermittent(cohort)

    def _note_intermittent(self, cohort: Cohort) -> None:
        """Note that the cohort gets a gradient only on some steps, and forget its traces.

        A mixture of experts gets here on every step, so the work is done only now and then unless there are traces.
        """
        if cohort.counts.updates < 4 or cohort.counts.updates % 64 == 0 or self._traces:
            self._intermittent.update(map(_kind_of_leaf, cohort.leaves))
            if self._traces:
                for leaf in cohort.leaves:
                    self._traces.pop(leaf, None)

    @on(Skipped)
    def skipped(self, fact: Skipped) -> None:
        """Have skipped leaves traced: at once if they never had a gradient, and after a few steps if they lost it."""
        for cohort in fact.cohorts:
            streak = cohort.latest.streak
            if not streak or (steps := streak.steps) not in (1, _LATE_TRACE) or cohort.is_frozen:
                continue
            if steps == 1 and cohort.counts.updates and streak.steps_before:
                self._note_intermittent(cohort)
            is_due = steps == 1 if _is_never(cohort, streak) else steps == _LATE_TRACE and _is_late(cohort, streak)
            if is_due and not streak.is_by_clear:
                self._trace(leaf for leaf in cohort.leaves if not leaf.replaced_at and leaf not in self._traces)

    def _trace(self, leaves: Iterable[Leaf]) -> None:
        before = len(self._untraced)
        self._untraced.update(leaves)
        if len(self._untraced) > before:
            self._ask_for_trace()

    def _ask_for_trace(self) -> None:
        """Renew the request for the waiting leaves, for long enough that all the models can take a turn, or withdraw
        it.
        """
        models = max(sum(1 for _ in self.ledger.optimizers()), 1)
        passes = _PASSES_PER_MODEL * models if self._untraced else -1
        self.ask(Measurement.FORWARD_TRACE, self._untraced, passes, Purpose.CUTS)

    @on(FirstRead)
    def read(self, fact: FirstRead) -> None:
        """Count an update by hand that reads the zeros of a clear. With no optimizer, that is how a late cut shows."""
        cohort, grad, latest = fact.cohort, fact.cohort.grad, self.ledger.latest
        if not grad.is_zero or grad.pending or grad.is_foreign or cohort.optimizers:
            return
        if not cohort.counts.updates or not latest or cohort.latest.backward is latest:
            return
        reads = self._reads_of_zeros.get(first_leaf(cohort))
        if reads is None or reads.updates != cohort.counts.updates:
            reads = _ReadsOfZeros(cohort.counts.updates, Streak())
        reads.streak.mark_seen(latest.step)
        self._reads_of_zeros.update(dict.fromkeys(cohort.leaves, reads))
        if latest.step == reads.streak.first_step + _LATE_TRACE:
            self._trace(cohort.leaves)

    @on(ForwardTrace)
    def analyse(self, trace: ForwardTrace) -> None:
        """Find the cuts in a trace, and send the results round as events, since the ledger keeps them too."""
        if trace.purpose is Purpose.CUTS:
            for finding in find_cuts(trace):
                self.outbox.dispatch(finding)

    @on(CutTraced)
    def traced(self, event: CutTraced) -> None:
        self._traces.update(dict.fromkeys(event.leaves, event))
        self._untraced.difference_update(event.leaves)
        self._ask_for_trace()

    @on(ev.LeavesDied)
    def died(self, event: ev.LeavesDied) -> None:
        """Forget freed leaves, but keep the traces of those that are still to be reported."""
        self._untraced.difference_update(event.leaves)
        if self._traces or self._reads_of_zeros:
            for leaf in event.leaves:
                self._reads_of_zeros.pop(leaf, None)
                if not (cohort := self.ledger.cohort_of(leaf)) or not cohort.streak or len(self._traces) > 50_000:
                    self._traces.pop(leaf, None)

    @on(NoGradient)
    def crashed(self, event: NoGradient) -> None:
        """Count an error from a loss without a graph, or from a `.grad` of `None`. It is a note while the program has
        caught it.
        """
        draft = self.count_fault(event.site.file_line, [], lambda: drafts.crash(event, self.ledger.step))
        draft.severity = "error" if event.is_fatal else "note"
        draft.related.update(leaves_in(self.ledger.cohorts()))

    is_standing = is_fatal_or_stops_training

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        """Give a draft for each optimizer and cause, and for each cut that stops an update by hand."""
        cohorts = list(self.ledger.cohorts())
        skipped = {cohort: cohort.streak for cohort in cohorts if cohort.streak and not cohort.streak.is_by_clear}
        # What the program moves itself is a target network or an average, unless it moves the trained tensors too.
        if not all(cohort.counts.moves for cohort in cohorts if cohort.counts.updates):
            skipped = {cohort: streak for cohort, streak in skipped.items() if cohort.counts.moves < 2}
        for optimizer, group in grouped(skipped, lambda cohort: skipped[cohort].optimizer).items():
            yield from self._judge_optimizer(optimizer, {cohort: skipped[cohort] for cohort in group})
        yield from self._judge_updates_by_hand()

    def _judge_optimizer(self, optimizer: OptimizerRecord, skipped: dict[Cohort, MissingGradStreak]) -> Iterator[Draft]:
        """Group the leaves that one optimizer skips by their cause, and grade each group."""
        is_all_frozen = sum(len(cohort.leaves) for cohort in skipped if cohort.is_frozen) == len(optimizer.leaves)
        is_all_skipped = sum(len(cohort.leaves) for cohort in skipped) == len(optimizer.leaves)
        by_cause: dict[Cause, dict[Leaf, Cohort]] = {}
        for cohort, streak in skipped.items():
            if cohort.is_frozen or _is_never(cohort, streak) or self._traces:
                for leaf in cohort.leaves:
                    if cause := self._cause(leaf, cohort, streak, is_all_frozen, is_all_skipped):
                        by_cause.setdefault(cause, {})[leaf] = cohort
        for cause, leaves in by_cause.items():
            draft = self._draft(cause, leaves, skipped)
            if is_all_skipped and not self._has_anything_trained():
                draft.severity, draft.message = "error", f"nothing trains: {draft.message}"
            elif is_all_skipped and optimizer.first_pass == optimizer.last_pass < self.ledger.backwards:
                continue  # it was stepped with no backward pass in between, as to plot a schedule
            elif isinstance(cause, str) and (not is_all_skipped or cause in ("unused", "frozen")):
                draft.severity = "note"
            yield draft

    def _has_anything_trained(self) -> bool:
        return any(cohort.counts.updates or cohort.counts.moves > 1 for cohort in self.ledger.cohorts())

    def _cause(
        self, leaf: Leaf, cohort: Cohort, streak: MissingGradStreak, is_all_frozen: bool, is_all_skipped: bool
    ) -> Cause | None:
        """Tell why the optimizer skips a leaf, or give `None` if that is likely meant, or is for another rule."""
        trace = self._traces.get(leaf)
        if leaf.replaced_at:  # `orphaned-param` reports it
            return None
        if cohort.is_frozen:
            if leaf.false_flag and leaf.false_flag.value:
                return leaf.false_flag._replace(holder=leaf.false_flag.holder if leaf.false_flag.on_module else "")
            return "frozen" if is_all_frozen and not streak.steps_before else None
        if trace and trace.is_only_a_choice and not is_all_skipped:
            return "choice" if _is_never(cohort, streak) else None
        if trace and trace.cut and (_is_never(cohort, streak) or _is_late(cohort, streak)):
            return Origin("", Site(*trace.cut.site.file_line))  # only the line, so that its cuts make one finding
        is_waiting_its_turn = not is_all_skipped and (leaf.is_alternative or _kind_of_leaf(leaf) in self._intermittent)
        if not _is_never(cohort, streak) or not leaf.size or is_waiting_its_turn:
            return None
        if trace and trace.dead_end and not trace.dead_end.library:
            return Site(*trace.dead_end.file_line)
        if trace is None or trace.is_used is None:
            return "untraced"
        return "unreached" if trace.is_used else "unused"

    def _draft(self, cause: Cause, leaves: dict[Leaf, Cohort], streaks: dict[Cohort, MissingGradStreak]) -> Draft:
        """Describe leaves with one cause. The first of them gives the step, and the details of a cut."""
        leaf = min(leaves, key=lambda leaf: leaf.order)
        cohort, trace = leaves[leaf], self._traces.get(leaf)
        if isinstance(cause, Origin) and trace and trace.cut:
            cause = trace.cut
        is_late = not _is_never(cohort, streaks[cohort]) and not cohort.is_frozen
        return drafts.skipped_by_optimizer(self.ledger, cause, list(leaves), streaks[cohort], is_late)

    def _judge_updates_by_hand(self) -> Iterator[Draft]:
        by_cut: dict[Origin, list[Leaf]] = {}
        for leaf, reads in self._reads_of_zeros.items():
            cohort, trace = self.ledger.cohort_of(leaf), self._traces.get(leaf)
            if cohort and cohort.counts.updates == reads.updates and trace and trace.cut:
                by_cut.setdefault(trace.cut, []).append(leaf)
        for cut, leaves in by_cut.items():
            yield drafts.cut_off_by_hand(self.ledger, cut, leaves, self._reads_of_zeros[leaves[0]].streak)


def _is_never(cohort: Cohort, streak: MissingGradStreak) -> bool:
    """Tell whether this optimizer has never found a gradient on the cohort."""
    return not streak.steps_before or not cohort.counts.updates


def _is_late(cohort: Cohort, streak: MissingGradStreak) -> bool:
    """Tell whether the cohort got a gradient on nearly every step before it got none."""
    return cohort.counts.updates >= 0.95 * streak.steps_before


def _kind_of_leaf(leaf: Leaf) -> tuple[tuple[int, ...], str]:
    """Give what one expert's tensor has in common with another's: its shape, and the last part of its name."""
    return leaf.shape, leaf.name.rpartition(".")[2]

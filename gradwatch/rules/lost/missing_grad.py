"""This module holds the rule `missing-grad`: a tensor that is meant to be trained gets no gradient.

When a step skips a tensor because its `.grad` is `None`, the rule asks for a trace of the next forward pass.
`find_cuts.py` reads from it whether the tensor is unused, or is behind a *cut* such as `detach()`. The tensor may
*never* have had a gradient, or have lost it *late*, after training at first. A late loss is reported only if a cut is
found. A tensor that gets a gradient on some steps, as an expert does, is left alone.

The rule also reports frozen tensors that were meant to train, an update by hand that finds only zeros, and the errors
from a loss without a graph or a `.grad` of `None`. `missing_grad_drafts.py` words the findings.

The engine calls the `@on` methods as the program runs, and `verdicts` each time that it collects findings. A *draft* is
a finding in the making. A *cohort* is the ledger's record of leaf tensors that share one history. Its `streak` is the
unbroken series of steps that have skipped it, which `is_by_clear` if it did get a gradient and lost that to a clear. A
*move* is a change of the weights outside any `optimizer.step()`.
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
from gradwatch.rules.common.queries import first_leaf, grouped, is_fatal_or_stops_training, leaves_in, steps_done
from gradwatch.rules.engine.rule import Draft, Outbox, Rule, on
from gradwatch.rules.engine.streaks import Streak
from gradwatch.rules.lost import missing_grad_drafts as drafts
from gradwatch.rules.lost.find_cuts import find_cuts
from gradwatch.rules.lost.missing_grad_drafts import Cause

_STEPS_BEFORE_LATE_TRACE = 8
"""A tensor that trained at first is traced after this many steps without a gradient."""
_PASSES_PER_MODEL = 32
"""A request for a trace lasts this many backward passes for each optimizer."""
_MOST_TRACES = 50_000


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
        """Note the cohorts that get a gradient again after steps that skipped them."""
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
            if not streak or cohort.is_frozen:
                continue
            steps = streak.steps
            if steps not in (1, _STEPS_BEFORE_LATE_TRACE):
                continue
            if steps == 1 and cohort.counts.updates and streak.steps_before:
                self._note_intermittent(cohort)
            if _never_had_gradient(cohort, streak):
                is_due = steps == 1
            else:
                is_due = steps == _STEPS_BEFORE_LATE_TRACE and _had_gradient_regularly(cohort, streak)
            if is_due and not streak.is_by_clear:
                self._trace(leaf for leaf in cohort.leaves if not leaf.replaced_at and leaf not in self._traces)

    def _trace(self, leaves: Iterable[Leaf]) -> None:
        before = len(self._untraced)
        self._untraced.update(leaves)
        if len(self._untraced) > before:
            self._ask_for_trace()

    def _ask_for_trace(self) -> None:
        """Renew the request for a trace of the waiting leaves, or withdraw it if there are none."""
        if self._untraced:
            models = max(sum(1 for _ in self.ledger.optimizers()), 1)
            self.ask(Measurement.FORWARD_TRACE, self._untraced, _PASSES_PER_MODEL * models, Purpose.CUTS)
        else:
            self.withdraw(Measurement.FORWARD_TRACE, Purpose.CUTS)

    @on(FirstRead)
    def read(self, fact: FirstRead) -> None:
        """Count an update by hand that reads the zeros of a clear. With no optimizer, that is how a late cut shows."""
        cohort = fact.cohort
        grad = cohort.grad
        latest = self.ledger.latest  # the latest backward pass of the whole run
        if not grad.is_zero or grad.pending or grad.is_foreign or cohort.optimizers:
            return
        if not cohort.counts.updates or not latest or cohort.latest.backward is latest:
            return
        reads = self._reads_of_zeros.get(first_leaf(cohort))
        if reads is None or reads.updates != cohort.counts.updates:
            reads = _ReadsOfZeros(cohort.counts.updates, Streak())
        reads.streak.mark_seen(latest.step)
        self._reads_of_zeros.update(dict.fromkeys(cohort.leaves, reads))
        if latest.step == reads.streak.first_step + _STEPS_BEFORE_LATE_TRACE:
            self._trace(cohort.leaves)

    @on(ForwardTrace)
    def analyse(self, trace: ForwardTrace) -> None:
        """Find the cuts in a trace, and dispatch them as events, which reach `traced` and also the ledger."""
        if trace.purpose is Purpose.CUTS:
            for event in find_cuts(trace):
                self.outbox.dispatch(event)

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
                cohort = self.ledger.cohort_of(leaf)
                if not cohort or not cohort.streak or len(self._traces) > _MOST_TRACES:
                    self._traces.pop(leaf, None)

    @on(NoGradient)
    def crashed(self, event: NoGradient) -> None:
        """Count an error from a loss without a graph, or from a `.grad` of `None`. It is a note if the program catches
        it.
        """
        draft = self.count_fault(event.site.file_line, [], lambda: drafts.crash(event, self._step_of(event)))
        draft.severity = "error" if event.is_fatal else "note"
        draft.related.update(leaves_in(self.ledger.cohorts()))  # so that the findings that follow from it are hidden

    is_standing = is_fatal_or_stops_training  # a caught error is not reported if the tensors train anyway

    def _step_of(self, event: NoGradient) -> int:
        """Return the step of a crash. A loss without a graph leads to no model, so its line has to tell which it is.

        A line that has trained nothing yet is taken to serve an optimizer that has not stepped yet, if there is one.
        """
        if event.is_read:
            return self.ledger.step
        if update := next((source.update for source in self.ledger.sites() if source.site == event.site), None):
            return update.step + 1
        waiting = [leaf for optimizer in self.ledger.optimizers() if not optimizer.steps for leaf in optimizer.leaves]
        return steps_done(self.ledger, waiting) + 1 if waiting else self.ledger.step

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        """Yield a draft for each optimizer and cause, and for each cut that stops an update by hand."""
        cohorts = list(self.ledger.cohorts())
        trained = [cohort for cohort in cohorts if cohort.counts.updates]
        skipped = {cohort: cohort.streak for cohort in cohorts if cohort.streak and not cohort.streak.is_by_clear}
        for optimizer, group in grouped(skipped, lambda cohort: skipped[cohort].optimizer).items():
            # What the program moves itself is a target network or an average, unless it moves the trained tensors too.
            peers = [cohort for cohort in trained if optimizer in cohort.optimizers] or trained
            if not all(cohort.counts.moves for cohort in peers):
                group = [cohort for cohort in group if cohort.counts.moves < 2]
            yield from self._judge_optimizer(optimizer, {cohort: skipped[cohort] for cohort in group})
        yield from self._judge_updates_by_hand()

    def _judge_optimizer(self, optimizer: OptimizerRecord, skipped: dict[Cohort, MissingGradStreak]) -> Iterator[Draft]:
        """Group the leaves that one optimizer skips by their cause, and yield a draft for each group.

        It is an error if the optimizer skips all its leaves and nothing else trains. A cause that is only a string has
        no line to blame. It is a note, unless all the leaves are skipped and the cause is neither "unused" nor
        "frozen".
        """
        is_all_frozen = sum(len(cohort.leaves) for cohort in skipped if cohort.is_frozen) == len(optimizer.leaves)
        is_all_skipped = sum(len(cohort.leaves) for cohort in skipped) == len(optimizer.leaves)
        by_cause: dict[Cause, dict[Leaf, Cohort]] = {}
        for cohort, streak in skipped.items():
            if cohort.is_frozen or _never_had_gradient(cohort, streak) or self._traces:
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
        """Return why the optimizer skips a leaf, or `None` if that is likely meant or is for another rule.

        The cause is an `Origin` for a cut, a `Site` for a line whose result is dropped, a `FalseFlag`, or one of these:

        - "frozen": the optimizer has held only frozen tensors from its first step.
        - "choice": the leaf runs under `no_grad`, and gives the loss only indices or a mask.
        - "unused", "unreached": the forward pass does not use it, or its result does not enter the loss.
        - "untraced": no trace has shown which.
        """
        trace = self._traces.get(leaf)
        if leaf.replaced_at:  # `orphaned-param` reports it
            return None
        if cohort.is_frozen:
            flag = leaf.false_flag  # an attribute such as `require_grad`, which was set in vain
            if flag and flag.value:
                # Without each tensor's own name, the flags that one line sets make one finding.
                return flag if flag.on_module else flag._replace(holder="")
            return "frozen" if is_all_frozen and not streak.steps_before else None
        if trace and trace.is_only_a_choice and not is_all_skipped:
            return "choice" if _never_had_gradient(cohort, streak) else None
        if trace and trace.cut and (_never_had_gradient(cohort, streak) or _had_gradient_regularly(cohort, streak)):
            return Origin("", Site(*trace.cut.site.file_line))  # only the line, so that its cuts make one finding
        # An alternative is an entry of a `ModuleDict`, which the program may choose later.
        is_waiting_its_turn = not is_all_skipped and (leaf.is_alternative or _kind_of_leaf(leaf) in self._intermittent)
        if not _never_had_gradient(cohort, streak) or not leaf.size or is_waiting_its_turn:
            return None
        if trace and trace.dead_end and not trace.dead_end.library:
            return Site(*trace.dead_end.file_line)
        if trace is None or trace.is_used is None:
            return "untraced"
        return "unreached" if trace.is_used else "unused"

    def _draft(self, cause: Cause, leaves: dict[Leaf, Cohort], streaks: dict[Cohort, MissingGradStreak]) -> Draft:
        """Describe leaves with one cause. The first of them gives the step, and the details of a cut."""
        leaf = min(leaves, key=lambda leaf: leaf.order)
        cohort = leaves[leaf]
        trace = self._traces.get(leaf)
        if isinstance(cause, Origin) and trace and trace.cut:
            cause = trace.cut
        is_late = not _never_had_gradient(cohort, streaks[cohort]) and not cohort.is_frozen
        return drafts.skipped_by_optimizer(self.ledger, cause, list(leaves), streaks[cohort], is_late)

    def _judge_updates_by_hand(self) -> Iterator[Draft]:
        """Yield a draft for each cut whose leaves have had no real update since their reads of zeros began."""
        by_cut: dict[Origin, list[Leaf]] = {}
        for leaf, reads in self._reads_of_zeros.items():
            cohort = self.ledger.cohort_of(leaf)
            trace = self._traces.get(leaf)
            if cohort and cohort.counts.updates == reads.updates and trace and trace.cut:
                by_cut.setdefault(trace.cut, []).append(leaf)
        for cut, leaves in by_cut.items():
            yield drafts.cut_off_by_hand(self.ledger, cut, leaves, self._reads_of_zeros[leaves[0]].streak)


def _never_had_gradient(cohort: Cohort, streak: MissingGradStreak) -> bool:
    """Return whether the optimizer has skipped the cohort from its first step, or the cohort was never updated."""
    return not streak.steps_before or not cohort.counts.updates


def _had_gradient_regularly(cohort: Cohort, streak: MissingGradStreak) -> bool:
    """Return whether the cohort got a gradient on nearly every step before it got none."""
    return cohort.counts.updates >= 0.95 * streak.steps_before


def _kind_of_leaf(leaf: Leaf) -> tuple[tuple[int, ...], str]:
    """Return what one expert's tensor has in common with another's: its shape, and the last part of its name."""
    return leaf.shape, leaf.name.rpartition(".")[2]

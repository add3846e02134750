"""This module holds the rule `unused-loss`: a loss is computed on every step, and never reaches a backward pass.

When a forward pass makes autograd nodes that `backward()` does not reach, the observer records the operations of the
next few steps as a *trace*. `find_scalars.py` lists the one-element tensors with a graph in it, and `scalar_fates.py`
distinguishes forgotten losses from metrics. This module picks the scalars to judge, excuses some, and words the rest.

The engine calls the `@on` methods as the program runs, and `verdicts` whenever it collects the findings. A *draft* is a
finding in the making, a *leaf* stands for a parameter, and a *cohort* is the ledger's record of leaves that share one
history.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gradwatch.ledger.view import LedgerView
from gradwatch.model import fixes
from gradwatch.model.labels import counted
from gradwatch.model.state_events import GraphGrew, NodesUnreached
from gradwatch.model.subjects import Leaf, Site
from gradwatch.model.trace import Backward, ForwardTrace, Purpose
from gradwatch.rules.common.queries import grouped, steps_done
from gradwatch.rules.engine.rule import TENSOR_NAMES, Draft, Outbox, Rule, TraceLine, on
from gradwatch.rules.state.find_scalars import Scalar, Scalars
from gradwatch.rules.state.scalar_fates import (
    Unused,
    fate_of_partly_used,
    fate_of_unused,
    is_penalty,
    is_switched_off,
    is_used,
    with_results,
)

_FATES = {
    "dropped": ("is dropped unused", "add it to the loss, or stop computing it"),
    "overwritten": ("is overwritten by the loop's next turn, so only the last trains", "add the turns up with `+=`"),
    "added late": ("joins the loss only after `backward()`", "add it before `backward()`"),
    "added aside": ("joins a sum that is not the one given to `backward()`", "call `backward()` on the sum"),
    "unsure": ("reaches no backward pass", "if it is meant to train, add it to the loss; if it is a metric, detach it"),
}
"""For each fate of a scalar, this has the end of the message and the advice."""
_PASSES_TO_WAIT = 2
"""A scalar is judged once this many backward passes have had the chance to use it."""
_LEAST_STEPS = 2
"""An instruction is judged if it has made a scalar in this many of the traced steps."""


class _Verdict(NamedTuple):
    """This says what became of a loss that was computed from `leaves` at `site`, in this many traced steps."""

    unused: Unused
    site: Site
    leaves: dict[Leaf, None]
    steps: int


class UnusedLoss(Rule):
    """This rule judges each trace of scalars, and keeps its drafts until the loss at that `backward()` changes."""

    name = "unused-loss"
    group = "State"
    severity = "warning"
    summary = """
        A loss is computed from trainable tensors on every step, and never reaches a backward pass.
    """
    why = """
        Only what the argument of `backward()` was computed from trains anything. A penalty that is never added, is
        added afterwards, or is added to a total that only the log sees costs its time and changes no weight.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
        - for step in …
        + for step in range(8):
              loss = …
        +     loss = loss + 0.1 * model[0].weight.abs().sum()
    """
    wrong_example_diff = """
        -     loss = loss + …
              loss.backward()
        +     loss = loss + 0.1 * model[0].weight.abs().sum()
    """
    limits = """
        It traces a few early passes, so not under `torch.compile` or a debugger. It warns of a scalar that is added too
        late, is overwritten, or that no code can read. Metrics, logged totals and a library's scalars are silent or a
        note. A finding is withdrawn if the loss gains the term later. Where another model has the same code and no
        such term, it warns only of one that is added too late, or overwritten by a loop's next turn.
    """
    evidence = """
        The number of traced steps that made it and did not back-propagate it.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._drafts: dict[Site, dict[Draft, Site]] = {}
        """Under the `backward()` that a trace was begun for, these are its drafts, with their own model's line."""
        self._suspicion: NodesUnreached | None = None
        """This is the event for which the running trace was begun."""
        self._sites: set[Site] = set()
        """These `backward()` calls have run in a trace."""

    @on(GraphGrew)
    def grew(self, event: GraphGrew) -> None:
        """Withdraw the findings about a loss that has gained nodes, since the missing term may have been
        switched on.
        """
        self._drafts = {
            traced: {draft: own for draft, own in drafts.items() if event.backward not in (traced, own)}
            for traced, drafts in self._drafts.items()
        }

    @on(NodesUnreached)
    def suspected(self, event: NodesUnreached) -> None:
        self._suspicion = event

    @on(ForwardTrace)
    def analyse(self, trace: ForwardTrace) -> None:
        """Judge a trace of scalars, if it covers enough whole passes."""
        if trace.purpose is not Purpose.SCALARS or not (suspicion := self._suspicion):
            return
        passes = [record for record in trace.own_records() if isinstance(record, Backward)]
        self._sites.update(backward.site for backward in passes)
        if sum(backward.is_whole for backward in passes) >= suspicion.passes:
            scalars = Scalars(trace, suspicion.number)
            self._drafts[suspicion.backward] = dict(self._judge(scalars, suspicion, passes))

    def _judge(
        self, scalars: Scalars, suspicion: NodesUnreached, passes: Sequence[Backward]
    ) -> Iterator[tuple[Draft, Site]]:
        """Yield a draft for each bytecode instruction that keeps making an unused loss, with its model's `backward()`.

        Only scalars that were reduced from larger, trained tensors are judged, each with all that was computed from it.
        """
        has_all_sites = all(source.site in self._sites for source in self.ledger.sites())
        reductions = (scalar for scalar in scalars.all if not scalar.parents)
        for alike in grouped(reductions, lambda scalar: scalar.instruction).values():
            by_model = grouped(alike, lambda scalar: self.ledger.model_id(scalar.leaves)).values()
            verdicts = []
            if len(by_model) > 1 or suspicion.follows_another:
                verdicts = list(self._verdicts_by_model(by_model, scalars, passes, has_all_sites))
            if not verdicts and (verdict := self._verdict(alike, scalars, passes, has_all_sites)):
                if suspicion.follows_another:  # the earlier model may have trained on it, before the trace
                    verdict = verdict._replace(unused=verdict.unused._replace(fate="unsure"))
                verdicts = [verdict]
            for same in grouped(verdicts, lambda verdict: verdict.unused).values():
                leaves = {leaf: None for verdict in same for leaf in verdict.leaves}
                own = [backward.site for backward in passes if not leaves.keys().isdisjoint(backward.leaves)]
                site = own[0] if own and suspicion.backward not in own else suspicion.backward
                yield self._draft(same[0]._replace(leaves=leaves), site), site

    def _verdicts_by_model(
        self, by_model: Iterable[list[Scalar]], scalars: Scalars, passes: Sequence[Backward], has_all_sites: bool
    ) -> Iterator[_Verdict]:
        """Judge each model on its own scalars and passes, where several share the code that made them.

        Models that share code may differ in their terms on purpose, as in an ablation, so only a term that is added
        late or overwritten counts here, and only if its weight is not zero.
        """
        for own in by_model:
            leaves = {leaf for scalar in own for leaf in scalar.leaves}
            own_passes = [backward for backward in passes if not leaves.isdisjoint(backward.leaves)]
            verdict = self._verdict(own, scalars, own_passes, has_all_sites)
            if verdict and verdict.unused.fate in ("added late", "overwritten") and not is_switched_off(own):
                yield verdict

    def _verdict(
        self, alike: Sequence[Scalar], scalars: Scalars, passes: Sequence[Backward], has_all_sites: bool
    ) -> _Verdict | None:
        """Judge scalars of one instruction that these passes might have used, or return `None` if all seems well."""
        if len(passes) < _PASSES_TO_WAIT:
            return None
        settled = [scalar for scalar in alike if scalar.made_after < passes[-_PASSES_TO_WAIT].number and scalar.leaves]
        steps = sorted({scalar.made_after for scalar in settled})
        if len(steps) < _LEAST_STEPS or settled[0].site.library:
            return None
        # The second step is judged, since the trace may have begun in the middle of the first.
        typical = [scalar for scalar in settled if scalar.made_after == steps[1]]
        if is_used(alike):
            unused = fate_of_partly_used(typical, scalars)
        else:
            unused = fate_of_unused(typical, scalars, has_all_sites)
        leaves = dict.fromkeys(leaf for scalar in settled for leaf in scalar.leaves)
        is_excused = is_penalty(typical[0], scalars) and self._is_applied_otherwise(typical[0], leaves)
        if not unused or is_excused or not self._is_in_training(leaves):
            return None
        return _Verdict(unused, settled[0].site, leaves, len(steps))

    def _is_in_training(self, leaves: Iterable[Leaf]) -> bool:
        """Return whether these leaves are still being trained, or have yet to be.

        A network from an earlier stage may go on returning its own loss, which rightly trains nothing.
        """
        latest = self.ledger.latest
        optimizers = [optimizer for cohort in self.ledger.cohorts_of(leaves) for optimizer in cohort.optimizers]
        # `serial` counts the passes of the latest `backward()` line, so this estimates when that line began to run.
        since = latest.number - latest.serial if latest else 0
        return not optimizers or any(optimizer.last_pass > since or not optimizer.steps for optimizer in optimizers)

    def _is_applied_otherwise(self, penalty: Scalar, leaves: Iterable[Leaf]) -> bool:
        """Return whether the penalty is applied by the optimizer's weight decay, or by hand, as a proximal step is."""
        cohorts = self.ledger.cohorts_of(leaves)
        is_decayed = any(optimizer.optimizer.has_decay for cohort in cohorts for optimizer in cohort.optimizers)
        is_logged = any(scalar.is_read or scalar.may_be_read for scalar in with_results([penalty]))
        is_logged_weight_decay = is_decayed and is_logged and penalty.is_of_squares
        # The program changes the weights or `.grad` itself, besides the optimizer's step.
        is_by_hand = any(cohort.is_stepped and (cohort.counts.moves or cohort.counts.writes) for cohort in cohorts)
        return is_logged_weight_decay or is_by_hand

    def _draft(self, verdict: _Verdict, backward: Site) -> Draft:
        """Describe an unused loss, and blame the line to change."""
        unused, site, leaves, steps = verdict
        step = max(1, steps_done(self.ledger, leaves))
        fate, advice = _FATES[unused.fate]
        blamed = backward if unused.fate == "added aside" else (unused.added_at or site)
        lines = [
            TraceLine("forward", "it is computed here, with a graph", site),
            TraceLine("added", "it is added to the loss", unused.added_at),
            TraceLine("backward", "backward does not reach it", backward, step),
        ]
        return Draft(
            blamed,
            f"a loss that is computed from {TENSOR_NAMES} {fate}",
            advice,
            step,
            lines,
            leaves,
            count=steps,
            last_ok_step=0,
            evidence=f"it was made in each of {counted(steps, 'traced step')}, and trained nothing",
            severity="note" if unused.fate == "unsure" else None,
            fix=fixes.BackwardAfterSum(backward, unused.added_at) if unused.added_at else None,
        )

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        """Yield the drafts, except a note on a loss that a `backward()` which ran in no trace may have used."""
        drafts = [draft for of_trace in self._drafts.values() for draft in of_trace]
        untraced = [source for source in self.ledger.sites() if drafts and source.site not in self._sites]
        trained = {leaf for source in untraced for leaf in source.trained}
        standing = (draft for draft in drafts if draft.severity != "note" or trained.isdisjoint(draft.leaves))
        yield from {draft.site.file_line: draft for draft in standing}.values()

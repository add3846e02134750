"""This module holds the rule `unused-loss`: a loss is computed on every step, and never reaches a backward pass.

When a forward pass makes autograd nodes that `backward()` does not reach, the observer traces a few passes.
`find_scalars.py` lists the scalars that they made, and `scalar_fates.py` tells forgotten losses from metrics. This
module picks the scalars to judge, excuses some, and words the rest. `rules/engine/runner.py` calls the methods marked
with `@on`, and `verdicts` at each review. A *draft* is a finding in the making; see `rules/engine/rule.py`. A *cohort*
is a set of leaf tensors with one history; see `ledger/__init__.py`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from gradwatch.ledger.view import LedgerView
from gradwatch.model import fixes
from gradwatch.model.labels import counted
from gradwatch.model.state_events import GraphGrew, NodesUnreached
from gradwatch.model.subjects import Leaf, Site
from gradwatch.model.trace import Backward, ForwardTrace, Purpose
from gradwatch.rules.common.queries import grouped
from gradwatch.rules.engine.rule import TENSOR_NAMES, Draft, Outbox, Rule, TraceLine, on
from gradwatch.rules.state.find_scalars import Scalar, Scalars
from gradwatch.rules.state.scalar_fates import (
    Unused,
    fate_of_partly_used,
    fate_of_unused,
    is_penalty,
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
        note. A finding is withdrawn if the loss gains the term later.
    """
    evidence = """
        The number of traced steps that made it and did not back-propagate it.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._drafts: dict[Site, list[Draft]] = {}
        self._suspicion: NodesUnreached | None = None
        """This is the event for which the running trace was begun."""
        self._sites: set[Site] = set()
        """These `backward()` calls have run in a trace."""

    @on(GraphGrew)
    def grew(self, event: GraphGrew) -> None:
        """Withdraw the findings about a loss that has gained nodes, since the missing term may have been
        switched on.
        """
        self._drafts.pop(event.backward, None)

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
            self._drafts[suspicion.backward] = list(self._judge(scalars, suspicion.backward, passes[-1].number))

    def _judge(self, scalars: Scalars, backward: Site, latest_pass: int) -> Iterator[Draft]:
        """Judge each of the program's instructions that has reduced trained tensors to a scalar in two or
        more steps.
        """
        has_all_sites = all(source.site in self._sites for source in self.ledger.sites())
        reductions = (scalar for scalar in scalars.all if not scalar.parents)
        for alike in grouped(reductions, lambda scalar: scalar.instruction).values():
            old = [scalar for scalar in alike if scalar.made_in <= latest_pass - _PASSES_TO_WAIT and scalar.leaves]
            passes = sorted({scalar.made_in for scalar in old})
            if len(passes) < 2 or old[0].site.library:
                continue
            # The second step is judged, since the trace may have begun in the middle of the first.
            typical = [scalar for scalar in old if scalar.made_in == passes[1]]
            if is_used(alike):
                found = fate_of_partly_used(typical, scalars)
            else:
                found = fate_of_unused(typical, scalars, has_all_sites)
            leaves = dict.fromkeys(leaf for scalar in old for leaf in scalar.leaves)
            is_excused = is_penalty(typical[0], scalars) and self._is_applied_otherwise(typical[0], leaves)
            if found and not is_excused and self._is_in_training(leaves):
                yield self._draft(found, old[0].site, leaves, backward, len(passes))

    def _is_in_training(self, leaves: Iterable[Leaf]) -> bool:
        """Tell whether these leaves are still being trained. A network from an earlier stage may go on giving its own
        loss.
        """
        latest, cohorts = self.ledger.latest, self.ledger.cohorts_of(leaves)
        owners = [owner for cohort in cohorts for owner in cohort.optimizers]
        since = latest.number - latest.serial if latest else 0
        return not owners or any(owner.last_pass > since or not owner.steps for owner in owners)

    def _is_applied_otherwise(self, penalty: Scalar, leaves: Iterable[Leaf]) -> bool:
        """Tell whether the penalty is applied by the optimizer's weight decay, or by hand, as a proximal step is."""
        cohorts = self.ledger.cohorts_of(leaves)
        is_decayed = any(owner.optimizer.has_decay for cohort in cohorts for owner in cohort.optimizers)
        is_logged = any(scalar.is_read or scalar.may_be_read for scalar in with_results([penalty]))
        return (is_decayed and is_logged and penalty.is_of_squares) or any(
            cohort.is_stepped and (cohort.counts.moves or cohort.counts.writes) for cohort in cohorts
        )

    def _draft(self, found: Unused, site: Site, leaves: dict[Leaf, None], backward: Site, passes: int) -> Draft:
        """Describe a loss that was made at `site` in so many traced passes. It blames the line that is to
        be changed.
        """
        fate, advice = _FATES[found.fate]
        lines = [
            TraceLine("forward", "it is computed here, with a graph", site),
            TraceLine("added", "it is added to the loss", found.added_at),
            TraceLine("backward", "backward does not reach it", backward, self.ledger.step),
        ]
        return Draft(
            backward if found.fate == "added aside" else found.added_at or site,
            f"a loss that is computed from {TENSOR_NAMES} {fate}",
            advice,
            self.ledger.step,
            lines,
            leaves,
            count=passes,
            evidence=f"it was made in each of {counted(passes, 'traced step')}, and trained nothing",
            severity="note" if found.fate == "unsure" else None,
            fix=fixes.BackwardAfterSum(backward, found.added_at) if found.added_at else None,
        )

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        yield from {draft.site.file_line: draft for drafts in self._drafts.values() for draft in drafts}.values()

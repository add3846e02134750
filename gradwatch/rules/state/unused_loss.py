"""This module holds the rule `unused-loss`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gradwatch.blame import uses
from gradwatch.ledger.view import LedgerView
from gradwatch.model import fixes
from gradwatch.model.labels import counted
from gradwatch.model.state_events import GraphGrew, NodesUnreached
from gradwatch.model.subjects import Leaf, Site
from gradwatch.model.trace import Backward, ForwardTrace, Purpose, TensorId
from gradwatch.rules.common.queries import grouped
from gradwatch.rules.engine.rule import TENSORS, Draft, Outbox, Rule, TraceLine, on
from gradwatch.rules.state.find_scalars import Scalar, Scalars

_FATES = {
    "dropped": ("is dropped unused", "add it to the loss, or stop computing it"),
    "overwritten": ("is overwritten by the loop's next turn, so only the last trains", "add the turns up with `+=`"),
    "added late": ("joins the loss only after `backward()`", "add it before `backward()`"),
    "added aside": ("joins a sum that is not the one given to `backward()`", "call `backward()` on the sum"),
    "unsure": ("reaches no backward pass", "if it is meant to train, add it to the loss; if it is a metric, detach it"),
}
_PASSES_TO_WAIT = 2
"""A scalar is judged once this many backward passes have had the chance to use it."""
_NODES_OF_A_PENALTY = 4
_SUMS = ("add", "sub", "radd", "iadd", "rsub", "isub")
_LOSS_FUNCTIONS = ("_loss", "cross_entropy", "_with_logits", "kl_div")


class _Unused(NamedTuple):
    fate: str
    added_at: Site | None = None


class UnusedLoss(Rule):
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
    setup = """
        - for step in …
        + for step in range(8):
              loss = …
        +     loss = loss + 0.1 * model[0].weight.abs().sum()
    """
    mistake = """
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
        self._sites: set[Site] = set()
        """The passes of these sites have run in a trace."""

    @on(GraphGrew)
    def grew(self, event: GraphGrew) -> None:
        self._drafts.pop(event.backward, None)

    @on(NodesUnreached)
    def suspected(self, event: NodesUnreached) -> None:
        self._suspicion = event

    @on(ForwardTrace)
    def analyse(self, trace: ForwardTrace) -> None:
        if trace.purpose is not Purpose.SCALARS or not (suspicion := self._suspicion):
            return
        passes = [record for record in trace.own_records() if isinstance(record, Backward)]
        self._sites.update(backward.site for backward in passes)
        if sum(backward.is_whole for backward in passes) >= suspicion.passes:
            scalars = Scalars(trace, suspicion.number)
            self._drafts[suspicion.backward] = list(self._judge(scalars, suspicion.backward, passes[-1].number))

    def _judge(self, scalars: Scalars, backward: Site, latest_pass: int) -> Iterator[Draft]:
        has_all_sites = all(source.site in self._sites for source in self.ledger.sites())
        firsts = (scalar for scalar in scalars.all if not scalar.parents)
        for alike in grouped(firsts, lambda scalar: scalar.instruction).values():
            old = [scalar for scalar in alike if scalar.made_in <= latest_pass - _PASSES_TO_WAIT and scalar.leaves]
            passes = sorted({scalar.made_in for scalar in old})
            if len(passes) < 2 or old[0].site.library:
                continue
            typical = [scalar for scalar in old if scalar.made_in == passes[1]]  # the first lacks what came before
            if _is_used(alike):
                found = _overwritten(typical, scalars)
            else:
                found = _fate(_with_results(typical), scalars, has_all_sites)
            leaves = dict.fromkeys(leaf for scalar in old for leaf in scalar.leaves)
            is_excused = _is_penalty(typical[0], scalars) and self._is_applied_otherwise(typical[0], leaves)
            if found and not is_excused and self._is_in_training(leaves):
                yield self._draft(found, old[0].site, leaves, backward, len(passes))

    def _is_in_training(self, leaves: Iterable[Leaf]) -> bool:
        """A network from an earlier stage may still give its own loss."""
        latest, cohorts = self.ledger.latest, self.ledger.cohorts_of(leaves)
        owners = [owner for cohort in cohorts for owner in cohort.optimizers]
        since = latest.number - latest.serial if latest else 0
        return not owners or any(owner.last_pass > since or not owner.steps for owner in owners)

    def _is_applied_otherwise(self, penalty: Scalar, leaves: Iterable[Leaf]) -> bool:
        """Tell whether the penalty is applied by the optimizer's weight decay, or by hand, as a proximal step is."""
        cohorts = self.ledger.cohorts_of(leaves)
        is_decayed = any(owner.optimizer.has_decay for cohort in cohorts for owner in cohort.optimizers)
        is_logged = any(scalar.is_read or scalar.may_be_read for scalar in _with_results([penalty]))
        return (is_decayed and is_logged and penalty.is_of_squares) or any(
            c.is_stepped and (c.counts.moves or c.counts.writes) for c in cohorts
        )

    def _draft(self, found: _Unused, site: Site, leaves: dict[Leaf, None], backward: Site, passes: int) -> Draft:
        fate, advice = _FATES[found.fate]
        lines = [
            TraceLine("forward", "it is computed here, with a graph", site),
            TraceLine("added", "it is added to the loss", found.added_at),
            TraceLine("backward", "backward does not reach it", backward, self.ledger.step),
        ]
        return Draft(
            backward if found.fate == "added aside" else found.added_at or site,
            f"a loss that is computed from {TENSORS} {fate}",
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
        yield from {draft.site.place: draft for drafts in self._drafts.values() for draft in drafts}.values()


def _fate(results: list[Scalar], trace: Scalars, has_all_sites: bool) -> _Unused | None:
    """Tell what became of a scalar that no pass went through, and of all that were computed from it."""
    first = results[0]
    (own_data, trained_data), is_summary = _targets(first, trace), _is_summary(first, trace)
    is_metric = is_summary or not own_data.isdisjoint(trained_data)
    is_penalty = _is_penalty(first, trace)
    is_weighted = any(_is_weighting(scalar) for scalar in results)
    # A backward site that did not run in the trace, as for a generator, may take it on other steps.
    if has_all_sites and (joined := _first_join(results)):
        scalar, used_in = joined
        trained = _terms(trace.losses.get(used_in, ()))
        adds_nothing = is_metric and own_data <= trained_data and not is_weighted
        if adds_nothing or not any(trained <= _terms([total]) for total in _with_results([scalar])):
            return _Unused("unsure")
        return _Unused("added late" if scalar.made_in >= used_in else "added aside", scalar.site)
    # What an agent computes to choose an action comes from a forward pass of its own.
    is_near = is_penalty or not first.below.isdisjoint(trace.reached)
    is_like_loss = not is_metric and (first.operation.endswith(_LOSS_FUNCTIONS) or (is_near and is_weighted))
    if _is_forgotten(results, trace):
        return _Unused("dropped" if is_like_loss or is_penalty else "unsure") if is_near or is_like_loss else None
    is_among_terms = any(_is_used([other]) for scalar in results for other in scalar.siblings)
    return _Unused("unsure") if is_like_loss or is_among_terms else None


def _is_weighting(scalar: Scalar) -> bool:
    return scalar.operation in ("mul", "rmul", "imul") and abs(scalar.factor or 1) not in (1, 100)


def _is_penalty(scalar: Scalar, trace: Scalars) -> bool:
    """Is it made from the weights alone?"""
    return len(scalar.below) <= _NODES_OF_A_PENALTY and scalar.below.isdisjoint({*trace.reached, *trace.data})


def _targets(scalar: Scalar, trace: Scalars) -> tuple[set[TensorId], set[TensorId]]:
    """Give the data that it sets a trained prediction against, and the data that the trained loss sets that against."""
    if not (shared := scalar.below & trace.reached):
        return set(), set()
    prediction = max(shared)
    own = {datum for node in scalar.below - shared for datum in trace.data.get(node, ())}
    later = (node for nodes in trace.graphs if prediction in nodes for node in nodes if node > prediction)
    return own, {datum for node in later for datum in trace.data.get(node, ())}


def _is_summary(scalar: Scalar, trace: Scalars) -> bool:
    """Is it made by plain sums and means from a tensor that the trained loss is made from, such as one of its terms?"""
    own = scalar.below - trace.reached
    return own != scalar.below and all(operation in ("Sum", "Mean") for _, operation in own)


def _is_forgotten(results: Sequence[Scalar], trace: Scalars) -> bool:
    ends, files = [scalar for scalar in results if not scalar.children], {*trace.files, results[0].site.file}
    is_kept = any(
        scalar.may_be_read or (scalar.attribute and uses.reads_attribute(files, scalar.attribute)) for scalar in ends
    )
    return not is_kept and not any(scalar.is_read for scalar in results)


def _first_join(results: Sequence[Scalar]) -> tuple[Scalar, int] | None:
    """Find the first of these that is a sum with a trained loss among its terms, and the pass that trained that."""
    for scalar in results:
        # A plain difference of two losses is a measure of progress.
        is_difference = "sub" in scalar.operation and all(part.used_in or not part.parents for part in scalar.parents)
        if not is_difference and (used_in := max((part.used_in or 0 for part in _addends(scalar)), default=0)):
            return scalar, used_in
    return None


def _addends(total: Scalar) -> list[Scalar]:
    """Give all that were added up in a scalar, through any number of sums that trained nothing."""
    found = dict.fromkeys(total.parents if total.operation in _SUMS else ())
    waiting = list(found)
    for part in waiting:
        if part.operation in _SUMS and not part.used_in:
            waiting += [parent for parent in part.parents if parent not in found]
            found.update(dict.fromkeys(part.parents))
    return waiting


def _terms(totals: Iterable[Scalar]) -> set[Scalar]:
    """Give the scalars, each made from larger tensors, that these were computed from."""
    seen = set(waiting := list(totals))
    for scalar in waiting:
        waiting += set(scalar.parents) - seen
        seen.update(scalar.parents)
    return {scalar for scalar in seen if not scalar.parents}


def _is_used(scalars: Sequence[Scalar]) -> bool:
    return any(scalar.used_in is not None for scalar in _with_results(scalars))


def _overwritten(turns: Sequence[Scalar], trace: Scalars) -> _Unused | None:
    """Does a loop make these, and keep only the last?"""
    is_last_only = len(turns) > 1 and not _is_used(turns[:-1]) and _is_used(turns[-1:])
    return _Unused("overwritten") if is_last_only and _is_forgotten(_with_results(turns[:-1]), trace) else None


def _with_results(scalars: Sequence[Scalar]) -> list[Scalar]:
    """Give these scalars, and all that were computed from them."""
    found, seen = list(scalars), set(scalars)
    for scalar in found:
        found += (child for child in scalar.children if child not in seen)
        seen.update(scalar.children)
    return found

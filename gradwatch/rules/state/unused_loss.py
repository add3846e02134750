"""`unused-loss`"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gradwatch.blame import uses
from gradwatch.ledger.view import LedgerView
from gradwatch.model import fixes
from gradwatch.model.labels import counted
from gradwatch.model.state_events import GraphGrew, Scalar, ScalarsTraced
from gradwatch.model.subjects import Leaf, Site
from gradwatch.rules.common.queries import grouped
from gradwatch.rules.engine.rule import TENSORS, Draft, Outbox, Rule, TraceLine, on

_FATES = {
    "dropped": ("is dropped unused", "add it to the loss, or stop computing it"),
    "overwritten": ("is overwritten by the loop's next turn, so only the last trains", "add the turns up with `+=`"),
    "added late": ("joins the loss only after `backward()`", "add it before `backward()`"),
    "added aside": ("joins a sum that is not the one given to `backward()`", "call `backward()` on the sum"),
    "unsure": ("reaches no backward pass", "if it is meant to train, add it to the loss; if it is a metric, detach it"),
}
_PASSES_TO_WAIT = 2
"""A scalar is judged once so many backward passes have had the chance to use it."""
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
    wrong = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        x, y = torch.randn(16, 4), torch.randn(16, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(8):
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(x), y)
            loss.backward()
            loss = loss + 0.1 * model[0].weight.abs().sum()
            optimizer.step()
    """
    right = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        x, y = torch.randn(16, 4), torch.randn(16, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(8):
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(x), y)
            loss = loss + 0.1 * model[0].weight.abs().sum()
            loss.backward()
            optimizer.step()
    """
    limits = """
        It traces the third to the sixth pass from a `backward()`, and not under `torch.compile`, a debugger or a
        coverage tool. Scalars that a library makes are left alone, as are those of a network that trains no more.

        It warns of a scalar that is added to the loss too late or in the wrong sum, and of one that a loop overwrites.
        It also warns of one that no code can read, if it is a loss function's result, has been given a weight, or is a
        penalty on the weights. A scalar that sets the trained prediction against the trained target is taken for a
        metric, and so is the plain sum or mean of a tensor that the loss is made from. Those, and one that the program
        reads, may read on another step or hands to an empty function, are silent or a note. A penalty on weights that
        the optimizer decays, or that the program changes by hand, is taken to be applied that way. A finding is
        withdrawn if the loss's graph grows later, as when a warm-up ends.
    """
    evidence = """
        The number of traced steps that made it and did not back-propagate it.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._drafts: dict[Site, list[Draft]] = {}

    @on(GraphGrew)
    def grew(self, event: GraphGrew) -> None:
        self._drafts.pop(event.backward, None)

    @on(ScalarsTraced)
    def traced(self, event: ScalarsTraced) -> None:
        drafts = self._drafts[event.backward] = []
        firsts = (scalar for scalar in event.scalars if not scalar.parents)
        for alike in grouped(firsts, lambda scalar: scalar.instruction).values():
            old = [one for one in alike if one.made_in <= event.number - _PASSES_TO_WAIT and one.leaves]
            passes = sorted({one.made_in for one in old})
            if len(passes) < 2 or old[0].site.library:
                continue
            typical = [one for one in old if one.made_in == passes[1]]  # the first lacks what came before the trace
            found = _overwritten(typical, event) if _is_used(alike) else _fate(_with_results(typical), event)
            leaves = dict.fromkeys(leaf for one in old for leaf in one.leaves)
            is_excused = _is_penalty(typical[0], event) and self._is_applied_otherwise(typical[0], leaves)
            if found and not is_excused and self._is_in_training(leaves):
                drafts.append(self._draft(found, old[0].site, leaves, event.backward, len(passes)))

    def _is_in_training(self, leaves: Iterable[Leaf]) -> bool:
        """A network from an earlier stage may still give its own loss."""
        latest, cohorts = self.ledger.latest, self.ledger.cohorts_of(leaves)
        owners = [one for cohort in cohorts for one in cohort.optimizers]
        since = latest.number - latest.serial if latest else 0
        return not owners or any(one.last_pass > since or not one.steps for one in owners)

    def _is_applied_otherwise(self, penalty: Scalar, leaves: Iterable[Leaf]) -> bool:
        """By the optimizer's weight decay, or by hand, as a proximal step is."""
        cohorts = self.ledger.cohorts_of(leaves)
        is_decayed = any(one.optimizer.has_decay for cohort in cohorts for one in cohort.optimizers)
        is_logged = any(one.is_read or one.may_be_read for one in _with_results([penalty]))
        return (is_decayed and is_logged and penalty.is_of_squares) or any(
            c.is_stepped and (c.moves or c.writes) for c in cohorts
        )

    def _draft(self, found: _Unused, site: Site, leaves: dict[Leaf, None], backward: Site, passes: int) -> Draft:
        fate, advice = _FATES[found.fate]
        lines = [
            TraceLine("forward", "it is computed here, with a graph", site),
            TraceLine("added", "it is added to the loss", found.added_at),
            TraceLine("backward", "backward does not reach it", backward, self.ledger.step),
        ]
        return Draft(
            found.added_at or site,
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


def _fate(results: list[Scalar], trace: ScalarsTraced) -> _Unused | None:
    """Of a scalar that no pass went through, and of all that were computed from it."""
    first, is_metric = results[0], _is_metric(results[0], trace) or _is_summary(results[0], trace)
    is_penalty = _is_penalty(first, trace)
    is_weighted = any(_is_weighting(one) for one in results)
    # A backward site that did not run in the trace, as for a generator, may take it on other steps.
    for scalar in filter(_joins_a_loss, results) if trace.has_all_sites else ():
        if is_metric and not is_weighted:
            return _Unused("unsure")
        used_in = max(one.used_in or 0 for one in scalar.parents)
        return _Unused("added late" if scalar.made_in >= used_in else "added aside", scalar.site)
    # What an agent computes to choose an action comes from a forward pass of its own.
    is_near = is_penalty or not first.below.isdisjoint(trace.reached)
    is_like_loss = not is_metric and (first.operation.endswith(_LOSS_FUNCTIONS) or (is_near and is_weighted))
    if _is_forgotten(results, trace):
        return _Unused("dropped" if is_like_loss or is_penalty else "unsure") if is_near or is_like_loss else None
    is_among_terms = any(_is_used([other]) for one in results for other in one.siblings)
    return _Unused("unsure") if is_like_loss or is_among_terms else None


def _is_weighting(scalar: Scalar) -> bool:
    return scalar.operation in ("mul", "rmul", "imul") and abs(scalar.factor or 1) not in (1, 100)


def _is_penalty(scalar: Scalar, trace: ScalarsTraced) -> bool:
    """Is it made from the weights alone?"""
    return len(scalar.below) <= _NODES_OF_A_PENALTY and scalar.below.isdisjoint({*trace.reached, *trace.data})


def _is_metric(scalar: Scalar, trace: ScalarsTraced) -> bool:
    """Does it set a prediction against data that the trained loss sets it against too?"""
    shared = [number for number in scalar.below if number in trace.reached]
    own = {datum for number in scalar.below if number not in trace.reached for datum in trace.data.get(number, ())}
    later = (data for number, data in trace.data.items() if number in trace.reached and number > max(shared))
    return bool(shared) and any(not own.isdisjoint(data) for data in later)


def _is_summary(scalar: Scalar, trace: ScalarsTraced) -> bool:
    """Is it the plain sum or mean of a tensor that the trained loss is made from, such as one of its terms?"""
    inputs = scalar.below - {scalar.number}
    return scalar.operation in ("sum", "mean") and bool(inputs) and inputs <= trace.reached


def _is_forgotten(results: Sequence[Scalar], trace: ScalarsTraced) -> bool:
    ends, files = [one for one in results if not one.children], {*trace.files, results[0].site.file}
    is_kept = any(one.may_be_read or (one.attribute and uses.reads_attribute(files, one.attribute)) for one in ends)
    return not is_kept and not any(one.is_read for one in results)


def _joins_a_loss(scalar: Scalar) -> bool:
    """A plain difference of two losses is a measure of progress."""
    is_difference = "sub" in scalar.operation and not any(one.parents for one in scalar.parents if not one.used_in)
    return scalar.operation in _SUMS and not is_difference and any(one.used_in for one in scalar.parents)


def _is_used(scalars: Sequence[Scalar]) -> bool:
    return any(one.used_in is not None for one in _with_results(scalars))


def _overwritten(turns: Sequence[Scalar], trace: ScalarsTraced) -> _Unused | None:
    """Does a loop make these, and keep only the last?"""
    is_last_only = len(turns) > 1 and not _is_used(turns[:-1]) and _is_used(turns[-1:])
    return _Unused("overwritten") if is_last_only and _is_forgotten(_with_results(turns[:-1]), trace) else None


def _with_results(scalars: Sequence[Scalar]) -> list[Scalar]:
    """These, and all that were computed from them."""
    found, seen = list(scalars), set(scalars)
    for scalar in found:
        found += (child for child in scalar.children if child not in seen)
        seen.update(scalar.children)
    return found

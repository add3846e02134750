"""This module decides whether a scalar that no backward pass went through was meant as a loss, for `unused-loss`.

Most such scalars are metrics. The signs of a forgotten loss are that it is added to the trained loss too late or on the
side, or that nothing can ever read it. `Scalar` and `Scalars`, from `find_scalars.py`, describe the scalars of a few
traced passes. A scalar's *results* are itself and all the scalars that were computed from it.

`scalar.nearest_nodes` holds the autograd nodes just before a scalar, and `trace.reached` the nodes that a backward pass
went through. Where the two overlap, the scalar comes from the same forward pass as a trained loss. `scalar.used_in` is
the number of the pass that went through it, 0 for another use such as a comparison, or `None` for no use.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from gradwatch.blame import uses
from gradwatch.model.subjects import Site
from gradwatch.model.trace import TensorId
from gradwatch.rules.state.find_scalars import Scalar, Scalars

_NODES_OF_A_PENALTY = 4
"""A penalty on weights, such as `weight.pow(2).sum()`, takes at most this many autograd nodes."""
_SUMS = ("add", "sub", "radd", "iadd", "rsub", "isub")
_PRODUCTS = ("mul", "rmul", "imul")
_LOSS_FUNCTIONS = ("_loss", "cross_entropy", "_with_logits", "kl_div")


class Unused(NamedTuple):
    """This tells what became of an unused loss.

    It is `dropped` if nothing can read it, and `overwritten` if a loop keeps only its last value. It is `added late` if
    it is added to the trained loss after `backward()`, and `added aside` if it is added in time, but `backward()` is
    not called on that sum. `unsure` means that it may as well be a metric.
    """

    fate: Literal["dropped", "overwritten", "added late", "added aside", "unsure"]
    added_at: Site | None = None


def fate_of_unused(scalars: Sequence[Scalar], trace: Scalars, has_all_sites: bool) -> Unused | None:
    """Judge the scalars that one operation in the code made in one step, or give `None` if they are plainly no loss.

    `has_all_sites` says that every `backward()` line ran in the trace. Otherwise one that runs only on some steps, as
    a generator's does, may take a sum that looks unused.
    """
    results = with_results(scalars)
    first = results[0]
    own_targets, trained_targets = _targets(first, trace)
    is_metric = _is_summary(first, trace) or not own_targets.isdisjoint(trained_targets)
    is_weighted = any(map(_is_weighting, results))
    if has_all_sites and (joined := _first_join(results)):
        total, used_in = joined
        trained_terms = _terms(trace.losses.get(used_in, ()))
        adds_nothing = is_metric and own_targets <= trained_targets and not is_weighted
        has_whole_loss = any(trained_terms <= _terms([later]) for later in with_results([total]))
        if adds_nothing or not has_whole_loss:
            return Unused("unsure")
        return Unused("added late" if total.made_after >= used_in else "added aside", total.site)
    # This leaves out a scalar from a separate forward pass, as when a reinforcement learning agent picks an action.
    is_from_training = is_penalty(first, trace) or not first.nearest_nodes.isdisjoint(trace.reached)
    is_like_loss = not is_metric and (first.operation.endswith(_LOSS_FUNCTIONS) or (is_from_training and is_weighted))
    if _is_forgotten(results, trace):
        if is_like_loss or is_penalty(first, trace):
            return Unused("dropped")
        return Unused("unsure") if is_from_training else None
    # A dictionary that holds it together with a trained loss may be a dictionary of loss terms.
    is_among_terms = any(is_used([other]) for scalar in results for other in scalar.siblings)
    return Unused("unsure") if is_like_loss or is_among_terms else None


def fate_of_partly_used(turns: Sequence[Scalar], trace: Scalars) -> Unused | None:
    """Judge the scalars that one operation in the code made in the turns of a loop. They are overwritten if only
    the last is kept.
    """
    is_last_only = len(turns) > 1 and not is_used(turns[:-1]) and is_used(turns[-1:])
    return Unused("overwritten") if is_last_only and _is_forgotten(with_results(turns[:-1]), trace) else None


def with_results(scalars: Sequence[Scalar]) -> list[Scalar]:
    """Return these scalars, and all that were computed from them."""
    results, seen = list(scalars), set(scalars)
    for scalar in results:  # the list grows as it is walked
        results += [child for child in scalar.children if child not in seen]
        seen.update(scalar.children)
    return results


def is_used(scalars: Sequence[Scalar]) -> bool:
    """Return whether any of the scalars' results was back-propagated, compared, or put into a larger tensor."""
    return any(scalar.used_in is not None for scalar in with_results(scalars))


def is_switched_off(scalars: Sequence[Scalar]) -> bool:
    """Return whether all that is computed from the scalars is multiplied by zero, and so could train nothing."""
    waiting = list(scalars)
    seen = set(waiting)
    for scalar in waiting:  # the list grows as it is walked
        if scalar.operation in _PRODUCTS and scalar.factor == 0:
            continue
        if not scalar.children:
            return False
        waiting += set(scalar.children) - seen
        seen.update(scalar.children)
    return True


def is_penalty(scalar: Scalar, trace: Scalars) -> bool:
    """Return whether the scalar is made from weights alone, with no data."""
    return len(scalar.nearest_nodes) <= _NODES_OF_A_PENALTY and scalar.nearest_nodes.isdisjoint(
        {*trace.reached, *trace.data}
    )


def _is_weighting(scalar: Scalar) -> bool:
    """Return whether the scalar is another times a coefficient. A factor of 100 only makes a percentage."""
    return scalar.operation in _PRODUCTS and abs(scalar.factor or 1) not in (1, 100)


def _targets(scalar: Scalar, trace: Scalars) -> tuple[set[TensorId], set[TensorId]]:
    """Return the data that the scalar compares a trained prediction with, and the data that the trained loss does.

    The prediction is the last node that the scalar shares with a backward pass. Without one, both sets are empty.
    """
    if not (shared := scalar.nearest_nodes & trace.reached):
        return set(), set()
    prediction = max(shared)  # node ids sort in the order in which they were made
    own_data = {datum for node in scalar.nearest_nodes - shared for datum in trace.data.get(node, ())}
    later = (node for nodes in trace.graphs if prediction in nodes for node in nodes if node > prediction)
    return own_data, {datum for node in later for datum in trace.data.get(node, ())}


def _is_summary(scalar: Scalar, trace: Scalars) -> bool:
    """Return whether the scalar is only a sum or a mean of a tensor that the trained loss is made from."""
    own = scalar.nearest_nodes - trace.reached
    return own != scalar.nearest_nodes and all(operation in ("Sum", "Mean") for _, operation in own)


def _is_forgotten(results: Sequence[Scalar], trace: Scalars) -> bool:
    """Return whether none of these scalars was read, and no code could still read the last of them."""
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
    """Return all the scalars that were added up in this one, through any number of sums that trained nothing."""
    seen = dict.fromkeys(total.parents if total.operation in _SUMS else ())
    waiting = list(seen)
    for part in waiting:  # the list grows as it is walked
        if part.operation in _SUMS and not part.used_in:
            waiting += [parent for parent in part.parents if parent not in seen]
            seen.update(dict.fromkeys(part.parents))
    return waiting


def _terms(totals: Iterable[Scalar]) -> set[Scalar]:
    """Return the first scalars that these were computed from: those that were reduced from larger tensors."""
    waiting = list(totals)
    seen = set(waiting)
    for scalar in waiting:  # the list grows as it is walked
        waiting += set(scalar.parents) - seen
        seen.update(scalar.parents)
    return {scalar for scalar in seen if not scalar.parents}

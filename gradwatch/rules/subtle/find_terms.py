"""This module finds the terms of a loss that were computed from trained tensors and then cut off from their graph.

The rule `constant-term` calls `find_terms` with a forward trace, which lists the PyTorch operations of a few steps as
plain records. `Flow` finds the *cuts* in it: operations such as `detach()` or `item()` whose result has no graph. Each
sum of something without a gradient and something with one is noted. A `LossSums` record follows each backward pass
whose loss has such sums, and those are then traced back to a cut.

A *leaf* stands for a parameter, and `LeafBits` is a set of leaves as a bit mask. A cut has the `leaves` and the
autograd `nodes` that it cut off. Its `escape` is true if its result leaves PyTorch, as a Python number does. Its
`freed_at` is the line of a `backward()` that had already gone through those nodes, if any.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from gradwatch.blame import inference
from gradwatch.model.subjects import Leaf, Leaves, Line, Origin, Site
from gradwatch.model.trace import Addends, Backward, ForwardTrace, LossSums, NodeId, Operation
from gradwatch.rules.common.flow import Cut, Flow, LeafBits


class CutTerm(NamedTuple):
    """This describes a term that trains nothing: the leaves that it comes from, its cut, and where it is added."""

    leaves: Leaves
    cut: Origin
    added_at: Site
    backward: Backward
    first_step: int
    """This is the step at which the loss first had this term."""
    is_freed: bool
    """This tells whether another loss's backward pass has already gone through what was cut off."""
    is_only_cut: bool
    """This is false where the term comes from several cuts, of which some may be meant."""


class _Term(NamedTuple):
    """This is something without a gradient that was added to something with one."""

    site: Site
    value: float | None
    """This is its value, if it is a Python number."""
    cuts: frozenset[Cut]
    live_names: frozenset[str]
    """These variables of the adding line hold tensors with a graph, so the number is not from them."""
    totals: Mapping[Cut, float]
    """For each cut, this is the sum of the numbers that it had given since the last backward pass."""


def find_terms(trace: ForwardTrace, without_gradient: Iterable[Leaf]) -> Iterator[CutTerm]:
    """Yield the cut terms of each traced loss. `without_gradient` are the trained leaves that no pass reaches."""
    terms = _Terms(trace, without_gradient)
    backward = None
    for index, record in enumerate(trace.records):
        if isinstance(record, Operation):
            terms.follow(record)
        elif isinstance(record, Backward):
            backward = record
            terms.totals.clear()
        elif isinstance(record, LossSums) and backward and index >= trace.start:
            yield from terms.judge(backward, record)


class _Terms:
    """This holds the state of the walk through one trace."""

    def __init__(self, trace: ForwardTrace, without_gradient: Iterable[Leaf]) -> None:
        self.totals: dict[Cut, float] = defaultdict(float)
        """This sums the numbers that each cut has given since the last backward pass."""
        self._flow = Flow(trace.trained)
        self._without_gradient = self._flow.bits_of(without_gradient)
        self._by_node: dict[NodeId | None, _Term] = {}
        """The key is the autograd node of the sum that takes the term in."""
        self._previous: dict[Site, _Term] = {}
        """This holds each line's term from the pass before, to see how its number changes."""
        self._subtracted: set[Cut] = set()

    def follow(self, operation: Operation) -> None:
        if operation.addends:
            self._note(operation, operation.addends)
        if (cut := self._flow.follow(operation)) and operation.result:
            self.totals[cut] += operation.result

    def _note(self, operation: Operation, addends: Addends) -> None:
        """Keep a sum or difference as a possible term, unless it subtracts a target or a baseline, or adds one back."""
        cuts = frozenset[Cut]().union(*map(self._flow.cuts_before, addends.tensors))
        output = operation.outputs[0]
        is_scalar = output.size == 1 and addends.count == 1
        # What was taken off earlier and is now put back is a shift, as in a stable logsumexp.
        is_shift = not self._subtracted.isdisjoint(cuts)
        if "sub" in operation.name and not is_scalar:  # a target or a baseline
            self._subtracted |= cuts
        elif (cuts or is_scalar) and not is_shift and addends.number != 0:
            value = None if addends.is_overwritten else addends.number
            self._by_node[output.node] = _Term(operation.site, value, cuts, addends.live_names, dict(self.totals))

    def judge(self, backward: Backward, loss: LossSums) -> Iterator[CutTerm]:
        """Yield the noted terms that are part of this pass's loss and come from a cut. Stop at a term that looks like a
        straight-through estimate, such as `x + (quantized - x).detach()`."""
        reached = self._flow.bits_of(backward.leaves)
        for term in filter(None, map(self._by_node.get, loss.sums)):
            cuts, is_inferred = self._cuts_of(term, backward.site, reached)
            # A straight-through estimate takes the tracked value out again, so its cut covers a term of the loss.
            if any(cut.nodes & loss.linear_nodes for cut in cuts):
                return
            if not cuts:
                continue
            # A cut that leaves a tensor with no gradient at all is likelier to be the mistake than one beside it.
            starved = self._without_gradient & ~reached
            best = max(cuts, key=lambda cut: (bool(cut.leaves & starved), bool(cut.nodes & backward.nodes), cut.order))
            yield CutTerm(
                self._flow.leaves_of(best.leaves & reached if best.freed_at else best.leaves),
                best.origin()._replace(is_inferred=is_inferred),
                term.site,
                backward,
                loss.since.next_step,
                is_freed=bool(best.freed_at),
                is_only_cut=len({cut.site.file_line for cut in cuts}) == 1,
            )

    def _cuts_of(self, term: _Term, backward: Site, reached: LeafBits) -> tuple[list[Cut], bool]:
        """Return the cuts that a term may come from, and whether they are only inferred from the source."""
        # A value whose graph this same `backward()` line has freed is from an earlier step, and is a baseline. One that
        # another loss has freed counts if it comes from leaves that this pass reaches.
        cuts = [cut for cut in term.cuts if not cut.freed_at or (cut.freed_at != backward and cut.leaves & reached)]
        is_inferred = False
        if not cuts:
            cuts, is_inferred = self._number_cuts(term)
        if cuts:  # a number that was read from a tensor with no gradient may have gone into it unseen
            unreached = self._without_gradient & ~reached
            cuts += [cut for cut in self._flow.cuts.values() if cut.escape and cut.leaves & unreached]
        return [cut for cut in cuts if cut.leaves], is_inferred

    def _number_cuts(self, term: _Term) -> tuple[list[Cut], bool]:
        """Find the cut behind a term that is a Python number, and return whether that is only inferred.

        A number carries no trace. It comes from a cut if the two change from pass to pass in proportion. If it changes
        in some other way, only the source can suggest its origin. One that never changes is a true constant.
        """
        before = self._previous.get(term.site, term)
        self._previous[term.site] = term
        if not before.value or not term.value or before.value == term.value:
            return [], False
        for cut, total in term.totals.items():
            is_proportional = math.isclose(total * before.value, before.totals.get(cut, 0.0) * term.value, rel_tol=1e-7)
            if total and is_proportional and not cut.freed_at:
                return [cut], False
        cuts = self._flow.cuts.values()
        escapes: dict[Line, Cut] = {cut.site.file_line: cut for cut in cuts if cut.escape and not cut.freed_at}
        line = inference.number_source(term.site.file_line, escapes, term.live_names)
        inferred = [escapes[line]] if line else []
        return inferred, True

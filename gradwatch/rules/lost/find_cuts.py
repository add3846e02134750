"""This module finds out from a forward trace why some leaf tensors get no gradient.

A forward trace (`model/trace.py`) lists the operations of a forward pass as plain data. A leaf may be unused, its
result may be dropped, or a *cut* such as `detach()` may lie between it and the loss; `common/flow.py` finds the cuts.
`missing-grad` calls `find_cuts`, and `gradwatch.why` calls `why_unreached`.

A set of leaves is held as an integer with one bit for each. The `Sources` of a tensor are the leaves that its graph
leads to (`live`), and the cuts that its value came through. A cut *escapes* if its value became a Python number or an
array, whose further use a trace cannot see.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from gradwatch.blame import inference
from gradwatch.model.probe_events import CutTraced
from gradwatch.model.subjects import Cause, Leaf, Site
from gradwatch.model.trace import Backward, ForwardTrace, ModuleCall, Operation, Record, StepTraced, TensorId, Value
from gradwatch.rules.common.flow import Cut, Flow, LeafBits, Sources


def find_cuts(trace: ForwardTrace) -> Iterator[CutTraced]:
    """Yield the likeliest cause for each group of the leaves that the trace was asked about, at each whole step in
    it."""
    flow = Flow([*trace.asked, *trace.trained])
    dead_ends = _DeadEnds(trace, flow)
    passes: list[tuple[Backward, Sources]] = []
    for index, record in enumerate(trace.records):
        if isinstance(record, Operation):
            dead_ends.follow(record)
            flow.follow(record)
        elif isinstance(record, ModuleCall):
            dead_ends.module_called(record, index)
        elif isinstance(record, Backward):
            passes.append((record, flow.joint_sources(record.outputs)))
        elif isinstance(record, StepTraced) and index >= trace.start:
            yield from _causes_in_step(record, passes, flow, dead_ends, trace.files)


def _causes_in_step(
    step: StepTraced, passes: list[tuple[Backward, Sources]], flow: Flow, dead_ends: _DeadEnds, files: Sequence[str]
) -> Iterator[CutTraced]:
    """Group a step's leaves by their likeliest cut. `passes` holds each backward pass with its loss's sources."""
    # For each cut, this is the number of the latest pass whose loss came through it.
    latest_loss = {cut: number for number, (_, loss) in enumerate(passes, 1) for cut in loss.cuts}
    smooth = {cut for _, loss in passes for cut in loss.smooth_cuts}

    def is_choice(cut: Cut) -> bool:
        """Return whether the result of a `no_grad` block reaches the loss only as indices or a mask."""
        return cut.operation == "no_grad" and cut not in smooth

    def is_suspect(cut: Cut) -> bool:
        """Return whether a loss was computed from the cut, or may have been, through a number that no trace follows.

        A cut of a graph that `backward()` had already gone through, as in `loss.item()`, is no suspect.
        """
        return not cut.freed_at and (cut in latest_loss or (bool(cut.escape) and cut.operation != "no_grad"))

    def rank(cut: Cut) -> tuple[bool, int, int, int]:
        """Return a sort key that is higher for a likelier cut.

        Those that a loss is known to come from rank highest: first by not being a mere choice, and then by the later
        loss. The others rank by how directly they escape. Ties go to the cut that ran last.
        """
        if cut in latest_loss:
            return True, not is_choice(cut), latest_loss[cut], cut.order
        return False, cut.escape, 0, cut.order

    cuts = sorted(filter(is_suspect, flow.cuts.values()), key=rank, reverse=True)
    reached = flow.bits_of(leaf for backward, _ in passes for leaf in backward.leaves)
    # If the trace saw no use even of the leaves that got a gradient, the forward pass ran on other threads.
    ran_on_other_threads = bool(reached) and not reached & flow.used
    groups: dict[tuple[Cut | None, bool, Site | None], list[Leaf]] = {}
    for leaf in sorted(step.leaves, key=lambda leaf: leaf.order):
        bit = flow.bits[leaf]
        best = next((cut for cut in cuts if cut.leaves & bit), None)
        is_used = bool(flow.used & bit)
        groups.setdefault((best, is_used, dead_ends.site_of(bit)), []).append(leaf)
    for (best, is_used, dead_end), leaves in groups.items():
        if best:
            yield CutTraced(tuple(leaves), best.origin(), is_used, dead_end, is_choice(best))
        elif is_used and not step.skipped.isdisjoint(leaves):  # the step found no `.grad` on some of them
            # A trace cannot see `nn.Parameter(h)` or `Variable(h)` cut the graph, so look for one in the source.
            last_pass, _ = passes[-1]
            guess = inference.likely_cut(last_pass.site, files, (), ("Parameter", "Variable"))
            yield CutTraced(tuple(leaves), guess, is_used=True, dead_end=dead_end)
        elif ran_on_other_threads and not is_used:
            yield CutTraced(tuple(leaves), cut=None, is_used=None, dead_end=dead_end)
        else:
            yield CutTraced(tuple(leaves), cut=None, is_used=is_used, dead_end=dead_end)


def why_unreached(leaf: Leaf, records: Iterable[Record], loss: Value, has_hidden_leaves: bool) -> Cause:
    """Explain why the graph of a traced loss does not lead to one leaf.

    `has_hidden_leaves` says that a reentrant checkpoint hides part of that graph, so that the leaf may be reached after
    all.
    """
    flow = Flow([leaf])
    for record in records:
        if isinstance(record, Operation):
            flow.follow(record)
    sources = flow.sources_of(loss)
    if sources.live and has_hidden_leaves:
        return Cause("reached")
    # A number or an array carries no trace, so it may or may not be what the loss was computed from.
    cuts = [cut for cut in flow.cuts.values() if cut.leaves]
    suspects = [cut for cut in cuts if cut in sources.cuts or (cut.escape and cut.operation != "no_grad")]
    if best := max(suspects, key=lambda cut: (cut in sources.cuts, cut.order), default=None):
        return Cause("cut", best.origin()._replace(is_inferred=best not in sources.cuts))
    return Cause("unused", is_used=bool(flow.used or cuts))


class _DeadEnds:
    """This class finds layers whose output is computed and then dropped inside a module's `forward`.

    A *suspect* is a leaf that gets no gradient. It is judged when the innermost module that also uses other leaves
    returns. If no tensor made from it is alive by then, it is at a dead end. Otherwise it may be an output that the
    caller does not need.
    """

    def __init__(self, trace: ForwardTrace, flow: Flow) -> None:
        self._trace, self._flow = trace, flow
        self._suspects = flow.bits_of(trace.asked)
        self._without_results: LeafBits = 0
        """Nothing made from these suspects was alive, at some time when they were judged."""
        self._with_results: LeafBits = 0
        """Something made from these was."""
        self._first_uses: dict[LeafBits, Site] = {}
        self._calls: list[LeafBits] = []
        """For each running module, this has the leaves that it has used, less the suspects that an inner one has
        judged.
        """
        self._results: list[tuple[TensorId, LeafBits]] = []
        """This holds each tensor with a graph that was made from suspects, together with those."""

    def follow(self, operation: Operation) -> None:
        """Note which leaves an operation uses, and which suspects its results come from."""
        results = [output.id for output in operation.outputs if output.node]
        if not (results and operation.uses_values):
            return
        for value in operation.inputs:
            if value.requires_grad and value.leaf and (bit := self._flow.bits.get(value.leaf)):
                self._first_uses.setdefault(bit, operation.site)
                if self._calls:
                    self._calls[-1] |= bit
        if suspects := self._flow.joint_sources(operation.inputs).live & self._suspects:
            self._results += ((result, suspects) for result in results)

    def module_called(self, call: ModuleCall, index: int) -> None:
        """Note that a module begins or returns, at this index of the trace. On a return, judge its suspects."""
        if not call.is_returning:
            self._calls.append(0)
            return
        used = self._calls.pop() if self._calls else 0
        if (suspects := used & self._suspects) and used != suspects:
            self._results = [(result, bits) for result, bits in self._results if self._trace.is_alive(result, index)]
            alive = 0
            for _, bits in self._results:
                alive |= bits
            self._without_results |= suspects & ~alive
            self._with_results |= suspects & alive
            used &= ~suspects
        if self._calls:
            self._calls[-1] |= used

    def site_of(self, bit: LeafBits) -> Site | None:
        """Return the first line that used the leaf if its results were dropped each time that it was judged, or else
        `None`.
        """
        return self._first_uses.get(bit) if bit & self._without_results & ~self._with_results else None

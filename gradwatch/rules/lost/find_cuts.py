"""This module finds out from a forward trace what became of leaves that get no gradient."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from gradwatch.blame import inference
from gradwatch.model.events import CutTraced
from gradwatch.model.subjects import Cause, Leaf, Site
from gradwatch.model.trace import Backward, ForwardTrace, ModuleCall, Operation, Record, StepTraced, TensorId, Value
from gradwatch.rules.common.flow import Cut, Flow, LeafBits, Sources


def find_cuts(trace: ForwardTrace) -> Iterator[CutTraced]:
    """Describe the leaves of each whole step that the trace covers, in groups that share their fate."""
    flow = Flow([*trace.asked, *trace.trained])
    dead_ends = _DeadEnds(trace, flow)
    passes: list[tuple[Backward, Sources]] = []
    for place, record in enumerate(trace.records):
        if isinstance(record, Operation):
            dead_ends.follow(record)
            flow.follow(record)
        elif isinstance(record, ModuleCall):
            dead_ends.module_called(record, place)
        elif isinstance(record, Backward):
            passes.append((record, flow.joint_sources(record.outputs)))
        elif isinstance(record, StepTraced) and place >= trace.start:
            yield from _fates(record, passes, flow, dead_ends, trace.files)


def _fates(
    step: StepTraced, passes: list[tuple[Backward, Sources]], flow: Flow, dead_ends: _DeadEnds, files: Sequence[str]
) -> Iterator[CutTraced]:
    latest_loss = {cut: number for number, (_, loss) in enumerate(passes, 1) for cut in loss.cuts}
    smooth = {cut for _, loss in passes for cut in loss.smooth_cuts}

    def rank(cut: Cut) -> tuple[int, int, int]:
        """A cut that a loss was computed from is a better suspect than one whose value went out of sight."""
        unseen_use = 0 if cut.operation == "no_grad" else cut.escape
        return (3 if is_choice(cut) else 4) if cut in latest_loss else unseen_use, latest_loss.get(cut, 0), cut.order

    def is_choice(cut: Cut) -> bool:
        return cut.operation == "no_grad" and cut not in smooth

    cuts = sorted((cut for cut in flow.cuts.values() if rank(cut)[0] and not cut.freed_at), key=rank, reverse=True)
    fed = flow.bits_of(leaf for backward, _ in passes for leaf in backward.leaves)
    is_out_of_sight = bool(fed) and not fed & flow.used
    groups: dict[tuple[Cut | None, bool, Site | None], list[Leaf]] = {}
    for leaf in sorted(step.leaves, key=lambda leaf: leaf.order):
        bit = flow.bits[leaf]
        best = next((cut for cut in cuts if cut.leaves & bit), None)
        groups.setdefault((best, bool(flow.used & bit), dead_ends.site_of(bit)), []).append(leaf)
    for (best, is_used, dead_end), leaves in groups.items():
        if best:
            yield CutTraced(tuple(leaves), best.origin(), is_used, dead_end, is_choice(best))
        elif is_used and not step.skipped.isdisjoint(leaves):  # a trace does not see a tensor being wrapped anew
            guess = inference.likely_cut(passes[-1][0].site, files, (), ("Parameter", "Variable"))
            yield CutTraced(tuple(leaves), guess, True, dead_end)
        else:
            yield CutTraced(tuple(leaves), None, is_used or (None if is_out_of_sight else False), dead_end)


def why_unreached(leaf: Leaf, records: Iterable[Record], loss: Value, has_hidden_leaves: bool) -> Cause:
    """Explain one tensor that the graph of a traced loss does not lead to, unless a checkpoint hides that it does."""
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
    """This class finds layers whose output dies inside the innermost forward that also uses a leaf which gets a
    gradient."""

    def __init__(self, trace: ForwardTrace, flow: Flow) -> None:
        self._trace, self._flow = trace, flow
        self._suspects = flow.bits_of(trace.asked)
        self._died = self._escaped = 0
        self._first_uses: dict[LeafBits, Site] = {}
        self._calls: list[LeafBits] = []
        """For each module that is running, this has the leaves that it has used, and that no module inside it has
        settled."""
        self._results: list[tuple[TensorId, LeafBits]] = []

    def follow(self, operation: Operation) -> None:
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

    def module_called(self, call: ModuleCall, place: int) -> None:
        if not call.is_returning:
            return self._calls.append(0)
        used = self._calls.pop() if self._calls else 0
        if (suspects := used & self._suspects) and used != suspects:
            self._results = [(result, bits) for result, bits in self._results if self._trace.is_alive(result, place)]
            alive = 0
            for _, bits in self._results:
                alive |= bits
            self._died |= suspects & ~alive
            self._escaped |= suspects & alive
            used &= ~suspects
        if self._calls:
            self._calls[-1] |= used

    def site_of(self, bit: LeafBits) -> Site | None:
        """Give the line that uses the leaf, if all that was made from it has died there."""
        return self._first_uses.get(bit) if bit & self._died & ~self._escaped else None

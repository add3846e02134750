"""Finds layers whose output dies inside the forward that made it."""

from __future__ import annotations

from gradwatch.model.subjects import Site
from gradwatch.observe.graph import node_of
from gradwatch.observe.naming.sites import site_of
from gradwatch.observe.private import Ref
from gradwatch.observe.tracing.forward import ForwardTrace
from gradwatch.observe.tracing.tags import Operation


class DeadEnds:
    """That forward is the innermost that also uses a leaf which does get a gradient. Leaves go by the trace's bits."""

    def __init__(self, trace: ForwardTrace, suspects: int) -> None:
        self.died = self.escaped = 0
        self.sites: dict[int, Site] = {}
        """By the place of its bit: the line that first uses each suspect."""
        self._trace = trace
        self._suspects = suspects
        self._seen = 0
        self._calls: list[int] = []
        """For each module that is running: the leaves that it has used, and that no module inside it has settled."""
        self._results: list[tuple[Ref, int]] = []

    def follow(self, operation: Operation) -> None:
        results = [output for output in operation.outputs if node_of(output) is not None]
        live = own = 0
        for tensor in operation.inputs if operation.uses_values and results else ():
            mask = self._trace.taint_of(tensor)[0]
            live, own = live | mask, own | mask * tensor.is_leaf
        if self._calls:
            self._calls[-1] |= own
        if new := own & self._suspects & ~self._seen:
            self._seen |= new
            self.sites |= {at: site_of(operation.frame) for at in range(new.bit_length()) if new >> at & 1}
        if live & self._suspects:
            self._results += ((Ref(result), live & self._suspects) for result in results)

    def module_called(self, is_returning: bool) -> None:
        if not is_returning:
            return self._calls.append(0)
        used = self._calls.pop() if self._calls else 0
        if used & self._suspects and used & ~self._suspects:
            self._results, alive = [entry for entry in self._results if entry[0]() is not None], 0
            for _, mask in self._results:
                alive |= mask
            self.died |= used & self._suspects & ~alive
            self.escaped |= used & self._suspects & alive
            used &= ~self._suspects
        if self._calls:
            self._calls[-1] |= used

    def site_of(self, index: int) -> Site | None:
        """Where the leaf is used, if all that was made from it has died there."""
        return self.sites.get(index) if (self.died & ~self.escaped) >> index & 1 else None

"""This module notices that finished steps' graphs stay alive, and finds what keeps them."""

from __future__ import annotations

import bisect
import weakref
from collections.abc import Iterable
from types import FrameType
from typing import TYPE_CHECKING

from torch import Tensor

from gradwatch.blame import inference
from gradwatch.model import events as ev
from gradwatch.model.subjects import Origin, Site
from gradwatch.observe import graph, private, values
from gradwatch.observe.naming.paths import Path
from gradwatch.observe.probes.probe import Probe, Trigger
from gradwatch.observe.tracing.shapes import MOST_ENDS
from gradwatch.observe.tracking.running import Running

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

LIVE_GRAPHS = 32
"""The graphs of this many passes must be alive at once before it counts as growth."""
_LEAVES_PER_PASS = 4
"""A search goes through every tensor, so with many of them the first routine one comes later."""
_MOST_WALKS = 200
_MOST_MARKED = 256
_MOST_SEARCHES = 8


class _Marker:
    """It is put in the `metadata` of a pass's nodes, and lives for as long as any of them does."""


class Retention(Probe):
    triggers = (Trigger.SAMPLED_STEP,)
    needed_by = ("retained-graph",)

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self.runs_from = LIVE_GRAPHS + 2
        self._marked: tuple[weakref.ref[_Marker], int] | None = None
        self._routine_at = self.runs_from
        """A side branch of a graph gets no marker, so now and then the variables are searched regardless."""
        self._searches = 0
        self._is_found = False

    def before_backward(self, running: Running) -> None:
        number, shape, walked, frame = running.number, running.shape, running.graph, running.call.frame
        self._routine_at = max(self._routine_at, len(self.observer.registry.leaves) // _LEAVES_PER_PASS)
        is_alive = self._marked is not None and self._marked[0]() is not None
        is_old = self._marked is not None and number >= self._marked[1] + LIVE_GRAPHS
        if not self._is_found and (
            number >= self._routine_at or (is_alive and is_old and self._searches < _MOST_SEARCHES)
        ):
            self._searches += number < self._routine_at
            self._routine_at *= 8 if number >= self._routine_at else 1
            self._is_found = self._search(shape.site, frame)
        if not is_alive or is_old:
            self._marked = None
            if self.observer.schedule.sampled and shape.is_freed and not self._is_found:
                marker, spacing = _Marker(), -(-len(walked.nodes) // _MOST_MARKED) or 1
                for node in walked.nodes[::spacing]:
                    if type(node) is not private.AccumulateGrad:
                        node.metadata["gradwatch"] = marker
                self._marked = weakref.ref(marker), number
        if self._is_found:
            self.leave()
        else:
            self.stay(min(self._routine_at, self._marked[1] + LIVE_GRAPHS if self._marked else self._routine_at))

    def _search(self, backward: Site, frame: FrameType) -> bool:
        survey, ends = self.observer.names.survey(frame), list(self.observer.shapes.ends)
        holders: dict[Path, list[Tensor]] = {}
        for sighting in survey.tensors.values():
            if graph.node_of(sighting.tensor) is not None:
                for path in sighting.paths:
                    if not any(path.name.startswith(f"{name}[") for name in survey.bounded):
                        holders.setdefault(_container(path), []).append(sighting.tensor)
        blamed: set[int] = set()
        for path, tensors in list(holders.items())[:_MOST_WALKS]:
            nodes = {node: bisect.bisect(ends, private.sequence_number(node)) for node in graph.Graph(tensors).nodes}
            kept = [node for node, index in nodes.items() if (index or len(ends) < MOST_ENDS) and index < len(ends)]
            passes = len({nodes[node] for node in kept})
            if passes >= LIVE_GRAPHS - 2 and not blamed.intersection(map(id, tensors)):
                blamed.update(map(id, tensors))
                origin = self._origin(path, tensors)
                self.observer.emit(ev.GraphRetained(path.name, origin, backward, passes, len(kept), _saved_bytes(kept)))
        return bool(blamed)

    def _origin(self, path: Path, tensors: list[Tensor]) -> Origin:
        made = self.observer.shapes.origin(tensors[-1].grad_fn)
        is_seen = made.site.line and len(tensors) == 1
        place = None if is_seen else inference.keeping_line(self.observer.names.files, path.identifier)
        return Origin(made.operation, Site(*place), True) if place else made


def _container(path: Path) -> Path:
    """Give the path up to its first numeric index, so that a list's items count together."""
    first = next((at for at, (_, key) in enumerate(path.keys) if isinstance(key, int)), len(path.keys))
    return path._replace(keys=path.keys[:first])


def _saved_bytes(nodes: Iterable[private.Node]) -> int:
    saved = (private.base(tensor) for node in nodes for _, tensor in graph.saved_tensors(node))
    activations = (t for t in saved if not (t.is_leaf and t.requires_grad) and values.is_ordinary(t))
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in activations}.values())

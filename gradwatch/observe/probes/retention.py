"""This *probe*, a check that runs on only some steps, finds variables that keep the graphs of finished backward passes
alive, as `total += loss` does. It sends `GraphsHeld` to the rule `retained-graph`.

Searching the program's variables is slow, so it is done seldom. In between, a cheap test runs on the steps that are
*sampled* for slow checks: one pass's nodes are given a marker, and if the marker is still alive many passes later,
something holds that graph, and a search follows. There are also a few routine searches, ever further apart. All
searching ends once a variable holds so many nodes that it would take too long.
"""

from __future__ import annotations

import bisect
import math
import weakref
from collections.abc import Iterable, Mapping
from itertools import pairwise
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from gradwatch.model import events as ev
from gradwatch.model.probe_events import GraphHolder, GraphsHeld
from gradwatch.observe import graph, private, values
from gradwatch.observe.naming.paths import Path
from gradwatch.observe.probes.probe import Probe, Trigger
from gradwatch.observe.tracking.running import RunningPass

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_PASSES_BEFORE_A_SEARCH = 32
_LEAVES_PER_PASS = 4
"""A search goes through every tensor, so a routine one comes no sooner than one pass for this many trained tensors."""
_SEARCH_GROWTH = 8
"""A side branch of a graph gets no marker, so there is also a search whenever the run has grown by this factor."""
_MOST_MARKER_SEARCHES = 8
_PASSES_OF_ONE_STEP = 2
"""A step makes tensors both before and after its `backward()`, so they seem to belong to this many passes."""
_MOST_HOLDERS = 200
_MOST_MARKED_NODES = 256
_MOST_OLD_NODES = 5000
"""Once a variable keeps this many nodes beyond those of one pass, any further search would take too long."""


class _Marker:
    """A marker is put in the `metadata` of a pass's nodes, and lives for as long as any of them does."""


class _Marked(NamedTuple):
    marker: weakref.ref[_Marker]
    search_at: ev.PassNumber
    """If the marker lives until this pass, the variables are searched."""


class Retention(Probe):
    """This probe places the markers, and searches when one has lived long or a routine search is due."""

    active_on = (Trigger.SAMPLED_STEP,)
    needed_by_rules = ("retained-graph",)

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._routine_search_at = _PASSES_BEFORE_A_SEARCH + 2
        self.kept_active_from = self._routine_search_at  # it is called at that pass, sampled or not
        self._marked: _Marked | None = None
        self._marker_searches = 0
        self._is_too_slow = False

    def before_backward(self, running: RunningPass) -> None:
        if self._is_too_slow:
            return
        number, marked, leaves = running.number, self._marked, len(self.observer.registry.leaves)
        # Leaves that have been updated before are a model's, and those that the pass does not reach may be others'.
        if any(tracked.is_stepped or tracked.updated_at for tracked in running.group.tracked):
            self.observer.shapes.make_room_for(models=math.ceil(leaves / len(running.group.tracked)))
        self._routine_search_at = max(self._routine_search_at, leaves // _LEAVES_PER_PASS)
        is_alive = marked is not None and marked.marker() is not None
        is_old = marked is not None and number >= marked.search_at
        if number >= self._routine_search_at:
            self._routine_search_at *= _SEARCH_GROWTH
            self._search(running.call.frame)
        elif is_alive and is_old and self._marker_searches < _MOST_MARKER_SEARCHES:
            self._marker_searches += 1
            self._search(running.call.frame)
        if self._is_too_slow:
            self.stop_keeping_active()
            return
        if not is_alive or is_old:
            can_mark = self.observer.schedule.sampled and running.shape.is_freed  # not with `retain_graph=True`
            self._marked = _mark(running) if can_mark else None
        next_search = self._routine_search_at
        if self._marked:
            next_search = min(next_search, self._marked.search_at)
        self.keep_active(from_pass=next_search)

    def _search(self, frame: FrameType) -> None:
        """Report each variable that keeps nodes of more than one finished pass."""
        found = list(self._holders(frame).items())[:_MOST_HOLDERS]
        if holders := [holder for path, held in found if (holder := self._measure(path, held))]:
            self.observer.emit(GraphsHeld(holders, tuple(self.observer.names.files)))

    def _measure(self, path: Path, held: dict[Path, Tensor]) -> GraphHolder | None:
        """Describe a variable with these tensors, or return `None` unless it keeps nodes of several finished passes.

        Only the passes through its own model count: a critic's do not finish the graphs that an actor is collecting.
        """
        shapes, tensors = self.observer.shapes, list(held.values())
        held_graph = graph.Graph(tensors)
        leaves = set(self.observer.registry.known_leaves(held_graph.leaves))
        own = [start for start in shapes.pass_starts if not leaves.isdisjoint(start.leaves)]
        # Autograd numbers its nodes in sequence, so a node was made for the first pass that began after its number.
        starts = [start.number for start in own]
        first_known = int(shapes.has_forgotten_passes)  # those that are forgotten look like one
        pass_of = {node: bisect.bisect(starts, private.sequence_number(node)) for node in held_graph.nodes}
        kept = [node for node, index in pass_of.items() if first_known <= index < len(starts)]
        passes = len({pass_of[node] for node in kept})
        if passes <= 1:
            return None
        self._is_too_slow |= len(kept) - len(kept) // passes > _MOST_OLD_NODES
        made_in = {item: pass_of.get(tensor.grad_fn, 0) for item, tensor in held.items()}
        name, identifier = _growing_part(path, made_in)
        is_flat = name == path.name and passes <= len(tensors) + 1  # no item is a list or a running total itself
        return GraphHolder(
            name=name,
            identifier=identifier,
            tensor_ids=frozenset(map(id, tensors)),
            origin=shapes.origin(tensors[-1].grad_fn),
            backward=own[-1].site,
            leaves=own[-1].leaves,
            passes=passes,
            nodes=len(kept),
            saved_bytes=_saved_bytes(kept),
            is_overwritten=is_flat and _is_out_of_order(path, made_in),
        )

    def _holders(self, frame: FrameType) -> dict[Path, dict[Path, Tensor]]:
        """Return the tensors with a graph, and their paths, by the variable that holds them. Those in a deque with a
        maximum length are left out."""
        survey = self.observer.names.survey(frame)
        holders: dict[Path, dict[Path, Tensor]] = {}
        for sighting in survey.tensors.values():
            if graph.node_of(sighting.tensor) is not None:
                for path in sighting.paths:
                    if not any(path.name.startswith(f"{name}[") for name in survey.bounded):
                        holders.setdefault(_container(path), {})[path] = sighting.tensor
        return holders


def _mark(running: RunningPass) -> _Marked:
    marker, nodes = _Marker(), running.graph.nodes
    for node in nodes[:: 1 + len(nodes) // _MOST_MARKED_NODES]:
        if type(node) is not private.AccumulateGrad:
            node.metadata["gradwatch"] = marker
    return _Marked(weakref.ref(marker), running.number + _PASSES_BEFORE_A_SEARCH)


def _container(path: Path, start: int = 0) -> Path:
    """Return the path up to its first numeric index from the key `start` on, so that a list's items count together."""
    indices = (index for index, (_, key) in enumerate(path.keys) if index >= start and isinstance(key, int))
    return path._replace(keys=path.keys[: next(indices, len(path.keys))])


def _growing_part(container: Path, made_in: Mapping[Path, int]) -> tuple[str, str]:
    """Return the name and the identifier of what grows, given the pass of each tensor in the container.

    That is the container itself, unless its items have lists of their own that span many passes, as
    `learners[0].history` does.
    """
    passes: dict[Path, set[int]] = {}
    for path, number in made_in.items():
        passes.setdefault(_container(path, len(container.keys) + 1), set()).add(number)
    longest = max(passes, key=lambda path: len(passes[path]))
    if len(passes[longest]) <= _PASSES_OF_ONE_STEP or longest.identifier == container.identifier:
        return container.name, container.identifier
    item = Path(longest.scope, longest.keys[: len(container.keys) + 1])
    is_one_of_several = sum(path.identifier == longest.identifier for path in passes) > 1
    name = longest.name.replace(item.name, f"{container.name}[*]", 1) if is_one_of_several else longest.name
    return name, longest.identifier


def _is_out_of_order(container: Path, made_in: Mapping[Path, int]) -> bool:
    """Return whether some item of a list is from a later step than the next, which appending never brings about."""
    depth = len(container.keys)
    by_index = sorted((path.keys[depth][1], number) for path, number in made_in.items() if len(path.keys) > depth)
    return any(number >= later + _PASSES_OF_ONE_STEP for (_, number), (_, later) in pairwise(by_index))


def _saved_bytes(nodes: Iterable[private.Node]) -> int | None:
    """Add up the memory of the tensors that the nodes have saved, except weights. Return `None` if they cannot be
    read."""
    if not private.CAN_SEE_SAVED_HOOKS:
        return None
    saved = (private.base(tensor) for node in nodes for _, tensor in graph.saved_tensors(node))
    activations = (x for x in saved if not (x.is_leaf and x.requires_grad) and values.is_ordinary(x))
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in activations}.values())

"""Observes backward passes."""

from __future__ import annotations

import math
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch import Tensor

from gradwatch.model import events as ev
from gradwatch.model.subjects import Leaf, Site
from gradwatch.observe import graph, private, values
from gradwatch.observe.bindings import Bindings
from gradwatch.observe.context import Context
from gradwatch.observe.nodes import NodeProbe
from gradwatch.observe.probes import Probes
from gradwatch.observe.registry import Held
from gradwatch.observe.replicas import Replicas
from gradwatch.observe.retention import Retention
from gradwatch.observe.sites import site_of, stack
from gradwatch.observe.stamps import stamp_of
from gradwatch.observe.tracking import Tracked

_MOST_SITES = 512
_MOST_OWNERS = 16
_NODES_PER_LEAF = 20
_LEAVES_PER_LARGE_ONE = 16


@dataclass
class Call:
    """One outermost backward pass."""

    outputs: Sequence[Any]
    keeps_graph: bool
    frame: FrameType
    is_compiled: bool


@dataclass
class _Place:
    """What is remembered of a backward site."""

    passes: int = 0
    searches: int = 0
    fresh: list[Tracked] = field(default_factory=list)
    ages: Counter[Tracked] = field(default_factory=Counter)
    feeds: frozenset[tuple[ev.Owner, ev.Owner]] = frozenset()


@dataclass
class Running:
    site: Site
    graph: graph.Graph
    held: Held
    waiting: Held
    """Those that the pass has not been seen to reach yet."""
    is_tapped: bool
    probe: NodeProbe | None = None
    relayed: Held = field(default_factory=dict)
    """Shards outside the graph, to which PyTorch hands their part of its gradient."""
    reached: list[Tracked] = field(default_factory=list)
    before: dict[Leaf, ev.Sample] = field(default_factory=dict)


class Passes:
    def __init__(self, context: Context, bindings: Bindings, probes: Probes, replicas: Replicas) -> None:
        self.retention = Retention(context)
        self.touched: set[Tracked] = set()
        """Leaves whose `.grad` the program has fetched since the last pass."""
        self.scaled: list[int] = []
        """The sequence numbers of the latest losses that a `GradScaler` has multiplied."""
        self.is_hooked = False
        """Whether the program has put a hook on a tensor since the last pass."""
        self._context = context
        self._bindings = bindings
        self._probes = probes
        self._replicas = replicas
        self._places: dict[Site, _Place] = {}
        self._running: dict[int, Running] = {}

    @property
    def running(self) -> Running | None:
        """On CUDA, hooks run on autograd's own threads, so a thread with no pass of its own is in the latest."""
        if not self._running or not private.is_in_backward():
            return None
        return self._running.get(threading.get_ident()) or next(reversed(self._running.values()))

    def prepare(self, call: Call, walked: graph.Graph) -> Held:
        """Bring the books up to date for a pass that is about to start."""
        context, registry = self._context, self._context.registry
        site, frames = site_of(call.frame), stack(call.frame)
        if (place := self._places.get(site)) is None:
            if len(self._places) >= _MOST_SITES:
                del self._places[next(iter(self._places))]
            place = self._places[site] = _Place()
            context.look_at_new_site(_cost(walked))
        self._bindings.before_backward(site, frames, walked)
        touched, in_graph = registry.living(self.touched), set(map(id, walked.leaves))
        for tracked, tensor in touched.items():
            tracked.catch_up(tensor, context.emit, context.closely, before_backward=id(tensor) in in_graph)
        self.touched = {tracked for tracked in self.touched if not tracked.is_within_reach and not tracked.is_shared}
        registry.bury()
        fresh: Held = {}
        held = registry.adopt(walked.leaves, context.closely, fresh)
        context.claim(walked.leaves)
        self._name(place, frames, held, fresh)
        for tracked, tensor in held.items():
            if tracked not in fresh and tracked not in touched:
                tracked.catch_up(tensor, context.emit, context.closely, before_backward=True)
        return held

    def _name(self, place: _Place, frames: Sequence[FrameType], held: Held, fresh: Held) -> None:
        context, registry = self._context, self._context.registry
        in_graph = list(fresh)
        registry.update_optimizers(held, context.closely, fresh)
        place.searches += bool(fresh)
        is_due = place.searches < 6 or place.searches.bit_count() == 1 or len(fresh) != len(place.fresh)
        if not place.passes or (fresh and is_due) or (context.closely and registry.has_new_attributes()):
            known = len(registry.optimizers)
            self._replicas.notice(registry.name(frames, fresh).modules)
            if len(registry.optimizers) > known:
                registry.update_optimizers(held, context.closely, fresh)
                registry.name(frames, fresh)
        else:  # a loop that makes new leaves on each step gives them the same names each time
            for new, old in zip(in_graph, place.fresh):
                new.leaf.name, new.leaf.is_named, new.paths = old.leaf.name, old.leaf.is_named, old.paths
        place.fresh = in_graph or place.fresh

    def begin(self, call: Call, walked: graph.Graph, held: Held) -> Running:
        context, site = self._context, site_of(call.frame)
        place, thread = self._places[site], threading.get_ident()
        context.count_pass()
        self._probes.before_backward(site, call.outputs, walked)
        self.retention.before_backward(site, stack(call.frame))
        place.passes += 1
        for tracked in held:
            module = tracked.module() if tracked.module else None
            tracked.leaf.is_evaluating = module is not None and not module.training
        in_modules = [tracked.leaf.is_evaluating for tracked in held if tracked.module]
        if context.closely:
            place.feeds = _feeds(walked, held)
        loss = values.scalar(call.outputs[0]) if call.outputs and _may_read(call.outputs[0], context.closely) else None
        is_scaled = bool(self.scaled) and not set(self.scaled).isdisjoint(map(private.sequence_number, walked.edges))
        context.emit(
            ev.Began(site, loss, is_scaled, bool(in_modules) and all(in_modules), call.keeps_graph, place.feeds)
        )
        running = self._running[thread] = Running(site, walked, held, dict(held), self._is_tapped(call, walked, held))
        for tracked, tensor in held.items():
            if tracked.leaf in context.feedback.samples:
                running.before[tracked.leaf] = [] if (grad := private.get_grad(tensor)) is None else values.listed(grad)
        if context.closely and not private.uses_compile():
            zero = [tensor for tracked, tensor in held.items() if tracked.leaf in context.feedback.zeros]
            running.probe = NodeProbe(walked, math.isfinite(loss or 0.0), zero)
        return running

    def _is_tapped(self, call: Call, walked: graph.Graph, held: Held) -> bool:
        is_hooked, self.is_hooked = self.is_hooked, False
        return (
            is_hooked
            or call.is_compiled
            or any(map(private.has_hooks, held.values()))
            or any(map(private.has_backward_hooks, list(self._context.registry.modules)))
            or any(type(node).__name__ == "BackwardHookFunctionBackward" for node in walked.edges)
        )

    def extend(self, running: Running, outputs: Sequence[Any]) -> None:
        """A pass inside a pass, as in reentrant checkpointing, is part of the outer one."""
        context, registry = self._context, self._context.registry
        # The detached inputs of a recomputed segment are only the segment's way to hand gradient back.
        leaves = [x for x in graph.Graph(outputs).leaves if registry.find(x) or type(x) is not Tensor]
        fresh: Held = {}
        for tracked, tensor in registry.adopt(leaves, context.closely, fresh).items():
            if tracked not in running.held:
                tracked.catch_up(tensor, context.emit, context.closely, before_backward=True)
            running.held[tracked] = running.waiting[tracked] = tensor

    def relays(self, tracked: Tracked, tensor: Tensor) -> bool:
        """Is this access to `.grad` part of handing a shard its gradient, as FSDP does inside backward?"""
        running = self.running
        if running is None or tracked in running.held or not private.is_shard(tensor):
            return False
        if tracked not in running.relayed:
            tracked.catch_up(tensor, self._context.emit, self._context.closely, before_backward=True)
            running.relayed[tracked] = tensor
        return True

    def deposit(self, running: Running, leaves: Sequence[Tracked]) -> None:
        """Report those of the leaves that the running pass has added to by now."""
        closely = self._context.closely
        reached = {one: t for one in leaves if (t := running.waiting.get(one)) is not None and one.has_new_grad(t)}
        reached |= {one: running.relayed.pop(one) for one in leaves if one in running.relayed}
        reached = {one: tensor for one, tensor in reached.items() if private.get_grad(tensor) is not None}
        samples = {}
        for tracked, tensor in reached.items():
            running.waiting.pop(tracked, None)
            tracked.note_grad(tensor, closely)
            tracked.is_consumed = False
            if tracked.leaf in running.before and (grad := private.get_grad(tensor)) is not None:
                after = values.listed(grad)
                samples[tracked.leaf] = running.before[tracked.leaf] or [0.0] * len(after), after
        running.reached += reached
        if reached:
            self._context.emit(
                ev.Deposited(
                    tuple(tracked.leaf for tracked in reached),
                    closely,
                    zero=frozenset(tracked.leaf for tracked in reached if tracked.peak == 0),
                    nonfinite=frozenset(tracked.leaf for tracked in reached if tracked.is_nonfinite),
                    unsynced={} if private.is_in_backward() else self._replicas.unsynced(reached),
                    samples=samples,
                )
            )

    def end(self, running: Running, call: Call, has_failed: bool) -> None:
        self._running.pop(threading.get_ident(), None)
        probe = running.probe
        if probe:
            probe.close()
        self.deposit(running, [*running.waiting, *running.relayed])
        zeroed = {t.leaf: probe.zeroed_by[id(x)] for t, x in running.held.items() if probe and id(x) in probe.zeroed_by}
        self._context.emit(ev.Ended(running.is_tapped or has_failed, probe.nonfinite_origin if probe else None, zeroed))
        if has_failed:
            return
        if not call.keeps_graph:
            for node in running.graph.edges if self._context.closely else ():
                if (stamp := stamp_of(node)) is not None and stamp.walked_by is None:
                    stamp.walked_by, stamp.was_loss = running.site, node in running.graph.roots
        if unnamed := {
            t: x for t, x in running.held.items() if not t.leaf.is_named and self._places[running.site].passes < 3
        }:
            self._context.registry.name(stack(call.frame), unnamed)
        self._bindings.after_backward(running.site, running.reached)
        self._post_sentinel(self._places[running.site], running.reached)

    def _post_sentinel(self, place: _Place, reached: Sequence[Tracked]) -> None:
        loop, trained = self._context.loop, self._context.feedback.trained
        manual = [tracked for tracked in reached if not tracked.leaf.optimizers and tracked.leaf in trained]
        place.ages = Counter({tracked: place.ages[tracked] + 1 for tracked in manual})
        loop.post_sentinel(id(place), [tracked for tracked in manual if loop.is_old_enough(place.ages[tracked])])

    def differentiated(self, inputs: Sequence[Any]) -> None:
        """`autograd.grad` hands the program the gradient of its inputs, whatever happens to their `.grad`."""
        tensors = (x if x.grad_fn is None else graph.sole_leaf(x.grad_fn) for x in inputs if isinstance(x, Tensor))
        found = (self._context.registry.find(tensor) for tensor in tensors if tensor is not None)
        if leaves := tuple(tracked.leaf for tracked in found if tracked):
            self._context.emit(ev.Tapped(leaves))


def _cost(walked: graph.Graph) -> int:
    """Of a close look at one step, counted in small leaves."""
    leaves = sum(_LEAVES_PER_LARGE_ONE if leaf.numel() > values.WHOLE_SIZE else 1 for leaf in walked.leaves)
    return leaves + len(walked.edges) // _NODES_PER_LEAF


def _may_read(output: object, closely: bool) -> bool:
    return isinstance(output, Tensor) and (closely or output.is_cpu)


def _feeds(walked: graph.Graph, held: Held) -> frozenset[tuple[ev.Owner, ev.Owner]]:
    owner_of = {id(tensor): one.leaf.optimizers[-1] if one.leaf.optimizers else None for one, tensor in held.items()}
    owners = list(dict.fromkeys(owner_of.values()))
    if not 1 < len(owners) <= _MOST_OWNERS:
        return frozenset()
    pairs = walked.feeds({key: owners.index(owner) for key, owner in owner_of.items()})
    return frozenset((owners[a], owners[b]) for a, b in pairs)

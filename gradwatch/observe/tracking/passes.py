"""This module observes backward passes. `hooks/engine.py` has it called at the beginning and the end of each.

At the beginning it reports what the program has done since the last pass, walks the graph for its leaves, and has new
ones named. Then it lets the watch review or stop the program, reads the loss, and starts the probes that are due. At
the end it reports the leaves whose `.grad` has changed, or earlier for a leaf whose gradient something uses in
mid-pass. A nested pass counts as part of the outer one.

No hook is put on any tensor. This runs on every pass, so rare work is kept in other methods.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from types import FrameType
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace
from torch import Tensor

from gradwatch.model import events as ev
from gradwatch.model.bounded import BoundedDict
from gradwatch.model.subjects import Site
from gradwatch.observe import private, reading
from gradwatch.observe.graph import Graph, sole_leaf
from gradwatch.observe.naming.sites import site_of
from gradwatch.observe.private import get_grad
from gradwatch.observe.probes.probe import Trigger
from gradwatch.observe.reading import Pending
from gradwatch.observe.tracing.lines import tracer
from gradwatch.observe.tracing.shapes import GraphShape
from gradwatch.observe.tracking import nonfinite
from gradwatch.observe.tracking.finite import PassSuspects
from gradwatch.observe.tracking.leaves import (
    NO_GRAD,
    GradStatus,
    LeafGroup,
    TrackedLeaf,
    grad_states,
    leaves_of,
    set_all,
)
from gradwatch.observe.tracking.replicas import Replicas
from gradwatch.observe.tracking.running import (
    BackwardCall,
    RunningPass,
    SiteState,
    cost_of_sampling,
    feeds_of,
    modes_of,
    owner_of,
)
from gradwatch.observe.watch import ForProgram

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_FRESH = GradStatus.FRESH
_MOST_SITES = 512
_FIRST_SEARCHES = 5
"""This many passes of a line that bring unnamed leaves each get a search for names."""


class Passes:
    """This class follows the running backward passes, and remembers each `backward()` line from one pass to the
    next."""

    def __init__(self, observer: Observer) -> None:
        self.replicas = Replicas()
        self.is_hooked = False
        """This tells whether the program has put a hook on a tensor since the last pass."""
        self.by_thread: dict[int, RunningPass] = {}
        self.unchecked_by_hand: Sequence[TrackedLeaf] = ()
        """These are the latest pass's leaves, until the program reads the gradient of one that no optimizer steps."""
        self._observer = observer
        self._changes, self._finite, self._names, self._probes = (
            observer.changes,
            observer.finite,
            observer.names,
            observer.probes,
        )
        self._sites = BoundedDict[Site, SiteState](_MOST_SITES)

    @property
    def running(self) -> RunningPass | None:
        """Give the pass that this code runs inside, if any. On an accelerator, hooks run on autograd's own threads, so
        a thread with no pass of its own is taken to be in the latest."""
        if not self.by_thread or not private.is_in_backward():
            return None
        return self.by_thread.get(threading.get_ident()) or next(reversed(self.by_thread.values()))

    def begin(self, call: BackwardCall, graph: Graph | None, is_inside_step: bool) -> RunningPass:
        """Report a pass that is about to run, and give the record that `end` needs. `graph` is its graph, if already
        walked."""
        observer, changes, finite = self._observer, self._changes, self._finite
        schedule, registry, site = observer.schedule, observer.registry, site_of(call.frame)

        # Report what the program has done since the last pass.
        has_changes = changes.awaited or changes.touched or changes.collected or changes.rescaled
        if has_changes or registry.notices or registry.dead:
            changes.settle(is_new_pass=True)
        if finite.by_hand:
            finite.judge_by_hand()
        if observer.queue.waiting:
            observer.queue.poll()
        observer.update_count += observer.updated_after == observer.pass_count

        # Decide whether this pass is sampled, and find its leaves.
        number, cost, graph = observer.pass_count + 1, 0, graph or Graph(call.outputs)
        if (state := self._sites.get(site)) is None:
            state = self._sites[site] = SiteState()
            cost = cost_of_sampling(graph)
        schedule.begin_pass(state.due, number, observer.update_count, cost)
        is_only_thread = registry.thread == threading.get_ident() and not registry.is_threaded
        is_due = bool(schedule.sampled or state.due.checks_modules or observer.optimizers.unread or not is_only_thread)
        shape = GraphShape(site, graph.kinds, list(map(private.sequence_number, graph.nodes)), not call.keeps_graph)
        is_new_graph = graph.kinds != state.kinds and schedule.is_new_graph(state.due, graph.outline())
        everyone, group = self._take_in(state, graph, call, is_due)
        old_grads = changes.catch_up_all(group, before_backward=True)
        running = RunningPass(number, call, state, None, shape, graph, group, old_grads, None, False)

        # Let the watch review, or stop the program.
        if observer.queue.waiting:
            observer.catch_up_queue()
        if observer.queue.waiting:  # so nothing is due that could stop the program
            observer.queue.later((), observer.watch.before_backward, is_inside_step, is_due)
        elif error := observer.watch.before_backward(is_inside_step, is_due):
            self._probes.call_all("before_stop", running)
            raise ForProgram(error)

        observer.pass_count, finite.latest = number, PassSuspects(number, shape, everyone)
        is_loss_known = self._announce(running, finite.latest)
        is_hooked, self.is_hooked = self.is_hooked or state.has_hook_nodes or state.has_module_hooks, False
        state.has_escaped = is_hooked or call.is_compiled or any(map(private.tensor_hooks, group.tensors))
        running.has_escaped = state.has_escaped
        self.by_thread[threading.get_ident()] = running
        self._start_probes(running, is_new_graph, is_loss_known)
        if not call.keeps_graph:
            observer.shapes.ends.append(private.next_sequence_number())
        return running

    def _announce(self, running: RunningPass, suspects: PassSuspects) -> bool:
        """Read the pass's loss and its modules' modes, and send `BackwardBegan`. Tell whether the loss has arrived."""
        observer, number, output = self._observer, running.number, running.call.outputs[0]
        is_scaled = bool(observer.scaled) and any(map(running.shape.numbers.__contains__, observer.scaled[::-1]))
        scaler = observer.scaler() if is_scaled else None
        loss = reading.scalars(output, private.scale_of(scaler)) if scaler else reading.scalars(output)
        may_wait = observer.schedule.is_early or observer.queue.always_waits or number <= self._finite.waits_until
        if is_known := loss.has_arrived or may_wait:
            running.loss = _unscaled(*loss.value()) if scaler else loss.value()[0]
        modes = running.modes = modes_of(running.group.tracked)
        is_evaluating = bool(modes and True not in modes)
        batch = observer.loaders.batches[-1] if observer.loaders.batches else None
        batch_from = batch.stream.site if batch and batch.fetched_after == number - 1 else None
        site, feeds = running.shape.site, running.state.feeds
        began = ev.BackwardBegan(number, site, running.loss, is_scaled, is_evaluating, feeds, batch_from)
        if is_known and math.isfinite(running.loss or 0.0):
            observer.emit(began)
        else:
            observer.queue.later([loss], self._emit_with_loss, began, loss, suspects)
        return is_known

    def _start_probes(self, running: RunningPass, is_new_graph: bool, is_loss_known: bool) -> None:
        """Work out which triggers this pass sets off, and tell the probes that are then active."""
        probes = self._probes
        triggers: tuple[Trigger, ...] = (Trigger.NEW_GRAPH,) if is_new_graph else ()
        if running.state.risky:
            triggers += (Trigger.RISKY_GRAPH,)
        if running.modes:
            triggers += (Trigger.EVAL_MODE,)
        if not is_loss_known:
            triggers += (Trigger.UNKNOWN_LOSS,)
        elif running.loss and not math.isfinite(running.loss):
            triggers += (Trigger.NONFINITE_LOSS,)
        if self._observer.watch.incidents.odd_pass == running.number:
            triggers += (Trigger.ODD_LOSS,)
        if triggers != probes.pass_triggers or running.number >= probes.due_at:
            probes.pass_triggers = triggers
            probes.update_active()
        if probes.active:
            running.probes = probes.active
            probes.call_active("before_backward", running)
            running.probes += probes.active  # one probe may have made another active

    def _take_in(
        self, state: SiteState, graph: Graph, call: BackwardCall, is_due: bool
    ) -> tuple[list[TrackedLeaf], LeafGroup]:
        """Give the graph's leaves, and those of them that no other thread trains."""
        everyone = group = self._observer.registry.adopt(graph.leaves)
        if is_due or group.tracked != state.tracked:
            group = self._name_leaves(state, graph, group, call.frame)
        if graph.kinds != state.kinds:
            state.kinds, state.risky, state.first_layers = graph.kinds, nonfinite.risky_nodes(graph, False), None
            state.has_hook_nodes = any(kind.__name__ == private.MODULE_HOOK_NODE for kind in graph.operations)
        if group.tracked == state.tracked:  # the same list lets later passes send the same tuple of leaves
            group = LeafGroup(state.tracked, group.tensors)
        return everyone.tracked, group

    def _name_leaves(self, state: SiteState, graph: Graph, group: LeafGroup, frame: FrameType) -> LeafGroup:
        """Find names, modules and optimizers for a pass's leaves, and give those that no other thread trains.

        This runs when the pass has other leaves than the line's last one, is sampled or has its modules checked, and
        where there are new optimizers or several threads.
        """
        observer, is_first = self._observer, state.tracked is None
        checks_modules = observer.schedule.sampled or state.due.checks_modules
        if group.tracked != state.tracked:
            state.tracked, state.leaves = group.tracked, leaves_of(group.tracked)
        group = observer.claim(group)
        unnamed = [tracked for tracked in observer.registry.fresh if not tracked.leaf.is_named]
        if observer.optimizers.unread:
            observer.optimizers.read_new(group, observer.is_scoped)
        # Every family is asked, since asking also renews its count.
        has_new_attributes = checks_modules and any([family.has_new_attributes() for family in _families(group)])
        if is_first or has_new_attributes or self._needs_search(state, unnamed):
            self._search(group, frame)
        elif unnamed and [tracked.leaf.shape for tracked in unnamed] == [old.leaf.shape for old in state.fresh]:
            self._names.inherit(unnamed, state.fresh)
        state.fresh, observer.registry.fresh = unnamed or state.fresh, []
        if checks_modules:
            observer.optimizers.read_again(group)
            families = _families(group)
            state.has_module_hooks = any(any(map(private.has_backward_hooks, family.living())) for family in families)
            set_all(families, "ok_at", observer.now())
        owners = set(map(owner_of, group.tracked))
        if owners != state.owners or (observer.schedule.sampled and len(owners) > 1):
            state.owners, state.feeds = owners, feeds_of(graph, group)
        return group

    def _needs_search(self, state: SiteState, unnamed: list[TrackedLeaf]) -> bool:
        """Tell whether new leaves call for a search. If each pass brings as many, searches grow rare."""
        if all(tracked.leaf.is_named for tracked in self._observer.registry.fresh):
            return False
        state.searches += 1
        is_power_of_two = state.searches.bit_count() == 1
        return state.searches <= _FIRST_SEARCHES or is_power_of_two or len(unnamed) != len(state.fresh)

    def _search(self, group: LeafGroup, frame: FrameType) -> None:
        """Search the program's variables for the names of the new leaves, and for wrappers and optimizers."""
        observer, registry = self._observer, self._observer.registry
        for modules in self._names.find(frame, registry.living(registry.fresh)).modules.values():
            self.replicas.notice(modules)
        if observer.optimizers.unread:  # made before the watch, and found by the search
            observer.optimizers.read_new(group, observer.is_scoped)
            self._names.find(frame, registry.living(registry.fresh))

    def _emit_with_loss(self, began: ev.BackwardBegan, loss: Pending[list[Any]], suspects: PassSuspects) -> None:
        if not math.isfinite((value := _unscaled(*loss.value())) or 0.0):
            self._finite.bad_loss(suspects)
        self._observer.emit(replace(began, loss=value))

    def extend(self, running: RunningPass, outputs: Sequence[Any]) -> None:
        """Add the leaves of a pass inside a pass, as in reentrant checkpointing, to those of the outer one."""
        registry, waiting = self._observer.registry, running.unreached()
        # The detached inputs of a recomputed segment are only the segment's way to hand gradient back.
        leaves = [x for x in Graph(outputs).leaves if type(x) is not Tensor or registry.find(x)]
        group = registry.reachable(registry.adopt(leaves))
        known = set(running.group.tracked)
        new = group.where(tracked not in known for tracked in group.tracked)
        running.old_grads += self._changes.catch_up_all(new, before_backward=True)
        running.group = LeafGroup(running.group.tracked + new.tracked, running.group.tensors + new.tensors)
        waiting.update(group.items())

    def relays(self, running: RunningPass, tracked: TrackedLeaf, tensor: Tensor) -> bool:
        """Is this access to `.grad` part of handing a shard its gradient, as FSDP does inside backward?"""
        running.relayed = running.relayed or set()
        if tracked not in running.relayed:
            if not private.is_dtensor(tensor) or tracked in running.group.tracked:
                return False
            self._changes.catch_up_all(LeafGroup([tracked], [tensor]), before_backward=True)
            running.relayed.add(tracked)
            running.unreached()[tracked] = tensor
        return True

    def deposit_early(self, running: RunningPass, tracked: Sequence[TrackedLeaf]) -> None:
        """Report now what the running pass has added to these leaves, since something is about to use it."""
        waiting = running.unreached()
        if chosen := [member for member in tracked if member in waiting]:
            for member in self._deposit(running, LeafGroup(chosen, [waiting[member] for member in chosen])).tracked:
                del waiting[member]

    def _deposit(self, running: RunningPass, group: LeafGroup, is_over: bool = False) -> LeafGroup:
        """Report those of the leaves that the pass has added to by now."""
        observer = self._observer
        added, relayed = [], running.relayed or ()
        for tracked, state in zip(group.tracked, grad_states(list(map(get_grad, group.tensors)))):
            if state is not NO_GRAD and (state != tracked.grad_state or tracked in relayed):
                tracked.grad_state, tracked.status = state, _FRESH
                added.append(tracked)
        if len(added) < len(group.tracked):
            group = group.where(map(set(added).__contains__, group.tracked))
        if is_over:
            running.reached = group
        if not added:
            return group
        leaves, extras = running.state.leaves if group.tracked is running.state.tracked else leaves_of(added), {}
        if running.modes or self.replicas.reducers:
            extras = self._extras(running, group, is_over)
        if running.waiting is not None:
            self._changes.flush()
        observer.emit(ev.GradAdded(leaves, running.number, **extras))
        if running.probes:
            self._probes.call_active("grads_added", running, group, also=running.probes)
        return group

    def _extras(self, running: RunningPass, group: LeafGroup, is_over: bool) -> dict[str, Any]:
        """Give the fields of `GradAdded` that only some passes need: the leaves in eval mode, and those not
        averaged."""
        modes = (running.modes and modes_of(group.tracked)) or []
        evaluating = leaves_of(tracked for tracked, is_training in zip(group.tracked, modes) if is_training is False)
        unsynced = self.replicas.unsynced(group) if is_over and self.replicas.reducers else {}
        return {"evaluating": evaluating, "unsynced": unsynced}

    def end(self, running: RunningPass, has_failed: bool) -> None:
        """Report what a pass has added to its leaves, also if it has raised."""
        observer, waiting, running.has_failed = self._observer, running.waiting, has_failed
        group = self._deposit(
            running, running.group if waiting is None else LeafGroup([*waiting], [*waiting.values()]), True
        )
        self.by_thread.pop(threading.get_ident(), None)
        self.unchecked_by_hand = group.tracked
        if running.relayed:
            for tracked, tensor in running.group.items():
                tracked.leaf.is_gathered = not tracked.owner and get_grad(tensor) is None
        observer.shapes.recent.append(running.shape)
        if running.has_escaped or has_failed:
            observer.emit(ev.GradEscaped((), running.number))
        if observer.registry.fresh and not has_failed:  # found by a pass inside this one
            self._name_leaves(running.state, running.graph, running.group, running.call.frame)
        if running.probes or self._probes.active:
            tracer().untraced(partial(self._probes.call_active, "after_backward", running, also=running.probes))
            if observer.schedule.may_wait and observer.queue.waiting and not any(map(owner_of, running.group.tracked)):
                observer.queue.drain()  # no optimizer's step will come, at which to wait
            self._probes.call_active("before_forward", running.call.frame, also=running.probes)
        if observer.rule_runner.should_publish and not has_failed and (error := observer.watch.publish()):
            raise ForProgram(error)

    def differentiated(self, inputs: Sequence[Any]) -> None:
        """Report a call of `autograd.grad`, which hands the program the gradient of these inputs."""
        tensors = (x if x.grad_fn is None else sole_leaf(x.grad_fn) for x in inputs if isinstance(x, Tensor))
        found = self._observer.registry.find_all(list({id(x): x for x in tensors if x is not None}.values()))
        if found.tracked:
            self._observer.emit(ev.GradEscaped(leaves_of(found.tracked)))

    def captured(self, graph: Graph) -> None:
        """Note a pass that is only being recorded into a device graph. Its replays will write these gradients
        unseen."""
        self._observer.watch.unchecked("what a device graph replays was not checked")
        set_all(self._observer.registry.find_all(graph.leaves).tracked, "is_captured", True)


def _families(group: LeafGroup) -> set[Any]:
    return set(map(attrgetter("family"), group.tracked)) - {None}


def _unscaled(loss: float | None, scale: float | None = None) -> float | None:
    return loss / scale if loss is not None and scale else loss

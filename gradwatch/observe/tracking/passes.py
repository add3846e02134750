"""This module observes backward passes. `hooks/engine.py` has it called at the beginning and the end of each.

At the beginning it walks the graph for its leaves, reads the loss and starts the probes that are due. At the end it
reports the leaves whose `.grad` has changed. No hook is put on any tensor. This runs on every pass, so rare work is
kept in other methods.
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
from gradwatch.observe.tracing.shapes import shape_of
from gradwatch.observe.tracking import nonfinite
from gradwatch.observe.tracking.finite import Blame
from gradwatch.observe.tracking.leaves import (
    NO_GRAD,
    Group,
    Status,
    Tracked,
    grad_states,
    leaves_of,
    set_all,
)
from gradwatch.observe.tracking.replicas import Replicas
from gradwatch.observe.tracking.running import (
    BackwardCall,
    Running,
    SiteState,
    cost_of_sampling,
    feeds_of,
    modes_of,
    owner_of,
)
from gradwatch.observe.watch import ForProgram

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_FRESH = Status.FRESH
_MOST_SITES = 512


class Passes:
    """This class follows the running backward passes, and remembers each `backward()` line from one pass to the
    next."""

    def __init__(self, observer: Observer) -> None:
        self.replicas = Replicas()
        self.is_hooked = False
        """This tells whether the program has put a hook on a tensor since the last pass."""
        self.by_thread: dict[int, Running] = {}
        self.unchecked_by_hand: Sequence[Tracked] = ()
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
    def running(self) -> Running | None:
        """Give the pass that this code runs inside, if any. On an accelerator, hooks run on autograd's own threads, so
        a thread with no pass of its own is taken to be in the latest."""
        if not self.by_thread or not private.is_in_backward():
            return None
        return self.by_thread.get(threading.get_ident()) or next(reversed(self.by_thread.values()))

    def begin(self, call: BackwardCall, graph: Graph | None, is_inside_step: bool) -> Running:
        """Report a pass that is about to run, and give the record that `end` needs. `graph` is its graph, if already
        walked."""
        observer, changes, finite, probes = self._observer, self._changes, self._finite, self._probes
        schedule, registry, site = observer.schedule, observer.registry, site_of(call.frame)
        if (
            changes.awaited
            or changes.touched
            or changes.collected
            or changes.rescaled
            or registry.notices
            or registry.dead
        ):
            changes.settle(True)
        if finite.by_hand:
            finite.judge_by_hand()
        if observer.queue.waiting:
            observer.queue.poll()
        observer.update_count += observer.updated_after == observer.pass_count
        cost, graph = 0, graph or Graph(call.outputs)
        if (state := self._sites.get(site)) is None:
            state = self._sites[site] = SiteState()
            cost = cost_of_sampling(graph)
        number = observer.pass_count + 1
        schedule.begin_pass(state.due, number, observer.update_count, cost)
        is_ours = registry.thread == threading.get_ident() and not registry.is_threaded
        is_due = bool(schedule.sampled or state.due.checks_modules or observer.optimizers.unread or not is_ours)
        triggers: tuple[Trigger, ...] = ()
        shape = shape_of(site, graph, not call.keeps_graph)
        if graph.kinds != state.kinds and schedule.is_new_graph(state.due, graph.outline()):
            triggers = (Trigger.NEW_GRAPH,)
        everyone, group = self._take_in(state, graph, call, is_due)
        old_grads = changes.catch_up_all(group, before_backward=True)
        if observer.queue.waiting:
            observer.catch_up_queue()
        if observer.queue.waiting:  # so nothing is due that could stop the program
            observer.queue.later((), observer.watch.before_backward, is_inside_step, is_due)
        elif error := observer.watch.before_backward(is_inside_step, is_due):
            probes.tell_all("stopping", Running(number, call, state, None, shape, graph, group, [], None, False))
            raise ForProgram(error)

        observer.pass_count = number
        is_scaled = bool(observer.scaled) and any(map(shape.numbers.__contains__, observer.scaled[::-1]))
        scaler = observer.scaler() if is_scaled else None
        loss = (
            reading.scalars(call.outputs[0], private.scale_of(scaler)) if scaler else reading.scalars(call.outputs[0])
        )
        is_known = loss.has_arrived or schedule.is_early or observer.queue.always_waits or number <= finite.waits_until
        value = _unscaled(*loss.value()) if is_known else None
        modes, finite.latest = modes_of(group.tracked), Blame(number, shape, everyone)
        began = ev.BackwardBegan(number, site, value, is_scaled, bool(modes and True not in modes), state.feeds)
        if is_known and (value is None or math.isfinite(value)):
            observer.emit(began)
        else:
            observer.queue.later([loss], self._emit_with_loss, began, loss, finite.latest)
        is_hooked, self.is_hooked = self.is_hooked or state.has_hook_nodes or state.has_module_hooks, False
        state.has_escaped = is_hooked or call.is_compiled or any(map(private.tensor_hooks, group.tensors))
        running = Running(number, call, state, value, shape, graph, group, old_grads, modes, state.has_escaped)
        self.by_thread[threading.get_ident()] = running
        if state.risky:
            triggers += (Trigger.STEEP_GRAPH,)
        if modes:
            triggers += (Trigger.EVAL_MODE,)
        if not is_known:
            triggers += (Trigger.UNKNOWN_LOSS,)
        elif value and not math.isfinite(value):
            triggers += (Trigger.NONFINITE_LOSS,)
        if observer.watch.incidents.odd_pass == number:
            triggers += (Trigger.ODD_LOSS,)
        if triggers != probes.of_pass or number >= probes.due_at:
            probes.of_pass = triggers
            probes.select()
        if probes.active:
            running.probes = probes.active
            probes.tell("before_backward", running)
            running.probes += probes.active
        if not call.keeps_graph:
            observer.shapes.ends.append(private.next_sequence_number())
        return running

    def _take_in(self, state: SiteState, graph: Graph, call: BackwardCall, is_due: bool) -> tuple[list[Tracked], Group]:
        """Give the graph's leaves, and those of them that no other thread trains."""
        everyone = group = self._observer.registry.adopt(graph.leaves)
        if is_due or group.tracked != state.tracked:
            group = self._name_leaves(state, graph, group, call.frame)
        if graph.kinds != state.kinds:
            state.kinds, state.risky, state.first_layers = graph.kinds, nonfinite.risky_nodes(graph, False), None
            state.has_hook_nodes = any(kind.__name__ == private.MODULE_HOOK_NODE for kind in graph.operations)
        if group.tracked == state.tracked:  # the same list lets later passes send the same tuple of leaves
            group = Group(state.tracked, group.tensors)
        return everyone.tracked, group

    def _name_leaves(self, state: SiteState, graph: Graph, group: Group, frame: FrameType) -> Group:
        """Find names, modules and optimizers for a pass's leaves, and give those that no other thread trains.

        This runs when the pass has other leaves than the line's last one, or is sampled.
        """
        observer, registry, is_sampled = self._observer, self._observer.registry, self._observer.schedule.sampled
        is_first = state.tracked is None
        if group.tracked != state.tracked:
            state.tracked, state.leaves = group.tracked, leaves_of(group.tracked)
        group = observer.claim(group)
        fresh = [tracked for tracked in registry.fresh if not tracked.leaf.is_named]
        if observer.optimizers.unread:
            observer.optimizers.read_new(group, observer.is_scoped)
        families = (
            set(map(attrgetter("family"), group.tracked)) - {None} if is_sampled or state.due.checks_modules else set()
        )
        is_due = is_first or any([family.has_new_attributes() for family in families])
        if not is_due and not all(tracked.leaf.is_named for tracked in registry.fresh):
            state.searches += 1
            is_alike = [member.leaf.shape for member in fresh] == [member.leaf.shape for member in state.fresh]
            is_due = state.searches < 6 or state.searches.bit_count() == 1 or len(fresh) != len(state.fresh)
            if not is_due and is_alike:
                self._names.inherit(fresh, state.fresh)
        if is_due:
            for modules in self._names.find(frame, registry.living(registry.fresh)).modules.values():
                self.replicas.notice(modules)
            if observer.optimizers.unread:  # made before the watch, and found by the search
                observer.optimizers.read_new(group, observer.is_scoped)
                self._names.find(frame, registry.living(registry.fresh))
        state.fresh, registry.fresh = fresh or state.fresh, []
        if is_sampled or state.due.checks_modules:
            observer.optimizers.read_again(group)
            families = set(map(attrgetter("family"), group.tracked)) - {None}
            state.has_module_hooks = any(any(map(private.has_backward_hooks, familie.living())) for familie in families)
            set_all(families, "well_at", observer.now())
        if (owners := set(map(owner_of, group.tracked))) != state.owners or (is_sampled and len(owners) > 1):
            state.owners, state.feeds = owners, feeds_of(graph, group)
        return group

    def _emit_with_loss(self, began: ev.BackwardBegan, loss: Pending[list[Any]], blame: Blame) -> None:
        if not math.isfinite((value := _unscaled(*loss.value())) or 0.0):
            self._finite.bad_loss(blame)
        self._observer.emit(replace(began, loss=value))

    def extend(self, running: Running, outputs: Sequence[Any]) -> None:
        """Add the leaves of a pass inside a pass, as in reentrant checkpointing, to those of the outer one."""
        registry, waiting = self._observer.registry, running.unreached()
        # The detached inputs of a recomputed segment are only the segment's way to hand gradient back.
        leaves = [x for x in Graph(outputs).leaves if type(x) is not Tensor or registry.find(x)]
        group = registry.reachable(registry.adopt(leaves))
        known = set(running.group.tracked)
        new = group.where(tracked not in known for tracked in group.tracked)
        running.old_grads += self._changes.catch_up_all(new, before_backward=True)
        running.group = Group(running.group.tracked + new.tracked, running.group.tensors + new.tensors)
        waiting.update(group.items())

    def relays(self, running: Running, tracked: Tracked, tensor: Tensor) -> bool:
        """Is this access to `.grad` part of handing a shard its gradient, as FSDP does inside backward?"""
        running.relayed = running.relayed or set()
        if tracked not in running.relayed:
            if not private.is_shard(tensor) or tracked in running.group.tracked:
                return False
            self._changes.catch_up_all(Group([tracked], [tensor]), before_backward=True)
            running.relayed.add(tracked)
            running.unreached()[tracked] = tensor
        return True

    def deposit_early(self, running: Running, tracked: Sequence[Tracked]) -> None:
        """Report now what the running pass has added to these leaves, since something is about to use it."""
        waiting = running.unreached()
        if chosen := [member for member in tracked if member in waiting]:
            for member in self._deposit(running, Group(chosen, [waiting[member] for member in chosen])).tracked:
                del waiting[member]

    def _deposit(self, running: Running, group: Group, is_over: bool = False) -> Group:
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
            self._probes.tell("grads_added", running, group, also=running.probes)
        return group

    def _extras(self, running: Running, group: Group, is_over: bool) -> dict[str, Any]:
        """Give the fields of `GradAdded` that only some passes need: the leaves in eval mode, and those not
        averaged."""
        modes = modes_of(group.tracked) if running.modes else None
        return {
            "evaluating": leaves_of(tracked for tracked, mode in zip(group.tracked, modes) if mode is False)
            if modes
            else (),
            "unsynced": self.replicas.unsynced(group) if is_over and self.replicas.reducers else {},
        }

    def end(self, running: Running, has_failed: bool) -> None:
        """Report what a pass has added to its leaves, also if it has raised."""
        observer, waiting, running.has_failed = self._observer, running.waiting, has_failed
        group = self._deposit(
            running, running.group if waiting is None else Group([*waiting], [*waiting.values()]), True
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
            tracer().untraced(partial(self._probes.tell, "after_backward", running, also=running.probes))
            if observer.schedule.may_wait and observer.queue.waiting and not any(map(owner_of, running.group.tracked)):
                observer.queue.drain()  # no optimizer's step will come, at which to wait
            self._probes.tell("before_forward", running.call.frame, also=running.probes)
        if observer.news.has_news and not has_failed and (error := observer.watch.publish()):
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


def _unscaled(loss: float | None, scale: float | None = None) -> float | None:
    return loss / scale if loss is not None and scale else loss

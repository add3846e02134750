"""Observes backward passes."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from itertools import compress
from operator import attrgetter, ne
from types import FrameType
from typing import Any

from torch import Tensor

from gradwatch.model import events as ev
from gradwatch.model.requests import Measurement
from gradwatch.model.subjects import Leaf, Site
from gradwatch.observe import devices, private, values
from gradwatch.observe.context import Context, raise_in_program
from gradwatch.observe.graph import Graph, sole_leaf
from gradwatch.observe.naming.names import Names
from gradwatch.observe.naming.sites import site_of
from gradwatch.observe.private import get_grad
from gradwatch.observe.probes import nonfinite
from gradwatch.observe.probes.retention import Retention
from gradwatch.observe.probes.shapes import shape_of
from gradwatch.observe.probes.tracing import Tracing
from gradwatch.observe.probes.zeros import ZeroCheck, withheld
from gradwatch.observe.tracking.changes import Changes
from gradwatch.observe.tracking.finite import Blame, Finite
from gradwatch.observe.tracking.leaves import (
    NO_GRAD,
    Group,
    Status,
    Tracked,
    grad_state_of,
    grad_states,
    leaves_of,
    set_all,
    set_each,
)
from gradwatch.observe.tracking.replicas import Replicas
from gradwatch.observe.tracking.running import Call, Running, SiteState, cost_of_sampling, feeds_of, modes_of, owner_of

_MOST_SITES = 512


class Passes:
    def __init__(self, context: Context, changes: Changes, finite: Finite, names: Names, tracing: Tracing) -> None:
        self.replicas = Replicas()
        self.scaled: list[int] = []
        """The sequence numbers of the latest losses that a `GradScaler` has multiplied."""
        self.is_hooked = False
        """Whether the program has put a hook on a tensor since the last pass."""
        self.by_thread: dict[int, Running] = {}
        self.unchecked_by_hand: Sequence[Tracked] = ()
        """The latest pass's leaves, until the program reads the gradient of one that no optimizer steps."""
        self._context = context
        self._changes = changes
        self._finite = finite
        self._names = names
        self._tracing = tracing
        self._retention = Retention(context, names)
        self._sites: dict[Site, SiteState] = {}

    @property
    def running(self) -> Running | None:
        """On an accelerator, hooks run on autograd's threads, so a thread with no pass of its own is in the latest."""
        if not self.by_thread or not private.is_in_backward():
            return None
        return self.by_thread.get(threading.get_ident()) or next(reversed(self.by_thread.values()))

    def begin(self, call: Call, graph: Graph, is_inside_step: bool) -> Running:
        context, finite, schedule, site = self._context, self._finite, self._context.schedule, site_of(call.frame)
        self._changes.settle(True)
        if finite.waiting or finite.losses:
            finite.poll()
        cost = 0
        if (state := self._sites.get(site)) is None:
            if len(self._sites) >= _MOST_SITES:
                del self._sites[next(iter(self._sites))]
            state, cost = self._sites.setdefault(site, SiteState()), cost_of_sampling(graph)
        schedule.begin_pass(state.due, context.passes + 1, context.listener.count_updates(), cost)
        everyone = group = context.registry.adopt(graph.leaves)
        is_due = (
            schedule.sampled or state.due.checks_modules or context.optimizers.unread or context.registry.is_threaded
        )
        if is_due or group.tracked != state.tracked:
            group = self._name_leaves(state, graph, group, call.frame)
        elif context.registry.thread != threading.get_ident():
            group = context.claim(group)
        old_grads, _ = self._changes.catch_up_all(group, before_backward=True)
        raise_in_program(context.listener.before_backward(is_inside_step))

        context.passes = number = context.passes + 1
        shape = shape_of(site, graph, not call.keeps_graph)
        if is_new_shape := graph.kinds != state.kinds:
            state.kinds, state.risky = graph.kinds, nonfinite.risky_nodes(graph, False)
            state.has_hook_nodes = any(kind.__name__ == private.MODULE_HOOK_NODE for kind in set(graph.kinds))
        if is_new_shape or self._tracing.is_active:
            self._tracing.before_backward(state.due, shape, graph, call.outputs, is_new_shape)
            finite.locate()
        if schedule.sampled or number >= self._retention.due_at:
            self._retention.before_backward(shape, graph, call.frame)
        if not call.keeps_graph:
            self._retention.ends.append(private.next_sequence_number())
        loss, modes = self._loss(call.outputs), modes_of(group.tracked)
        is_scaled = bool(self.scaled) and not set(self.scaled).isdisjoint(shape.numbers)
        context.emit(ev.BackwardBegan(number, site, loss, is_scaled, bool(modes and True not in modes), state.feeds))
        is_hooked, self.is_hooked = self.is_hooked or state.has_hook_nodes or state.has_module_hooks, False
        has_escaped = is_hooked or call.is_compiled or any(map(private.tensor_hooks, group.tensors))
        running = self.by_thread[threading.get_ident()] = Running(
            number, shape, graph, group, old_grads, modes, has_escaped
        )
        finite.latest = Blame(shape, everyone.tracked)
        if state.risky or schedule.sampled or schedule.wanted or not math.isfinite(loss or 0.0):
            self._start_probes(running, state, loss)
        return running

    def _name_leaves(self, state: SiteState, graph: Graph, group: Group, frame: FrameType) -> Group:
        """The pass has other leaves than the site's last one, or is looked at. Gives those that are ours."""
        context, registry, look = self._context, self._context.registry, self._context.schedule.sampled
        is_first, state.tracked = state.tracked is None, group.tracked
        group = context.claim(group)
        fresh = [tracked for tracked in registry.fresh if not tracked.leaf.is_named]
        context.optimizers.read_new(group, context.is_scoped)
        families = set(map(attrgetter("family"), group.tracked)) - {None} if look or state.due.checks_modules else set()
        is_due = is_first or any([family.has_new_attributes() for family in families])
        if not is_due and not all(tracked.leaf.is_named for tracked in registry.fresh):
            state.searches += 1
            is_alike = [one.leaf.shape for one in fresh] == [one.leaf.shape for one in state.fresh]
            is_due = state.searches < 6 or state.searches.bit_count() == 1 or len(fresh) != len(state.fresh)
            if not is_due and is_alike:
                self._names.inherit(fresh, state.fresh)
        if is_due:
            for modules in self._names.find(frame, registry.living(registry.fresh)).modules.values():
                self.replicas.notice(modules)
            if context.optimizers.unread:  # made before the watch, and found by the search
                context.optimizers.read_new(group, context.is_scoped)
                self._names.find(frame, registry.living(registry.fresh))
        state.fresh, registry.fresh = fresh or state.fresh, []
        if look or state.due.checks_modules:
            context.optimizers.read_again(group)
            families = set(map(attrgetter("family"), group.tracked)) - {None}
            state.has_module_hooks = any(any(map(private.has_backward_hooks, one.living())) for one in families)
            for family in families:
                family.well_at = context.listener.current_step()
        if (owners := set(map(owner_of, group.tracked))) != state.owners or (look and len(owners) > 1):
            state.owners, state.feeds = owners, feeds_of(graph, group)
        return group

    def _loss(self, outputs: Sequence[Any]) -> float | None:
        loss = outputs[0] if outputs else None
        if type(loss) is Tensor and not loss.ndim and devices.is_host(loss) and not private.is_intercepted():
            number = loss.item()
            return number if type(number) is float else None
        if (dense := values.readable_scalar(loss)) is None:
            return None
        if devices.is_host(dense) or self._context.schedule.sampled or self._context.waits_for_devices:
            return float(dense.item())
        self._finite.losses.append((self._context.passes, devices.Reading(dense)))
        return None

    def _start_probes(self, running: Running, state: SiteState, loss: float | None) -> None:
        context, graph, group = self._context, running.graph, running.group
        schedule = context.schedule
        context.sample_weights(group, is_after_step=False)
        if sampled := schedule.wanted.get(Measurement.GRAD_SAMPLES):
            grads = ((one.leaf, grad) for one, grad in zip(group.tracked, running.old_grads) if one.leaf in sampled)
            running.before = {leaf: [] if grad is None else values.listed(grad) for leaf, grad in grads}
        if private.is_autograd_compiled() or not graph.roots:  # the compiler would trace our hooks
            return
        if not schedule.wanted.get(Measurement.ZEROS, frozenset()).isdisjoint(leaves_of(group.tracked)):
            running.zeros = ZeroCheck(graph, self._tracing.computed_zeros)
        if not self._finite.wants_causes or not group.tensors:
            return
        if not math.isfinite(loss or 0.0):
            running.culprit = nonfinite.in_forward(graph)
        elif schedule.sampled:
            running.check = nonfinite.BackwardCheck(graph, nonfinite.risky_nodes(graph, True))
        elif state.risky and (context.waits_for_devices or devices.is_host(group.tensors[0])):
            running.check = nonfinite.BackwardCheck(graph, state.risky)

    def extend(self, running: Running, outputs: Sequence[Any]) -> None:
        """A pass inside a pass, as in reentrant checkpointing, is part of the outer one."""
        registry, waiting = self._context.registry, running.unreached()
        # The detached inputs of a recomputed segment are only the segment's way to hand gradient back.
        leaves = [x for x in Graph(outputs).leaves if type(x) is not Tensor or registry.find(x)]
        group = registry.reachable(registry.adopt(leaves))
        known = set(running.group.tracked)
        new = group.where(tracked not in known for tracked in group.tracked)
        running.old_grads += self._changes.catch_up_all(new, before_backward=True)[0]
        running.group = Group(running.group.tracked + new.tracked, running.group.tensors + new.tensors)
        waiting.update(group.items())

    def relays(self, running: Running, tracked: Tracked, tensor: Tensor) -> bool:
        """Is this access to `.grad` part of handing a shard its gradient, as FSDP does inside backward?"""
        running.relayed = running.relayed or set()
        if tracked not in running.relayed:
            if not private.is_shard(tensor) or tracked in running.group.tracked:
                return False
            self._changes.catch_up(tracked, tensor, before_backward=True)
            running.relayed.add(tracked)
            running.unreached()[tracked] = tensor
        return True

    def deposit_early(self, running: Running, tracked: Sequence[Tracked]) -> None:
        """In mid-pass, something is about to use these leaves' gradients."""
        waiting = running.unreached()
        if chosen := [one for one in tracked if one in waiting]:
            for one in self._deposit(running, Group(chosen, [waiting[one] for one in chosen])).tracked:
                del waiting[one]

    def _deposit(self, running: Running, group: Group, is_over: bool = False) -> Group:
        """Report those of the leaves that the pass has added to by now."""
        context = self._context
        grads = list(map(get_grad, group.tensors))
        states = grad_states(grads)
        if NO_GRAD in states or not all(map(ne, states, map(grad_state_of, group.tracked))):
            relayed = running.relayed or ()
            chosen = [
                new != NO_GRAD and (new != one.grad_state or one in relayed) for one, new in zip(group.tracked, states)
            ]
            group, grads, states = group.where(chosen), list(compress(grads, chosen)), list(compress(states, chosen))
        if not group.tracked:
            return group
        set_each(group.tracked, "grad_state", states)
        set_all(group.tracked, "status", Status.FRESH)
        leaves, extras = leaves_of(group.tracked), {}
        if running.modes or running.before or self.replicas.reducers:
            extras = self._extras(running, group, is_over)
        if running.waiting is not None:
            self._changes.flush()
        context.emit(ev.GradAdded(leaves, running.number, **extras))
        if context.schedule.sampled and not is_over:
            self._check_zeros(group, {})
        return group

    def _extras(self, running: Running, group: Group, is_over: bool) -> dict[str, Any]:
        before, modes = running.before or {}, modes_of(group.tracked) if running.modes else None
        after = {one.leaf: values.listed(get_grad(x)) for one, x in group.items() if one.leaf in before}  # type: ignore[arg-type]
        return {
            "evaluating": leaves_of(one for one, mode in zip(group.tracked, modes) if mode is False) if modes else (),
            "unsynced": self.replicas.unsynced(group) if is_over and self.replicas.reducers else {},
            "samples": {leaf: (before[leaf] or [0.0] * len(new), new) for leaf, new in after.items()},
        }

    def _check_zeros(self, group: Group, zeroed_by: dict[Leaf, Any]) -> None:
        zero = frozenset(one.leaf for one, x in group.items() if values.is_zero(get_grad(x)))  # type: ignore[arg-type]
        self._context.emit(ev.GradsChecked(leaves_of(group.tracked), zero, zeroed_by))

    def end(self, running: Running, call: Call, has_failed: bool) -> None:
        context, waiting = self._context, running.waiting
        if running.check:
            running.check.hooks.remove()
            running.culprit = running.check.culprit
        if running.zeros:
            running.zeros.close()
        group = self._deposit(
            running, running.group if waiting is None else Group([*waiting], [*waiting.values()]), True
        )
        self.by_thread.pop(threading.get_ident(), None)
        self.unchecked_by_hand = group.tracked
        context.shapes.recent.append(running.shape)
        if running.culprit and self._finite.latest:
            self._finite.blame(self._finite.latest._replace(culprit=running.culprit), running.group)
        if running.has_escaped or has_failed:
            context.emit(ev.GradEscaped((), running.number))
        if context.schedule.sampled and group.tracked:
            causes = running.zeros.causes(context.shapes) if running.zeros else ()
            self._check_zeros(group, {one.leaf: why for x, why in causes if (one := context.registry.find(x))})
        is_short = context.schedule.sampled and waiting is None and len(group.tracked) < len(running.group.tracked)
        if is_short and not (has_failed or call.is_limited):
            unreached = {id(x) for x in running.group.tensors if get_grad(x) is None}
            for tensors, origin in withheld(running.graph, unreached, context.shapes):
                context.emit(ev.CutTraced(leaves_of(context.registry.find_all(tensors).tracked), origin, True))
        if context.registry.fresh and not has_failed:  # found by a pass inside this one
            self._name_leaves(
                self._sites.get(running.shape.site) or SiteState(), running.graph, running.group, call.frame
            )

    def differentiated(self, inputs: Sequence[Any]) -> None:
        """`autograd.grad` hands the program the gradient of its inputs, whatever happens to their `.grad`."""
        tensors = (x if x.grad_fn is None else sole_leaf(x.grad_fn) for x in inputs if isinstance(x, Tensor))
        found = self._context.registry.find_all(list({id(x): x for x in tensors if x is not None}.values()))
        if found.tracked:
            self._context.emit(ev.GradEscaped(leaves_of(found.tracked)))

    def captured(self, graph: Graph) -> None:
        """The pass is only being recorded. Its replays will write these gradients unseen."""
        self._context.listener.unchecked("what a device graph replays was not checked")
        set_all(self._context.registry.find_all(graph.leaves).tracked, "is_captured", True)

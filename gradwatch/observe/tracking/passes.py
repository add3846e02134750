"""This module observes backward passes. `hooks/engine.py` has it called at the beginning and the end of each.

At the beginning it reports what the program has done since the last pass, and walks the graph for its *leaves*, the
tensors that get a `.grad`. It lets the *watch*, which owns the rules, review its findings or stop the program. Then it
sends `BackwardBegan` with the loss, and starts the *probes* that are due, which are the slower measurements. Most of
those run only on the few steps that the schedule has *sampled*.

At the end it sends `GradAdded` for the leaves whose `.grad` has changed, going by its `id` and version, since no hook
is put on any tensor. A leaf whose gradient something uses in mid-pass is reported earlier, at that moment. A nested
pass counts as part of the outer one. A gradient *escapes* if the program may have got it without reading `.grad`, as
through a hook, and no rule then reports it as unused.

This runs on every pass, so it tests inline whether there is anything to do, and makes as few Python calls as it can.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from functools import partial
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
from gradwatch.observe.tracing.shapes import GraphShape, PassStart
from gradwatch.observe.tracking import nonfinite
from gradwatch.observe.tracking.finite import PassSuspects
from gradwatch.observe.tracking.identify import identify_leaves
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
    modes_of,
    owner_of,
)
from gradwatch.observe.watch import ForProgram

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_FRESH = GradStatus.FRESH
_MOST_SITES = 512


class Passes:
    """This class follows the running backward passes, and remembers each `backward()` line from one pass to the
    next."""

    def __init__(self, observer: Observer) -> None:
        self.replicas = Replicas()
        self.is_hooked = False
        """This is true if the program has put a hook on a tensor since the last pass."""
        self.by_thread: dict[int, RunningPass] = {}
        """These are the passes that are running, by the thread that called `backward()`."""
        self.unchecked_by_hand: Sequence[TrackedLeaf] = ()
        """These are the leaves that the latest pass added to. `accesses.py` takes them, to check them for NaN, when the
        program first reads the gradient of a leaf that no optimizer steps."""
        self._observer = observer
        self._changes = observer.changes
        self._finite = observer.finite
        self._probes = observer.probes
        self._sites = BoundedDict[Site, SiteState](_MOST_SITES)

    @property
    def running(self) -> RunningPass | None:
        """Return the pass that this code runs inside, if any. On an accelerator, hooks run on autograd's own threads,
        so a thread with no pass of its own is taken to be in the latest."""
        if not self.by_thread or not private.is_in_backward():
            return None
        return self.by_thread.get(threading.get_ident()) or next(reversed(self.by_thread.values()))

    def begin(self, call: BackwardCall, graph: Graph | None, is_inside_step: bool) -> RunningPass:
        """Report a pass that is about to run, and return the record that `end` needs.

        `graph` is its graph, if that has been walked already. `is_inside_step` is true in an optimizer's closure.
        """
        observer, changes, finite = self._observer, self._changes, self._finite
        schedule, registry, site = observer.schedule, observer.registry, site_of(call.frame)

        # Report what the program has done since the last pass.
        has_changes = changes.awaiting_update or changes.touched or changes.rescaled or observer.leaf_events.collected
        if has_changes or registry.death_notices or registry.dead:
            changes.settle(is_new_pass=True)
        if finite.by_hand:
            finite.judge_by_hand()
        if observer.queue.waiting:
            observer.queue.poll()
        if observer.updated_after == observer.pass_count:
            observer.update_count += 1

        # Decide whether this pass is sampled, and find its leaves.
        number = observer.pass_count + 1
        graph = graph or Graph(call.outputs)
        cost = 0  # the schedule needs it only for a new line
        if (state := self._sites.get(site)) is None:
            state = self._sites[site] = SiteState()
            cost = cost_of_sampling(graph)
        schedule.begin_pass(state.schedule, number, observer.update_count, cost)
        is_only_thread = registry.thread == threading.get_ident() and not registry.is_threaded
        is_slow = bool(
            schedule.sampled or state.schedule.checks_modules or observer.optimizers.unlisted or not is_only_thread
        )
        numbers = list(map(private.sequence_number, graph.nodes))
        shape = GraphShape(site, graph.kinds, numbers, is_freed=not call.keeps_graph)
        is_new_graph = graph.kinds != state.kinds and schedule.is_new_graph(state.schedule, graph.outline())
        all_leaves, group = self._find_leaves(state, graph, call, is_slow)
        old_grads = changes.catch_up_all(group, before_backward=True)
        running = RunningPass(number, call, state, shape, graph, group, old_grads)

        # Let the watch review, or stop the program.
        if observer.queue.waiting:
            observer.catch_up_queue()
        if observer.queue.waiting:  # `catch_up_queue` would have waited if the program might have to stop here
            observer.queue.later((), observer.watch.before_backward, is_inside_step, is_slow)
        elif error := observer.watch.before_backward(is_inside_step, is_slow):
            self._probes.call_all("before_stop", running)
            raise ForProgram(error)

        # From here on, the pass counts.
        observer.pass_count = number
        finite.latest = PassSuspects(number, shape, all_leaves)
        is_loss_known = self._announce(running, finite.latest)
        is_hooked = self.is_hooked or state.has_hook_nodes or state.has_module_hooks
        self.is_hooked = False
        state.has_escaped = is_hooked or call.is_compiled or any(map(private.tensor_hooks, group.tensors))
        running.has_escaped = state.has_escaped
        self.by_thread[threading.get_ident()] = running
        self._start_probes(running, is_new_graph, is_loss_known)
        if not call.keeps_graph:
            observer.shapes.pass_starts.append(PassStart(private.next_sequence_number(), site, state.leaves))
        return running

    def _announce(self, running: RunningPass, suspects: PassSuspects) -> bool:
        """Read the pass's loss and its modules' modes, send `BackwardBegan`, and return whether the loss is known.

        Usually a loss on a device is not waited for, and the event is queued until it has arrived.
        """
        observer, number, output = self._observer, running.number, running.call.outputs[0]
        is_scaled = bool(observer.scaled) and any(map(running.shape.numbers.__contains__, observer.scaled[::-1]))
        scaler = observer.scaler() if is_scaled else None
        loss = reading.scalars(output, private.scale_of(scaler)) if scaler else reading.scalars(output)
        may_wait = observer.schedule.is_early or observer.queue.always_waits or number <= self._finite.waits_until
        is_known = loss.has_arrived or may_wait
        if is_known:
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
        """Work out which triggers this pass sets off, and call `before_backward` of the probes that are then active."""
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

    def _find_leaves(
        self, state: SiteState, graph: Graph, call: BackwardCall, is_slow: bool
    ) -> tuple[list[TrackedLeaf], LeafGroup]:
        """Return all the graph's leaves, and those of them that no other thread trains. Bring `state` up to date.

        They are identified anew if they differ from those of the line's last pass, or with `is_slow`.
        """
        everyone = group = self._observer.registry.adopt(graph.leaves)
        if is_slow or group.tracked != state.tracked:
            group = identify_leaves(self._observer, state, graph, group, call.frame)
        if graph.kinds != state.kinds:
            state.kinds = graph.kinds
            state.risky = nonfinite.risky_nodes(graph, is_sampled=False)
            state.first_layers = None
            state.has_hook_nodes = any(kind.__name__ == private.MODULE_HOOK_NODE for kind in graph.distinct_kinds)
        if group.tracked == state.tracked:  # the same list lets later passes send the same tuple of leaves
            group = LeafGroup(state.tracked, group.tensors)
        return everyone.tracked, group

    def _emit_with_loss(self, began: ev.BackwardBegan, loss: Pending[list[Any]], suspects: PassSuspects) -> None:
        value = _unscaled(*loss.value())
        if not math.isfinite(value or 0.0):
            self._finite.bad_loss(suspects)
        self._observer.emit(replace(began, loss=value))

    def extend(self, running: RunningPass, outputs: Sequence[Any]) -> None:
        """Add the leaves of a pass inside a pass, as in reentrant checkpointing, to those of the outer one."""
        registry, unreported = self._observer.registry, running.unreported_leaves()
        # The detached inputs of a recomputed segment are only the segment's way to hand gradient back.
        leaves = [x for x in Graph(outputs).leaves if type(x) is not Tensor or registry.find(x)]
        group = registry.reachable(registry.adopt(leaves))
        outer_leaves = set(running.group.tracked)
        new = group.where(tracked not in outer_leaves for tracked in group.tracked)
        running.old_grads += self._changes.catch_up_all(new, before_backward=True)
        running.group = LeafGroup(running.group.tracked + new.tracked, running.group.tensors + new.tensors)
        unreported.update(group.items())

    def is_shard_handover(self, running: RunningPass, tracked: TrackedLeaf, tensor: Tensor) -> bool:
        """Return whether this access to `.grad` in mid-pass is part of FSDP's handing a shard its gradient.

        That is assumed for a `DTensor` outside the graph. From its first such access, it counts as reached by the pass.
        """
        running.shards = running.shards or set()
        if tracked not in running.shards:
            if not private.is_dtensor(tensor) or tracked in running.group.tracked:
                return False
            self._changes.catch_up_all(LeafGroup([tracked], [tensor]), before_backward=True)
            running.shards.add(tracked)
            running.unreported_leaves()[tracked] = tensor
        return True

    def report_added_early(self, running: RunningPass, tracked: Sequence[TrackedLeaf]) -> None:
        """Report now what the running pass has added to these leaves, since something is about to use it."""
        unreported = running.unreported_leaves()
        if chosen := [member for member in tracked if member in unreported]:
            group = LeafGroup(chosen, [unreported[member] for member in chosen])
            for member in self._report_added(running, group).tracked:
                del unreported[member]

    def _report_added(self, running: RunningPass, group: LeafGroup, is_over: bool = False) -> LeafGroup:
        """Send `GradAdded` for those of the leaves that the pass has added to by now, and return them."""
        observer = self._observer
        added, shards = [], running.shards or ()
        for tracked, state in zip(group.tracked, grad_states(list(map(get_grad, group.tensors)))):
            if state is not NO_GRAD and (state != tracked.grad_state or tracked in shards):
                tracked.grad_state, tracked.status = state, _FRESH
                added.append(tracked)
        if len(added) < len(group.tracked):
            group = group.where(map(set(added).__contains__, group.tracked))
        if is_over:
            running.reached = group
        if not added:
            return group
        leaves = running.state.leaves if group.tracked is running.state.tracked else leaves_of(added)
        extras = {}
        if running.modes or self.replicas.reducers:
            extras = self._extras(running, group, is_over)
        if running.unreported is not None:  # hooks have used gradients in mid-pass, and their events come first
            observer.leaf_events.flush()
        observer.emit(ev.GradAdded(leaves, running.number, **extras))
        if running.probes:
            self._probes.call_active("grads_added", running, group, also=running.probes)
        return group

    def _extras(self, running: RunningPass, group: LeafGroup, is_over: bool) -> dict[str, Any]:
        """Return the fields of `GradAdded` that only some passes need: the leaves whose module is in eval mode, and
        those that `DistributedDataParallel` did not average."""
        modes = (running.modes and modes_of(group.tracked)) or []
        evaluating = leaves_of(tracked for tracked, is_training in zip(group.tracked, modes) if is_training is False)
        unsynced = self.replicas.unsynced(group) if is_over and self.replicas.reducers else {}
        return {"evaluating": evaluating, "unsynced": unsynced}

    def end(self, running: RunningPass, has_failed: bool) -> None:
        """Report what a pass has added to its leaves, also if it has raised."""
        observer = self._observer
        running.has_failed = has_failed
        group = running.group
        if running.unreported is not None:
            group = LeafGroup(list(running.unreported), list(running.unreported.values()))
        group = self._report_added(running, group, is_over=True)
        self.by_thread.pop(threading.get_ident(), None)
        self.unchecked_by_hand = group.tracked
        if running.shards:  # the graph's own leaves are then FSDP's gathered copies, which keep no gradient
            for tracked, tensor in running.group.items():
                tracked.leaf.is_gathered = not tracked.owner and get_grad(tensor) is None
        observer.shapes.recent.append(running.shape)
        if running.has_escaped or has_failed:
            observer.emit(ev.GradEscaped((), running.number))
        if observer.registry.newcomers and not has_failed:  # found by a pass inside this one
            identify_leaves(observer, running.state, running.graph, running.group, running.call.frame)
        if running.probes or self._probes.active:
            # The line tracer, a `sys.settrace` function, may be on, and would slow the probes down.
            tracer().untraced(partial(self._probes.call_active, "after_backward", running, also=running.probes))
            if observer.schedule.may_wait and observer.queue.waiting and not any(map(owner_of, running.group.tracked)):
                observer.queue.drain()  # a sampled step waits for the device once, usually in `optimizer.step()`
            self._probes.call_active("before_forward", running.call.frame, also=running.probes)
        if observer.rule_runner.should_publish and not has_failed and (error := observer.watch.publish()):
            raise ForProgram(error)

    def differentiated(self, inputs: Sequence[Any]) -> None:
        """Report a call of `autograd.grad`. The gradient escapes for each of its `inputs` that is a leaf, or is
        computed from a single leaf."""
        tensors = (x if x.grad_fn is None else sole_leaf(x.grad_fn) for x in inputs if isinstance(x, Tensor))
        group = self._observer.registry.find_all(list({id(x): x for x in tensors if x is not None}.values()))
        if group.tracked:
            self._observer.emit(ev.GradEscaped(leaves_of(group.tracked)))

    def captured(self, graph: Graph) -> None:
        """Note a pass that is only being recorded into a CUDA graph or the like. Its replays will write these gradients
        unseen."""
        self._observer.watch.unchecked("what a device graph replays was not checked")
        set_all(self._observer.registry.find_all(graph.leaves).tracked, "is_captured", True)


def _unscaled(loss: float | None, scale: float | None = None) -> float | None:
    """Return the loss without a `GradScaler`'s factor."""
    return loss / scale if loss is not None and scale else loss

"""An `Observer` holds everything that observes the program for one *watch*, which is one use of gradwatch on it.

The patches in `hooks/` call it, or one of its parts, through the dispatcher. The parts turn those calls into events,
which go through `queue` to the ledger, which counts passes and updates, and to the rules. `run/watcher.py` makes the
observer, which reports to a `Coordinator` that it knows as `watch`.

A *pass* is one outermost `backward()`. A *sampled* step is one of the few on which slow checks run, and a *probe* is
one such check. Only the *line tracer* knows which line made an autograd node, and it runs for few forward passes.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gradwatch.model import events as ev
from gradwatch.model.errors import own_failure
from gradwatch.observe import availability, private, reading, refused_labels
from gradwatch.observe.capture import Capture
from gradwatch.observe.crashes import Crashes
from gradwatch.observe.endings import Endings
from gradwatch.observe.event_queue import EventQueue
from gradwatch.observe.graph import Graph
from gradwatch.observe.loaders import Loaders
from gradwatch.observe.naming.bindings import Bindings
from gradwatch.observe.naming.names import Names
from gradwatch.observe.naming.sites import site_of
from gradwatch.observe.patching import unseen
from gradwatch.observe.probes.catalog import PROBES
from gradwatch.observe.probes.loads import Loads
from gradwatch.observe.probes.modes import Modes
from gradwatch.observe.probes.probe import NEVER, Probes
from gradwatch.observe.probes.suspects import SuspectRows
from gradwatch.observe.probes.tracing import Tracing
from gradwatch.observe.probes.weights import Weights
from gradwatch.observe.saves import Saves
from gradwatch.observe.schedule.sampling import Schedule
from gradwatch.observe.tracing.lines import tracer
from gradwatch.observe.tracing.shapes import Shapes
from gradwatch.observe.tracking.accesses import Accesses
from gradwatch.observe.tracking.changes import Changes, copy_versions
from gradwatch.observe.tracking.finite import FiniteChecks
from gradwatch.observe.tracking.leaf_events import LeafEvents
from gradwatch.observe.tracking.leaves import LeafGroup
from gradwatch.observe.tracking.norms import Norms
from gradwatch.observe.tracking.optimizers import Optimizers, listed_in
from gradwatch.observe.tracking.passes import Passes
from gradwatch.observe.tracking.registry import Registry
from gradwatch.observe.tracking.running import BackwardCall, RunningPass
from gradwatch.observe.tracking.schedulers import Schedulers
from gradwatch.observe.tracking.steps import Steps
from gradwatch.observe.watch import Watch

_T = TypeVar("_T")
_WAIT_AT_SIGTERM_S = 1.0
_END_OF_NUMBERS = 1 << 62
"""Only the node of a leaf has a sequence number as high as this."""


class Observer:
    """This class holds the parts that observe for one watch, and what they share. Each part is given the observer."""

    def __init__(
        self, watch: Watch, names: Mapping[str, object], is_thorough: bool, is_strict: bool, is_scoped: bool
    ) -> None:
        """Make the parts. `names` are the objects that the user has named in `watch(...)`.

        A thorough observer samples every step, and a strict one judges each update before it is made. A scoped observer
        follows only what happens between `enter` and `leave`, and what is later done with the tensors used there.
        """
        self.lock = threading.RLock()
        self.watch = watch
        self.rule_runner = watch.runner
        """This is the rules' engine. Its `should_publish` is set when there may be a finding for `watch.publish`."""
        self.is_strict = is_strict
        self.is_scoped = is_scoped
        self.measures_every_sample = is_thorough
        """This is true if each sampled step has its gradients' norms and its changes of weights measured, as `log`
        needs."""
        self.depth = 0 if is_scoped else 1
        """This counts the open calls of `enter`. An observer that is not scoped is always inside."""
        self.failure: Exception | None = None
        """This is what code of ours has raised outside the dispatcher, as under `guard`. It stops the observer at its
        next call."""
        self.is_interrupted = False
        """This is true if an exception, such as Ctrl-C's, may have left our records half updated. The dispatcher then
        calls `start_afresh`."""
        self.pass_count: ev.PassNumber = 0
        """This many backward passes have begun."""
        self.update_count = 0
        """This many passes have been followed by an update. It paces the sampling, and the ledger keeps the exact
        count."""
        self.updated_after: ev.PassNumber = -1
        """This is the latest pass that an update has followed."""
        self.scaled: list[int] = []
        """This holds the sequence numbers of the latest losses that a `GradScaler` has multiplied."""
        self.scaler: Callable[[], Any] = lambda: None
        """This function gives the `GradScaler` whose factor may be in the gradients, while it lives."""
        self.is_pass_compiled = False
        """This is true if the latest pass ran inside compiled code, whose own fetches of `.grad` look like the
        program's."""
        self.capture: Capture | None = None
        self.wants_debugger = False
        """This is set to open the debugger as soon as the current hook has done its work."""
        self._made_inside = range(0)
        """These are the sequence numbers of the autograd nodes made between `enter` and `leave`."""
        self._usual_always_waits: bool | None = None
        """This is what `queue.always_waits` was before `measure_next_update` first changed it."""

        self.queue: EventQueue = EventQueue(watch.record, always_waits=is_thorough or is_strict)
        self.emit: Callable[[ev.Event], None] = self.queue.emit
        self.schedule: Schedule = Schedule(is_thorough)
        self.registry: Registry = Registry(self.queue, self.schedule)
        self.optimizers: Optimizers = Optimizers(self.emit, self.registry)
        self.shapes: Shapes = Shapes()
        self.names: Names = Names(self, names)
        self.bindings: Bindings = Bindings(self, self.names)
        self.leaf_events: LeafEvents = LeafEvents(self)
        self.changes: Changes = Changes(self)
        self.finite: FiniteChecks = FiniteChecks(self, self.leaf_events, self.names.of_module)
        self.norms: Norms = Norms(self)
        self.schedulers: Schedulers = Schedulers(self, self.names)
        self.loaders: Loaders = Loaders(self)
        self.saves: Saves = Saves(self)
        self.probes: Probes = Probes(self)
        self.passes: Passes = Passes(self)
        self.steps: Steps = Steps(self, self.passes)
        self.accesses: Accesses = Accesses(self, self.passes)
        self.crashes: Crashes = Crashes(self, self.names, self.bindings)
        self.endings: Endings = Endings(self)
        for kind in PROBES:
            self.probes.add(kind(self))
        self.tracing, self.weights = self.probes.get(Tracing), self.probes.get(Weights)
        self.loads, self.modes = self.probes.get(Loads), self.probes.get(Modes)
        self.suspect_rows = self.probes.get(SuspectRows)
        for reason, rules in availability.LOST.items():
            watch.lose(rules, reason)

    # What the parts share.

    def now(self) -> ev.Moment:
        """Queue and return a `Moment`. The ledger fills in its step on delivery, so later entries of the queue can read
        it."""
        self.emit(moment := ev.Moment())
        return moment

    def catch_up_queue(self) -> None:
        """Deliver the events whose numbers have arrived from the device. If those that still wait may hold an update
        that the watch has to act on, such as the last before a step limit, wait for them too."""
        if len(self.queue.waiting) >= self.watch.updates_until_due():
            self.queue.drain()
        else:
            self.queue.poll()

    def guard(self, function: Callable[..., _T]) -> Callable[..., _T | None]:
        """Wrap code of ours that PyTorch calls back. A failure gives `None`, and stops the watch at its next event."""

        @unseen
        def guarded(*args: Any, **kwargs: Any) -> _T | None:
            try:
                with private.without_torch_function():
                    return None if self.failure else function(*args, **kwargs)
            except own_failure() as error:
                self.failure = error
                return None

        return guarded

    def claim(self, group: LeafGroup) -> LeafGroup:
        """Note that this thread is about to train these leaves, and return those that no other thread is training."""
        if self.registry.claim(group):
            self.watch.unchecked("tensors that several threads train at once were not checked")
        return self.registry.reachable(group)

    # What the hooks and the watch call.

    def measure_next_update(self, is_due: bool) -> None:
        """With `is_due`, have the next update's sizes measured, and its values read at once, even if it is not sampled.
        Otherwise go back to the usual sampling."""
        if self._usual_always_waits is None:
            self._usual_always_waits = self.queue.always_waits
        self.queue.always_waits = is_due or self._usual_always_waits
        if is_due:
            self.weights.keep_active()  # the probe then runs on steps that are not sampled too
        else:
            self.weights.stop_keeping_active()

    def is_stuck(self) -> bool:
        """Return whether a device fails to answer, as behind a collective operation that hangs.

        This is for a process that has received SIGTERM, whose main thread may be waiting inside this observer. If the
        device is stuck, the events that wait for it are given up, and the lock is replaced so that the report can still
        be made.
        """
        if self.lock.acquire(timeout=_WAIT_AT_SIGTERM_S):
            try:
                with private.without_torch_function():
                    one_element = reading.samples(self.registry.living().tensors[:1], most=1)
                    self.queue.later([one_element], lambda: None)
                    if self.queue.drain_within(_WAIT_AT_SIGTERM_S):
                        return False
            finally:
                self.lock.release()
        self.lock = threading.RLock()
        self.watch.unchecked("the device did not answer, so the last steps were not counted or checked")
        return True

    def enter(self) -> None:
        self.depth += 1
        self._made_inside = range(private.next_sequence_number(), _END_OF_NUMBERS)

    def leave(self) -> None:
        self.depth -= 1
        self._made_inside = range(self._made_inside.start, private.next_sequence_number())

    def expect_forward(self, frame: FrameType) -> None:
        """Start the line tracer if lines are wanted, since the watch or a notebook's cell has begun."""
        if not self.pass_count or self.schedule.wants_lines:
            tracer().start(frame, after_imports=True)

    def before_backward(self, call: BackwardCall, was_step_active: bool) -> RunningPass | None:
        """Begin to observe an outermost backward pass. Return `None` if it has no outputs or is outside this watch's
        scope.

        `was_step_active` is true if `.grad` has been fetched inside an `optimizer.step()` that is still running.
        """
        graph = None if self.depth else Graph(call.outputs)
        if not call.outputs or (graph and not self._is_in_scope(graph)):
            return None
        if self.passes.by_thread.pop(threading.get_ident(), None):
            self.start_afresh()  # the last pass was cut off before its end could be seen
        is_inside_step = bool(self.steps.by_thread) and self.steps.pause(
            call.frame, by_closure=False, has_fetched_grad=was_step_active
        )
        self.is_pass_compiled = call.is_compiled
        if call.is_compiled:
            self.watch.unchecked("inside `torch.compile`, reads of `.grad` and discarded gradients were not checked")
        if self.weights.by_hand:  # weights were sampled, to see whether the program updates them without an optimizer
            self.weights.compare_by_hand(is_over=True)
        if self.tracing.kept_active_from != NEVER:  # the line tracer may be on, and would slow our own code down
            return tracer().untraced(self.passes.begin, call, graph, is_inside_step)
        return self.passes.begin(call, graph, is_inside_step)

    def _is_in_scope(self, graph: Graph) -> bool:
        """Return whether a scoped observer follows this graph: a node was made inside the scope, or a leaf is known."""
        is_made_inside = any(private.sequence_number(node) in self._made_inside for node in graph.nodes)
        return is_made_inside or any(map(self.registry.find, graph.leaves))

    def nested_backward(self, outputs: Sequence[Any]) -> None:
        """Count a backward pass inside another, as in reentrant checkpointing, as part of the outer one."""
        if running := self.passes.running:
            self.passes.extend(running, outputs)

    def backward_failed(self, error: BaseException, outputs: Sequence[Any], frame: FrameType) -> None:
        if self.depth or self._is_in_scope(Graph(outputs)):
            self.crashes.in_backward(error, outputs, frame)

    def _holds_known_leaf(self, optimizer: torch.optim.Optimizer) -> bool:
        return any(map(self.registry.find, listed_in(optimizer)))

    def before_step(self, optimizer: torch.optim.Optimizer, frame: FrameType, has_closure: bool) -> bool:
        """Take note of an `optimizer.step()`, and return whether an optimizer's own code is now at work."""
        if not (self.depth or self._holds_known_leaf(optimizer)):
            return self.steps.is_running()
        if has_closure:
            self.tracing.before_training(frame, is_near=True)
        return self.steps.enter(optimizer, frame, has_closure)

    def after_closure(self, frame: FrameType) -> bool:
        """Take note that a step's closure has returned, and return whether an optimizer is now at work."""
        self.steps.after_closure(frame)
        return self.steps.is_running()

    def before_zero_grad(self, frame: FrameType) -> None:
        """Report the writes to gradients and weights that are still pending, before `zero_grad` hides them."""
        self.changes.settle()
        self.tracing.before_training(frame, is_near=True)

    def optimizer_set_up(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> None:
        """Take note of an optimizer that is being built, or whose state is being loaded."""
        if self.depth:
            self.emit(ev.OptimizerLoaded(self.optimizers.record_of(optimizer, site_of(frame)).subject))
            self.tracing.before_training(frame, is_near=True)

    def registering(self, module: nn.Module, name: str, new: nn.Module | Tensor | None, frame: FrameType) -> None:
        """Take note that `module` is about to get `new` as its parameter or submodule `name`."""
        self.names.registering(module, name, new, frame)
        if self.depth:
            self.tracing.before_training(frame, is_near=False)

    def start_afresh(self) -> None:
        """Take the tensors as they are now, after a pause or an interruption has left a gap in the record."""
        self.weights.by_hand = None
        self.changes.start_afresh()
        self.is_interrupted = False

    def refresh(self) -> None:
        """Bring the counts up to date for a report in mid-run."""
        if private.is_in_backward() or self.steps.is_running():
            self.leaf_events.flush()
        else:
            self.changes.settle()
            self.probes.call_all("before_report")
        self.queue.drain()
        copy_versions(list(self.registry.leaves.values()))

    def explain(self, error: BaseException | None) -> None:
        """Close any `optimizer.step()` that was cut off, and emit what is known of `error`, which has left the watched
        code."""
        if self.steps.by_thread:
            self.steps.unfinished(None)
        if error is not None:
            self.queue.drain()
            self.crashes.at_end(error)
            self.endings.crashed(error)
            refused_labels.explain(self, error)

    def catch_up(self, error: BaseException | None) -> None:
        """Report all that is still pending, and run the final checks, as the watch ends or pauses, or a notebook's cell
        ends. `error` is what has ended it, if any."""
        self.changes.settle(is_new_pass=True)
        self.changes.catch_up_all(self.registry.living())
        self.finite.judge_by_hand()
        self.queue.drain()
        self.probes.call_all("finish")
        self.queue.drain()
        if not isinstance(error, Exception):
            self.endings.ended()
        self.explain(error)
        self.refresh()

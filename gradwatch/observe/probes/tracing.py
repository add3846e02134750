"""This *probe*, a check that runs on only some steps, turns the two kinds of tracing on and off, and sends each forward
trace to the rules.

The *line tracer* (`tracing/lines.py`) notes which line makes each autograd node, and runs for the first passes of each
new graph. A *forward trace* (`tracing/recorder.py`) lists every operation, needs the line tracer, and runs only at the
request of a rule or another probe. A request names a `Purpose`. One trace can serve several purposes at once, and is
*delivered* to the rules for each as that request ends. `WRITES` and `LINES` need only the line tracer. `CUTS`, which
looks for where some *leaves* (tensors that get a `.grad`) were cut off from the loss, ends once a whole step of those
leaves has been traced. The probe keeps itself active for as long as either kind of tracing is wanted.

Neither runs under a debugger or a coverage tool, or through compiled code. The requests that need operations are then
refused, and the report says what went unchecked.
"""

from __future__ import annotations

from collections.abc import Callable, Set
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import Tensor

from gradwatch.model.requests import Measurement, Request
from gradwatch.model.subjects import Leaf, Site
from gradwatch.model.trace import Backward, ForwardTrace, Purpose, StepTraced
from gradwatch.observe import private
from gradwatch.observe.naming.sites import release_snapshots
from gradwatch.observe.private import Node
from gradwatch.observe.probes.probe import Probe, StepRound, Trigger
from gradwatch.observe.reading import Pending
from gradwatch.observe.tracing.forward import RecordingMode
from gradwatch.observe.tracing.lines import tracer
from gradwatch.observe.tracing.recorder import MOST_RECORDS, Recorder
from gradwatch.observe.tracing.tensor_ids import node_id
from gradwatch.observe.tracking.leaves import leaves_of
from gradwatch.observe.tracking.running import RunningPass

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_PASSES_PER_MODEL = 16
"""Where no optimizer's step ends it, a trace of this many passes for each model counts as a whole step."""
_EVENTS_BEFORE_TRAINING = 200_000
"""Before the first pass, the line tracer is started for a new module only within this many events."""
_MOST_NEAR_STARTS = 16
"""Beyond that, it is still started for fewer than this many clears or new optimizers."""
_FIRST_PASSES = 2
"""After this many passes at the start of the run, the next is traced even if their graph's lines are known."""
_MOST_INTERRUPTIONS = 2
"""Forward traces are given up after the program has broken off this many, by changing function modes."""
_NEED_OPERATIONS = frozenset({Purpose.CUTS, Purpose.DROPPED_UPDATES, Purpose.TERMS})
"""Requests for these purposes are refused where no operations can be recorded. The others do without."""


class Tracing(Probe):
    active_on = (Trigger.NEW_GRAPH, Measurement.FORWARD_TRACE)

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self.kept_active_from = 0  # so that the first passes are traced
        self.recorder: Recorder | None = None
        """This is the recorder of the running trace, to which other probes add their records."""
        self._mode: RecordingMode | None = None
        """This is the torch function mode that feeds the recorder. There is none during an optimizer's step."""
        self._served: dict[Purpose, tuple[int, frozenset[Leaf]]] = {}
        """These are the purposes of the running trace, each with its first record's index and the leaves asked
        about."""
        self._covered: set[Leaf] = set()
        """These leaves have had a whole step traced for `Purpose.CUTS`, in a trace that has not reached the rules
        yet."""
        self._passes = 0
        """This counts the backward passes that the running trace has recorded without a gap."""
        self._near_starts = 0
        self._interruptions = 0
        """This many traces in a row were broken off because the program changed torch function modes."""
        self._interruptions_at_start = 0
        """This is the line tracer's own count of such changes, as of when `_mode` was pushed."""

    # What other probes call.

    def wanted(self) -> dict[Purpose, frozenset[Leaf]]:
        """Return the purposes for which a trace is still wanted, each with the leaves that it is about."""
        asked = self.observer.schedule.purposes_of(Measurement.FORWARD_TRACE)
        wanted = {Purpose(purpose): leaves for purpose, leaves in asked.items()}
        if Purpose.CUTS in wanted and wanted[Purpose.CUTS] <= self._covered:
            del wanted[Purpose.CUTS]
        return wanted

    def ask(self, purpose: Purpose, expires_at: int) -> None:
        """Request a trace on behalf of a probe, up to the backward pass with the number `expires_at`."""
        self.observer.schedule.request(
            Request(purpose.value, Measurement.FORWARD_TRACE, frozenset(), expires_at, purpose)
        )

    def withdraw(self, purpose: Purpose) -> None:
        """Take back a request that was made with `ask`."""
        self.ask(purpose, expires_at=-1)

    @property
    def is_recording(self) -> bool:
        """Return whether a forward trace is running, and has missed no operation."""
        return self._mode is not None and not self._mode.is_finished and tracer().mode_slot.mode is self._mode

    def leaf_of(self, tensor: Tensor) -> Leaf | None:
        """Return the tensor's leaf, if it is tracked. This runs amid the program's code, so it changes nothing."""
        tracked = self.observer.registry.leaves.get(id(tensor))
        return tracked.leaf if tracked and tracked.ref() is tensor else None

    def deliver(self, purpose: Purpose) -> None:
        """Send what has been recorded for this purpose to the rules, once its numbers have arrived."""
        if (recorder := self.recorder) is None or purpose not in self._served:
            return
        observer = self.observer
        start, asked = self._served.pop(purpose)
        recorder.note_deaths()
        recorder.serve(self._served)
        trained = leaves_of(
            tracked for tracked in observer.registry.leaves.values() if tracked.owner or tracked.updated_at
        )
        records, files = tuple(recorder.records), tuple(observer.names.files)
        trace = ForwardTrace(purpose, records, start, dict(recorder.freed_at), asked, trained, files)
        unfilled, recorder.unfilled = recorder.unfilled, []
        tracer().untraced(observer.queue.later, [pending for pending, _ in unfilled], self._emit, trace, unfilled)

    def _emit(self, trace: ForwardTrace, unfilled: list[tuple[Pending[Any], Callable[[Any], None]]]) -> None:
        for pending, fill_in in unfilled:
            fill_in(pending.value())
        self.observer.emit(trace)
        if trace.purpose is Purpose.CUTS:
            self._covered -= trace.asked

    # What the observer calls.

    def before_training(self, frame: FrameType, is_near: bool) -> None:
        """Start the line tracer if the run's first forward pass may be about to run.

        That pass `is_near` after a clear or a new optimizer. After a new module it may still be far off.
        """
        if is_near:
            self._near_starts += 1
        if self.observer.pass_count:
            return
        if tracer().events < _EVENTS_BEFORE_TRAINING or (is_near and self._near_starts < _MOST_NEAR_STARTS):
            tracer().start(frame)

    def before_backward(self, running: RunningPass) -> None:
        """Keep the lines of a pass that was traced, and have the next one traced if this graph's lines are not
        known."""
        observer, shape, lines = self.observer, running.shape, tracer()
        if lines.is_on:
            lines.flush()
            lines.spans.note_graph(shape.numbers)
            observer.shapes.learn(shape, running.graph)
            lines.spans.forget_before(min(shape.numbers, default=0))
        is_unknown = observer.pass_count <= _FIRST_PASSES or not observer.shapes.traced_alike(shape)
        if is_unknown and observer.schedule.trace_next_pass(running.state.schedule):
            self.keep_active()
        observer.finite.locate()  # the new lines may show where an earlier NaN was made
        if self.recorder:
            self._record_pass(self.recorder, running)

    def _record_pass(self, recorder: Recorder, running: RunningPass) -> None:
        """Add a backward pass to the trace."""
        outputs = tuple(recorder.tensors.describe(x) for x in running.call.outputs if isinstance(x, Tensor))
        nodes, leaves = frozenset(map(node_id, running.graph.nodes)), leaves_of(running.group.tracked)
        moment = self.observer.now()
        is_whole = self.is_recording
        recorder.add(Backward(running.number, running.shape.site, moment, outputs, nodes, leaves, is_whole))
        self._passes = self._passes + 1 if is_whole else 0
        if is_whole:
            self._interruptions = 0
            models = max(len(self.observer.optimizers.by_id), 1)
            is_nearly_full = 2 * len(recorder.records) > MOST_RECORDS and self._passes >= models
            if is_nearly_full or self._passes >= _PASSES_PER_MODEL * models:
                uncovered = self._uncovered()
                self._cover(recorder, uncovered, skipped=uncovered)

    def _uncovered(self) -> frozenset[Leaf]:
        """Return the leaves that `Purpose.CUTS` asks about, and that have not had a whole step traced yet."""
        _, asked = self._served.get(Purpose.CUTS, (0, frozenset()))
        return asked - self._covered

    def _cover(self, recorder: Recorder, leaves: Set[Leaf], skipped: frozenset[Leaf]) -> None:
        """Note in the trace that it now holds a whole step of these leaves."""
        if leaves:
            recorder.add(StepTraced(tuple(leaves), skipped))
            self._covered |= leaves

    def before_step(self, step: StepRound) -> None:
        """Note that the optimizer's leaves have had a whole step traced. Stop tracing for its own code, unless
        `Purpose.DROPPED_UPDATES` is looking for an update that it computes."""
        if self.recorder and self.is_recording and self._passes:
            self._cover(self.recorder, self._uncovered().intersection(step.record.leaves), frozenset(step.skipped))
        if private.is_in_backward():
            return
        self._deliver_finished()
        if Purpose.DROPPED_UPDATES not in self._served:
            tracer().stop()
            self._mode = None

    def after_step(self, step: StepRound) -> None:
        if self.recorder and not step.is_over:  # the step's closure runs again
            self.start_or_stop(step.frame)

    def before_forward(self, frame: FrameType) -> None:
        if self.observer.pass_count:
            self.start_or_stop(frame)

    def finish(self) -> None:
        """Deliver the running forward trace for all its purposes, and end it."""
        for purpose in list(self._served):
            self.deliver(purpose)
        if self._mode:
            self._mode.abandon()
            if tracer().mode_slot.mode is self._mode:
                tracer().mode_slot.drop()
        self.recorder = self._mode = tracer().on_module = None

    # Starting and stopping.

    def start_or_stop(self, frame: FrameType) -> None:
        """Run whichever tracing is wanted for the next forward pass, and stop the rest.

        Inside a backward pass this does nothing, since autograd's engine restores the stack of function modes when it
        returns.
        """
        lines = tracer()
        if private.is_in_backward():
            return
        self._deliver_finished()
        wanted = self.wanted()
        if wanted or self.observer.schedule.wants_lines:
            self.keep_active()
        else:
            self.stop_keeping_active()
        wanted.pop(Purpose.WRITES, None)
        wanted.pop(Purpose.LINES, None)
        if not self.is_kept_active:
            lines.stop()
            release_snapshots(frame)  # tracing leaves copies of the frames' variables, which keep tensors alive
        elif lines.start(frame) and wanted and not lines.has_met_compiled_code:
            self._record(wanted)
        if self.recorder and not self._mode:  # the trace could not go on after a step
            self.finish()
        lacks_operations = not self.recorder and not _NEED_OPERATIONS.isdisjoint(wanted)
        lacks_lines = self.is_kept_active and (lines.has_met_compiled_code or not lines.is_on)
        if lacks_operations or lacks_lines:
            if private.HAS_FUNCTION_MODES or not lacks_operations:  # otherwise the report says so already
                self._say_untraced()
            self.observer.schedule.refuse(Measurement.FORWARD_TRACE, _NEED_OPERATIONS)

    def _deliver_finished(self) -> None:
        """Deliver the purposes that are no longer wanted, or all where the trace has been broken off."""
        if self.recorder is None:
            return
        is_broken = self._mode is not None and not (self.is_recording and tracer().is_installed)
        if is_broken and tracer().mode_slot.interruptions > self._interruptions_at_start:
            self._interruptions += 1
        for purpose in self._served.keys() - self.wanted().keys():
            self.deliver(purpose)
        if is_broken or not self._served:
            self.finish()

    def _record(self, wanted: dict[Purpose, frozenset[Leaf]]) -> None:
        """Begin a forward trace for these purposes, or add them to the one that is running."""
        lines, recorder = tracer(), self.recorder or Recorder(self.leaf_of, self._freed_at)
        if not self._mode:
            mode = RecordingMode(recorder, lambda error: self.observer.watch.failed(error, "forward tracing"))
            lines.mode_slot.drop()
            if self._interruptions >= _MOST_INTERRUPTIONS or not lines.push_mode(mode):
                return
            self._mode = mode
            self._interruptions_at_start = lines.mode_slot.interruptions
            lines.on_module = recorder.add_module_call
        if not self.recorder:
            self.recorder = recorder
            self._passes = 0
        for purpose, leaves in wanted.items():
            start, asked = self._served.get(purpose, (len(recorder.records), frozenset()))
            self._served[purpose] = start, asked | leaves
        recorder.serve(self._served)

    def _freed_at(self, node: Node) -> Site | None:
        shape = self.observer.shapes.freed_by(node)
        return shape.site if shape else None

    def _say_untraced(self) -> None:
        """Put in the report why forward passes could not be traced, and which checks that has cost."""
        why = "`torch.compile` would recompile" if tracer().has_met_compiled_code else "another tool is tracing them"
        if self._interruptions >= _MOST_INTERRUPTIONS:
            why = "the program changes torch function modes inside them"
        missed = "forward lines, `constant-term`, `unused-loss` and `wrong-mode` were not checked"
        self.observer.watch.unchecked(f"forward passes were not traced, because {why}: {missed}")

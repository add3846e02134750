"""This *probe*, a check that runs on only some steps, notices extra batches in BatchNorm's running statistics, as from
a validation in train mode. It serves the rule `wrong-mode`.

It follows the `_version` of one layer's `num_batches_tracked`, which rises with each forward pass in train mode and can
be read without waiting for a device. After a rise that is larger than usual, it expects the next after the same number
of backward passes. For that stretch it asks for a *forward trace*, a list of all operations, and adds its own records
of the layer. From those the rule decides whether the extra batches were trained on.

After its first trace it also reads the count itself, on the steps that are *sampled* for slow checks. That shows
whether the program has since reset the statistics, and so undone the harm. A *digest* is a hash of some of a tensor's
values.
"""

from __future__ import annotations

import weakref
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from gradwatch.model.events import Digest
from gradwatch.model.state_events import BatchesCounted
from gradwatch.model.trace import ExtraBatches, LayerState, Purpose
from gradwatch.observe import devices, private, reading
from gradwatch.observe.graph import Graph, saved_data
from gradwatch.observe.naming.sites import site_of
from gradwatch.observe.probes.buffers import Buffers
from gradwatch.observe.probes.probe import Probe, Trigger
from gradwatch.observe.probes.tracing import Tracing
from gradwatch.observe.reading import Pending
from gradwatch.observe.tracing.lines import tracer
from gradwatch.observe.tracing.recorder import digest
from gradwatch.observe.tracking.running import RunningPass

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_USUAL_PASSES = 2
"""The usual number of batches for each backward pass is learnt from this many passes."""
_FIRST_PASSES = 256
"""The counter is checked at each of this many passes, and then only on sampled steps until extra batches are found."""
_MOST_TRACES = 3
"""After this many traces, it no longer looks for extra batches."""
_MOST_CALLS = 32
"""Of a longer validation, only the operations of this many calls of the model are traced."""
_MOST_SAVING = 64
"""The training batch is looked for among the saved tensors of this many of a pass's first operations."""


class Statistics(Probe):
    active_on = (Trigger.SAMPLED_STEP,)
    needed_by_rules = ("wrong-mode",)

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._tracing = observer.probes.get(Tracing)
        self._layer: weakref.ref[nn.Module] | None = None
        """This is the layer whose `num_batches_tracked` is followed."""
        self._version = 0
        """This was the version of its counter at the pass `_read_at`."""
        self._read_at = 0
        self._chosen_at = 0
        """This is the pass at which the layer was chosen."""
        self._usual_batches = 0
        """The layer usually takes in this many batches for each backward pass."""
        self._extra_batches = 0
        """It took in this many more than that just before the pass `_extra_at`, which is `_chosen_at` until it has."""
        self._extra_at = 0
        self._period = 0
        """This many passes lay between the last two times that it took in extra batches, or before the first time. It
        is 0 if that is not known."""
        self._traces = 0
        self._trained_on: Pending[frozenset[Digest]] | None = None
        """While a trace runs, this has the digests of the data of the pass before it, and otherwise it is `None`."""
        self._calls = 0
        """This counts the calls of outermost modules in that trace."""

    def before_backward(self, running: RunningPass) -> None:
        layer, number = self._living_layer(), running.number
        if self._trained_on or self.observer.schedule.sampled:
            self.finish()
        if self._traces >= _MOST_TRACES:
            self.stop_keeping_active()
        elif layer is None or (counter := private.batch_counter(layer)) is None:
            self._choose_layer(number)
        else:
            self._count_batches(private.version(counter), running)

    def finish(self) -> None:
        """If a trace was ever due, read the counter. If one is running, end it with a record of the extra batches."""
        layer = self._living_layer()
        recorder = self._tracing.recorder
        trained_on = self._trained_on
        self.close()
        if layer is None or not self._traces:
            return
        self._read_counter(layer)
        if recorder and trained_on and (mean := _running_mean(layer)) is not None:
            record = ExtraBatches(self.observer.names.of_module(layer), self._extra_batches, self._period)
            recorder.add(record)
            if private.CAN_SEE_SAVED_HOOKS:
                recorder.fill_in(record, "trained_on", trained_on)
            recorder.fill_in(record, "digest", digest(mean))
            self._tracing.deliver(Purpose.STATISTICS)

    def _living_layer(self) -> nn.Module | None:
        return self._layer() if self._layer else None

    def _read_counter(self, layer: nn.Module) -> None:
        """Tell the rules how far the count lags behind its version, which is 0 unless it was set back."""
        counter = private.batch_counter(layer)
        if counter is None or private.is_intercepted():  # a dispatch mode or a transform would see the read
            return
        if counter.numel() == 1 and devices.has_values(counter):
            count = reading.read([counter])
            self.observer.queue.later([count], self._emit_count, private.version(counter), count)

    def _emit_count(self, version: int, count: Pending[list[Any]]) -> None:
        [array] = count.value()
        self.observer.emit(BatchesCounted(forgotten=version - int(array[0])))

    def _choose_layer(self, number: int) -> None:
        """Pick a BatchNorm layer in train mode, and follow it on every pass. With none, try again on a sampled step."""
        for module in self.observer.probes.get(Buffers).modules():
            if vars(module).get("training") and (counter := private.batch_counter(module)) is not None:
                self._layer, self._version = weakref.ref(module), private.version(counter)
                self._chosen_at = self._extra_at = self._read_at = number
                self._usual_batches = self._period = 0
                self.keep_active()
                return
        self.stop_keeping_active()

    def _count_batches(self, version: int, running: RunningPass) -> None:
        """Compare the batches since the last reading with the usual number, and ask for a trace when more are due."""
        number = running.number
        batches = version - self._version
        passes = number - self._read_at
        self._version, self._read_at = version, number
        if batches <= self._usual_batches * passes:
            if self._extra_at == self._chosen_at and number > self._chosen_at + _FIRST_PASSES:
                self.stop_keeping_active()
        elif number <= self._chosen_at + _USUAL_PASSES:
            self._usual_batches = batches
        else:
            self._period = number - self._extra_at if passes == 1 else 0
            self._extra_batches = batches - self._usual_batches
            self._extra_at = number
            self.keep_active()
        if self._period and number == self._extra_at + self._period - 1:  # they are due before the next pass
            self._traces += 1
            if not tracer().has_met_compiled_code:
                self._trained_on = _batches_of(running.graph)
                self._calls = 0
                tracer().on_outermost[self] = self.observer.guard(self._module_called)
                self._tracing.ask(Purpose.STATISTICS, number)

    def _module_called(self, module: nn.Module, frame: FrameType) -> None:
        """Record the layer's state at an outermost module call.

        This runs inside Python's trace function, where our `TorchFunctionMode` can be taken off the stack safely.
        """
        layer, recorder = self._living_layer(), self._tracing.recorder
        if layer is None or recorder is None or recorder.is_full or (mean := _running_mean(layer)) is None:
            return
        state = LayerState(
            site_of(frame),
            mean=recorder.tensors.describe(mean).id,
            is_training=bool(vars(layer).get("training")),
            is_cumulative=vars(layer).get("momentum") is None,
        )
        recorder.add(state)
        recorder.fill_in(state, "digest", digest(mean))
        self._calls += 1
        if self._calls > _MOST_CALLS:
            tracer().mode_slot.drop()
            return
        args, _ = private.call_arguments(frame)
        if args and isinstance(args[0], Tensor):
            recorder.fill_in(state, "batch", digest(args[0]))

    def close(self) -> None:
        self._trained_on = None
        tracer().on_outermost.pop(self, None)


def _running_mean(layer: nn.Module) -> Tensor | None:
    return private.own_buffers(layer).get("running_mean")


def _batches_of(graph: Graph) -> Pending[frozenset[Digest]]:
    """Read the digests of the tensors without a gradient that the pass's first operations have saved."""
    first = sorted(graph.nodes, key=private.sequence_number)[:_MOST_SAVING]
    return reading.samples(saved_data(first)).then(
        lambda samples: frozenset(filter(None, map(reading.digest_of, samples)))
    )

"""This module groups one thread's backward passes and optimizer steps into updates, for `gradwatch run --record`.

`recorder.py` calls it around each pass and step. For each update it gathers the losses, the module calls, and
*sketches* (short random projections) of the weights, the gradients and the new weights. `output.py` writes those to the
record that `gradwatch compare` reads.

An *update* is all that is applied between two backward passes, by optimizers or by hand (see `manual_updates.py`),
unless an optimizer steps twice there. So it is written only when the next one begins, or the run ends. A step that runs
passes of its own, through a closure, is one update, with the gradient of the closure's first call. An update also
carries the evaluations and saves that came before it. Until the first update, each pass is written too.
"""

from __future__ import annotations

from types import FrameType
from typing import TYPE_CHECKING

from gradwatch.observe import private, reading
from gradwatch.observe.naming.sites import site_of
from gradwatch.observe.probes.probe import StepRound
from gradwatch.observe.tracking.leaves import LeafGroup
from gradwatch.observe.tracking.running import RunningPass
from gradwatch.records import format as fmt
from gradwatch.records.observe import describe
from gradwatch.records.observe.calls import MOST_CALLS, CallLog
from gradwatch.records.observe.evaluations import EvaluationAndSaveLog
from gradwatch.records.observe.losses import Loss
from gradwatch.records.observe.manual_updates import ManualUpdates
from gradwatch.records.observe.output import FrameWriter, GroupEntry, PassEntry, StepData
from gradwatch.records.observe.saved_weights import saved_weights
from gradwatch.records.observe.sketches import Sketch
from gradwatch.records.observe.tensor_entries import OUT_OF_MEMORY, TensorEntries

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_MOST_PASSES = 10_000


class ThreadRecorder:
    """One of these gathers the update in progress for each thread that trains."""

    def __init__(self, observer: Observer, output: FrameWriter, evaluations_and_saves: EvaluationAndSaveLog) -> None:
        self.output = output
        self._observer = observer
        self._tensors = TensorEntries(observer, output.note)
        self._models = self._tensors.models
        self._manual = ManualUpdates(observer, self._tensors)
        self._since_last_pass = evaluations_and_saves
        self._of_this_update = EvaluationAndSaveLog()
        """These evaluations and saves came before the update in progress. Later ones belong to the next."""
        self._loss: Loss | None = None
        self._trained_shapes: set[tuple[int, ...]] = set()
        self._updates = 0
        self._expects_optimizer = False
        """This is true if an optimizer took part in the last update."""
        self._is_in_step = False
        self._pass = StepData()
        """This holds the running backward pass alone. It is written only if there has been no update yet."""
        self._begin_update()

    def _begin_update(self) -> None:
        """Reset all that is kept for one update."""
        self._update = StepData()
        self._optimizers: set[int] = set()
        """These are the `id`s of the optimizers that have stepped in this update."""
        self._buffers: dict[tuple[int, str], Sketch | None] = {}
        """These are sketches of the models' buffers from before the update's first forward pass."""
        self._tensors.forget_all_names()
        self._manual.begin_update()

    # Backward passes.

    def before_backward(self, running: RunningPass, log: CallLog) -> None:
        """Write the last update if there was one, and record this pass's loss, labels and module calls."""
        if not self._is_in_step:
            self.end_update(running.group)
        self._since_last_pass.drop_trained(running.graph)
        if self._is_in_step and any(entry.grad is not None for entry in self._update.entries.values()):
            return  # The step calls its closure again, as L-BFGS does. The recorded gradient is the first call's.
        self._since_last_pass.move_to(self._of_this_update)
        self.close()
        self._loss = Loss(self._observer, running)
        for labels, site in self._loss.labels():
            log.add_labels(labels, site)
        self._take_calls(log, running.call.frame, running.group)
        graph = running.graph
        loss = reading.scalar(running.call.outputs[0])
        if loss:
            loss /= describe.loss_scale(graph, self._observer.scaled)
        precision = describe.precision_of(graph, log.dtypes)
        entry = PassEntry(loss, running.shape.site, precision, describe.has_kinks(graph), self._loss.terms)
        if len(self._update.passes) < _MOST_PASSES:
            self._update.passes.append(entry)
        self._pass = StepData(passes=[entry], calls=log.calls)

    def grads_added(self, group: LeafGroup) -> None:
        """Sketch the weights and gradients of the leaves that no optimizer steps, in case they are updated by hand."""
        for tracked, tensor in group.items():
            if not tracked.is_stepped and (entry := self._tensors.of_leaf(tracked, tensor)):
                grad = private.get_grad(tensor)
                entry.grad = None if grad is None else self._tensors.sketch(grad, tensor)
                self._manual.entries[tracked] = self._pass.entries[entry.info.name] = entry

    def after_backward(self, running: RunningPass) -> None:
        """Finish a pass.

        Until the first update each pass is written too, so that runs without updates can be compared.
        """
        self.close()
        self._manual.drop_temporary_copies(running.group)
        if running.has_failed:
            self._update.passes = self._update.passes[:-1]
        elif not self._optimizers:
            if self._manual.entries and not self._expects_optimizer and not self._update.entries:
                self._sketch_models()  # an update by hand may follow, and no hook runs before it
            if not self._updates:
                self.output.step(self._pass, is_update=False, name_of=self._models.name_of)
        self._pass = StepData()

    def close(self) -> None:
        """Take the hooks off the latest pass, and let go of its graph."""
        loss, self._loss = self._loss, None
        if loss:
            loss.close()

    def _take_calls(self, log: CallLog, frame: FrameType, group: LeafGroup) -> None:
        """Add the logged module calls to the update, and search for the program's models again if that is due."""
        calls = self._update.calls
        calls += log.calls[: MOST_CALLS - len(calls)]
        if len(calls) == MOST_CALLS:
            self.output.note(f"only the first {MOST_CALLS:,} module calls of an update were recorded")
        if log.ran_out_of_memory:
            self.output.note(OUT_OF_MEMORY)
        self._buffers = log.buffers | self._buffers
        self._tensors.search_if_due(self._updates, log.calls, frame, group)

    def _sketch_models(self) -> None:
        """Start the update's entries with all parameters and buffers of the models."""
        self._update.entries = self._tensors.of_models(self._buffers)

    # Evaluations and saves.

    def add_save(self, content: object, path: str, frame: FrameType) -> None:
        """Record the weights in `content`, which the program is saving to `path`."""
        shapes = self._trained_shapes.union(entry.info.shape for entry in self._update.entries.values())
        tensors = saved_weights(content, self._models.members().values(), shapes, self._tensors.sketch)
        self._since_last_pass.add_save(path, site_of(frame), tensors)

    def last_evaluations_and_saves(self) -> fmt.EvaluationsAndSaves:
        """Return the evaluations and saves that came after the last update."""
        self._since_last_pass.move_to(self._of_this_update)
        return self._of_this_update.take(self._models.name_of, self.output.line)

    # Optimizer steps.

    def before_step(self, step: StepRound, log: CallLog | None) -> None:
        """Sketch the weights and gradients that an optimizer is about to use.

        `log` is `None` inside a backward pass.
        """
        # With `fused=True`, `GradScaler` does not unscale `.grad` or skip the step. It sets `grad_scale` and
        # `found_inf` on the optimizer, whose kernel does both.
        state = vars(step.optimizer)
        if reading.scalar(state.get("found_inf")):
            return
        is_same_step = self._is_in_step  # a step that calls its closure again comes here again
        self._is_in_step = True
        if id(step.optimizer) in self._optimizers and not is_same_step:
            self.end_update(following=None)
        if log and not self._optimizers:
            self._take_calls(log, step.frame, step.group)
        if not self._optimizers:
            self._since_last_pass.move_to(self._of_this_update)
            self._sketch_models()
        is_first = id(step.optimizer) not in self._optimizers
        self._optimizers.add(id(step.optimizer))
        names = self._sketch_gradients(step, scale=reading.scalar(state.get("grad_scale")) or 1.0)
        if is_first:
            for group in step.optimizer.param_groups:
                if in_group := [names[id(tensor)] for tensor in group["params"] if id(tensor) in names]:
                    kind = type(step.optimizer).__name__
                    self._update.groups.append(GroupEntry(kind, step.site, describe.options_of(group), in_group))

    def _sketch_gradients(self, step: StepRound, scale: float) -> dict[int, str]:
        """Add the optimizer's tensors to the update, with their gradients over `scale`, and return their names by `id`.

        A tensor keeps the first gradient that was sketched in the update.
        """
        update = self._update
        names = {}
        for tracked, tensor in step.group.items():
            self._manual.entries.pop(tracked, None)
            name = names[id(tensor)] = self._tensors.name(tracked, tensor)
            entry = update.entries.get(name) or self._tensors.of_leaf(tracked, tensor)
            if entry is None:
                continue
            update.entries[name] = entry
            if entry.grad is None and (grad := private.get_grad(tensor)) is not None:
                scaled = self._tensors.sketch(grad, tensor)
                entry.grad = None if scaled is None else scaled / scale
                if update.age is None:
                    update.age = describe.step_count_of(step.optimizer, tensor)
        return names

    def after_step(self, step: StepRound) -> None:
        """Sketch the weights as the optimizer has left them."""
        if not step.is_over:
            return
        self._is_in_step = False
        if self._optimizers:
            for tracked, tensor in step.group.items():
                if (entry := self._update.entries.get(self._tensors.name(tracked, tensor))) is not None:
                    now = self._tensors.sketch(tensor)
                    entry.after = now if entry.grad is not None or entry.has_moved_to(now) else None

    # The end of an update.

    def end_update(self, following: LeafGroup | None) -> None:
        """Write the update, if there has been one. `following` has the leaves of the pass that begins now, if any."""
        update = self._update
        self._is_in_step = False
        is_by_hand = self._manual.find(
            update, following, has_optimizer=bool(self._optimizers), had_optimizer=self._expects_optimizer
        )
        if not is_by_hand and not any(entry.after is not None for entry in update.entries.values()):
            if not self._optimizers:
                self._manual.forget_idle_leaves()
                return
            if any(entry.grad is not None for entry in update.entries.values()):  # the step raised
                self._begin_update()
                return
        if not self._optimizers and (self._expects_optimizer or not update.entries):
            self._sketch_models()
        update.entries |= {entry.info.name: entry for entry in self._manual.entries.values()}
        update.evaluations_and_saves = self._of_this_update.take(self._models.name_of, self.output.line)
        self._trained_shapes = {entry.info.shape for entry in update.entries.values() if entry.after is not None}
        self.output.step(update, is_update=True, name_of=self._models.name_of)
        self._updates += 1
        self._manual.remember_updated()
        self._expects_optimizer = bool(self._optimizers)
        self._begin_update()

"""This module groups one thread's backward passes and optimizer steps into updates, and sketches their tensors.

`recorder.py` calls it around each pass and step, and `output.py` writes each finished update to the record that
`gradwatch compare` reads. A *sketch* is a few numbers that stand for a tensor's values (see `sketches.py`).

An *update* is all that is applied between two backward passes, unless an optimizer steps twice there. A step that runs
passes of its own, through a closure, is one update, with the gradient of the closure's first call. Leaves that no
optimizer steps are sketched after each pass, and count as updated by hand if they have moved by the next, or have been
replaced as in `w = w - lr * w.grad`.

Until the first update, each pass is written too. An update also carries the evaluations and saves that came before it.
"""

from __future__ import annotations

import threading
from itertools import islice
from types import FrameType
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from gradwatch.observe import private, reading
from gradwatch.observe.naming.sites import site_of
from gradwatch.observe.probes.probe import StepRound
from gradwatch.observe.tracking.leaves import LeafGroup, TrackedLeaf
from gradwatch.observe.tracking.running import RunningPass
from gradwatch.records import format as fmt
from gradwatch.records.observe import describe
from gradwatch.records.observe.calls import MOST_CALLS, CallLog
from gradwatch.records.observe.evaluations import EvaluationAndSaveLog
from gradwatch.records.observe.losses import Loss
from gradwatch.records.observe.models import Member, Models
from gradwatch.records.observe.output import FrameWriter, GroupEntry, PassEntry, StepData, TensorEntry
from gradwatch.records.observe.saved_weights import saved_weights
from gradwatch.records.observe.sketches import Sketch, is_shard, sketch
from gradwatch.records.writer import storable

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_EARLY_UPDATES = 32
"""The program's variables are searched for models at each of the first updates, and later only now and then."""
_UPDATES_BETWEEN_SEARCHES = 16
_MOST_IDLE_LEAVES = 256
_MOST_PASSES = 10_000
_OUT_OF_MEMORY = "some tensors were left out for want of memory, which can look like a difference"


def _has_moved(entry: TensorEntry, now: Sketch | None) -> bool:
    return now is not None and not np.array_equal(now, entry.weights, equal_nan=True)


def _looks_like_update(entry: TensorEntry, now: Sketch) -> bool:
    """Tell whether an update could have led from the entry's weights to `now`.

    The change must be small beside the weights' norm, or have a large cosine with the gradient, of either sign.
    """
    with np.errstate(all="ignore"):
        change, grad = now - entry.weights, 0 * now if entry.grad is None else entry.grad
        change_norm, weights_norm, grad_norm = map(np.linalg.norm, (change, entry.weights, grad))
        return bool(change_norm < 0.3 * weights_norm or abs(change @ grad) > 0.6 * change_norm * grad_norm)


class ThreadRecorder:
    """One of these gathers the update in progress for each thread that trains."""

    def __init__(self, observer: Observer, output: FrameWriter, evaluations_and_saves: EvaluationAndSaveLog) -> None:
        self.output = output
        self._since_last_pass, self._of_this_update = evaluations_and_saves, EvaluationAndSaveLog()
        """An update is written only as the next begins, so the evaluations and saves before it are kept apart from
        later ones.
        """
        self._loss: Loss | None = None
        self._trained_shapes: set[tuple[int, ...]] = set()
        self._observer = observer
        self._models = Models(observer.names.given)
        self._is_main = threading.current_thread() is threading.main_thread()
        self._updates, self._last_search_at = 0, -1
        self._searched_for: frozenset[TrackedLeaf] = frozenset()
        self._expects_optimizer = False
        """This is true if an optimizer took part in the last update."""
        self._is_in_step = False
        self._rebinds = False
        """This is true if the program updates by replacing its tensors, as in `w = w - lr * w.grad`."""
        self._moved_by_hand: set[str] = set()
        """These are the names of the leaves that the last update changed without an optimizer."""
        self._pass = StepData()
        """This holds the running backward pass alone. It is written only if there has been no update yet."""
        self._begin_update()

    def _begin_update(self) -> None:
        """Reset all that is kept for one update."""
        self._update = StepData()
        self._names: dict[TrackedLeaf, str] = {}
        self._names_in_use: set[str] = set()
        self._unstepped: dict[TrackedLeaf, TensorEntry] = {}
        """These leaves have got a gradient, and no optimizer steps them."""
        self._optimizers: set[int] = set()
        self._buffers: dict[tuple[int, str], Sketch | None] = {}
        self._members: dict[int, str] | None = None
        """This maps the `id` of each of the models' parameters and buffers to its name."""
        self._updates_counted_before = self._observer.now().updates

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
        outputs, graph = running.call.outputs, running.graph
        loss = reading.scalar(outputs[0])
        loss = loss and loss / describe.loss_scale(graph, self._observer.scaled)
        precision = describe.precision_of(graph, log.dtypes)
        entry = PassEntry(loss, running.shape.site, precision, describe.has_kinks(graph), self._loss.terms)
        if len(self._update.passes) < _MOST_PASSES:
            self._update.passes.append(entry)
        self._pass = StepData(passes=[entry], calls=log.calls)

    def grads_added(self, group: LeafGroup) -> None:
        """Sketch the weights and gradients of the leaves that no optimizer steps, in case they are updated by hand."""
        for tracked, tensor in group.items():
            if not tracked.is_stepped and (entry := self._leaf(tracked, tensor)):
                grad = private.get_grad(tensor)
                entry.grad = None if grad is None else self._sketch(grad, tensor)
                self._unstepped[tracked] = self._pass.entries[entry.info.name] = entry

    def after_backward(self, running: RunningPass) -> None:
        """Finish a pass.

        Until the first update each pass is written too, so that runs without updates can be compared.
        """
        self.close()
        reached = set(running.group.tracked)
        for tracked, entry in list(self._unstepped.items()):
            # FSDP's pass reaches a whole copy of each shard, and takes the gradient from it again.
            tensor = tracked.ref.tensor()
            is_taken = tracked in reached and tensor is not None and private.get_grad(tensor) is None
            if tensor is not None and is_taken and not _has_moved(entry, self._sketch(tensor)):
                del self._unstepped[tracked]
        if running.has_failed:
            self._update.passes = self._update.passes[:-1]
        elif not self._optimizers:
            if self._unstepped and not self._expects_optimizer and not self._update.entries:
                self._sketch_models()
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
            self.output.note(_OUT_OF_MEMORY)
        self._buffers = log.buffers | self._buffers
        parameters = frozenset(tracked for tracked, tensor in group.items() if isinstance(tensor, nn.Parameter))
        is_due = self._updates < _EARLY_UPDATES or not self._updates % _UPDATES_BETWEEN_SEARCHES
        is_new = not parameters <= self._searched_for
        if (is_due and self._last_search_at != self._updates) or is_new or self._models.has_lost_one:
            called = {
                id(module): module for call in log.calls if not call.parent and (module := call.module()) is not None
            }
            self._models.find(frame, group.tensors, list(called.values()), only_used=not self._is_main)
            self._last_search_at, self._members = self._updates, None
            self._searched_for = parameters.union(
                tracked for tracked in self._searched_for if tracked.ref() is not None
            )

    # Tensors.

    def _name(self, tracked: TrackedLeaf, tensor: Tensor) -> tuple[str, bool]:
        """Return a leaf's name, which is unique in this update, and whether a module holds it."""
        if self._members is None:
            self._members = {key: member.name for key, member in self._models.members().items()}
        if name := self._members.get(id(tensor)):
            return name, True
        if tracked not in self._names:
            name = first = storable(tracked.leaf.name)
            copies = 1
            while name in self._names_in_use:
                name = f"{first}#{(copies := copies + 1)}"
            self._names[tracked] = name
            self._names_in_use.add(name)
        return self._names[tracked], False

    def _sketch(self, tensor: Tensor, like: Tensor | None = None) -> Sketch | None:
        try:
            return sketch(tensor, like)
        except (MemoryError, torch.OutOfMemoryError):
            self.output.note(_OUT_OF_MEMORY)
            return None

    def _entry(self, name: str, tensor: Tensor, kind: str, made: Sketch | None = None) -> TensorEntry | None:
        """Return an entry with the tensor's present weights, or with the sketch `made` if one is given."""
        if (made := self._sketch(tensor) if made is None else made) is None:
            return None
        dtype = str(tensor.dtype).removeprefix("torch.")
        return TensorEntry(fmt.TensorInfo(name, tuple(tensor.shape), dtype, kind, is_shard(tensor)), made)  # type: ignore[arg-type]

    def _leaf(self, tracked: TrackedLeaf, tensor: Tensor) -> TensorEntry | None:
        name, is_member = self._name(tracked, tensor)
        entry = self._entry(name, tensor, "parameter" if is_member or isinstance(tensor, nn.Parameter) else "leaf")
        if entry is None and tensor.numel():
            self.output.note("some tensors could not be read, and were left out")
        return entry

    def _sketch_models(self) -> None:
        """Start the update's entries with all parameters and buffers of the models, as they are before the update."""
        members: dict[int, Member] = self._models.members()
        self._members = {key: member.name for key, member in members.items()}
        entries = (self._entry(name, x, kind, self._buffers.get(slot)) for name, x, kind, slot in members.values())
        self._update.entries = {entry.info.name: entry for entry in entries if entry}

    # Evaluations and saves.

    def add_save(self, content: object, path: str, frame: FrameType) -> None:
        """Record the weights in `content`, which the program is saving to `path`."""
        shapes = self._trained_shapes.union(entry.info.shape for entry in self._update.entries.values())
        tensors = saved_weights(content, self._models.members().values(), shapes, self._sketch)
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
        # A fused kernel is given the scaled gradient and the scale, and skips the step if it is told of an overflow.
        state = vars(step.optimizer)
        if reading.scalar(state.get("found_inf")):
            return
        is_same_step, self._is_in_step = self._is_in_step, True
        if id(step.optimizer) in self._optimizers and not is_same_step:
            self.end_update(None)
        if log and not self._optimizers:
            self._take_calls(log, step.frame, step.group)
        if not self._optimizers:
            self._since_last_pass.move_to(self._of_this_update)
            self._sketch_models()
        is_first = id(step.optimizer) not in self._optimizers
        self._optimizers.add(id(step.optimizer))
        update, names = self._update, {}
        scale = reading.scalar(state.get("grad_scale")) or 1.0
        for tracked, tensor in step.group.items():
            self._unstepped.pop(tracked, None)
            name = names[id(tensor)] = self._name(tracked, tensor)[0]
            if (entry := update.entries.get(name) or self._leaf(tracked, tensor)) is None:
                continue
            update.entries[name] = entry
            if entry.grad is None and (grad := private.get_grad(tensor)) is not None:
                made = self._sketch(grad, tensor)
                entry.grad = None if made is None else made / scale
                update.age = describe.age_of(step.optimizer, tensor) if update.age is None else update.age
        if is_first:
            for group in step.optimizer.param_groups:
                if in_group := [names[id(tensor)] for tensor in group["params"] if id(tensor) in names]:
                    kind = type(step.optimizer).__name__
                    update.groups.append(GroupEntry(kind, step.site, describe.options_of(group), in_group))

    def after_step(self, step: StepRound) -> None:
        """Sketch the weights as the optimizer has left them."""
        if not step.is_over:
            return
        self._is_in_step = False
        if self._optimizers:
            for tracked, tensor in step.group.items():
                if (entry := self._update.entries.get(self._name(tracked, tensor)[0])) is not None:
                    now = self._sketch(tensor)
                    entry.after = now if entry.grad is not None or _has_moved(entry, now) else None

    # The end of an update.

    def end_update(self, following: LeafGroup | None) -> None:
        """Write the update, if there has been one. `following` has the leaves of the pass that begins now."""
        update, self._is_in_step = self._update, False
        is_by_hand = self._find_updates_by_hand(following)
        if not is_by_hand and not any(entry.after is not None for entry in update.entries.values()):
            if not self._optimizers:
                self._forget_idle_leaves()
                return
            if any(entry.grad is not None for entry in update.entries.values()):  # the step raised
                self._begin_update()
                return
        if not self._optimizers and (self._expects_optimizer or not update.entries):
            self._sketch_models()
        update.entries |= {entry.info.name: entry for entry in self._unstepped.values()}
        update.evaluations_and_saves = self._of_this_update.take(self._models.name_of, self.output.line)
        self._trained_shapes = {entry.info.shape for entry in update.entries.values() if entry.after is not None}
        self.output.step(update, is_update=True, name_of=self._models.name_of)
        self._updates += 1
        self._moved_by_hand = {entry.info.name for entry in self._unstepped.values() if entry.after is not None}
        self._expects_optimizer = bool(self._optimizers)
        self._begin_update()

    def _find_updates_by_hand(self, following: LeafGroup | None) -> bool:
        """Fill in the new weights of the leaves that changed without an optimizer, and return whether any did."""
        for tracked, entry in self._unstepped.items():
            now = None if (tensor := tracked.ref.tensor()) is None else self._sketch(tensor)
            entry.after = now if _has_moved(entry, now) else None
        has_moved = any(entry.after is not None for entry in self._unstepped.values())
        if self._optimizers or not self._unstepped:
            return has_moved
        if following is not None:
            self._rebinds = self._find_successors(following, has_moved)
        if has_moved or (self._rebinds and following is not None):
            return True
        # An update may be too small to change any weight. And where updates replace the tensors, no pass follows the
        # run's last update to show the new ones. In both cases, assume that the same leaves were updated as before.
        is_counted = (
            self._observer.now().updates > self._updates_counted_before and not self._observer.registry.is_threaded
        )
        moved_before = [entry for entry in self._unstepped.values() if entry.info.name in self._moved_by_hand]
        if is_counted or self._rebinds:
            for entry in moved_before:
                entry.after, self._update.are_changes_known = entry.weights, not self._rebinds
        return any(entry.after is not None for entry in moved_before)

    def _find_successors(self, following: LeafGroup, has_moved: bool) -> bool:
        """Find the new tensors that an update such as `w = w - lr * w.grad` has made, and return whether there are any.

        The old tensor stays as it was, and the next pass has a new one of the same name. That also holds for a new
        batch that requires a gradient, but such a batch lies neither near the last one nor along its gradient.
        """
        staying = set(following.tracked)
        is_accumulating = self._expects_optimizer or not staying.isdisjoint(self._unstepped)
        if is_accumulating and not has_moved and self._observer.now().updates == self._updates_counted_before:
            return False
        fresh = {storable(tracked.leaf.name): x for tracked, x in following.items() if tracked not in self._unstepped}
        found = []
        for tracked, entry in self._unstepped.items():
            successor = None if tracked in staying or entry.after is not None else fresh.get(entry.info.name)
            if successor is not None and tuple(successor.shape) == entry.info.shape:
                now = self._sketch(successor)
                if now is not None:
                    found.append((entry, now))
        if not any(_looks_like_update(entry, now) if _has_moved(entry, now) else self._rebinds for entry, now in found):
            return False
        for entry, now in found:
            entry.after = now
        return True

    def _forget_idle_leaves(self) -> None:
        """Drop the entries of dead and old leaves, so that a run which takes gradients of ever new inputs does not pile
        them up.
        """
        leaves = [tracked for tracked, entry in self._unstepped.items() if entry.info.kind == "leaf"]
        living = set(islice((tracked for tracked in reversed(leaves) if tracked.ref() is not None), _MOST_IDLE_LEAVES))
        for tracked in leaves:
            if tracked not in living:
                del self._unstepped[tracked]
                self._names_in_use.discard(self._names.pop(tracked, ""))
        self._updates_counted_before = self._observer.now().updates

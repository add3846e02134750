"""This module detects the updates that a program makes by hand, without an optimizer, for `gradwatch run --record`.

No hook announces such an update. So `thread_recorder.py` adds each leaf that gets a gradient and that no optimizer
steps, and asks before the next backward pass whether any has changed. That may be in place, as in `w -= lr * w.grad`,
or by *rebinding* the variable to a new tensor, as in `w = w - lr * w.grad`.

Tensors are compared by their *sketches*, which are short random projections of their values. An entry has the sketches
of a leaf's `weights` and `grad` after the pass, and this module fills in `after` if the leaf was updated.
"""

from __future__ import annotations

from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from gradwatch.observe import private
from gradwatch.observe.tracking.leaves import LeafGroup, TrackedLeaf
from gradwatch.records.observe.output import StepData, TensorEntry
from gradwatch.records.observe.sketches import Sketch
from gradwatch.records.observe.tensor_entries import TensorEntries
from gradwatch.records.writer import storable

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_MOST_IDLE_LEAVES = 256


class ManualUpdates:
    """One thread's candidates for an update by hand are kept here, from `begin_update` until the update is written."""

    def __init__(self, observer: Observer, tensors: TensorEntries) -> None:
        self.entries: dict[TrackedLeaf, TensorEntry] = {}
        """These leaves have got a gradient, and no optimizer steps them."""
        self._observer = observer
        self._tensors = tensors
        self._rebinds = False
        """This is true if the program was last seen to update by rebinding."""
        self._updated_last_time: set[str] = set()
        self._updates_counted_before = 0

    def begin_update(self) -> None:
        self.entries = {}
        self._updates_counted_before = self._observer.now().updates

    def remember_updated(self) -> None:
        """Note the names of the leaves that the update just written has changed."""
        self._updated_last_time = {entry.info.name for entry in self.entries.values() if entry.after is not None}

    def drop_temporary_copies(self, group: LeafGroup) -> None:
        """Forget the leaves of a finished backward pass that have lost their gradient again without changing.

        FSDP's pass reaches a whole copy of each sharded parameter, and then takes the gradient from it.
        """
        reached = set(group.tracked)
        for tracked, entry in list(self.entries.items()):
            tensor = tracked.ref.tensor()
            if tensor is None or tracked not in reached or private.get_grad(tensor) is not None:
                continue
            if not entry.has_moved_to(self._tensors.sketch(tensor)):
                del self.entries[tracked]

    def find(self, update: StepData, following: LeafGroup | None, *, has_optimizer: bool, had_optimizer: bool) -> bool:
        """Fill in `after` for the leaves that were updated by hand, and return whether any was.

        `following` has the leaves of the backward pass that begins now, if one does. The two flags say whether an
        optimizer took part in this update, and in the last. If the new values are unknown, `update` is marked so.
        """
        for tracked, entry in self.entries.items():
            tensor = tracked.ref.tensor()
            now = None if tensor is None else self._tensors.sketch(tensor)
            entry.after = now if entry.has_moved_to(now) else None
        has_moved = any(entry.after is not None for entry in self.entries.values())
        if has_optimizer or not self.entries:
            return has_moved
        if following is not None:
            may_be_accumulating = had_optimizer or not self.entries.keys().isdisjoint(following.tracked)
            if may_be_accumulating and not has_moved and not self._has_observer_counted_update():
                self._rebinds = False
            else:
                self._rebinds = self._find_successors(following)
            if self._rebinds:
                return True
        return has_moved or self._assume_same_leaves(update)

    def _has_observer_counted_update(self) -> bool:
        """Has the rest of gradwatch, which also notices writes that change no value, counted an update meanwhile?"""
        return self._observer.now().updates > self._updates_counted_before

    def _assume_same_leaves(self, update: StepData) -> bool:
        """Mark the same leaves as updated as last time if an update cannot be seen, and return whether any are marked.

        An update may be too small to change any weight. And with rebinding, no pass follows the run's last update to
        show the new tensors.
        """
        is_counted = self._has_observer_counted_update() and not self._observer.registry.is_threaded
        if not is_counted and not self._rebinds:
            return False
        same_leaves = [entry for entry in self.entries.values() if entry.info.name in self._updated_last_time]
        for entry in same_leaves:
            entry.after = entry.weights
            update.are_changes_known = not self._rebinds
        return bool(same_leaves)

    def _find_successors(self, following: LeafGroup) -> bool:
        """Fill in `after` from the new tensors that rebinding has made, and return whether there are any.

        The old tensor stays as it was, and the next pass has a new one of the same name. That also holds for a new
        batch that requires a gradient, but such a batch lies neither near the last one nor along its gradient.
        """
        staying = set(following.tracked)
        new_leaves = {
            storable(tracked.leaf.name): tensor for tracked, tensor in following.items() if tracked not in self.entries
        }
        replaced = []
        for tracked, entry in self.entries.items():
            if tracked in staying or entry.after is not None:
                continue
            successor = new_leaves.get(entry.info.name)
            if successor is not None and tuple(successor.shape) == entry.info.shape:
                now = self._tensors.sketch(successor)
                if now is not None:
                    replaced.append((entry, now))
        # A successor with equal values counts only in a program that is already known to rebind.
        if not any(
            _looks_like_update(entry, now) if entry.has_moved_to(now) else self._rebinds for entry, now in replaced
        ):
            return False
        for entry, now in replaced:
            entry.after = now
        return True

    def forget_idle_leaves(self) -> None:
        """After a pass that led to no update, drop the freed and the oldest of the leaves that are not parameters.

        Otherwise a run that takes gradients of ever new inputs would pile them up.
        """
        leaves = [tracked for tracked, entry in self.entries.items() if entry.info.kind == "leaf"]
        living = set(islice((tracked for tracked in reversed(leaves) if tracked.ref() is not None), _MOST_IDLE_LEAVES))
        for tracked in leaves:
            if tracked not in living:
                del self.entries[tracked]
                self._tensors.forget_name(tracked)
        self._updates_counted_before = self._observer.now().updates


def _looks_like_update(entry: TensorEntry, now: Sketch) -> bool:
    """Tell whether an update could have led from the entry's weights to `now`.

    The change must be small beside the weights' norm, or have a large cosine with the gradient, of either sign.
    """
    with np.errstate(all="ignore"):
        change = now - entry.weights
        grad = 0 * now if entry.grad is None else entry.grad
        change_norm, weights_norm, grad_norm = map(np.linalg.norm, (change, entry.weights, grad))
        return bool(change_norm < 0.3 * weights_norm or abs(change @ grad) > 0.6 * change_norm * grad_norm)

"""This module maps the program's tensors to the observer's records of them, without keeping any tensor alive.

A *leaf*, a tensor that gets a `.grad`, *takes part* once a backward pass or an optimizer has reached it. It is then
announced with `LeavesFound` to the *ledger*, which keeps its history for the rules. Other tensors may be merely
*known*, such as frozen parameters. Both are looked up by `id`, so dead tensors have to be removed first. `passes.py`
and `optimizers.py` add leaves, and every other part of the observer looks them up.

It also knows which thread trains each leaf. `find`, `find_all` and `living` leave out the leaves of other threads, and
for good any leaf that several threads have trained at once.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from gradwatch.model import events as ev
from gradwatch.model.subjects import Leaf, Leaves
from gradwatch.observe import private, reading
from gradwatch.observe.event_queue import EventQueue
from gradwatch.observe.reading import Pending
from gradwatch.observe.schedule.sampling import Schedule
from gradwatch.observe.tracking.batched_reads import ReadShare, digests_of
from gradwatch.observe.tracking.leaves import NO_GRAD, KeyedRef, LeafGroup, TrackedLeaf, grad_state, leaves_of


class Registry:
    """This class holds the records of one watch's tensors."""

    def __init__(self, queue: EventQueue, schedule: Schedule) -> None:
        self.leaves: dict[int, TrackedLeaf] = {}
        """These are the leaves that take part, by `id`."""
        self.newcomers: list[TrackedLeaf] = []
        """These leaves have joined since names were last searched for."""
        self.dead: list[TrackedLeaf] = []
        """These leaves have died, and `changes.py` has yet to report that."""
        self.count = 0
        """This many records have been made."""
        self.deaths = 0
        """This many leaves that took part have died."""
        self.thread: int | None = None
        """This is the first thread to run a backward pass or a step."""
        self.is_threaded = False
        """This is true if another thread has done so too."""
        self._queue, self._emit = queue, queue.emit
        self._schedule = schedule
        self.known: dict[int, TrackedLeaf] = {}
        """This has all records by `id`, including those of tensors that were only registered with a module, or were
        found by a search for names."""
        self.death_notices: deque[KeyedRef] = deque()
        """The weak reference of each tensor that dies appends itself here. That runs no Python code, in which an
        exception such as Ctrl-C's would be lost."""

    def remove_dead(self) -> None:
        """Remove the tensors that have died. Call it before any look-up by `id`, since a new tensor can reuse an
        `id`."""
        while self.death_notices:
            key = self.death_notices.popleft().key
            self.known.pop(key, None)
            if tracked := self.leaves.pop(key, None):
                self.dead.append(tracked)
                self.deaths += 1

    def recount(self) -> Leaves:
        """Repair the tables after an interruption such as Ctrl-C. Return the leaves that take part, and those in
        `dead`."""
        self.remove_dead()
        self.known = {key: tracked for key, tracked in self.known.items() if tracked.ref() is not None}
        self.dead += (self.leaves.pop(key) for key in self.leaves.keys() - self.known.keys())
        self.dead = list(dict.fromkeys(self.dead))
        return leaves_of((*self.leaves.values(), *self.dead))

    def note(self, tensor: Tensor) -> TrackedLeaf:
        """Return the tensor's record, making one if it has none. That makes it known, but does not make it take
        part."""
        self.remove_dead()
        if (tracked := self.known.get(key := id(tensor))) is None:
            ref = KeyedRef(tensor, self.death_notices.append)
            ref.key = key
            tracked = self.known[key] = TrackedLeaf(ref, Leaf("", id=key, order=len(self.known), serial=self.count))
            self.count += 1
        return tracked

    def names(self) -> set[str]:
        """Return the names of all the living tensors that are known, frozen ones included."""
        return {tracked.leaf.name for tracked in list(self.known.values()) if tracked.leaf.name}

    def find(self, tensor: Tensor) -> TrackedLeaf | None:
        """Return the tensor's record if it takes part and this thread may look at it."""
        self.remove_dead()
        tracked = self.leaves.get(id(tensor))
        return tracked if tracked and tracked.is_within_reach else None

    def known_leaves(self, tensors: Iterable[Tensor]) -> Leaves:
        """Return the leaves of those tensors that are tracked, and track no new one."""
        return tuple(tracked.leaf for tracked in map(self.find, tensors) if tracked)

    def find_all(self, tensors: list[Tensor]) -> LeafGroup:
        """Return those of the tensors that take part, and that this thread may look at."""
        if self.death_notices:
            self.remove_dead()
        records = list(map(self.leaves.get, map(id, tensors)))
        group = LeafGroup(records, tensors)  # type: ignore[arg-type]
        group = group.where(records) if None in records else group
        return self.reachable(group) if self.is_threaded or self.thread != threading.get_ident() else group

    def adopt(self, tensors: list[Tensor]) -> LeafGroup:
        """Return the records of all these tensors, those of other threads included. The new ones take part from now on.

        On a *sampled* step, one of the few with slow checks, their first values are hashed too.
        """
        if self.death_notices:
            self.remove_dead()
        records = list(map(self.leaves.get, map(id, tensors)))
        if None in records:
            new = [tensor for tracked, tensor in zip(records, tensors) if tracked is None]
            new_records = list(map(self._track, new))
            if self._schedule.sampled:
                self._take_first_digests(LeafGroup(new_records, new))
            self.newcomers += new_records
            self._emit(ev.LeavesFound(leaves_of(new_records)))
            if with_grad := leaves_of(tracked for tracked in new_records if tracked.grad_state != NO_GRAD):
                self._emit(ev.GradFound(with_grad))
            records = list(map(self.leaves.get, map(id, tensors)))
        return LeafGroup(records, tensors)  # type: ignore[arg-type]

    def _track(self, tensor: Tensor) -> TrackedLeaf:
        tracked = self.leaves[id(tensor)] = self.note(tensor)
        leaf = tracked.leaf
        leaf.shape = () if tensor.is_nested else tuple(tensor.shape)
        leaf.size = tensor.numel()
        leaf.dtype = str(tensor.dtype).removeprefix("torch.")
        leaf.is_parameter = isinstance(tensor, nn.Parameter)
        if not leaf.is_named:  # until a name is found, it goes by one such as `<parameter 8x4>`
            kind = "parameter" if leaf.is_parameter else "tensor"
            shape = "x".join(map(str, leaf.shape)) or "scalar"
            leaf.name = f"<{kind} {shape}>"
        tracked.version = private.version(tensor)
        tracked.grad_state = grad_state(private.get_grad(tensor))
        return tracked

    def _take_first_digests(self, group: LeafGroup) -> None:
        """Hash some values of each new leaf, so that a later return to them can be recognised."""
        samples = reading.samples(group.tensors)
        digests = samples.then(digests_of)
        for index, tracked in enumerate(group.tracked):
            tracked.digest, tracked.digest_run = ReadShare(index, digests), self._schedule.sampled
        self._queue.later([samples], _note_first_digests, leaves_of(group.tracked), samples, digests)

    def reachable(self, group: LeafGroup) -> LeafGroup:
        """Return those of the leaves that no other thread is training."""
        if self.is_threaded or self.thread != threading.get_ident():
            return group.where(tracked.is_within_reach for tracked in group.tracked)
        return group

    def living(self, tracked: Iterable[TrackedLeaf] | None = None) -> LeafGroup:
        """Return those of these leaves, or of all that take part, that are alive, still leaves, and not another
        thread's."""
        everyone = list(self.leaves.values() if tracked is None else tracked)
        tensors = list(map(private.Ref.tensor, (member.ref for member in everyone)))
        group = LeafGroup(everyone, tensors)  # type: ignore[arg-type]
        return self.reachable(group.where(tensor is not None and tensor.is_leaf for tensor in tensors))

    def claim(self, group: LeafGroup) -> bool:
        """Note that this thread trains these leaves, and return whether another thread is newly found to train some
        too.

        Those are not checked from then on, and `GradEscaped` keeps the rules from reporting their gradients as unused.
        """
        thread, contested = threading.current_thread(), []
        self.thread = self.thread or thread.ident
        self.is_threaded |= self.thread != thread.ident
        for tracked in group.tracked:
            if tracked.thread is thread or tracked.is_shared:
                continue
            if tracked.is_within_reach:
                tracked.thread = thread
            else:
                tracked.is_shared = True
                contested.append(tracked)
        if contested:
            self._emit(ev.GradEscaped(leaves_of(contested)))
        return bool(contested)


def _note_first_digests(leaves: Leaves, samples: Pending[list[Any]], digests: Pending[list[int | None]]) -> None:
    """Store each leaf's first digest, unless its sample is constant, as zeros are, which many tensors return to."""
    for leaf, sample, digest in zip(leaves, samples.value(), digests.value()):
        leaf.first_digest = None if sample is None or (sample == sample[0]).all() else digest

"""This module maps the program's tensors to the observer's records of them, without keeping any tensor alive.

A leaf *takes part* once a backward pass or an optimizer has reached it, and from then on the ledger knows it. Other
tensors may be merely *known*, such as frozen parameters. Both are looked up by `id`, so deaths have to be read first.
`passes.py` and `optimizers.py` add leaves, and every other part of the observer looks them up.

It also knows which thread trains each leaf. Most look-ups leave out the leaves of other threads, and a leaf that
several threads train at once is no longer followed.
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
        """These are the leaves that the ledger has been told of, by `id`."""
        self.fresh: list[TrackedLeaf] = []
        """These leaves have joined since names were last searched for."""
        self.dead: list[TrackedLeaf] = []
        """The ledger has yet to hear of the death of these leaves."""
        self.count = self.deaths = 0
        self.thread: int | None = None
        """This is the first thread to run a backward pass or a step."""
        self.is_threaded = False
        """This tells whether another has too."""
        self._queue, self._emit = queue, queue.emit
        self._schedule = schedule
        self.known: dict[int, TrackedLeaf] = {}
        """This also has the tensors that have only been registered with a module, or been found by a search for
        names."""
        self.notices: deque[KeyedRef] = deque()
        """The weak reference of each tensor that dies appends itself here. That runs no Python code, in which an
        exception such as Ctrl-C's would be lost."""

    def read_notices(self) -> None:
        """Remove the tensors that have died. Call it before any look-up by `id`, which a new tensor takes over."""
        while self.notices:
            key = self.notices.popleft().key
            self.known.pop(key, None)
            if tracked := self.leaves.pop(key, None):
                self.dead.append(tracked)
                self.deaths += 1

    def recount(self) -> Leaves:
        """Put the tables right after an interruption, and give the leaves that take part, with the dead that the ledger
        has yet to hear of."""
        self.read_notices()
        self.known = {key: tracked for key, tracked in self.known.items() if tracked.ref() is not None}
        self.dead += (self.leaves.pop(key) for key in self.leaves.keys() - self.known.keys())
        self.dead = list(dict.fromkeys(self.dead))
        return leaves_of((*self.leaves.values(), *self.dead))

    def note(self, tensor: Tensor) -> TrackedLeaf:
        """Give the tensor's record, whether or not it takes part yet."""
        self.read_notices()
        if (tracked := self.known.get(key := id(tensor))) is None:
            ref = KeyedRef(tensor, self.notices.append)
            ref.key = key
            tracked = self.known[key] = TrackedLeaf(ref, Leaf("", id=key, order=len(self.known), serial=self.count))
            self.count += 1
        return tracked

    def names(self) -> set[str]:
        """Give the names of all the living tensors that are known, frozen ones included."""
        return {tracked.leaf.name for tracked in list(self.known.values()) if tracked.leaf.name}

    def find(self, tensor: Tensor) -> TrackedLeaf | None:
        """Give the tensor's record if it takes part and this thread may look at it."""
        self.read_notices()
        tracked = self.leaves.get(id(tensor))
        return tracked if tracked and tracked.is_within_reach else None

    def find_all(self, tensors: list[Tensor]) -> LeafGroup:
        """Give those of the tensors that take part."""
        if self.notices:
            self.read_notices()
        found = list(map(self.leaves.get, map(id, tensors)))
        group = LeafGroup(found, tensors)  # type: ignore[arg-type]
        group = group.where(found) if None in found else group
        return self.reachable(group) if self.is_threaded or self.thread != threading.get_ident() else group

    def adopt(self, tensors: list[Tensor]) -> LeafGroup:
        """Give the records of all these tensors, those of other threads included. The new ones take part from
        now on."""
        if self.notices:
            self.read_notices()
        found = list(map(self.leaves.get, map(id, tensors)))
        if None in found:
            new = [tensor for tracked, tensor in zip(found, tensors) if tracked is None]
            fresh = list(map(self._track, new))
            if self._schedule.sampled:
                self._take_first_digests(LeafGroup(fresh, new))
            self.fresh += fresh
            self._emit(ev.LeavesFound(leaves_of(fresh)))
            if with_grad := leaves_of(tracked for tracked in fresh if tracked.grad_state != NO_GRAD):
                self._emit(ev.GradFound(with_grad))
            found = list(map(self.leaves.get, map(id, tensors)))
        return LeafGroup(found, tensors)  # type: ignore[arg-type]

    def _track(self, tensor: Tensor) -> TrackedLeaf:
        tracked = self.leaves[id(tensor)] = self.note(tensor)
        leaf = tracked.leaf
        leaf.shape, leaf.size = () if tensor.is_nested else tuple(tensor.shape), tensor.numel()
        leaf.dtype, leaf.is_parameter = str(tensor.dtype).removeprefix("torch."), isinstance(tensor, nn.Parameter)
        if not leaf.is_named:
            leaf.name = (
                f"<{'parameter' if leaf.is_parameter else 'tensor'} {'x'.join(map(str, leaf.shape)) or 'scalar'}>"
            )
        tracked.version, tracked.grad_state = private.version(tensor), grad_state(private.get_grad(tensor))
        return tracked

    def _take_first_digests(self, fresh: LeafGroup) -> None:
        """Hash some values of each new leaf, so that a later return to them can be recognised."""
        samples = reading.samples(fresh.tensors)
        digests = samples.then(digests_of)
        for index, tracked in enumerate(fresh.tracked):
            tracked.digest, tracked.digest_sample = ReadShare(index, digests), self._schedule.sampled
        self._queue.later([samples], _note_first_digests, leaves_of(fresh.tracked), samples, digests)

    def reachable(self, group: LeafGroup) -> LeafGroup:
        """Give those of the leaves that no other thread is training."""
        if self.is_threaded or self.thread != threading.get_ident():
            return group.where(tracked.is_within_reach for tracked in group.tracked)
        return group

    def living(self, tracked: Iterable[TrackedLeaf] | None = None) -> LeafGroup:
        """Give those of these leaves, or of all, that are alive and within reach."""
        everyone = list(self.leaves.values() if tracked is None else tracked)
        tensors = list(map(private.Ref.tensor, (member.ref for member in everyone)))
        group = LeafGroup(everyone, tensors)  # type: ignore[arg-type]
        return self.reachable(group.where(tensor is not None and tensor.is_leaf for tensor in tensors))

    def claim(self, group: LeafGroup) -> bool:
        """Note that this thread trains these leaves. Tell whether another does too, in which case they are left alone
        for good."""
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
    for leaf, sample, digest in zip(leaves, samples.value(), digests.value()):
        leaf.first_digest = None if sample is None or (sample == sample[0]).all() else digest

"""This module holds `TrackedLeaf`, the observer's record of one leaf tensor, and helpers for many such records at once.

The helpers keep their loops in C, since a Python call for each tensor on each step would cost too much.
"""

from __future__ import annotations

import enum
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import compress, repeat
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from msgspec import Struct
from torch import Tensor

from gradwatch.model.events import Digest
from gradwatch.model.subjects import NOWHERE, Leaf, Leaves, Optimizer, Site
from gradwatch.observe import private
from gradwatch.observe.naming.paths import Path
from gradwatch.observe.tracking.batched_reads import ReadShare
from gradwatch.observe.tracking.bytecode import Access

GradState = tuple[int, int]
"""This is a gradient's `id` and version. An assignment to `.grad` is seen as it happens, so a reused `id` is
harmless."""
NO_GRAD: GradState = (id(None), private.NO_VERSION)
NO_MODULE = SimpleNamespace(training=None)
_exhaust = deque[Any](maxlen=0).extend


class GradStatus(enum.Enum):
    """This tells what has last happened to the values in a leaf's `.grad`."""

    FRESH = enum.auto()
    """A pass or the program has written them, and nothing has used them."""
    READ = enum.auto()
    """The gradient has been read since a pass last added to it."""
    APPLIED = enum.auto()
    """An optimizer has applied them."""
    ZEROED = enum.auto()
    """They have been cleared to zeros."""


class KeyedRef(private.Ref):
    """This is a weak reference that still knows the `id` of its tensor after the tensor's death."""

    __slots__ = ("key",)

    key: int
    """This is the `id` that its object had."""


class TrackedLeaf:
    """This is what the observer remembers of one leaf tensor. It refers to the tensor weakly, and to its gradient not
    at all. The ledger and the rules know the tensor only as `leaf`."""

    # Most leaves keep most of these as they are, so they stand here and not in each instance.
    grad_state = NO_GRAD
    status = GradStatus.FRESH
    version = 0
    access: Access | None = None
    """This is the latest access to `.grad` whose effect has not been looked for yet."""
    access_site = NOWHERE
    used_at: Site | None = None
    """This is the line that last read its gradient."""
    counters: tuple[tuple[Tensor, int], ...] = ()
    """This holds the version counters of the aliases that `.data` has given out of late, with their first values."""
    own_counter: Tensor | None = None
    """This is the leaf's own version counter, which tells of a last update even if the leaf dies before the
    next pass."""
    is_replaced = False
    """This tells whether `.data` has been assigned since it was last checked."""
    digest: ReadShare[Digest | None] | None = None
    """This is a hash of some of its values, which shows a write that raised no version."""
    digest_sample = 0
    """This is the value of `Schedule.sampled` when the digest was taken, or -1 if a read by hand took it."""
    zero_test: ReadShare[bool] | None = None
    """This is the latest test of its gradient for being all zeros."""
    tested_at = -1
    """This is the latest pass before that test of its gradient."""
    has_sparse_grad: bool | None = None
    """This tells whether its gradient was last seen to touch only a few rows, as an embedding's does."""
    needs_digest = True
    """This turns false once its hand-written updates have been seen to raise a version."""
    updated_at: Site | None = None
    """This is the read that led to its latest hand-written update."""
    owner: Optimizer | None = None
    """This is the optimizer that holds it. Of several, it is the one whose list of tensors changed last."""
    is_stepped = False
    """This tells whether an optimizer that holds it has begun a step, even one that found no gradient on it."""
    is_settled = False
    """This tells whether measurements have shown if it trains."""
    is_captured = False
    """This tells whether its gradient is written in a way that no version shows: by a device graph, or through shared
    memory."""
    module: Any = NO_MODULE
    """This is a weak proxy of the module that holds it."""
    member: tuple[str, str] | None = None
    """This is the class of the module that registered it, and its attribute there."""
    family: Any = None
    """This holds the modules that were found together with its own."""
    paths: Sequence[Path] = ()
    """This holds the variables that refer to it, unless a module has registered it."""
    thread: threading.Thread | None = None
    """This is the thread that trains it."""
    is_shared = False
    """This tells whether several threads have trained it at once, after which it is left alone."""

    def __init__(self, ref: KeyedRef, leaf: Leaf) -> None:
        self.ref = ref
        self.leaf = leaf

    @property
    def is_within_reach(self) -> bool:
        """Tell whether this thread may look at the leaf. PyTorch frees a gradient without the GIL, so reading one that
        another thread trains can crash the process. Inside a backward pass any thread may, since hooks run on
        autograd's own."""
        thread = self.thread
        is_ours = thread is None or thread.ident == threading.get_ident() or not thread.is_alive()
        return not self.is_shared and (is_ours or private.is_in_backward())


class LeafGroup(Struct, frozen=True):
    """This holds leaves with their tensors, for the length of one call."""

    tracked: list[TrackedLeaf]
    tensors: list[Tensor]

    def where(self, flags: Iterable[object]) -> LeafGroup:
        """Give the members whose flag is true."""
        chosen = list(flags)
        return LeafGroup(list(compress(self.tracked, chosen)), list(compress(self.tensors, chosen)))

    def items(self) -> Iterable[tuple[TrackedLeaf, Tensor]]:
        return zip(self.tracked, self.tensors)


grad_state_of, version_of, status_of, _leaf_of = map(attrgetter, ("grad_state", "version", "status", "leaf"))


def leaves_of(tracked: Iterable[TrackedLeaf]) -> Leaves:
    return tuple(map(_leaf_of, tracked))


def grad_states(grads: Sequence[Tensor | None]) -> list[GradState]:
    """Give the state of each gradient, with the very object `NO_GRAD` for each `None`."""
    states = []
    try:
        for grad in grads:
            states.append(NO_GRAD if grad is None else (id(grad), getattr(grad, private.VERSION)))
    except RuntimeError:  # a tensor that was made in inference mode has no version
        return list(map(grad_state, grads))
    return states


def grad_state(grad: Tensor | None) -> GradState:
    return NO_GRAD if grad is None else (id(grad), private.version(grad))


def set_each(tracked: Iterable[TrackedLeaf], name: str, values: Iterable[object]) -> None:
    """Set an attribute of each record to the value in its place."""
    _exhaust(map(setattr, tracked, repeat(name), values))


def set_all(tracked: Iterable[TrackedLeaf], name: str, value: object) -> None:
    """Set an attribute of all the records to one value."""
    _exhaust(map(setattr, tracked, repeat(name), repeat(value)))

"""This module holds `TrackedLeaf`, the observer's record of one *leaf*, which is a tensor that gets a `.grad`.

`registry.py` makes the records. The other modules of this package compare them with the tensors to learn what the
program has done. A *version* is PyTorch's `_version`, which rises with each in-place change. An update *by hand* is one
without an optimizer, and a *site* is a line of the program.

The helpers for many records at once make no Python call for each, since they run on every training step.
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
"""This is the state of a `.grad` that is `None`. It is often compared by identity."""
NO_MODULE = SimpleNamespace(training=None)
"""This stands in for the module of a leaf that has none, so that `.training` can be read without a test."""
_exhaust = deque[Any](maxlen=0).extend
"""This runs an iterator to its end, in C."""


class GradStatus(enum.Enum):
    """This tells what has last happened to the values in a leaf's `.grad`."""

    FRESH = enum.auto()
    """A backward pass or the program has written them, and nothing has used them."""
    READ = enum.auto()
    """The program has read them, and no optimizer has applied them."""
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
    """This is what the observer remembers of one leaf. It refers to the tensor weakly, and to its gradient not at all.

    Events and rules know the tensor only as `leaf`, which is plain data.
    """

    # These are defaults. Most leaves keep most of them, so they stand on the class and not in each instance.
    grad_state = NO_GRAD
    status = GradStatus.FRESH
    version = 0
    """This, like `grad_state`, is as of the last time that the leaf was looked at."""
    access: Access | None = None
    """This is what the latest fetch of `.grad`, at `access_site`, was for, until its effect has been looked for."""
    access_site = NOWHERE
    used_at: Site | None = None
    """This is the line that last read its gradient."""
    alias_versions: tuple[tuple[Tensor, int], ...] = ()
    """For each recent alias from `.data`, this holds an empty tensor that shares its version counter, and the version
    at that time. A write through such an alias does not raise the leaf's own version."""
    own_counter: Tensor | None = None
    """This shares the leaf's own version counter, so it shows a last update by hand even after the leaf has died."""
    is_data_assigned = False
    """This is true if `.data` has been assigned since the leaf was last looked at, or an alias that is no longer
    followed was written to."""
    digest: ReadShare[Digest | None] | None = None
    """This is a hash of some of its values, which shows a write that raised no version."""
    digest_run = 0
    """This is the value of `Schedule.sampled` when the digest was taken, which numbers the runs of steps with slow
    checks. A digest from another run is out of date. It is -1 if the digest was taken before an update by hand."""
    zero_test: ReadShare[bool] | None = None
    """This is the latest test of its gradient for being all zeros."""
    zero_tested_at = -1
    """This is the number of the last backward pass before that test."""
    has_sparse_grad: bool | None = None
    """This is true if its gradient was last seen to be mostly zeros, as an embedding's is, and `None` if not known."""
    needs_digest = True
    """This is false while its updates by hand show in a version, so that no digest is needed to see them."""
    updated_at: Site | None = None
    """This is the line whose read of `.grad` led to its latest update by hand, or `None` if it has had none."""
    owner: Optimizer | None = None
    """This is the optimizer that holds it. Of several, it is the one whose list of tensors changed last."""
    is_stepped = False
    """This is true if an optimizer that holds it has begun a step, even one that found no gradient on it."""
    is_settled = False
    """This is true once it has been seen to train, or has no optimizer and has been measured after the first updates.
    `probes/weights.py` then measures it less often."""
    is_captured = False
    """This is true if its gradient is written in a way that no version shows: by a device graph, or through shared
    memory."""
    module: Any = NO_MODULE
    """This is a weak proxy of the module that holds it."""
    member: tuple[str, str] | None = None
    """This is the class of the module that registered it, and its attribute there."""
    family: Any = None
    """This is the `Family` (see `naming/names.py`) of its module: the outermost module with all its submodules."""
    paths: Sequence[Path] = ()
    """This holds the variables that refer to it, unless a module has registered it."""
    thread: threading.Thread | None = None
    """This is the thread that trains it."""
    is_shared = False
    """This is true if several threads have trained it at once, after which it is not checked."""

    def __init__(self, ref: KeyedRef, leaf: Leaf) -> None:
        self.ref = ref
        self.leaf = leaf

    def has_written_alias(self) -> bool:
        """Return whether the version of any alias in `alias_versions` has risen."""
        return any(private.version(counter) != version for counter, version in self.alias_versions)

    @property
    def is_within_reach(self) -> bool:
        """Return whether this thread may look at the leaf, which none may once it `is_shared`.

        PyTorch frees a gradient without the GIL, so reading one that another thread trains can crash the process.
        Inside a backward pass any thread may, since hooks run on autograd's own threads.
        """
        thread = self.thread
        is_ours = thread is None or thread.ident == threading.get_ident() or not thread.is_alive()
        return not self.is_shared and (is_ours or private.is_in_backward())


class LeafGroup(Struct, frozen=True):
    """This holds some leaves' records and their tensors, in the same order. It keeps the tensors alive, so it is kept
    no longer than one hook or backward pass."""

    tracked: list[TrackedLeaf]
    tensors: list[Tensor]

    def where(self, flags: Iterable[object]) -> LeafGroup:
        """Return the members whose flag is true."""
        chosen = list(flags)
        return LeafGroup(list(compress(self.tracked, chosen)), list(compress(self.tensors, chosen)))

    def items(self) -> Iterable[tuple[TrackedLeaf, Tensor]]:
        return zip(self.tracked, self.tensors)


grad_state_of, version_of, status_of, _leaf_of = map(attrgetter, ("grad_state", "version", "status", "leaf"))


def leaves_of(tracked: Iterable[TrackedLeaf]) -> Leaves:
    return tuple(map(_leaf_of, tracked))


def grad_states(grads: Sequence[Tensor | None]) -> list[GradState]:
    """Return the state of each gradient, with the very object `NO_GRAD` for each `None`."""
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
    """Set an attribute of each record to the value at the same index."""
    _exhaust(map(setattr, tracked, repeat(name), values))


def set_all(tracked: Iterable[TrackedLeaf], name: str, value: object) -> None:
    """Set an attribute of all the records to one value."""
    _exhaust(map(setattr, tracked, repeat(name), repeat(value)))

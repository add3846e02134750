"""These are the events that the observer sends to the ledger and the rules, as plain data.

Most are about many *leaves* at once. A leaf stands for a tensor to which backward gives a `.grad`, a *pass* is one
outermost `backward()`, and a *site* is a line of the user's program. The events about graphs, traces, schedules and
loads have modules of their own.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from msgspec import Struct

from gradwatch.model.subjects import Leaf, Leaves, NonfiniteOrigin, Optimizer, Site

Event = object
"""An event is an instance of one of the classes below, or of an event class in a neighbouring module."""
PassNumber = int
"""Backward passes are numbered from 1."""
Digest = int
"""This is a hash of a sample of a tensor's elements."""
Sample = list[float]
"""A sample is a list of evenly spaced elements of a tensor."""

_NOTHING: Mapping[Any, Any] = MappingProxyType({})

# Events that are sent every time that they happen. The ledger records them. A `Struct` is built without a call
# of Python code, unlike a named tuple.


class LeavesFound(Struct, frozen=True):
    """A backward pass or an optimizer has reached these leaves for the first time."""

    leaves: Leaves


class LeavesDied(Struct, frozen=True):
    """These leaves' tensors have been freed."""

    leaves: Leaves


class OptimizerChanged(Struct, frozen=True):
    """These are the optimizer's leaves from now on."""

    optimizer: Optimizer
    leaves: Leaves
    repeated: Leaves = ()
    """These are the leaves that it lists more than once."""
    has_empty_group: bool = False


class OptimizerLoaded(Struct, frozen=True):
    """The optimizer is being built, or its state is being loaded."""

    optimizer: Optimizer


class OptimizerDied(Struct, frozen=True):
    optimizer: Optimizer


class BackwardBegan(Struct, frozen=True):
    """A backward pass is about to run."""

    number: PassNumber
    site: Site
    loss: float | None = None
    """This is `None` where the loss is no scalar. A scaler's factor is taken out."""
    is_scaled: bool = False
    is_evaluating: bool = False
    """This tells whether every module that it reaches is in eval mode."""
    feeds: frozenset[tuple[Optimizer | None, Optimizer | None]] = frozenset()
    """This holds the pairs (a, b) where the forward pass fed something made from a's leaves into b's. `None` is no
    optimizer."""
    batch_from: Site | None = None
    """Where a loader has given a batch since the last pass, this is the line that iterates over that loader."""


class GradAdded(Struct, frozen=True):
    """A backward pass added to these leaves' `.grad`."""

    leaves: Leaves
    number: PassNumber
    evaluating: Leaves = ()
    """These are the leaves whose module is in eval mode."""
    unsynced: Mapping[Leaf, str] = _NOTHING
    """Replicated leaves whose gradient was not reduced, each with the reason."""


class GradRead(Struct, frozen=True):
    """The program used `.grad`."""

    leaves: Leaves
    site: Site


class GradInspected(Struct, frozen=True):
    """PyTorch used `.grad` on the program's behalf, as in clipping or unscaling."""

    leaves: Leaves


class GradEscaped(Struct, frozen=True):
    """The program may have got the gradient of these leaves, or of this pass, without reading `.grad`, as through a
    hook or `autograd.grad`.

    It is also sent where the gradient cannot be followed: for a pass that raised or ran in compiled code, and for
    leaves that several threads train.
    """

    leaves: Leaves = ()
    number: PassNumber = 0


class GradCleared(Struct, frozen=True):
    """`.grad` was set to `None`, or with `to_none=False` to zeros."""

    leaves: Leaves
    site: Site
    to_none: bool = True
    by_zero_grad: bool = False


class GradWritten(Struct, frozen=True):
    """`.grad` got values, other than the zeros of a clear, from something that is not a backward pass."""

    leaves: Leaves
    site: Site
    replaces: bool = False


class GradFound(Struct, frozen=True):
    """`.grad` holds something from before the watch."""

    leaves: Leaves


class GradUnscaled(Struct, frozen=True):
    """A `GradScaler` has taken its factor out of these gradients."""

    leaves: Leaves


class GradClipped(Struct, frozen=True):
    """The gradients were clipped. Unless the result is thrown away, this counts as `GradInspected` too."""

    leaves: Leaves
    site: Site
    limit: float | None
    is_by_norm: bool = False
    is_thrown_away: bool = False
    """This is an out-of-place clamp whose result nothing keeps."""
    norm: float | None = None
    """This is the norm that the clip measured. It is set only together with `scale`."""
    scale: float | None = None
    """This is the `GradScaler`'s factor, where it may still be in the gradients."""
    tensor_count: int = 1
    """It was given this many tensors, tracked or not."""
    size: float | None = None
    """This holds what it compares with its limit: the norm, or on request the largest element."""


class WeightsMoved(Struct, frozen=True):
    """The leaves were written to outside any optimizer's step, or with `by_compiled_step` presumably by a step that
    `torch.compile` ran without its hooks."""

    leaves: Leaves
    is_reset: bool = False
    """This tells whether a sampled step found them back at their first values."""
    by_compiled_step: bool = False


class Step(Struct, frozen=True):
    """An optimizer applies the `.grad` of `leaves`, and passes over `skipped`, which have none."""

    optimizer: Optimizer
    site: Site
    leaves: Leaves
    skipped: Leaves = ()
    frozen: Leaves = ()
    is_repeat: bool = False
    """This is a further round of a step that runs its closure several times."""
    lr: float | None = None
    """This is the highest of its groups' learning rates; `None` where it has none, or one lives on an accelerator."""
    lowest_lr: float | None = None
    norm: float | None = None
    """This is the joint norm of all the gradients."""
    unclipped: float | None = None
    """This is that norm before any clip."""
    is_clipped: bool | None = None
    """This tells whether a clip shrank the gradient; `None` where none ran."""
    squares: Sequence[float | None] | None = None
    """This holds the parts of the squared norm. Where they came from a device, there is one for each leaf."""


class NormMeasured(Struct, frozen=True):
    """The program reads the gradient of this pass for an update by hand. This is its norm before any clip."""

    number: PassNumber
    norm: float
    is_clipped: bool | None


class Moment(Struct, eq=False):
    """A moment is sent like an event, and the ledger fills it in when its turn comes. So the observer can mark a point
    in time before the ledger has worked out which step that is."""

    step: int = 0
    """This is the step that the latest pass or update belongs to."""
    next_step: int = 0
    """This is the step that a pass which began here would belong to."""
    updates: int = 0


class NonfiniteUpdate(Struct, frozen=True):
    """An update applies, or has applied, a gradient that is not finite."""

    leaves: Leaves
    site: Site
    step: int
    backward: Site
    origin: NonfiniteOrigin | None = None
    share: float | None = None
    """This is the share of the update's elements, or `None` where the gradient was gone before it could be measured."""


class UpdatePrevented(Struct, frozen=True):
    """A strict watch has raised, so the update of the last `NonfiniteUpdate` was never made."""


class Resumed(Struct, frozen=True):
    """Observation starts again after a pause or an interruption. Nothing is to be blamed on what came before."""

    leaves: Leaves
    """These are all the living leaves. An interruption can fall halfway through recording an event, and this is what is
    true now."""

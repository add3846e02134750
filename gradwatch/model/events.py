"""These events report what a training loop does with its gradients: backward passes, reads, clears and updates.

The observer's `observe/tracking/` sends one each time that the thing happens, in program order. The ledger receives
them all, and keeps from them a history of every tensor's `.grad`. The rules mostly read that history, and subscribe to
few of these events themselves. Events that only some checks need are in the neighbouring modules.

A *leaf* stands for a tensor to which backward gives a `.grad`, a *pass* is one outermost `backward()`, and a *site* is
a line of the user's program. A *sampled step* is one of the few at which the observer reads the values of weights.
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

# The events are `Struct`s because, unlike a named tuple, a `Struct` is built without a call of Python code.


class LeavesFound(Struct, frozen=True):
    """A backward pass or an optimizer has reached these leaves for the first time."""

    leaves: Leaves


class LeavesDied(Struct, frozen=True):
    """These leaves' tensors have been freed, so the ledger and the rules can drop what they keep for each."""

    leaves: Leaves


class OptimizerChanged(Struct, frozen=True):
    """An optimizer was seen for the first time, or its groups have changed. `leaves` are all that it holds now."""

    optimizer: Optimizer
    leaves: Leaves
    repeated: Leaves = ()
    """These are the leaves that it lists more than once."""
    has_empty_group: bool = False
    """This tells whether a parameter group holds no tensor, as when it was given an exhausted generator."""


class OptimizerLoaded(Struct, frozen=True):
    """The optimizer is being built, or its state is being loaded.

    The ledger counts these, so that `lost-update` can tell a deliberate restart from weights that are reset by mistake.
    """

    optimizer: Optimizer


class OptimizerDied(Struct, frozen=True):
    """The optimizer has been freed."""

    optimizer: Optimizer


class BackwardBegan(Struct, frozen=True):
    """A backward pass is about to run. `GradAdded` follows with the leaves that it has reached."""

    number: PassNumber
    site: Site
    loss: float | None = None
    """This is the loss without any `GradScaler`'s factor, or `None` where it is not a scalar or could not be read."""
    is_scaled: bool = False
    """This tells whether a `GradScaler` has multiplied the loss."""
    is_evaluating: bool = False
    """This tells whether every module that it reaches is in eval mode."""
    feeds: frozenset[tuple[Optimizer | None, Optimizer | None]] = frozenset()
    """This holds the pairs (a, b) where the forward pass fed a result of a's parameters into a layer of b's, as a
    generator feeds its discriminator. `None` stands for the leaves in no optimizer. `leaked-grad` learns from it that a
    gradient only passes through b on its way to a."""
    batch_from: Site | None = None
    """This is the line that iterates over a `DataLoader`, or `None` if none has yielded a batch since the last pass."""


class GradAdded(Struct, frozen=True):
    """The backward pass `number` has added to these leaves' `.grad`. One pass may be reported in several parts."""

    leaves: Leaves
    number: PassNumber
    evaluating: Leaves = ()
    """These are the leaves whose module is in eval mode."""
    unsynced: Mapping[Leaf, str] = _NOTHING
    """These are the leaves whose gradient `DistributedDataParallel` did not average, each with the reason."""


class GradRead(Struct, frozen=True):
    """The program's own code has used `.grad`, perhaps for logging or for an update by hand."""

    leaves: Leaves
    site: Site


class GradInspected(Struct, frozen=True):
    """PyTorch's own code has fetched `.grad` without applying it, as in a clip or a step that a `GradScaler` skips.

    To clear such a gradient afterwards does not count as discarding it.
    """

    leaves: Leaves


class GradEscaped(Struct, frozen=True):
    """The program may have got the gradient of these leaves, or of this pass, without reading `.grad`, as through a
    hook or `autograd.grad`.

    It is also sent where the gradient cannot be followed: for a pass that raised or ran in compiled code, and for
    leaves that several threads train.

    The ledger then assumes that the gradient was used, so that no rule reports it as lost.
    """

    leaves: Leaves = ()
    number: PassNumber = 0
    """This is the pass, or 0 where the event is only about `leaves`."""


class GradCleared(Struct, frozen=True):
    """`.grad` was set to `None`, or with `to_none=False` to zeros."""

    leaves: Leaves
    site: Site
    to_none: bool = True
    by_zero_grad: bool = False
    """This tells whether a `zero_grad()` did it, and not an assignment or a `zero_()` of the program's own."""


class GradWritten(Struct, frozen=True):
    """`.grad` got values, other than the zeros of a clear, from something that is not a backward pass."""

    leaves: Leaves
    site: Site
    """This is `NOWHERE` where only the result of the write was seen."""
    replaces: bool = False
    """This is true if the old values are gone, as after `p.grad = x`, and false if they may count, as after `mul_`."""


class GradFound(Struct, frozen=True):
    """These leaves already had a `.grad` when they were first seen, so no observed pass accounts for it."""

    leaves: Leaves


class GradUnscaled(Struct, frozen=True):
    """A `GradScaler` divides these gradients by its scale factor."""

    leaves: Leaves


class GradClipped(Struct, frozen=True):
    """The program clips these gradients. The ledger passes that on to `misplaced-clip` and `scaled-grad`.

    Unless the result is thrown away, this counts as `GradInspected` too.
    """

    leaves: Leaves
    site: Site
    limit: float | None
    """This is the maximum norm or value, or `None` where it is not known."""
    is_by_norm: bool = False
    is_thrown_away: bool = False
    """This marks an out-of-place clamp whose result nothing keeps, so that `.grad` is unchanged."""
    norm: float | None = None
    """This is the norm that the clip measured. It is set only together with `scale`."""
    scale: float | None = None
    """This is the `GradScaler`'s factor, where it may still be in the gradients."""
    tensor_count: int = 1
    """The clip was given this many tensors, tracked or not. It is 0 for an exhausted generator."""
    size: float | None = None
    """This is what the clip compares with its limit: the norm, or for a clip by value the largest element. That element
    is read only while a rule asks for values, and is otherwise `None`."""


class WeightsMoved(Struct, frozen=True):
    """The leaves' values were changed outside any observed `optimizer.step()`.

    The ledger decides whether that was an update by hand, such as `w -= lr * w.grad`, or only a perturbation.
    """

    leaves: Leaves
    is_reset: bool = False
    """This tells whether a sampled step found them back at their initial values."""
    by_compiled_step: bool = False
    """This tells whether the writer was presumably a step that `torch.compile` ran without its hooks."""


class Step(Struct, frozen=True):
    """An `optimizer.step()` applies the `.grad` of `leaves`, and passes over `skipped`, whose `.grad` is `None`."""

    optimizer: Optimizer
    site: Site
    leaves: Leaves
    skipped: Leaves = ()
    frozen: Leaves = ()
    """These of the optimizer's leaves have `requires_grad` off. They may still have a `.grad`, and be among
    `leaves`."""
    is_repeat: bool = False
    """This marks a further round of a step that runs its closure several times, as LBFGS does."""
    lr: float | None = None
    """This is the highest of its groups' learning rates; `None` where it has none, or one lives on an accelerator."""
    lowest_lr: float | None = None
    norm: float | None = None
    """This is the joint norm of all the gradients, or `None` where it was not measured."""
    unclipped: float | None = None
    """This is that norm before any clip."""
    is_clipped: bool | None = None
    """This tells whether a clip shrank the gradient; `None` where none ran."""
    squares: Sequence[float | None] | None = None
    """This holds the parts of the squared norm. Where they came from a device, there is one for each leaf."""


class NormMeasured(Struct, frozen=True):
    """The program reads the gradient of the pass `number` for an update by hand, and this is its norm before any clip.

    It takes the place of `Step`'s figures in the curve of gradient norms and in the search for spikes.
    """

    number: PassNumber
    norm: float
    is_clipped: bool | None


class Moment(Struct, eq=False):
    """This marks a point in the run, so that the observer can later say at which step something happened.

    Only the ledger numbers the steps, and events may wait in a queue before they reach it. So the observer sends an
    empty `Moment` like an event and keeps it, and the ledger fills in the fields when it receives it.
    """

    step: int = 0
    """This is the step that the latest pass or update belongs to."""
    next_step: int = 0
    """This is the step that a pass which began here would belong to."""
    updates: int = 0
    """This counts the updates of all models up to this point."""


class NonfiniteUpdate(Struct, frozen=True):
    """An update applies, or has applied, a gradient that is not finite."""

    leaves: Leaves
    site: Site
    step: int
    backward: Site
    origin: NonfiniteOrigin | None = None
    share: float | None = None
    """This is the share of the update's elements, or `None` where the gradient was gone before it could be measured."""
    is_repeat: bool = False
    """This marks a model's first such event when it is sent again, because the line of its `origin` has been found."""


class UpdatePrevented(Struct, frozen=True):
    """A watch with `strict=True` has raised before the update of the last `NonfiniteUpdate` was made, so the ledger
    takes back its marks on those leaves."""


class Resumed(Struct, frozen=True):
    """Observation starts again after `gradwatch.paused()` or an interruption such as Ctrl-C.

    The ledger forgets what each `.grad` held, so that nothing is blamed on what it did not see.
    """

    leaves: Leaves
    """These are all the living leaves. The ledger rebuilds its tables from them, since an interruption may have left an
    event half recorded."""

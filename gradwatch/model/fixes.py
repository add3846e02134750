"""This module lists the kinds of repair that a rule can ask for. `gradwatch.fixes` has one function for each, which
makes the edit in the source.

A site that is `None`, or has no line, is not known. If the edit needs that site, there is no patch.
"""

from __future__ import annotations

from dataclasses import dataclass

from gradwatch.model.subjects import Site


@dataclass(frozen=True)
class Fix:
    at: Site | None
    """This is the statement that each subclass calls "this"."""


@dataclass(frozen=True)
class AddClear(Fix):
    """Clear the optimizer's gradients before this backward pass, or widen a clear that misses some of them."""

    update: Site
    previous_update: Site
    partial_clear: Site | None = None
    other_updates: tuple[Site, ...] = ()
    """This holds the steps of further optimizers that applied a stale gradient from this backward pass."""


@dataclass(frozen=True)
class ClearByHand(Fix):
    """Clear the gradients of a hand-written update before this backward pass, or else after the update."""

    update: Site


@dataclass(frozen=True)
class ClearBetweenReads(Fix):
    """Clear the gradients that the program reads before this backward pass."""

    first_read: Site | None
    read: Site


@dataclass(frozen=True)
class ClearAfterLeak(Fix):
    """Clear before this backward pass what an earlier pass, meant for something else, has left."""

    update: Site


@dataclass(frozen=True)
class LimitBackward(Fix):
    """Give this backward pass `inputs=`, the parameters of the named optimizer."""

    optimizer: str


class ClearToNone(Fix):
    """Make this clear leave `None` instead of zeros."""


@dataclass(frozen=True)
class MoveClear(Fix):
    """Take this clear out from between the backward pass and the update."""

    backward: Site
    update: Site | None


class AddToGrad(Fix):
    """Turn this assignment to `.grad` into `+=`."""


class ListOnce(Fix):
    """Remove the repeats from the parameters of the optimizer that this statement makes."""


@dataclass(frozen=True)
class RemoveSecondStep(Fix):
    """Keep only one of this step and the first."""

    first: Site


@dataclass(frozen=True)
class AddStep(Fix):
    """Step the named optimizer after this backward pass."""

    optimizer: str


@dataclass(frozen=True)
class UpdateInPlace(Fix):
    """Make this assignment, and the others, change the leaf instead of replacing it."""

    others: tuple[Site, ...] = ()
    is_in_optimizer: bool = False


class MakeLeafLast(Fix):
    """Make the result of this operation the leaf."""


class RenameFlag(Fix):
    """Spell the attribute that this statement sets `requires_grad`."""


class CallRequiresGrad(Fix):
    """Turn this assignment of a flag into a call of `requires_grad_`."""


@dataclass(frozen=True)
class RebuildOptimizer(Fix):
    """Make this optimizer after the model's new tensors, and from them."""

    made_at: Site | None
    is_replacement: bool
    """This tells whether `made_at` put the tensors into an existing model, rather than building a new one."""


@dataclass(frozen=True)
class AddToOptimizer(Fix):
    """Give the tensor that this statement makes to the optimizer."""

    optimizer: Site | None


class MakeParameter(AddToOptimizer):
    """Wrap the tensor that this statement makes in `nn.Parameter`."""


@dataclass(frozen=True)
class RegisterContainer(AddToOptimizer):
    """Wrap the named list or dict, whose member this statement makes, in `kind`, such as `ModuleList`."""

    container: str
    kind: str


@dataclass(frozen=True)
class RemoveCut(Fix):
    """Keep the graph that `operation`, such as `detach`, cuts in this statement."""

    operation: str


class RemoveNoGrad(Fix):
    """Run the body of this `with torch.no_grad()` without it."""


@dataclass(frozen=True)
class AddUnscale(Fix):
    """Unscale the gradients before this clip."""

    backward: Site


@dataclass(frozen=True)
class StepThroughScaler(Fix):
    """Turn this `optimizer.step()` into `scaler.step(optimizer)`."""

    backward: Site


@dataclass(frozen=True)
class MoveClip(Fix):
    """Move this clip between the backward pass and the update."""

    backward: Site | None
    update: Site


class ClipInPlace(Fix):
    """Give this `clamp` its underscore."""


class KeepParameters(Fix):
    """Make a list of the spent iterator that this clip is given."""


@dataclass(frozen=True)
class DetachState(Fix):
    """Detach the state that this statement makes, before the next step's backward pass reaches it."""

    backward: Site


@dataclass(frozen=True)
class ShareGraph(Fix):
    """Make this backward pass leave the graph that the second one needs, or join the two."""

    second: Site


class AddNoGrad(Fix):
    """Put this change of a leaf under `torch.no_grad()`."""


@dataclass(frozen=True)
class ComputeAfterStep(Fix):
    """Compute this loss after the step that changes what its backward pass needs."""

    step: Site
    backward: Site


@dataclass(frozen=True)
class MakeOutOfPlace(Fix):
    """Make a new tensor in this statement. Where it is not known, the one that saved the tensor is tried."""

    saved: Site


class DetachKept(Fix):
    """Detach the tensor that this statement keeps."""


@dataclass(frozen=True)
class ClipOnce(Fix):
    """Run this clip only when the update follows, and not after each micro-batch."""

    update: Site


@dataclass(frozen=True)
class RenameOption(Fix):
    """Give the key `name`, in this statement's parameter groups, the name of the real option."""

    name: str
    option: str


@dataclass(frozen=True)
class SetInGroups(Fix):
    """Turn this assignment to an optimizer's attribute into one to each of its groups."""

    option: str


class RestoreTrainMode(Fix):
    """Go back to train mode after the gradient-free pass that this `eval()` is for."""


@dataclass(frozen=True)
class BackwardAfterSum(Fix):
    """Move this backward pass below the statement that adds a term to its loss."""

    added: Site


class StepEachEpoch(Fix):
    """Move this step of a scheduler out of the loop over the batches."""


class StepOnZeroRemainder(Fix):
    """Add `== 0` to the test, such as `if step % 4`, that guards this optimizer's step."""


@dataclass(frozen=True)
class MatchShapes(Fix):
    """Give `method`, such as `.squeeze(1)`, to one argument of the loss that this statement calls."""

    argument: int
    method: str


@dataclass(frozen=True)
class RemoveActivation(Fix):
    """Take this statement's `softmax` or `sigmoid` away, if nothing but the loss gets its result."""

    function: str
    loss: Site


@dataclass(frozen=True)
class TakeLogSoftmax(Fix):
    """Turn this statement's `softmax` into `log_softmax`, if nothing but the loss gets its result."""

    loss: Site


class UseCrossEntropy(Fix):
    """Turn this statement's `nll_loss` into `cross_entropy`."""


@dataclass(frozen=True)
class SetSoftmaxAxis(Fix):
    """Give this statement's softmax another `dim`."""

    axis: int

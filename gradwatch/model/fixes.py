"""This module lists the kinds of repair that a rule can attach to a finding, for `gradwatch fix` and `show --diff`.

Each class only names the source lines involved. `gradwatch.fixes` has one function for each, which works out the edit.
"This" in a docstring is the statement at `Fix.at`. A *clear* is `zero_grad()` or the like, an *update* is an
`optimizer.step()` or a hand-written change of the weights, and a *clip* is a call such as `clip_grad_norm_`.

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
    """This is the update that had already applied the gradient which `update` applies again."""
    partial_clear: Site | None = None
    """This is the clear that misses some gradients, if there is one."""
    other_updates: tuple[Site, ...] = ()
    """This holds the steps of further optimizers that applied a stale gradient from this backward pass."""


@dataclass(frozen=True)
class ClearByHand(Fix):
    """Clear the gradients of a hand-written update before this backward pass, or else after the update."""

    update: Site


@dataclass(frozen=True)
class ClearBetweenReads(Fix):
    """Clear the gradients before this backward pass, so that `read` does not see them added to those of
    `first_read`."""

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
    """Move this clear, which stands between the backward pass and the update and so discards the gradient."""

    backward: Site
    update: Site | None


class AddToGrad(Fix):
    """Turn this assignment to `.grad` into `+=`."""


class ListOnce(Fix):
    """Remove the repeats from the parameters of the optimizer that this statement makes."""


@dataclass(frozen=True)
class RemoveSecondStep(Fix):
    """Keep only one of this `optimizer.step()` and `first`, which apply the same gradient."""

    first: Site


@dataclass(frozen=True)
class AddStep(Fix):
    """Step the named optimizer after this backward pass."""

    optimizer: str


@dataclass(frozen=True)
class UpdateInPlace(Fix):
    """Make this assignment, and those at `others`, change the leaf in place instead of replacing it."""

    others: tuple[Site, ...] = ()
    is_in_optimizer: bool = False
    """This tells whether an optimizer holds the old tensor, which rules out a repair that makes a new leaf."""


class MakeLeafLast(Fix):
    """Set `requires_grad` on the result of this operation and not on its input, so that the result is the leaf."""


class RenameFlag(Fix):
    """Correct the name of the attribute that this statement sets, such as `require_grad`, to `requires_grad`."""


class CallRequiresGrad(Fix):
    """Turn this assignment of a flag into a call of `requires_grad_`."""


@dataclass(frozen=True)
class RebuildOptimizer(Fix):
    """Construct this optimizer after the line `made_at` has made the model's new tensors, and from those tensors."""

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
    """Turn this `clamp` of a gradient into `clamp_`."""


class KeepParameters(Fix):
    """Turn the exhausted iterator of parameters that this clip is given into a list."""


@dataclass(frozen=True)
class DetachState(Fix):
    """Detach the state that this statement makes, before the next step's backward pass reaches it."""

    backward: Site


@dataclass(frozen=True)
class ShareGraph(Fix):
    """Make this backward pass retain the graph that the pass at `second` needs, or join the two passes."""

    second: Site


class AddNoGrad(Fix):
    """Put this change of a leaf under `torch.no_grad()`."""


@dataclass(frozen=True)
class ComputeAfterStep(Fix):
    """Move the computation of this loss below `step`, which changes weights that the pass at `backward` needs."""

    step: Site
    backward: Site


@dataclass(frozen=True)
class MakeOutOfPlace(Fix):
    """Make this in-place operation return a new tensor. If its line is not known, try the line that saved the
    tensor."""

    saved: Site


class DetachKept(Fix):
    """Detach the tensor that this statement stores, so that it does not keep its graph alive."""


@dataclass(frozen=True)
class ClipOnce(Fix):
    """Run this clip only when the update follows, and not after each micro-batch."""

    update: Site


@dataclass(frozen=True)
class RenameOption(Fix):
    """Rename the key `name`, in this statement's parameter groups, to the optimizer's real option `option`."""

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
    """Append `method`, such as `.squeeze(1)`, to the argument with this index in this statement's call of a loss."""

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

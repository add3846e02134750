"""These events describe what surrounds an update: train and eval mode, buffers, casts to float16, unused losses and an
optimizer's options.

They come from *probes*, the parts of the observer in `observe/probes/` that make occasional checks. Each event names
the one rule that receives it, and the other classes are parts of events. A *pass* is one `backward()`, a *leaf* stands
for a tensor that gets a `.grad`, and a *site* is a line of the user's program.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gradwatch.model.events import PassNumber
from gradwatch.model.subjects import Leaves, Optimizer, Site

OptionValues = Mapping[str, object]
"""Each name has its number or its tuple of numbers, or `None` where its value is anything else."""


class NextForward(NamedTuple):
    """This describes the first forward pass after a call of `eval()`, which shows what the mode was set for.

    If no backward pass goes through it, `eval()` was probably meant for validation, and a `train()` is missing.
    """

    is_in_train_mode: bool = False
    """This tells whether the module that was called is in train mode, so that only a part of it is not."""
    is_grad_enabled: bool = True
    nodes_before_training: int = 0
    """This many autograd nodes were made from its start to the first node that the next `backward()` went through.
    Where they are many for its `leaf_count`, a whole forward pass went unused."""
    leaf_count: int = 0
    """That backward pass reached this many leaves."""


class EvalMode(NamedTuple):
    """This is a module that a backward pass reaches in eval mode."""

    leaves: Leaves
    """These are the module's tensors that the pass reaches."""
    module: str
    site: Site
    """This is the call that changed its mode."""
    latest_site: Site
    """This is the latest call of `eval()` on it, which may have found it in eval mode already."""
    layers: tuple[str, ...]
    """These are the class names of its layers that behave differently in eval mode, such as `Dropout`. Layers before
    the first one whose parameters the pass reaches are left out."""
    next_forwards: tuple[NextForward | None, NextForward | None]
    """These describe the forward passes that followed the calls at `site` and at `latest_site`, if they were seen."""
    forwards_since: frozenset[NextForward]
    """`latest_site` may change while the module stays in eval mode. These describe the forward passes that followed
    each line that a check has found there."""
    rounds: int
    """The line `site` has run this often, counting at most once between two backward passes. If `latest_site` is
    another line, its count plus one is taken where that is higher. More than one round suggests a loop."""
    has_trained: bool
    """This tells whether the program had chosen train mode for it, or had updated it in that mode."""
    is_repeated: bool
    """This tells whether another line has called `eval()` again before any forward pass ran."""


class EvalModesChecked(NamedTuple):
    """These are the modules on which the program has called `eval()`, and that the latest pass reaches in that mode.

    `wrong-mode` receives it. Each such event replaces the one before.
    """

    modes: tuple[EvalMode, ...]


class BatchesCounted(NamedTuple):
    """A probe has read `num_batches_tracked` of a BatchNorm layer that took in extra batches.

    The probe follows only one layer, so the event names none. `wrong-mode` learns from it whether the program has reset
    the running statistics since.
    """

    forgotten: int
    """This is the counter's `_version` minus its value. A forward pass adds one to both, so the difference grows only
    when the counter is reset or loaded."""


class BrokenBuffer(NamedTuple):
    """This is a module's buffer that has turned NaN or infinite."""

    name: str
    share: float
    """This share of its elements is not finite."""
    forward: Site
    """This is the line that calls its module, or that of `backward()` where no trace shows the call."""
    is_inferred: bool
    """This tells whether `forward` was taken from the trace of a pass with a graph like this one."""
    backward: Site
    """This is the latest pass through its model at which the buffers were checked."""
    leaves: Leaves
    """These are the model's leaves in that pass."""
    serial: int
    """This number stands for the buffer in `BuffersRead`."""
    bad_loss_step: int | None
    """If it was found right after a loss of its model that was not finite, it is taken to have broken at this step."""
    is_statistic: bool
    """This tells whether it is a running mean or variance."""
    has_nan: bool
    is_rewritten: bool = False
    """This tells whether the program has written to it since, and left it broken."""
    was_mended: bool = False
    """This tells whether it has been broken before, and then finite again."""


class BuffersRead(NamedTuple):
    """A probe has read the buffers of the model with these leaves. `nonfinite-buffer` dates a broken buffer by this."""

    leaves: Leaves
    is_finite: dict[int, bool]
    """The keys are the buffers' serial numbers."""
    is_at_end: bool
    """This is true if observation is ending, so that no further step may come."""


class BuffersChecked(NamedTuple):
    """A probe has tested the buffers of the modules in training, for `nonfinite-buffer`."""

    broken: tuple[BrokenBuffer, ...]
    """These are all the checked buffers that are not finite now, except those that are taken for masks."""


class Underflow(NamedTuple):
    """A backward pass cast a gradient to float16, in which its smallest elements became zero.

    `underflowed-grad` receives it. An event with no `leaves` says that the pass lost nothing.
    """

    leaves: Leaves
    """These leaves get their gradient through that cast."""
    share: float
    """The lost elements made up this share of the gradient's magnitude."""
    typical: float
    """This is the mean size of the elements that were not zero."""
    cast: Site
    backward: Site


class NodesUnreached(NamedTuple):
    """The forward pass may have made graph nodes that the pass `number` does not go through, such as a forgotten loss.

    The probe therefore traces the scalars of the next passes, and this tells `unused-loss` to expect that trace.
    """

    backward: Site
    number: PassNumber
    passes: int
    """At least this many passes are to be traced."""
    follows_another: bool
    """This is true if an earlier model of this `backward()` line gave no cause for a trace."""


class GraphGrew(NamedTuple):
    """This `backward()` line has a larger graph than when its scalars were traced, so its loss may have gained a
    term. `unused-loss` then withdraws its findings about that line."""

    backward: Site


class OptionsChecked(NamedTuple):
    """These are the numbers that an optimizer holds, at its first step or some time later.

    `ignored-option` looks among them for a setting that the optimizer never reads, such as a misspelt key in a group.
    """

    optimizer: Optimizer
    defaults: OptionValues
    groups: Sequence[OptionValues]
    attributes: OptionValues
    """These are the optimizer object's own attributes, as set by `optimizer.lr = 0.1`."""
    names_in_code: frozenset[str]
    """These attribute names and strings occur in the code of its class, outside PyTorch's own, so it may read them."""
    files: tuple[str, ...]
    """These are the user's source files, in which the rule looks for the lines that set or read an option."""
    is_at_end: bool
    """This is true if observation is ending, so that no further step may come."""

"""These events come from probes that look at what surrounds an update: train and eval mode, buffers, casts to float16,
unused losses and an optimizer's options. Only the rules hear them, and the ledger's counts do not change."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gradwatch.model.events import PassNumber
from gradwatch.model.subjects import Leaves, Optimizer, Site

OptionValues = Mapping[str, object]
"""Each name has its number or its tuple of numbers, or `None` where its value is anything else."""


class NextForward(NamedTuple):
    """This describes the first forward pass after a call of `eval()`, which shows what the mode was set for."""

    is_in_train_mode: bool = False
    """This tells whether the module that was called is in train mode, so that only a part of it is not."""
    is_grad_enabled: bool = True
    nodes_before_training: int = 0
    """This many autograd nodes were made from its start to the first node that the next `backward()` went through."""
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
    """These describe what followed each line that has been the latest to call `eval()` since the change."""
    rounds: int
    """Those lines have run this often, counting once between two backward passes."""
    has_trained: bool
    """This tells whether the program had chosen train mode for it, or had updated it in that mode."""
    is_repeated: bool
    """This tells whether another line has called `eval()` again before any forward pass ran."""


class EvalModesChecked(NamedTuple):
    """These are the modules on which the program has called `eval()`, and that the latest pass reaches in that mode.
    The event replaces the last of its kind."""

    modes: tuple[EvalMode, ...]


class BatchesCounted(NamedTuple):
    """A probe has read `num_batches_tracked` of a BatchNorm layer that was seen to take in batches outside training.

    The rule `wrong-mode` learns from it whether the program has reset the running statistics since.
    """

    forgotten: int
    """This is the counter's `_version` minus its value. A forward pass adds one to both, and a reset widens the gap."""


class BrokenBuffer(NamedTuple):
    """This is a buffer that has turned NaN or infinite. `forward` is the line that calls its module, or that of
    `backward()` where no trace shows it."""

    name: str
    share: float
    """This share of its elements is not finite."""
    forward: Site
    is_inferred: bool
    """This tells whether `forward` was taken from the trace of a pass with a graph like this one."""
    backward: Site
    leaves: Leaves
    """These are the leaves of that pass."""
    step: int
    last_ok_step: int | None
    """This is the last step at which it was seen to be finite, or `None` if the pass that broke it was seen."""
    is_statistic: bool
    """This tells whether it is a running mean or variance."""
    has_nan: bool
    is_rewritten: bool = False
    """This tells whether the program has written to it since, and left it broken."""
    was_mended: bool = False
    """This tells whether it has been broken before, and then finite again."""


class BuffersChecked(NamedTuple):
    broken: tuple[BrokenBuffer, ...]
    """These are all the checked buffers that are not finite now, except those that are taken for masks."""


class Underflow(NamedTuple):
    """A backward pass cast a gradient to float16, in which its smallest elements became zero.

    `share` is their part of the gradient's magnitude. An event with no `leaves` says that the pass lost nothing.
    """

    leaves: Leaves
    share: float
    typical: float
    """This is the mean size of the elements that were not zero."""
    cast: Site
    backward: Site


class NodesUnreached(NamedTuple):
    """The user's lines may have made graph nodes that this pass does not go through, so the scalars of the next are
    traced."""

    backward: Site
    number: PassNumber
    passes: int
    """This many passes are to be traced."""


class GraphGrew(NamedTuple):
    """This `backward()` line has a larger graph than when its scalars were traced, so its loss may have gained a
    term. `unused-loss` then withdraws its findings about that line."""

    backward: Site


class OptionsChecked(NamedTuple):
    """These are the numbers that an optimizer holds, some time after its first step."""

    optimizer: Optimizer
    defaults: OptionValues
    groups: Sequence[OptionValues]
    attributes: OptionValues
    names_in_code: frozenset[str]
    """These are the attributes and strings that its class names, outside PyTorch's own code."""
    files: tuple[str, ...]
    """These are the user's source files."""

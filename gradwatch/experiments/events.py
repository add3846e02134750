"""This module defines the measurements that the experiments of `gradwatch check` pass to their rules, as plain data.

`experiments/observe/` sends them, and `experiments/rules/` judges them. Most come from an extra backward pass that
starts at a few chosen predictions, and sees which inputs its gradient reaches. That is read at the *first layers*,
which take the data itself. A `PassGraph` is a copy of a backward pass's autograd graph, and an `Op` is one of its
nodes. A *site* is a line of the user's program. A *dry run* is a short run of the program by `gradwatch check`, in
which what the program computes is thrown away.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from gradwatch.model.graph import Op, PassGraph, Size
from gradwatch.model.subjects import Site

LEAKED_LABEL = "leaked-label"
MIXED_SAMPLES = "mixed-samples"
UNUSED_SAMPLES = "unused-samples"
WRONG_BACKWARD = "wrong-backward"
ON_THE_GRAPH = (LEAKED_LABEL, MIXED_SAMPLES, UNUSED_SAMPLES)
"""These experiments make extra backward passes through the program's own graph. Each has the name of its rule."""

TESTED_PASSES = (1, 3, 8)
"""These passes of each `backward()` line are tested. In the first, a layer that starts at zero may hide a fault."""
NEEDS_DRY_RUN = "it would run the program's own code again, which only `gradwatch check` can do safely"
"""This is the reason for a skip that the end of a dry run, or a second one, may yet replace with a result."""


class Rerun(enum.Enum):
    """This says when an experiment may run the program's own code again: a custom Function, or a checkpointed block.

    Such code may have effects that last, which would change the rest of the run.
    """

    NEVER = enum.auto()
    """The program goes on after the watch and its results are kept, so those experiments are skipped."""
    AFTER_THE_END = enum.auto()
    """This is a dry run whose output is shown. They wait until it has ended, and use the graph of the pass at which it
    was stopped."""
    AT_ONCE = enum.auto()
    """This is a second dry run, made for those experiments alone, so they need not wait."""


class NotRun(NamedTuple):
    """An experiment was skipped at a line, for the reason given."""

    experiment: str
    site: Site
    reason: str


class Crossing(NamedTuple):
    """Here the gradient crosses to other samples or positions: the result has none there, but an operand has."""

    op: Op
    shape: Size
    """This is the shape of the operand."""
    is_direct: bool
    """This is true if the result has the axis of samples or of time.

    If not, the crossing may lie nearer to the loss.
    """


class FutureTested(NamedTuple):
    """For `leaked-label`, the predictions at one position were differentiated with respect to the embedded input
    tokens, to see whether they use their own label."""

    graph: PassGraph
    position: int
    sequences: int
    leaking: int
    """This many of the sequences' predictions depend on the token that is their label."""
    share: float
    """This is that token's share of the gradient on its sequence, in the median over the sequences."""
    is_pooled: bool = False
    """This tells whether the dependence is gone once each sampled latent, and each vector for a whole sequence, is held
    fixed."""
    crossings: tuple[Crossing, ...] = ()
    """The one nearest the loss comes first."""


class Split(NamedTuple):
    """The predictions were read as this many `samples`, and a gradient was sent back from `seeded` of them."""

    samples: int
    seeded: int
    reached: int
    """The gradient reached the inputs of this many samples. It equals `seeded` if the samples are kept apart."""
    entry: Op
    """This is the first layer at which that was measured."""
    rows: Size
    """This holds the leading axes of its result."""
    axis: int
    """This is the one of those axes that holds the samples."""
    crossings: tuple[Crossing, ...] = ()
    """The one nearest the loss comes first. Those of statistics, and of values that all samples share, are left out."""


class SamplesTested(NamedTuple):
    """For `mixed-samples`, this shows whether the prediction for one sample depends on the inputs of the others."""

    graph: PassGraph
    splits: tuple[Split, ...]
    """The axis of the samples may be in doubt, so each reading is tried until one keeps the samples apart."""
    has_statistics: bool
    """This tells whether statistics of the batch were held fixed."""
    is_next_token: bool
    """This is true if the labels are the next tokens of an input."""
    is_per_position: bool
    """This is true if each sample has several predictions of a class, as a sequence has."""


class Rows(NamedTuple):
    """These are the rows along one axis of a first layer's result."""

    size: int
    trained: frozenset[int]
    """This holds the indexes that have a gradient."""


class RowsTested(NamedTuple):
    """For `unused-samples`, this shows which rows of the batch get any gradient from the loss."""

    graph: PassGraph
    rows: tuple[tuple[Rows, ...], ...]
    """For each first layer that got any gradient, this has the rows along each of its leading axes."""


class Derivative(NamedTuple):
    """This is the derivative at one input element: as backward claims it, and by finite differences on either side."""

    claimed: float
    left: float
    right: float


class InputTested(NamedTuple):
    """The derivatives with respect to one input of a custom Function were measured at a few of its elements."""

    position: int
    """This is its index among the arguments of `apply`, from 0."""
    derivatives: tuple[Derivative, ...]
    noise: float
    """Rounding can move a measured derivative by this much."""
    is_withheld: bool
    """This tells whether backward gave `None`."""
    is_passed_on: bool
    """This tells whether each element of its gradient is that of the output, or zero."""


class BackwardTested(NamedTuple):
    """For `wrong-backward`, a custom `autograd.Function` was run again on a copy of real inputs."""

    name: str
    site: Site
    """This is the line that applied it, and `backward` is the last line of its backward."""
    backward: Site
    step: int
    inputs: tuple[InputTested, ...]
    is_identity: bool
    """This is true if its output equals one of its inputs."""
    has_few_levels: bool
    """This tells whether its output takes far fewer values than its input, as a quantiser's does."""
    is_linear: bool
    """This tells whether the gradients that it returns scale with those that it is given."""
    keeps_zero: bool
    """This is true if it returns zero gradients when it is given zeros."""

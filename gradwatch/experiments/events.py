"""This module holds what the experiments measure. Their rules say what it means."""

from __future__ import annotations

import enum
from typing import NamedTuple

from gradwatch.model.graph import Op, PassGraph, Size
from gradwatch.model.subjects import Site

LEAKED_LABEL, MIXED_SAMPLES, UNUSED_SAMPLES = ON_THE_GRAPH = ("leaked-label", "mixed-samples", "unused-samples")
WRONG_BACKWARD = "wrong-backward"

TESTED_PASSES = (1, 3, 8)
"""These passes of each site are tested. A layer that starts at zero hides every dependence from the first."""
NEEDS_DRY_RUN = "it would run the program's own code again, which only `gradwatch check` can do safely"
"""This is the reason for a skip that the end of a dry run, or a second one, may yet replace with a result."""


class Rerun(enum.Enum):
    """When an experiment may run a custom Function or a checkpoint of the program's again, which cannot be undone."""

    NEVER = enum.auto()
    """The program goes on after the watch, and its results are kept."""
    AFTER_THE_END = enum.auto()
    """This is a dry run, whose output is shown. The pass at which it is stopped is kept until it has ended."""
    AT_ONCE = enum.auto()
    """This is a second dry run, made for those experiments alone."""


class NotRun(NamedTuple):
    experiment: str
    site: Site
    reason: str


class Crossing(NamedTuple):
    """This is an operation whose result has gradient only where it should, and whose operand has some elsewhere."""

    op: Op
    shape: Size
    """This is the shape of the operand."""
    is_direct: bool
    """This tells whether the result has the axis in question. If not, the crossing may lie in the operations above."""


class FutureTested(NamedTuple):
    """The predictions at one position were differentiated with respect to the embedded tokens."""

    graph: PassGraph
    position: int
    sequences: int
    leaking: int
    """This tells how many of the sequences' predictions depend on the token that is their label."""
    share: float
    """This is that token's part of the gradient on its sequence, in the median."""
    is_pooled: bool = False
    """This tells whether the dependence is gone once each sampled latent, and each vector for a whole sequence, is held
    fixed."""
    crossings: tuple[Crossing, ...] = ()
    """The one nearest the loss comes first."""


class Split(NamedTuple):
    """This is one way to read the predictions as samples, and what a few of those samples depend on."""

    samples: int
    seeded: int
    reached: int
    """This tells how many samples' inputs they depend on. It is `seeded` where they keep to their own."""
    entry: Op
    """This is the first layer at which that was measured."""
    rows: Size
    """This holds the leading axes of its result."""
    axis: int
    crossings: tuple[Crossing, ...] = ()
    """The one nearest the loss comes first. Those of statistics, and of values that all samples share, are left out."""


class SamplesTested(NamedTuple):
    graph: PassGraph
    splits: tuple[Split, ...]
    """They are tried until one keeps the samples apart."""
    has_statistics: bool
    """This tells whether statistics of the batch were held fixed."""
    is_next_token: bool
    is_per_position: bool


class Rows(NamedTuple):
    """These are the rows along one axis of a first layer's result."""

    size: int
    trained: frozenset[int]
    """This holds the indexes that have a gradient."""


class RowsTested(NamedTuple):
    graph: PassGraph
    rows: tuple[tuple[Rows, ...], ...]
    """For each first layer that got any gradient, this has the rows along each of its leading axes."""


class Slope(NamedTuple):
    """This is the derivative at one element of an input."""

    claimed: float
    left: float
    right: float


class InputTested(NamedTuple):
    position: int
    """This is its place among the arguments of `apply`, from 0."""
    slopes: tuple[Slope, ...]
    noise: float
    """How far rounding can move a measured slope."""
    is_withheld: bool
    """This tells whether backward gave `None`."""
    is_passed_on: bool
    """This tells whether each element of its gradient is that of the output, or zero."""


class BackwardTested(NamedTuple):
    """A custom Function was run again on a copy of real inputs."""

    name: str
    site: Site
    """Where it was applied."""
    backward: Site
    step: int
    inputs: tuple[InputTested, ...]
    is_identity: bool
    has_few_levels: bool
    """This tells whether its output takes far fewer values than its input, as a quantiser's does."""
    is_linear: bool
    """This tells whether the gradients that it returns scale with those that it is given."""
    keeps_zero: bool

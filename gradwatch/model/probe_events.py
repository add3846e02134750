"""These events carry the results of checks that are too slow to make on every step.

Most come from a *probe*, a part of the observer that reads a few values on the *sampled* steps or when a rule asks. The
others come from a search of the program's variables, or from the analysis of a traced forward pass. Each class names
the rule that receives it. None changes a count in the ledger, which is the history of each tensor's `.grad`.

A *leaf* stands for a tensor to which backward gives a `.grad`, and a *site* is a line of the user's program.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Literal, NamedTuple

from gradwatch.model.events import Digest, PassNumber, Sample
from gradwatch.model.subjects import Leaf, Leaves, Optimizer, Origin, Site, TensorState


class GradsChecked(NamedTuple):
    """A probe has tested the gradients of `leaves` after a sampled backward pass, for `dead-grad`."""

    leaves: Leaves
    zero: frozenset[Leaf]
    """These are the leaves whose gradient is all zeros."""


class Change(NamedTuple):
    """This describes what an optimizer's step did to a few sampled elements of one leaf."""

    unchanged: float
    """Of the elements whose gradient is not zero, this share kept its value."""
    relative: float
    """This is ‖Δw‖/‖w‖."""


class StepChecked(NamedTuple):
    """A probe has compared samples of the weights before and after a sampled `optimizer.step()`.

    `lost-update` looks in it for weights that do not change, and `ghost-update` for those that should not.
    """

    optimizer: Optimizer
    digests: Mapping[Leaf, Digest]
    """This has a hash of each compared leaf's values after the step."""
    moved: frozenset[Leaf] = frozenset()
    stuck: frozenset[Leaf] = frozenset()
    """These leaves had a gradient other than zero and kept their value."""
    changes: Mapping[Leaf, Change] = MappingProxyType({})
    """This has only the leaves for which a rule has requested values."""


class GradsSampled(NamedTuple):
    """These are a few elements of the gradients that a rule has requested, around the backward pass `number`.

    The ledger stores them with that pass, where the rules use them to measure how far off a gradient is.
    """

    number: PassNumber
    samples: Mapping[Leaf, tuple[Sample, Sample]]
    """This holds samples of `.grad` before and after that pass."""


class WeightsSampled(NamedTuple):
    """These are a few elements of the weights that a rule has requested, just after a step or else just before a
    backward pass. `lost-update` compares the two, to see whether something undid the step."""

    samples: Mapping[Leaf, Sample]
    is_after_step: bool


class FalseFlagFound(NamedTuple):
    """These leaves, or their modules, have an attribute that looks like `requires_grad` and has no effect.

    The search for the tensors' names sends it to `false-freeze`. The attribute is described in `Leaf.false_flag`.
    """

    leaves: Leaves
    last_ok_step: int | None
    """This is the step of the latest check that did not find it; `None` if the first one did."""


class Rebound(NamedTuple):
    """The variable `name` held a leaf until the line `site` assigned it another tensor, as `w = w - lr * w.grad` does.

    It is sent only once that has done harm. `rebound-leaf` reports it, and the ledger marks the leaf's timeline.
    """

    leaf: Leaf
    name: str
    site: Site
    before: TensorState
    after: TensorState
    harm: Literal["read", "backward", "step"]
    """This says what went wrong at `harm_site`: a read of `.grad` gave `None`, a backward pass failed, or an
    optimizer's step still held the old tensor."""
    harm_site: Site
    is_inferred: bool = False
    """This tells whether `site` was guessed from the source."""


class NonLeafUsed(NamedTuple):
    """The program treats the result of an operation as a leaf, as after `w = torch.randn(3, requires_grad=True) * 0.1`.

    It is sent to `non-leaf-param` once that has done harm.
    """

    leaf: Leaf | None
    """This is the real leaf behind the result, or `None` where no single tracked one is known."""
    name: str
    origin: Origin
    """This is the operation whose result the variable `name` holds."""
    harm: str
    """This is a phrase for the report, which says what went wrong at `harm_site`."""
    harm_site: Site


class CutTraced(NamedTuple):
    """This tells why some leaves get no gradient, as far as a traced forward pass or the autograd graph shows.

    `missing-grad` reports it, and the ledger keeps it for `gradwatch.why`.
    """

    leaves: Leaves
    cut: Origin | None
    """This is the operation that cut them off from the loss, such as `detach`, or `None` if none was found."""
    is_used: bool | None
    """This tells whether the forward pass used them. It is `None` if the trace could not see that, as on other
    threads."""
    dead_end: Site | None = None
    """This is the line that uses them, if its result is freed unused before that `forward` returns."""
    is_only_a_choice: bool = False
    """This tells whether what was cut off reaches the loss only as indices or a mask, which pass no gradient in any
    case."""


class Overwritten(NamedTuple):
    """The line `site` wrote the value that a leaf now has, or with `is_reset` put its initial value back.

    It answers the request of `lost-update` for a trace of the writes to that leaf.
    """

    leaf: Leaf
    site: Site
    is_reset: bool = True


class UpdateDropped(NamedTuple):
    """A trace shows that the line `site` added a leaf and its gradient into a new tensor, which was freed unused.

    `rebound-leaf` reports it if there is a `variable`, and otherwise `missing-step` points at the line.
    """

    leaf: Leaf
    site: Site
    variable: str | None
    """This is the variable that held the leaf, if the result was assigned to it, as in `for p in …: p = p - p.grad`."""


class GraphHolder(NamedTuple):
    """This is a variable that keeps alive the autograd nodes of several finished backward passes."""

    name: str
    """This is the whole expression, such as `self.losses`."""
    identifier: str
    """This is the last variable or attribute in `name`."""
    tensor_ids: frozenset[int]
    """These are the `id()`s of the tensors with a graph that it holds."""
    origin: Origin
    """This is the operation that made its latest tensor."""
    backward: Site
    leaves: Leaves
    """The latest pass through its model came from `backward`, and went through these leaves."""
    passes: int
    """The `nodes` that it keeps alive were made for this many passes."""
    nodes: int
    saved_bytes: int | None
    """This is the size of the tensors that those nodes have saved, or `None` where it cannot be read."""
    is_overwritten: bool
    """This is true if its items hold one pass each, and some are newer than those after them, as reused slots are."""


class GraphsHeld(NamedTuple):
    """A search of the program's variables has found these for `retained-graph`."""

    holders: Sequence[GraphHolder]
    files: tuple[str, ...]
    """These are the user's source files."""

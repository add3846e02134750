"""These events come from a probe, a search of the variables, or the analysis of a trace."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Literal, NamedTuple

from gradwatch.model.events import Digest, PassNumber, Sample
from gradwatch.model.subjects import Leaf, Leaves, Optimizer, Origin, Site, TensorState


class GradsChecked(NamedTuple):
    """The gradients that the latest pass left were tested for being all zeros."""

    leaves: Leaves
    zero: frozenset[Leaf]


class Change(NamedTuple):
    """This holds what a step did to a leaf's sampled elements."""

    unchanged: float
    """This is the share of those with a gradient that kept their value."""
    relative: float


class StepChecked(NamedTuple):
    """The weights were compared before and after a step."""

    optimizer: Optimizer
    digests: Mapping[Leaf, Digest]
    moved: frozenset[Leaf] = frozenset()
    stuck: frozenset[Leaf] = frozenset()
    """These leaves had a gradient other than zero and kept their value."""
    changes: Mapping[Leaf, Change] = MappingProxyType({})
    """The changes are measured only on request."""


class GradsSampled(NamedTuple):
    """These are some elements of the gradients that a rule has asked about."""

    number: PassNumber
    samples: Mapping[Leaf, tuple[Sample, Sample]]
    """This holds samples of `.grad` before and after that pass."""


class WeightsSampled(NamedTuple):
    """These are some elements of the weights that a rule has asked about, before a pass or after a step."""

    samples: Mapping[Leaf, Sample]
    is_after_step: bool


class FalseFlagFound(NamedTuple):
    """These leaves, or their modules, have an attribute that looks like `requires_grad` and has no effect."""

    leaves: Leaves
    last_ok_step: int | None
    """This is the step of the latest check that did not find it; `None` if the first one did."""


class Rebound(NamedTuple):
    """A leaf's name now refers to another tensor, and the program has tripped over that."""

    leaf: Leaf
    name: str
    site: Site
    before: TensorState
    after: TensorState
    harm: Literal["read", "backward", "step"]
    harm_site: Site
    is_inferred: bool = False


class NonLeafUsed(NamedTuple):
    """The result of an operation on one leaf was treated as the leaf."""

    leaf: Leaf | None
    name: str
    origin: Origin
    harm: str
    harm_site: Site


class CutTraced(NamedTuple):
    """This tells what a traced forward pass did with leaves that get no gradient. `cut` is the operation that cut them
    off."""

    leaves: Leaves
    cut: Origin | None
    is_used: bool | None
    """This is `None` where the forward pass ran out of the trace's sight, as on other threads."""
    dead_end: Site | None = None
    """This is the line that uses them, where the result dies inside the forward that made it."""
    is_only_a_choice: bool = False
    """This tells whether what was cut off reaches the loss only as indices or a mask, which pass no gradient in any
    case."""


class Overwritten(NamedTuple):
    """This line wrote the value that a leaf now has, or put its first value back."""

    leaf: Leaf
    site: Site
    is_reset: bool = True


class UpdateDropped(NamedTuple):
    """A leaf and its gradient were added into a new tensor, which died unused."""

    leaf: Leaf
    site: Site
    variable: str | None
    """This is the variable that held the leaf, where the result was assigned to that."""


class GraphHolder(NamedTuple):
    """This is a variable that keeps alive the autograd nodes of several finished backward passes."""

    name: str
    identifier: str
    """This is the last variable or attribute in `name`."""
    tensor_ids: frozenset[int]
    origin: Origin
    """This is the operation that made its latest tensor."""
    passes: int
    nodes: int
    saved_bytes: int | None


class GraphsHeld(NamedTuple):
    """A search of the program's variables, just before the pass at `backward`, has found these."""

    holders: Sequence[GraphHolder]
    backward: Site
    files: tuple[str, ...]
    """These are the user's source files."""

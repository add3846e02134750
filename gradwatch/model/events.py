"""What the observer tells the ledger, as plain data, and the little that flows back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gradwatch.model.subjects import NOWHERE, Identity, Leaf, Optimizer, Origin, Site

Digest = int
"""A hash of a sample of a tensor's elements."""

Sample = list[float]
"""Evenly spaced elements of a tensor."""

Owner = Optimizer | None
"""Who updates a leaf; `None` stands for the program's own code."""


class Event:
    __slots__ = ()


@dataclass(slots=True)
class Found(Event):
    leaf: Leaf
    digest: Digest | None


@dataclass(slots=True)
class Died(Event):
    leaf: Leaf


@dataclass(slots=True)
class Began(Event):
    """A backward pass starts."""

    site: Site
    loss: float | None = None
    """`None` where it was not looked at, or is no scalar."""
    is_scaled: bool = False
    is_evaluating: bool = False
    keeps_graph: bool = False
    feeds: frozenset[tuple[Owner, Owner]] = frozenset()
    """Pairs (a, b) where the forward pass fed something made from a's leaves into b's."""


@dataclass(slots=True)
class Deposited(Event):
    """The running pass added to these leaves' `.grad`."""

    leaves: tuple[Leaf, ...]
    is_checked: bool = False
    """Whether the values were looked at, without which `zero` and `nonfinite` say nothing."""
    zero: frozenset[Leaf] = frozenset()
    nonfinite: frozenset[Leaf] = frozenset()
    unsynced: Mapping[Leaf, str] = field(default_factory=dict)
    """Replicated leaves whose gradient was not reduced, each with the reason."""
    samples: Mapping[Leaf, tuple[Sample, Sample]] = field(default_factory=dict)
    """`.grad` before and after."""


@dataclass(slots=True)
class Ended(Event):
    is_tapped: bool = False
    """Whether the program may have taken the gradient by a way that cannot be seen, such as a hook."""
    nonfinite_origin: Origin | None = None
    zeroed_by: Mapping[Leaf, tuple[Origin, bool]] = field(default_factory=dict)
    """Each with whether the operation acts on the leaf itself."""


@dataclass(slots=True)
class Read(Event):
    """`.grad` was used. `by_torch` marks PyTorch's own look, as in clipping or unscaling."""

    leaf: Leaf
    site: Site
    by_torch: bool = False


@dataclass(slots=True)
class Tapped(Event):
    """The program took gradient from the latest pass, or through `autograd.grad` for these leaves."""

    leaves: tuple[Leaf, ...] = ()


@dataclass(slots=True)
class Cleared(Event):
    leaf: Leaf
    site: Site
    to_none: bool
    by_zero_grad: bool = False


@dataclass(slots=True)
class Written(Event):
    """The program put other values than zeros in `.grad`."""

    leaf: Leaf
    site: Site
    replaces: bool = False


@dataclass(slots=True)
class Moved(Event):
    """The leaf's value changed outside any optimizer's step."""

    leaf: Leaf
    digest: Digest | None
    is_uniform: bool = False
    """Whether all its elements are now equal, as after a projection onto a bound."""
    is_nonfinite: bool = False
    by_compiled_code: bool = False


@dataclass(slots=True)
class Step(Event):
    """An optimizer applies the `.grad` of `leaves`; those in `starved` have none."""

    optimizer: Optimizer
    site: Site
    leaves: tuple[Leaf, ...]
    starved: tuple[Leaf, ...] = ()
    is_checked: bool = False
    is_repeat: bool = False
    """A further round of a step that runs its closure several times."""
    has_zero_rate: bool = False
    nonfinite: Mapping[Leaf, float] = field(default_factory=dict)
    """Each with the share of its elements that are NaN or infinite."""
    norm: float | None = None


class Change(NamedTuple):
    """What a step did to a leaf's sampled elements."""

    unchanged: float
    """The share of those with a gradient that kept their value."""
    relative: float


@dataclass(slots=True)
class Stepped(Event):
    """The step has ended. `digests` has each leaf whose value was looked at."""

    optimizer: Optimizer
    digests: Mapping[Leaf, Digest] = field(default_factory=dict)
    moved: frozenset[Leaf] = frozenset()
    stuck: frozenset[Leaf] = frozenset()
    """Leaves that had a gradient other than zero and kept their value."""
    changes: Mapping[Leaf, Change] = field(default_factory=dict)


@dataclass(slots=True)
class Clipped(Event):
    site: Site
    leaves: tuple[Leaf, ...]
    limit: float | None
    is_by_norm: bool = False
    is_thrown_away: bool = False
    """An out-of-place clamp whose result nothing keeps."""
    norm: float | None = None
    scale: float | None = None
    """The `GradScaler`'s factor, where it may still be in the gradients."""
    given: int = 1
    """How many tensors it was given, tracked or not."""


@dataclass(slots=True)
class Unscaled(Event):
    leaves: tuple[Leaf, ...]


@dataclass(slots=True)
class Poisoned(Event):
    """Weights turned NaN or infinite between two looks at them."""

    optimizer: Optimizer
    leaves: tuple[Leaf, ...]


@dataclass(slots=True)
class Rebound(Event):
    """A leaf's name now refers to another tensor, and the program has tripped over that."""

    leaf: Leaf
    name: str
    site: Site
    before: Identity
    after: Identity
    harm: Literal["read", "backward", "step"]
    harm_site: Site


@dataclass(slots=True)
class NonLeafUsed(Event):
    """The result of an operation on one leaf was treated as the leaf."""

    leaf: Leaf | None
    name: str
    origin: Origin
    harm: str
    harm_site: Site


@dataclass(slots=True)
class Traced(Event):
    """What a traced forward pass did with leaves that get no gradient."""

    leaves: tuple[Leaf, ...]
    cut: Origin | None
    is_used: bool
    is_inferred: bool = False


@dataclass(slots=True)
class Overwritten(Event):
    leaf: Leaf
    site: Site
    digest: Digest | None


@dataclass(slots=True)
class ConstantTerm(Event):
    leaves: tuple[Leaf, ...]
    cut: Origin
    added_at: Site
    backward: Site


@dataclass(slots=True)
class Retained(Event):
    holder: str
    site: Site
    backward: Site
    passes: int
    nodes: int
    saved_bytes: int


@dataclass(slots=True)
class Crashed(Event):
    """PyTorch raised. A crash is sent once more, with `is_fatal`, if it ends the watch."""

    site: Site
    is_fatal: bool = False


@dataclass(slots=True)
class GraphFreed(Crashed):
    names: tuple[str, ...] = ()
    made: Origin | None = None
    freed_at: Site = NOWHERE
    is_same_loss: bool = False
    passes_ago: int = 0
    """How many backward passes have ended since the tensor was made."""
    used_at: Site = NOWHERE


@dataclass(slots=True)
class ChangedInPlace(Crashed):
    names: tuple[str, ...] = ()
    leaf: Leaf | None = None
    saved: Origin | None = None
    """`None` where autograd refused the change at once, because it was made to a leaf."""
    changed_at: Site = NOWHERE
    versions: tuple[int, int] | None = None


@dataclass(slots=True)
class NoGradient(Crashed):
    """The loss has no graph, or the program used a `.grad` that was `None`."""

    names: tuple[str, ...] = ()
    cut: Origin | None = None
    is_read: bool = False


@dataclass(slots=True)
class Skipped(Event):
    """A settled loop repeated these events unobserved. Negative `times` takes repeats back."""

    events: list[Event]
    times: int
    updates: int


@dataclass(slots=True)
class Resumed(Event):
    """Observation starts again. `recent` are the events that led here, which are not to be judged."""

    recent: list[Event]
    after_gap: bool
    may_be_written: bool = False
    """Whether the program may have put new values in `.grad` since the last of `recent`."""
    is_forgiving: bool = False
    """Whether the program asked for the gap, so that suspicions from before it are dropped too."""


@dataclass(slots=True)
class Resynced(Event):
    """What `.grad` really holds as observation of the leaf starts, or starts again."""

    leaf: Leaf
    has_grad: bool
    is_zero: bool
    has_moved: bool
    is_routine: bool = False
    """Whether the loop was doing nothing new when it woke."""


@dataclass(slots=True)
class LastLoss(Event):
    """The loss of the latest pass that went by unobserved."""

    loss: float


@dataclass(slots=True)
class Feedback:
    """What the ledger and the rules ask of the observer."""

    updates: int = 0
    alarms: int = 0
    """How often a rule has fired. A stretch of a loop during which this rises is never skipped."""
    cuts: set[Leaf] = field(default_factory=set)
    writes: set[Leaf] = field(default_factory=set)
    zeros: set[Leaf] = field(default_factory=set)
    """Leaves for which to find the line that cuts them off, overwrites them, or zeroes their gradient."""
    samples: set[Leaf] = field(default_factory=set)
    changes: set[Leaf] = field(default_factory=set)
    norm: bool = False
    """Requests for evidence: samples of `.grad`, of an update's effect, and the norm at the next step."""
    look_until: int = 0
    """Values are to be looked at until there have been this many updates."""
    trained: set[Leaf] = field(default_factory=set)
    """The living leaves that something has updated."""

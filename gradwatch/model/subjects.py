"""This module holds the things that events are about: lines of the program, leaves and optimizers. None holds a tensor.

A `Leaf` or an `Optimizer` stands for one object of the program. The observer fills in its name and description as it
learns them. What has happened to it is counted in the ledger.
"""

from __future__ import annotations

import difflib
import functools
from dataclasses import dataclass
from typing import Literal, NamedTuple


class Line(NamedTuple):
    file: str
    line: int


class Site(NamedTuple):
    """A site is where something happened: the user's nearest line."""

    file: str
    line: int
    library: Line | None = None
    """This is the line in an installed package that did it."""
    callers: tuple[Line, ...] = ()
    """This holds the user's lines that led there, innermost first. They tell two uses of one helper apart."""

    @property
    def place(self) -> Line:
        return Line(self.file, self.line)


NOWHERE = Site("", 0)


class Origin(NamedTuple):
    """This is an operation of the forward pass."""

    operation: str
    site: Site
    is_inferred: bool = False
    """This tells whether the line comes from the source or from another pass, and was not seen to run."""


Reason = Literal["reached", "frozen", "non-leaf", "unused", "cut", "zero", "nonfinite"]


class Cause(NamedTuple):
    """This says why a tensor gets a gradient from a loss, or none."""

    reason: Reason
    origin: Origin | None = None
    is_used: bool | None = None
    """This tells whether the forward pass used it; `None` where that was not traced."""


Phase = Literal["forward", "backward", "overflow", "empty", "batch", "input", "data", "constant", "weights", "operand"]
"""This says how an operation came to give NaN or infinity.

For `forward` and `backward` its own result or derivative did. For `overflow` its inputs were too large, and for `empty`
it took the mean of nothing. For `batch`, `input`, `data`, `constant` and `weights`, it was given values that were not
finite already. The first three of those are tensors without a gradient, where the program's batch was seen to be not
finite, was seen to be finite, or was not seen. For `operand` a bad input is only likely, since the operation saves
nothing.
"""


class NonfiniteOrigin(NamedTuple):
    """This tells where finite values first became NaN or infinite."""

    origin: Origin
    phase: Phase
    backward: Site
    module: str = ""
    shapes: tuple[tuple[int, ...], ...] = ()
    """These are the shapes of the operation's inputs."""
    is_certain: bool = True
    """This is false where the operation is only the likeliest."""


class FalseFlag(NamedTuple):
    """This is an attribute that looks like `requires_grad` and that autograd never reads."""

    holder: str
    attribute: str
    value: bool
    site: Site
    on_module: bool


@functools.lru_cache(maxsize=1024)
def resembles_requires_grad(attribute: str) -> bool:
    """Tell whether an attribute of this name can be a `FalseFlag`."""
    is_misspelt = difflib.SequenceMatcher(None, attribute.lower(), "requires_grad").ratio() > 0.8
    return attribute == "trainable" or (attribute[:1] in "rR" and is_misspelt)


class TensorState(NamedTuple):
    """This tells a rebound tensor from the one that had its name before."""

    id: int
    version: int
    is_leaf: bool
    requires_grad: bool


@dataclass(eq=False, slots=True)
class Leaf:
    """This stands for one leaf tensor. Leaves are compared as objects, since a tensor's `id` is reused as soon as it
    dies."""

    name: str
    shape: tuple[int, ...] = ()
    size: int = 1
    dtype: str = "float32"
    is_parameter: bool = True
    id: int = 0
    order: int = 0
    """This is its place in a list of tensors: that of `named_parameters()`, where a module holds it."""
    serial: int = 0
    """The watch had met this many tensors before it. It meets a module's parameter as that is registered."""
    is_named: bool = False
    """This is false while `name` is only a description."""
    is_attribute: bool = False
    """This tells whether a module holds it, registered or not."""
    is_buffer: bool = False
    is_gathered: bool = False
    """This tells whether it is the whole of a sharded parameter, and hands its gradient to the shards in each pass."""
    first_digest: int | None = None
    """This is a hash of its first values, which a copy shares; `None` where they are all alike, or were not seen."""
    is_alternative: bool = False
    """This tells whether it sits in a `ModuleDict`, whose entries a program chooses between."""
    container: str | None = None
    """This is the name of the plain list or dict that hides it from `parameters()`."""
    derived: Origin | None = None
    """Where the user's name refers to the result of an operation on this leaf, this is that operation."""
    false_flag: FalseFlag | None = None
    made_at: Site | None = None
    replaced_at: Site | None = None
    version: int = 0
    grad_version: int | None = None
    """The versions are as of the latest report."""


@dataclass(eq=False, slots=True)
class Optimizer:
    """This stands for one of the program's optimizers."""

    name: str = ""
    """This is empty until a variable is found that holds it."""
    made_at: Site | None = None
    kind: str = ""
    """This is the name of its class."""
    made_after: int = 0
    """The watch had met this many tensors when it was built."""
    has_decay: bool = False
    """This tells whether some group had a `weight_decay` when its tensors were listed."""
    maximizes: bool = False
    listed_as: str = ""
    """This is its name in a container, where `name` is a loop's variable: that suits advice, but fits the
    others too."""


Leaves = tuple[Leaf, ...]
"""Each leaf is in it at most once."""

"""This module holds the things that events are about: lines of the program, leaves and optimizers. None holds a tensor.

A `Leaf` stands for a tensor to which backward gives a `.grad`, usually a parameter, and an `Optimizer` for one of the
program's optimizers. The observer, which hooks into PyTorch, fills in their names and descriptions as it learns them.
What has happened to them is kept elsewhere, in the ledger. The smaller records describe a line, an operation or a
cause.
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
    """A site is where something happened: the user's nearest line, or a library's where the stack has none of the
    user's."""

    file: str
    line: int
    library: Line | None = None
    """This is the line in an installed package that did it."""
    callers: tuple[Line, ...] = ()
    """This holds the user's lines that led there, innermost first. They tell two uses of one helper apart."""

    @property
    def file_line(self) -> Line:
        return Line(self.file, self.line)


NOWHERE = Site("", 0)
"""This stands for a line that is not known. Test for it with `not site.line`."""


class Origin(NamedTuple):
    """This is an operation of the forward pass."""

    operation: str
    site: Site
    is_inferred: bool = False
    """This tells whether the line comes from the source or from another pass, and was not seen to run."""

    @property
    def is_traced(self) -> bool:
        """Tell whether the line is known, and was seen to run."""
        return bool(self.site.line) and not self.is_inferred


Reason = Literal["reached", "frozen", "non-leaf", "unused", "cut", "zero", "nonfinite"]
"""A tensor is `reached` if it gets a finite gradient other than zero. It is `unused` if the loss's graph does not lead
to it, and `cut` if that is because the graph was broken, as by `detach`."""


class Cause(NamedTuple):
    """This says why a tensor gets a gradient from a loss, or none. `gradwatch.why` puts it into words."""

    reason: Reason
    origin: Origin | None = None
    """This is the operation to blame, such as the one that cut the graph, or `None` where none is known."""
    is_used: bool | None = None
    """This tells whether the forward pass used it; `None` where that was not traced."""


Phase = Literal["forward", "backward", "overflow", "empty", "batch", "input", "data", "constant", "weights", "operand"]
"""This says how an operation came to give NaN or infinity.

- `forward`, `backward`: its own result, or its own derivative, was not finite.
- `overflow`: its inputs were too large.
- `empty`: it took the mean of no elements.
- `batch`: it was given bad values that need no gradient, and the training loop's own tensors hold NaN too.
- `input`: it was given such values, although the training loop's own tensors are finite.
- `data`: it was given such values, and the training loop's tensors were not found, or hold infinity but no NaN.
- `constant`: it was given a scalar that needs no gradient and is not finite.
- `weights`: it was given a parameter that is not finite.
- `operand`: it was probably given a bad value, which cannot be checked because it saves nothing for backward.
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
    """This is an attribute that the program set in order to freeze something, but that autograd never reads.

    Examples are a misspelt `require_grad`, Keras's `trainable`, and `requires_grad` on a module.
    """

    holder: str
    """This is the name of the module or tensor that has the attribute."""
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
    """This describes the tensor that a variable holds, before or after an assignment such as `w = w - lr * w.grad`."""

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
    """This is its number of elements."""
    dtype: str = "float32"
    is_parameter: bool = True
    id: int = 0
    """This is the tensor's `id()`."""
    order: int = 0
    """Reports list leaves in this order, which is that of `named_parameters()` where a module holds them."""
    serial: int = 0
    """This many tensors had been seen before it. A parameter is first seen when its module registers it."""
    is_named: bool = False
    """This is false until a variable or attribute is found that holds it. `name` is only a description until then."""
    is_attribute: bool = False
    """This tells whether a module holds it, registered or not."""
    is_buffer: bool = False
    is_gathered: bool = False
    """This tells whether it is FSDP's gathered copy of a sharded parameter, which hands its gradient to the shards."""
    first_digest: int | None = None
    """This is a hash of its initial values, which a copy shares. It is `None` where they are all equal, or were not
    seen."""
    is_alternative: bool = False
    """This tells whether it sits in a `ModuleDict`, whose entries a program chooses between."""
    container: str | None = None
    """This is the name of the plain list or dict that hides it from `parameters()`."""
    derived: Origin | None = None
    """Where the user's name refers to the result of an operation on this leaf, this is that operation."""
    false_flag: FalseFlag | None = None
    made_at: Site | None = None
    """This is the line that created it, or `None` where that was not seen."""
    replaced_at: Site | None = None
    """This is the line that put another parameter or submodule in its place, if one has."""
    version: int = 0
    grad_version: int | None = None
    """These are the `_version` counters of the tensor and of its `.grad`, copied here whenever a report is made."""


@dataclass(eq=False, slots=True)
class Optimizer:
    """This stands for one of the program's optimizers."""

    name: str = ""
    """This is empty until a variable is found that holds it."""
    made_at: Site | None = None
    kind: str = ""
    """This is the name of its class."""
    made_after: int = 0
    """This many tensors had been seen when it was built, so a leaf with this `serial` or a higher one is newer. It is 0
    for one that was built before the watch."""
    has_decay: bool = False
    """This tells whether some group had a `weight_decay` when its tensors were listed."""
    maximizes: bool = False
    listed_as: str = ""
    """Where `name` is a loop's variable, such as `opt`, this is its path in the container, such as `optimizers[1]`.

    Its curves are labelled with this, since the loop's variable names each of the optimizers in turn.
    """


Leaves = tuple[Leaf, ...]
"""Each leaf is in it at most once."""

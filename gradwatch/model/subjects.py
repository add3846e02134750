"""Plain descriptions of the things that events are about. The observer keeps them current; none holds a tensor."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple


class Line(NamedTuple):
    file: str
    line: int


class Site(NamedTuple):
    """Where something happened: the user's nearest line."""

    file: str
    line: int
    library: Line | None = None
    """The line in an installed package that did it."""
    callers: tuple[Line, ...] = ()
    """The user's lines that led there, innermost first. They tell two uses of one helper apart."""

    @property
    def place(self) -> Line:
        return Line(self.file, self.line)


NOWHERE = Site("", 0)


class FalseFlag(NamedTuple):
    """An attribute that looks like `requires_grad` and that autograd never reads."""

    holder: str
    attribute: str
    value: bool
    site: Site
    on_module: bool


@dataclass(eq=False, slots=True)
class Leaf:
    """One leaf tensor. The object is its identity: `id` alone is reused as soon as a tensor dies."""

    id: int
    name: str
    shape: tuple[int, ...]
    size: int
    dtype: str
    is_parameter: bool
    serial: int
    """How many leaves were found before it."""
    is_named: bool = False
    """False while `name` is only a description."""
    is_frozen: bool = False
    is_attribute: bool = False
    """Whether a module holds it, registered or not."""
    is_alternative: bool = False
    """Whether it sits in a `ModuleDict`, whose entries a program chooses between."""
    is_evaluating: bool = False
    """Whether its module was in eval mode at its latest backward pass."""
    module: int | None = None
    container: str | None = None
    """The name of the plain list or dict that hides it from `parameters()`."""
    derived: Origin | None = None
    """Set where the user's name refers to the result of an operation on this leaf."""
    false_flag: FalseFlag | None = None
    made_at: Site | None = None
    replaced_at: Site | None = None
    version: int = 0
    grad_version: int | None = None
    optimizers: list[Optimizer] = field(default_factory=list)
    """The optimizers that hold it, and the last that did."""


@dataclass(eq=False, slots=True)
class Optimizer:
    name: str
    made_at: Site | None
    thread: int
    leaves: tuple[Leaf, ...] = ()
    repeated: tuple[Leaf, ...] = ()
    """Leaves that it lists more than once."""
    is_alive: bool = True
    starts: int = 0
    """Raised when it is built, and when its state is loaded."""
    steps: int = 0
    last_step: Site = NOWHERE


class Origin(NamedTuple):
    """An operation of the forward pass."""

    operation: str
    site: Site


class Identity(NamedTuple):
    """What tells a rebound tensor from the one before it."""

    id: int
    version: int
    is_leaf: bool
    requires_grad: bool

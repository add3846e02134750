"""This module holds the autograd graph of one backward pass as plain data, for the rules that judge a loss and its
labels, and for the experiments of `gradwatch check`.

`observe/plain_graph.py` copies it from PyTorch's nodes. The loss is at the top, so *below* an operation are those that
it was computed from. A *leaf* stands for a tensor that gets a `.grad`, and a *site* is a line of the user's program.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradwatch.model.subjects import NOWHERE, Leaf, Leaves, Site

Size = tuple[int, ...]

RESHAPES = frozenset({"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze"})
TRANSPOSES = frozenset({"T", "Transpose", "Permute"})
COPIES = frozenset({"Clone", "ToCopy", "Alias"})
LAYOUT = RESHAPES | TRANSPOSES | COPIES
"""These operations change no value, apart from the rounding of a cast."""
RECURRENT_MODULES = frozenset({"RNN", "GRU", "LSTM"})
_REDUCE_BY_MEAN = 1
"""Autograd saves `reduction="mean"` as this number."""


class Labels(NamedTuple):
    """This is a tensor of integers that the graph has saved: a loss's labels, or the tokens that an embedding was
    given.

    For a binary cross entropy, `values` is empty, and `span` only tells which of the classes 0 and 1 occur.
    """

    shape: Size
    values: tuple[int, ...]
    """The values are flattened. Of a large tensor, only the first ones are kept."""
    ignored: int | None = None
    """This is the value that marks a label as not to be trained on."""
    span: tuple[int, int] | None = None
    """This is the lowest and the highest of all that are not ignored; `None` if there is none."""


@dataclass(eq=False, slots=True, repr=False)
class Op:
    """This is one node of the graph. A leaf's node is named `Leaf`, and one too far from the loss to be read has an
    empty name."""

    name: str
    """The name is the same on every device: `LogSoftmax` for `LogSoftmaxBackward0`, and `Linear` for
    `AddmmBackward0`."""
    shapes: tuple[Size, ...] = ((),)
    """These are the shapes of its results."""
    order: int = 0
    """This is higher for an operation that ran later. It is -1 for a leaf."""
    site: Site = NOWHERE
    """This is the line that ran it, or `NOWHERE` where the forward pass was not traced."""
    module: str = ""
    """This is the `torch.nn` class of the innermost module that ran it, if that is a recurrent or an attention
    layer."""
    leaf: Leaf | None = None
    inputs: tuple[Op | None, ...] = ()
    """An operand that needs no gradient is `None`. A layer has its input first, and then its weight."""
    input_shapes: tuple[Size, ...] = ()
    """This has the shape of each of `inputs`, and an empty tuple where that is `None`."""
    attributes: dict[str, Any] = field(default_factory=dict)
    """This has what it saved besides tensors, such as `dim` or `reduction`, and these keys where they apply:

    `constant`: the shape of the operand without a gradient, with 1 for an axis that is only repeated.
    `number`: that operand's value, if it is one factor or divisor. `is_scale` marks a `GradScaler`'s instead.
    `weighs_distribution`: whether that operand adds up to 1 along some axis.
    `is_causal`: whether an attention hides the second position from the first.
    `is_weighted`: whether a loss has weights for its classes.
    `items`: the total weight of the labels that a loss takes the mean over.
    `blank_share`: the share of a CTC loss's targets that are its `blank`.
    `kept`: the flattened mask by which an index picks rows.
    `slice_of`: which tensor a step of an unrolled recurrent layer takes its data from, and at which offset.
    `base_rows`: how many rows of a first layer's input make up one row of the tensor that it is a view of.
    """
    labels: Labels | None = None

    @property
    def shape(self) -> Size:
        return self.shapes[0]

    @property
    def size(self) -> int:
        return math.prod(self.shapes[0])

    @property
    def operands(self) -> list[Op]:
        """Return the operands that need a gradient."""
        return [operand for operand in self.inputs if operand]

    @property
    def takes_mean(self) -> bool:
        """Is it a mean, or a loss function with `reduction="mean"`?"""
        return self.name == "Mean" or self.attributes.get("reduction") == _REDUCE_BY_MEAN

    @property
    def is_recurrent(self) -> bool:
        return self.name == "Recurrent" or self.module in RECURRENT_MODULES


class PassGraph:
    """This is the graph of the `backward()` at `site`. `roots` are the nodes that it starts from, usually one loss.

    A graph with many thousands of nodes is cut down to those nearest the loss, and the embeddings.
    """

    def __init__(self, site: Site, roots: list[Op], ops: list[Op], leaves: Leaves) -> None:
        self.site = site
        self.roots = roots
        self.ops = ops
        """The operations nearest the loss come first."""
        self.leaves = leaves
        self.number = 0
        """Backward passes are numbered from 1 over the whole run."""
        self.keeps_graph = False
        """This tells whether the pass retains its graph, as with `retain_graph=True`."""
        self.has_given_gradient = False
        """This tells whether `backward()` was given the gradient to start from."""
        self.model_tokens: list[Labels] = []
        """These are the token ids that the model was called with, which the graph lacks if the embedding is frozen.
        They are copied only in a run's first passes."""
        self._named: dict[str, list[Op]] = {}
        self._users: dict[Op, list[Op]] = {}
        for op in ops:
            self._named.setdefault(op.name, []).append(op)
            for operand in dict.fromkeys(op.operands):
                self._users.setdefault(operand, []).append(op)

    def named(self, *names: str) -> list[Op]:
        return [op for name in names for op in self._named.get(name, ())]

    def users(self, op: Op) -> list[Op]:
        """Return the operations that take its result."""
        return self._users.get(op, [])

    def site_of(self, op: Op) -> Site:
        """Return its line, or that of the backward pass where the forward pass was not traced."""
        return op.site if op.site.line else self.site


class GraphRead(NamedTuple):
    """A probe sends this event for each new graph and now and then afterwards, or for every pass while a rule asks."""

    graph: PassGraph
    is_whole: bool = True
    """This is false for a pass that was read only because a rule asked. That graph ends a few operations below the
    terms of the loss."""


class LabelRefused(NamedTuple):
    """A classification loss has raised and ended the program, since `label` is not one of its `classes` classes.

    `wrong-labels` reports it.
    """

    site: Site
    label: int
    classes: int
    layer: Site | None
    """This is the line that constructed the last layer, or `None` if that is not known."""
    leaves: Leaves
    """The scores were computed from these leaves."""


def below(tops: Iterable[Op], passes: Callable[[Op], bool] = lambda op: True) -> Iterator[Op]:
    """Yield `tops` and all that they were computed from, breadth first.

    An operation for which `passes` is false is still yielded, but the search does not go on to its operands.
    """
    ops = list(dict.fromkeys(tops))
    seen = set(ops)
    for op in ops:
        yield op
        if passes(op):
            for operand in op.operands:
                if operand not in seen:
                    seen.add(operand)
                    ops.append(operand)


def source_of(op: Op, through: frozenset[str] = LAYOUT) -> Op:
    """Follow first operands down past the operations named in `through`, and return the one that made the values."""
    while op.name in through and op.operands:
        op = op.operands[0]
    return op


def leaves_below(op: Op) -> list[Leaf]:
    return [source.leaf for source in below([op]) if source.leaf]


def squeezed(shape: Size) -> Size:
    return tuple(size for size in shape if size != 1)

"""This event tells where the gradients of one backward pass turned into zeros. `observe/tracing/zeros.py` measures
that, and the rule `dead-grad` looks for the cause in it. Nodes are known by their index in `ZerosChecked.nodes`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gradwatch.model.subjects import Leaf, Origin
from gradwatch.model.trace import TensorId

PRODUCTS = frozenset({"Linear", "Bmm", "Mv", "Convolution", "Recurrent"})
"""These multiply an input by a weight."""


class CheckedNode(NamedTuple):
    """This is one node of the autograd graph. Its children are the nodes of its operands."""

    operation: str
    number: int
    """This is its sequence number."""
    children: tuple[int, ...]
    """The children are given by their places in the list of nodes."""
    leaf: Leaf | None = None
    is_vector: bool = False
    """This tells whether it stands for a leaf with fewer than two axes, such as a bias."""


class ZerosChecked(NamedTuple):
    nodes: Sequence[CheckedNode]
    zeroed: Mapping[int, tuple[int, ...]]
    """For each node that was given a gradient, in the order of the pass, this has the children to which it passed only
    zeros."""
    zero_results: frozenset[int]
    """This holds the ReLUs whose result was all zeros."""
    zero_operands: Mapping[int, tuple[TensorId, ...]]
    """This holds the products with an operand of zeros that has no graph, each with those operands that a trace has
    seen."""
    full_masks: frozenset[int]
    """This holds the nodes before a ReLU whose whole result a mask has filled in, or multiplied by zeros."""
    origins: Mapping[int, Origin]
    """These are the origins of the nodes that zeroed something or gave zeros, and of those with the same operation as
    one of them."""

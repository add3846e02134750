"""`ZerosChecked` tells where the gradients of one backward pass turned into zeros.

`observe/tracing/zeros.py` measures that on request, once some tensor's gradient was found to be all zeros. The rule
`dead-grad` and `gradwatch.why` look in it for the cause, such as a dead ReLU or a multiplication by zero. Nodes are
referred to by their index in `ZerosChecked.nodes`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gradwatch.model.subjects import Leaf, Origin
from gradwatch.model.trace import TensorId

PRODUCTS = frozenset({"Linear", "Bmm", "Mv", "Convolution", "Recurrent"})
"""These operations multiply an input by a weight."""


class CheckedNode(NamedTuple):
    """This is one node of the autograd graph. Its children are the nodes of its operands."""

    operation: str
    number: int
    """This is its autograd sequence number, which is higher for an operation that ran later in the forward pass."""
    children: tuple[int, ...]
    """The children are given by their indices in `ZerosChecked.nodes`."""
    leaf: Leaf | None = None
    """For an `AccumulateGrad` node, this is the leaf tensor whose `.grad` it fills."""
    is_vector: bool = False
    """This tells whether it stands for a leaf with fewer than two axes, such as a bias."""


class ZerosChecked(NamedTuple):
    """This is the autograd graph of one backward pass, with the nodes at which all values were zero."""

    nodes: Sequence[CheckedNode]
    zeroed: Mapping[int, tuple[int, ...]]
    """For each node that was given a gradient other than zero, in the order of the pass, this has the children to
    which it passed only zeros."""
    zero_results: frozenset[int]
    """This holds the ReLUs whose result was all zeros."""
    zero_operands: Mapping[int, tuple[TensorId, ...]]
    """The keys are the nodes of `PRODUCTS` with an operand that is all zeros and does not require grad. Where this
    PyTorch does not let us read saved tensors, they are all those with an operand that does not require grad. The
    values identify the zero operands in the forward trace, and are empty if the trace did not record them."""
    full_masks: frozenset[int]
    """These nodes feed a ReLU, and mask every element: a `masked_fill` whose mask is all true, or a multiplication by
    zeros. The ReLU then gives zeros without being dead."""
    origins: Mapping[int, Origin]
    """This has the operation and the source line of each node that passed on zeros, and of each in `zero_results`. It
    may also have other nodes with the same operation, which show whether the same line passes a gradient elsewhere."""

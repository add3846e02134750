"""This module finds the operation that turns a leaf tensor's gradient into zeros, for `dead-grad` and `gradwatch.why`.

`find_zeroings` reads a `ZerosChecked` (`model/zeros.py`): one pass's autograd graph, with the nodes that were given a
gradient and passed on zeros. Nodes are known by their index, and a node's *children* lie nearer the leaves. Where the
cause is an input of zeros, `find_computed_zeros` looks in a forward trace for the line that made it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

from gradwatch.model.subjects import Leaf, Origin, Site
from gradwatch.model.trace import ForwardTrace, TensorId
from gradwatch.model.zeros import PRODUCTS, ZerosChecked


class Zeroing(NamedTuple):
    """This tells why a leaf's gradient is all zeros, and which operation is to blame."""

    origin: Origin
    kind: Literal["flat", "factor", "constant input", "computed input", "dead input"]
    """This is the way in which it happens.

    - `flat`: the operation's derivative is zero for its inputs, as that of `round` is.
    - `factor`: it multiplies by a constant zero.
    - `constant input`: it multiplies the leaf by an input of zeros.
    - `computed input`: likewise, and the origin is the line that computed those zeros from other data. Only
      `dead_grad.py` sets this kind, from the result of `find_computed_zeros`.
    - `dead input`: likewise, and the origin is the ReLU that gave the zeros.
    """
    is_direct: bool = False
    """This tells whether the operation acts on the leaf itself."""
    inputs: tuple[TensorId, ...] = ()
    """This holds the inputs of zeros, for a forward trace to account for."""
    works_elsewhere: bool = False
    """This tells whether another call of the same line, in the same pass, passed gradient on."""


def find_zeroings(check: ZerosChecked) -> dict[Leaf, Zeroing]:
    """Give a cause for each leaf that lies below a node which passed on zeros.

    Such a leaf may still get a gradient by another path, so the caller must know that its `.grad` is all zeros. A
    constant factor is the cause only where there is no other.
    """
    edges = [(cause, child) for cause, children in check.zeroed.items() for child in children]
    edges = [(cause, child) for cause, child in edges if not _cancels_in_bias(check, cause, child)]
    # A ReLU is not dead if its input was zeroed by a mask.
    dead_relus = {index for index in check.zero_results if check.full_masks.isdisjoint(check.nodes[index].children)}
    causes: dict[Leaf, Zeroing] = {}
    for is_factor in (True, False):  # the second round overrides the first
        seen: set[int] = set()
        for cause, first in edges:
            if _is_constant_factor(check, cause) == is_factor and first not in seen:
                zeroing = _explain(check, cause, dead_relus)
                for index in _below(check, first, seen):
                    if leaf := check.nodes[index].leaf:
                        causes[leaf] = zeroing._replace(is_direct=index == first)
    return causes


def _cancels_in_bias(check: ZerosChecked, cause: int, child: int) -> bool:
    """Tell whether a bias got zeros while another input did not, so that its terms merely summed to zero."""
    return check.nodes[child].is_vector and len(check.zeroed[cause]) < len(check.nodes[cause].children)


def _is_constant_factor(check: ZerosChecked, index: int) -> bool:
    return check.nodes[index].operation == "Mul" and len(check.nodes[index].children) == 1


def _explain(check: ZerosChecked, cause: int, dead_relus: set[int]) -> Zeroing:
    """Classify the node with the index `cause`. `dead_relus` are the ReLUs whose whole output was zero."""
    origin = check.origins[cause]
    if cause in check.zero_operands:
        return Zeroing(origin, "constant input", inputs=check.zero_operands[cause])
    if _is_constant_factor(check, cause):
        return Zeroing(origin, "factor")
    may_be_dead = dead_relus and (origin.operation in PRODUCTS or cause in dead_relus)
    if dead := may_be_dead and dead_relus.intersection(_below(check, cause, set())):
        earliest = min(dead, key=lambda index: check.nodes[index].number)
        return Zeroing(check.origins[earliest], "flat" if cause in dead else "dead input")
    # These nodes were given a gradient, and passed zeros to none of their children.
    working = (other for index, other in check.origins.items() if check.zeroed.get(index) == ())
    is_shared = any(
        (other.operation, other.site.file_line) == (origin.operation, origin.site.file_line) for other in working
    )
    return Zeroing(origin, "flat", works_elsewhere=is_shared and bool(origin.site.line))


def _below(check: ZerosChecked, top: int, seen: set[int]) -> Iterator[int]:
    """Give the node and all that it was computed from, leaving out those already `seen`."""
    waiting = [top]
    while waiting:
        if (index := waiting.pop()) not in seen:
            seen.add(index)
            waiting += check.nodes[index].children
            yield index


def find_computed_zeros(trace: ForwardTrace) -> dict[TensorId, Site]:
    """Find the tensors without a graph that were computed as all zeros from other values, each with the line.

    Zeros that are computed from such a tensor get the same line. A view is listed under its base tensor.
    """
    found: dict[TensorId, Site] = {}
    nonzero: set[TensorId] = set()
    for operation in trace.operations():
        if not operation.are_zero or operation.name in ("zero_", "fill_"):
            continue
        first, (is_first_zero, *are_outputs_zero) = operation.inputs[0], operation.are_zero
        for output, is_zero in zip(operation.outputs, are_outputs_zero):
            if output.requires_grad:
                continue
            if not is_zero:
                nonzero.add(output.base)
            elif site := next((found[value.base] for value in operation.inputs if value.base in found), None):
                found[output.base] = site
            elif not is_first_zero or (output.id == first.id and output.base in nonzero):
                found[output.base] = operation.site
    return found

"""This module finds the operation that turns a leaf tensor's gradient into zeros, for `dead-grad` and `gradwatch.why`.

`find_zeroings` reads a `ZerosChecked` (`model/zeros.py`): one pass's autograd graph, with the nodes that were given a
gradient and passed on zeros. Nodes are known by their index, and a node's *children* lie *below* it, nearer the leaves.
`check.zeroed` maps each node that was given a gradient to the children that got zeros from it.

Where the cause is an input of zeros, `find_computed_zeros` looks for the line that made it in a forward trace, which
lists the operations of a forward pass as plain data.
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
    """Return a cause for each leaf that lies below a node which passed on zeros.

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
        for cause, child in edges:
            if _is_constant_factor(check, cause) == is_factor and child not in seen:
                zeroing = _explain(check, cause, dead_relus)
                for index in _below(check, child, seen):
                    if leaf := check.nodes[index].leaf:
                        causes[leaf] = zeroing._replace(is_direct=index == child)
    return causes


def _cancels_in_bias(check: ZerosChecked, cause: int, child: int) -> bool:
    """Return whether a bias got zeros while another input did not, so that its terms merely summed to zero."""
    return check.nodes[child].is_vector and len(check.zeroed[cause]) < len(check.nodes[cause].children)


def _is_constant_factor(check: ZerosChecked, index: int) -> bool:
    """Return whether the node is a product of which only one operand requires a gradient."""
    return check.nodes[index].operation == "Mul" and len(check.nodes[index].children) == 1


def _explain(check: ZerosChecked, cause: int, dead_relus: set[int]) -> Zeroing:
    """Classify the node with the index `cause`. `dead_relus` are the ReLUs whose whole output was zero."""
    origin = check.origins[cause]
    if cause in check.zero_operands:
        return Zeroing(origin, "constant input", inputs=check.zero_operands[cause])
    if _is_constant_factor(check, cause):
        return Zeroing(origin, "factor")
    may_be_dead = dead_relus and (origin.operation in PRODUCTS or cause in dead_relus)
    dead = dead_relus.intersection(_below(check, cause, set())) if may_be_dead else set()
    if dead:
        earliest = min(dead, key=lambda index: check.nodes[index].number)
        return Zeroing(check.origins[earliest], "flat" if cause in dead else "dead input")
    # These nodes were given a gradient, and passed zeros to none of their children.
    working = (other for index, other in check.origins.items() if check.zeroed.get(index) == ())
    is_shared = any(
        (other.operation, other.site.file_line) == (origin.operation, origin.site.file_line) for other in working
    )
    return Zeroing(origin, "flat", works_elsewhere=is_shared and bool(origin.site.line))


def _below(check: ZerosChecked, top: int, seen: set[int]) -> Iterator[int]:
    """Yield the node and all that it was computed from, and add them to `seen`. Skip those that are in it."""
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
    zero_sites: dict[TensorId, Site] = {}
    nonzero: set[TensorId] = set()
    for operation in trace.operations():
        if not operation.are_zero or operation.name in ("zero_", "fill_"):
            continue
        first = operation.inputs[0]
        is_first_zero, *are_outputs_zero = operation.are_zero
        for output, is_zero in zip(operation.outputs, are_outputs_zero):
            if output.requires_grad:
                continue
            if not is_zero:
                nonzero.add(output.base)
            elif site := next((zero_sites[value.base] for value in operation.inputs if value.base in zero_sites), None):
                zero_sites[output.base] = site
            elif not is_first_zero or (output.id == first.id and output.base in nonzero):
                # In place, the input is the output, so only an earlier operation can show that it was not zero.
                zero_sites[output.base] = operation.site
    return zero_sites

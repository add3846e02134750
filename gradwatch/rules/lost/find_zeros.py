"""This module finds the operation that turns a leaf's gradient into zeros, and the line that computed an input of
zeros."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

from gradwatch.model.subjects import Leaf, Origin, Site
from gradwatch.model.trace import ForwardTrace, TensorId
from gradwatch.model.zeros import PRODUCTS, ZerosChecked


class Zeroing(NamedTuple):
    """Why a leaf's gradient is all zeros."""

    origin: Origin
    kind: Literal["flat", "factor", "constant input", "computed input", "dead input"]
    """The operation has no slope there, or multiplies by a constant zero; or the leaf multiplies an input of zeros,
    which is a constant, is computed from data, or comes from a ReLU. In the last two cases that is the origin."""
    is_direct: bool = False
    """This tells whether the operation acts on the leaf itself."""
    inputs: tuple[TensorId, ...] = ()
    """This holds the inputs of zeros, for a forward trace to account for."""
    works_elsewhere: bool = False
    """This tells whether another call of the same line, in the same pass, passed gradient on."""


def find_zeroings(check: ZerosChecked) -> dict[Leaf, Zeroing]:
    """Explain each leaf that got zeros. A constant factor is the cause only where there is no other."""
    edges = [(cause, child) for cause, children in check.zeroed.items() for child in children]
    edges = [(cause, child) for cause, child in edges if not _cancels_in_bias(check, cause, child)]
    relus = {place for place in check.zero_results if check.full_masks.isdisjoint(check.nodes[place].children)}
    causes: dict[Leaf, Zeroing] = {}
    for is_factor in (True, False):
        seen: set[int] = set()
        for cause, first in edges:
            if _is_constant_factor(check, cause) == is_factor and first not in seen:
                zeroing = _explain(check, cause, relus)
                for place in _below(check, first, seen):
                    if leaf := check.nodes[place].leaf:
                        causes[leaf] = zeroing._replace(is_direct=place == first)
    return causes


def _cancels_in_bias(check: ZerosChecked, cause: int, child: int) -> bool:
    """Terms that cancel in a bias leave the node's other gradients standing."""
    return check.nodes[child].is_vector and len(check.zeroed[cause]) < len(check.nodes[cause].children)


def _is_constant_factor(check: ZerosChecked, place: int) -> bool:
    return check.nodes[place].operation == "Mul" and len(check.nodes[place].children) == 1


def _explain(check: ZerosChecked, cause: int, dead_relus: set[int]) -> Zeroing:
    origin = check.origins[cause]
    if cause in check.zero_operands:
        return Zeroing(origin, "constant input", inputs=check.zero_operands[cause])
    if _is_constant_factor(check, cause):
        return Zeroing(origin, "factor")
    may_be_dead = dead_relus and (origin.operation in PRODUCTS or cause in dead_relus)
    if dead := may_be_dead and dead_relus.intersection(_below(check, cause, set())):
        earliest = min(dead, key=lambda place: check.nodes[place].number)
        return Zeroing(check.origins[earliest], "flat" if cause in dead else "dead input")
    working = (other for place, other in check.origins.items() if check.zeroed.get(place) == ())
    is_shared = any((other.operation, other.site.place) == (origin.operation, origin.site.place) for other in working)
    return Zeroing(origin, "flat", works_elsewhere=is_shared and bool(origin.site.line))


def _below(check: ZerosChecked, top: int, seen: set[int]) -> Iterator[int]:
    """Give the node and all that it was computed from, leaving out those already `seen`."""
    waiting = [top]
    while waiting:
        if (place := waiting.pop()) not in seen:
            seen.add(place)
            waiting += check.nodes[place].children
            yield place


def find_computed_zeros(trace: ForwardTrace) -> dict[TensorId, Site]:
    """Find the tensors without a graph that came out all zeros from values that were not, each with the line."""
    found: dict[TensorId, Site] = {}
    nonzero: set[TensorId] = set()
    for operation in trace.operations():
        if not operation.are_zero or operation.name in ("zero_", "fill_"):
            continue
        first, (is_first_zero, *are_zero) = operation.inputs[0], operation.are_zero
        for output, is_zero in zip(operation.outputs, are_zero):
            if output.requires_grad:
                continue
            if not is_zero:
                nonzero.add(output.base)
            elif site := next((found[value.base] for value in operation.inputs if value.base in found), None):
                found[output.base] = site
            elif not is_first_zero or (output.id == first.id and output.base in nonzero):
                found[output.base] = operation.site
    return found

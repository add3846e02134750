"""This module takes a loss apart into a weighted sum of terms, for the rule `misweighted-grad`.

That rule compares the weights of the micro-batches under gradient accumulation. `weigh` starts at the root of a
backward pass's autograd graph, and goes down through sums and constant factors. For `(a + b) / 4` it returns the terms
`a` and `b`, each with a weight of 0.25. An `Op` is a copy of one node of the graph. Its `inputs` have `None` for an
input without a gradient, and its `operands` leave those out.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from gradwatch.model.graph import COPIES, RESHAPES, Op, PassGraph
from gradwatch.model.losses import NLL

_MOST_NODES = 256
_UNCHANGED = COPIES | RESHAPES | {"Mean", "Sum"}
"""These change nothing where their input is a scalar too."""


class Term(NamedTuple):
    """This is one of the numbers that a loss is a weighted sum of."""

    node: int
    """This is the sequence number of its autograd node, by which the same term is known in another pass."""
    operation: str
    weight: float
    items: float | None
    """This counts the elements that it is the mean of, or is `None` if it is no mean."""
    is_of_tokens: bool
    """This tells whether `items` is taken for a count of tokens without padding: the term is an `nll_loss`, or a sum
    that the program divides by a whole number."""
    divisors: tuple[float, ...]
    """This holds the constants that it was divided by."""


class Loss(NamedTuple):
    """This describes the loss of one pass. `keeps_graph` tells whether `retain_graph` was set."""

    terms: tuple[Term, ...]
    keeps_graph: bool


def weigh(graph: PassGraph) -> Loss | None:
    """Return the terms of a pass's loss, or `None` if the pass does not start from one scalar with a gradient of 1."""
    if len(graph.roots) != 1 or graph.has_given_gradient or not _is_scalar(graph.roots[0]):
        return None
    terms = tuple(_terms(graph.roots[0]))
    return Loss(terms, graph.keeps_graph) if terms else None


def _terms(root: Op) -> Iterator[Term]:
    """Go down from the root through the linear operations on scalars. A `GradScaler`'s factor counts as no weight."""
    waiting: list[tuple[Op, float, tuple[float, ...]]] = [(root, 1.0, ())]
    for op, weight, divisors in waiting:  # the list grows as it is walked
        operands = op.operands
        number = _finite(op.attributes.get("number"))  # the constant operand of a `Mul` or a `Div`
        is_on_scalars = len(waiting) < _MOST_NODES and bool(operands) and all(map(_is_scalar, operands))
        if is_on_scalars and (op.name in _UNCHANGED or op.attributes.get("is_scale")):
            waiting.append((operands[0], weight, divisors))
        elif is_on_scalars and op.name in ("Add", "Sub"):
            sign = 1.0 if op.name == "Add" else -1.0
            factors = (1.0, sign * op.attributes.get("alpha", 1).real)
            waiting += ((operand, weight * factor, divisors) for operand, factor in zip(op.inputs, factors) if operand)
        elif is_on_scalars and op.name == "Neg":
            waiting.append((operands[0], -weight, divisors))
        elif is_on_scalars and op.name == "Mul" and number is not None:
            waiting.append((operands[0], weight * number, divisors))
        elif is_on_scalars and op.name == "Div" and number:
            if number % 1 == 0 and _sums_items(operands[0]):
                # A sum that is divided by a whole number is a mean by hand.
                yield Term(operands[0].order, "Sum", weight, items=number, is_of_tokens=True, divisors=divisors)
            else:
                waiting.append((operands[0], weight / number, (*divisors, number)))
        elif op.name != "Leaf":
            yield Term(op.order, op.name, weight, _items(op), op.name in NLL, divisors)


def _is_scalar(op: Op) -> bool:
    return len(op.shapes) == 1 and op.size == 1


def _finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


def _sums_items(op: Op) -> bool:
    return op.name == "Sum" or (op.name in NLL and not op.takes_mean)


def _items(op: Op) -> float | None:
    """Return the number of elements that an operation takes the mean of, or `None` if it takes no mean. For `nll_loss`
    those are the labels that are not ignored."""
    if op.name in NLL:
        return _finite(op.attributes.get("items"))
    sizes = (math.prod(shape) for operand, shape in zip(op.inputs, op.input_shapes) if operand)
    return next(sizes, None) if op.takes_mean else None

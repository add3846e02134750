"""Takes a loss apart into its terms, each with its weight and the number of elements that it is the mean of."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator

from gradwatch.model.requests import Measurement
from gradwatch.model.state_events import LossWeighed, Term
from gradwatch.observe import devices, private, reading, values
from gradwatch.observe.graph import children, operation_of
from gradwatch.observe.naming.sites import variables
from gradwatch.observe.private import AccumulateGrad, Node
from gradwatch.observe.probes.probe import Probe
from gradwatch.observe.tracking.running import Running

_MOST_NODES = 256
_UNCHANGED = frozenset({"ToCopy", "Clone", "View", "Squeeze", "Unsqueeze", "Alias", "Mean", "Sum"})
"""Where their input is a scalar too."""


class LossWeights(Probe):
    triggers = (Measurement.LOSS_WEIGHTS,)
    needed_by = ("misweighted-grad",)

    def before_backward(self, running: Running) -> None:
        observer, graph, call = self.observer, running.graph, running.call
        if len(graph.roots) != 1 or not graph.leaves or not private.is_scalar(graph.roots[0]):
            return
        if not (observer.schedule.sampled or devices.is_host(graph.leaves[0])):
            return
        if variables(call.frame).get("grad_tensors") is None and (
            terms := tuple(_terms(graph.roots[0], observer.scaled))
        ):
            observer.emit(LossWeighed(running.number, terms, call.keeps_graph))


def _terms(root: Node, scaled: Collection[int]) -> Iterator[Term]:
    """`scaled` are the nodes at which a `GradScaler` multiplied a loss, whose factor is left out."""
    waiting: list[tuple[Node, float, tuple[float, ...]]] = [(root, 1.0, ())]
    for node, weight, divisors in waiting:
        operation, below, number = operation_of(type(node)), children(node), private.sequence_number(node)
        is_linear = len(waiting) < _MOST_NODES and bool(below) and all(map(private.is_scalar, below))
        if is_linear and (operation in _UNCHANGED or number in scaled):
            waiting.append((below[0], weight, divisors))
        elif is_linear and operation in ("Add", "Sub"):
            factors = (1.0, private.alpha(node) * (1.0 if operation == "Add" else -1.0))
            edges = zip(node.next_functions, factors)
            waiting += ((child, weight * factor, divisors) for (child, _), factor in edges if child is not None)
        elif is_linear and operation == "Neg":
            waiting.append((below[0], -weight, divisors))
        elif is_linear and len(below) == 1 and (constant := _constant(node, operation)) is not None:
            if operation == "Mul":
                waiting.append((below[0], weight * constant, divisors))
            elif constant % 1 == 0 and _sums_items(below[0]):
                yield Term(private.sequence_number(below[0]), "Sum", weight, constant, True, divisors)  # a mean by hand
            else:
                waiting.append((below[0], weight / constant, (*divisors, constant)))
        elif type(node) is not AccumulateGrad:
            count = _count(node, operation)
            yield Term(number, operation, weight, count, operation.startswith("NllLoss"), divisors)


def _sums_items(node: Node) -> bool:
    operation = operation_of(type(node))
    return operation == "Sum" or (operation.startswith("NllLoss") and not private.takes_mean(node))


def _saved(node: Node, name: str) -> float | None:
    try:
        saved = private.plain_saved(node, name)
    except RuntimeError:  # it has been freed, and backward is about to say so
        return None
    if saved is None or not values.is_ordinary(saved) or saved.is_complex() or private.is_intercepted():
        return None
    value = reading.scalar(saved if saved.is_floating_point() else saved.float())
    return value if value is not None and math.isfinite(value) else None


def _constant(node: Node, operation: str) -> float | None:
    is_first_tracked = node.next_functions[0][0] is not None
    if operation == "Mul":
        return _saved(node, "other" if is_first_tracked else "self")
    return (_saved(node, "other") or None) if operation == "Div" and is_first_tracked else None


def _count(node: Node, operation: str) -> float | None:
    if operation != "Mean" and not private.takes_mean(node):
        return None
    if operation.startswith("NllLoss"):
        return _saved(node, "total_weight")
    shapes = private.input_shapes(node)
    return math.prod(shapes[0]) if shapes else None

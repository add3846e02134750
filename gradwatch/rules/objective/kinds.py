"""This module works out whether a tensor in an autograd graph holds logits, probabilities or log-probabilities.

That is its *kind*. A layer or an activation makes a kind, and indexing, joining, sums and constant factors keep it.
`wrong-activation` asks for the kind of what each loss is given. An `Op` is a node of the graph, from `model/graph.py`.
Its `inputs` have `None` for a tensor without a gradient, and its `operands` leave those out.
"""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

from gradwatch.model.graph import LAYOUT, Op, source_of
from gradwatch.model.losses import output_layer

_UNCHANGED = LAYOUT | {"Slice", "Select", "Index", "IndexSelect", "MaskedSelect", "Expand", "Unbind"}
_DEEPEST = 48


class Kind(enum.Enum):
    """These are the kinds of values that a classification loss may be given."""

    LOGITS = enum.auto()
    """This is the raw result of a trained layer."""
    PROBABILITIES = enum.auto()
    LOG_PROBABILITIES = enum.auto()


_MADE_BY = {
    "Softmax": Kind.PROBABILITIES,
    "Sigmoid": Kind.PROBABILITIES,
    "LogSoftmax": Kind.LOG_PROBABILITIES,
    "LogSigmoid": Kind.LOG_PROBABILITIES,
}


class Values(NamedTuple):
    """This describes a tensor whose kind is known."""

    kind: Kind
    sources: tuple[Op, ...]
    """It comes from these activations, or for logits from these layers."""
    path: frozenset[Op]
    """These are the operations from the sources to here."""
    is_direct: bool = True
    """This tells whether its values have only been reshaped or indexed since."""
    upper_bound: float = 1.0
    """Probabilities lie between 0 and this, which a sum or a factor can change."""
    gate: Op | None = None
    """This is the softmax whose weights it was last multiplied by, as in a mixture of experts, or `None`. A sum over
    all those weights is an average, which does not raise `upper_bound`."""


def width(op: Op) -> int:
    """Return the size of the axis, or axes, that a softmax or `logsumexp` normalises."""
    axes, shape = op.attributes["dim"], op.input_shapes[0]
    return math.prod(shape[axis] for axis in (axes if isinstance(axes, tuple) else (axes,))) if shape else 1


class Kinds:
    """This class works out the kinds in one graph, and remembers them."""

    def __init__(self) -> None:
        self._known: dict[Op, Values | None] = {}

    def of(self, op: Op | None, depth: int = 0) -> Values | None:
        """Describe the result of an operation, or return `None` if its kind is unknown."""
        if op is None or depth > _DEEPEST:
            return None
        if op not in self._known:
            values = self._derive(op, depth + 1)
            self._known[op] = values._replace(path=values.path | {op}) if values else None
        return self._known[op]

    def _derive(self, op: Op, depth: int) -> Values | None:
        """Work out an operation's kind from those of its inputs."""
        if op.name in _MADE_BY:
            return Values(_MADE_BY[op.name], (op,), frozenset())
        if op.name in _UNCHANGED:
            return self.of(op.inputs[0], depth)
        if layer := output_layer(op):
            return Values(Kind.LOGITS, (layer,), frozenset({layer}))
        if op.name in ("Cat", "Stack"):
            return _joined([self.of(part, depth) for part in op.inputs])
        if op.name == "Add":
            return self._sum(op, depth)
        if op.name in ("Mul", "Bmm", "Linear") and len(op.operands) == len(op.inputs) == 2:
            return self._product(op, depth)
        if op.name in ("Mul", "Div", "Mean", "Sum", "Relu", "Log", "Exp") and len(op.operands) == 1:
            values = self.of(op.operands[0], depth)
            return _changed(op, values._replace(is_direct=False)) if values else None
        return None

    def _sum(self, op: Op, depth: int) -> Values | None:
        """Describe the sum of two tensors, which has a kind if both have the same."""
        if len(op.operands) != 2 or op.attributes.get("alpha", 1) != 1:
            return None
        first, second = op.operands
        if first.name == "Add" and len(first.operands) == 1:  # Python's `sum` starts from 0
            first = first.operands[0]
        parts = self.of(first, depth), self.of(second, depth)
        if (joined := _joined(parts)) is None:
            return None
        upper_bound = joined.upper_bound if joined.gate else sum(part.upper_bound for part in parts if part)
        return joined._replace(is_direct=False, upper_bound=upper_bound)

    def _product(self, op: Op, depth: int) -> Values | None:
        """Describe a product in which one factor is probabilities `p`, or `1 - p`, which is the operation `Rsub`.

        It has the kind of the other factor. A matrix product also adds up along its inner axis.
        """
        for weights, weighted in (op.operands, op.operands[::-1]):
            complement = source_of(weights)
            weight_values = self.of(complement.inputs[0] if complement.name == "Rsub" else weights, depth)
            if not weight_values or weight_values.kind is not Kind.PROBABILITIES or not weight_values.is_direct:
                continue
            if (values := self.of(weighted, depth)) is None:
                continue
            sources = values.sources
            if values.kind is Kind.PROBABILITIES:
                sources += weight_values.sources
            gate = _gate(op, weights, weight_values, weighted, values)
            product = values._replace(sources=sources, is_direct=False, gate=gate)
            return product if op.name == "Mul" else _added_up(product, op.input_shapes[0][-1])
        return None


def _gate(product: Op, weights: Op, weight_values: Values, weighted: Op, values: Values) -> Op | None:
    """Return the softmax whose weights are broadcast over the other factor of a product, or `None`.

    If both factors are plain probabilities, the smaller is taken for the weights.
    """
    if values.kind is Kind.PROBABILITIES and values.is_direct and weighted.size < weights.size:
        weight_values = values
    softmax = weight_values.sources[0]
    is_elementwise = product.name == "Mul" and weighted.size == weights.size
    return softmax if len(weight_values.sources) == 1 and softmax.name == "Softmax" and not is_elementwise else None


def _joined(parts: list[Values | None] | tuple[Values | None, ...]) -> Values | None:
    """Describe a tensor that is put together from these parts, or return `None` unless all have one known kind."""
    known_parts = [part for part in parts if part]
    if len(known_parts) < len(parts) or len({part.kind for part in known_parts}) != 1:
        return None
    return Values(
        kind=known_parts[0].kind,
        sources=tuple(dict.fromkeys(source for part in known_parts for source in part.sources)),
        path=frozenset().union(*(part.path for part in known_parts)),
        is_direct=all(part.is_direct for part in known_parts),
        upper_bound=max(part.upper_bound for part in known_parts),
        gate=known_parts[0].gate if len({part.gate for part in known_parts}) == 1 else None,
    )


def _added_up(values: Values, count: int) -> Values:
    """Describe a sum of `count` of these values. Its upper bound grows, unless it covers all of a gate's weights."""
    is_average = values.gate is not None and width(values.gate) == count
    return values._replace(upper_bound=values.upper_bound if is_average else values.upper_bound * count, gate=None)


def _changed(op: Op, values: Values) -> Values | None:
    """Follow the values through an operation that has no other operand with a gradient."""
    if op.name == "Sum":
        return _added_up(values, math.prod(op.input_shapes[0]) // max(op.size, 1))
    values = values._replace(gate=None)
    if op.name == "Mean":
        return values
    if op.name == "Log":
        is_log = values.kind is Kind.PROBABILITIES and values.upper_bound <= 1
        return values._replace(kind=Kind.LOG_PROBABILITIES) if is_log else None
    if op.name == "Exp":
        return (
            values._replace(kind=Kind.PROBABILITIES, upper_bound=1.0) if values.kind is Kind.LOG_PROBABILITIES else None
        )
    if values.kind is Kind.LOGITS:  # a temperature, a mask or a ReLU
        is_divisor = op.name == "Div" and op.inputs[0] is None
        return None if is_divisor else values
    number = op.attributes.get("number", 0)  # the constant factor or divisor
    if not 0 < number < math.inf:
        return None
    return values._replace(upper_bound=values.upper_bound * number if op.name == "Mul" else values.upper_bound / number)

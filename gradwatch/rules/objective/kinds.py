"""This module tells whether a tensor in an autograd graph holds logits, probabilities or log-probabilities.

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
    most: float = 1.0
    """Probabilities lie between 0 and this, which a sum or a factor can change."""
    gate: Op | None = None
    """This is the softmax that last weighted it, as in a mixture. A sum over all those weights is an average."""


def width(op: Op) -> int:
    """Give the size of the axis, or axes, that a softmax or `logsumexp` normalises."""
    axes, shape = op.attributes["dim"], op.input_shapes[0]
    return math.prod(shape[axis] for axis in (axes if isinstance(axes, tuple) else (axes,))) if shape else 1


class Kinds:
    """This class works out the kinds in one graph, and remembers them."""

    def __init__(self) -> None:
        self._known: dict[Op, Values | None] = {}

    def of(self, op: Op | None, depth: int = 0) -> Values | None:
        """Describe the result of an operation, or give `None` if its kind is unknown."""
        if op is None or depth > _DEEPEST:
            return None
        if op not in self._known:
            found = self._derive(op, depth + 1)
            self._known[op] = found and found._replace(path=found.path | {op})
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
            given = self.of(op.operands[0], depth)
            return given and _changed(op, given._replace(is_direct=False))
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
        most = joined.most if joined.gate else sum(part.most for part in parts if part)
        return joined._replace(is_direct=False, most=most)

    def _product(self, op: Op, depth: int) -> Values | None:
        """Describe a product in which one factor is probabilities `p`, or `1 - p`. It has the kind of the
        other factor.
        """
        for weights, weighted in (op.operands, op.operands[::-1]):
            complement = source_of(weights)
            share = self.of(complement.inputs[0] if complement.name == "Rsub" else weights, depth)
            if not share or share.kind is not Kind.PROBABILITIES or not share.is_direct:
                continue
            if (values := self.of(weighted, depth)) is None:
                continue
            is_both = values.kind is Kind.PROBABILITIES
            gate = _gate(op, weights, share, weighted, values)
            product = values._replace(
                sources=values.sources + share.sources if is_both else values.sources, is_direct=False, gate=gate
            )
            return product if op.name == "Mul" else _added_up(product, op.input_shapes[0][-1])
        return None


def _gate(product: Op, weights: Op, share: Values, weighted: Op, values: Values) -> Op | None:
    """Give the softmax that weights a product, if any. If both factors come from one, it is the smaller, which is
    broadcast.
    """
    if values.kind is Kind.PROBABILITIES and values.is_direct and weighted.size < weights.size:
        share = values
    softmax = share.sources[0]
    is_whole_product = product.name == "Mul" and weighted.size == weights.size
    return softmax if len(share.sources) == 1 and softmax.name == "Softmax" and not is_whole_product else None


def _joined(parts: list[Values | None] | tuple[Values | None, ...]) -> Values | None:
    """Describe a tensor that is put together from these parts, or give `None` unless all have one known kind."""
    known = [part for part in parts if part]
    if len(known) < len(parts) or len({part.kind for part in known}) != 1:
        return None
    return Values(
        known[0].kind,
        tuple(dict.fromkeys(source for part in known for source in part.sources)),
        frozenset().union(*(part.path for part in known)),
        all(part.is_direct for part in known),
        max(part.most for part in known),
        known[0].gate if len({part.gate for part in known}) == 1 else None,
    )


def _added_up(values: Values, count: int) -> Values:
    """Describe a sum of `count` of these values. Its upper bound grows, unless it covers all of a gate's weights."""
    is_average = values.gate is not None and width(values.gate) == count
    return values._replace(most=values.most if is_average else values.most * count, gate=None)


def _changed(op: Op, given: Values) -> Values | None:
    """Follow the values through an operation that has no other operand with a gradient."""
    if op.name == "Sum":
        return _added_up(given, math.prod(op.input_shapes[0]) // max(op.size, 1))
    given = given._replace(gate=None)
    if op.name == "Mean":
        return given
    if op.name == "Log":
        is_log = given.kind is Kind.PROBABILITIES and given.most <= 1
        return given._replace(kind=Kind.LOG_PROBABILITIES) if is_log else None
    if op.name == "Exp":
        return given._replace(kind=Kind.PROBABILITIES, most=1.0) if given.kind is Kind.LOG_PROBABILITIES else None
    if given.kind is Kind.LOGITS:  # a temperature, a mask or a ReLU
        return given if op.name != "Div" or op.inputs[0] else None
    if not 0 < (number := op.attributes.get("number", 0)) < math.inf:
        return None
    return given._replace(most=given.most * number if op.name == "Mul" else given.most / number)

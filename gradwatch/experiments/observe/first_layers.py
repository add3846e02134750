"""This module finds the *first layers* of a graph, where the data enters it, and which rows a gradient reaches there.

The batch itself has no gradient. But each row of a first layer's result is made from one row of the batch, so the
gradient on that result shows which samples or positions an output depends on. The tests of `gradwatch check` for leaked
labels and for mixed or unused samples read their results there.

An `Op` is a node of the autograd graph. Its `inputs` have `None` for a tensor without a gradient, such as the data, and
its `operands` leave those out. `graph.users` returns the operations that take its result.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gradwatch.experiments.observe.extra_passes import Grads
from gradwatch.model.graph import LAYOUT, RESHAPES, Op, PassGraph, Size, source_of
from gradwatch.observe import private, reading
from gradwatch.observe.private import Node
from gradwatch.observe.reading import Array

NOISE = 1e-5
"""Less than this share of the largest gradient counts as none. An FFT leaves about 1e-8 where there is no path."""


class FirstLayer(NamedTuple):
    """A first layer is an operation whose every row of results is made from the same row of the data."""

    op: Op
    """The gradient is read at this operation's result."""
    rows: Size
    """This holds the leading axes of its result."""
    layer_op: Op
    """This is the layer itself. It differs from `op` where that is a reshape which gives the rows their axes back."""
    steps: tuple[Op, ...] = ()
    """Where a recurrent layer is unrolled, as on some devices, this has the first layer of each step, in the data's
    order."""

    @property
    def ops(self) -> tuple[Op, ...]:
        return self.steps or (self.op,)

    def magnitudes(self, grads_by_op: Mapping[Op, Grads], nodes: Mapping[Op, Node]) -> Array | None:
        """Return the largest gradient on each row, from those that an extra pass has returned, or `None` if none
        arrived."""
        if not any(op in grads_by_op for op in self.ops):
            return None
        grads = [grads_by_op.get(op, [None])[0] for op in self.ops]
        count = math.prod(self.rows) // len(grads)
        largest = reading.read([grad if grad is None else magnitude(grad).reshape(count, -1).amax(1) for grad in grads])
        own = np.reshape(
            [np.zeros(count) if magnitudes is None else magnitudes for magnitudes in largest.value()], self.rows
        )
        if self.op.name != "Recurrent":
            return own
        last_states = grads_by_op[self.op][1:3]  # the gradients of `h_n` and `c_n`
        return _through_time(own, last_states, nodes[self.op])


def _through_time(own: Array, states: Grads, node: Node) -> Array:
    """Add what a fused recurrent layer hides: it passes each step's and last state's gradient to earlier steps."""
    time = private.time_axis(node)
    steps = np.moveaxis(own, time, 0)
    magnitudes = steps.cumsum(0) if private.runs_in_reverse(node) else steps[::-1].cumsum(0)[::-1]
    if private.runs_both_ways(node):
        magnitudes = magnitudes + steps.cumsum(0)
    for state in states:
        if state is not None and state.ndim > 1 and state.shape[-2] == steps.shape[-1]:
            magnitudes = magnitudes + along(magnitude(state), -2)
    return np.moveaxis(magnitudes, 0, time)


def magnitude(grad: Tensor) -> Tensor:
    """Return a gradient's absolute values. NaNs become 0, since zero times an infinite derivative is no dependence."""
    return grad.abs().float().nan_to_num(0.0, 0.0, 0.0)


def along(magnitudes: Tensor | Array, axis: int) -> Array:
    """Return the largest at each index of an axis. A tensor is reduced on its device."""
    if isinstance(magnitudes, Tensor):
        return reading.array(magnitudes.movedim(axis, 0).reshape(magnitudes.shape[axis], -1).amax(1))
    return np.asarray(np.moveaxis(magnitudes, axis, 0).reshape(magnitudes.shape[axis], -1).max(1))


def reached(magnitudes: Tensor | Array, axis: int, noise: float = NOISE) -> set[int]:
    """Return the indices along an axis that get more than `noise` times the largest gradient."""
    largest = along(magnitudes, axis)
    return set(map(int, np.flatnonzero(largest > noise * largest.max())))


def find(graph: PassGraph) -> list[FirstLayer]:
    """Return the graph's first layers, leaving out any that depends on another of them."""
    layers = [layer for op in graph.ops if op.size and (layer := _as_first_layer(graph, op))]
    above = [layer.op for layer in layers]
    later: set[Op] = set()
    for op in above:
        above += (user for user in graph.users(op) if user not in later)
        later.update(graph.users(op))
    return _with_steps_joined([layer for layer in layers if layer.op not in later])


def _with_steps_joined(layers: list[FirstLayer]) -> list[FirstLayer]:
    """Join the steps of an unrolled recurrent layer into one first layer, with time as its first axis."""
    groups: dict[object, list[FirstLayer]] = {}
    for layer in layers:
        op = layer.layer_op
        # `slice_of` says which tensor a step takes its data from, and at which offset.
        is_step = "slice_of" in op.attributes and layer.op is op and op.inputs[1]
        key = (op.attributes["slice_of"][0], source_of(op.operands[0]), op.shape) if is_step else op
        groups.setdefault(key, []).append(layer)
    joined = []
    for first, *rest in groups.values():
        if rest:
            steps = sorted((layer.op for layer in (first, *rest)), key=lambda op: op.attributes["slice_of"])
            first = first._replace(rows=(len(steps), *first.rows), steps=tuple(steps))
        joined.append(first)
    return joined


def _as_first_layer(graph: PassGraph, op: Op) -> FirstLayer | None:
    """Return the operation as a first layer, if it is of a known kind and takes the data directly."""
    name = op.name
    takes_data = _takes_data(op)
    if name == "Linear" and takes_data:
        users = graph.users(op)
        is_unflattened = len(users) == 1 and users[0].name in RESHAPES and users[0].shape[-1:] == op.shape[-1:]
        top = users[0] if is_unflattened and len(op.shape) == 2 else op
        return FirstLayer(top, top.shape[:-1], op)
    is_table = name == "Embedding" or (name in ("Index", "IndexSelect") and _is_parameter(op.inputs[0]))
    if is_table or (takes_data and name in ("Bmm", "LayerNorm", "Recurrent")):
        has_samples = len(op.shape) > (2 if name == "Recurrent" else 1)  # a packed sequence has no axis of samples
        return FirstLayer(op, op.shape[:-1], op) if has_samples else None
    # The data may first meet a parameter element by element, as when positional embeddings are added to it.
    broadcasts_parameter = name in ("Add", "Mul", "Sub") and None in op.inputs and len(op.shape) > 1
    broadcasts_parameter = broadcasts_parameter and _is_parameter(op.operands[0]) and op.operands[0].size < op.size
    # A leaf with three axes that no module holds is taken for embeddings that were given `requires_grad`.
    is_input = op.leaf is not None and not op.leaf.is_parameter and not op.leaf.is_attribute and len(op.shape) == 3
    if broadcasts_parameter or is_input:
        return FirstLayer(op, op.shape[: 2 if len(op.shape) == 3 else 1], op)
    if name == "EmbeddingBag" or (takes_data and (name in ("Convolution", "GroupNorm") or "BatchNorm" in name)):
        return FirstLayer(op, op.shape[:1], op)
    return None


def _takes_data(layer: Op) -> bool:
    """Is a layer's input the data itself?

    That may have been given `requires_grad`, for an attack or a gradient penalty.
    """
    if not layer.inputs or (operand := layer.inputs[0]) is None:
        return bool(layer.inputs)
    leaf = source_of(operand, LAYOUT | {"BackwardHookFunction.apply"}).leaf
    return leaf is not None and not leaf.is_parameter and len(leaf.shape) != 3 and any(layer.inputs[1:])


def _is_parameter(op: Op | None) -> bool:
    return op is not None and source_of(op, LAYOUT | {"Slice"}).name == "Leaf"


def is_shared(graph: PassGraph, layer: FirstLayer) -> bool:
    """Return whether this layer's result is the same for every sample: repeated, as a table of positions is, or one
    row."""
    op = layer.op
    while (users := graph.users(op)) and users[0].name in LAYOUT | {"Slice", "Add", "Expand", "Repeat", "Mul"}:
        if users[0].size > op.size:
            return len(op.shape) < len(users[0].shape) or 1 in op.shape[:2]
        if len(users) > 1 or len(users[0].operands) > 1:
            break
        op = users[0]
    return math.prod(layer.rows) == 1

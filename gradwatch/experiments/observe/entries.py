"""Finds where the data enters a graph, and which of its rows a gradient reaches there."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gradwatch.experiments.observe.sweep import Grads
from gradwatch.model.graph import LAYOUT, RESHAPES, Op, PassGraph, Size, source_of
from gradwatch.observe import private
from gradwatch.observe.private import Node

NOISE = 1e-5
"""Less than this share of the largest gradient counts as none. An FFT leaves about 1e-8 where there is no path."""


class Entry(NamedTuple):
    """A first layer. Each row of its result is made from the same row of data that has no gradient."""

    op: Op
    rows: Size
    """The leading axes of its result."""
    layer: Op
    """It differs from `op` where that only gives the rows their axes back."""

    def sizes(self, grads: Grads, node: Node) -> Tensor | None:
        """How much gradient each row gets. A fused recurrent layer also passes it on to the earlier rows."""
        own = None if grads[0] is None else magnitude(grads[0]).reshape(*self.rows, -1).amax(-1)
        if self.op.name != "Recurrent":
            return own
        time = private.time_axis(node)
        steps = torch.zeros(self.rows, device="cpu") if own is None else own.cpu()
        steps = steps.movedim(time, 0)
        reached = steps.cumsum(0) if private.runs_in_reverse(node) else steps.flip(0).cumsum(0).flip(0)
        if private.runs_both_ways(node):
            reached = reached + steps.cumsum(0)
        for state in grads[1:3]:
            if state is not None and state.ndim > 1 and state.shape[-2] == steps.shape[-1]:
                reached = reached + magnitude(state).movedim(-2, 0).flatten(1).amax(1).cpu()
        return reached.movedim(0, time)


def magnitude(grad: Tensor) -> Tensor:
    """Zero times an infinite slope is NaN, which is no sign of a dependence."""
    return grad.abs().float().nan_to_num(0.0, 0.0, 0.0)


def along(sizes: Tensor, axis: int) -> list[float]:
    """The largest at each index of an axis."""
    return sizes.movedim(axis, 0).reshape(sizes.shape[axis], -1).amax(1).tolist()


def reached(sizes: Tensor, axis: int, noise: float = NOISE) -> set[int]:
    largest = along(sizes, axis)
    floor = noise * max(largest)
    return {index for index, size in enumerate(largest) if size > floor}


def find(graph: PassGraph) -> list[Entry]:
    found = [entry for op in graph.ops if op.size and (entry := _entry(graph, op))]
    above = [entry.op for entry in found]
    later: set[Op] = set()
    for op in above:
        above += (user for user in graph.users(op) if user not in later)
        later.update(graph.users(op))
    return [entry for entry in found if entry.op not in later]


def _entry(graph: PassGraph, op: Op) -> Entry | None:
    name, is_raw = op.name, _is_data(op)
    if name == "Linear" and is_raw:
        users = graph.users(op)
        is_unflattened = len(users) == 1 and users[0].name in RESHAPES and users[0].shape[-1:] == op.shape[-1:]
        top = users[0] if is_unflattened and len(op.shape) == 2 else op
        return Entry(top, top.shape[:-1], op)
    is_table = name == "Embedding" or (name in ("Index", "IndexSelect") and _is_parameter(op.inputs[0]))
    if is_table or (is_raw and name in ("Bmm", "LayerNorm", "Recurrent")):
        is_whole = len(op.shape) > (2 if name == "Recurrent" else 1)  # a packed sequence has no axis of samples
        return Entry(op, op.shape[:-1], op) if is_whole else None
    is_shifted = name in ("Add", "Mul", "Sub") and None in op.inputs and len(op.shape) > 1
    is_shifted = is_shifted and _is_parameter(op.operands[0]) and op.operands[0].size < op.size
    is_input = op.leaf is not None and not op.leaf.is_parameter and not op.leaf.is_attribute and len(op.shape) == 3
    if is_shifted or is_input:
        return Entry(op, op.shape[: 2 if len(op.shape) == 3 else 1], op)
    if name == "EmbeddingBag" or (is_raw and (name in ("Convolution", "GroupNorm") or "BatchNorm" in name)):
        return Entry(op, op.shape[:1], op)
    return None


def _is_data(layer: Op) -> bool:
    """Data may have been given `requires_grad`, for an attack or a gradient penalty."""
    if not layer.inputs or (operand := layer.inputs[0]) is None:
        return bool(layer.inputs)
    leaf = source_of(operand, LAYOUT | {"BackwardHookFunction.apply"}).leaf
    return leaf is not None and not leaf.is_parameter and len(leaf.shape) != 3 and any(layer.inputs[1:])


def _is_parameter(op: Op | None) -> bool:
    return op is not None and source_of(op, LAYOUT | {"Slice"}).name == "Leaf"


def is_shared(graph: PassGraph, entry: Entry) -> bool:
    """Is its result repeated for every sample, as a table of positions is?"""
    op = entry.op
    while (users := graph.users(op)) and users[0].name in LAYOUT | {"Slice", "Add", "Expand", "Repeat", "Mul"}:
        if users[0].size > op.size:
            return len(op.shape) < len(users[0].shape) or 1 in op.shape[:2]
        if len(users) > 1 or len(users[0].operands) > 1:
            break
        op = users[0]
    return math.prod(entry.rows) == 1

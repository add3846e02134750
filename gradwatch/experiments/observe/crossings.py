"""This module finds the operations at which a model mixes its samples, or lets a position see later ones.

It watches an extra backward pass (see `extra_passes.py`) that starts from a few samples or positions. A *crossing* is
an operation whose result has gradient only at those, while its operand has some elsewhere: *stray* gradient. A
statistic over the samples, such as a mean, is meant, and counts as no crossing.
"""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor

from gradwatch.experiments.events import Crossing
from gradwatch.experiments.observe.extra_passes import Grads
from gradwatch.experiments.observe.first_layers import magnitude, reached
from gradwatch.model.graph import Op, PassGraph

_STATISTICS = frozenset({"Mean", "Sum", "Var", "Std", "VarMean", "StdMean", "Median", "Amax", "Amin", "Max", "Min"})
_STATISTICS |= {"LinalgVectorNorm", "Norm", "Nanmean", "Quantile"}


class Crossings:
    """This visitor of an extra pass collects the crossings. Past each it drops the stray gradient, so that the next
    shows.

    The axis of samples or of time is recognised only by its `size`. `allowed` are the indices that may have gradient.
    """

    def __init__(self, graph: PassGraph, size: int, allowed: Collection[int], is_time: bool) -> None:
        self.found: list[Crossing] = []
        self.has_statistics = False
        """This is true if a statistic of the batch, such as a mean, was met. That is meant, and so it is held fixed."""
        self._graph, self._size, self._allowed, self._is_time = graph, size, set(allowed), is_time
        self._axis: int | None = None
        """This is the axis of the samples in the current operation's result, where that is as it should be."""

    def arrive(self, op: Op, grads: Grads) -> Grads:
        """Check the gradient of an operation's result. If it is stray already, the sum of several paths has done it."""
        self._axis = None
        if len(grads) > 1 or grads[0] is None:
            return grads
        self._axis, stray = self._good_and_stray_axis(grads[0])
        if stray is None:
            return grads
        # No one operation has done it: the sum of several ways has, as in `x + x[order]`.
        users = self._graph.users(op) or [op]
        module = users[0].module if len({user.module for user in users}) == 1 else ""
        self.found.append(Crossing(Op("Add", op.shapes, users[0].order, users[0].site, module), op.shape, False))
        return [self._without_stray(grads[0], stray)]

    def leave(self, op: Op, grad: Tensor) -> Tensor | None:
        """Check the gradient that an operation passes to an operand, and note a crossing if it is stray."""
        if (stray := self._good_and_stray_axis(grad)[1]) is None:
            return grad
        if not self._is_time and op.name in _STATISTICS and _reduces(op, stray):
            self.has_statistics = True
            return None
        self.found.append(Crossing(op, tuple(grad.shape), self._axis is not None))
        is_same = self._axis is not None and grad.shape[self._axis : self._axis + 1] == (self._size,)
        return self._without_stray(grad, self._axis if is_same and self._axis is not None else stray)

    def _good_and_stray_axis(self, grad: Tensor) -> tuple[int | None, int | None]:
        """Return an axis of the right size without stray gradient, or else, as the second value, one that has some."""
        if self._is_time:
            axes = [axis for axis, size in enumerate(grad.shape) if size == self._size and grad.ndim > 2]
        else:  # the last axis holds features, and any other may hold the samples flattened with something else
            axes = [axis for axis, size in enumerate(grad.shape[: max(grad.ndim - 1, 1)]) if size % self._size == 0]
        exact = [axis for axis in axes if grad.shape[axis] == self._size]
        if not exact or not grad.numel():
            return None, None
        sizes = magnitude(grad)
        for axis in sorted(axes, key=lambda axis: axis not in exact):
            indexes, repeats = reached(sizes, axis), grad.shape[axis] // self._size
            if self._is_time:
                if indexes <= self._allowed:
                    return axis, None
            elif keeps_apart(indexes, self._allowed, repeats):
                return axis if repeats == 1 else None, None
        return None, exact[0] if grad.ndim > 1 else None  # a vector may be one of features

    def _without_stray(self, grad: Tensor, axis: int) -> Tensor:
        stray = torch.tensor([index for index in range(self._size) if index not in self._allowed], device=grad.device)
        return grad.index_fill(axis, stray, 0)


def _reduces(op: Op, axis: int) -> bool:
    """Does a reduction such as `mean` run over this axis?"""
    axes = op.attributes.get("dim")
    axes = (axes,) if isinstance(axes, int) else axes
    return not axes or axis in [reduced % len(op.input_shapes[0]) for reduced in axes]


def keeps_apart(indexes: set[int], seeded: set[int], repeats: int) -> bool:
    """Does gradient at these `indexes` fit the `seeded` samples?

    They may be reordered, and have `repeats` rows each.
    """
    if repeats > 1:
        return len(indexes) <= repeats * len(seeded)
    return indexes <= seeded or len(indexes) == len(seeded)

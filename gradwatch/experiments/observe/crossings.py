"""This module finds the operations at which a model mixes its samples, or lets a position see later ones.

The experiments of `gradwatch check` use it to choose the line to blame. It watches an extra backward pass (see
`extra_passes.py`) that starts from a few *seeded* samples or positions. A *crossing* is an operation whose result has
gradient only at those, while its operand has some elsewhere: *stray* gradient. A statistic over the samples, such as a
mean, is meant, and counts as no crossing. An `Op` is a node of the autograd graph.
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
        self._graph = graph
        self._size = size
        self._allowed = set(allowed)
        self._is_time = is_time
        self._axis: int | None = None
        """This is the axis of samples or of time in the current operation's result. It is `None` unless one was found
        that has no stray gradient."""

    def arrive(self, op: Op, grads: Grads) -> Grads:
        """Check the gradient of an operation's result. If it is stray already, the sum of several paths has done it."""
        self._axis = None
        if len(grads) > 1 or grads[0] is None:
            return grads
        self._axis, stray = self._good_and_stray_axis(grads[0])
        if stray is None:
            return grads
        # No one operation has done it: the sum of several paths has, as in `x + x[order]`.
        users = self._graph.users(op) or [op]
        module = users[0].module if len({user.module for user in users}) == 1 else ""
        implied_sum = Op("Add", op.shapes, users[0].order, users[0].site, module)
        self.found.append(Crossing(implied_sum, op.shape, is_direct=False))
        return [self._without_stray(grads[0], stray)]

    def leave(self, op: Op, grad: Tensor) -> Tensor | None:
        """Check the gradient that an operation passes to an operand, and note a crossing if it is stray."""
        _, stray = self._good_and_stray_axis(grad)
        if stray is None:
            return grad
        if not self._is_time and op.name in _STATISTICS and _reduces(op, stray):
            self.has_statistics = True
            return None
        self.found.append(Crossing(op, tuple(grad.shape), is_direct=self._axis is not None))
        if self._axis is not None and grad.shape[self._axis : self._axis + 1] == (self._size,):
            stray = self._axis  # several axes may have this size, so prefer the one that the result has
        return self._without_stray(grad, stray)

    def _good_and_stray_axis(self, grad: Tensor) -> tuple[int | None, int | None]:
        """Return `(axis, None)` for an axis of the right size without stray gradient, or else `(None, axis)` for one
        that has some.

        Return `(None, None)` if no axis has the right size, or if the samples are kept apart on a flattened axis.
        """
        if self._is_time:
            axes = [axis for axis, size in enumerate(grad.shape) if size == self._size and grad.ndim > 2]
        else:  # the last axis holds features, and any other may hold the samples flattened with something else
            axes = [axis for axis, size in enumerate(grad.shape[: max(grad.ndim - 1, 1)]) if size % self._size == 0]
        exact = [axis for axis in axes if grad.shape[axis] == self._size]
        if not exact or not grad.numel():
            return None, None
        magnitudes = magnitude(grad)
        for axis in sorted(axes, key=lambda axis: axis not in exact):
            indexes, repeats = reached(magnitudes, axis), grad.shape[axis] // self._size
            if self._is_time:
                if indexes <= self._allowed:
                    return axis, None
            elif keeps_apart(indexes, self._allowed, repeats):
                return (axis, None) if repeats == 1 else (None, None)
        if grad.ndim == 1:  # a vector may be one of features
            return None, None
        return None, exact[0]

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

"""This module finds a model's predictions in the graph of its loss, and makes the gradient that an experiment sends
back.

That gradient is random on a few chosen rows and zero elsewhere, so it reaches only what those rows depend on.
`future.py` and `samples.py` use it for the tests of `gradwatch check` for leaked labels and mixed samples. An `Op` is a
node of the autograd graph, and a `ClassTerm` is a classification loss with its scores and labels.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gradwatch.model import losses
from gradwatch.model.graph import Op, PassGraph, Size, below


class Prediction(NamedTuple):
    """The predictions are operand number `operand` of `consumer`, the operation of the loss that takes them."""

    consumer: Op
    operand: int
    rows: Size
    """This is its shape without the classes, with the axes that were flattened on the way to the loss."""
    class_axis: int | None = None
    """This is the operand's axis of classes, or `None` if the loss is no classification."""

    @classmethod
    def of(cls, term: losses.ClassTerm) -> Prediction:
        return cls(term.op, term.operand, losses.unflattened(term), term.axis)

    def gradient_for(self, chosen: Tensor, device: torch.device) -> Tensor:
        """Return a gradient that is random on the rows where `chosen` is 1, and zero elsewhere.

        Equal numbers could cancel, as in a normalisation. They are drawn from a generator of our own.
        """
        shape = self.consumer.input_shapes[self.operand]
        generator = torch.Generator().manual_seed(0)
        if (axis := self.class_axis) is None:
            return (torch.randn(shape, generator=generator, device="cpu") * chosen.view(shape)).to(device)
        classes = torch.randn(shape[axis], *[1] * (len(shape) - axis - 1), generator=generator, device="cpu")
        return chosen.view(*shape[:axis], 1, *shape[axis + 1 :]).to(device) * classes.to(device)


def predictions(graph: PassGraph) -> Iterator[Prediction]:
    """Yield the scores of classification losses, and then the last tensors before the loss is reduced to one number."""
    terms = losses.class_terms(graph)
    yield from map(Prediction.of, terms)

    def is_reduced(op: Op) -> bool:
        return op.name in ("Mean", "Sum") or all(math.prod(shape) == 1 for shape in op.input_shapes)

    for op in below(graph.roots, is_reduced):
        if op.name not in losses.NLL:
            for index, (operand, shape) in enumerate(zip(op.inputs, op.input_shapes)):
                size = math.prod(shape)
                is_reduced_here = size > 1 and op.size < size
                if operand and is_reduced_here and operand.name not in ("Mean", "Sum"):
                    yield Prediction(op, index, shape)

"""Finds the predictions of a loss, and makes gradients for a chosen few of them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gradwatch.model import losses
from gradwatch.model.graph import Op, PassGraph, Size, below


class Prediction(NamedTuple):
    """This is an operand of the operation that takes the predictions."""

    taker: Op
    operand: int
    rows: Size
    """This is its shape without the classes, with the axes that were flattened on the way to the loss."""
    class_axis: int | None = None

    @classmethod
    def of(cls, term: losses.ClassTerm) -> Prediction:
        return cls(term.op, term.operand, losses.unflattened(term), term.axis)

    def seed(self, chosen: Tensor, device: torch.device) -> Tensor:
        """Draw random numbers for the chosen rows, from a generator of our own. Equal ones could cancel, as in
        a norm."""
        shape, generator = self.taker.input_shapes[self.operand], torch.Generator().manual_seed(0)
        if (axis := self.class_axis) is None:
            return (torch.randn(shape, generator=generator, device="cpu") * chosen.view(shape)).to(device)
        classes = torch.randn(shape[axis], *[1] * (len(shape) - axis - 1), generator=generator, device="cpu")
        return chosen.view(*shape[:axis], 1, *shape[axis + 1 :]).to(device) * classes.to(device)


def predictions(graph: PassGraph) -> Iterator[Prediction]:
    """Give the predictions of classifiers, and then the last tensors on the way to the loss that are not yet one
    number."""
    terms = losses.class_terms(graph)
    yield from map(Prediction.of, terms)

    def is_reduced(op: Op) -> bool:
        return op.name in ("Mean", "Sum") or all(math.prod(shape) == 1 for shape in op.input_shapes)

    for op in below(graph.roots, is_reduced):
        if op.name not in losses.NLL:
            for index, (operand, shape) in enumerate(zip(op.inputs, op.input_shapes)):
                if (
                    operand
                    and math.prod(shape) > 1
                    and operand.name not in ("Mean", "Sum")
                    and op.size < math.prod(shape)
                ):
                    yield Prediction(op, index, shape)

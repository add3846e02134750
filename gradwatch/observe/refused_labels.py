"""This module describes a classification loss that has ended the program, because a label was not among its classes."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from torch import Tensor

from gradwatch.model.graph import LabelRefused
from gradwatch.observe.graph import Graph, operands, operation_of, sole_leaf
from gradwatch.observe.naming import sites

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_OUT_OF_BOUNDS = re.compile(r"Target (-?\d+) is out of bounds")


def explain(observer: Observer, error: BaseException) -> None:
    """Tell `wrong-labels` of an `IndexError` from `cross_entropy` or `nll_loss`, and of the layer that has too few
    outputs.

    On CUDA such a label fails an assertion on the device, later and elsewhere, so it is not described.
    """
    if type(error) is not IndexError or not (found := _OUT_OF_BOUNDS.match(str(error))):
        return
    site, frames, _ = sites.unwound(error.__traceback__)
    is_loss = frames and frames[0].f_code.co_name in ("cross_entropy", "nll_loss")
    scores = sites.variables(frames[0]).get("input") if is_loss else None
    if type(scores) is not Tensor or not scores.ndim or not scores.requires_grad:
        return
    classes = scores.shape[min(1, scores.ndim - 1)]
    layers = (node for node in Graph([scores]).nodes if operation_of(type(node)) in ("Linear", "Convolution"))
    edge = next((operands(layer)[1][0] for layer in layers), None)
    weight = None if edge is None else sole_leaf(edge)
    made_at = observer.registry.note(weight).leaf.made_at if weight is not None and classes in weight.shape else None
    observer.emit(LabelRefused(site, int(found[1]), classes, made_at))

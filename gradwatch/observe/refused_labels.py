"""This module describes a classification loss that has ended the program, because a label was not among its classes.

The observer calls `explain` with any exception that ends the watched code. The result is an event for the rule
`wrong-labels`.
"""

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
    """Emit `LabelRefused` if the error is PyTorch's "Target … is out of bounds" from `cross_entropy` or `nll_loss`, on
    scores that require grad.

    On CUDA such a label fails an assertion on the device, later and elsewhere, so it is not described.
    """
    if type(error) is not IndexError or not (match := _OUT_OF_BOUNDS.match(str(error))):
        return
    site, frames, _ = sites.unwound(error.__traceback__)
    is_loss = frames and frames[0].f_code.co_name in ("cross_entropy", "nll_loss")
    scores = sites.variables(frames[0]).get("input") if is_loss else None
    if type(scores) is not Tensor or not scores.ndim or not scores.requires_grad:
        return
    classes = scores.shape[1 if scores.ndim > 1 else 0]
    weight = _last_layer_weight(scores)
    made_at = observer.registry.note(weight).leaf.made_at if weight is not None and classes in weight.shape else None
    leaves = observer.registry.known_leaves(Graph([scores]).leaves)
    observer.emit(LabelRefused(site, label=int(match[1]), classes=classes, layer=made_at, leaves=leaves))


def _last_layer_weight(scores: Tensor) -> Tensor | None:
    """Return the weight of the linear or convolutional layer nearest to the scores, if it is a trainable leaf."""
    for node in Graph([scores]).nodes:
        if operation_of(type(node)) in ("Linear", "Convolution"):
            weight_node, _ = operands(node)[1]  # after the input
            return None if weight_node is None else sole_leaf(weight_node)
    return None

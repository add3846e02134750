"""This module computes gradients for `gradwatch.why` and `gradwatch.terms` so that no `.grad` changes, the graph stays
usable, and no running watch counts them as the program's. The program's own hooks on tensors and nodes do run, as in
any `autograd.grad`."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from gradwatch.observe import private
from gradwatch.observe.graph import Graph, node_of
from gradwatch.observe.hooks.fetches import FETCHES


@contextmanager
def on_the_side(graph: Graph) -> Iterator[None]:
    """Hide the calls of `autograd.grad` inside from any watch, and undo what they add to retained gradients.

    `autograd.grad` adds to the `.grad` of each result on which `retain_grad()` was called. The graph does not lead to
    those tensors, so they are looked for among all Python's objects.
    """
    nodes = set(graph.nodes)
    retaining = [x for x in gc.get_objects() if type(x) is Tensor and _retains_grad(x) and node_of(x) in nodes]
    grads = list(map(private.get_grad, retaining))
    was_asking, FETCHES.is_asking = FETCHES.is_asking, True
    try:
        yield
    finally:
        FETCHES.is_asking = was_asking
        for tensor, grad in zip(retaining, grads):
            private.GRAD.__set__(tensor, grad)


def gradients(loss: Tensor, tensors: Sequence[Tensor]) -> Sequence[Tensor | None]:
    """Return the gradient of the sum of `loss` for each tensor, or `None` where it gets none. Call it inside
    `on_the_side`."""
    return torch.autograd.grad(loss, tensors, torch.ones_like(loss), retain_graph=True, allow_unused=True)


def has_hidden_leaves(graph: Graph) -> bool:
    """Return whether the graph has a reentrant checkpoint, whose weights join it only during `backward()`."""
    return any(kind.__name__ == private.REENTRANT_NODE for kind in graph.kinds)


def _retains_grad(tensor: Tensor) -> bool:
    """Return `tensor.retains_grad`. Under torch 2.6 a Python object can outlive its tensor, and then raises."""
    try:
        return tensor.retains_grad
    except RuntimeError:
        return False

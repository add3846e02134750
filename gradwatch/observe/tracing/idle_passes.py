"""Follows what a model gives without gradients, to see whether training goes on to use it."""

from __future__ import annotations

import torch

from gradwatch.observe.graph import node_of
from gradwatch.observe.tracing.tags import Operation, Tags

_DRAWS = ("multinomial", "normal", "bernoulli")


class IdlePasses:
    def __init__(self) -> None:
        self.is_used = False
        """Whether something made from it has gone into a tensor with a graph."""
        self.is_drawn_from = False
        """Whether it has set the chances of a random draw, as a policy does."""
        self._values = Tags[bool]()

    def follow(self, operation: Operation) -> None:
        if not operation.uses_values:
            return
        is_source = not torch.is_grad_enabled() and any(x.requires_grad and x.is_leaf for x in operation.inputs)
        if is_source or self._values.of(operation.inputs):
            self.is_drawn_from |= operation.name in _DRAWS
            for output in operation.inputs[:1] if operation.name == "__setitem__" else operation.outputs:
                self.is_used |= node_of(output) is not None
                if not output.requires_grad:
                    self._values[output] = True

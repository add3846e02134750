"""This module puts hooks on autograd nodes for the length of one backward pass, to read the gradients in them.

The searches for NaN, zeros, underflow and the sample behind a spike all use it, and so does `--record`, to measure the
terms of a loss.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

from torch import Tensor

from gradwatch.model.errors import own_failure
from gradwatch.observe import private
from gradwatch.observe.patching import unseen
from gradwatch.observe.private import Node

Grads = Sequence[Tensor | None]
_K = TypeVar("_K")


class NodeHooks(Generic[_K]):
    """These hooks only read. A failure in one turns them all off, and is raised by `remove`, after the pass."""

    def __init__(self, nodes: Iterable[tuple[_K, Node]], check: Callable[[_K, Grads, Grads], None]) -> None:
        """Have `check(key, grad_inputs, grad_outputs)` called after each node has run.

        As in `Node.register_hook`, the node received `grad_outputs` and computed `grad_inputs` from them.
        """
        self._check: Callable[[_K, Grads, Grads], None] | None = check
        self._failure: Exception | None = None
        self._handles = [node.register_hook(functools.partial(self._run, key)) for key, node in nodes]

    @unseen  # by `torch.compile`
    def _run(self, key: _K, grad_inputs: Grads, grad_outputs: Grads) -> None:
        try:
            with private.without_torch_function():
                if self._check:
                    self._check(key, grad_inputs, grad_outputs)
        except own_failure() as error:  # any `Exception`, unless the program's signal handler raised it
            self._failure, self._check = error, None

    def remove(self) -> None:
        self._check = None
        for handle in self._handles:
            handle.remove()
        if self._failure:
            raise self._failure

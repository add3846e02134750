"""This module holds hooks on graph nodes, for the length of one backward pass."""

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
    """They only read. A failure of theirs waits until the pass is over, so that it cannot break it."""

    def __init__(self, nodes: Iterable[tuple[_K, Node]], check: Callable[[_K, Grads, Grads], None]) -> None:
        """`check` gets a node's key, the gradients that the node made, and those that it was given."""
        self._check: Callable[[_K, Grads, Grads], None] | None = check
        self._failure: Exception | None = None
        self._handles = [node.register_hook(functools.partial(self._run, key)) for key, node in nodes]

    @unseen
    def _run(self, key: _K, made: Grads, given: Grads) -> None:
        try:
            with private.without_torch_function():
                if self._check:
                    self._check(key, made, given)
        except own_failure() as error:
            self._failure, self._check = error, None

    def remove(self) -> None:
        self._check = None
        for handle in self._handles:
            handle.remove()
        if self._failure:
            raise self._failure

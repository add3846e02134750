"""This module gives each tensor of a *forward trace* a lasting number, and describes it as a plain `Value`.

A forward trace is the list of operations that some rules ask for, and they follow a tensor through it by that number.
Python reuses an `id` as soon as its object dies, so each tensor is held by a weak reference, which also tells when it
died. The `Recorder` in `recorder.py` describes each operation's inputs and outputs through `TensorIds`.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradwatch.model.subjects import Leaf
from gradwatch.model.trace import NodeId, TensorId, Value
from gradwatch.observe import private, values
from gradwatch.observe.graph import Graph, node_of, operation_of
from gradwatch.observe.private import Node, Ref

_MOST_WALKS = 16
"""One trace walks at most this many graphs to fill in `made_from`."""
_new_id = itertools.count(1).__next__


def node_id(node: Node) -> NodeId:
    return private.sequence_number(node), operation_of(type(node))


class TensorIds:
    """This class numbers the tensors of one trace, and keeps none of them alive."""

    def __init__(self, leaf_of: Callable[[Tensor], Leaf | None]) -> None:
        """`leaf_of` returns the `Leaf` that stands for a trained tensor, and `None` for any other."""
        self.follows_memory = False
        """If true, a tensor without a graph that shares the memory of a traced result gets that as its `alias_of`."""
        self.walks_earlier_graphs = False
        """If true, a tensor whose graph was made outside the trace gets that graph's leaves as its `made_from`."""
        self._leaf_of = leaf_of
        self._known: dict[int, tuple[Ref, Value]] = {}
        """What is known of each tensor is kept by its `id`."""
        self._refs: dict[int, tuple[Ref, int, TensorId]] = {}
        """By the `id` of each weak reference, this holds the reference, its tensor's `id` and its number."""
        self._dead: list[Ref] = []
        """The weak references append themselves here. That runs no Python code, in which a Ctrl-C could be lost."""
        self._memory: dict[int, tuple[weakref.ref[Any], TensorId]] = {}
        """This maps the `id` of a storage to the traced result that it holds."""
        self._walks = 0

    def find(self, tensor: object) -> Value | None:
        """Return the latest description of a tensor, or `None` if the trace has not met it."""
        ref, value = self._known.get(id(tensor), (None, None))
        return value if ref is not None and ref() is tensor else None

    def describe(self, tensor: Tensor, is_result: bool = False) -> Value:
        """Describe the tensor as it is now. `is_result` is true if a traced operation has just returned it."""
        before = self.find(tensor)
        node = node_of(tensor)
        base = private.base(tensor)
        number = before.id if before else _new_id()
        alias_of = before.alias_of if before else None
        made_from = before.made_from if before else ()
        is_from_outside = not before and not is_result
        if self.follows_memory and node is None and (is_result or is_from_outside):
            alias_of = self._note_memory(tensor, number, is_result) or alias_of
        if self.walks_earlier_graphs and node is not None and is_from_outside and self._walks < _MOST_WALKS:
            self._walks += 1
            made_from = tuple(filter(None, map(self._leaf_of, Graph([tensor]).leaves)))
        value = Value(
            id=number,
            leaf=self._leaf_of(tensor),
            requires_grad=tensor.requires_grad,
            node=None if node is None else node_id(node),
            size=tensor.numel(),
            ndim=tensor.dim(),
            is_discrete=not (tensor.is_floating_point() or tensor.is_complex()),
            base=number if base is tensor else (self.find(base) or self.describe(base, is_result)).id,
            alias_of=alias_of,
            made_from=made_from,
        )
        if value == before:
            return before
        ref = self._known[id(tensor)][0] if before else Ref(tensor, self._dead.append)
        self._known[id(tensor)] = ref, value
        self._refs[id(ref)] = ref, id(tensor), number
        return value

    def _note_memory(self, tensor: Tensor, number: TensorId, is_result: bool) -> TensorId | None:
        """For a result, remember that its storage holds it, and return `None`. For any other tensor, return the number
        of the result whose storage it shares, if there is one."""
        if not values.is_ordinary(tensor) or not private.has_storage(tensor):
            return None
        storage = tensor.untyped_storage()  # its Python object lasts as long as the memory does
        if is_result:
            self._memory[id(storage)] = weakref.ref(storage), number
            return None
        ref, result = self._memory.get(id(storage), (None, None))
        return result if ref is not None and ref() is storage else None

    def take_dead(self) -> list[TensorId]:
        """Return the tensors that have died since the last call."""
        numbers = []
        while self._dead:
            ref, key, number = self._refs.pop(id(self._dead.pop()))
            if key in self._known and self._known[key][0] is ref:
                del self._known[key]
            numbers.append(number)
        return numbers

"""This module gives each tensor of a forward trace a lasting number, and describes it as a plain `Value`.

Python reuses an `id` as soon as its object dies, so each tensor is held by a weak reference, which also tells when it
died. The `Recorder` in `recorder.py` describes each operation's inputs and outputs through it.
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
_new_id = itertools.count(1).__next__


def node_id(node: Node) -> NodeId:
    return private.sequence_number(node), operation_of(type(node))


class TensorIds:
    """This class numbers the tensors of one trace, and keeps none of them alive."""

    def __init__(self, leaf_of: Callable[[Tensor], Leaf | None]) -> None:
        self.follows_memory = self.walks_earlier_graphs = False
        """This is true if `alias_of`, and whether `made_from`, is filled in."""
        self._leaf_of = leaf_of
        self._known: dict[int, tuple[Ref, Value]] = {}
        """What is known of each tensor is kept by its `id`."""
        self._refs: dict[int, tuple[Ref, int, TensorId]] = {}
        """These are kept by the `id` of the reference, which is all that a notice of death gives."""
        self._dead: list[Ref] = []
        """The weak references append themselves here. That runs no Python code, in which a Ctrl-C could be lost."""
        self._memory: dict[int, tuple[weakref.ref[Any], TensorId]] = {}
        """This maps the `id` of a storage to the traced result that it holds."""
        self._walks = 0

    def find(self, tensor: object) -> Value | None:
        """Return the latest description of a tensor, or `None` if the trace has not met it."""
        entry = self._known.get(id(tensor))
        return entry[1] if entry and entry[0]() is tensor else None

    def describe(self, tensor: Tensor, is_result: bool = False) -> Value:
        """Describe the tensor as it is now. `is_result` tells that a traced operation has just given it."""
        before, node, base = self.find(tensor), node_of(tensor), private.base(tensor)
        number = before.id if before else _new_id()
        alias_of, made_from = (before.alias_of, before.made_from) if before else (None, ())
        if self.follows_memory and node is None and (is_result or not before):
            alias_of = self._note_memory(tensor, number, is_result) or alias_of
        if self.walks_earlier_graphs and node is not None and not (before or is_result) and self._walks < _MOST_WALKS:
            self._walks += 1
            made_from = tuple(filter(None, map(self._leaf_of, Graph([tensor]).leaves)))
        value = Value(
            number,
            self._leaf_of(tensor),
            tensor.requires_grad,
            None if node is None else node_id(node),
            tensor.numel(),
            tensor.dim(),
            not (tensor.is_floating_point() or tensor.is_complex()),
            number if base is tensor else (self.find(base) or self.describe(base, is_result)).id,
            alias_of,
            made_from,
        )
        if value == before:
            return before
        ref = self._known[id(tensor)][0] if before else Ref(tensor, self._dead.append)
        self._known[id(tensor)], self._refs[id(ref)] = (ref, value), (ref, id(tensor), number)
        return value

    def _note_memory(self, tensor: Tensor, number: TensorId, is_result: bool) -> TensorId | None:
        """Remember which result a block of memory holds, or look that up for a tensor that came from elsewhere."""
        if not values.is_ordinary(tensor) or not private.has_storage(tensor):
            return None
        storage = tensor.untyped_storage()  # its Python object lasts as long as the memory does
        if is_result:
            self._memory[id(storage)] = weakref.ref(storage), number
            return None
        entry = self._memory.get(id(storage))
        return entry[1] if entry and entry[0]() is storage else None

    def take_dead(self) -> list[TensorId]:
        """Return the tensors that have died since the last call."""
        numbers = []
        while self._dead:
            ref, key, number = self._refs.pop(id(self._dead.pop()))
            if key in self._known and self._known[key][0] is ref:
                del self._known[key]
            numbers.append(number)
        return numbers

"""Follows a leaf and its gradient through a traced stretch, to see whether their sum is made and then never used."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from gradwatch.blame import source
from gradwatch.model import events as ev
from gradwatch.model.subjects import Leaf, Site
from gradwatch.observe.naming.sites import site_of
from gradwatch.observe.private import Ref
from gradwatch.observe.tracing.tags import Operation, Tags

_SUMS = frozenset({"add", "sub", "subtract", "addcmul", "addcdiv", "rsub", "radd"})
_FETCHES = ("data", "detach")


class _Value(NamedTuple):
    leaf: Leaf
    is_weights: bool
    """Whether it is the leaf's own values. Otherwise it was computed from its gradient."""


@dataclass(eq=False)
class _Update:
    ref: Ref
    leaf: Leaf
    site: Site


class UpdateTrace:
    def __init__(self, leaves: Iterable[tuple[Leaf, Tensor]]) -> None:
        self._values = Tags[_Value]()
        self._updates = Tags[_Update]()
        self._unused: dict[_Update, None] = {}
        for leaf, tensor in leaves:
            self._values[tensor] = _Value(leaf, True)

    def follow(self, operation: Operation) -> None:
        name, inputs, outputs = operation.name, operation.inputs, operation.outputs
        for update in self._updates.of(inputs) if name not in ("_grad", "requires_grad_", "requires_grad=") else ():
            self._unused.pop(update, None)
        known = self._values.of(inputs)
        if not known or len(outputs) != 1 or any(outputs[0] is tensor for tensor in inputs):
            return
        result, from_grad = outputs[0], next((value for value in known if not value.is_weights), None)
        if from_grad is None:
            if name == "_grad" or name in _FETCHES:
                self._values[result] = _Value(known[0].leaf, name != "_grad")
        elif name.strip("_") in _SUMS and any(value.is_weights and value.leaf is from_grad.leaf for value in known):
            self._updates[result] = update = _Update(Ref(result), from_grad.leaf, site_of(operation.frame))
            self._unused[update] = None
        else:
            self._values[result] = _Value(from_grad.leaf, False)

    def events(self) -> Iterator[ev.UpdateDropped]:
        """For the results that have died unused by now."""
        for update in [one for one in reversed(self._unused) if one.ref() is None]:
            del self._unused[update]
            statement = source.statement(update.site.place)
            names = map(source.last_name, source.targets(statement))
            yield ev.UpdateDropped(
                update.leaf, update.site, next((n for n in names if source.rebinds(statement, n)), None)
            )

"""Follows a leaf and its gradient through a traced stretch, to see whether their sum is made and then never used."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from types import FrameType
from typing import NamedTuple

from torch import Tensor

from gradwatch.blame import source
from gradwatch.model import events as ev
from gradwatch.model.subjects import Leaf, Site
from gradwatch.observe.naming.sites import site_of
from gradwatch.observe.private import Ref

_SUMS = frozenset({"add", "sub", "subtract", "addcmul", "addcdiv", "rsub", "radd"})
_FETCHES = ("data", "detach")


class _Value(NamedTuple):
    ref: Ref
    leaf: Leaf
    is_weights: bool
    """Whether it is the leaf's own values. Otherwise it was computed from its gradient."""


class UpdateTrace:
    def __init__(self, leaves: Mapping[int, tuple[Leaf, Ref]]) -> None:
        self._values = {key: _Value(ref, leaf, True) for key, (leaf, ref) in leaves.items()}
        self._unused: dict[int, tuple[Ref, Leaf, Site]] = {}
        self._dropped: list[tuple[Leaf, Site]] = []

    def follow(self, name: str, inputs: list[Tensor], result: object, frame: FrameType) -> None:
        for tensor in inputs if name not in ("_grad", "requires_grad_", "requires_grad=") else ():
            if id(tensor) in self._unused and self._unused[id(tensor)][0]() is tensor:
                del self._unused[id(tensor)]
        known = [value for x in inputs if (value := self._values.get(id(x))) and value.ref() is x]
        if not known or not isinstance(result, Tensor) or any(result is tensor for tensor in inputs):
            return
        from_grad = next((value for value in known if not value.is_weights), None)
        if from_grad is None:
            if name == "_grad" or name in _FETCHES:
                self._values[id(result)] = _Value(Ref(result), known[0].leaf, name != "_grad")
        elif name.strip("_") in _SUMS and any(value.is_weights and value.leaf is from_grad.leaf for value in known):
            if dead := self._unused.get(id(result)):  # its `id` has been taken over
                self._dropped.append(dead[1:])
            self._unused[id(result)] = Ref(result), from_grad.leaf, site_of(frame)
        else:
            self._values[id(result)] = _Value(Ref(result), from_grad.leaf, False)

    def events(self) -> Iterator[ev.UpdateDropped]:
        """For the results that have died unused by now."""
        self._dropped += (self._unused.pop(key)[1:] for key, (ref, *_) in list(self._unused.items()) if ref() is None)
        while self._dropped:
            leaf, site = self._dropped.pop()
            statement = source.statement(site.place)
            names = (
                name for name in map(source.last_name, source.targets(statement)) if source.rebinds(statement, name)
            )
            yield ev.UpdateDropped(leaf, site, next(names, None))

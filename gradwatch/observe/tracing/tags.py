"""How the listeners of a forward trace follow values from one operation to the next."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor

from gradwatch.observe.private import Ref

_T = TypeVar("_T")


class Operation(NamedTuple):
    """A call of one of PyTorch's functions that has just returned."""

    name: str
    args: Sequence[Any]
    inputs: list[Tensor]
    outputs: list[Tensor]
    frame: FrameType
    uses_values: bool
    """False for those that only fetch `.grad`, set a flag, or take a shape from their input."""


class Follower(Protocol):
    """A torch function mode that the tracer keeps out of sight of Python code."""

    def follow_call(self, frame: FrameType, arguments: dict[str, Any], result: object) -> None: ...

    def abandon(self) -> None: ...


class Listener(Protocol):
    def follow(self, operation: Operation) -> None: ...


class Tags(Generic[_T]):
    """Something known about each of some tensors. It keeps none alive, and is not misled by a reused `id`."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Ref, _T]] = {}

    def __setitem__(self, tensor: Tensor, tag: _T) -> None:
        self._entries[id(tensor)] = Ref(tensor), tag

    def get(self, tensor: object) -> _T | None:
        entry = self._entries.get(id(tensor))
        return entry[1] if entry and entry[0]() is tensor else None

    def of(self, tensors: Iterable[object]) -> list[_T]:
        """The tags of those that have one."""
        return [tag for tag in map(self.get, tensors) if tag is not None]

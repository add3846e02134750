"""This module collects tensors that are to be measured alike, so that many of them cost one kernel and one copy.

`leaf_events.py` uses it to test gradients for zeros, and to hash weights so as to see whether they have changed. A
*read* computes such numbers on the device and starts to copy them to the CPU. It returns a `Pending`, whose value may
arrive later. `registry.py` and `probes/weights.py` start their own reads, and make a `ReadShare` for each tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor

from gradwatch.observe import reading
from gradwatch.observe.reading import Pending

_T = TypeVar("_T")


class ReadShare(Generic[_T]):
    """This stands for one tensor's result in a read of many tensors.

    Call `value` only from a function that the event queue runs once that read has arrived.
    """

    __slots__ = ("index", "pending")

    def __init__(self, index: int, pending: Pending[list[_T]] | None = None) -> None:
        self.index, self.pending = index, pending

    def value(self) -> _T | None:
        """Return the tensor's result, or `None` if the read was never started, as after an interruption."""
        return self.pending.value()[self.index] if self.pending else None


class BatchedReads(Generic[_T]):
    """This class collects tensors with `add`, and has `measure` read them all at the next `send`."""

    def __init__(self, measure: Callable[[Sequence[Tensor]], Pending[list[_T]]], sent: list[Pending[Any]]) -> None:
        """`send` appends each read to the caller's list `sent`, so that the caller can have its events wait for it."""
        self.tensors: list[Tensor] = []
        self._shares: list[ReadShare[_T]] = []
        self._measure = measure
        self._sent = sent

    def add(self, tensor: Tensor) -> ReadShare[_T]:
        """Have the tensor measured at the next `send`, which has to come before the program changes the tensor."""
        self._shares.append(share := ReadShare[_T](len(self.tensors)))
        self.tensors.append(tensor)
        return share

    def send(self) -> None:
        """Start one read of all the tensors that were added since the last call."""
        tensors, self.tensors = self.tensors, []
        shares, self._shares = self._shares, []
        if tensors:
            self._sent.append(pending := self._measure(tensors))
            for share in shares:
                share.pending = pending


def digests_of(samples: list[Any]) -> list[int | None]:
    """Hash each of these samples, which are arrays on the CPU. A sample that could not be read is `None`, and stays
    so."""
    return list(map(reading.digest_of, samples))


def read_digests(tensors: Sequence[Tensor]) -> Pending[list[int | None]]:
    """Read a digest of each tensor, which is a hash of a sample of its elements."""
    return reading.samples(tensors).then(digests_of)

"""This is the one module that brings tensors' values to the host. Call it with torch functions disabled.

A read is reduced on the device, copied once without waiting, and followed by a `torch.Event` that shows when it has
arrived. It gives a `Pending`. The CPU is a device whose values are ready at once, so no caller needs to ask where a
tensor lives. The functions in the last group do wait.

Samples, norms and scalars are read only from floating-point or complex tensors that `values.readable` accepts. Any
other gives `None`, and counts as finite and as not zero. `read` and `array` copy integers too.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from itertools import accumulate, chain, compress, pairwise
from operator import attrgetter, not_
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from gradwatch.model.weak import WeakTable
from gradwatch.observe import private, values

Array = np.ndarray[Any, Any]
_T = TypeVar("_T")
_U = TypeVar("_U")

_MOST_JOINED = 256
"""`squares` concatenates up to this many small tensors into one copy."""
_MOST_APART = 8
"""Among this many tensors or fewer, some of them large, joining the small ones saves nothing."""
_LARGEST_JOINED = 1 << 12
"""On the CPU, tensors up to this size are summed quicker in one joined copy than one by one."""
_LARGEST_DOTTED = 1 << 31
"""`squares` uses `torch.dot` only on tensors with fewer elements than this."""
_LARGEST_FOR_MAX_NORM = 256
"""Above this size, the CPU's `aminmax` is several times quicker than its infinity norm."""
_NOT_IN_NUMPY = (torch.bfloat16, torch.float16)
_ONLY_TENSORS, _ONLY_FLOAT32 = {Tensor}, {torch.float32}
_dtype, _is_cpu, _requires_grad = attrgetter("dtype"), attrgetter("is_cpu"), attrgetter("requires_grad")
_device_and_dtype = attrgetter("device", "dtype")


class Pending(Generic[_T]):
    """This is a value that may still be on its way from a device."""

    __slots__ = ("__weakref__", "_events", "_finish", "_value", "has_arrived")

    def __init__(self, value: Any, events: Sequence[Any] = (), finish: Callable[[], _T] | None = None) -> None:
        """Hold `value`, or with device `events` whatever `finish` gives once they have all happened."""
        self._value: _T = value
        self._events, self._finish = events, finish
        self.has_arrived = not events
        """This is true once the value is known to be here. Unlike `poll`, it does not ask the device."""
        if events:
            _in_flight[self] = None

    def poll(self) -> bool:
        """Return whether `value` would return without waiting."""
        return self.has_arrived or all(event.query() for event in self._events)

    def value(self) -> _T:
        """Return the value, after waiting for the device if need be."""
        if self._finish is not None:
            for event in self._events:
                if not event.query():
                    event.synchronize()
            self._value = self._finish()
            self._events, self._finish, self.has_arrived = (), None, True
        return self._value

    def then(self, convert: Callable[[_T], _U]) -> Pending[_U]:
        """Return a `Pending` of `convert(value)`. `convert` runs at once if the value is here, and otherwise when it is
        asked for."""
        if self.has_arrived:
            return Pending(convert(self._value))
        return Pending(None, self._events, lambda: convert(self.value()))


_in_flight = WeakTable[object, None]()
"""These objects may hold pinned memory. They are held weakly, and strongly across a fork."""
_inherited: list[object] = []
"""In a forked child, these are never freed: freeing pinned memory or an event calls the driver, which aborts there."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lambda: _inherited.append(list(_in_flight)), after_in_parent=_inherited.pop)


def never_free_in_child(holder: object) -> None:
    """Have a forked child keep this object, which may hold pinned memory."""
    _in_flight[holder] = None


def read(tensors: Sequence[Tensor | None]) -> Pending[list[Any]]:
    """Copy dense tensors to the host as flat arrays, with one copy for each device and type. `None` stays `None`."""
    copies, events = [], []
    with torch.no_grad():
        for indexes, group in _grouped(tensors):
            flats = list(map(Tensor.flatten, group))
            joined = torch.cat(flats) if len(flats) > 1 else flats[0].detach().resolve_conj().resolve_neg()
            copy = joined.to("cpu", non_blocking=True, copy=len(flats) == 1)
            copies.append((indexes, list(map(Tensor.numel, flats)), copy))
            if not joined.is_cpu:
                events.append(event := torch.Event(joined.device))
                event.record(torch.accelerator.current_stream(joined.device.index))
    count = len(tensors)

    def finish() -> list[Any]:
        arrays: list[Any] = [None] * count
        for indexes, lengths, copy in copies:
            array = (copy.float() if copy.dtype in _NOT_IN_NUMPY else copy).numpy()
            array = array.copy() if events else array  # out of pinned memory
            for index, (start, end) in zip(indexes, pairwise(accumulate(lengths, initial=0))):
                arrays[index] = array[start:end]
        return arrays

    return Pending(None, events, finish) if events else Pending(finish())


def _grouped(tensors: Sequence[Tensor | None]) -> list[tuple[Sequence[int], list[Tensor]]]:
    """Group the tensors by device and type, with their indexes in the list."""
    present: list[Any] = list(filter(private.is_not_none, tensors))
    if len(present) == len(tensors) and len(set(map(_device_and_dtype, present))) == 1:
        return [(range(len(present)), present)]
    groups: dict[object, tuple[list[int], list[Tensor]]] = {}
    for index, tensor in enumerate(tensors):
        if tensor is not None:
            indexes, group = groups.setdefault(_device_and_dtype(tensor), ([], []))
            indexes.append(index)
            group.append(tensor)
    return list(groups.values())


def scalars(*tensors: object) -> Pending[list[Any]]:
    """Read tensors of one floating-point element. Anything else, or a tensor that cannot be read, gives `None`."""
    first = tensors[0]
    is_simple = len(tensors) == 1 and type(first) is Tensor and first.is_cpu and not first.ndim
    if is_simple and not private.is_intercepted():  # a shortcut for the loss, which is read on every backward pass
        number = first.item()  # type: ignore[attr-defined]
        return Pending([number if type(number) is float else None])
    arrays = read(list(map(values.readable_scalar, tensors)))
    return arrays.then(lambda results: [None if array is None else float(array[0]) for array in results])


def samples(tensors: Sequence[Tensor], most: int = values.SAMPLE_SIZE) -> Pending[list[Any]]:
    """Read evenly spaced elements of each tensor as an array, or `None` where it cannot be read."""
    with torch.no_grad():
        dense = values.each_readable(tensors)
        return read([x if x is None or x.numel() <= most else values.sample(x, most) for x in dense])


class Reduced:
    """This is one norm of each of some tensors, left on their devices until it is wanted. It keeps none of them alive.

    The norms of float16 and bfloat16 tensors are summed in float32, and no temporary is as large as a tensor.
    """

    def __init__(self, tensors: Sequence[Tensor], order: float = math.inf) -> None:
        self._count = len(tensors)
        self._parts: list[tuple[Sequence[int], Sequence[Tensor]]] = []
        with torch.no_grad():
            for indexes, group in _grouped(values.each_readable(tensors)):
                if order != math.inf:
                    results = private.norms(group, order, torch.promote_types(group[0].dtype, torch.float32))
                elif group[0].is_cpu and max(map(Tensor.numel, group)) > _LARGEST_FOR_MAX_NORM:
                    ends = list(chain.from_iterable(map(torch.aminmax, map(_as_real, group))))
                    results = torch.stack(ends).abs().view(-1, 2).amax(1).unbind()
                else:
                    results = private.norms(group, order)
                self._parts.append((indexes, results))

    def read(self) -> Pending[list[Any]]:
        """Return a number for each tensor, or `None` where it could not be read."""
        count = self._count
        indexes_by_part = [indexes for indexes, _ in self._parts]

        def scatter(arrays: list[Array]) -> list[Any]:
            results: list[Any] = [None] * count
            for indexes, array in zip(indexes_by_part, arrays):
                for index, norm in zip(indexes, array.tolist()):
                    results[index] = norm
            return results

        return read([torch.stack(list(norms)) for _, norms in self._parts]).then(scatter)


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def norms(tensors: Sequence[Tensor]) -> Pending[list[Any]]:
    """Read each tensor's 2-norm, or `None` where it cannot be read. It may overflow to inf or underflow to 0."""
    return Reduced(tensors, 2).read()


def peaks(tensors: Sequence[Tensor]) -> Pending[list[Any]]:
    """Read each tensor's largest absolute value, which is NaN if an element is, or `None` where it cannot be read."""
    return Reduced(tensors).read()


def are_zero(tensors: Sequence[Tensor]) -> Pending[list[bool]]:
    """Return for each tensor whether all its elements are known to be zero."""
    is_empty = [tensor.is_sparse and not private.local_values(tensor).numel() for tensor in tensors]
    return peaks(tensors).then(lambda results: [peak == 0 or empty for peak, empty in zip(results, is_empty)])


def squares(tensors: Sequence[Tensor]) -> Pending[list[Any]]:
    """Read numbers whose sum is the square of the tensors' joint norm, with `None` for a tensor that cannot be read.

    Tensors on an accelerator give one number each. On the CPU, small tensors are concatenated, so there may be fewer.
    The numbers are finite only if every element is, but finite elements can overflow too.
    """
    if set(map(type, tensors)) == _ONLY_TENSORS and tensors[0].is_cpu and not private.is_intercepted():
        try:
            largest = max(map(Tensor.numel, tensors))
            if len(tensors) <= _MOST_JOINED and largest <= _LARGEST_JOINED:
                parts: Sequence[Tensor] = [private.flatten(tensors)]
            else:
                parts = tensors if len(tensors) <= _MOST_APART else _with_small_ones_joined(tensors)
            is_plain = set(map(_dtype, parts)) == _ONLY_FLOAT32 and all(map(Tensor.is_contiguous, parts))
            if is_plain and largest < _LARGEST_DOTTED and not any(map(_requires_grad, parts)):
                flats = list(map(Tensor.ravel, parts))
                if all(map(_is_cpu, flats)):  # a dot product is the CPU's quickest way through the memory
                    return Pending(list(map(Tensor.item, map(Tensor.dot, flats, flats))))
        except RuntimeError:  # some are sparse, or on another device
            pass
    is_empty = [not private.local_values(tensor).numel() for tensor in tensors]
    return norms(tensors).then(
        # `norm and` leaves a `None` as it is.
        lambda results: [0.0 if empty else norm and norm * norm for norm, empty in zip(results, is_empty)]
    )


def _with_small_ones_joined(tensors: Sequence[Tensor]) -> list[Tensor]:
    is_large = list(map(_LARGEST_JOINED.__lt__, map(Tensor.numel, tensors)))
    small = list(compress(tensors, map(not_, is_large)))
    joined = [private.flatten(small[at : at + _MOST_JOINED]) for at in range(0, len(small), _MOST_JOINED)]
    return [*joined, *compress(tensors, is_large)]


def is_on_host(tensor: Tensor) -> bool:
    """Return whether keeping the tensor alive takes none of a device's memory."""
    return tensor.is_cpu


def scalar_at_hand(tensor: Tensor) -> float | None:
    """Return the value of a scalar on the CPU. On another device, return `None` rather than wait for it."""
    return scalar(tensor) if tensor.is_cpu else None


# The functions below wait for the device. They are for rare moments, such as a NaN or a recorded step.


def scalar(tensor: object) -> float | None:
    """Return the value of a tensor with one floating-point element, and `None` for anything else."""
    number: float | None = scalars(tensor).value()[0]
    return number


def array(tensor: Tensor) -> Array:
    """Return all the elements of a dense tensor, in its shape."""
    flat: Array = read([tensor]).value()[0]
    return flat.reshape(tuple(tensor.shape))


def on_host(tensor: Tensor) -> Tensor:
    """Return a copy on the CPU. That of a view takes no more memory than the view's own elements."""
    return tensor.to("cpu", copy=True)


def peak(tensor: Tensor) -> float | None:
    """Return the tensor's largest absolute value, which is NaN if an element is, or `None` if it cannot be read."""
    number: float | None = peaks([tensor]).value()[0]
    return number


def is_zero(tensor: Tensor) -> bool:
    return are_zero([tensor]).value()[0]


def is_nonfinite(tensor: Tensor) -> bool:
    return not math.isfinite(peak(tensor) or 0.0)


def nonfinite_count(tensor: Tensor) -> int:
    """Count the elements that are NaN or infinite, a piece at a time."""
    if (dense := values.readable(tensor)) is None:
        return 0
    finite = read([piece.isfinite().sum() for piece in values.pieces(dense)]).value()
    return dense.numel() - sum(int(count[0]) for count in finite)


def digest(tensor: Tensor) -> int | None:
    """Hash a sample of the tensor's elements, or return `None` if it cannot be read."""
    return digest_of(samples([tensor]).value()[0])


def digest_of(sample: Array | None) -> int | None:
    """Hash a sample of a tensor's elements, so that a later one can be compared with it."""
    return None if sample is None else hash(sample.tobytes())


def listed(sample: Array | None) -> list[float]:
    """Return a sample as Python numbers, or `[]` where it is `None` or complex."""
    numbers: list[float] = [] if sample is None or sample.dtype.kind == "c" else sample.tolist()
    return numbers

"""This module picks the elements of a tensor that can safely be read, and leaves them on their device.

`reading.py` then brings them to the host. Call both with `__torch_function__` disabled, so that no subclass or mode
sees our work. `version_counter` makes the empty aliases by which writes through `.data` are noticed.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import TypeGuard

import torch
from torch import Tensor

from gradwatch.observe import devices, private

SAMPLE_SIZE = 1024
LARGE = 1 << 14
"""The work on a tensor with more elements than this outweighs the cost of a call."""

_PIECE = 1 << 22
_ORDINARY = (Tensor, torch.nn.Parameter)
_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64, torch.complex128)
_layout_and_type = operator.attrgetter("layout", "is_nested", "dtype", "device")


def is_ordinary(tensor: Tensor) -> bool:
    """Return whether this is a plain dense tensor or parameter, and no subclass, sparse or nested tensor."""
    return type(tensor) in _ORDINARY and tensor.layout is torch.strided and not tensor.is_nested


def has_elements(tensor: Tensor | None) -> TypeGuard[Tensor]:
    """Return whether a dense tensor of any dtype has at least one element in memory that can be read now."""
    if tensor is None or not tensor.numel() or not devices.has_values(tensor) or not private.has_storage(tensor):
        return False
    # Sharded training frees a parameter's storage and keeps its shape.
    return bool(tensor.data_ptr() and tensor.untyped_storage().nbytes())


def readable(tensor: Tensor) -> Tensor | None:
    """Return the tensor's own dense elements, detached: for a `DTensor` its shard, and for a sparse tensor its stored
    values.

    The result is `None` if there are no elements in memory, or the dtype is not in `_DTYPES`, as with integers. It is
    also `None` where the program could notice the read: for a subclass with `__torch_dispatch__`, under a dispatch mode
    or a transform, on a lazy device, and while a CUDA graph is being captured.
    """
    if private.is_intercepted():
        return None
    if not is_ordinary(tensor):
        tensor = private.local_values(tensor)
        if not private.is_plain(tensor) or tensor.layout is not torch.strided or tensor.is_nested:
            return None
    if tensor.dtype not in _DTYPES or not devices.has_values(tensor):
        return None
    # Sharded training frees a parameter's storage and keeps its shape.
    is_stored = tensor.numel() and tensor.data_ptr() and tensor.untyped_storage().nbytes()
    if not is_stored:
        return None
    return tensor.detach() if tensor.requires_grad else tensor


def each_readable(tensors: Sequence[Tensor]) -> Sequence[Tensor | None]:
    """Do what `readable` does for each tensor, with the loop in C where all are ordinary. Those are not detached, so
    use them under `no_grad`."""
    is_plain = set(map(type, tensors)).issubset(_ORDINARY) and not private.is_intercepted()
    if is_plain and tensors and len(kinds := set(map(_layout_and_type, tensors))) == 1:
        [(layout, is_nested, *_)] = kinds
        is_dense = layout is torch.strided and not is_nested and readable(tensors[0]) is not None
        storages = map(Tensor.untyped_storage, tensors)
        if is_dense and all(map(Tensor.data_ptr, tensors)) and all(map(torch.UntypedStorage.nbytes, storages)):
            return tensors
    return list(map(readable, tensors))


def sample(dense: Tensor, most: int) -> Tensor:
    """Return at most `most` elements that are evenly spaced in memory, as a view where the layout allows."""
    if dense.numel() <= most:
        return dense
    if not dense.is_contiguous():
        dense = dense.permute(sorted(range(dense.dim()), key=dense.stride().__getitem__, reverse=True))
    return dense.reshape(-1)[:: _spacing(dense.shape, most)]


@functools.lru_cache(maxsize=1024)
def _spacing(shape: torch.Size, most: int) -> int:
    """Return the step between the sampled elements of a flattened tensor."""
    spacing = math.ceil(shape.numel() / most)
    while math.gcd(spacing, shape[-1]) != 1:  # or the sample would come from only a few columns
        spacing += 1
    return spacing


def pieces(dense: Tensor) -> Sequence[Tensor]:
    """Split a tensor along its longest axis, so that a temporary of one piece's size is small."""
    if dense.numel() <= _PIECE:
        return [dense]
    axis = max(range(dense.dim()), key=dense.size)
    return torch.split(dense, max(1, dense.size(axis) * _PIECE // dense.numel()), axis)


def evenly_among(flags: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return `count` evenly spaced indexes at which the vector `flags` is true, and the number of its true elements.
    Both stay on the device, so nothing waits for it.

    Indexes repeat if fewer than `count` elements are true, and mean nothing if none is.
    """
    ranks = flags.cumsum(0)
    wanted = torch.arange(count, device=flags.device) * ranks[-1] // count + 1
    return torch.searchsorted(ranks, wanted).clamp_(max=len(flags) - 1), ranks[-1]


def readable_scalar(tensor: object) -> Tensor | None:
    """Return the value if it is a readable tensor with one floating-point element, and otherwise `None`."""
    dense = readable(tensor) if isinstance(tensor, Tensor) and tensor.numel() == 1 else None
    return None if dense is None or dense.is_complex() else dense


def version_counter(tensor: Tensor) -> Tensor | None:
    """Return an empty alias that shares the tensor's `_version`, but keeps none of its memory alive. Return `None` for
    a tensor that is not ordinary or has no version, and under a dispatch mode or a transform."""
    if not is_ordinary(tensor) or private.is_intercepted() or tensor.is_inference() or tensor.is_quantized:
        return None
    counter = tensor.detach()
    private.DATA.__set__(counter, counter.new_empty(0))
    return counter

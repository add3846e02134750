"""Reads tensors' values. Call these with torch functions disabled."""

from __future__ import annotations

import ctypes
import functools
import math
import operator
from collections.abc import Sequence
from itertools import compress, repeat
from operator import not_
from typing import cast

import torch
from torch import Tensor

from gradwatch.model.events import Digest, Sample
from gradwatch.observe import devices, private

DIGEST_SIZE = 4096
EVIDENCE_SIZE = 1024
LARGE = 1 << 14
"""The work on a tensor with more elements than this outweighs the cost of a call."""

_MOST_APART = 8
"""Among so few tensors, joining the small ones saves nothing."""
_JOINED = 256
_MOST_COPIED = 1 << 12
"""Tensors up to this size are summed quicker in one joined copy than one by one."""
_ORDINARY = (Tensor, torch.nn.Parameter)
_ONLY_TENSORS = {Tensor}
_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64, torch.complex128)
_WIDE = (torch.float32, torch.float64)
_ONLY_FLOAT32 = {torch.float32}
_MOST_DOTTED = 1 << 31
_numel, _dtype = Tensor.numel, operator.attrgetter("dtype")
_requires_grad = operator.attrgetter("requires_grad")
_place_of = operator.attrgetter("device", "dtype")
_kind_of = operator.attrgetter("layout", "is_nested", "dtype", "device")


def is_ordinary(tensor: Tensor) -> bool:
    return type(tensor) in _ORDINARY and tensor.layout is torch.strided and not tensor.is_nested


def readable(tensor: Tensor) -> Tensor | None:
    """The tensor's own dense elements, or `None` where it has none or reading them is not safe."""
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
    return (tensor.detach() if tensor.requires_grad else tensor) if is_stored else None


def each_readable(tensors: Sequence[Tensor]) -> Sequence[Tensor | None]:
    """Like `readable`, in C where all are ordinary. Those are not detached, so use them under `no_grad`."""
    is_plain = set(map(type, tensors)).issubset(_ORDINARY) and not private.is_intercepted()
    if is_plain and tensors and len(kinds := set(map(_kind_of, tensors))) == 1:
        [(layout, is_nested, *_)] = kinds
        is_dense = layout is torch.strided and not is_nested and readable(tensors[0]) is not None
        storages = map(Tensor.untyped_storage, tensors)
        if is_dense and all(map(Tensor.data_ptr, tensors)) and all(map(torch.UntypedStorage.nbytes, storages)):
            return tensors
    return list(map(readable, tensors))


def totals(tensors: Sequence[Tensor]) -> tuple[list[Tensor], bool]:
    """A few scalars whose sum is the square of the tensors' norm, and whether every element could be read.

    They are all finite only if every element is. Finite elements can overflow too, so bad news has to be confirmed.
    """
    if set(map(type, tensors)) == _ONLY_TENSORS and devices.is_host(tensors[0]) and not private.is_intercepted():
        try:
            largest = max(map(_numel, tensors))
            if len(tensors) <= _JOINED and largest <= _MOST_COPIED:
                return [_square(private.flatten(tensors))], True
            parts = tensors if len(tensors) <= _MOST_APART else _with_small_ones_joined(tensors)
            is_plain = set(map(_dtype, parts)) == _ONLY_FLOAT32 and all(map(Tensor.is_contiguous, parts))
            if is_plain and largest < _MOST_DOTTED and not any(map(_requires_grad, parts)):
                flats = list(map(Tensor.ravel, parts))
                return list(map(Tensor.dot, flats, flats)), True
            return list(map(_square, parts)), True
        except RuntimeError:  # some are sparse, or on another device
            pass
    found = each_readable(tensors)
    unread = () if found is tensors else [x for x, dense in zip(tensors, found) if dense is None]
    squares = [torch.stack(list(_norms(group, 2))).square().sum() for _, group in _by_kind(found)]
    return squares, not any(private.local_values(tensor).numel() for tensor in unread)


def _with_small_ones_joined(tensors: Sequence[Tensor]) -> list[Tensor]:
    is_large = list(map(_MOST_COPIED.__lt__, map(_numel, tensors)))
    small = list(compress(tensors, map(not_, is_large)))
    joined = [private.flatten(small[at : at + _JOINED]) for at in range(0, len(small), _JOINED)]
    return [*joined, *compress(tensors, is_large)]


def _square(tensor: Tensor) -> Tensor:
    if tensor.dtype in _WIDE and tensor.numel() < _MOST_DOTTED and tensor.is_contiguous() and not tensor.requires_grad:
        flat = tensor if tensor.ndim == 1 else tensor.view(-1)
        return flat.dot(flat)  # the quickest way through the memory
    return _norms([tensor], 2)[0].square()


@torch.no_grad()
def _norms(tensors: list[Tensor], order: float) -> Sequence[Tensor]:
    """The tensors are of one type. Half precision is added up in single."""
    return private.norms(tensors, order, torch.promote_types(tensors[0].dtype, torch.float32))


def _by_kind(tensors: Sequence[Tensor | None]) -> list[tuple[Sequence[int], list[Tensor]]]:
    """Grouped by device and type, with their places in the list."""
    if all(map(operator.is_not, tensors, repeat(None))) and len(set(map(_place_of, tensors))) == 1:
        return [(range(len(tensors)), cast(list[Tensor], list(tensors)))]
    groups: dict[object, tuple[list[int], list[Tensor]]] = {}
    for index, tensor in enumerate(tensors):
        if tensor is not None:
            indices, group = groups.setdefault(_place_of(tensor), ([], []))
            indices.append(index)
            group.append(tensor)
    return list(groups.values())


def peaks(tensors: Sequence[Tensor]) -> list[tuple[Sequence[int], Tensor]]:
    """The largest size of an element of each tensor that can be read, left on its device, with their places."""
    return [(places, torch.stack(list(_norms(group, math.inf)))) for places, group in _by_kind(each_readable(tensors))]


def sample(dense: Tensor, most: int) -> Tensor:
    """About `most` evenly spaced elements, as a view where the layout allows."""
    if dense.numel() <= most:
        return dense
    if not dense.is_contiguous():
        dense = dense.permute(sorted(range(dense.dim()), key=dense.stride().__getitem__, reverse=True))
    return dense.reshape(-1)[:: _spacing(dense.shape, most)]


@functools.lru_cache(maxsize=1024)
def _spacing(shape: torch.Size, most: int) -> int:
    spacing = -(-shape.numel() // most)
    while math.gcd(spacing, shape[-1]) != 1:  # or it would visit a few columns only
        spacing += 1
    return spacing


def digest_size(tensor: Tensor) -> int:
    """Each element of a large tensor's sample is a cache miss, so those get fewer."""
    return DIGEST_SIZE if tensor.numel() <= 8 * LARGE else DIGEST_SIZE // 16


def _sampled_bytes(tensor: Tensor) -> bytes | None:
    if (dense := readable(tensor)) is None:
        return None
    part = sample(dense, digest_size(dense)).cpu().contiguous()
    return ctypes.string_at(part.data_ptr(), part.nbytes)


def digest(tensor: Tensor) -> Digest | None:
    return None if (data := _sampled_bytes(tensor)) is None else hash(data)


def first_digest(tensor: Tensor) -> tuple[Digest | None, bool]:
    """Its digest, and whether the sampled elements are all alike."""
    data, size = _sampled_bytes(tensor), tensor.element_size()
    return (None, True) if data is None else (hash(data), data[size:] == data[:-size])


def peak(tensor: Tensor) -> float | None:
    """The largest size of an element, or NaN if one is. `None` where the tensor cannot be read."""
    if (dense := readable(tensor)) is None:
        return None
    low, high = torch.aminmax(torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense)
    return max(high.item(), -low.item())


def is_zero(tensor: Tensor) -> bool:
    """Are all its elements known to be zero? For most tensors a few of them tell."""
    if (dense := readable(tensor)) is None:
        return tensor.is_sparse and not private.local_values(tensor).numel()
    return not (dense.numel() > LARGE and sample(dense, 256).count_nonzero()) and not dense.count_nonzero()


def is_nonfinite(tensor: Tensor) -> bool:
    return not math.isfinite(peak(tensor) or 0.0)


def nonfinite_count(tensor: Tensor) -> int:
    dense = readable(tensor)
    return 0 if dense is None else dense.numel() - int(dense.isfinite().sum())


def listed(tensor: Tensor, most: int = EVIDENCE_SIZE) -> Sample:
    dense = readable(tensor) if tensor.layout is torch.strided else None
    if dense is None or dense.is_complex():
        return []
    return sample(dense.contiguous(), most).reshape(-1).tolist()


def readable_scalar(tensor: object) -> Tensor | None:
    dense = readable(tensor) if isinstance(tensor, Tensor) and tensor.numel() == 1 else None
    return None if dense is None or dense.is_complex() else dense


def scalar(tensor: object) -> float | None:
    dense = readable_scalar(tensor)
    return None if dense is None else float(dense.item())


def version_counter(tensor: Tensor) -> Tensor | None:
    """An empty tensor whose version rises with this one's, and that keeps none of its memory alive."""
    if not is_ordinary(tensor) or private.is_intercepted() or tensor.is_inference() or tensor.is_quantized:
        return None
    counter = tensor.detach()
    private.DATA.__set__(counter, counter.new_empty(0))
    return counter

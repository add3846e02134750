"""Sketches: a tensor's elements, multiplied by fixed random signs and summed into a few buckets.

A sketch is linear, so the distance between two estimates that between their tensors, and those of shards add up.
The elements are laid out in rows of `_WIDTH`, and the rows take turns in `_LANES`. An element's sign is its row's times
that of its column in that lane, which also gives its bucket. So most of the work is a signed sum of rows.
The width, the lanes and the random tables are part of the record's format.
"""

from __future__ import annotations

import hashlib
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gradwatch.observe import devices, private, values
from gradwatch.records.format import BUCKETS, CALL_BUCKETS
from gradwatch.records.observe.batches import Fingerprint, fingerprint
from gradwatch.records.secrets import FEWEST_TO_HIDE

Sketch = NDArray[np.float64]
_WIDTH = 4093
"""A prime, so that a matrix's own columns never line up with these."""
_LANES = 8
"""With a single one, a constant tensor's sketch would hang on one sum of signs, which can be zero."""
_ROWS = 65521
_HOST_BLOCK, _DEVICE_BLOCK = 4 * _LANES, 128 * _LANES
"""The rows that are added in one call: few enough for a processor's cache, or enough to keep an accelerator busy."""
_FLOAT32_BLOCKS = 32
"""After so many, float64 takes over the sum."""
_MOST_HASHED = 4096
"""A larger tensor gets a fingerprint only if it is nearly all padding."""
_UNREADABLE = (torch.quint8, torch.qint8, torch.qint32, torch.quint4x2, torch.quint2x4)


def _random(purpose: bytes, count: int) -> NDArray[np.uint8]:
    """The same on every machine and with every release, and drawn from no generator of the program's."""
    return np.frombuffer(hashlib.shake_128(purpose).digest(count), np.uint8)


_ROW_SIGNS = _random(b"rows", _ROWS) % 2 * 2.0 - 1
_COLUMN_SIGNS = (_random(b"columns", _LANES * _WIDTH) % 2 * 2.0 - 1).reshape(_LANES, _WIDTH)
_COLUMN_BUCKETS = (_random(b"buckets", _LANES * _WIDTH) % BUCKETS).astype(np.intp).reshape(_LANES, _WIDTH)
_COLUMN_BUCKETS[0, :BUCKETS] = np.arange(BUCKETS)  # so a small tensor's sketch loses nothing


def _dense(tensor: Tensor) -> Tensor | None:
    """Its elements as real numbers, or `None` where it has none or reading them is not safe."""
    if private.is_intercepted() or nn.parameter.is_lazy(tensor) or not private.is_plain(tensor):
        return None
    if tensor.is_nested or tensor.dtype in _UNREADABLE or not devices.has_values(tensor):
        return None
    tensor = tensor.detach()
    if not values.is_ordinary(tensor):
        tensor = tensor.to_dense()
    if tensor.numel() and not (private.has_storage(tensor) and tensor.untyped_storage().nbytes()):
        return None
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor.resolve_neg()


def _listed(tensor: Tensor) -> Sketch:
    """Always a copy: `numpy()` would forbid resizing the program's storage ever after."""
    result: Sketch = tensor.to("cpu", copy=True).double().numpy()
    return result


def _of_flat(flat: Tensor, offset: int = 0) -> Sketch:
    """`offset` is the position of the first element in the whole tensor."""
    result = np.zeros(BUCKETS)
    row, column = divmod(offset, _WIDTH)
    if column:
        result += _of_row(flat[: _WIDTH - column], row, column)
        flat, row = flat[_WIDTH - column :], row + 1
    if rows := len(flat) // _WIDTH:
        result += _of_rows(flat[: rows * _WIDTH].view(rows, _WIDTH), row)
        flat = flat[rows * _WIDTH :]
    return result + _of_row(flat, row + rows, 0)


def _of_row(part: Tensor, row: int, column: int) -> Sketch:
    place = row % _LANES, slice(column, column + len(part))
    return _in_buckets(_listed(part), place) * float(_ROW_SIGNS[row % _ROWS])


def _of_rows(matrix: Tensor, first: int) -> Sketch:
    """It uses no matrix product, whose precision is the program's to set."""
    numbers, block = np.arange(first, first + len(matrix)), _HOST_BLOCK if devices.is_host(matrix) else _DEVICE_BLOCK
    signs = torch.from_numpy(_ROW_SIGNS[numbers % _ROWS, None]).to(matrix.device, torch.float32)
    lanes = numbers[:_LANES] % _LANES
    total = np.zeros((len(lanes), _WIDTH))
    for rows, factors in zip(matrix.split(block * _FLOAT32_BLOCKS), signs.split(block * _FLOAT32_BLOCKS)):
        sums = signs.new_zeros(min(block, -(-len(rows) // len(lanes)) * len(lanes)), _WIDTH)
        for part, factor in zip(rows.split(block), factors.split(block)):
            (sums if len(part) == len(sums) else sums[: len(part)]).addcmul_(part.float(), factor)
        total += sums.view(-1, len(lanes), _WIDTH).sum(0).cpu().numpy()
    return _in_buckets(total, lanes)


def _in_buckets(columns: Sketch, place: Any) -> Sketch:
    signed = (columns * _COLUMN_SIGNS[place]).ravel()
    return np.asarray(np.bincount(_COLUMN_BUCKETS[place].ravel(), signed, BUCKETS), np.float64)


def is_shard(tensor: Tensor) -> bool:
    placements: Any = getattr(tensor, "placements", ()) if private.is_shard(tensor) else ()
    return not all(placement.is_replicate() for placement in placements)


def sketch(tensor: Tensor, like: Tensor | None = None) -> Sketch | None:
    """`None` for a tensor that cannot be read. For a shard, or the gradient of one (`like`), it is this rank's part."""
    is_part = is_shard(tensor if like is None else like)
    if not is_part and is_shard(tensor):  # the whole could only be had by talking to the other ranks
        return None
    if (dense := _dense(private.local_values(tensor) if private.is_shard(tensor) else tensor)) is None:
        return None
    with np.errstate(all="ignore"):
        return _of_shard(tensor, dense) if is_part else _of_flat(dense.contiguous().view(-1))


def _of_shard(tensor: Any, dense: Tensor) -> Sketch:
    if not dense.numel():
        return np.zeros(BUCKETS)
    mesh, offsets = tensor.device_mesh, private.shard_offsets(tensor)
    copies = math.prod(mesh.size(axis) for axis, placement in enumerate(tensor.placements) if placement.is_replicate())
    inner = (*tensor.shape[1:], *dense.shape[tensor.ndim :])
    if dense.shape[1:] != inner:  # split on a later axis, so its rows have gaps
        padded = dense.new_zeros(len(dense), *inner)
        padded[(slice(None), *(slice(at, at + size) for at, size in zip(offsets[1:], dense.shape[1:])))] = dense
        dense = padded
    return _of_flat(dense.contiguous().view(-1), (offsets[0] if offsets else 0) * math.prod(inner)) / copies


def sketch_value(tensor: Tensor) -> Sketch | None:
    """For a module's input or output: a sketch of its elements, one of the sum of its rows, and its norm.

    The last two do not depend on how a batch is ordered, and can be put together from micro-batches and ranks.
    """
    if tensor.layout is not torch.strided or (dense := _dense(tensor)) is None or not dense.numel():
        return None
    dense = dense.float().contiguous()
    rows = dense.view(-1, dense.shape[-1] if dense.ndim > 1 else 1)
    with np.errstate(all="ignore"):
        both = np.stack([_of_flat(dense.view(-1)), _of_flat(rows.sum(0))])
        norm = np.linalg.norm(_listed(torch.linalg.vector_norm(rows, dim=1)))
        return np.append(both.reshape(2, -1, CALL_BUCKETS).sum(1), norm)


def fingerprint_of(tensor: Tensor) -> Fingerprint | None:
    """For a tensor that `sketch_value` can read. `None` where it is large, and has plenty of elements that count."""
    if (dense := _dense(tensor)) is None:
        return None
    flat = dense.reshape(-1)
    if len(flat) > _MOST_HASHED:
        # Its start mostly settles this, and the last element goes with it to tell the padding.
        start = torch.cat([flat[:_MOST_HASHED], flat[-1:]])
        if _unpadded(start) >= FEWEST_TO_HIDE or _unpadded(flat) >= FEWEST_TO_HIDE:
            return None
    rows = flat.to("cpu", torch.float32, copy=True).view(-1, dense.shape[-1] if dense.ndim > 1 else 1)
    with np.errstate(all="ignore"):
        return fingerprint(rows.numpy(), _unpadded(rows.view(-1)))


def _unpadded(flat: Tensor) -> int:
    """Count the elements that are not padding, which is zero or else the value at one end."""
    numbers = flat.float()
    return min(int(torch.count_nonzero(numbers != padding)) for padding in (0, numbers[0], numbers[-1]))


def packed(sketches: list[Sketch]) -> bytes:
    with np.errstate(all="ignore"):
        return np.array(sketches, "<f4").tobytes()

"""Sketches: a tensor's elements, multiplied by fixed random signs and summed into a few buckets.

A sketch is linear, so the distance between two estimates that between their tensors, and those of shards add up.
The elements are laid out in rows of `_WIDTH`. Each has its row's sign times its column's, and its column's bucket, so
that most of the work is a product of a vector with a matrix. These constants are part of the record's format.
"""

from __future__ import annotations

import functools
import hashlib
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gradwatch.observe import devices, private, values
from gradwatch.records.format import BUCKETS, CALL_BUCKETS

Sketch = NDArray[np.float64]
_WIDTH = 4093
"""A prime, so that a matrix's own columns never line up with these."""
_ROWS = 65521
_CHUNK = 64
"""Rows that are summed in float32 before float64 takes over. It also bounds the memory for a conversion."""
_UNREADABLE = (torch.quint8, torch.qint8, torch.qint32, torch.quint4x2, torch.quint2x4)


def _random(purpose: bytes, count: int) -> NDArray[np.uint8]:
    """The same on every machine and with every release, and drawn from no generator of the program's."""
    return np.frombuffer(hashlib.shake_128(purpose).digest(count), np.uint8)


_ROW_SIGNS = np.resize(_random(b"rows", _ROWS) % 2 * 2.0 - 1, _ROWS + _CHUNK)
_COLUMN_SIGNS = _random(b"columns", _WIDTH) % 2 * 2.0 - 1
_COLUMN_BUCKETS = (_random(b"buckets", _WIDTH) % BUCKETS).astype(np.intp)
_COLUMN_BUCKETS[:BUCKETS] = np.arange(BUCKETS)  # so a small tensor's sketch loses nothing


@functools.cache
def _row_signs(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(_ROW_SIGNS, dtype=torch.float32, device=device)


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
    columns = np.zeros(_WIDTH)
    row, column = divmod(offset, _WIDTH)
    if column:
        head, flat = flat[: _WIDTH - column], flat[_WIDTH - column :]
        columns[column : column + len(head)] = _listed(head) * _ROW_SIGNS[row % _ROWS]
        row += 1
    if rows := len(flat) // _WIDTH:
        columns += _sum_rows(flat[: rows * _WIDTH].view(rows, _WIDTH), row)
        flat = flat[rows * _WIDTH :]
    columns[: len(flat)] += _listed(flat) * _ROW_SIGNS[(row + rows) % _ROWS]
    return np.asarray(np.bincount(_COLUMN_BUCKETS, columns * _COLUMN_SIGNS, BUCKETS), np.float64)


def _sum_rows(matrix: Tensor, first: int) -> Sketch:
    signs, total = _row_signs(matrix.device), np.zeros(_WIDTH)
    size = _CHUNK if devices.is_host(matrix) else 16 * _CHUNK  # there each call costs more, and sums are trees
    sums = signs.new_empty(-(-len(matrix) // size), _WIDTH)
    for index, (chunk, out) in enumerate(zip(matrix.split(size), sums)):
        start = (first + index * size) % _ROWS
        chosen = signs[start : start + len(chunk)]
        if len(chosen) < len(chunk):
            chosen = signs[:_ROWS].roll(-start)[: len(chunk)]
        torch.mv(chunk.float().T, chosen, out=out)  # autocast leaves a call with `out` alone
    total += sums.cpu().numpy().sum(0, dtype=np.float64)
    return total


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


def packed(sketches: list[Sketch]) -> bytes:
    with np.errstate(all="ignore"):
        return np.array(sketches, "<f4").tobytes()

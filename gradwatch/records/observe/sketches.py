"""This module makes the *sketches* that a record holds in place of tensors.

A sketch is a tensor's elements, multiplied by fixed random signs and summed into 64 buckets. It is linear, so the
distance between two sketches estimates that between their tensors, and the sketches of shards add up. A module's input
or output gets a shorter one from `sketch_value`, and `fingerprint_of` hashes a batch so that `batches.py` can conceal a
small one.

The elements are laid out in rows of `_WIDTH`. There are `_LANES` tables of signs and buckets for the columns, which the
rows use in turn. An element's sign is its row's times its column's, so most of the work is a signed sum of rows. The
width, the lanes and the random tables are part of the record's format. This module runs under `gradwatch run --record`,
whose record `gradwatch compare` reads.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gradwatch.observe import devices, private, reading, values
from gradwatch.records.format import BUCKETS, CALL_BUCKETS
from gradwatch.records.observe.batches import Fingerprint, fingerprint, row_hashes
from gradwatch.records.secrets import FEWEST_TO_HIDE

Sketch = NDArray[np.float64]
_WIDTH = 4093
"""This is a prime, so that a matrix's own columns never line up with these."""
_LANES = 8
"""With a single table, a constant tensor's sketch would depend on one sum of signs, which can be zero."""
_ROWS = 65521
"""The rows' signs repeat after this many."""
_BLOCK = 16 * _LANES
"""This many rows are added in one call, on every device, so that all of them round alike."""
_PIECE = 1 << 21
"""No temporary has many more elements than this."""
_FLOAT32_BLOCKS = 32
"""This many blocks are summed in float32, and those sums are then added in float64."""
_MOST_HASHED = 4096
"""A larger tensor gets a fingerprint only if it is nearly all padding."""
_UNREADABLE = (torch.quint8, torch.qint8, torch.qint32, torch.quint4x2, torch.quint2x4)


def _random(purpose: bytes, count: int) -> NDArray[np.uint8]:
    """Return random bytes that are the same on every machine and in every release, and use no generator of the
    program's.
    """
    return np.frombuffer(hashlib.shake_128(purpose).digest(count), np.uint8)


_ROW_SIGNS = _random(b"rows", _ROWS) % 2 * 2.0 - 1
_COLUMN_SIGNS = (_random(b"columns", _LANES * _WIDTH) % 2 * 2.0 - 1).reshape(_LANES, _WIDTH)
_COLUMN_BUCKETS = (_random(b"buckets", _LANES * _WIDTH) % BUCKETS).astype(np.intp).reshape(_LANES, _WIDTH)
_COLUMN_BUCKETS[0, :BUCKETS] = np.arange(BUCKETS)  # so a small tensor's sketch loses nothing


def _readable(tensor: Tensor) -> Tensor | None:
    """Return the tensor detached, or `None` where it holds no values or reading them is not safe.

    One with an unusual layout becomes dense, or if it is large and sparse, COO.
    """
    if private.is_intercepted() or nn.parameter.is_lazy(tensor) or not private.is_plain(tensor):
        return None
    if tensor.is_nested or tensor.dtype in _UNREADABLE or not devices.has_values(tensor):
        return None
    tensor = tensor.detach()
    if not values.is_ordinary(tensor):
        return tensor.to_dense() if tensor.is_mkldnn or tensor.numel() <= _PIECE else tensor.to_sparse_coo()
    is_stored = not tensor.numel() or (private.has_storage(tensor) and tensor.untyped_storage().nbytes())
    return tensor if is_stored else None


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Yield a tensor's elements in order, as dense, real tensors that are small unless the last axis is large."""
    if tensor.numel() <= _PIECE:
        yield _real(tensor)
    elif tensor.ndim > 2 and tensor.numel() > _PIECE * len(tensor):
        for index in range(len(tensor)):
            yield from _pieces(tensor[index])
    else:
        rows = max(_PIECE * len(tensor) // tensor.numel(), 1)
        narrow = torch.narrow_copy if tensor.is_sparse else torch.narrow
        for start in range(0, len(tensor), rows):
            yield _real(narrow(tensor, 0, start, min(rows, len(tensor) - start)))


def _real(piece: Tensor) -> Tensor:
    """Return a dense tensor of real numbers, with two for each complex one."""
    piece = piece.to_dense() if piece.is_sparse else piece
    return torch.view_as_real(piece.resolve_conj()) if piece.is_complex() else piece.resolve_neg()


def _width(tensor: Tensor) -> int:
    """Return the length of a tensor's rows: its last axis, 1 for a vector, and 2 for the parts of a complex number."""
    if tensor.is_complex() and tensor.ndim:
        return 2
    return tensor.shape[-1] if tensor.ndim > 1 else 1


def _as_array(tensor: Tensor) -> Sketch:
    is_narrow = tensor.is_floating_point() and tensor.element_size() == 1  # NumPy has no float8
    return reading.array(tensor.float() if is_narrow else tensor).astype(np.float64)


def _of_tensor(tensor: Tensor, offset: int = 0) -> Sketch:
    """Sketch a tensor of any layout, whose first element has position `offset` in the whole that it is part of."""
    if not tensor.is_sparse and not tensor.is_complex() and tensor.is_contiguous() and not tensor.is_neg():
        return _of_flat(tensor.view(-1), offset)
    result = np.zeros(BUCKETS)
    for piece in _pieces(tensor):
        result += _of_flat(piece.contiguous().view(-1), offset)
        offset += piece.numel()
    return result


def _of_flat(flat: Tensor, offset: int = 0) -> Sketch:
    """Sketch a contiguous vector, whose first element has position `offset` in the whole tensor."""
    result = np.zeros(BUCKETS)
    row, column = divmod(offset, _WIDTH)
    if column:
        result += _of_row(flat[: _WIDTH - column], row, column)
        flat = flat[_WIDTH - column :]
        row += 1
    if rows := len(flat) // _WIDTH:
        result += _of_rows(flat[: rows * _WIDTH].view(rows, _WIDTH), row)
        flat = flat[rows * _WIDTH :]
    return result + _of_row(flat, row + rows, 0)


def _of_row(part: Tensor, row: int, column: int) -> Sketch:
    """Sketch part of one row of the layout, which starts at `column`."""
    table_index = row % _LANES, slice(column, column + len(part))
    return _in_buckets(_as_array(part), table_index) * float(_ROW_SIGNS[row % _ROWS])


def _of_rows(matrix: Tensor, first: int) -> Sketch:
    """Sketch whole rows, from row number `first`. No matrix product is used, since the program sets its precision."""
    numbers = np.arange(first, first + len(matrix))
    signs = torch.from_numpy(_ROW_SIGNS[numbers % _ROWS, None]).float().to(matrix.device)
    lanes = numbers[:_LANES] % _LANES
    total = np.zeros((len(lanes), _WIDTH))
    for rows, factors in zip(matrix.split(_BLOCK * _FLOAT32_BLOCKS), signs.split(_BLOCK * _FLOAT32_BLOCKS)):
        sums = signs.new_zeros(min(_BLOCK, math.ceil(len(rows) / len(lanes)) * len(lanes)), _WIDTH)
        for part, factor in zip(rows.split(_BLOCK), factors.split(_BLOCK)):
            (sums if len(part) == len(sums) else sums[: len(part)]).addcmul_(part.float(), factor)
        total += reading.array(sums.view(-1, len(lanes), _WIDTH).sum(0))
    return _in_buckets(total, lanes)


def _in_buckets(columns: Sketch, table_index: Any) -> Sketch:
    """Multiply column sums by their signs and add them into their buckets. `table_index` indexes both tables."""
    signed = (columns * _COLUMN_SIGNS[table_index]).ravel()
    return np.asarray(np.bincount(_COLUMN_BUCKETS[table_index].ravel(), signed, BUCKETS), np.float64)


def is_shard(tensor: Tensor) -> bool:
    """Is this a distributed tensor of which this rank holds only a part?"""
    placements: Any = getattr(tensor, "placements", ()) if private.is_dtensor(tensor) else ()
    return not all(placement.is_replicate() for placement in placements)


def sketch(tensor: Tensor, like: Tensor | None = None) -> Sketch | None:
    """Sketch a tensor, or return `None` if it cannot be read.

    For a shard, the result is this rank's part of the whole tensor's sketch. For a gradient, `like` is its parameter.
    """
    is_part = is_shard(tensor if like is None else like)
    if not is_part and is_shard(tensor):  # the whole could only be had by talking to the other ranks
        return None
    if (dense := _readable(private.local_values(tensor) if private.is_dtensor(tensor) else tensor)) is None:
        return None
    with np.errstate(all="ignore"):
        return _of_shard(tensor, dense) if is_part else _of_tensor(dense)


def _of_shard(tensor: Any, dense: Tensor) -> Sketch:
    """Sketch this rank's values, `dense`, at their positions in the whole, so that the ranks' sketches add up."""
    if not dense.numel():
        return np.zeros(BUCKETS)
    mesh = tensor.device_mesh
    offsets = private.shard_offsets(tensor)
    copies = math.prod(mesh.size(axis) for axis, placement in enumerate(tensor.placements) if placement.is_replicate())
    row_shape = tuple(tensor.shape[1:])
    first_row = offsets[0] if offsets else 0
    per_row = math.prod(row_shape) * (2 if dense.is_complex() else 1)
    if dense.shape[1:] == row_shape:
        return _of_tensor(dense, first_row * per_row) / copies
    # It is split on a later axis, so its rows have gaps.
    own_columns = (slice(None), *(slice(at, at + size) for at, size in zip(offsets[1:], dense.shape[1:])))
    result = np.zeros(BUCKETS)
    for rows in dense.split(max(_PIECE // per_row, 1)):
        padded = rows.new_zeros(len(rows), *row_shape)
        padded[own_columns] = rows
        result += _of_tensor(padded, first_row * per_row)
        first_row += len(rows)
    return result / copies


def sketch_value(tensor: Tensor) -> Sketch | None:
    """For a module's input or output, give a sketch of its elements, one of the sum of its rows, and its norm.

    They are joined into one vector: `CALL_BUCKETS` numbers for each of the two sketches, and then the norm.
    The last two parts do not depend on how a batch is ordered, and can be put together from micro-batches and ranks.
    """
    if tensor.layout is not torch.strided or (dense := _readable(tensor)) is None or not dense.numel():
        return None
    elements = np.zeros(BUCKETS)
    offset = 0
    squared_norm = 0.0
    row_sum: Tensor | None = None
    with np.errstate(all="ignore"):
        for piece in _pieces(dense):
            rows = piece.float().contiguous().view(-1, _width(dense))
            elements += _of_flat(rows.view(-1), offset)
            row_sum = rows.sum(0) if row_sum is None else row_sum.add_(rows.sum(0))
            squared_norm += np.square(_as_array(torch.linalg.vector_norm(rows, dim=1))).sum()
            offset += rows.numel()
        assert row_sum is not None
        folded = np.stack([elements, _of_flat(row_sum)]).reshape(2, -1, CALL_BUCKETS).sum(1)  # into fewer buckets
        return np.append(folded, np.sqrt(squared_norm))


def fingerprint_of(tensor: Tensor) -> Fingerprint | None:
    """Hash the rows of a tensor that `sketch_value` can read, and count its elements other than padding.

    A tensor with few such elements could be worked out from its sketch, so `batches.py` uses the count to decide
    whether the sketch may be stored, and the hashes to tell equal batches from unequal ones. The result is `None` for
    a large tensor with at least `FEWEST_TO_HIDE` such elements, whose sketch can be stored as it is.
    """
    if (dense := _readable(tensor)) is None:
        return None
    width = _width(dense)
    with np.errstate(all="ignore"):
        if dense.numel() <= _MOST_HASHED:
            flat = reading.array(_real(dense).float()).ravel()
            unpadded = min(int(np.count_nonzero(flat != padding)) for padding in (0, flat[0], flat[-1]))
            return fingerprint(row_hashes(flat.reshape(-1, width)), width, unpadded)
        if (unpadded := _unpadded(dense)) >= FEWEST_TO_HIDE:
            return None
        hashes = [row_hashes(reading.array(piece.float()).reshape(-1, width)) for piece in _pieces(dense)]
        return fingerprint(np.concatenate(hashes), width, unpadded)


def _unpadded(dense: Tensor) -> int:
    """Count the elements that are not padding, and stop early once there are `FEWEST_TO_HIDE` of them.

    The padding is taken to be zero, the first element or the last element, whichever is the most frequent.
    """
    first, last = (_real(dense[(end,) * dense.ndim]).flatten()[end].float() for end in (0, -1))
    counts = np.zeros(3, np.int64)
    for piece in _pieces(dense):
        for part in piece.reshape(-1).tensor_split([_MOST_HASHED]):  # its start mostly settles this
            numbers = part.float()
            counts += reading.array(torch.stack([(numbers != padding).sum() for padding in (0, first, last)]))
            if counts.min() >= FEWEST_TO_HIDE:
                return int(counts.min())
    return int(counts.min())


def packed(sketches: list[Sketch]) -> bytes:
    """Encode sketches as a record stores them."""
    with np.errstate(all="ignore"):
        return np.array(sketches, "<f4").tobytes()

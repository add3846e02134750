"""Looks at tensors' values, through bounded samples. Call these with torch functions disabled."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Iterable
from typing import Any, TypeGuard

import torch
from torch import Tensor

from gradwatch.model.events import Digest, Sample
from gradwatch.observe import private

DIGEST_SIZE = 4096
EVIDENCE_SIZE = 1024
WHOLE_SIZE = 1 << 17
"""Up to this many elements, a tensor is checked whole for NaN."""

_TINY = 128
_ORDINARY = (Tensor, torch.nn.Parameter)
_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64, torch.complex128)
_WORDS: dict[torch.dtype, Any] = {torch.float16: "H", torch.bfloat16: "H", torch.float32: "I", torch.float64: "Q"}
_LAZY_DEVICES = ("meta", "xla", "lazy")


def is_ordinary(tensor: object) -> TypeGuard[Tensor]:
    return type(tensor) in _ORDINARY


def readable(tensor: Tensor) -> Tensor | None:
    """The tensor's own dense elements, or `None` where reading them is not safe."""
    if private.is_intercepted():
        return None
    tensor = private.local_values(tensor)
    if not is_ordinary(tensor) and not private.is_plain(tensor):
        return None
    if tensor.dtype not in _DTYPES or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    if not tensor.is_cpu and tensor.device.type in _LAZY_DEVICES:
        return None
    # Sharded training frees a parameter's storage and keeps its shape.
    return tensor.detach() if tensor.numel() and tensor.data_ptr() and tensor.untyped_storage().nbytes() else None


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
    return DIGEST_SIZE if tensor.numel() <= WHOLE_SIZE else DIGEST_SIZE // 16


def _start(tensor: Tensor) -> int:
    """Where an ordinary CPU tensor's bytes lie in order, or 0. They are far cheaper to get at than by an operation."""
    start = address(tensor) if tensor.is_cpu else 0
    return start if start and tensor.is_contiguous() and not tensor.storage_offset() else 0


def memory(tensor: Tensor, most: int = DIGEST_SIZE) -> bytes | None:
    """All the bytes of a tensor of up to `most` elements, where they are simple to get."""
    return ctypes.string_at(start, tensor.nbytes) if (start := _start(tensor)) and tensor.numel() <= most else None


def digest(tensor: Tensor) -> Digest | None:
    if start := _start(tensor):
        if tensor.numel() <= DIGEST_SIZE:
            return hash(ctypes.string_at(start, tensor.nbytes))
        if word := _WORDS.get(tensor.dtype):
            elements = memoryview((ctypes.c_char * tensor.nbytes).from_address(start)).cast("B").cast(word)
            return hash(elements[:: _spacing(tensor.shape, digest_size(tensor))].tobytes())
    if (dense := readable(tensor)) is None:
        return None
    part = sample(dense, digest_size(dense)).cpu().contiguous()
    return hash(ctypes.string_at(part.data_ptr(), part.nbytes))


def peak(tensor: Tensor, most: int = WHOLE_SIZE) -> float | None:
    """A measure of size that is zero only if all elements are, and is not finite if a sampled one is not."""
    if tensor.dtype is torch.float32 and (raw := memory(tensor, _TINY)) is not None:
        return sum(map(abs, memoryview(raw).cast("f")))
    if (dense := readable(tensor)) is None:
        return None
    if dense.numel() > most and (largest := _peak(sample(dense, digest_size(dense)))):
        return largest
    return _peak(dense)


def _peak(dense: Tensor) -> float:
    low, high = torch.aminmax(torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense)
    return max(high.item(), -low.item())


def is_nonfinite(tensor: Tensor) -> bool:
    return not math.isfinite(peak(tensor) or 0.0)


def is_uniform(tensor: Tensor) -> bool:
    return len(set(listed(tensor, 32))) <= 1


def nonfinite_share(tensor: Tensor) -> float:
    dense = readable(tensor)
    return 0.0 if dense is None else 1 - int(dense.isfinite().sum()) / dense.numel()


def listed(tensor: Tensor, most: int = EVIDENCE_SIZE) -> Sample:
    dense = None if tensor.is_sparse else readable(tensor)
    if dense is None or dense.is_complex():
        return []
    return sample(dense.contiguous(), most).reshape(-1).tolist()


def scalar(tensor: object) -> float | None:
    dense = readable(tensor) if isinstance(tensor, Tensor) and tensor.numel() == 1 else None
    return None if dense is None or dense.is_complex() else float(dense.item())


def total_norm(tensors: Iterable[Tensor]) -> float:
    parts = (dense for tensor in tensors if (dense := readable(tensor)) is not None)
    return math.hypot(*(torch.linalg.vector_norm(part).item() for part in parts))


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def address(tensor: Tensor) -> int:
    """Where its elements are, which `tensor.data = …` changes; 0 where it has none of its own."""
    has_storage = tensor.layout is torch.strided and is_ordinary(tensor)
    return tensor.data_ptr() if has_storage and not tensor.is_nested and not private.is_in_transform() else 0


def has_nan(tensor: Tensor) -> bool:
    return math.isnan(peak(tensor) or 0.0)

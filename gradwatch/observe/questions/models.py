"""This module reads a whole model for two public functions. `gradwatch.expect` checks which tensors a block of code
changes, and needs `members`, `hashes` and `nonfinite_counts`. `gradwatch.terms` compares the gradients of a loss's
terms, and needs `compare_terms`."""

from __future__ import annotations

import ctypes
import hashlib
import itertools
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gradwatch.model.errors import UsageError
from gradwatch.observe import devices, private, reading
from gradwatch.observe.graph import Graph
from gradwatch.observe.questions.gradients import gradients, on_the_side

Grads = Mapping[int, Tensor]
"""Gradients are kept by the `id` of their parameter."""
_SMALLEST_SAFE_NORM = 1e-18
"""Below this, the squares of the elements may have underflowed in float32."""


class Member(NamedTuple):
    """This describes one parameter or buffer. `id` is that of the tensor, so tied names share it."""

    id: int
    is_buffer: bool
    requires_grad: bool


def _require_module(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise UsageError(f"`model` is an `nn.Module`, not {type(model).__name__}")
    return model


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers by name. A tied tensor is there under each of its names."""
    return dict((*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)))


def members(model: object) -> dict[str, Member]:
    module = _require_module(model)
    parameters = set(map(id, module.parameters()))
    return {name: Member(id(x), id(x) not in parameters, x.requires_grad) for name, x in _tensors(module).items()}


def hashes(model: object, names: Sequence[str]) -> dict[str, bytes]:
    """Hash every bit of each named tensor: of a `DTensor` this rank's shard, and of a sparse one its stored values.

    A name that the model no longer has is left out. Raises `UsageError` for a tensor whose values cannot be read, such
    as a lazy one.
    """
    tensors = _tensors(_require_module(model))
    return {name: _hash(name, tensors[name]) for name in names if name in tensors}


def nonfinite_counts(model: object, names: Sequence[str]) -> dict[str, int]:
    tensors = _tensors(_require_module(model))
    return {name: reading.nonfinite_count(tensors[name]) for name in names if name in tensors}


def _hash(name: str, tensor: Tensor) -> bytes:
    if nn.parameter.is_lazy(tensor) or not devices.has_values(tensor):
        raise UsageError(f"`{name}` has no values to compare yet: initialise the model before `expect`")
    if not private.is_plain(own := private.local_values(tensor)):
        raise UsageError(f"`{name}` is a {type(own).__name__}, whose values cannot be compared: leave it out")
    digest = hashlib.sha256()
    for part in (own, *private.sparse_indices(tensor)):
        copy = reading.on_host(part.detach()).resolve_conj().contiguous()
        digest.update((ctypes.c_char * copy.nbytes).from_address(copy.data_ptr()) if copy.numel() else b"")
    return digest.digest()


def compare_terms(
    terms: Mapping[str, object], model: object, depth: int
) -> tuple[dict[str, dict[str, float]], dict[str, float], dict[str, dict[str, float | None]]]:
    """Return the norm of each term's gradient in each part of the model, its norm in the whole model, and the cosine
    between each pair of terms.

    A part is the first `depth` components of a parameter's name. A term without a gradient has norms of 0. A cosine is
    `None` if either norm is 0 or not finite.
    """
    parts: dict[str, set[int]] = {}
    for name, parameter in _require_module(model).named_parameters(remove_duplicate=False):
        parts.setdefault(".".join(name.split(".")[:depth]), set()).add(id(parameter))
    for name, term in terms.items():
        if not (term.numel() == 1 if isinstance(term, Tensor) else isinstance(term, numbers.Real)):
            what = f"of shape {tuple(term.shape)}" if isinstance(term, Tensor) else f"a {type(term).__name__}"
            raise UsageError(f"the term {name!r} is {what}: reduce it to one number, as it enters the loss")
    parameters = [parameter for parameter in _require_module(model).parameters() if parameter.requires_grad]
    with on_the_side(Graph(term for term in terms.values() if isinstance(term, Tensor))):
        grads = {name: _gradients(name, term, parameters) for name, term in terms.items()}
    norms = {name: dict(zip(by_id, _norms(list(by_id.values())))) for name, by_id in grads.items()}
    totals = {name: math.hypot(*by_id.values()) for name, by_id in norms.items()}
    cosines: dict[str, dict[str, float | None]] = {name: {} for name in terms}
    for a, b in itertools.combinations_with_replacement(terms, 2):
        is_defined = 0 < totals[a] * totals[b] < math.inf
        cosines[a][b] = cosines[b][a] = _cosine(grads[a], grads[b], totals[a], totals[b]) if is_defined else None
    by_part = {
        name: {part: math.hypot(*(by_id.get(key, 0.0) for key in keys)) for part, keys in parts.items()}
        for name, by_id in norms.items()
    }
    return by_part, totals, cosines


def _gradients(name: str, term: object, parameters: Sequence[Tensor]) -> Grads:
    if not (isinstance(term, Tensor) and term.requires_grad and parameters):
        return {}
    try:
        grads = gradients(term, parameters)
    except RuntimeError as error:
        advice = "call `terms` before `backward()`, and give checkpoints `use_reentrant=False`"
        raise UsageError(f"cannot take the gradient of the term {name!r}: {advice}. PyTorch says: {error}") from error
    return {id(parameter): _real(grad) for parameter, grad in zip(parameters, grads) if grad is not None}


def _real(grad: Tensor) -> Tensor:
    """Return the gradient as a dense real tensor of at least single precision."""
    dense = grad.to_dense()
    real = torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense
    return real.to(torch.promote_types(real.dtype, torch.float32))


def _norms(tensors: list[Tensor]) -> list[float]:
    """Return each tensor's norm. If its squares overflow or underflow, it is first divided by its largest element."""
    norms = [norm or 0.0 for norm in reading.norms(tensors).value()]
    for index, tensor in enumerate(tensors):
        if _SMALLEST_SAFE_NORM < norms[index] < math.inf:
            continue
        peak = reading.peak(tensor) or 0.0
        if 0 < peak < math.inf:
            [scaled_norm] = reading.norms([tensor / peak]).value()
            norms[index] = peak * scaled_norm
    return norms


def _cosine(ours: Grads, theirs: Grads, our_norm: float, their_norm: float) -> float:
    products = (((ours[key] / our_norm) * (theirs[key] / their_norm)).sum() for key in ours.keys() & theirs.keys())
    return max(-1.0, min(1.0, math.fsum(map(float, products))))

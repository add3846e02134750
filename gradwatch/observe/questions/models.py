"""This module reads a whole model for two public functions. `gradwatch.expect` needs exact hashes of its tensors, and
`gradwatch.terms` its gradients under each term of a loss."""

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


class Member(NamedTuple):
    id: int
    is_buffer: bool
    requires_grad: bool


def _checked(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise UsageError(f"`model` is an `nn.Module`, not {type(model).__name__}")
    return model


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    """Give the parameters and buffers by name. A tied tensor is there under each of its names."""
    return dict((*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)))


def members(model: object) -> dict[str, Member]:
    parameters = set(map(id, _checked(model).parameters()))
    return {
        name: Member(id(x), id(x) not in parameters, x.requires_grad) for name, x in _tensors(_checked(model)).items()
    }


def hashes(model: object, names: Sequence[str]) -> dict[str, bytes]:
    """Hash every bit of each named tensor: of a `DTensor` this rank's shard, and of a sparse one its stored values.

    A name that the model no longer has is left out. Raises `UsageError` for a tensor whose values cannot be read.
    """
    tensors = _tensors(_checked(model))
    return {name: _hash(name, tensors[name]) for name in names if name in tensors}


def nonfinite_counts(model: object, names: Sequence[str]) -> dict[str, int]:
    tensors = _tensors(_checked(model))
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
    """Give each term's norm in each submodule and in the whole model, and the cosine of each pair of terms."""
    parts: dict[str, set[int]] = {}
    for name, parameter in _checked(model).named_parameters(remove_duplicate=False):
        parts.setdefault(".".join(name.split(".")[:depth]), set()).add(id(parameter))
    for name, term in terms.items():
        if not (term.numel() == 1 if isinstance(term, Tensor) else isinstance(term, numbers.Real)):
            what = f"of shape {tuple(term.shape)}" if isinstance(term, Tensor) else f"a {type(term).__name__}"
            raise UsageError(f"the term {name!r} is {what}: reduce it to one number, as it enters the loss")
    parameters = [parameter for parameter in _checked(model).parameters() if parameter.requires_grad]
    with on_the_side(Graph(term for term in terms.values() if isinstance(term, Tensor))):
        grads = {name: _gradients(name, term, parameters) for name, term in terms.items()}
    sizes = {name: dict(zip(own, _norms(list(own.values())))) for name, own in grads.items()}
    totals = {name: math.hypot(*own.values()) for name, own in sizes.items()}
    cosines: dict[str, dict[str, float | None]] = {name: {} for name in terms}
    for a, b in itertools.combinations_with_replacement(terms, 2):
        is_defined = 0 < totals[a] * totals[b] < math.inf
        cosines[a][b] = cosines[b][a] = _cosine(grads[a], grads[b], totals[a], totals[b]) if is_defined else None
    by_part = {
        name: {part: math.hypot(*(own.get(key, 0.0) for key in keys)) for part, keys in parts.items()}
        for name, own in sizes.items()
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
    """Give the gradient as a dense real tensor of at least single precision."""
    dense = grad.to_dense()
    real = torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense
    return real.to(torch.promote_types(real.dtype, torch.float32))


def _norms(tensors: list[Tensor]) -> list[float]:
    """Give each tensor's norm, also where its squares leave the range of their type."""
    found = [norm or 0.0 for norm in reading.norms(tensors).value()]
    for index, norm in enumerate(found):
        if not 1e-18 < norm < math.inf and 0 < (peak := reading.peak(tensors[index]) or 0.0) < math.inf:
            found[index] = peak * reading.norms([tensors[index] / peak]).value()[0]
    return found


def _cosine(ours: Grads, theirs: Grads, our_norm: float, their_norm: float) -> float:
    products = (((ours[key] / our_norm) * (theirs[key] / their_norm)).sum() for key in ours.keys() & theirs.keys())
    return max(-1.0, min(1.0, math.fsum(map(float, products))))

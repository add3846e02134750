"""This module works out which of the tensors that a program saves hold trained values, and emits `WeightsSaved`. The
rule `unsaved-param` uses that to report trained parameters that no checkpoint holds.

The wrappers around `torch.save` and safetensors call it. A saved tensor is recognised by its digest, which is a hash of
a sample of its elements: that may equal the digest of a trained tensor now, or before training. Once the run has saved
trained values of every optimizer, later saves are reported by their shapes alone.

It also hands each save to its `listeners`, for `--record`.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from gradwatch.model.data_events import Shape, WeightsSaved
from gradwatch.model.subjects import Leaf, Optimizer
from gradwatch.observe import containers, private, reading
from gradwatch.observe.naming.sites import site_of, stack, variables
from gradwatch.observe.tracking.leaves import LeafGroup, TrackedLeaf

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_DEEPEST = 6
_MOST_MEMBERS = 100_000
_NEAREST_FRAMES = 4


class Saves:
    def __init__(self, observer: Observer) -> None:
        self.listeners: list[Callable[[object, str, FrameType], None]] = []
        """Each gets what is about to be saved, the file's name or an empty string, and the saving function's frame."""
        self._observer = observer
        self._is_ours = False
        self._saved_owners: set[Optimizer | None] = set()
        """Some file holds trained values of each of these optimizers. `None` stands for updates by hand."""

    @contextmanager
    def ignoring(self) -> Iterator[None]:
        """Keep our own saves from passing for the program's."""
        self._is_ours = True
        try:
            yield
        finally:
            self._is_ours = False

    def saving(self, content: object, frame: FrameType) -> None:
        """Report `content`, which the function running in `frame` is about to write."""
        observer = self._observer
        if self._is_ours or isinstance(content, torch.UntypedStorage | torch.TypedStorage) or private.is_in_backward():
            return  # pickling a tensor calls `torch.save` on its storage
        arguments = variables(frame)
        file = arguments.get("f") or arguments.get("filename")
        path = os.fspath(file) if isinstance(file, str | os.PathLike) else ""
        for listener in self.listeners:
            listener(content, path, frame)
        arrays = list(weights_in(content))
        tensors = [x for x in arrays if isinstance(x, Tensor) and _is_continuous(x)]
        converted = [tuple(x.shape) for x in arrays if not (isinstance(x, Tensor) and _is_continuous(x))]
        owners = {tracked.owner for tracked in observer.registry.leaves.values() if _is_trained(tracked)}
        self._saved_owners &= owners
        if tensors and owners and owners == self._saved_owners:  # no values need be read again
            shapes = tuple(tuple(tensor.shape) for tensor in tensors)
            observer.emit(WeightsSaved(site_of(frame), changed=shapes, untrained=(), frozen=0, is_empty_state=False))
        elif observer.pass_count and (tensors or converted or _is_empty_state(content, frame)):
            observer.changes.settle()
            observer.queue.drain()
            observer.emit(self._classify(tensors, converted, frame))

    def _classify(self, tensors: list[Tensor], converted: list[Shape], frame: FrameType) -> WeightsSaved:
        """Sort the saved tensors into those with trained values, with initial values, and that were never trained.

        `converted` has the shapes of integers, masks and NumPy's arrays. Those cannot be compared, so any of a trained
        tensor's size may come from it.
        """
        living = self._observer.registry.living()
        trained = living.where(map(_is_trained, living.tracked))
        trained = trained.where(
            tensor.requires_grad or tracked.digest is not None for tracked, tensor in trained.items()
        )
        leaf_by_first_digest = {tracked.leaf.first_digest: tracked.leaf for tracked in trained.tracked}
        digests = _digests(trained.tensors)
        trained_digests = set(digests) - {None}
        others = _rest_of_models(trained)
        frozen_digests = set(_digests(others)) - {None}

        counts = [tensor.numel() for tensor in trained.tensors]
        trained_sizes = {*counts, sum(counts)}  # the sum is for all weights flattened into one vector
        sizes = trained_sizes | {tensor.numel() for tensor in others}
        # Scalars and vectors of other sizes, such as a history of losses, are left out unless there is nothing else.
        # A matrix of any size may be a factor or a slice of a weight.
        tensors = [x for x in tensors if x.numel() in sizes or x.ndim > 1 or private.is_dtensor(x)] or tensors

        changed = [shape for shape in converted if math.prod(shape) in trained_sizes - {1}]
        untrained: dict[Leaf, None] = {}
        frozen = 0
        saved_digests = set()
        for tensor, sample in zip(tensors, reading.samples(tensors).value()):
            digest = reading.digest_of(sample)
            if digest in trained_digests:
                changed.append(tuple(tensor.shape))
                saved_digests.add(digest)
            elif digest is not None and digest in leaf_by_first_digest:
                untrained[leaf_by_first_digest[digest]] = None
            elif digest in frozen_digests:
                frozen += 1
            elif sample is None or (sample != sample[0]).any():
                # Unknown values may be derived from trained ones. A constant is taken for an initial value.
                changed.append(tuple(tensor.shape))

        saved = [(tracked, digest) for tracked, digest in zip(trained.tracked, digests) if digest in saved_digests]
        self._saved_owners.update(tracked.owner for tracked, digest in saved if digest not in leaf_by_first_digest)
        return WeightsSaved(
            site_of(frame),
            changed=tuple(changed),
            untrained=tuple(untrained),
            frozen=frozen,
            is_empty_state=not (tensors or converted),
            current=tuple(tracked.leaf for tracked, _ in saved),
        )


def _is_trained(tracked: TrackedLeaf) -> bool:
    """Return whether an optimizer that holds the leaf has stepped, or the program has updated it by hand."""
    return tracked.is_stepped or bool(tracked.updated_at)


def _rest_of_models(trained: LeafGroup) -> list[Tensor]:
    """Return the other parameters and the buffers of the models that hold these leaves."""
    families = {tracked.family for tracked in trained.tracked} - {None}
    modules = [module for family in families for module in family.living()]
    trained_ids = set(map(id, trained.tensors))
    return [tensor for module in modules for tensor in _own_tensors(module) if id(tensor) not in trained_ids]


def _is_continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def weights_in(content: object, depth: int = 0) -> Iterator[Tensor | np.ndarray[Any, Any]]:
    """Yield the tensors and arrays in what is saved, except those of an optimizer's state."""
    if isinstance(content, Tensor | np.ndarray):
        yield content
    elif isinstance(content, nn.Module):
        for module in nn.Module.modules(content):
            yield from _own_tensors(module)
    elif depth < _DEEPEST and not (isinstance(content, dict) and {"state", "param_groups"} <= content.keys()):
        for _, (_, member) in zip(range(_MOST_MEMBERS), containers.items_of(content) or ()):
            yield from weights_in(member, depth + 1)


def _own_tensors(module: nn.Module) -> list[Tensor]:
    parameters, _, buffers = private.members(module)
    return [tensor for tensor in (*parameters.values(), *buffers.values()) if tensor is not None]


def _digests(tensors: list[Tensor]) -> list[int | None]:
    return list(map(reading.digest_of, reading.samples(tensors).value()))


def _is_empty_state(content: object, frame: FrameType) -> bool:
    """Return whether `content` is an empty dict that was meant to hold weights: safetensors is saving it, or the code
    nearby mentions a `state_dict`.

    With sharding, all ranks but the first get an empty one on purpose, so this is false on those.
    """
    distributed = torch.distributed
    is_other_rank = distributed.is_available() and distributed.is_initialized() and distributed.get_rank() > 0
    if not isinstance(content, dict) or content or is_other_rank:
        return False
    codes = [above.f_code for above in stack(frame)[:_NEAREST_FRAMES]]
    names = (name for code in codes for name in (*code.co_names, *code.co_varnames))
    return "safetensors" in frame.f_code.co_filename or any("state_dict" in name for name in names)

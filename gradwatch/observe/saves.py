"""This module tells which of the tensors that a program saves hold trained values, for the rule `unsaved-param`.

The wrappers round `torch.save` and safetensors call it. A saved tensor is recognised by a digest, which is a hash of a
sample of its elements: it may equal that of a trained tensor now, or of one before training. Once the run has saved
trained values of every optimizer, later saves are no longer compared.

It also hands each save to its `listeners`, which is how `--record` hears of it.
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

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_DEEPEST, _MOST_MEMBERS, _NEAREST_FRAMES = 6, 100_000, 4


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
            return  # pickle saves each tensor's storage this way
        arguments = variables(frame)
        given = arguments.get("f") or arguments.get("filename")
        path = os.fspath(given) if isinstance(given, str | os.PathLike) else ""
        for listener in self.listeners:
            listener(content, path, frame)
        arrays = list(weights_in(content))
        tensors = [x for x in arrays if isinstance(x, Tensor) and _is_continuous(x)]
        converted = [tuple(x.shape) for x in arrays if not (isinstance(x, Tensor) and _is_continuous(x))]
        owners = {x.owner for x in observer.registry.leaves.values() if x.is_stepped or x.updated_at}
        self._saved_owners &= owners
        if tensors and owners and owners == self._saved_owners:  # that settles it, so no values need be read again
            observer.emit(WeightsSaved(site_of(frame), tuple(tuple(x.shape) for x in tensors), (), 0, False))
        elif observer.pass_count and (tensors or converted or _is_empty_state(content, frame)):
            observer.changes.settle()
            observer.queue.drain()
            observer.emit(self._classify(tensors, converted, frame))

    def _classify(self, tensors: list[Tensor], converted: list[Shape], frame: FrameType) -> WeightsSaved:
        """Sort the saved tensors into those with trained values, with first values, and that were never trained.

        `converted` has the shapes of integers, masks and NumPy's arrays. Those cannot be compared, so any of a trained
        tensor's size may come from it.
        """
        living = self._observer.registry.living()
        trained = living.where(tracked.is_stepped or bool(tracked.updated_at) for tracked in living.tracked)
        trained = trained.where(
            tensor.requires_grad or tracked.digest is not None for tracked, tensor in trained.items()
        )
        first = {tracked.leaf.first_digest: tracked.leaf for tracked in trained.tracked}
        digests, saved = _digests(trained.tensors), set()
        current = set(digests) - {None}
        families = {tracked.family for tracked in trained.tracked} - {None}
        modules = [module for family in families for module in family.living()]
        is_trained = set(map(id, trained.tensors)).__contains__
        others = [x for module in modules for x in _own_tensors(module) if not is_trained(id(x))]
        counts = [tensor.numel() for tensor in trained.tensors]
        trained_sizes = {*counts, sum(counts)}
        sizes = trained_sizes | {tensor.numel() for tensor in others}
        # A matrix of any size may be a factor or a slice of a weight.
        tensors = [x for x in tensors if x.numel() in sizes or x.ndim > 1 or private.is_dtensor(x)] or tensors
        unchanged = set(_digests(others)) - {None}
        changed, frozen = [shape for shape in converted if math.prod(shape) in trained_sizes - {1}], 0
        untrained: dict[Leaf, None] = {}
        for tensor, sample in zip(tensors, reading.samples(tensors).value()):
            digest = reading.digest_of(sample)
            if digest in current:
                changed.append(tuple(tensor.shape))
                saved.add(digest)
            elif digest is not None and digest in first:
                untrained[first[digest]] = None
            elif digest in unchanged:
                frozen += 1
            elif sample is None or (sample != sample[0]).any():  # a constant is an initial value
                changed.append(tuple(tensor.shape))
        held = [(tracked, digest) for tracked, digest in zip(trained.tracked, digests) if digest in saved]
        self._saved_owners.update(tracked.owner for tracked, digest in held if digest not in first)
        leaves, is_empty = tuple(tracked.leaf for tracked, _ in held), not (tensors or converted)
        return WeightsSaved(site_of(frame), tuple(changed), tuple(untrained), frozen, is_empty, leaves)


def _is_continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def weights_in(content: object, depth: int = 0) -> Iterator[Tensor | np.ndarray[Any, Any]]:
    """Give the tensors and arrays in what is saved, except those of an optimizer's state."""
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
    """An empty dict stands for weights where the code that saves it deals in state dicts.

    With sharding, all ranks but the first are given an empty one on purpose.
    """
    distributed = torch.distributed
    is_other_rank = distributed.is_available() and distributed.is_initialized() and distributed.get_rank() > 0
    if not isinstance(content, dict) or content or is_other_rank:
        return False
    codes = [above.f_code for above in stack(frame)[:_NEAREST_FRAMES]]
    names = (name for code in codes for name in (*code.co_names, *code.co_varnames))
    return "safetensors" in frame.f_code.co_filename or any("state_dict" in name for name in names)

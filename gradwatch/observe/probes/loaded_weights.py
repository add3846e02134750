"""This module samples the tensors that `torch.load` reads, and the parameters that `load_state_dict` fills.

`loads.py` keeps one `LoadedWeights` until the next backward pass, and then sends its samples to the rule
`partial-resume`. By comparing them with the weights as they are then, the rule finds those that were never loaded, or
were overwritten after the load. A *sample* is a few of a tensor's elements, from fixed positions. Reading them waits
for the device, as a load itself does. A `Leaf` is the plain data that stands for a parameter in events. Calls such as
`dict.get(state, name)` keep a subclass of `dict` from running the program's code.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, TypeGuard

from torch import Tensor, nn

from gradwatch.model.events import Sample
from gradwatch.model.graph import Size
from gradwatch.model.load_events import Checkpoints, CurrentWeight, LoadedWeight, PartialLoad, SamplesByShape
from gradwatch.model.subjects import Leaf, Site
from gradwatch.observe import containers, private, reading, values
from gradwatch.observe.tracking.leaves import TrackedLeaf
from gradwatch.observe.tracking.optimizers import saved_size
from gradwatch.observe.tracking.registry import Registry

_SAMPLE_SIZE = 32
_MOST_TENSORS = 2048
_MOST_ENTRIES = 64
"""Only this many entries of a dictionary are searched for a `state_dict`."""
_MOST_LIST_ITEMS = 8
"""Only this many items of a list are searched for one."""
_DEEPEST = 2
"""A `state_dict` is found under at most this many keys. The search for tensors goes twice as deep."""
_TYPES_WITHOUT_WEIGHTS = (int, float, str, type(None))


class LoadedWeights:
    """This class collects samples from the loads between two backward passes. It holds none of their tensors."""

    def __init__(self, registry: Registry) -> None:
        self.checkpoints = Checkpoints()
        """This holds the samples of all that `torch.load` has read, by shape, and the sizes of the optimizers in it."""
        self.loaded: dict[Leaf, LoadedWeight] = {}
        """This holds a sample of each parameter from just after a load had filled it."""
        self._registry = registry
        self._involved: dict[TrackedLeaf, None] = {}
        """These are the parameters of every module that was loaded."""
        self._partial_loads: list[tuple[weakref.ref[nn.Module], PartialLoad]] = []
        self._unused_keys: dict[str, Size] = {}
        """These are the checkpoints' keys that have filled no parameter so far, with their tensors' shapes. Equal keys
        of several checkpoints share one entry."""

    def checkpoint_read(self, content: dict[Any, Any], site: Site) -> None:
        """Sample what `torch.load` has just returned."""
        checkpoints = self.checkpoints
        dictionaries = list(_nested_dicts(content))
        # `saved_size` counts the tensors that an optimizer's `state_dict` is for, and is 0 for any other dictionary.
        optimizer_sizes = list(filter(None, map(saved_size, dictionaries)))
        checkpoints.optimizers |= dict.fromkeys(optimizer_sizes, site)
        self._unused_keys |= _shapes(
            item for dictionary in dictionaries for item in islice(dict.items(dictionary), _MOST_TENSORS)
        )
        for shape, samples in _samples_by_shape(_contents(content)).items():
            checkpoints.samples.setdefault(shape, []).extend(samples)
            if optimizer_sizes:
                checkpoints.samples_beside_optimizer.setdefault(shape, []).extend(samples)

    def module_loaded(
        self, module: nn.Module, state: Mapping[str, Any], missing: Sequence[str], unexpected: Sequence[str], site: Site
    ) -> None:
        """Sample a module whose `load_state_dict(state)` has just returned these missing and unexpected keys.

        A parameter counts as skipped if its key is missing, or if `state` holds its own memory, as after `state =
        model.state_dict()`. A load that skips some is kept as a `PartialLoad`, with the checkpoint's unused tensors.
        """
        absent, parameters = set(missing), _parameters(module)
        filled: dict[Leaf, Tensor] = {}
        skipped: dict[str, tuple[Leaf, Size]] = {}
        for name, tensor in parameters.items():
            tracked = self._registry.note(tensor)
            self._involved[tracked] = None
            # With `assign=True` the load itself makes the parameter, from the memory of the tensor that it was given.
            source = dict.get(state, name) if isinstance(state, dict) and tracked.leaf.made_at != site else None
            if name in absent or _shares_memory(tensor, source):
                tracked.leaf.name = tracked.leaf.name or name
                skipped[name] = tracked.leaf, tuple(tensor.shape)
            else:
                self._unused_keys.pop(name, None)
                filled[tracked.leaf] = tensor
        for (leaf, tensor), sample in zip(filled.items(), _samples(list(filled.values()))):
            self.loaded[leaf] = LoadedWeight(site, tuple(tensor.shape), sample)
        if not skipped or not isinstance(state, dict):
            return
        if left_over := {key: dict.get(state, key) for key in unexpected[:_MOST_TENSORS]}:
            keys = _shapes(left_over.items())
            samples = _samples_by_shape(
                value for dictionary in _nested_dicts(left_over) for value in dict.values(dictionary)
            )
        else:  # the program may have filtered the checkpoint's keys before the load
            # Samples are not filed by key, so all of them stand in, with those of checkpoints that are read later.
            keys, samples = dict(self._unused_keys), self.checkpoints.samples
        first_keys = (unexpected[0], missing[0]) if unexpected and missing else None
        load = PartialLoad(site, skipped, len(parameters), first_keys, keys, samples)
        self._partial_loads.append((weakref.ref(module), load))

    def partial_loads(self) -> list[PartialLoad]:
        """Return the loads that skipped some parameters of a module that is still alive."""
        return [load for module, load in self._partial_loads if module() is not None]

    def sample_current(self, others: Iterable[TrackedLeaf]) -> dict[Leaf, CurrentWeight]:
        """Sample the parameters of the loaded modules as they are now, and these others too."""
        group = self._registry.living(self._involved | dict.fromkeys(others))
        return {
            tracked.leaf: CurrentWeight(() if tensor.is_nested else tuple(tensor.shape), sample, tracked.is_stepped)
            for (tracked, tensor), sample in zip(group.items(), _samples(group.tensors))
        }


def is_checkpoint(content: object) -> TypeGuard[dict[Any, Any]]:
    """Return whether what `torch.load` gave holds an optimizer's state, or a module's."""
    dictionaries = _nested_dicts(content) if isinstance(content, dict) else ()
    return any(saved_size(dictionary) or _has_weight_key(dictionary) for dictionary in dictionaries)


def _has_weight_key(dictionary: dict[Any, Any]) -> bool:
    """Return whether a key ends in "weight", without running a method of the program's own classes."""
    keys = islice(dict.keys(dictionary), _MOST_ENTRIES)
    return any(type(key) is str and key.endswith("weight") for key in keys)


def may_hide_weights(content: object, is_sampled: bool) -> bool:
    """Return whether what `torch.load` returned may hold weights of which no sample was taken.

    That is so if it holds an object of an unknown class, or too many objects, or any tensor unless `is_sampled`, which
    says that it was given to `checkpoint_read`.
    """
    harmless_types = (*_TYPES_WITHOUT_WEIGHTS, Tensor) if is_sampled else _TYPES_WITHOUT_WEIGHTS
    items = list(islice(_contents(content), _MOST_TENSORS))
    return len(items) == _MOST_TENSORS or not all(issubclass(type(item), harmless_types) for item in items)


def _samples(tensors: Sequence[Tensor]) -> list[Sample]:
    """Sample each tensor at the same positions whatever its memory format. One that cannot be read gets no values."""
    parts: list[Tensor | None] = []
    for tensor in tensors:
        dense = values.readable(tensor) if values.is_ordinary(tensor) else None
        parts.append(None if dense is None else values.sample(dense.contiguous(), _SAMPLE_SIZE).clone())
    return list(map(reading.listed, reading.read(parts).value()))


def _samples_by_shape(candidates: Iterable[object]) -> SamplesByShape:
    tensors = [x for x in islice(candidates, _MOST_TENSORS) if isinstance(x, Tensor) and not nn.parameter.is_lazy(x)]
    by_shape: SamplesByShape = {}
    for tensor, sample in zip(tensors, _samples(tensors)):
        if sample:
            by_shape.setdefault(tuple(tensor.shape), []).append(sample)
    return by_shape


def _contents(value: Any, depth: int = 2 * _DEEPEST) -> Iterator[object]:
    """Return all that the value's nested containers hold, leaving out the state of optimizers."""
    if not depth or not (issubclass(type(value), dict) or type(value) in (list, tuple)):
        yield value
    elif not isinstance(value, dict) or not saved_size(value):
        for item in containers.members_of(value):
            yield from _contents(item, depth - 1)


def _nested_dicts(content: dict[Any, Any], depth: int = _DEEPEST) -> Iterator[dict[Any, Any]]:
    """Return the dictionary and those nested in it, without looking inside an optimizer's state."""
    yield content
    if depth and not saved_size(content):
        for value in containers.members_of(content, _MOST_ENTRIES):
            for item in value[:_MOST_LIST_ITEMS] if type(value) is list else (value,):
                if isinstance(item, dict):
                    yield from _nested_dicts(item, depth - 1)


def _parameters(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """Return the parameters by name, without running the program's code. As in a `state_dict`, a tied one is there
    under each of its names. Lazy ones are left out."""
    own, children = private.own_parameters(module), private.own_children(module)
    parameters = {prefix + name: x for name, x in own.items() if x is not None and not nn.parameter.is_lazy(x)}
    for name, child in children.items():
        if child is not None and len(parameters) < _MOST_TENSORS:
            parameters |= _parameters(child, f"{prefix}{name}.")
    return parameters


def _shares_memory(tensor: Tensor, other: object) -> bool:
    """Return whether `other` is another tensor object over the same memory, as in the module's own `state_dict()`."""
    is_comparable = isinstance(other, Tensor) and values.is_ordinary(other) and values.is_ordinary(tensor)
    return is_comparable and other is not tensor and other.data_ptr() == tensor.data_ptr() != 0  # type: ignore[attr-defined]


def _shapes(items: Iterable[tuple[str, object]]) -> dict[str, Size]:
    tensors = ((key, x) for key, x in items if isinstance(x, Tensor))
    return {key: tuple(x.shape) for key, x in tensors if not (nn.parameter.is_lazy(x) or x.is_nested)}

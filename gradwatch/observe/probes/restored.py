"""This module compares the weights that a run starts to train with samples of those that it loaded."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations, islice
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from gradwatch.model.events import Sample
from gradwatch.model.state_events import LostWeights
from gradwatch.model.subjects import Site
from gradwatch.observe import containers, private, reading, values
from gradwatch.observe.tracking.leaves import Group, Tracked, leaves_of
from gradwatch.observe.tracking.optimizers import TrackedOptimizer, saved_size

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_SAMPLE = 32
_MOST_TENSORS = 2048
_MOST_ENTRIES = 64
_MOST_PARTS = 16
_MOST_COMPARED = 64
"""Among more samples of one shape than this, a tensor is looked up by its signs."""
_DEEPEST = 2
_PLAIN = (int, float, str, type(None))
Samples = dict[tuple[int, ...], list[Sample]]
"""The samples of tensors are kept by shape."""


class _Loaded(NamedTuple):
    site: Site
    shape: tuple[int, ...]
    sample: Sample


class _Unmatched(NamedTuple):
    module: weakref.ref[nn.Module]
    site: Site
    missing: list[Tracked]
    keys: tuple[str, str]
    samples: Samples
    """These are samples of the tensors that no key took."""


class Restored:
    """This follows the loads between two backward passes. It holds none of their tensors."""

    def __init__(self, observer: Observer) -> None:
        self._registry = observer.registry
        self._schedule = observer.schedule
        self._loaded: dict[Tracked, _Loaded] = {}
        self._unmatched: list[_Unmatched] = []
        self._saved: Samples = {}
        """This holds the weights that were saved together with an optimizer."""
        self._read: Samples = {}
        """These are samples of the tensors of any checkpoint that was read."""
        self._by_signs: dict[int, tuple[list[Sample], int, set[bytes]]] = {}
        self._keys: dict[str, torch.Size] = {}
        """This holds the names and shapes of the tensors of any checkpoint that no module has taken."""
        self._saved_optimizers: dict[int, Site] = {}
        """The sites of saved optimizers are kept by the number of their tensors."""

    def checkpoint_read(self, content: dict[Any, Any], site: Site) -> None:
        sizes = [size for size in map(saved_size, _tables(content)) if size]
        self._saved_optimizers |= dict.fromkeys(sizes, site)
        self._keys |= _shapes(item for table in _tables(content) for item in islice(dict.items(table), _MOST_TENSORS))
        for shape, samples in self._samples(list(islice(_contents(content), _MOST_TENSORS))).items():
            self._read.setdefault(shape, []).extend(samples)
            if sizes:
                self._saved.setdefault(shape, []).extend(samples)

    def saved_optimizer(self, size: int) -> Site | None:
        return self._saved_optimizers.get(size)

    def covers(self, tracked: Sequence[Tracked]) -> bool:
        return bool(tracked) and all(member in self._loaded for member in tracked)

    def are_saved_with_optimizer(self, tracked: Sequence[Tracked]) -> bool:
        return bool(self._saved) and all(self._is_among(x, self._saved) for x in self._registry.living(tracked).tensors)

    def module_loaded(
        self, module: nn.Module, state: Mapping[str, Any], missing: Sequence[str], unexpected: Sequence[str], site: Site
    ) -> None:
        absent, skipped, parameters = set(missing), {}, _parameters(module)
        for name, tensor in parameters.items():
            if name in absent or _is_own(tensor, dict.get(state, name) if isinstance(state, dict) else None):
                skipped[name] = tensor
            else:
                self._keys.pop(name, None)
                self._loaded[self._registry.note(tensor)] = _Loaded(site, tuple(tensor.shape), self._sample(tensor))
        if not skipped or not isinstance(state, dict):
            return
        left = {key: dict.get(state, key) for key in unexpected[:_MOST_TENSORS]}
        # Without unexpected keys, the program may have filtered out those of a checkpoint.
        renamed = _renamed(_shapes(skipped.items()), _shapes(left.items()) if left else self._keys)
        if (left and missing and len(skipped) == len(parameters)) or 2 * len(renamed) >= len(parameters):
            keys = next(((key, name) for name, key in renamed.items()), None) or (unexpected[0], missing[0])
            lost = [self._registry.note(tensor) for tensor in skipped.values()]
            for tracked, name in zip(lost, skipped):
                tracked.leaf.name = tracked.leaf.name or name
            nested = [x for table in _tables(left) for x in dict.values(table)]
            self._unmatched.append(
                _Unmatched(weakref.ref(module), site, lost, keys, self._samples(nested) if left else self._read)
            )

    def lost(self, reached: Group, resumed: Mapping[TrackedOptimizer, Site], is_whole: bool) -> tuple[LostWeights, ...]:
        """`resumed` are the new optimizers whose state was loaded. `is_whole` tells that no weights are known to have
        been read besides those that were sampled."""
        not_loaded = self._not_loaded(resumed, is_whole and bool(self._saved_optimizers))
        return *self._without_match(), *self._undone(reached, bool(resumed)), *not_loaded

    def _without_match(self) -> Iterator[LostWeights]:
        if len(self._unmatched) < 8:
            for load in self._unmatched:
                group = self._registry.living(key for key in load.missing if key not in self._loaded)
                compared = [
                    x for x in group.tensors if tuple(x.shape) in load.samples and len(set(self._sample(x))) > 1
                ]
                # The program may have copied the weights by hand after the load. Among thousands of tensors, a few
                # have the same signs by chance.
                is_copied = sum(self._is_among(x, load.samples) for x in compared) > len(compared) // 100
                if load.module() and compared and not is_copied and 2 * len(group.tracked) > len(load.missing):
                    yield LostWeights("unmatched", leaves_of(group.tracked), load.site, len(load.missing), load.keys)

    def _undone(self, reached: Group, is_resumed: bool) -> Iterator[LostWeights]:
        by_site: dict[Site, list[Tracked]] = {}
        for tracked, loaded in self._loaded.items():
            if len(loaded.shape) > 1 and len(set(loaded.sample)) > 4:
                by_site.setdefault(loaded.site, []).append(tracked)
        trained = set(reached.tracked)
        fresh = reached.where(member not in self._loaded and not member.is_stepped for member in reached.tracked)
        for site, matrices in by_site.items():
            samples = Samples()
            living = self._registry.living(matrices)
            changed = [
                member for member, x in living.items() if not _resembles(self._sample(x), self._loaded[member].sample)
            ]
            is_reused = any(
                member.is_stepped for member in changed
            )  # as for the next fold, after testing the best weights
            if not trained.isdisjoint(changed) and not is_reused:
                yield LostWeights("overwritten", leaves_of(changed), site, len(matrices))
            gone = [member for member in matrices if member not in trained and (member.leaf.replaced_at or is_resumed)]
            for member in gone:
                samples.setdefault(self._loaded[member].shape, []).append(self._loaded[member].sample)
            new = [
                member for member, x in fresh.items() if tuple(x.shape) in samples and not self._is_among(x, samples)
            ]
            replaced_at = next((member.leaf.replaced_at for member in gone if member.leaf.replaced_at), None)
            is_dead = not living.tracked and not self._saved
            if gone and new and (replaced_at or is_dead):
                yield LostWeights("replaced", leaves_of(new), site, len(matrices), None, replaced_at, len(gone))

    def _not_loaded(self, resumed: Mapping[TrackedOptimizer, Site], is_whole: bool) -> Iterator[LostWeights]:
        """A layer that a library makes may get its weights in some way of the library's own."""
        for record, site in resumed.items():
            group = self._registry.living(tracked for tracked in record.tracked if not tracked.is_stepped)
            matrices = group.where(x.ndim > 1 and len(set(self._sample(x))) > 4 for x in group.tensors)
            # Weights may be kept in another shape, as in one flat vector.
            shapes = {tuple(x.shape) for x in group.tensors}
            least = min(map(Tensor.numel, matrices.tensors), default=0)
            is_whole = is_whole and all(shape in shapes or math.prod(shape) < least for shape in self._read)
            compared = matrices.where(
                tuple(x.shape) in self._saved
                or (is_whole and tracked.leaf.made_at and not tracked.leaf.made_at.library)
                for tracked, x in matrices.items()
            )
            lost = [
                tracked
                for tracked, x in compared.items()
                if tracked not in self._loaded and not self._is_among(x, self._read)
            ]
            if lost:
                yield LostWeights("not loaded", leaves_of(lost), site, len(compared.tracked))

    def _sample(self, tensor: Tensor) -> Sample:
        """Give nothing for what cannot be read, such as a shard. It waits for the device, as a load does."""
        dense = values.readable(tensor) if values.is_ordinary(tensor) else None
        return [] if dense is None else reading.listed(reading.samples([dense.contiguous()], _SAMPLE).value()[0])

    def _samples(self, candidates: Sequence[object]) -> Samples:
        found: Samples = {}
        for tensor in candidates[:_MOST_TENSORS]:
            if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor) and (sample := self._sample(tensor)):
                found.setdefault(tuple(tensor.shape), []).append(sample)
        return found

    def _is_among(self, tensor: Tensor, samples: Samples) -> bool:
        """Does the tensor match one of the samples, allowing for a cast to 16 bits? An unreadable one does."""
        ours = self._sample(tensor)
        limit, theirs = 0.02 * math.hypot(*ours), samples.get(tuple(tensor.shape), [])
        if not ours or len(theirs) < _MOST_COMPARED:
            return not ours or any(len(their) == len(ours) and not math.dist(their, ours) > limit for their in theirs)
        if (index := self._by_signs.get(id(theirs))) is None or index[0] is not theirs or index[1] != len(theirs):
            index = self._by_signs[id(theirs)] = theirs, len(theirs), set(map(_signs, theirs))
        return _signs(ours) in index[2]


def _signs(sample: Sample) -> bytes:
    """Give the signs of the values. Rounding keeps the sign, even of a value that it turns into zero."""
    return bytes(math.copysign(1, value) > 0 for value in sample)


def is_checkpoint(content: object) -> TypeGuard[dict[Any, Any]]:
    """Does it hold an optimizer's state, or a module's?"""
    tables = _tables(content) if isinstance(content, dict) else ()
    return any(
        saved_size(table) or any(str(key).endswith("weight") for key in islice(table, _MOST_ENTRIES))
        for table in tables
    )


def may_hide_weights(content: object, is_sampled: bool) -> bool:
    known = (*_PLAIN, Tensor) if is_sampled else _PLAIN
    found = list(islice(_contents(content), _MOST_TENSORS))
    return len(found) == _MOST_TENSORS or not all(issubclass(type(item), known) for item in found)


def _contents(value: Any, depth: int = 2 * _DEEPEST) -> Iterator[object]:
    """Give what its containers hold, leaving out the state of optimizers."""
    if not depth or not (issubclass(type(value), dict) or type(value) in (list, tuple)):
        yield value
    elif not isinstance(value, dict) or not saved_size(value):
        for item in containers.members_of(value):
            yield from _contents(item, depth - 1)


def _tables(content: dict[Any, Any], depth: int = _DEEPEST) -> Iterator[dict[Any, Any]]:
    """Give the dictionary and those nested in it, without looking inside an optimizer's state."""
    yield content
    if depth and not saved_size(content):
        for value in islice(dict.values(content), _MOST_ENTRIES):
            for item in value[:8] if type(value) is list else (value,):
                if issubclass(type(item), dict):
                    yield from _tables(item, depth - 1)


def _parameters(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    parameters, children, _ = private.members(module)
    found = {prefix + name: x for name, x in parameters.items() if x is not None and not nn.parameter.is_lazy(x)}
    for name, child in children.items():
        if child is not None and len(found) < _MOST_TENSORS:
            found |= _parameters(child, f"{prefix}{name}.")
    return found


def _resembles(now: Sample, loaded: Sample) -> bool:
    """Pruning, noise and rescaling leave weights that are still much like the loaded ones."""
    if len(now) != len(loaded) or any(a == b != 0 for a, b in zip(now, loaded)):
        return True
    return any(now) and not sum(a * b for a, b in zip(now, loaded)) < 0.6 * math.hypot(*now) * math.hypot(*loaded)


def _is_own(tensor: Tensor, given: object) -> bool:
    """Was the tensor loaded with itself, as from its module's own `state_dict()`?"""
    is_comparable = isinstance(given, Tensor) and values.is_ordinary(given) and values.is_ordinary(tensor)
    return is_comparable and given is not tensor and 0 != given.data_ptr() == tensor.data_ptr()  # type: ignore[attr-defined]


def _shapes(items: Iterable[tuple[str, object]]) -> dict[str, torch.Size]:
    return {key: x.shape for key, x in items if isinstance(x, Tensor) and not (nn.parameter.is_lazy(x) or x.is_nested)}


def _renamed(wanted: Mapping[str, torch.Size], left: Mapping[str, torch.Size]) -> dict[str, str]:
    """For each name, give the key of a tensor of its shape that differs only by added parts, such as `module.`."""
    keys, names = {item: item[0] for item in left.items()}, {item: item[0] for item in wanted.items()}
    pairs = [(names.get((short, shape)), key) for key, shape in keys for short in _shortened(key)]
    pairs += ((name, keys.get((short, shape), "")) for name, shape in names for short in _shortened(name))
    return {name: key for name, key in pairs if name and key}


def _shortened(name: str) -> Iterator[str]:
    """Give the name without a run of its parts, or without a prefix and one more part."""
    parts = str(name).split(".")[-_MOST_PARTS:]
    for start, end in combinations(range(len(parts)), 2):
        yield ".".join(parts[:start] + parts[end:])
        yield ".".join(parts[start:end] + parts[end + 1 :])

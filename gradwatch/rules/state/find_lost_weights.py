"""This module finds weights that were in a checkpoint, and that the model does not have as training starts.

The rule `partial-resume` calls it with a `LoadsChecked` event, which is sent at the first backward pass after a load.
It finds a load whose keys do not match, weights that were overwritten or replaced after their load, and weights that
were never loaded though their optimizer was.

Tensors are compared by *samples*: a few evenly spaced elements of each. A *leaf* stands for a parameter. `event.loaded`
has each leaf as `load_state_dict` left it, `event.current` has the living leaves as they are now, `event.reached` lists
those that the backward pass reaches, and `event.checkpoints` has what `torch.load` read.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Literal, NamedTuple

from gradwatch.model.events import Sample
from gradwatch.model.graph import Size
from gradwatch.model.load_events import CurrentWeight, LoadsChecked, PartialLoad, SamplesByShape
from gradwatch.model.subjects import Leaf, Leaves, Site

_MOST_MISMATCHES = 8
"""A program with this many loads whose keys do not match is trying one thing after another."""
_MOST_COMPARED = 64
"""With this many samples of one shape or more, a tensor is looked up by its signs, and not compared with each."""
_MOST_NAME_PARTS = 16
_CAST_ERROR = 0.02
"""A cast to 16 bits moves a sample by less than this share of its norm."""
_LEAST_COSINE = 0.6
"""Weights still resemble the loaded ones if the cosine between their samples is at least this."""
_LEAST_DISTINCT_VALUES = 5
"""A sample with fewer different values does not identify its tensor."""
_COMPARED_PER_CHANCE_MATCH = 100
"""Among many tensors a few have the same signs by chance, so one match in this many is not taken for a copy."""


class LostWeights(NamedTuple):
    """These leaves lack the values that were loaded for them."""

    kind: Literal["unmatched", "overwritten", "replaced", "not loaded"]
    """Their keys did not match, or they were written to after the load, or new tensors took their place, or only their
    optimizer was loaded."""
    leaves: Leaves
    loaded_at: Site
    total: int
    """This many tensors were compared."""
    keys: tuple[str, str] | None = None
    """This is a key that the checkpoint has, and one that the module wanted."""
    replaced_at: Site | None = None
    gone: int | None = None
    """Where the leaves are new tensors, this many loaded ones are no longer trained."""


class _SampleSet:
    """`weight in sample_set` tests whether a weight has the values of one of the samples, up to rounding."""

    def __init__(self, samples: SamplesByShape) -> None:
        self._samples = samples
        self._signs = {shape: set(map(_signs, many)) for shape, many in samples.items() if len(many) >= _MOST_COMPARED}

    def __contains__(self, weight: CurrentWeight) -> bool:
        """Return whether a sample matches. A weight that could not be read counts as matching."""
        if not (ours := weight.sample):
            return True
        if weight.shape in self._signs:
            return _signs(ours) in self._signs[weight.shape]
        limit = _CAST_ERROR * math.hypot(*ours)
        candidates = self._samples.get(weight.shape, [])
        return any(len(theirs) == len(ours) and not math.dist(theirs, ours) > limit for theirs in candidates)


def find_lost_weights(event: LoadsChecked) -> list[LostWeights]:
    return [*_unmatched(event), *_lost_after_loading(event), *_not_loaded(event)]


def were_saved_with_an_optimizer(event: LoadsChecked, leaves: Leaves) -> bool:
    """Return whether the living leaves have the values of a checkpoint that also holds some optimizer's state."""
    samples = event.checkpoints.samples_beside_optimizer
    saved = _SampleSet(samples)
    return bool(samples) and all(event.current[leaf] in saved for leaf in leaves if leaf in event.current)


def _unmatched(event: LoadsChecked) -> Iterator[LostWeights]:
    """Find the loads that filled next to nothing, because the checkpoint's keys are not the module's."""
    mismatches = [(load, keys) for load in event.partial_loads if (keys := _mismatched_keys(load))]
    if len(mismatches) >= _MOST_MISMATCHES:
        return
    for load, keys in mismatches:
        skipped = (leaf for leaf, _ in load.skipped.values())
        lost = tuple(leaf for leaf in skipped if leaf in event.current and leaf not in event.loaded)
        weights = [event.current[leaf] for leaf in lost]
        unused = _SampleSet(load.unused_samples)
        compared = [weight for weight in weights if weight.shape in load.unused_samples and len(set(weight.sample)) > 1]
        # The program may have copied the weights by hand after the load.
        is_copied = sum(weight in unused for weight in compared) > len(compared) // _COMPARED_PER_CHANCE_MATCH
        if compared and not is_copied and 2 * len(lost) > len(load.skipped):
            yield LostWeights("unmatched", lost, load.site, len(load.skipped), keys)


def _mismatched_keys(load: PartialLoad) -> tuple[str, str] | None:
    """Return a key of the checkpoint and a name that the module wanted, as an example of the mismatch.

    Return `None` unless the load filled no parameter, or renaming its keys would fill at least half of them.
    """
    renamed = _renamed_keys({name: shape for name, (_, shape) in load.skipped.items()}, load.unused_keys)
    took_nothing = load.first_keys and len(load.skipped) == load.parameter_count
    if took_nothing or 2 * len(renamed) >= load.parameter_count:
        return next(((key, name) for name, key in renamed.items()), load.first_keys)
    return None


def _lost_after_loading(event: LoadsChecked) -> Iterator[LostWeights]:
    """Find the weight matrices that were loaded, and then overwritten or replaced by new tensors."""
    by_site: dict[Site, list[Leaf]] = {}
    for leaf, loaded in event.loaded.items():
        if _is_distinctive(loaded.shape, loaded.sample):
            by_site.setdefault(loaded.site, []).append(leaf)
    for site, matrices in by_site.items():
        yield from filter(None, (_overwritten(event, site, matrices), _replaced(event, site, matrices)))


def _overwritten(event: LoadsChecked, site: Site, matrices: list[Leaf]) -> LostWeights | None:
    """Find the matrices loaded at `site` that no longer resemble what was loaded, if the pass reaches any."""
    living = [leaf for leaf in matrices if leaf in event.current]
    changed = tuple(leaf for leaf in living if not _resembles(event.current[leaf].sample, event.loaded[leaf].sample))
    # A model that has trained before may be reset on purpose, as for the next fold after testing its best weights.
    if set(event.reached).isdisjoint(changed) or any(event.current[leaf].is_stepped for leaf in changed):
        return None
    return LostWeights("overwritten", changed, site, len(matrices))


def _replaced(event: LoadsChecked, site: Site, matrices: list[Leaf]) -> LostWeights | None:
    """Find new tensors that are trained in place of loaded ones of the same shapes, and lack their values."""
    reached = set(event.reached)
    is_resumed = any(state.loaded_at for state in event.optimizers)
    gone = [leaf for leaf in matrices if leaf not in reached and (leaf.replaced_at or is_resumed)]
    samples: SamplesByShape = {}
    for leaf in gone:
        samples.setdefault(event.loaded[leaf].shape, []).append(event.loaded[leaf].sample)
    old_values = _SampleSet(samples)
    never_loaded = {
        leaf: event.current[leaf] for leaf in event.reached if leaf in event.current and leaf not in event.loaded
    }
    new = tuple(
        leaf
        for leaf, weight in never_loaded.items()
        if not weight.is_stepped and weight.shape in samples and weight not in old_values
    )
    replaced_at = next((leaf.replaced_at for leaf in gone if leaf.replaced_at), None)
    is_model_dead = event.current.keys().isdisjoint(matrices) and not event.checkpoints.samples_beside_optimizer
    if new and (replaced_at or is_model_dead):
        return LostWeights("replaced", new, site, len(matrices), replaced_at=replaced_at, gone=len(gone))
    return None


def _not_loaded(event: LoadsChecked) -> Iterator[LostWeights]:
    """Find the weights that have no checkpoint's values, although their optimizer's state was loaded."""
    checkpoints = event.checkpoints
    saved = _SampleSet(checkpoints.samples)
    # Unless all the saved weights were sampled, one that matches no sample may still have come from the checkpoint.
    has_seen_all = checkpoints.is_complete and bool(checkpoints.optimizers)
    for state in event.optimizers:
        if not state.loaded_at:
            continue
        current = {leaf: event.current[leaf] for leaf in state.leaves if leaf in event.current}
        untrained = {leaf: weight for leaf, weight in current.items() if not weight.is_stepped}
        matrices = {leaf: weight for leaf, weight in untrained.items() if _is_distinctive(weight.shape, weight.sample)}
        # A checkpoint may keep the weights in another shape, as in one flat vector.
        shapes = {weight.shape for weight in untrained.values()}
        smallest = min((math.prod(weight.shape) for weight in matrices.values()), default=0)
        has_seen_all &= all(shape in shapes or math.prod(shape) < smallest for shape in checkpoints.samples)
        # A layer that a library makes may get its weights in some way of the library's own.
        compared = [
            leaf
            for leaf, weight in matrices.items()
            if weight.shape in checkpoints.samples_beside_optimizer
            or (has_seen_all and leaf.made_at and not leaf.made_at.library)
        ]
        if lost := tuple(leaf for leaf in compared if leaf not in event.loaded and matrices[leaf] not in saved):
            yield LostWeights("not loaded", lost, state.loaded_at, len(compared))


def _is_distinctive(shape: Size, sample: Sample) -> bool:
    """Return whether this is a matrix with values of its own. Biases and constants are alike in any two models."""
    return len(shape) > 1 and len(set(sample)) >= _LEAST_DISTINCT_VALUES


def _signs(sample: Sample) -> bytes:
    """Return the signs of the values. Rounding keeps the sign, even of a value that it turns into zero."""
    return bytes(math.copysign(1, value) > 0 for value in sample)


def _resembles(now: Sample, loaded: Sample) -> bool:
    """Return whether weights are still much like the loaded ones, as they are after pruning, noise or rescaling."""
    shares_an_element = any(ours == theirs != 0 for ours, theirs in zip(now, loaded))
    if len(now) != len(loaded) or shares_an_element:  # samples of different lengths cannot be compared
        return True
    product = sum(ours * theirs for ours, theirs in zip(now, loaded))
    return any(now) and not product < _LEAST_COSINE * math.hypot(*now) * math.hypot(*loaded)


def _renamed_keys(wanted: Mapping[str, Size], unused: Mapping[str, Size]) -> dict[str, str]:
    """Map each wanted name to an unused key of the same shape that differs by added parts, such as `module.`."""
    longer = {short: key for key, shape in unused.items() for short in _shortened(key) if wanted.get(short) == shape}
    shorter = {
        name: short for name, shape in wanted.items() for short in _shortened(name) if unused.get(short) == shape
    }
    return longer | shorter


def _shortened(name: str) -> Iterator[str]:
    """Yield each form of a dotted name without a run of its parts, or without a prefix and one more part."""
    parts = str(name).split(".")[-_MOST_NAME_PARTS:]
    for start, end in combinations(range(len(parts)), 2):
        yield ".".join(parts[:start] + parts[end:])
        yield ".".join(parts[start:end] + parts[end + 1 :])

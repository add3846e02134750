"""This module works out how far two recorded runs, A and B, may differ in one step by rounding alone.

`judge.py` asks about the weights, the gradients and the updates, and `gradwatch compare` reports whatever goes beyond
that. Each allowance has a part for the floating-point types, and a part for the *drift*: the differences that the
rounding of earlier steps has left in the weights. The small factors in the formulas are heuristic margins.

All arrays have a row for each tensor that both runs have. Weights, gradients and changes are *sketches*: short random
projections whose norms and distances estimate those of the tensors. A tensor's *noise* is the largest relative
difference that its gradient has had, and a *slot* is the index under which its past is remembered.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradwatch.records.format import BUCKETS, PRECISIONS, Group, Plain, Precision
from gradwatch.records.runs import Flags, Floats, Rows, Tensors, norms
from gradwatch.records.secrets import digest

GRADIENT: dict[Precision, float] = {"float32": 1e-4, "tf32": 0.02, "float16": 0.02, "bfloat16": 0.1}
"""A gradient may differ by this share of its norm, by the coarsest type that either run computes in."""
FORWARD_SHARE = 0.25
"""Module outputs and the loss get this share of the gradient's tolerance."""
LIMIT = 0.5
"""With a wider tolerance than this, a step cannot be judged."""

LAST_BIT: dict[Precision, float] = {"float32": 0.0, "tf32": 2.0**-10, "float16": 2.0**-10, "bfloat16": 2.0**-7}
"""This is the relative size of the last bit in each type that a run computes in. That of float32 is too small to matter
here."""

_STORED_ROUNDING = {"bfloat16": 2.0**-7, "float16": 2.0**-10}
"""This is the same for the types that a weight is stored in. Any other type gets `_STORED_FLOAT32`."""
_STORED_FLOAT32 = 1e-6
"""This is the rounding of a weight, together with that of its sketch."""
_UPDATE = 3e-4
"""With equal gradients, the change of a weight may differ by this share."""
DRIFT_GAIN = 30
"""A relative difference in the weights may come out this many times larger in the gradients."""
_GROWTH = 5
"""The difference of the gradients may grow by this factor from one step to the next."""
_SMALLEST_SHARE = 0.05
"""A small gradient is judged as if it had at least this share of the whole model's gradient norm. For a matrix in
float32, the share is a tenth of this."""
_ONLY_NOISE = 0.1
"""A tensor whose gradient has ever differed by this share is mostly rounding, and is not *reliable* as evidence."""
_IMPLEMENTATION_OPTIONS = frozenset({"foreach", "fused", "capturable", "differentiable", "initial_lr"})
"""These options of an optimizer do not change what it computes."""


class TensorDistances(NamedTuple):
    """For each tensor, this has how far the runs are apart, how far they may be, and the norm to compare those with."""

    distance: Floats
    allowed: Floats
    scale: Floats

    @property
    def exceeding_rows(self) -> Rows:
        """Return the rows of the tensors that are further apart than is allowed."""
        return np.flatnonzero(self.distance > self.allowed)


def stored_rounding(dtype: str) -> float:
    """Give the relative size of the last bit of a value that is stored in this type."""
    return _STORED_ROUNDING.get(dtype, _STORED_FLOAT32)


def distances(a: Floats, b: Floats) -> Floats:
    """Return the distance between each pair of rows.

    It is 0 if both hold a NaN or an infinity, and infinite if one does.
    """
    distance = norms(a - b)
    if not np.isfinite(distance).all():
        is_bad, is_other_bad = ~np.isfinite(a).all(-1), ~np.isfinite(b).all(-1)
        return np.where(is_bad != is_other_bad, np.inf, np.where(is_bad, 0.0, distance))
    return distance


def sizes(a: Floats, b: Floats) -> Floats:
    """Return the larger norm of each pair of rows. A norm that is not finite counts as 0."""
    first, second = norms(a), norms(b)
    return np.maximum(np.where(np.isfinite(first), first, 0.0), np.where(np.isfinite(second), second, 0.0))


def ratios(top: Floats, bottom: Floats) -> Floats:
    """Divide element by element, with 0 wherever `top` is 0."""
    return np.where(top == 0, 0.0, top / bottom)


def overall(distance: Floats, size: Floats) -> float:
    """Return the relative distance of all the tensors taken as one."""
    return float(ratios(norms(distance), norms(size)))


def factor(a: Floats, b: Floats) -> float | None:
    """Return the *clean factor* k for which `b` is about k times `a`, or `None` unless that explains nearly all of
    their difference."""
    a, b = a.ravel(), b.ravel()
    best = float(a @ b / (a @ a))
    is_clean = norms(b - best * a) <= 0.1 * min(float(norms(b - a)), float(norms(b)))
    return best if is_clean and np.count_nonzero(a) > 1 else None


def changed_options(a: Group | None, b: Group | None) -> dict[str, tuple[Plain, Plain]]:
    """Return each option that both parameter groups have with different values, with the two values."""
    if a is None or b is None or a.options == b.options:
        return {}
    shared = ((key, ours, b.options.get(key, ours)) for key, ours in a.options.items())
    return {
        key: (ours, other) for key, ours, other in shared if key not in _IMPLEMENTATION_OPTIONS and differ(ours, other)
    }


def differ(ours: Plain, other: Plain) -> bool:
    """Do two options or attributes differ? Numbers may be off by rounding, and a string equals its digest."""
    if isinstance(ours, int | float) and isinstance(other, int | float):
        return not math.isclose(ours, other, rel_tol=1e-6) and not (math.isnan(ours) and math.isnan(other))
    if isinstance(ours, str) and isinstance(other, str):  # a record may have only the digest of either
        return digest(ours) != digest(other)
    return ours != other


_PAST = np.dtype(
    [
        ("is_seen", bool),
        ("a", float, BUCKETS),  # the weights, as the last update left them
        ("b", float, BUCKETS),
        ("grad", float),  # the largest norm of the gradient so far
        ("change", float),  # the largest norm of the update, fading with each step
        ("noise", float),  # the largest relative difference of the gradient so far
    ]
)
"""These fields are remembered from step to step for each pair of tensors."""


@dataclass
class _Traits:
    """These facts about each pair of tensors stay the same for as long as the matching does."""

    slots: Rows
    rounding: Floats
    """This is the relative size of the last bit with which it is stored."""
    peers: Rows
    """This is equal for tensors with equally many elements."""
    is_buffer: Flags
    is_leaf: Flags
    """This is true for a tensor that gets a gradient and is no parameter."""
    is_scalar: Flags
    is_matrix: Flags


class Tolerances:
    """For each step, call `begin`, then ask about `weights`, `gradients` and `updates`, and last call `accept`."""

    def __init__(self) -> None:
        self.gradient = 0.0
        """This is the share by which the gradients of the present step may differ."""
        self.drift = 0.0
        """This is how far apart the weights are, relative to their norm."""
        self._past_by_slot = np.zeros(0, _PAST)
        self._gradient_noise = 0.0
        """This is the largest relative difference of any gradient in the recent steps. Unlike a tensor's noise, it
        fades with each step."""
        self._drift_effect = 0.0
        self._exact_steps = self._steps = 0
        self._cached_traits: _Traits | None = None

    @property
    def has_been_exact(self) -> bool:
        """Have the runs agreed to the bit in every step so far? That is so before the first."""
        return self._exact_steps == self._steps

    def begin(self, a: Tensors, b: Tensors, slots: Rows, precisions: Collection[Precision]) -> None:
        """Measure a new step, and set its tolerance. `slots` numbers the pairs of tensors, alike in every step."""
        precision = max(precisions, key=PRECISIONS.index)
        if self._cached_traits is None or self._cached_traits.slots is not slots:
            self._cached_traits = _traits_of(a, b, slots)
            missing = max(int(slots.max(initial=-1)) + 1 - len(self._past_by_slot), 0)
            self._past_by_slot = np.concatenate([self._past_by_slot, np.zeros(missing, _PAST)])
        self._a, self._b = a, b
        self._traits = self._cached_traits
        self._past = self._past_by_slot[slots]
        self._is_updated = a.is_updated | b.is_updated
        self._weight_norms = sizes(a.weights, b.weights)
        self._weight_distance = np.nan_to_num(distances(a.weights, b.weights), posinf=0.0)
        self._grad_norms = sizes(a.grads, b.grads) * self._is_updated
        self._grad_distance = np.where(self._is_updated, distances(a.grads, b.grads), 0.0)
        self._grad_scale = self._scale_gradients(precision, has_float16="float16" in precisions)
        base = GRADIENT[precision]
        # The last gradients already show what the drift until then does, so only what has come since is allowed for.
        # In the first step, a type coarser than float32 gets nothing for drift beyond its wide `base`.
        previous_effect = self._drift_effect
        self._drift_effect = self._measure_drift()
        for_drift = self._drift_effect - 0.8 * previous_effect if self._steps or precision == "float32" else 0.0
        self._previous_tolerance = max(base, self.gradient)
        for_noise = min(_GROWTH * self._gradient_noise, 2 * self._gradient_noise + 0.1)
        self.gradient = max(base, for_drift, for_noise)

    def _scale_gradients(self, precision: Precision, has_float16: bool) -> Floats:
        """Return the norm of which each gradient's tolerance is a share. It is the gradient's own, or more for a small
        one.

        A small gradient may be what is left of larger terms, with their rounding error. But rounding neither cuts a
        tensor off nor scales its gradient cleanly, and float16's zeros are an underflow, so those get no extra room.
        """
        a, b = self._a, self._b
        own: Floats = np.maximum(self._grad_norms, 0.1 * self._past["grad"])
        shares = np.where(self._traits.is_matrix & (precision == "float32"), _SMALLEST_SHARE / 10, _SMALLEST_SHARE)
        scale: Floats = np.maximum(own, shares * norms(self._grad_norms))
        for row in np.flatnonzero((scale > own) & (self._grad_distance > 0.3 * own)):
            counts = np.count_nonzero(a.grads[row]), np.count_nonzero(b.grads[row])
            is_flushed = self._traits.is_matrix[row] and min(counts) == 0 and has_float16
            is_scaled = min(counts) >= 8 and factor(a.grads[row], b.grads[row]) is not None
            if is_flushed or is_scaled or a.has_grad[row] != b.has_grad[row]:
                scale[row] = own[row]
        return scale

    def _measure_drift(self) -> float:
        """Set `drift`, and return the share by which the gradients may differ because the weights do.

        A bias that the loss does not depend on may wander freely, so `drift` is measured on the matrices if there are
        any.
        """
        is_reliable = self._is_updated & (self._past["noise"] < _ONLY_NOISE)
        if not is_reliable.any():
            is_reliable = self._is_updated
        chosen = is_reliable & self._traits.is_matrix
        if not chosen.any():
            chosen = is_reliable
        self.drift = overall(self._weight_distance[chosen], self._weight_norms[chosen])
        # The gradient of a factor such as LoRA's A is as far off as its small partner is, however large the rest.
        per_tensor = np.sort(ratios(self._weight_distance, self._weight_norms)[is_reliable])
        upper_quartile = float(per_tensor[(len(per_tensor) - 1) * 3 // 4]) if len(per_tensor) else 0.0
        return max(DRIFT_GAIN * self.drift, 3 * upper_quartile)

    def weights(self) -> TensorDistances:
        """Compare the weights before the update, leaving out the differences that the earlier updates account for."""
        a, b = self._a, self._b
        past = self._past
        traits = self._traits
        is_seen = past["is_seen"]
        rounding = traits.rounding * self._weight_norms
        # These are the changes since the last update. Weights agree if their values do, or if these changes do.
        moves = a.weights - past["a"], b.weights - past["b"]
        distance = np.minimum(distances(a.weights, b.weights), np.where(is_seen, distances(*moves), np.inf))
        was_nonfinite_in_one = np.isinf(distances(past["a"], past["b"]))
        is_input = traits.is_leaf & ~self._is_updated
        distance[was_nonfinite_in_one | is_input] = 0.0
        # A tensor that first appears after the first step counts as having moved by its whole norm.
        moved = np.where(is_seen, sizes(*moves), self._weight_norms if self._steps else 0.0)
        # An average or a copy takes on the difference of its source, and a statistic that of the activations.
        inherited = 2 * self._largest_of_peers(np.nan_to_num(distances(past["a"], past["b"]), posinf=0.0))
        statistic = 0.1 * self._largest_of_peers(self._weight_norms * traits.is_buffer) * traits.is_buffer
        for_moving = inherited + self._previous_tolerance * np.maximum(moved, statistic)
        has_moved = moved > _STORED_FLOAT32 * self._weight_norms
        return TensorDistances(distance, rounding + for_moving * has_moved, self._weight_norms)

    def _largest_of_peers(self, values: Floats) -> Floats:
        """Return, for each tensor, the largest value among the tensors with as many elements. One may be its source."""
        largest = np.zeros(len(values))
        np.maximum.at(largest, self._traits.peers, values)
        return largest[self._traits.peers]

    def gradients(self, tolerance: float | None = None) -> TensorDistances:
        """Compare the gradients, with this step's tolerance unless another is given."""
        a, b = self._a, self._b
        # A gradient that is applied by hand is recorded before any clipping. So if only one run applies it by hand, it
        # is excused where the changes agree.
        is_excused = a.is_updated & b.is_updated & (a.is_by_hand != b.is_by_hand)
        if is_excused.any():
            is_excused &= distances(a.changes, b.changes) <= self._tight_update()
        allowed = (tolerance or self.gradient) * self._grad_scale
        return TensorDistances(np.where(is_excused, 0.0, self._grad_distance), allowed, self._grad_norms)

    def with_flipped_units(self, forward: float) -> float:
        """Return the gradients' tolerance for a graph with units such as ReLU, whose activations differ by `forward`.

        A unit near zero may then be on in one run and off in the other. Among n units one flips with a chance of about
        n * `forward`, and that moves the gradient by 1 / sqrt(n).
        """
        return max(self.gradient, min(50 * math.sqrt(forward), LIMIT))

    def _tight_update(self) -> Floats:
        """Return how far the changes of the weights may differ if the gradients are equal."""
        scale = np.maximum(sizes(self._a.changes, self._b.changes), 0.1 * self._past["change"])
        allowed: Floats = _UPDATE * scale + self._traits.rounding * self._weight_norms
        return allowed

    def _noise(self) -> Floats:
        """Return the largest relative difference that each tensor's gradient has had, this step included."""
        noise: Floats = np.maximum(self._past["noise"], ratios(self._grad_distance, self._grad_norms))
        return noise

    def updates(self) -> TensorDistances:
        """Compare the changes of the weights.

        Adam turns an element whose gradient is only rounding into a full step, in either direction. So unless a
        tensor's gradients have agreed to the bit, its change must differ in a way that this cannot explain.
        """
        a, b = self._a, self._b
        noise = self._noise()
        distance = distances(a.changes, b.changes)
        size = sizes(a.changes, b.changes)
        # `tight` holds for equal gradients, `loose` adds drift and noise, and 2.5 times the size covers a flipped sign.
        tight = self._tight_update()
        scale = np.maximum(size, 0.1 * self._past["change"])
        loose = tight + 0.5 * self._weight_distance + 10 * np.sqrt(noise) * scale
        is_reliable = (noise < _ONLY_NOISE) & (size > 0)
        # Noise does not move most of the reliable tensors at once, nor much of a matrix.
        is_widespread = np.count_nonzero((distance > loose) & is_reliable) > max(np.count_nonzero(is_reliable) / 2, 1)
        allowed = np.where((noise == 0) | is_widespread, loose, np.maximum(loose, 2.5 * size))
        allowed = np.where(self._traits.is_matrix, np.minimum(allowed, np.maximum(loose, 0.3 * size)), allowed)
        # If the optimizer's options differ and most of those tensors' changes do too, the options are the cause.
        has_other_options = self._have_other_options() & is_reliable
        if np.count_nonzero((distance > tight) & has_other_options) > np.count_nonzero(has_other_options) / 2:
            allowed = np.where(has_other_options, tight, allowed)
        # Noise does not keep a tensor still in one run alone.
        is_idle = is_reliable & (a.changes.any(1) != b.changes.any(1))
        allowed = np.where(is_idle, np.minimum(allowed, 10 * _STORED_FLOAT32 * self._weight_norms), allowed)
        # Nor does it scale a change by a clean factor.
        clean = np.minimum(loose, 0.3 * size + tight)
        for row in np.flatnonzero(is_reliable & (clean < distance) & (distance <= allowed)):
            is_quiet_scalar = self._traits.is_scalar[row] and noise[row] < 1e-3  # any two scalars differ by a factor
            if is_quiet_scalar or factor(a.changes[row], b.changes[row]) is not None:
                allowed[row] = clean[row]
        return TensorDistances(distance, allowed, size)

    def _have_other_options(self) -> Flags:
        """Tell for each tensor whether its parameter group has other options in the two runs."""
        pairs = {(id(ours), id(other)): (ours, other) for ours, other in zip(self._a.groups, self._b.groups)}
        changed = {key for key, groups in pairs.items() if changed_options(*groups)}
        return np.array([key in changed for key in zip(map(id, self._a.groups), map(id, self._b.groups))], bool)

    def accept(self) -> None:
        """Remember this step's differences, which the later steps must allow for."""
        a, b = self._a, self._b
        past = self._past
        past["noise"] = self._noise()
        past["is_seen"] = True
        past["a"] = a.weights + a.changes
        past["b"] = b.weights + b.changes
        past["grad"] = np.maximum(past["grad"], self._grad_norms)
        past["change"] = np.maximum(0.9 * past["change"], sizes(a.changes, b.changes))
        self._past_by_slot[self._traits.slots] = past
        noise_now = float(ratios(self.gradients().distance, self._grad_scale).max(initial=0.0))
        self._gradient_noise = max(noise_now, 0.7 * self._gradient_noise)
        self._steps += 1
        if not noise_now and not self._weight_distance.any():
            self._exact_steps += 1


def _traits_of(a: Tensors, b: Tensors, slots: Rows) -> _Traits:
    rounding = [max(stored_rounding(info.dtype) for info in pair) for pair in zip(a.infos, b.infos)]
    counts: dict[int, int] = {}
    return _Traits(
        slots=slots,
        rounding=np.array(rounding),
        peers=np.array([counts.setdefault(math.prod(info.shape), len(counts)) for info in a.infos], np.intp),
        is_buffer=np.array([info.kind == "buffer" for info in a.infos], bool),
        is_leaf=np.array([info.kind == "leaf" for info in a.infos], bool),
        is_scalar=np.array([math.prod(info.shape) == 1 for info in a.infos], bool),
        is_matrix=np.array([sum(size > 1 for size in info.shape) > 1 for info in a.infos], bool),
    )

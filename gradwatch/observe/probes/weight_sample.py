"""This module samples weights and their gradients before an update, and the same elements after it, for `weights.py`.

The samples are gathered on the device, and compared on the host. An embedding's gradient touches only a few rows, which
an even sample would miss, so there some of the touched rows are sampled too.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradwatch.model.probe_events import Change
from gradwatch.observe import reading, values
from gradwatch.observe.private import get_grad
from gradwatch.observe.reading import Array, Pending
from gradwatch.observe.tracking.leaves import LeafGroup, TrackedLeaf
from gradwatch.observe.values import SAMPLE_SIZE


class _Rows(NamedTuple):
    """These are some of the few rows that a gradient touches, which an even sample of the weights would miss."""

    chosen: Tensor
    before: Tensor
    touched: Tensor
    """This tells how many rows it touches."""


class Moved(NamedTuple):
    """This holds the samples from after the update, with an entry for each leaf of the `WeightSample`."""

    after: Pending[list[Any]]
    by_rows: Pending[dict[TrackedLeaf, float]]
    """For a leaf with a sparse gradient, this is the estimated distance that the whole tensor moved."""


class WeightSample:
    """This holds samples of some leaves and their gradients from before an update, and no tensor of the program's."""

    @torch.no_grad()
    def __init__(self, group: LeafGroup, with_norms: bool, may_wait: bool) -> None:
        """Take the samples. With `may_wait`, wait to learn whether a large gradient that is new to us is sparse."""
        self.tracked = group.tracked
        grads = {member: x.coalesce() if x.is_sparse else x for member, x in _grads(group)}
        self.with_grad = list(grads)
        self.before = reading.samples(group.tensors)
        self.grads = reading.samples(list(grads.values())).then(lambda found: dict(zip(self.with_grad, found)))
        self.norms = reading.norms(list(grads.values())) if with_norms else None
        self._sparse = {member for member, grad in grads.items() if grad.is_sparse}
        self._rows: dict[TrackedLeaf, _Rows] = {}
        large = [
            (member, x) for member, x in group.items() if with_norms and member in grads and x.numel() > SAMPLE_SIZE
        ]
        if self.grads.has_arrived or (
            may_wait and any(member.has_sparse_grad is None and member.leaf.is_parameter for member, _ in large)
        ):
            self.note_sparse_grads()
        for tracked, weight in large:
            is_sparse = tracked in self._sparse or (tracked.has_sparse_grad and values.is_ordinary(grads[tracked]))
            if (
                is_sparse
                and values.is_ordinary(weight)
                and not weight.is_complex()
                and values.readable(weight) is not None
            ):
                self._rows[tracked] = _touched_rows(weight, grads[tracked])

    def note_sparse_grads(self) -> None:
        """Remember which gradients were mostly zeros, for the next sample."""
        for tracked, grad in self.grads.value().items():
            if grad is not None and tracked.leaf.size > SAMPLE_SIZE:
                tracked.has_sparse_grad = 16 * int(np.count_nonzero(grad)) <= len(grad)

    @torch.no_grad()
    def sample_again(self, group: LeafGroup) -> Moved:
        """Sample the same elements now. A leaf that is not in the group gets `None`."""
        if group.tracked == self.tracked:
            after = reading.samples(group.tensors)
        else:
            present, everyone = group.tracked, self.tracked
            after = reading.samples(group.tensors).then(lambda new: list(map(dict(zip(present, new)).get, everyone)))
        parts, sampled = [], []
        if self._rows:
            for tracked, weight in group.items():
                rows = self._rows.get(tracked)
                if rows and weight.shape == tracked.leaf.shape and weight.device == rows.before.device:
                    parts += [values.sample(weight[rows.chosen], SAMPLE_SIZE) - rows.before, rows.touched]
                    sampled.append(tracked)

        def distances(arrays: list[Array]) -> dict[TrackedLeaf, float]:
            return {
                tracked: _norm(change)
                * math.sqrt(int(touched[0]) * (tracked.leaf.size // tracked.leaf.shape[0]) / len(change))
                for tracked, change, touched in zip(sampled, arrays[::2], arrays[1::2])
            }

        return Moved(after, reading.read(parts).then(distances))

    # The rest is for when the reads have arrived.

    def grad_norms(self) -> dict[TrackedLeaf, float]:
        """Return the norm of each gradient that could be read. Where its square left the range, the sample stands
        in."""
        found = {}
        for tracked, norm in zip(self.with_grad, self.norms.value() if self.norms else ()):
            sample = self.grads.value()[tracked]
            if norm is not None and not 1e-18 < norm < math.inf and sample is not None:
                estimate = _norm(sample) * math.sqrt(tracked.leaf.size / len(sample))
                norm = estimate if 0 < estimate < math.inf and (norm < 1 or estimate > 1e18) else norm
            if norm is not None:
                found[tracked] = norm
        return found

    def relative_changes(self, moved: Moved) -> dict[TrackedLeaf, float]:
        """Return ‖Δw‖/‖w‖ for each leaf that could be read both times, and has kept its size. A move away from all
        zeros counts as 1."""
        found, by_rows = {}, moved.by_rows.value()
        with np.errstate(all="ignore"):
            for tracked, before, after in zip(self.tracked, self.before.value(), moved.after.value()):
                if before is not None and after is not None and len(before) == len(after):
                    distance = _norm(after - before)
                    if tracked in by_rows:
                        distance = max(distance, by_rows[tracked] * math.sqrt(len(before) / tracked.leaf.size))
                    found[tracked] = distance / (_norm(before) or distance or 1.0)
        return found

    def aligned_grad(self, tracked: TrackedLeaf) -> Array | None:
        """Return the gradient of the leaf's sampled elements, or `None` where that is not known."""
        return None if tracked in self._sparse else self.grads.value().get(tracked)


def change_of(before: Array, grad: Array | None, after: Array) -> Change:
    """Tell what an update did to one leaf's sampled elements."""
    if len(before) != len(after):
        return Change(1.0, 0.0)
    with np.errstate(all="ignore"):
        is_kept = (before == after)[grad != 0] if grad is not None and len(grad) == len(before) else np.ones(0)
        return Change(float(is_kept.mean()) if len(is_kept) else 1.0, _norm(after - before) / (_norm(before) or 1.0))


def _grads(group: LeafGroup) -> list[tuple[TrackedLeaf, Tensor]]:
    return [(tracked, grad) for tracked, grad in zip(group.tracked, map(get_grad, group.tensors)) if grad is not None]


def _touched_rows(weight: Tensor, grad: Tensor) -> _Rows:
    if grad.is_sparse:
        is_touched = torch.zeros(len(weight), dtype=torch.bool, device=weight.device).index_fill_(
            0, grad.indices()[0], True
        )
    else:
        is_touched = grad.unsqueeze(-1).any(tuple(range(1, grad.dim() + 1)))
    chosen, touched = values.evenly_among(is_touched, max(1, SAMPLE_SIZE // (weight.numel() // len(weight))))
    return _Rows(chosen, values.sample(weight[chosen], SAMPLE_SIZE).clone(), touched)


def _norm(sample: Array) -> float:
    wide = sample.astype(np.complex128 if sample.dtype.kind == "c" else np.float64)
    return math.sqrt(np.vdot(wide, wide).real)

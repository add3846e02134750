"""This module samples weights and their gradients before an update, and the same elements after it.

From those, `weights.py` tells the rules which *leaves* (trained tensors) moved, and by how much. A *sample* is up to
`SAMPLE_SIZE` evenly spaced elements. Samples are gathered on the device, and arrive on the host as `Pending` arrays,
with `None` for a tensor that cannot be read. An embedding's gradient touches only a few rows, which an even sample
would miss. Such a gradient is called *sparse* here even if its layout is dense, and some of its rows are sampled too.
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

_SPARSE_RATIO = 16
"""A gradient is sparse if at most one in this many of its sampled elements is not zero."""
_SMALLEST_NORM, _LARGEST_NORM = 1e-18, 1e18
"""Beyond these, the square of a norm may leave the range of float32."""


class _Rows(NamedTuple):
    """These are some of the few rows that a gradient touches, which an even sample of the weights would miss."""

    chosen: Tensor
    """These are their indices."""
    before: Tensor
    """This is a sample of those rows' weights before the update."""
    touched: Tensor
    """This scalar counts all the rows that the gradient touches."""


class Moved(NamedTuple):
    """This holds the samples from after the update, with an entry for each leaf of the `WeightSample`."""

    after: Pending[list[Any]]
    by_rows: Pending[dict[TrackedLeaf, float]]
    """For a leaf with a sparse gradient, this is the estimated distance that the whole tensor moved."""


class WeightSample:
    """This holds samples of some leaves and their gradients from before an update, and no tensor of the program's."""

    @torch.no_grad()
    def __init__(self, group: LeafGroup, with_norms: bool, may_wait: bool) -> None:
        """Take the samples. `with_norms` adds each gradient's norm, and the rows of sparse gradients.

        Whether a dense gradient is sparse shows only once its sample has arrived, so on a device the last answer is
        used. With `may_wait`, the sample is waited for if a large parameter has no such answer yet.
        """
        self.tracked = group.tracked
        grads = {member: x.coalesce() if x.is_sparse else x for member, x in _grads(group)}
        self.with_grad = list(grads)
        self.before = reading.samples(group.tensors)
        self.grads = reading.samples(list(grads.values())).then(lambda samples: dict(zip(self.with_grad, samples)))
        self.norms = reading.norms(list(grads.values())) if with_norms else None
        self._sparse_layout = {member for member, grad in grads.items() if grad.is_sparse}
        self._rows: dict[TrackedLeaf, _Rows] = {}
        large = []
        if with_norms:
            large = [(member, x) for member, x in group.items() if member in grads and x.numel() > SAMPLE_SIZE]
        has_unknown = any(member.has_sparse_grad is None and member.leaf.is_parameter for member, _ in large)
        if self.grads.has_arrived or (may_wait and has_unknown):
            self.note_sparse_grads()
        for tracked, weight in large:
            is_mostly_zero = tracked.has_sparse_grad and values.is_ordinary(grads[tracked])
            is_sparse = tracked in self._sparse_layout or is_mostly_zero
            is_plain = values.is_ordinary(weight) and not weight.is_complex()
            if is_sparse and is_plain and values.readable(weight) is not None:
                self._rows[tracked] = _touched_rows(weight, grads[tracked])

    def note_sparse_grads(self) -> None:
        """Remember which gradients were mostly zeros, for the next sample."""
        for tracked, grad in self.grads.value().items():
            if grad is not None and tracked.leaf.size > SAMPLE_SIZE:
                tracked.has_sparse_grad = _SPARSE_RATIO * int(np.count_nonzero(grad)) <= len(grad)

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
            by_leaf = {}
            for tracked, change, [touched_rows] in zip(sampled, arrays[::2], arrays[1::2]):
                row_size = tracked.leaf.size // tracked.leaf.shape[0]
                # The sample's norm is scaled up to all the elements of the touched rows.
                by_leaf[tracked] = _norm(change) * math.sqrt(int(touched_rows) * row_size / len(change))
            return by_leaf

        return Moved(after, reading.read(parts).then(distances))

    # The rest is for when the reads have arrived.

    def grad_norms(self) -> dict[TrackedLeaf, float]:
        """Return the norm of each gradient that could be read. One that has overflowed or underflowed is estimated from
        the sample, if that agrees with it on being tiny or huge."""
        norms = {}
        for tracked, norm in zip(self.with_grad, self.norms.value() if self.norms else ()):
            sample = self.grads.value()[tracked]
            if norm is not None and not _SMALLEST_NORM < norm < math.inf and sample is not None:
                estimate = _norm(sample) * math.sqrt(tracked.leaf.size / len(sample))
                if 0 < estimate < math.inf and (norm < 1 or estimate > _LARGEST_NORM):
                    norm = estimate
            if norm is not None:
                norms[tracked] = norm
        return norms

    def relative_changes(self, moved: Moved) -> dict[TrackedLeaf, float]:
        """Return ‖Δw‖/‖w‖ for each leaf that could be read both times, and has kept its size. A move away from all
        zeros counts as 1."""
        changes, by_rows = {}, moved.by_rows.value()
        with np.errstate(all="ignore"):
            for tracked, before, after in zip(self.tracked, self.before.value(), moved.after.value()):
                if before is not None and after is not None and len(before) == len(after):
                    distance = _norm(after - before)
                    if tracked in by_rows:
                        distance = max(distance, by_rows[tracked] * math.sqrt(len(before) / tracked.leaf.size))
                    changes[tracked] = distance / (_norm(before) or distance or 1.0)
        return changes

    def aligned_grad(self, tracked: TrackedLeaf) -> Array | None:
        """Return the gradient of the leaf's sampled elements, or `None` where that is not known."""
        return None if tracked in self._sparse_layout else self.grads.value().get(tracked)


def change_of(before: Array, grad: Array | None, after: Array) -> Change:
    """Return what an update did to one leaf's sampled elements: the share of those with a gradient that kept their
    value (1 if there are none, or the tensor's size has changed), and ‖Δw‖/‖w‖."""
    if len(before) != len(after):
        return Change(unchanged=1.0, relative=0.0)
    with np.errstate(all="ignore"):
        unchanged = 1.0
        if grad is not None and len(grad) == len(before):
            is_kept = (before == after)[grad != 0]
            unchanged = float(is_kept.mean()) if len(is_kept) else 1.0
        return Change(unchanged, relative=_norm(after - before) / (_norm(before) or 1.0))


def _grads(group: LeafGroup) -> list[tuple[TrackedLeaf, Tensor]]:
    return [(tracked, grad) for tracked, grad in zip(group.tracked, map(get_grad, group.tensors)) if grad is not None]


def _touched_rows(weight: Tensor, grad: Tensor) -> _Rows:
    if grad.is_sparse:
        is_touched = torch.zeros(len(weight), dtype=torch.bool, device=weight.device)
        is_touched.index_fill_(0, grad.indices()[0], True)
    else:
        is_touched = grad.unsqueeze(-1).any(tuple(range(1, grad.dim() + 1)))
    chosen, touched = values.evenly_among(is_touched, max(1, SAMPLE_SIZE // (weight.numel() // len(weight))))
    return _Rows(chosen, values.sample(weight[chosen], SAMPLE_SIZE).clone(), touched)


def _norm(sample: Array) -> float:
    wide = sample.astype(np.complex128 if sample.dtype.kind == "c" else np.float64)
    return math.sqrt(np.vdot(wide, wide).real)

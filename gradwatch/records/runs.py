"""This module presents a record to `gradwatch compare` as a sequence of updates, with the ranks' files put together.

A *record* is what `gradwatch run --record` writes: a file for each rank, with a *frame* for each update. Each tensor
appears as a *sketch*, a short random projection of its values. Sketches are linear, so their norms and distances
estimate those of the tensors, and the sketches of a tensor's shards add up to that of the whole.
"""

from __future__ import annotations

import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gradwatch.records import format as fmt
from gradwatch.records.reader import RecordFile

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Rows = NDArray[np.intp]


def sketches(data: bytes, width: int = fmt.BUCKETS) -> Floats:
    """Decode stored sketches into an array with one in each row."""
    return np.frombuffer(data, "<f4").reshape(-1, width).astype(np.float64)


def norms(rows: Floats) -> Floats:
    """Give the norm of each sketch, which estimates that of its tensor."""
    result: Floats = np.sqrt(np.einsum("...i,...i", rows, rows))
    return result


@dataclass
class Tensors:
    """The tensors of one update are kept as parallel arrays, with a row each. A missing gradient or change is zero."""

    infos: list[fmt.TensorInfo]
    weights: Floats
    """These are the sketches from before the update. Adding `changes` gives those after it."""
    grads: Floats
    changes: Floats
    has_grad: Flags
    is_updated: Flags
    groups: list[fmt.Group | None]
    """This is the optimizer's parameter group that updated each tensor, if one did."""

    def take(self, rows: Rows) -> Tensors:
        """Return a copy with only these rows, in this order."""
        arrays = self.weights[rows], self.grads[rows], self.changes[rows], self.has_grad[rows], self.is_updated[rows]
        return Tensors([self.infos[row] for row in rows], *arrays, [self.groups[row] for row in rows])

    @property
    def is_by_hand(self) -> Flags:
        """Tell for each tensor whether it was updated without an optimizer."""
        is_by_hand: Flags = self.is_updated & np.array([group is None for group in self.groups], bool)
        return is_by_hand


@dataclass
class Update:
    """One update of a run is seen across all of its ranks."""

    tensors: Tensors
    rank_steps: list[tuple[RecordFile, fmt.Step]]
    """This has each rank's file and its frame for the update. The first is the rank that is being compared."""

    @property
    def file(self) -> RecordFile:
        """Return the file of the rank that is being compared."""
        file, _ = self.rank_steps[0]
        return file

    @property
    def frame(self) -> fmt.Step:
        """Return what the rank that is being compared recorded of this update."""
        _, step = self.rank_steps[0]
        return step

    @property
    def passes(self) -> list[fmt.Pass]:
        return [backward for _, step in self.rank_steps for backward in step.passes]

    @property
    def loss(self) -> float | None:
        return _loss([step.passes for _, step in self.rank_steps])

    @property
    def backward_line(self) -> fmt.Line | None:
        """Return the line of the update's last `backward()`, or `None` if it had none."""
        return self.file.lines[self.frame.passes[-1].line] if self.frame.passes else None

    def step_line(self, group: fmt.Group | None = None) -> fmt.Line | None:
        """Return the line of the group's `optimizer.step()`, or of the first one.

        Without any, return that of `backward()`.
        """
        for file, step in self.rank_steps:
            for stepped in step.groups:
                if group is None or stepped is group:
                    return file.lines[stepped.line]
        return self.backward_line


def _loss(ranks: list[list[fmt.Pass]]) -> float | None:
    """Return the sum of the passes' losses, averaged over the ranks, or `None` if any is unknown."""
    losses = [backward.loss for passes in ranks for backward in passes]
    return sum(loss or 0.0 for loss in losses) / len(ranks) if losses and None not in losses else None


class RecordedRun:
    """Indexing this sequence reads one `Update` from the files, as the given rank had it.

    `files` has one file for each rank. Without `of_updates` the items are backward passes, for runs that never update.
    """

    def __init__(self, files: list[RecordFile], rank: int, of_updates: bool) -> None:
        self.files = [files[rank], *files[:rank], *files[rank + 1 :]]
        self._positions = [file.updates if of_updates else file.passes for file in self.files]
        self._of_updates = of_updates
        ends = [file.end for file in self.files]
        self.end = min(ends, key=lambda end: ("crashed", "killed", "stopped", "finished").index(end.ending))
        """This is the worst ending among the ranks."""
        # With shards, an update is whole only if every rank has recorded it.
        has_shards = any(info.is_shard for info in self.files[0].tensors)
        self._length = min(map(len, self._positions)) if has_shards else len(self._positions[0])

    def __len__(self) -> int:
        return self._length

    def loss(self, index: int) -> float | None:
        return _loss([step.passes for _, step in self._rank_steps(index)])

    def _rank_steps(self, index: int) -> list[tuple[RecordFile, fmt.Step]]:
        ranks = zip(self.files, self._positions)
        return [(file, file.step(positions[index])) for file, positions in ranks if index < len(positions)]

    def __getitem__(self, index: int) -> Update:
        """Read one update from every rank's file, with the shards of each tensor added up."""
        rank_steps = self._rank_steps(index)
        tensors = _tensors(*rank_steps[0])
        for part in rank_steps[1:]:
            tensors = _joined(tensors, _tensors(*part))
        if not self._of_updates:  # every gradient counts, though nothing applies it
            tensors.is_updated = tensors.has_grad
        return Update(tensors, rank_steps)


def digest_of_replicas(file: RecordFile) -> int:
    """Return a checksum of the history of a rank's tensors, other than shards and buffers. Replicas share it."""
    digest = 0
    for position in file.updates or file.passes:
        tensors = _tensors(file, file.step(position))
        rows = [row for row, info in enumerate(tensors.infos) if not info.is_shard and info.kind != "buffer"]
        for part in (tensors.weights, tensors.grads, tensors.changes):
            digest = zlib.crc32(part[rows].tobytes(), digest)
    return digest


def _tensors(file: RecordFile, step: fmt.Step) -> Tensors:
    """Unpack the sketches of one rank's frame."""
    weights = sketches(step.weights)
    count = len(step.tensors)
    grads, changes = np.zeros_like(weights), np.zeros_like(weights)
    has_grad, is_updated = np.zeros(count, bool), np.zeros(count, bool)
    grads[step.grad_rows] = sketches(step.grads)
    has_grad[step.grad_rows] = True
    changes[step.updated_rows] = sketches(step.changes)
    is_updated[step.updated_rows] = True
    groups = {row: group for group in step.groups for row in group.rows}
    infos = [file.tensors[index] for index in step.tensors]
    return Tensors(infos, weights, grads, changes, has_grad, is_updated, list(map(groups.get, range(count))))


def _joined(ours: Tensors, theirs: Tensors) -> Tensors:
    """Add another rank's shards to `ours` in place, and append the updated tensors that only that rank has."""
    rows = {info.name: row for row, info in enumerate(ours.infos)}
    new = []
    for source, info in enumerate(theirs.infos):
        if (row := rows.get(info.name)) is None:
            if theirs.is_updated[source]:
                new.append(source)
        elif info.is_shard:
            ours.weights[row] += theirs.weights[source]
            ours.grads[row] += theirs.grads[source]
            ours.changes[row] += theirs.changes[source]
    if not new:
        return ours
    more = theirs.take(np.array(new))
    return Tensors(
        ours.infos + more.infos,
        np.concatenate([ours.weights, more.weights]),
        np.concatenate([ours.grads, more.grads]),
        np.concatenate([ours.changes, more.changes]),
        np.concatenate([ours.has_grad, more.has_grad]),
        np.concatenate([ours.is_updated, more.is_updated]),
        ours.groups + more.groups,
    )

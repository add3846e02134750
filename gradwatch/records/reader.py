"""This module opens and checks the files of a *record*, which `gradwatch run --record` wrote, for `gradwatch compare`.

A file is a sequence of checksummed *frames* (see `format.py`): a header, one for each step, and an end. Steps hold
*sketches*, which are fixed-size summaries of tensors, and refer by index to tables of tensors, modules and lines that
grow from step to step.

Whatever is wrong with a file, the only exception is `ReportError`. A file that breaks off is no error, and is read as
that of a killed run. A record of the old format 1 loses the private data that later formats leave out.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from gradwatch.model.errors import ReportError
from gradwatch.records import format as fmt
from gradwatch.records import secrets
from gradwatch.records.writer import files_in

_FRAMES = msgspec.msgpack.Decoder(fmt.Frame)
_CALLS = msgspec.msgpack.Decoder(fmt.Calls)
_NO_HEADER = fmt.Header("", 0, 1, "", "", None)


class RecordFile:
    """One file of a record is checked from end to end when it is opened. Its steps stay on the disk until asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.header = _NO_HEADER
        self.end = fmt.End("killed")
        self.tensors: list[fmt.TensorInfo] = []
        self.modules: list[fmt.ModuleInfo] = []
        self.lines: list[fmt.Line] = []
        self.notes: dict[str, None] = {}
        """This is an ordered set of sentences about what the record lacks."""
        self.updates: list[int] = []
        """These are the byte offsets of the frames that hold an update, to be given to `step`."""
        self.passes: list[int] = []
        """These are the byte offsets of the frames that hold a backward pass from before the first update."""
        self.version = 0
        self.has_evaluations = self.has_saves = False
        self._trained_at: dict[str, int] = {}
        """For format 1, this has the offset of the frame in which each tensor was first updated."""
        with self._open() as file:
            start = file.read(len(fmt.MAGIC) + fmt.WORD.size)
            if not fmt.MAGIC.startswith(start[: len(fmt.MAGIC)]):
                raise ValueError("it is not a gradwatch record")
            if len(start) == len(fmt.MAGIC) + fmt.WORD.size:
                [self.version] = fmt.WORD.unpack(start[len(fmt.MAGIC) :])
                if self.version > fmt.FORMAT_VERSION:
                    raise ValueError(f"its format is newer than version {fmt.FORMAT_VERSION}; upgrade gradwatch")
                self._scan(file)

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        """Open the file, and turn whatever goes wrong inside the block into a `ReportError`."""
        try:
            if not self.path.is_file():
                raise ValueError("it is not a file")
            with open(self.path, "rb") as file:
                yield file
        except (msgspec.DecodeError, RecursionError) as error:
            raise ReportError(f"cannot read {self.path}: it is damaged: {error}") from None
        except (OSError, ValueError) as error:
            raise ReportError(f"cannot read {self.path}: {getattr(error, 'strerror', error)}") from None

    def _scan(self, file: BinaryIO) -> None:
        """Read and check every frame, filling the tables and noting where each step lies."""
        position = file.tell()
        while (frame := self._next(file)) is not None:
            is_first = self.header is _NO_HEADER
            if isinstance(frame, fmt.Header) != is_first:
                raise ValueError("it is damaged: it does not have one header, at its start")
            if isinstance(frame, fmt.Header):
                self.header = frame
            elif isinstance(frame, fmt.End):
                self.end = frame
                self._check_evaluations_and_saves(frame.evaluations_and_saves)
            else:
                self.tensors += frame.new_tensors
                self.modules += frame.new_modules
                self.lines += frame.new_lines
                self.notes |= dict.fromkeys(frame.notes)
                self._check(frame)
                if self.version == 1:
                    for row in frame.updated_rows:
                        self._trained_at.setdefault(self.tensors[frame.tensors[row]].name, position)
                (self.updates if frame.is_update else self.passes).append(position)
            position = file.tell()

    def _next(self, file: BinaryIO) -> fmt.Frame | None:
        """Read the next frame. One of format 1 loses the text that later formats do not keep."""
        frame = _next_frame(file)
        return secrets.without_text(frame) if self.version == 1 and isinstance(frame, fmt.Step | fmt.End) else frame

    def _check(self, step: fmt.Step) -> None:
        """Raise `ValueError` unless the step's sketches have the right sizes and its indices are in range."""
        blocks = (step.tensors, step.weights), (step.grad_rows, step.grads), (step.updated_rows, step.changes)
        if any(len(rows) * fmt.SKETCH_BYTES != len(data) for rows, data in blocks):
            raise ValueError("it is damaged: a step has the wrong number of sketches")
        _check_indices(step.tensors, len(self.tensors))
        for rows in (step.grad_rows, step.updated_rows, *(group.rows for group in step.groups)):
            _check_indices(rows, len(step.tensors))
        terms = [term for backward in step.passes for term in backward.terms]
        for parts in (step.groups, step.passes, terms):
            _check_indices((part.line for part in parts), len(self.lines))
        self._check_evaluations_and_saves(step.evaluations_and_saves)

    def _check_evaluations_and_saves(self, stored: fmt.EvaluationsAndSaves) -> None:
        """Check the sizes of their sketches, and note that this file has some."""
        totals = [total for evaluation in stored.evaluations for total in evaluation.outputs]
        if any(len(total.sketch) not in (0, 4 * fmt.CALL_BUCKETS) or 0 in (total.sample or ()) for total in totals):
            raise ValueError("it is damaged: an evaluation has part of a sketch, or no elements")
        if any(len(tensor.sketch) != fmt.SKETCH_BYTES for save in stored.saves for tensor in save.tensors):
            raise ValueError("it is damaged: a save has part of a sketch")
        self.has_evaluations |= bool(stored.evaluations)
        self.has_saves |= any(save.tensors for save in stored.saves)

    def step(self, position: int) -> fmt.Step:
        """Read the step at a byte offset from `updates` or `passes`."""
        with self._open() as file:
            file.seek(position)
            if not isinstance(frame := self._next(file), fmt.Step):
                raise ValueError("it changed while it was being read")
        if self.version == 1:  # it has to lack what a later record of the same run lacks
            trained = {name for name, first in self._trained_at.items() if first <= position}
            return secrets.without_inputs(frame, [self.tensors[index] for index in frame.tensors], trained)
        return frame

    def calls(self, step: fmt.Step) -> fmt.Calls:
        """Decode and check the module calls of a step."""
        with self._open():
            decoded = _CALLS.decode(step.calls)
            rows, rest = divmod(len(decoded.sketches), 4 * fmt.VALUE_WIDTH)
            _check_indices((call.module for call in decoded.calls), len(self.modules))
            _check_indices((call.line for call in decoded.calls), len(self.lines))
            _check_indices((call.parent + 1 for call in decoded.calls), len(decoded.calls) + 1)
            _check_indices((value.row for call in decoded.calls for value in (*call.inputs, *call.outputs)), rows)
            if rest:
                raise ValueError("it is damaged: a module call has part of a sketch")
        return decoded


def _check_indices(indices: Iterable[int], count: int) -> None:
    if (listed := list(indices)) and not 0 <= min(listed) <= max(listed) < count:
        raise ValueError("it is damaged: a step refers to an entry that is not there")


def _next_frame(file: BinaryIO) -> fmt.Frame | None:
    """Read the next frame, or give `None` at the end, also where a killed run or a full disk left half a frame."""
    position = file.tell()
    if len(prefix := file.read(fmt.FRAME.size)) < fmt.FRAME.size:
        return None
    length, length_sum, body_sum = fmt.FRAME.unpack(prefix)
    if zlib.crc32(prefix[: fmt.WORD.size]) == length_sum:
        if file.tell() + length > os.fstat(file.fileno()).st_size:
            return None
        if zlib.crc32(body := file.read(length)) == body_sum:
            frame: fmt.Frame = _FRAMES.decode(body)
            return frame
    raise ValueError(f"it is damaged: the checksum fails at byte {position:,}")


def read(folder: str) -> list[list[RecordFile]]:
    """Open a record, and return a list for each thread or child process that trained, with its file on each rank.

    The main thread comes first. If none trained, the list of the first one is returned alone. Missing ranks are an
    error if tensors are sharded, and otherwise get a note.
    """
    try:
        files = [RecordFile(path) for path in files_in(Path(folder))]
    except OSError as error:
        raise ReportError(f"cannot read the record {folder}: {error.strerror}") from None
    workers: dict[str, dict[int, RecordFile]] = {}
    sizes: dict[str, int] = {}
    for file in files:
        if file.header is not _NO_HEADER and 0 <= file.header.rank < file.header.world_size:
            workers.setdefault(file.header.worker, {})[file.header.rank] = file
            sizes.setdefault(file.header.worker, file.header.world_size)
    if not workers:
        raise ReportError(f"{folder} holds no record; make one with `gradwatch run --record {folder} train.py`")
    names = sorted(workers, key=lambda name: (len(name), name))  # `process2` comes before `process10`
    by_worker = [[file for rank, file in sorted(workers[name].items()) if rank < sizes[name]] for name in names]
    trained = [ranks for ranks in by_worker if any(file.updates or file.passes for file in ranks)]
    for ranks in trained:
        if (size := max(file.header.world_size for file in ranks)) > len(ranks):
            lack = f"the files of only {len(ranks)} of its {size} ranks"
            if any(info.is_shard for file in ranks for info in file.tensors):
                raise ReportError(f"{folder} has {lack}, and its tensors are sharded; copy them all into one folder")
            ranks[0].notes[f"it has {lack}"] = None
    return trained or by_worker[:1]

"""This module encodes what `thread_recorder.py` has gathered for a step, and appends it to that thread's file.

The files are the *record* that `gradwatch run --record` writes and `gradwatch compare` reads. Each is a sequence of
*frames* (see `records/format.py`), which hold *sketches*, short random projections, in place of tensors. A small batch
could be worked out from its sketch, so it is concealed here, before anything is written. This module also decides when
an old record in the folder gives way.
"""

from __future__ import annotations

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import msgspec
import numpy as np
import torch
from torch import nn

from gradwatch.blame import source
from gradwatch.model.subjects import Site
from gradwatch.records import format as fmt
from gradwatch.records.earlier import EarlierRecord
from gradwatch.records.observe.batches import SketchedValue, concealed
from gradwatch.records.observe.calls import ModuleCall
from gradwatch.records.observe.losses import MeasuredTerm
from gradwatch.records.observe.sketches import Sketch, packed
from gradwatch.records.secrets import without_inputs
from gradwatch.records.writer import Writer, storable

_LONGEST_LINE = 200
_LARGEST_SEED = 2**32
"""A larger seed is taken for one that torch drew by itself, which has 64 bits."""
_T = TypeVar("_T", bound=Hashable)


class Target(NamedTuple):
    """This tells where a run is recorded, and what its files say about it."""

    folder: str
    seed: int | None
    rank: tuple[int, int] | None
    """This is the rank that a launcher gave it, with the world size."""
    root: str
    """Paths are stored relative to this folder."""
    earlier: EarlierRecord
    on_failure: Callable[[str], None]
    """This is called with a sentence for the user if the record cannot be written."""


@dataclass(slots=True)
class TensorEntry:
    """One tensor's sketches in a step are its weights before the update, its gradient, and its weights after."""

    info: fmt.TensorInfo
    weights: Sketch
    grad: Sketch | None = None
    after: Sketch | None = None
    """This stays `None` for a tensor that was not updated."""

    def has_moved_to(self, now: Sketch | None) -> bool:
        """Does the sketch `now` differ from `weights`? `None`, for a tensor that could not be read, does not."""
        return now is not None and not np.array_equal(now, self.weights, equal_nan=True)


class PassEntry(NamedTuple):
    """A backward pass is kept like this until it is written as a `format.Pass`."""

    loss: float | None
    site: Site
    precision: fmt.Precision
    has_kinks: bool
    terms: list[MeasuredTerm]


class GroupEntry(NamedTuple):
    """A parameter group is kept like this, with its tensors' names, until it is written as a `format.Group`."""

    optimizer: str
    site: Site
    options: dict[str, fmt.Plain]
    names: list[str]


@dataclass
class StepData:
    """All that goes into one `format.Step` is gathered here. The tensors' entries are kept by name."""

    entries: dict[str, TensorEntry] = field(default_factory=dict)
    passes: list[PassEntry] = field(default_factory=list)
    calls: list[ModuleCall] = field(default_factory=list)
    groups: list[GroupEntry] = field(default_factory=list)
    age: int | None = None
    """This is the `step` count in the optimizer's state before the update, where it keeps one."""
    are_changes_known: bool = True
    """This is false if the tensors were updated, but their new values could not be seen."""
    evaluations_and_saves: fmt.EvaluationsAndSaves = field(default_factory=fmt.EvaluationsAndSaves)


class _Table(Generic[_T]):
    """A table numbers distinct items in the order in which they come, and hands out those that are not yet written."""

    def __init__(self) -> None:
        self._indices: dict[_T, int] = {}
        self._new: list[_T] = []

    def index(self, item: _T) -> int:
        if item not in self._indices:
            self._indices[item] = len(self._indices)
            self._new.append(item)
        return self._indices[item]

    def take_new(self) -> list[_T]:
        new, self._new = self._new, []
        return new


def _rank_and_world_size(from_launcher: tuple[int, int] | None) -> tuple[int, int]:
    """Return this process's rank and the world size: from the process group, or else as the launcher gave them."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return from_launcher or (0, 1)


class FrameWriter:
    """Each training thread has one of these for its file. It keeps the file's tables of tensors, modules and lines."""

    def __init__(self, target: Target) -> None:
        self.has_failed = self._has_steps = False
        self._target = target
        self._writer: Writer | None = None
        self._tensors: _Table[fmt.TensorInfo] = _Table()
        self._modules: _Table[fmt.ModuleInfo] = _Table()
        self._lines: _Table[tuple[str, int]] = _Table()
        self._notes: _Table[str] = _Table()
        self._trained: set[str] = set()
        rank, size = _rank_and_world_size(target.rank)
        parts = []
        if multiprocessing.parent_process():  # the ranks that one loop started get the same name
            # `_identity` has the number of each ancestor among its siblings, and then this process's own.
            *ancestors, number = getattr(multiprocessing.current_process(), "_identity", ()) or (1,)
            parts.append("process" + "_".join(map(str, (*ancestors, max(number - rank, 0)))))
        if threading.current_thread() is not threading.main_thread():
            parts.append(threading.current_thread().name.partition(" (")[0])  # as in "Thread-1 (train)"
        script = self.path(getattr(sys.modules.get("__main__"), "__file__", None) or "")
        torch_seed = torch.initial_seed() if torch.initial_seed() <= _LARGEST_SEED else None
        worker = storable("-".join(parts))
        self._header = fmt.Header(worker, rank, size, script, str(torch.__version__), target.seed, torch_seed)

    def path(self, file: str) -> str:
        """Return a source file's path as it is stored, which is relative to the run's folder if it lies inside."""
        return storable(file and os.path.normpath(file).removeprefix(self._target.root + os.sep))

    def line(self, file: str, line: int) -> fmt.Line:
        return fmt.Line(self.path(file), line, storable(source.text(file, line)[:_LONGEST_LINE]) if file else "")

    def note(self, what: str) -> None:
        """Have the next frame tell of something that could not be recorded, unless an earlier one has."""
        self._notes.index(what)

    def step(self, step: StepData, is_update: bool, name_of: Callable[[nn.Module | None], str | None]) -> None:
        """Write an update, or else a backward pass from before the first update. `name_of` names a module."""
        entries = list(step.entries.values())
        rows = {name: row for row, name in enumerate(step.entries)}
        grads = {row: entry.grad for row, entry in enumerate(entries) if entry.grad is not None}
        with np.errstate(all="ignore"):
            changes = {row: entry.after - entry.weights for row, entry in enumerate(entries) if entry.after is not None}
        tensors = [self._tensors.index(entry.info) for entry in entries]
        groups = [
            fmt.Group(
                entry.optimizer, self._line(entry.site), entry.options, [rows[n] for n in entry.names if n in rows]
            )
            for entry in step.groups
        ]
        passes = list(map(self._pass, step.passes))
        calls = self._calls([call for call in step.calls if call.ended], name_of)
        frame = fmt.Step(
            is_update=is_update,
            new_tensors=self._tensors.take_new(),
            new_modules=self._modules.take_new(),
            new_lines=[self.line(*file_line) for file_line in self._lines.take_new()],
            tensors=tensors,
            weights=packed([entry.weights for entry in entries]),
            grad_rows=list(grads),
            grads=packed(list(grads.values())),
            updated_rows=list(changes),
            changes=packed(list(changes.values())),
            are_changes_known=step.are_changes_known,
            groups=groups,
            passes=passes,
            age=step.age,
            calls=calls,
            notes=self._notes.take_new(),
            evaluations_and_saves=step.evaluations_and_saves,
        )
        self._has_steps = True
        self.append(without_inputs(frame, [entry.info for entry in entries], self._trained))

    def _pass(self, entry: PassEntry) -> fmt.Pass:
        terms = [fmt.Term(term.operation, self._line(term.site), term.norm) for term in entry.terms]
        return fmt.Pass(entry.loss, self._line(entry.site), entry.precision, entry.has_kinks, terms)

    def _line(self, site: Site) -> int:
        return self._lines.index((site.file, site.line))

    def _calls(self, calls: list[ModuleCall], name_of: Callable[[nn.Module | None], str | None]) -> bytes:
        """Encode a step's module calls."""
        positions: dict[ModuleCall | None, int] = {call: position for position, call in enumerate(calls)}
        rows: dict[int, int] = {}
        sketches: list[Sketch] = []

        def stored(values: Iterable[SketchedValue]) -> list[fmt.Value]:
            """Give each value its row of sketches.

            One module's output is mostly the next one's input, and is stored once.
            """
            result = []
            for value in values:
                if id(value.sketch) not in rows:
                    rows[id(value.sketch)] = len(sketches)
                    sketches.append(value.sketch)
                result.append(fmt.Value(rows[id(value.sketch)], value.shape, value.kind, value.form, value.digests))
            return result

        listed = []
        names = [name_of(call.module()) or call.kind for call in calls]
        for call, name, (inputs, outputs) in zip(calls, names, _storable_values(calls, names)):
            module = fmt.ModuleInfo(name, call.kind, call.attributes)
            # Inside a library's model, the user's nearest line is the same for every call.
            line = self._lines.index(call.site.library if call.parent and call.site.library else call.site.file_line)
            encoded = fmt.Call(
                module=self._modules.index(module),
                line=line,
                parent=positions.get(call.parent, -1),
                grad_enabled=call.grad_enabled,
                began=call.began,
                ended=call.ended,
                inputs=stored(inputs),
                outputs=stored(outputs),
                keywords=call.keywords,
            )
            listed.append(encoded)
        return msgspec.msgpack.encode(fmt.Calls(listed, packed(sketches)))

    def append(self, frame: fmt.Step | fmt.End) -> None:
        """Write a frame. After a failed write nothing more is written, so the file stays whole up to its last frame."""
        if self.has_failed:
            return
        try:
            self._writer = self._writer or Writer(self._target.folder, self._header)
            if not self._writer.is_published and self._replaces_earlier_record(frame):
                self._writer.publish()
                if multiprocessing.parent_process() is None:
                    self._target.earlier.remove(self._header.rank, self._header.world_size, of_children=False)
            self._writer.append(frame)
            if isinstance(frame, fmt.End):
                self._writer.discard()
        except OSError as error:
            self.has_failed = True
            self._target.on_failure(f"the record in {self._target.folder} ends early: {error.strerror or error}")

    def _replaces_earlier_record(self, frame: fmt.Step | fmt.End) -> bool:
        """Should this file be put in the folder now, in place of an old record's?

        It should at the first update, or when a run of backward passes alone has finished, or if there is no whole old
        record to protect.
        """
        has_trained = frame.is_update if isinstance(frame, fmt.Step) else frame.ending == "finished" and self._has_steps
        return has_trained or not self._target.earlier.is_whole()


def _storable_values(
    calls: list[ModuleCall], names: list[str]
) -> list[tuple[list[SketchedValue], list[SketchedValue]]]:
    """Return each call's inputs and outputs, with the small batches among them summed or hidden.

    The tensors that were the same input or output of one module, in one grad mode, are concealed together. Those that
    autograd computed stay as they are.
    """
    listed = [(list(call.inputs), list(call.outputs)) for call in calls]
    by_argument: dict[tuple[str, bool, int, int], list[list[SketchedValue]]] = {}
    for call, name, sides in zip(calls, names, listed):
        for side, values in enumerate(sides):
            for position, value in enumerate(values):
                if value.kind != "graph":
                    by_argument.setdefault((name, call.grad_enabled, side, position), []).append(values)
    for (*_, position), holders in by_argument.items():
        for values, value in zip(holders, concealed([values[position] for values in holders])):
            values[position] = value
    return listed

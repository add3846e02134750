"""This module collects a run's evaluations and saves between two updates, for `gradwatch run --record`.

An *evaluation* is all calls of one model from one line that run without autograd or in eval mode, and lead to no
backward pass. Its outputs, other than scalars, are summed over the batches. A *save* is the weights in one saved file.
`calls.py` adds the calls, and `thread_recorder.py` adds the saves and takes the result, for the record that `gradwatch
compare` reads.

An output arrives as a *sketch*: a short random projection of its elements, then one of the sum of its rows, and last
its norm. A small one also has a `fingerprint`, a hash that shows whether the same batch has come before.
"""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import nn

from gradwatch.model.subjects import Site
from gradwatch.observe import private
from gradwatch.observe.graph import Graph
from gradwatch.records import format as fmt
from gradwatch.records.observe.batches import SketchedValue
from gradwatch.records.observe.sketches import packed
from gradwatch.records.secrets import FEWEST_TO_HIDE, digest
from gradwatch.records.writer import storable

_MOST_BETWEEN_UPDATES = 64


class _Sum:
    """One output of a model is summed over an evaluation's calls, so that the order and size of batches drop out."""

    def __init__(self, first: SketchedValue) -> None:
        self._shape = first.shape
        self._is_integer = first.kind == "integer"
        self._is_ragged = False
        self._elements = 0
        self._squared_norm = 0.0
        self._row_sum = np.zeros(fmt.CALL_BUCKETS)
        self._distinct: dict[int | None, int] = {}
        """This counts the unpadded elements of each distinct batch, until there are enough for a sketch to give none
        away.
        """

    def add(self, value: SketchedValue) -> None:
        """Add the output of one more call."""
        self._is_ragged |= value.shape[1:] != self._shape[1:]
        self._elements += math.prod(value.shape)
        with np.errstate(all="ignore"):
            self._squared_norm += float(np.square(value.sketch[-1]))
            self._row_sum += value.sketch[fmt.CALL_BUCKETS : -1]
        if len(self._distinct) < FEWEST_TO_HIDE:
            if value.fingerprint:
                self._distinct[value.fingerprint.unordered] = value.fingerprint.elements
            else:
                self._distinct[None] = math.prod(value.shape)

    def join(self, other: _Sum) -> None:
        """Add another sum of the same output."""
        self._is_ragged |= other._is_ragged or other._shape[1:] != self._shape[1:]
        self._elements += other._elements
        self._squared_norm += other._squared_norm
        with np.errstate(all="ignore"):
            self._row_sum += other._row_sum
        if len(self._distinct) < FEWEST_TO_HIDE:
            self._distinct |= other._distinct

    def stored(self) -> fmt.Total:
        """Return the sum as it is written. A small one loses its sketch, and a small one of integers its norm too."""
        is_large = sum(self._distinct.values()) >= FEWEST_TO_HIDE
        norm = math.sqrt(self._squared_norm) if is_large or not self._is_integer else None
        width = self._shape[-1] if len(self._shape) > 1 else 1
        sample = None if self._is_ragged else self._shape[1:]
        return fmt.Total(
            self._elements, width, sample, self._is_integer, norm, packed([self._row_sum] if is_large else [])
        )


@dataclass
class _Evaluation:
    """An evaluation in progress has a running sum for each output of its model."""

    module: weakref.ref[nn.Module]
    kind: str
    site: Site
    is_training: bool
    precision: fmt.Precision = "float32"
    sums: list[_Sum] = field(default_factory=list)
    node: int | None = None
    """This is the sequence number of the `grad_fn` of its latest output, or `None` if that has none."""


class _Save(NamedTuple):
    """A save is kept with the digest of its file's name, its line and its weights."""

    file: str
    site: Site
    tensors: list[fmt.Saved]


class EvaluationAndSaveLog:
    """One thread's evaluations and saves are kept here until `take` is called. No tensor or module is kept alive."""

    def __init__(self) -> None:
        self._recent: dict[tuple[int, Site], _Evaluation] = {}
        self._saves: list[_Save] = []

    def add_call(
        self,
        module: nn.Module,
        site: Site,
        outputs: Sequence[SketchedValue],
        precision: fmt.Precision,
        node: int | None,
    ) -> None:
        """Take in an outermost call that was made without autograd, or in eval mode."""
        outputs = [value for value in outputs if value.shape]  # a batch's mean depends on how the batches are cut
        if (evaluation := self._recent.get((id(module), site))) is None:
            if not outputs or len(self._recent) >= _MOST_BETWEEN_UPDATES:
                return
            if not any(private.own_parameters(part) for part in private.submodules(module)):
                return  # without weights it is no model, and its output may be a sample
            is_training = vars(module).get("training") is True
            sums = [_Sum(output) for output in outputs]
            evaluation = _Evaluation(weakref.ref(module), type(module).__name__, site, is_training, sums=sums)
            self._recent[id(module), site] = evaluation
        evaluation.precision = max(evaluation.precision, precision, key=fmt.PRECISIONS.index)
        evaluation.node = node
        for total, value in zip(evaluation.sums, outputs):
            total.add(value)

    def drop_trained(self, graph: Graph) -> None:
        """Forget the evaluations whose latest output is in this backward pass, as when a model trains in eval mode."""
        if any(evaluation.node is not None for evaluation in self._recent.values()):
            numbers = set(map(private.sequence_number, graph.nodes))
            self._recent = {
                key: evaluation for key, evaluation in self._recent.items() if evaluation.node not in numbers
            }

    def add_save(self, path: str, site: Site, tensors: list[fmt.Saved]) -> None:
        if len(self._saves) < _MOST_BETWEEN_UPDATES:
            self._saves.append(_Save(digest(storable(os.path.basename(os.fsdecode(path)))), site, tensors))

    def move_to(self, other: EvaluationAndSaveLog) -> None:
        """Hand everything over. An evaluation that the other has already, from an earlier micro-batch, is added to."""
        for key, evaluation in self._recent.items():
            if (earlier := other._recent.get(key)) is not None:
                for total, more in zip(earlier.sums, evaluation.sums):
                    total.join(more)
            elif len(other._recent) < _MOST_BETWEEN_UPDATES:
                other._recent[key] = evaluation
        other._saves += self._saves[: _MOST_BETWEEN_UPDATES - len(other._saves)]
        self._recent, self._saves = {}, []

    def take(
        self, name_of: Callable[[nn.Module | None], str | None], line: Callable[[str, int], fmt.Line]
    ) -> fmt.EvaluationsAndSaves:
        """Return all that has been collected, in the record's format, and start afresh."""
        evaluations = [
            fmt.Evaluation(
                name_of(evaluation.module()) or evaluation.kind,
                evaluation.kind,
                line(*evaluation.site.file_line),
                evaluation.is_training,
                evaluation.precision,
                [total.stored() for total in evaluation.sums],
            )
            for evaluation in self._recent.values()
        ]
        saves = [fmt.Save(save.file, line(*save.site.file_line), save.tensors) for save in self._saves]
        self._recent, self._saves = {}, []
        return fmt.EvaluationsAndSaves(evaluations, saves)

"""This module holds what a run produces beside its updates: the outputs of its evaluations, and the weights that it
saves."""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from gradwatch.model.subjects import Site
from gradwatch.observe import private
from gradwatch.observe.graph import Graph
from gradwatch.records import format as fmt
from gradwatch.records.observe.batches import Value
from gradwatch.records.observe.models import Member, saved_buffers
from gradwatch.records.observe.sketches import Sketch, packed
from gradwatch.records.secrets import FEWEST_IN_A_LEAF, FEWEST_TO_HIDE, digest
from gradwatch.records.writer import storable

_MOST_BETWEEN_UPDATES = 64
_MOST_ITEMS = 100_000
_DEEPEST = 6


class _Sum:
    """This is one output of a model, summed over the calls of an evaluation. The order and the size of batches drop
    out."""

    def __init__(self, first: Value) -> None:
        self._shape, self._is_integer = first.shape, first.kind == "integer"
        self._is_ragged = False
        self._elements, self._square = 0, 0.0
        self._rows = np.zeros(fmt.CALL_BUCKETS)
        self._distinct: dict[int | None, int] = {}
        """This tells how many elements hide one another in each distinct batch, until there are plenty."""

    def add(self, value: Value) -> None:
        self._is_ragged |= value.shape[1:] != self._shape[1:]
        self._elements += math.prod(value.shape)
        with np.errstate(all="ignore"):
            self._square += float(np.square(value.sketch[-1]))
            self._rows += value.sketch[fmt.CALL_BUCKETS : -1]
        if len(self._distinct) < FEWEST_TO_HIDE:
            if value.fingerprint:
                self._distinct[value.fingerprint.unordered] = value.fingerprint.elements
            else:
                self._distinct[None] = math.prod(value.shape)

    def join(self, other: _Sum) -> None:
        self._is_ragged |= other._is_ragged or other._shape[1:] != self._shape[1:]
        self._elements += other._elements
        self._square += other._square
        with np.errstate(all="ignore"):
            self._rows += other._rows
        if len(self._distinct) < FEWEST_TO_HIDE:
            self._distinct |= other._distinct

    def stored(self) -> fmt.Total:
        is_large = sum(self._distinct.values()) >= FEWEST_TO_HIDE
        norm = math.sqrt(self._square) if is_large or not self._is_integer else None
        width = self._shape[-1] if len(self._shape) > 1 else 1
        sample = None if self._is_ragged else self._shape[1:]
        return fmt.Total(
            self._elements, width, sample, self._is_integer, norm, packed([self._rows] if is_large else [])
        )


@dataclass
class _Evaluation:
    module: weakref.ref[nn.Module]
    kind: str
    site: Site
    is_training: bool
    precision: fmt.Precision = "float32"
    sums: list[_Sum] = field(default_factory=list)
    node: int | None = None
    """This is the sequence number of its latest output, where autograd was on."""


class _Save(NamedTuple):
    file: str
    site: Site
    tensors: list[fmt.Saved]


class Products:
    """This holds one thread's evaluations and saves since its last update. It keeps no tensor or module alive."""

    def __init__(self) -> None:
        self._recent: dict[tuple[int, Site], _Evaluation] = {}
        self._saves: list[_Save] = []

    def add_call(
        self, module: nn.Module, site: Site, outputs: Sequence[Value], precision: fmt.Precision, node: int | None
    ) -> None:
        """Take in an outermost call that was made without autograd, or in eval mode."""
        outputs = [value for value in outputs if value.shape]  # a batch's mean depends on how the batches are cut
        if (evaluation := self._recent.get((id(module), site))) is None:
            if not outputs or len(self._recent) >= _MOST_BETWEEN_UPDATES:
                return
            if not any(private.members(part)[0] for part in private.submodules(module)):
                return  # without weights it is no model, and its output may be a sample
            about = weakref.ref(module), type(module).__name__, site, vars(module).get("training") is True
            evaluation = self._recent[id(module), site] = _Evaluation(*about, sums=list(map(_Sum, outputs)))
        evaluation.precision = max(evaluation.precision, precision, key=fmt.PRECISIONS.index)
        evaluation.node = node
        for total, value in zip(evaluation.sums, outputs):
            total.add(value)

    def drop_trained(self, graph: Graph) -> None:
        """Forget the calls that turn out to be part of a backward pass, such as those of a model left in eval mode."""
        if any(evaluation.node is not None for evaluation in self._recent.values()):
            numbers = set(map(private.sequence_number, graph.nodes))
            self._recent = {key: found for key, found in self._recent.items() if found.node not in numbers}

    def add_save(self, path: str, site: Site, tensors: list[fmt.Saved]) -> None:
        if len(self._saves) < _MOST_BETWEEN_UPDATES:
            self._saves.append(_Save(digest(storable(os.path.basename(os.fsdecode(path)))), site, tensors))

    def move_to(self, other: Products) -> None:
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
    ) -> fmt.Products:
        evaluations = [
            fmt.Evaluation(
                name_of(found.module()) or found.kind,
                found.kind,
                line(*found.site.place),
                found.is_training,
                found.precision,
                [total.stored() for total in found.sums],
            )
            for found in self._recent.values()
        ]
        saves = [fmt.Save(save.file, line(*save.site.place), save.tensors) for save in self._saves]
        self._recent, self._saves = {}, []
        return fmt.Products(evaluations, saves)


def saved_weights(
    content: object,
    members: Collection[Member],
    trained: Collection[tuple[int, ...]],
    sketch: Callable[[Tensor], Sketch | None],
) -> list[fmt.Saved]:
    """Sketch the weights among what is being saved. `trained` has the shapes of the tensors that were updated.

    A program may save samples too, and a small tensor can be read back from its sketch. So a tensor counts only if it
    has a weight's shape, and a small one only if it also has a weight's name, or is itself being trained.
    """
    shapes = {tuple(member.tensor.shape) for member in members if not nn.parameter.is_lazy(member.tensor)}
    shapes.update(trained)
    names: dict[str, str] = {}
    for member in members:
        parts = member.name.split(".")
        for start in range(len(parts)):
            names.setdefault(".".join(parts[start:]), member.name if start <= 1 else ".".join(parts[start:]))
    found = []
    for key, tensor in islice(_items("", content, _DEEPEST), _MOST_ITEMS):
        if not issubclass(type(tensor), Tensor) or nn.parameter.is_lazy(tensor) or tensor.is_nested:
            continue
        shape, parts = tuple(tensor.shape), key.split(".")
        name = next(filter(None, (names.get(".".join(parts[start:])) for start in range(len(parts)))), "")
        is_trained = isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf and shape in trained)
        is_weight = shape in shapes and (name or is_trained or tensor.numel() >= FEWEST_IN_A_LEAF)
        if is_weight and (made := sketch(tensor)) is not None:
            found.append(fmt.Saved(name, shape, str(tensor.dtype).removeprefix("torch."), packed([made])))
    return found


def _items(key: str, holder: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """Walk containers and modules without running the program's code. An optimizer's state is left out."""
    yield key, holder
    kind = type(holder)
    if issubclass(kind, nn.Module):
        for module in private.submodules(holder):
            yield from private.members(module)[0].items()
            yield from saved_buffers(module)
    elif depth and issubclass(kind, dict) and not dict.__contains__(holder, "param_groups"):
        for name, item in list(islice(dict.items(holder), _MOST_ITEMS)):
            yield from _items(name if type(name) is str else "", item, depth - 1)
    elif depth and issubclass(kind, list | tuple):
        base: Any = tuple if issubclass(kind, tuple) else list
        for item in list(islice(base.__iter__(holder), _MOST_ITEMS)):
            yield from _items("", item, depth - 1)

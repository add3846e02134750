"""This module follows each pass over a loader: which samples it holds, and whether they were trained on or evaluated.

It is a probe that only `gradwatch check` and `watch(experiments=True)` add. A *pass* here is one iteration over a
`DataLoader`, such as an epoch. Its `LoaderPass` goes to the rules as it begins and is filled in from then on, with each
row's index and a hash of its values. The rules `dropped-samples`, `leaked-samples` and `repeated-samples` judge those,
and the report's facts about the data come from them too.
"""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Sequence
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils import data as loading

from gradwatch.experiments.loader_events import LoaderPass, Row, Sample
from gradwatch.experiments.observe.batch_facts import BatchFacts, fields_of
from gradwatch.model.errors import own_failure
from gradwatch.model.subjects import Optimizer
from gradwatch.model.weak import WeakTable
from gradwatch.observe import devices, private, reading, values
from gradwatch.observe.loaders import Batch, Stream, integers
from gradwatch.observe.probes.probe import Probe, StepRound
from gradwatch.observe.tracking.running import RunningPass

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_MOST_PASSES = 256
_MOST_ROWS = 200_000
_MOST_MEMBERS = 1_000_000
"""The samples of a larger data set are not listed."""
_MOST_HASHED = 2048
"""A hash takes at most about this many evenly spaced elements of a row, or indices of a data set."""
_BATCHES_WATCHED = 3
"""A pass is watched for an evaluation during this many batches."""
_MOST_LOSSES = 4


class LoaderPasses(Probe):
    """This class adds each batch that is fetched to its `LoaderPass`.

    It is a *probe* that is always active: the observer calls it before each backward pass and each optimizer step.
    """

    needed_by_rules = ("dropped-samples", "leaked-samples", "repeated-samples")

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self.kept_active_from = 0
        self.facts: dict[object, BatchFacts] = {}
        """These are the statistics of the batches, under the `source` of their passes, which is equal for the same
        samples."""
        self._passes = WeakTable[Stream, tuple[LoaderPass, Any]]()
        """For each stream of batches, this has its record, and the function from an index to its sample."""
        self.passes: list[LoaderPass] = []
        self._rows = 0
        self._dataset_numbers: dict[int, tuple[Any, int]] = {}
        """For the `id` of each data set, this has a function that returns it while it lives, and its number."""
        self._serials = count()
        self._members: dict[object, frozenset[Sample]] = {}
        """This caches the samples that each sampler draws from."""
        self._latest: LoaderPass | None = None
        """This is the pass that is being watched for an evaluation, if any."""
        self._unapplied: list[LoaderPass] = []
        """Batches of these passes have been back-propagated, and wait for an optimizer to step."""
        self._has_stepped = False
        self._hook: Any = None
        observer.loaders.listeners.append(self._fetched)

    def _fetched(self, batch: Batch, data: object, iterator: Any) -> None:
        """Add a batch to its pass, which the first batch opens. Only about `_MOST_ROWS` rows are hashed in all."""
        if (entry := self._passes.get(batch.stream)) is None:
            if len(self.passes) >= _MOST_PASSES or private.is_intercepted():
                return
            entry = self._passes[batch.stream] = self._open(batch, iterator)
            new_pass, _ = entry
            self.passes.append(new_pass)
            self.observer.emit(new_pass)
        loader_pass, locate = entry
        may_be_evaluation = not loader_pass.trains and loader_pass.count < _BATCHES_WATCHED
        self._latest = loader_pass if may_be_evaluation else None
        # The hook is removed when the pass ends, unless the pass had only one batch.
        self._set_forward_hook(is_wanted=may_be_evaluation and (not batch.is_end or loader_pass.count == 1))
        if batch.is_end:
            loader_pass.has_ended = True
            return
        loader_pass.count += 1
        loader_pass.is_whole = loader_pass.is_whole and self._rows < _MOST_ROWS
        if loader_pass.is_whole:
            indices = integers(batch.indices)
            fields = fields_of(data)
            digests = _digests(fields, len(indices) if indices else None)
            samples = map(locate, indices) if indices else [None] * len(digests)
            loader_pass.batches.append(list(map(Row, digests, samples)))
            self._rows += len(digests)
            loader_pass.fields = len(
                {array.shape if array.dtype.kind == "f" else name for name, array in fields.items()}
            )
            loader_pass.width = sum(array.size for array in fields.values()) // max(len(digests), 1)
            facts = self.facts.setdefault(loader_pass.source, BatchFacts())
            facts.add(fields, batch, collate=private.loader_parts(iterator)[1])

    def _open(self, batch: Batch, iterator: Any) -> tuple[LoaderPass, Any]:
        """Describe a new pass from its loader's sampler, and return it with the function from an index to its
        sample."""
        dataset = private.loader_parts(iterator)[0]
        sampler, workers = private.sampling_of(iterator)
        batch_size, drops_last = None, False
        if isinstance(sampler, loading.BatchSampler) and "sampler" in vars(sampler):
            batch_size, drops_last = sampler.batch_size, sampler.drop_last
            sampler = vars(sampler)["sampler"]
        size: int | None = None
        drawn = members = None
        chosen: Sequence[int] | None = None
        locate = self._locator(dataset)
        if not private.is_iterable_loader(iterator) and (size := _length(dataset)) is not None:
            drawn = _length(sampler)
            if isinstance(sampler, loading.SubsetRandomSampler | range | list | tuple):
                chosen = integers(getattr(sampler, "indices", sampler))
                size = len(set(chosen)) if chosen else size
            is_known = chosen or isinstance(sampler, loading.SequentialSampler | loading.RandomSampler)
            if is_known and size <= _MOST_MEMBERS:
                spread = range(0, size, 1 + size // _MOST_HASHED)  # a `Subset` may have been given other indices
                key = self._number_of(dataset), size, hash(tuple(chosen or ())), tuple(map(locate, spread))
                if key not in self._members:
                    self._members[key] = frozenset(map(locate, chosen or range(size)))
                members = self._members[key]
        loader_pass = LoaderPass(
            site=batch.stream.site,
            began=self.observer.now(),
            source=members or self._number_of(dataset),
            size=size,
            members=members,
            is_part=bool(chosen) or type(dataset) is loading.Subset,
            is_fixed=all(type(base) in (loading.TensorDataset, Tensor) for base in _bases(dataset)),
            is_shuffled=_is_shuffled(sampler),
            drawn=drawn,
            batch_size=batch_size,
            drops_last=drops_last,
            workers=workers,
        )
        return loader_pass, locate

    def _number_of(self, dataset: object) -> int:
        """Return a number that is unique to the data set. Its `id` is not, since that is used again once it has
        died."""
        held, number = self._dataset_numbers.get(id(dataset), (lambda: None, 0))
        if held() is not dataset:
            is_weak = type(dataset).__weakrefoffset__ and not isinstance(dataset, Tensor)
            number = next(self._serials)
            held = weakref.ref(dataset) if is_weak else lambda: dataset
            self._dataset_numbers[id(dataset)] = held, number
        return number

    def _locator(self, dataset: Any) -> Any:
        """Return a function from an index to the sample that it stands for, which keeps no data set alive."""
        if type(dataset) is loading.Subset and (indices := integers(dataset.indices)) is not None:
            inner = self._locator(dataset.dataset)
            return lambda index: inner(indices[index])
        if type(dataset) is loading.ConcatDataset:
            ends = dataset.cumulative_sizes
            parts = list(zip([0, *ends], ends, map(self._locator, dataset.datasets)))
            return lambda index: next(part(index - start) for start, end, part in parts if index < end)
        number = self._number_of(dataset)
        return lambda index: (number, index)

    def _set_forward_hook(self, is_wanted: bool) -> None:
        """Add or remove the forward hook that notices an evaluation.

        A global hook would make a compiled model compile again, so then evaluations go unseen.
        """
        if is_wanted and self._hook is None and not private.has_compiled():
            self._hook = register_module_forward_pre_hook(self.observer.guard(self._before_module_call))
        elif not is_wanted and self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _before_module_call(self, module: nn.Module, inputs: object) -> None:
        """Note that the latest pass evaluates a trained module, if that runs in eval mode or without a gradient."""
        if self._latest and not (module.training and torch.is_grad_enabled()):
            parameters = filter(private.is_not_none, private.own_parameters(module).values())
            for tracked in filter(None, map(self.observer.registry.find, parameters)):
                if tracked.is_stepped or tracked.updated_at:
                    self._latest.evaluates.add(tracked.owner)
                    adapts = module.training and private.own_buffers(module).get("running_mean") is not None
                    self._latest.only_predicts &= not (adapts or torch.is_grad_enabled())

    def before_backward(self, running: RunningPass) -> None:
        """Note the passes whose batches this backward pass is for, and count their end tokens."""
        self._set_forward_hook(is_wanted=False)
        if self._has_stepped:
            self._unapplied = []
            self._has_stepped = False
        for batch in self.observer.loaders.used_by([running.number]):
            if entry := self._passes.get(batch.stream):
                loader_pass, _ = entry
                loader_pass.is_replicated |= any(
                    other.reduced for other in self.observer.passes.replicas.reducers.values()
                )
                if loader_pass.is_replicated and len(loader_pass.losses) < _MOST_LOSSES:
                    loader_pass.losses.append(_loss_of(running))
                self._unapplied.append(loader_pass)
                if (facts := self.facts.get(loader_pass.source)) and (event := facts.count_end_token(running)):
                    self.observer.emit(event)
        if not any(tracked.owner for tracked in running.group.tracked):
            self._applied(None)  # no optimizer holds these tensors, so they are taken to be updated by hand

    def before_step(self, step: StepRound) -> None:
        self._applied(step.record.subject)

    def _applied(self, optimizer: Optimizer | None) -> None:
        """Note that an optimizer, or with `None` the program itself, has trained on the waiting passes."""
        for loader_pass in self._unapplied:
            loader_pass.trains.add(optimizer)
        self._unapplied = self._unapplied[-1:]  # further optimizers may step on the same batch
        self._has_stepped = True

    def close(self) -> None:
        self._set_forward_hook(is_wanted=False)


def _loss_of(running: RunningPass) -> bytes:
    outputs = [x for x in running.call.outputs if isinstance(x, Tensor) and values.is_ordinary(x)]
    return b"".join(reading.array(x.detach()).tobytes() for x in outputs if x.numel() == 1 and devices.has_values(x))


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except own_failure():  # it runs the program's code, which may not support it
        return None


def _is_shuffled(sampler: object) -> bool | None:
    if isinstance(sampler, loading.DistributedSampler):
        return sampler.shuffle
    if isinstance(sampler, loading.RandomSampler | loading.SubsetRandomSampler | loading.WeightedRandomSampler):
        return True
    return False if isinstance(sampler, loading.SequentialSampler | range) else None


def _bases(dataset: Any) -> list[Any]:
    """Return the data sets under any `Subset` or `ConcatDataset`."""
    if type(dataset) is loading.Subset:
        return _bases(dataset.dataset)
    if type(dataset) is loading.ConcatDataset:
        return [base for part in dataset.datasets for base in _bases(part)]
    return [dataset]


def _digests(fields: dict[str, Any], count: int | None) -> list[int]:
    """Hash each sample's part of every field. Padding depends on the batch, so it is left out where a mask shows it."""
    count = count or next((len(array) for array in fields.values() if array.ndim), 0)
    arrays = [array for array in fields.values() if array.shape[:1] == (count,)]
    mask: Any = fields.get("attention_mask", np.empty(0))

    def part(array: Any, row: int) -> bytes:
        flat = array[row][mask[row] != 0] if array.shape == mask.shape else array[row].reshape(-1)
        return bytes(flat[:: 1 + len(flat) // _MOST_HASHED].tobytes())

    return [_stable_hash(b"".join(part(array, row) for array in arrays)) for row in range(count if arrays else 0)]


def _stable_hash(content: bytes) -> int:
    """Python's own hash of bytes differs from one process to the next, and ranks compare theirs."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "big")

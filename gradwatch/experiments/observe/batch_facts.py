"""This module sums up what a loader's batches hold, for the lines on the data that `gradwatch check` prints.

A *field* is one tensor of a batch, such as `input_ids`. For each it finds the range or the shares of the classes. For a
language model it also counts the padding, the trained tokens and the end tokens. `wrong-labels` judges that last count.
A token is *trained* if its label is not -100. Only the first 512 batches count. `loader_passes.py` calls this module.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from gradwatch.model.data_events import EndTokenCounted
from gradwatch.observe import containers, devices, reading, values
from gradwatch.observe.graph import saved_operand
from gradwatch.observe.loaders import Batch
from gradwatch.observe.naming.sites import stack, variables
from gradwatch.observe.tracking.running import RunningPass

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_MOST_FIELDS, _MOST_CLASSES, _CLASSES_SHOWN, _MOST_BATCHES = 8, 1000, 5, 512
_IGNORED = -100
_TOKENS_SHOWN = 60


def fields_of(data: object) -> dict[str, Any]:
    """Give the batch's dense tensors as arrays, by their keys or their places in it."""
    found = [(path, tensor) for path, tensor in containers.tensors_in(data, _MOST_FIELDS) if values.is_ordinary(tensor)]
    found = [
        (path, tensor)
        for path, tensor in found
        if devices.has_values(tensor) and tensor.numel() and not tensor.is_complex()
    ][:_MOST_FIELDS]
    names = ("".join(f"[{key}]" if type(key) is int else f".{key}" for key in path).lstrip(".") for path, _ in found)
    return {name or "batch": reading.array(tensor) for name, (_, tensor) in zip(names, found)}


@dataclass
class _Field:
    """The running statistics of one field are kept here, over all batches."""

    dtype: str
    shape: tuple[int, ...]
    count: int = 0
    nonfinite: int = 0
    low: float = math.inf
    high: float = -math.inf
    total: float = 0.0
    squares: float = 0.0
    classes: Counter[int] = field(default_factory=Counter)

    def add(self, array: Any) -> None:
        """Take in one batch's values. Integers with one for each row are also counted as classes."""
        finite = array[np.isfinite(array)]
        self.count, self.nonfinite = self.count + finite.size, self.nonfinite + array.size - finite.size
        if finite.size:
            self.low, self.high = min(self.low, float(finite.min())), max(self.high, float(finite.max()))
            self.total += float(finite.sum(dtype=float))
            self.squares += float(np.square(finite, dtype=float).sum())
        if array.dtype.kind in "biu" and array.size == len(np.atleast_1d(array)) and len(self.classes) < _MOST_CLASSES:
            self.classes.update(map(int, array.reshape(-1)))

    def describe(self) -> str:
        """Say in a phrase what the field has held: the shares of its classes, or else its range."""
        if not self.count:
            return "all NaN or infinite"
        if 0 < len(self.classes) <= _CLASSES_SHOWN:
            return ", ".join(f"{count / self.count:.0%} class {label}" for label, count in sorted(self.classes.items()))
        if self.classes and len(self.classes) < _MOST_CLASSES:
            shares = [count / self.count for count in self.classes.values()]
            span = f"from {self.low:.0f} to {self.high:.0f}"
            return f"{len(self.classes)} classes {span}, with {min(shares):.1%} to {max(shares):.1%} each"
        if not self.dtype.startswith(("float", "bfloat")):
            return f"from {self.low:.0f} to {self.high:.0f}"
        mean = self.total / self.count
        spread = math.sqrt(max(self.squares / self.count - mean * mean, 0.0))
        broken = f"; {self.nonfinite:,} NaN or infinite" if self.nonfinite else ""
        return f"from {self.low:.3g} to {self.high:.3g}, mean {mean:.3g}, std {spread:.3g}{broken}"


class BatchFacts:
    """The facts about one dataset's batches are gathered here.

    A batch's tokens are kept until the next backward pass, when the tokenizer can be looked for and its end token
    counted. One sequence is kept for good, for `decoded_sample`.
    """

    def __init__(self) -> None:
        self._fields: dict[str, _Field] = {}
        self._batches = 0
        self._uncounted: list[tuple[Any, Any, Any]] = []
        self._sample: tuple[list[int], list[bool]] | None = None
        self._tokenizer: Any = None
        self._end_token: int | None = None
        self._tally: Counter[str] = Counter()
        """These are the running counts. `padding` is out of `tokens`, and `trained` out of `labels`. `ends` counts the
        end token in the inputs, and `trained_ends` in the labels. `after_trained` sums up `_lost_as_padding`."""

    def add(self, fields: dict[str, Any], batch: Batch, collate: object) -> None:
        """Take in one batch, given as arrays by name. The tokenizer is looked for in the `collate` function."""
        self._batches += 1
        if self._batches > _MOST_BATCHES:
            return
        types = [str(tensor.dtype).removeprefix("torch.") for _, tensor in batch.tensors]
        with np.errstate(all="ignore"):
            for place, (name, array) in enumerate(fields.items()):
                dtype = types[place] if len(types) == len(fields) else array.dtype.name
                self._fields.setdefault(name, _Field(dtype, array.shape)).add(array)
        tokens, labels, mask = (fields.get(name) for name in ("input_ids", "labels", "attention_mask"))
        if tokens is None or mask is None or mask.shape != tokens.shape:
            mask = None
        else:
            self._tally.update(padding=int((mask == 0).sum()), tokens=mask.size)
        if tokens is not None and labels is not None and labels.shape == tokens.shape and labels.ndim == 2:
            is_trained = labels != _IGNORED
            self._tally.update(trained=int(is_trained.sum()), labels=labels.size)
            if (labels == tokens)[is_trained].all():  # they are the text itself, which the model shifts
                self._uncounted.append((tokens, is_trained, mask))
                shown = slice(None) if mask is None else mask[0] != 0
                self._sample = self._sample or (tokens[0][shown].tolist(), is_trained[0][shown].tolist())
                self._tokenizer = self._tokenizer or _tokenizer_in([collate])

    def trained_on(self, running: RunningPass, observer: Observer) -> EndTokenCounted | None:
        """Count the end token in the batches since the last backward pass, and return the totals if it is known."""
        if self._uncounted and not self._tally["sequences"]:
            objects = [value for frame in stack(running.call.frame) for value in variables(frame).values()]
            self._tokenizer = self._tokenizer or _tokenizer_in(objects)
            token = self._tokenizer and self._tokenizer.eos_token_id
            self._end_token = token if type(token) is int else None
        batches, self._uncounted = self._uncounted, []
        for tokens, is_trained, mask in batches:
            is_end = tokens == self._end_token
            is_attended = is_end & (False if mask is None else mask != 0)
            self._tally.update(
                sequences=len(tokens),
                ends=int((is_end if mask is None else is_attended).sum()),
                trained_ends=int((is_end & is_trained).sum()),
                after_trained=self._lost_as_padding(tokens, is_trained, is_attended),
            )
        if not batches or self._end_token is None:
            return None
        if not self._tally["trained_ends"]:  # the program may make other labels than the loader's
            taken = _labels_in_losses(running)
            self._tally.update(trained_ends=sum(int((labels == self._end_token).sum()) for labels in taken))
            if not taken:
                self._tally["after_trained"] = 0
        counts = (self._tally[key] for key in ("sequences", "after_trained", "ends", "trained_ends"))
        return EndTokenCounted(running.shape.site, self._end_token, *counts)

    def _lost_as_padding(self, tokens: Any, is_trained: Any, is_end: Any) -> int:
        """Count the sequences in which an end token that is also the pad token follows trained text.

        A single trained token is a class rather than a text, and a special token may end the text in its place.
        """
        if self._end_token is None or self._tokenizer.pad_token_id != self._end_token:
            return 0
        is_text = is_trained & ~np.isin(tokens, self._tokenizer.all_special_ids)
        return int((is_end[:, 2:] & is_text[:, 1:-1] & is_trained[:, :-2]).any(1).sum())

    def lines(self) -> tuple[tuple[str, str], ...]:
        """Give each field's name with a phrase about it."""
        phrases = {name: f"{seen.dtype} {seen.shape}; {seen.describe()}" for name, seen in self._fields.items()}
        tally = self._tally
        if tally["tokens"]:
            tokens = self._fields["input_ids"]
            phrases["input_ids"] = f"{tokens.dtype} {tokens.shape}; {tally['padding'] / tally['tokens']:.0%} padding"
            del phrases["attention_mask"]
        if tally["labels"]:
            phrases["labels"] = f"{tally['trained'] / tally['labels']:.0%} trained"
            if self._end_token is not None:
                phrases["labels"] += (
                    f"; the end token {tally['trained_ends']:,} times in {tally['sequences']:,} sequences"
                )
        return tuple(phrases.items())

    def decoded_sample(self) -> str:
        """Give the end of one sample with its trained tokens between « and », or an empty string."""
        if not (self._sample and self._tokenizer):
            return ""
        pairs = list(zip(*self._sample))
        runs = groupby(pairs[-_TOKENS_SHOWN:], lambda pair: pair[1])
        texts = ((self._tokenizer.decode([token for token, _ in run]), is_trained) for is_trained, run in runs)
        shown = "".join(f"«{text}»" if is_trained else text for text, is_trained in texts)
        return f"…{shown}" if len(pairs) > _TOKENS_SHOWN else shown


def _labels_in_losses(running: RunningPass) -> list[Any]:
    """Give the labels that the graph's classification losses have kept."""
    kept = (saved_operand(node, "target") for node in running.graph.nodes if type(node).__name__.startswith("NllLoss"))
    return [reading.array(labels) for labels in kept if labels is not None and devices.has_values(labels)]


def _tokenizer_in(objects: list[Any]) -> Any:
    """Find the one Transformers tokenizer among these objects and their attributes."""
    members = [
        member
        for value in objects
        if not isinstance(value, list | tuple | dict)
        for _, member in containers.items_of(value) or ()
    ]
    found = {
        id(value): value
        for value in (*objects, *members)
        if any(kind.__name__ == "PreTrainedTokenizerBase" for kind in type(value).__mro__)
    }
    return found.popitem()[1] if len(found) == 1 else None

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
from typing import Any

import numpy as np

from gradwatch.model.data_events import EndTokenCounted
from gradwatch.observe import containers, devices, reading, values
from gradwatch.observe.graph import saved_operand
from gradwatch.observe.loaders import Batch
from gradwatch.observe.naming.sites import stack, variables
from gradwatch.observe.tracking.running import RunningPass

_MOST_FIELDS = 8
_MOST_CLASSES = 1000
_CLASSES_SHOWN = 5
_MOST_BATCHES = 512
_IGNORED = -100
_TOKENS_SHOWN = 60


def fields_of(data: object) -> dict[str, Any]:
    """Return the batch's dense tensors as arrays, by their keys or their indices in it."""
    tensors = [
        (path, tensor) for path, tensor in containers.tensors_in(data, _MOST_FIELDS) if values.is_ordinary(tensor)
    ]
    tensors = [
        (path, tensor)
        for path, tensor in tensors
        if devices.has_values(tensor) and tensor.numel() and not tensor.is_complex()
    ][:_MOST_FIELDS]
    names = ("".join(f"[{key}]" if type(key) is int else f".{key}" for key in path).lstrip(".") for path, _ in tensors)
    return {name or "batch": reading.array(tensor) for name, (_, tensor) in zip(names, tensors)}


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
        self.count += finite.size
        self.nonfinite += array.size - finite.size
        if finite.size:
            self.low = min(self.low, float(finite.min()))
            self.high = max(self.high, float(finite.max()))
            self.total += float(finite.sum(dtype=float))
            self.squares += float(np.square(finite, dtype=float).sum())
        is_one_integer_per_row = array.dtype.kind in "biu" and array.size == len(np.atleast_1d(array))
        if is_one_integer_per_row and len(self.classes) < _MOST_CLASSES:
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


@dataclass
class _TokenCounts:
    """These are the running counts for a language model's batches."""

    tokens: int = 0
    padding: int = 0
    """Of the input `tokens`, the attention mask hides this many."""
    labels: int = 0
    trained: int = 0
    """Of the `labels`, this many are not ignored."""
    sequences: int = 0
    """The end token has been looked for in this many sequences."""
    ends: int = 0
    trained_ends: int = 0
    """The end token was found `ends` times in the inputs, and `trained_ends` times in the trained labels."""
    lost_as_padding: int = 0
    """In this many sequences it follows trained text, and is also the pad token."""


class BatchFacts:
    """The facts about one dataset's batches are gathered here.

    A batch's tokens are kept until the next backward pass, when the tokenizer can be looked for and its end token
    counted. One sequence is kept for good, for `decoded_sample`.
    """

    def __init__(self) -> None:
        self._fields: dict[str, _Field] = {}
        self._batches = 0
        self._uncounted: list[tuple[Any, Any, Any]] = []
        """For each batch since the last backward pass, this has its tokens, which of them are trained, and its
        attention mask or `None`."""
        self._sample: tuple[list[int], list[bool]] | None = None
        """These are the tokens of one sequence, and whether each is trained."""
        self._tokenizer: Any = None
        self._end_token: int | None = None
        self._counts = _TokenCounts()

    def add(self, fields: dict[str, Any], batch: Batch, collate: object) -> None:
        """Take in one batch, given as arrays by name. The tokenizer is looked for in the `collate` function."""
        self._batches += 1
        if self._batches > _MOST_BATCHES:
            return
        # The arrays do not always keep the types of the tensors, since NumPy has no bfloat16.
        types = [str(tensor.dtype).removeprefix("torch.") for _, tensor in batch.tensors]
        with np.errstate(all="ignore"):
            for index, (name, array) in enumerate(fields.items()):
                dtype = types[index] if len(types) == len(fields) else array.dtype.name
                self._fields.setdefault(name, _Field(dtype, array.shape)).add(array)
        tokens, labels, mask = (fields.get(name) for name in ("input_ids", "labels", "attention_mask"))
        if tokens is None or mask is None or mask.shape != tokens.shape:
            mask = None
        else:
            self._counts.padding += int((mask == 0).sum())
            self._counts.tokens += mask.size
        if tokens is not None and labels is not None and labels.shape == tokens.shape and labels.ndim == 2:
            is_trained = labels != _IGNORED
            self._counts.trained += int(is_trained.sum())
            self._counts.labels += labels.size
            if (labels == tokens)[is_trained].all():  # they are the text itself, which the model shifts
                self._uncounted.append((tokens, is_trained, mask))
                shown = slice(None) if mask is None else mask[0] != 0
                self._sample = self._sample or (tokens[0][shown].tolist(), is_trained[0][shown].tolist())
                self._tokenizer = self._tokenizer or _tokenizer_in([collate])

    def count_end_token(self, running: RunningPass) -> EndTokenCounted | None:
        """Count the end token in the batches since the last backward pass, and return the totals.

        Return `None` if there were no such batches, or the end token is not known.
        """
        counts = self._counts
        if self._uncounted and not counts.sequences:  # look for the tokenizer once, in the variables on the stack
            objects = [value for frame in stack(running.call.frame) for value in variables(frame).values()]
            self._tokenizer = self._tokenizer or _tokenizer_in(objects)
            token = self._tokenizer and self._tokenizer.eos_token_id
            self._end_token = token if type(token) is int else None
        batches, self._uncounted = self._uncounted, []
        for tokens, is_trained, mask in batches:
            is_end = tokens == self._end_token
            is_attended_end = is_end & (False if mask is None else mask != 0)
            counts.sequences += len(tokens)
            counts.ends += int((is_end if mask is None else is_attended_end).sum())
            counts.trained_ends += int((is_end & is_trained).sum())
            counts.lost_as_padding += self._lost_as_padding(tokens, is_trained, is_attended_end)
        if not batches or self._end_token is None:
            return None
        if not counts.trained_ends:  # the program may make other labels than the loader's
            loss_labels = _labels_in_losses(running)
            counts.trained_ends += sum(int((labels == self._end_token).sum()) for labels in loss_labels)
            if not loss_labels:  # what the loss was really given is not known
                counts.lost_as_padding = 0
        return EndTokenCounted(
            running.shape.site,
            self._end_token,
            counts.sequences,
            counts.lost_as_padding,
            counts.ends,
            counts.trained_ends,
        )

    def _lost_as_padding(self, tokens: Any, is_trained: Any, is_attended_end: Any) -> int:
        """Count the sequences in which an end token that is also the pad token follows trained text.

        Only the attention mask tells such an end token from padding. A single trained token is a class rather than a
        text, and a special token may end the text in its place.
        """
        if self._end_token is None or self._tokenizer.pad_token_id != self._end_token:
            return 0
        is_text = is_trained & ~np.isin(tokens, self._tokenizer.all_special_ids)
        return int((is_attended_end[:, 2:] & is_text[:, 1:-1] & is_trained[:, :-2]).any(1).sum())

    def lines(self) -> tuple[tuple[str, str], ...]:
        """Return each field's name with a phrase about it."""
        phrases = {name: f"{stats.dtype} {stats.shape}; {stats.describe()}" for name, stats in self._fields.items()}
        counts = self._counts
        if counts.tokens:
            tokens = self._fields["input_ids"]
            phrases["input_ids"] = f"{tokens.dtype} {tokens.shape}; {counts.padding / counts.tokens:.0%} padding"
            del phrases["attention_mask"]
        if counts.labels:
            phrases["labels"] = f"{counts.trained / counts.labels:.0%} trained"
            if self._end_token is not None:
                phrases["labels"] += f"; the end token {counts.trained_ends:,} times in {counts.sequences:,} sequences"
        return tuple(phrases.items())

    def decoded_sample(self) -> str:
        """Return the end of one sample with its trained tokens between « and », or an empty string.

        `gradwatch check` prints it as the run ends. No finding or saved report holds it.
        """
        if not (self._sample and self._tokenizer):
            return ""
        pairs = list(zip(*self._sample))
        runs = groupby(pairs[-_TOKENS_SHOWN:], lambda pair: pair[1])
        texts = ((self._tokenizer.decode([token for token, _ in run]), is_trained) for is_trained, run in runs)
        shown = "".join(f"«{text}»" if is_trained else text for text, is_trained in texts)
        return f"…{shown}" if len(pairs) > _TOKENS_SHOWN else shown


def _labels_in_losses(running: RunningPass) -> list[Any]:
    """Return the labels that the graph's classification losses have kept."""
    kept = (saved_operand(node, "target") for node in running.graph.nodes if type(node).__name__.startswith("NllLoss"))
    return [reading.array(labels) for labels in kept if labels is not None and devices.has_values(labels)]


def _tokenizer_in(objects: list[Any]) -> Any:
    """Return the Transformers tokenizer among these objects and their attributes, or `None` unless there is just
    one."""
    members = [
        member
        for value in objects
        if not isinstance(value, list | tuple | dict)
        for _, member in containers.items_of(value) or ()
    ]
    tokenizers = {
        id(value): value
        for value in (*objects, *members)
        if any(kind.__name__ == "PreTrainedTokenizerBase" for kind in type(value).__mro__)
    }
    return tokenizers.popitem()[1] if len(tokenizers) == 1 else None

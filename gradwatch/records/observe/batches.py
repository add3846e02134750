"""This module keeps a small batch from being read back out of a record. `output.py` calls it before writing.

A *record* is what `gradwatch run --record` writes, for `gradwatch compare` to read. It holds a *sketch* of each input
and output of a module, which begins with 16 signed sums of the elements. For a tensor of 16 elements, that gives them
all away. So the tensors that were passed as the same argument of a module during one update are taken together. If any
of them is small, each is stored with the mean of their sketches. If they are small even together, no sketch is stored.
Unless one of them is large, two short hashes (*digests*) are stored too, which tell equal batches from unequal ones.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradwatch.records.format import DIGESTS, VALUE_WIDTH, ValueKind
from gradwatch.records.secrets import FEWEST_TO_HIDE

_Words = NDArray[np.uint64]


class Fingerprint(NamedTuple):
    """Two hashes of a tensor's rows, one of which depends on their order, are kept in memory to make its digests."""

    ordered: int
    unordered: int
    """This is a sum of the rows' hashes, so those of micro-batches and ranks add up."""
    elements: int
    """This counts the elements without padding and repeated rows, since those would not help to conceal the others."""


class SketchedValue(NamedTuple):
    """One input or output of a module is kept like this until it is written."""

    sketch: NDArray[np.float64]
    shape: tuple[int, ...]
    kind: ValueKind
    """A `graph` value is a float tensor that autograd computed."""
    fingerprint: Fingerprint | None = None
    """This is `None` for a result of autograd, and for a large tensor that is not nearly all padding."""
    form: Literal["own", "summed", "hidden"] = "own"
    """`concealed` sets this to `summed` if it stores the mean of several sketches, and `hidden` if it stores none."""
    digests: tuple[int, int] | None = None


def row_hashes(rows: NDArray[np.float32]) -> _Words:
    """Return a 64-bit hash of each row's values."""
    bits = (rows + np.float32(0)).view(np.uint32).astype(np.uint64)  # the sum turns -0.0 into 0.0
    hashes: _Words = _mixed(bits + (np.arange(1, rows.shape[1] + 1, dtype=np.uint64) << np.uint64(32))).sum(1)
    return hashes


def fingerprint(hashes: _Words, width: int, unpadded: int) -> Fingerprint:
    """Combine the hashes of a tensor's rows, which have `width` elements each.

    `unpadded` counts the elements that are not padding.
    """
    with_positions: _Words = np.add(hashes, np.arange(len(hashes), dtype=np.uint64))
    ordered, unordered = _mixed(with_positions).sum(), _mixed(hashes).sum()
    return Fingerprint(int(ordered), int(unordered), min(unpadded, len(np.unique(hashes)) * width))


def _mixed(words: _Words) -> _Words:
    """Scramble the bits of each word, with the finalizer of SplitMix64."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def concealed(values: Sequence[SketchedValue]) -> list[SketchedValue]:
    """Return what may be stored of the tensors that were the same argument or output of a module in one update.

    The caller leaves out tensors that autograd computed, since those are not the batch itself.
    """
    fingerprints = [value.fingerprint for value in values if value.fingerprint]
    stored = list(values)
    if any(item.elements < FEWEST_TO_HIDE for item in fingerprints):
        distinct = {item.unordered: item.elements for item in fingerprints}
        if len(fingerprints) == len(values) and sum(distinct.values()) < FEWEST_TO_HIDE:
            blank = np.zeros(VALUE_WIDTH)
            stored = [value._replace(sketch=blank, form="hidden") for value in values]
        else:  # each gets an equal share, so that they add up as they did
            with np.errstate(all="ignore"):
                share = np.mean([value.sketch for value in values], 0)
            # The last number of a sketch is the tensor's norm, and norms add up by their squares.
            share[-1] = math.hypot(*(value.sketch[-1] for value in values)) / math.sqrt(len(values))
            stored = [value._replace(sketch=share, form="summed") for value in values]
    if len(fingerprints) < len(values):
        return stored
    # The digest of each micro-batch would let its samples be guessed one at a time, so the first holds their sum.
    ordered = sum(item.ordered * (2 * index + 1) for index, item in enumerate(fingerprints))
    digests = ordered % DIGESTS, sum(item.unordered for item in fingerprints) % DIGESTS
    return [value._replace(digests=(0, 0) if index else digests) for index, value in enumerate(stored)]

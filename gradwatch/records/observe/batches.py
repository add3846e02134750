"""This module keeps a small batch from being read back out of its sketch.

A sketch of 16 elements is those elements. So what one place in a module is given during an update is summed, if any of
it is small. Where all of it together is still small, only two short digests are kept, which tell equal from unequal.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradwatch.records.format import DIGESTS, VALUE_WIDTH
from gradwatch.records.secrets import FEWEST_TO_HIDE

_Words = NDArray[np.uint64]


class Fingerprint(NamedTuple):
    """What is known of a tensor that autograd did not compute, beside its sketch. It stays in memory."""

    ordered: int
    unordered: int
    """This is a sum over the rows, so those of micro-batches and ranks add up."""
    elements: int
    """This holds the elements that hide one another: padding and repeated rows do not."""


class Value(NamedTuple):
    sketch: NDArray[np.float64]
    shape: tuple[int, ...]
    kind: Literal["integer", "float", "graph"]
    fingerprint: Fingerprint | None = None
    """This is `None` for a result of autograd, and for a large tensor with plenty in it."""
    form: Literal["own", "summed", "hidden"] = "own"
    digests: tuple[int, int] | None = None


def row_hashes(rows: NDArray[np.float32]) -> _Words:
    bits = (rows + np.float32(0)).view(np.uint32).astype(np.uint64)  # the sum turns -0.0 into 0.0
    hashes: _Words = _mixed(bits + (np.arange(1, rows.shape[1] + 1, dtype=np.uint64) << np.uint64(32))).sum(1)
    return hashes


def fingerprint(hashes: _Words, width: int, unpadded: int) -> Fingerprint:
    """`hashes` are those of the tensor's rows, each of which has `width` elements."""
    placed: _Words = np.add(hashes, np.arange(len(hashes), dtype=np.uint64))
    ordered, unordered = _mixed(placed).sum(), _mixed(hashes).sum()
    return Fingerprint(int(ordered), int(unordered), min(unpadded, len(np.unique(hashes)) * width))


def _mixed(words: _Words) -> _Words:
    """This is the finalizer of SplitMix64."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def concealed(values: Sequence[Value]) -> list[Value]:
    """Give what may be stored of the tensors that passed one place in one update, none of them a result of autograd."""
    prints = [value.fingerprint for value in values if value.fingerprint]
    stored = list(values)
    if any(found.elements < FEWEST_TO_HIDE for found in prints):
        distinct = {found.unordered: found.elements for found in prints}
        if len(prints) == len(values) and sum(distinct.values()) < FEWEST_TO_HIDE:
            blank = np.zeros(VALUE_WIDTH)
            stored = [value._replace(sketch=blank, form="hidden") for value in values]
        else:  # each gets an equal share, so that they add up as they did
            with np.errstate(all="ignore"):
                share = np.mean([value.sketch for value in values], 0)
            share[-1] = math.hypot(*(value.sketch[-1] for value in values)) / math.sqrt(len(values))
            stored = [value._replace(sketch=share, form="summed") for value in values]
    if len(prints) < len(values):
        return stored
    # The digest of each micro-batch would let its samples be guessed one at a time, so the first holds their sum.
    ordered = sum(found.ordered * (2 * index + 1) for index, found in enumerate(prints))
    digests = ordered % DIGESTS, sum(found.unordered for found in prints) % DIGESTS
    return [value._replace(digests=(0, 0) if index else digests) for index, value in enumerate(stored)]

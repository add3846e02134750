"""This module works out, for `gradwatch compare`, which tensors and which steps of two recorded runs belong together.

Names may differ after a refactor, so tensors are also matched by their values and shapes. Steps may be offset, because
one run may have been resumed from a checkpoint of the other. `compare.py` and `judge.py` call it.

The runs are A (`ours`) and B (`theirs`), and a *row* is a tensor's index in one of them. `weights` and `changes` are
short random projections of a tensor and of its update, whose distances estimate the true ones.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

import numpy as np

from gradwatch.records.format import TensorInfo
from gradwatch.records.runs import RecordedRun, Rows, Tensors, norms

_Key = tuple[str, tuple[int, ...]]
_SAME_WEIGHTS = 1e-6
_NEAR = 0.3
"""Weights are near those of a step if their distance is less than this share of that step's update."""


def pair_up(keys: Sequence[tuple[Sequence[Hashable], Sequence[Hashable]]]) -> dict[int, int]:
    """Pair the items of two lists, and return the index in the second list for each paired index in the first.

    Each entry of `keys` gives one kind of key for all items of both lists, the most telling kind first. A kind pairs
    two items only if no other unpaired item has their key. The last kind pairs what is left in order, as a diff does.
    """
    *unique_keys, (our_last_keys, their_last_keys) = keys
    pairs: dict[int, int] = {}
    left = list(range(len(our_last_keys)))
    right = list(range(len(their_last_keys)))
    for our_keys, their_keys in unique_keys:
        with_key: dict[Hashable, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for side, (items, key_of) in enumerate(((left, our_keys), (right, their_keys))):
            for item in items:
                with_key[key_of[item]][side].append(item)
        pairs |= {ours[0]: theirs[0] for ours, theirs in with_key.values() if len(ours) == len(theirs) == 1}
        taken = set(pairs.values())
        left = [item for item in left if item not in pairs]
        right = [item for item in right if item not in taken]
    our_rest = [our_last_keys[item] for item in left]
    their_rest = [their_last_keys[item] for item in right]
    if our_rest == their_rest:
        return pairs | dict(zip(left, right))
    for our_start, their_start, size in SequenceMatcher(
        None, our_rest, their_rest, autojunk=False
    ).get_matching_blocks():
        pairs |= zip(left[our_start : our_start + size], right[their_start : their_start + size])
    return pairs


def within_model(name: str) -> str:
    """Return a dotted name without the model's variable, and without the parts that DDP and checkpointing add."""
    return ".".join(part for part in name.split(".")[1:] if part not in ("module", "_checkpoint_wrapped_module"))


def _key(info: TensorInfo) -> _Key:
    return info.name, info.shape


def _kind_and_shape(info: TensorInfo) -> Hashable:
    """Return what two tensors must share to be paired at all. Axes of size 1 do not count."""
    return info.kind == "buffer", tuple(size for size in info.shape if size != 1)


class Match(NamedTuple):
    """Row `rows[0][i]` of run A's tensors goes with row `rows[1][i]` of run B's. `unmatched` has the others of each."""

    rows: tuple[Rows, Rows]
    slots: Rows
    """This is a number for each pair, which it keeps from step to step."""
    unmatched: tuple[list[int], list[int]]


class Matcher:
    """Tensors are paired by name and values, then by either, then by order and shape.

    A pair holds for the whole run.
    """

    def __init__(self) -> None:
        self._slots: dict[tuple[_Key, _Key], int] = {}
        self._latest: Match | None = None
        self._latest_infos: tuple[list[TensorInfo], list[TensorInfo]] = [], []

    def match(self, a: Tensors, b: Tensors) -> Match:
        """Pair the tensors of one step, keeping the pairs of earlier steps."""
        if self._latest and self._latest_infos == (a.infos, b.infos):
            return self._latest
        rows_a, rows_b = ({_key(info): row for row, info in enumerate(side.infos)} for side in (a, b))
        earlier_pairs = {
            rows_b[other]: rows_a[first] for first, other in self._slots if first in rows_a and other in rows_b
        }
        pairs = {first: other for other, first in earlier_pairs.items()}
        left, right = _unmatched(a, b, pairs)

        def keys(key: Callable[[Tensors, int], Hashable]) -> tuple[list[Hashable], list[Hashable]]:
            ours, theirs = (
                [(key(side, row), _kind_and_shape(side.infos[row])) for row in rows]
                for side, rows in ((a, left), (b, right))
            )
            return [*ours], [*theirs]

        new_pairs = pair_up(
            [
                keys(lambda side, row: (side.infos[row].name, side.weights[row].tobytes())),
                keys(lambda side, row: (side.weights[row].tobytes(), bool(side.has_grad[row]))),
                keys(lambda side, row: side.infos[row].name),
                keys(lambda side, row: (within_model(side.infos[row].name), bool(side.is_updated[row]))),
                keys(lambda side, row: bool(side.is_updated[row])),
            ]
        )
        pairs = dict(sorted((pairs | {left[first]: right[other] for first, other in new_pairs.items()}).items()))
        slots = [
            self._slots.setdefault((_key(a.infos[i]), _key(b.infos[j])), len(self._slots)) for i, j in pairs.items()
        ]
        rows = np.array(list(pairs), np.intp), np.array(list(pairs.values()), np.intp)
        self._latest_infos = a.infos, b.infos
        self._latest = Match(rows, np.array(slots, np.intp), _unmatched(a, b, pairs))
        return self._latest


def _unmatched(a: Tensors, b: Tensors, pairs: dict[int, int]) -> tuple[list[int], list[int]]:
    return sorted(set(range(len(a.infos))) - set(pairs)), sorted(set(range(len(b.infos))) - set(pairs.values()))


class Start(NamedTuple):
    """`a` and `b` are the index of each run's first step that the other has too. At least one of them is 0."""

    a: int
    b: int
    is_near: bool = False
    """This tells whether the weights there are only close, as when the checkpoint came from a third, equivalent run."""

    @property
    def is_resumed(self) -> bool:
        """Does one run begin in the middle of the other?"""
        return (self.a, self.b) != (0, 0)


class _Shares(NamedTuple):
    """These are the shares of the trained tensors whose weights are equal, and whose weights are at least near."""

    same: float
    near: float


def line_up(a: RecordedRun, b: RecordedRun) -> Start:
    """Find where the runs line up, by looking for each one's first weights among the steps of the other.

    The index may be the length of a run, if the other was resumed from its very end. Where neither's are found, both
    runs start at 0.
    """
    best = _shares_of_equal_weights(Matcher(), a[0].tensors, b[0].tensors)
    start = Start(0, 0)
    if best.same == 1:
        return start
    for whole, resumed in ((a, b), (b, a)):
        matcher = Matcher()
        first = resumed[0].tensors
        for index in range(1, len(whole) + 1):
            tensors = whole[min(index, len(whole) - 1)].tensors
            if index == len(whole):  # the weights after the last update
                tensors.weights += tensors.changes
            shares = _shares_of_equal_weights(matcher, tensors, first)
            if shares > best and (shares.same > best.same or shares.near > 0.5):
                best = shares
                is_near = shares.same < 0.5 < shares.near
                start = Start(index, 0, is_near) if whole is a else Start(0, index, is_near)
            if shares.same == 1:
                return start
    return start


def _shares_of_equal_weights(matcher: Matcher, whole: Tensors, resumed: Tensors) -> _Shares:
    """Compare the first weights of the run that may have been resumed with those of one step of the other."""
    ours, theirs = matcher.match(whole, resumed).rows
    if not (is_trained := resumed.is_updated[theirs]).any():
        return _Shares(0.0, 0.0)
    ours, theirs = ours[is_trained], theirs[is_trained]
    distance = norms(whole.weights[ours] - resumed.weights[theirs])
    is_same = distance <= _SAME_WEIGHTS * norms(whole.weights[ours])
    is_near = is_same | (distance < _NEAR * norms(whole.changes[ours]))
    return _Shares(float(is_same.mean()), float(is_near.mean()))

"""This module stores one quantity, such as a loss, at every step of a run of any length, in bounded memory.

Consecutive values are summed up in *buckets*, each with its lowest, mean and highest value. When there are
`MOST_BUCKETS`, neighbours are joined in pairs. The training curves, which the report plots and the rules about a flat
or diverging loss read, are made of such series.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Sequence

from gradwatch.model.report import Bucket

MOST_BUCKETS = 256
_FIRST = 5
_LATEST = 256


class Series:
    """This holds the buckets of one quantity, and its first and latest values exactly."""

    def __init__(self) -> None:
        self.buckets: list[Bucket] = []
        self.first: list[float] = []
        self.latest: deque[tuple[int, float]] = deque(maxlen=_LATEST)
        """These are the latest values, each with its step."""
        self.size = self.nonfinite = 0
        """`size` counts all the values, and `nonfinite` those that were NaN or infinite."""
        self.nonfinite_from = 0
        """This is the step of the first value that was not finite, or 0 if all were."""
        self._width = 1
        """Each full bucket holds this many values."""

    def extend(self, steps: Sequence[int], values: Sequence[float]) -> None:
        """Append values with their steps. Python code runs for each bucket, and not for each value."""
        self.first += values[: _FIRST - len(self.first)]
        self.latest.extend(zip(steps, values))
        buckets = self.buckets
        start = 0
        while start < len(values):
            if len(buckets) == MOST_BUCKETS and not self.size % self._width:
                buckets[:] = map(Bucket.joined, buckets[::2], buckets[1::2])
                self._width *= 2
            filled = self.size % self._width  # the values in the last bucket, if that is not full
            stop = min(start + self._width - filled, len(values))
            bucket = _bucket(steps[start], steps[stop - 1], values[start:stop])
            if bucket.nonfinite and not self.nonfinite:
                self.nonfinite_from = next(steps[at] for at in range(start, stop) if not math.isfinite(values[at]))
            buckets.append(buckets.pop().joined(bucket) if filled else bucket)
            self.size += bucket.size
            self.nonfinite += bucket.nonfinite
            start = stop

    def last(self, count: int) -> list[float]:
        """Return up to `count` of the latest values, oldest first."""
        return [self.latest[index][1] for index in range(-min(count, len(self.latest)), 0)]

    def mean(self, first: int, last: float = math.inf) -> float:
        """Return the mean of the finite values in the buckets that overlap the steps `first` to `last`, or NaN if there
        are none."""
        return mean_of([bucket for bucket in self.buckets if first <= bucket.last_step and bucket.first_step <= last])

    def between(self, first: int, last: float = math.inf) -> list[Bucket]:
        """Return buckets that cover the steps `first` to `last`, as finely as is known.

        Each of the latest values gets a bucket of its own. The stored buckets before them may overlap the first of
        those.
        """
        known_from = self.latest[0][0] if self.latest else 0
        older = [bucket for bucket in self.buckets if first <= bucket.last_step and bucket.first_step < known_from]
        single = (_bucket(step, step, (value,)) for step, value in self.latest if first <= step <= last)
        return [*(bucket for bucket in older if bucket.first_step <= last), *single]


def mean_of(buckets: Iterable[Bucket]) -> float:
    """Return the mean of the buckets, or NaN where they hold no finite value."""
    parts = [(bucket.mean, bucket.size - bucket.nonfinite) for bucket in buckets if bucket.mean is not None]
    size = sum(count for _, count in parts)
    return sum(mean * (count / size) for mean, count in parts) if parts else math.nan


def _bucket(first: int, last: int, values: Sequence[float]) -> Bucket:
    if not (finite := list(filter(math.isfinite, values))):
        return Bucket(first, last, len(values), None, None, None, len(values))
    low, high = min(finite), max(finite)
    mean = min(max(sum(finite) / len(finite), low), high)  # the sum may round, or overflow
    return Bucket(first, last, len(values), low, mean, high, len(values) - len(finite))

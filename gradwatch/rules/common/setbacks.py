"""Measures whether a write that recurs between steps takes trained weights most of the way back."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gradwatch.model.events import Sample
from gradwatch.model.subjects import Leaf, Site

SHORTEST_PERIOD = 4
_MOST_KEPT = 0.5
_LEAST_COSINE = 0.7
_INTERPOLATION_COSINE = 0.99999


@dataclass
class Setbacks:
    """The writes to one optimizer's weights, followed through a sample of one leaf."""

    leaf: Leaf
    written_at: int = 0
    """The optimizer's count of steps at the latest write."""
    period: int = 0
    start: Sample | None = None
    """Just after the write before the latest."""
    trained: Sample | None = None
    """After the last step before the latest write."""
    is_waiting: bool = False
    """For a sample of what the latest write left."""
    count: int = 0
    misses: int = 0
    first_step: int = 0
    kept: float = 1.0
    """The share of the training's progress that the latest write left."""
    site: Site | None = None

    def written(self, steps: int) -> None:
        if steps != self.written_at + self.period:
            self.trained = None
        self.period, self.written_at, self.is_waiting = steps - self.written_at, steps, True

    def sampled(self, sample: Sample, step: int) -> None:
        """The first pass after a write is about to run."""
        start, trained = self.start, self.trained
        self.start, self.trained, self.is_waiting = sample, None, False
        if start and trained and len(start) == len(trained) == len(sample):
            made, left = math.dist(start, trained), math.dist(start, sample)
            product = sum((a - origin) * (b - origin) for origin, a, b in zip(start, trained, sample))
            # Lookahead and Reptile stop on the straight line back, and a roll-back at its end. An average does neither.
            if 0 < left < _MOST_KEPT * made and _LEAST_COSINE < product / (made * left) < _INTERPOLATION_COSINE:
                self.count, self.kept, self.first_step = self.count + 1, left / made, self.first_step or step
                return
        self.count, self.first_step, self.misses = 0, 0, self.misses + 1

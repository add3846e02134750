"""This module follows the passes that were dropped from some leaves unused, and that others may yet put to use."""

import math
from collections.abc import Callable

from gradwatch.ledger.cohorts import Cohorts
from gradwatch.ledger.facts import Wasted
from gradwatch.ledger.history import ORDERS_PER_PASS
from gradwatch.ledger.records import Pass

_MOST_PASSES = 64


class DroppedPasses:
    def __init__(self, cohorts: Cohorts, judge: Callable[[Wasted], None]) -> None:
        self.passes: dict[Pass, None] = {}
        self._cohorts = cohorts
        self._judge = judge

    def settle(self) -> None:
        """Judge those that no trained leaf holds any more."""
        if self.passes:
            for backward in list(self.passes):
                is_excused = backward.is_used or backward.is_inspected or backward.precedes_unrelated_step
                if is_excused or backward.open <= 0 or len(self.passes) > _MOST_PASSES:
                    del self.passes[backward]
                    if not is_excused and backward.open <= 0 and math.isfinite(backward.loss or 0.0):
                        for cohort in self._cohorts.containing(leaf for drop in backward.drops for leaf in drop.leaves):
                            cohort.history.flag(backward.number * ORDERS_PER_PASS, "lost")
                        self._judge(Wasted(backward))
                    backward.drops = ()

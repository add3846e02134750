"""This module decides whether a backward pass was wasted, after its gradient was cleared from some leaves unused.

That cannot be known at the clear. A generator's loss leaves gradient in the discriminator, which is rightly cleared,
while the generator's own part is still to be applied. So the ledger lists such passes here, and calls `settle` at each
later pass. The `Wasted` facts go to the rule `discarded-grad`.
"""

import math
from collections.abc import Callable

from gradwatch.ledger.cohorts import Cohorts
from gradwatch.ledger.facts import Wasted
from gradwatch.ledger.history import ORDERS_PER_PASS
from gradwatch.ledger.records import Pass

_MOST_PASSES = 64


class DroppedPasses:
    """This holds the passes that were cleared from some leaves, and that other leaves may yet put to use."""

    def __init__(self, cohorts: Cohorts, judge: Callable[[Wasted], None]) -> None:
        self.passes: dict[Pass, None] = {}
        self._cohorts = cohorts
        self._judge = judge

    def settle(self) -> None:
        """Forget the passes that have been used since, and report those that no trained leaf holds any more.

        A pass is also excused if it was inspected, if its loss is not finite, or if the step after it was another
        model's. Beyond `_MOST_PASSES`, the oldest are forgotten undecided.
        """
        for backward in list(self.passes):
            is_excused = backward.is_used or backward.is_inspected or backward.precedes_unrelated_step
            is_gone = backward.holder_count <= 0
            if not (is_excused or is_gone or len(self.passes) > _MOST_PASSES):
                continue
            del self.passes[backward]
            # To skip a batch whose loss is NaN is a guard, and no waste.
            if is_gone and not is_excused and math.isfinite(backward.loss or 0.0):
                for cohort in self._cohorts.containing(leaf for drop in backward.drops for leaf in drop.leaves):
                    cohort.history.flag(backward.number * ORDERS_PER_PASS, "lost")
                self._judge(Wasted(backward))
            backward.drops = ()

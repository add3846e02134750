"""This module decides whether a backward pass was wasted, after its gradient was cleared from some tensors unused.

That cannot be known at the clear. A generator's loss leaves gradient in the discriminator, which is rightly cleared,
while the generator's own part is still to be applied. So the ledger lists such passes here, and `settle` is called at
each later pass and before findings are reported. For a wasted pass it sends `Wasted` to the rule `discarded-grad`, and
marks the pass as lost on the report's timeline.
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

    def __init__(self, cohorts: Cohorts, tell_rules: Callable[[Wasted], None]) -> None:
        self.passes: dict[Pass, None] = {}
        self._cohorts = cohorts
        self._tell_rules = tell_rules

    def settle(self) -> None:
        """Report each listed pass whose gradient no trained tensor holds any more, unless it is excused.

        It is excused if any of its gradient was used, if PyTorch looked at it as a clip does, if the step after it was
        another model's, or if its loss is not finite. Reported and excused passes leave the list. So do the oldest
        beyond `_MOST_PASSES`, undecided.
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
                self._tell_rules(Wasted(backward))
            backward.drops = ()

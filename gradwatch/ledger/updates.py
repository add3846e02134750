"""This module decides when a change of weights begins a new update, and numbers the steps that findings quote.

The ledger calls it for each `optimizer.step()`, and for each update *by hand*, such as `w -= lr * w.grad`. An *owner*
is the optimizer, or `None` for an update by hand. The run has one count of updates, while each *cohort* (a set of
tensors with one history) counts only its own as *steps*. So each of two models that are trained in turn has steps 1, 2,
3.
"""

from __future__ import annotations

from gradwatch.ledger.records import Cohort, Owner, Pass


class UpdateCounter:
    """This counts the updates of a run. An update is all the changes of weights that use the same backward passes.

    Several optimizers that step on one pass make one update, and so do a step and the weights that the program then
    copies by hand. A step that runs its closure several times is one update, however many passes that takes.
    """

    def __init__(self) -> None:
        self.count = 0
        self.owners: set[Owner] = set()
        """These owners have taken part in the current update. `contributions.py` empties the set at each pass."""
        self.is_idle = False
        """This tells whether all those owners found no gradient. `ledger.py` unsets it when one applies some."""
        self.handed_on = 0
        """After this many passes the program last wrote a `.grad` for an optimizer whose tensors no pass reaches."""

    def is_new(self, owner: Owner, cohorts: list[Cohort]) -> bool:
        """Tell whether this owner would begin another update.

        The first owner after a backward pass always does. A later optimizer does if it has stepped already, or if its
        gradient comes from a pass that nothing has applied yet, unless those before it had nothing to apply. A later
        update by hand never does.
        """
        if not self.owners:
            return True
        if owner is None:
            return False
        if owner in self.owners:
            return True
        if self.is_idle:
            return False
        return any(cohort.grad.pending and not cohort.grad.pending[-1].is_applied for cohort in cohorts)

    def add(self, owner: Owner, cohorts: list[Cohort], is_repeat: bool = False) -> int:
        """Count the owner's part in an update of these cohorts, and give the number of that step.

        `is_repeat` is true where one `step()` has run its closure again, which begins no new update. All the cohorts
        get the step number of the one that is furthest on.
        """
        is_same_step = is_repeat and self.count > 0
        # The test of `owners` only saves the call on an ordinary step.
        if not is_same_step and (not self.owners or self.is_new(owner, cohorts)):
            self.owners.clear()
            self.count += 1
            self.is_idle = True
        self.owners.add(owner)
        step = 1
        count = self.count
        for cohort in cohorts:
            # A cohort that has already taken part in this update keeps its number.
            cohort_step = cohort.step if cohort.stepped_in == count else cohort.step + 1
            if cohort_step > step:
                step = cohort_step
        for cohort in cohorts:
            cohort.step, cohort.stepped_in = step, count
        return step

    def add_by_hand(self, cohort: Cohort) -> int:
        """Count a change of the cohort's weights that follows a read of its gradient, and give the number of its step.

        For tensors in no optimizer, it is no update of its own if the gradient has gone to another: an optimizer has
        been handed a gradient since the pass, or an update has run between the read and a later pass. The weights are
        then being copied, as from a server to its workers.
        """
        latest = cohort.latest
        is_handed_on = latest.backward is not None and latest.backward.number <= self.handed_on
        follows_another = not self.owners and latest.read_after_update < self.count
        if cohort.optimizers or not (is_handed_on or follows_another):
            step = self.add(None, [cohort])
            self.is_idle = False
            return step
        cohort.step += 1
        return cohort.step

    def start_by_hand(self, cohort: Cohort, trained_with: list[Cohort]) -> None:
        """Settle a cohort's count before its first update by hand, given the trained cohorts that it joins.

        Until then it has the step of its first pass, which for a generator is that of its critic.
        """
        current = self.count if self.owners else None
        steps_so_far = max((other.step - (other.stepped_in == current) for other in trained_with), default=0)
        if steps_so_far < cohort.step:
            cohort.first_step, cohort.step = steps_so_far + 1, steps_so_far


def step_of(backward: Pass, cohorts: list[Cohort]) -> int:
    """Return the number of the step that a backward pass through several models belongs to.

    It is the next step of the model that its `backward()` line trains, or else of the one that is furthest on.
    """
    return 1 + max(cohort.step for cohort in trained_by_line(backward, cohorts) or cohorts)


def trained_by_line(backward: Pass, cohorts: list[Cohort]) -> list[Cohort]:
    """Return those cohorts that belong to the model which last applied a gradient from the pass's line."""
    update = backward.source.update
    if update is None:
        return []
    if update.owner:
        return [cohort for cohort in cohorts if update.owner in cohort.optimizers]
    return [cohort for cohort in cohorts if cohort.latest.update and cohort.latest.update.backward == update.backward]

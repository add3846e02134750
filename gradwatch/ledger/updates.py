"""What one update is."""

from __future__ import annotations

from gradwatch.ledger.records import Cohort, Owner, Pass


class UpdateCounter:
    """An update is all that is applied on the strength of the same backward passes.

    Several optimizers that step on one pass make one update, and so do a step and the weights that the program then
    copies by hand. A step that runs its closure several times is one update, however many passes that takes.
    """

    def __init__(self) -> None:
        self.count = 0
        self.owners: set[Owner] = set()
        """These owners have taken part in the update since the latest pass."""

    def is_new(self, owner: Owner, cohorts: list[Cohort]) -> bool:
        """Would this owner begin another update? An optimizer does if it steps again, or on a pass of its own."""
        if not self.owners or owner is None:
            return not self.owners
        return owner in self.owners or any(cohort.pending and not cohort.pending[-1].is_applied for cohort in cohorts)

    def add(self, owner: Owner, cohorts: list[Cohort], is_repeat: bool = False) -> int:
        """Count the owner's part in an update of these cohorts, and give the number of that step."""
        if not (is_repeat and self.count) and (not self.owners or self.is_new(owner, cohorts)):
            self.owners.clear()
            self.count += 1
        self.owners.add(owner)
        step, count = 1, self.count
        for cohort in cohorts:
            if (own := cohort.step + (cohort.stepped_in != count)) > step:
                step = own
        for cohort in cohorts:
            cohort.step, cohort.stepped_in = step, count
        return step


def step_of(backward: Pass, cohorts: list[Cohort]) -> int:
    """A pass through several networks belongs to the step of the one that it is for."""
    update = backward.source.update
    own = [cohort for cohort in cohorts if update and update.owner in cohort.optimizers]
    return 1 + max(cohort.step for cohort in own or cohorts)

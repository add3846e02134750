"""This module holds `LedgerView`, the read-only face of the ledger that each rule gets as `self.ledger`.

It deals in *cohorts*, which are sets of leaf tensors with one history. `ledger/__init__.py` defines that and the other
words. The ledger knows no `nn.Module`, so a *model* here is a set of leaves that are trained together.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence

from gradwatch.ledger.curves import Curve
from gradwatch.ledger.ledger import Ledger
from gradwatch.ledger.records import BackwardSite, Cohort, OptimizerRecord, Pass
from gradwatch.ledger.updates import step_of
from gradwatch.model.report import Point
from gradwatch.model.subjects import Leaf, Optimizer, Site


class LedgerView:
    """This class answers questions about the ledger. It gives the ledger's own records, which must not be changed."""

    __slots__ = ("_ledger",)

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    @property
    def backwards(self) -> int:
        """Count the backward passes of the whole run, which is also the number of the latest."""
        return self._ledger.backwards

    @property
    def updates(self) -> int:
        """Count the updates of the whole run, whichever tensors they concern."""
        return self._ledger.updates.count

    @property
    def step(self) -> int:
        """Give the step that the latest pass or update belongs to."""
        return self._ledger.step

    @property
    def clips(self) -> int:
        return self._ledger.clips

    @property
    def latest(self) -> Pass | None:
        """Give the latest backward pass."""
        return self._ledger.latest

    def cohorts(self) -> Iterator[Cohort]:
        """Give the living cohorts, and the latest of the dead."""
        return iter(self._ledger.cohorts)

    def cohort_of(self, leaf: Leaf) -> Cohort | None:
        """Give the leaf's cohort, or `None` once the tensor has been freed."""
        return self._ledger.cohorts.of_leaf.get(leaf)

    def cohorts_of(self, leaves: Iterable[Leaf]) -> list[Cohort]:
        """Give the cohorts that hold any of the leaves."""
        return self._ledger.cohorts.containing(leaves)

    def model_of(self, leaves: Collection[Leaf], sites: Collection[Site] = ()) -> set[Leaf]:
        """Give all that is trained together with these leaves. Without any, give what these backward sites train."""
        if not leaves:
            places = {site.file_line for site in sites}
            return {leaf for source in self.sites() if source.site.file_line in places for leaf in source.trained}
        model, passes = set(leaves), {cohort.latest.backward for cohort in self.cohorts_of(leaves)}
        owners = {owner for cohort in self.cohorts_of(leaves) for owner in cohort.optimizers}
        # Leaves without an optimizer belong with whatever their latest pass reached.
        if not owners:
            model.update(
                leaf for cohort in self.cohorts() if cohort.latest.backward in passes for leaf in cohort.leaves
            )
        return model.union(*(owner.leaves for owner in owners))

    def trained_with(self, leaves: Iterable[Leaf]) -> set[Leaf]:
        """Give the leaves of each optimizer that holds one of these, or that their latest passes reached."""
        owners: set[OptimizerRecord | None] = set()
        for cohort in self.cohorts_of(leaves):
            owners.update(cohort.optimizers, cohort.latest.backward.owners if cohort.latest.backward else ())
        return {leaf for owner in owners if owner for leaf in owner.leaves}

    def model_id(self, leaves: Iterable[Leaf]) -> Leaf | None:
        """Give the leaf that stands for the model of these: their optimizer's first, or `None` if they have none."""
        for leaf in leaves:
            if (cohort := self.cohort_of(leaf)) and cohort.optimizers:
                return next(iter(cohort.optimizers[-1].leaves), leaf)
        return None

    def latest_model_id(self) -> Leaf | None:
        """Give the `model_id` of what the latest pass reached. Of several optimizers, the earliest stands for all."""
        owners = self.latest.owners if self.latest else ()
        firsts = [owner.leaves[0] for owner in owners if owner and owner.leaves]
        return min(firsts, key=lambda leaf: leaf.serial, default=None)

    def step_of_running_pass(self, number: int, leaves: Iterable[Leaf]) -> int | None:
        """Give the step of a pass that has begun and is about to reach these leaves, or `None` for any other pass.

        Until a pass has reached its leaves, `step` may still be that of another model.
        """
        latest, cohorts = self.latest, self.cohorts_of(leaves)
        if latest and latest.number == number and not latest.owners and cohorts:
            return step_of(latest, cohorts)
        return None

    def losses(self) -> Sequence[Curve]:
        """Give the curves of the losses as of the latest review."""
        return self._ledger.curves.losses.kept

    def updates_of(self, loss: Curve) -> Curve | None:
        """Give the curve of gradient norms and learning rates that goes with a curve of losses."""
        return self._ledger.curves.updates_of(loss)

    def sizes_of(self, leaf: Leaf) -> Sequence[Point]:
        """Give the leaf's gradient norms and changes on sampled steps."""
        return self._ledger.parameters.sizes_of(leaf)

    def sites(self) -> Iterator[BackwardSite]:
        """Give the records of the program's `backward()` calls."""
        return iter(self._ledger.sites.values())

    def optimizers(self) -> Iterator[OptimizerRecord]:
        """Give the optimizers that are still alive."""
        return iter(self._ledger.optimizers.values())

    def record_of(self, optimizer: Optimizer) -> OptimizerRecord:
        return self._ledger.optimizers[optimizer]

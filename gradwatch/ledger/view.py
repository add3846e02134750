"""This module holds `LedgerView`, through which each rule reads the ledger, as `self.ledger`.

The ledger is the history of each tensor's backward passes, clears and updates. A *leaf* is a tensor that gets a
`.grad`, and a *cohort* is a set of leaves with one history. The ledger knows no `nn.Module`, so a *model* here is a set
of leaves that are trained together, and a *step* is the number of an update within its model. The *owners* of a pass
are the optimizers of the leaves that it reached, with `None` for leaves in none.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence

from gradwatch.ledger.curves import Curve
from gradwatch.ledger.ledger import Ledger
from gradwatch.ledger.records import BackwardSite, Cohort, HandModel, OptimizerRecord, Pass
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
        """Return the step that the latest pass or update belongs to."""
        return self._ledger.step

    @property
    def clips(self) -> int:
        return self._ledger.clips

    @property
    def latest(self) -> Pass | None:
        """Return the latest backward pass."""
        return self._ledger.latest

    def cohorts(self) -> Iterator[Cohort]:
        """Return the living cohorts, and the latest of the dead."""
        return iter(self._ledger.cohorts)

    def cohort_of(self, leaf: Leaf) -> Cohort | None:
        """Return the leaf's cohort, or `None` once the tensor has been freed."""
        return self._ledger.cohorts.of_leaf.get(leaf)

    def cohorts_of(self, leaves: Iterable[Leaf]) -> list[Cohort]:
        """Return the cohorts that hold any of the leaves."""
        return self._ledger.cohorts.containing(leaves)

    def model_of(self, leaves: Collection[Leaf], sites: Collection[Site] = ()) -> set[Leaf]:
        """Return these leaves together with all those of their optimizers.

        If none is in an optimizer, add the leaves whose latest pass is the same as theirs instead. If `leaves` is
        empty, return what the `backward()` lines `sites` have trained.
        """
        if not leaves:
            lines = {site.file_line for site in sites}
            return {leaf for source in self.sites() if source.site.file_line in lines for leaf in source.trained}
        model = set(leaves)
        passes = {cohort.latest.backward for cohort in self.cohorts_of(leaves)}
        owners = {owner for cohort in self.cohorts_of(leaves) for owner in cohort.optimizers}
        # Leaves without an optimizer belong with whatever their latest pass reached.
        if not owners:
            model.update(
                leaf for cohort in self.cohorts() if cohort.latest.backward in passes for leaf in cohort.leaves
            )
        return model.union(*(owner.leaves for owner in owners))

    def trained_with(self, leaves: Iterable[Leaf]) -> set[Leaf]:
        """Return the leaves of each optimizer that holds one of these, or that their latest passes reached.

        Unlike `model_of`, this joins an encoder and a decoder that have an optimizer each. Of leaves that are in no
        optimizer, it has only those that the program has updated by hand.
        """
        owners: set[OptimizerRecord | None] = set()
        hand_models: set[HandModel] = set()
        for cohort in self.cohorts_of(leaves):
            owners.update(cohort.optimizers, cohort.latest.backward.owners if cohort.latest.backward else ())
            if cohort.hand_model and not cohort.optimizers:
                hand_models.add(cohort.hand_model)
        by_hand = {leaf for model in hand_models for leaf in model.trained}
        return by_hand.union(*(owner.leaves for owner in owners if owner))

    def model_id(self, leaves: Iterable[Leaf]) -> Leaf | None:
        """Return a key for the model of these leaves: the first leaf of their optimizer, or else the first of their
        model to be updated by hand. It is `None` if nothing trains them."""
        by_hand = None
        for leaf in leaves:
            if (cohort := self.cohort_of(leaf)) is None:
                continue
            if cohort.optimizers:
                return next(iter(cohort.optimizers[-1].leaves), leaf)
            if by_hand is None and cohort.hand_model and cohort.hand_model.trained:
                by_hand = cohort.hand_model.trained[0]
        return by_hand

    def count_models(self) -> int:
        """Count the living optimizers, and the living models that no optimizer holds."""
        by_hand = {cohort.hand_model for cohort in self._ledger.cohorts.living if not cohort.optimizers}
        return len(self._ledger.optimizers) + len(by_hand - {None})

    def latest_model_id(self) -> Leaf | None:
        """Return the `model_id` of what the latest pass reached. Of several optimizers, the earliest stands for all."""
        owners = self.latest.owners if self.latest else ()
        firsts = [owner.leaves[0] for owner in owners if owner and owner.leaves]
        return min(firsts, key=lambda leaf: leaf.serial, default=None)

    def step_of_running_pass(self, number: int, leaves: Iterable[Leaf]) -> int | None:
        """Return the step of a pass that has begun and is about to reach these leaves, or `None` for any other pass.

        Until a pass has reached its leaves, `step` may still be that of another model.
        """
        latest, cohorts = self.latest, self.cohorts_of(leaves)
        if latest and latest.number == number and not latest.owners and cohorts:
            return step_of(latest, cohorts)
        return None

    def losses(self) -> Sequence[Curve]:
        """Return the curves of the losses. They are up to date when findings are collected, and may lag in between."""
        return self._ledger.curves.losses.kept

    def updates_of(self, loss: Curve) -> Curve | None:
        """Return the curve of gradient norms and learning rates that goes with a curve of losses."""
        return self._ledger.curves.updates_of(loss)

    def sizes_of(self, leaf: Leaf) -> Sequence[Point]:
        """Return the run's update count, the gradient's norm and the relative change, for each measured update of the
        leaf."""
        return self._ledger.parameters.sizes_of(leaf)

    def sites(self) -> Iterator[BackwardSite]:
        """Return the records of the program's `backward()` calls."""
        return iter(self._ledger.sites.values())

    def optimizers(self) -> Iterator[OptimizerRecord]:
        """Return the optimizers that are still alive."""
        return iter(self._ledger.optimizers.values())

    def record_of(self, optimizer: Optimizer) -> OptimizerRecord:
        return self._ledger.optimizers[optimizer]

"""This module holds the rule `orphaned-param`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from gradwatch.ledger.records import MissingGradStreak, Pass
from gradwatch.model import fixes
from gradwatch.model.labels import counted, summarise
from gradwatch.model.subjects import Leaf
from gradwatch.rules.common.queries import grouped, unclaimed, unmoved
from gradwatch.rules.engine.rule import TENSORS, Draft, Rule, TraceLine


class OrphanedParam(Rule):
    name = "orphaned-param"
    group = "Lost"
    severity = "error"
    summary = """
        The optimizer holds tensors that the model no longer uses: they were replaced, copied or rebuilt since.
    """
    why = """
        An optimizer keeps the tensors that it was given, not the model. A new layer, a deep copy or
        `load_state_dict(assign=True)` puts other tensors in the model. Those get the gradients, and the optimizer
        steps the old ones, which have none.
    """
    setup = """
          x, y = …
        + model[2] = nn.Linear(8, 1)
    """
    mistake = """
        - model[2] = …
          optimizer = …
        + model[2] = nn.Linear(8, 1)
    """
    limits = """
        It needs both halves: tensors in the optimizer that get no gradient, and tensors in no optimizer that do. It
        is shown as provisional after 24 steps.
    """
    evidence = """
        The share of the weights that got no update, and for how many steps.
    """

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        skipped = [(cohort, cohort.streak) for cohort in self.ledger.cohorts() if cohort.streak]
        # These tensors get gradients, but are in no optimizer.
        strays = [stray for stray in unclaimed(self.ledger) if stray.leaf.is_named] if skipped else []
        found = []
        for optimizer, group in grouped(skipped if strays else (), lambda pair: pair[1].optimizer).items():
            streaks = {leaf: streak for cohort, streak in group if not streak.is_by_clear for leaf in cohort.leaves}
            is_all = len(streaks) == len(optimizer.leaves)
            if old := [leaf for leaf in streaks if is_all or leaf.replaced_at or not leaf.is_named]:
                streak, shapes = streaks[old[0]], {leaf.shape for leaf in old}
                own = [stray for stray in strays if optimizer in stray.cohort.passed_over_by]
                if new := [stray for stray in own if stray.leaf.is_parameter or stray.leaf.shape in shapes]:
                    found.append(self._draft(streak, old, [stray.leaf for stray in new], new[0].backward))
        for alike in grouped(found, lambda draft: draft.site.place).values():  # one line can build many optimizers
            first = min(alike, key=lambda draft: draft.first_step)
            everyone = [leaf for draft in alike for leaf in draft.leaves]
            first.leaves, first.count = _latest_of_each_name(everyone), max(draft.count for draft in alike)
            first.related = first.related.union(everyone, *(draft.related for draft in alike))
            if len(first.leaves) == len(everyone):
                first.evidence = unmoved(everyone, self.ledger, first.count)
            else:
                first.evidence = (
                    f"they are replaced again and again, and got no update in {counted(first.count, 'step')}"
                )
            yield first

    def _draft(self, streak: MissingGradStreak, old: list[Leaf], new: list[Leaf], backward: Pass) -> Draft:
        optimizer, replaced = streak.optimizer, next((leaf.replaced_at for leaf in old if leaf.replaced_at), None)
        made = replaced or (new[0].made_at if new[0].is_attribute else None)
        held = [
            leaf.name for leaf in sorted(old, key=lambda leaf: leaf.order) if leaf.is_named and not leaf.replaced_at
        ]
        held = [] if {leaf.name for leaf in new}.intersection(held) else held
        lines = [
            TraceLine(
                "optimizer",
                f"the optimizer is given {summarise(held) if held else 'the old tensors'}",
                optimizer.made_at,
            ),
            TraceLine("replaced" if replaced else "made", "the model gets new tensors", made),
            TraceLine("backward", "they get the gradient", backward.site, streak.first_step),
            TraceLine(
                "update", "the step finds no gradient on its own tensors", optimizer.last_step, streak.first_step
            ),
        ]
        fix: fixes.Fix | None = fixes.RebuildOptimizer(optimizer.made_at, made, is_replacement=bool(replaced))
        advice = f"create {optimizer.label} after the model's last change, from the model that is trained"
        if all(leaf.serial < optimizer.optimizer.made_after for leaf in new):  # so building it later is no cure
            advice, fix = (
                f"run the forward pass through the model that {optimizer.label} holds, or give it {TENSORS}",
                None,
            )
            lines[1] = TraceLine("made", "the tensors that the forward pass uses are made", made)
        elif optimizer.made_at and optimizer.made_at.library:
            advice = "make the model's last change before the trainer builds its optimizer, or build the trainer again"
        return Draft(
            replaced or optimizer.made_at or optimizer.last_step,
            f"the gradients go to {TENSORS}, but {optimizer.label} holds other tensors",
            advice,
            streak.first_step,
            lines,
            dict.fromkeys(new),
            related=set(old),
            count=streak.steps,
            fix=fix,
            least=2,
            patience=24,
        )


def _latest_of_each_name(leaves: Iterable[Leaf]) -> dict[Leaf, None]:
    """A model that is replaced in every round leaves many tensors behind under each name."""
    return dict.fromkeys({leaf.name: leaf for leaf in sorted(leaves, key=lambda leaf: leaf.serial)}.values())

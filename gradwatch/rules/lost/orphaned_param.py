"""This module holds the rule `orphaned-param`: the optimizer steps old tensors, while the model uses new ones.

It needs both halves, for the same optimizer: *old* tensors that it holds and that get no gradient, and *new* ones that
get gradients before its steps and are in no optimizer (`Unclaimed`). One half alone is `missing-grad` or
`unoptimized-param`.

The engine calls `verdicts` each time that it collects findings. A *draft* is a finding in the making. A *cohort* is the
ledger's record of leaf tensors that share one history. Its `streak` is the unbroken series of steps that have found its
`.grad` to be `None`, which `is_by_clear` if a clear took a gradient away. A leaf's `replaced_at` is the line that put
another parameter in its place.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from gradwatch.ledger.records import MissingGradStreak, OptimizerRecord, Pass
from gradwatch.model import fixes
from gradwatch.model.labels import counted, summarise
from gradwatch.model.subjects import Leaf
from gradwatch.rules.common.queries import Unclaimed, grouped, unclaimed, unmoved
from gradwatch.rules.engine.rule import TENSOR_NAMES, Draft, Rule, TraceLine

_MIN_COUNT_AT_END = 2
"""At the end of the run, this many steps that skip the old tensors are enough for a finding."""
_MIN_COUNT_LIVE = 24
"""While the run goes on, the finding waits longer, since the new tensors may yet get an optimizer."""


class OrphanedParam(Rule):
    """This rule pairs, at each review, an optimizer's skipped tensors with those that have taken their place."""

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
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
          x, y = …
        + model[2] = nn.Linear(8, 1)
    """
    wrong_example_diff = """
        - model[2] = …
          optimizer = …
        + model[2] = nn.Linear(8, 1)
    """
    limits = """
        It needs both halves: tensors in the optimizer that get no gradient, and tensors in no optimizer that do. While
        the run goes on, the finding is provisional.
    """
    evidence = """
        The share of the weights that got no update, and for how many steps.
    """

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        """Yield one draft for each line at fault, which may have built many optimizers."""
        skipped: dict[OptimizerRecord, dict[Leaf, MissingGradStreak]] = {}
        for cohort in self.ledger.cohorts():
            if (streak := cohort.streak) and not streak.is_by_clear:
                skipped.setdefault(streak.optimizer, {}).update(dict.fromkeys(cohort.leaves, streak))
        if not skipped:
            return
        unoptimized = [entry for entry in unclaimed(self.ledger, may_have_moved=True) if entry.leaf.is_named]
        if not unoptimized:
            return
        drafts = filter(None, (self._pair(optimizer, streaks, unoptimized) for optimizer, streaks in skipped.items()))
        for alike in grouped(drafts, lambda draft: draft.site.file_line).values():
            yield self._merged(alike)

    def _pair(
        self, optimizer: OptimizerRecord, skipped: dict[Leaf, MissingGradStreak], unoptimized: list[Unclaimed]
    ) -> Draft | None:
        """Return a draft if some of the optimizer's skipped leaves look old, and some unoptimized ones look new."""
        is_all_skipped = len(skipped) == len(optimizer.leaves)
        # A tensor that no variable or module of the program leads to any more has no name.
        old = [leaf for leaf in skipped if is_all_skipped or leaf.replaced_at or not leaf.is_named]
        shapes = {leaf.shape for leaf in old}
        before_its_steps = (entry for entry in unoptimized if optimizer in entry.cohort.passed_over_by)
        new = [entry for entry in before_its_steps if entry.leaf.is_parameter or entry.leaf.shape in shapes]
        if not all(leaf.replaced_at for leaf in old):
            new = [entry for entry in new if not entry.cohort.counts.moves]
        elif not is_all_skipped:  # to be reloaded now and then is no training, but to move at most steps may be
            new = [entry for entry in new if 2 * entry.cohort.counts.moves < entry.cohort.counts.backwards]
        if not old or not new:
            return None
        return self._draft(skipped[old[0]], old, [entry.leaf for entry in new], new[0].backward)

    def _merged(self, drafts: list[Draft]) -> Draft:
        """Join the drafts of one line into the earliest, and give it its evidence."""
        first = min(drafts, key=lambda draft: draft.first_step)
        all_leaves = [leaf for draft in drafts for leaf in draft.leaves]
        first.leaves = _latest_of_each_name(all_leaves)
        first.count = max(draft.count for draft in drafts)
        first.related = first.related.union(all_leaves, *(draft.related for draft in drafts))
        if len(first.leaves) == len(all_leaves):
            first.evidence = unmoved(all_leaves, self.ledger, first.count)
        else:
            first.evidence = f"they are replaced again and again, and got no update in {counted(first.count, 'step')}"
        return first

    def _draft(self, streak: MissingGradStreak, old: list[Leaf], new: list[Leaf], backward: Pass) -> Draft:
        """Describe one optimizer's old tensors and the new ones. Blame the line that replaced them, if that was
        seen."""
        optimizer = streak.optimizer
        replaced = next((leaf.replaced_at for leaf in old if leaf.replaced_at), None)
        made = replaced or (new[0].made_at if new[0].is_attribute else None)
        in_order = sorted(old, key=lambda leaf: leaf.order)
        held = [leaf.name for leaf in in_order if leaf.is_named and not leaf.replaced_at]
        if {leaf.name for leaf in new}.intersection(held):  # such names would not tell the old from the new
            held = []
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
        if all(leaf.serial < optimizer.optimizer.made_after for leaf in new):
            # The tensors in use are older than the optimizer, so to build that later would be no cure.
            advice = f"run the forward pass through the model that {optimizer.label} holds, or give it {TENSOR_NAMES}"
            fix = None
            lines[1] = TraceLine("made", "the tensors that the forward pass uses are made", made)
        elif optimizer.made_at and optimizer.made_at.library:
            advice = "make the model's last change before the trainer builds its optimizer, or build the trainer again"
        return Draft(
            replaced or optimizer.made_at or optimizer.last_step,
            f"the gradients go to {TENSOR_NAMES}, but {optimizer.label} holds other tensors",
            advice,
            streak.first_step,
            lines,
            dict.fromkeys(new),
            related=set(old),
            count=streak.steps,
            fix=fix,
            min_count_to_report_at_end=_MIN_COUNT_AT_END,
            min_count_to_report_live=_MIN_COUNT_LIVE,
        )


def _latest_of_each_name(leaves: Iterable[Leaf]) -> dict[Leaf, None]:
    """Keep only the newest leaf of each name, since a model that is replaced in every round leaves many behind."""
    return dict.fromkeys({leaf.name: leaf for leaf in sorted(leaves, key=lambda leaf: leaf.serial)}.values())

"""This module holds the rule `dropped-samples`: `drop_last=True` leaves rows out of an evaluation, or empties a loader.

It runs with the experiments, as in `gradwatch check`. A data set with no rows gets a note. Each `LoaderPass` describes
one iteration over a `DataLoader`, and whether its batches were trained on or evaluated. `rules/engine/runner.py` calls
`verdicts` at each review. A *draft* is a finding in the making; see `rules/engine/rule.py`.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradwatch.experiments.loader_events import LoaderPass
from gradwatch.experiments.overlap import overlap, training_for
from gradwatch.experiments.rules.loaders import WITH_EVALUATION, LoaderRule, as_note, draft_for, one_for_each_line
from gradwatch.rules.engine.rule import Draft


class DroppedSamples(LoaderRule):
    """This rule judges, at each review, the iterations over loaders that have run to their end."""

    name = "dropped-samples"
    group = "Data"
    severity = "warning"
    summary = """
        A loader drops rows of an evaluation, or every row that it has.
    """
    why = """
        `drop_last=True` is harmless in training, and is often copied to the other loaders. There it leaves the last
        rows out of every score, so the score depends on the batch size. With fewer rows than one batch, the loop
        never runs.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = WITH_EVALUATION
    wrong_example_diff = """
        -     errors = …
        +     errors = [model(x) - y for x, y in DataLoader(Subset(data, range(70, 100)), 16, drop_last=True)]
    """
    limits = """
        It is one of the [experiments](check.md), and does not see evaluations of a compiled model. A loader of the
        training set may drop rows. It is a note unless the evaluation is in order, has labels and only predicts.
    """
    evidence = """
        How many rows are dropped.
    """

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        return one_for_each_line(self._drafts())

    def _drafts(self) -> Iterator[Draft]:
        """Give a draft for each iteration that had no batch, and for each evaluation that dropped rows."""
        training_sets = {seen.source for seen in self.passes if seen.trains}
        lines_with_batches = {seen.site.file_line for seen in self.passes if seen.count}
        for seen in self.passes:
            if not seen.has_ended or seen.drawn is None or not seen.batch_size:
                continue
            dropped = seen.drawn % seen.batch_size if seen.drops_last else 0
            evidence = f"`drop_last=True` drops {dropped:,} of {seen.drawn:,} rows, with batches of {seen.batch_size:,}"
            if not seen.count and dropped:
                advice = "set `drop_last=False`, or make the batches smaller"
                draft = draft_for(seen, "the loader has no batch", advice, evidence)
                yield as_note(draft, "this pass may be skipped") if seen.site.file_line in lines_with_batches else draft
            elif not seen.count and not seen.drawn:
                advice = "check its path and its filters"
                draft = draft_for(seen, "the loader's data set is empty", advice, "it has 0 rows")
                draft.severity = "note"
                yield draft
            elif dropped and seen.is_evaluation and seen.source not in training_sets and self._matters(seen):
                message = f"the evaluation leaves out {dropped:,} of its {seen.drawn:,} rows"
                draft = draft_for(seen, message, "set `drop_last=False` for this loader", evidence)
                is_score = seen.only_predicts and seen.fields > 1 and seen.is_shuffled is False
                yield draft if is_score else as_note(draft, "a sample of the rows is enough")

    def _matters(self, seen: LoaderPass) -> bool:
        """Tell whether an evaluation is mostly of held-out rows, and no other takes those that it drops."""
        found = overlap(seen, training_for(seen, self.passes))
        return (not found or 2 * found.shared < found.size) and not self._is_made_up_for(seen)

    def _is_made_up_for(self, seen: LoaderPass) -> bool:
        """Tell whether another evaluation takes the rows that this one drops."""
        dropped = (seen.members or frozenset()) - {row.sample for row in seen.rows}
        others = (other for other in self.passes if other.is_evaluation and not other.drops_last)
        return bool(dropped) and any(dropped <= (other.members or frozenset()) for other in others)

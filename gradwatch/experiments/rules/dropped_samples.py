"""This module holds the rule `dropped-samples`: `drop_last=True` leaves rows out of an evaluation, or empties a loader.

It runs with the experiments, as in `gradwatch check`. A data set with no rows gets a note. The engine calls `verdicts`
at each *review*, when it collects the *drafts*, or findings in the making.

Each `LoaderPass` in `self.passes` describes one iteration over a `DataLoader`. `drawn` counts the samples that its
sampler yields, `count` its batches so far, and `fields` the tensors in a batch. `source` is equal for passes over the
same samples.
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
        """Yield a draft for each iteration that had no batch, and for each evaluation that dropped rows."""
        training_sets = {loader_pass.source for loader_pass in self.passes if loader_pass.trains}
        lines_with_batches = {loader_pass.site.file_line for loader_pass in self.passes if loader_pass.count}
        for loader_pass in self.passes:
            if not loader_pass.has_ended or loader_pass.drawn is None or not loader_pass.batch_size:
                continue
            dropped = loader_pass.drawn % loader_pass.batch_size if loader_pass.drops_last else 0
            evidence = (
                f"`drop_last=True` drops {dropped:,} of {loader_pass.drawn:,} rows, "
                f"with batches of {loader_pass.batch_size:,}"
            )
            evaluates_other_data = loader_pass.is_evaluation and loader_pass.source not in training_sets
            if not loader_pass.count and dropped:
                advice = "set `drop_last=False`, or make the batches smaller"
                draft = draft_for(loader_pass, "the loader has no batch", advice, evidence)
                yield (
                    as_note(draft, "this pass may be skipped")
                    if loader_pass.site.file_line in lines_with_batches
                    else draft
                )
            elif not loader_pass.count and not loader_pass.drawn:
                advice = "check its path and its filters"
                draft = draft_for(loader_pass, "the loader's data set is empty", advice, "it has 0 rows")
                draft.severity = "note"
                yield draft
            elif dropped and evaluates_other_data and self._matters(loader_pass):
                message = f"the evaluation leaves out {dropped:,} of its {loader_pass.drawn:,} rows"
                draft = draft_for(loader_pass, message, "set `drop_last=False` for this loader", evidence)
                # A real score has labels beside its inputs, and goes through the rows in order.
                is_score = loader_pass.only_predicts and loader_pass.fields > 1 and loader_pass.is_shuffled is False
                yield draft if is_score else as_note(draft, "a sample of the rows is enough")

    def _matters(self, loader_pass: LoaderPass) -> bool:
        """Return whether an evaluation is mostly of held-out rows, and no other takes those that it drops."""
        shared_rows = overlap(loader_pass, training_for(loader_pass, self.passes))
        return (not shared_rows or 2 * shared_rows.shared < shared_rows.size) and not self._is_made_up_for(loader_pass)

    def _is_made_up_for(self, loader_pass: LoaderPass) -> bool:
        """Return whether another evaluation takes the rows that this one drops."""
        dropped = (loader_pass.members or frozenset()) - {row.sample for row in loader_pass.rows}
        others = (other for other in self.passes if other.is_evaluation and not other.drops_last)
        return bool(dropped) and any(dropped <= (other.members or frozenset()) for other in others)

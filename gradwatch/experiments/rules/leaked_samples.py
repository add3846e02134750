"""This module holds the rule `leaked-samples`: an evaluation mixes held-out rows with rows that were trained on.

It runs with the experiments, as in `gradwatch check`. A run that only ever scores its training set gets a note.
`experiments/overlap.py` counts the rows that an evaluation shares with its model's training. The engine calls
`verdicts` at each *review*, when it collects the *drafts*, or findings in the making.

Each `LoaderPass` in `self.passes` describes one iteration over a `DataLoader`. `trains` and `evaluates` hold the
optimizers whose models it trained or evaluated, and `source` is equal for passes over the same samples. It `is_fixed`
if its data set only indexes tensors. A row's `digest` is a hash of its values.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradwatch.experiments.loader_events import LoaderPass
from gradwatch.experiments.overlap import Overlap, overlap, training_for
from gradwatch.experiments.rules.loaders import WITH_EVALUATION, LoaderRule, as_note, draft_for, one_for_each_line
from gradwatch.ledger.view import LedgerView
from gradwatch.rules.engine.rule import PROVISIONAL_AFTER, Draft, Outbox, TraceLine

_LEAST_LEAKED_SHARE = 0.05
_FEWEST_LEAKED = 3
"""At least this share of an evaluation's rows, and this many, must be training rows."""


class LeakedSamples(LoaderRule):
    """This rule compares each finished evaluation with the training of the model that it scores."""

    name = "leaked-samples"
    group = "Data"
    severity = "warning"
    summary = """
        An evaluation scores rows that this model was trained on, beside rows that it was not.
    """
    why = """
        A split that is made twice, with another seed or another order, puts training rows into the test set. The score
        is then too good, and nothing else shows it.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = WITH_EVALUATION
    wrong_example_diff = """
        -     errors = …
        +     errors = [model(x) - y for x, y in DataLoader(Subset(data, range(50, 100)), 16)]
    """
    limits = """
        It is one of the [experiments](check.md). Loaders over different data sets are compared only if their rows
        are distinct and not augmented. Cross-validation gets no warning, nor does an evaluation of the whole training
        set. It is a note if the model is also scored on held-out rows alone. A mixture that is meant, as in a test of
        membership, can get the warning.
    """
    evidence = """
        How many of the evaluation's rows are in the training set.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._overlaps: dict[LoaderPass, Overlap | None] = {}
        """This holds the result for each finished evaluation, or `None` where its rows could not be compared."""

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        """Report the mixed evaluations, and note a whole run that only ever scores its training set."""
        evaluations = [loader_pass for loader_pass in self.passes if loader_pass.is_evaluation]
        for evaluation in evaluations:
            if evaluation.has_ended and evaluation not in self._overlaps:
                self._overlaps[evaluation] = overlap(evaluation, training_for(evaluation, self.passes))
        compared = [(evaluation, counts) for evaluation, counts in self._overlaps.items() if counts]
        yield from one_for_each_line(
            self._leak(evaluation, counts) for evaluation, counts in compared if _is_mixed(counts)
        )
        is_all_training = len(compared) == len(evaluations) and all(
            counts.shared == counts.size for _, counts in compared
        )
        if compared and is_all_training and not is_cut_short:
            evaluation, counts = compared[0]
            advice = "nothing, if the score is meant to show the fit; otherwise hold some rows back"
            draft = draft_for(
                evaluation, "only the training set is ever scored", advice, f"all {counts.size:,} rows are of it"
            )
            draft.severity = "note"
            draft.min_count_to_report_live = PROVISIONAL_AFTER
            yield draft

    def _leak(self, evaluation: LoaderPass, counts: Overlap) -> Draft:
        """Describe a mixed evaluation. It is a note where something in the run suggests that it does no harm."""
        message = f"{counts.shared:,} of the evaluation's {counts.size:,} rows are in the training set"
        how = "have the same index in the same data set" if counts.is_by_index else "equal a row that was trained on"
        advice = "split the data once, remove duplicates first, and build both loaders from that split"
        draft = draft_for(evaluation, message, advice, f"they {how}; at least {counts.held_out:,} others do not")
        training = training_for(evaluation, self.passes)
        draft.lines.insert(0, TraceLine("loader", "they are trained on here", training[0].site))
        training_sets = {other.source for other in self.passes if other.trains & evaluation.evaluates}
        if len(training_sets) > 1:
            return as_note(draft, condition="the model was reset in between, or its stages may share rows")
        has_clean_evaluation = any(
            other.evaluates & evaluation.evaluates and (other_counts is None or other_counts.shared == 0)
            for other, other_counts in self._overlaps.items()
        )
        if has_clean_evaluation:
            return as_note(draft, condition="only the evaluation on held-out rows is reported")
        rows = {row.digest for row in evaluation.rows}
        if not evaluation.is_fixed and rows.isdisjoint(row.digest for other in training for row in other.rows):
            return as_note(draft, condition="the data set gives other samples for these indices now")
        # A batch of only one tensor has no labels to score against.
        return draft if evaluation.fields > 1 else as_note(draft, condition="this pass makes no score")


def _is_mixed(counts: Overlap) -> bool:
    """Return whether an evaluation has held-out rows and enough training rows, but not the whole training set."""
    is_sizeable = counts.shared >= max(_FEWEST_LEAKED, _LEAST_LEAKED_SHARE * counts.size)
    return is_sizeable and counts.held_out > 0 and not counts.covers_training

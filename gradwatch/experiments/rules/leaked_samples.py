"""This module holds the rule `leaked-samples`: an evaluation mixes held-out rows with rows that the model was trained
on.

It runs in `gradwatch check`. Each `LoaderPass` describes one iteration over a `DataLoader`, and
`experiments/overlap.py` counts the rows that an evaluation shares with its model's training. `rules/engine/runner.py`
calls `verdicts` at each review. A *draft* is a finding in the making; see `rules/engine/rule.py`.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradwatch.experiments.loader_events import LoaderPass
from gradwatch.experiments.overlap import Overlap, overlap, training_for
from gradwatch.experiments.rules.loaders import WITH_EVALUATION, LoaderRule, as_note, draft_for, one_for_each_line
from gradwatch.ledger.view import LedgerView
from gradwatch.rules.engine.rule import PATIENCE, Draft, Outbox, TraceLine

_LEAST_LEAKED, _FEWEST_LEAKED = 0.05, 3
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
    setup = WITH_EVALUATION
    mistake = """
        -     errors = …
        +     errors = [model(x) - y for x, y in DataLoader(Subset(data, range(50, 100)), 16)]
    """
    limits = """
        It runs only in [`check`](check.md). Loaders over different data sets are compared only if their rows are
        distinct and not augmented. Folds are silent, and so is an evaluation of the whole training set. It is a note if
        the model is also scored on held-out rows alone. A mixture that is meant, as in a test of membership, can get
        the warning.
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
        evaluations = [seen for seen in self.passes if seen.is_evaluation]
        for seen in evaluations:
            if seen.has_ended and seen not in self._overlaps:
                self._overlaps[seen] = overlap(seen, training_for(seen, self.passes))
        found = [(seen, shared) for seen, shared in self._overlaps.items() if shared]
        yield from one_for_each_line(self._leak(seen, shared) for seen, shared in found if _is_mixed(shared))
        is_all_training = len(found) == len(evaluations) and all(shared.shared == shared.size for _, shared in found)
        if found and is_all_training and not is_cut_short:
            seen, shared = found[0]
            advice = "nothing, if the score is meant to show the fit; otherwise hold some rows back"
            draft = draft_for(
                seen, "only the training set is ever scored", advice, f"all {shared.size:,} rows are of it"
            )
            draft.severity, draft.patience = "note", PATIENCE
            yield draft

    def _leak(self, seen: LoaderPass, found: Overlap) -> Draft:
        """Describe a mixed evaluation. It is a note where something in the run suggests that it does no harm."""
        message = f"{found.shared:,} of the evaluation's {found.size:,} rows are in the training set"
        how = "have the same index in the same data set" if found.is_by_index else "equal a row that was trained on"
        advice = "split the data once, remove duplicates first, and build both loaders from that split"
        draft = draft_for(seen, message, advice, f"they {how}; at least {found.held_out:,} others do not")
        training = training_for(seen, self.passes)
        draft.lines.insert(0, TraceLine("loader", "they are trained on here", training[0].site))
        if len({other.source for other in self.passes if other.trains & seen.evaluates}) > 1:
            return as_note(draft, "the model was reset in between, or its stages may share rows")
        if any(
            other.evaluates & seen.evaluates and not (shared and shared.shared)
            for other, shared in self._overlaps.items()
        ):
            return as_note(draft, "only the evaluation on held-out rows is reported")
        rows = {row.digest for row in seen.rows}
        if not seen.is_fixed and rows.isdisjoint(row.digest for other in training for row in other.rows):
            return as_note(draft, "the data set gives other samples for these indices now")
        return draft if seen.fields > 1 else as_note(draft, "this pass makes no score")


def _is_mixed(found: Overlap) -> bool:
    """Tell whether an evaluation has a fair number of training rows, though not all of them, and also held-out rows."""
    is_sizeable = found.shared >= max(_FEWEST_LEAKED, _LEAST_LEAKED * found.size)
    return is_sizeable and found.held_out > 0 and not found.covers_training

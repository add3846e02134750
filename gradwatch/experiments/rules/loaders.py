"""This module holds what the three rules about `DataLoader`s share: their base class, example and drafts.

They are `dropped-samples`, `leaked-samples` and `repeated-samples`. Each judges `LoaderPass` records, which describe
one iteration over a loader, such as an epoch or an evaluation. A *draft* is a finding in the making.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradwatch.experiments.loader_events import LoaderPass
from gradwatch.ledger.view import LedgerView
from gradwatch.rules.engine.rule import Draft, Outbox, Rule, TraceLine, on

WITH_EVALUATION = """
      from torch import nn
    + from torch.utils.data import DataLoader, Subset, TensorDataset
    - x, y = …
    + data = TensorDataset(torch.randn(100, 4), torch.randn(100, 1))
    - for step in range(5):
    + for x, y in DataLoader(Subset(data, range(70)), 16, shuffle=True):
          optimizer.step()
    + with torch.no_grad():
    +     errors = [model(x) - y for x, y in DataLoader(Subset(data, range(70, 100)), 16)]
"""
"""As a rule's `right_example_diff`, this makes the shared program train on one part of a data set, and evaluate on the
rest."""


class LoaderRule(Rule):
    """This base class collects the iterations over loaders, for a rule to judge in its `verdicts`."""

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self.passes: list[LoaderPass] = []
        """Each is sent as its iteration begins, and the observer goes on filling it in."""

    @on(LoaderPass)
    def began(self, loader_pass: LoaderPass) -> None:
        self.passes.append(loader_pass)


def draft_for(loader_pass: LoaderPass, message: str, advice: str, evidence: str) -> Draft:
    """Make a draft that blames the line which iterates over the loader."""
    step = max(loader_pass.began.step if loader_pass.is_evaluation else loader_pass.began.next_step, 1)
    lines = [TraceLine("loader", "the batches are fetched here", loader_pass.site)]
    return Draft(loader_pass.site, message, advice, step, lines, count=1, evidence=evidence)


def as_note(draft: Draft, condition: str) -> Draft:
    """Lower the draft to a note, whose advice says that nothing need be done if `condition` holds."""
    draft.severity = "note"
    draft.help = f"nothing, if {condition}; otherwise {draft.help}"
    return draft


def one_for_each_line(drafts: Iterator[Draft]) -> Iterator[Draft]:
    """Keep the first draft of each line and severity, and count the later ones, as of further epochs, in it."""
    first: dict[object, Draft] = {}
    for draft in drafts:
        key = draft.site.file_line, draft.severity
        if key in first:
            first[key].count += 1
        else:
            first[key] = draft
    return iter(first.values())

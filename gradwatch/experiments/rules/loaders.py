"""This module holds the example and the drafts that the rules about loaders share."""

from __future__ import annotations

from collections.abc import Iterator

from gradwatch.experiments.loader_events import LoaderPass
from gradwatch.rules.engine.rule import Draft, TraceLine

SPLIT_PROGRAM = """
    import torch
    from torch.utils.data import DataLoader, Subset, TensorDataset

    data = TensorDataset(torch.randn(100, 4), torch.randn(100, 1))
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in DataLoader(Subset(data, range(70)), 16, shuffle=True):
        optimizer.zero_grad()
        (model(x) - y).square().mean().backward()
        optimizer.step()
    with torch.no_grad():
        errors = [model(x) - y for x, y in DataLoader(Subset(data, range(70, 100)), 16)]
"""


def draft_for(seen: LoaderPass, message: str, advice: str, evidence: str) -> Draft:
    step = max(seen.began.step if seen.is_evaluation else seen.began.next_step, 1)
    lines = [TraceLine("loader", "the batches are fetched here", seen.site)]
    return Draft(seen.site, message, advice, step, lines, count=1, evidence=evidence)


def as_note(draft: Draft, condition: str) -> Draft:
    draft.severity, draft.help = "note", f"nothing, if {condition}; otherwise {draft.help}"
    return draft


def one_for_each_line(drafts: Iterator[Draft]) -> Iterator[Draft]:
    first: dict[object, Draft] = {}
    for draft in drafts:
        if first.setdefault((draft.site.place, draft.severity), draft) is not draft:
            first[draft.site.place, draft.severity].count += 1
    return iter(first.values())

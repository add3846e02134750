"""This module holds the rule `repeated-samples`: a loader's workers, or a job's ranks, all yield the same samples.

It runs with the experiments, as in `gradwatch check`. Each `LoaderPass` describes one iteration over a `DataLoader`,
with a `digest`, or hash, of each row of its first batches. Workers are compared here. A rank cannot see the others, so
each makes a finding with a hash of its first batches and losses. When the ranks' reports are merged, it is kept only if
they all agree in that. The engine calls `verdicts` at each *review*, when it collects the *drafts*, or findings in the
making.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations

from gradwatch.experiments.loader_events import LoaderPass
from gradwatch.experiments.rules.loaders import LoaderRule, as_note, draft_for, one_for_each_line
from gradwatch.model.values import Value
from gradwatch.rules.engine.rule import Draft

FIRST_BATCHES = "first batches"
"""A draft with a value of this name holds only if every rank has the same value."""
_FEWEST_ROWS = 16
"""Each worker must have yielded this many distinct rows."""
_NEARLY_ALL = 0.95
_COMPARED_BATCHES = 4


class RepeatedSamples(LoaderRule):
    """This rule judges, at each review, the iterations whose batches were trained on or evaluated."""

    name = "repeated-samples"
    group = "Data"
    severity = "warning"
    summary = """
        The workers of a loader, or the ranks of a job, yield the same samples as one another.
    """
    why = """
        Each worker gets its own copy of an `IterableDataset`, and each rank its own loader. Unless they split the data
        between them, they all give the same samples. An epoch then repeats its rows, and more ranks make a larger batch
        of copies.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
          from torch import nn
        + from torch.utils.data import DataLoader, IterableDataset, get_worker_info
        +
        + class Stream(IterableDataset):
        +     rows = list(zip(torch.randn(64, 4, device="cpu"), torch.randn(64, 1, device="cpu")))
        +     def __iter__(self):
        +         return iter(self.rows[get_worker_info().id :: 2])
        - x, y = …
        + model.cpu()
        - for step in …
        + for x, y in DataLoader(Stream(), 8, num_workers=2, multiprocessing_context="fork"):
    """
    wrong_example_diff = """
        -         return …
        +         return iter(self.rows)
    """
    limits = """
        It is one of the [experiments](check.md). Ranks are compared under `DistributedDataParallel`, in their merged
        report, where their losses must be equal too. Workers that yield bare numbers get a note. Sampling with
        replacement, batches that hold the whole data set, and tensor parallelism are silent.
    """
    evidence = """
        Which batches or rows are the same.
    """

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        used = [loader_pass for loader_pass in self.passes if loader_pass.trains or loader_pass.evaluates]
        yield from one_for_each_line(filter(None, map(_between_workers, used)))
        replicated = next(
            (loader_pass for loader_pass in used if loader_pass.is_replicated and loader_pass.trains), None
        )
        if replicated and (draft := _between_ranks(replicated)):
            yield draft


def _digests(loader_pass: LoaderPass) -> list[tuple[int, ...]]:
    """Return the hashes of the rows of each batch."""
    return [tuple(row.digest for row in batch) for batch in loader_pass.batches]


def _between_ranks(loader_pass: LoaderPass) -> Draft | None:
    """Return this rank's draft, unless it has had too few batches, or they repeat as batches of the whole data set
    do."""
    first = _digests(loader_pass)[:_COMPARED_BATCHES]
    if len({frozenset(batch) for batch in first}) < _COMPARED_BATCHES:
        return None
    advice = "give the loader a `DistributedSampler`, or have each rank take its own part of the data"
    evidence = f"their first {_COMPARED_BATCHES} batches are equal, and so are their first losses"
    draft = draft_for(loader_pass, "all the ranks train on the same samples", advice, evidence)
    draft.values.append(Value(FIRST_BATCHES, f"{hash((*first, *map(tuple, loader_pass.losses))) % 2**64:016x}"))
    return draft


def _between_workers(loader_pass: LoaderPass) -> Draft | None:
    """Return a draft if the workers yield the same rows, in step or over a whole epoch. They take turns at
    the batches.
    """
    batches = _digests(loader_pass)
    if loader_pass.workers < 2 or len(batches) < 2 * loader_pass.workers:
        return None
    batches_by_worker = [batches[worker :: loader_pass.workers] for worker in range(loader_pass.workers)]
    rows = [[digest for batch in own for digest in batch] for own in batches_by_worker]
    samples = [row.sample for row in loader_pass.rows if row.sample]
    # Rows that repeat within one worker, or indices that a sampler draws twice, would match by chance.
    is_varied = all(len(set(own)) >= max(_NEARLY_ALL * len(own), _FEWEST_ROWS) for own in rows)
    if not is_varied or len(set(samples)) < len(samples):
        return None
    is_in_step = all(len(set(round_)) == 1 for round_ in zip(*batches_by_worker))
    is_same = all(len(set(a) & set(b)) >= _NEARLY_ALL * max(len(a), len(b)) for a, b in combinations(rows, 2))
    if not (is_in_step or (is_same and loader_pass.has_ended and loader_pass.is_whole)):
        return None
    advice = "split the data set by `get_worker_info()`, and give each worker a generator with its own seed"
    evidence = f"of {sum(map(len, rows)):,} rows, {len(set().union(*rows)):,} are distinct"
    draft = draft_for(
        loader_pass, f"the loader's {loader_pass.workers} workers yield the same samples", advice, evidence
    )
    is_one_number_per_row = loader_pass.width <= 1
    return as_note(draft, "these numbers only count the steps") if is_one_number_per_row else draft

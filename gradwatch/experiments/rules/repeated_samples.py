"""This module holds the rule `repeated-samples`: a loader's workers, or a job's ranks, all yield the same samples.

It runs with the experiments, as in `gradwatch check`. Each `LoaderPass` describes one iteration over a `DataLoader`,
with a hash of each row. Workers are compared here. A rank cannot see the others, so each drafts a finding with a hash
of its first batches, which is kept only if all the ranks' reports agree in it. `rules/engine/runner.py` calls
`verdicts` at each review. A *draft* is a finding in the making; see `rules/engine/rule.py`.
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
_FEWEST_ROWS, _NEARLY_ALL, _COMPARED_BATCHES = 16, 0.95, 4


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
        used = [seen for seen in self.passes if seen.trains or seen.evaluates]
        yield from one_for_each_line(filter(None, map(_between_workers, used)))
        replicated = next((seen for seen in used if seen.is_replicated and seen.trains), None)
        if replicated and (draft := _between_ranks(replicated)):
            yield draft


def _digests(seen: LoaderPass) -> list[tuple[int, ...]]:
    """Give the hashes of the rows of each batch."""
    return [tuple(row.digest for row in batch) for batch in seen.batches]


def _between_ranks(seen: LoaderPass) -> Draft | None:
    """Give this rank's draft, unless it has had too few batches, or they repeat as batches of the whole data set do."""
    first = _digests(seen)[:_COMPARED_BATCHES]
    if len({frozenset(batch) for batch in first}) < _COMPARED_BATCHES:
        return None
    advice = "give the loader a `DistributedSampler`, or have each rank take its own part of the data"
    evidence = f"their first {_COMPARED_BATCHES} batches are equal, and so are their first losses"
    draft = draft_for(seen, "all the ranks train on the same samples", advice, evidence)
    draft.values.append(Value(FIRST_BATCHES, f"{hash((*first, *map(tuple, seen.losses))) % 2**64:016x}"))
    return draft


def _between_workers(seen: LoaderPass) -> Draft | None:
    """Give a draft if the workers yield the same rows, in step or over a whole epoch. They take turns at
    the batches.
    """
    if seen.workers < 2 or len(batches := _digests(seen)) < 2 * seen.workers:
        return None
    turns = [batches[worker :: seen.workers] for worker in range(seen.workers)]
    rows = [[digest for batch in turn for digest in batch] for turn in turns]
    samples = [row.sample for row in seen.rows if row.sample]
    # Rows that repeat within one worker, or indices that a sampler draws twice, would match by chance.
    is_varied = all(len(set(own)) >= max(_NEARLY_ALL * len(own), _FEWEST_ROWS) for own in rows)
    if not is_varied or len(set(samples)) < len(samples):
        return None
    is_in_step = all(len(set(round_)) == 1 for round_ in zip(*turns))
    is_same = all(len(set(a) & set(b)) >= _NEARLY_ALL * max(len(a), len(b)) for a, b in combinations(rows, 2))
    if not (is_in_step or (is_same and seen.has_ended and seen.is_whole)):
        return None
    advice = "split the data set by `get_worker_info()`, and give each worker a generator with its own seed"
    evidence = f"of {sum(map(len, rows)):,} rows, {len(set().union(*rows)):,} are distinct"
    draft = draft_for(seen, f"the loader's {seen.workers} workers yield the same samples", advice, evidence)
    return draft if seen.width > 1 else as_note(draft, "these numbers only count the steps")

"""This module holds the rules `dropped-samples`, `leaked-samples` and `repeated-samples`, which judge the passes over
loaders."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations

from gradwatch.experiments.loader_events import LoaderPass
from gradwatch.experiments.overlap import Overlap, overlap, training_for
from gradwatch.ledger.view import LedgerView
from gradwatch.model.values import Value
from gradwatch.rules.engine.rule import PATIENCE, Draft, Outbox, Rule, TraceLine, on

FIRST_BATCHES = "first batches"
"""A draft with a value of this name holds only if every rank has the same value."""
_LEAST_LEAKED, _FEWEST_LEAKED = 0.05, 3
_FEWEST_ROWS, _NEARLY_ALL, _COMPARED_BATCHES = 16, 0.95, 4
_PROGRAM = """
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


def _draft(seen: LoaderPass, message: str, advice: str, evidence: str) -> Draft:
    step = max(seen.began.step if seen.is_evaluation else seen.began.next_step, 1)
    lines = [TraceLine("loader", "the batches are fetched here", seen.site)]
    return Draft(seen.site, message, advice, step, lines, count=1, evidence=evidence)


def _as_note(draft: Draft, condition: str) -> Draft:
    draft.severity, draft.help = "note", f"nothing, if {condition}; otherwise {draft.help}"
    return draft


def _one_for_each_line(drafts: Iterator[Draft]) -> Iterator[Draft]:
    first: dict[object, Draft] = {}
    for draft in drafts:
        if first.setdefault((draft.site.place, draft.severity), draft) is not draft:
            first[draft.site.place, draft.severity].count += 1
    return iter(first.values())


class DroppedSamples(Rule):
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
    wrong = _PROGRAM.replace("100)), 16)", "100)), 16, drop_last=True)")
    right = _PROGRAM
    limits = """
        It runs only in [`check`](check.md). An evaluation is a whole pass over a loader that no update uses, in which a
        trained model runs without a gradient or in eval mode. A loader of the training set may drop rows. It is a note
        unless the pass is in order, has labels and only predicts, and so is an empty data set. Evaluations of a
        compiled model are not seen.
    """
    evidence = """
        How many rows are dropped.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._passes: list[LoaderPass] = []

    @on(LoaderPass)
    def began(self, seen: LoaderPass) -> None:
        self._passes.append(seen)

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        return _one_for_each_line(self._drafts())

    def _drafts(self) -> Iterator[Draft]:
        trained = {seen.source for seen in self._passes if seen.trains}
        fed = {seen.site.place for seen in self._passes if seen.count}
        for seen in self._passes:
            if not seen.has_ended or seen.drawn is None or not seen.batch_size:
                continue
            dropped = seen.drawn % seen.batch_size if seen.drops_last else 0
            evidence = f"`drop_last=True` drops {dropped:,} of {seen.drawn:,} rows, with batches of {seen.batch_size:,}"
            if not seen.count and dropped:
                advice = "set `drop_last=False`, or make the batches smaller"
                draft = _draft(seen, "the loader has no batch", advice, evidence)
                yield _as_note(draft, "this pass may be skipped") if seen.site.place in fed else draft
            elif not seen.count and not seen.drawn:
                draft = _draft(
                    seen, "the loader's data set is empty", "check its path and its filters", "it has 0 rows"
                )
                draft.severity = "note"
                yield draft
            elif dropped and seen.is_evaluation and seen.source not in trained:
                found = overlap(seen, training_for(seen, self._passes))
                if (not found or 2 * found.shared < found.size) and not self._is_made_up_for(seen):
                    message = f"the evaluation leaves out {dropped:,} of its {seen.drawn:,} rows"
                    draft = _draft(seen, message, "set `drop_last=False` for this loader", evidence)
                    is_score = seen.only_predicts and seen.fields > 1 and seen.is_shuffled is False
                    yield draft if is_score else _as_note(draft, "a sample of the rows is enough")

    def _is_made_up_for(self, seen: LoaderPass) -> bool:
        """Tell whether another evaluation takes the rows that this one drops."""
        dropped = (seen.members or frozenset()) - {row.sample for row in seen.rows}
        others = (other for other in self._passes if other.is_evaluation and not other.drops_last)
        return bool(dropped) and any(dropped <= (other.members or frozenset()) for other in others)


class LeakedSamples(Rule):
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
    wrong = _PROGRAM.replace("range(70, 100)", "range(50, 100)")
    right = _PROGRAM
    limits = """
        It runs only in [`check`](check.md). Loaders over one data set are compared by their indices, and others by
        their rows, if those are distinct and not augmented. Folds are silent, since a new optimizer counts as a new
        model, and so is an evaluation that holds the whole training set. It is a note if the model is also scored on
        held-out rows or was trained on several sets, or if only training rows are ever scored. A mixture that is meant,
        as in a test of membership, warns where it is the only evaluation.
    """
    evidence = """
        How many of the evaluation's rows are in the training set.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._passes: list[LoaderPass] = []
        self._overlaps: dict[LoaderPass, Overlap | None] = {}

    @on(LoaderPass)
    def began(self, seen: LoaderPass) -> None:
        self._passes.append(seen)

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        evaluations = [seen for seen in self._passes if seen.is_evaluation]
        for seen in evaluations:
            if seen.has_ended and seen not in self._overlaps:
                self._overlaps[seen] = overlap(seen, training_for(seen, self._passes))
        found = [(seen, shared) for seen, shared in self._overlaps.items() if shared]
        yield from _one_for_each_line(self._leak(seen, shared) for seen, shared in found if _is_mixed(shared))
        is_all_training = len(found) == len(evaluations) and all(shared.shared == shared.size for _, shared in found)
        if found and is_all_training and not is_cut_short:
            seen, shared = found[0]
            advice = "nothing, if the score is meant to show the fit; otherwise hold some rows back"
            draft = _draft(seen, "only the training set is ever scored", advice, f"all {shared.size:,} rows are of it")
            draft.severity, draft.patience = "note", PATIENCE
            yield draft

    def _leak(self, seen: LoaderPass, found: Overlap) -> Draft:
        message = f"{found.shared:,} of the evaluation's {found.size:,} rows are in the training set"
        how = "have the same index in the same data set" if found.is_by_index else "equal a row that was trained on"
        advice = "split the data once, remove duplicates first, and build both loaders from that split"
        draft = _draft(seen, message, advice, f"they {how}; at least {found.held_out:,} others do not")
        training = training_for(seen, self._passes)
        draft.lines.insert(0, TraceLine("loader", "they are trained on here", training[0].site))
        if len({other.source for other in self._passes if other.trains & seen.evaluates}) > 1:
            return _as_note(draft, "the model was reset in between, or its stages may share rows")
        if any(
            other.evaluates & seen.evaluates and not (shared and shared.shared)
            for other, shared in self._overlaps.items()
        ):
            return _as_note(draft, "only the evaluation on held-out rows is reported")
        rows = {row.digest for row in seen.rows}
        if not seen.is_fixed and rows.isdisjoint(row.digest for other in training for row in other.rows):
            return _as_note(draft, "the data set gives other samples for these indices now")
        return draft if seen.fields > 1 else _as_note(draft, "this pass makes no score")


def _is_mixed(found: Overlap) -> bool:
    is_sizeable = found.shared >= max(_FEWEST_LEAKED, _LEAST_LEAKED * found.size)
    return is_sizeable and found.held_out > 0 and not found.covers_training


class RepeatedSamples(Rule):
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
    wrong = """
        import torch
        from torch.utils.data import DataLoader, IterableDataset, get_worker_info

        class Stream(IterableDataset):
            rows = torch.randn(64, 4, device="cpu")
            def __iter__(self):
                return iter(self.rows)

        model = torch.nn.Linear(4, 1, device="cpu")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x in DataLoader(Stream(), 8, num_workers=2, multiprocessing_context="fork"):
            optimizer.zero_grad()
            (model(x) - 1).square().mean().backward()
            optimizer.step()
    """
    right = wrong.replace("iter(self.rows)", "iter(self.rows[get_worker_info().id :: 2])")
    limits = """
        It runs only in [`check`](check.md). Ranks are compared under `DistributedDataParallel`, in their merged report,
        where their losses must be equal too. Workers that yield bare numbers get a note. Sampling with replacement,
        batches that hold the whole data set, and tensor parallelism are silent.
    """
    evidence = """
        Which batches or rows are the same.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._passes: list[LoaderPass] = []

    @on(LoaderPass)
    def began(self, seen: LoaderPass) -> None:
        self._passes.append(seen)

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        used = [seen for seen in self._passes if seen.trains or seen.evaluates]
        yield from _one_for_each_line(filter(None, map(_between_workers, used)))
        replicated = next((seen for seen in used if seen.is_replicated and seen.trains), None)
        first = _digests(replicated)[:_COMPARED_BATCHES] if replicated else []
        if replicated and len({frozenset(batch) for batch in first}) == _COMPARED_BATCHES:
            advice = "give the loader a `DistributedSampler`, or have each rank take its own part of the data"
            evidence = f"their first {_COMPARED_BATCHES} batches are equal, and so are their first losses"
            draft = _draft(replicated, "all the ranks train on the same samples", advice, evidence)
            draft.values.append(Value(FIRST_BATCHES, f"{hash((*first, *map(tuple, replicated.losses))) % 2**64:016x}"))
            yield draft


def _digests(seen: LoaderPass) -> list[tuple[int, ...]]:
    return [tuple(row.digest for row in batch) for batch in seen.batches]


def _between_workers(seen: LoaderPass) -> Draft | None:
    """Workers take turns, so each one's batches are every nth."""
    if seen.workers < 2 or len(batches := _digests(seen)) < 2 * seen.workers:
        return None
    turns = [batches[worker :: seen.workers] for worker in range(seen.workers)]
    rows = [[digest for batch in turn for digest in batch] for turn in turns]
    samples = [row.sample for row in seen.rows if row.sample]
    is_varied = all(len(set(own)) >= max(_NEARLY_ALL * len(own), _FEWEST_ROWS) for own in rows)
    if not is_varied or len(set(samples)) < len(samples):
        return None
    is_in_step = all(len(set(round_)) == 1 for round_ in zip(*turns))
    is_same = all(len(set(a) & set(b)) >= _NEARLY_ALL * max(len(a), len(b)) for a, b in combinations(rows, 2))
    if not (is_in_step or (is_same and seen.has_ended and seen.is_whole)):
        return None
    advice = "split the data set by `get_worker_info()`, and give each worker a generator with its own seed"
    evidence = f"of {sum(map(len, rows)):,} rows, {len(set().union(*rows)):,} are distinct"
    draft = _draft(seen, f"the loader's {seen.workers} workers yield the same samples", advice, evidence)
    return draft if seen.width > 1 else _as_note(draft, "these numbers only count the steps")

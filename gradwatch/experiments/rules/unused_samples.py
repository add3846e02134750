"""This module holds the rule `unused-samples`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from gradwatch.experiments.events import NEEDS_DRY_RUN, NotRun, RowsTested
from gradwatch.experiments.rules.outcomes import Outcomes
from gradwatch.ledger.view import LedgerView
from gradwatch.model.graph import GraphRead, Op, PassGraph, below
from gradwatch.model.subjects import Leaf, Line, Site
from gradwatch.rules.engine.rule import Draft, Outbox, Rule, TraceLine, on
from gradwatch.rules.objective.sightings import Sightings

_FEWEST_ROWS = 3
_PASSES_MESSAGES = ("ScatterAdd", "ScatterReduce", "IndexAdd", "SparseAddmm", "SparseMmReduceImpl")


@dataclass(slots=True)
class _Picked:
    backward: Site
    rows: int
    step: int = 0
    """This is the step of its latest trial."""
    is_excused: bool = False


class UnusedSamples(Rule):
    name = "unused-samples"
    group = "Experiments"
    severity = "warning"
    summary = """
        The same rows of every batch get no gradient.
    """
    why = """
        An index that was meant for the time axis, or for a tuple that a function no longer returns, picks one sample
        out of the batch. The others are loaded and computed, and teach nothing.
    """
    setup = """
        -     loss = …
        +     errors = (model(x) - y).square()
        +     loss = errors.mean()
    """
    mistake = """
        -     loss = …
        +     loss = errors[0].mean()
    """
    limits = """
        It runs only with [experiments](check.md). It warns where the same index, slice or loop leaves one row of every
        batch with a gradient. A slice that keeps several rows is a note. Masks, weights and `ignore_index` are silent.
        Rows that are there only for BatchNorm's statistics get the warning.
    """
    evidence = """
        How many of the rows get a gradient.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self.outcomes = Outcomes(self.name)
        self._sightings = Sightings(self)
        self._trials: Counter[Line] = Counter()
        self._picked: dict[Draft, _Picked] = {}
        self._whole: tuple[int, set[Leaf]] = 0, set()
        """This holds the latest step at which some pass trained every row, and the tensors that it reached."""

    def is_standing(self, draft: Draft) -> bool:
        picked = self._picked[draft]
        return draft.count == self._trials[picked.backward.place] and not picked.is_excused

    def _excuse(self, picked: _Picked) -> None:
        picked.is_excused = True
        self.outcomes.withdraw(picked.backward.place)
        self.outcomes.add(picked.backward, "passed", "no fixed rows are dropped")

    @on(GraphRead)
    def read(self, event: GraphRead) -> None:
        """The index may move on only after the experiments, as when tasks are learnt one by one."""
        for draft, picked in self._picked.items():
            if picked.backward.place == event.graph.site.place and not picked.is_excused:
                rows = {
                    _which(size, kept) for op, size, kept in _picks(event.graph) if op.site.place == draft.site.place
                }
                if rows and picked.rows not in rows:
                    self._excuse(picked)

    @on(NotRun)
    def not_run(self, event: NotRun) -> None:
        self.outcomes.not_run(event)

    @on(RowsTested)
    def tested(self, event: RowsTested) -> None:
        self._judge(event)
        step, leaves = self._whole
        for draft, picked in self._picked.items():  # one term of an update may be for one row, as a boundary's is
            if picked.step == step and draft.related <= leaves:
                self._excuse(picked)

    def _judge(self, event: RowsTested) -> None:
        graph, place = event.graph, event.graph.site.place
        self._trials[place] += 1
        picks = (pick for pick in _picks(graph) if _explains(event, *pick[1:]))
        if graph.named(*_PASSES_MESSAGES) or (pick := next(picks, None)) is None:
            is_whole = all(any(len(axis.trained) == axis.size > 1 for axis in rows) for rows in event.rows)
            self._whole = (self.ledger.step, set(graph.leaves)) if is_whole else self._whole
            self._sightings.mark_ok(graph)
            self.outcomes.withdraw(place)
            self.outcomes.add(
                graph.site, "passed", "every sample is trained" if is_whole else "no fixed rows are dropped"
            )
            return
        op, size, kept = pick
        has_time = any(
            made.is_recurrent or made.module or "Softmax" in made.name or "Attention" in made.name
            for made in below([op])
        )
        is_certain = len(kept) == 1 and (len(op.input_shapes[0]) < 3 or has_time) and not _has_side_use(graph, op)
        which = f"row {min(kept)}" if len(kept) == 1 else f"rows {min(kept)} to {max(kept)}"
        lines = [TraceLine("index", f"this keeps {which} of {op.input_shapes[0]}", op.site)]
        advice = "index the axis that was meant, as in `out[:, -1]`, or average over the whole batch"
        draft = self._sightings.draft(graph, op, f"only {which} of each batch gets a gradient", advice, lines)
        draft.evidence = f"{size - len(kept):,} of {size:,} samples get no loss"
        draft.severity, draft.least, draft.patience = None if is_certain else "note", 2, 2
        draft = self._sightings.add(graph, draft, rows := _which(size, kept))
        self._picked.setdefault(draft, _Picked(graph.site, rows)).step = self.ledger.step
        self.outcomes.withdraw(place)
        if not self.is_standing(draft):
            self.outcomes.add(graph.site, "passed", "no fixed rows are dropped")
        elif is_certain and draft.count > 1:
            self.outcomes.add(graph.site, "failed", "the same rows get no gradient")
        elif self.outcomes.was_put_off(graph.site):
            self.outcomes.add(graph.site, "skipped", NEEDS_DRY_RUN)
        else:
            reason = "one batch cannot tell whether its rows are always dropped" if is_certain else None
            self.outcomes.add(graph.site, "skipped", reason or "some rows get no gradient, which may be meant")


def _which(size: int, kept: set[int]) -> int:
    """Give the first row that is kept, where -1 is the last of a batch of any size."""
    return -1 if kept == {size - 1} else min(kept)


def _picks(graph: PassGraph) -> Iterator[tuple[Op, int, set[int]]]:
    """Give each index into a first axis, with the size of that axis and the rows that it keeps."""
    for op in graph.named("Select", "Slice", "Unbind"):
        shape = op.input_shapes[0]
        if not shape or op.attributes["dim"] % len(shape) or (size := shape[0]) < _FEWEST_ROWS:
            continue
        if op.name == "Select":
            yield op, size, {op.attributes["index"] % size}
        elif op.name == "Unbind":  # a loop over the samples that returns after the first, or keeps only its last loss
            if not op.is_recurrent:
                yield from ((op, size, {row}) for row in (0, size - 1))
        elif 0 < op.shape[0] < size:
            start = (op.attributes.get("start") or 0) % size
            yield op, size, set(range(start, start + op.shape[0]))


def _has_side_use(graph: PassGraph, pick: Op) -> bool:
    """Were nodes made, between the indexed tensor and the loss, that the loss does not go through?

    The other rows may then serve as a detached target.
    """
    made = range(pick.operands[0].order, max(root.order for root in graph.roots) + 1)
    return pick.name != "Unbind" and sum(op.order in made for op in graph.ops) < len(made)


def _explains(event: RowsTested, size: int, kept: set[int]) -> bool:
    concerned = [rows for rows in event.rows if any(axis.size == size for axis in rows)]
    return bool(concerned) and all(
        any(axis.size == size and axis.trained == kept for axis in rows) for rows in concerned
    )

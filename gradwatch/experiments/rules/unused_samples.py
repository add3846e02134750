"""This module holds the rule `unused-samples`: an index such as `out[0]` leaves the same rows of every batch untrained.

The experiment measures which rows of a batch get any gradient from the loss, along each leading axis of each layer that
takes the data. This rule looks in the pass's autograd graph for a *pick* that explains the result: an index, slice or
loop over the first axis that keeps just those rows. It is reported only if every tested batch shows the same pick, and
there are at least two.

The engine calls the `@on` methods as the program runs. An `Op` is a node of the graph, and its `order` is its sequence
number. A *draft* is a finding in the making. `GraphFindings` keeps its `count` of batches, and the leaves of their
graphs as `related`.
"""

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
from gradwatch.rules.objective.graph_findings import GraphFindings

_FEWEST_ROWS = 3
_MIN_COUNT = 2
_MESSAGE_PASSING = ("ScatterAdd", "ScatterReduce", "IndexAdd", "SparseAddmm", "SparseMmReduceImpl")
"""A graph network, which has these operations, rightly takes its loss on only some of its nodes."""


@dataclass(slots=True)
class _Picked:
    """This describes the pick behind a draft."""

    backward: Site
    first_row: int
    """This is the first row that it keeps, or -1 if it keeps only the last."""
    step: int = 0
    """This is the step of its latest trial."""
    is_excused: bool = False


class UnusedSamples(Rule):
    """This rule turns each test of a batch into an outcome for `gradwatch check`, and a fixed pick into a finding."""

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
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
        -     loss = …
        +     errors = (model(x) - y).square()
        +     loss = errors.mean()
    """
    wrong_example_diff = """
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
        self._findings = GraphFindings(self)
        self._trials: Counter[Line] = Counter()
        """This counts the batches that were tested at each `backward()` line."""
        self._picked: dict[Draft, _Picked] = {}
        self._latest_fully_trained: tuple[int, set[Leaf]] = 0, set()
        """This holds the latest step at which some pass trained every row, and the tensors that it reached."""

    def is_standing(self, draft: Draft) -> bool:
        """Keep a finding only while every tested batch at its line has shown it, and nothing has excused it."""
        picked = self._picked[draft]
        return draft.count == self._trials[picked.backward.file_line] and not picked.is_excused

    def _excuse(self, picked: _Picked) -> None:
        picked.is_excused = True
        self.outcomes.withdraw(picked.backward.file_line)
        self.outcomes.add(picked.backward, "passed", "no fixed rows are dropped")

    @on(GraphRead)
    def read(self, event: GraphRead) -> None:
        """Excuse a pick whose index has moved on in a later sampled pass, as when tasks are learnt one by one."""
        for draft, picked in self._picked.items():
            if picked.backward.file_line == event.graph.site.file_line and not picked.is_excused:
                first_rows = {
                    _first_row(size, kept)
                    for op, size, kept in _picks(event.graph)
                    if op.site.file_line == draft.site.file_line
                }
                if first_rows and picked.first_row not in first_rows:
                    self._excuse(picked)

    @on(NotRun)
    def not_run(self, event: NotRun) -> None:
        self.outcomes.not_run(event)

    @on(RowsTested)
    def tested(self, event: RowsTested) -> None:
        """Judge one batch. Excuse a pick if another pass of the same step trains its tensors on all the rows."""
        self._judge(event)
        step, leaves = self._latest_fully_trained
        # One of an update's losses may rightly be for one row, such as that for an equation's boundary condition.
        for draft, picked in self._picked.items():
            if picked.step == step and draft.related <= leaves:
                self._excuse(picked)

    def _judge(self, event: RowsTested) -> None:
        """Look for a pick that explains one batch's rows, and replace the outcome at its `backward()` line."""
        graph = event.graph
        self._trials[graph.site.file_line] += 1
        self.outcomes.withdraw(graph.site.file_line)
        picks = ((op, size, kept) for op, size, kept in _picks(graph) if _explains(event, size, kept))
        if not graph.named(*_MESSAGE_PASSING) and (pick := next(picks, None)):
            self._report(graph, *pick)
            return
        trains_every_row = all(any(len(axis.trained) == axis.size > 1 for axis in rows) for rows in event.rows)
        if trains_every_row:
            self._latest_fully_trained = self.ledger.step, set(graph.leaves)
        self._findings.mark_ok(graph)
        self.outcomes.add(
            graph.site, "passed", "every sample is trained" if trains_every_row else "no fixed rows are dropped"
        )

    def _report(self, graph: PassGraph, op: Op, size: int, kept: set[int]) -> None:
        """Count a pick that keeps these of `size` rows, and give its line the outcome that follows."""
        is_certain = _is_surely_a_mistake(graph, op, kept)
        which, verb = _describe_rows(kept), "gets" if len(kept) == 1 else "get"
        lines = [TraceLine("index", f"this keeps {which} of {op.input_shapes[0]}", op.site)]
        advice = "index the axis that was meant, as in `out[:, -1]`, or average over the whole batch"
        draft = self._findings.draft(graph, op, f"only {which} of each batch {verb} a gradient", advice, lines)
        draft.evidence = f"{size - len(kept):,} of {size:,} samples get no loss"
        draft.severity = None if is_certain else "note"
        draft.min_count_to_report_at_end = _MIN_COUNT
        draft.min_count_to_report_live = _MIN_COUNT
        first_row = _first_row(size, kept)
        draft = self._findings.add(graph, draft, kind=first_row)
        self._picked.setdefault(draft, _Picked(graph.site, first_row)).step = self.ledger.step
        if not self.is_standing(draft):
            self.outcomes.add(graph.site, "passed", "no fixed rows are dropped")
        elif is_certain and draft.count >= _MIN_COUNT:
            self.outcomes.add(graph.site, "failed", "the same rows get no gradient")
        elif self.outcomes.was_put_off(graph.site):
            self.outcomes.add(graph.site, "skipped", NEEDS_DRY_RUN)
        elif is_certain:
            self.outcomes.add(graph.site, "skipped", "one batch cannot tell whether its rows are always dropped")
        else:
            self.outcomes.add(graph.site, "skipped", "some rows get no gradient, which may be meant")


def _describe_rows(kept: set[int]) -> str:
    """Name evenly spaced rows, as in "row 0", "rows 0 to 3" or "rows 0 to 6 in steps of 2"."""
    rows = sorted(kept)
    if len(rows) == 1:
        return f"row {rows[0]}"
    stride = rows[1] - rows[0]
    return f"rows {rows[0]} to {rows[-1]}" + (f" in steps of {stride}" if stride > 1 else "")


def _first_row(size: int, kept: set[int]) -> int:
    """Return the first row that is kept, where -1 is the last of a batch of any size."""
    return -1 if kept == {size - 1} else min(kept)


def _picks(graph: PassGraph) -> Iterator[tuple[Op, int, set[int]]]:
    """Yield each index into a first axis, with the size of that axis and the rows that it keeps."""
    for op in graph.named("Select", "Slice", "Unbind"):
        shape = op.input_shapes[0]
        if not shape or op.attributes["dim"] % len(shape) != 0:
            continue
        size = shape[0]
        if size < _FEWEST_ROWS:
            continue
        if op.name == "Select":
            yield op, size, {op.attributes["index"] % size}
        elif op.name == "Unbind":  # a loop over the samples that returns after the first, or keeps only its last loss
            if not op.is_recurrent:
                yield from ((op, size, {row}) for row in (0, size - 1))
        elif 0 < op.shape[0] < size:
            start = (op.attributes.get("start") or 0) % size
            stride = op.attributes.get("step") or 1
            yield op, size, set(range(start, start + stride * op.shape[0], stride))


def _is_surely_a_mistake(graph: PassGraph, pick: Op, kept: set[int]) -> bool:
    """Return whether a pick keeps one row of a batch, and the other rows serve no purpose.

    With three axes or more, the first may be time. The pick then counts only after a layer that mixes the positions.
    Through that, a pick in time would have left a gradient on other positions too, so this one must be in the batch. An
    `Op` has a `module` only if a recurrent or an attention layer ran it.
    """
    has_sequence_layer = any(
        op.is_recurrent or op.module or "Softmax" in op.name or "Attention" in op.name for op in below([pick])
    )
    return len(kept) == 1 and (len(pick.input_shapes[0]) < 3 or has_sequence_layer) and not _has_side_use(graph, pick)


def _has_side_use(graph: PassGraph, pick: Op) -> bool:
    """Return whether nodes were made after the indexed tensor that the loss does not go through.

    The other rows may then serve as a detached target.
    """
    orders = range(pick.operands[0].order, max(root.order for root in graph.roots) + 1)
    return pick.name != "Unbind" and sum(op.order in orders for op in graph.ops) < len(orders)


def _explains(event: RowsTested, size: int, kept: set[int]) -> bool:
    """Return whether every input with an axis of this size got gradient in exactly the rows that a pick keeps."""
    concerned = [rows for rows in event.rows if any(axis.size == size for axis in rows)]
    return bool(concerned) and all(
        any(axis.size == size and axis.trained == kept for axis in rows) for rows in concerned
    )

"""This module holds the rule `mixed-samples`: one sample's prediction depends on other samples, through a wrong axis.

The experiment, in `experiments/observe/samples.py`, back-propagates a few samples' predictions, and sees whose inputs
get gradient. It tries each `Split`: a way to read one axis of the input as the samples. That has the number of samples
that were `seeded` with gradient, the number `reached`, and the first layer as its `entry`, whose result has the leading
axes `rows`. A `Crossing` is an operation at which gradient passed from one sample to another. Samples may meet on
purpose, so this rule warns only if every crossing is a known mistake with an axis, or the input was viewed wrongly
before the first layer.

The engine calls the `@on` methods as the program runs. An `Op` is a node of the autograd graph, and its `module` is set
only inside a recurrent or an attention layer. A *draft* is a finding in the making, and a `severity` of `None` makes it
a warning.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from gradwatch.experiments.events import NEEDS_DRY_RUN, Crossing, NotRun, SamplesTested, Split
from gradwatch.experiments.rules.outcomes import Outcomes
from gradwatch.ledger.view import LedgerView
from gradwatch.model.graph import RESHAPES, Op, PassGraph, below, squeezed
from gradwatch.model.subjects import Line, Site
from gradwatch.rules.engine.rule import Draft, Outbox, Rule, TraceLine, on
from gradwatch.rules.objective.graph_findings import GraphFindings

_BATCH_FIRST = "give the layer `batch_first=True` for (batch, time, features), or else transpose its input"
_PERMUTE = "a `view` or `reshape` keeps the elements in their order; swap the axes with `permute` or `transpose` first"
_MIN_COUNT_LIVE = 2
_ROUTING = frozenset({"Topk", "Sort", "T", "Transpose", "Permute", "Linear", "Bmm"})
"""A softmax over the samples that goes into one of these routes tokens to experts, or is attention, and is meant."""


class _AxisMistake(NamedTuple):
    """This describes an operation that takes the samples' axis for another. Unless it `is_certain`, it is a note."""

    op: Op
    cause: str
    advice: str
    is_certain: bool = True


class MixedSamples(Rule):
    """This rule turns each test of a batch into an outcome for `gradwatch check`, and a mistake into a finding."""

    name = "mixed-samples"
    group = "Experiments"
    severity = "warning"
    summary = """
        One sample's prediction depends on another sample, through a wrong axis or a reshape.
    """
    why = """
        A recurrent or attention layer without `batch_first` takes the batch for the sequence. A `view` in place of a
        `permute` deals one sample's values out to others. The shapes still fit and the loss still falls, but each
        prediction depends on whatever else is in the batch.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
        - model = …
        - x, y = …
        + rnn, head = nn.GRU(3, 8, batch_first=True), nn.Linear(8, 2)
        + model = nn.ModuleList([rnn, head])
        -     loss = …
        +     x, y = torch.randn(16, 5, 3), torch.randint(2, (16,))
        +     states, _ = rnn(x)
        +     loss = nn.functional.cross_entropy(head(states[:, -1]), y)
    """
    wrong_example_diff = """
        - rnn, head = …
        + rnn, head = nn.GRU(3, 8, batch_first=False), nn.Linear(8, 2)
    """
    limits = """
        It runs only with [experiments](check.md). It warns of a recurrent or attention layer that runs along the
        samples, a reshape that moves values between them, and a softmax over them. Batch statistics are allowed. Where
        samples meet in any other way, as with in-batch negatives or mixup, the experiment is skipped.
    """
    evidence = """
        On how many samples' inputs the predictions of a few depend.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self.outcomes = Outcomes(self.name)
        self._findings = GraphFindings(self)
        self._trials: Counter[Line] = Counter()
        """This counts the batches that were tested, or were to be, at each `backward()` line."""
        self._backward_lines: dict[Draft, Line] = {}
        """This holds the `backward()` line of each draft."""

    def is_standing(self, draft: Draft) -> bool:
        """Keep a finding if two batches showed it, or only one was tested. In one batch, sizes can agree by chance."""
        return draft.count > 1 or self._trials[self._backward_lines[draft]] == 1

    @on(NotRun)
    def not_run(self, event: NotRun) -> None:
        self.outcomes.not_run(event)
        if event.experiment == self.name:
            self._trials[event.site.file_line] += 1
        self._update_outcome(event.site)

    def _update_outcome(self, site: Site) -> None:
        """Make the outcome at a `backward()` line agree with its finding, which a later batch can confirm
        or withdraw.
        """
        drafts = [
            draft for draft, line in self._backward_lines.items() if line == site.file_line and not draft.severity
        ]
        if any(map(self.is_standing, drafts)):
            self.outcomes.add(site, "failed", "samples depend on each other")
        elif drafts:
            self.outcomes.withdraw(site.file_line)
            reason = "the samples met in only one of the tested batches"
            self.outcomes.undecided(site, NEEDS_DRY_RUN if self.outcomes.was_put_off(site) else reason)

    @on(SamplesTested)
    def tested(self, event: SamplesTested) -> None:
        self._trials[event.graph.site.file_line] += 1
        self._judge(event)
        self._update_outcome(event.graph.site)

    def _judge(self, event: SamplesTested) -> None:
        """Note the outcome of one test, unless it is a failure, which `_update_outcome` decides. Report any mistake."""
        graph = event.graph
        split = event.splits[0]
        is_apart = split.reached == split.seeded
        mistake = _mistake_at_input(event, split) if is_apart else _mistake_in_graph(event)
        if mistake and mistake.is_certain:
            self._report(graph, split, mistake)
            return
        if is_apart:
            self._findings.mark_ok(graph)
            detail = "no gradient passes between samples" + (f" along axis {split.axis}" if mistake else "")
            exception = ", apart from batch statistics" if event.has_statistics else ""
            self.outcomes.add(graph.site, "passed", detail + exception)
        elif mistake and _is_one_sequence(split):
            self.outcomes.add(graph.site, "skipped", "a batch has only one sequence")
            return
        else:
            unexplained = (crossing.op for crossing in split.crossings if not _mistake_at(graph, crossing))
            meeting = mistake.op if mistake else next(unexplained, split.entry)
            line = meeting.site.line
            where = f" at line {line}" if line else ""
            self.outcomes.undecided(graph.site, f"the samples meet{where}, in a way that may be meant")
        if mistake and not event.is_next_token:
            self._report(graph, split, mistake)

    def _report(self, graph: PassGraph, split: Split, mistake: _AxisMistake) -> None:
        """Count a mistake. Its warning and its note are kept apart."""
        verb = "depends" if mistake.is_certain else "may depend"
        message = f"one sample's prediction {verb} on others: {mistake.cause}"
        lines = [TraceLine("mix", mistake.cause, mistake.op.site)]
        draft = self._findings.draft(graph, mistake.op, message, mistake.advice, lines)
        if split.reached != split.seeded:
            draft.evidence = (
                f"{split.seeded} of {split.samples:,} predictions depend on {split.reached:,} samples' inputs"
            )
        draft.severity = None if mistake.is_certain else "note"
        draft.min_count_to_report_live = _MIN_COUNT_LIVE
        kept = self._findings.add(graph, draft, kind=draft.severity)
        self._backward_lines[kept] = graph.site.file_line


def _is_one_sequence(split: Split) -> bool:
    """Return whether the data arrives with a batch axis of one, and not as a view of separate rows."""
    return len(split.rows) == 2 and 1 in split.rows and split.entry.attributes.get("base_rows") != 1


def _mistake_at_input(event: SamplesTested, split: Split) -> _AxisMistake | None:
    """Where the graph keeps the input's axis 1 apart, look for signs that the program's samples are on axis 0."""
    if split.axis != 1 or len(split.rows) != 2 or min(split.rows) < 2:
        return None
    length, count = split.rows
    # `base_rows` says how many rows of the layer's input make up one row of the tensor that it is a view of.
    if length != count and split.entry.attributes.get("base_rows") == length:
        cause = f"the input of {count:,} samples was viewed as ({length}, {count}, …) before the first layer"
        return _AxisMistake(split.entry, cause, _PERMUTE)
    layers = [op for op in event.graph.ops if op.is_recurrent or op.module]
    if event.is_per_position and layers:
        cause = f"a layer takes axis 0 of {split.rows} for time, and axis 1 for the batch"
        return _AxisMistake(layers[-1], cause, f"if the batch comes first, {_BATCH_FIRST}", is_certain=False)
    return None


def _mistake_in_graph(event: SamplesTested) -> _AxisMistake | None:
    """Name the mistake that mixes the samples, or return `None` if they also meet in some way that may be meant.

    Unless it is a reshape, every other way to read the input as samples must lead to such mistakes alone, too.
    """
    by_split = [[_mistake_at(event.graph, crossing) for crossing in split.crossings] for split in event.splits]
    first = [mistake for mistake in by_split[0] if mistake]
    if not first or len(first) < len(by_split[0]):
        return None
    if first[-1].advice != _PERMUTE and not all(mistakes and all(mistakes) for mistakes in by_split[1:]):
        return None
    return first[-1]._replace(is_certain=all(mistake.is_certain for mistake in first))


def _mistake_at(graph: PassGraph, crossing: Crossing) -> _AxisMistake | None:
    """Name the mistake at one crossing: a sequence layer along the batch, a reshape, or a softmax over the samples."""
    op, shape = crossing.op, crossing.shape
    if op.is_recurrent or op.module:
        input_shape = shape if op.is_recurrent else _end_of_layer(graph, op).shape
        is_batched = len(squeezed(input_shape[:-1])) > 1
        layer = f"`{op.module}`" if op.module else "a recurrent layer"
        cause = f"{layer} runs along the {'batch' if is_batched else 'rows, as one sequence'}"
        advice = _BATCH_FIRST if is_batched else "if the rows are separate samples, give the layer a batch axis"
        return _AxisMistake(op, cause, advice, is_certain=is_batched and not _is_axial(graph, op))
    if not crossing.is_direct:
        return None
    if op.name in RESHAPES:
        return _AxisMistake(op, f"a tensor of shape {shape} is viewed as {op.shape}", _PERMUTE)
    if op.name == "Softmax" and _ROUTING.isdisjoint(user.name for user in graph.users(op)):
        is_alone = sum(user.name == "Softmax" for user in graph.users(op.operands[0])) == 1
        axis = op.attributes["dim"] % len(shape)
        cause = f"a softmax runs over axis {axis} of {shape}, which holds the samples"
        advice = "give it the `dim` of the positions or the classes"
        return _AxisMistake(op, cause, advice, is_certain=len(squeezed(shape)) > 1) if is_alone else None
    return None


def _end_of_layer(graph: PassGraph, op: Op) -> Op:
    """Return the last operation of the attention layer's call."""
    while user := next(
        (other for other in graph.users(op) if (other.module, other.site) == (op.module, op.site)), None
    ):
        op = user
    return op


def _is_axial(graph: PassGraph, op: Op) -> bool:
    """Return whether the model swaps the first two axes between two such layers, as axial attention does on purpose."""

    def is_layer(other: Op) -> bool:
        return other.module == op.module and other.module != ""

    swaps = (other for other in graph.named("Transpose", "Permute") if not other.module and len(other.shape) > 2)
    for swap in swaps:
        if swap.shape[:2] == swap.input_shapes[0][1::-1] and swap.shape[2:] == swap.input_shapes[0][2:]:
            has_later = any(is_layer(other) and other.order > swap.order for other in graph.ops)
            if has_later and any(map(is_layer, below([swap]))):
                return True
    return False

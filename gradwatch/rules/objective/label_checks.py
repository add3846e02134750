"""This module holds most of the tests that the rule `wrong-labels` makes of one sampled batch.

They ask whether the labels carry any information, and whether a language model's labels are its input tokens shifted by
one, with the padding ignored. They read the pass's autograd graph (`model/graph.py`), in which a `ClassTerm` is a
classification loss with its labels, and an `Alignment` matches those labels with the input tokens (`model/losses.py`).
A *draft* is a finding in the making; see `rules/engine/rule.py`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from gradwatch.blame import source
from gradwatch.model import losses
from gradwatch.model.graph import LAYOUT, Op, PassGraph, below, source_of
from gradwatch.model.losses import Alignment, ClassTerm
from gradwatch.model.subjects import Leaf, Site
from gradwatch.rules.engine.causes import NO_GRADIENT
from gradwatch.rules.engine.rule import Draft, TraceLine
from gradwatch.rules.objective import sequences
from gradwatch.rules.objective.graph_findings import GraphFindings

COUNT_CLASSES = "count the classes in the labels; for one score, use `binary_cross_entropy_with_logits`"
_BEFORE_THE_LOSS = LAYOUT | {"LogSoftmax", "Sigmoid", "Select"}
_REDUCTIONS = LAYOUT | {"Mean", "Sum"}
_LEAST_PADDING = 0.2
"""Trained padding is reported only if it makes up this share of the labels."""


class Fault(NamedTuple):
    """This names one kind of fault, and says how much evidence it needs."""

    name: str
    min_count_to_report_at_end: int
    min_count_to_report_live: int
    """It is reported at the end after `min_count_to_report_at_end` batches, and while the run goes on after
    `min_count_to_report_live`."""
    share: float
    """It must be seen in this share of the batches that could show it."""


IGNORED = Fault("ignored", 3, 8, 1.0)
ONE_OUTPUT = Fault("one output", 1, 1, 1.0)
CONSTANT = Fault("constant", 4, 48, 0.0)
REPEATED = Fault("repeated", 1, 2, 0.9)
SKIPPED = Fault("skipped", 1, 2, 0.5)
PADDING = Fault("padding", 2, 2, 0.5)
BLANK = Fault("blank", 1, 2, 0.0)
OF_ANY_GRAPH = (IGNORED, ONE_OUTPUT, CONSTANT, BLANK)
OF_WHOLE_GRAPHS = (REPEATED, SKIPPED, PADDING)
"""These need the input tokens, so they cannot be tested where only the part near the loss was read."""


class Classifier(NamedTuple):
    """This describes a loss that is one classification term, on the plain result of a layer with this weight."""

    loss: Op
    weight: Leaf
    has_one_output: bool


def classifier(graph: PassGraph, terms: list[ClassTerm]) -> Classifier | None:
    """Describe the pass's loss if it is that of a plain classifier, and otherwise give `None`."""
    loss = source_of(graph.roots[0], _REDUCTIONS)
    while loss.name in ("Mul", "Div", "Add") and len(loss.operands) == 1:
        loss = source_of(loss.operands[0], _REDUCTIONS)
    term = next((term for term in terms if term.op is loss and loss.name in losses.NLL), None)
    if len(graph.roots) > 1 or loss.inputs[:1] == (None,) or not (term or loss.name in losses.BINARY):
        return None
    layer = losses.output_layer(source_of(loss.operands[0], _BEFORE_THE_LOSS))
    if not layer or not (weight := losses.weight_of(layer)) or not weight.leaf:
        return None
    is_linear = layer.name == "Linear"
    if term is None:  # one score with no bias ranks its inputs, and needs no second class
        return None if is_linear and not any(layer.inputs[2:]) else Classifier(loss, weight.leaf, False)
    if layer.shape[-1 if is_linear else 1] != term.classes:
        return None
    return Classifier(loss, weight.leaf, term.classes == 1 and source_of(term.scores).name == "LogSoftmax")


def sized_at(made: Site) -> Site:
    """Give the line that chose a layer's width of 1: its own if that spells it out, and otherwise its caller's."""
    is_literal = any(text in source.text(*made.file_line).replace(" ", "") for text in (",1)", ",1,", "=1)", "=1,"))
    return made if is_literal or made.library or not made.callers else Site(*made.callers[0])


def offsets(graph: PassGraph, terms: list[ClassTerm]) -> dict[int, tuple[Alignment, Op]]:
    """For each distance by which some labels lie ahead of the input tokens, give that match and its scores.

    A language model should have 1. With 0 its labels were never shifted, and with 2 they were shifted twice.
    """
    found: dict[int, tuple[Alignment, Op]] = {}
    for term in terms:
        for match in losses.alignments(graph, term):
            start, scores = losses.first_position(match) or (None, term.scores)
            if start is not None:
                found.setdefault(match.shift - start, (match, scores))
    return found


def may_predict_next(graph: PassGraph, terms: list[ClassTerm]) -> bool:
    """Tell whether any labels are the next tokens, for scores whose position is not known."""
    matches = (match for term in terms for match in losses.alignments(graph, term))
    return any(match.shift == 1 and not losses.first_position(match) for match in matches)


class Batch:
    """This class tests the labels of one sampled pass, and gives a draft for each fault that it finds."""

    def __init__(self, findings: GraphFindings, graph: PassGraph, terms: list[ClassTerm]) -> None:
        self._findings, self._graph, self._terms = findings, graph, terms

    def _draft(self, loss: Op, message: str, advice: str) -> Draft:
        lines = [TraceLine("loss", "the loss takes the labels", loss.site)]
        return self._findings.draft(self._graph, loss, message, advice, lines)

    def without_information(self, plain: Classifier | None) -> Iterator[tuple[Fault, Draft]]:
        """Test whether the labels are all ignored or all of one class, or the model has only one class."""
        # The `span` of some labels is their lowest and highest class, and is empty if all are ignored.
        graph, loss_ops = self._graph, [term.op for term in self._terms]
        all_labels = [op.labels for op in (*graph.named(*losses.NLL), *loss_ops)]
        if loss_ops and (labels := loss_ops[0].labels) and all(read and not read.span for read in all_labels):
            advice = "check what masks the labels: a marker that never matches, or a length that cuts off the answer"
            draft = self._draft(loss_ops[0], f"every label is {labels.ignored}, which the loss ignores", advice)
            has_other_terms = any(op.leaf or not op.name for op in below(graph.roots, lambda op: op not in loss_ops))
            draft.severity, draft.diagnosis = "note" if has_other_terms else None, NO_GRADIENT
            yield IGNORED, draft
        if plain and plain.has_one_output:
            message = "the classifier has only one class, so its loss is 0 whatever the weights"
            lines = [
                TraceLine("made", "the last layer has one output", plain.weight.made_at),
                TraceLine("loss", "a softmax over one class is always 1", plain.loss.site),
            ]
            draft = self._findings.draft(graph, plain.loss, message, COUNT_CLASSES, lines)
            draft.site = sized_at(plain.weight.made_at) if plain.weight.made_at else draft.site
            draft.diagnosis = NO_GRADIENT
            yield ONE_OUTPUT, draft
        elif plain and (labels := plain.loss.labels) and labels.span and len(set(labels.span)) == 1:
            advice = "follow the labels back through each filter, cast and scaling, and shuffle sorted data"
            yield CONSTANT, self._draft(plain.loss, f"every label is {labels.span[0]}", advice)

    def misaligned(self, by_offset: dict[int, tuple[Alignment, Op]]) -> Iterator[tuple[Fault, Draft]]:
        """Test whether the labels are the input tokens at another offset than 1, or else whether they are padding."""
        if 1 in by_offset:
            yield from self._padded(by_offset[1][0])
        elif 2 in by_offset and len(self._terms) == 1:
            match, _ = by_offset[2]
            if match.tokens.embedding or match.term.op.site.library:
                message = "the label at position t is the input at t+2, so the model learns to skip a token"
                advice = "shift the labels once; a Transformers model shifts them itself, so give it `labels=input_ids`"
                yield SKIPPED, self._draft(match.term.op, message, advice)
        elif 0 in by_offset and sequences.is_causal(self._graph):
            match, scores = by_offset[0]
            if sequences.is_direct(match, scores) and not sequences.is_scattered(match):
                message = "the label at position t is the input at t, so the model learns to repeat its input"
                advice = "set the logits at `[:, :-1]` against the labels at `[:, 1:]`"
                yield REPEATED, self._draft(match.term.op, message, advice)

    def _padded(self, match: Alignment) -> Iterator[tuple[Fault, Draft]]:
        """Test whether labels that are rightly shifted are largely padding that is not ignored."""
        loss, found = match.term.op, sequences.padding(self._graph, match)
        if found and loss.labels and found.share >= _LEAST_PADDING:
            message = (
                f"padding is trained as text: {found.share:.0%} of a batch's labels only repeat token {found.token}"
            )
            advice = "leave the padding out of the mean"
            if loss.labels.ignored is not None:
                advice = (
                    f"where the input is padding, set the labels to the loss's `ignore_index`, {loss.labels.ignored}"
                )
            yield PADDING, self._draft(loss, message, advice)

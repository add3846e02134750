"""This module holds most of the tests that the rule `wrong-labels` makes of one sampled batch.

They ask whether the labels carry any information, and whether a language model's labels are its input tokens shifted by
one, with the padding ignored. Each failed test yields a `Fault` and a *draft*, or finding in the making, which
`wrong_labels.py` counts over the batches.

They read a copy of the backward pass's autograd graph, whose nodes are `Op`s. `source_of` skips back over the
operations that it is given, by default reshapes and copies. A `ClassTerm` is a classification loss, with its `scores`
and its labels. An `Alignment` says that those labels equal the input tokens at some `shift`.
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
    min_count_at_end: int
    min_count_live: int
    """It is reported after this many faulty batches: when the run has ended, and while it goes on."""
    min_share: float
    """It must be seen in this share of the batches that could show it."""


IGNORED = Fault("ignored", min_count_at_end=3, min_count_live=8, min_share=1.0)
"""Every label is the `ignore_index`."""
ONE_OUTPUT = Fault("one output", min_count_at_end=1, min_count_live=1, min_share=1.0)
"""A softmax runs over a single class."""
CONSTANT = Fault("constant", min_count_at_end=4, min_count_live=48, min_share=0.0)
"""Every label is the same class."""
REPEATED = Fault("repeated", min_count_at_end=1, min_count_live=2, min_share=0.9)
"""The labels are the input tokens, not shifted."""
SKIPPED = Fault("skipped", min_count_at_end=1, min_count_live=2, min_share=0.5)
"""The labels are the input tokens, shifted twice."""
PADDING = Fault("padding", min_count_at_end=2, min_count_live=2, min_share=0.5)
"""Much of what is trained on is padding."""
BLANK = Fault("blank", min_count_at_end=1, min_count_live=2, min_share=0.0)
"""CTC targets contain the blank. `special_tokens.py` tests this."""
OF_ANY_GRAPH = (IGNORED, ONE_OUTPUT, CONSTANT, BLANK)
OF_WHOLE_GRAPHS = (REPEATED, SKIPPED, PADDING)
"""These need the input tokens, so they cannot be tested where only the part near the loss was read."""


class Classifier(NamedTuple):
    """This describes a loss that is one classification term, on the plain result of a layer with this weight."""

    loss: Op
    weight: Leaf
    has_one_output: bool


def classifier(graph: PassGraph, terms: list[ClassTerm]) -> Classifier | None:
    """Describe the pass's loss if it is that of a plain classifier, and otherwise return `None`."""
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
    if term is None:  # a binary loss
        if is_linear and not any(layer.inputs[2:]):  # one score with no bias ranks its inputs, with no second class
            return None
        return Classifier(loss, weight.leaf, has_one_output=False)
    if layer.shape[-1 if is_linear else 1] != term.classes:
        return None
    has_one_output = term.classes == 1 and source_of(term.scores).name == "LogSoftmax"
    return Classifier(loss, weight.leaf, has_one_output)


def sized_at(made_at: Site) -> Site:
    """Return the line that chose a layer's width of 1: its own if that spells it out, and otherwise its caller's."""
    is_literal = any(text in source.text(*made_at.file_line).replace(" ", "") for text in (",1)", ",1,", "=1)", "=1,"))
    return made_at if is_literal or made_at.library or not made_at.callers else Site(*made_at.callers[0])


def offsets(graph: PassGraph, terms: list[ClassTerm]) -> dict[int, tuple[Alignment, Op]]:
    """For each distance by which some labels lie ahead of the input tokens, return that match and its scores.

    A language model should have 1. With 0 its labels were never shifted, and with 2 they were shifted twice.
    """
    by_offset: dict[int, tuple[Alignment, Op]] = {}
    for term in terms:
        for match in losses.alignments(graph, term):
            start, scores = losses.first_position(match) or (None, term.scores)
            if start is not None:
                by_offset.setdefault(match.shift - start, (match, scores))
    return by_offset


def may_predict_next(graph: PassGraph, terms: list[ClassTerm]) -> bool:
    """Return whether any labels are the next tokens, for scores whose position is not known."""
    matches = (match for term in terms for match in losses.alignments(graph, term))
    return any(match.shift == 1 and not losses.first_position(match) for match in matches)


class Batch:
    """This class tests the labels of one sampled pass, and yields a draft for each fault that it finds."""

    def __init__(self, findings: GraphFindings, graph: PassGraph, terms: list[ClassTerm]) -> None:
        self._findings = findings
        self._graph = graph
        self._terms = terms

    def _draft(self, loss: Op, message: str, advice: str) -> Draft:
        lines = [TraceLine("loss", "the loss takes the labels", loss.site)]
        return self._findings.draft(self._graph, loss, message, advice, lines)

    def without_information(self, plain_classifier: Classifier | None) -> Iterator[tuple[Fault, Draft]]:
        """Test whether the labels are all ignored or all of one class, or the model has only one class."""
        # The `span` of some labels is their lowest and highest class, and is `None` if all are ignored.
        graph = self._graph
        loss_ops = [term.op for term in self._terms]
        all_labels = [op.labels for op in (*graph.named(*losses.NLL), *loss_ops)]
        labels = loss_ops[0].labels if loss_ops else None
        if labels and all(other and not other.span for other in all_labels):
            advice = "check what masks the labels: a marker that never matches, or a length that cuts off the answer"
            draft = self._draft(loss_ops[0], f"every label is {labels.ignored}, which the loss ignores", advice)
            # Some gradient still flows if a leaf, or a part of the graph that was not read, is reached by another way.
            has_other_terms = any(op.leaf or not op.name for op in below(graph.roots, lambda op: op not in loss_ops))
            draft.severity = "note" if has_other_terms else None
            draft.diagnosis = NO_GRADIENT
            yield IGNORED, draft
        if plain_classifier and plain_classifier.has_one_output:
            message = "the classifier has only one class, so its loss is 0 whatever the weights"
            lines = [
                TraceLine("made", "the last layer has one output", plain_classifier.weight.made_at),
                TraceLine("loss", "a softmax over one class is always 1", plain_classifier.loss.site),
            ]
            draft = self._findings.draft(graph, plain_classifier.loss, message, COUNT_CLASSES, lines)
            draft.site = sized_at(plain_classifier.weight.made_at) if plain_classifier.weight.made_at else draft.site
            draft.diagnosis = NO_GRADIENT
            yield ONE_OUTPUT, draft
            return
        labels = plain_classifier.loss.labels if plain_classifier else None
        if plain_classifier and labels and labels.span and min(labels.span) == max(labels.span):
            advice = "follow the labels back through each filter, cast and scaling, and shuffle sorted data"
            yield CONSTANT, self._draft(plain_classifier.loss, f"every label is {labels.span[0]}", advice)

    def misaligned(self, by_offset: dict[int, tuple[Alignment, Op]]) -> Iterator[tuple[Fault, Draft]]:
        """Test whether the labels are the input tokens at another offset than 1, or else whether they are padding."""
        if 1 in by_offset:
            match, _ = by_offset[1]
            yield from self._padded(match)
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
        loss = match.term.op
        padding = sequences.padding(self._graph, match)
        if padding and loss.labels and padding.share >= _LEAST_PADDING:
            message = (
                f"padding is trained as text: {padding.share:.0%} of a batch's labels only repeat token {padding.token}"
            )
            advice = "leave the padding out of the mean"
            if loss.labels.ignored is not None:
                advice = (
                    f"where the input is padding, set the labels to the loss's `ignore_index`, {loss.labels.ignored}"
                )
            yield PADDING, self._draft(loss, message, advice)

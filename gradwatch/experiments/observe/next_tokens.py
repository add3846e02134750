"""This module finds a language model's labels in its autograd graph, for the test of whether they leak.

That test is one of the experiments of `gradwatch check`, in `future.py`. The test for mixed samples takes the axis of
the sequences from here too. The loss may be written by hand, so labels are recognised by what they are: integers near
the loss that equal later tokens of an input.

An `Op` is a node of the graph, and its `labels` are the integers that it has saved. A *term* is an operation that takes
scores and labels. An `Alignment` says that a term's labels equal an input's tokens at some `shift`. `trained` has the
real loss's gradient at each term, which shows the labels that count.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from gradwatch.experiments.observe.extra_passes import Grads
from gradwatch.experiments.observe.first_layers import magnitude
from gradwatch.model import losses
from gradwatch.model.graph import LAYOUT, Labels, Op, PassGraph
from gradwatch.model.losses import Alignment, ClassTerm
from gradwatch.observe import reading

_MOST_TERMS = 24
_FEWEST_COMPARED = 32
_ABOVE_CHANCE = 0.6
"""Labels follow a corrupted input if their agreement with it lies this far on the way from chance to always."""
_UNLABELLED = -1
_ROW_BY_ROW = LAYOUT | {"LogSoftmax", "Linear", "Mul", "Div", "Tanh"}


def label_terms(graph: PassGraph) -> list[ClassTerm]:
    """Return the operations that hold an integer for each row of an operand, whatever they do with it."""
    terms = losses.class_terms(graph)
    loss_ops = {term.op for term in terms}
    for op in graph.ops:
        if op.labels and op.labels.values and op not in loss_ops and op.name != "Embedding":
            terms += _as_term(op, math.prod(op.labels.shape))
    terms = terms[:_MOST_TERMS]
    return [*filter(None, map(_before_the_mask, terms)), *terms]


def _as_term(op: Op, count: int) -> list[ClassTerm]:
    """Return the operation as a term in a list, if an operand has a row of scores for each of `count` labels."""
    for index, (operand, shape) in enumerate(zip(op.inputs, op.input_shapes)):
        if len(shape) > 1:
            for axis in (op.attributes.get("dim", -1), 1):
                if operand and math.prod(shape) == count * shape[axis]:
                    return [ClassTerm(op, operand, axis % len(shape), index)]
    return []


def _before_the_mask(term: ClassTerm) -> ClassTerm | None:
    """Where a mask has picked the rows that get a loss, return the masking as a term, with each label back at its
    original index.
    """
    op = term.scores
    labels = term.op.labels
    while op.name in _ROW_BY_ROW and op.inputs[0]:
        op = op.inputs[0]
    kept = op.attributes.get("kept", ())  # the flattened mask, if this operation indexes by one
    if not labels or sum(kept) != math.prod(labels.shape):
        return None
    rest = iter(labels.values)
    spread = tuple(next(rest, _UNLABELLED) if is_kept else _UNLABELLED for is_kept in kept)
    op.labels = Labels((len(kept),), spread, labels.ignored, labels.span)
    return next(iter(_as_term(op, len(kept))), None)


def trained_rows(term: ClassTerm, trained: Mapping[Op, Grads]) -> list[bool] | None:
    """Return whether each label carries gradient, or `None` unless the term has a separate result for each."""
    grad = trained.get(term.op, [None])[0]
    if grad is None or grad.numel() == 1 or grad.numel() != math.prod(term.rows):
        return None
    is_trained: list[bool] = reading.array(magnitude(grad) > 0).ravel().tolist()
    return is_trained


def find(graph: PassGraph, terms: Sequence[ClassTerm], trained: Mapping[Op, Grads]) -> list[Alignment]:
    """Take the first term whose labels are later tokens of an input, and return its alignment with each input."""
    for agrees in (losses.agrees, _agrees_mostly):
        for term in terms:
            matches = list(losses.alignments(graph, term, trained_rows(term, trained), agrees))
            if any(map(_is_ahead, matches)):
                return sorted(matches, key=lambda match: match.shift == 0)
    return []


def _is_ahead(match: Alignment) -> bool:
    """Return whether each label is a later token than the one at the position of its prediction."""
    start, _ = losses.first_position(match) or (0, None)
    return match.shift > start


def why_none(graph: PassGraph, terms: Sequence[ClassTerm]) -> str:
    """Say why `find` found nothing, for the report's line on the skipped experiment."""
    if not any(term.op.labels for term in terms):
        return "the labels could not be read" if terms else "no integer labels were found near the loss"
    if not losses.token_inputs(graph):
        return "no tokens were seen to enter the model"
    if any(next(losses.alignments(graph, term), None) for term in terms):
        return "the labels are the input tokens at their own positions"
    return "the labels were not seen to be later tokens of an input"


def _agrees_mostly(match: Alignment, trained: Sequence[bool] | None) -> bool:
    """Do the labels follow the input, allowing for tokens that were dropped or replaced?

    A run of one token agrees at every shift, so this must also hold where the token differs from the one before.
    """
    pairs = list(losses.compared(match, trained))
    changes = [pair for pair in pairs if pair.is_change]
    return match.shift > 0 and len(changes) >= _FEWEST_COMPARED and _beats_chance(pairs) and _beats_chance(changes)


def _beats_chance(pairs: Sequence[losses.Compared]) -> bool:
    """Are labels equal to their tokens far more often than their frequencies would give by chance?"""
    labels, tokens = Counter(pair.label for pair in pairs), Counter(pair.token for pair in pairs)
    chance = sum(count * tokens[label] for label, count in labels.items()) / len(pairs) ** 2
    share = sum(pair.label == pair.token for pair in pairs) / len(pairs)
    return share - chance > _ABOVE_CHANCE * (1 - chance)

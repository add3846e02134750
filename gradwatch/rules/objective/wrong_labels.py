"""`wrong-labels`"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from gradwatch.blame import source
from gradwatch.ledger.view import LedgerView
from gradwatch.model import losses
from gradwatch.model.data_events import EndTokenCounted
from gradwatch.model.graph import LAYOUT, GraphRead, LabelRefused, Op, PassGraph, below, source_of
from gradwatch.model.losses import Alignment, ClassTerm
from gradwatch.model.requests import Measurement
from gradwatch.model.subjects import Leaf, Line, Site
from gradwatch.rules.engine.causes import NO_GRADIENT
from gradwatch.rules.engine.rule import Draft, Outbox, Rule, TraceLine, on
from gradwatch.rules.objective import sequences, special_tokens
from gradwatch.rules.objective.sightings import Sightings

_BEFORE_THE_LOSS = LAYOUT | {"LogSoftmax", "Sigmoid", "Select"}
_LEAST_PADDING = 0.2
_FEWEST_LABELS = 64
_COUNT_CLASSES = "count the classes in the labels; for one score, use `binary_cross_entropy_with_logits`"
_OF_SEQUENCES = ("repeat", "shift", "padding")
_NEEDS = {
    "ignored": (3, 8),
    "constant": (4, 48),
    "repeat": (1, 2),
    "shift": (1, 2),
    "padding": (2, 2),
    "one output": (1, 1),
    "blank": (1, 2),
}
"""In how many batches each fault has to be seen: by the end of the run, and to be shown before that."""


@dataclass
class _Seen:
    """At one backward site."""

    batches: int = 0
    whole_graphs: int = 0
    """Only these show how the labels follow the inputs."""
    drafts: dict[str, Draft] = field(default_factory=dict)


class WrongLabels(Rule):
    name = "wrong-labels"
    group = "Objective"
    severity = "warning"
    summary = """
        The labels cannot teach what was meant.
    """
    why = """
        A loss takes whatever labels it is given. If all are ignored, or all are one class, there is nothing to learn. A
        language model whose labels are not shifted learns to repeat its input, and one whose labels are shifted twice,
        by the program and again by the library, learns to skip a token. Padding that is not ignored makes the loss
        look good, and teaches the model to pad.
    """
    wrong = """
        import torch
        from torch import nn

        embed, rnn, head = nn.Embedding(20, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 20)
        optimizer = torch.optim.SGD(nn.ModuleList([embed, rnn, head]).parameters(), lr=0.1)
        for _ in range(5):
            text = torch.randint(20, (4, 11))
            inputs, labels = text[:, :-1], text[:, :-1]
            logits = head(rnn(embed(inputs))[0])
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    """
    right = wrong.replace("text[:, :-1], text[:, :-1]", "text[:, :-1], text[:, 1:]")
    limits = """
        It reads the labels of PyTorch's classification losses, and of a `gather` or an index into a log-softmax, in
        sampled batches. It warns in these cases.

        Every label of every term is ignored, in all of at least 3 batches. Or the classifier has one output, so that
        its softmax is always 1, or its loss raises on the first label that is not 0.

        Every label in the whole run is one class, in at least 4 batches and 64 labels, and the loss is that one term on
        the plain result of a trained layer. So a contrastive loss whose positive comes first, a GAN, one score with no
        bias and an attack on a fixed model stay silent.

        All the labels equal the input token at the same position, in nine batches of ten, and are not single positions
        here and there; the model has causal attention or a one-way recurrent layer; and the token reaches its own
        prediction without pooling, attention, a mask, a convolution, a shift or a narrow, noisy or discrete code.
        Without such a layer that is a note. Or 98% equal the token two positions on, and the loss has no other term
        that predicts tokens. Neither is reported if any loss of the run predicts the next token, which leaves out
        encoder-decoders that copy, and multi-token prediction. A model that is meant to predict only the token after
        next gets the warning, unless its embedding is frozen and the loss is the program's own.

        In a model that predicts the next token, a fifth of the labels that are trained on, in most batches, are runs of
        one token at the end or the start of sequences of different lengths, and that token occurs nowhere else but once
        at a sequence's edge. A loss with class weights, or one that is masked after `reduction="none"` or in its
        scores, stays silent. An absorbing state that is real data looks like padding, and gets the warning.

        CTC's targets hold its blank. Or, in `check`, the end token of a Transformers tokenizer follows the text at
        positions that are attended to, and is never a trained label. An end token that never occurs is a note.

        Labels are not read under saved-tensor hooks, inside compiled code, or on torch 2.6.
    """
    evidence = """
        What the labels are, and in how many sampled batches.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._sightings = Sightings(self)
        self._sites: dict[Line, _Seen] = {}
        self._end_tokens: dict[Line, Draft | None] = {}
        self._predicts_next = False
        self._classes: set[int | None] = set()
        """Of the whole run, as far as a second. `None` stands for any loss that has more to it than one class."""
        self._labels = 0
        self._weight: Leaf | None = None

    @on(GraphRead)
    def read(self, event: GraphRead) -> None:
        graph = event.graph
        terms = [term for term in losses.class_terms(graph) if term.op.labels]
        found = dict([*_ignored(self._sightings, graph, terms), *self._one_class(graph, terms, event.is_whole)])
        found.update(("blank", draft) for draft in special_tokens.blank_targets(self._sightings, graph))
        if event.is_whole:
            found.update(self._sequences(graph, terms))
        if not found and event.is_whole:
            self._sightings.all_well(graph)
        if not terms and not found:
            return
        seen = self._sites.setdefault(graph.site.place, _Seen())
        seen.batches += 1
        seen.whole_graphs += event.is_whole
        for kind, draft in found.items():
            known = seen.drafts.setdefault(kind, draft)
            if known.site == graph.site != draft.site:
                known.site, known.lines = draft.site, draft.lines
            if kind in ("ignored", "one output"):
                known.diagnosis = NO_GRADIENT
            known.count += 1
            known.least, known.patience = _NEEDS[kind]
            self.outbox.has_news |= known.count == known.patience
        if any(kind in found and seen.drafts[kind].count == seen.batches for kind in ("constant", "ignored")):
            self.ask(Measurement.GRAPH, passes=2)

    @on(EndTokenCounted)
    def counted(self, event: EndTokenCounted) -> None:
        self._end_tokens[event.site.place] = special_tokens.untrained_end_token(event, 1)

    @on(LabelRefused)
    def refused(self, event: LabelRefused) -> None:
        if event.classes == 1:
            message = f"the classifier has only one class, so its loss refuses the label {event.label}"
            step, site = self.ledger.step, _sized_at(event.layer) if event.layer else event.site
            lines = [TraceLine("made", "the last layer has one output", event.layer)] if event.layer else []
            lines.append(TraceLine("loss", "the loss raises `IndexError`", event.site, step))
            self.record(site.place, (), lambda: Draft(site, message, _COUNT_CLASSES, step, lines))

    def verdicts(self, is_cut_short: bool) -> Iterable[Draft]:
        drafts: dict[tuple[str, Line], Draft] = {}
        for seen in self._sites.values():
            for kind, draft in seen.drafts.items():
                batches = seen.whole_graphs if kind in _OF_SEQUENCES else seen.batches
                if self._holds(kind, draft.count / batches):
                    draft.evidence = f"seen in {draft.count:,} of {batches:,} sampled batches"
                    drafts.setdefault((kind, draft.site.place), draft)
        return [*drafts.values(), *filter(None, self._end_tokens.values())]

    def _holds(self, kind: str, share: float) -> bool:
        if kind == "constant":
            is_trained = any(cohort.updates for cohort in self.ledger.cohorts() if self._weight in cohort.leaves)
            return len(self._classes) == 1 and self._labels >= _FEWEST_LABELS and is_trained
        if kind in ("ignored", "one output", "blank"):
            return share == 1 or kind == "blank"
        return share >= (0.9 if kind == "repeat" else 0.5) and not (kind != "padding" and self._predicts_next)

    def _one_class(self, graph: PassGraph, terms: list[ClassTerm], is_whole: bool) -> Iterator[tuple[str, Draft]]:
        top = source_of(graph.roots[0], LAYOUT | {"Mean", "Sum"})
        while top.name in ("Mul", "Div", "Add") and len(top.operands) == 1:
            top = source_of(top.operands[0], LAYOUT | {"Mean", "Sum"})
        term = next((term for term in terms if term.op is top and top.name in losses.NLL), None)
        is_classifier = len(graph.roots) == 1 and top.inputs[:1] != (None,) and (term or top.name in losses.BINARY)
        scores = source_of(top.operands[0], _BEFORE_THE_LOSS) if is_classifier else None
        layer = losses.output_layer(scores) if scores else None
        weight = layer and losses.weight_of(layer)
        leaf = weight and weight.leaf
        is_linear = layer is not None and layer.name == "Linear"
        is_preference = layer and is_linear and not any(layer.inputs[2:]) and not term  # one score, and no bias
        if not layer or not leaf or is_preference or (term and layer.shape[-1 if is_linear else 1] != term.classes):
            if is_whole:
                self._classes.add(None)
        elif term and term.classes == 1 and source_of(term.scores).name == "LogSoftmax":
            message = "the classifier has only one class, so its loss is 0 whatever the weights"
            lines = [TraceLine("made", "the last layer has one output", leaf.made_at)]
            lines.append(TraceLine("loss", "a softmax over one class is always 1", top.site))
            draft = self._sightings.draft(graph, top, message, _COUNT_CLASSES, lines)
            draft.site = _sized_at(leaf.made_at) if leaf.made_at else draft.site
            yield "one output", draft
        elif top.labels and top.labels.span and len(self._classes) < 2:
            self._classes.update(top.labels.span)
            self._labels, self._weight = self._labels + math.prod(top.labels.shape), leaf
            if len(self._classes) == 1:
                advice = "follow the labels back through each filter, cast and scaling, and shuffle sorted data"
                yield "constant", _draft(self._sightings, graph, top, f"every label is {top.labels.span[0]}", advice)

    def _sequences(self, graph: PassGraph, terms: list[ClassTerm]) -> Iterator[tuple[str, Draft]]:
        shifts: dict[int, tuple[Alignment, Op]] = {}
        for term in terms:
            for match in losses.alignments(graph, term):
                start, scores = losses.first_position(match) or (None, term.scores)
                self._predicts_next |= start is None and match.shift == 1
                if start is not None:
                    shifts.setdefault(match.shift - start, (match, scores))
        if 1 in shifts:
            self._predicts_next = True
            if draft := _padding(self._sightings, graph, shifts[1][0]):
                yield "padding", draft
        elif 2 in shifts and len(terms) == 1:
            match = shifts[2][0]
            if match.tokens.embedding or match.term.op.site.library:
                message = "the label at position t is the input at t+2, so the model learns to skip a token"
                advice = "shift the labels once; a Transformers model shifts them itself, so give it `labels=input_ids`"
                yield "shift", _draft(self._sightings, graph, match.term.op, message, advice)
        elif 0 in shifts and sequences.is_direct(*shifts[0]) and not sequences.is_scattered(shifts[0][0]):
            message = "the label at position t is the input at t, so the model learns to repeat its input"
            advice = "set the logits at `[:, :-1]` against the labels at `[:, 1:]`"
            draft = _draft(self._sightings, graph, shifts[0][0].term.op, message, advice)
            draft.severity = None if sequences.is_causal(graph) else "note"
            yield "repeat", draft


def _draft(sightings: Sightings, graph: PassGraph, loss: Op, message: str, advice: str) -> Draft:
    return sightings.draft(graph, loss, message, advice, [TraceLine("loss", "the loss takes the labels", loss.site)])


def _sized_at(made: Site) -> Site:
    """A layer whose line does not spell out its width of 1 got that from its caller."""
    is_literal = any(text in source.text(*made.place).replace(" ", "") for text in (",1)", ",1,", "=1)", "=1,"))
    return made if is_literal or made.library or not made.callers else Site(*made.callers[0])


def _ignored(sightings: Sightings, graph: PassGraph, terms: list[ClassTerm]) -> Iterator[tuple[str, Draft]]:
    every = [op.labels for op in (*graph.named(*losses.NLL), *(term.op for term in terms))]
    if terms and (labels := terms[0].op.labels) and all(read and not read.span for read in every):
        advice = "check what masks the labels: a marker that never matches, or a length that cuts off the answer"
        message = f"every label is {labels.ignored}, which the loss ignores"
        draft = _draft(sightings, graph, terms[0].op, message, advice)
        others = below(graph.roots, lambda op: all(op is not term.op for term in terms))
        draft.severity = "note" if any(op.leaf or not op.name for op in others) else None
        yield "ignored", draft


def _padding(sightings: Sightings, graph: PassGraph, match: Alignment) -> Draft | None:
    loss, found = match.term.op, sequences.padding(graph, match)
    if not found or not loss.labels or found.share < _LEAST_PADDING:
        return None
    message = f"padding is trained as text: {found.share:.0%} of a batch's labels only repeat token {found.token}"
    advice = f"where the input is padding, set the labels to the loss's `ignore_index`, {loss.labels.ignored}"
    advice = "leave the padding out of the mean" if loss.labels.ignored is None else advice
    return _draft(sightings, graph, loss, message, advice)

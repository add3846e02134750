"""This module holds the rule `wrong-labels`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from gradwatch.ledger.view import LedgerView
from gradwatch.model import losses
from gradwatch.model.data_events import EndTokenCounted
from gradwatch.model.graph import GraphRead, LabelRefused
from gradwatch.model.requests import Measurement
from gradwatch.model.subjects import Leaf, Line
from gradwatch.rules.engine.rule import Draft, Outbox, Rule, TraceLine, on
from gradwatch.rules.engine.streaks import Streaks
from gradwatch.rules.objective import label_checks as checks
from gradwatch.rules.objective import special_tokens
from gradwatch.rules.objective.label_checks import Classifier, Fault
from gradwatch.rules.objective.sightings import Sightings

_FEWEST_LABELS = 64
_MOST_KEPT = 512


@dataclass
class _Seen:
    """This holds what the sampled batches have shown of one model at one line of `backward()`."""

    streaks: Streaks[Fault] = field(default_factory=Streaks)
    drafts: dict[Fault, Draft] = field(default_factory=dict)
    predicts_next: bool = False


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
    setup = """
        - model = …
        - x, y = …
        + model = nn.ModuleList([nn.Embedding(20, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 20)])
        + embed, rnn, head = model
        -     loss = …
        +     text = torch.randint(20, (4, 11))
        +     inputs, labels = text[:, :-1], text[:, 1:]
        +     logits = head(rnn(embed(inputs))[0])
        +     loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
    """
    mistake = """
        -     inputs, labels = …
        +     inputs, labels = text[:, :-1], text[:, :-1]
    """
    limits = """
        It reads the labels of PyTorch's classification losses in sampled batches, so not inside compiled code. It warns
        if all are ignored or of one class, if a language model's are shifted never or twice, if padding is trained, or
        if CTC's targets hold its blank. In `check`, it also warns of an end token that is masked because it is the pad
        token; any other that is never trained is a note. A real absorbing state looks like padding.
    """
    evidence = """
        What the labels are, and in how many sampled batches.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._sightings = Sightings(self)
        self._seen: dict[tuple[Line, Leaf | None], _Seen] = {}
        self._end_tokens: dict[Line, Draft | None] = {}
        self._classes: set[int | None] = set()
        """These are the whole run's, as far as a second, since one client of many may well hold a single class.

        `None` stands for any loss that is no plain classifier's.
        """
        self._labels = 0
        self._weight: Leaf | None = None

    @on(GraphRead)
    def read(self, event: GraphRead) -> None:
        graph = event.graph
        terms = [term for term in losses.class_terms(graph) if term.op.labels]
        batch, plain = checks.Batch(self._sightings, graph, terms), checks.classifier(graph, terms)
        by_offset = checks.offsets(graph, terms) if event.is_whole else {}
        self._note_classes(plain, event.is_whole)
        found = dict([*batch.without_information(plain), *batch.misaligned(by_offset)])
        found.update((checks.BLANK, draft) for draft in special_tokens.blank_targets(self._sightings, graph))
        if len(self._classes) > 1:
            found.pop(checks.CONSTANT, None)
        if not found and event.is_whole:
            self._sightings.mark_ok(graph)
        if not terms and not found:
            return
        key = graph.site.place, self.ledger.model_id(graph.leaves)
        seen = self._seen.setdefault(key, _Seen()) if len(self._seen) < _MOST_KEPT else self._seen.get(key, _Seen())
        if event.is_whole and not seen.predicts_next:
            seen.predicts_next = 1 in by_offset or checks.may_predict_next(graph, terms)
        for fault in checks.OF_ANY_GRAPH + (checks.OF_WHOLE_GRAPHS if event.is_whole else ()):
            if fault not in found:
                seen.streaks[fault].mark_fine(self.ledger.step)
                continue
            streak, draft = seen.streaks[fault], seen.drafts.setdefault(fault, found[fault])
            streak.mark_seen(self.ledger.step)
            if draft.site == graph.site != found[fault].site:  # the loss's own line is known now
                draft.site, draft.lines = found[fault].site, found[fault].lines
            draft.count, draft.least, draft.patience = streak.times_seen, fault.least, fault.patience
            self.outbox.has_news |= draft.count == draft.patience
            if fault in (checks.CONSTANT, checks.IGNORED) and not streak.times_fine:
                self.ask(Measurement.GRAPH, passes=2)

    def _note_classes(self, plain: Classifier | None, is_whole: bool) -> None:
        if plain is None:
            if is_whole:
                self._classes.add(None)
        elif (labels := plain.loss.labels) and labels.span and not plain.has_one_output and len(self._classes) < 2:
            self._classes.update(labels.span)
            self._labels, self._weight = self._labels + math.prod(labels.shape), plain.weight

    @on(EndTokenCounted)
    def counted(self, event: EndTokenCounted) -> None:
        self._end_tokens[event.site.place] = special_tokens.untrained_end_token(event, 1)

    @on(LabelRefused)
    def refused(self, event: LabelRefused) -> None:
        if event.classes == 1:
            message = f"the classifier has only one class, so its loss refuses the label {event.label}"
            step, site = self.ledger.step, checks.sized_at(event.layer) if event.layer else event.site
            lines = [
                TraceLine("made", "the last layer has one output", event.layer),
                TraceLine("loss", "the loss raises `IndexError`", event.site, step),
            ]
            self.record(site.place, (), lambda: Draft(site, message, checks.COUNT_CLASSES, step, lines))

    def verdicts(self, is_cut_short: bool) -> Iterable[Draft]:
        predict_next = {model for (_, model), seen in self._seen.items() if seen.predicts_next}
        drafts: dict[tuple[Fault, Line], Draft] = {}
        for (_, model), seen in self._seen.items():
            for fault, draft in seen.drafts.items():
                streak = seen.streaks[fault]
                if streak.share >= fault.share and self._is_borne_out(fault, model in predict_next):
                    draft.evidence = f"seen in {streak.times_seen:,} of {streak.checks:,} sampled batches"
                    if (known := drafts.get((fault, draft.site.place))) is None or known.count < known.least:
                        drafts[fault, draft.site.place] = draft
        return [*drafts.values(), *filter(None, self._end_tokens.values())]

    def _is_borne_out(self, fault: Fault, predicts_next: bool) -> bool:
        """Tell whether the rest of the run agrees with what the batches at one line have shown."""
        if fault is checks.CONSTANT:
            is_trained = any(cohort.counts.updates for cohort in self.ledger.cohorts() if self._weight in cohort.leaves)
            return len(self._classes) == 1 and self._labels >= _FEWEST_LABELS and is_trained
        return not (predicts_next and fault in (checks.REPEATED, checks.SKIPPED))

"""This module holds the rule `wrong-labels`: the labels of a classification loss cannot teach what was meant.

`label_checks.py` and `special_tokens.py` hold the tests, most of which see the autograd graph of one sampled batch at a
time. One batch proves little, so this module counts their results for each model and `backward()` line, and reports a
`Fault` once enough batches have shown it. It also reports an end token that the experiments never find among the
trained labels, and explains the `IndexError` of a classifier with one class.

The engine calls the `@on` methods as the program runs, and `verdicts` at each *review*, when it collects the *drafts*,
or findings in the making. A `Streak` counts the batches with and without a fault. A graph `is_whole` unless only the
part near the loss was read. The `span` of some labels is their lowest and highest class.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from gradwatch.ledger.view import LedgerView
from gradwatch.model import losses
from gradwatch.model.data_events import EndTokenCounted
from gradwatch.model.graph import GraphRead, LabelRefused
from gradwatch.model.requests import Measurement
from gradwatch.model.subjects import Leaf, Line, Site
from gradwatch.rules.common.queries import steps_done
from gradwatch.rules.engine.rule import Draft, Outbox, Rule, TraceLine, on
from gradwatch.rules.engine.streaks import Streaks
from gradwatch.rules.objective import label_checks as checks
from gradwatch.rules.objective import special_tokens
from gradwatch.rules.objective.graph_findings import GraphFindings
from gradwatch.rules.objective.label_checks import Classifier, Fault

_FEWEST_LABELS = 64
"""That all labels are of one class is reported only after this many."""
_MOST_TALLIES = 512


@dataclass
class _Tally:
    """This holds what the sampled batches have shown of one model at one line of `backward()`."""

    streaks: Streaks[Fault] = field(default_factory=Streaks)
    drafts: dict[Fault, Draft] = field(default_factory=dict)
    """This holds the first draft of each fault."""
    predicts_next: bool = False
    """This tells whether some loss had the next tokens for labels. Then other offsets are further objectives."""


class WrongLabels(Rule):
    """This rule tallies what the sampled batches show of the labels, and judges the tallies at each review."""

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
        look good, and teaches the model to pad. A model never stops if its end token is never a label, and CTC cannot
        learn a letter that is also its blank.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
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
    wrong_example_diff = """
        -     inputs, labels = …
        +     inputs, labels = text[:, :-1], text[:, :-1]
    """
    limits = """
        It reads the labels of PyTorch's classification losses in sampled batches, so not inside compiled code. Only
        the experiments test the end token, and it warns only where that is masked as the pad token. A real absorbing
        state looks like padding.
    """
    evidence = """
        What the labels are, and in how many sampled batches.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._findings = GraphFindings(self)
        self._tallies: dict[tuple[Line, Leaf | None], _Tally] = {}
        self._end_tokens: dict[Line, Draft | None] = {}
        self._classes: set[int | None] = set()
        """These are the classes of the whole run, until there are two: one client of many may well hold a single class.

        `None` stands for any loss that is not a plain classifier's.
        """
        self._label_count = 0
        self._weight: Leaf | None = None
        """`_label_count` counts the labels behind `_classes`, and this is the weight of the last layer that they
        train."""

    @on(GraphRead)
    def read(self, event: GraphRead) -> None:
        """Test the labels of one sampled pass, and add the results to its model's tally."""
        graph = event.graph
        terms = [term for term in losses.class_terms(graph) if term.op.labels]
        batch = checks.Batch(self._findings, graph, terms)
        classifier = checks.classifier(graph, terms)
        by_offset = checks.offsets(graph, terms) if event.is_whole else {}
        self._note_classes(classifier, event.is_whole)
        faults = dict([*batch.without_information(classifier), *batch.misaligned(by_offset)])
        faults.update((checks.BLANK, draft) for draft in special_tokens.blank_targets(self._findings, graph))
        if len(self._classes) > 1:
            faults.pop(checks.CONSTANT, None)
        if not faults and event.is_whole:
            self._findings.mark_ok(graph)
        if not terms and not faults:
            return
        key = graph.site.file_line, self.ledger.model_id(graph.leaves)
        if (tally := self._tallies.get(key)) is None:
            if len(self._tallies) >= _MOST_TALLIES:
                return
            tally = self._tallies[key] = _Tally()
        if event.is_whole and not tally.predicts_next:
            tally.predicts_next = 1 in by_offset or checks.may_predict_next(graph, terms)
        for fault in checks.OF_ANY_GRAPH + (checks.OF_WHOLE_GRAPHS if event.is_whole else ()):
            if fault in faults:
                self._count(tally, fault, faults[fault], graph.site)
            else:
                tally.streaks[fault].mark_ok(self.ledger.step)

    def _count(self, tally: _Tally, fault: Fault, new: Draft, backward: Site) -> None:
        """Count a batch that shows a fault. While every batch has had useless labels, ask to see the next too."""
        streak = tally.streaks[fault]
        draft = tally.drafts.setdefault(fault, new)
        streak.mark_seen(self.ledger.step)
        if draft.site == backward and new.site != backward:  # the loss's own line is known now
            draft.site, draft.lines = new.site, new.lines
        draft.count = streak.times_seen
        draft.min_count_to_report_at_end = fault.min_count_at_end
        draft.min_count_to_report_live = fault.min_count_live
        self.outbox.should_publish |= draft.count == draft.min_count_to_report_live
        if fault in (checks.CONSTANT, checks.IGNORED) and not streak.times_ok:
            self.ask(Measurement.GRAPH, passes=2)

    def _note_classes(self, classifier: Classifier | None, is_whole: bool) -> None:
        """Add a batch's labels to what is known of the whole run's classes."""
        if classifier is None:
            if is_whole:
                self._classes.add(None)
            return
        labels = classifier.loss.labels
        if labels and labels.span and not classifier.has_one_output and len(self._classes) < 2:
            self._classes.update(labels.span)
            self._label_count += math.prod(labels.shape)
            self._weight = classifier.weight

    @on(EndTokenCounted)
    def counted(self, event: EndTokenCounted) -> None:
        """Replace a loader's draft about the end token, from its latest counts."""
        self._end_tokens[event.site.file_line] = special_tokens.untrained_end_token(event, step=1)

    @on(LabelRefused)
    def refused(self, event: LabelRefused) -> None:
        """Explain an `IndexError` from a loss whose model has only one class."""
        if event.classes == 1:
            message = f"the classifier has only one class, so its loss refuses the label {event.label}"
            step = steps_done(self.ledger, event.leaves) + 1
            site = checks.sized_at(event.layer) if event.layer else event.site
            lines = [
                TraceLine("made", "the last layer has one output", event.layer),
                TraceLine("loss", "the loss raises `IndexError`", event.site, step),
            ]
            self.count_fault(site.file_line, (), lambda: Draft(site, message, checks.COUNT_CLASSES, step, lines))

    def verdicts(self, is_cut_short: bool) -> Iterable[Draft]:
        """Return one draft for each fault and line, if a large enough share of some model's batches has shown it."""
        predict_next = {model for (_, model), tally in self._tallies.items() if tally.predicts_next}
        drafts: dict[tuple[Fault, Line], Draft] = {}
        for (_, model), tally in self._tallies.items():
            for fault, draft in tally.drafts.items():
                streak = tally.streaks[fault]
                if streak.share >= fault.min_share and self._is_borne_out(fault, model in predict_next):
                    draft.evidence = f"seen in {streak.times_seen:,} of {streak.checks:,} sampled batches"
                    earlier = drafts.get((fault, draft.site.file_line))
                    if earlier is None or earlier.count < earlier.min_count_to_report_at_end:
                        drafts[fault, draft.site.file_line] = draft
        return [*drafts.values(), *filter(None, self._end_tokens.values())]

    def _is_borne_out(self, fault: Fault, predicts_next: bool) -> bool:
        """Return whether the rest of the run agrees with what the batches at one line have shown."""
        if fault is checks.CONSTANT:
            is_trained = any(cohort.counts.updates for cohort in self.ledger.cohorts() if self._weight in cohort.leaves)
            return len(self._classes) == 1 and self._label_count >= _FEWEST_LABELS and is_trained
        return not (predicts_next and fault in (checks.REPEATED, checks.SKIPPED))

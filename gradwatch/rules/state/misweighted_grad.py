"""This module holds the rule `misweighted-grad`: under gradient accumulation, micro-batches get the wrong weights.

Once a line has applied several backward passes in one update, the rule asks for the autograd graphs of the next passes,
and `loss_terms.py` reads from each the weight of its loss. Faults within one update are found here: a loss that is
back-propagated twice, divided twice, or divided in only some passes. `accumulations.py` finds those that show only in
the *series* of a model's updates at a line. An update's *length* is its number of passes.

The engine calls the `@on` methods as the program runs, and `verdicts` whenever it collects the findings. A *draft* is a
finding in the making. A *cohort* is the ledger's record of parameters that share one history. Its `grad.pending` lists
the passes that no update has applied yet, and `grad.depth` counts the passes since the last clear.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from operator import attrgetter

from gradwatch.ledger.facts import Applied
from gradwatch.ledger.records import Cohort, Pass, Update
from gradwatch.ledger.view import LedgerView
from gradwatch.model.graph import GraphRead
from gradwatch.model.requests import Measurement
from gradwatch.model.subjects import Leaf, Line, Site
from gradwatch.rules.engine.rule import Draft, Outbox, Rule, TraceLine, on
from gradwatch.rules.state.accumulations import Accumulations, MeanOfMeans, judge
from gradwatch.rules.state.loss_terms import Loss, Term, weigh

_WEIGHED_UPDATES = 24
"""The graphs are read for only this many updates of each model at a line, since that is costly."""
_MOST_PASSES = 64
_MOST_SERIES = 32
_MIN_COUNT = 2
"""A fault within an update is reported once this many updates have had it."""
_depth = attrgetter("grad.depth")


class MisweightedGrad(Rule):
    """This rule weighs the passes of the first accumulations, and counts the passes of all."""

    name = "misweighted-grad"
    group = "State"
    severity = "warning"
    summary = """
        The backward passes that one update adds up get the wrong weights.
    """
    why = """
        Accumulation stands in for one large batch only if every sample counts once, and as much as any other. A
        running total that is back-propagated after each micro-batch counts the early ones again. A division that one
        branch lacks, a test of the counter that is the wrong way round, or a mean of means over unequal numbers of
        tokens each tilt the sum.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
        -     loss = …
        -     loss.backward()
        +     for inputs, targets in zip(x.chunk(4), y.chunk(4)):
        +         loss = nn.functional.mse_loss(model(inputs), targets) / 4
        +         loss.backward()
    """
    wrong_example_diff = """
              optimizer.zero_grad()
        +     total = 0
        -         loss.backward()
        +         total = total + loss
        +         total.backward(retain_graph=True)
    """
    limits = """
        It reads the weights from the graphs of the first accumulations, so not inside a compiled loss. A mean of means
        over unequal numbers of tokens is a note, and so is a short last group. Losses that are summed without a
        division, and gradients that are rescaled by hand, are silent.
    """
    evidence = """
        The weights or the lengths that were seen, and the share of the weight that is misplaced.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._series: dict[tuple[Site, Leaf | None], Accumulations] = {}
        """The key is the site of the update, and a leaf that identifies the model."""
        self._losses: dict[int, Loss] = {}
        """This holds the terms of the passes that no update has applied yet, by their numbers."""

    @on(GraphRead)
    def read(self, event: GraphRead) -> None:
        """Keep the terms of a pass's loss. Of a very long accumulation, keep the first and the latest, as the ledger
        does.
        """
        if self._series and (loss := weigh(event.graph)):
            self._losses[event.graph.number] = loss
        if len(self._losses) > _MOST_PASSES:
            del self._losses[list(self._losses)[_MOST_PASSES // 2]]

    @on(Applied, skip_routine=True, unless_nonempty=("_series",))
    def applied(self, fact: Applied) -> None:
        """Add an update to its line's series, going by the cohort that has had the most passes since its clear."""
        update = fact.update
        cohort = max(fact.cohorts, key=_depth, default=None)
        if not cohort:
            return
        grad = cohort.grad
        if grad.applied_by or not grad.pending:  # a gradient that was applied before is for other rules
            return
        key = update.site, self.ledger.model_id(cohort.leaves)
        if (series := self._series.get(key)) is None:
            if grad.depth < 2 or len(self._series) >= _MOST_SERIES:
                return
            series = self._series[key] = Accumulations(update.site, grad.pending[-1].site, update.step)
        if series.last_step == update.step:  # another part of the same update by hand
            return
        is_from_one_line = grad.pending[0].source is grad.pending[-1].source
        series.add(update.step, grad.depth if is_from_one_line else 0)
        if len(series.loaders) < 2:
            series.loaders.update(backward.began.batch_from for backward in grad.pending)
        if series.weighed < _WEIGHED_UPDATES:
            series.weighed += 1
            losses = [loss for backward in grad.pending if (loss := self._losses.pop(backward.number, None))]
            if len(losses) == len(grad.pending):
                self._weigh(series, cohort, losses, update)
                series.last_weighed = update.step
            if series.weighed < _WEIGHED_UPDATES:
                self.ask(Measurement.GRAPH, passes=2 * _MOST_PASSES)
            elif all(other.weighed == _WEIGHED_UPDATES for other in self._series.values()):
                self.withdraw(Measurement.GRAPH)

    def _weigh(self, series: Accumulations, cohort: Cohort, losses: Sequence[Loss], update: Update) -> None:
        """Compare the weights of one update's passes. Report a fault among them, or else add them to the series."""
        passes = cohort.grad.pending
        length = cohort.grad.depth
        if cohort.grad.is_foreign:  # the program has written to `.grad`, and may have weighted the sum itself
            return
        if self._report_repeats(series, passes, losses, update) or any(loss.keeps_graph for loss in losses):
            return
        if len({tuple(term.operation for term in loss.terms) for loss in losses}) > 1:
            return  # different losses may well have different weights
        # One term stands for each loss: the first that is a mean over tokens, or else the first of all.
        terms = [max(loss.terms, key=lambda term: term.is_of_tokens) for loss in losses]
        weights = [abs(term.weight) for term in terms]
        if not min(weights):
            return
        if not math.isclose(min(weights), max(weights), rel_tol=1e-4):
            self._report_unequal(series, passes, terms, length, update)
            return
        is_one_mean = all(len(loss.terms) == 1 and loss.terms[0].items for loss in losses)
        if length > 2 and is_one_mean and all(term.divisors.count(length) > 1 for term in terms):
            message = f"each loss is divided twice by the {length} passes of its update"
            advice = "divide once: Accelerate, Lightning and DeepSpeed do it themselves"
            self._count_at(series, passes[-1].site, message, advice, f"each has a weight of {weights[0]:.3g}", update)
        if len({backward.site for backward in passes}) > 1:
            return
        if not cohort.grad.read_at:  # a program that reads `.grad` may have divided the sum itself
            series.weights[length] = weights[0]
        sizes = tuple(term.items for term in terms if term.items)
        if len(sizes) == len(terms) > 1:
            series.means.append(MeanOfMeans(update.step, sizes, terms[0].is_of_tokens))

    def _report_repeats(
        self, series: Accumulations, passes: Sequence[Pass], losses: Sequence[Loss], update: Update
    ) -> bool:
        """Report a pass that goes through all the terms of the pass before it again, and return whether there was
        one."""
        for (earlier, first), (later, second) in pairwise(zip(passes, losses)):
            later_weights = {term.node: term.weight for term in second.terms}
            if first.keeps_graph and all(later_weights.get(term.node, 0.0) * term.weight > 0 for term in first.terms):
                times = Counter(term.node for loss in losses for term in loss.terms if term.node in later_weights)
                message = "a loss is back-propagated more than once in one update"
                advice = "call `backward()` on each loss once: on the micro-batch's own, or on the total at the end"
                evidence = f"the first loss of step {update.step} counts at least {max(times.values())} times"
                before = TraceLine("backward", "the loss is back-propagated", earlier.site, update.step)
                draft = self._count_at(series, later.site, message, advice, evidence, update, before)
                if first.terms == second.terms and len(later.owners) > 1:  # a pass for each optimizer only rescales
                    draft.severity = "note"
                return True
        return False

    def _report_unequal(
        self, series: Accumulations, passes: Sequence[Pass], terms: Sequence[Term], length: int, update: Update
    ) -> None:
        """Report micro-batches of one size of which only some are divided by the update's length."""
        if len({term.items for term in terms}) > 1 or length < 2:
            return
        weights = [abs(term.weight) for term in terms]
        low, high = min(weights), max(weights)
        shown = ", ".join(f"{weight:.3g}" for weight in weights)
        is_divided = [length in term.divisors for term in terms]
        if any(is_divided) and not all(is_divided) and math.isclose(high / low, length, rel_tol=1e-4):
            message = "like micro-batches get unequal weights in one update"
            advice = f"divide the loss of every micro-batch by {length}"
            site = passes[weights.index(high)].site
            other = TraceLine("backward", "this one is divided", passes[weights.index(low)].site, update.step)
            draft = self._count_at(series, site, message, advice, f"their weights are {shown}", update, other)
            draft.severity = None if length > 2 else "note"  # half may be the weight that a second loss was given

    def _count_at(
        self,
        series: Accumulations,
        site: Site,
        message: str,
        advice: str,
        evidence: str,
        update: Update,
        *more: TraceLine,
    ) -> Draft:
        """Count a fault at a `backward()` line. `more` are further lines to show, unless they are that same line."""
        lines = [
            *(line for line in more if line.site != site),
            TraceLine("backward", "backward adds this loss's gradient", site, update.step),
            TraceLine("update", "the update applies the sum", update.site, update.step),
        ]
        fresh = Draft(
            site,
            message,
            advice,
            update.step,
            lines,
            evidence=evidence,
            min_count_to_report_at_end=_MIN_COUNT,
            min_count_to_report_live=_MIN_COUNT,
            last_ok_step=series.last_weighed,
        )
        draft = self.count_fault((site.file_line, message), (), lambda: fresh)
        if draft.count == _WEIGHED_UPDATES - 1:
            draft.evidence = f"{draft.evidence}; only the first {_WEIGHED_UPDATES} updates were weighed"
        return draft

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        drafts: dict[Line, Draft] = {}
        for series in self._series.values():
            if draft := judge(series):
                drafts.setdefault(draft.site.file_line, draft)
        yield from drafts.values()

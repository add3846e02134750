"""This module holds the rule `misweighted-grad`."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from operator import attrgetter

from gradwatch.ledger.facts import Applied
from gradwatch.ledger.records import Cohort, Pass, Update
from gradwatch.ledger.view import LedgerView
from gradwatch.model import fixes
from gradwatch.model.graph import GraphRead
from gradwatch.model.requests import Measurement
from gradwatch.model.subjects import Line, Site
from gradwatch.rules.common.queries import percent
from gradwatch.rules.engine.rule import PATIENCE, Draft, Outbox, Rule, TraceLine, on
from gradwatch.rules.state.loss_terms import Loss, Term, weigh

_WEIGHED_WINDOWS = 24
_MOST_PASSES = 64
_MOST_SITES = 32
_depth = attrgetter("grad.depth")
_NOTABLE, _LARGE = 0.05, 0.3
"""These are shares of an update's weight that go to the wrong samples."""


@dataclass(eq=False, slots=True)
class _Windows:
    """This holds the updates of one line that has applied several passes at once. A window is the passes of one
    update."""

    update: Site
    backward: Site
    first_step: int
    step: int = 0
    lengths: deque[int] = field(default_factory=lambda: deque(maxlen=256))
    """These are the numbers of accumulation steps of the latest updates, with 0 for one whose passes came from
    different lines."""
    times: Counter[int] = field(default_factory=Counter)
    began: dict[int, int] = field(default_factory=dict)
    """For each number of accumulation steps, this has how many updates have had it, and the step of the first."""
    weighed: int = 0
    weights: dict[int, float] = field(default_factory=dict)
    """For each number of accumulation steps, this has the weight that each pass of such an update had."""
    distortions: list[float] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    counts: list[tuple[float, ...]] = field(default_factory=list)
    is_of_tokens: bool = False


class MisweightedGrad(Rule):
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
    setup = """
        -     loss = …
        -     loss.backward()
        +     for inputs, targets in zip(x.chunk(4), y.chunk(4)):
        +         loss = nn.functional.mse_loss(model(inputs), targets) / 4
        +         loss.backward()
    """
    mistake = """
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
        self._windows: dict[Site, _Windows] = {}
        self._weighed: dict[int, Loss] = {}

    @on(GraphRead)
    def read(self, event: GraphRead) -> None:
        if self._windows and (loss := weigh(event.graph)):
            self._weighed[event.graph.number] = loss
        if len(self._weighed) > _MOST_PASSES:
            del self._weighed[list(self._weighed)[_MOST_PASSES // 2]]

    @on(Applied, if_routine=("_windows",))
    def applied(self, fact: Applied) -> None:
        cohort, update = max(fact.cohorts, key=_depth, default=None), fact.update
        if (
            not cohort
            or (cohort.grad.depth < 2 and not self._windows)
            or cohort.grad.applied_by
            or not cohort.grad.pending
        ):
            return
        if (windows := self._windows.get(update.site)) is None:
            if cohort.grad.depth < 2 or len(self._windows) >= _MOST_SITES:
                return
            windows = self._windows[update.site] = _Windows(update.site, cohort.grad.pending[-1].site, update.step)
        if windows.step == update.step:  # another optimizer's part in the same update
            return
        windows.step = update.step
        windows.lengths.append(
            length := cohort.grad.depth if cohort.grad.pending[0].source is cohort.grad.pending[-1].source else 0
        )
        if length in windows.times or len(windows.times) < _MOST_PASSES:
            windows.times[length] += 1
            windows.began.setdefault(length, update.step)
        if windows.weighed < _WEIGHED_WINDOWS:
            windows.weighed += 1
            self._weigh(windows, cohort, update)
            self.ask(Measurement.GRAPH, passes=2 * _MOST_PASSES if windows.weighed < _WEIGHED_WINDOWS else -1)

    def _weigh(self, windows: _Windows, cohort: Cohort, update: Update) -> None:
        passes, length = cohort.grad.pending, cohort.grad.depth
        losses = [loss for added in passes if (loss := self._weighed.pop(added.number, None))]
        if len(losses) < len(passes) or cohort.grad.is_foreign:  # the program may have weighted the sum itself
            return
        if self._find_repeats(passes, losses, update) or any(loss.keeps_graph for loss in losses):
            return
        if len({tuple(term.operation for term in loss.terms) for loss in losses}) > 1:
            return
        terms = [max(loss.terms, key=lambda term: term.is_of_tokens) for loss in losses]
        weights, is_one_line = [abs(term.weight) for term in terms], len({added.site for added in passes}) == 1
        if not min(weights):
            return
        if not math.isclose(min(weights), max(weights), rel_tol=1e-4):
            return self._find_unequal(passes, terms, length, update)
        if is_one_line and not (
            cohort.grad.read_at or cohort.grad.is_foreign
        ):  # or the program may have divided the sum
            windows.weights[length] = weights[0]
        is_one_mean = all(len(loss.terms) == 1 and loss.terms[0].items for loss in losses)
        if length > 2 and is_one_mean and all(term.divisors.count(length) > 1 for term in terms):
            message = f"each loss is divided twice by the {length} passes of its update"
            advice = "divide once: Accelerate, Lightning and DeepSpeed do it themselves"
            self._record(passes[-1].site, message, advice, f"each has a weight of {weights[0]:.3g}", update)
        counts = [term.items for term in terms if term.items]
        if is_one_line and len(counts) == len(terms) > 1:
            windows.distortions.append(sum(abs(n / sum(counts) - 1 / len(counts)) for n in counts) / 2)
            windows.counts.append(tuple(counts))
            windows.steps.append(update.step)
            windows.is_of_tokens = terms[0].is_of_tokens

    def _find_repeats(self, passes: Sequence[Pass], losses: Sequence[Loss], update: Update) -> bool:
        for (earlier, first), (later, second) in pairwise(zip(passes, losses)):
            again = {term.node: term.weight for term in second.terms}
            if first.keeps_graph and all(again.get(term.node, 0.0) * term.weight > 0 for term in first.terms):
                times = Counter(term.node for loss in losses for term in loss.terms if term.node in again)
                message = "a loss is back-propagated more than once in one update"
                advice = "call `backward()` on each loss once: on the micro-batch's own, or on the total at the end"
                evidence = f"the first loss of step {update.step} counts at least {max(times.values())} times"
                before = TraceLine("backward", "the loss is back-propagated", earlier.site, update.step)
                draft = self._record(later.site, message, advice, evidence, update, before)
                if first.terms == second.terms and len(later.owners) > 1:  # a pass for each optimizer only rescales
                    draft.severity = "note"
                return True
        return False

    def _find_unequal(self, passes: Sequence[Pass], terms: Sequence[Term], length: int, update: Update) -> None:
        if len({term.items for term in terms}) > 1 or length < 2:
            return
        weights = [abs(term.weight) for term in terms]
        low, high, shown = min(weights), max(weights), ", ".join(f"{weight:.3g}" for weight in weights)
        is_divided = [length in term.divisors for term in terms]
        if any(is_divided) and not all(is_divided) and math.isclose(high / low, length, rel_tol=1e-4):
            message = "like micro-batches get unequal weights in one update"
            advice = f"divide the loss of every micro-batch by {length}"
            site = passes[weights.index(high)].site
            other = TraceLine("backward", "this one is divided", passes[weights.index(low)].site, update.step)
            draft = self._record(site, message, advice, f"their weights are {shown}", update, other)
            draft.severity = None if length > 2 else "note"  # half may be the weight that a second loss was given

    def _record(self, site: Site, message: str, advice: str, evidence: str, update: Update, *more: TraceLine) -> Draft:
        lines = [
            *(line for line in more if line.site != site),
            TraceLine("backward", "backward adds this loss's gradient", site, update.step),
            TraceLine("update", "the update applies the sum", update.site, update.step),
        ]
        fresh = Draft(site, message, advice, update.step, lines, evidence=evidence, least=2, patience=2)
        draft = self.record((site.place, message), (), lambda: fresh)
        if draft.count == _WEIGHED_WINDOWS - 1:
            draft.evidence = f"{draft.evidence}; only the first {_WEIGHED_WINDOWS} updates were weighed"
        return draft

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        drafts: dict[Line, Draft] = {}
        for windows in self._windows.values():
            if draft := _cycle(windows) or _token_means(windows) or _odd_lengths(windows):
                drafts.setdefault(draft.site.place, draft)
        yield from drafts.values()


def _draft(
    windows: _Windows, site: Site, message: str, advice: str, evidence: str, is_large: bool, when: tuple[int, int]
) -> Draft:
    """`when` is the first step at which it happened, and how many times it has."""
    lines = [
        TraceLine("backward", "backward adds each micro-batch's gradient", windows.backward),
        TraceLine("update", "the update applies the sum", windows.update),
    ]
    draft = Draft(site, message, advice, when[0], lines, count=when[1], evidence=evidence)
    draft.severity, draft.patience = None if is_large else "note", PATIENCE if is_large else 1
    return draft


def _cycle(windows: _Windows) -> Draft | None:
    """`if step % n:` updates on every batch but each nth, which joins the next."""
    lengths = list(windows.lengths)
    doubles = [at for at, length in enumerate(lengths) if length == 2]
    if len(doubles) < 4 or not set(lengths) <= {1, 2}:
        return None
    gap, times = Counter(b - a for a, b in pairwise(doubles)).most_common(1)[0]
    weights = {round(weight, 6) for weight in windows.weights.values()}
    if gap < 2 or times < 0.7 * (len(doubles) - 1) or len(weights) != 1:
        return None
    message = f"updates take one batch at a time, and two in every {gap + 1}, where a fixed number is likely meant"
    advice = f"step when the count of batches `% {gap + 1} == 0`"
    evidence = f"the passes in successive updates number {', '.join(map(str, lengths[: min(2 * gap + 1, 12)]))}, …"
    # Only a loss that is divided by n shows that n passes were meant. A replay batch in every nth update looks alike.
    is_certain = weights == {round(1 / (gap + 1), 6)}
    draft = _draft(
        windows, windows.update, message, advice, evidence, is_certain, (windows.first_step, windows.times.total())
    )
    draft.fix = fixes.CloseWindowOnZero(windows.update)
    return draft


def _token_means(windows: _Windows) -> Draft | None:
    found = windows.distortions
    if len(found) < 2 or (share := sum(found) / len(found)) < _NOTABLE:
        return None
    items, worst = "tokens" if windows.is_of_tokens else "elements", windows.counts[found.index(max(found))]
    message = f"micro-batches with unequal numbers of {items} get equal weights, so the small ones count for too much"
    advice = f"sum the losses over the {items}, and divide by their number in the whole window"
    steps = [step for step, distortion in zip(windows.steps, found) if distortion]
    evidence = (
        f"{len(steps)} of the {len(found)} updates that were weighed, which misplaces {percent(share)} of the weight; "
        f"one window had {', '.join(f'{n:g}' for n in worst)}"
    )
    return _draft(windows, windows.backward, message, advice, evidence, False, (steps[0], len(steps)))


def _odd_lengths(windows: _Windows) -> Draft | None:
    """Where losses are summed, a short window is as it should be, and only a long one is odd."""
    seen, weights, total = windows.times, windows.weights, windows.times.total() - windows.times[0]
    divisor = next((n for n, weight in weights.items() if n > 1 and math.isclose(n * weight, 1, rel_tol=1e-4)), 0)
    usual = divisor or next((n for n in weights if n > 1 and 2 * seen[n] > total), 0)
    odd = {n for n in weights if usual and weights[n] == weights[usual] and (n > usual or (divisor and n < usual))}
    times = sum(seen[length] for length in odd)
    if times < 3:
        return None
    share = sum(abs(length / usual - 1) * seen[length] for length in odd) / total
    if windows.update.library and max(odd) < usual and share < _LARGE:
        return None  # this is how trainers end an epoch
    message = f"some updates add up {' or '.join(map(str, sorted(odd)))} passes, each weighted as one of {usual}"
    advice = "close the window at the end of each epoch, and divide by the passes that it really has"
    evidence = f"{times:,} of {total:,} updates, which misplaces {percent(share)} of the weight"
    is_large, first = (
        share >= _LARGE and bool(divisor) and 2 * times > total + 1,
        min(map(windows.began.__getitem__, odd & seen.keys())),
    )
    return _draft(windows, windows.update, message, advice, evidence, is_large, (first, times))

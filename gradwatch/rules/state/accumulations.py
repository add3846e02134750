"""This module judges the whole series of a run's gradient accumulations, for the rule `misweighted-grad`.

`misweighted_grad.py` keeps an `Accumulations` record for each line that updates, and calls `judge` on it at each
review. It finds a test of the batch counter that is the wrong way round, a mean of means over micro-batches of unequal
sizes, and updates that are weighted for another length. An update's *length* is its number of accumulation steps: the
backward passes that it adds up. A *draft* is a finding in the making; see `rules/engine/rule.py`.
"""

from __future__ import annotations

import math
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from gradwatch.model import fixes
from gradwatch.model.subjects import Site
from gradwatch.rules.common.queries import percent
from gradwatch.rules.engine.rule import PROVISIONAL_AFTER, Draft, TraceLine

_MOST_LENGTHS = 64
_NOTABLE, _LARGE = 0.05, 0.3
"""These are shares of an update's weight that go to the wrong samples. A mean of means is noted from the first on, and
odd lengths can be a warning from the second on.
"""


class MeanOfMeans(NamedTuple):
    """This is an update that gives equal weights to losses which are each a mean over `sizes` elements."""

    step: int
    sizes: tuple[float, ...]
    is_of_tokens: bool

    @property
    def misplaced(self) -> float:
        """Give the share of the weight that one mean over all the elements would have put elsewhere."""
        return sum(abs(size / sum(self.sizes) - 1 / len(self.sizes)) for size in self.sizes) / 2


@dataclass(eq=False, slots=True)
class Accumulations:
    """This holds the updates of one line, from the first that added up several passes."""

    update: Site
    backward: Site
    first_step: int
    last_step: int = 0
    lengths: deque[int] = field(default_factory=lambda: deque(maxlen=256))
    """These are the lengths of the latest updates, with 0 for one whose passes came from different lines."""
    times: Counter[int] = field(default_factory=Counter)
    began: dict[int, int] = field(default_factory=dict)
    """For each length, `times` counts the updates that have had it, and `began` has the step of the first."""
    loaders: set[Site | None] = field(default_factory=set)
    """These are the first two loaders that gave a pass its batch, with `None` for a pass that had no new batch."""
    weighed: int = 0
    """This counts the updates whose losses the rule tried to take apart. The fields below come only from those."""
    weights: dict[int, float] = field(default_factory=dict)
    """For each length, this has the weight that each pass of such an update had."""
    means: list[MeanOfMeans] = field(default_factory=list)

    def add(self, step: int, length: int) -> None:
        self.last_step = step
        self.lengths.append(length)
        if length in self.times or len(self.times) < _MOST_LENGTHS:
            self.times[length] += 1
            self.began.setdefault(length, step)


def judge(series: Accumulations) -> Draft | None:
    """Give a draft for the first fault that the series shows, if any."""
    return _inverted_test(series) or _unequal_means(series) or _odd_lengths(series)


def _draft(series: Accumulations, site: Site, message: str, advice: str, is_warning: bool) -> Draft:
    lines = [
        TraceLine("backward", "backward adds each micro-batch's gradient", series.backward),
        TraceLine("update", "the update applies the sum", series.update),
    ]
    draft = Draft(site, message, advice, series.first_step, lines)
    draft.severity, draft.min_count_to_report_live = (None, PROVISIONAL_AFTER) if is_warning else ("note", 1)
    return draft


def _inverted_test(series: Accumulations) -> Draft | None:
    """Find the lengths 1, 1, 2, 1, 1, 2, … that `if step % 4:` gives, where `if step % 4 == 0:` was meant."""
    lengths = list(series.lengths)
    doubles = [at for at, length in enumerate(lengths) if length == 2]
    if len(doubles) < 4 or not set(lengths) <= {1, 2}:
        return None
    [(gap, times)] = Counter(later - earlier for earlier, later in pairwise(doubles)).most_common(1)
    weights = {round(weight, 6) for weight in series.weights.values()}
    if gap < 2 or times < 0.7 * (len(doubles) - 1) or len(weights) != 1:
        return None
    period = gap + 1
    message = f"updates take one batch at a time, and two in every {period}, where a fixed number is likely meant"
    advice = f"step when the count of batches `% {period} == 0`"
    # A replay batch in every nth update gives the same lengths. So a warning needs a loss that is divided by n, or else
    # one loader that feeds every pass, which shows that an update was skipped. An epoch of three batches gives 2 and 1.
    is_skipping = len(series.loaders) == 1 and None not in series.loaders and gap > 2
    draft = _draft(series, series.update, message, advice, is_warning=is_skipping or weights == {round(1 / period, 6)})
    shown = ", ".join(map(str, lengths[: min(2 * gap + 1, 12)]))
    draft.evidence = f"the passes in successive updates number {shown}, …"
    draft.count, draft.fix = series.times.total(), fixes.StepOnZeroRemainder(series.update)
    return draft


def _unequal_means(series: Accumulations) -> Draft | None:
    """Find micro-batches of very different sizes whose mean losses are given equal weights."""
    means = series.means
    if len(means) < 2 or (share := sum(mean.misplaced for mean in means) / len(means)) < _NOTABLE:
        return None
    items, worst = "tokens" if means[-1].is_of_tokens else "elements", max(means, key=lambda mean: mean.misplaced)
    message = f"micro-batches with unequal numbers of {items} get equal weights, so the small ones count for too much"
    advice = f"sum the losses over the {items}, and divide by their number in the whole update"
    steps = [mean.step for mean in means if mean.misplaced]
    draft = _draft(series, series.backward, message, advice, is_warning=False)
    draft.first_step, draft.count = steps[0], len(steps)
    draft.evidence = (
        f"{len(steps)} of the {len(means)} updates that were weighed, which misplaces {percent(share)} of the weight; "
        f"one update had {', '.join(f'{size:g}' for size in worst.sizes)}"
    )
    return draft


def _odd_lengths(series: Accumulations) -> Draft | None:
    """Find updates whose passes are weighted for another length, as where the end of an epoch leaves some over.

    The usual length is the one that the losses are divided by, or else that of most updates. Where losses are summed
    without a division, a short update is as it should be, and only a long one is odd.
    """
    times, weights, total = series.times, series.weights, series.times.total() - series.times[0]
    divisor = next((n for n, weight in weights.items() if n > 1 and math.isclose(n * weight, 1, rel_tol=1e-4)), 0)
    if not (usual := divisor or next((n for n in weights if n > 1 and 2 * times[n] > total), 0)):
        return None
    odd = {n for n in weights if weights[n] == weights[usual] and (n > usual or (divisor and n < usual))}
    if (count := sum(times[length] for length in odd)) < 3:
        return None
    share = sum(abs(length / usual - 1) * times[length] for length in odd) / total
    if series.update.library and max(odd) < usual and share < _LARGE:
        return None  # this is how trainers end an epoch
    message = f"some updates add up {' or '.join(map(str, sorted(odd)))} passes, each weighted as one of {usual}"
    advice = "step at the end of each epoch too, and divide by the passes that the update really has"
    is_warning = share >= _LARGE and bool(divisor) and 2 * count > total + 1
    draft = _draft(series, series.update, message, advice, is_warning)
    draft.first_step, draft.count = min(series.began[length] for length in odd & times.keys()), count
    draft.evidence = f"{count:,} of {total:,} updates, which misplaces {percent(share)} of the weight"
    return draft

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
_NOTABLE_SHARE = 0.05
"""A mean of means is noted once this share of an update's weight, on average, goes to the wrong samples."""
_LARGE_SHARE = 0.3
"""Odd lengths can be a warning once they misplace this share of the weight."""
_LEAST_MEANS = 2
_LEAST_ODD_UPDATES = 3
_LEAST_DOUBLES = 4
_LEAST_REGULAR_SHARE = 0.7
"""An inverted test needs `_LEAST_DOUBLES` updates of two passes, with this share of the gaps between them equal."""
_MOST_LENGTHS_SHOWN = 12


class MeanOfMeans(NamedTuple):
    """This is an update that gives equal weights to losses which are each a mean over `sizes` elements."""

    step: int
    sizes: tuple[float, ...]
    is_of_tokens: bool

    @property
    def misplaced(self) -> float:
        """Return the share of the weight that one mean over all the elements would have put elsewhere."""
        return sum(abs(size / sum(self.sizes) - 1 / len(self.sizes)) for size in self.sizes) / 2


@dataclass(eq=False, slots=True)
class Accumulations:
    """This holds the updates that one line has made to one model, from the first that added up several passes."""

    update: Site
    backward: Site
    first_step: int
    last_step: int = 0
    lengths: deque[int] = field(default_factory=lambda: deque(maxlen=256))
    """These are the lengths of the latest updates, with 0 for one whose passes came from different lines."""
    times: Counter[int] = field(default_factory=Counter)
    first_step_of: dict[int, int] = field(default_factory=dict)
    """For each length, `times` counts the updates that have had it, and `first_step_of` has the step of the first."""
    loaders: set[Site | None] = field(default_factory=set)
    """These are the first two loaders that gave a pass its batch, with `None` for a pass that had no new batch."""
    weighed: int = 0
    """This counts the updates for which the rule tried to read the losses' weights from their graphs. The fields below
    come only from those."""
    last_weighed: int = 0
    """This is the latest step whose weights could be read."""
    weights: dict[int, float] = field(default_factory=dict)
    """For each length, this has the weight that each pass of such an update had."""
    means: list[MeanOfMeans] = field(default_factory=list)

    def add(self, step: int, length: int) -> None:
        """Count an update of `length` passes, or of passes from different lines if `length` is 0."""
        self.last_step = step
        self.lengths.append(length)
        if length in self.times or len(self.times) < _MOST_LENGTHS:
            self.times[length] += 1
            self.first_step_of.setdefault(length, step)


def judge(series: Accumulations) -> Draft | None:
    """Return a draft for the first fault that the series shows, if any."""
    return _inverted_test(series) or _unequal_means(series) or _odd_lengths(series)


def _draft(series: Accumulations, site: Site, message: str, advice: str, is_warning: bool) -> Draft:
    lines = [
        TraceLine("backward", "backward adds each micro-batch's gradient", series.backward),
        TraceLine("update", "the update applies the sum", series.update),
    ]
    draft = Draft(site, message, advice, series.first_step, lines)
    if is_warning:
        draft.min_count_to_report_live = PROVISIONAL_AFTER
    else:
        draft.severity = "note"
    return draft


def _inverted_test(series: Accumulations) -> Draft | None:
    """Find the lengths 1, 1, 2, 1, 1, 2, … that `if step % 4:` gives, where `if step % 4 == 0:` was meant."""
    lengths = list(series.lengths)
    doubles = [index for index, length in enumerate(lengths) if length == 2]
    if len(doubles) < _LEAST_DOUBLES or not set(lengths) <= {1, 2}:
        return None
    [(gap, times)] = Counter(later - earlier for earlier, later in pairwise(doubles)).most_common(1)
    weights = {round(weight, 6) for weight in series.weights.values()}
    if gap < 2 or times < _LEAST_REGULAR_SHARE * (len(doubles) - 1) or len(weights) != 1:
        return None
    period = gap + 1
    message = f"updates take one batch at a time, and two in every {period}, where a fixed number is likely meant"
    advice = f"step when the count of batches `% {period} == 0`"
    # A replay batch in every nth update gives the same lengths. So a warning needs a loss that is divided by n, or else
    # one loader that feeds every pass, which shows that an update was skipped. An epoch of three batches gives 2 and 1.
    is_skipping = len(series.loaders) == 1 and None not in series.loaders and gap > 2
    is_divided_by_period = weights == {round(1 / period, 6)}
    draft = _draft(series, series.update, message, advice, is_warning=is_skipping or is_divided_by_period)
    shown = ", ".join(map(str, lengths[: min(2 * gap + 1, _MOST_LENGTHS_SHOWN)]))
    draft.evidence = f"the passes in successive updates number {shown}, …"
    draft.count = series.times.total()
    draft.fix = fixes.StepOnZeroRemainder(series.update)
    return draft


def _unequal_means(series: Accumulations) -> Draft | None:
    """Find micro-batches of very different sizes whose mean losses are given equal weights."""
    means = series.means
    if len(means) < _LEAST_MEANS:
        return None
    share = sum(mean.misplaced for mean in means) / len(means)
    if share < _NOTABLE_SHARE:
        return None
    items = "tokens" if means[-1].is_of_tokens else "elements"
    worst = max(means, key=lambda mean: mean.misplaced)
    message = f"micro-batches with unequal numbers of {items} get equal weights, so the small ones count for too much"
    advice = f"sum the losses over the {items}, and divide by their number in the whole update"
    steps = [mean.step for mean in means if mean.misplaced]
    draft = _draft(series, series.backward, message, advice, is_warning=False)
    draft.first_step = steps[0]
    draft.last_ok_step = max((mean.step for mean in means if mean.step < steps[0] and not mean.misplaced), default=0)
    draft.count = len(steps)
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
    times = series.times
    weights = series.weights
    total = times.total() - times[0]  # without the updates whose passes came from different lines
    divisor = next((n for n, weight in weights.items() if n > 1 and math.isclose(n * weight, 1, rel_tol=1e-4)), 0)
    majority = next((n for n in weights if n > 1 and 2 * times[n] > total), 0)
    usual = divisor or majority
    if not usual:
        return None
    weighted_as_usual = [length for length in weights if weights[length] == weights[usual]]
    odd = {length for length in weighted_as_usual if length > usual or (divisor and length < usual)}
    count = sum(times[length] for length in odd)
    if count < _LEAST_ODD_UPDATES:
        return None
    share = sum(abs(length / usual - 1) * times[length] for length in odd) / total
    if series.update.library and max(odd) < usual and share < _LARGE_SHARE:
        return None  # this is how a library's trainer ends an epoch
    message = f"some updates add up {' or '.join(map(str, sorted(odd)))} passes, each weighted as one of {usual}"
    advice = "step at the end of each epoch too, and divide by the passes that the update really has"
    are_most_odd = 2 * count > total + 1
    is_warning = share >= _LARGE_SHARE and bool(divisor) and are_most_odd
    draft = _draft(series, series.update, message, advice, is_warning)
    draft.first_step = min(series.first_step_of[length] for length in odd & times.keys())
    draft.count = count
    draft.evidence = f"{count:,} of {total:,} updates, which misplaces {percent(share)} of the weight"
    return draft

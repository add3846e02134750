"""This probe measures whether a classifier's predictions fit their own labels any better than those of other samples.

If they do not, the model has learnt nothing from its inputs, which the rule `flat-loss` uses as evidence. The scores
and the labels come from the tensors that the loss function has saved for backward. It runs on some sampled steps, and
only if exactly one term of the loss is a cross entropy, binary or not, that is reduced to a scalar.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from gradwatch.model.losses import BINARY, NLL
from gradwatch.model.measures import FitMeasured
from gradwatch.model.subjects import Site
from gradwatch.observe import devices, graph, private, reading, values
from gradwatch.observe.private import Node
from gradwatch.observe.probes.probe import Probe, Trigger
from gradwatch.observe.reading import Array, Pending
from gradwatch.observe.tracking.running import RunningPass

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_MOST_ROWS = 128
_FEWEST_ROWS = 4
_SMALLEST_GAP = 6
"""At least this many passes lie between two measurements of one `backward()` line."""
_MOST_SITES = 64
_Losses = Pending[list[float]]
"""This is the mean loss of some rows against their own labels and against each other's, or nothing if the labels are
alike."""


class Predictions(Probe):
    active_on = (Trigger.SAMPLED_STEP,)
    needed_by_rules = ("flat-loss",)

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._measured_at: dict[Site, int] = {}

    def before_backward(self, running: RunningPass) -> None:
        site, known = running.shape.site, self._measured_at
        is_due = running.number >= known[site] + _SMALLEST_GAP if site in known else len(known) < _MOST_SITES
        if not is_due or private.is_intercepted():
            return
        known[site] = running.number
        terms = [
            top for top in graph.linear_part(running.graph.roots) if graph.operation_of(type(top)) in (*NLL, *BINARY)
        ]
        if len(terms) != 1 or private.is_custom(terms[0]) or not private.is_scalar(terms[0]):
            return  # a loss that is weighed for each sample, as a policy's is, need not fit its labels
        if losses := _losses(terms[0]):
            site = self.observer.shapes.origin(terms[0], running.shape).site
            self.observer.queue.later([losses], self._emit, running.number, site, losses)

    def _emit(self, number: int, site: Site, losses: _Losses) -> None:
        if losses.value() and all(map(math.isfinite, losses.value())):
            self.observer.emit(FitMeasured(number, site, *losses.value()))


@torch.no_grad()
def _losses(node: Node) -> _Losses | None:
    try:
        scores, labels = private.plain_saved(node, "self"), private.plain_saved(node, "target")
    except RuntimeError:  # freed, or changed in place: the pass itself will say so
        return None
    if scores is None or labels is None or (scores := values.readable(scores)) is None:
        return None
    if not (values.is_ordinary(labels) and devices.has_values(labels) and labels.ndim):
        return None
    operation = graph.operation_of(type(node))
    if operation in NLL:
        return _of_classes(scores, labels, private.attribute(node, "ignore_index"))
    return _of_binary(scores, labels, operation.endswith("Logits"))


def _of_classes(scores: Tensor, labels: Tensor, ignored: int) -> _Losses | None:
    """Measure the losses of `nll_loss` on some rows. `scores` are log-probabilities."""
    if scores.ndim != labels.ndim + 1 or labels.numel() < _FEWEST_ROWS:
        return None
    flat = labels.flatten().long()
    is_trained = (flat != ignored) & (flat >= 0) & (flat < scores.shape[1])
    places, total = values.evenly_among(is_trained, min(_MOST_ROWS, len(flat)))
    chosen, rest = flat[places].clamp(0, scores.shape[1] - 1), labels.numel() // len(labels)
    by_place = scores.reshape(len(labels), scores.shape[1], rest)
    table = by_place[places[:, None] // rest, chosen, places[:, None] % rest]  # each row's score for each row's label

    def means(arrays: list[Array]) -> list[float]:
        rows, classes, [count], found = arrays
        _, distinct = np.unique(rows, return_index=True)
        if count < _FEWEST_ROWS or (classes == classes[0]).all():
            return []
        square = found.reshape(len(rows), -1)[np.ix_(distinct, distinct)]
        with np.errstate(all="ignore"):
            return [-float(square.diagonal().mean()), -float(square.mean())]

    return reading.read([places, chosen, total, table]).then(means)


def _of_binary(scores: Tensor, labels: Tensor, are_logits: bool) -> _Losses | None:
    """Measure the losses of a binary cross entropy on some rows."""
    if scores.shape != labels.shape or len(labels) < _FEWEST_ROWS:
        return None
    stride = -(-len(labels) // _MOST_ROWS)
    scores, labels = (x[::stride].unsqueeze(-1).flatten(1) for x in (scores, labels))
    scores, labels = (x[:, :: -(-x.shape[1] // _MOST_ROWS)].float() for x in (scores, labels))
    logits = scores if are_logits else scores.logit(1e-7)
    base, variety = torch.nn.functional.softplus(logits), (labels - labels[0]).abs().max()
    means = reading.scalars(variety, (base - logits * labels).mean(), (base - logits * labels.mean(0)).mean())
    return means.then(lambda found: found[1:] if found[0] else [])

"""This *probe*, a check that runs on only some steps, measures whether a classifier's predictions fit their own labels
any better than those of other samples.

If they do not, the model has learnt nothing from its inputs, which the rule `flat-loss` uses as evidence. It gets both
losses in a `FitMeasured`. The scores and the labels come from the tensors that the loss function has saved for
backward. The probe runs on some of the steps that are *sampled* for slow checks, and only if exactly one term of the
loss is a cross entropy, binary or not, that is reduced to a scalar.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from gradwatch.model.losses import BINARY, NLL
from gradwatch.model.measures import FitMeasured
from gradwatch.model.subjects import Optimizer, Site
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
"""At least this many passes lie between two measurements of one model at one `backward()` line."""
_MOST_SITES = 64
_MOST_MODELS = 8
"""The further models of a line share one gap between their measurements."""
_Losses = Pending[list[float]]
"""This holds two mean losses of some rows: against their own labels, and against all those rows' labels. It is empty if
the labels are all alike, or too few."""


class Predictions(Probe):
    active_on = (Trigger.SAMPLED_STEP,)
    needed_by_rules = ("flat-loss",)

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._measured_at: dict[Site, dict[frozenset[Optimizer | None], int]] = {}
        """For each line, this has the latest measured pass of each model, which is known by its optimizers."""

    def before_backward(self, running: RunningPass) -> None:
        site, model = running.shape.site, frozenset(running.state.owners)
        if site not in self._measured_at and len(self._measured_at) >= _MOST_SITES:
            return
        measured_at = self._measured_at.setdefault(site, {})
        if model not in measured_at and len(measured_at) >= _MOST_MODELS:
            model = frozenset()
        is_due = model not in measured_at or running.number >= measured_at[model] + _SMALLEST_GAP
        if not is_due or private.is_intercepted():  # a dispatch mode or a transform would see our operations
            return
        measured_at[model] = running.number
        terms = [
            node for node in graph.linear_part(running.graph.roots) if graph.operation_of(type(node)) in (*NLL, *BINARY)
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
    # A row is one labelled position, such as a token. A fixed number of them is picked, perhaps with repeats, so that
    # the host need not wait to learn how many have a label.
    rows, labelled_count = values.evenly_among(is_trained, min(_MOST_ROWS, len(flat)))
    classes = flat[rows].clamp(0, scores.shape[1] - 1)
    per_sample = labels.numel() // len(labels)
    by_position = scores.reshape(len(labels), scores.shape[1], per_sample)
    # This holds each row's score for each row's label, so its diagonal has the scores for their own.
    table = by_position[rows[:, None] // per_sample, classes, rows[:, None] % per_sample]
    return reading.read([rows, classes, labelled_count, table]).then(_mean_losses)


def _mean_losses(arrays: list[Array]) -> list[float]:
    rows, classes, [labelled_count], table = arrays
    _, distinct = np.unique(rows, return_index=True)
    if labelled_count < _FEWEST_ROWS or (classes == classes[0]).all():
        return []
    square = table.reshape(len(rows), -1)[np.ix_(distinct, distinct)]
    with np.errstate(all="ignore"):
        return [-float(square.diagonal().mean()), -float(square.mean())]


def _of_binary(scores: Tensor, labels: Tensor, are_logits: bool) -> _Losses | None:
    """Measure the losses of a binary cross entropy on some rows."""
    if scores.shape != labels.shape or len(labels) < _FEWEST_ROWS:
        return None
    scores, labels = _thinned(scores), _thinned(labels)
    logits = scores if are_logits else scores.logit(1e-7)
    softplus = torch.nn.functional.softplus(logits)
    label_spread = (labels - labels[0]).abs().max()
    own_loss = (softplus - logits * labels).mean()
    shuffled_loss = (softplus - logits * labels.mean(0)).mean()  # the loss is linear in the label
    return reading.scalars(label_spread, own_loss, shuffled_loss).then(_unless_alike)


def _thinned(tensor: Tensor) -> Tensor:
    """Return a matrix of floats with at most `_MOST_ROWS` of the samples, and at most as many elements of each."""
    matrix = tensor[:: math.ceil(len(tensor) / _MOST_ROWS)].unsqueeze(-1).flatten(1)
    return matrix[:, :: math.ceil(matrix.shape[1] / _MOST_ROWS)].float()


def _unless_alike(numbers: list[float]) -> list[float]:
    label_spread, *losses = numbers
    return losses if label_spread else []

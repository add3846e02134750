"""Measures whether a classifier's predictions fit their own labels any better than those of the other samples."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gradwatch.model.losses import NLL
from gradwatch.model.measures import FitMeasured
from gradwatch.model.subjects import Site
from gradwatch.observe import devices, graph, private, values
from gradwatch.observe.private import Node
from gradwatch.observe.probes.probe import Probe, ProbeContext, Trigger
from gradwatch.observe.tracking.running import Running

_BINARY = ("BinaryCrossEntropy", "BinaryCrossEntropyWithLogits")
_MOST_ROWS = 128
_FEWEST_ROWS = 4
_SMALLEST_GAP = 6
_MOST_SITES = 64


class Predictions(Probe):
    triggers = (Trigger.SAMPLED_STEP,)
    needed_by = ("flat-loss",)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._measured_at: dict[Site, int] = {}

    def before_backward(self, running: Running) -> None:
        site, known = running.shape.site, self._measured_at
        is_due = running.number >= known[site] + _SMALLEST_GAP if site in known else len(known) < _MOST_SITES
        if not is_due or private.is_intercepted():
            return
        known[site] = running.number
        terms = [one for one in graph.spine(running.graph.roots) if graph.operation_of(type(one)) in (*NLL, *_BINARY)]
        if len(terms) != 1 or private.is_custom(terms[0]) or not private.is_scalar(terms[0]):
            return  # a loss that is weighed for each sample, as a policy's is, need not fit its labels
        if (losses := _losses(terms[0])) and all(map(math.isfinite, losses)):
            origin = self.context.shapes.origin(terms[0], running.shape)
            self.context.emit(FitMeasured(running.number, origin.site, *losses))


@torch.no_grad()
def _losses(node: Node) -> list[float] | None:
    """The mean loss of some rows against their own labels, and against each other's."""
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


def _of_classes(scores: Tensor, labels: Tensor, ignored: int) -> list[float] | None:
    if scores.ndim != labels.ndim + 1:
        return None
    places = ((labels != ignored) & (labels >= 0) & (labels < scores.shape[1])).nonzero()
    places = places[:: max(1, -(-len(places) // _MOST_ROWS))]
    chosen = labels[tuple(places.T)].long()
    if len(chosen) < _FEWEST_ROWS or bool((chosen == chosen[0]).all()):
        return None
    first, *rest = places.T.unsqueeze(-1)
    table = scores[(first, chosen, *rest)].float()  # each row's score for each row's label
    return [-table.diagonal().mean().item(), -table.mean().item()]


def _of_binary(scores: Tensor, labels: Tensor, are_logits: bool) -> list[float] | None:
    if scores.shape != labels.shape or len(labels) < _FEWEST_ROWS:
        return None
    stride = -(-len(labels) // _MOST_ROWS)
    scores, labels = (x[::stride].unsqueeze(-1).flatten(1) for x in (scores, labels))
    scores, labels = (x[:, :: -(-x.shape[1] // _MOST_ROWS)].float() for x in (scores, labels))
    if bool((labels == labels[0]).all()):
        return None
    logits = scores if are_logits else scores.logit(1e-7)
    base = torch.nn.functional.softplus(logits)
    return [(base - logits * labels).mean().item(), (base - logits * labels.mean(0)).mean().item()]

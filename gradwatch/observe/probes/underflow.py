"""This *probe*, a check that runs on only some steps, measures how much of a backward pass's gradient is lost where it
is first cast to float16. It sends `Underflow` to the rule `underflowed-grad`.

It hooks the casts that are nearest the loss, and reports the share of the gradient's summed magnitude that rounds to
zero there, with the *leaves* (trained tensors) whose gradient comes through each cast. It also reports a pass that lost
nothing. It runs on the few steps that are *sampled* for slow checks, but not under a `GradScaler` or compiled autograd.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from gradwatch.model.state_events import Underflow
from gradwatch.model.subjects import NOWHERE, Leaves, Site
from gradwatch.observe import private, reading, values
from gradwatch.observe.graph import children
from gradwatch.observe.node_hooks import Grads, NodeHooks
from gradwatch.observe.private import AccumulateGrad, Node
from gradwatch.observe.probes.probe import Probe, Trigger
from gradwatch.observe.reading import Pending
from gradwatch.observe.tracking.leaves import leaves_of
from gradwatch.observe.tracking.running import RunningPass

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_MOST_CASTS = 16
_SAMPLE = 1 << 16


class _Cast(NamedTuple):
    """This is where one cast stands in the graph."""

    site: Site
    leaves: Leaves
    """These are the leaves whose gradient comes through no other cast, or if there are none, all that it feeds."""
    has_own_leaves: bool


class Underflows(Probe):
    active_on = (Trigger.SAMPLED_STEP,)
    needed_by_rules = ("underflowed-grad",)

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._checks: dict[RunningPass, _Check] = {}

    def before_backward(self, running: RunningPass) -> None:
        if casts := _first_casts(running, self.observer.scaled):
            self._checks[running] = _Check(casts[:_MOST_CASTS])

    def after_backward(self, running: RunningPass) -> None:
        if (check := self._checks.pop(running, None)) is None:
            return
        check.hooks.remove()
        if not check.sums:
            return
        sums = reading.read(list(check.sums.values()))
        casts = []
        for node in check.sums:
            below = _leaves_below([node])
            below_others = _leaves_below([other for other in check.casts if other is not node])
            own = [leaf for key, leaf in below.items() if key not in below_others]
            site = self.observer.shapes.locate(running.shape, running.graph.nodes.index(node)).origin.site
            leaves = leaves_of(self.observer.registry.find_all(own or list(below.values())).tracked)
            casts.append(_Cast(site, leaves, has_own_leaves=bool(own)))
        self.observer.queue.later([sums], self._emit, running.shape.site, casts, sums)

    def _emit(self, backward: Site, casts: list[_Cast], sums: Pending[list[Any]]) -> None:
        """Send an event for each cast that lost some gradient, or a single empty one if none did. Send nothing if the
        gradient was all zeros, or not finite.

        For a cast without leaves of its own, the lost share is taken of the gradient at all the casts together.
        """
        figures = list(map(reading.listed, sums.value()))
        total = sum(whole for _, whole, _ in figures)
        if not math.isfinite(total):
            return
        for cast, (lost, whole, count) in zip(casts, figures):
            if lost:
                share = lost / (whole if cast.has_own_leaves else total)
                self.observer.emit(Underflow(cast.leaves, share, whole / count, cast.site, backward))
        if total and not any(lost for lost, _, _ in figures):
            self.observer.emit(Underflow((), share=0.0, typical=0.0, cast=NOWHERE, backward=backward))

    def close(self) -> None:
        self._checks.clear()


class _Check:
    """This holds the hooks on one pass's casts, and what they have measured."""

    def __init__(self, casts: Sequence[Node]) -> None:
        self.casts = casts
        self.sums: dict[Node, Tensor] = {}
        """For each cast, this holds three figures of a sample of the gradient: the sum of the magnitudes that round to
        zero in float16, the sum of all magnitudes, and the number of elements that were not zero."""
        self.hooks = NodeHooks(((cast, cast) for cast in casts), self._measure)

    def _measure(self, cast: Node, grad_inputs: Grads, grad_outputs: Grads) -> None:
        grad = grad_outputs[0]
        dense = None if grad is None else values.readable(grad)
        if dense is not None and not dense.is_complex():
            magnitudes = values.sample(dense, _SAMPLE).abs()
            lost = magnitudes.masked_fill(magnitudes.half() != 0, 0).sum()
            self.sums[cast] = torch.stack([lost, magnitudes.sum(), magnitudes.count_nonzero().to(lost)])


def _first_casts(running: RunningPass, scaled: Collection[int]) -> list[Node]:
    """Return the casts that are nearest the loss. The list is empty under a `GradScaler`, which keeps the gradient as
    large as it can be. `scaled` has the sequence numbers of the nodes that `GradScaler.scale` has lately made."""
    has_casts = any(kind.__name__ == private.CAST_NODE for kind in set(running.shape.kinds))
    if not has_casts or private.is_autograd_compiled() or not set(scaled).isdisjoint(running.shape.numbers):
        return []
    nodes = [node for node in running.graph.nodes if type(node).__name__ == private.CAST_NODE]
    narrowing = set(filter(private.narrows_to_half, nodes))
    if not narrowing:
        return []
    casts, waiting, seen = [], list(running.graph.roots), set()
    for node in waiting:
        if node in narrowing:
            casts.append(node)
        elif not private.takes_half(node):
            waiting += (child for child in children(node) if child not in seen)
            seen.update(children(node))
    return casts


def _leaves_below(tops: Sequence[Node]) -> dict[int, Tensor]:
    """Return the leaves that these nodes were computed from, by `id`."""
    nodes, seen = list(tops), set(tops)
    for node in nodes:
        nodes += (child for child in children(node) if child not in seen)
        seen.update(children(node))
    return {id(node.variable): node.variable for node in nodes if type(node) is AccumulateGrad}

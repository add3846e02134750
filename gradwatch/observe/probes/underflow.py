"""Measures how much of a pass's gradient is lost where it is first cast to float16."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from gradwatch.model.state_events import Underflow
from gradwatch.observe import private, values
from gradwatch.observe.context import Context
from gradwatch.observe.graph import children
from gradwatch.observe.private import AccumulateGrad, Node
from gradwatch.observe.tracking.leaves import leaves_of
from gradwatch.observe.tracking.running import Running

_MOST_CASTS = 16
_SAMPLE = 1 << 16
_WORTH_TELLING = 0.01
Grads = Sequence[Tensor | None]


class UnderflowCheck:
    """Hooks on the casts that are nearest the loss, for the length of one pass. They only read."""

    def __init__(self, running: Running, casts: Sequence[Node]) -> None:
        self._shape = running.shape
        self._nodes = running.graph.nodes
        self._casts = casts
        self._sizes: dict[int, tuple[float, float, float]] = {}
        """For each cast: the size that was lost, the whole size, and the number of elements that were not zero."""
        self._handles = [node.register_hook(functools.partial(self._measure, at)) for at, node in enumerate(casts)]

    @classmethod
    def start(cls, running: Running, scaled: Collection[int]) -> UnderflowCheck | None:
        """`None` without such a cast, and under a `GradScaler`, which keeps the gradient as large as it can be."""
        has_casts = any(kind.__name__ == private.CAST_NODE for kind in set(running.shape.kinds))
        if not has_casts or private.is_autograd_compiled() or not set(scaled).isdisjoint(running.shape.numbers):
            return None
        nodes = [node for node in running.graph.nodes if type(node).__name__ == private.CAST_NODE]
        if not (narrowing := set(filter(private.narrows_to_half, nodes))):
            return None
        casts, waiting, seen = [], list(running.graph.roots), set()
        for node in waiting:
            if node in narrowing:
                casts.append(node)
            elif not private.takes_half(node):
                waiting += (child for child in children(node) if child not in seen)
                seen.update(children(node))
        return cls(running, casts[:_MOST_CASTS]) if casts else None

    def _measure(self, index: int, made: Grads, given: Grads) -> None:
        with private.without_torch_function():
            if given[0] is None or (dense := values.readable(given[0])) is None or dense.is_complex():
                return
            sizes = values.sample(dense, _SAMPLE).abs()
            lost = sizes.masked_fill(sizes.half() != 0, 0).sum()
            self._sizes[index] = tuple(torch.stack([lost, sizes.sum(), sizes.count_nonzero().to(lost)]).tolist())

    def close(self, context: Context) -> Iterator[Underflow]:
        for handle in self._handles:
            handle.remove()
        for index, (lost, whole, count) in self._sizes.items():
            if math.isfinite(whole) and lost > _WORTH_TELLING * whole:
                cast = self._casts[index]
                below, others = _leaves_below([cast]), _leaves_below([one for one in self._casts if one is not cast])
                own = [x for key, x in below.items() if key not in others] or list(below.values())
                site = context.shapes.place(self._shape, self._nodes.index(cast)).origin.site
                leaves = leaves_of(context.registry.find_all(own).tracked)
                yield Underflow(leaves, lost / whole, whole / count, site, self._shape.site)


def _leaves_below(tops: Sequence[Node]) -> dict[int, Tensor]:
    nodes, seen = list(tops), set(tops)
    for node in nodes:
        nodes += (child for child in children(node) if child not in seen)
        seen.update(children(node))
    return {id(node.variable): node.variable for node in nodes if type(node) is AccumulateGrad}

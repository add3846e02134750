"""This module finds the samples behind a step that went wrong. It runs only then, so it may wait for the device."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradwatch.model.incidents import RankedBy, Suspects
from gradwatch.model.subjects import Leaf, Leaves
from gradwatch.observe import outliers, private, reading, values
from gradwatch.observe.graph import Graph, children, operation_of
from gradwatch.observe.loaders import Batch
from gradwatch.observe.node_hooks import Grads, NodeHooks
from gradwatch.observe.private import Node
from gradwatch.observe.probes.probe import Probe, Trigger
from gradwatch.observe.tracking.running import Running

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_LAYERS, _VIEWS = ("Linear", "Convolution", "Recurrent", "Embedding", "Mv"), ("View", "UnsafeView")
_MOST_LAYERS, _MOST_LISTED = 3, 8
_CLEAR_SHARE, _CLEAR_DISTANCE, _FEWEST_ROWS = 0.6, 3.0, 4


class _Ranking(NamedTuple):
    by: RankedBy
    scores: Any
    stands_out: bool


class SuspectRows(Probe):
    """On a pass whose loss is known to be odd, it notes each row's part in the gradient of the last layers."""

    triggers = (Trigger.ODD_LOSS,)

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._hooks: NodeHooks[int] | None = None
        self._number = 0
        self._squares: dict[int, Tensor] = {}
        """For each layer, by its distance from the loss, this holds the gradient's norm over all but two axes."""

    def before_backward(self, running: Running) -> None:
        if not private.is_autograd_compiled():  # the compiler would trace our hooks
            self._number, self._squares = running.number, {}
            self._hooks = NodeHooks(enumerate(_last_layers(running.graph)), self._note)

    def _note(self, place: int, made: Grads, given: Grads) -> None:
        if given and given[0] is not None and (grad := values.readable(given[0])) is not None and grad.dim():
            flat = grad.reshape(*grad.shape[: 2 if grad.dim() > 2 else 1], -1)
            dtype = torch.promote_types(flat.dtype, torch.float32)
            self._squares[place] = torch.linalg.vector_norm(flat, dim=-1, dtype=dtype)

    def after_backward(self, running: Running) -> None:
        self.close()

    def close(self) -> None:
        hooks, self._hooks = self._hooks, None
        if hooks:
            hooks.remove()

    def behind(self, passes: Sequence[int]) -> Suspects:
        """Rank the samples of these passes. Where several batches took part, the one with the best lead is named."""
        with np.errstate(all="ignore"), torch.no_grad():
            batches = self.observer.loaders.behind(passes)
            measured = sorted(self._squares.items()) if list(passes) == [self._number] else []
            squares = [reading.array(norms).astype(float) ** 2 for _, norms in measured]
            if not batches:
                return _named(_by_gradient(squares, len(squares[0]) if squares else 0), None)
            ranked = [(self._rank(batch, squares if len(batches) == 1 else []), batch) for batch in batches]
            ranking, batch = max(ranked, key=lambda pair: _strength(pair[0]))
            verdicts = [_is_finite(batch) for batch in batches]
            is_finite = False if False in verdicts else None if None in verdicts else True
            return _named(ranking, batch)._replace(is_batch_finite=is_finite)

    def _rank(self, batch: Batch, squares: list[Any]) -> _Ranking | None:
        numbers = batch.sample_numbers()
        count = len(numbers) if numbers else next((len(x) for _, x in batch.tensors if x.dim()), 0)
        before = [other for other in self.observer.loaders.batches if other.stream.site == batch.stream.site]
        by_values = _by_values(batch, before[: before.index(batch)], count)
        by_gradient = _by_gradient(squares, count)
        if by_values and by_values.stands_out and (by_values.by == "nonfinite" or not by_gradient):
            return by_values
        if by_values and by_values.stands_out and by_gradient and not by_gradient.stands_out:
            return by_values
        return by_gradient or by_values

    def norms(self, leaves: Leaves, squares: Sequence[float | None] | None) -> Mapping[Leaf, float]:
        """Give the norm of each leaf's gradient in the update that is being booked, which came with these squares."""
        if self.observer.queue.is_delivering:  # `.grad` holds a later step's by now
            known = zip(leaves, squares) if squares and len(squares) == len(leaves) else ()
            return {leaf: math.sqrt(square) for leaf, square in known if square is not None}
        wanted = set(leaves)
        grads = {tracked.leaf: private.get_grad(x) for tracked, x in self.observer.registry.living().items()}
        present = {leaf: grad for leaf, grad in grads.items() if leaf in wanted and grad is not None}
        norms = zip(present, reading.norms(list(present.values())).value())
        return {leaf: norm for leaf, norm in norms if norm is not None}


def _last_layers(graph: Graph) -> list[Node]:
    """Give the layers nearest to the loss. A linear layer's output gets its axes back from a view, which stands in."""
    found: dict[Node, Node] = {}
    for node in graph.nodes:
        operation, below = operation_of(type(node)), children(node)
        if operation in _VIEWS and below and operation_of(type(below[0])) == "Linear":
            found.setdefault(below[0], node)
        elif operation in _LAYERS:
            found.setdefault(node, node)
        if len(found) == _MOST_LAYERS:
            break
    return list(found.values())


def _by_gradient(squares: list[Any], count: int) -> _Ranking | None:
    for matrix in squares:
        if count and count in matrix.shape:
            rows = matrix if matrix.ndim == 1 else matrix.sum(1 if len(matrix) == count else 0)
            if (broken := ~np.isfinite(rows)).any():
                return _Ranking("gradient", broken * np.inf, True) if 2 * broken.sum() <= count else None
            if rows.sum():
                shares = rows / rows.sum()
                return _Ranking("gradient", shares, count >= _FEWEST_ROWS and shares.max() >= _CLEAR_SHARE)
    return None


def _by_values(batch: Batch, before: list[Batch], count: int) -> _Ranking | None:
    earlier = defaultdict(list)
    for other in before:
        numbers = other.sample_numbers()
        for path, rows in _matrices(other, len(numbers) if numbers else count):
            earlier[path].append(rows)
    if not (found := [outliers.scores(rows, earlier[path]) for path, rows in _matrices(batch, count)]):
        return None
    if (nonfinite := np.any([scores.nonfinite for scores in found], 0)).any():
        return _Ranking("nonfinite", nonfinite * np.inf, True)
    distances = np.max([scores.distances for scores in found], 0)
    is_few = 2 * np.sum(distances > max(distances.max() / 10, 0)) <= max(count, 2)
    return _Ranking("values", distances, distances.max() >= _CLEAR_DISTANCE and is_few)


def _matrices(batch: Batch, count: int) -> Iterator[tuple[object, Any]]:
    """Give each tensor that has an axis of `count` samples first or second, with one row for each sample."""
    usable = [(path, x) for path, x in batch.tensors if count in x.shape[:2] and x.numel() and not x.is_complex()]
    for (path, tensor), flat in zip(usable, reading.read([tensor for _, tensor in usable]).value()):
        array = flat.reshape(tuple(tensor.shape))
        yield path, (array if len(array) == count else array.swapaxes(0, 1)).reshape(count, -1)


def _is_finite(batch: Batch) -> bool | None:
    """Tell whether the batch was finite as it was loaded, or give `None` where that is no longer known."""
    is_unchanged = batch.is_unchanged()
    if is_unchanged and any(reading.is_nonfinite(tensor) for _, tensor in batch.tensors):
        return False
    return True if batch.tensors and batch.is_whole and is_unchanged else None


def _strength(ranking: _Ranking | None) -> tuple[bool, float]:
    return (ranking.stands_out, np.nanmax(ranking.scores)) if ranking else (False, -math.inf)


def _named(ranking: _Ranking | None, batch: Batch | None) -> Suspects:
    numbers = batch.sample_numbers() if batch else None
    rows: Sequence[int] = range(len(numbers or ()))
    suspects = Suspects()
    if ranking:
        scores = np.nan_to_num(ranking.scores, nan=0.0, posinf=np.inf)
        rows = [int(row) for row in np.argsort(-scores, kind="stable")]
        rows = [row for row in rows if scores[row] == np.inf] or rows  # beside a NaN, the others are of no interest
        share = float(scores.max()) if ranking.by == "gradient" and scores.max() <= 1 else None
        suspects = Suspects((), ranking.by, bool(ranking.stands_out), share)
    samples = tuple(numbers[row] if numbers else row for row in rows[:_MOST_LISTED])
    if batch is None:
        return suspects._replace(samples=samples)
    stream = batch.stream
    return suspects._replace(
        samples=samples,
        dataset=stream.dataset_name if numbers else "",
        loaded_at=stream.site,
        may_be_reordered=bool(numbers) and len(numbers or ()) > 1 and not stream.keeps_order,
    )

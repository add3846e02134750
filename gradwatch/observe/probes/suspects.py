"""This *probe*, a check that runs on only some steps, gathers what may show which sample caused an *incident*: a spike
of the loss, or a NaN.

It has two kinds of evidence: each row's part in the gradient of the last layers, and the values of the batch beside
those of earlier batches. The rows' gradient is measured by hooks, and only if the loss is known to be odd before its
backward pass runs. The probe sends no event. `run/flight_recorder.py`, which describes incidents for the report, calls
`evidence` and has the samples ranked by it. It also calls `norms`, to find the layer whose gradient grew most. All this
runs only once a step has gone wrong, so it may wait for the device.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gradwatch.model.events import PassNumber
from gradwatch.model.incidents import BatchEvidence, Matrix, SampleEvidence
from gradwatch.model.subjects import Leaf, Leaves
from gradwatch.observe import private, reading, values
from gradwatch.observe.graph import Graph, children, operation_of
from gradwatch.observe.loaders import Batch
from gradwatch.observe.node_hooks import Grads, NodeHooks
from gradwatch.observe.private import Node
from gradwatch.observe.probes.probe import Probe, Trigger
from gradwatch.observe.tracking.running import RunningPass

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_LAYERS = ("Linear", "Convolution", "Recurrent", "Embedding", "Mv")
_VIEWS = ("View", "UnsafeView")
_MOST_LAYERS = 3


class SuspectRows(Probe):
    """On a pass whose loss is known to be odd, this probe notes each row's part in the gradient of the last layers."""

    active_on = (Trigger.ODD_LOSS,)

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._hooks: NodeHooks[int] | None = None
        self._measured_pass = 0
        self._row_norms: dict[int, Tensor] = {}
        """For each layer, by its position in `_last_layers`, this holds the gradient's norm over all but the first two
        axes, or over all but the first where it has no more than two."""

    def before_backward(self, running: RunningPass) -> None:
        if not private.is_autograd_compiled():  # the compiler would trace our hooks
            self._measured_pass, self._row_norms = running.number, {}
            self._hooks = NodeHooks(enumerate(_last_layers(running.graph)), self._measure)

    def _measure(self, position: int, grad_inputs: Grads, grad_outputs: Grads) -> None:
        output_grad = grad_outputs[0] if grad_outputs else None
        if output_grad is not None and (grad := values.readable(output_grad)) is not None and grad.dim():
            flat = grad.reshape(*grad.shape[: 2 if grad.dim() > 2 else 1], -1)
            dtype = torch.promote_types(flat.dtype, torch.float32)
            self._row_norms[position] = torch.linalg.vector_norm(flat, dim=-1, dtype=dtype)

    def after_backward(self, running: RunningPass) -> None:
        self.close()

    def close(self) -> None:
        hooks, self._hooks = self._hooks, None
        if hooks:
            hooks.remove()

    def evidence(self, passes: Sequence[PassNumber]) -> SampleEvidence:
        """Read what is known of the samples that these backward passes were made on.

        The rows' gradients are included only for a single pass that was the latest to be measured.
        """
        with torch.no_grad():
            measured = sorted(self._row_norms.items()) if list(passes) == [self._measured_pass] else []
            batches = list(map(self._describe, self.observer.loaders.possibly_used_by(passes)))
            return SampleEvidence(batches, [reading.array(norms) for _, norms in measured])

    def _describe(self, batch: Batch) -> BatchEvidence:
        """Describe a batch, pairing each of its tensors with the same field of the earlier batches from its loop."""
        numbers, stream = batch.sample_numbers(), batch.stream
        count = len(numbers) if numbers else next((len(x) for _, x in batch.tensors if x.dim()), 0)
        same_loop = [other for other in self.observer.loaders.batches if other.stream.site == stream.site]
        earlier = defaultdict(list)
        for other in same_loop[: same_loop.index(batch)]:
            for path, rows in _matrices(other, len(other.sample_numbers() or ()) or count):
                earlier[path].append(rows)
        fields = [(rows, earlier[path]) for path, rows in _matrices(batch, count)]
        return BatchEvidence(
            numbers, count, fields, _is_finite(batch), stream.dataset_name, stream.site, stream.keeps_order
        )

    def norms(self, leaves: Leaves, squares: Sequence[float | None] | None) -> Mapping[Leaf, float]:
        """Return the norm of each of these tensors' gradients in the update that is being recorded.

        It is read from `.grad`, unless the update's event has waited for a device. Then `squares`, which came with the
        event, serve if there is one for each tensor. Otherwise the result is empty.
        """
        if self.observer.queue.is_delivering:  # `.grad` holds a later step's by now
            if not squares or len(squares) != len(leaves):
                return {}
            return {leaf: math.sqrt(square) for leaf, square in zip(leaves, squares) if square is not None}
        wanted = set(leaves)
        grads = {tracked.leaf: private.get_grad(x) for tracked, x in self.observer.registry.living().items()}
        present = {leaf: grad for leaf, grad in grads.items() if leaf in wanted and grad is not None}
        norms = zip(present, reading.norms(list(present.values())).value())
        return {leaf: norm for leaf, norm in norms if norm is not None}


def _last_layers(graph: Graph) -> list[Node]:
    """Return the nodes of the layers nearest to the loss, nearest first, as `graph.nodes` is in breadth-first order.

    `nn.Linear` flattens an input with more than two axes, and a view restores them, so that view's node stands in for
    it.
    """
    layers: dict[Node, Node] = {}
    for node in graph.nodes:
        operation, below = operation_of(type(node)), children(node)
        if operation in _VIEWS and below and operation_of(type(below[0])) == "Linear":
            layers.setdefault(below[0], node)
        elif operation in _LAYERS:
            layers.setdefault(node, node)
        if len(layers) == _MOST_LAYERS:
            break
    return list(layers.values())


def _matrices(batch: Batch, count: int) -> Iterator[tuple[object, Matrix]]:
    """Return each tensor that has an axis of `count` samples first or second, with one row for each sample.

    If both axes have that length, the first is taken.
    """
    usable = [(path, x) for path, x in batch.tensors if count in x.shape[:2] and x.numel() and not x.is_complex()]
    for (path, tensor), flat in zip(usable, reading.read([tensor for _, tensor in usable]).value()):
        array = flat.reshape(tuple(tensor.shape))
        yield path, (array if len(array) == count else array.swapaxes(0, 1)).reshape(count, -1)


def _is_finite(batch: Batch) -> bool | None:
    """Return whether the batch was finite as it was loaded, or `None` if that is not known.

    It is not known if the batch has been changed since, or if only a part of it was kept and that part is finite.
    """
    is_unchanged = batch.is_unchanged()
    if is_unchanged and any(reading.is_nonfinite(tensor) for _, tensor in batch.tensors):
        return False
    return True if batch.tensors and batch.is_whole and is_unchanged else None

"""Runs the experiments that ask what depends on what, on a few early passes from each backward site."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gradwatch.model import experiments as ex
from gradwatch.model import losses
from gradwatch.model.events import Event
from gradwatch.model.graph import Op, PassGraph
from gradwatch.model.subjects import Line
from gradwatch.observe import devices, plain_graph, private, values
from gradwatch.observe.experiments import entries, future, samples
from gradwatch.observe.experiments.preserving import CannotRun
from gradwatch.observe.experiments.sweep import Grads, Sweeps
from gradwatch.observe.probes.graphs import Graphs
from gradwatch.observe.probes.probe import Probe, ProbeContext, Trigger
from gradwatch.observe.tracking.running import Running

_PASSES = (1, 3, 8)
"""Of each site. A layer that starts at zero, or a warm-up from a zero rate, hides every dependence from the first."""
_MOST_NODES = 30_000
_MOST_SITES = 16
_LONGEST_WAIT = 256
"""For a site's further passes, counted in passes from any site."""


class Dependence(Probe):
    triggers = (Trigger.NEW_GRAPH,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._passes: Counter[Line] = Counter()
        self._until = 0

    def before_backward(self, running: Running) -> None:
        site = running.shape.site
        if not self.context.runs_experiments:
            return
        if site.place not in self._passes:
            if len(self._passes) >= _MOST_SITES:
                self.context.listener.unchecked(
                    f"experiments ran only at the first {_MOST_SITES} calls of `backward()`"
                )
                return
            self._until = running.number + _LONGEST_WAIT
        self._passes[site.place] += 1
        if min(self._passes.values()) < _PASSES[-1] and running.number < self._until:
            self.stay()
        else:
            self.leave()
        if self._passes[site.place] in _PASSES:
            try:
                self._experiment(running, _PASSES.index(self._passes[site.place]))
            except CannotRun as reason:
                for name in ex.ON_THE_GRAPH:
                    self.context.emit(ex.NotRun(name, site, str(reason)))

    def _experiment(self, running: Running, trial: int) -> None:
        outputs = _check(running)
        given = self.context.probes.get(Graphs).given
        graph, nodes = plain_graph.read(self.context, running, _MOST_NODES, given)
        if not (firsts := entries.find(graph)):
            raise CannotRun("no layer takes a batch of data")
        sweeps, device = Sweeps(graph, nodes, outputs, [entry.op for entry in firsts]), outputs[0].device
        trained: dict[Op, Grads] = {}
        if is_scalar := len(outputs) == 1 and outputs[0].numel() == 1:
            also = [term.op for term in losses.class_terms(graph)]
            trained = sweeps.run({graph.roots[0]: _ones(outputs[0], graph.roots[0])}, also=also)

        def rows() -> ex.RowsTested:
            if not is_scalar or running.call.keeps_graph:
                raise CannotRun("the pass may be only one part of the batch's loss")
            return _rows(graph, sweeps, firsts, trained)

        inputs = future.next_token_inputs(graph, trained)
        measures: dict[str, Callable[[], Event]] = {
            ex.LEAKED_LABEL: lambda: future.measure(graph, sweeps, firsts, inputs, trained, trial, device),
            ex.MIXED_SAMPLES: lambda: samples.measure(graph, sweeps, firsts, trial, device, next(iter(inputs), None)),
            ex.UNUSED_SAMPLES: rows,
        }
        for name, measure in measures.items():
            try:
                event = measure()
            except CannotRun as reason:
                event = ex.NotRun(name, graph.site, str(reason))
            self.context.emit(event)


def _check(running: Running) -> Sequence[Tensor]:
    """Gives the pass's outputs, if it is safe to go through its graph once more."""
    names, outputs = {kind.__name__ for kind in running.graph.kinds}, running.call.outputs
    if private.COMPILED_NODE in names or running.call.is_compiled or private.is_autograd_compiled():
        raise CannotRun("the graph is compiled")
    if private.REENTRANT_NODE in names:
        raise CannotRun("a reentrant checkpoint cannot be gone through twice; `use_reentrant=False` can")
    if private.is_intercepted():
        raise CannotRun("a dispatch mode or a tracer would see the extra passes")
    if not private.CAN_SEE_SAVED_HOOKS:
        raise CannotRun("this version of torch does not show saved-tensor hooks")
    if not running.graph.roots or not all(isinstance(one, Tensor) and values.is_ordinary(one) for one in outputs):
        raise CannotRun("the loss is not a plain tensor with a graph")
    leaves = running.graph.leaves
    if not devices.has_values(outputs[0]):
        raise CannotRun("its device has no values to read")
    if not all(map(values.is_ordinary, leaves)) or any(one is None for one in values.each_readable(leaves)):
        raise CannotRun("the model is sharded, or its weights are not plain tensors")
    if len(running.graph.nodes) > _MOST_NODES:
        raise CannotRun(f"the graph has more than {_MOST_NODES:,} nodes")
    return outputs


def _ones(loss: Tensor, root: Op) -> Grads:
    return [torch.ones_like(loss) if index == loss.output_nr else None for index in range(len(root.shapes))]


def _rows(graph: PassGraph, sweeps: Sweeps, firsts: Sequence[entries.Entry], found: dict[Op, Grads]) -> ex.RowsTested:
    rows = []
    for entry in firsts:
        sizes = entry.sizes(found[entry.op], sweeps.nodes[entry.op]) if entry.op in found else None
        if sizes is not None and sizes.any() and not entries.is_shared(graph, entry):
            each = (ex.Rows(size, frozenset(entries.reached(sizes, axis, 0.0))) for axis, size in enumerate(entry.rows))
            rows.append(tuple(each))
    if not rows:
        raise CannotRun("no gradient reaches a batch of two or more inputs")
    return ex.RowsTested(graph, tuple(rows))

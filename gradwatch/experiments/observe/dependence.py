"""This module runs the experiments of `gradwatch check` that ask what depends on what, just before a few early backward
passes.

Each makes an extra backward pass of its own (see `extra_passes.py`), and reads the gradient at the *first layers*,
which take the data. They test whether a prediction uses its label (`future.py`), whether it uses other samples
(`samples.py`), and whether some rows of the batch get no gradient. Each result, or a `NotRun` with a reason, is sent to
the rule of the experiment's name.

An experiment that would run the program's own code again, as through a custom Function, is put off. It is made only in
a *dry run*, a short run in which what the program computes is thrown away. The first dry run (`Rerun.AFTER_THE_END`)
makes it after its end, on the pass at which it was stopped, and a second (`Rerun.AT_ONCE`) makes it at once.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from gradwatch.experiments import events as ex
from gradwatch.experiments.observe import first_layers, future, next_tokens, samples
from gradwatch.experiments.observe.extra_passes import ExtraPasses, Grads
from gradwatch.experiments.observe.safety import CannotRun
from gradwatch.model.events import Event
from gradwatch.model.graph import Op, PassGraph
from gradwatch.model.subjects import Line, Site
from gradwatch.observe import devices, plain_graph, private, values
from gradwatch.observe.probes.graphs import Graphs
from gradwatch.observe.probes.probe import Probe, Trigger
from gradwatch.observe.tracking.running import RunningPass

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_MOST_NODES = 30_000
"""A larger graph is not tested."""
_MOST_SITES = 16
_LONGEST_WAIT = 256
"""The later passes of a `backward()` line are waited for during at most this many passes from any line."""


class _PreparedPass(NamedTuple):
    """The graph of one backward pass is kept like this, ready for extra passes."""

    graph: PassGraph
    passes: ExtraPasses
    layers: Sequence[first_layers.FirstLayer]
    outputs: Sequence[Tensor]
    keeps_graph: bool


class Dependence(Probe):
    """This class runs the experiments on the passes of each `backward()` line that `TESTED_PASSES` lists.

    It is a *probe*: the observer calls it for each new graph, and then for every pass for as long as it keeps itself
    active.
    """

    active_on = (Trigger.NEW_GRAPH,)
    needed_by_rules = ex.ON_THE_GRAPH

    def __init__(self, observer: Observer, rerun: ex.Rerun) -> None:
        super().__init__(observer)
        self._rerun = rerun
        self._pass_counts: Counter[Line] = Counter()
        self._waits_until_pass = 0
        self._put_off: set[Line] = set()
        """This holds the sites whose experiments would run the program's own code."""
        self._kept: _PreparedPass | None = None
        """This is the last pass of a dry run, kept for the experiments that must wait until the program has ended."""

    def before_backward(self, running: RunningPass) -> None:
        """Count this line's passes, and run the experiments if this is one of the tested ones."""
        site = running.shape.site
        if site.file_line not in self._pass_counts:
            if len(self._pass_counts) >= _MOST_SITES:
                self.observer.watch.unchecked(f"experiments ran only at the first {_MOST_SITES} calls of `backward()`")
                return
            self._waits_until_pass = running.number + _LONGEST_WAIT
        self._pass_counts[site.file_line] += 1
        if min(self._pass_counts.values()) < ex.TESTED_PASSES[-1] and running.number < self._waits_until_pass:
            self.keep_active()
        else:
            self.stop_keeping_active()
        if self._pass_counts[site.file_line] in ex.TESTED_PASSES:
            with self._skipping(site, ex.ON_THE_GRAPH):
                trial = ex.TESTED_PASSES.index(self._pass_counts[site.file_line])
                self._run_or_put_off(self._prepare(running), trial)

    def _run_or_put_off(self, prepared: _PreparedPass, trial: int) -> None:
        """Run the experiments now, unless they would run the program's own code in a run whose results count."""
        if not prepared.passes.runs_user_code:
            self._run_experiments(prepared, trial, ex.ON_THE_GRAPH)
        elif self._rerun is ex.Rerun.AT_ONCE:
            with self._skipping(prepared.graph.site, ex.ON_THE_GRAPH):
                self._run_experiments(prepared, trial, ex.ON_THE_GRAPH)
            # Save the results so far, since the program's code has run twice and it may now fail.
            self.observer.queue.drain()
            self.observer.watch.save_progress()
        else:
            self._put_off.add(prepared.graph.site.file_line)
            raise CannotRun(ex.NEEDS_DRY_RUN)

    def before_stop(self, running: RunningPass) -> None:
        """Keep the pass at which a dry run is stopped, if its line's experiments were put off."""
        if self._rerun is ex.Rerun.AFTER_THE_END and running.shape.site.file_line in self._put_off:
            with self._skipping(running.shape.site, ex.ON_THE_GRAPH):
                self._kept = self._prepare(running)

    def late_work(self) -> list[Callable[[], None]]:
        """Return the experiments that have waited for the watch to end."""
        kept, self._kept = self._kept, None

        def experiment(prepared: _PreparedPass) -> None:
            with private.without_torch_function(), self._skipping(prepared.graph.site, ex.ON_THE_GRAPH):
                self._run_experiments(prepared, 0, ex.ON_THE_GRAPH)
                for trial in range(1, len(ex.TESTED_PASSES)):  # one batch is enough to try other positions
                    self._run_experiments(prepared, trial, [ex.LEAKED_LABEL])

        return [] if kept is None else [functools.partial(experiment, kept)]

    @contextmanager
    def _skipping(self, site: Site, names: Collection[str]) -> Iterator[None]:
        """Turn the block's `CannotRun`, or its running out of memory, into a skip of these experiments."""
        try:
            yield
        except (CannotRun, MemoryError, torch.OutOfMemoryError) as error:
            reason = str(error) if isinstance(error, CannotRun) else "there is not enough memory for an extra pass"
            for name in names:
                self.observer.emit(ex.NotRun(name, site, reason))

    def _prepare(self, running: RunningPass) -> _PreparedPass:
        """Read a pass's graph and find its first layers, or raise `CannotRun`."""
        outputs = _safe_outputs(running)
        given = self.observer.probes.get(Graphs).token_ids
        indexes = plain_graph.all_up_to(running.graph, _MOST_NODES)
        pending, nodes = plain_graph.read(self.observer, running, indexes, given, any_labels=True)
        graph = pending.value()
        if not (layers := first_layers.find(graph)):
            raise CannotRun("no layer takes a batch of data")
        passes = ExtraPasses(graph, nodes, outputs, [op for layer in layers for op in layer.ops])
        return _PreparedPass(graph, passes, layers, outputs, running.call.keeps_graph)

    def _run_experiments(self, prepared: _PreparedPass, trial: int, names: Collection[str]) -> None:
        """Run the named experiments, and emit a result or a skip for each. `trial` varies the samples and positions."""
        graph, passes, layers, outputs, keeps_graph = prepared
        device = outputs[0].device
        trained: dict[Op, Grads] = {}  # the real loss's gradients, at the first layers and at the terms
        terms = next_tokens.label_terms(graph)
        if is_scalar := len(outputs) == 1 and outputs[0].numel() == 1:
            also = [term.op for term in terms]
            trained = passes.run({graph.roots[0]: _ones(outputs[0], graph.roots[0])}, also=also)

        alignments = next_tokens.find(graph, terms, trained)

        def rows() -> ex.RowsTested:
            if not is_scalar or keeps_graph:
                raise CannotRun("the pass may be only one part of the batch's loss")
            return _measure_rows(graph, passes, layers, trained)

        def leaks() -> ex.FutureTested:
            if not alignments:
                raise CannotRun(next_tokens.why_none(graph, terms))
            return future.measure(graph, passes, layers, alignments, trained, trial, device)

        measures: dict[str, Callable[[], Event]] = {
            ex.LEAKED_LABEL: leaks,
            ex.MIXED_SAMPLES: lambda: samples.measure(
                graph, passes, layers, trial, device, next(iter(alignments), None)
            ),
            ex.UNUSED_SAMPLES: rows,
        }
        for name in names:
            with self._skipping(graph.site, [name]):
                self.observer.emit(measures[name]())


def _safe_outputs(running: RunningPass) -> Sequence[Tensor]:
    """Return the tensors that the pass starts from. Raise `CannotRun` unless it is safe to go through its graph once
    more."""
    names = {kind.__name__ for kind in running.graph.kinds}
    outputs = running.call.outputs
    if private.COMPILED_NODE in names or running.call.is_compiled or private.is_autograd_compiled():
        raise CannotRun("the graph is compiled")
    if private.REENTRANT_NODE in names:
        raise CannotRun("a reentrant checkpoint cannot be gone through twice; `use_reentrant=False` can")
    if private.is_intercepted():
        raise CannotRun("a dispatch mode or a tracer would see the extra passes")
    if not private.CAN_SEE_SAVED_HOOKS:
        raise CannotRun("this version of torch does not show saved-tensor hooks")
    if not running.graph.roots or not all(isinstance(x, Tensor) and values.is_ordinary(x) for x in outputs):
        raise CannotRun("the loss is not a plain tensor with a graph")
    leaves = [leaf for leaf in running.graph.leaves if leaf.numel()]
    if not devices.has_values(outputs[0]):
        raise CannotRun("its device has no values to read")
    if not all(map(values.is_ordinary, leaves)) or any(dense is None for dense in values.each_readable(leaves)):
        raise CannotRun("the model is sharded, or its weights are not plain tensors")
    if len(running.graph.nodes) > _MOST_NODES:
        raise CannotRun(f"the graph has more than {_MOST_NODES:,} nodes")
    return outputs


def _ones(loss: Tensor, root: Op) -> Grads:
    """Return the gradient with which `backward()` starts at the loss."""
    return [torch.ones_like(loss) if index == loss.output_nr else None for index in range(len(root.shapes))]


def _measure_rows(
    graph: PassGraph, passes: ExtraPasses, layers: Sequence[first_layers.FirstLayer], grads_by_op: dict[Op, Grads]
) -> ex.RowsTested:
    """Return which rows get any gradient at each first layer, given the loss's gradients there."""
    rows = []
    for layer in layers:
        magnitudes = layer.magnitudes(grads_by_op, passes.nodes)
        if magnitudes is not None and magnitudes.any() and not first_layers.is_shared(graph, layer):
            axes = (
                ex.Rows(size, frozenset(first_layers.reached(magnitudes, axis, noise=0.0)))
                for axis, size in enumerate(layer.rows)
            )
            rows.append(tuple(axes))
    if not rows:
        raise CannotRun("no gradient reaches a batch of two or more inputs")
    return ex.RowsTested(graph, tuple(rows))

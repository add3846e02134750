"""Decides when to trace forward passes, and turns what a trace saw into events."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwatch.blame import inference, source
from gradwatch.model import events as ev
from gradwatch.model.subjects import Leaf, Line, Optimizer, Origin, Site
from gradwatch.observe import graph, private, values
from gradwatch.observe.context import Context
from gradwatch.observe.forward import Cut, ForwardTrace, Term
from gradwatch.observe.patching import Patches

_LONGEST_TRACE = 16
_TERM_PASSES = 2
_MOST_TERMS = 4
_MOST_SITES = 64


class Probes:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._trace: ForwardTrace | None = None
        self._thread = 0
        self._patches = Patches()
        self._passes = 0
        self._reaching: list[frozenset[Cut]] = []
        """For each traced pass, the cuts that its loss was computed from."""
        self._backward: Site | None = None
        self._sums: dict[Site, int] = {}
        """Backward sites whose loss has a term without a gradient, with the passes still to trace."""
        self._term_counts: dict[Site, int] = {}
        self._numbers: dict[Site, float | None] = {}
        self._targets: set[Leaf] = set()
        self._whole: set[Leaf] = set()

    @property
    def is_busy(self) -> bool:
        return self._trace is not None

    def before_backward(self, site: Site, outputs: Sequence[Any], walked: graph.Graph) -> None:
        trace = self._trace
        count = min(sum(1 for _ in graph.sums(walked.roots)), _MOST_TERMS)
        if is_new := count > self._term_counts.get(site, 0) and len(self._term_counts) < _MOST_SITES:
            self._sums[site], self._term_counts[site] = _TERM_PASSES, count
        if trace is None or trace.is_finished:
            return
        self._passes += 1
        self._backward = site
        self._reaching.append(frozenset().union(*(trace.taint_of(x)[1] for x in outputs if isinstance(x, Tensor))))
        if self._sums.get(site) and not is_new:
            self._sums[site] -= 1
            self._judge_terms(trace, site, walked)
        while trace.writes:
            (leaf, digest), written_at = trace.writes.popitem()
            self._context.emit(ev.Overwritten(leaf, written_at, digest))
        self._whole = set(self._targets)
        if self._passes >= _LONGEST_TRACE:
            self._report(trace, self._targets)
            self._sums.clear()
            self._context.feedback.writes.clear()

    def before_step(self, optimizer: Optimizer) -> None:
        if self._trace and not self._trace.is_finished:
            self._report(self._trace, self._whole.intersection(optimizer.leaves))

    def attend(self) -> None:
        """Start or end a trace. Call it outside the engine, which restores the stack of modes when it returns."""
        feedback, trace = self._context.feedback, self._trace
        is_wanted = bool(feedback.cuts or feedback.writes or any(self._sums.values()))
        if private.is_in_backward():
            return
        if trace is not None:
            self._targets &= feedback.cuts
            is_wanted = bool(self._targets or feedback.writes or any(self._sums.values()))
            trace.is_finished |= not is_wanted or self._passes >= _LONGEST_TRACE
            if trace.is_finished:
                self.stop()
        elif is_wanted and private.uses_compile():
            self._context.listener.unchecked("forward passes were not traced, because `torch.compile` would recompile")
            self._sums.clear()
            feedback.cuts.clear()
            feedback.writes.clear()
        elif (
            is_wanted
            and feedback.trained | feedback.cuts
            and not private.function_modes()
            and not private.has_default_device()
        ):
            self._start()

    def stop(self) -> None:
        """While PyTorch is running our handler, the mode is off the stack; it is then removed at a later call."""
        if (trace := self._trace) is None:
            return
        trace.is_finished = True
        modes = private.function_modes()
        if threading.get_ident() != self._thread or (trace in modes and not private.is_in_backward()):
            private.set_function_modes([mode for mode in modes if mode is not trace])
            self._patches.undo()
            self._trace = None

    def _start(self) -> None:
        feedback, registry = self._context.feedback, self._context.registry
        followed = feedback.trained | feedback.cuts
        held = registry.living()
        leaves = {id(tensor): one.leaf for one, tensor in held.items() if one.leaf in followed}
        watched = {
            key: one.leaf
            for one, tensor in held.items()
            if one.leaf in feedback.writes
            for key in (id(tensor), values.address(tensor))
            if key
        }
        self._trace = ForwardTrace(
            leaves, watched, lambda error: self._context.listener.failed(error, "forward tracing")
        )
        self._thread, self._passes, self._reaching = threading.get_ident(), 0, []
        self._targets, self._whole = set(feedback.cuts), set()
        self._patches.wrap(torch, "compile", self._ending_trace)
        self._patches.wrap(torch.overrides, "has_torch_function", self._overlooking_trace)
        private.set_function_modes([self._trace])

    def _ending_trace(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def compile_untraced(*args: Any, **kwargs: Any) -> Any:
            self.stop()
            return original(*args, **kwargs)

        return compile_untraced

    def _overlooking_trace(self, original: Callable[..., bool]) -> Callable[..., bool]:
        # Transformer layers ask this before they take their fast path, which rounds differently.
        def has_torch_function(arguments: Iterable[object]) -> bool:
            modes = private.function_modes()
            if self._trace not in modes:
                return original(arguments)
            private.set_function_modes([mode for mode in modes if mode is not self._trace])
            try:
                return original(arguments)
            finally:
                private.set_function_modes(modes)

        return has_torch_function

    def _report(self, trace: ForwardTrace, leaves: set[Leaf]) -> None:
        """Say what became of leaves that get no gradient, now that a whole iteration has been traced."""

        def rank(cut: Cut) -> tuple[int, int, int]:
            latest = max((index for index, cuts in enumerate(self._reaching, 1) if cut in cuts), default=0)
            return 3 if latest else cut.escape if cut.operation != "no_grad" else 0, latest, cut.order

        cuts = sorted((cut for cut in trace.cuts.values() if rank(cut)[0] and not cut.is_of_old_graph), key=rank)
        groups: dict[tuple[Cut | None, bool], list[Leaf]] = {}
        for index, leaf in enumerate(trace.leaves):
            if leaf in leaves:
                best = next((cut for cut in reversed(cuts) if cut.leaves >> index & 1), None)
                groups.setdefault((best, bool(trace.used >> index & 1)), []).append(leaf)
        for (best, is_used), group in groups.items():
            origin = _origin(best) if best else None
            if is_used and not best and self._backward:
                origin = inference.likely_cut(
                    self._backward, self._context.registry.files, None, ("Parameter", "Variable")
                )
            self._context.emit(ev.Traced(tuple(group), origin, is_used, is_inferred=not best))
        self._context.feedback.cuts -= leaves

    def _judge_terms(self, trace: ForwardTrace, backward: Site, walked: graph.Graph) -> None:
        in_graph = set(map(private.sequence_number, walked.edges))
        for node in graph.sums(walked.roots):
            if (term := trace.terms.get(private.sequence_number(node))) is None:
                continue
            spine = _linear_nodes(walked)
            cuts = [cut for cut in term.cuts if not cut.is_of_old_graph] or self._number_cuts(trace, term)
            # A straight-through estimate takes the tracked value out again, so its cut covers a term of the loss.
            if any(cut.nodes & spine for cut in cuts):
                return
            if cut := max(cuts, key=lambda cut: (bool(cut.nodes & in_graph), cut.order), default=None):
                self._context.emit(ev.ConstantTerm(trace.leaves_of(cut.leaves), _origin(cut), term.site, backward))

    def _number_cuts(self, trace: ForwardTrace, term: Term) -> list[Cut]:
        """A Python number carries no trace, so it must change as the model trains, and its source lead to a cut."""
        before = self._numbers.get(term.site, term.value)
        self._numbers[term.site] = term.value
        escapes: dict[Line, Cut] = {
            cut.site.place: cut for cut in trace.cuts.values() if cut.escape and not cut.is_of_old_graph
        }
        place = inference.number_source(term.site.place, escapes, term.live_names) if before != term.value else None
        return [escapes[place]] if place else []


def _linear_nodes(walked: graph.Graph) -> set[int]:
    return {private.sequence_number(node) for node in graph.spine(walked.roots)}


def _origin(cut: Cut) -> Origin:
    if cut.operation == "no_grad":
        for place in (cut.site.place, *cut.site.callers):
            if guard := source.tracking_turned_off(place):
                return Origin("no_grad", Site(*guard))
    return Origin(cut.operation, cut.site)

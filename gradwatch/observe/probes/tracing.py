"""Runs the line tracer and the forward trace while they are wanted, and turns what they saw into events."""

from __future__ import annotations

import math
from collections.abc import Sequence, Set
from types import FrameType
from typing import TYPE_CHECKING

from torch import Tensor

from gradwatch.blame import inference, source
from gradwatch.model import events as ev
from gradwatch.model.requests import Measurement, Request
from gradwatch.model.subjects import Leaf, Leaves, Line, Origin, Site
from gradwatch.observe import graph, private
from gradwatch.observe.naming.sites import release_snapshots
from gradwatch.observe.probes.probe import NEVER, Probe, Stepping, Trigger
from gradwatch.observe.tracing.dead_ends import DeadEnds
from gradwatch.observe.tracing.dropped import UpdateTrace
from gradwatch.observe.tracing.forward import Cut, ForwardTrace, Term
from gradwatch.observe.tracing.lines import tracer
from gradwatch.observe.tracing.tags import Listener
from gradwatch.observe.tracing.zeros import ComputedZeros
from gradwatch.observe.tracking.running import Running

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_LONGEST_TRACE = 16
_TERM_PASSES = 2
_MOST_TERMS = 4
_MOST_SITES = 64
_EVENTS_BEFORE_TRAINING = 200_000
_PROBES = frozenset({Measurement.CUTS, Measurement.DROPPED_UPDATES, Measurement.TERMS, Measurement.ZEROS})
_LISTENING = frozenset({Measurement.SCALARS, Measurement.STATISTICS})
"""These only need some trace to be running, and do without where none can."""
_NONE: frozenset[Leaf] = frozenset()


class Tracing(Probe):
    triggers = (Trigger.NEW_GRAPH, Measurement.WRITES, *_PROBES, *_LISTENING)

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self.runs_from = 0
        self.listeners: dict[object, Listener] = {}
        """By their owners."""
        self._is_for_listeners = False
        """Whether the trace was begun for them alone, so that it gives way to any other."""
        self.computed_zeros: ComputedZeros | None = None
        self._updates: UpdateTrace | None = None
        self._dead_ends: DeadEnds | None = None
        self._trace: ForwardTrace | None = None
        self._passes = 0
        self._reaching: list[frozenset[Cut]] = []
        """For each traced pass, the cuts that its loss was computed from."""
        self._backward: Site | None = None
        self._sums: dict[Site, int] = {}
        """Backward sites whose loss has a term without a gradient, with the passes still to trace."""
        self._terms: dict[Site, tuple[int, ev.Moment]] = {}
        """The most such terms that each site has had, and when it first did."""
        self._numbers: dict[Site, Term] = {}
        self._targets: set[Leaf] = set()
        self._unfed: frozenset[Leaf] = frozenset()
        """The latest whose cut was asked for."""
        self._starts = 0

    def before_training(self, frame: FrameType, is_near: bool) -> None:
        """The first forward pass may be about to run. It surely `is_near` after a clear or a new optimizer."""
        self._starts += is_near
        if not self.observer.pass_count and (
            tracer().events < _EVENTS_BEFORE_TRAINING or (is_near and self._starts < 16)
        ):
            tracer().start(frame)

    def before_backward(self, running: Running) -> None:
        observer, shape, walked, outputs, lines = (
            self.observer,
            running.shape,
            running.graph,
            running.call.outputs,
            tracer(),
        )
        site, is_new = shape.site, Trigger.NEW_GRAPH in observer.probes.of_pass
        if lines.is_on:
            lines.flush()
            observer.shapes.learn(shape, walked)
            lines.forget_before(min(shape.numbers, default=0))
        if (observer.pass_count <= 2 or not observer.shapes.twin(shape)) and observer.schedule.trace_next_pass(
            running.state.due
        ):
            self.stay()
        observer.finite.locate()
        count = min(sum(1 for _ in graph.sums(walked.roots)), _MOST_TERMS) if is_new else 0
        if has_new_term := count > self._terms.get(site, (0, 0))[0] and len(self._terms) < _MOST_SITES:
            self._sums[site], self._terms[site] = _TERM_PASSES, (count, observer.now())
            self._ask_for_terms()
        if (trace := self._trace) is None or trace.is_finished or lines.follower is not trace:
            return
        self._passes += 1
        self._backward = site
        self._reaching.append(frozenset().union(*(trace.taint_of(x)[1] for x in outputs if isinstance(x, Tensor))))
        if self._sums.get(site) and not has_new_term:
            self._sums[site] -= 1
            self._judge_terms(trace, site, walked)
            self._ask_for_terms()
        for cut in trace.cuts.values():
            cut.total = 0.0
        self._report_updates()
        if self._passes >= _LONGEST_TRACE:
            self._report(trace, self._targets, self._targets)
            trace.abandon()

    def _ask_for_terms(self) -> None:
        last = self.observer.pass_count + 2 * _LONGEST_TRACE if any(self._sums.values()) else -1
        self.observer.schedule.request(Request("terms of the loss", Measurement.TERMS, _NONE, last))

    @property
    def is_following(self) -> bool:
        """Has every operation since the last pass or step been seen?"""
        return self._trace is not None and not self._trace.is_finished and tracer().follower is self._trace

    def leaves_behind(self, tensors: Sequence[Tensor]) -> Leaves:
        """The trained leaves that the running trace has seen go into these."""
        mask = 0
        for tensor in tensors if self._trace else ():
            mask |= self._trace.taint_of(tensor)[0]  # type: ignore[union-attr]
        return self._trace.leaves_of(mask) if self._trace else ()

    def before_step(self, step: Stepping) -> None:
        """The optimizer's own code runs untraced, unless a trace has to outlast it."""
        if (trace := self._trace) and not trace.is_finished and self._passes:
            self._report(trace, self._targets.intersection(step.record.leaves), frozenset(step.skipped))
            if not self._has_task():
                self._end_trace(trace)
        if not self._trace and not private.is_in_backward():
            tracer().stop()

    def _has_task(self) -> bool:
        wanted = self.observer.schedule.wanted
        self._targets &= wanted.get(Measurement.CUTS, _NONE)
        return not self._is_for_listeners and bool(self._targets or wanted.keys() & (_PROBES - {Measurement.CUTS}))

    def before_forward(self, frame: FrameType) -> None:
        if self.observer.pass_count:
            self.start_or_stop(frame)

    def start_or_stop(self, frame: FrameType) -> None:
        """Call it outside the engine, which restores the stack of modes when it returns."""
        schedule, lines = self.observer.schedule, tracer()
        if private.is_in_backward():
            return
        self._unfed = schedule.wanted.get(Measurement.CUTS, self._unfed)
        is_wanted = not _PROBES.isdisjoint(schedule.wanted)
        if (trace := self._trace) and (trace.is_finished or not self._has_task() or not lines.is_listening):
            self._end_trace(trace)
        needs_trace = is_wanted or not _LISTENING.isdisjoint(schedule.wanted)
        self.stay(0 if needs_trace or schedule.wants_lines or Measurement.WRITES in schedule.wanted else NEVER)
        if not self.is_staying:
            lines.stop()
            release_snapshots(frame)
        elif lines.start(frame) and needs_trace and not self._trace and not lines.has_met_compiled_code:
            self._start_trace()
            self._is_for_listeners = not is_wanted
        is_refused = not self._trace and schedule.wanted.keys() & (_PROBES - {Measurement.ZEROS})
        if is_refused and not private.HAS_FUNCTION_MODES:  # the report says so already
            schedule.refuse(_PROBES - {Measurement.ZEROS})
        elif is_refused or (self.is_staying and (lines.has_met_compiled_code or not lines.is_on)):
            self._say_untraced()
            schedule.refuse(_PROBES - {Measurement.ZEROS})
            self._sums.clear()

    def _say_untraced(self) -> None:
        why = "`torch.compile` would recompile" if tracer().has_met_compiled_code else "another tool is tracing them"
        missed = "forward lines, `constant-term`, `unused-loss` and `wrong-mode` were not checked"
        self.observer.watch.unchecked(f"forward passes were not traced, because {why}: {missed}")

    def finish(self) -> None:
        if self._trace:
            self._end_trace(self._trace)

    def _end_trace(self, trace: ForwardTrace) -> None:
        trace.abandon()
        self._trace = None
        if tracer().follower is trace:
            tracer().drop_follower()
        self._report_updates()
        self.computed_zeros = self._updates = self._dead_ends = tracer().on_module = None
        for kind in (ComputedZeros, UpdateTrace, DeadEnds):
            self.listeners.pop(kind, None)

    def _start_trace(self) -> None:
        observer, wanted = self.observer, self.observer.schedule.wanted
        cuts, dropped = wanted.get(Measurement.CUTS, _NONE), wanted.get(Measurement.DROPPED_UPDATES, _NONE)
        living = list(observer.registry.living().items())
        # In the first passes, an update by hand may be yet to show.
        is_first = Measurement.TERMS in wanted and observer.pass_count < _LONGEST_TRACE
        trace = ForwardTrace(
            {id(x): one.leaf for one, x in living if is_first or one.leaf in cuts or self._is_trained(one.leaf)},
            observer.shapes.freed_by,
            lambda error: observer.watch.failed(error, "forward tracing"),
        )
        trace.listeners = self.listeners
        tracer().drop_follower()
        if not tracer().add_follower(trace):
            return
        self._trace, self._passes, self._reaching, self._targets = trace, 0, [], set(cuts)
        if cuts:
            suspects = sum(1 << index for index, leaf in enumerate(trace.leaves) if leaf in cuts)
            self._dead_ends = self.listeners[DeadEnds] = DeadEnds(trace, suspects)
            tracer().on_module = self._dead_ends.module_called
        if dropped:
            chosen = ((one.leaf, x) for one, x in living if one.leaf in dropped)
            self._updates = self.listeners[UpdateTrace] = UpdateTrace(chosen)
        if Measurement.ZEROS in wanted:
            self.computed_zeros = self.listeners[ComputedZeros] = ComputedZeros()

    def _report_updates(self) -> None:
        for event in self._updates.events() if self._updates else ():
            self.observer.emit(event)

    def _report(self, trace: ForwardTrace, leaves: set[Leaf], unreached: Set[Leaf]) -> None:
        """Say what became of leaves that get no gradient, now that a whole iteration has been traced."""

        def rank(cut: Cut) -> tuple[int, int, int]:
            latest = max((index for index, cuts in enumerate(self._reaching, 1) if cut in cuts), default=0)
            return 3 if latest else cut.escape if cut.operation != "no_grad" else 0, latest, cut.order

        cuts = sorted((cut for cut in trace.cuts.values() if rank(cut)[0] and not cut.freed_at), key=rank)
        groups: dict[tuple[Cut | None, bool, Site | None], list[Leaf]] = {}
        for index, leaf in enumerate(trace.leaves):
            if leaf in leaves:
                best = next((cut for cut in reversed(cuts) if cut.leaves >> index & 1), None)
                dead_end = self._dead_ends.site_of(index) if self._dead_ends else None
                groups.setdefault((best, bool(trace.used >> index & 1), dead_end), []).append(leaf)
        self._targets = self._targets - leaves
        for (best, is_used, dead_end), group in groups.items():
            origin = origin_of(best) if best else None
            if is_used and not best and self._backward and not unreached.isdisjoint(group):
                origin = inference.likely_cut(self._backward, self.observer.names.files, (), ("Parameter", "Variable"))
            self.observer.emit(ev.CutTraced(tuple(group), origin, is_used, dead_end))

    def _judge_terms(self, trace: ForwardTrace, backward: Site, walked: graph.Graph) -> None:
        in_graph = set(map(private.sequence_number, walked.nodes))
        spine = set(map(private.sequence_number, graph.spine(walked.roots)))
        trained = sum(trace.taint_of(leaf)[0] for leaf in walked.leaves)
        for node in graph.sums(walked.roots):
            if (term := trace.terms.get(private.sequence_number(node))) is None:
                continue
            # A value from an earlier step is a baseline. One from another loss of this step could have trained these.
            cuts = [c for c in term.cuts if not c.freed_at or (c.freed_at != backward and c.leaves & trained)]
            is_inferred = False
            if not cuts:
                cuts, is_inferred = self._number_cuts(trace, term)
            if cuts:  # a number that was read from a tensor with no gradient may have gone into it unseen
                unfed = (one for one in trace.cuts.values() if one.escape and one.leaves & ~trained)
                cuts += (one for one in unfed if not self._unfed.isdisjoint(trace.leaves_of(one.leaves)))
            cuts = [cut for cut in cuts if any(map(self._is_trained, trace.leaves_of(cut.leaves)))]
            # A straight-through estimate takes the tracked value out again, so its cut covers a term of the loss.
            if any(cut.nodes & spine for cut in cuts):
                return
            # A cut that leaves a tensor with no gradient at all is likelier to be the slip than one beside it.
            ranks = {cut: (bool(cut.leaves & ~trained), bool(cut.nodes & in_graph), cut.order) for cut in cuts}
            if cut := max(ranks, key=ranks.__getitem__, default=None):
                origin = origin_of(cut)._replace(is_inferred=is_inferred)
                leaves = trace.leaves_of(cut.leaves & trained if cut.freed_at else cut.leaves)
                kinds = bool(cut.freed_at), len({one.site.place for one in cuts}) == 1
                event = ev.ConstantTerm(leaves, origin, term.site, backward, 0, *kinds)
                self.observer.queue.later((), self._emit_term, event, self._terms[backward][1])

    def _emit_term(self, event: ev.ConstantTerm, since: ev.Moment) -> None:
        self.observer.emit(event._replace(first_step=since.next_step))

    def _is_trained(self, leaf: Leaf) -> bool:
        tracked = self.observer.registry.leaves.get(leaf.id)
        return tracked is not None and bool(tracked.owner or tracked.updated_at)

    def _number_cuts(self, trace: ForwardTrace, term: Term) -> tuple[list[Cut], bool]:
        """A Python number carries no trace. It comes from a cut if the two change from pass to pass in proportion.

        Of a number that changes in some other way, only the source can suggest the origin, which is then inferred.
        """
        before, self._numbers[term.site] = self._numbers.get(term.site, term), term
        if not before.value or not term.value or before.value == term.value:
            return [], False
        for cut, total in term.totals.items():
            is_proportional = math.isclose(total * before.value, before.totals.get(cut, 0.0) * term.value, rel_tol=1e-7)
            if is_proportional and not cut.freed_at:
                return [cut], False
        escapes: dict[Line, Cut] = {c.site.place: c for c in trace.cuts.values() if c.escape and not c.freed_at}
        place = inference.number_source(term.site.place, escapes, term.live_names)
        return [escapes[place]] if place else [], True


def origin_of(cut: Cut) -> Origin:
    if cut.operation == "no_grad":
        for place in (cut.site.place, *cut.site.callers):
            if guard := source.tracking_turned_off(place):
                return Origin("no_grad", Site(*guard))
    return Origin(cut.operation, cut.site)

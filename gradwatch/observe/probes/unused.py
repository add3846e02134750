"""Follows the scalars of a few traced passes, to find those that have a graph and never reach a backward pass.

The trace begins only where a step makes graph nodes that its backward pass does not go through.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType

from torch import Tensor

from gradwatch.blame import source, uses
from gradwatch.model.requests import Measurement, Request
from gradwatch.model.state_events import Fate, UnusedLossesChecked, UnusedScalar
from gradwatch.model.subjects import Leaves, Site
from gradwatch.observe import private
from gradwatch.observe.graph import Graph, children, node_of
from gradwatch.observe.naming.sites import Author, author, site_of, stack
from gradwatch.observe.private import AccumulateGrad, Node, Ref
from gradwatch.observe.probes.probe import Probe, ProbeContext, Trigger
from gradwatch.observe.probes.tracing import Tracing
from gradwatch.observe.tracing.forward import READS, SUMS, ForwardTrace
from gradwatch.observe.tracing.lines import tracer
from gradwatch.observe.tracking.leaves import leaves_of
from gradwatch.observe.tracking.running import Running

_TRACED_PASSES = 4
_PASSES_TO_WAIT = 2
"""A scalar is judged once so many backward passes have had the chance to use it."""
_SUSPECT_AT = 2
"""The pass of a site that is examined. Its first follows the making of the model."""
_MOST_TRACES = 3
_MOST_SITES = 64
_MOST_SCALARS = 4096
_MOST_WALKS = 16
_NEAREST = 32
_NODES_OF_A_PENALTY = 4
_LOSS_WORDS = ("loss", "penalty", "regul", "criterion")


@dataclass(eq=False, slots=True)
class _Scalar:
    ref: Ref
    number: int
    site: Site
    instruction: tuple[int, int]
    """It tells two operations on one line apart."""
    made_in: int
    parents: list[_Scalar]
    leaves: Leaves
    operation: str
    below: frozenset[int]
    """For one that is made from larger tensors: the sequence numbers of the nearest nodes that it comes from."""
    children: list[_Scalar] = field(default_factory=list)
    is_read: bool = False
    used_in: int | None = None
    """The pass that went through it, or 0 where it was put to some other use."""


class UnusedLosses(Probe):
    triggers = (Trigger.SAMPLED_STEP,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._tracing = context.probes.get(Tracing)
        self._passes: dict[Site, int] = {}
        self._sizes: dict[Site, int] = {}
        """The largest graph of each site that something has been reported for."""
        self._previous = (0, 0)
        """The latest pass that was looked at, and the sequence number then."""
        self._traces = self._until = self._walks = self._size = 0
        self._site: Site | None = None
        self._traced: set[Site] = set()
        self._reached: set[int] = set()
        """The backward sites that have run in the traces, and the nodes that the latest trace's passes went through."""
        self._scalars: list[_Scalar] = []
        self._by_id: dict[int, _Scalar] = {}

    def before_backward(self, running: Running) -> None:
        site, size = running.shape.site, len(running.shape.kinds)
        if size > self._sizes.get(site, size):  # a term has joined the loss
            del self._sizes[site]
            self.context.emit(UnusedLossesChecked(site, ()))
        if site in self._passes or len(self._passes) < _MOST_SITES:
            self._passes[site] = self._passes.get(site, 0) + 1
        if self.is_staying:
            self._count(running)
        elif self._traces < _MOST_TRACES:
            (last, start), end = self._previous, private.next_sequence_number()
            if self._passes.get(site) == _SUSPECT_AT and last == running.number - 1:
                reached = sum(start <= number < end for number in running.shape.numbers)
                if reached < end - start and not tracer().has_met_compiled_code:
                    self._start(running)
        self._previous = running.number, private.next_sequence_number()

    def _start(self, running: Running) -> None:
        self._traces, self._until, self._site = self._traces + 1, running.number + _TRACED_PASSES, running.shape.site
        self._tracing.listeners[self] = self
        self.stay()
        self._walks, self._size = 0, len(running.shape.kinds)
        self.context.schedule.request(Request("unused losses", Measurement.SCALARS, frozenset(), self._until - 1))

    def _count(self, running: Running) -> None:
        reached, is_whole = set(running.shape.numbers), self._tracing.is_following
        self._traced.add(running.shape.site)
        self._reached |= reached
        for scalar in self._scalars:
            if scalar.number in reached and not scalar.used_in:
                scalar.used_in = running.number
        if running.shape.site == self._site:
            self._size = max(self._size, len(running.shape.kinds))
        if is_whole and running.number < self._until:
            return
        if is_whole and self._site and (found := tuple(self._judge(self._site, running.number))):
            self._sizes[self._site] = self._size
            self.context.emit(UnusedLossesChecked(self._site, found))
        del self._tracing.listeners[self]
        self.context.schedule.request(Request("unused losses", Measurement.SCALARS, frozenset(), -1))
        self._scalars, self._by_id, self._reached = [], {}, set()
        self.leave()

    def follow(
        self, trace: ForwardTrace, name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], frame: FrameType
    ) -> None:
        parents = [one for x in inputs if (one := self._by_id.get(id(x))) and one.ref() is x]
        node = node_of(outputs[0]) if len(outputs) == 1 else None
        if node is None or outputs[0].numel() != 1 or name == "grad":
            for parent in parents if outputs or name in READS else ():
                parent.is_read = True
                if name == "grad" or node is not None or any(not x.is_floating_point() for x in outputs):
                    parent.used_in = parent.used_in or 0  # differentiated, part of a larger tensor, or compared
            return
        number = private.sequence_number(node)
        if len(self._scalars) >= _MOST_SCALARS or any(parent.number == number for parent in parents):
            return
        user = next((one for one in stack(frame) if author(one.f_code.co_filename) is Author.USER), frame)
        leaves = () if parents or outputs[0].ndim else self._leaves(trace, inputs, outputs[0])
        scalar = _Scalar(
            Ref(outputs[0]),
            number,
            site_of(frame),
            (id(user.f_code), user.f_lasti),
            self.context.passes,
            parents,
            leaves,
            name,
            frozenset() if parents else _nearest(node),
        )
        for parent in parents:
            parent.children.append(scalar)
        self._scalars.append(scalar)
        self._by_id[id(outputs[0])] = scalar

    def _leaves(self, trace: ForwardTrace, inputs: Sequence[Tensor], output: Tensor) -> Leaves:
        mask = 0
        for tensor in inputs:
            mask |= trace.taint_of(tensor)[0]
        if mask or self._walks >= _MOST_WALKS:
            return trace.leaves_of(mask)
        self._walks += 1  # its inputs were made before the trace began
        return leaves_of(one for one in self.context.registry.find_all(Graph([output]).leaves).tracked if one.owner)

    def _judge(self, backward: Site, number: int) -> Iterator[UnusedScalar]:
        by_instruction: dict[tuple[int, int], list[_Scalar]] = {}
        for scalar in self._scalars:
            if not scalar.parents:
                by_instruction.setdefault(scalar.instruction, []).append(scalar)
        for alike in by_instruction.values():
            old = [one for one in alike if one.made_in <= number - _PASSES_TO_WAIT and one.leaves]
            passes = sorted({one.made_in for one in old})
            if len(passes) < 2 or old[0].site.library:
                continue
            typical = [one for one in old if one.made_in == passes[1]]  # the first lacks what came before the trace
            if not _is_used(alike):
                fate = self._fate(_with_results(typical))
            else:
                fate = ("overwritten", None) if _is_overwritten(typical) else None
            if fate:
                leaves = tuple(dict.fromkeys(leaf for one in old for leaf in one.leaves))
                yield UnusedScalar(leaves, old[0].site, *fate, backward, len(passes))

    def _fate(self, results: list[_Scalar]) -> tuple[Fate, Site | None] | None:
        # A backward site that did not run in the trace, as for a generator, may take it on other steps.
        for scalar in filter(_joins_a_loss, results) if self._traced >= self._passes.keys() else ():
            used_in = max(one.used_in or 0 for one in scalar.parents)
            return "added late" if scalar.made_in >= used_in else "added aside", scalar.site
        text = " ".join(source.text(*one.site.place) for one in results[:8]).lower()
        is_called_loss = any(word in text for word in _LOSS_WORDS)
        # What an agent computes to choose an action comes from a forward pass of its own.
        below, ends = results[0].below, [one for one in results if not one.children]
        is_like_loss = is_called_loss or len(below) <= _NODES_OF_A_PENALTY or not below.isdisjoint(self._reached)
        is_forgotten = not any(one.is_read for one in results) and all(one.ref() is None for one in ends)
        # A metric that is logged only now and then is not read in the passes that were traced.
        if (
            is_like_loss
            and is_forgotten
            and not any(uses.may_use_result(self.context.names.files, it.site) for it in ends[:8])
        ):
            return "dropped", None
        return ("logged", None) if is_called_loss else None


def _nearest(top: Node) -> frozenset[int]:
    nodes = [top]
    for node in nodes:
        nodes += children(node) if len(nodes) < _NEAREST else ()
    return frozenset(private.sequence_number(node) for node in nodes if type(node) is not AccumulateGrad)


def _joins_a_loss(scalar: _Scalar) -> bool:
    """A plain difference of two losses is a measure of progress."""
    is_difference = "sub" in scalar.operation and not any(one.parents for one in scalar.parents if not one.used_in)
    return scalar.operation in SUMS and not is_difference and any(one.used_in for one in scalar.parents)


def _is_used(scalars: Sequence[_Scalar]) -> bool:
    return any(one.used_in is not None for one in _with_results(scalars))


def _is_overwritten(turns: Sequence[_Scalar]) -> bool:
    """Does a loop make these, and keep only the last?"""
    if len(turns) < 2 or _is_used(turns[:-1]) or not _is_used(turns[-1:]):
        return False
    results = _with_results(turns[:1])
    return not any(one.is_read for one in results) and uses.is_kept_for_one_turn(results[-1].site.place)


def _with_results(scalars: Sequence[_Scalar]) -> list[_Scalar]:
    """These, and all that were computed from them."""
    found, seen = list(scalars), set(scalars)
    for scalar in found:
        found += (child for child in scalar.children if child not in seen)
        seen.update(scalar.children)
    return found

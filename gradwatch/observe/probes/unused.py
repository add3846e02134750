"""Follows the scalars of a few traced passes, and says what became of each that has a graph.

The trace begins only where the user's lines make graph nodes that the step's backward pass does not go through.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import TYPE_CHECKING

from torch import Tensor

from gradwatch.model.requests import Measurement, Request
from gradwatch.model.state_events import GraphGrew, Scalar, ScalarsTraced
from gradwatch.model.subjects import Leaves, Site
from gradwatch.observe import private
from gradwatch.observe.graph import Graph, children, node_of, operation_of
from gradwatch.observe.naming.sites import Author, author, has_shared_locals, site_of, stack, variables
from gradwatch.observe.private import AccumulateGrad, Node, Ref
from gradwatch.observe.probes.probe import Probe, Trigger
from gradwatch.observe.probes.tracing import Tracing
from gradwatch.observe.tracing.forward import READS
from gradwatch.observe.tracing.lines import tracer
from gradwatch.observe.tracing.tags import Operation, Tags
from gradwatch.observe.tracking.bytecode import count_loads
from gradwatch.observe.tracking.leaves import leaves_of
from gradwatch.observe.tracking.running import Running

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_TRACED_PASSES = 4
_SUSPECT_AT = 2
"""The pass of a site that is examined. Its first follows the making of the model."""
_MOST_TRACES = 3
_MOST_SITES = 64
_MOST_SCALARS = 4096
_MOST_WALKS = 16
_MOST_ITEMS = 64
_NEAREST = 32
_FROM_THE_MODEL = 0


class UnusedLosses(Probe):
    triggers = (Trigger.SAMPLED_STEP,)
    needed_by = ("unused-loss",)

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._tracing = observer.probes.get(Tracing)
        self._passes: dict[Site, int] = {}
        self._sizes: dict[Site, int] = {}
        """The largest graph of each site that has been traced."""
        self._previous = (0, 0)
        """The latest pass that was sampled, and the sequence number then."""
        self._traces = 0
        self._traced: set[Site] = set()
        self._trace: _Trace | None = None

    def before_backward(self, running: Running) -> None:
        site, size = running.shape.site, len(running.graph.nodes)
        if size > self._sizes.get(site, size) and not self._trace:
            del self._sizes[site]
            self.observer.emit(GraphGrew(site))
        if site in self._passes or len(self._passes) < _MOST_SITES:
            self._passes[site] = self._passes.get(site, 0) + 1
        (last, start), end = self._previous, private.next_sequence_number()
        if self._trace:
            self._count(self._trace, running)
        elif self._traces < _MOST_TRACES and self._passes.get(site) == _SUSPECT_AT and last == running.number - 1:
            spans = map(tracer().span_of, set(range(start, end)).difference(running.shape.numbers))
            if not tracer().has_met_compiled_code and any(not (span and span.site.library) for span in spans):
                self._start(running)
        self._previous = running.number, end

    def _start(self, running: Running) -> None:
        site, until = running.shape.site, running.number + _TRACED_PASSES
        self._trace = self._tracing.listeners[self] = _Trace(self.observer, self._tracing, site, until)
        self._traces, self._sizes[site] = self._traces + 1, len(running.graph.nodes)
        tracer().on_line[self] = self.observer.guard(self._trace.line_ended)
        self.observer.schedule.request(Request("unused losses", Measurement.SCALARS, frozenset(), until - 1))
        self.stay()

    def _count(self, trace: _Trace, running: Running) -> None:
        site, is_whole = running.shape.site, self._tracing.is_following
        self._traced.add(site)
        trace.backward(running)
        if site == trace.site:
            self._sizes[site] = max(self._sizes[site], len(running.graph.nodes))
        if is_whole and running.number < trace.until:
            return
        if is_whole:
            self.observer.emit(trace.result(running.number, self._traced >= self._passes.keys()))
        self.observer.schedule.request(Request("unused losses", Measurement.SCALARS, frozenset(), -1))
        self.close()

    def close(self) -> None:
        self._trace = None
        self._tracing.listeners.pop(self, None)
        tracer().on_line.pop(self, None)
        self.leave()


class _Trace:
    def __init__(self, observer: Observer, tracing: Tracing, site: Site, until: int) -> None:
        self.site = site
        self.until = until
        self._observer = observer
        self._tracing = tracing
        self._scalars: dict[Scalar, Ref] = {}
        self._tags = Tags[Scalar]()
        self._origins = Tags[int]()
        """For a tensor without a graph: which of the program's data it was taken from."""
        self._origin_count = self._walks = 0
        self._data: dict[int, frozenset[int]] = {}
        self._reached: set[int] = set()

    def follow(self, operation: Operation) -> None:
        name, inputs, outputs = operation.name, operation.inputs, operation.outputs
        if not operation.uses_values:
            return
        parents, node = self._tags.of(inputs), node_of(outputs[0]) if outputs else None
        self._follow_data(operation, node)
        if node is None or len(outputs) > 1 or outputs[0].numel() != 1 or name == "grad":
            for parent in parents if outputs or name in READS else ():
                parent.is_read = True
                if name == "grad" or node is not None or any(not x.is_floating_point() for x in outputs):
                    parent.used_in = parent.used_in or 0  # differentiated, part of a larger tensor, or compared
            return
        number, frame = private.sequence_number(node), operation.frame
        if len(self._scalars) >= _MOST_SCALARS or any(parent.number == number for parent in parents):
            return
        user = next((one for one in stack(frame) if author(one.f_code.co_filename) is Author.USER), frame)
        scalar = Scalar(
            number, name.strip("_"), site_of(frame), (id(user.f_code), user.f_lasti), self._observer.pass_count
        )
        scalar.parents = parents
        scalar.factor = next((float(x) for x in operation.args if type(x) in (int, float)), None)
        if not parents:
            below = _nearest(node)
            scalar.below = frozenset(map(private.sequence_number, below))
            scalar.is_of_squares = any(map(_squares, below))
            scalar.leaves = () if outputs[0].ndim else self._leaves(inputs, outputs[0])
        for parent in parents:
            parent.children.append(scalar)
        self._scalars[scalar], self._tags[outputs[0]] = Ref(outputs[0]), scalar

    def _follow_data(self, operation: Operation, node: Node) -> None:
        plain = [x for x in operation.inputs if not x.requires_grad]
        if node is not None and (data := {self._origin(x) for x in plain if x.numel() > 1} - {_FROM_THE_MODEL}):
            self._data[private.sequence_number(node)] = frozenset(data)
        if operation.inputs and (outputs := [x for x in operation.outputs if not x.requires_grad]):
            origin = _FROM_THE_MODEL if operation.inputs[0].requires_grad else self._origin(operation.inputs[0])
            for output in outputs:
                self._origins[output] = origin

    def _origin(self, tensor: Tensor) -> int:
        if (origin := self._origins.get(tensor)) is None:
            self._origins[tensor] = self._origin_count = origin = self._origin_count + 1
        return origin

    def _leaves(self, inputs: list[Tensor], output: Tensor) -> Leaves:
        if (leaves := self._tracing.leaves_behind(inputs)) or self._walks >= _MOST_WALKS:
            return leaves
        self._walks += 1  # its inputs were made before the trace began
        return leaves_of(one for one in self._observer.registry.find_all(Graph([output]).leaves).tracked if one.owner)

    def line_ended(self, frame: FrameType, event: str, result: object) -> None:
        if event == "return" and self._scalars and not has_shared_locals(frame.f_code):
            self._note_holders(frame, frame.f_locals, set(self._held(result)))

    def _held(self, value: object, depth: int = 2) -> Iterator[Scalar]:
        if isinstance(value, Tensor):
            yield from self._tags.of([value])
        elif depth and isinstance(value, dict | list | tuple):
            items = dict.values(value) if isinstance(value, dict) else value if type(value) in (list, tuple) else ()
            for item in items if len(items) <= _MOST_ITEMS else ():
                yield from self._held(item, depth - 1)

    def _note_holders(self, frame: FrameType, names: Mapping[str, object], returned: set[Scalar]) -> None:
        is_empty = not frame.f_code.co_names and not returned  # as is the logger of a rank that keeps quiet
        for name, value in list(names.items()):
            for attribute, inner in list(_attributes(value).items())[:_MOST_ITEMS]:
                for scalar in self._tags.of([inner]):
                    scalar.attribute = attribute
            held = list(self._held(value))
            for scalar in held:
                scalar.is_in_variable |= isinstance(value, Tensor)
                scalar.may_be_read |= is_empty or count_loads(frame.f_code, name) > (scalar in returned)
                if isinstance(value, dict):
                    scalar.siblings.update(held)

    def backward(self, running: Running) -> None:
        reached = set(running.shape.numbers)
        self._reached |= reached
        for frame in stack(running.call.frame):
            if author(frame.f_code.co_filename) is Author.USER:
                self._note_holders(frame, variables(frame), set())
        for scalar, ref in self._scalars.items():
            if scalar.number in reached and not scalar.used_in:
                scalar.used_in = running.number
            if (
                scalar.made_in == running.number - 1
                and ref() is not None
                and not (scalar.is_in_variable or scalar.attribute)
            ):
                scalar.may_be_read = True  # from wherever it is kept

    def result(self, number: int, has_all_sites: bool) -> ScalarsTraced:
        scalars, files = tuple(self._scalars), tuple(self._observer.names.files)
        return ScalarsTraced(self.site, number, scalars, self._reached, self._data, has_all_sites, files)


def _attributes(value: object) -> dict[str, object]:
    """Of an object of one of the program's own classes."""
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None)
    is_users = type(value).__module__ != "builtins" and (not file or author(file) is Author.USER)
    return object.__getattribute__(value, "__dict__") if is_users and type(value).__dictoffset__ else {}


def _squares(node: Node) -> bool:
    operation = operation_of(type(node))
    return operation in ("Pow", "Mul", "Dot") or (
        operation == "LinalgVectorNorm" and private.attribute(node, "ord") == 2
    )


def _nearest(top: Node) -> list[Node]:
    nodes = [top]
    for node in nodes:
        nodes += children(node) if len(nodes) < _NEAREST else ()
    return [node for node in nodes if type(node) is not AccumulateGrad]

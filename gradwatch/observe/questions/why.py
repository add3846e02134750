"""This module takes the measurements for `gradwatch.why`, which says why a tensor gets no gradient from a loss.

`run/reasons.py` calls `cause_of`. Simple cases give a `Cause` at once. Two others give an `Unexplained`, which the
caller hands to the same analyses that the rules use: a gradient of zeros, and a tensor outside the graph of a loss that
was given as a function, whose operations could therefore be recorded. The notebook's `%gradwatch why` has no loss, and
uses `by_its_grad`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor

from gradwatch.model.errors import UsageError
from gradwatch.model.subjects import NOWHERE, Cause, Leaf, Origin, Reason
from gradwatch.model.trace import Purpose, Record, Value
from gradwatch.model.zeros import ZerosChecked
from gradwatch.observe import private, reading
from gradwatch.observe.crashes import FREED
from gradwatch.observe.graph import Graph, node_of
from gradwatch.observe.naming import search
from gradwatch.observe.naming.sites import stack
from gradwatch.observe.questions.gradients import gradients, has_hidden_leaves, on_the_side
from gradwatch.observe.questions.restoring import restoring_state
from gradwatch.observe.tracing.forward import RecordingMode
from gradwatch.observe.tracing.lines import tracer
from gradwatch.observe.tracing.recorder import MOST_RECORDS, Recorder
from gradwatch.observe.tracing.shapes import Shapes, shape_of
from gradwatch.observe.tracing.zeros import ZeroCheck, cut_by_custom_backward
from gradwatch.observe.tracking import nonfinite

_ASKED = Leaf("the tensor that is asked about")


class Unexplained(NamedTuple):
    """This holds the measurements from which a cause has still to be worked out."""

    leaf: Leaf
    """This is the placeholder by which the other fields refer to the tensor."""
    zeros: ZerosChecked | None = None
    """This is set where its gradient is all zeros."""
    operations: Sequence[Record] = ()
    loss: Value | None = None
    """This and `operations` are set where a traced loss's graph does not lead to it."""
    has_hidden_leaves: bool = False
    """This is true if the graph has a reentrant checkpoint, inside which the tensor may still get a gradient."""


def name_of(tensor: object, frame: FrameType) -> str:
    sighting = search.survey(stack(frame), {}, [_require_tensor(tensor)]).tensors.get(id(tensor))
    return sighting.name if sighting else "<tensor>"


def _require_tensor(tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise UsageError(f"`why` asks about one tensor, such as `model.head.weight`, not {type(tensor).__name__}")
    return tensor


def _cause_without_loss(tensor: Tensor) -> Cause | None:
    """Return the cause if no loss could give the tensor a `.grad`: it is frozen, or is no leaf and does not retain its
    gradient."""
    if not tensor.requires_grad:
        return Cause("frozen")
    node = node_of(tensor)
    return None if node is None or tensor.retains_grad else Cause("non-leaf", Shapes().origin(node))


def by_its_grad(target: object) -> Cause:
    """Return the cause as far as the tensor and its `.grad` show it, without a loss."""
    tensor = _require_tensor(target)
    if cause := _cause_without_loss(tensor):
        return cause
    grad = private.get_grad(tensor)
    return Cause("unused") if grad is None else Cause(_reason(grad))


def _reason(grad: Tensor) -> Reason:
    if reading.is_nonfinite(grad):
        return "nonfinite"
    return "zero" if reading.is_zero(grad) else "reached"


def cause_of(target: object, loss: object, frame: FrameType) -> Cause | Unexplained:
    """Find out what the tensor gets from `loss`. A function in place of the loss is run once, under a forward trace."""
    tensor = _require_tensor(target)
    if not isinstance(loss, Tensor) and not callable(loss):
        raise UsageError(f"`loss` is a tensor, or a function of no arguments that gives one, not {type(loss).__name__}")
    if cause := _cause_without_loss(tensor):
        return cause
    if isinstance(loss, Tensor):
        return _cause(tensor, loss, None)
    with restoring_state():
        return _cause(tensor, *_traced(tensor, loss, frame))


def _cause(tensor: Tensor, loss: object, trace: Recorder | None) -> Cause | Unexplained:
    if not isinstance(loss, Tensor):
        raise UsageError(f"the function given as `loss` must return a tensor, not {type(loss).__name__}")
    graph = Graph([loss])
    if id(tensor) in map(id, graph.leaves) or node_of(tensor) in graph.nodes:
        return _in_graph(tensor, loss, graph)
    if trace is None:
        if has_hidden_leaves(graph):
            raise UsageError("a reentrant checkpoint hides part of this graph: give `loss` as a function")
        return Cause("unused" if loss.requires_grad else "cut")
    return Unexplained(
        _ASKED, operations=trace.records, loss=trace.tensors.describe(loss), has_hidden_leaves=has_hidden_leaves(graph)
    )


def _leaf_for(tensor: Tensor) -> Callable[[Tensor], Leaf | None]:
    return lambda other: _ASKED if other is tensor else None


def _traced(tensor: Tensor, function: Callable[[], object], frame: FrameType) -> tuple[object, Recorder]:
    """Call the function that makes the loss, and return its result and the record of its operations."""
    failures: list[Exception] = []
    recorder = Recorder(_leaf_for(tensor), lambda node: None)
    recorder.serve([Purpose.CUTS])  # record what is needed to find where a graph was cut
    trace = RecordingMode(recorder, failures.append, needs_tracer=False)  # this loss trains nothing
    lines = tracer()
    was_on = lines.is_installed
    if not was_on:
        lines.spans.forget_before(private.next_sequence_number())
    lines.start(frame)
    try:
        with torch.enable_grad(), trace:
            loss = function()
    finally:
        trace.abandon()
        if not was_on:
            lines.stop()
    if failures:
        raise failures[0]
    if recorder.is_full:
        raise UsageError(f"the function given as `loss` is too long to trace: it has over {MOST_RECORDS:,} operations")
    return loss, recorder


def _in_graph(tensor: Tensor, loss: Tensor, graph: Graph) -> Cause | Unexplained:
    """Compute the gradient of a tensor that the graph leads to, and explain it if it is missing, NaN or zero.

    If the graph has been freed or has a reentrant checkpoint, the answer comes from `.grad`, and is "reached" where
    that is `None`.
    """
    try:
        with on_the_side(graph), closing(ZeroCheck(graph, _leaf_for(tensor))) as zeros:
            [grad] = gradients(loss, [tensor])
            others = gradients(loss, graph.leaves) if grad is None else ()
    except RuntimeError as error:
        if FREED not in str(error) and not has_hidden_leaves(graph):  # a reentrant checkpoint refuses `autograd.grad`
            raise UsageError(f"no gradient can be computed from this loss. PyTorch says: {error}") from error
        reason = by_its_grad(tensor).reason
        return Cause("reached" if reason == "unused" else reason)
    if grad is None:  # some node on the way, such as a custom Function's, has returned `None` for it
        without_grad = {id(leaf) for leaf, other in zip(graph.leaves, others) if other is None}
        cuts = cut_by_custom_backward(graph, without_grad, Shapes())
        return Cause("cut", next((origin for leaves, origin in cuts if id(tensor) in map(id, leaves)), None))
    if reading.is_nonfinite(grad):
        return Cause("nonfinite", _nonfinite_origin(tensor, loss, graph))
    if not reading.is_zero(grad):
        return Cause("reached")
    zeros.read()
    return Unexplained(_ASKED, zeros.result(Shapes(), shape_of(NOWHERE, graph)))


def _nonfinite_origin(tensor: Tensor, loss: Tensor, graph: Graph) -> Origin | None:
    """Return the operation that first made a NaN or an infinity: in the forward pass if the loss has one, and otherwise
    in the backward pass, which is run again for that."""
    if graph.roots and reading.is_nonfinite(loss):
        culprit = nonfinite.in_forward(graph)
    else:
        check = nonfinite.BackwardCheck(graph, nonfinite.risky_nodes(graph, is_sampled=True))
        try:
            with on_the_side(graph):
                gradients(loss, [tensor])
        finally:
            check.close()
        culprit = check.culprit()
    if culprit is None:
        return None
    return Shapes().origin(graph.nodes[culprit.node])._replace(is_inferred=not culprit.is_certain)


def is_retaining(tensor: object) -> bool:
    """Return whether this is a result on which `retain_grad()` was called. No watch follows those."""
    return _require_tensor(tensor).retains_grad

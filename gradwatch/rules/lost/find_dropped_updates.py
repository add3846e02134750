"""This module finds an update by hand that is computed and never stored, such as `p - lr * p.grad` or `p.sub(...)`.

It follows a leaf tensor and its gradient through a forward trace (`model/trace.py`), which lists the program's
operations as plain data, and looks for a sum of the two that is freed unused. `missing-step` asks for the trace,
`rebound-leaf` calls this, and both receive the results. In a trace, a read of `.grad` is the operation `_grad`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from gradwatch.blame import source
from gradwatch.model.probe_events import UpdateDropped
from gradwatch.model.subjects import Leaf, Site
from gradwatch.model.trace import ForwardTrace, TensorId

_SUMS = frozenset({"add", "sub", "subtract", "addcmul", "addcdiv", "rsub", "radd"})
_FETCHES = ("_grad", "data", "detach")
"""These give the leaf's gradient, or its own values under another tensor."""
_NOT_USES = ("_grad", "requires_grad_", "requires_grad=")
"""These do not use a tensor's values, so a sum that only they touch is still unused."""


class _Part(NamedTuple):
    """This describes a tensor that may go into a leaf's update."""

    leaf: Leaf
    is_weights: bool
    """This tells whether it is the leaf's own values. Otherwise it was computed from its gradient."""


def find_dropped_updates(trace: ForwardTrace) -> Iterator[UpdateDropped]:
    """Yield the updates that were freed unused, the latest first.

    Each comes with the variable that its statement both reads and assigns, as `p` in `p = p - p.grad`, or with `None`.
    """
    parts: dict[TensorId, _Part] = {}
    unused: dict[TensorId, tuple[Leaf, Site]] = {}
    for operation in trace.operations():
        for value in operation.inputs:
            if operation.name not in _NOT_USES:
                unused.pop(value.id, None)
            if value.leaf and value.leaf in trace.asked:
                parts[value.id] = _Part(value.leaf, is_weights=True)
        inputs = [value.id for value in operation.inputs]
        input_parts = [parts[tensor] for tensor in inputs if tensor in parts]
        if not input_parts or len(operation.outputs) != 1:
            continue
        result = operation.outputs[0].id
        if result in inputs:  # an operation in place makes no new tensor
            continue
        grad = next((part for part in input_parts if not part.is_weights), None)
        if grad is None:
            if operation.name in _FETCHES:
                parts[result] = _Part(input_parts[0].leaf, is_weights=operation.name != "_grad")
        elif operation.name.strip("_") in _SUMS and _Part(grad.leaf, is_weights=True) in input_parts:
            unused[result] = grad.leaf, operation.site
        else:
            parts[result] = grad
    for tensor, (leaf, site) in reversed(unused.items()):
        if tensor in trace.freed_at:
            statement = source.statement(site.file_line)
            names = map(source.last_name, source.targets(statement))
            variable = next((name for name in names if source.rebinds(statement, name)), None)
            yield UpdateDropped(leaf, site, variable)

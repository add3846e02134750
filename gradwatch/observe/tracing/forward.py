"""Follows a few forward passes operation by operation, on suspicion, to see where values leave the graph.

The mode is handed only calls of PyTorch's compiled functions, which it passes on with the very objects that it got.
The line tracer takes it off the stack for every Python function that would ask about it, and reports those calls.
"""

from __future__ import annotations

import numbers
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradwatch.model.errors import own_failure
from gradwatch.model.subjects import Leaf, Site
from gradwatch.observe import private, reading
from gradwatch.observe.graph import node_of
from gradwatch.observe.naming.sites import Author, author, site_of, stack, variables
from gradwatch.observe.patching import drop_own_frame, stand_in
from gradwatch.observe.private import Node
from gradwatch.observe.tracing import lines
from gradwatch.observe.tracing.shapes import Shape
from gradwatch.observe.tracing.tags import Listener, Operation, Tags

_ESCAPES = frozenset({"item", "tolist", "numpy", "__float__", "__int__", "__index__", "__array__"})
READS = _ESCAPES | {"__format__", "__repr__", "__bool__"}
_TEMPLATES = frozenset({"type_as", "to", "expand_as", "view_as", "reshape_as"})
SUMS = frozenset({"add", "add_", "sub", "sub_", "__add__", "__radd__", "__iadd__", "__sub__", "__rsub__", "__isub__"})
_IGNORED = frozenset({"new", "backward", "_grad", "requires_grad_", "register_hook", "retain_grad"})
_MOST_RECORDS = 4096


@dataclass(eq=False)
class Cut:
    operation: str
    site: Site
    leaves: int = 0
    """A bit for each leaf that the value came from."""
    order: int = 0
    escape: int = 0
    """2 where a tracked tensor became a number or array here, 1 where the result became one later."""
    nodes: set[int] = field(default_factory=set)
    """The sequence numbers of the nodes that it cut off."""
    freed_at: Site | None = None
    """The backward pass that had already gone through the graph that it cut off."""
    total: float = 0.0
    """Of the numbers that it has given since the last backward pass."""
    is_subtracted: bool = False


@dataclass
class Term:
    """Something without a gradient that was added to something with one."""

    site: Site
    value: float | None
    cuts: frozenset[Cut]
    live_names: frozenset[str]
    totals: Mapping[Cut, float]
    """Each cut's total at the time."""


Taint = tuple[int, frozenset[Cut]]
"""The leaves that a tensor is connected to, and the cuts that it was computed from."""
_CLEAN: Taint = 0, frozenset()


def _tensors(value: object, depth: int = 3) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, nn.Module):  # a layer's whole `forward`, where it asks about modes
        yield from value.parameters()
    elif depth and isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item, depth - 1)


def _name_of(func: Any) -> str:
    name: str = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        attribute = getattr(func.__self__, "__name__", "")
        return "_grad" if attribute == "grad" else attribute + "=" * (name == "__set__")
    return name


class ForwardTrace(TorchFunctionMode):
    def __init__(
        self, leaves: Mapping[int, Leaf], freed_by: Callable[[Node], Shape | None], fail: Callable[[Exception], None]
    ) -> None:
        """`leaves` are followed, and go by `id`."""
        super().__init__()
        self.leaves = list(leaves.values())
        self.listeners: Mapping[object, Listener] = {}
        self.is_finished = False
        self.needs_tracer = True
        self.used = 0
        self.cuts: dict[tuple[Site, str], Cut] = {}
        self.terms: dict[int, Term] = {}
        """By the sequence number of the node that added them."""
        self._bits = {key: 1 << index for index, key in enumerate(leaves)}
        self._taints = Tags[Taint]()
        self._order = 0
        self._freed_by = freed_by
        self._fail = fail

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, frame = kwargs or {}, sys._getframe(1)
        try:
            result = stand_in(frame)(func, args, kwargs)
        except BaseException as error:
            drop_own_frame(error)
            drop_own_frame(error)
            raise
        self.is_finished |= self.needs_tracer and not lines.tracer().is_listening
        self._follow_safely(func, args, kwargs, result, frame)
        return result

    def follow_call(self, frame: FrameType, arguments: dict[str, Any], result: object) -> None:
        code = frame.f_code
        args = [arguments.pop(name, None) for name in code.co_varnames[: code.co_argcount]]
        args += arguments.pop("args", ()) if type(arguments.get("args")) is tuple else ()
        self._follow_safely(code.co_name, args, arguments, result, frame)

    def abandon(self) -> None:
        self.is_finished = True

    def _follow_safely(self, function: Any, args: Any, kwargs: Any, result: object, frame: FrameType) -> None:
        if self.is_finished or private.is_in_backward() or private.is_in_transform():
            return
        try:
            with private.without_torch_function():
                self._follow(function if type(function) is str else _name_of(function), args, kwargs, result, frame)
        except own_failure() as error:
            self.is_finished = True
            self._fail(error)

    def leaves_of(self, mask: int) -> tuple[Leaf, ...]:
        return tuple(leaf for index, leaf in enumerate(self.leaves) if mask >> index & 1)

    def taint_of(self, tensor: Tensor) -> Taint:
        if (bit := self._bits.get(id(tensor))) and tensor.requires_grad:
            return bit, frozenset()
        if (taint := self._taints.get(tensor)) is None:
            return _CLEAN
        live, cuts = taint
        if not live and node_of(tensor) is not None:
            # A custom Function computes without tracking, and is joined to the graph afterwards.
            for cut in cuts:
                live |= cut.leaves
            return live, frozenset()
        return live, cuts

    def _follow(self, name: str, args: Any, kwargs: Any, result: object, frame: FrameType) -> None:
        uses_values = not (name in _IGNORED or name.endswith("_like") or name.startswith("new_"))
        inputs, outputs = (
            list(_tensors(args[:1] if name in _TEMPLATES else [*args, *kwargs.values()])),
            list(_tensors(result)),
        )
        for listener in self.listeners.values():
            listener.follow(Operation(name, args, inputs, outputs, frame, uses_values))
        if not uses_values:
            return
        if (
            name in ("data=", "copy_")
            and len(inputs) > 1
            and node_of(inputs[1]) is not None
            and node_of(inputs[0]) is None
        ):
            self._cut("data", self.taint_of(inputs[1])[0], inputs[1:], frame).escape = 2
        outputs = inputs[:1] if name == "__setitem__" else outputs
        if not outputs and name not in _ESCAPES:
            return
        live, cuts = _CLEAN
        for tensor in inputs:
            its_live, its_cuts = self.taint_of(tensor)
            live, cuts = live | its_live, cuts | its_cuts
        if name in SUMS | {"stack"} and args and outputs and node_of(outputs[0]) is not None:
            self._note_term(name, list(args[0] if name == "stack" else args[:2]), outputs[0], frame)
        if not outputs:
            for cut in cuts if not live else ():
                cut.escape = cut.escape or 1
            if live:
                cut = self._cut(name.strip("_"), live, inputs, frame)
                cut.escape, cut.total = 2, cut.total + (result if type(result) is float else 0.0)
        for output in outputs if live or cuts else ():
            if id(output) in self._bits:
                continue
            if node_of(output) is not None:
                self.used |= live
                taint = live, cuts
            elif live:
                operation = name.strip("_") if torch.is_grad_enabled() or name in ("detach", "data") else "no_grad"
                taint = 0, cuts | {self._cut(operation, live, inputs, frame)}
            else:
                taint = 0, cuts
            self._taints[output] = taint

    def _cut(self, operation: str, leaves: int, inputs: list[Tensor], frame: FrameType) -> Cut:
        site = site_of(frame)
        if operation == "no_grad" and any(f.f_code.co_name == "sample" for f in stack(frame)[:3]):
            operation = "sample"
        elif operation == "no_grad" and (outer := next(filter(private.is_reentrant_checkpoint, stack(frame)), None)):
            operation, site = "checkpoint", site_of(outer)
        cut = self.cuts.setdefault((site, operation), Cut(operation, site))
        self._order += 1
        cut.leaves, cut.order = cut.leaves | leaves, self._order
        for node in filter(None, map(node_of, inputs)):
            cut.freed_at = shape.site if (shape := self._freed_by(node)) else None
            if len(cut.nodes) < _MOST_RECORDS:
                cut.nodes.add(private.sequence_number(node))
                cut.nodes.update(private.sequence_number(child) for child, _ in node.next_functions if child)
        return cut

    def _note_term(self, name: str, operands: list[Any], output: Tensor, frame: FrameType) -> None:
        node: Any = output.grad_fn
        constants = [x for x in operands if not isinstance(x, Tensor) or not x.requires_grad]
        if operands[0] is output and node.next_functions[0][0] is None:
            constants = [output]  # `constant += tracked`, after which the constant is gone
        cuts = frozenset[Cut]().union(*(cuts for _, cuts in self._taints.of(constants)))
        is_scalar = output.numel() == 1 and len(constants) == 1
        # What was taken off earlier and is now put back is a shift, as in a stable logsumexp.
        is_shift = any(cut.is_subtracted for cut in cuts)
        if "sub" in name and not is_scalar:  # a target or a baseline
            for cut in cuts:
                cut.is_subtracted = True
        elif (cuts or is_scalar) and not is_shift and len(self.terms) < _MOST_RECORDS:
            value = float(constants[0]) if isinstance(constants[0], numbers.Real) else reading.scalar(constants[0])
            user = next((f for f in stack(frame) if author(f.f_code.co_filename) is Author.USER), None)
            if value != 0 and user:
                live = frozenset(
                    n for n, v in variables(user).items() if issubclass(type(v), Tensor) and v.requires_grad
                )
                totals = {cut: cut.total for cut in self.cuts.values() if cut.total}
                known = None if constants[0] is output else value
                self.terms[private.sequence_number(node)] = Term(site_of(frame), known, cuts, live, totals)

"""This module writes a *forward trace*: the program's tensor operations as the plain records of `model/trace.py`.

Rules ask for one to find for example where a graph was cut. `probes/tracing.py` and `gradwatch.why` make a `Recorder`,
and `RecordingMode` calls it for each operation, with torch functions disabled. An operation that leaves the graph, such
as `detach`, is always described in detail. Other details cost time, and are added only for the `Purpose` that needs
them: `ZEROS` notes which tensors are all zeros, `TERMS` what is added to a loss without a gradient, `SCALARS` what each
scalar was computed from, and `CUTS` which tensors share memory.
"""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from gradwatch.model.events import Digest
from gradwatch.model.subjects import Leaf, Site
from gradwatch.model.trace import READS, Addends, Ancestry, GraphExit, ModuleCall, Operation, Purpose, Record, TensorId
from gradwatch.observe import private, reading, values
from gradwatch.observe.graph import children, node_of, operation_of
from gradwatch.observe.naming.sites import Author, author, site_of, stack, variables
from gradwatch.observe.private import AccumulateGrad, Node
from gradwatch.observe.reading import Pending
from gradwatch.observe.tracing.tensor_ids import TensorIds, node_id

MOST_RECORDS = 150_000
"""A trace ends once it has this many records. The callers check that, through `is_full`."""
_MOST_ANCESTORS = 32
"""About this many of the autograd nodes that a scalar was computed from are recorded with it."""
_USE_FIRST_ARGUMENT_ONLY = frozenset({"type_as", "to", "expand_as", "view_as", "reshape_as"})
"""These take only a shape or a type from their other arguments."""
_SUMS = frozenset({"add", "add_", "sub", "sub_", "__add__", "__radd__", "__iadd__", "__sub__", "__rsub__", "__isub__"})
_WITHOUT_VALUES = frozenset({"new", "backward", "_grad", "requires_grad_", "register_hook", "retain_grad"})
"""These take a tensor, but do not compute with its elements."""


class Recorder:
    """This class holds the records of one forward trace, and keeps no tensor alive."""

    def __init__(self, leaf_of: Callable[[Tensor], Leaf | None], freed_by: Callable[[Node], Site | None]) -> None:
        """`leaf_of` returns the `Leaf` that stands for a trained tensor, and `freed_by` the line of the backward pass
        that has freed a node. Both return `None` if there is none."""
        self.records: list[Record] = []
        self.tensors = TensorIds(leaf_of)
        self.freed_at: dict[TensorId, int] = {}
        """For each tensor that has died, this has the index of the first record after its death."""
        self.unfilled: list[tuple[Pending[Any], Callable[[Any], None]]] = []
        """This holds the numbers that are still on their way from a device, each with the function that puts it in its
        record."""
        self.has_scalars = False
        """This is true if the ancestry of some scalar has been recorded."""
        self._purposes: frozenset[Purpose] = frozenset()
        self._freed_by = freed_by

    @property
    def is_full(self) -> bool:
        return len(self.records) >= MOST_RECORDS

    def serve(self, purposes: Collection[Purpose]) -> None:
        """From here on, note the details that these purposes need, and no others."""
        self._purposes = frozenset(purposes)
        self.tensors.follows_memory = Purpose.CUTS in purposes
        self.tensors.walks_earlier_graphs = Purpose.SCALARS in purposes

    def add(self, record: Record) -> None:
        self.note_deaths()
        self.records.append(record)

    def note_deaths(self) -> None:
        for number in self.tensors.take_dead():
            self.freed_at[number] = len(self.records)

    def fill_in(self, record: object, field: str, pending: Pending[Any]) -> None:
        """Set a field of a record: now if its value is here, and otherwise through `unfilled`, when the trace is
        sent."""
        if pending.has_arrived:
            setattr(record, field, pending.value())
        else:
            self.unfilled.append((pending, functools.partial(setattr, record, field)))

    def add_module_call(self, is_outermost: bool, is_returning: bool) -> None:
        if not self.is_full:
            self.add(ModuleCall(is_outermost, is_returning))

    def add_operation(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: object, frame: FrameType
    ) -> None:
        """Record a call of one of PyTorch's functions, unless it only asks for metadata, as `size()` does."""
        outputs = list(_tensors(args[:1] if name == "__setitem__" else result))
        if not outputs and result is not None and name not in READS:
            return
        inputs = list(_tensors(args[:1] if name in _USE_FIRST_ARGUMENT_ONLY else [*args, *kwargs.values()]))
        takes_only_shape = name.endswith("_like") or name.startswith("new_")
        operation = Operation(
            name,
            site_of(frame),
            inputs=tuple(map(self.tensors.describe, inputs)),
            outputs=tuple([self.tensors.describe(output, is_result=True) for output in outputs]),
            is_grad_enabled=torch.is_grad_enabled(),
            uses_values=not (name in _WITHOUT_VALUES or takes_only_shape),
            argument=next((argument for argument in args if type(argument) in (int, float)), None),
            result=result if type(result) is float else None,
        )
        if operation.uses_values and inputs:
            self._add_details(operation, args, inputs, outputs, frame)
        self.add(operation)

    def _add_details(
        self, operation: Operation, args: Sequence[Any], inputs: list[Tensor], outputs: list[Tensor], frame: FrameType
    ) -> None:
        name, results = operation.name, operation.outputs
        is_leaving = not results or any(value.node is None for value in results)
        if is_leaving and any(value.requires_grad for value in operation.inputs):
            operation.exit = self._exit(inputs, frame)
        if Purpose.ZEROS in self._purposes and not all(value.requires_grad for value in results):
            self.fill_in(operation, "are_zero", are_all_zeros([inputs[0], *outputs]))
        if not results or results[0].node is None:
            return
        if Purpose.TERMS in self._purposes and args and (name in _SUMS or name == "stack"):
            operation.addends = self._addends(list(args[0] if name == "stack" else args[:2]), outputs[0], frame)
        if Purpose.SCALARS in self._purposes and results[0].size == 1:
            operation.ancestry = _ancestry(node_of(outputs[0]), frame)
            self.has_scalars = True

    def _exit(self, inputs: list[Tensor], frame: FrameType) -> GraphExit:
        """Describe an operation that takes a tensor with a gradient and gives something without one."""
        input_nodes = list(filter(None, map(node_of, inputs)))
        nodes = tuple(node_id(near) for node in input_nodes for near in (node, *children(node)))
        freed_at = self._freed_by(input_nodes[-1]) if input_nodes else None
        if not torch.is_grad_enabled():
            frames = stack(frame)
            # The `sample` methods of `torch.distributions` run under `no_grad`, unlike `rsample`.
            if any(caller.f_code.co_name == "sample" for caller in frames[:3]):
                return GraphExit(nodes, freed_at, "sample")
            if checkpoint := next(filter(private.is_reentrant_checkpoint, frames), None):
                return GraphExit(nodes, freed_at, "checkpoint", site_of(checkpoint))
        return GraphExit(nodes, freed_at)

    def _addends(self, operands: list[Any], output: Tensor, frame: FrameType) -> Addends | None:
        """Describe a sum's operands without a gradient. Return `None` if it has none, or no code of the user's is
        running."""
        constants = [x for x in operands if not isinstance(x, Tensor) or not x.requires_grad]
        # After `constant += tensor`, the first operand has a gradient, but the sum's node shows that it had none.
        is_overwritten = operands[0] is output and node_of(output).next_functions[0][0] is None
        if is_overwritten:
            constants = [output]
        if not constants or (user := _users_frame(frame)) is None:
            return None
        names = variables(user).items() if output.numel() == 1 else ()
        names_with_grad = frozenset(
            name for name, value in names if issubclass(type(value), Tensor) and value.requires_grad
        )
        tensors = tuple(self.tensors.describe(x) for x in constants if isinstance(x, Tensor))
        addends = Addends(tensors, len(constants), is_overwritten, names_with_grad)
        if isinstance(constants[0], numbers.Real):
            addends.number = float(constants[0])
        else:
            self.fill_in(addends, "number", reading.scalars(constants[0]).then(lambda values_read: values_read[0]))
        return addends


def digest(tensor: Tensor) -> Pending[Digest | None]:
    """Hash a sample of the tensor's elements."""
    return reading.samples([tensor]).then(lambda samples: reading.digest_of(samples[0]))


def are_all_zeros(tensors: Sequence[Tensor]) -> Pending[list[bool]]:
    """Tell for each tensor whether all its elements are known to be zero, be they floats, integers or booleans."""
    return reading.are_zero([x.count_nonzero().float() if holds_integers(x) else x for x in tensors])


def holds_integers(tensor: Tensor) -> bool:
    """Return whether it is a plain tensor of integers or booleans, and no dispatch mode would see us compute on it."""
    is_discrete = not (tensor.is_floating_point() or tensor.is_complex() or tensor.is_quantized)
    is_supported = tensor.dtype.is_signed or tensor.element_size() == 1
    return is_discrete and is_supported and values.is_ordinary(tensor) and not private.is_intercepted()


def _tensors(value: object, depth: int = 3) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, nn.Module):  # the `self` of a layer whose whole `forward` is recorded as one operation
        yield from value.parameters()
    elif depth and isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item, depth - 1)


def _users_frame(frame: FrameType) -> FrameType | None:
    return next((caller for caller in stack(frame) if author(caller.f_code.co_filename) is Author.USER), None)


def _ancestry(top: Node, frame: FrameType) -> Ancestry:
    """Describe the nearest nodes that a scalar was computed from, and the user's instruction that made it."""
    nodes, user = [top], _users_frame(frame) or frame
    for node in nodes:
        if len(nodes) < _MOST_ANCESTORS:
            nodes += children(node)
    orders = (private.attribute(node, "ord") for node in nodes if operation_of(type(node)) == "LinalgVectorNorm")
    nearest = tuple(node_id(node) for node in nodes if type(node) is not AccumulateGrad)
    return Ancestry((id(user.f_code), user.f_lasti), nearest, tuple(orders))

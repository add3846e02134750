"""This module lists the scalars with a graph that a few traced passes made, and what became of each, for `unused-loss`.

Any such scalar could be a loss. The input is a forward trace (`model/trace.py`): the program's operations as plain
data, with a record of each backward pass and of the variables that held scalars at that time. `Scalars` links each
scalar to those that it was computed from, and notes whether it was back-propagated, read, or kept.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from gradwatch.model.events import PassNumber
from gradwatch.model.subjects import Leaves, Site
from gradwatch.model.trace import READS, Ancestry, Backward, ForwardTrace, Held, NodeId, Operation, TensorId, Value
from gradwatch.rules.common.flow import Flow

_MOST_SCALARS = 4096
_FROM_THE_MODEL = 0
"""In `Scalars._origins`, this marks a tensor that was detached from the model's results, and so is no data."""


@dataclass(eq=False, slots=True)
class Scalar:
    """This is a tensor of one element, with a graph, that a traced forward pass made."""

    tensor: TensorId
    node: NodeId
    operation: str
    site: Site
    instruction: tuple[int, int]
    """This identifies the bytecode instruction that made it, which tells two operations on one line apart."""
    made_in: PassNumber
    """This is the number of the latest backward pass at the time."""
    factor: float | None
    """This is a Python number that the operation was given."""
    parents: list[Scalar]
    """It was computed from these scalars. It has none if it was reduced from larger tensors."""
    children: list[Scalar] = field(default_factory=list)
    siblings: set[Scalar] = field(default_factory=set)
    """These are the scalars that a dictionary held together with it."""
    leaves: Leaves = ()
    below: frozenset[NodeId] = frozenset()
    """A scalar without parents comes from these trained `leaves`, and these are its nearest autograd nodes."""
    is_of_squares: bool = False
    """This tells whether those nodes square something, as an L2 penalty does."""
    is_read: bool = False
    """This tells whether the program took its value, as with `item()` or `detach()`."""
    is_in_variable: bool = False
    attribute: str = ""
    """This is the attribute under which one of the program's objects kept it."""
    may_be_read: bool = False
    """This tells whether it was kept where code that did not run could fetch it."""
    used_in: int | None = None
    """This is the pass that went through it, 0 if it was put to some other use, or `None` if it had none."""


class Scalars:
    """This holds all the scalars of a trace that began after the pass `first`."""

    def __init__(self, trace: ForwardTrace, first: PassNumber) -> None:
        self.all: list[Scalar] = []
        self.reached: set[NodeId] = set()
        """This holds the nodes that the traced passes went through."""
        self.graphs: list[frozenset[NodeId]] = []
        """This holds those nodes pass by pass."""
        self.data: dict[NodeId, frozenset[TensorId]] = {}
        """For each node that took in tensors without a gradient, this has the data that those were computed from."""
        self.losses: dict[PassNumber, list[Scalar]] = {}
        """This holds the scalars that each backward pass started from."""
        self.files = trace.files
        self._by_tensor: dict[TensorId, Scalar] = {}
        self._origins: dict[TensorId, TensorId] = {}
        """This maps each tensor without a gradient to the first tensor of the chain that it was computed from."""
        self._flow = Flow(trace.trained, counts_earlier_graphs=True)
        self._latest = first
        self._read(trace)

    def _read(self, trace: ForwardTrace) -> None:
        """Go through the records. A pass is noted only after the `Held` records that follow it, which belong to it."""
        latest_pass = None
        for place, record in enumerate(trace.own_records(), trace.start):
            if isinstance(record, Held):
                self._note_holder(record)
                continue
            if latest_pass:
                self._note_pass(trace, *latest_pass)
            latest_pass = (record, place) if isinstance(record, Backward) else None
            if isinstance(record, Operation) and record.uses_values:
                self._follow(record)
        if latest_pass:
            self._note_pass(trace, *latest_pass)

    def _among(self, values: Iterable[Value]) -> list[Scalar]:
        """Give those of the tensors that are known scalars."""
        return [self._by_tensor[value.id] for value in values if value.id in self._by_tensor]

    def _follow(self, operation: Operation) -> None:
        """Add the scalar that an operation makes, or else note that it reads the scalars that it is given."""
        name, outputs, parents = operation.name, operation.outputs, self._among(operation.inputs)
        node = outputs[0].node if outputs else None
        self._follow_data(operation, node)
        if node and operation.ancestry and len(outputs) == 1 and name != "grad":
            if len(self.all) < _MOST_SCALARS and all(parent.node != node for parent in parents):
                self._add(operation, node, operation.ancestry, parents)
        elif outputs or name in READS:
            for parent in parents:
                parent.is_read = True
                if name == "grad" or node or any(output.is_discrete for output in outputs):
                    parent.used_in = parent.used_in or 0  # differentiated, part of a larger tensor, or compared
        self._flow.follow(operation)

    def _add(self, operation: Operation, node: NodeId, ancestry: Ancestry, parents: list[Scalar]) -> None:
        """Add the scalar that an operation has made. One without parents also gets its leaves and nearest nodes."""
        output, name = operation.outputs[0], operation.name.strip("_")
        scalar = Scalar(
            output.id, node, name, operation.site, ancestry.instruction, self._latest, operation.argument, parents
        )
        if not parents:
            scalar.below = frozenset(ancestry.nodes)
            scalar.is_of_squares = 2 in ancestry.norm_orders or any(
                kind in ("Pow", "Mul", "Dot") for _, kind in scalar.below
            )
            if not output.ndim:
                scalar.leaves = self._flow.leaves_of(self._flow.joint_sources(operation.inputs).live)
        for parent in parents:
            parent.children.append(scalar)
        self.all.append(scalar)
        self._by_tensor[output.id] = scalar

    def _follow_data(self, operation: Operation, node: NodeId | None) -> None:
        """Note which of the program's data an operation takes in, and pass its origin on to results without
        a gradient.
        """
        plain = (value for value in operation.inputs if not value.requires_grad and value.size > 1)
        if node and (data := {self._origins.get(value.id, value.id) for value in plain} - {_FROM_THE_MODEL}):
            self.data[node] = frozenset(data)
        if operation.inputs:
            first = operation.inputs[0]
            origin = _FROM_THE_MODEL if first.requires_grad else self._origins.get(first.id, first.id)
            self._origins.update((output.id, origin) for output in operation.outputs if not output.requires_grad)

    def _note_holder(self, holder: Held) -> None:
        """Note that a variable, an attribute or a container held these scalars, and whether any code could read them
        there.
        """
        held = [self._by_tensor[tensor] for tensor in holder.tensors if tensor in self._by_tensor]
        for scalar in held:
            if holder.how == "attribute":
                scalar.attribute = holder.name
                continue
            scalar.is_in_variable |= holder.how == "variable"
            scalar.may_be_read |= holder.is_in_empty_function or holder.loads > (scalar.tensor in holder.returned)
            if holder.how == "dict":
                scalar.siblings.update(held)

    def _note_pass(self, trace: ForwardTrace, backward: Backward, place: int) -> None:
        """Mark the scalars that a pass went through. One that is still alive in no known holder may be read from
        anywhere.
        """
        self.reached |= backward.nodes
        self.graphs.append(backward.nodes)
        self.losses[backward.number], self._latest = self._among(backward.outputs), backward.number
        for scalar in self.all:
            if scalar.node in backward.nodes and not scalar.used_in:
                scalar.used_in = backward.number
            is_hidden = trace.is_alive(scalar.tensor, place) and not (scalar.is_in_variable or scalar.attribute)
            if is_hidden and scalar.made_in == backward.number - 1:
                scalar.may_be_read = True

"""This module lists the one-element tensors with a graph that a few steps made, and what became of each.

Any such *scalar* could be a loss, and the rule `unused-loss` looks among them for one that trains nothing. The input is
a forward trace: the program's PyTorch operations in order, as plain records. It also has a `Backward` record for each
*pass*, or call of `backward()`, and `Held` records for the variables that hold scalars as a pass begins or a function
returns. `Scalars` links each scalar to those that it was computed from, and notes whether it was back-propagated, read,
or kept. `scalar_fates.py` judges the result.

A *node* is a `grad_fn`, given by its sequence number and operation. A *leaf* stands for a parameter.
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
    made_after: PassNumber
    """This is the number of the latest backward pass at the time."""
    factor: float | None
    """This is the first Python number among the operation's arguments, such as the weight in `0.1 * loss`."""
    parents: list[Scalar]
    """It was computed from these scalars. It has none if it was reduced from larger tensors."""
    children: list[Scalar] = field(default_factory=list)
    siblings: set[Scalar] = field(default_factory=set)
    """These are the scalars that a dictionary held together with it."""
    leaves: Leaves = ()
    nearest_nodes: frozenset[NodeId] = frozenset()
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
    """This is the number of the first pass that went through it. It is 0 if it was only put to another use: compared,
    differentiated with `autograd.grad`, or made part of a larger tensor. It is `None` if it had no use."""


class Scalars:
    """This holds the scalars of a trace, up to `_MOST_SCALARS`. The trace began after the pass number `first`."""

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
        """This follows which trained leaves each tensor is computed from."""
        self._latest_pass = first
        self._read(trace)

    def _read(self, trace: ForwardTrace) -> None:
        """Go through the records. A pass is noted only after the `Held` records that follow it, which belong to it."""
        latest_pass = None
        for index, record in enumerate(trace.own_records(), trace.start):
            if isinstance(record, Held):
                self._note_holder(record)
                continue
            if latest_pass:
                self._note_pass(trace, *latest_pass)
            latest_pass = (record, index) if isinstance(record, Backward) else None
            if isinstance(record, Operation) and record.uses_values:
                self._follow(record)
        if latest_pass:
            self._note_pass(trace, *latest_pass)

    def _scalars_among(self, values: Iterable[Value]) -> list[Scalar]:
        """Return those of the tensors that are known scalars."""
        return [self._by_tensor[value.id] for value in values if value.id in self._by_tensor]

    def _follow(self, operation: Operation) -> None:
        """Add the scalar that an operation makes, or else note that it reads the scalars that it is given."""
        name = operation.name
        outputs = operation.outputs
        parents = self._scalars_among(operation.inputs)
        node = outputs[0].node if outputs else None
        self._follow_data(operation, node)
        # Only a one-element result has an `ancestry`. An operation that returns its input makes no new node.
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
        output = operation.outputs[0]
        name = operation.name.strip("_")
        scalar = Scalar(
            output.id, node, name, operation.site, ancestry.instruction, self._latest_pass, operation.argument, parents
        )
        if not parents:
            scalar.nearest_nodes = frozenset(ancestry.nodes)
            scalar.is_of_squares = 2 in ancestry.norm_orders or any(
                kind in ("Pow", "Mul", "Dot") for _, kind in scalar.nearest_nodes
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
        data = {self._origins.get(value.id, value.id) for value in plain} - {_FROM_THE_MODEL}
        if node and data:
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
            # `loads` counts the instructions that read the variable. The one that returns it is no sign of a use.
            loads_to_return = 1 if scalar.tensor in holder.returned else 0
            # An empty function may be a logger that does nothing on this rank.
            scalar.may_be_read |= holder.is_in_empty_function or holder.loads > loads_to_return
            if holder.how == "dict":
                scalar.siblings.update(held)

    def _note_pass(self, trace: ForwardTrace, backward: Backward, index: int) -> None:
        """Mark the scalars that a pass went through.

        A scalar of this step that is still alive, though in no variable or attribute that was seen, may be read from
        anywhere.
        """
        self.reached |= backward.nodes
        self.graphs.append(backward.nodes)
        self.losses[backward.number] = self._scalars_among(backward.outputs)
        self._latest_pass = backward.number
        for scalar in self.all:
            if scalar.node in backward.nodes and not scalar.used_in:
                scalar.used_in = backward.number
            is_hidden = trace.is_alive(scalar.tensor, index) and not (scalar.is_in_variable or scalar.attribute)
            if is_hidden and scalar.made_after == backward.number - 1:
                scalar.may_be_read = True

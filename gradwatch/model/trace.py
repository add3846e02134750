"""This module holds a forward trace: what a stretch of the program computed, as one bounded list of plain records.

Tracing is slow, so it runs only when a rule, or one of the observer's checks, requests it for a `Purpose`.
`gradwatch.why` makes a trace of its own. `observe/tracing/recorder.py` writes the records and judges nothing. The rule
gets them as a `ForwardTrace`, and analyses them with pure functions.

A *leaf* stands for a tensor that gets a `.grad`, a *site* is a line of the user's program, and a *digest* is a hash of
a few elements of a tensor.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from gradwatch.model.events import Digest, Moment, PassNumber
from gradwatch.model.subjects import Leaf, Leaves, Site

TensorId = int
"""This stands for one tensor object. Unlike `id()`, it is never used again."""
NodeId = tuple[int, str]
"""This holds a graph node's sequence number and operation. Each thread numbers its own nodes, so the number alone may
recur."""

ESCAPES = frozenset({"item", "tolist", "numpy", "__float__", "__int__", "__index__", "__array__"})
"""These operations turn a tensor into a number or an array, which no trace can follow."""
READS = ESCAPES | {"__format__", "__repr__", "__bool__"}
"""These operations are recorded although they give no tensor, since they read a tensor's values."""


class Purpose(str, enum.Enum):
    """This is what a forward trace is requested for. It decides how long the trace runs, and which details it has."""

    CUTS = "cuts"
    """Find where the graph was cut, as by `detach()`, between the requested leaves and the loss. The trace covers one
    whole step of each leaf's optimizer."""
    TERMS = "terms"
    """Find terms of the loss that have no gradient. The trace notes what is added to tensors with a graph."""
    DROPPED_UPDATES = "dropped updates"
    """Find updates that are computed but never reach a parameter. The trace covers the optimizers' steps too."""
    ZEROS = "zeros"
    """Find why the requested leaves get zero gradients. The trace notes which tensors, and which gradients on the way
    to those leaves, are all zeros."""
    SCALARS = "scalars"
    """Find losses that no backward pass uses. The trace notes where each scalar with a graph comes from, and what holds
    it."""
    STATISTICS = "statistics"
    """Trace the batches that go through a BatchNorm layer between two backward passes."""
    EVAL_MODE = "eval mode"
    """Trace from a call of `eval()` to the next backward pass."""
    LINES = "lines"
    """Note only the line of each node, even in a graph that looks like one whose lines are known."""
    WRITES = "writes"
    """Note the lines that write to the requested leaves. It needs no operations, and is answered by `Overwritten`."""


class Value(Struct, frozen=True, gc=False):
    """This is a tensor, as it was when an operation returned."""

    id: TensorId
    leaf: Leaf | None
    requires_grad: bool
    node: NodeId | None
    """This is its `grad_fn`, or `None` if it has none."""
    size: int
    ndim: int
    is_discrete: bool
    """This tells whether it holds integers or booleans."""
    base: TensorId
    """This is the tensor that it is a view of, or else itself."""
    alias_of: TensorId | None = None
    """Where no traced operation made it, as with `Variable(x)`, this is the tensor whose memory it shares. It is noted
    only for `Purpose.CUTS`."""
    made_from: Leaves = ()
    """Where no traced operation made it, these are the leaves of its graph. They are noted only for
    `Purpose.SCALARS`."""


class GraphExit(Struct, frozen=True):
    """This holds the details of an operation that takes a tensor with a gradient, and gives something without one."""

    nodes: tuple[NodeId, ...]
    """These are the nodes of its inputs, and the nodes that those were made from."""
    freed_at: Site | None
    """This is the backward pass that had already gone through those nodes, or `None` if none had."""
    inside: Literal["sample", "checkpoint"] | None = None
    """This is the function of PyTorch's that turned tracking off, if one did."""
    caller: Site | None = None
    """This is the line that called a checkpoint."""


class Addends(Struct):
    """This describes the operands without a gradient in a sum that has one, for `Purpose.TERMS`."""

    tensors: tuple[Value, ...]
    count: int
    """The count includes Python numbers."""
    is_overwritten: bool
    """This tells whether the sum took the place of the operand, as in `constant += tracked`."""
    live_names: frozenset[str]
    """This holds the user's variables that hold a tensor with a gradient."""
    number: float | None = None
    """This holds the value of the first of those operands, where it is one number."""


class Ancestry(Struct, frozen=True):
    """This tells where a scalar with a graph comes from, for `Purpose.SCALARS`."""

    instruction: tuple[int, int]
    """This is the user's bytecode instruction that made it, which tells two operations on one line apart."""
    nodes: tuple[NodeId, ...]
    """These are the nearest nodes that it was computed from."""
    norm_orders: tuple[float, ...]
    """These are the orders of the norms among them."""


class Operation(Struct, eq=False):
    """This is one call of a function of PyTorch's. Of the details, `exit` is noted in every trace, and the others only
    for the purpose that needs them."""

    name: str
    """A fetch of `.grad` is `_grad`, and an assignment to `.data` is `data=`."""
    site: Site
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    """For an assignment to elements, the output is the tensor that was changed."""
    is_grad_enabled: bool
    uses_values: bool
    """This is false for calls that only fetch `.grad`, set a flag, add a hook, start a backward pass, or take a shape
    from their input."""
    argument: float | None = None
    """This is the first Python number among its positional arguments."""
    result: float | None = None
    """This is the Python float that it gave."""
    exit: GraphExit | None = None
    addends: Addends | None = None
    ancestry: Ancestry | None = None
    are_zero: Sequence[bool] = ()
    """For its first input, and then for each output: whether it was all zeros."""


class ModuleCall(Struct, frozen=True):
    """A module is called, or returns. The operations in between are its own and those of the modules that it calls."""

    is_outermost: bool
    is_returning: bool


class Held(Struct, frozen=True):
    """A variable holds these scalars, as a function returns or a backward pass begins. It is for `Purpose.SCALARS`."""

    tensors: tuple[TensorId, ...]
    how: Literal["variable", "dict", "sequence", "attribute"]
    """This says whether the variable or attribute `name` is the tensor itself, or a dict or sequence with it inside."""
    name: str
    loads: int = 0
    """This many instructions in the function read the variable."""
    returned: frozenset[TensorId] = frozenset()
    """These are the scalars that the function returns."""
    is_in_empty_function: bool = False
    """This tells whether the function uses no global or attribute and returns no scalar, like a logging function whose
    body is `pass` on all ranks but one."""


class Backward(Struct, frozen=True):
    """A backward pass is about to go through `nodes`, from `outputs` to `leaves`."""

    number: PassNumber
    site: Site
    moment: Moment
    """This gives the step that the pass belongs to."""
    outputs: tuple[Value, ...]
    nodes: frozenset[NodeId]
    leaves: Leaves
    is_whole: bool
    """This tells whether every operation since the trace began has been seen."""


class LossSums(Struct, frozen=True):
    """The loss of the latest `Backward` has terms without a gradient. It is recorded for `Purpose.TERMS`."""

    sums: tuple[NodeId, ...]
    """This holds the nodes that add those terms."""
    linear_nodes: frozenset[NodeId]
    """This holds the nodes that the loss depends on linearly."""
    since: Moment
    """This marks when the loss first had this many such terms."""


class StepTraced(Struct, frozen=True):
    """The trace covers a whole step of these leaves at this point, so `Purpose.CUTS` can judge them."""

    leaves: Leaves
    skipped: frozenset[Leaf]
    """These are the leaves that the optimizer's step skipped, or all of `leaves` if the trace ended before a step."""


class EvalCalled(Struct, frozen=True):
    """The program has called `eval()` at this line, which starts a trace for `Purpose.EVAL_MODE`."""

    site: Site


class OtherModelCalled(Struct, frozen=True):
    """The outermost module that has just been called neither holds the module of `EvalCalled` nor is part of it."""


class LayerState(Struct):
    """This is the state of the BatchNorm layer that `Purpose.STATISTICS` follows, as `site` calls an outermost
    module."""

    site: Site
    mean: TensorId
    """This is its running mean."""
    is_training: bool
    is_cumulative: bool
    """This tells whether it averages its batches evenly, with `momentum=None`."""
    digest: Digest | None = None
    """This is a digest of the running mean."""
    batch: Digest | None = None
    """This is a digest of the call's first argument."""


class ExtraBatches(Struct):
    """This ends a trace for `Purpose.STATISTICS`, of a BatchNorm layer that has seen more batches than were trained
    on."""

    layer: str
    batches: int
    """The layer's running statistics took in this many extra batches."""
    passes: int
    """This many backward passes lay between those batches and the previous extra ones, or 0 where that is not known."""
    digest: Digest | None = None
    """This is a digest of the running mean."""
    trained_on: frozenset[Digest] | None = None
    """These are digests of the data that the backward pass before the trace had saved, or `None` if that is not
    known."""


Record = (
    Operation
    | ModuleCall
    | Held
    | Backward
    | LossSums
    | StepTraced
    | EvalCalled
    | OtherModelCalled
    | LayerState
    | ExtraBatches
)


class ForwardTrace(NamedTuple):
    """This is the event that answers a request for a forward trace."""

    purpose: Purpose
    records: Sequence[Record]
    start: int
    """This is the index of the first record for this purpose. Earlier ones were made for another."""
    freed_at: Mapping[TensorId, int]
    """For each tensor that has died, this has the index of the first record after its death."""
    asked: frozenset[Leaf]
    """These are the leaves that the request was about."""
    trained: Leaves
    """These are the leaves that an optimizer holds, or that the program updates by hand."""
    files: tuple[str, ...]
    """These are the user's source files."""

    def own_records(self) -> Sequence[Record]:
        return self.records[self.start :]

    def operations(self) -> Iterator[Operation]:
        return (record for record in self.own_records() if isinstance(record, Operation))

    def is_alive(self, tensor: TensorId, index: int) -> bool:
        """Tell whether the tensor was still alive when the record at this index was made."""
        return self.freed_at.get(tensor, index + 1) > index

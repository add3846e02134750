"""This module runs the extra backward passes of the experiments, by calling the graph's nodes ourselves.

It is autograd's engine that runs hooks, fills `.grad`, reduces between replicas and frees saved tensors. A node that is
called directly does none of that, and we get to see, and may change, the gradient on every edge. The tests of
`gradwatch check` for leaked labels and for mixed or unused samples are made of these passes. A batch norm mixes the
samples by design, so its gradient is passed through unchanged.

An `Op` is our copy of one node of the graph, and `nodes` maps it to PyTorch's own. `CannotRun` gives an experiment up,
with a reason for the report.
"""

from __future__ import annotations

import heapq
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from gradwatch.experiments.observe import safety
from gradwatch.experiments.observe.safety import CannotRun
from gradwatch.model.errors import own_failure
from gradwatch.model.graph import Op, PassGraph
from gradwatch.observe import private, values
from gradwatch.observe.graph import in_operand_order, operands, saved_tensors
from gradwatch.observe.private import Node

Grads = list[Tensor | None]
"""This holds one gradient for each result of an operation."""
_FOREIGN_NODE = re.compile("all_?(reduce|gather|to_?all)|reduce_?scatter|c10d|cppnode|cppfunction", re.IGNORECASE)
"""This matches the names of collectives, and of nodes that an extension has written in C++."""
_IDENTITIES = (private.MODULE_HOOK_NODE, private.DDP_NODE)


class Visitor(Protocol):
    """A visitor sees every gradient of an extra pass, and may change or drop it."""

    def arrive(self, op: Op, grads: Grads) -> Grads:
        """Return the gradients of the operation's results, as they are to be used."""

    def leave(self, op: Op, grad: Tensor) -> Tensor | None:
        """Return the gradient of one of its operands, as it is to be passed on."""


class _Done(Exception):
    """This is raised inside autograd's engine, to stop it once our own pass has run."""

    pass


class _Gate(torch.autograd.Function):
    """The backward of this Function runs our pass inside a real task of the engine, and then aborts that task.

    Within a task, nodes skip the gradients of weights that it does not need, and a checkpoint is recomputed only once.
    """

    @staticmethod
    def forward(ctx: Any, work: Callable[[], None], *outputs: Tensor) -> Tensor:
        ctx.work = work
        return torch.zeros((), device="cpu")

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        vars(ctx).pop("work")()
        raise _Done


class ExtraPasses:
    """Extra passes run through the part of a graph between the loss and the operations `ends`, and go no further.

    Making this object raises `CannotRun` if that part cannot be gone through twice.
    """

    def __init__(
        self, graph: PassGraph, nodes: Mapping[Op, Node], outputs: Sequence[Tensor], ends: Collection[Op]
    ) -> None:
        self.nodes = nodes
        self._outputs = outputs
        """These are the tensors on which the program has called `backward()`."""
        self._ends = set(ends)
        self.order = _top_down(graph, ends)
        """A pass goes through these operations, in this order."""
        self._members = set(self.order)
        self.runs_user_code = any([_runs_user_code(nodes[op]) for op in self.order])  # a list, so that all are checked
        """This tells whether a pass would run code that is not PyTorch's, whose effects cannot be undone."""

    def run(
        self, start_grads: Mapping[Op, Grads], visitor: Visitor | None = None, also: Collection[Op] = ()
    ) -> dict[Op, Grads]:
        """Run one pass from the given gradients, and return those that reach the results of `ends` and of `also`."""
        grads_by_op: dict[Op, Grads] = {}
        failures: list[Exception] = []

        def work() -> None:
            try:
                grads_by_op.update(self._walk(dict(start_grads), visitor, {*self._ends, *also}))
            except Exception as error:
                failures.append(error)

        try:
            with (
                torch.autograd.set_detect_anomaly(False),
                torch.enable_grad(),
                torch.autograd.set_multithreading_enabled(False),
            ):
                gate = _Gate.apply(work, *self._outputs)  # type: ignore[no-untyped-call]
                private.run_engine(gate, [GradientEdge(self.nodes[op], 0) for op in self._ends])
        except _Done:
            pass
        if failures:
            raise failures.pop()
        return grads_by_op

    def start_at(self, op: Op, index: int, grad: Tensor) -> dict[Op, Grads]:
        """Return the gradients from which `run` starts so as to put `grad` on operand `index` of an operation."""
        start_grads: dict[Op, Grads] = {}
        self._add(start_grads, op, index, grad, None)
        return start_grads

    def _walk(self, waiting: dict[Op, Grads], visitor: Visitor | None, wanted: set[Op]) -> dict[Op, Grads]:
        """Call each node that has a gradient waiting, from the loss downwards."""
        grads_by_op = {}
        for op in self.order:
            if (grads := waiting.pop(op, None)) is None:
                continue
            grads = visitor.arrive(op, grads) if visitor else grads
            if op in wanted:
                grads_by_op[op] = grads
            if self._members.isdisjoint(op.operands) or all(grad is None for grad in grads):
                continue
            for index, (operand, grad) in enumerate(zip(op.inputs, self._call(op, grads))):
                if grad is not None and operand in self._members:
                    self._add(waiting, op, index, grad, visitor)
        return grads_by_op

    def _add(self, waiting: dict[Op, Grads], op: Op, index: int, grad: Tensor, visitor: Visitor | None) -> None:
        """Add a gradient to those waiting for an operand. Like the engine, first undo any broadcast and cast it."""
        node, result = operands(self.nodes[op])[index]  # the operand is result number `result` of `node`
        operand = op.inputs[index]
        try:
            grad = grad.to_dense().sum_to_size(op.input_shapes[index]).to(private.result_dtype(node, result))
        except RuntimeError as error:
            raise CannotRun(f"the gradient of `{op.name}` does not fit its operand") from error
        if operand is None:
            return
        kept = visitor.leave(op, grad) if visitor else grad
        if kept is None:
            return
        grads = waiting[operand] = list(waiting.get(operand) or [None] * len(operand.shapes))
        earlier = grads[result]
        grads[result] = kept if earlier is None else earlier + kept

    def _call(self, op: Op, grads: Grads) -> Sequence[Tensor | None]:
        """Run one node's backward, and return a gradient for each of its operands."""
        node = self.nodes[op]
        if type(node).__name__ in _IDENTITIES:
            return grads
        if is_batch_norm(op):  # it mixes the samples by design
            return grads[:1]
        try:
            returned = _call_custom(op, node, grads) if private.is_custom(node) else node(*grads)
        except own_failure() as error:
            raise CannotRun(f"the backward of `{op.name}` raised {type(error).__name__} in an extra pass") from None
        return in_operand_order(node, returned if isinstance(returned, tuple) else (returned,))


def _runs_user_code(node: Node) -> bool:
    """Return whether calling the node would run code that is not PyTorch's own, or a collective.

    That is a custom backward, a checkpoint, a saved-tensor hook or an extension's node. Raise `CannotRun` if the node
    cannot safely be called an extra time at all.
    """
    name = type(node).__name__
    is_custom = private.is_custom(node) and name not in _IDENTITIES
    if is_custom:
        function = private.function_of(node)
        if safety.runs_a_pass(function) or getattr(function, "clear_saved_tensors_on_access", False):
            raise CannotRun(f"the backward of `{function.__name__}` cannot be run twice")
    has_hooks = any(getattr(hook, "__module__", "") != "torch.autograd.graph" for hook in private.unpack_hooks(node))
    runs_user_code = is_custom or has_hooks or bool(_FOREIGN_NODE.search(name))
    if runs_user_code and safety.is_distributed():
        raise CannotRun("an extra pass could wait for another rank")
    if any(_is_freed(tensor) for _, tensor in saved_tensors(node)):
        raise CannotRun("the program has freed the memory of a tensor that backward needs")
    return runs_user_code


def _is_freed(tensor: Tensor) -> bool:
    """Has its storage been shrunk, as offloading does until a hook fills it again? Reading it would crash."""
    is_stored = values.is_ordinary(tensor) and tensor.numel() > 0 and private.has_storage(tensor)
    return is_stored and not tensor.untyped_storage().nbytes()


def is_batch_norm(op: Op) -> bool:
    """Is this a batch norm over several samples? An instance norm has the same node, but with a batch of one."""
    return "BatchNorm" in op.name and op.shape[0] > 1 and op.input_shapes[0] == op.shape


def _call_custom(op: Op, node: Node, grads: Grads) -> tuple[Tensor | None, ...]:
    """Run a custom Function's backward on copies, and turn its gradient for each argument into one for each operand."""
    device = next(grad.device for grad in grads if grad is not None)
    grad_outputs = [
        torch.zeros(shape, dtype=private.result_dtype(node, index), device=device) if grad is None else grad.clone()
        for index, (grad, shape) in enumerate(zip(grads, op.shapes))
    ]
    try:
        returned = node.apply(*grad_outputs)
    except own_failure():
        if not any(grad is None for grad in grads):
            raise
        # A node does not show `set_materialize_grads(False)`, and a result that is no tensor never gets zeros.
        returned = node.apply(*(grad if grad is None else grad.clone() for grad in grads))
    returned = returned if isinstance(returned, tuple) else (returned,)
    needed = (grad for grad, is_needed in zip(returned, node.needs_input_grad) if is_needed)
    # A copy, since it may be a buffer that the next call fills again.
    copies = iter([None if grad is None else grad.detach().clone() for grad in needed])
    return tuple(next(copies, None) if operand else None for operand in op.inputs)


def _top_down(graph: PassGraph, ends: Collection[Op]) -> list[Op]:
    """Return `ends` and the operations that depend on them, each before its operands, and otherwise the latest
    first."""
    members = dict.fromkeys(ends)
    waiting = list(members)
    for op in waiting:
        waiting += (user for user in graph.users(op) if user not in members)
        members.update(dict.fromkeys(graph.users(op)))
    users = Counter({op: len(graph.users(op)) for op in members})  # those that are not yet in `order`
    ranks = {op: (-op.order, index) for index, op in enumerate(waiting)}
    ready = sorted(ranks[op] for op in members if not users[op])
    order = []
    while ready:
        _, index = heapq.heappop(ready)
        op = waiting[index]
        order.append(op)
        for operand in members.keys() & op.operands:
            users[operand] -= 1
            if not users[operand]:
                heapq.heappush(ready, ranks[operand])
    return order

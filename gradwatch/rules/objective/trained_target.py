"""This module holds the rule `trained-target`: a regression's target was not detached from the network that predicts
it.

The observer sends a copy of the autograd graph of a few sampled backward passes, and the rule looks for a loss whose
two sides both lead to the same weights. An `Op` is one node of the graph. Its `inputs` have `None` for a tensor without
a gradient, and its `operands` leave those out. A *leaf* stands for a parameter, and a *draft* is a finding in the
making.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from gradwatch.ledger.view import LedgerView
from gradwatch.model.graph import LAYOUT, GraphRead, Op, PassGraph, below, leaves_below, source_of
from gradwatch.model.losses import REGRESSIONS
from gradwatch.rules.engine.rule import TENSOR_NAMES, Outbox, Rule, TraceLine, on
from gradwatch.rules.objective.graph_findings import GraphFindings

_MOST_TERMS = 4
_NEAR_THE_LOSS = LAYOUT | {"Mean", "Sum", "Add", "Mul", "Div", "Stack", "Pow", "Abs", "Where", "Sqrt"}


class TrainedTarget(Rule):
    """This rule notes the first such loss in each sampled graph."""

    name = "trained-target"
    group = "Objective"
    severity = "note"
    summary = """
        The target of a regression carries gradient into the network that should chase it.
    """
    why = """
        A bootstrapped target, such as a reward plus the value of the next state, is meant to stand still while the
        prediction moves. If it keeps its graph, the loss also falls by moving the target towards the prediction.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
        - x, y = …
        + state, following, reward = torch.randn(16, 4), torch.randn(16, 4), torch.randn(16, 1)
        -     loss = …
        +     target = reward + 0.9 * model(following).detach()
        +     loss = nn.functional.mse_loss(model(state), target)
    """
    wrong_example_diff = """
        -     target = …
        +     target = reward + 0.9 * model(following)
    """
    limits = """
        It is always a note, since consistency losses and residual-gradient methods do this on purpose. Two sides that
        share no weights are silent.
    """
    evidence = """
        None: whether the target is meant to move cannot be measured.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._findings = GraphFindings(self)

    @on(GraphRead)
    def read(self, event: GraphRead) -> None:
        """Look at the first few regressions in one pass's graph. A side that is itself a weight makes it a penalty."""
        if not event.is_whole:  # only the part near the loss was read
            return
        graph = event.graph
        for loss, prediction, target in islice(_comparisons(graph), _MOST_TERMS):
            of_prediction = set(leaves_below(prediction))
            shared = [leaf for leaf in leaves_below(target) if leaf in of_prediction]
            if shared and not source_of(prediction).leaf and not source_of(target).leaf:
                lines = [TraceLine("made", "the target is made here, with a graph", target.site)]
                message = f"the target of a regression carries gradient into {TENSOR_NAMES}"
                advice = "if the target is meant to stand still, `detach()` it"
                draft = self._findings.draft(graph, loss, message, advice, lines)
                self._findings.add(graph, draft).leaves.update(dict.fromkeys(shared))
                return
        self._findings.mark_ok(graph)


def _comparisons(graph: PassGraph) -> Iterator[tuple[Op, Op, Op]]:
    """Yield each regression that has a gradient on both sides, with its prediction and its target.

    In PyTorch's losses the target comes second, unless the first argument has a reward. A squared or absolute
    difference that is written by hand counts only if one side has a reward.
    """
    for op in below(graph.roots, lambda op: op.name in _NEAR_THE_LOSS):
        if len(op.operands) != 2:
            continue
        first, second = op.operands
        if first is second:
            continue
        if op.name in REGRESSIONS:
            yield (op, second, first) if _has_reward(first) else (op, first, second)
        elif op.name == "Sub" and any(user.name in ("Pow", "Abs") for user in graph.users(op)):
            if _has_reward(second):
                yield op, first, second
            if _has_reward(first):
                yield op, second, first


def _has_reward(op: Op) -> bool:
    """Return whether a tensor is joined with something that has no gradient, as in `reward + gamma * value`."""
    op = source_of(op)
    return op.name in ("Add", "Where", "CopySlices") and None in op.inputs

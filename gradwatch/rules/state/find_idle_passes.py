"""This module finds out what *idle* forward passes are for: those that go to no backward pass.

`wrong-mode` gives it forward traces (`model/trace.py`), which list the program's operations as plain data.
`feeds_training` tells a rollout or a teacher's pass from a validation. `find_scored_batches` finds a validation that
ran through BatchNorm in train mode. A *score* is a number from comparing a model's output with something, such as a
loss.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from gradwatch.model.events import Digest
from gradwatch.model.subjects import Site
from gradwatch.model.trace import (
    READS,
    Backward,
    ExtraBatches,
    ForwardTrace,
    LayerState,
    ModuleCall,
    NodeId,
    Operation,
    TensorId,
)

_DRAWS = ("multinomial", "normal", "bernoulli")
_COMPARISONS = frozenset({"eq", "ne", "sub", "rsub", "cross_entropy", "kl_div", "binary_cross_entropy"})
_CALLS_OF_A_ROLLOUT = 32


def feeds_training(trace: ForwardTrace) -> bool:
    """Tell whether a model's results without gradients go into a graph, or steer many random draws, as a
    policy's do.
    """
    results: set[TensorId] = set()
    is_drawn_from = False
    for operation in trace.operations():
        has_weights = any(value.requires_grad and not value.node for value in operation.inputs)
        is_result = (has_weights and not operation.is_grad_enabled) or any(
            value.id in results for value in operation.inputs
        )
        if is_result and operation.uses_values:
            if any(output.node for output in operation.outputs):
                return True
            is_drawn_from |= operation.name in _DRAWS
            results.update(output.id for output in operation.outputs if not output.requires_grad)
    calls = (record for record in trace.own_records() if isinstance(record, ModuleCall))
    return is_drawn_from and sum(call.is_outermost and not call.is_returning for call in calls) > _CALLS_OF_A_ROLLOUT


class ScoredBatches(NamedTuple):
    """This describes batches that went through a BatchNorm layer in train mode, only for the program to
    read a score.
    """

    extra: ExtraBatches
    forward: Site
    read: Site
    is_used: bool
    """This tells whether something made from them went into the next backward pass, as a target does."""
    is_changed: bool
    """This tells whether training went on with another running mean than they had found."""
    is_recomputed: bool
    """This tells whether the layer also ran in eval mode before training went on, or was made to average its batches
    evenly."""
    is_trained_on: bool
    """This tells whether each was the very batch of the last backward pass, or may have been."""


@dataclass(eq=False)
class _Batch:
    """This is a forward pass that went through the layer in train mode."""

    state: LayerState
    node: NodeId | None
    joined: set[NodeId] = field(default_factory=set)
    """This holds the nodes that something made from its output went into."""
    read: Site | None = None
    """This is where the program read a number that comes from comparing its output with something."""


def find_scored_batches(trace: ForwardTrace) -> ScoredBatches | None:
    """Describe the traced batches that no backward pass went through, or give `None` unless one's score was read."""
    records = trace.own_records()
    states = [record for record in records if isinstance(record, LayerState)]
    if not states or not isinstance(extra := records[-1], ExtraBatches):
        return None
    reached = {node for record in records if isinstance(record, Backward) for node in record.nodes}
    batches = _follow_batches(trace)
    untrained = [batch for batch in batches if batch.node not in reached]
    if (first := next((batch for batch in untrained if batch.read), None)) is None or first.read is None:
        return None
    later = batches[batches.index(untrained[-1]) + 1 :]
    # Find the running mean with which training went on.
    trained_with: Digest | None = states[-1].digest if reached else extra.digest
    if later:
        trained_with = later[0].state.digest
    return ScoredBatches(
        extra,
        first.state.site,
        first.read,
        is_used=any(not batch.joined.isdisjoint(reached) for batch in untrained),
        is_changed=first.state.digest != trained_with,
        is_recomputed=any(state.is_cumulative or not state.is_training for state in states),
        is_trained_on=extra.trained_on is None or all(batch.state.batch in extra.trained_on for batch in untrained),
    )


def _follow_batches(trace: ForwardTrace) -> list[_Batch]:
    """List the batches that went through the layer in train mode, and follow what is computed from each."""
    batches: list[_Batch] = []
    made_from: dict[TensorId, tuple[_Batch, bool]] = {}  # each with whether it is a score
    state = None
    for record in trace.own_records():
        if isinstance(record, LayerState):
            state = record
        if not (state and isinstance(record, Operation) and record.uses_values):
            continue
        name, inputs, node = record.name, record.inputs, record.outputs[0].node if record.outputs else None
        known = [made_from[value.id] for value in inputs if value.id in made_from]
        if name == "batch_norm" and state.is_training and any(value.id == state.mean for value in inputs):
            batches.append(_Batch(state, node))
            known = [(batches[-1], False)]
        if not known:
            continue
        is_compared = name.strip("_") in _COMPARISONS or name.endswith(("_loss", "_with_logits"))
        is_score = any(was_score for _, was_score in known) or (is_compared and len(known) < len(inputs))
        for batch, _ in known:
            if node:
                batch.joined.add(node)
            if is_score and name in READS and inputs[0].size == 1:
                batch.read = batch.read or record.site
        made_from.update((output.id, (known[0][0], is_score)) for output in record.outputs)
    return batches

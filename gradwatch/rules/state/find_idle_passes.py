"""This module finds out what *idle* forward passes are for: those that no backward pass goes through.

The rule `wrong-mode` calls it with a forward trace, which lists the program's PyTorch operations in order, as plain
records. `feeds_training` distinguishes a rollout or a teacher's pass, for which eval mode is right, from a validation.
`find_scored_batches` finds a validation that ran through a BatchNorm layer in train mode, and so changed its running
statistics. The trace follows one such layer, and has a `LayerState` for it at each call of the model.

A *score* is a number from comparing a model's output with something, such as a loss. A *digest* is a hash of a few
elements of a tensor. A `node` is a tensor's `grad_fn`, and a *site* is a line of the user's program.
"""

from __future__ import annotations

from collections.abc import Iterator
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
    OtherModelCalled,
    TensorId,
)

_DRAWS = ("multinomial", "normal", "bernoulli")
_COMPARISONS = frozenset({"eq", "ne", "sub", "rsub", "cross_entropy", "kl_div", "binary_cross_entropy"})
_CALLS_OF_A_ROLLOUT = 32
"""Random draws from a model's results count as a rollout only after more calls of a model than this."""


def feeds_training(trace: ForwardTrace) -> bool:
    """Return whether results that the model in eval mode computed with gradients off are used for training.

    They are if they go into a tensor with a graph, as a teacher's do, or into random draws over many calls of the
    model, as a policy's do.
    """
    results: set[TensorId] = set()
    is_drawn_from = False
    for operation, is_in_model in _operations(trace):
        has_weights = any(value.requires_grad and not value.node for value in operation.inputs)
        takes_result = any(value.id in results for value in operation.inputs)
        is_result = takes_result or (is_in_model and has_weights and not operation.is_grad_enabled)
        if is_result and operation.uses_values:
            if any(output.node for output in operation.outputs):
                return True
            is_drawn_from |= operation.name in _DRAWS
            results.update(output.id for output in operation.outputs if not output.requires_grad)
    calls = (record for record in trace.own_records() if isinstance(record, ModuleCall))
    model_calls = sum(call.is_outermost and not call.is_returning for call in calls)
    return is_drawn_from and model_calls > _CALLS_OF_A_ROLLOUT


def _operations(trace: ForwardTrace) -> Iterator[tuple[Operation, bool]]:
    """Yield each operation, and whether it ran inside a call of the model in eval mode, where the mode can matter."""
    depth, is_other_model = 0, False
    for record in trace.own_records():
        if isinstance(record, ModuleCall):
            depth = max(0, depth - 1) if record.is_returning else depth + 1
            is_other_model = is_other_model and not record.is_outermost
        elif isinstance(record, OtherModelCalled):
            is_other_model = True
        elif isinstance(record, Operation):
            yield record, depth > 0 and not is_other_model


class ScoredBatches(NamedTuple):
    """This describes batches that went through a BatchNorm layer in train mode, only for the program to
    read a score.
    """

    extra: ExtraBatches
    """This names the layer, and counts the batches that it took in beyond those that were trained on."""
    forward: Site
    read: Site
    """The model is called at `forward`, and the score is read at `read`, as by `item()`."""
    is_used: bool
    """This tells whether something made from them went into the next backward pass, as a target does."""
    is_changed: bool
    """This tells whether the running mean was different when training went on, so that the program did not restore
    it."""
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
    first = next((batch for batch in untrained if batch.read), None)
    if first is None or first.read is None:
        return None
    later = batches[batches.index(untrained[-1]) + 1 :]
    # Find the running mean with which training went on.
    trained_with: Digest | None
    if later:
        trained_with = later[0].state.digest
    elif reached:
        trained_with = states[-1].digest
    else:
        trained_with = extra.digest
    return ScoredBatches(
        extra,
        first.state.site,
        first.read,
        is_used=any(not batch.joined.isdisjoint(reached) for batch in untrained),
        is_changed=first.state.digest != trained_with,
        is_recomputed=any(state.is_cumulative or not state.is_training for state in states),
        is_trained_on=extra.trained_on is None or all(batch.state.batch in extra.trained_on for batch in untrained),
    )


class _Origin(NamedTuple):
    """A tensor was computed from the layer's output for this batch."""

    batch: _Batch
    is_score: bool


def _follow_batches(trace: ForwardTrace) -> list[_Batch]:
    """List the batches that went through the layer in train mode, and follow what is computed from each."""
    batches: list[_Batch] = []
    made_from: dict[TensorId, _Origin] = {}
    state = None
    for record in trace.own_records():
        if isinstance(record, LayerState):
            state = record
        if not (state and isinstance(record, Operation) and record.uses_values):
            continue
        name = record.name
        inputs = record.inputs
        node = record.outputs[0].node if record.outputs else None
        origins = [made_from[value.id] for value in inputs if value.id in made_from]
        if name == "batch_norm" and state.is_training and any(value.id == state.mean for value in inputs):
            batches.append(_Batch(state, node))
            origins = [_Origin(batches[-1], is_score=False)]
        if not origins:
            continue
        is_comparison = name.strip("_") in _COMPARISONS or name.endswith(("_loss", "_with_logits"))
        has_other_input = len(origins) < len(inputs)
        is_score = any(origin.is_score for origin in origins) or (is_comparison and has_other_input)
        for batch, _ in origins:
            if node:
                batch.joined.add(node)
            if is_score and name in READS and inputs[0].size == 1:
                batch.read = batch.read or record.site
        made_from.update((output.id, _Origin(origins[0].batch, is_score)) for output in record.outputs)
    return batches

"""This module measures whether a model's prediction for one sample depends on the other samples in the batch.

It is one of the experiments of `gradwatch check`: `dependence.py` calls `measure`, and the rule `mixed-samples` judges
the result. It sends a gradient back from the predictions of a few *seeded* samples (see `extra_passes.py`), and reads
which samples it reaches at the *first layers*, which take the data.

The axis of the samples may be in doubt, so up to two *layouts* are tried. A `Split` is the result for one, and the
samples are kept apart if its `reached` equals its `seeded`. A *crossing* is an operation that passes *stray* gradient
to other samples.
"""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Mapping, Sequence

import torch

from gradwatch.experiments.events import Crossing, SamplesTested, Split
from gradwatch.experiments.observe.crossings import Crossings, keeps_apart
from gradwatch.experiments.observe.extra_passes import ExtraPasses, Grads, is_batch_norm
from gradwatch.experiments.observe.first_layers import FirstLayer, is_shared, reached
from gradwatch.experiments.observe.predictions import Prediction, predictions
from gradwatch.experiments.observe.safety import CannotRun
from gradwatch.model.graph import Op, PassGraph, squeezed
from gradwatch.model.losses import Alignment

_MOST_SEEDED = 3


def measure(
    graph: PassGraph,
    passes: ExtraPasses,
    first_layers: Sequence[FirstLayer],
    trial: int,
    device: torch.device,
    alignment: Alignment | None,
) -> SamplesTested:
    """Test each plausible axis of samples. If all of them mix, also find the operations that do it.

    `alignment` is given where the labels are the next tokens of an input, which settles the axes. Raise `CannotRun` if
    there is no batch to test.
    """
    first_layers = [layer for layer in first_layers if not is_shared(graph, layer)]
    prediction, layouts = _choose_prediction(graph, passes, first_layers, alignment)
    splits: list[Split] = []
    has_statistics = any(map(is_batch_norm, passes.order))
    failed: list[tuple[Split, dict[Op, Grads], set[int]]] = []
    for count, adjacent_rows in layouts:  # the first layout that keeps the samples apart settles it
        middle = range(1, count - 1) if count > 2 else range(1, 2)  # so that a dependence on either side shows
        seeded = set(random.Random(trial).sample(middle, min(_MOST_SEEDED, count // 2)))
        samples = torch.arange(math.prod(prediction.rows), device="cpu") // adjacent_rows % count
        chosen = torch.isin(samples, torch.tensor(sorted(seeded), device="cpu")).float()
        start_grads = passes.start_at(prediction.consumer, prediction.operand, prediction.gradient_for(chosen, device))
        if (split := _worst_split(passes, first_layers, passes.run(start_grads), count, seeded)) is None:
            continue
        if split.reached == split.seeded:
            splits = [split]
            failed = []
            break
        failed.append((split, start_grads, seeded))
    for split, start_grads, seeded in failed:  # go through again, and drop the stray gradient at each crossing
        crossings = Crossings(graph, split.samples, seeded, is_time=False)
        rest = _worst_split(passes, first_layers, passes.run(start_grads, crossings), split.samples, seeded)
        still_mixes = rest is not None and rest.reached != rest.seeded
        if rest and still_mixes and rest.entry.is_recurrent and len(rest.rows) == 2:
            # The first layer is itself recurrent, and mixes the samples inside its one node.
            crossings.found.append(Crossing(rest.entry, (*rest.rows, rest.entry.shape[-1]), is_direct=True))
        has_statistics |= crossings.has_statistics
        if rest and not still_mixes and not crossings.found:  # only statistics of the batch mixed them
            splits = [rest]
            break
        splits.append(split._replace(crossings=tuple(crossings.found)))
    if not splits:
        raise CannotRun("no gradient reaches the first layers")
    is_per_position = prediction.class_axis is not None and math.prod(prediction.rows) > splits[0].samples
    return SamplesTested(graph, tuple(splits), has_statistics, alignment is not None, is_per_position)


def _choose_prediction(
    graph: PassGraph, passes: ExtraPasses, first_layers: Sequence[FirstLayer], alignment: Alignment | None
) -> tuple[Prediction, list[tuple[int, int]]]:
    """Return the predictions to start from, with the ways to read their rows as samples (see `_layouts`)."""
    if alignment and alignment.has_one_reading:
        if alignment.sequences < 2:
            raise CannotRun("a batch has only one sequence")
        return Prediction.of(alignment.term), [
            (alignment.sequences, 1 if alignment.is_time_first else alignment.length)
        ]
    reachable = set(passes.order)
    for prediction in predictions(graph):
        is_reachable = prediction.consumer.inputs[prediction.operand] in reachable
        if is_reachable and (layouts := _layouts(prediction, first_layers)):
            return prediction, layouts
    raise CannotRun("no axis of the predictions matches a batch of two or more inputs")


def _layouts(prediction: Prediction, first_layers: Sequence[FirstLayer]) -> list[tuple[int, int]]:
    """Return up to two ways to read the predictions as samples: their number, and how many adjacent rows each has."""
    rows = squeezed(prediction.rows)
    total = math.prod(prediction.rows)
    shapes = list(dict.fromkeys(squeezed(layer.rows)[:2] for layer in first_layers))
    sizes = {size for shape in shapes for size in shape}
    if not rows:
        return []

    def candidates() -> Iterator[tuple[int, int]]:
        """Yield the layouts with the samples on the first axis, on the second, or flattened together with time."""
        if rows[0] in sizes or any(len(shape) == 1 and shape[0] % rows[0] == 0 for shape in shapes):
            yield rows[0], total // rows[0]
        has_features = prediction.class_axis is None and len(rows) == 2 and rows not in shapes
        if len(rows) > 1 and rows[1] in sizes and not has_features:
            yield rows[1], total // rows[0] // rows[1]
        # A language model may drop one position before it flattens its predictions.
        for first, second in (shape for shape in shapes if len(shape) == 2 and rows[0] not in sizes):
            if rows[0] in (first * second, first * (second - 1)):
                yield first, total // first
            if rows[0] in (first * second, (first - 1) * second):
                yield second, total // rows[0]

    return list(dict.fromkeys(candidates()))[:2]


def _worst_split(
    passes: ExtraPasses,
    first_layers: Sequence[FirstLayer],
    grads_by_op: Mapping[Op, Grads],
    count: int,
    seeded: set[int],
) -> Split | None:
    """Return the split at the first layer where the most samples are reached, each layer read along its best axis.

    Return `None` if no layer with a fitting axis got any gradient.
    """
    splits = []
    for layer in first_layers:
        magnitudes = layer.magnitudes(grads_by_op, passes.nodes)
        axes = [axis for axis, size in enumerate(layer.rows) if size == count]
        if not axes and len(squeezed(layer.rows)) == 1:
            axes = [axis for axis, size in enumerate(layer.rows) if size % count == 0]
        if magnitudes is None or not axes or not magnitudes.any():
            continue
        by_axis = []
        for axis in axes:
            indexes = reached(magnitudes, axis)
            repeats = layer.rows[axis] // count
            others = 0 if keeps_apart(indexes, seeded, repeats) else max(len(indexes - seeded) // repeats, 1)
            by_axis.append(Split(count, len(seeded), len(seeded) + others, layer.layer_op, layer.rows, axis))
        splits.append(min(by_axis, key=lambda split: split.reached))
    return max(splits, key=lambda split: (split.reached, len(split.rows)), default=None)

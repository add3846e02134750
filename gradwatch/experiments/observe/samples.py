"""This module measures whether a model's prediction for one sample depends on the other samples in the batch.

It sends a gradient back from the predictions of a few *seeded* samples (see `extra_passes.py`), and reads which samples
it reaches at the first layers, which take the data. The rule `mixed-samples` judges the result.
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
    text: Alignment | None,
) -> SamplesTested:
    """Test each plausible axis of samples. If all of them mix, also find the operations that do it.

    `text` is given where the labels are the next tokens of an input, which settles the axes. Raise `CannotRun` if there
    is no batch to test.
    """
    first_layers = [layer for layer in first_layers if not is_shared(graph, layer)]
    prediction, layouts = _choose_prediction(graph, passes, first_layers, text)
    splits: list[Split] = []
    has_statistics = any(map(is_batch_norm, passes.order))
    failed: list[tuple[Split, dict[Op, Grads], set[int]]] = []
    for count, inner in layouts:  # the first layout that keeps the samples apart settles it
        middle = range(1, count - 1) if count > 2 else range(1, 2)  # so that a dependence on either side shows
        seeded = set(random.Random(trial).sample(middle, min(_MOST_SEEDED, count // 2)))
        samples = torch.arange(math.prod(prediction.rows), device="cpu") // inner % count
        chosen = torch.isin(samples, torch.tensor(sorted(seeded), device="cpu")).float()
        start_grads = passes.start_at(prediction.consumer, prediction.operand, prediction.gradient_for(chosen, device))
        if (split := _worst(passes, first_layers, passes.run(start_grads), count, seeded)) is None:
            continue
        if split.reached == split.seeded:
            splits, failed = [split], []
            break
        failed.append((split, start_grads, seeded))
    for split, start_grads, seeded in failed:  # go through again, and drop the stray gradient at each crossing
        crossings = Crossings(graph, split.samples, seeded, is_time=False)
        rest = _worst(passes, first_layers, passes.run(start_grads, crossings), split.samples, seeded)
        still_mixes = rest is not None and rest.reached != rest.seeded
        if rest and still_mixes and rest.entry.is_recurrent and len(rest.rows) == 2:
            crossings.found.append(Crossing(rest.entry, (*rest.rows, rest.entry.shape[-1]), True))
        has_statistics |= crossings.has_statistics
        if rest and not still_mixes and not crossings.found:  # only statistics of the batch mixed them
            splits = [rest]
            break
        splits.append(split._replace(crossings=tuple(crossings.found)))
    if not splits:
        raise CannotRun("no gradient reaches the first layers")
    is_per_position = prediction.class_axis is not None and math.prod(prediction.rows) > splits[0].samples
    return SamplesTested(graph, tuple(splits), has_statistics, text is not None, is_per_position)


def _choose_prediction(
    graph: PassGraph, passes: ExtraPasses, first_layers: Sequence[FirstLayer], text: Alignment | None
) -> tuple[Prediction, list[tuple[int, int]]]:
    """Return the predictions to start from, with the ways to read their rows as samples (see `_layouts`)."""
    if text and text.has_one_reading:
        if text.sequences < 2:
            raise CannotRun("a batch has only one sequence")
        return Prediction.of(text.term), [(text.sequences, 1 if text.is_time_first else text.length)]
    reachable = set(passes.order)
    for prediction in predictions(graph):
        is_reachable = prediction.consumer.inputs[prediction.operand] in reachable
        if is_reachable and (layouts := _layouts(prediction, first_layers)):
            return prediction, layouts
    raise CannotRun("no axis of the predictions matches a batch of two or more inputs")


def _layouts(prediction: Prediction, first_layers: Sequence[FirstLayer]) -> list[tuple[int, int]]:
    """Return up to two ways to read the predictions as samples: their number, and how many adjacent rows each has."""
    rows, total = squeezed(prediction.rows), math.prod(prediction.rows)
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
        for first, second in (shape for shape in shapes if len(shape) == 2 and rows[0] not in sizes):
            if rows[0] in (first * second, first * (second - 1)):
                yield first, total // first
            if rows[0] in (first * second, (first - 1) * second):
                yield second, total // rows[0]

    return list(dict.fromkeys(candidates()))[:2]


def _worst(
    passes: ExtraPasses, first_layers: Sequence[FirstLayer], found: Mapping[Op, Grads], count: int, seeded: set[int]
) -> Split | None:
    """Give the split at the first layer where the most samples are reached, each read along its best axis."""
    splits = []
    for layer in first_layers:
        sizes = layer.sizes(found, passes.nodes)
        axes = [axis for axis, size in enumerate(layer.rows) if size == count]
        if not axes and len(squeezed(layer.rows)) == 1:
            axes = [axis for axis, size in enumerate(layer.rows) if size % count == 0]
        if sizes is None or not axes or not sizes.any():
            continue
        each = []
        for axis in axes:
            indexes, repeats = reached(sizes, axis), layer.rows[axis] // count
            others = 0 if keeps_apart(indexes, seeded, repeats) else max(len(indexes - seeded) // repeats, 1)
            each.append(Split(count, len(seeded), len(seeded) + others, layer.layer_op, layer.rows, axis))
        splits.append(min(each, key=lambda split: split.reached))
    return max(splits, key=lambda split: (split.reached, len(split.rows)), default=None)

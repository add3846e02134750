"""This module measures on whose inputs the predictions of a few samples depend."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Mapping, Sequence

import torch

from gradwatch.experiments.events import Crossing, SamplesTested, Split
from gradwatch.experiments.observe.crossings import Crossings, keeps_apart
from gradwatch.experiments.observe.entries import Entry, is_shared, reached
from gradwatch.experiments.observe.safety import CannotRun
from gradwatch.experiments.observe.seeds import Prediction, predictions
from gradwatch.experiments.observe.sweep import Grads, Sweeps, is_batch_norm
from gradwatch.model.graph import Op, PassGraph, squeezed
from gradwatch.model.losses import Alignment

_MOST_SEEDED = 3


def measure(
    graph: PassGraph, sweeps: Sweeps, entries: Sequence[Entry], trial: int, device: torch.device, text: Alignment | None
) -> SamplesTested:
    """`text` is given where the labels are the next tokens of an input, which shows the axis of time."""
    entries = [entry for entry in entries if not is_shared(graph, entry)]
    members = set(sweeps.order)
    usable = (found for found in predictions(graph) if found.taker.inputs[found.operand] in members)
    prediction, layouts = next(((found, ways) for found in usable if (ways := _layouts(found, entries))), (None, []))
    if text and text.has_one_reading:
        if text.sequences < 2:
            raise CannotRun("a batch has only one sequence")
        prediction, layouts = Prediction.of(text.term), [(text.sequences, 1 if text.is_time_first else text.length)]
    if prediction is None:
        raise CannotRun("no axis of the predictions matches a batch of two or more inputs")
    splits: list[Split] = []
    has_statistics = any(map(is_batch_norm, sweeps.order))
    failed: list[tuple[Split, dict[Op, Grads], set[int]]] = []
    for count, inner in layouts:
        middle = range(1, count - 1) if count > 2 else range(1, 2)  # so that a dependence on either side shows
        seeded = set(random.Random(trial).sample(middle, min(_MOST_SEEDED, count // 2)))
        samples = torch.arange(math.prod(prediction.rows), device="cpu") // inner % count
        chosen = torch.isin(samples, torch.tensor(sorted(seeded), device="cpu")).float()
        seeds = sweeps.edge(prediction.taker, prediction.operand, prediction.seed(chosen, device))
        if (split := _worst(sweeps, entries, sweeps.run(seeds), count, seeded)) is None:
            continue
        if split.reached == split.seeded:
            splits, failed = [split], []
            break
        failed.append((split, seeds, seeded))
    for split, seeds, seeded in failed:
        crossings = Crossings(graph, split.samples, seeded, is_time=False)
        rest = _worst(sweeps, entries, sweeps.run(seeds, crossings), split.samples, seeded)
        is_left = rest is not None and rest.reached != rest.seeded
        if rest and is_left and rest.entry.is_recurrent and len(rest.rows) == 2:
            crossings.found.append(Crossing(rest.entry, (*rest.rows, rest.entry.shape[-1]), True))
        has_statistics |= crossings.has_statistics
        if rest and not is_left and not crossings.found:
            splits = [rest]
            break
        splits.append(split._replace(crossings=tuple(crossings.found)))
    if not splits:
        raise CannotRun("no gradient reaches the first layers")
    is_per_position = prediction.class_axis is not None and math.prod(prediction.rows) > splits[0].samples
    return SamplesTested(graph, tuple(splits), has_statistics, text is not None, is_per_position)


def _layouts(prediction: Prediction, entries: Sequence[Entry]) -> list[tuple[int, int]]:
    """Give the ways to read the rows as samples: how many there are, and how many rows in a run belong to one."""
    rows, total = squeezed(prediction.rows), math.prod(prediction.rows)
    shapes = list(dict.fromkeys(squeezed(entry.rows)[:2] for entry in entries))
    sizes = {size for shape in shapes for size in shape}
    if not rows:
        return []

    def candidates() -> Iterator[tuple[int, int]]:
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
    sweeps: Sweeps, entries: Sequence[Entry], found: Mapping[Op, Grads], count: int, seeded: set[int]
) -> Split | None:
    """Give the split at the first layer where the most samples are reached, each read along its best axis."""
    splits = []
    for entry in entries:
        sizes = entry.sizes(found, sweeps.nodes)
        axes = [axis for axis, size in enumerate(entry.rows) if size == count]
        if not axes and len(squeezed(entry.rows)) == 1:
            axes = [axis for axis, size in enumerate(entry.rows) if size % count == 0]
        if sizes is None or not axes or not sizes.any():
            continue
        each = []
        for axis in axes:
            indexes, repeats = reached(sizes, axis), entry.rows[axis] // count
            others = 0 if keeps_apart(indexes, seeded, repeats) else max(len(indexes - seeded) // repeats, 1)
            each.append(Split(count, len(seeded), len(seeded) + others, entry.layer, entry.rows, axis))
        splits.append(min(each, key=lambda split: split.reached))
    return max(splits, key=lambda split: (split.reached, len(split.rows)), default=None)

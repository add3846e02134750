"""Measures gradients and updates on sampled steps. Only samples of the weights are kept, and for one update."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import compress
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from gradwatch.model.measures import UpdateMeasured
from gradwatch.observe import private, values
from gradwatch.observe.private import get_grad
from gradwatch.observe.probes.probe import Probe, ProbeContext, Stepping, Trigger
from gradwatch.observe.tracking.leaves import NO_GRAD, Group, Tracked, leaves_of, set_all
from gradwatch.observe.tracking.optimizers import TrackedOptimizer, rates_of
from gradwatch.observe.tracking.running import Running

_FIRST_STEPS, _FIRST_BUDGET = 16, 400
"""The first steps are all measured, until that has added up to so many leaves."""
_SMALLEST_GAP, _PARTS = 4, 16
"""Later ones are a few steps apart, and at least one part in so many of the run."""
_ELEMENTS = 1 << 19
"""The samples of one update share this many."""
_device_of = attrgetter("device")


class Joined(NamedTuple):
    """A copy of many small tensors, end to end on the CPU, so that one operation deals with them all."""

    elements: Tensor
    lengths: list[int]


class Before(NamedTuple):
    """What is known of some leaves before their update."""

    tracked: list[Tracked]
    grad_norms: list[float]
    most: int
    samples: Joined
    rows: dict[Tracked, tuple[Tensor, Tensor, float]]
    """Where the gradient touches only a few rows: some of them, a sample of those, and their share of all such."""
    rates: dict[Tracked, float]


class Sizes(Probe):
    triggers = (Trigger.SAMPLED_STEP,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self.by_hand: Before | None = None
        """Of the latest pass's leaves that no optimizer steps, whose update may come at any time before the next."""
        self._before: dict[TrackedOptimizer, Before] = {}
        self._step = self._measured_at = 0

    def _is_due(self, step: int, last: int, group: Group) -> bool:
        if private.is_intercepted():
            return False
        if self.context.measures_every_sample or step - last >= max(_SMALLEST_GAP, step // _PARTS):
            return True
        is_open = [not one.is_settled for one in group.tracked if one.grad_state != NO_GRAD]
        return any(is_open) or (step <= _FIRST_STEPS and step * len(is_open) <= _FIRST_BUDGET)

    def before_step(self, step: Stepping) -> None:
        record, group = step.record, step.group
        self._before.pop(record, None)
        if step.round == 1 and self._is_due(record.steps, record.measured_at, group):
            record.measured_at, rates = record.steps, rates_of(step.optimizer)
            # A scaler leaves it to a fused kernel to take its factor out.
            scale = values.scalar(vars(step.optimizer).get("grad_scale")) or 1.0
            before = self._before[record] = _before(group, scale)
            before.rates.update((one, rates[id(x)]) for one, x in group.items() if id(x) in rates)

    def after_step(self, step: Stepping) -> None:
        if before := self._before.pop(step.record, None):
            changes, number = _changes(before, step.group), max(self.context.listener.count_updates(), 1)
            _settle(before, changes)
            rates, leaves = {one.leaf: rate for one, rate in before.rates.items()}, leaves_of(before.tracked)
            self.context.emit(UpdateMeasured(number, step.record.subject, leaves, before.grad_norms, changes, rates))

    def after_backward(self, running: Running) -> None:
        if running.has_failed or not (self.context.schedule.sampled or self.is_staying):
            return
        context, group, self._step = self.context, running.group, self.context.listener.count_updates() + 1
        is_waiting = self._step == 1 and context.passes > 1  # an optimizer's first step may be a long accumulation
        group = group.where(not (one.is_stepped or (one.owner and is_waiting)) for one in group.tracked)
        if group.tracked and self._is_due(self._step, self._measured_at, group):
            self.by_hand = before = _before(group, 1.0)
            set_all((one for one in group.tracked if not one.owner and self._step > 2), "is_settled", True)
            unknown = [None] * len(before.tracked)
            context.emit(UpdateMeasured(self._step, None, leaves_of(before.tracked), before.grad_norms, unknown))

    def refresh(self) -> None:
        self.compare(is_over=False)

    def compare(self, is_over: bool) -> None:
        """See what the program itself has done to the weights since the latest pass."""
        before, self.by_hand = self.by_hand, None if is_over else self.by_hand
        group = self.context.registry.living(one for one in before.tracked if not one.is_stepped) if before else None
        if before and group and group.tracked and not private.is_intercepted():
            _settle(before, moves := _changes(before, group))
            found = zip(leaves_of(before.tracked), before.grad_norms, moves)
            if known := [entry for entry in found if entry[2] is not None]:
                leaves, norms, changes = zip(*known)
                self.context.emit(UpdateMeasured(self._step, None, leaves, norms, changes))
            if self.context.listener.count_updates() >= self._step or any(entry[2] for entry in known):
                self._measured_at = self._step


def _settle(before: Before, changes: Sequence[float | None]) -> None:
    """Once a leaf has been seen to train, not every sampled step needs to measure it."""
    has_trained = map(all, zip(before.grad_norms, changes))
    set_all(compress(before.tracked, has_trained), "is_settled", True)


@torch.no_grad()
def _before(group: Group, scale: float) -> Before:
    most = max(64, min(values.DIGEST_SIZE, _ELEMENTS // max(len(group.tracked), 1)))
    wholes = [x.coalesce() if x is not None and x.is_sparse else x for x in map(get_grad, group.tensors)]
    group, present = group.where(x is not None for x in wholes), [x for x in wholes if x is not None]
    tracked, grads, samples, rows, large = [], [], [], {}, {}
    for one, whole, grad, weight in zip(group.tracked, present, *map(values.each_readable, (present, group.tensors))):
        if grad is None or weight is None:
            continue
        if weight.numel() > most:
            if (touched := _touched_rows(whole, grad, most)) is not None:
                chosen = values.sample(touched.view(1, -1), max(1, most // weight[0].numel())).reshape(-1).clone()
                part = values.sample(weight[chosen], most).clone()
                rows[one] = chosen, part, part.numel() / (len(touched) * weight[0].numel())
            large[one], weight = grad, values.sample(weight, most)
        else:
            grads.append(grad)
        tracked.append(one)
        samples.append(weight)
    of_large, of_small = iter(norms(list(large.values()))), iter(_norms_within(_joined(grads)))
    grad_norms = [next(of_large if one in large else of_small) / scale for one in tracked]
    return Before(tracked, grad_norms, most, _joined(samples), rows, {})


def _touched_rows(whole: Tensor, grad: Tensor, most: int) -> Tensor | None:
    """Those with a gradient, where an even sample would miss most of them, as in an embedding."""
    if whole.is_sparse:
        return torch.unique(whole.indices()[0])  # type: ignore[no-any-return]
    if grad.is_complex() or whole.layout is not torch.strided or values.sample(grad, most).count_nonzero() > most // 16:
        return None
    by_row = torch.linalg.vector_norm(grad.unsqueeze(-1), math.inf, tuple(range(1, grad.dim() + 1)))
    return touched if len(touched := by_row.nonzero().reshape(-1)) else None


@torch.no_grad()
def _changes(before: Before, group: Group) -> list[float | None]:
    """`None` for a leaf that is gone, or has another size by now."""
    old, weights = before.samples, dict(zip(group.tracked, values.each_readable(group.tensors)))
    samples, lost, by_rows = [], set(), {}
    for one, length in zip(before.tracked, old.lengths):
        weight = weights.get(one)
        new = None if weight is None else values.sample(weight, before.most)
        if weight is None or new is None or new.numel() != length:
            lost.add(one)
            new = torch.zeros(length, device="cpu")
        elif one in before.rows and weight.shape == one.leaf.shape and weight.device == before.rows[one][1].device:
            chosen, part, share = before.rows[one]
            [distance] = norms([values.sample(weight[chosen], before.most) - part])
            by_rows[one] = distance * math.sqrt(length / weight.numel() / share)
        samples.append(new)
    moves = _norms_within(Joined(_joined(samples).elements - old.elements, old.lengths))
    distances = (max(move, by_rows.get(one, 0.0)) for one, move in zip(before.tracked, moves))
    found = zip(before.tracked, distances, _norms_within(old))
    return [None if one in lost else distance / (size or distance or 1.0) for one, distance, size in found]


def _joined(tensors: Sequence[Tensor]) -> Joined:
    if len(set(map(_device_of, tensors))) > 1:
        tensors = [tensor.cpu() for tensor in tensors]
    elements = private.flatten(tensors).cpu() if tensors else torch.zeros(0, device="cpu")
    wide = elements.to(torch.promote_types(elements.dtype, torch.float64), copy=True)
    return Joined(wide, list(map(Tensor.numel, tensors)))


def _norms_within(joined: Joined) -> list[float]:
    if not joined.lengths:
        return []
    squares = joined.elements.abs().square_()
    lengths = torch.tensor(joined.lengths, device="cpu")
    return torch.segment_reduce(squares, "sum", lengths=lengths).sqrt_().tolist()


def norms(tensors: Sequence[Tensor]) -> list[float]:
    """With one wait for a device, unless the squares of some leave the range of their type."""
    if not tensors:
        return []
    parts = list(private.norms(list(tensors)))
    is_one_device = len({part.device for part in parts}) == 1
    found: list[float] = torch.stack(parts).tolist() if is_one_device else [part.item() for part in parts]
    for index, norm in enumerate(found):
        if not 1e-18 < norm < math.inf and 0 < (peak := values.peak(tensors[index]) or 0.0) < math.inf:
            found[index] = peak * torch.linalg.vector_norm(tensors[index] / peak).item()
    return found

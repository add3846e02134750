"""Works out the norm that each update's gradient had before clipping, without waiting for a device."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from msgspec import Struct
from torch import Tensor

from gradwatch.model import events as ev
from gradwatch.model.subjects import Optimizer
from gradwatch.observe import devices, private, values
from gradwatch.observe.context import Context
from gradwatch.observe.tracking.leaves import NO_GRAD, Group, Tracked
from gradwatch.observe.tracking.running import owner_of

Totals = Sequence[Any]
"""Numbers whose sum is the square of a norm, or readings of such numbers."""


class Clip(Struct, frozen=True):
    """The first clip of an optimizer's gradient since the latest pass."""

    tracked: list[Tracked]
    totals: Totals
    limit: float | None
    """Set where the norm is the clip's own."""


class Norms:
    def __init__(self, context: Context, measure: Callable[[Sequence[Tensor]], Totals]) -> None:
        self.waiting: deque[tuple[Optimizer | None, ev.PassNumber, Totals, Clip | None]] = deque()
        self._context = context
        self._measure = measure
        self._clips: dict[Optimizer | None, Clip] = {}
        self.clipped_at = -1
        """The latest pass that a clip has followed."""

    def clipping(self, group: Group, limit: float, norm: Tensor | None, frame: FrameType) -> None:
        """A clip of one whole gradient by its 2-norm has measured it already. Before any other, it is measured here."""
        context = self._context
        if limit == math.inf or private.is_intercepted():
            return
        if self.clipped_at != context.passes:
            self._clips, self.clipped_at = {}, context.passes
        owners = set(map(owner_of, group.tracked))
        is_usable = type(norm) is Tensor and frame.f_code is private.CLIP_NORM and frame.f_locals["norm_type"] == 2
        for owner in owners.difference(self._clips):
            tracked = group.tracked
            for record in context.optimizers.by_id.values() if owner else ():
                if record.subject is owner:
                    tracked = record.tracked
            is_whole = len(owners) == 1 and (tracked == group.tracked or _has_no_other_grad(tracked, group))
            if norm is not None and is_usable and is_whole:
                square = (size := norm.item()) * size if devices.is_host(norm) else self._square(norm)
                if square is not None:
                    self._clips[owner] = Clip(tracked, [square], limit)
            elif not context.registry.is_threaded and (owner or len(owners) == 1):
                grads = map(private.get_grad, context.registry.living(tracked).tensors)
                self._clips[owner] = Clip(tracked, self._measure([x for x in grads if x is not None]), None)

    def _square(self, norm: Tensor) -> float | devices.Reading | None:
        if (dense := values.readable_scalar(norm)) is None:
            return None
        square = dense.float().square().reshape(())
        may_wait = self._context.schedule.sampled or self._context.waits_for_devices
        return float(square.item()) if may_wait else devices.Reading(square)

    def before_clipping(
        self, optimizer: Optimizer | None, tracked: list[Tracked], totals: Totals
    ) -> tuple[float | None, bool | None]:
        """For the update that is about to apply `totals`: its norm, and whether a clip shrank it.

        What has yet to arrive from a device is `None`, and is sent later.
        """
        if not totals:
            return None, None
        number = self._context.passes
        clip = self._clips.get(tracked[0].owner) if self.clipped_at == number else None
        if clip and clip.tracked != tracked and set(clip.tracked) != set(tracked):
            clip = None
        if devices.Reading in map(type, (*totals, *(clip.totals if clip else ()))):
            self.waiting.append((optimizer, number, totals, clip))
            return None, None
        return _judged(sum(totals), sum(clip.totals) if clip else None, clip.limit if clip else None)

    def poll(self, wait: bool) -> None:
        while self.waiting:
            optimizer, number, totals, clip = self.waiting[0]
            readings = [one for one in (*totals, *(clip.totals if clip else ())) if type(one) is devices.Reading]
            if not (wait or all(map(devices.Reading.is_ready, readings))):
                break
            self.waiting.popleft()
            before = sum(map(number_of, clip.totals)) if clip else None
            found = _judged(sum(map(number_of, totals)), before, clip.limit if clip else None)
            self._context.emit(ev.NormArrived(optimizer, number, *found))


def _judged(after: float, before: float | None, limit: float | None) -> tuple[float, bool | None]:
    """From the squares. A clip's own norm may be in half precision, and so differ a little from ours."""
    if before is None:
        return math.sqrt(after), None
    norm = math.sqrt(before)
    return norm, after < before * (1 - 1e-6) if limit is None else norm > limit or after < before * 0.95


def _has_no_other_grad(tracked: list[Tracked], given: Group) -> bool:
    return all(one.grad_state is NO_GRAD for one in set(tracked).difference(given.tracked))


def number_of(total: Any) -> Any:
    return total.value() if type(total) is devices.Reading else total

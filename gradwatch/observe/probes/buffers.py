"""This probe checks that the buffers of the modules in training are still finite, for the rule `nonfinite-buffer`.

One bad batch can leave a NaN in BatchNorm's running statistics, even if the program skips its update. The buffers are
surveyed on some sampled steps without waiting for the device, and read closely after a survey has found something or a
loss was not finite. A buffer that looks like a mask, or is very large, is left out. `statistics.py` picks its BatchNorm
layer from the modules that are found here.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING, Any, TypeGuard

from torch import Tensor, nn

from gradwatch.model.events import Moment
from gradwatch.model.state_events import BrokenBuffer, BuffersChecked
from gradwatch.model.subjects import Leaves, Site
from gradwatch.model.weak import WeakTable
from gradwatch.observe import private, reading, values
from gradwatch.observe.probes.probe import Probe, Trigger
from gradwatch.observe.reading import Pending
from gradwatch.observe.schedule.sampling import Backoff
from gradwatch.observe.tracing.shapes import GraphShape
from gradwatch.observe.tracking.leaves import leaves_of
from gradwatch.observe.tracking.running import RunningPass

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_MOST_BUFFERS = 4096
_LARGEST = 1 << 20
_MOST_SUSPICIONS = 16


@dataclass(eq=False, slots=True)
class _Buffer:
    """This is what is remembered about one buffer of one module."""

    module: weakref.ref[nn.Module]
    name: str
    is_statistic: bool
    """This is true if it is the running mean or variance of one of PyTorch's layers, which is known to start
    finite."""
    well_at: Moment | None
    """This marks when it was last seen to be finite."""
    is_mask: bool = False
    """This is true if it was not finite when first seen, or has `-inf` but neither NaN nor `inf`. Such a buffer is
    not read again. A running statistic never counts as a mask."""
    broken: BrokenBuffer | None = None
    state: tuple[int, int] = (0, 0)
    """This holds the `id` and the version that it had when it was found broken."""
    was_mended: bool = False


class Buffers(Probe):
    active_on = (Trigger.SAMPLED_STEP, Trigger.NONFINITE_LOSS)
    needed_by_rules = ("nonfinite-buffer",)

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._backoff = Backoff()
        self._families = WeakTable[Any, None]()
        self._buffers: dict[tuple[int, str], _Buffer] = {}
        self._latest: tuple[GraphShape, Leaves, Moment] | None = None
        """This is the pass that is suspected, or else the latest that was sampled, with its step."""
        self._is_seen = False
        """This is true if the pass that did the damage was seen, so that its step is exact."""
        self._suspicions = 0

    def modules(self) -> Iterator[nn.Module]:
        """Return the modules that have buffers."""
        return (module for buffer in self._buffers.values() if (module := buffer.module()) is not None)

    def before_backward(self, running: RunningPass) -> None:
        """Survey the buffers if that is due. A loss that is not finite is followed up only at the next pass, by when
        the program may have put the buffers right."""
        is_sampled = self.observer.schedule.sampled
        if self.is_kept_active:
            self.finish()
        if running.culprit and self._suspicions < _MOST_SUSPICIONS:
            self._suspicions += 1
            self._note(running)
            self._is_seen = True
            self.keep_active()
        if is_sampled and self._backoff.is_due(running.number) and not self.is_kept_active:
            self._note(running)
            checked = self._checked()
            peaks = reading.peaks([tensor for _, tensor in checked])
            self.observer.queue.later([peaks], self._surveyed, [buffer for buffer, _ in checked], peaks)

    def _surveyed(self, buffers: list[_Buffer], peaks: Pending[list[Any]]) -> None:
        is_well, now = [math.isfinite(peak or 0.0) for peak in peaks.value()], self.observer.now()
        for buffer in compress(buffers, is_well):
            buffer.well_at = now
        if (not all(is_well) and self._nonfinite()) or any(buffer.broken for buffer in self._buffers.values()):
            self.keep_active()

    def _note(self, running: RunningPass) -> None:
        """Remember this pass, and begin to follow the buffers of any model that is new in it."""
        self._latest = running.shape, leaves_of(running.group.tracked), self.observer.now()
        for family in {tracked.family for tracked in running.group.tracked} - {None, *self._families}:
            self._families[family] = None
            for module in family.living():
                if len(self._buffers) < _MOST_BUFFERS:
                    for name in private.own_buffers(module):
                        known = self._buffers.get((id(module), name))
                        if known is None or known.module() is not module:
                            is_statistic = isinstance(module, private.NORM) and name in ("running_mean", "running_var")
                            new = _Buffer(weakref.ref(module), name, is_statistic, Moment() if is_statistic else None)
                            self._buffers[id(module), name] = new

    def _checked(self) -> list[tuple[_Buffer, Tensor]]:
        """Return the buffers that can be read and are no masks, with their tensors."""
        pairs = []
        for key, watched in list(self._buffers.items()):
            if (module := watched.module()) is None:
                del self._buffers[key]
            elif not watched.is_mask and _is_checked(tensor := private.own_buffers(module).get(watched.name)):
                pairs.append((watched, tensor))
        return pairs

    def _nonfinite(self) -> list[tuple[_Buffer, Tensor]]:
        """Return the buffers that have turned NaN or infinite. This waits for the device."""
        pairs, now, found = self._checked(), self.observer.now(), []
        for (watched, tensor), peak in zip(pairs, reading.peaks([tensor for _, tensor in pairs]).value()):
            if math.isfinite(peak or 0.0):
                watched.well_at = now
            elif watched.well_at is None or not (
                watched.is_statistic or reading.scalar(tensor.max()) == math.inf or math.isnan(peak)
            ):
                watched.is_mask = True
            else:
                found.append((watched, tensor))
        return found

    def finish(self) -> None:
        """Read all the buffers closely, and tell the rules if some are broken or have been mended."""
        self.observer.queue.drain()
        found, is_seen = self._nonfinite(), self._is_seen
        self._is_seen = False
        self.stop_keeping_active()
        still = {watched for watched, _ in found}
        mended = [buffer for buffer in self._buffers.values() if buffer.broken and buffer not in still]
        for watched in mended:
            watched.broken, watched.was_mended = None, True
        for watched, tensor in found:
            state = id(tensor), private.version(tensor)
            if watched.broken:
                watched.broken = watched.broken._replace(is_rewritten=state != watched.state)
            elif self._latest and (module := watched.module()) is not None:
                shape, leaves, moment = self._latest
                forward, is_inferred = self._forward(shape, module)
                name, share = (
                    f"{self.observer.names.of_module(module)}.{watched.name}",
                    reading.nonfinite_count(tensor) / tensor.numel(),
                )
                last_well = None if is_seen or watched.well_at is None else watched.well_at.step
                kinds = watched.is_statistic, math.isnan(reading.peak(tensor) or 0.0), False, watched.was_mended
                watched.broken = BrokenBuffer(
                    name, share, forward, is_inferred, shape.site, leaves, moment.next_step, last_well, *kinds
                )
                watched.state = state
        if found or mended:
            self.observer.emit(BuffersChecked(tuple(watched.broken for watched, _ in found if watched.broken)))

    def _forward(self, shape: GraphShape, module: nn.Module) -> tuple[Site, bool]:
        """Return the line that calls the module, and whether that is inferred. Without a trace, give the line of
        `backward()`."""
        traced_alike = self.observer.shapes.traced_alike(shape)
        spans = (
            span
            for span in (traced_alike.spans if traced_alike else ())
            if span and span.module and span.module() is module
        )
        return next(((span.site, True) for span in spans), (shape.site, False))


def _is_checked(tensor: Any) -> TypeGuard[Tensor]:
    if type(tensor) is not Tensor or not tensor.is_floating_point():
        return False
    return tensor.numel() <= _LARGEST and not tensor.requires_grad and values.readable(tensor) is not None

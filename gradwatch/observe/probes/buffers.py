"""This *probe*, a check that runs on only some steps, finds buffers that have turned NaN or infinite, and sends
`BuffersChecked` to the rule `nonfinite-buffer`.

One bad batch can leave a NaN in BatchNorm's running statistics, even if the program skips its update. There are two
checks. A *survey* reads the buffers without waiting for the device, on some of the steps that are *sampled* for slow
checks. `finish` waits for the values and reports. It runs at the next backward pass after a survey has found something
or a loss was not finite, for which the probe is kept active, and also as observation ends.

A buffer that looks like a mask, or is very large, is left out. `statistics.py` picks its BatchNorm layer from the
modules that are found here.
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
"""A buffer with more elements than this is not read."""
_MOST_BAD_LOSSES = 16


@dataclass(eq=False, slots=True)
class _Buffer:
    """This is what is remembered about one buffer of one module."""

    module: weakref.ref[nn.Module]
    name: str
    is_statistic: bool
    """This is true if it is the running mean or variance of one of PyTorch's layers, which is known to start
    finite."""
    ok_at: Moment | None
    """This marks the step at which it was last seen to be finite, or is `None` if it has not been read yet."""
    is_mask: bool = False
    """This is true if it was not finite when first seen, or has `-inf` but neither NaN nor `inf`. Such a buffer is
    not read again. A running statistic never counts as a mask."""
    broken: BrokenBuffer | None = None
    """This is what was reported of it, for as long as it is not finite."""
    state: tuple[int, int] = (0, 0)
    """This holds the `id` and the version that it had when it was found broken."""
    was_mended: bool = False
    """This is true if it has been broken, and then finite again."""


class Buffers(Probe):
    active_on = (Trigger.SAMPLED_STEP, Trigger.NONFINITE_LOSS)
    needed_by_rules = ("nonfinite-buffer",)

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._backoff = Backoff()
        self._families = WeakTable[Any, None]()
        """These models have had their buffers listed. A family is an outermost module with all its submodules."""
        self._buffers: dict[tuple[int, str], _Buffer] = {}
        self._latest: tuple[GraphShape, Leaves, Moment] | None = None
        """This is the pass with the bad loss, or else that of the latest survey: its graph, its tensors and its
        step."""
        self._saw_bad_loss = False
        """This is true if `_latest` had a bad loss, and so is taken to be the very pass that did the damage."""
        self._bad_losses = 0

    def modules(self) -> Iterator[nn.Module]:
        """Return the modules that have buffers."""
        return (module for buffer in self._buffers.values() if (module := buffer.module()) is not None)

    def before_backward(self, running: RunningPass) -> None:
        """Survey the buffers if that is due. A loss that is not finite is followed up only at the next pass, by when
        the program may have put the buffers right."""
        is_sampled = self.observer.schedule.sampled
        if self.is_kept_active:
            self.finish()
        if running.culprit and self._bad_losses < _MOST_BAD_LOSSES:  # some operation has made the loss NaN or infinite
            self._bad_losses += 1
            self._note_pass(running)
            self._saw_bad_loss = True
            self.keep_active()
        if is_sampled and self._backoff.is_due(running.number) and not self.is_kept_active:
            self._note_pass(running)
            checked = self._checked_buffers()
            peaks = reading.peaks([tensor for _, tensor in checked])
            self.observer.queue.later([peaks], self._surveyed, [buffer for buffer, _ in checked], peaks)

    def _surveyed(self, buffers: list[_Buffer], peaks: Pending[list[Any]]) -> None:
        """Have `finish` run at the next pass if the survey has found a broken buffer, or one was broken before."""
        is_finite = [math.isfinite(peak or 0.0) for peak in peaks.value()]
        now = self.observer.now()
        for buffer in compress(buffers, is_finite):
            buffer.ok_at = now
        if (not all(is_finite) and self._nonfinite_buffers()) or any(
            buffer.broken for buffer in self._buffers.values()
        ):
            self.keep_active()

    def _note_pass(self, running: RunningPass) -> None:
        """Remember this pass, and begin to follow the buffers of any model that is new in it."""
        self._latest = running.shape, leaves_of(running.group.tracked), self.observer.now()
        for family in {tracked.family for tracked in running.group.tracked} - {None, *self._families}:
            self._families[family] = None
            for module in family.living():
                if len(self._buffers) < _MOST_BUFFERS:
                    self._add_buffers(module)

    def _add_buffers(self, module: nn.Module) -> None:
        for name in private.own_buffers(module):
            buffer = self._buffers.get((id(module), name))
            if buffer is None or buffer.module() is not module:
                is_statistic = isinstance(module, private.NORM) and name in ("running_mean", "running_var")
                ok_at = Moment() if is_statistic else None  # an empty `Moment` is step 0
                self._buffers[id(module), name] = _Buffer(weakref.ref(module), name, is_statistic, ok_at)

    def _checked_buffers(self) -> list[tuple[_Buffer, Tensor]]:
        """Return the buffers that can be read and are no masks, with their tensors."""
        pairs = []
        for key, buffer in list(self._buffers.items()):
            if (module := buffer.module()) is None:
                del self._buffers[key]
            elif not buffer.is_mask and _is_checked(tensor := private.own_buffers(module).get(buffer.name)):
                pairs.append((buffer, tensor))
        return pairs

    def _nonfinite_buffers(self) -> list[tuple[_Buffer, Tensor]]:
        """Return the buffers that have turned NaN or infinite, and mark any masks. This waits for the device."""
        checked = self._checked_buffers()
        now = self.observer.now()
        nonfinite = []
        for (buffer, tensor), peak in zip(checked, reading.peaks([tensor for _, tensor in checked]).value()):
            if math.isfinite(peak or 0.0):
                buffer.ok_at = now
            elif buffer.ok_at is None or not (buffer.is_statistic or _has_nan_or_plus_inf(tensor, peak)):
                buffer.is_mask = True
            else:
                nonfinite.append((buffer, tensor))
        return nonfinite

    def finish(self) -> None:
        """Read all the buffers, and send an event if some are broken or have been mended."""
        self.observer.queue.drain()
        nonfinite = dict(self._nonfinite_buffers())
        saw_bad_loss, self._saw_bad_loss = self._saw_bad_loss, False
        self.stop_keeping_active()
        mended = [buffer for buffer in self._buffers.values() if buffer.broken and buffer not in nonfinite]
        for buffer in mended:
            buffer.broken = None
            buffer.was_mended = True
        for buffer, tensor in nonfinite.items():
            state = id(tensor), private.version(tensor)
            if buffer.broken:
                buffer.broken = buffer.broken._replace(is_rewritten=state != buffer.state)
            elif self._latest and (module := buffer.module()) is not None:
                shape, leaves, moment = self._latest
                forward, is_inferred = self._line_calling(shape, module)
                buffer.broken = BrokenBuffer(
                    name=f"{self.observer.names.of_module(module)}.{buffer.name}",
                    share=reading.nonfinite_count(tensor) / tensor.numel(),
                    forward=forward,
                    is_inferred=is_inferred,
                    backward=shape.site,
                    leaves=leaves,
                    step=moment.next_step,
                    last_ok_step=None if saw_bad_loss or buffer.ok_at is None else buffer.ok_at.step,
                    is_statistic=buffer.is_statistic,
                    has_nan=math.isnan(reading.peak(tensor) or 0.0),
                    was_mended=buffer.was_mended,
                )
                buffer.state = state
        if nonfinite or mended:
            self.observer.emit(BuffersChecked(tuple(buffer.broken for buffer in nonfinite if buffer.broken)))

    def _line_calling(self, shape: GraphShape, module: nn.Module) -> tuple[Site, bool]:
        """Return the line of an operation in the module and `True`, as inferred from a traced graph like this one.
        Without such a graph, return the line of `backward()` and `False`."""
        if traced := self.observer.shapes.traced_alike(shape):
            for span in traced.spans:
                if span and span.module and span.module() is module:
                    return span.site, True
        return shape.site, False


def _has_nan_or_plus_inf(tensor: Tensor, peak: float) -> bool:
    return reading.scalar(tensor.max()) == math.inf or math.isnan(peak)


def _is_checked(tensor: Any) -> TypeGuard[Tensor]:
    if type(tensor) is not Tensor or not tensor.is_floating_point():
        return False
    return tensor.numel() <= _LARGEST and not tensor.requires_grad and values.readable(tensor) is not None

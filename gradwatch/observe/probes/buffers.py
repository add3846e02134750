"""This *probe*, a check that runs on only some steps, finds buffers that have turned NaN or infinite, and sends
`BuffersChecked` to the rule `nonfinite-buffer`.

One bad batch can leave a NaN in BatchNorm's running statistics, even if the program skips its update. There are two
checks. A *survey* reads the buffers without waiting for the device, on some of the steps that are *sampled* for slow
checks. `_check` waits for the values and reports. It runs at the next backward pass after a survey has found something
or a loss was not finite, for which the probe is kept active, and also as observation ends.

A buffer that looks like a mask, or is very large, is left out. `statistics.py` picks its BatchNorm layer from the
modules that are found here.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

from torch import Tensor, nn

from gradwatch.model.events import Moment
from gradwatch.model.state_events import BrokenBuffer, BuffersChecked, BuffersRead
from gradwatch.model.subjects import Leaves, Site
from gradwatch.observe import private, reading, values
from gradwatch.observe.naming.names import Family
from gradwatch.observe.probes.probe import Probe, Trigger
from gradwatch.observe.reading import Pending
from gradwatch.observe.schedule.sampling import Backoff
from gradwatch.observe.tracing.shapes import GraphShape
from gradwatch.observe.tracking.leaves import TrackedLeaf, leaves_of
from gradwatch.observe.tracking.running import RunningPass

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_MOST_BUFFERS = 4096
_LARGEST = 1 << 20
"""A buffer with more elements than this is not read."""
_MOST_BAD_LOSSES = 16


class _ModelPass(NamedTuple):
    """This is a backward pass, with the leaves that one outermost module has in it."""

    shape: GraphShape
    leaves: Leaves
    moment: Moment


@dataclass(eq=False, slots=True)
class _Buffer:
    """This is what is remembered about one buffer of one module."""

    module: weakref.ref[nn.Module]
    name: str
    is_statistic: bool
    """This is true if it is the running mean or variance of one of PyTorch's layers, which is known to start
    finite."""
    serial: int
    latest: _ModelPass
    """This is the latest pass through its model that had a bad loss or a survey."""
    was_finite: bool = False
    """This is true once it has been seen to be finite."""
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
        self._serials = itertools.count()
        self._buffers: dict[tuple[int, str], _Buffer] = {}
        self._bad_loss_at: Moment | None = None
        """This marks a pass with a bad loss since the last check. It is taken to have done its model's damage."""
        self._bad_losses = 0

    def modules(self) -> Iterator[nn.Module]:
        """Return the modules that have buffers."""
        return (module for buffer in self._buffers.values() if (module := buffer.module()) is not None)

    def before_backward(self, running: RunningPass) -> None:
        """Survey the buffers if that is due. A loss that is not finite is followed up only at the next pass, by when
        the program may have put the buffers right."""
        is_sampled = self.observer.schedule.sampled
        if self.is_kept_active:
            self._check(is_at_end=False)
        if running.culprit and self._bad_losses < _MOST_BAD_LOSSES:  # some operation has made the loss NaN or infinite
            self._bad_losses += 1
            self._bad_loss_at = self._note_pass(running)
            self.keep_active()
        if is_sampled and self._backoff.is_due(running.number) and not self.is_kept_active:
            self._note_pass(running)
            checked = self._checked_buffers()
            peaks = reading.peaks([tensor for _, tensor in checked])
            self.observer.queue.later([peaks], self._surveyed, [buffer for buffer, _ in checked], peaks)

    def _surveyed(self, buffers: list[_Buffer], peaks: Pending[list[Any]]) -> None:
        """Have `_check` run at the next pass if the survey has found a broken buffer, or one was broken before."""
        self._note_peaks(buffers, peaks.value(), is_at_end=False)
        is_suspect = not all(math.isfinite(peak or 0.0) for peak in peaks.value())
        if (is_suspect and self._nonfinite_buffers()) or any(buffer.broken for buffer in self._buffers.values()):
            self.keep_active()

    def _note_peaks(self, buffers: list[_Buffer], peaks: list[Any], is_at_end: bool) -> None:
        """Note which buffers are finite, and send an event for each model, since each counts its own steps."""
        events: dict[int, BuffersRead] = {}
        for buffer, peak in zip(buffers, peaks):
            is_finite = math.isfinite(peak or 0.0)
            buffer.was_finite |= is_finite
            event = events.setdefault(id(buffer.latest), BuffersRead(buffer.latest.leaves, {}, is_at_end))
            event.is_finite[buffer.serial] = is_finite
        for event in events.values():
            self.observer.emit(event)

    def _note_pass(self, running: RunningPass) -> Moment:
        """Remember this pass for the buffers of the models in it, begin to follow any new ones, and return its
        moment."""
        moment = self.observer.now()
        families: dict[Family, list[TrackedLeaf]] = {}
        for tracked in running.group.tracked:
            if tracked.family:
                families.setdefault(tracked.family, []).append(tracked)
        for family, members in families.items():
            latest = _ModelPass(running.shape, leaves_of(members), moment)
            for module in family.living():
                self._note_module(module, latest)
        return moment

    def _note_module(self, module: nn.Module, latest: _ModelPass) -> None:
        for name in private.own_buffers(module):
            buffer = self._buffers.get((id(module), name))
            if buffer and buffer.module() is module:
                buffer.latest = latest
            elif len(self._buffers) < _MOST_BUFFERS:
                is_statistic = isinstance(module, private.NORM) and name in ("running_mean", "running_var")
                serial = next(self._serials)
                self._buffers[id(module), name] = _Buffer(weakref.ref(module), name, is_statistic, serial, latest)

    def _checked_buffers(self) -> list[tuple[_Buffer, Tensor]]:
        """Return the buffers that can be read and are no masks, with their tensors."""
        pairs = []
        for key, buffer in list(self._buffers.items()):
            if (module := buffer.module()) is None:
                del self._buffers[key]
            elif not buffer.is_mask and _is_checked(tensor := private.own_buffers(module).get(buffer.name)):
                pairs.append((buffer, tensor))
        return pairs

    def _nonfinite_buffers(self, is_at_end: bool = False) -> list[tuple[_Buffer, Tensor]]:
        """Return the buffers that have turned NaN or infinite, and mark any masks. This waits for the device."""
        checked = self._checked_buffers()
        peaks = reading.peaks([tensor for _, tensor in checked]).value()
        self._note_peaks([buffer for buffer, _ in checked], peaks, is_at_end)
        nonfinite = []
        for (buffer, tensor), peak in zip(checked, peaks):
            if math.isfinite(peak or 0.0):
                continue
            if buffer.is_statistic or (buffer.was_finite and _has_nan_or_plus_inf(tensor, peak)):
                nonfinite.append((buffer, tensor))
            else:
                buffer.is_mask = True
        return nonfinite

    def finish(self) -> None:
        self._check(is_at_end=True)

    def _check(self, is_at_end: bool) -> None:
        """Read all the buffers, and send an event if some are broken or have been mended."""
        self.observer.queue.drain()
        nonfinite = dict(self._nonfinite_buffers(is_at_end))
        bad_loss_at, self._bad_loss_at = self._bad_loss_at, None
        self.stop_keeping_active()
        mended = [buffer for buffer in self._buffers.values() if buffer.broken and buffer not in nonfinite]
        for buffer in mended:
            buffer.broken = None
            buffer.was_mended = True
        for buffer, tensor in nonfinite.items():
            state = id(tensor), private.version(tensor)
            if buffer.broken:
                buffer.broken = buffer.broken._replace(is_rewritten=state != buffer.state)
            elif (module := buffer.module()) is not None:
                shape, leaves, moment = buffer.latest
                forward, is_inferred = self._line_calling(shape, module)
                buffer.broken = BrokenBuffer(
                    name=f"{self.observer.names.of_module(module)}.{buffer.name}",
                    share=reading.nonfinite_count(tensor) / tensor.numel(),
                    forward=forward,
                    is_inferred=is_inferred,
                    backward=shape.site,
                    leaves=leaves,
                    serial=buffer.serial,
                    bad_loss_step=moment.next_step if moment is bad_loss_at else None,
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

"""Checks that the buffers of the modules in training are still finite."""

from __future__ import annotations

import cmath
import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeGuard

from torch import Tensor, nn

from gradwatch.model.state_events import BrokenBuffer, BuffersChecked
from gradwatch.model.subjects import Leaves, Site
from gradwatch.observe import devices, private, values
from gradwatch.observe.probes.probe import Probe, ProbeContext, Trigger
from gradwatch.observe.schedule.sampling import Backoff
from gradwatch.observe.tracing.shapes import Shape
from gradwatch.observe.tracking.leaves import leaves_of
from gradwatch.observe.tracking.running import Running

_MOST_BUFFERS = 4096
_LARGEST = 1 << 20
_MOST_SUSPICIONS = 16


@dataclass(eq=False, slots=True)
class _Buffer:
    module: weakref.ref[nn.Module]
    name: str
    is_statistic: bool
    """Whether it is the running mean or variance of one of PyTorch's layers, which is known to start finite."""
    well_at: int | None
    """The step at which it was last seen to be finite."""
    is_mask: bool = False
    """Whether it was not finite when first seen. It is not read again."""
    broken: BrokenBuffer | None = None
    state: tuple[int, int] = (0, 0)
    """The `id` and the version that it had when it was found broken."""
    was_mended: bool = False


class Buffers(Probe):
    triggers = (Trigger.SAMPLED_STEP, Trigger.NONFINITE_LOSS)
    needed_by = ("nonfinite-buffer",)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._backoff = Backoff()
        self._families: weakref.WeakSet[Any] = weakref.WeakSet()
        self._buffers: dict[tuple[int, str], _Buffer] = {}
        self._latest: tuple[Shape, Leaves, int] | None = None
        """The pass that is suspected, or else the latest that was sampled, with its step."""
        self._is_seen = False
        self._suspicions = 0

    def modules(self) -> Iterator[nn.Module]:
        """Those that have buffers."""
        return (module for one in self._buffers.values() if (module := one.module()) is not None)

    def before_backward(self, running: Running) -> None:
        """A loss that is not finite is followed up at the next pass, by when the program may have put things right."""
        is_sampled = self.context.schedule.sampled
        if self.is_staying and (is_sampled or all(map(devices.is_host, running.group.tensors[:1]))):
            self.finish()
        if running.culprit and self._suspicions < _MOST_SUSPICIONS:
            self._suspicions += 1
            self._note(running)
            self._is_seen = True
            self.stay()
        if is_sampled and self._backoff.is_due(running.number) and not self.is_staying:
            self._note(running)
            if self._nonfinite() or any(one.broken for one in self._buffers.values()):
                self.stay()

    def _note(self, running: Running) -> None:
        self._latest = running.shape, leaves_of(running.group.tracked), self.context.listener.next_step()
        for family in {tracked.family for tracked in running.group.tracked} - {None, *self._families}:
            self._families.add(family)
            for module in family.living():
                for name in private.members(module)[2] if len(self._buffers) < _MOST_BUFFERS else ():
                    known = self._buffers.get((id(module), name))
                    if known is None or known.module() is not module:
                        is_statistic = isinstance(module, private.NORM) and name in ("running_mean", "running_var")
                        new = _Buffer(weakref.ref(module), name, is_statistic, 0 if is_statistic else None)
                        self._buffers[id(module), name] = new

    def _nonfinite(self) -> list[tuple[_Buffer, Tensor]]:
        pairs = []
        for key, one in list(self._buffers.items()):
            if (module := one.module()) is None:
                del self._buffers[key]
            elif not one.is_mask and _is_checked(tensor := private.members(module)[2].get(one.name)):
                pairs.append((one, tensor))
        totals = values.totals([tensor for _, tensor in pairs])[0] if pairs else []
        is_well, step = cmath.isfinite(sum(total.item() for total in totals)), self.context.listener.current_step()
        found = []
        for one, tensor in pairs:
            if is_well or math.isfinite(peak := values.peak(tensor) or 0.0):
                one.well_at = step
            elif one.well_at is None or not (one.is_statistic or math.isnan(peak) or tensor.max() == math.inf):
                one.is_mask = True
            else:
                found.append((one, tensor))
        return found

    def finish(self) -> None:
        found, is_seen = self._nonfinite(), self._is_seen
        self._is_seen = False
        self.leave()
        still = {one for one, _ in found}
        mended = [one for one in self._buffers.values() if one.broken and one not in still]
        for one in mended:
            one.broken, one.was_mended = None, True
        for one, tensor in found:
            state = id(tensor), private.version(tensor)
            if one.broken:
                one.broken = one.broken._replace(is_rewritten=state != one.state)
            elif self._latest and (module := one.module()) is not None:
                shape, leaves, step = self._latest
                forward, is_inferred = self._forward(shape, module)
                name, share = (
                    f"{self.context.names.of_module(module)}.{one.name}",
                    values.nonfinite_count(tensor) / tensor.numel(),
                )
                last_well = None if is_seen else one.well_at
                kinds = one.is_statistic, bool(tensor.isnan().any()), False, one.was_mended
                one.broken = BrokenBuffer(
                    name, share, forward, is_inferred, shape.site, leaves, step, last_well, *kinds
                )
                one.state = state
        if found or mended:
            self.context.emit(BuffersChecked(tuple(one.broken for one, _ in found if one.broken)))

    def _forward(self, shape: Shape, module: nn.Module) -> tuple[Site, bool]:
        """The line that calls the module, and whether that is inferred."""
        twin = self.context.shapes.twin(shape)
        spans = (span for span in (twin.spans if twin else ()) if span and span.module and span.module() is module)
        return next(((span.site, True) for span in spans), (shape.site, False))


def _is_checked(tensor: Any) -> TypeGuard[Tensor]:
    if type(tensor) is not Tensor or not tensor.is_floating_point():
        return False
    return tensor.numel() <= _LARGEST and not tensor.requires_grad and values.readable(tensor) is not None

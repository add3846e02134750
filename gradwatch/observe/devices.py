"""All that depends on where a tensor lives."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_WITHOUT_VALUES = ("meta", "xla", "lazy")
"""Devices on which a read is impossible, or makes the program compile and run a graph."""
_CAPTURING = [api for api in (torch.cuda, torch.xpu) if hasattr(api, "is_current_stream_capturing")]


def is_host(tensor: Tensor) -> bool:
    """Can its values be read without waiting for a device?"""
    return tensor.is_cpu


def has_values(tensor: Tensor) -> bool:
    return tensor.is_cpu or (tensor.device.type not in _WITHOUT_VALUES and not is_capturing())


def is_capturing() -> bool:
    """Are operations being recorded into a device graph? Then none runs, and a read would break the capture."""
    for api in _CAPTURING:  # noqa: SIM110 (this runs on every pass and step, and `any` is slower)
        if api.is_initialized() and api.is_current_stream_capturing():
            return True
    return False


class Reading:
    """A scalar on its way from an accelerator. It holds a copy, so the program may reuse the tensor's memory."""

    def __init__(self, scalar: Tensor) -> None:
        self._copy = scalar.detach().to("cpu", non_blocking=True, copy=True)
        self._event: Any = None
        if not scalar.is_cpu:
            self._event = torch.Event(scalar.device)
            self._event.record(torch.accelerator.current_stream(scalar.device.index))

    def is_ready(self) -> bool:
        return self._event is None or bool(self._event.query())

    def value(self) -> Any:
        """Waits for the device, unless it is ready."""
        if not self.is_ready():
            self._event.synchronize()
        return self._copy.item()

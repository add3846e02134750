"""All that depends on where a tensor lives."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

_WITHOUT_VALUES = ("meta", "xla", "lazy")
"""Devices on which a read is impossible, or makes the program compile and run a graph."""
_BUILT = ((torch.cuda, torch.backends.cuda.is_built()), (torch.xpu, bool(getattr(torch.version, "xpu", None))))
CAPTURING = [api for api, is_built in _BUILT if is_built and hasattr(api, "is_current_stream_capturing")]
"""The kinds of device on which this build of PyTorch can record a graph."""

is_host: Callable[[Tensor], bool] = attrgetter("is_cpu")
"""Can the tensor's values be read without waiting for a device?"""


def has_values(tensor: Tensor) -> bool:
    return tensor.is_cpu or (tensor.device.type not in _WITHOUT_VALUES and not is_capturing())


def is_capturing() -> bool:
    """Are operations being recorded into a device graph? Then none runs, and a read would break the capture."""
    for api in CAPTURING:  # noqa: SIM110 (this runs on every pass and step, and `any` is slower)
        if api.is_initialized() and api.is_current_stream_capturing():
            return True
    return False


class Reading:
    """A few numbers on their way from an accelerator. It holds a copy, so the program may reuse their memory."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.detach().to("cpu", non_blocking=True, copy=True)
        self._event: Any = None
        if not tensor.is_cpu:
            self._event = torch.Event(tensor.device)
            self._event.record(torch.accelerator.current_stream(tensor.device.index))

    def is_ready(self) -> bool:
        return self._event is None or bool(self._event.query())

    def value(self) -> Any:
        """Waits for the device, unless it is ready."""
        if not self.is_ready():
            self._event.synchronize()
        return self._copy.tolist()

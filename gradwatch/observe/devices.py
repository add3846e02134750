"""This module knows which devices can be read, and when one is recording a graph for replay, as in CUDA graphs.

Hooks and probes ask it before they read a tensor, or report a pass or a step. It also recognises the error of a failed
kernel, so that gradwatch does not take that for a failure of its own.
"""

from __future__ import annotations

import torch
from torch import Tensor

_WITHOUT_VALUES = ("meta", "xla", "lazy")
"""On these devices a read is impossible, or makes the program compile and run a graph."""
_BUILT = ((torch.cuda, torch.backends.cuda.is_built()), (torch.xpu, bool(getattr(torch.version, "xpu", None))))
CAPTURING = [api for api, is_built in _BUILT if is_built and hasattr(api, "is_current_stream_capturing")]
"""These are `torch.cuda` and `torch.xpu`, as far as this build can capture graphs on them. Code that runs on every step
tests it first, to save the call of `is_capturing`."""


def has_values(tensor: Tensor) -> bool:
    """Return whether the tensor's elements can be read now, without side effects on its device."""
    return tensor.is_cpu or (tensor.device.type not in _WITHOUT_VALUES and not is_capturing())


def is_capturing() -> bool:
    """Are operations being recorded into a device graph? Then none runs, and a read would break the capture."""
    for api in CAPTURING:  # noqa: SIM110 (this runs on every pass and step, and `any` is slower)
        if api.is_initialized() and api.is_current_stream_capturing():
            return True
    return False


def is_device_error(error: BaseException) -> bool:
    """Return whether this error reports a failed kernel. The device raises it at every later call, including ours."""
    is_typed = isinstance(error, getattr(torch, "AcceleratorError", ()))  # from torch 2.8 on
    return is_typed or (isinstance(error, RuntimeError) and str(error).startswith(("CUDA error", "HIP error")))

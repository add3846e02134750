"""This module puts back the buffers and the random state that a forward pass changes, so that `gradwatch.why` can run
one in the middle of training. Any other effect of that code stays."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from gradwatch.observe import private
from gradwatch.observe.random_state import same_random_state


@contextmanager
def restoring_state() -> Iterator[None]:
    """Put back the random state of Python, NumPy and torch, and the buffers of every module that is called."""
    saved: dict[int, tuple[nn.Module, dict[str, tuple[Tensor | None, Tensor | None]]]] = {}
    # By `id`, that has each module with its buffers: under each name the tensor itself, and a copy of its values.

    def save(called: nn.Module, _: object) -> None:
        with private.without_torch_function():
            if id(called) not in saved:
                for module in private.submodules(called):
                    buffers = private.own_buffers(module).items()
                    copies = {name: (x, _copy(x)) for name, x in buffers if not nn.parameter.is_lazy(x)}
                    saved.setdefault(id(module), (module, copies))

    try:
        with same_random_state(), register_module_forward_pre_hook(save):
            yield
    finally:
        for module, copies in saved.values():
            for name, (buffer, copy) in copies.items():
                private.own_buffers(module)[name] = buffer
                if buffer is not None and copy is not None and buffer.shape == copy.shape:
                    private.DATA.__get__(buffer).copy_(copy)  # through `.data`, so that its version stays


def _copy(buffer: Tensor | None) -> Tensor | None:
    """Copy a buffer. Return `None` for one whose values cannot be written back: `None` itself, or a sparse or expanded
    tensor."""
    is_writable = buffer is not None and buffer.layout is torch.strided and 0 not in buffer.stride()
    return buffer.detach().clone() if buffer is not None and is_writable else None

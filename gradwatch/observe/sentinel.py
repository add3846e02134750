"""One leaf that stands for its optimizer or hand-written loop while that is settled."""

from __future__ import annotations

from torch import Tensor

from gradwatch.observe import values
from gradwatch.observe.private import get_grad, version_of
from gradwatch.observe.tracking import Tracked


class Sentinel:
    __slots__ = ("grad_id", "grad_version", "is_manual", "ref", "version")

    def __init__(self, tracked: Tracked) -> None:
        self.ref = tracked.ref
        self.is_manual = not tracked.leaf.optimizers
        self.grad_version: int | None = None
        self.version = self.grad_id = 0

    def sense(self) -> object:
        """What has become of its gradient since the last call, in integers."""
        tensor = self.ref()
        if tensor is None:
            return "dead"
        grad, before = get_grad(tensor), self.grad_version
        state: object
        if grad is None:
            state = self.grad_version = None
        else:
            try:
                self.grad_version = version = version_of(grad)
            except RuntimeError:  # made under `inference_mode`, where tensors have no version
                return "unversioned"
            state = "new" if before is None or id(grad) != self.grad_id else version - before
            self.grad_id = id(grad)
            # With no step call in between, the last pass has raised the version by one.
            if state == self.is_manual and type(grad) is Tensor and grad.is_cpu and not grad.is_sparse:
                state = "zero" if values.peak(grad) == 0 else "kept"  # a clear through `.data` raises no version
        if self.is_manual:
            before, self.version = self.version, version_of(tensor)
            return state, self.version != before
        return state

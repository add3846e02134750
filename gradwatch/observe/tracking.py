"""What is remembered about one leaf, and how a difference from that becomes an event."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable

from torch import Tensor, nn

from gradwatch.model import events as ev
from gradwatch.model.subjects import NOWHERE, Leaf, Site
from gradwatch.observe import private, values
from gradwatch.observe.access import Access
from gradwatch.observe.names import Path
from gradwatch.observe.private import Ref, get_grad

Emit = Callable[[ev.Event], None]
_CLEARING = (Access.ZERO, Access.ZERO_GRAD)
_WRITING = (Access.WRITE, Access.MODIFY)


class Tracked:
    """It refers to the tensor and its gradient weakly. Methods take `closely`: whether values may be looked at."""

    __slots__ = (
        "access",
        "access_site",
        "address",
        "digest",
        "grad",
        "grad_digest",
        "is_consumed",
        "is_rescaled",
        "is_shared",
        "leaf",
        "module",
        "paths",
        "peak",
        "ref",
        "thread",
        "used_at",
    )

    def __init__(self, ref: Ref, leaf: Leaf) -> None:
        self.ref = ref
        self.leaf = leaf
        self.paths: list[Path] = []
        """The variables that refer to it, unless a module has registered it."""
        self.module: weakref.ref[nn.Module] | None = None
        self.thread: threading.Thread | None = None
        """The thread that trains it."""
        self.is_shared = False
        self.address = 0
        self.digest: ev.Digest | None = None
        self.grad: Ref | None = None
        self.grad_digest: ev.Digest | None = None
        self.peak: float | None = None
        """A measure of the gradient's size, where known."""
        self.access: Access | None = None
        """The latest access to `.grad` whose effect has not been looked for yet."""
        self.access_site = NOWHERE
        self.used_at: Site | None = None
        self.is_consumed = False
        """Whether the gradient was read or applied since a pass last added to it."""
        self.is_rescaled = False
        """Whether PyTorch is clipping or unscaling the gradient, so that a change is not the program's doing."""

    @property
    def is_nonfinite(self) -> bool:
        return not math.isfinite(self.peak or 0.0)

    @property
    def is_within_reach(self) -> bool:
        """PyTorch frees a gradient without the GIL, so a look at another thread's can crash the process."""
        thread = self.thread
        is_ours = thread is None or thread.ident == threading.get_ident() or not thread.is_alive()
        return not self.is_shared and (is_ours or private.is_in_backward())

    def has_new_grad(self, tensor: Tensor) -> bool:
        grad = get_grad(tensor)
        if grad is None or self.grad is None:
            return (grad is None) != (self.grad is None)
        return private.version(grad) != self.leaf.grad_version or self.grad() is not grad

    def has_new_grad_values(self, tensor: Tensor) -> bool:
        """Also true where they are not known."""
        grad = get_grad(tensor)
        return grad is None or self.grad_digest is None or self.is_rescaled or values.digest(grad) != self.grad_digest

    def note_grad(self, tensor: Tensor, closely: bool) -> None:
        grad, self.is_rescaled = get_grad(tensor), False
        self.access = self.grad = self.leaf.grad_version = self.grad_digest = self.peak = None
        if grad is not None:
            self.grad, self.leaf.grad_version = Ref(grad), private.version(grad)
            if closely:
                self.grad_digest, self.peak = values.digest(grad), values.peak(grad)

    def note_value(self, tensor: Tensor, closely: bool) -> bool:
        """Tells whether it has changed since the last note."""
        version, address, digest = self.leaf.version, self.address, self.digest
        # An update through `.data` raises no version, so hand-written ones need a look at the values every time.
        closely = closely or (self.used_at is not None and not self.leaf.optimizers and tensor.is_cpu)
        self.leaf.version, self.address = private.version(tensor), values.address(tensor)
        self.digest = values.digest(tensor) if closely else None
        has_new_digest = digest is not None and self.digest is not None and digest != self.digest
        return has_new_digest or version != self.leaf.version or address != self.address

    def catch_up(self, tensor: Tensor, emit: Emit, closely: bool, before_backward: bool = False) -> None:
        """Report what has happened to the leaf and its gradient since the last look."""
        # Through `.data`, an update of weights that are NaN already leaves no trace.
        is_spoiling = self.is_consumed and self.is_nonfinite and not self.leaf.optimizers
        change = self._grad_change(tensor, closely, before_backward)
        is_cleared = bool(change) and isinstance(change[0], ev.Cleared)
        for event in () if is_cleared else change:
            emit(event)
        if self.note_value(tensor, closely) or (is_spoiling and values.has_nan(tensor)):
            is_seen = self.digest is not None
            emit(
                ev.Moved(
                    self.leaf,
                    self.digest,
                    is_uniform=is_seen and values.is_uniform(tensor),
                    is_nonfinite=is_seen and self.is_consumed and values.is_nonfinite(tensor),
                    by_compiled_code=not any(o.steps for o in self.leaf.optimizers) and private.uses_compile(),
                )
            )
        for event in change if is_cleared else ():
            emit(event)

    def _grad_change(self, tensor: Tensor, closely: bool, before_backward: bool) -> list[ev.Event]:
        grad, access, site = get_grad(tensor), self.access, self.access_site if self.access else NOWHERE
        had_grad, was_zero, old_digest = self.grad is not None, self.peak == 0, self.grad_digest
        is_changed = self.has_new_grad(tensor)
        self.access = None
        if grad is None:
            self.note_grad(tensor, False)
            return [ev.Cleared(self.leaf, site, True, access is Access.ZERO_GRAD)] if had_grad else []
        if closely and not is_changed:
            self.grad_digest = values.digest(grad)
            is_changed = None not in (old_digest, self.grad_digest) and old_digest != self.grad_digest
        is_suspect = before_backward and self.is_consumed and not was_zero
        if not (is_changed or is_suspect or access is Access.ZERO or access in _WRITING):
            return []
        is_changed = is_changed and not (self.is_rescaled and access in (None, Access.BY_TORCH))
        self.note_grad(tensor, closely)
        if self.peak is None and (access is Access.ZERO or (access is Access.ZERO_GRAD and is_changed)):
            self.peak = 0.0
        elif self.peak is None and is_suspect:
            self.peak = values.peak(grad)
        if self.peak == 0 and had_grad and (access in _CLEARING or not was_zero):
            self.is_consumed = False
            cleared = ev.Cleared(self.leaf, site, False, access is Access.ZERO_GRAD)
            # Zeros that were written some other way may be a gradient, and not a clear.
            return [cleared] if access in (*_CLEARING, Access.MODIFY) else [cleared, ev.Written(self.leaf, site)]
        if is_changed or access in _WRITING:
            return [ev.Written(self.leaf, site, replaces=access is Access.WRITE and self.peak is not None)]
        return []

    def assigned(self, tensor: Tensor, site: Site, access: Access, emit: Emit, closely: bool) -> None:
        """The program has just set `.grad`."""
        had_grad, grad = self.grad is not None, get_grad(tensor)
        if grad is not None and self.grad is not None and self.grad() is grad:
            return  # the end of `p.grad += …`
        self.note_grad(tensor, closely or (grad is not None and grad.is_cpu))
        self.is_consumed = False
        if had_grad and (grad is None or self.peak == 0):
            emit(ev.Cleared(self.leaf, site, grad is None, access is Access.ZERO_GRAD))
        if grad is not None:
            emit(ev.Written(self.leaf, site, replaces=True))

"""This module makes cheap the fetches of `.grad` that PyTorch itself makes, one for each parameter.

While a watch runs, each `tensor.grad` calls Python code in `attributes.py`. Inside `zero_grad`, a clip or an
optimizer's step that would be hundreds of calls whose effect can be read afterwards. There the fetches are only
collected (`Fetches`), or the Python code is switched off altogether (`QuietGrad`).

`Fetches` also holds the flag that hides the gradients of `gradwatch.why` and `terms` from a watch.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import MutableSequence
from typing import Any

from torch import Tensor

from gradwatch.observe.patching import uncompiled

IGNORED: MutableSequence[Tensor | None] = deque(maxlen=0)
"""As `Fetches.batch`, this keeps nothing. It is for fetches whose tensors are known already."""


class Fetches(threading.local):
    """This class says where this thread's fetches of `.grad` go while PyTorch's own code makes them."""

    def __init__(self) -> None:
        self.batch: MutableSequence[Tensor | None] | None = None
        """Each tensor whose `.grad` is fetched is appended here, and the fetch is not reported. It is a list during
        `zero_grad`, or `IGNORED` if the tensors are known, as in a clip. During an optimizer's step it keeps only the
        last tensor. It is `None` while the program's own code runs."""
        self.by_torch: dict[int, None] = {}
        """This has the `id` of each tensor whose gradient PyTorch has fetched while `batch` was `None`. The dispatcher
        reports and empties it before its next call of an observer."""
        self.is_asking = False
        """This is set while `why` or `terms` computes gradients, which are none of the program's."""


class _PlainProperty(property):
    """Its getter and setter are PyTorch's C functions, so no Python runs in it."""


class QuietGrad:
    """This is a context manager inside which `Tensor.grad` runs no Python, which saves about 2.7 µs for each tensor.

    It changes the class of the descriptor that stands in for `Tensor.grad`. Replacing the descriptor itself would empty
    the attribute caches of `Tensor` and all its subclasses. Where the stretch begins in one hook and ends in another,
    those call `begin` and `end`.
    """

    def __init__(self) -> None:
        self.is_allowed = True
        """The change is for the whole process, so it is not made once several threads train, or a second watch has
        started."""
        self.is_on = False
        self._descriptor: Any = _PlainProperty()
        self._reporting_class: type = _PlainProperty

    def manage(self, descriptor: property) -> None:
        """Take over the descriptor that is about to stand in for `Tensor.grad`."""
        self._descriptor = descriptor
        self._reporting_class = type(descriptor)
        self.is_on = False

    @uncompiled
    def begin(self) -> None:
        if self.is_allowed:
            self.is_on = True
            self._descriptor.__class__ = _PlainProperty

    @uncompiled
    def end(self, *exception: object) -> None:
        self._descriptor.__class__ = self._reporting_class
        self.is_on = False

    __enter__, __exit__ = begin, end


FETCHES = Fetches()
QUIET_GRAD = QuietGrad()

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
        """While `zero_grad` or an optimizer's own code runs, each tensor whose `.grad` is fetched is appended here. It
        is `IGNORED` during a clip, and `None` while the program's own code runs."""
        self.by_torch: dict[int, None] = {}
        """This holds the `id` of each other tensor whose gradient PyTorch has fetched since the last call of an
        observer."""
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
        self._loud: type = _PlainProperty

    def manage(self, descriptor: property) -> None:
        """Take over the descriptor that is about to stand in for `Tensor.grad`."""
        self._descriptor, self._loud, self.is_on = descriptor, type(descriptor), False

    @uncompiled
    def begin(self) -> None:
        if self.is_allowed:
            self.is_on, self._descriptor.__class__ = True, _PlainProperty

    @uncompiled
    def end(self, *exception: object) -> None:
        self._descriptor.__class__, self.is_on = self._loud, False

    __enter__, __exit__ = begin, end


FETCHES = Fetches()
QUIET_GRAD = QuietGrad()

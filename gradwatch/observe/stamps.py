"""Labels each new graph node with the line that made it.

Anomaly mode asks `torch.fx.traceback.format_stack` for each node's origin. We turn the mode on for forward passes only,
without its NaN check, answer with a small stamp instead of a formatted stack, and keep all that from the program.
"""

from __future__ import annotations

import sys
import threading
import weakref
from typing import Any

import torch
import torch.fx.traceback

from gradwatch.model.subjects import NOWHERE, Origin, Site
from gradwatch.observe import private
from gradwatch.observe.patching import Patches, uncompiled, unseen
from gradwatch.observe.sites import site_of


class Generation:
    """The nodes made between two backward passes. It lives for as long as any of them does."""

    def __init__(self, number: int) -> None:
        self.number = number


class Stamp(list[str]):
    """An empty stack to PyTorch, which expects a list of strings."""

    __slots__ = ("generation", "site", "walked_by", "was_loss")

    site: Site
    generation: Generation
    walked_by: Site | None
    was_loss: bool


class Stamper:
    def __init__(self) -> None:
        self.generation = Generation(0)
        self.earlier: weakref.WeakSet[Generation] = weakref.WeakSet()
        """The finished generations that something still keeps alive."""
        self.last_site: Site | None = None
        self._wanted: set[object] = set()
        self.lock = threading.RLock()
        self._paused = 0
        self._thread = 0
        self._is_barred = False
        self._users_mode = (False, True)
        self._formatter: Patches | None = None
        self.is_on = False

    def install(self, patches: Patches) -> None:
        self._users_mode = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()
        self._thread, self._is_barred, self._paused = 0, False, 0
        patches.set(torch, "is_anomaly_enabled", uncompiled(lambda: self._users_mode[0]))
        patches.set(torch, "is_anomaly_check_nan_enabled", uncompiled(lambda: self._users_mode[1]))
        patches.set(torch, "set_anomaly_enabled", self._set_users_mode)
        patches.on_undo(self._bar)

    def want(self, who: object, is_wanted: bool) -> None:
        if is_wanted != (who in self._wanted):
            (self._wanted.add if is_wanted else self._wanted.discard)(who)
            self._apply()

    @unseen
    def pause(self) -> None:
        """Anomaly mode changes backward's errors, so it is off while the engine runs."""
        with self.lock:
            self._paused += 1
            private.set_anomaly_mode(*self._users_mode)

    @unseen
    def resume(self) -> None:
        with self.lock:
            self._paused = max(self._paused - 1, 0)
            self._apply()

    @unseen
    def next_generation(self, is_kept_on_purpose: bool) -> None:
        if not is_kept_on_purpose:
            self.earlier.add(self.generation)
        self.generation, self.last_site = Generation(self.generation.number + 1), None

    @unseen
    def _set_users_mode(self, enabled: bool, check_nan: bool = True) -> None:
        private.set_anomaly_mode(enabled, check_nan)
        self._users_mode = enabled, check_nan
        self._apply()

    def _bar(self) -> None:
        self._is_barred = True
        self._apply()

    def _apply(self) -> None:
        with self.lock:
            is_on = self.is_on = bool(self._wanted) and not self._users_mode[0] and not self._is_barred
            if is_on and self._formatter is None:
                self._formatter = Patches()
                self._formatter.set(torch.fx.traceback, "format_stack", self._stamp)
            private.set_anomaly_mode(*((True, False) if is_on and not self._paused else self._users_mode))
            if not is_on and self._formatter:
                self._formatter.undo()
                self._formatter = None

    @unseen
    def _stamp(self) -> list[str]:
        try:
            if self._thread != (thread := threading.get_ident()):
                # The mode is global and takes the GIL under autograd's locks, which is unsafe among threads.
                if self._thread:
                    self._bar()
                self._thread = thread
            stamp = Stamp()
            stamp.site = self.last_site = site_of(sys._getframe().f_back)
            stamp.generation, stamp.walked_by, stamp.was_loss = self.generation, None, False
        except Exception:
            return []  # an error here would surface in the middle of the program's forward pass
        return stamp


def stamp_of(node: private.Node) -> Stamp | None:
    stamp: Any = node.metadata.get(private.STAMP_KEY)
    return stamp if type(stamp) is Stamp else None


def operation_of(node: private.Node) -> str:
    """`Sqrt` for `SqrtBackward0`."""
    return type(node).__name__.partition("Backward")[0]


def origin_of(node: private.Node) -> Origin:
    stamp = stamp_of(node)
    return Origin(operation_of(node), NOWHERE if stamp is None else stamp.site)


STAMPER = Stamper()

"""The running observers, and the safety net under every call to them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from gradwatch.observe import groove, private
from gradwatch.observe.context import Escape
from gradwatch.observe.observer import Observer
from gradwatch.observe.patching import unseen
from gradwatch.observe.stamps import STAMPER

_T = TypeVar("_T")


class Hub:
    def __init__(self) -> None:
        self.observers: tuple[Observer, ...] = ()
        self.awake: tuple[Observer, ...] = ()
        self.in_groove: groove.Follows = groove.never
        """Only a lone observer has one."""
        self.on_attention: Callable[[bool], None] = lambda is_awake: None
        """Told whether any observer is awake, whenever that may have changed."""

    @unseen
    def call(self, observer: Observer, action: Callable[..., _T], *args: Any) -> _T | None:
        """Run our code. If it fails, that observer stops, since half-kept books would raise false alarms."""
        if observer not in self.observers:
            return None
        try:
            with observer.lock, private.without_torch_function():
                was_asleep, was_close = observer.loop.is_asleep, observer.wants_stamps
                try:
                    return action(*args)
                finally:
                    if was_asleep != observer.loop.is_asleep or was_close != observer.wants_stamps:
                        self.refresh()
        except Escape as escape:
            raise escape.error from None
        except Exception as error:
            self.give_up(observer, error)
        return None

    def give_up(self, observer: Observer, error: Exception) -> None:
        self.remove(observer)
        observer.listener.failed(error, "everything from then on")

    def add(self, observer: Observer) -> None:
        self.observers += (observer,)
        self.refresh()

    def remove(self, observer: Observer) -> None:
        self.observers = tuple(other for other in self.observers if other is not observer)
        observer.close()
        self.refresh()

    def refresh(self) -> None:
        self.in_groove = groove.never
        self.awake = tuple(observer for observer in self.observers if not observer.loop.is_asleep)
        for observer in self.observers:
            STAMPER.want(observer, observer.wants_stamps)
        self.on_attention(bool(self.awake))


HUB = Hub()

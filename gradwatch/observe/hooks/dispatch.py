"""The running observers, and the handler of our own failures that every call to them goes through."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, MutableSequence
from typing import Any, TypeVar

from torch import Tensor

from gradwatch.model.errors import own_failure
from gradwatch.observe.context import ForProgram
from gradwatch.observe.observer import Observer
from gradwatch.observe.patching import unseen
from gradwatch.observe.private import without_torch_function
from gradwatch.observe.tracing import lines
from gradwatch.observe.tracking.routine import Routine

_T = TypeVar("_T")


class QuietGrad(property):
    """What `Tensor.grad` turns into while PyTorch's own code fetches it by the hundred. No Python runs in it."""


IGNORED: MutableSequence[Tensor | None] = deque(maxlen=0)
"""A batch of fetches whose effect is known without them."""


class Fetches(threading.local):
    """Where this thread's fetches of `.grad` go when PyTorch makes them by the hundred."""

    def __init__(self) -> None:
        self.batch: MutableSequence[Tensor | None] | None = None
        """Set while `zero_grad` or an optimizer's own code runs. Their effect is read afterwards, all at once."""
        self.by_torch: dict[int, None] = {}
        """The `id` of each other tensor whose gradient PyTorch has fetched since the last call of an observer."""
        self.routine: Routine | None = None
        """While there is one, the hooks try it before they call an observer."""
        self.is_asking = False
        """Set while one of gradwatch's own questions computes gradients, which are none of the program's."""


FETCHES = Fetches()


class Dispatcher:
    def __init__(self) -> None:
        self.observers: tuple[Observer, ...] = ()
        self.attribute: Any = QuietGrad()
        self.loud: type = QuietGrad
        """What stands in for `Tensor.grad` changes its class, which leaves `Tensor` and its caches alone."""
        self.may_be_quiet = True
        """The change is for the whole process, so it is not made once several threads train."""

    @unseen
    def call(self, observer: Observer, action: Callable[..., _T], *args: Any) -> _T | None:
        """Run our code. If it fails, that observer stops, since half-kept books would raise false alarms."""
        if type(self.attribute) is QuietGrad:  # on another thread, or after an exception
            self.attribute.__class__ = self.loud
        if FETCHES.by_torch:
            keys, FETCHES.by_torch = FETCHES.by_torch, {}
            for other in self.observers:
                self.call(other, other.accesses.inspected, keys)
        if observer not in self.observers:
            return None
        try:
            with observer.lock, without_torch_function():
                if observer.routines.current:
                    FETCHES.routine = None
                    observer.routines.end()
                if failure := observer.context.failure:
                    raise failure
                if observer.is_interrupted:
                    observer.start_afresh()
                result = action(*args)
            if observer.registry.is_threaded:
                self.may_be_quiet = False
            return result
        except ForProgram as carrier:
            raise carrier.error from None
        except own_failure() as error:
            self.give_up(observer, error)
            return None
        except BaseException:
            observer.is_interrupted = True
            raise

    def give_up(self, observer: Observer, error: Exception) -> None:
        """The hooks stay until the watch ends: PyTorch may be going through its list of them right now."""
        self.remove(observer)
        observer.listener.failed(error, "everything from then on")

    def add(self, observer: Observer) -> None:
        self.may_be_quiet = not self.observers  # another watch may be on another thread
        for other in self.observers:
            self.call(other, other.routines.end)
        self.observers += (observer,)

    def remove(self, observer: Observer) -> None:
        self.observers = tuple(other for other in self.observers if other is not observer)
        FETCHES.batch, FETCHES.routine, self.attribute.__class__ = None, None, self.loud
        for probe in observer.probes.all:
            with contextlib.suppress(Exception):  # the failure that stopped it may recur, and is reported already
                probe.close()
        if self.observers:
            lines.tracer().stop()
        else:
            lines.stop_all()

    def fail(self, error: Exception) -> None:
        """Code that serves all the observers has failed. Each stops at its next event, where that is safe."""
        for observer in self.observers:
            observer.context.failure = observer.context.failure or error

    @unseen
    def note_interruption(self) -> None:
        """An exception from outside, such as Ctrl-C's, has cut off something that the observers were following."""
        FETCHES.routine = None
        for observer in self.observers:
            observer.is_interrupted = True


DISPATCHER = Dispatcher()

"""The patches and global hooks in this package reach the observers through the one `Dispatcher` in this module.

A *watch* is one use of gradwatch on a program, and each running watch has one observer, which follows what PyTorch
does. `Dispatcher.call` is also where our own failures are caught, so that training goes on, and where the debugger is
opened under `--pdb`.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from gradwatch.model.errors import own_failure
from gradwatch.observe import debugger, devices, private
from gradwatch.observe.hooks.fetches import FETCHES, QUIET_GRAD
from gradwatch.observe.observer import Observer
from gradwatch.observe.patching import unseen
from gradwatch.observe.private import without_torch_function
from gradwatch.observe.tracing import lines
from gradwatch.observe.watch import ForProgram

_T = TypeVar("_T")


class Dispatcher:
    """This class holds the running observers."""

    def __init__(self) -> None:
        self.observers: tuple[Observer, ...] = ()

    @unseen
    def call(self, observer: Observer, action: Callable[..., _T], *args: Any) -> _T | None:
        """Run `action(*args)` for an observer, under its lock and with torch functions disabled.

        The result is `None` if the observer has stopped or the action fails. After a failure the observer stops for
        good, since a record with gaps would raise false alarms. Running out of memory is the exception: the
        observer starts afresh at its next call. An exception that is meant for the program, such as Ctrl-C's, is passed
        on.
        """
        # `QUIET_GRAD` switches off our hook on `Tensor.grad`. Another thread, or an exception, may have left it so.
        if QUIET_GRAD.is_on:
            QUIET_GRAD.end()
        # PyTorch has read these gradients since the last call. Report that first, to keep the events in order.
        if FETCHES.by_torch:
            tensor_ids = FETCHES.by_torch
            FETCHES.by_torch = {}
            for other in self.observers:
                self.call(other, other.accesses.inspected, tensor_ids)
        if observer not in self.observers:
            return None
        was_grad_enabled = torch.is_grad_enabled()
        try:
            with observer.lock, without_torch_function():
                if failure := observer.failure:
                    raise failure
                if observer.is_interrupted:
                    observer.start_afresh()
                result = action(*args)
            if observer.registry.is_threaded:
                QUIET_GRAD.is_allowed = False
        except ForProgram as carrier:  # such as a strict watch's exception
            raise carrier.error from None
        except (MemoryError, torch.OutOfMemoryError):
            observer.is_interrupted = True
            observer.watch.unchecked("some steps were not checked, for want of memory")
            return None
        except own_failure() as error:  # any `Exception`, unless the program's signal handler raised it
            self.give_up(observer, error)
            return None
        except BaseException:
            observer.is_interrupted = True
            torch.set_grad_enabled(was_grad_enabled)  # our `no_grad` may have been cut off as it began or ended
            raise
        if observer.wants_debugger and not private.is_in_backward():
            self._debug(observer)
        return result

    def _debug(self, observer: Observer) -> None:
        """Open the debugger. What the user does at its prompt is not the program's doing, so it is not observed."""
        observer.wants_debugger = False
        observers = self.observers
        batch = FETCHES.batch
        self.observers = ()
        try:
            debugger.open_at(sys._getframe())
        finally:
            self.observers = observers
            FETCHES.batch = batch

    def give_up(self, observer: Observer, error: Exception) -> None:
        """Stop an observer after a failure. Its hooks stay until the watch ends, since PyTorch may be going through its
        list of them right now."""
        self.remove(observer)
        if devices.is_device_error(error):  # the program gets the same error at its next call
            observer.watch.unchecked("the device reported an error, and nothing was checked from then on")
        else:
            observer.watch.failed(error, "everything from then on")

    def add(self, observer: Observer) -> None:
        QUIET_GRAD.is_allowed = not self.observers  # another watch may be on another thread
        self.observers += (observer,)

    def remove(self, observer: Observer) -> None:
        """Stop calling an observer, close its probes, and stop the line tracer. The patches stay in place."""
        self.observers = tuple(other for other in self.observers if other is not observer)
        FETCHES.batch = None
        QUIET_GRAD.end()
        for probe in observer.probes.all:
            with contextlib.suppress(Exception):  # the failure that stopped it may recur, and is reported already
                probe.close()
        if self.observers:
            lines.tracer().stop()
        else:
            lines.stop_all()

    def fail(self, error: Exception) -> None:
        """Have every observer stop at its next event, because code that serves them all has failed."""
        for observer in self.observers:
            observer.failure = observer.failure or error

    @unseen
    def note_interruption(self) -> None:
        """Tell the observers that an exception, such as Ctrl-C's, has cut off what they followed."""
        for observer in self.observers:
            observer.is_interrupted = True


DISPATCHER = Dispatcher()

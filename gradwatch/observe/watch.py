"""This module declares what an observer needs of the watch that it reports to, so that it need not import `run/`. A
*watch* is one use of gradwatch on a program. It owns the rules, the ledger that counts passes and updates, and the
report.

Some of its methods return an exception that is meant for the program, such as that of a strict watch or a step limit.
The observer passes it to `raise_in_program`, and `Dispatcher.call` unwraps and raises it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from gradwatch.model.events import Event
from gradwatch.model.subjects import Optimizer

OUT_OF_MEMORY = "some measurements were left out, for want of memory"


class Watch(Protocol):
    """This is the type of `run.coordinator.Coordinator`, as far as the observer may know it."""

    runner: Any
    """This is the rules' engine. Unless its `should_publish` is set, `publish` need not be called."""
    incidents: Any
    """This is the ledger's record of spikes. Its `odd_pass` is the latest pass whose loss may begin one."""
    needs_step_callbacks: bool
    """This is true if `before_step` and `after_step` must be called, as under a step limit."""

    @property
    def record(self) -> Callable[[Event], None]:
        """Return the function that hands an event to the ledger and the rules."""

    def updates_until_due(self) -> float:
        """Return the number of updates after which the watch has to act, and so needs all events so far."""

    def publish(self) -> BaseException | None:
        """Announce new findings, and return the exception, if any, that the program is to get now."""

    def before_backward(self, is_inside_step: bool, is_checked: bool) -> BaseException | None:
        """Do what is due before a backward pass, and return the exception, if any, that the program is to get now.

        `is_inside_step` is true in an optimizer's closure. `is_checked` means that the observer already does slow
        checks on this pass, so that some more work will not stand out.
        """

    def before_step(self, optimizer: Optimizer) -> BaseException | None:
        """Do what is due before a step, and return the exception, if any, that the program is to get now."""

    def after_step(self) -> BaseException | None:
        """Return the exception that stops one rank of a distributed run at the step limit, if no gradient is left to
        apply.

        Ranks stop here because a pipeline's stages reach their next backward pass at different times.
        """

    def unchecked(self, what: str, *, print_now: bool = False) -> None:
        """Add a sentence to the report's list of what went unchecked. With `print_now`, also print it."""

    def save_progress(self) -> None:
        """Hand over the report as it stands, since an experiment may be about to crash the process."""

    def lose(self, rules: Sequence[str], reason: str | Exception) -> None:
        """Stop running these rules, because something that they need is missing or has failed."""

    def failed(self, error: Exception, what: str) -> None:
        """Report a failure of our own, because of which `what` goes unchecked."""


class ForProgram(BaseException):
    """This class carries an exception that is meant for the program past the handler of our own failures."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def raise_in_program(error: BaseException | None) -> None:
    if error is not None:
        raise ForProgram(error)

"""This module says what an observer needs of the watch that it reports to, so that it need not import `run/`.

It also holds the way by which an exception that is meant for the program, such as a strict watch's, gets out of our
code.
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
    """This tells whether `before_step` and `after_step` need to be called, as under a step limit."""

    @property
    def record(self) -> Callable[[Event], None]:
        """Give the function that hands an event to the ledger and the rules."""

    def updates_until_due(self) -> float:
        """Give the number of updates after which the watch has to act, and so needs all events so far."""

    def publish(self) -> BaseException | None:
        """Announce new findings, and give the exception, if any, that the program is to get now."""

    def before_backward(self, is_inside_step: bool, is_checked: bool) -> BaseException | None:
        """Do what is due before a pass, and give the exception, if any, that the program is to get now.

        `is_checked` tells that the pass is sampled, or has its modules checked, so that some more work will not stand
        out.
        """

    def before_step(self, optimizer: Optimizer) -> BaseException | None:
        """Do what is due before a step, and give the exception, if any, that the program is to get now."""

    def after_step(self) -> BaseException | None:
        """Give the exception that stops a rank at the step limit, if no gradient is left to apply.

        Ranks stop here because a pipeline's stages reach their next backward pass at different times.
        """

    def unchecked(self, what: str, *, print_now: bool = False) -> None:
        """Put a sentence in the report. With `print_now`, print it now too."""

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

"""What an observer needs of the watch that it reports to, and how an exception gets from there to the program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from gradwatch.model.events import Event
from gradwatch.model.subjects import Optimizer

OUT_OF_MEMORY = "some measurements were left out, for want of memory"


class Watch(Protocol):
    """This is the type of `run.watcher.Watcher`, as far as the observer may know it."""

    runner: Any
    """Unless its `has_news` is set, `publish` need not be called."""
    incidents: Any
    """Its `odd_pass` is the latest backward pass whose loss may be the start of an incident."""
    hears_of_steps: bool
    """Without this, `before_step` and `after_step` need not be called."""

    @property
    def record(self) -> Callable[[Event], None]: ...

    def updates_until_due(self) -> float:
        """After this many more updates it has something to do at once, for which the books have to be up to date."""

    def publish(self) -> BaseException | None:
        """Make known what is new. Like the next two, it gives the exception, if any, that the program is to get now."""

    def before_backward(self, is_inside_step: bool, is_checked: bool) -> BaseException | None:
        """`is_checked` tells that the pass is sampled, or has its modules checked."""

    def before_step(self, optimizer: Optimizer) -> BaseException | None: ...

    def after_step(self) -> BaseException | None:
        """Ranks stop here if no gradient is left to apply. A pipeline's stages reach their next pass at other times."""

    def unchecked(self, what: str, *, tells: bool = False) -> None:
        """Put a sentence in the report. With `tells`, print it now too."""

    def save_progress(self) -> None:
        """Hand over the report as it stands, since an experiment may be about to crash the process."""

    def lose(self, rules: Sequence[str], reason: str | Exception) -> None:
        """Stop running these rules, because something that they need is missing or has failed."""

    def failed(self, error: Exception, what: str) -> None: ...


class ForProgram(BaseException):
    """This class carries an exception that is meant for the program past the handler of our own failures."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def raise_in_program(error: BaseException | None) -> None:
    if error is not None:
        raise ForProgram(error)

"""This module defines how a watch calls its optional parts, which are the experiments and the recording.

`watcher.py` and `coordinator.py` call them only through this interface, and a plain watch has neither. The *observer*
is the part of a watch that hooks into torch, and a *probe* is one of its measuring parts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gradwatch.report.report import Report
from gradwatch.rules.engine.rule import Rule

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer
    from gradwatch.run.exceptions import Raised


@dataclass(frozen=True)
class Ending:
    """This tells how a watch came to its end."""

    error: BaseException | None
    saved_error: Raised | None
    """This is as much of the error as may be stored in a file."""
    is_cut_short: bool
    """This is true if the run was stopped from outside, as by the step limit."""
    is_terminated: bool
    """This tells whether a SIGTERM is about to end the process."""
    has_given_up: bool
    """This tells whether the observer had stopped before, because of a failure."""


class Extension:
    """A watch calls these methods in the order in which they stand. Each does nothing unless it is overridden.

    `resume` is called again after each pause, and `completed` for every report, also in mid-run. `attach` and `resume`
    are never called if the program does not import torch.
    """

    def rules(self, others: Sequence[type[Rule]]) -> Sequence[type[Rule]]:
        """Return the rules that the watch is to run, in place of `others`."""
        return others

    def start(self) -> None:
        """Prepare for the watch, which is beginning. The program may not have imported torch yet."""

    def attach(self, observer: Observer) -> None:
        """Add probes to the observer, which has just been made."""

    def resume(self) -> None:
        """Put on any hooks of the extension's own, now that the watch's are in place, at first or after a pause."""

    def end(self, ending: Ending) -> str:
        """Finish, just before the watch takes its hooks off. Return a sentence about what was left undone, or ""."""
        return ""

    def late_work(self) -> list[Callable[[], None]]:
        """Return what is to be run once the hooks are off and the report is safe, such as the program's own code."""
        return []

    def completed(self, report: Report, rules: Sequence[Rule], is_final: bool) -> Report:
        """Return the report with this extension's part in it."""
        return report

"""This module tells the user of new findings and incidents while the program is still running.

`coordinator.py` calls it each time that it has asked the rules for their findings. An *incident* is a sudden spike or
NaN. It prints the news, brings the saved report up to date, opens the debugger under `--pdb`, and under `strict` gives
the exception to raise. Notes are saved, but not announced.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from gradwatch.model.report import Finding, Incident
from gradwatch.model.values import Severity
from gradwatch.report.report import GradientError, Report
from gradwatch.report.streams import can_take_commands, findings_to_stderr, print_message
from gradwatch.run.saving import Autosave
from gradwatch.run.settings import Settings


class Publisher:
    """A publisher remembers what it has announced and raised, so that it does each once for a rule and a line."""

    def __init__(
        self,
        settings: Settings,
        announcer: Any,
        autosave: Autosave | None,
        report: Callable[[], Report],
        open_debugger: Callable[[], None],
    ) -> None:
        """`report` returns the report so far, and is called only when there is something new.

        `announcer` has the methods `finding` and `incident`. `autosave` is `None` if the report is not being saved.
        """
        self.may_debug = settings.pdb
        """This is true under `--pdb` until the first certain error or incident."""
        self._is_strict = settings.strict
        self._announcer = announcer
        self._autosave = autosave
        self._report = report
        self._open_debugger = open_debugger
        self._standing: set[tuple[Hashable, Severity]] = set()
        self._announced: set[Hashable] = set()
        self._raised: set[Hashable] = set()

    def findings(self, findings: Sequence[Finding]) -> GradientError | None:
        """Take all the findings that stand now, and return the exception that the program is to get, if any."""
        if (keys := {(_key(finding), finding.severity) for finding in findings}) == self._standing:
            return None
        self._standing = keys
        report = self._report()
        for finding in report.findings:
            if _key(finding) not in self._announced and finding.severity != "note":
                self._announced.add(_key(finding))
                self._announcer.finding(finding, report)
        if self._autosave:
            self._autosave.save(report)
        if self.may_debug and (errors := _certain_errors(report)):
            findings_to_stderr(errors[:1], report.root)
            self._debug()
        return self.unraised_error(report)

    def incidents(self, incidents: Sequence[Incident]) -> None:
        """Announce these new incidents and save the report. Under `--pdb`, open the debugger."""
        if not incidents:
            return
        report = self._report()
        for incident in incidents:
            self._announcer.incident(incident, report)
        if self._autosave:
            self._autosave.save(report)
        if self.may_debug:
            self._debug()

    def unraised_error(self, report: Report) -> GradientError | None:
        """In strict mode, return the exception for the first certain error not raised yet, and count it as raised."""
        errors = _certain_errors(report) if self._is_strict else []
        if (finding := next((error for error in errors if _key(error) not in self._raised), None)) is None:
            return None
        self._raised.add(_key(finding))
        where = f"{finding.location.file}:{finding.location.line}"
        return GradientError(f"{finding.rule}: {finding.message}\n  at {where}\n  help: {finding.help}", report)

    def _debug(self) -> None:
        """Open the debugger, which happens only once in a run."""
        self.may_debug = False
        if can_take_commands():
            self._open_debugger()
        else:
            print_message("the debugger was not opened, because there is no terminal or piped input; training goes on")


def _certain_errors(report: Report) -> list[Finding]:
    """Return the errors, less the provisional ones, which the rest of the run may yet disprove."""
    return [finding for finding in report.findings if finding.severity == "error" and not finding.provisional]


def _key(finding: Finding) -> Hashable:
    return finding.rule, finding.location.file, finding.location.line

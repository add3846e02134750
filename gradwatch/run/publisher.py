"""This module tells the user of new findings and incidents while the program is still running.

`coordinator.py` calls it each time that it has asked the rules for their findings. An *incident* is a sudden spike or
NaN. It prints the news, brings the saved report up to date, opens the debugger under `--pdb`, and under `strict` gives
the exception to raise. Notes are saved, but not announced.

A rule may learn a better line for a finding later. Such a finding has *moved*: its new line is announced, but it is not
announced or raised as a new finding.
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
    """A publisher remembers what it has announced and raised, so that it does each once for a rule and a line.

    A finding that moves takes that memory along, so that another one at its old line counts as new.
    """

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
        self._announced: dict[Hashable, Finding] = {}
        self._raised: dict[Hashable, Finding] = {}

    def findings(self, findings: Sequence[Finding]) -> GradientError | None:
        """Take all the findings that stand now, and return the exception that the program is to get, if any."""
        if (keys := {(_key(finding), finding.severity) for finding in findings}) == self._standing:
            return None
        self._standing = keys
        report = self._report()
        faults = [finding for finding in report.findings if finding.severity != "note"]
        for earlier, finding in _follow_moves(self._announced, faults):
            self._announcer.finding(finding, report, moved_from=earlier)
        for finding in faults:
            if _key(finding) not in self._announced:
                self._announced[_key(finding)] = finding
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
        _follow_moves(self._raised, errors)
        if (finding := next((error for error in errors if _key(error) not in self._raised), None)) is None:
            return None
        self._raised[_key(finding)] = finding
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


def _follow_moves(known: dict[Hashable, Finding], standing: Sequence[Finding]) -> list[tuple[Finding, Finding]]:
    """Put each `known` finding that has moved under its new key. Return each as it was, and as it is now."""
    moves = []
    for key, earlier in list(known.items()):
        alike = [finding for finding in standing if _is_same_fault(earlier, finding)]
        if key in map(_key, alike):
            continue
        for finding in alike:
            # One fault may have had findings at several lines. If one of them goes, it has not moved to another.
            if _key(finding) not in known or not _is_same_fault(known[_key(finding)], finding):
                del known[key]
                known.setdefault(_key(finding), finding)
                moves.append((earlier, finding))
                break
    return moves


def _is_same_fault(earlier: Finding, later: Finding) -> bool:
    """Do these findings, whatever their lines, have the same rule and first step, and share a tensor or the message?"""
    if (earlier.rule, earlier.first_step) != (later.rule, later.first_step):
        return False
    return earlier.message == later.message or not set(earlier.tensors).isdisjoint(later.tensors)


def _key(finding: Finding) -> Hashable:
    return finding.rule, finding.location.file, finding.location.line

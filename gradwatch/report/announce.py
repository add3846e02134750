"""This module prints what a watch says on stderr: a line for each finding as it appears, and the report at the end.

It also prints incidents (sudden spikes or NaNs), gives the new line of a finding that has been located better, and
takes back one that the final report no longer has. In a distributed job the ranks agree on who prints, so that the user
sees each finding once. `run/watcher.py`, the command line and the IPython extension call it.
"""

import itertools
import os
import textwrap
import time
from contextlib import suppress
from dataclasses import replace

from gradwatch.model.report import Finding, Incident
from gradwatch.report import incident_text, wording
from gradwatch.report.merge import merge
from gradwatch.report.report import Report
from gradwatch.report.shared_folder import SharedFolder
from gradwatch.report.streams import report_to_stderr, write_stderr

WAIT_S = 5.0
"""This is the longest that the first rank of a machine waits for the reports of the others."""

_WIDTH = 80
_JOB_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
"""These environment variables together are the same in all ranks of one job, and so name its shared folder."""
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")
"""The first of these variables that is set holds the number of ranks on this machine."""
_STARTED = time.time() - 0.1  # file times come from a coarser clock
_serials = itertools.count()
_absent_ranks: set[str] = set()
"""These ranks were waited for in vain. They may not be watching at all, so they get no second wait."""


def live_line(finding: Finding, report: Report, moved_from: Finding | None = None) -> str:
    """Return the finding in brief. That needs no rich, so nothing heavy is imported in the middle of training.

    `moved_from` is the same finding as it was announced at another line. Only the change of line is told then.
    """
    where = wording.place(finding.location, report.root)
    if moved_from:
        before = wording.place(moved_from.location, report.root)
        change = f"the {finding.severity} of step {finding.first_step:,} now points here, and not to {before}"
        return _wrapped(f"gradwatch: {where}: moved[{finding.rule}]: {change}")
    is_step_exact = finding.last_well is None  # otherwise the fault was found by a check of occasional steps
    details = [f"step {finding.first_step:,}" if is_step_exact else wording.onset(finding)]
    if ranks := finding.ranks or report.ranks:
        details.append(wording.rank_phrase(wording.spans(ranks)))
    if finding.provisional:
        details.append("provisional")
    return _wrapped(f"gradwatch: {where}: {finding.severity}[{finding.rule}]: {finding.message} ({', '.join(details)})")


def _wrapped(line: str) -> str:
    wrapper = textwrap.TextWrapper(_WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    return wrapper.fill(wording.printable(line)) + "\n"


class Announcer:
    """Each watch has one announcer, which remembers the findings that it has printed.

    The ranks of a distributed job agree on who prints through a temporary folder, never through the process group. The
    first to see a finding prints its line, and rank 0 prints one table for all the ranks of its machine.
    """

    def __init__(self, *, quiet: bool) -> None:
        self._quiet = quiet
        self._printed: list[Finding] = []
        self._serial = next(_serials)  # ranks run the same program, so their nth watches belong together

    @property
    def printed(self) -> tuple[Finding, ...]:
        return tuple(self._printed)

    def finding(self, finding: Finding, report: Report, moved_from: Finding | None = None) -> None:
        """Print the line for a finding that has just appeared, or that was `moved_from` at another line until now."""
        if self._quiet:
            return
        if moved_from in self._printed:
            self._printed.remove(moved_from)
        shared = self._shared_folder(report)
        if shared is None or shared.claim(finding, report.root, moved_from):
            self._printed.append(finding)
            write_stderr(live_line(finding, report, moved_from))

    def incident(self, incident: Incident, report: Report) -> None:
        """Print an incident that has just happened. Each rank prints its own, since each has other samples."""
        if not self._quiet:
            write_stderr(incident_text.live_lines(replace(incident, ranks=report.ranks), report.root))

    def final(self, report: Report, *, tensors: bool = False, parameters: bool = False) -> None:
        """Print the report of a watch that has ended, or hand it to the rank that does."""
        if self._quiet:
            return
        self.withdraw(report)
        if not _is_one_of_several(report):
            self.table(report, tensors=tensors, parameters=parameters)
            return
        [rank] = report.ranks
        if rank != 0:  # rank 0 may be on another machine, or gone
            for finding in report.findings:
                if finding.severity != "note":
                    self.finding(finding, report)
        if shared := self._shared_folder(report):
            report = _share(report, shared)
        if rank == 0:
            self.table(report, tensors=tensors, parameters=parameters)

    def withdraw(self, report: Report) -> None:
        """Print a correction for each finding that was announced earlier, and that the final report no longer has.

        A finding still stands if the report has an error or a warning of its rule, with its line or its first step.
        """
        standing = [finding for finding in report.findings if finding.severity != "note"]
        for old in self._printed:
            alike = (other for other in standing if other.rule == old.rule)
            if not any(other.location == old.location or other.first_step == old.first_step for other in alike):
                where = wording.place(old.location, report.root)
                line = (
                    f"gradwatch: {where}: withdrawn[{old.rule}]: it was not borne out, or another finding explains it"
                )
                write_stderr(wording.printable(line) + "\n")
        self._printed = []

    def table(self, report: Report, *, tensors: bool = False, parameters: bool = False) -> None:
        """Print the whole report, whichever ranks it covers."""
        if not self._quiet:
            report_to_stderr(report, tensors=tensors, parameters=parameters)

    def _shared_folder(self, report: Report) -> SharedFolder | None:
        """Return the folder that this job's ranks share, or `None` for a single process or if it cannot be had."""
        if not _is_one_of_several(report):
            return None
        # Without a launcher's variables, the ranks of one job are taken to have the same parent process.
        job = [os.environ.get(name) for name in _JOB_VARIABLES] if "MASTER_PORT" in os.environ else os.getppid()
        try:
            return SharedFolder.find((job, self._serial), _STARTED)
        except OSError:
            return None


def _is_one_of_several(report: Report) -> bool:
    """Is this the report of one rank of a job that has more?"""
    return len(report.ranks) == 1 and (report.world_size or 1) > 1


def _share(report: Report, shared: SharedFolder) -> Report:
    """Leave the report in the shared folder. The machine's first rank instead waits for the others and merges them."""
    [rank] = report.ranks
    local_size = next(filter(None, map(os.environ.get, _LOCAL_SIZES)), "")
    size = max(1, int(local_size)) if local_size.isdecimal() else report.world_size or 1
    is_first_on_machine = rank % size == 0
    if not is_first_on_machine:
        with suppress(OSError):
            shared.post(str(rank), report)
        return report
    expected = {str(other) for other in range(rank + 1, rank + size)} - _absent_ranks
    deadline = time.monotonic() + WAIT_S
    while (missing := expected - shared.names()) and time.monotonic() < deadline:
        time.sleep(0.02)
    _absent_ranks.update(missing)
    merged = merge([report, *shared.reports(but=str(rank))], name_missing=False)
    shared.remove()
    return merged

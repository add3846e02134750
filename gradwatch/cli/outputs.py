"""This module writes the files of `--json`, `--html`, `--sarif` and `--write-baseline`, and picks the exit status.

`run`, `check` and `show` use it, and `fix` shares its statuses. The first of these that applies is the status:

- the program's own, if that is not 0;
- 4, with `--fail-on` or in `check`, if gradwatch itself failed or saw no training;
- 3, if there are findings at or above `--fail-on`.

A *baseline* is a file of accepted findings, which later runs drop. With `--write-baseline` findings do not count, but a
run that failed or was not checked in full gets no baseline, and a status other than 0.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gradwatch import __version__
from gradwatch.cli import BAD_INPUT
from gradwatch.model.errors import UsageError
from gradwatch.report.file_kinds import checked_path
from gradwatch.report.page import page
from gradwatch.report.report import Report
from gradwatch.report.sarif import sarif
from gradwatch.report.storage import as_json, is_stream, write_final, write_interim
from gradwatch.report.streams import print_message
from gradwatch.report.wording import SEVERITIES
from gradwatch.run import baseline
from gradwatch.run.catalog import RULES

FINDINGS = 3
WATCH_FAILED = 4
_FORMATS: dict[str, Callable[[Report], str]]
_FORMATS = {"json": as_json, "html": page, "sarif": partial(sarif, rule_texts=RULES, version=__version__)}


@dataclass(frozen=True)
class Outputs:
    """This holds the paths of the files that a command is to write, by format.

    They are absolute, so that a script which changes folder does not move them.
    """

    paths: dict[str, Path]
    baseline: Path | None
    """This is the path of `--write-baseline`, if it was given."""

    @classmethod
    def from_flags(
        cls, arguments: argparse.Namespace, *, rank: int | None = None, inputs: Iterable[str] = ()
    ) -> Outputs:
        """Check the flags' paths, and raise `UsageError` for one that cannot be written or is among `inputs`.

        In a distributed run, `rank` is added to each file's name.
        """
        paths = {}
        taken = {os.path.realpath(path): "an input" for path in inputs}
        for kind in (*_FORMATS, "write-baseline"):
            if (name := getattr(arguments, kind.replace("-", "_"))) is None:
                continue
            paths[kind] = checked_path(name, kind, taken, rank)
        baseline_path = paths.pop("write-baseline", None)
        return cls(paths, baseline_path)

    def update(self, report: Report, is_running: Callable[[], bool] = lambda: True) -> None:
        """Bring the JSON and HTML files up to date while `is_running()`. A pipe gets only the final report."""
        for kind, path in self.paths.items():
            if kind != "sarif" and not is_stream(path):
                write_interim(path, _FORMATS[kind](report), is_running)

    def write(self, report: Report) -> list[str]:
        """Write the final files, which no `update` under way can replace. Return a sentence for each that fails."""
        failures = []
        for kind, path in self.paths.items():
            try:
                write_final(path, _FORMATS[kind](report))
            except OSError as error:
                failures.append(f"cannot write {path}: {error.strerror}")
        return failures

    def conclude(
        self, report: Report, fail_on: str | None, status: int = 0, *, is_check: bool = False, quiet: bool = False
    ) -> int:
        """Write the baseline, if one is asked for, and return the exit status. `status` is the program's own."""
        if self.baseline is None:
            if not status and (fail_on or is_check) and (reason := _why_unchecked(report)):
                if not quiet:
                    print_message(f"the status is {WATCH_FAILED}, because {reason}")
                return WATCH_FAILED
            return status or status_for(report, fail_on)
        try:
            if status or report.failed or not report.complete or not report.backwards:
                raise UsageError(f"{self.baseline} was not written, because the run failed or was not checked in full")
            count = baseline.write(self.baseline, baseline.entries(report.findings))
        except UsageError as error:
            print_message(str(error))
            return status or (WATCH_FAILED if report.failed else BAD_INPUT)
        print_message(f"wrote {count:,} {'entry' if count == 1 else 'entries'} to {self.baseline}")
        return 0


def _why_unchecked(report: Report) -> str:
    """Return why a lack of findings in this report would prove nothing, or "" if the run was checked."""
    if report.failed:
        return "the watch failed, and part of the run went unchecked"
    if not (report.backwards or report.updates or report.findings):
        return "no backward pass or update was seen, so nothing was checked"
    return ""


def status_for(report: Report, fail_on: str | None) -> int:
    """Return the exit status that `--fail-on` asks for."""
    if fail_on and _why_unchecked(report):
        return WATCH_FAILED
    failing = SEVERITIES[: SEVERITIES.index(fail_on) + 1] if fail_on else ()  # the worst comes first
    return FINDINGS if any(finding.severity in failing for finding in report.findings) else 0

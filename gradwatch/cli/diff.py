"""This module prints a report's patch on stdout, for `show --diff` and `fix`."""

import sys

from gradwatch.fixes.patch import Patch
from gradwatch.model.report import Finding
from gradwatch.report.report import Report
from gradwatch.report.streams import print_message
from gradwatch.report.wording import place


def print_diff(patch: Patch, report: Report) -> None:
    """Write the patch to stdout, as bytes since it has to match files of any encoding. Name on stderr what it skips."""
    for finding, reason in patch.skipped:
        print_message(f"no patch for {label(finding, report)}: {reason}")
    if sys.stdout is not None:
        sys.stdout.flush()
        sys.stdout.buffer.write(patch.diff())
        sys.stdout.buffer.flush()


def label(finding: Finding, report: Report) -> str:
    """Name a finding in a few words, as in "stale-grad at train.py:13"."""
    return f"{finding.rule} at {place(finding.location, report.root)}"

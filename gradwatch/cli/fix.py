"""This module implements `gradwatch fix`: it runs a script, patches its findings, and runs it again to check the patch.

Both are *dry runs*, whose changes to files are thrown away (see `dry_run.py`), and the second sees the patched source
while the real files stay unchanged. Only `--write` changes them, and only if the patch passes: the patched script ends
with status 0 after at least one backward pass, the findings that the patch was for are gone, and no new one has come.
Findings whose severity is "note" are neither patched nor counted. The diff goes to stdout.
"""

import argparse
import os
import signal
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gradwatch.cli import BAD_INPUT
from gradwatch.cli.diff import label, print_diff
from gradwatch.cli.dry_run import DryRun, Stopped
from gradwatch.cli.outputs import FINDINGS, WATCH_FAILED, status_for
from gradwatch.cli.program import Program
from gradwatch.fixes.files import File
from gradwatch.fixes.patch import Patch
from gradwatch.model.errors import UsageError
from gradwatch.model.report import Finding
from gradwatch.report.report import Report, load
from gradwatch.report.storage import replace_files
from gradwatch.report.streams import print_message, report_to_stderr
from gradwatch.report.wording import by_severity, caveats, plural, relative, verdict
from gradwatch.run.settings import resolve, warn_of_unread_file


@dataclass(frozen=True)
class _Run:
    """One dry run gives the script's own exit status, and the report."""

    status: int
    report: Report

    @property
    def problems(self) -> list[Finding]:
        return [finding for finding in self.report.findings if finding.severity != "note"]


def main(arguments: argparse.Namespace) -> int:
    """Patch the script's errors and warnings. Return 0 only if none is left, and the script succeeds."""
    program = Program.from_words(arguments.program, arguments.is_module)
    words = ["--steps", str(arguments.steps)] if arguments.steps else []
    if arguments.thorough:
        words.append("--thorough")
    words += program.words
    try:
        with DryRun() as dry_run:
            try:
                return _fix(dry_run, words, write=arguments.write)
            finally:
                dry_run.print_held_back()
    except KeyboardInterrupt:
        return Stopped(signal.SIGINT).conclude()
    except Stopped as stop:
        return stop.conclude()
    except subprocess.CalledProcessError as refusal:  # the child has printed what is wrong
        return refusal.returncode


def _fix(dry_run: DryRun, words: list[str], *, write: bool) -> int:
    """Make the two runs, print the diff and what became of each finding, and return the exit status."""
    warn_of_unread_file(resolve())  # the quiet runs would not mention a configuration file that is being ignored
    before = _run(dry_run, words, patched={})
    if before.report.failed and not before.problems:  # gradwatch itself has failed
        report_to_stderr(before.report)
        return WATCH_FAILED
    if not before.problems:
        print_message(verdict(before.report))
        unexplained = f"the script ended with status {before.status}, and no finding explains it"
        print_message(unexplained if before.status else "nothing to fix")
        return 1 if before.status else 0
    report_to_stderr(before.report)
    patch = Patch(by_severity(before.problems))
    print_diff(patch, before.report)
    for finding in before.problems:
        if not finding.edits:
            print_message(f"no safe patch is known for {label(finding, before.report)}; see its help")
    if not patch.repaired:
        return FINDINGS

    print_message("running the script again, with the patch")
    after = _run(dry_run, words, patch.new)
    has_passed = _report_outcome(patch, before, after)
    print_message(f"loss before the patch: {_losses(before.report)}")
    print_message(f"loss after the patch:  {_losses(after.report)}")
    if not has_passed:
        print_message("the patch did not pass; no file was changed")
        return FINDINGS
    if write:
        _write(patch)
        print_message(
            f"the patch passed, and is written to {', '.join(relative(path, os.getcwd()) for path in patch.new)}"
        )
    else:
        print_message("the patch passed; no file was changed (--write applies it)")
    return FINDINGS if after.problems else 0


def _run(dry_run: DryRun, words: list[str], patched: Mapping[str, bytes]) -> _Run:
    """Make a dry run of `gradwatch run` with these words. Its stdout goes to stderr, as ours is the diff's.

    Raise `CalledProcessError` if the child refused its input, as for a missing script.
    """
    fail_on = resolve().fail_on
    folder = Path(dry_run.folder, "after" if patched else "before")
    folder.mkdir()
    dry_run.files = dict(patched)
    command = ["run", "--quiet", "--json", str(folder / "run.json"), *words]
    status = dry_run.run_or_stop(command)
    saved = list(folder.glob("run*.json"))  # under a launcher, its name has the rank in it
    report = load(saved[0]) if saved else Report(complete=False)
    if status == BAD_INPUT and not report.complete and not report.backwards:
        raise subprocess.CalledProcessError(status, command)
    if status == status_for(report, fail_on):  # then it comes from a configured `fail_on`, and not from the script
        status = 0
    return _Run(status, report)


def _report_outcome(patch: Patch, before: _Run, after: _Run) -> bool:
    """Print what became of each finding, and return whether the patch passes."""
    is_conclusive = False
    if after.status or not after.report.complete:
        print_message(f"the patched script did not run to its end (status {after.status})")
    elif after.report.failed or not after.report.backwards:
        print_message(f"the patch could not be checked: {verdict(after.report)}")
    else:
        is_conclusive = True
    untouched = [finding for finding in before.problems if finding not in patch.repaired]
    remaining = list(after.problems)
    for finding in untouched:
        if match := next((other for other in remaining if _is_same(finding, other)), None):
            remaining.remove(match)
            print_message(f"still there, with no patch: {label(finding, before.report)}")
    new = [other for other in remaining if not any(_is_same(finding, other) for finding in patch.repaired)]
    for finding in patch.repaired:
        if any(_is_same(finding, other) for other in remaining):
            print_message(f"still there: {label(finding, before.report)}")
        elif is_conclusive:
            print_message(f"gone: {label(finding, before.report)}")
    for finding in new:
        print_message(f"new: {label(finding, after.report)} of the patched source: {finding.message}")
    if is_conclusive and not new:
        print_message("no new finding came")
    for kind, sentence in caveats(after.report):
        print_message(f"{kind}: {sentence}")
    return is_conclusive and not remaining


def _is_same(finding: Finding, other: Finding) -> bool:
    """Are these the same finding before and after the patch? Line numbers cannot tell, since a patch moves lines."""
    is_alike = finding.location.source == other.location.source or not set(finding.tensors).isdisjoint(other.tensors)
    return finding.rule == other.rule and is_alike


def _losses(report: Report) -> str:
    first, last = ("unknown" if loss is None else f"{loss:.6g}" for loss in (report.first_loss, report.last_loss))
    return f"{first} at first, {last} after {plural(report.backwards, 'backward pass', 'es')}"


def _write(patch: Patch) -> None:
    """Apply the patch to the real files. If any has changed since the run or is read-only, none is written."""
    for path in patch.new:
        if File.read(path) != patch.old[path]:
            raise UsageError(f"{path} has changed since the run, so no file was written; run `gradwatch fix` again")
        if not os.access(path, os.W_OK):
            raise UsageError(f"cannot write {path}, so no file was written")
    try:
        replace_files(patch.new)
    except OSError as error:
        raise UsageError(f"cannot write {error.filename}: {error.strerror}") from None

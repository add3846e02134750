"""This module implements `gradwatch compare`, which says where two recorded runs first differ.

A *record* is the folder that `run --record` writes, with a small summary of every update (optimizer step). Given two
records, this only calls `gradwatch.records`. With `--rev` it first records the script at that commit and in the working
tree, in *dry runs*, whose changes to files are thrown away. With `--bisect` it goes on to find the change that causes
the difference (see `bisection.py`).

The status is 0 for the same, 3 for different, and 4 where no difference was found but not all could be judged.
"""

import argparse
import os
import shutil
import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from gradwatch.cli import revision
from gradwatch.cli.bisection import Bisection
from gradwatch.cli.dry_run import DryRun, Stopped
from gradwatch.cli.history import History
from gradwatch.cli.program import Program
from gradwatch.cli.trials import WORKING_TREE, Trials
from gradwatch.model.errors import UsageError
from gradwatch.records.compare import compare
from gradwatch.records.comparison import Comparison, as_json
from gradwatch.records.format import SUFFIX
from gradwatch.records.page import page
from gradwatch.records.text import describe
from gradwatch.report.file_kinds import checked_path
from gradwatch.report.storage import write_atomically
from gradwatch.report.streams import print_message
from gradwatch.report.wording import encodable

_FORMATS: dict[str, Callable[[Comparison], str]] = {"json": as_json, "html": page}
_MOST_FILES = 10


def main(arguments: argparse.Namespace) -> int:
    """Compare, write the output files, print the result and return the exit status."""
    paths = _output_paths(arguments)
    stopped = None
    try:
        if arguments.rev is None:
            result = compare(*arguments.records)
        else:
            result, stopped = _with_commit(arguments)
    except KeyboardInterrupt:
        return Stopped(signal.SIGINT).conclude()
    except Stopped as stop:
        return stop.conclude()
    failures = []
    for flag, path in paths.items():
        try:
            write_atomically(path, _FORMATS[flag](result))
        except OSError as error:
            failures.append(f"cannot write {getattr(arguments, flag)}: {error.strerror}")
    if sys.stdout is not None:
        print(encodable(describe(result, _width()), sys.stdout))
    if failures:
        raise UsageError("; ".join(failures))
    return stopped.conclude() if stopped else result.status


def _output_paths(arguments: argparse.Namespace) -> dict[str, Path]:
    """Return the paths of `--json` and `--html` by flag, or raise `UsageError` for one that must not be written."""
    paths = {}
    taken: dict[str, str] = {}
    for flag in _FORMATS:
        name = getattr(arguments, flag)
        if name is None:
            continue
        if name.endswith(SUFFIX):
            raise UsageError(f"--{flag} would overwrite {name}, which is named as part of a record")
        paths[flag] = checked_path(name, flag, taken, of="comparison")
    return paths


def _with_commit(arguments: argparse.Namespace) -> tuple[Comparison, Stopped | None]:
    """Record and compare for `--rev`. Also return the signal that cut the bisection short, if one did."""
    program = Program.from_words(arguments.program, arguments.is_module)
    script = None if program.is_module else os.path.realpath(program.target)
    if script and not os.path.exists(script):
        raise UsageError(f"cannot run {program.target}: there is no such file")
    folder = script or "."  # the script may be a folder with a `__main__.py`
    if os.path.isfile(folder):
        folder = os.path.dirname(folder)
    commit = revision.read(arguments.rev, folder, script)
    with DryRun() as dry_run:
        trials = Trials(dry_run, program, arguments, commit.top)
        try:
            result, old, new = _compare_with_working_tree(trials, commit, arguments.rev)
            if script and os.path.isfile(script) and script not in commit.tracked:
                note = f"{arguments.rev} has no {program.target}, so both runs used the {WORKING_TREE}'s"
                result = replace(result, notes=(*result.notes, note))
            if result.first is None:
                return result, None
            if not arguments.bisect:
                return replace(result, advice="add `--bisect` to find the change that does it"), None
            bisection = Bisection(trials, History(commit, script, dry_run.folder), result, old, new)
            stop = None
            try:
                bisection.run()
            except KeyboardInterrupt:
                stop = Stopped(signal.SIGINT)
            except Stopped as error:
                stop = error
            return bisection.result(), stop
        finally:
            dry_run.print_held_back()


def _compare_with_working_tree(trials: Trials, commit: revision.Revision, label: str) -> tuple[Comparison, str, str]:
    """Record the commit and the working tree, and return their comparison and their records."""
    old = _record(trials, label, commit.changed)
    old_status = trials.status
    missed = commit.missed_files(trials.dry_run.imported, trials.dry_run.not_substituted)
    new = _record(trials, f"the {WORKING_TREE}", files={})
    new_status = trials.status
    result = compare(old, new, (label, WORKING_TREE))
    unjudged = list(result.unjudged)
    for reason, paths in missed.items():
        unjudged.append(f"the run of {label} may not have got its own {_listed(paths, commit.top)}: {reason}")
    for run, status in zip(result.runs, (old_status, new_status)):
        if status < 0 and run.ending != "killed":  # it finished its record first, so the record does not say so
            unjudged.append(f"`{run.name}` was killed by signal {-status}")
    return replace(result, unjudged=tuple(unjudged)), old, new


def _record(trials: Trials, label: str, files: revision.Files) -> str:
    print_message(f"recording {label}")
    if (folder := trials.record(files, trials.steps)) is None:
        raise UsageError(f"{label} ended with status {trials.status}, and left no record")
    return folder


def _width() -> int | None:
    """Return the terminal's width. Text for a pipe is not wrapped, unless `COLUMNS` asks for it."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() or "COLUMNS" in os.environ else None


def _listed(paths: list[str], top: str) -> str:
    more = f" and {len(paths) - _MOST_FILES:,} more" if len(paths) > _MOST_FILES else ""
    return ", ".join(os.path.relpath(path, top) for path in paths[:_MOST_FILES]) + more

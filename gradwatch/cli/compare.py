"""`gradwatch compare`: where do two recorded runs part? With `--rev`, it makes the two records itself."""

import argparse
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import replace

from gradwatch.cli import revision
from gradwatch.cli.dry_run import DryRun, Stopped
from gradwatch.cli.program import Program
from gradwatch.model.errors import UsageError
from gradwatch.records.compare import compare
from gradwatch.records.comparison import Comparison, as_json
from gradwatch.records.format import SUFFIX
from gradwatch.records.page import page
from gradwatch.report.file_kinds import checked_path
from gradwatch.report.storage import write_atomically
from gradwatch.report.streams import encodable, tell

_FORMATS: dict[str, Callable[[Comparison], str]] = {"json": as_json, "html": page}
_MOST_FILES = 10
_WORKING_TREE = "working tree"


def main(arguments: argparse.Namespace) -> int:
    paths, taken = {}, dict[str, str]()
    for flag in _FORMATS:
        if (given := getattr(arguments, flag)) is not None:
            if given.endswith(SUFFIX):
                raise UsageError(f"--{flag} would overwrite {given}, which is named as part of a record")
            paths[flag] = checked_path(given, flag, taken, of="comparison")
    try:
        result = compare(*arguments.program) if arguments.rev is None else _with_commit(arguments)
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
        print(encodable(repr(result), sys.stdout))
    if failures:
        raise UsageError("; ".join(failures))
    return result.status


def _with_commit(arguments: argparse.Namespace) -> Comparison:
    program = Program.from_words(arguments.program, arguments.is_module)
    script = None if program.is_module else os.path.realpath(program.target)
    if script and not os.path.exists(script):
        raise UsageError(f"cannot run {program.target}: there is no such file")
    folder = os.path.dirname(script) if script and os.path.isfile(script) else script or "."
    commit = revision.read(arguments.rev, folder, script)
    words = [f"--{flag}={value}" for flag in ("steps", "seed") if (value := getattr(arguments, flag)) is not None]
    words += ["-m"] * program.is_module + ["--", program.target, *program.arguments]
    with DryRun(commit.files) as dry_run:
        old, new = os.path.join(dry_run.folder, "old"), os.path.join(dry_run.folder, "new")
        try:
            old_status = _record(dry_run, arguments.rev, old, words)
            unserved = commit.unserved(dry_run.imported, dry_run.unserved)
            dry_run.files = {}
            new_status = _record(dry_run, f"the {_WORKING_TREE}", new, words)
        finally:
            dry_run.tell_held_back()
        result = compare(old, new, (arguments.rev, _WORKING_TREE))
    notes, unjudged = list(result.notes), list(result.unjudged)
    if script and os.path.isfile(script) and script not in commit.tracked:
        notes.append(f"{arguments.rev} has no {program.target}, so both runs used the {_WORKING_TREE}'s")
    for reason, paths in unserved.items():
        unjudged.append(f"the run of {arguments.rev} may not have got its own {_listed(paths, commit.top)}: {reason}")
    for run, status in zip(result.runs, (old_status, new_status)):
        if status < 0 and run.ending != "killed":  # it had the time to finish its record
            unjudged.append(f"`{run.name}` was killed by signal {-status}")
    return replace(result, notes=tuple(notes), unjudged=tuple(unjudged))


def _record(dry_run: DryRun, label: str, folder: str, words: list[str]) -> int:
    tell(f"recording {label}")
    os.mkdir(folder)
    status = dry_run.run_aside(["run", "--quiet", "--record", folder, *words])
    if not any(name.endswith(SUFFIX) for name in os.listdir(folder)):
        raise UsageError(f"{label} ended with status {status}, and left no record")
    return status


def _listed(paths: list[str], top: str) -> str:
    more = f" and {len(paths) - _MOST_FILES:,} more" if len(paths) > _MOST_FILES else ""
    return ", ".join(os.path.relpath(path, top) for path in paths[:_MOST_FILES]) + more

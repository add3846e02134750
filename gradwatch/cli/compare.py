"""`gradwatch compare`: where do two recorded runs part? With `--rev`, it makes the two records itself."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace

from gradwatch.cli import overlay, revision
from gradwatch.cli.outputs import checked_path
from gradwatch.cli.program import Program
from gradwatch.model.errors import UsageError
from gradwatch.records.compare import compare
from gradwatch.records.comparison import Comparison, as_json
from gradwatch.records.format import SUFFIX
from gradwatch.records.page import page
from gradwatch.report.storage import write_atomically
from gradwatch.report.streams import encodable, tell

DIFFERENT = 3
_FORMATS: dict[str, Callable[[Comparison], str]] = {"json": as_json, "html": page}
_MOST_FILES = 10
_WORKING_TREE = "working tree"


def main(arguments: argparse.Namespace) -> int:
    paths, taken = {}, dict[str, str]()
    for flag in _FORMATS:
        if (given := getattr(arguments, flag)) is not None:
            if given.endswith(SUFFIX):
                raise UsageError(f"--{flag} would overwrite {given}, which is named as part of a record")
            paths[flag] = checked_path(given, flag, taken)
    try:
        result = compare(*arguments.program) if arguments.rev is None else _with_commit(arguments)
    except KeyboardInterrupt:
        tell("interrupted")
        return 128 + signal.SIGINT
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
    return 0 if result.same else DIFFERENT


def _with_commit(arguments: argparse.Namespace) -> Comparison:
    program = Program.from_words(arguments.program, arguments.is_module)
    script = None if program.is_module else os.path.realpath(program.target)
    if script and not os.path.exists(script):
        raise UsageError(f"cannot run {program.target}: there is no such file")
    commit = revision.read(
        arguments.rev, os.path.dirname(script) if script and os.path.isfile(script) else script or "."
    )
    words = [f"--{flag}={value}" for flag in ("steps", "seed") if (value := getattr(arguments, flag)) is not None]
    words += ["-m"] * program.is_module + ["--", program.target, *program.arguments]
    with (
        tempfile.TemporaryDirectory(prefix="gradwatch-") as old,
        tempfile.TemporaryDirectory(prefix="gradwatch-") as new,
    ):
        for label, folder, sources in ((arguments.rev, old, commit.sources), (f"the {_WORKING_TREE}", new, {})):
            tell(f"recording {label}")
            command = [*overlay.command(folder, sources), "run", "--quiet", "--record", folder, *words]
            # Our stdout is the comparison's, and the checkout is to get no `__pycache__`.
            status = subprocess.call(command, stdout=2, env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"})
            if status == -signal.SIGINT:
                raise KeyboardInterrupt
            if not any(name.endswith(SUFFIX) for name in os.listdir(folder)):
                raise UsageError(f"{label} ended with status {status}, and left no record")
        result = compare(old, new, (arguments.rev, _WORKING_TREE))
    notes = list(result.notes)
    if script and commit.sources.get(script, b"") is None:
        notes.append(f"{arguments.rev} has no {program.target}, so both runs used the {_WORKING_TREE}'s")
    if commit.others:
        more = f" and {len(commit.others) - _MOST_FILES:,} more" * (len(commit.others) > _MOST_FILES)
        listed = ", ".join(commit.others[:_MOST_FILES]) + more
        notes.append(f"these have changed too, and both runs read them from the {_WORKING_TREE}: {listed}")
    return replace(result, notes=tuple(notes))

"""This module reads and writes a baseline: a JSON file of the findings that a project has accepted for now.

`--write-baseline` writes it, and `ignoring.py` then drops the findings that it lists.
"""

import json  # msgspec can neither write nor parse the lone surrogates that stand for the undecodable bytes of a path
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from gradwatch.model.errors import UsageError
from gradwatch.model.report import Finding
from gradwatch.model.values import Severity
from gradwatch.report.storage import FilePath, write_atomically
from gradwatch.report.wording import SEVERITIES

_VERSION = 2
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]", re.DOTALL)
_UNKNOWN = "<unknown>"


@dataclass(frozen=True, order=True)
class Accepted:
    """An entry accepts a rule for one tensor in one file, up to a severity.

    It holds no line number, so it still matches after the file has been edited.
    """

    rule: str
    severity: Severity
    tensor: str = ""
    source: str = ""
    """For a finding that names no tensor, this is the text of its line."""
    file: str = ""
    """This is the file of the finding's line. An entry without one, as all are in format 1, holds for every file."""

    def __str__(self) -> str:
        return f"{self.rule}:{self.tensor or self.source}" + (f" in {self.file}" if self.file else "")


@dataclass(frozen=True)
class _File:
    """msgspec checks the file's JSON against these fields."""

    version: int
    accepted: tuple[Accepted, ...]


def entries(findings: Iterable[Finding]) -> list[Accepted]:
    """Return the entries that accept exactly these findings, for `write`."""
    accepted = []
    for finding in findings:
        file = finding.location.file or _UNKNOWN
        for tensor in finding.tensors or ("",):
            source = "" if tensor else finding.location.source
            accepted.append(Accepted(finding.rule, finding.severity, tensor, source, file))
    return accepted


def folder_of(path: FilePath) -> str:
    """Return the real folder of a baseline file, from which the paths in its entries start."""
    return os.path.realpath(os.path.dirname(os.path.abspath(path)))


def portable(file: str, folder: str) -> str:
    """Return a source file's path in a form that is the same in every checkout, with forward slashes.

    It is relative to the baseline's `folder`, or starts at `site-packages/` for an installed file. A name such as
    `<string>` stays as it is, and an empty one becomes `<unknown>`.
    """
    if not file or file.startswith("<"):
        return file or _UNKNOWN
    if installed := _INSTALLED.match(file):
        return "site-packages/" + file[installed.end() :].replace(os.sep, "/")
    if not os.path.exists(file):  # the report comes from another machine, so look for the end of its path here
        parts = Path(file).parts
        tails = (os.path.join(folder, *parts[start:]) for start in range(1, len(parts)))
        file = next(filter(os.path.isfile, tails), file)
    with suppress(ValueError):  # on Windows, it is on another drive
        file = os.path.relpath(os.path.realpath(file), folder)
    return file.replace(os.sep, "/")


def write(path: FilePath, accepted: Iterable[Accepted]) -> int:
    """Write a sorted line for each entry, so that a diff of the file can be reviewed. Return how many there are."""
    folder = folder_of(path)
    relative = (replace(entry, file=portable(entry.file, folder)) if entry.file else entry for entry in accepted)
    # Of two entries for one rule, tensor and file, the more severe accepts both findings. It comes last, and wins.
    mildest_first = sorted(relative, key=lambda entry: SEVERITIES.index(entry.severity), reverse=True)
    kept = sorted({str(entry): entry for entry in mildest_first}.values(), key=str)
    lines = ",".join("\n  " + json.dumps({key: text for key, text in vars(entry).items() if text}) for entry in kept)
    try:
        write_atomically(path, f'{{"version": {_VERSION}, "accepted": [{lines}\n]}}\n')
    except OSError as error:
        raise UsageError(f"cannot write {os.fspath(path)}: {error.strerror}") from None
    return len(kept)


def read(path: FilePath) -> frozenset[Accepted]:
    """Return a baseline's entries, or raise `UsageError` for a file that is missing or is no baseline."""
    try:
        file = msgspec.convert(json.loads(Path(path).read_bytes()), _File)
    except OSError as error:
        problem = f"{error.strerror}; `gradwatch run --write-baseline` makes one"
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        problem = f"it is damaged, or no baseline ({error})"
    else:
        if 1 <= file.version <= _VERSION:
            return frozenset(file.accepted)
        problem = f"its format is not version 1 or {_VERSION}; upgrade gradwatch"
    raise UsageError(f"cannot read the baseline {os.fspath(path)}: {problem}")

"""The baseline file: the findings that a project has accepted for now."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from gradwatch.model.errors import UsageError
from gradwatch.model.report import Finding
from gradwatch.model.values import Severity
from gradwatch.report.storage import FilePath, write_atomically
from gradwatch.report.wording import SEVERITIES

_VERSION = 1


@dataclass(frozen=True, order=True)
class Accepted:
    """Accepts a rule for one tensor, up to a severity. It has no line number, so it outlasts edits."""

    rule: str
    severity: Severity
    tensor: str = ""
    source: str = ""
    """For a finding that names no tensor, the text of its line."""

    def __str__(self) -> str:
        return f"{self.rule}:{self.tensor or self.source}"


@dataclass(frozen=True)
class _File:
    version: int
    accepted: tuple[Accepted, ...]


def entries(findings: Iterable[Finding]) -> list[Accepted]:
    """The entries that accept exactly these findings."""
    return [
        Accepted(finding.rule, finding.severity, tensor, "" if tensor else finding.location.source)
        for finding in findings
        for tensor in finding.tensors or ("",)
    ]


def write(path: FilePath, accepted: Iterable[Accepted]) -> int:
    """Write a sorted line for each entry, so that a diff of the file can be reviewed. Returns how many there are."""
    # Of two entries for one rule and tensor, the more severe accepts both findings.
    by_severity = sorted(accepted, key=lambda entry: -SEVERITIES.index(entry.severity))
    kept = sorted({str(entry): entry for entry in by_severity}.values(), key=str)
    lines = ",".join("\n  " + json.dumps({key: text for key, text in vars(one).items() if text}) for one in kept)
    try:
        write_atomically(path, f'{{"version": {_VERSION}, "accepted": [{lines}\n]}}\n')
    except OSError as error:
        raise UsageError(f"cannot write {os.fspath(path)}: {error.strerror}") from None
    return len(kept)


def read(path: FilePath) -> frozenset[Accepted]:
    """Raises `UsageError` for a file that is missing or is no baseline."""
    import msgspec  # late, since most runs have no baseline

    try:
        file = msgspec.convert(json.loads(Path(path).read_bytes()), _File)
    except OSError as error:
        problem = f"{error.strerror}; `gradwatch run --write-baseline` makes one"
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        problem = f"it is damaged, or no baseline ({error})"
    else:
        if file.version == _VERSION:
            return frozenset(file.accepted)
        problem = f"its format is not version {_VERSION}; upgrade gradwatch"
    raise UsageError(f"cannot read the baseline {os.fspath(path)}: {problem}")

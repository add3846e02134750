"""This module lets the processes of one job on one machine share their findings, through a temporary folder.

Each process leaves its report there for one of them to merge. Marker files say which findings have been printed, and
which ranks are still running. The process group is never used, since that could disturb the program.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gradwatch.model.errors import ReportError
from gradwatch.model.report import Finding
from gradwatch.report.merge import identity
from gradwatch.report.report import Report, load


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]


@dataclass(frozen=True)
class SharedFolder:
    """Reports and claims that are older than the time `since` were left by an earlier job, and are ignored."""

    path: Path
    since: float = 0.0

    @classmethod
    def create(cls) -> SharedFolder:
        """Return a new folder, for processes that will be told where it is."""
        return cls(Path(tempfile.mkdtemp(prefix="gradwatch-")))

    @classmethod
    def find(cls, job: object, since: float) -> SharedFolder:
        """Return the folder that every process which names the same `job` gets. Raises `OSError` if it is not
        ours alone."""
        user = os.getuid() if hasattr(os, "getuid") else 0
        folder = Path(tempfile.gettempdir(), f"gradwatch-{_digest((user, job))}")
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != user:
            raise PermissionError(f"{folder} belongs to someone else")
        return cls(folder, since)

    def claim(self, finding: Finding, root: str, moved_from: Finding | None = None) -> bool:
        """Claim the right to announce a finding. Return false only if another process is known to have claimed it.

        `moved_from` is the same finding at its earlier line. That line is then free for findings of other steps.
        """
        if moved_from and self._create(self._marker(moved_from, root, f"moved{moved_from.first_step}")):
            with suppress(OSError):
                self._marker(moved_from, root, "said").unlink()
        with suppress(OSError):
            if not moved_from and self._is_fresh(self._marker(finding, root, f"moved{finding.first_step}")):
                return False  # another process has announced it here, and has found its line since
        return self._create(self._marker(finding, root, "said"))

    def _marker(self, finding: Finding, root: str, suffix: str) -> Path:
        # The finding's tensors are left out of the key, since more may join as the run goes on.
        rule, file, line, _ = identity(finding, root)
        return self.path / f"{_digest((rule, file, line))}.{suffix}"

    def _create(self, marker: Path) -> bool:
        """Create a marker file. Return false only if this job is known to have created it already."""
        with suppress(OSError):
            try:
                marker.touch(exist_ok=False)
            except FileExistsError:
                if self._is_fresh(marker):
                    return False
                marker.touch()
        return True

    def post(self, name: str, report: Report) -> None:
        """Leave a report under this process's name, in place of its last one."""
        report.save(self.path / f"{name}.json")

    def names(self) -> set[str]:
        """Return the names of the processes that have posted a report."""
        with suppress(OSError):
            return {path.stem for path in self.path.glob("*.json") if self._is_fresh(path)}
        return set()

    def reports(self, but: str) -> Iterator[Report]:
        """Yield the posted reports, except the one named `but` and any that cannot be read."""
        for name in sorted(self.names() - {but}):
            with suppress(ReportError):
                yield load(self.path / f"{name}.json")

    def await_last_reports(self, but: str, seconds: float) -> None:
        """Wait a while for the ranks that are still running. They end at about the same time as the first one."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and any(path.stem != but for path in self.path.glob("*.rank")):
            time.sleep(0.02)

    def mark_rank(self, name: str, is_running: bool) -> None:
        """Say whether this rank is still running, for `await_last_reports`."""
        with suppress(OSError):
            marker = self.path / f"{name}.rank"
            if is_running:
                marker.touch()
            else:
                marker.unlink()

    def remove(self) -> None:
        """Remove the folder. If it stays, as when another process is writing in it, mark it as removed."""
        shutil.rmtree(self.path, ignore_errors=True)
        with suppress(OSError):
            (self.path / "removed").touch()

    @property
    def is_removed(self) -> bool:
        """Has any process called `remove`?"""
        return os.path.exists(self.path / "removed") or not os.path.exists(self.path)

    def _is_fresh(self, path: Path) -> bool:
        return path.stat().st_mtime >= self.since

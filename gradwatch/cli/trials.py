"""This module records a program again and again as dry runs, each time with other files."""

from __future__ import annotations

import argparse
import os
import signal
import subprocess

from gradwatch.cli.dry_run import DryRun, Stopped
from gradwatch.cli.program import Program
from gradwatch.cli.revision import Files, with_added_folders
from gradwatch.records.format import SUFFIX
from gradwatch.run.seeding import with_hash_seed

WORKING_TREE = "working tree"


class Trials:
    def __init__(self, dry_run: DryRun, program: Program, arguments: argparse.Namespace, top: str) -> None:
        self.dry_run, self._program, self._top = dry_run, program, top
        self.steps: int | None = arguments.steps
        """This is the limit that the user gave."""
        self.seed: int | None = arguments.seed
        self.count = 0
        self.status = 0
        """This is the exit status of the latest run."""

    def record(self, files: Files, steps: int | None, *, is_quiet: bool = False) -> str | None:
        """Give the record's folder, or `None` if the run left none. Raises `Stopped` after a signal."""
        self.count += 1
        os.mkdir(folder := os.path.join(self.dry_run.folder, f"run{self.count}"))
        words = ["run", "--quiet", "--record", folder]
        words += [f"--{flag}={value}" for flag, value in (("steps", steps), ("seed", self.seed)) if value is not None]
        if self._program.is_module:
            words.append("-m")
        words += ["--", self._program.target, *self._program.arguments]
        self.dry_run.files = with_added_folders(files, self._top)
        stdout, stderr = (subprocess.DEVNULL, subprocess.DEVNULL) if is_quiet else (2, None)
        self.status = self.dry_run.run(words, stdout=stdout, stderr=stderr, env=with_hash_seed(self.seed))
        if self.dry_run.signal or self.status == -signal.SIGINT:
            raise Stopped(self.dry_run.signal or signal.SIGINT)
        return folder if any(name.endswith(SUFFIX) for name in os.listdir(folder)) else None

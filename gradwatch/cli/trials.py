"""This module records the user's program again and again for `compare --rev`, each time with other source files.

Each *trial* is a `gradwatch run --record` in a child process, in which some files have the content of another version,
and whose own changes to files are thrown away (a *dry run*). Its *record* is a folder with a summary of every update.
"""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import time

from gradwatch.cli.dry_run import DryRun, Stopped
from gradwatch.cli.program import Program
from gradwatch.cli.revision import Files, with_added_folders
from gradwatch.records.format import SUFFIX
from gradwatch.run.seeding import with_hash_seed

WORKING_TREE = "working tree"


class Trials:
    """All trials run the same program with the same seed. `top` is the root folder of its repository."""

    def __init__(self, dry_run: DryRun, program: Program, arguments: argparse.Namespace, top: str) -> None:
        self.dry_run = dry_run
        self._program = program
        self._top = top
        self.steps: int | None = arguments.steps
        """This is the user's `--steps`, if it was given."""
        self.seed: int | None = arguments.seed
        self.longest_s = 0.0
        """This is the duration of the slowest trial so far, in seconds."""
        self.count = 0
        self.status = 0
        """This is the exit status of the latest run."""

    def record(
        self, files: Files, steps: int | None, *, is_quiet: bool = False, time_limit_s: float | None = None
    ) -> str | None:
        """Record a run with `files` in place of the working tree's, and raise `Stopped` if a signal came meanwhile.

        Return the record's folder, or `None` if the run left no record or was killed at the time limit.
        """
        self.count += 1
        folder = os.path.join(self.dry_run.folder, f"run{self.count}")
        os.mkdir(folder)
        words = ["run", "--quiet", "--record", folder]
        if steps is not None:
            words.append(f"--steps={steps}")
        if self.seed is not None:
            words.append(f"--seed={self.seed}")
        words += self._program.words
        self.dry_run.files = with_added_folders(files, self._top)
        stdout = subprocess.DEVNULL if is_quiet else 2  # to stderr, since our stdout is for the comparison
        stderr = subprocess.DEVNULL if is_quiet else None
        env = with_hash_seed(self.seed)
        began = time.monotonic()
        self.status = self.dry_run.run(words, stdout=stdout, stderr=stderr, env=env, time_limit_s=time_limit_s)
        self.longest_s = max(self.longest_s, time.monotonic() - began)
        if self.dry_run.signal or self.status == -signal.SIGINT:
            raise Stopped(self.dry_run.signal or signal.SIGINT)
        if self.dry_run.has_timed_out:
            return None
        return folder if any(name.endswith(SUFFIX) for name in os.listdir(folder)) else None

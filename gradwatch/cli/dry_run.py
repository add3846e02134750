"""This module makes *dry runs*: it runs `gradwatch` in a child process whose changes to files are thrown away.

`check`, `fix` and `compare --rev` use it to run the user's script for their own ends. The child can also be given other
content for some files, such as a patch or an old commit. `gradwatch.dry` explains how both work, and which writes do
reach the disk. Afterwards `DryRun` removes the new files, and can say which writes it *held back*, or kept
from lasting.
"""

from __future__ import annotations

import os
import shutil
import signal
import tempfile
from collections.abc import Iterable, Mapping, Sequence

from gradwatch.cli.dry_child import Child, Stream, run_child
from gradwatch.dry import real
from gradwatch.dry.entering import write_sitecustomize
from gradwatch.dry.guards import VIEW_FOLDER, Janitor
from gradwatch.dry.scratch import Link, Scratch
from gradwatch.report.streams import print_message
from gradwatch.report.wording import relative
from gradwatch.run.launcher import given_rank

_MOST_NAMES = 4


class Stopped(BaseException):
    """A signal has asked a command that makes several runs to end."""

    def __init__(self, number: int) -> None:
        self.number = number

    def conclude(self) -> int:
        """Print that the command was stopped, and return the exit status that a shell gives for the signal."""
        if self.number == signal.SIGINT:
            print_message("interrupted")
        else:
            print_message(f"stopped by {signal.Signals(self.number).name}")
        return 128 + self.number


class DryRun:
    """Inside this context, `run` can be called any number of times. Each run starts from the files as they really are.

    `files` substitutes other content for some real paths, which need not exist, and `None` hides a file. It may be
    changed between runs.
    """

    def __init__(self, files: Mapping[str, bytes | Link | None] | None = None) -> None:
        self.files = dict(files or {})
        self.folder = ""
        """This is a private folder for our own outputs, which lasts as long as the context."""
        self.signal: int | None = None
        """This signal asked gradwatch to end during a run, whatever the child made of it."""
        self.has_timed_out = False
        """This tells whether the last run was killed for passing its time limit."""
        self.imported: list[tuple[str, ...]] = []
        """If there are `files`, this has each top-level name that the last run imported, and the folder it came from.
        """
        self.not_substituted: list[str] = []
        """The last run named these `files` to a program outside Python, which saw their real content."""
        self._changed: list[str] = []
        self._new: list[str] = []
        self._left_behind: list[str] = []
        """These new paths could not be removed, because they may be another job's. They are hidden from later runs."""

    def __enter__(self) -> DryRun:
        self._root = os.path.realpath(tempfile.mkdtemp(prefix="gradwatch-"))
        self.folder = os.path.join(self._root, "outputs")
        os.mkdir(self.folder)
        self._janitor = Janitor(self._root)
        return self

    def __exit__(self, *details: object) -> None:
        shutil.rmtree(self._root, ignore_errors=True)
        self._janitor.stop()

    def run(
        self,
        words: Sequence[str],
        *,
        stdout: Stream = None,
        stderr: Stream = None,
        stdin: Stream = None,
        env: Mapping[str, str] | None = None,
        exempt: Iterable[str | os.PathLike[str]] = (),
        time_limit_s: float | None = None,
    ) -> int:
        """Run `gradwatch <words>`, and return its status, which is negative for a signal.

        `env` is the whole environment. `exempt` names our own outputs, which are written for real: files, or folders
        for records and TensorBoard's events. The program's own files in such a folder are still held back. A run that
        passes `time_limit_s` is killed, with its child processes.
        """
        outputs = [os.path.realpath(path) for path in exempt]
        _, world_size = given_rank() or (0, 1)
        scratch = Scratch(os.path.join(self._root, VIEW_FOLDER))
        scratch.create(
            substituted=list(self.files),
            outputs=outputs,
            working_folders=[os.getcwd(), *_script_folders(words)],
            is_one_of_many_ranks=world_size > 1,
        )
        try:
            write_sitecustomize(scratch)
            for path, content in {**dict.fromkeys(self._left_behind), **self.files}.items():
                scratch.substitute(path, content)
            ended = run_child(Child(scratch.root, words, (stdin, stdout, stderr), env), self._janitor, time_limit_s)
            self.signal = ended.ending_signal or self.signal
            self.has_timed_out = ended.has_timed_out
            return ended.status
        finally:
            self._clean_up(scratch, outputs)

    def run_or_stop(self, words: Sequence[str]) -> int:
        """Make a run with its stdout sent to stderr, and raise `Stopped` if a signal came meanwhile."""
        status = self.run(words, stdout=2)
        if self.signal or status == -signal.SIGINT:
            raise Stopped(self.signal or signal.SIGINT)
        return status

    def print_held_back(self) -> None:
        if line := self.held_back():
            print_message(line)

    def held_back(self) -> str:
        """Return the line that says what the runs were kept from doing, or "" if there was nothing."""
        held = []
        if self._changed:
            held.append(f"changes to {_listed(self._changed)}")
        if self._new:
            held.append(f"the new {_listed(self._new)}")
        parts = [f"this dry run held back {', and '.join(held)}"] if held else []
        if self._left_behind:
            parts.append(f"left in place, as native code or another job wrote there: {_listed(self._left_behind)}")
        return "; ".join(parts)

    def _clean_up(self, scratch: Scratch, outputs: list[str]) -> None:
        """Remove what the run made, and remember what it changed for the line that `held_back` returns."""
        created_on_disk = [path for path in scratch.removals() if real.status(path)]
        left = scratch.remove_new_files()
        # The run wrote or removed these paths only in its view. Those that the disk still has existed before.
        touched = [path for (path,) in scratch.notes("changed")]
        changed = [path for path in touched if real.status(path) and path not in left]
        new = [path for path in touched if path not in changed and real.status(scratch.scratch_path(path))]
        working_folder = os.getcwd()
        for path in created_on_disk:
            is_worth_naming = real.is_within(path, working_folder) or not _is_temporary(path)
            if is_worth_naming and path not in left:
                new.append(path)
        # A new folder that holds one of our own outputs is meant to stay.
        left = [path for path in left if not any(real.is_within(output, path) for output in outputs)]
        self._changed += changed
        self._new += new
        self._left_behind += _outermost(left)
        self.imported = scratch.notes("imported")
        self.not_substituted = [path for (path,) in scratch.notes("not substituted")]
        shutil.rmtree(scratch.root, ignore_errors=True)


def _script_folders(words: Sequence[str]) -> list[str]:
    return [os.path.dirname(os.path.realpath(word)) for word in words if word.endswith(".py")]


def _is_temporary(path: str) -> bool:
    return real.is_within(path, os.path.realpath(tempfile.gettempdir()))


def _outermost(paths: Iterable[str]) -> list[str]:
    """Return the paths in order, without those that lie inside another of them."""
    kept: list[str] = []
    for path in sorted(set(paths), key=lambda path: path.split(os.sep)):
        if not kept or not real.is_within(path, kept[-1]):
            kept.append(path)
    return kept


def _listed(paths: Iterable[str]) -> str:
    names = [relative(path, os.getcwd()) for path in _outermost(paths)]
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more

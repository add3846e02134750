"""This module adds recording to a watch, for `--record` and `watch(record=...)`.

The record is what `gradwatch compare` reads, and `gradwatch.records` writes it. That package is imported late, since
most runs are not recorded.
"""

from __future__ import annotations

import multiprocessing
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from gradwatch.dry.importing import AfterImport
from gradwatch.model.errors import UsageError
from gradwatch.run.extension import Ending, Extension
from gradwatch.run.launcher import given_rank

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer
    from gradwatch.records.earlier import EarlierRecord
    from gradwatch.records.format import Ending as EndingKind
    from gradwatch.records.observe.recorder import Recorder


@dataclass(frozen=True)
class Recording:
    """These facts say where a run is to be recorded. Paths in the record are relative to `root`."""

    folder: str
    root: str
    seed: int | None
    earlier: EarlierRecord
    """This is the old record in the folder, which stays until the run has something to put in its place."""

    @classmethod
    def into(cls, folder: object, seed: int | None = None) -> Recording:
        """Prepare to record into a folder, or raise `UsageError` if nothing can be written there."""
        from gradwatch.records.writer import checked_folder  # late, since most runs are not recorded

        path = checked_folder(folder)
        return cls(path, os.getcwd(), seed, _earlier(path))


class Records(Extension):
    """This extension adds the recorder to one watch."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._recorder: Recorder | None = None

    def start(self) -> None:
        """Look at the folder again, since another watch may have recorded into it in the meantime."""
        if multiprocessing.parent_process() is None:  # a child's siblings may be writing in the folder by now
            self._recording = replace(self._recording, earlier=_earlier(self._recording.folder))

    def attach(self, observer: Observer) -> None:
        from gradwatch.records.observe.output import Target
        from gradwatch.records.observe.recorder import Recorder

        plan = self._recording
        on_failure = partial(observer.watch.unchecked, print_now=True)
        target = Target(plan.folder, plan.seed, given_rank(), plan.root, plan.earlier, on_failure)
        self._recorder = observer.probes.add(Recorder(observer, target, AfterImport))

    def resume(self) -> None:
        if self._recorder:
            self._recorder.open()

    def end(self, ending: Ending) -> str:
        """Close the record, and in the main process remove what is left of an earlier one.

        If this run recorded nothing, the earlier record is kept, and the returned sentence says so.
        """
        recorder, self._recorder = self._recorder, None
        earlier = self._recording.earlier
        if recorder and not ending.has_given_up:
            recorder.end(_kind_of(ending), ending.saved_error)
        if multiprocessing.parent_process() is None:
            with suppress(OSError):
                if earlier.is_whole():
                    return f"no update was recorded, so {self._recording.folder} still holds an earlier run's record"
                rank, world_size = given_rank() or (0, 1)
                earlier.remove(rank, world_size, of_children=True)
        return ""


def _earlier(folder: str) -> EarlierRecord:
    from gradwatch.records.earlier import EarlierRecord

    try:
        return EarlierRecord(folder)
    except OSError as error:
        raise UsageError(f"cannot record in {folder}: {error.strerror}") from None


def _kind_of(ending: Ending) -> EndingKind:
    """Return the word with which a record says how its run ended."""
    error = ending.error
    # A pool ends its workers with SIGTERM when they have finished, and so does the step limit.
    is_killed = ending.is_terminated and multiprocessing.parent_process() is None
    if is_killed or isinstance(error, KeyboardInterrupt):
        return "killed"
    if isinstance(error, Exception) or (isinstance(error, SystemExit) and error.code):
        return "crashed"
    return "stopped" if ending.is_cut_short or not isinstance(error, SystemExit | None) else "finished"

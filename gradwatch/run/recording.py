"""A watch's record: where it goes, and what is done about it as the watch starts and ends."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from gradwatch.model.errors import UsageError
from gradwatch.run.importing import AfterImport
from gradwatch.run.launcher import given_rank

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer
    from gradwatch.observe.recording.recorder import Recorder
    from gradwatch.records.earlier import EarlierRecord
    from gradwatch.records.format import Ending


@dataclass(frozen=True)
class Recording:
    folder: str
    root: str
    seed: int | None
    earlier: EarlierRecord

    @classmethod
    def into(cls, folder: object, seed: int | None = None) -> Recording:
        """Raises `UsageError` unless a record can be written there."""
        from gradwatch.records.writer import checked_folder  # late, since most runs are not recorded

        path = checked_folder(folder)
        return cls(path, os.getcwd(), seed, _earlier(path))

    def started(self) -> Recording:
        """Look at the folder afresh. A child process does not, since its siblings may be writing there by now."""
        return self if multiprocessing.parent_process() else replace(self, earlier=_earlier(self.folder))

    def conclude(self) -> str:
        """Remove the rest of an earlier record, or give a sentence to say that it was kept."""
        if multiprocessing.parent_process() is None:
            with suppress(OSError):
                if self.earlier.is_whole():
                    return f"no update was recorded, so {self.folder} still holds an earlier run's record"
                self.earlier.remove(*given_rank() or (0, 1), of_children=True)
        return ""

    def attach(self, observer: Observer, on_failure: Callable[[str], None]) -> Recorder:
        from gradwatch.observe.recording.output import Target
        from gradwatch.observe.recording.recorder import Recorder

        target = Target(self.folder, self.seed, given_rank(), self.root, self.earlier, on_failure)
        return observer.probes.add(Recorder(observer.context, target, AfterImport))


def _earlier(folder: str) -> EarlierRecord:
    from gradwatch.records.earlier import EarlierRecord

    try:
        return EarlierRecord(folder)
    except OSError as error:
        raise UsageError(f"cannot record in {folder}: {error.strerror}") from None


def ending_of(error: BaseException | None, cut_short: bool, is_killed: bool) -> Ending:
    if is_killed or isinstance(error, KeyboardInterrupt):
        return "killed"
    if isinstance(error, Exception) or (isinstance(error, SystemExit) and error.code):
        return "crashed"
    return "stopped" if cut_short or not isinstance(error, SystemExit | None) else "finished"

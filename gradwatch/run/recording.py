"""A watch's record: where it goes, and what is done about it as the watch starts and ends."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gradwatch.model.errors import UsageError
from gradwatch.run.launcher import given_rank

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer
    from gradwatch.observe.recording.recorder import Recorder
    from gradwatch.records.format import Ending


@dataclass(frozen=True)
class Recording:
    folder: str
    root: str
    seed: int | None

    @classmethod
    def into(cls, folder: object, seed: int | None = None) -> Recording:
        """Raises `UsageError` unless a record can be written there."""
        from gradwatch.records.writer import checked_folder  # late, since most runs are not recorded

        return cls(checked_folder(folder), os.getcwd(), seed)

    def remove_old(self) -> None:
        """A child process leaves the folder alone, since its siblings may be writing there."""
        from gradwatch.records.writer import remove_old

        try:
            if multiprocessing.parent_process() is None:
                remove_old(self.folder, *given_rank() or (0, 1))
        except OSError as error:
            raise UsageError(f"cannot record in {self.folder}: {error.strerror}") from None

    def attach(self, observer: Observer, on_failure: Callable[[str], None]) -> Recorder:
        from gradwatch.observe.recording.output import Target
        from gradwatch.observe.recording.recorder import Recorder

        target = Target(self.folder, self.seed, given_rank(), self.root, on_failure)
        return observer.probes.add(Recorder(observer.context, target))


def ending_of(error: BaseException | None, cut_short: bool) -> Ending:
    if isinstance(error, Exception) or (isinstance(error, SystemExit) and error.code):
        return "crashed"
    return "stopped" if cut_short or not isinstance(error, SystemExit | None) else "finished"

"""This module keeps track of the old record in a folder that a new run is recording into.

The old one stays whole until the new run has something to put in its place. Then its leftover files are removed, so
that the folder never mixes two runs. A *record* is what `gradwatch run --record DIR` writes, for `gradwatch compare` to
read.
"""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from gradwatch.records.writer import files_in, is_replaceable, rank_of

_Stamp = tuple[int, int, int]
"""A file's inode, modification time and size show whether it has been replaced."""


class EarlierRecord:
    """The folder's files are noted before the run begins, so that no file of the new run is taken for an old one."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._stamps = _stamps(self._folder)

    def is_whole(self) -> bool:
        """Was there an old record, and has no process replaced, added or removed a file of it yet?"""
        return bool(self._stamps) and _stamps(self._folder) == self._stamps

    def remove(self, rank: int, world_size: int, *, of_children: bool) -> None:
        """Remove the old files of this rank that are still there. Rank 0 also removes those of ranks that the job
        lacks.

        Child processes replace their own files, so pass `of_children=True` to include those only once the children have
        ended.
        """
        for path, stamp in _stamps(self._folder).items():
            is_own = rank_of(path) == rank or (rank == 0 and rank_of(path) >= world_size)
            is_safe = of_children or "-process" not in path.name
            if is_own and is_safe and stamp == self._stamps.get(path) and is_replaceable(path):
                path.unlink(missing_ok=True)


def _stamps(folder: Path) -> dict[Path, _Stamp]:
    stamps = {}
    for path in files_in(folder):
        with suppress(FileNotFoundError):  # another rank has just removed it
            status = path.stat()
            stamps[path] = status.st_ino, status.st_mtime_ns, status.st_size
    return stamps

"""This module imitates the results of `os.scandir`, for a folder whose content a dry run has changed.

A *dry run*, which `check`, `fix` and `compare --rev` make, runs the user's program without changing the user's files.
The program's *view* of the files is the real disk with a scratch folder laid over it, which takes most writes (see
`view.py`). The replacement of `os.scandir` in `functions.py` lists the names in that view, and wraps them in these
classes.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable
from typing import Any


class DirEntry:
    """This stands in for `os.DirEntry`, which cannot be made from Python."""

    def __init__(self, program_path: str, name: Any, path: Any) -> None:
        """`path` is the public attribute, which starts with the folder as the caller of `os.scandir` spelt it.

        `program_path` is the same path made absolute. It is never a path in the scratch folder: `os.stat` is itself
        replaced in a dry run, and finds the scratch copy if there is one.
        """
        self.name = name
        self.path = path
        self._program_path = program_path

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Pass `isinstance(entry, os.DirEntry)`, which `shutil` asks."""
        return os.DirEntry

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._program_path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISDIR(self._mode(follow_symlinks))

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISREG(self._mode(follow_symlinks))

    def is_symlink(self) -> bool:
        return stat.S_ISLNK(self._mode(follow_symlinks=False))

    def is_junction(self) -> bool:
        return False

    def _mode(self, follow_symlinks: bool) -> int:
        try:
            return self.stat(follow_symlinks=follow_symlinks).st_mode
        except FileNotFoundError:
            return 0

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"


class Listing:
    """Like the result of `os.scandir`, this is both an iterator and a context manager."""

    def __init__(self, entries: Iterable[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Listing:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> Listing:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())

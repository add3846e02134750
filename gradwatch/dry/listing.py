"""This module holds what `os.scandir` returns for a folder whose entries differ from those on the disk."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable
from typing import Any


class DirEntry:
    """This stands in for `os.DirEntry`, which cannot be made from Python."""

    def __init__(self, seen_path: str, name: Any, path: Any) -> None:
        """`seen_path` is the absolute path as the program sees it, and `path` is spelt as the caller gave it."""
        self.name = name
        self.path = path
        self._seen_path = seen_path

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Pass `isinstance(entry, os.DirEntry)`, which `shutil` asks."""
        return os.DirEntry

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._seen_path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISDIR(self._mode(follow_symlinks))

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISREG(self._mode(follow_symlinks))

    def is_symlink(self) -> bool:
        return stat.S_ISLNK(self._mode(False))

    def is_junction(self) -> bool:
        return False

    def _mode(self, follow: bool) -> int:
        try:
            return self.stat(follow_symlinks=follow).st_mode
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

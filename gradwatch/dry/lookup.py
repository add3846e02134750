"""This module finds out what a path names in a dry run: the real file, a copy in the scratch folder, or nothing.

A *dry run*, which `check`, `fix` and `compare --rev` make, runs the user's program without changing the user's files.
The program's *view* of the files is the real disk with a scratch folder laid over it, which takes most writes (see
`view.py`).

`locate` follows the path one name at a time, links included, as the kernel does. It changes nothing. The module `real`
has the original file functions, which see only the disk.
"""

from __future__ import annotations

import errno
import os
import stat
import sys
from typing import Any, NamedTuple

from gradwatch.dry import real
from gradwatch.dry.scratch import Scratch

_MOST_LINKS = 40
"""Linux also gives up with `ELOOP` after this many links in one path."""


class Entry(NamedTuple):
    """An entry is the result of looking up one path in the view."""

    path: str
    """This is its absolute path as the program sees it, without links."""
    disk_path: str
    """This is where it really is, or would be if it existed: at `path` itself, or in the scratch folder."""
    status: os.stat_result | None
    """This is the result of `os.lstat`, or `None` if nothing is there."""
    is_original_hidden: bool = False
    """This is true if the real disk does not count here, as the program has removed or replaced it or a folder above.
    """
    has_scratch_folder: bool = False
    """This is true for a folder with a counterpart in the scratch folder, so that its content may differ from the
    disk's.
    """
    is_system: bool = False
    """This is true under `/proc`, `/sys` and `/dev` (except `/dev/shm`), and for a Windows device. A dry run leaves
    these to the system, and does not look them up, so `status` is `None` even if they exist."""

    @property
    def is_in_scratch(self) -> bool:
        """Does it exist as a copy in the scratch folder, in place of whatever the real disk has?"""
        return self.status is not None and self.is_original_hidden

    @property
    def is_folder(self) -> bool:
        return real.is_folder(self.status)


def os_error(number: int) -> OSError:
    """Return the error that the system would raise. `patching.StandIn` adds the program's spelling of the path."""
    return OSError(number, os.strerror(number))


def locate(scratch: Scratch, path: Any, dir_fd: int | None = None, *, follow: bool = True) -> Entry:
    """Look a path up, and raise `OSError` if a folder on the way is missing.

    `follow` says whether a link at the very end of the path is followed.
    """
    name = os.fsdecode(path)
    if not name:
        raise os_error(errno.ENOENT)
    if sys.platform == "win32":
        name = os.path.abspath(name)
        if name.startswith("\\\\.\\"):
            return Entry(name, name, None, is_system=True)
    elif not name.startswith(os.sep):
        name = os.path.join(real.getcwd() if dir_fd is None else path_of(dir_fd), name)
    must_be_folder = name.endswith(os.sep)
    visited, names_left = _start(scratch, scratch.program_path(name))
    links = 0
    while names_left:
        next_name = names_left.pop()
        folder = visited[-1]
        if not folder.is_folder:
            raise os_error(errno.ENOTDIR if folder.status else errno.ENOENT)
        if next_name == os.pardir:
            visited = visited[:-1] or visited  # the root is its own parent
        elif next_name != os.curdir:
            here = os.path.join(folder.path, next_name)
            if here in ("/proc", "/sys") or (folder.path == "/dev" and next_name != "shm"):
                whole = os.path.join(here, *reversed(names_left))
                return Entry(whole, whole, None, is_system=True)
            entry = _child(scratch, folder, here)
            is_link = entry.status and stat.S_ISLNK(entry.status.st_mode)
            if is_link and (names_left or follow or must_be_folder):
                links += 1
                if links > _MOST_LINKS:
                    raise os_error(errno.ELOOP)
                target = real.readlink(entry.disk_path).removeprefix("\\\\?\\")  # Windows adds this prefix
                if os.path.isabs(target):
                    visited, target_names = _start(scratch, target)
                else:
                    target_names = _names_reversed(target)
                names_left += target_names
            else:
                visited.append(entry)
    if must_be_folder and visited[-1].status and not visited[-1].is_folder:
        raise os_error(errno.ENOTDIR)
    return visited[-1]


def _child(scratch: Scratch, folder: Entry, path: str) -> Entry:
    """Return the entry at `path`, which lies directly in `folder`."""
    if not folder.has_scratch_folder:
        return Entry(path, path, real.status(path))
    disk_path = scratch.scratch_path(path)
    in_scratch = real.status(disk_path)
    is_hidden = folder.is_original_hidden or scratch.is_hidden(path)
    original = None if is_hidden else real.status(path)
    if real.is_folder(in_scratch) and real.is_folder(original):
        return Entry(path, path, original, has_scratch_folder=True)
    if in_scratch or is_hidden:
        return Entry(
            path, disk_path, in_scratch, is_original_hidden=True, has_scratch_folder=real.is_folder(in_scratch)
        )
    return Entry(path, path, original)


def path_of(descriptor: int) -> str:
    """Return the path of an open folder."""
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    os.fstat(descriptor)  # for the right error
    return real.readlink(f"/proc/self/fd/{descriptor}")


def _start(scratch: Scratch, path: str) -> tuple[list[Entry], list[str]]:
    """Begin the walk along an absolute path: return the root's entry in a list, and the names that are left."""
    drive, rest = os.path.splitdrive(path)
    root = drive + os.sep
    has_scratch_folder = real.access(scratch.scratch_path(root), os.F_OK)
    return [Entry(root, root, real.stat(root), has_scratch_folder=has_scratch_folder)], _names_reversed(rest)


def _names_reversed(path: str) -> list[str]:
    """Return the names in a path from the last to the first, so that `pop` gives the next one."""
    return [next_name for next_name in reversed(path.replace(os.altsep or os.sep, os.sep).split(os.sep)) if next_name]

"""This module follows a path through the view, one name at a time, as the kernel does on the disk."""

from __future__ import annotations

import errno
import os
import stat
import sys
from typing import Any, NamedTuple

from gradwatch.dry import real
from gradwatch.dry.scratch import Scratch

_MOST_LINKS = 40


class Entry(NamedTuple):
    """This holds what a path names in the view."""

    path: str
    """This is its absolute path as the program sees it, without links."""
    place: str
    """Where it is on the disk, or where the program would find it if it existed."""
    status: os.stat_result | None
    """This is `None` if it does not exist."""
    is_covered: bool = False
    """Is the disk at `path` out of sight, because the view has removed or replaced it or a folder above it?"""
    is_mirrored: bool = False
    """Is it a folder whose entries may differ from those on the disk?"""
    is_system: bool = False
    """Is it under `/dev`, `/proc` or `/sys`, where the view ends?"""

    @property
    def is_held(self) -> bool:
        return self.status is not None and self.is_covered

    @property
    def is_folder(self) -> bool:
        return real.is_folder(self.status)


def failure(number: int) -> OSError:
    """Return the error that the system would raise. The caller's own spelling of the path is added later."""
    return OSError(number, os.strerror(number))


def locate(scratch: Scratch, path: Any, dir_fd: int | None = None, *, follow: bool = True) -> Entry:
    """Raise `OSError` if a folder on the way is missing. `follow` is about a link in the last place."""
    name = os.fsdecode(path)
    if not name:
        raise failure(errno.ENOENT)
    if sys.platform == "win32":
        name = os.path.abspath(name)
        if name.startswith("\\\\.\\"):
            return Entry(name, name, None, is_system=True)
    elif not name.startswith(os.sep):
        name = os.path.join(real.getcwd() if dir_fd is None else path_of(dir_fd), name)
    must_be_folder = name.endswith(os.sep)
    trail, pending = _start(scratch, scratch.seen_path(name))
    links = 0
    while pending:
        part, folder = pending.pop(), trail[-1]
        if not folder.is_folder:
            raise failure(errno.ENOTDIR if folder.status else errno.ENOENT)
        if part == os.pardir:
            trail = trail[:-1] or trail
        elif part != os.curdir:
            here = os.path.join(folder.path, part)
            if here in ("/proc", "/sys") or (folder.path == "/dev" and part != "shm"):
                whole = os.path.join(here, *reversed(pending))
                return Entry(whole, whole, None, is_system=True)
            entry = child(scratch, folder, here)
            if entry.status and stat.S_ISLNK(entry.status.st_mode) and (pending or follow or must_be_folder):
                if (links := links + 1) > _MOST_LINKS:
                    raise failure(errno.ELOOP)
                target = real.readlink(entry.place).removeprefix("\\\\?\\")
                trail, parts = _start(scratch, target) if os.path.isabs(target) else (trail, _parts(target))
                pending += parts
            else:
                trail.append(entry)
    if must_be_folder and trail[-1].status and not trail[-1].is_folder:
        raise failure(errno.ENOTDIR)
    return trail[-1]


def child(scratch: Scratch, folder: Entry, path: str) -> Entry:
    """Return the entry at `path`, which lies directly in `folder`."""
    if not folder.is_mirrored:
        return Entry(path, path, real.status(path))
    place = scratch.held_path(path)
    held = real.status(place)
    is_hidden = folder.is_covered or scratch.is_hidden(path)
    original = None if is_hidden else real.status(path)
    if real.is_folder(held) and real.is_folder(original):
        return Entry(path, path, original, is_mirrored=True)
    if held or is_hidden:
        return Entry(path, place, held, is_covered=True, is_mirrored=real.is_folder(held))
    return Entry(path, path, original)


def path_of(descriptor: int) -> str:
    """Return the path of an open folder."""
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    os.fstat(descriptor)  # for the right error
    return real.readlink(f"/proc/self/fd/{descriptor}")


def _start(scratch: Scratch, path: str) -> tuple[list[Entry], list[str]]:
    drive, rest = os.path.splitdrive(path)
    root = drive + os.sep
    is_mirrored = real.access(scratch.held_path(root), os.F_OK)
    return [Entry(root, root, real.stat(root), is_mirrored=is_mirrored)], _parts(rest)


def _parts(path: str) -> list[str]:
    """Return the names in a path, with the first one last."""
    return [part for part in reversed(path.replace(os.altsep or os.sep, os.sep).split(os.sep)) if part]

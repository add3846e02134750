"""This module keeps the original file functions, from before a dry run replaced them, and a few tools made of them.

The dry run's own code changes the disk only through these. A flag that switched the replacements off during our own
calls would also switch them off for a signal handler that interrupts us, and such handlers save checkpoints.
"""

import builtins
import os
import stat as modes
from contextlib import suppress

open_file, open_descriptor = builtins.open, os.open
access, getcwd, listdir, lstat, readlink, stat = os.access, os.getcwd, os.listdir, os.lstat, os.readlink, os.stat
chmod, mkdir, replace, rmdir, symlink = os.chmod, os.mkdir, os.replace, os.rmdir, os.symlink
link, putenv, unlink, utime = os.link, os.putenv, os.unlink, os.utime


def status(path: str) -> os.stat_result | None:
    """Return what `lstat` says, or `None` if nothing is there."""
    try:
        return lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def is_folder(found: os.stat_result | None) -> bool:
    return found is not None and modes.S_ISDIR(found.st_mode)


def is_within(path: str, folder: str) -> bool:
    """Is `path` the folder itself or something below it? Only the text of the two is compared."""
    path, folder = os.path.normcase(path), os.path.normcase(folder)
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def signature(path: str) -> str:
    """Return a text that changes whenever the file is written or replaced. It is empty for a folder or for nothing."""
    found = status(path)
    return "" if found is None or is_folder(found) else f"{found.st_ino} {found.st_size} {found.st_mtime_ns}"


def names(folder: str) -> list[str]:
    """List a folder, or return nothing if there is no such folder."""
    try:
        return listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def read(path: str) -> bytes | None:
    """Return a file's content, or `None` if it does not exist."""
    try:
        with open_file(path, "rb") as file:
            return file.read()
    except FileNotFoundError:
        return None


def write(path: str, content: bytes, *, append: bool = False) -> None:
    with open_file(path, "ab" if append else "wb", buffering=0 if append else -1) as file:
        file.write(content)


def copy(source: str, target: str, *, is_empty: bool = False) -> None:
    """Copy a file or a link with its mode and times, to a name that must be free."""
    found = lstat(source)
    if modes.S_ISLNK(found.st_mode):
        symlink(readlink(source), target)
        return
    with open_file(target, "xb") as writer:
        if not is_empty:
            with open_file(source, "rb") as reader:
                while piece := reader.read(2**20):
                    writer.write(piece)
    with suppress(OSError):  # a file system without modes
        chmod(target, modes.S_IMODE(found.st_mode))
        utime(target, ns=(found.st_atime_ns, found.st_mtime_ns))

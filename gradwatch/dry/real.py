"""This module keeps the original file functions, from before a dry run replaced them, and a few tools made of them.

A *dry run* runs the user's program with Python's file functions replaced, so that its writes go to a scratch folder.
The code of this package reaches the real disk through the originals here. A flag that switched the replacements off
during our own calls would also switch them off for a signal handler that interrupts us, and such handlers save
checkpoints.
"""

import builtins
import os
import stat as modes
from contextlib import suppress

open_file = builtins.open
open_descriptor = os.open
access = os.access
chmod = os.chmod
getcwd = os.getcwd
link = os.link
listdir = os.listdir
lstat = os.lstat
mkdir = os.mkdir
putenv = os.putenv
readlink = os.readlink
replace = os.replace
rmdir = os.rmdir
stat = os.stat
symlink = os.symlink
unlink = os.unlink
utime = os.utime


def status(path: str) -> os.stat_result | None:
    """Return what `lstat` says, or `None` if nothing is there."""
    try:
        return lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def is_folder(stats: os.stat_result | None) -> bool:
    return stats is not None and modes.S_ISDIR(stats.st_mode)


def is_within(path: str, folder: str) -> bool:
    """Is `path` the folder itself or something below it? Only the text of the two is compared."""
    path, folder = os.path.normcase(path), os.path.normcase(folder)
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def signature(path: str) -> str:
    """Return a text that changes whenever the file is written or replaced. It is empty for a folder or for nothing."""
    stats = status(path)
    return "" if stats is None or is_folder(stats) else f"{stats.st_ino} {stats.st_size} {stats.st_mtime_ns}"


def names(folder: str) -> list[str]:
    """List a folder, or return an empty list if there is no such folder."""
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
    """Write a file. An append is one unbuffered write, so that the lines of several processes do not mix."""
    with open_file(path, "ab" if append else "wb", buffering=0 if append else -1) as file:
        file.write(content)


def copy(source: str, target: str, *, is_empty: bool = False) -> None:
    """Copy a link, or a file with its mode and times, to a free name. `is_empty` leaves out the content."""
    stats = lstat(source)
    if modes.S_ISLNK(stats.st_mode):
        symlink(readlink(source), target)
        return
    with open_file(target, "xb") as writer:
        if not is_empty:
            with open_file(source, "rb") as reader:
                while piece := reader.read(2**20):
                    writer.write(piece)
    with suppress(OSError):  # a file system without modes
        chmod(target, modes.S_IMODE(stats.st_mode))
        utime(target, ns=(stats.st_atime_ns, stats.st_mtime_ns))

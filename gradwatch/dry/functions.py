"""This module replaces the file functions of `os` and `io` by ones that work in a dry run's view of the files.

A *dry run*, which `check`, `fix` and `compare --rev` make, runs the user's program without changing the user's files.
The program's *view* of the files is the real disk with a scratch folder laid over it, which takes most writes (see
`view.py`). `entering.py` installs `Functions` in each of its processes.

Each replacement looks its path up in the view, and gets an `Entry`, whose `status` is `None` if nothing is there. It
then works on the scratch copy or on the real file, as the view says. `pathlib`, `shutil`, `tempfile`, `glob`, NumPy and
the import system are all built on these functions. `natives.py` covers known functions that open paths in native code.

New folders, and some new files or copies of them, are put on the real disk, where native code can find them. The view
marks them, and the parent process removes them after the run.
"""

from __future__ import annotations

import errno
import genericpath
import io
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gradwatch.dry import lookup, real
from gradwatch.dry.listing import DirEntry, Listing
from gradwatch.dry.lookup import Entry, os_error
from gradwatch.dry.patching import StandIn, replace_everywhere
from gradwatch.dry.view import View

Original = Callable[..., Any]
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_NO_FOLLOW = getattr(os, "O_NOFOLLOW", 0)


def is_path(value: object) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


class Functions:
    """Each public method but `install` is a replacement, whose first argument is the original function."""

    def __init__(self, view: View) -> None:
        self.view = view

    def install(self) -> None:
        """Replace the functions in every loaded module.

        A row of the table has some names in `os`, their replacement, and the parameters that are paths, which an
        `OSError` is to show as the program gave them.
        """
        path = ("path",)
        pair = ("src", "dst")
        table: list[tuple[str, Callable[..., Any], tuple[str, ...]]] = [
            ("stat lstat readlink access statvfs getxattr listxattr", self.inspect, path),
            ("chmod lchmod chown lchown chflags lchflags utime setxattr removexattr", self.set_metadata, path),
            ("remove unlink", self.remove, path),
            ("mkfifo mknod", self.make_node, path),
            ("rename replace", self.rename, pair),
            ("getcwd getcwdb", self.getcwd, ()),
            *((name, getattr(self, name), pair) for name in ("link", "symlink")),
            *((name, getattr(self, name), path) for name in ("open", "listdir", "scandir", "chdir")),
            *((name, getattr(self, name), path) for name in ("mkdir", "rmdir", "truncate")),
        ]
        stand_ins = {
            original: StandIn(original, replacement, paths)
            for names, replacement, paths in table
            for name in names.split()
            if (original := getattr(os, name, None))
        }
        stand_ins[open] = StandIn(open, self.open_file)
        stand_ins[io.open_code] = StandIn(io.open_code, self.open_code)
        replace_everywhere(stand_ins)
        io.FileIO = self._file_class()  # type: ignore[assignment, misc]
        if sys.platform == "win32":  # There these are native, and do not call `os.stat`.
            for name in ("exists", "lexists", "isfile", "isdir", "islink"):
                setattr(os.path, name, getattr(genericpath, name, getattr(os.path, name)))

    def open_file(self, original: Original, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
        """Replace the built-in `open`.

        Our opener picks the real path, so the file's `name` stays what the program gave. A program's own opener is left
        alone, since it will call `os.open`.
        """
        has_own_opener = len(args) > 5 or kwargs.get("opener")  # it is the sixth parameter after `mode`
        if not is_path(file) or has_own_opener:
            return original(file, mode, *args, **kwargs)
        is_reading = mode in ("r", "rb", "rt")
        if is_reading and self.view.is_surely_unchanged(file):
            return original(file, mode, *args, **kwargs)
        opened = original(file, mode, *args, **{**kwargs, "opener": self._opener})
        if not is_reading:
            self._copy_when_closed(opened, file)
        return opened

    def open_code(self, original: Original, path: str) -> Any:
        return original(path) if self.view.is_surely_unchanged(path) else self.open_file(real.open_file, path, "rb")

    def _opener(self, path: Any, flags: int) -> int:
        try:
            return self._open(path, flags, 0o666, dir_fd=None, prefers_real=False)
        except OSError as error:
            error.filename = path
            raise

    def _file_class(self) -> type:
        """Return a replacement for `io.FileIO` that opens through the view. Native files count as its instances."""
        native = io.FileIO
        default_opener = self._opener

        class FileIOType(type(native)):  # type: ignore[misc]
            def __instancecheck__(cls, instance: object) -> bool:
                return isinstance(instance, native) if cls is FileIO else type.__instancecheck__(cls, instance)

        class FileIO(native, metaclass=FileIOType):  # type: ignore[misc, valid-type]
            def __init__(self, file: Any, mode: str = "r", closefd: bool = True, opener: Any = None) -> None:
                super().__init__(file, mode, closefd, opener or default_opener)

        FileIO.__module__, FileIO.__qualname__ = native.__module__, native.__qualname__
        return FileIO

    def _copy_when_closed(self, opened: Any, path: Any) -> None:
        """Have a new file in the scratch folder copied to its real path once it is closed, for C code to read."""
        entry = self.view.locate(path)
        if not entry.is_in_scratch or real.status(entry.path):
            return
        buffered = getattr(opened, "buffer", opened)
        raw = getattr(buffered, "raw", buffered)
        # A strong reference would keep a file that the program drops from being closed at once.
        reference = weakref.ref(raw)
        view = self.view

        def close() -> None:
            if (file := reference()) is not None and not file.closed:
                type(file).close(file)
                with suppress(Exception):  # the interpreter may be shutting down
                    view.copy_to_real_path(entry.path)

        raw.close = close

    def open(self, original: Original, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
        if not is_path(path) or (not flags & _WRITES and self.view.is_surely_unchanged(path)):
            return original(path, flags, mode, dir_fd=dir_fd)
        # `O_EXCL` is how `tempfile` and locks make their files, whose names are often meant for other programs.
        return self._open(path, flags, mode, dir_fd, prefers_real=bool(flags & os.O_EXCL))

    def _open(self, path: Any, flags: int, mode: int, dir_fd: int | None, *, prefers_real: bool) -> int:
        """Open a descriptor through the view. With `prefers_real`, a new file is made on the real disk."""
        is_exclusive = bool(flags & os.O_CREAT and flags & os.O_EXCL)
        entry = self.view.locate(path, dir_fd, follow=not (is_exclusive or flags & _NO_FOLLOW))
        disk_path = entry.disk_path
        if entry.status is None and flags & os.O_CREAT:
            disk_path = self.view.path_for_creating(entry, prefers_real=prefers_real)
        elif entry.status and flags & _WRITES and not is_exclusive:
            disk_path = self.view.path_for_writing(entry, keeps_content=not flags & os.O_TRUNC)
        try:
            return real.open_descriptor(disk_path, flags, mode)
        except FileExistsError:
            # `path_for_creating` may have marked the path for removal, but the file there now is someone else's.
            if entry.status is None and not self.view.is_in_new_folder(entry.path):
                self.view.scratch.cancel_removal(entry.path)
            raise

    def inspect(self, original: Original, path: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Replace a function that only reads facts about a file, such as `os.stat`."""
        if is_path(path) and not self.view.is_surely_unchanged(path):
            follow = kwargs.get("follow_symlinks", True) and original.__name__ not in ("lstat", "readlink")
            try:
                disk_path = self.view.locate(path, kwargs.pop("dir_fd", None), follow=follow).disk_path
            except OSError:
                if original.__name__ == "access":
                    return False
                raise
            path = _spelled_like(path, disk_path)
        return original(path, *args, **kwargs)

    def set_metadata(self, original: Original, path: Any, *args: Any, **kwargs: Any) -> Any:
        """Replace a function such as `os.chmod`.

        Where the real disk must not change, a file's scratch copy is changed instead, and for a folder nothing is done.
        """
        if not is_path(path):
            return original(path, *args, **kwargs)
        follow = kwargs.get("follow_symlinks", True) and not original.__name__.startswith("l")
        entry = self.view.locate(path, kwargs.pop("dir_fd", None), follow=follow)
        if entry.status is None or self.view.may_change_disk(entry):
            return original(entry.disk_path, *args, **kwargs)
        if entry.is_folder:
            return None
        return original(self.view.path_for_changing(entry), *args, **kwargs)

    def truncate(self, original: Original, path: Any, length: int) -> Any:
        if is_path(path):
            entry = self.view.locate(path)
            path = self.view.path_for_writing(entry, keeps_content=length != 0) if entry.status else entry.disk_path
        return original(path, length)

    def listdir(self, original: Original, path: Any = None) -> Any:
        if (folder := self._changed_folder(path)) is None:
            return original(path)
        return [_spelled_like(path, name) for name in self.view.names(folder)]

    def scandir(self, original: Original, path: Any = None) -> Any:
        if (folder := self._changed_folder(path)) is None:
            return original(path)
        if path is None:
            path = os.curdir
        prefix = "" if isinstance(path, int) else os.fspath(path)  # a descriptor's entries have bare names for paths
        entries = []
        for name in self.view.names(folder):
            spelled = _spelled_like(path, name)
            entries.append(DirEntry(os.path.join(folder.path, name), spelled, os.path.join(prefix, spelled)))
        return Listing(entries)

    def _changed_folder(self, path: Any) -> Entry | None:
        """Return the folder's entry, or `None` if the view does not differ there, so that the original can list it."""
        if self.view.is_surely_unchanged(path):
            return None
        if path is None:
            path = os.curdir
        name = lookup.path_of(path) if isinstance(path, int) else path
        folder = self.view.locate(name)
        if folder.is_system:
            return None
        if folder.has_scratch_folder or folder.is_original_hidden or folder.status is None:
            return folder
        with suppress(OSError):  # A link on the way may be one that only the view has.
            if os.path.samestat(real.stat(name), folder.status):
                return None
        return folder

    def chdir(self, original: Original, path: Any) -> Any:
        return original(self.view.locate(path).disk_path if is_path(path) else path)

    def getcwd(self, original: Original) -> Any:
        """Return the working folder by the path that the program knows, even if it is in the scratch folder."""
        folder = original()
        return _spelled_like(folder, self.view.scratch.program_path(os.fsdecode(folder)))

    def mkdir(self, original: Original, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        self.view.make_folder(self.view.locate(path, dir_fd, follow=False), mode)

    def rmdir(self, original: Original, path: Any, *, dir_fd: int | None = None) -> None:
        if os.path.basename(os.fsdecode(path)) == os.curdir:
            raise os_error(errno.EINVAL)
        self.view.remove_folder(self.view.locate(path, dir_fd, follow=False))

    def remove(self, original: Original, path: Any, *, dir_fd: int | None = None) -> None:
        self.view.remove_file(self.view.locate(path, dir_fd, follow=False))

    def rename(
        self, original: Original, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None
    ) -> None:
        """Replace `os.rename` and `os.replace`. On Windows the first refuses a target that exists."""
        source = self.view.locate(src, src_dir_fd, follow=False)
        target = self.view.locate(dst, dst_dir_fd, follow=False)
        if sys.platform == "win32" and original.__name__ == "rename" and target.status:
            raise os_error(errno.EEXIST)
        self.view.rename(source, target)

    def make_node(self, original: Original, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> None:
        original(self.view.path_for_creating(self._absent(path, dir_fd), prefers_real=True), *args, **kwargs)

    def symlink(
        self, original: Original, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None
    ) -> None:
        entry = self._absent(dst, dir_fd)
        original(src, self.view.path_for_creating(entry), target_is_directory)
        self.view.copy_to_real_path(entry.path)

    def link(
        self,
        original: Original,
        src: Any,
        dst: Any,
        *,
        src_dir_fd: int | None = None,
        dst_dir_fd: int | None = None,
        follow_symlinks: bool = True,
    ) -> None:
        """Make a hard link to the scratch copy, since a write through a link to the original would change that."""
        source = self.view.locate(src, src_dir_fd, follow=follow_symlinks)
        if source.status is None or source.is_folder:
            raise os_error(errno.EPERM if source.status else errno.ENOENT)
        target = self._absent(dst, dst_dir_fd)
        existing = source.disk_path if self.view.may_change_disk(source) else self.view.path_for_changing(source)
        disk_path = self.view.path_for_creating(target)
        try:
            original(existing, disk_path)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            real.copy(existing, disk_path)
        self.view.copy_to_real_path(target.path)

    def _absent(self, path: Any, dir_fd: int | None) -> Entry:
        """Look up a path that is about to be created, and raise `FileExistsError` if something is there."""
        entry = self.view.locate(path, dir_fd, follow=False)
        if entry.status:
            raise os_error(errno.EEXIST)
        return entry


def _spelled_like(program_path: Any, name: str) -> Any:
    """Return `name` as bytes if the program gave its path as bytes, as the functions of `os` do."""
    return os.fsencode(name) if is_path(program_path) and isinstance(os.fspath(program_path), bytes) else name
